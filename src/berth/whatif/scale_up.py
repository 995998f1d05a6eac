"""Plays the autoscaler in a plan: it scans whenever the cluster has settled, and adds nodes with no cloud provider."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from berth.model.diagnostics import Code, Diagnostic
from berth.model.node import Node
from berth.model.pod import Pod, is_daemon
from berth.model.volumes import CSINode
from berth.model.workloads import WorkloadRef
from berth.nodegroups.binpacking import estimating
from berth.nodegroups.estimate import Estimate, NewNode
from berth.nodegroups.obstacles import obstacles
from berth.nodegroups.queries import observe_in
from berth.nodegroups.state import GroupState
from berth.nodegroups.taints import untainted
from berth.nodegroups.templates import attach_limits
from berth.simulator.cluster import SimulatedCluster
from berth.whatif.outage import Outage
from berth.whatif.outcome import PlannedPod
from berth.whatif.provisioning import describe, doubts, provisioner_for, would_add
from berth.whatif.simulation import Simulation

if TYPE_CHECKING:
    from berth.nodegroups.decision import Decision

_PODS_SCANNED_PER_DECISION = 20
"""A scan walks every pod. That many of them take about as long as one scheduling decision."""
_DECISIONS_PER_GROUP = 100
"""About what it costs to build the templates of a discovered group."""


@dataclass(frozen=True, slots=True)
class Growth:
    """The nodes that the autoscaler would add to one node group."""

    group: str
    add: int
    reason: str

    @property
    def name(self) -> str:
        """The JSON's name for `group`."""
        return self.group


class Autoscaling:
    """With no node groups, it does nothing. A new node is named `GROUP/new-N`."""

    def __init__(self, simulation: Simulation, outage: Outage) -> None:
        self.why_no_help: dict[str, str] = {}
        """For each pod that the last scan left without a node, why a scale-up does not help."""
        self.once_released: dict[str, str] = {}
        """Gated and suspended pods add no node yet. This is where they would go if they were released now."""
        self.cost = 0
        """About how many scheduling decisions the scans have been worth."""
        self._simulation = simulation
        self._outage = outage
        self._provisioner = provisioner_for(simulation, outage)
        self._provisioned_at = -1
        self._unlimited: dict[str, None] = {}
        """The groups whose new nodes got pods with volumes, though their attach limits are not known."""
        self._joined: Counter[str] = Counter()
        self._growth: dict[str, Growth] = {}
        self._without_template: list[str] = []
        self._scanned_at = -1
        self._is_stopped = False
        self._active = bool(simulation.groups)

    def is_held(self, pod: Pod) -> bool:
        """The autoscaler adds no node for a gated or suspended pod, so those are scheduled after it has decided."""
        scenario = self._simulation.scenario
        return self._active and bool(pod.spec.scheduling_gates or scenario.workload_of(pod) in scenario.suspended)

    def scan(self, cluster: SimulatedCluster) -> bool:
        """Decide as the autoscaler would, and add or untaint the nodes that pods need. Return whether it did."""
        return not self._is_stopped and (self._scan_file_groups(cluster) or self._provision(cluster))

    def stop(self) -> None:
        """Add no more nodes."""
        self._is_stopped = True

    def _provision(self, cluster: SimulatedCluster) -> bool:
        """Add the nodes that the cluster's own Karpenter or Cluster Autoscaler would."""
        provisioner, api = self._provisioner, cluster.plane.api
        if not provisioner.groups or self._provisioned_at == api.version or not (pending := _pending(cluster)):
            return False
        self._provisioned_at = api.version
        self.cost += _DECISIONS_PER_GROUP * len(provisioner.groups) + len(pending)
        estimate = provisioner.estimate(pending)
        for group in provisioner.groups:
            if (growth := estimate.growth.get(group.name)) and growth.new:
                self._add(cluster, group.name, growth.new)
                added = provisioner.added(group)
                self._growth[group.name] = Growth(group.name, len(added), would_add(group, added))
        if self._provisioned_at == api.version:
            return False
        cluster.schedule(estimate.nodes)
        return True

    def _scan_file_groups(self, cluster: SimulatedCluster) -> bool:
        if not self._active or self._scanned_at == cluster.plane.api.version:
            return False
        self._scanned_at = cluster.plane.api.version
        pending = _pending(cluster)
        is_settled = cluster.plane.store.initial.is_settled
        if not pending and (is_settled or any(self._joined[group.name] for group in self._simulation.groups)):
            return False  # The scan that added the nodes has asked for the spare ones too.
        # Only a plan with a node group file needs these, and every command would wait for them to load.
        from berth.nodegroups.decision import decide
        from berth.nodegroups.pod_totals import PodTotals

        simulation = self._simulation
        engine, groups, now = simulation.engine, simulation.groups, simulation.scenario.time
        self.cost += engine.pod_count() // _PODS_SCANNED_PER_DECISION + len(pending)
        pod_totals = PodTotals(
            groups, (*(pod for pod in engine.pods() if pod.spec.node_name), *pending), engine.features
        )
        states = self._observe()
        scan = decide(pod_totals, states, now, engine, simulation.daemon_sets)
        estimate, decisions = scan.estimate, {decision.name: decision for decision in scan.decisions}
        assert estimate
        self._without_template = [state.group.name for state in states if not (state.templates or state.obstacle)]
        left = (key for key in pod_totals.pending if key not in estimate.nodes)
        self.why_no_help = {key: _why_not(key, estimate, decisions) for key in left}
        for decision in scan.decisions:
            self._carry_out(cluster, decision)
        if self._scanned_at == cluster.plane.api.version:
            return False
        cluster.schedule(estimate.nodes)
        return True

    def release_held(self, cluster: SimulatedCluster) -> None:
        """Stop scanning, and schedule the gated and suspended pods on the nodes that there are."""
        simulation, self._active = self._simulation, False
        if held := dict(cluster.held):
            pods = [pod for pod in (*_pending(cluster), *held.values()) if not is_daemon(pod)]
            now = simulation.scenario.time
            with estimating(simulation.engine, self._observe(), simulation.daemon_sets, now) as estimator:
                nodes = estimator.place(pods).nodes
            self.once_released = {key: nodes[key] for key in held if key in nodes}
            cluster.release_held()
            cluster.settle()

    def growth(self) -> tuple[Growth, ...]:
        return tuple(self._growth.values())

    def findings(self, pods: Sequence[PlannedPod], unschedulable: Iterable[Pod]) -> Iterator[Diagnostic]:
        simulation = self._simulation
        for name in self._without_template:
            problem = "has no node, and no template with cpu and memory, so no pod can be tried on it"
            yield Code.NODE_GROUP.finding(f"node group {name} {problem}", supply="a `template` in the node group file")
        if attach_limits(simulation.scenario.nodes if self._unlimited else (), partial(simulation.engine.get, CSINode)):
            for name in self._unlimited:
                problem = f"the volume attach limits of node group {name} are not known, so it may need more nodes"
                yield Code.NODE_GROUP.finding(problem, supply="the attach limits of its nodes")
        for group in simulation.groups:
            if group.sized_by_cloud:
                yield Code.NODE_GROUP.finding(
                    f"node group {group.name} takes its limits from the cloud, so none apply here"
                )
        needing = {
            pod.workload: pod.node.rpartition("/")[0] for pod in pods if pod.is_subject and pod.node and "/" in pod.node
        }
        discovered = {group.name for group in self._provisioner.groups}
        for workload, name in needing.items():
            problem = "fits only on nodes that the autoscaler would have to add"
            if name in discovered:
                problem = f"fits only on new nodes: {self._growth[name].reason}"
            yield Code.NEEDS_NEW_NODES.saying(workload, problem, at=simulation.scenario.places.get(workload, ""))
        yield from self._may_be_lost(pods)
        yield from doubts(simulation, self._provisioner, unschedulable, together=True)

    def refusals(self, pod: Pod) -> list[str]:
        """Return a sentence for each group of the cluster's own autoscaler that is sure to add no node for a pod."""
        return [describe(obstacle) for obstacle in obstacles(self._provisioner, pod) if obstacle.is_certain]

    def _may_be_lost(self, pods: Iterable[PlannedPod]) -> Iterator[Diagnostic]:
        """A template that names no zone, say, may start its node in the lost one."""
        simulation, tried = self._simulation, set[tuple[WorkloadRef, str]]()
        for pod in pods if self._outage.places and self._joined else ():
            name = (pod.node or "").rpartition("/")[0]
            if not (name and pod.is_subject) or (pod.workload, name) in tried:
                continue
            tried.add((pod.workload, name))
            node, groups = simulation.engine.node(pod.node or ""), simulation.node_groups
            others = [other for group in groups.groups if group.name == name for other in groups.nodes_of(group)]
            if node and (need := self._outage.missing_label(node, others)):
                problem = f"needs a new node of the group {name}, which may start with {need} and be lost too"
                supply = f"the {need.key} of the group's new nodes, in its template"
                yield Code.NEW_NODE_MAY_BE_LOST.saying(pod.workload, problem, supply=supply)

    def _observe(self) -> list[GroupState]:
        simulation = self._simulation
        states = observe_in(simulation.engine, simulation.groups, simulation.scenario.time)
        return [self._outage.narrow(state) for state in states]

    def _carry_out(self, cluster: SimulatedCluster, decision: "Decision") -> None:
        """The nodes that no pod needs are spare capacity. They are counted, but don't join the cluster."""
        api, name = cluster.plane.api, decision.name
        earlier = self._growth.get(name)
        if earlier is None or self._joined[name] + decision.add > earlier.add:
            self._growth[name] = Growth(name, self._joined[name] + decision.add, decision.reason)
        for tainted in decision.untaint:
            if node := api.store.get(Node, tainted.name):
                api.put(untainted(node))
        self._add(cluster, name, decision.growth.new)

    def _add(self, cluster: SimulatedCluster, name: str, nodes: Iterable[NewNode]) -> None:
        for added in nodes:
            self._joined[name] += 1
            if not added.template.attach_limits and any(_has_claims(pod) for pod in added.pods):
                self._unlimited[name] = None
            for obj in added.template.objects():
                cluster.plane.api.put(obj)


def _has_claims(pod: Pod) -> bool:
    return any(volume.claim_name(pod.name) for volume in pod.spec.volumes)


def _pending(cluster: SimulatedCluster) -> list[Pod]:
    return [pod for pod in cluster.simulator.unschedulable() if not pod.spec.node_name]


def _why_not(key: str, estimate: Estimate, decisions: Mapping[str, "Decision"]) -> str:
    if key in estimate.groups:
        return f"it waits for node group {estimate.groups[key]}: {decisions[estimate.groups[key]].reason}"
    return estimate.unschedulable.get(key, "it has resource claims, so it counts only in its group's totals")
