"""The findings about what a plan gives up or relies on, though every evicted pod runs again."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence, Set

from msgspec.structs import replace

from berth.base.text import counted, some
from berth.model.diagnostics import Code, Diagnostic
from berth.model.node import Node
from berth.model.pod import Pod, is_daemon, is_daemon_or_static
from berth.model.workloads import CronJob, Deployment, StatefulSet, WorkloadRef, template_of
from berth.nodegroups.discovery import Source
from berth.nodegroups.disruption import UNDERUTILIZED, allowed_at_once
from berth.nodegroups.known_taints import is_leaving
from berth.nodegroups.prices import capacity_type
from berth.nodegroups.taints import TAINT, find_taint
from berth.simulator.templates import owner_of
from berth.whatif.consolidation.replay import Move
from berth.whatif.gaps import missing_volumes
from berth.whatif.simulation import Simulation

_SERVICES = ("Deployment", "StatefulSet")


def is_going(node: Node) -> bool:
    """Whether something is removing the node already. Berth's own autoscaler takes its taint off again if need be."""
    return node.terminating or (is_leaving(node) and not find_taint(node, TAINT))


def risks(
    simulation: Simulation, nodes: Mapping[str, Node], remove: Sequence[str], moves: Sequence[Move]
) -> Iterator[Diagnostic]:
    """`nodes` are the present ones and those that the plan adds. The engine must show the live cluster."""
    scenario, homes, claiming = simulation.scenario, _Homes(), dict[WorkloadRef, Pod]()
    targets, gone = {move.pod: move.to for move in moves}, set(remove)
    statics: dict[str, set[str]] = {}
    for name in nodes:
        for pod in simulation.engine.pods_on(name):
            if pod.terminating or is_daemon(pod):
                continue
            if is_daemon_or_static(pod):
                statics.setdefault(owner_of(pod), set()).add(name)
                continue
            workload = scenario.workload_of(pod)
            homes.add(workload, name, targets.get(pod.key, name))
            if any(volume.claim_name(pod.name) for volume in pod.spec.volumes):
                claiming.setdefault(workload, pod)
    yield from missing_volumes(scenario, claiming)
    if not remove:
        return
    in_use = {name for names in homes.after.values() for name in names} - gone
    if going := sorted(name for name in in_use if name in nodes and is_going(nodes[name])):
        problem = f"the plan leaves pods on nodes that are being removed already: {some(going)}"
        yield Code.NODE_LEAVING.finding(problem, supply="a second run, once those nodes have gone")
    for owner, names in statics.items():
        if names <= gone:
            name = owner.removeprefix("static/").removesuffix("-")
            problem = f"the static pod {name} runs only on {some(sorted(names))}, and nothing starts it elsewhere"
            yield Code.STATIC_POD_LOST.finding(problem, supply="its manifest on a node that stays")
    yield from homes.findings({name for name, node in nodes.items() if capacity_type(node) == "spot"})
    yield from _about_groups(simulation, [nodes[name] for name in remove])
    yield from _idle_workloads(simulation, nodes, gone)


class _Homes:
    """The nodes of each workload's pods, before and after a plan."""

    def __init__(self) -> None:
        self.before: dict[WorkloadRef, set[str]] = {}
        self.after: dict[WorkloadRef, set[str]] = {}

    def add(self, workload: WorkloadRef, before: str, after: str) -> None:
        self.before.setdefault(workload, set()).add(before)
        self.after.setdefault(workload, set()).add(after)

    def findings(self, spot: set[str]) -> Iterator[Diagnostic]:
        services = [
            (str(name), self.before[name], after) for name, after in self.after.items() if name.kind in _SERVICES
        ]
        if together := sorted(name for name, before, after in services if len(after) == 1 < len(before)):
            problem = f"all the replicas of {some(together)} may end on one node"
            yield Code.LESS_RESILIENT.finding(problem, supply="pod anti-affinity or a topology spread constraint")
        if cheap := sorted(name for name, before, after in services if after <= spot and not before <= spot):
            problem = f"all the replicas of {some(cheap)} may end on spot nodes"
            yield Code.LESS_RESILIENT.finding(problem, supply="a node selector for on-demand nodes")


def _idle_workloads(simulation: Simulation, nodes: Mapping[str, Node], gone: Set[str]) -> Iterator[Diagnostic]:
    """Find the CronJobs, and the workloads that are scaled to 0, whose next pod fits only nodes that go for good."""
    scenario, engine, group_of = simulation.scenario, simulation.engine, simulation.node_groups.group_of
    refilled = {group_of(node) for name, node in nodes.items() if engine.node(name) is None}
    refilled.update(group for group in simulation.node_groups.groups if group.source is not Source.LABELS)
    lost = [name for name in gone if group_of(nodes[name]) not in refilled]
    kept = [name for name in nodes if name not in gone and engine.node(name)]
    for name, workload in scenario.workloads.items() if lost else ():
        is_scaled_down = isinstance(workload, Deployment | StatefulSet) and workload.spec.replicas == 0
        if is_scaled_down or (isinstance(workload, CronJob) and not workload.spec.suspend):
            template = template_of(workload)
            metadata = replace(template.metadata, name=f"{name.name}/next", namespace=name.namespace)
            pod = scenario.admission.admit(Pod(metadata, template.spec))
            if isinstance(pod, Pod) and not engine.cycle(pod, among=kept).fits and engine.cycle(pod, among=lost).fits:
                problem = "would have no node for its next pod, which fits only nodes that the plan removes"
                yield Code.NO_NODE_LEFT.saying(name, problem, supply="a node that stays for it, or an autoscaler")


def _about_groups(simulation: Simulation, removed: Sequence[Node]) -> Iterator[Diagnostic]:
    """Name the minimums that could not be applied, and the pace to which Karpenter itself would keep."""
    groups = simulation.node_groups
    counts = Counter(map(groups.group_of, removed))
    unread = [group.name for group in counts if group and group.source is Source.LABELS]
    if unread:
        problem = f"only labels show the group {some(unread)}, so the plan may take it below its minimum size"
        yield Code.NODE_GROUP.finding(
            problem, supply="its NodePool, the autoscaler's status, or --nodegroups"
        ).as_note()
    for unmatched in groups.groups if unread or None in counts else ():
        if not unmatched.selector and (least := unmatched.limits.min_nodes):
            problem = f"{unmatched} must keep {counted(least, 'node')}, but its nodes are not known"
            yield Code.NODE_GROUP.finding(f"{problem}, so the plan may leave fewer")
    for group, count in counts.items():
        if group and group.pool:
            size = len(groups.nodes_of(group))
            most, least = (allowed_at_once(group.pool, UNDERUTILIZED, size, scheduled=at) for at in (False, True))
            if least < count:
                at_times = f", or {least:,} at scheduled times" if least < most else ""
                yield Code.NODE_POOL_BUDGET.finding(
                    f"the plan drains {counted(count, 'node')} of this pool, and its disruption budgets allow "
                    f"{most:,} at a time{at_times}; kubectl does not wait for them",
                    about=WorkloadRef.of(group.pool),
                )
