"""The findings about the inputs as a whole: what the cluster's files lack, and a namespace that was not given."""

from collections.abc import Iterator, Sequence

from berth.base.text import some
from berth.controlplane.state import WORKLOAD_KINDS, ClusterState
from berth.manifests.inventory import Inventory
from berth.manifests.kinds import KINDS, OPTIONAL_KINDS
from berth.manifests.records import Manifest
from berth.model.devices import DEVICE_KINDS
from berth.model.diagnostics import Code, Diagnostic
from berth.model.node import Node
from berth.model.pod import Pod
from berth.model.policy import Namespace
from berth.model.workloads import Workload, WorkloadRef

STORAGE_KINDS = frozenset(
    {"StorageClass", "PersistentVolume", "PersistentVolumeClaim"}
    | {"CSINode", "CSIDriver", "CSIStorageCapacity", "VolumeAttachment"}
)
_SELDOM_NEEDED = STORAGE_KINDS | {kind.__name__ for kind in DEVICE_KINDS} | {"PodDisruptionBudget", "Service"}
"""Lacking one of these is a doubt only for pods with claims, or for a drain. Services only affect scores."""
_ALL_PODS = "kubectl get pods -A -o json"


def about_cluster(inventory: Inventory, manifests: Sequence[Manifest], *, has_pods: bool) -> Iterator[Diagnostic]:
    live = inventory.live
    optional = inventory.unreadable & (_SELDOM_NEEDED | {kind.__name__ for kind in OPTIONAL_KINDS})
    for code, names in ((Code.FORBIDDEN_KIND, inventory.unreadable - optional), (Code.KIND_NOT_READ, optional)):
        if kinds := ", ".join(sorted(names)):
            problem = f"not allowed to list every {kinds}; the answer leaves out what could not be read"
            yield code.finding(problem, supply=f"permission to list {kinds}")
    if live[Node] and not (inventory.complete or "Pod" in inventory.unreadable):
        yield from _about_pods(inventory, has_pods=has_pods)
    if limits := sorted(unlisted_kinds(inventory) & {"LimitRange", "ResourceQuota", "MutatingWebhookConfiguration"}):
        plurals = ",".join(kind.PLURAL for kind in KINDS if kind.__name__ in limits)
        problem = f"the dump shows no {' or '.join(limits)}, so the plan assumes that there is none"
        yield Code.KIND_NOT_READ.finding(problem, at=inventory.node_file, supply=f"kubectl get {plurals} -A -o json")
    if live[Namespace] and not inventory.coverage.missing_pods:
        known = live[Namespace].keys() | {
            manifest.obj.name for manifest in manifests if isinstance(manifest.obj, Namespace)
        }
        users = {
            manifest.obj.namespace: manifest
            for manifest in reversed(manifests)
            if isinstance(manifest.obj, Pod | Workload)
        }
        for name in sorted(users.keys() - known):
            problem = f"namespace {name} does not exist; it is planned as if it were created first, with no labels"
            yield Code.MISSING_NAMESPACE.finding(
                problem, at=users[name].file, supply=f"a manifest of the Namespace {name}"
            )


def _about_pods(inventory: Inventory, *, has_pods: bool) -> Iterator[Diagnostic]:
    if not has_pods:
        problem = f"the dump holds nodes but no pods, so every node looks empty; add `{_ALL_PODS}`"
        code = Code.NO_PODS if inventory.is_hand_assembled else Code.MISSING_PODS
        yield code.finding(problem, at=inventory.node_file, supply=_ALL_PODS)
    elif reason := why_pods_are_missing(inventory):
        problem = (
            f"{reason}, so nodes look emptier than they are; add `{_ALL_PODS}`, or take the dump with --all-namespaces"
        )
        yield Code.MISSING_PODS.finding(problem, at=inventory.node_file, supply=_ALL_PODS)


def why_pods_are_missing(inventory: Inventory) -> str:
    if inventory.snapshots and not inventory.coverage.pod_lists:
        return inventory.coverage.missing_pods
    is_whole = inventory.complete or inventory.is_hand_assembled or not inventory.live[Pod]
    return "" if is_whole else inventory.coverage.why_pods_are_missing(inventory.live)


def unlisted_kinds(inventory: Inventory) -> set[str]:
    """Return the kinds of which the cluster may have objects, though none was read. Forbidden kinds are not counted."""
    if any(not header.kinds and header.complete for header in inventory.snapshots.values()):
        # The first release's snapshots do not say which kinds they listed.
        return {kind.__name__ for kind in (*OPTIONAL_KINDS, *DEVICE_KINDS) if not inventory.live[kind]}
    if (inventory.complete and not inventory.snapshots) or inventory.is_hand_assembled or not inventory.live[Node]:
        return set()
    return inventory.coverage.unlisted(inventory.live) - inventory.unreadable


def forgotten_namespace(inventory: Inventory, state: ClusterState, namespace: str) -> Iterator[Diagnostic]:
    """Find the workloads that go to the default namespace, though one of that name runs in another."""
    elsewhere: dict[tuple[str, str], list[str]] = {}
    for kind in WORKLOAD_KINDS.values():
        for live in state.of(kind).values():
            elsewhere.setdefault((kind.__name__, live.name), []).append(live.namespace)
    for manifest in inventory.manifests:
        obj = manifest.obj
        # `helm template` writes the default namespace into the manifests.
        from_helm = obj.namespace == namespace and obj.metadata.labels.get("app.kubernetes.io/managed-by") == "Helm"
        found = sorted(elsewhere.get((type(obj).__name__, obj.name), ()))
        if found and namespace not in found and (from_helm or not obj.namespace):
            problem = (
                f"it is planned as a new workload, though one of this name runs in {some(found)}; "
                f"pass `-n {found[0]}` to update that, or `-n {namespace}` to confirm"
            )
            name = WorkloadRef(type(obj).__name__, namespace, obj.name)
            yield Code.OTHER_NAMESPACE.finding(problem, at=manifest.file, about=name, supply=f"-n {found[0]}")
