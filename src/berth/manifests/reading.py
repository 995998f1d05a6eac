"""Finds the Kubernetes objects among one file's documents and list items, and adds them to an inventory."""

import re
from io import BytesIO
from typing import Any

import msgspec

from berth.base.errors import InputError
from berth.formats.documents import read_pieces
from berth.formats.text import TOO_DEEP, Piece, Readable
from berth.manifests import dry_run
from berth.manifests.autoscaler_status import STATUS_NAME
from berth.manifests.coverage import forbidden_kind
from berth.manifests.decoding import key_in, metadata_in, typed
from berth.manifests.fields import removed_in
from berth.manifests.inventory import POD_LIST, SNAPSHOT_GROUP, SNAPSHOT_VERSION, Inventory, SnapshotHeader
from berth.manifests.kinds import model_of
from berth.manifests.records import CustomJson, Held, OtherManifest
from berth.model.diagnostics import Code
from berth.model.gangs import PodGroup
from berth.model.meta import Model, Object
from berth.model.node import Node
from berth.model.timestamps import time_or
from berth.model.workloads import WorkloadRef

_CONTAINERS = re.compile(rb'"containers"\s*:\s*\[\s*\{')
_ABSENT = msgspec.Raw()


class _Header(Model, frozen=True):
    """The top-level fields that identify a document. The large ones are left undecoded."""

    api_version: Any = None
    kind: Any = None
    metadata: msgspec.Raw = _ABSENT
    spec: msgspec.Raw = _ABSENT
    items: msgspec.Raw = _ABSENT


_decode_head = msgspec.json.Decoder(_Header).decode


def add_file(
    inventory: Inventory, stream: Readable, name: str, *, kind: type[Object] | None = None, is_collected: bool = False
) -> int:
    """Add a file's objects, and return how many Kubernetes objects and lists it held, of any kind.

    `kind` is that of live objects which name none. A file that `is_collected` by a support tool has no manifests.
    """
    return _FileReader(inventory, name, kind, is_collected).read(stream, name)


class _FileReader:
    def __init__(self, inventory: Inventory, name: str, kind: type[Object] | None, is_collected: bool) -> None:
        self._inventory = inventory
        self._name = name
        self._kind = kind
        self._is_collected = is_collected
        self._may_be_change = not is_collected
        """True for as long as the file shows nothing of a running cluster."""

    def read(self, stream: Readable, name: str) -> int:
        found = 0
        # In YAML, and in JSON with sorted keys, a list's kind comes after its items, which may have none.
        kindless: list[Piece] = []
        after_pod = False
        nodes = len(self._inventory.live[Node])
        callbacks = self._note_duplicate_key, self._add_live_pods, self._note_message
        for piece in read_pieces(stream, name, *callbacks, self._inventory.helm_templates[self._name]):
            within = piece.within or {}
            if after_pod and self._add_live_pods(b"[%b]" % piece.json, within):
                continue
            file = f"{name}:{piece.line}"
            head = _head(piece, file)
            api_version, kind = _text(head.api_version), _text(head.kind)
            if not kind and piece.within is not None:
                api_version, kind = _text(within.get("apiVersion")), _item_kind(within.get("kind"))
            if not kind and (model := self._kind) and head.metadata and metadata_in(piece.json).get("uid"):
                api_version, kind = model.API_VERSION, model.__name__
            if kind:
                found, manifests = found + 1, len(self._inventory.manifests)
                redacted = _is_snapshot(within.get("apiVersion"), within.get("kind", "Snapshot"), name)
                self._add(head, api_version, kind, piece.json, file, redacted=redacted)
                after_pod = kind == "Pod" and not self._may_be_change
                if (
                    piece.within is not None
                    and len(self._inventory.manifests) > manifests
                    and len(self._inventory.live[Node]) > nodes
                ):
                    self._inventory.is_hand_assembled = True
            elif piece.within is None and head.api_version and (head.metadata or head.spec or head.items):
                hint = " (is the file cut short?)" if head.items else ""
                raise InputError(f"is missing{hint}", file=file, subject=key_in(piece.json), field="kind")
            elif piece.within is not None and head.metadata:
                kindless.append(piece._replace(json=msgspec.json.format(piece.json, indent=-1)))
            if piece.within is None:
                self._end_document(piece, kindless, api_version, kind, name)
        return found

    def _end_document(self, document: Piece, items: list[Piece], api_version: str, list_kind: str, name: str) -> None:
        """Record a snapshot's header, and add the items that had no kind, now that their list's kind is known."""
        if _is_snapshot(api_version, list_kind, name):
            self._inventory.snapshots[name] = header = typed(document.json, SnapshotHeader, name)
            self._inventory.unreadable.update(header.unreadable)
            self._inventory.complete |= header.complete
            self._inventory.coverage.listed.update(header.kinds)
            self._inventory.coverage.missing_pods = header.missing_pods or self._inventory.coverage.missing_pods
            self._inventory.read_at = time_or(header.taken_at, 0) or self._inventory.read_at
        if kind := _item_kind(list_kind):
            self._inventory.coverage.note_list(kind, continues=bool(metadata_in(document.json).get("continue")))
        if items and list_kind == "List":
            raise InputError("is missing", file=f"{name}:{items[0].line}", field="kind")
        items.reverse()
        if not kind:
            items.clear()
        while items:
            item = items.pop()
            if (api_version, kind) != ("v1", "Pod") or not self._add_live_pods(b"[%b]" % item.json, POD_LIST):
                self._add(_Header(), api_version, kind, item.json, f"{name}:{item.line}", redacted=False)

    def _add(self, head: _Header, api_version: str, kind: str, data: bytes, file: str, *, redacted: bool) -> None:
        inventory = self._inventory
        if inventory.on_document:
            inventory.on_document(api_version, kind, data)
        if model := model_of(api_version, kind):
            obj = typed(data, model, file)
            if obj.metadata.uid:
                self._add_with_uid(inventory.identified(obj, file), data, file, redacted=redacted)
                return
            inventory.add(obj, data, file)
            if api_version not in ("", model.API_VERSION, "autoscaling/v1") and model is not PodGroup:
                problem = f"Kubernetes serves this as {model.API_VERSION}, not {api_version}"
                inventory.warn(Code.UNSERVED_API_VERSION, file, kind, obj.key, problem)
        elif kind.endswith("List") and bytes(head.items)[:1] == b"[" and bytes(head.items) != b"[]":
            try:
                self.read(BytesIO(data), file)
            except RecursionError:
                raise InputError(TOO_DEEP, file=file) from None
        else:
            self._add_other(api_version, kind, data, file)

    def _add_other(self, api_version: str, kind: str, data: bytes, file: str) -> None:
        """Note an object of a kind that has no struct."""
        inventory, metadata = self._inventory, metadata_in(data)
        namespace, name = _text(metadata.get("namespace")), _text(metadata.get("name"))
        if (kind, name) == ("ConfigMap", STATUS_NAME):
            inventory.add_autoscaler_status(data)
            return
        if self._is_collected and not metadata.get("uid"):
            return
        if _may_make_pods(api_version, kind, data):
            inventory.custom.append(CustomJson(api_version, kind, msgspec.json.format(data, indent=-1), file))
        if metadata.get("uid"):
            inventory.live_others.add(WorkloadRef(kind, namespace, name))
            return
        if api_version.startswith("kustomize.config.k8s.io/"):
            raise InputError("is a kustomization, which must be rendered: pass its folder to -k", file=file)
        if version := removed_in(api_version, kind):
            problem = f"Kubernetes has not served {api_version} since {version}"
            inventory.warn(Code.UNSERVED_API_VERSION, file, kind, key_in(data), problem)
        if name:
            inventory.others.append(OtherManifest(api_version, kind, namespace, name, file))
            inventory.other_manifests += not metadata.get("creationTimestamp")

    def _add_with_uid(self, obj: Object, data: bytes, file: str, *, redacted: bool) -> None:
        """Add a live object, or put it aside for `dry_run.settle` if it may be a change."""
        inventory = self._inventory
        if self._may_be_change:
            held = inventory.held.setdefault(self._name, [])
            if not (redacted or dry_run.shows_a_cluster(obj, inventory) or len(held) >= dry_run.MOST_HELD):
                held.append(Held(obj, data, file))
                return
            self._release()
        if self._is_collected and isinstance(obj, Node) and obj.key in inventory.live[Node]:
            return  # Each of must-gather's images collects the nodes.
        if not (redacted or self._is_collected) and dry_run.may_follow_a_dump(obj, data, inventory):
            inventory.held.setdefault(file, []).append(Held(obj, data, file))
        else:
            inventory.add(obj, data, file, redacted=redacted)

    def _add_live_pods(self, array: bytes, within: dict[str, Any]) -> bool:
        if added := self._inventory.add_live_pods(array, within):
            self._release()
        return added

    def _release(self) -> None:
        """The file is a dump, so what was put aside is live."""
        if self._may_be_change:
            self._may_be_change = False
            for held in self._inventory.held.pop(self._name, ()):
                self._inventory.add(held.obj, held.data, held.file)

    def _note_duplicate_key(self, repeat: InputError) -> None:
        if self._is_collected:
            return
        code, problem = Code.DUPLICATE_KEY, f"{repeat.problem}; the last one counts, as it does for kubectl"
        if "'metadata'" in repeat.problem:
            code, problem = Code.MISSING_SEPARATOR, f"{problem}, so a whole object may be lost"
        self._inventory.diagnostics.append(code.finding(problem, at=repeat.file))

    def _note_message(self, line: str) -> None:
        if kind := forbidden_kind(line):
            self._inventory.unreadable.add(kind)
        elif line.startswith("Error") and "(Forbidden)" not in line:
            raise InputError(f"holds kubectl's error in place of some objects: {line[:300]}", file=self._name)


def _head(piece: Piece, file: str) -> _Header:
    try:
        return _decode_head(piece.json)
    except msgspec.ValidationError:
        return _Header()
    except (msgspec.DecodeError, UnicodeDecodeError):
        raise InputError("the text is not UTF-8", file=file) from None
    except RecursionError:
        raise InputError(TOO_DEEP, file=file) from None


def _text(value: Any) -> str:
    return value if isinstance(value, str) else ""


def _may_make_pods(api_version: str, kind: str, data: bytes) -> bool:
    """Whether an object of a kind without a struct is a custom resource, or has containers."""
    group = api_version.rpartition("/")[0]
    if kind == "PodTemplate" or kind.endswith("List") or group.endswith(".k8s.io"):
        return False
    return "." in group or bool(_CONTAINERS.search(data))


def _item_kind(list_kind: Any) -> str:
    return _text(list_kind).removesuffix("List") if _text(list_kind).endswith("List") else ""


def _is_snapshot(api_version: Any, kind: Any, name: str) -> bool:
    if kind != "Snapshot" or not _text(api_version).startswith(f"{SNAPSHOT_GROUP}/"):
        return False
    if api_version != SNAPSHOT_VERSION:
        problem = f"this Berth reads snapshots of {SNAPSHOT_VERSION}, not {api_version}; upgrade it"
        raise InputError(problem, file=name, field="apiVersion")
    return True
