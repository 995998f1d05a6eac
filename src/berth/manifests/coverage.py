"""Works out what a dump leaves out, from how it was printed and from what its objects say of each other."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

import msgspec

from berth.base.text import counted, some
from berth.controlplane.state import ClusterState, claims_of, deployment_by_name, owner_of
from berth.manifests.kinds import KINDS
from berth.model.admission import PriorityClass
from berth.model.meta import Model, Object
from berth.model.node import Node
from berth.model.pod import Pod
from berth.model.policy import Namespace
from berth.model.volumes import PersistentVolume, StorageClass
from berth.model.workloads import WorkloadRef

_REAL_KUBELET = re.compile(rb'"containerRuntimeVersion"\s*:\s*"(?:containerd|cri-o|docker)://')
_FORBIDDEN = re.compile(r"\(Forbidden\): (\w+)")
_BUILT_IN_NAMESPACES = 4
"""Every cluster has default, kube-system, kube-public and kube-node-lease, and the last two have no pods."""
_MANY_NODES = 10
_FEW_PODS = 3
"""So many pods may come and go while a dump is taken."""
_SYSTEM_NAMESPACES = ("kube-", "openshift-")
_EKS_COMPUTE_TYPE = "eks.amazonaws.com/compute-type"


class _Counts(Model, frozen=True):
    replicas: int = 0
    current_number_scheduled: int = 0
    active: int = 0


class _WithCounts(Model, frozen=True):
    status: _Counts = _Counts()


_decode_counts = msgspec.json.Decoder(_WithCounts).decode


def pods_counted(workload: bytes) -> int:
    """Return how many pods a workload's status counts."""
    try:
        status = _decode_counts(workload).status
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return 0
    return status.replicas or status.current_number_scheduled or status.active


@dataclass
class Coverage:
    """The signs, noted while files are read, of how much of the cluster they hold."""

    listed: set[str] = field(default_factory=set)
    """The kinds of which there is a list, even an empty one."""
    pod_lists: int = 0
    has_versions: bool = False
    """Whether the nodes have a `resourceVersion`, and so came from an API server."""
    has_kubelets: bool = False
    """Whether real kubelets report for the nodes. Then some pods run in kube-system."""
    missing_pods: str = ""
    """Why pods are missing, if the form of the dump shows that they are."""
    running: dict[WorkloadRef, int] = field(default_factory=dict)
    """How many pods each workload's status counts."""
    has_more_pages: bool = False
    """Whether the last list of pods has a `continue` token."""

    def note_list(self, kind: str, *, continues: bool = False) -> None:
        self.listed.add(kind)
        if kind == "Pod":
            self.pod_lists += not continues
            self.has_more_pages = continues

    def note_node(self, node: Node, data: bytes) -> None:
        if node.metadata.uid and node.metadata.resource_version:
            self.has_versions = True
        if node.metadata.uid and not self.has_kubelets:
            self.has_kubelets = bool(_REAL_KUBELET.search(data))

    def note_workload(self, workload: Object, data: bytes) -> None:
        if not workload.terminating and (count := pods_counted(data)):  # A deleted one's status stays as it was.
            self.running[WorkloadRef.of(workload)] = count

    def why_pods_are_missing(self, live: Mapping[type[Object], Mapping[str, Object]]) -> str:
        """Say what shows that a dump lacks pods, if anything does."""
        if self.missing_pods:
            return self.missing_pods
        if self.has_more_pages:
            return "the dump holds only the first pages of a longer list of pods"
        state = ClusterState(live)
        pods, nodes = state.of(Pod).values(), state.of(Node)
        namespaces = sorted({pod.metadata.namespace for pod in pods})
        only = f"the dump holds only the pods of {some(namespaces)}"
        # `cluster-info dump` and support bundles have a list for each namespace that they cover.
        needed = len(state.of(Namespace)) or max(len(namespaces) + 2, _BUILT_IN_NAMESPACES)
        if max(len(namespaces), 2) <= self.pod_lists < needed:
            return only
        if len(namespaces) <= 2 and not state.of(Namespace) and self.pod_lists < _BUILT_IN_NAMESPACES:
            used = len(nodes.keys() & {pod.spec.node_name for pod in pods})
            if len(nodes) >= _MANY_NODES and used * 5 <= len(nodes):
                return f"{only}, and {len(nodes) - used:,} of its {len(nodes):,} nodes have no pod at all"
        if self.has_kubelets and len(namespaces) == 1 and namespaces != ["kube-system"]:
            return only
        # EKS Auto Mode runs its system software outside pods.
        runs_system_pods = any(node.metadata.labels.get(_EKS_COMPUTE_TYPE) != "auto" for node in nodes.values())
        if self.has_kubelets and runs_system_pods and not any(n.startswith(_SYSTEM_NAMESPACES) for n in namespaces):
            return f"{only}, and none of kube-system"
        return self._workloads_without_pods(state) or self._too_few_pods(len(pods))

    def _too_few_pods(self, present: int) -> str:
        """A dump that was filtered by node or by label may keep some pods of every workload."""
        total = sum(self.running.values())
        if total - present > max(_FEW_PODS, total // 10):
            return f"the dump holds {counted(present, 'pod')}, and its workloads count {total:,}"
        return ""

    def _workloads_without_pods(self, state: ClusterState) -> str:
        """A few pods come and go while a dump is taken, so only a workload with none at all counts."""
        if not self.running:
            return ""
        samples = {pod.metadata.owner_references: pod for pod in state.of(Pod).values()}.values()
        owners = {owner for pod in samples for owner in (owner_of(pod), deployment_by_name(pod))}
        absent = [
            name
            for name in self.running
            if name not in owners
            and owners.isdisjoint(state.replica_sets_of(name) if name.kind == "Deployment" else ())
        ]
        count = counted(sum(self.running[name] for name in absent), "pod")
        return f"the dump lacks the {count} of {some(list(map(str, absent)))}" if absent else ""

    def unlisted(self, live: Mapping[type[Object], Mapping[str, Object]]) -> set[str]:
        """Return the kinds that a command's output has none of, and that it probably did not ask for.

        `kubectl get` shows no sign of a kind that has no objects. Every cluster has PriorityClasses, though few people
        ask for them, so a dump with those is taken to come from the full command.
        """
        if not (self.has_versions or self.has_kubelets or self.listed) or (live.get(PriorityClass) and not self.listed):
            return set()
        absent = {kind.__name__ for kind in KINDS if not live.get(kind)} - self.listed
        if "PersistentVolumeClaim" in absent and _has_unused_storage(ClusterState(live)):
            absent.remove("PersistentVolumeClaim")
        return absent


def _has_unused_storage(state: ClusterState) -> bool:
    """Whether a dump has storage, and no sign of any claim. `kubectl get pvc,pv,sc` prints that if there is none."""
    volumes = state.of(PersistentVolume).values()
    return (
        bool(volumes or state.of(StorageClass))
        and not any(volume.status.phase == "Bound" for volume in volumes)
        and not any(claim for pod in state.of(Pod).values() for claim in claims_of(pod))
    )


def forbidden_kind(line: str) -> str | None:
    """Return the kind that kubectl's `Error from server (Forbidden)` names, if it bears on placement."""
    found = _FORBIDDEN.search(line)
    return next((kind.__name__ for kind in KINDS if found and found[1] == kind.PLURAL), None)
