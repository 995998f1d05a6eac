"""Holds the objects from files or a cluster, validates them, and separates live objects from manifests."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from berth.base.errors import InputError
from berth.controlplane.controllers import generated_name
from berth.controlplane.names import unacceptable_names
from berth.controlplane.validation import check, check_pod_spec, check_pod_status
from berth.formats.helm_sources import TemplateStart
from berth.manifests.autoscaler_status import read_status
from berth.manifests.coverage import Coverage
from berth.manifests.decoding import plain, typed
from berth.manifests.ownership import APPLIED_FIELDS
from berth.manifests.records import CustomJson, Held, LiveJson, Manifest, OtherManifest
from berth.manifests.redaction import FINGERPRINT, Redactor, without_gang_checksums
from berth.manifests.unknown_fields import slips
from berth.model.admission import LimitRange, ResourceQuota
from berth.model.diagnostics import Code, Diagnostic
from berth.model.interning import PodInterner
from berth.model.meta import LAST_APPLIED, Model, Object
from berth.model.node import Node
from berth.model.pod import Pod
from berth.model.policy import Namespace, PodDisruptionBudget
from berth.model.workloads import CronJob, ReplicaSet, Workload, WorkloadRef

T = TypeVar("T", bound=Object)

SNAPSHOT_GROUP = "kube-berth.io"
SNAPSHOT_VERSION = f"{SNAPSHOT_GROUP}/v1"

POD_LIST = {"kind": "PodList"}
_ABSENT = msgspec.Raw()


__all__ = ["POD_LIST", "SNAPSHOT_GROUP", "SNAPSHOT_VERSION", "Inventory", "Manifest", "SnapshotHeader"]


class _PodWithKind(Pod, frozen=True):
    api_version: str = "v1"
    kind: str = ""


class _Templated(Model, frozen=True):
    spec: "_Templated | None" = None
    job_template: "_Templated | None" = None
    template: msgspec.Raw = _ABSENT


class SnapshotHeader(Model, frozen=True):
    """The fields of a snapshot other than its items."""

    cluster: str = ""
    taken_at: str = ""
    complete: bool = False
    unreadable: tuple[str, ...] = ()
    """The kinds that could not be listed."""
    kinds: tuple[str, ...] = ()
    """The kinds that were listed. The first release did not record them."""
    kubernetes_version: str = ""
    """The API server's version, if the snapshot was taken from one."""
    missing_pods: str = ""
    """Why pods are missing, if it was made from a dump that lacks some."""


_decode_pods = msgspec.json.Decoder(list[_PodWithKind]).decode


class Inventory:
    """Everything that was read. An object with a `metadata.uid` is live, and any other is a manifest."""

    def __init__(self, on_document: Callable[[str, str, bytes], None] | None = None) -> None:
        """`on_document` gets the `apiVersion`, kind and whole JSON of each object in a file, except perhaps pods."""
        self.on_document = on_document
        self.live: defaultdict[type[Object], dict[str, Object]] = defaultdict(dict)
        self.templates: dict[WorkloadRef, LiveJson] = {}
        self.documents: dict[WorkloadRef, LiveJson] = {}
        """The live objects that a manifest could be merged with."""
        self.pod_manifests: dict[str, str] = {}
        """The last-applied annotation of each live pod that has one."""
        self.redactor = Redactor()
        self.coverage = Coverage()
        self.others: list[OtherManifest] = []
        self.custom: list[CustomJson] = []
        self.live_others: set[WorkloadRef] = set()
        self.manifests: list[Manifest] = []
        self.snapshots: dict[str, SnapshotHeader] = {}
        self.unreadable: set[str] = set()
        self.complete = False
        """Whether a whole cluster was read, so that what is absent does not exist."""
        self.read_at: float | None = None
        """When the cluster was read, as a Unix time, if that is known."""
        self.server_version = ""
        """The API server's version, if the cluster itself was read."""
        self.is_hand_assembled = False
        """Whether a list holds manifests beside live nodes. No command prints such a list, so it is taken as whole."""
        self.other_manifests = 0
        """How many manifests are of a kind that has no bearing on placement."""
        self.diagnostics: list[Diagnostic] = []
        self.held: dict[str, list[Held]] = {}
        """By file, the objects with a UID that may be live or a change, until `dry_run.settle` decides."""
        self.helm_templates: defaultdict[str, list[TemplateStart]] = defaultdict(list)
        """By file, where the text of each Helm template starts."""
        self._node_files: dict[str, str] = {}
        self._interner = PodInterner(keep_empty_dirs=True)
        self._checked: dict[int, object] = {}

    @property
    def has_nodes(self) -> bool:
        return bool(self._node_files)

    @property
    def is_live(self) -> bool:
        """Whether the cluster was read from its API server."""
        return self.complete and not self.snapshots

    @property
    def recorded_version(self) -> str:
        """The API server's version according to the snapshots that were read, or an empty string."""
        return next(
            (snapshot.kubernetes_version for snapshot in self.snapshots.values() if snapshot.kubernetes_version), ""
        )

    @property
    def node_file(self) -> str:
        """The first file that holds a Node."""
        return next(iter(self._node_files.values()), "").rpartition(":")[0]

    def add_listed(self, kind: type[Object], items: Sequence[msgspec.Raw], source: str) -> None:
        """Add the items of a list response from the API server."""
        if kind is not Pod or not self.add_live_pods(msgspec.json.encode(items), POD_LIST):
            for item in items:
                self.add(typed(bytes(item), kind, source), bytes(item), source)

    def add_autoscaler_status(self, config_map: bytes) -> None:
        """Add the ConfigMap of Cluster Autoscaler's status. It is live even with no UID, since nobody applies it."""
        if status := read_status(config_map):
            self.live[type(status)][status.key] = status

    def add_live_pods(self, array: bytes, within: dict[str, Any]) -> bool:
        """Add a JSON array of live pods. This is the fast path, because most of a large dump is live pods.

        If any item is not a valid live pod, add none and return False. `add` then reads them and reports the
        fault.
        """
        kinds = ("Pod", "") if within.get("kind") == "PodList" else ("Pod",)
        pods = {}
        try:
            for decoded in _decode_pods(array):
                meta = decoded.metadata
                if not (
                    decoded.api_version == "v1" and decoded.kind in kinds and meta.uid and meta.name and meta.namespace
                ):
                    return False
                pod = pods[f"{meta.namespace}/{meta.name}"] = self._interner.pod(_without_last_applied(decoded))
                self._check_live_pod(pod)
                if LAST_APPLIED in meta.annotations:
                    self.pod_manifests[pod.key] = meta.annotations[LAST_APPLIED]
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError, InputError):
            return False
        self.live[Pod].update(pods)
        return True

    def _check_live_pod(self, pod: Pod) -> None:
        """Validate a live pod. Replicas share their containers and statuses, so a shared one is checked only once."""
        spec, status = pod.spec, pod.status
        if spec.volumes or not spec.containers or id(spec.containers) not in self._checked:
            check_pod_spec(spec, live=True)
            self._checked[id(spec.containers)] = spec.containers
        if status.init_container_statuses or id(status.container_statuses) not in self._checked:
            check_pod_status(status)
            self._checked[id(status.container_statuses)] = status.container_statuses

    def add(self, written: Object, data: bytes, file: str, *, redacted: bool = False, is_whole: bool = False) -> None:
        """Validate and keep an object, whose whole JSON is `data`. It is `redacted` if it came from a snapshot."""
        obj = self.identified(_without_last_applied(written), file)
        live = bool(obj.metadata.uid)
        self._check(obj, data, file)
        if isinstance(obj, Node):
            self.coverage.note_node(obj, data)
            obj = self._note_node(obj, file)
        template = _template(obj, data) if isinstance(obj, Workload) else b""
        if not live:
            template = data if isinstance(obj, Pod) else template
            self.manifests.append(Manifest(obj, file, template, not written.name, data, is_whole))
            return
        self.live[type(obj)][obj.key] = self._interner.pod(obj) if isinstance(obj, Pod) else obj
        last_applied = written.metadata.annotations.get(LAST_APPLIED)
        if template:
            fingerprints = obj.metadata.annotations.get(FINGERPRINT, "").split() if redacted else ()
            self.templates[WorkloadRef.of(obj)] = LiveJson(template, redacted, file, tuple(fingerprints))
            if redacted and not fingerprints and isinstance(obj, Workload):
                self.live[type(obj)][obj.key] = without_gang_checksums(obj)
        if template and obj.controller is None:
            self.coverage.note_workload(obj, data)
        if isinstance(obj, Pod) and last_applied:
            self.pod_manifests[obj.key] = last_applied
        elif _is_merged_with(obj, was_applied=bool(last_applied) or APPLIED_FIELDS in obj.metadata.annotations):
            self.documents[WorkloadRef.of(obj)] = LiveJson(msgspec.json.format(data, indent=-1), redacted, file)

    def _check(self, obj: Object, data: bytes, file: str) -> None:
        kind, live = type(obj).__name__, bool(obj.metadata.uid)
        field_warnings = [] if live else list(slips(plain(data, file), kind))
        if not live and isinstance(obj, Pod | Workload):
            field_warnings += [(Code.INVALID_NAME, problem) for problem in unacceptable_names(obj)]
        try:
            check(obj)
        except InputError as error:
            problem = "; ".join((error.problem, *(warning for _, warning in field_warnings)))
            raise InputError(problem, file=file, subject=f"{kind} {obj.key}", field=error.field) from None
        for code, field_warning in field_warnings:
            self.warn(code, file, kind, obj.key, field_warning)

    def identified(self, obj: Object, file: str) -> Object:
        """Return the object with its name and, if it is live, its namespace filled in."""
        meta = obj.metadata
        if not meta.name and not meta.generate_name:
            raise InputError("is required", file=file, subject=type(obj).__name__, field="metadata.name")
        name = meta.name or generated_name(meta.generate_name, str(len(self.manifests)))
        # A manifest's namespace may depend on the kubeconfig, which is read later.
        namespace = (meta.namespace or ("default" if meta.uid else "")) if obj.NAMESPACED else ""
        return replace(obj, metadata=replace(meta, name=name, namespace=namespace))

    def _note_node(self, node: Node, file: str) -> Node:
        """Record a node's file, refuse a duplicate, and default its allocatable resources to its capacity.

        A manifest with no capacity only edits an existing node, so it is not recorded.
        """
        status = node.status
        if node.metadata.uid or status.capacity or status.allocatable:
            if node.name in self._node_files:
                problem = f"is a duplicate of the node at {self._node_files[node.name]}"
                raise InputError(problem, file=file, subject=f"Node {node.name}", field="metadata.name")
            self._node_files[node.name] = file
        return node if status.allocatable else replace(node, status=replace(status, allocatable=status.capacity))

    def warn(self, code: Code, file: str, kind: str, key: str, problem: str) -> None:
        namespace, _, name = key.rpartition("/")
        self.diagnostics.append(code.finding(problem, at=file, about=WorkloadRef(kind, namespace, name)))


def _is_merged_with(obj: Object, *, was_applied: bool) -> bool:
    """Whether applying could remove a field of this live object that bears on placement."""
    if isinstance(obj, Node):
        return was_applied
    kinds = Workload | Namespace | PodDisruptionBudget | ResourceQuota | LimitRange
    return isinstance(obj, kinds) and obj.controller is None


def _template(workload: Workload, data: bytes) -> bytes:
    """Return a workload's pod template as JSON.

    It is not kept for a CronJob's live Job, nor for a Deployment's ReplicaSet that has no replicas, since no manifest
    is compared with those.
    """
    owner = workload.controller if workload.metadata.uid else None
    if owner and (owner.kind == "CronJob" or (isinstance(workload, ReplicaSet) and workload.spec.replicas == 0)):
        return b""
    spec = msgspec.json.decode(data, type=_Templated).spec
    if isinstance(workload, CronJob):
        spec = spec and spec.job_template and spec.job_template.spec
    return msgspec.json.format(spec.template, indent=-1) if spec and bytes(spec.template).startswith(b"{") else b""


def _without_last_applied(obj: T) -> T:
    """Drop the last-applied annotation, which repeats the whole object, including environment values."""
    meta = obj.metadata
    if LAST_APPLIED not in meta.annotations:
        return obj
    annotations = {key: value for key, value in meta.annotations.items() if key != LAST_APPLIED}
    return replace(obj, metadata=replace(meta, annotations=annotations))
