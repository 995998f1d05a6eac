"""The findings about a pool upgrade that its pods do not show: limits, Karpenter's rules, and unused volumes."""

from collections import Counter
from collections.abc import Container, Iterator, Sequence

from berth.base.text import counted, some
from berth.model.diagnostics import Code, Diagnostic
from berth.model.node import Node
from berth.model.node_autoscalers import NodePool
from berth.model.quantity import format_amount
from berth.model.volumes import PersistentVolumeClaim
from berth.model.workloads import WorkloadRef
from berth.nodegroups.discovery import Group
from berth.nodegroups.disruption import DRIFTED, allowed_at_once
from berth.nodegroups.groups import total_capacity
from berth.nodegroups.known_taints import is_leaving
from berth.nodegroups.taints import DO_NOT_DISRUPT, karpenter_protects
from berth.simulator.pool_upgrade import Replacement
from berth.whatif.local_volumes import unused_local_claims
from berth.whatif.simulation import Simulation


def about_pools(simulation: Simulation, old: Sequence[Node], asked: Replacement) -> Iterator[Diagnostic]:
    """Only the final size must be within the limits. Karpenter and the managed pools let a surge exceed them."""
    groups, going = simulation.node_groups, {node.name for node in old}
    coming: dict[Group | None, list[Node]] = {}
    for node in (asked.new(number).node for number in range(asked.count)):
        coming.setdefault(groups.group_of(node), []).append(node)
    for group in groups.groups:
        replaced = [node for node in groups.nodes_of(group) if node.name in going]
        if group in coming:
            counting = (node for node in replaced if not (group.pool and is_leaving(node)))
            before = Counter(groups.in_use(group))
            yield from _over_limit(group, before, before - total_capacity(counting) + total_capacity(coming[group]))
        if group.pool and replaced:
            yield from _held_by_karpenter(simulation, group.pool, replaced, len(groups.nodes_of(group)))


def lost_volumes(simulation: Simulation, old: Container[str]) -> Iterator[Diagnostic]:
    """A local volume that a pod uses strands that pod, and so fails the plan. This finds the others."""
    state = simulation.scenario.cluster.state
    for node, claim in unused_local_claims(state, state.of(PersistentVolumeClaim).values(), state.of(Node).values()):
        if node in old:
            problem = f"the volume of the claim {claim}, which no pod uses, would be lost with the node {node}"
            yield Code.LOCAL_VOLUME_LOST.finding(problem, supply="a copy of the data, or --accept if it is not needed")


def _over_limit(group: Group, before: Counter[str], after: Counter[str]) -> Iterator[Diagnostic]:
    for name, limit in {"nodes": group.limits.max_nodes, **group.limits.resources}.items():
        # A managed pool that is over its autoscaler's maximum can still be upgraded at its present size.
        if limit is not None and after[name] > limit and (group.pool or after[name] > before[name]):
            has, most = (
                counted(amount, "node") if name == "nodes" else f"{format_amount(name, amount)} {name}"
                for amount in (after[name], limit)
            )
            problem = f"the upgrade gives {group} {has}, and its limit in {group.source} is {most}"
            yield Code.OVER_GROUP_LIMIT.finding(problem, supply="a higher limit, or --accept if you raise it first")


def _held_by_karpenter(simulation: Simulation, pool: NodePool, old: Sequence[Node], size: int) -> Iterator[Diagnostic]:
    reasons = [reason for node in old if (reason := _protection(simulation, pool, node))]
    if not allowed_at_once(pool, DRIFTED, size):
        reasons.insert(0, f"a disruption budget allows no node to be replaced as {DRIFTED}")
    if reasons:
        yield Code.KARPENTER_WAITS.finding(
            f"Karpenter would not finish this upgrade: {some(reasons, separator='; ')}",
            about=WorkloadRef.of(pool),
            supply="a change of that, or --accept if you drain the nodes yourself",
        )


def _protection(simulation: Simulation, pool: NodePool, node: Node) -> str | None:
    if node.metadata.annotations.get(DO_NOT_DISRUPT) == "true":
        return f"node {node.name} has {DO_NOT_DISRUPT}"
    if pool.spec.template.spec.termination_grace_period:
        return None  # Karpenter deletes the pods at the end of it.
    scenario = simulation.scenario
    pods = (pod for pod in scenario.cluster.state.pods_on(node.name) if not (pod.terminating or pod.finished))
    held = (pod for pod in pods if karpenter_protects(pod, scenario.time))
    return next((f"pod {pod.key} on {node.name} has {DO_NOT_DISRUPT}" for pod in held), None)
