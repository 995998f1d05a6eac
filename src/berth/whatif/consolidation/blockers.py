"""Finds the nodes that must stay, whatever capacity the others have free."""

from collections.abc import Hashable, Iterator

from berth.controlplane.control_plane import ControlPlane
from berth.controlplane.state import has_custom_owner, owner_of
from berth.model.diagnostics import Code
from berth.model.node import CORDON, Node
from berth.model.pod import Pod, is_daemon_or_static, is_ready
from berth.model.volumes import PersistentVolumeClaim
from berth.model.workloads import WorkloadRef
from berth.nodegroups.disruption import EMPTY, UNDERUTILIZED, allowed_at_once
from berth.nodegroups.taints import may_be_protected, node_protection, pod_protection
from berth.simulator.demand import Demand
from berth.whatif.consequences import lasting_finalizer
from berth.whatif.consolidation.risks import is_going
from berth.whatif.control_plane_loss import runs_control_plane
from berth.whatif.gaps import missing_volumes
from berth.whatif.local_volumes import unused_local_claims
from berth.whatif.simulation import Simulation
from berth.whatif.verdict import accept_argument

_VIRTUAL = {("eks.amazonaws.com/compute-type", "fargate"), ("type", "virtual-kubelet")}


def blockers(simulation: Simulation, plane: ControlPlane, demand: Demand) -> dict[str, str]:
    """Return the first reason for each such node. The engine must show the state that `demand` was read from."""
    found = {node.name: reason for node in demand.nodes if (reason := next(_of_node(simulation, node), None))}
    of_alike: dict[Hashable, str | None] = {}
    for pod, row, index in zip(demand.pods, demand.pod_rows.tolist(), demand.pod_classes.tolist(), strict=True):
        node, alike = pod.spec.node_name, demand.classes[index]
        if row < 0 or node in found:
            continue
        stored = plane.store.get(Pod, pod.key) or pod
        state = stored.status.phase, is_ready(stored), stored.metadata.finalizers
        key = pod.namespace, pod.controller, tuple(pod.metadata.labels.items()), state
        if key not in of_alike:
            of_alike[key] = _why_not_evicted(simulation, plane, stored)
        if reason := of_alike[key]:
            found[node] = f"pod {pod.key} {reason}"
        elif not plane.api.is_reachable(node):
            found[node] = f"it is unreachable, so no kubelet would confirm that pod {pod.key} has stopped"
        elif alike.nodes in (0, 1 << row):
            found[node] = f"pod {pod.key} can run on no other node, " + (
                f"given where its volume {alike.volume} is"
                if alike.volume
                else "since none meets its node selector, node affinity and tolerations"
            )
    claims = plane.store.all(PersistentVolumeClaim)
    for node, claim in unused_local_claims(simulation.scenario.cluster.state, claims, demand.nodes):
        reason = f"it holds the volume of the claim {claim}, which no pod uses; move the data, or delete the claim"
        found.setdefault(node, reason)
    return found


def doubtful(demand: Demand) -> set[str]:
    """Return the nodes with a pod that tolerates a cordon. The scheduler is likely to put it on a drained node."""
    tolerates = [
        any(toleration.covers(CORDON) for toleration in alike.pod.spec.tolerations) for alike in demand.classes
    ]
    return {pod.spec.node_name for pod, index in zip(demand.pods, demand.pod_classes, strict=True) if tolerates[index]}


def _of_node(simulation: Simulation, node: Node) -> Iterator[str]:
    if runs_control_plane(node):
        yield "it is a control plane node"
    if not _VIRTUAL.isdisjoint(node.metadata.labels.items()):
        yield "it is a virtual node, so there is no machine to remove"
    if annotation := node_protection(node):
        yield f"it has the annotation {annotation}"
    for pod in filter(may_be_protected, simulation.engine.pods_on(node.name)):
        annotation = pod_protection(pod, simulation.scenario.time)
        if not annotation or pod.terminating or simulation.engine.is_assumed(pod.key):
            continue
        # Karpenter honours its annotation on DaemonSet pods too, and Cluster Autoscaler does not.
        if annotation.startswith("karpenter.sh/") or not is_daemon_or_static(pod):
            yield f"pod {pod.key} has the annotation {annotation}: {pod.metadata.annotations[annotation]}"
    if (group := simulation.node_groups.group_of(node)) and group.pool and not is_going(node):
        reason = EMPTY if all(map(is_daemon_or_static, simulation.engine.pods_on(node.name))) else UNDERUTILIZED
        budget = Code.NODE_POOL_BUDGET.finding("", about=WorkloadRef.of(group.pool))
        if not (allowed_at_once(group.pool, reason, 1) or simulation.accepts(budget)):
            yield (
                f"a disruption budget of {group} allows no {reason} node to go; "
                f"raise it, or give --accept {accept_argument(budget)}"
            )


def _why_not_evicted(simulation: Simulation, plane: ControlPlane, pod: Pod) -> str | None:
    owner = owner_of(pod)
    if owner is None:
        return "has no controller to bring it back"
    if refusal := plane.api.budgets.refusal(pod):
        return f"cannot be evicted: {refusal.reason}"
    if has_custom_owner(pod) and not simulation.accepts(doubt := Code.UNKNOWN_OWNER.finding("", about=owner)):
        return f"belongs to {owner}, which may not replace it; if it does, give --accept {accept_argument(doubt)}"
    workload, name = simulation.scenario.workload_of(pod), lasting_finalizer(pod)
    if name and not simulation.accepts(doubt := Code.POD_FINALIZER.finding("", about=workload)):
        return f"has the finalizer {name}; if a controller removes it, give --accept {accept_argument(doubt)}"
    if gap := next(missing_volumes(simulation.scenario, {workload: pod}), None):
        return f"has volumes that Berth has not read (supply: {gap.supply})"
    return None
