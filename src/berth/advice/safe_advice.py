"""The limits on fixes: what a careful engineer would not do, although it would make a pod schedulable."""

import re
from functools import lru_cache

from berth.advice.causes.labels import PLATFORM_LABELS, node_requirements
from berth.controlplane.budgets import DisruptionController
from berth.engine import Engine
from berth.model.labels import ARCH, OS
from berth.model.node import CONTROL_PLANE_LABELS, Node, Taint
from berth.model.pod import Pod
from berth.model.policy import BudgetStatus
from berth.model.quantity import milli
from berth.model.requests import is_extended, pod_requests
from berth.nodegroups.known_taints import is_leaving, is_not_ready, is_temporary
from berth.nodegroups.taints import pod_protection

_RESERVED_TAINTS = (
    *CONTROL_PLANE_LABELS,
    "node-role.kubernetes.io/controlplane",
    "node-role.kubernetes.io/etcd",
    "CriticalAddonsOnly",
    "components.gke.io/gke-managed-components",
    "eks.amazonaws.com/compute-type",
    "sandbox.gke.io/runtime",
    "virtual-kubelet.io/provider",
)
_OUT_OF_SERVICE = re.compile(
    "decommission|delet|disrupt|drain|evict|interrupt|maintenance|not-?ready|quarantin|reboot|remov|retir|shutdown|"
    "terminat|unhealthy|uninitiali|upgrad",
    re.IGNORECASE,
)
"""Clusters have tools of their own that take nodes out of service, so the words in a taint count too."""
_ACCELERATOR = re.compile("accelerator|fpga|gaudi|gpu|inferentia|neuron|nvidia|(?<![a-z])[nt]pu", re.IGNORECASE)
_PLATFORM_VALUES = ("windows", "arm64", "arm", "ppc64le", "s390x")
_SYSTEM_CRITICAL = 2_000_000_000


def is_control_plane(node: Node) -> bool:
    labelled = not node.metadata.labels.keys().isdisjoint(CONTROL_PLANE_LABELS)
    return labelled or any(taint.key in CONTROL_PLANE_LABELS for taint in node.spec.taints)


def is_in_service(node: Node) -> bool:
    """Whether a fix may send a pod to this node: it is Ready, and nothing is taking it away."""
    taints = node.spec.taints
    return not ((taints and _take_out_of_service(taints)) or is_leaving(node) or is_not_ready(node))


@lru_cache(maxsize=256)
def _take_out_of_service(taints: tuple[Taint, ...]) -> bool:
    return any(_OUT_OF_SERVICE.search(str(taint)) for taint in taints if taint.effect != "PreferNoSchedule")


def has_accelerators(node: Node) -> bool:
    return any(_ACCELERATOR.search(name) and milli(amount) for name, amount in node.status.allocatable.items())


def may_tolerate(pod: Pod, node: Node, taint: Taint) -> bool:
    """Whether a taint only sets the node aside for some workloads, of which this pod could be one."""
    if is_temporary(taint) or taint.key in _RESERVED_TAINTS or is_control_plane(node):
        return False
    if taint.key in PLATFORM_LABELS or taint.value.lower() in _PLATFORM_VALUES:
        return any(need.operator == "In" and taint.value.lower() in need.values for need in node_requirements(pod.spec))
    requests = pod_requests(pod.spec)
    if _ACCELERATOR.search(str(taint)) or has_accelerators(node):
        asked = (*requests, *selected_labels(pod, node))
        return bool(pod.spec.resource_claims) or any(map(_ACCELERATOR.search, asked))
    return taint.key in requests or not (is_extended(taint.key) and taint.key in node.status.allocatable)


def selected_labels(pod: Pod, node: Node) -> list[str]:
    """Return, as `key=value`, the node's labels that the pod selects by value, other than its platform."""
    labels = node.metadata.labels
    return [
        f"{need.key}={labels[need.key]}"
        for need in node_requirements(pod.spec)
        if need.operator == "In" and need.key not in PLATFORM_LABELS and labels.get(need.key) in need.values
    ]


def keeps_platform(engine: Engine, pod: Pod, node: Node) -> bool:
    """Whether the node has an operating system and architecture that the pod is already meant for.

    A selector such as `pool=graviton` pins an architecture too, so it is compared with the nodes that it selects.
    """
    spec, labels = pod.spec, node.metadata.labels
    pinned = {need.key.removeprefix("beta.") for need in node_requirements(spec)}
    systems, architectures = engine.label_values(pod, OS), engine.label_values(pod, ARCH)
    expected = spec.os.name if spec.os else "windows" if systems == {"windows"} and spec.node_selector else "linux"
    if OS not in pinned and labels.get(OS, "linux") != expected:
        return False
    return ARCH in pinned or not architectures or labels.get(ARCH) in architectures


def may_move(engine: Engine, disruptions: DisruptionController, pod: Pod, now: float) -> bool:
    """Whether nothing protects a running pod. `disruptions` answers for the budgets that have no status."""
    # A Job's pod would lose its work, and a StatefulSet's replacement would compete for the same capacity.
    if not (pod.controller and pod.controller.kind in ("ReplicaSet", "ReplicationController")):
        return False
    if pod.terminating or engine.is_assumed(pod.key) or pod.priority >= _SYSTEM_CRITICAL or pod_protection(pod, now):
        return False
    budgets = engine.budgets_for(pod)
    if len(budgets) != 1:
        return not budgets  # The API server evicts no pod that has several.
    if budgets[0].status == BudgetStatus():
        return budgets[0].key in disruptions.budgets_of(pod) and not disruptions.refusal(pod)
    return budgets[0].status.disruptions_allowed > 0
