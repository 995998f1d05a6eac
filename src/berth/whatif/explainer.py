"""Explains one pod: how each node judges it, what lies behind a failure, and what would fix it."""

import dataclasses
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import NamedTuple

from berth.advice.causes import find_causes
from berth.advice.fixes import Fix, find_fixes
from berth.advice.surroundings import Surroundings
from berth.controlplane.controllers import replacement_pod
from berth.engine import Decision, Failure, NodeVerdict, Objection, PodDevice
from berth.engine.plugin import Finding
from berth.model.gangs import gang_of
from berth.model.pod import Pod
from berth.model.workloads import WorkloadRef
from berth.simulator import kubelet
from berth.simulator.claims import free_devices
from berth.simulator.gangs import PLUGIN, sparing_gangs
from berth.whatif.cases import Case
from berth.whatif.gangs import GangVerdicts, needs_others
from berth.whatif.group_causes import group_causes
from berth.whatif.outage import Outage
from berth.whatif.pending import notes_on
from berth.whatif.simulation import Simulation
from berth.whatif.surroundings import surroundings_of

_NOT_CREATED = "the pod would not be created"


class _Details(NamedTuple):
    nodes: tuple[NodeVerdict, ...]
    fixes: tuple[Fix, ...] = ()
    causes: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Victims:
    """The pods that would be preempted, and the node that they are on."""

    node: str
    victims: tuple[str, ...]
    """As `namespace/name`."""


@dataclass(frozen=True)
class ExplainedPod:
    """One pod, with the result of filtering and scoring every node for it."""

    namespace: str
    name: str
    workload: WorkloadRef
    node: str | None
    """The best node, or the one that it already has. None if it must preempt."""
    message: str | None
    """What kube-scheduler would report."""
    preemption: Victims | None
    notes: tuple[str, ...]
    """Other reasons why it is not running, and which nodes its images cannot run on."""
    is_subject: bool
    _details: Callable[[], _Details] = field(repr=False, compare=False)
    new_node_from: str | None = None
    """The group to which Karpenter or Cluster Autoscaler would add a node for it."""
    devices: tuple[PodDevice, ...] = ()
    """The devices that it gets, or has, on its node."""

    @property
    def subject(self) -> bool:
        """The JSON's name for `is_subject`."""
        return self.is_subject

    @property
    def fits(self) -> bool:
        """Whether the pod gets a node, at once, by preemption, or from the cluster's own autoscaler."""
        return self.node is not None or self.preemption is not None or self.new_node_from is not None

    @property
    def nodes(self) -> tuple[NodeVerdict, ...]:
        """Each node's failed rules or its scores, sorted by node name. They are computed on first use."""
        return self._details().nodes

    @property
    def fixes(self) -> tuple[Fix, ...]:
        """The smallest changes that would make the pod schedulable. Empty if it fits already."""
        return self._details().fixes

    @property
    def causes(self) -> tuple[str, ...]:
        """Sentences on what lies behind the failed rules, such as a LimitRange or a StorageClass that is missing."""
        return self._details().causes


def is_never_created(pod: ExplainedPod) -> bool:
    return any(objection.finding.rule == _NOT_CREATED for node in pod.nodes[:1] for objection in node.objections)


class Explainer:
    """Explains pods. Replicas with the same signature share their per-node results and fixes.

    No fix uses a node that the `outage` takes away.
    """

    def __init__(self, simulation: Simulation, outage: Outage | None = None) -> None:
        self._simulation = simulation
        self._outage = outage or Outage.of(simulation.scenario.nodes)
        self._shared: dict[Hashable, Callable[[], _Details]] = {}

    @cached_property
    def gangs(self) -> GangVerdicts:
        return GangVerdicts(self._simulation.scenario, self._simulation.engine, self._simulation.unplaced)

    def explain_now(self, pod: Pod) -> ExplainedPod:
        """Explain a pod and compute its per-node results at once, because the cluster is about to change."""
        explained = self.explain(Case(pod), is_subject=True, is_new=True, later=False)
        explained._details()
        return explained

    def explain_failure(self, pod: Pod, failure: Failure) -> ExplainedPod:
        """Do as `explain_now` does for a pod that has failed. If that was with its gang, it may well fit on its own."""
        explained = self.explain_now(pod)
        if PLUGIN not in failure.plugins:
            return explained
        return dataclasses.replace(explained, node=None, preemption=None, message=failure.message)

    def explain(self, case: Case, *, is_subject: bool, is_new: bool = False, later: bool = True) -> ExplainedPod:
        """Explain a pod. Its per-node results and fixes are computed when they are first read, which may be `later`."""
        simulation, pod = self._simulation, case.pod
        workload = simulation.scenario.workload_of(pod)
        if case.refusal:
            verdicts = self._refused_everywhere(case.refusal)
            return ExplainedPod(pod.namespace, pod.name, workload, None, case.refusal, None, (), is_subject, verdicts)
        if pod.spec.node_name and (is_new or case.hypothetical or pod.key in simulation.desired.created):
            decision = kubelet.admit(simulation.engine, pod)
            if decision.message:
                verdicts = self._refused_everywhere(decision.message, "nodeName skips the scheduler")
                return ExplainedPod(
                    pod.namespace, pod.name, workload, None, decision.message, None, (), is_subject, verdicts
                )
        with simulation.engine.trial():
            prepared = self._prepare(case)
            in_gang = self.gangs.decide(pod) if gang_of(pod) and not (is_new or pod.spec.node_name) else None
            decision = in_gang or sparing_gangs(simulation.engine, simulation.engine.decide(prepared))
        node = pod.spec.node_name or decision.node
        chosen = None if node else decision.preemption
        notes = [case.note] if case.note else notes_on(simulation, pod, decision)
        details: Callable[[], _Details] = cache(lambda: self._compute_details(case, decision, later=later))
        if not (case.hypothetical or pod.spec.node_name) and (signature := simulation.engine.signature(pod)):
            details = self._shared.setdefault(signature, details)
        return ExplainedPod(
            pod.namespace,
            pod.name,
            workload,
            node,
            None if node else decision.message,
            Victims(chosen.node, tuple(victim.key for victim in chosen.victims)) if chosen else None,
            (*notes, *(f"The {sentence}." for sentence in simulation.image_notes.get(pod.key, ()))),
            is_subject,
            details,
            devices=simulation.engine.devices_of(pod if pod.spec.node_name else decision),
        )

    def _prepare(self, case: Case) -> Pod:
        """Return the pod to run the filters on. Call this inside a trial.

        A pod that has a node is removed from it first, so that it does not compete with itself.
        """
        engine = self._simulation.engine
        engine.load(case.hypothetical.storage if case.hypothetical else ())
        if not case.pod.spec.node_name:
            return case.pod
        engine.remove(case.pod)
        free_devices(engine, case.pod)
        return replacement_pod(case.pod)

    def _compute_details(self, case: Case, decision: Decision, *, later: bool) -> _Details:
        if later:
            self._simulation.show_desired_state()
        with self._simulation.engine.trial():
            pod = self._prepare(case)
            verdicts = self._simulation.engine.cycle(pod).verdicts()
            is_held_by_gang = gang_of(pod) and any(verdict.feasible for verdict in verdicts)
            if decision.node or decision.preemption or case.pod.spec.node_name or is_held_by_gang:
                return _Details(tuple(verdicts))
            if needs_others(self._simulation.engine, pod):  # A fix is proven for one pod, and not for a gang.
                return _Details(tuple(verdicts), (), tuple(find_causes(self._around, pod, verdicts)))
            causes = (
                *(self._simulation.desired.refused_claims(pod) if later else ()),
                *find_causes(self._around, pod, verdicts),
                *group_causes(self._simulation, pod, self._outage),
            )
            return _Details(tuple(verdicts), tuple(find_fixes(self._around, pod, verdicts)), causes)

    @cached_property
    def _around(self) -> Surroundings:
        return surroundings_of(self._simulation, self._outage)

    def _refused_everywhere(self, reason: str, rule: str = _NOT_CREATED) -> Callable[[], _Details]:
        objections = (Objection("admission", reason, Finding(rule)),)
        if reason not in self._shared:
            names = sorted(node.name for node in self._simulation.engine.nodes())
            self._shared[reason] = cache(lambda: _Details(tuple(NodeVerdict(name, objections, {}) for name in names)))
        return self._shared[reason]
