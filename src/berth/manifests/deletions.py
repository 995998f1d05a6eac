"""Reads `--delete`: the objects that a release removes."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from berth.base.errors import InputError
from berth.controlplane.state import WORKLOAD_KINDS, ClusterState
from berth.manifests.dry_run import settle
from berth.manifests.files import read_files
from berth.manifests.hooks import is_hook
from berth.manifests.inventory import Inventory
from berth.manifests.kinds import KINDS
from berth.model.meta import Object
from berth.model.node import Node
from berth.model.pod import Pod
from berth.model.workloads import WorkloadRef, kind_named

_SHORT_NAMES = {
    "no": "Node",
    "ns": "Namespace",
    "svc": "Service",
    "pdb": "PodDisruptionBudget",
    "pc": "PriorityClass",
    "limits": "LimitRange",
    "quota": "ResourceQuota",
    "sc": "StorageClass",
    "pv": "PersistentVolume",
    "pvc": "PersistentVolumeClaim",
}


@dataclass(frozen=True, slots=True)
class Deletion:
    kind: type[Object] | None
    """None for `NAMESPACE/NAME`, which is how Berth prints a workload."""
    namespace: str
    name: str
    is_named: bool
    """Whether it was given as `KIND/NAME`, and not in a file."""


def read_deletions(texts: Iterable[str]) -> list[Deletion]:
    """Each text is a file or a folder of manifests, `KIND/NAME`, `KIND/NAMESPACE/NAME` or `NAMESPACE/NAME`."""
    return [
        deletion
        for text in map(str, texts)
        for deletion in (_in_files(text) if Path(text).exists() else [_named(text)])
    ]


def _in_files(path: str) -> Iterator[Deletion]:
    inventory = Inventory()
    read_files(inventory, [path])
    settle(inventory)
    written = (manifest.obj for manifest in inventory.manifests if not is_hook(manifest))
    for obj in (*written, *(obj for objects in inventory.live.values() for obj in objects.values())):
        if obj.metadata.annotations.get("helm.sh/resource-policy") != "keep":
            yield Deletion(type(obj), obj.namespace, obj.name, is_named=False)


def _named(text: str) -> Deletion:
    first, _, key = text.replace(" ", "/", 1).partition("/")
    word = first.lower().partition(".")[0]
    word = (kind_named(word) or _SHORT_NAMES.get(word, word)).lower()
    kind = next((kind for kind in KINDS if word in (kind.__name__.lower(), kind.PLURAL)), None)
    namespace, _, name = key.rpartition("/")
    if not key or (kind is None and namespace):
        raise _not_understood(text)
    return Deletion(kind, namespace if kind else first, name, is_named=True)


def _kind_of(deletion: Deletion, state: ClusterState) -> type[Object]:
    if deletion.kind:
        return deletion.kind
    key = f"{deletion.namespace}/{deletion.name}"
    kinds = [kind for kind in (*WORKLOAD_KINDS.values(), Pod) if key in state.of(kind)]
    if not kinds:
        raise _not_understood(key)
    if len(kinds) > 1:
        choices = " or ".join(f"{kind.__name__}/{key}" for kind in kinds)
        raise InputError(f"several objects have that name; write {choices}", field="--delete")
    return kinds[0]


def _not_understood(text: str) -> InputError:
    problem = f"{text!r} is neither a file nor KIND/NAME, such as deploy/web, of a kind that affects placement"
    return InputError(problem, field="--delete")


def deleted_objects(
    deletions: Iterable[Deletion], state: ClusterState, applied: set[WorkloadRef], namespace: str
) -> dict[WorkloadRef, Object]:
    """Return the live objects to delete. One that is in a file, and among the `applied` manifests too, stays."""
    found = {}
    for deletion in deletions:
        kind = _kind_of(deletion, state)
        name = WorkloadRef(kind.__name__, (deletion.namespace or namespace) if kind.NAMESPACED else "", deletion.name)
        live = state.of(kind).get(name.key)
        if kind is Node:
            raise InputError(f"to take {name} away, use --drain or --lose", field="--delete")
        if live is None and deletion.is_named:
            raise InputError(f"there is no {name}", field="--delete")
        if live and (deletion.is_named or name not in applied):
            found[name] = live
    return found
