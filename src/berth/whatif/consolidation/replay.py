"""Tests a plan by carrying it out as `berth plan --drain` does, with several seeds."""

import copy
import dataclasses
import gc
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from dataclasses import dataclass

from berth.base.text import counted
from berth.controlplane.apiserver import Cause
from berth.model.diagnostics import Code, Diagnostic
from berth.model.node import Node
from berth.model.pod import is_daemon
from berth.model.workloads import WorkloadRef
from berth.simulator import NodeTemplate
from berth.whatif.consequences import consequences
from berth.whatif.consolidation.needs import lacks_headroom
from berth.whatif.doubts import about_subject
from berth.whatif.idle_pods import may_not_start
from berth.whatif.other_architecture import other_architecture
from berth.whatif.outage import Outage
from berth.whatif.outcome import PlannedPod
from berth.whatif.plan import Run, carried_out
from berth.whatif.simulation import Simulation
from berth.whatif.usage import SHOWN_RESOURCES, NodeUsage, node_usage
from berth.whatif.verdict import accept_argument

_MOST_SEEDS = 16
_FEWEST_SEEDS = 2
"""One drains the nodes side by side, and the other one after another."""
_ONE_SEED_ABOVE = 20_000
"""A drain of more pods than this is too slow to repeat."""
_DECISIONS_FOR_ALL_SEEDS = 6000
"""This is more than `plan` allows itself, so the seeds that it tries are among those tried here."""
_DECISIONS_PER_RUN = 40
"""About what a run costs before it schedules a pod."""
_DECISIONS_PER_COLLECTION = 5000

_Fault = tuple[str | None, str]
"""The node that the pod in question came from, if there is one, and what went wrong."""


@dataclass(frozen=True, slots=True)
class Move:
    """A pod that is evicted, and where its replacement goes with the first seed."""

    pod: str
    """Its `namespace/name`."""
    from_: str
    to: str


@dataclass(frozen=True, slots=True)
class Proof:
    """The end state of a plan that held with every seed."""

    moves: tuple[Move, ...]
    after: Mapping[str, NodeUsage]
    diagnostics: tuple[Diagnostic, ...]
    needs_nodes: bool
    seeds: int = 0


@dataclass(frozen=True, slots=True)
class Refusal:
    """Why a plan does not hold."""

    reason: str
    nodes: Mapping[str, str]
    """For each drained node whose own pods are affected, how."""
    pods: frozenset[str] = frozenset()
    """The keys of the evicted pods that got none of the nodes that stay."""


class Replay:
    """Call `undisturbed` first. Later runs may leave no more pods Pending, and add no more nodes, than that one."""

    def __init__(self, simulation: Simulation, check_time: Callable[[], None] = lambda: None) -> None:
        """`check_time` is called often, and may raise to abandon a run."""
        self.spent = 0
        """About how many scheduling decisions all runs have been worth."""
        self.label = "Simulating the cluster"
        """What the progress line says."""
        self._simulation = copy.copy(simulation)
        self._simulation.progress = self._report
        self._show, self._check_time = simulation.progress, check_time
        self._outage = Outage.of(simulation.scenario.nodes)
        self._pending: Counter[WorkloadRef] = Counter()
        self._growth: Counter[str] = Counter()
        self._victims = self._fixed_cost = self._collected_at = self._hardest_seed = 0
        self._headroom: dict[str, float] = {}
        self._usable: Set[str] = frozenset()

    @contextmanager
    def undisturbed(self) -> Iterator[Run]:
        """Hold the engine in the state that the cluster reaches if no node is drained."""
        check_time, self._check_time = self._check_time, lambda: None
        with carried_out(self._simulation, {}, {}, self._outage) as run:
            self._check_time = check_time
            self._pending = Counter(pod.workload for pod in self._left_pending(run))
            self._growth = Counter({growth.group: growth.add for growth in run.autoscaling.growth()})
            self._victims = sum(len(decision.victims) for decision in run.cluster.preemptions)
            self._fixed_cost = run.cluster.cost
            yield run

    def keep_free(self, share: float, nodes: Set[str], before: Mapping[str, NodeUsage]) -> None:
        """Require that these nodes and new ones end with this share free, or with as much as they had `before`."""
        self._usable = nodes
        self._headroom = {name: min(share, free) for name, free in _free_shares(before, nodes).items()}

    def seeds_for(self, moves: int) -> int:
        if moves > _ONE_SEED_ABOVE:
            return 1
        return min(max(_DECISIONS_FOR_ALL_SEEDS // max(moves + self._fixed_cost, 1), _FEWEST_SEEDS), _MOST_SEEDS)

    def cost_of(self, moves: int) -> int:
        """Estimate what it adds to `spent` to prove a plan that moves so many pods."""
        return self.seeds_for(moves) * (moves + self._fixed_cost + _DECISIONS_PER_RUN)

    def test(self, drained: Sequence[Node], added: Sequence[NodeTemplate], moves: int) -> Proof | Refusal:
        """Drain the nodes with each seed. The seed that refuted the last plan goes first, since it may do so again."""
        nodes, proof = {node.name: node for node in drained}, None
        outage, seeds = dataclasses.replace(self._outage, nodes=frozenset(nodes)), self.seeds_for(moves)
        for seed in sorted(range(seeds), key=lambda seed: seed != self._hardest_seed):
            self._collect_garbage()
            self._report("", 0, 0)
            with carried_out(self._simulation, nodes, {}, outage, seed, added=added) as run:
                self.spent += run.cluster.cost + run.autoscaling.cost + len(nodes) + _DECISIONS_PER_RUN
                faults = list(self._faults(run, nodes.keys())) or list(self._lacking_headroom(nodes.keys(), added))
                faults = faults or list(self._may_not_start(run))
                if seed == 0 and not faults:
                    proof = self.proof(run)
                    faults = list(self._left_to_chance(run, proof))
            if faults:
                self._hardest_seed = seed
                blamed = {node: why for node, why in reversed(faults) if node and node in nodes}
                homeless = (pod for pod in run.outcome.pods if pod.origin and (not pod.node or "/" in pod.node))
                return Refusal(faults[0][1], blamed, frozenset(map(_key, homeless)))
            del run
        assert proof
        return dataclasses.replace(proof, seeds=seeds)

    def fault_alone(self, node: Node) -> str | None:
        """Say what goes wrong if only this node is drained, with one seed."""
        self._collect_garbage()
        self._report("", 0, 0)
        outage = dataclasses.replace(self._outage, nodes=frozenset([node.name]))
        with carried_out(self._simulation, {node.name: node}, {}, outage) as run:
            self.spent += run.cluster.cost + run.autoscaling.cost + _DECISIONS_PER_RUN
            return next((why for _, why in self._faults(run, {node.name})), None)

    def proof(self, run: Run) -> Proof:
        """Read a run's end state, while the engine shows it."""
        scenario, engine, outcome = self._simulation.scenario, self._simulation.engine, run.outcome
        drained = {eviction.pod.key for eviction in outcome.evicted if eviction.cause is Cause.DRAIN}
        moves = (Move(_key(pod), pod.origin, pod.node) for pod in outcome.pods if pod.origin and pod.node)
        diagnostics = (
            *about_subject(scenario, engine, run.cluster.plane, outcome.samples, outcome.failed.items()),
            *consequences(scenario, run.cluster, outcome, ()),
            *run.autoscaling.findings(outcome.pods, outcome.unschedulable),
        )
        moved = tuple(move for move in moves if move.pod in drained)
        return Proof(moved, self._simulation.usage(), diagnostics, needs_nodes=bool(outcome.samples))

    def _lacking_headroom(self, drained: Set[str], added: Sequence[NodeTemplate]) -> Iterator[_Fault]:
        if self._headroom:
            usable = (self._usable - drained) | {template.node.name for template in added}
            for name, share in _free_shares(node_usage(self._simulation.engine), usable).items():
                if share < self._headroom.get(name, 0) - 1e-9:
                    yield None, lacks_headroom("the other nodes", name, self._headroom[name])

    def _left_to_chance(self, run: Run, proof: Proof) -> Iterator[_Fault]:
        """A drain that `plan` could not vouch for is no plan, since keeping a node makes the doubt go away."""
        doubts = (finding for finding in proof.diagnostics if finding.code == Code.DEPENDS_ON_CHANCE)
        messages = {doubt.object: doubt.message for doubt in doubts if not self._simulation.accepts(doubt)}
        yield from (
            (pod.origin, messages[pod.workload]) for pod in run.outcome.pods if pod.origin and pod.workload in messages
        )

    def _may_not_start(self, run: Run) -> Iterator[_Fault]:
        """A pod that is scheduled to another operating system or architecture may never run there."""
        simulation, outcome = self._simulation, run.outcome
        doubts = (
            *may_not_start(simulation.scenario, outcome),
            *other_architecture(simulation.scenario, simulation.engine, outcome),
        )
        reasons = {
            doubt.object: f"{doubt.message}; supply {doubt.supply}, or give --accept {accept_argument(doubt)}"
            for doubt in doubts
            if not simulation.accepts(doubt)
        }
        for pod in outcome.pods if reasons else ():
            if pod.origin and pod.workload in reasons:
                yield pod.origin, reasons[pod.workload]

    def _faults(self, run: Run, drained: Set[str]) -> Iterator[_Fault]:
        cluster, outcome = run.cluster, run.outcome
        unschedulable = {pod.key for pod in outcome.unschedulable}
        unschedulable = {eviction.pod.key for key, eviction in cluster.plane.replaces.items() if key in unschedulable}
        homeless = {pod.workload: pod for pod in outcome.pods if not pod.node and _key(pod) in unschedulable}
        for pod in (pod for pod in outcome.pods if pod.is_subject):
            if pod.node is None:
                # A budget that waits for an unschedulable pod is not the cause.
                cause = homeless.get(pod.workload, pod) if pod.budgets else pod
                yield pod.origin, _stranded(cause, is_unschedulable=_key(cause) in unschedulable)
            elif pod.node in drained and pod.origin:
                yield (
                    pod.origin,
                    f"pod {_key(pod)} tolerates a cordon or names a node, so it gets one that is to go",
                )
            elif "/" in pod.node and pod.origin:
                group = pod.node.rpartition("/")[0]
                yield pod.origin, f"its room is needed: the node group {group} would add a node for pod {_key(pod)}"
        for stuck in outcome.stuck.values():
            yield stuck.object.name if stuck.object.kind == "Node" else None, f"{stuck.object}: {stuck.message}"
        if sum(len(decision.victims) for decision in cluster.preemptions) > self._victims:
            for decision in cluster.preemptions:
                replaced = cluster.plane.replaces.get(decision.pod.key)
                first = replaced.pod if replaced else decision.pod
                reason = f"its room is needed: pod {first.key} would preempt {decision.victims[0].key}"
                yield first.spec.node_name, reason
        for workload, count in (Counter(pod.workload for pod in self._left_pending(run)) - self._pending).items():
            yield None, f"its room is needed: {counted(count, 'pod')} of {workload} would stay Pending"
        for growth in run.autoscaling.growth():
            if growth.add > self._growth[growth.group]:
                yield None, f"the node group {growth.group} would grow again: {growth.reason}"
        if cluster.stopped:
            yield None, "the simulated drain did not come to an end"

    def _left_pending(self, run: Run) -> Iterator[PlannedPod]:
        daemons = {pod.key for pod in run.cluster.simulator.unschedulable() if is_daemon(pod)}
        return (pod for pod in run.outcome.pods if pod.node is None and _key(pod) not in daemons)

    def _report(self, label: str, done: int, total: int) -> None:
        self._check_time()
        self._show(self.label, done, total)

    def _collect_garbage(self) -> None:
        """A run's objects refer to each other, and the command line turns the collector off."""
        if self.spent - self._collected_at > _DECISIONS_PER_COLLECTION:
            self._collected_at = self.spent
            gc.collect(2 if gc.isenabled() else 0)


def _key(pod: PlannedPod) -> str:
    return f"{pod.namespace}/{pod.name}"


def _stranded(pod: PlannedPod, *, is_unschedulable: bool) -> str:
    message = (pod.message or "").partition(" preemption: ")[0].partition(" no new claims to deallocate")[0]
    if not is_unschedulable:
        return f"pod {_key(pod)}: {message}"
    cause = "its room is needed: " if "Insufficient " in message or "Too many pods" in message else ""
    return f"{cause}pod {_key(pod)} could find no node: {message.rstrip('.')}"


def _free_shares(usage: Mapping[str, NodeUsage], nodes: Set[str]) -> dict[str, float]:
    shares = {}
    for index, name in enumerate(SHOWN_RESOURCES[:2]):
        counted_nodes = [usage[node] for node in nodes if node in usage]
        if allocatable := sum(node.allocatable[index] for node in counted_nodes):
            shares[name] = 1 - sum(node.requested[index] for node in counted_nodes) / allocatable
    return shares
