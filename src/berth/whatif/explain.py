"""Explains why a pod does or does not fit. Each is checked alone, or with its gang, against the cluster as it is."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import NamedTuple

from berth.advice.causes import find_causes
from berth.advice.fixes import Fix, find_fixes
from berth.advice.surroundings import Surroundings
from berth.controlplane.changes import Stuck
from berth.controlplane.controllers import replacement_pod
from berth.engine import Decision, Failure, NodeVerdict, Objection, PodDevice
from berth.engine.plugin import Finding
from berth.model.diagnostics import Code, Diagnostic
from berth.model.gangs import gang_of
from berth.model.pod import Pod
from berth.model.workloads import WorkloadRef
from berth.nodegroups.provisioning import Provisioner
from berth.simulator import kubelet
from berth.simulator.claims import free_devices
from berth.simulator.gangs import PLUGIN, sparing_gangs
from berth.whatif.cases import Case, named_cases, waiting_cases
from berth.whatif.gangs import GangVerdicts, about_search_limit, needs_others
from berth.whatif.group_causes import group_causes
from berth.whatif.outage import Outage
from berth.whatif.pending import is_starting, notes_on
from berth.whatif.provisioning import doubts, new_node_for, provisioner_for
from berth.whatif.refused import about_unread_pods
from berth.whatif.replicas_together import replicas_together
from berth.whatif.simulation import Simulation
from berth.whatif.surroundings import surroundings_of
from berth.whatif.targets import find_targets
from berth.whatif.triage import Cause, Triager, Waiting, by_cause
from berth.whatif.verdict import Answer, Verdict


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


@dataclass(frozen=True)
class Explanation(Answer):
    """The result of `explain`."""

    pods: tuple[ExplainedPod, ...]
    warnings: tuple[str, ...]
    starting: tuple[str, ...]
    """Other pods that are Pending though they have a node."""
    sources: tuple[str, ...] = ()
    """The files and the cluster that were read."""
    verdict: Verdict = Verdict.FITS
    findings: tuple[Diagnostic, ...] = ()
    stuck: tuple[Stuck, ...] = ()
    """The manifests that the API server would refuse."""
    is_named: bool = False
    """Whether pods or workloads were named."""
    scope: str = ""
    """What the list was narrowed to, in words such as ` in namespace shop`."""
    left_out: int = 0
    """How many pods that need a node are outside that."""
    unlisted: int = 0
    """How many refused pods are counted in `triage`, but are too many to be in `pods`."""
    _triage: Callable[[], tuple[Cause, ...]] = field(default=tuple, repr=False, compare=False)

    @property
    def triage(self) -> tuple[Cause, ...]:
        """The pods of the subject that do not run, by cause. What blocks the most comes first."""
        return self._triage()

    @property
    def fits(self) -> bool:
        """Whether the verdict is `fits`, and so every pod of the subject fits when it is checked alone."""
        return self.verdict == Verdict.FITS and all(pod.fits for pod in self.pods if pod.is_subject)


def explain(simulation: Simulation, *names: str) -> Explanation:
    """Explain the named pods and workloads (`web-0`, `deploy/web`), or with no names every unplaced pod."""
    scenario = simulation.scenario
    simulation.show_desired_state()
    targets, scope = find_targets(simulation, names)
    cases, subject = named_cases(simulation, targets) if targets else waiting_cases(simulation, scope)
    everything = len(cases)
    if scope:
        scope.workloads(scenario)
        cases = [case for case in cases if scope.has_pod(scenario, case.pod) or simulation.is_applied(case.pod)]
    explainer = Explainer(simulation)
    pods = []
    for done, case in enumerate(cases):
        simulation.progress("Explaining pods", done, len(cases))
        pods.append(explainer.explain(case, is_subject=case.pod.key in subject))
    provisioner = provisioner_for(simulation, Outage.of(scenario.nodes))
    pods, about_growth = _with_new_nodes(simulation, provisioner, explainer.gangs, cases, pods)
    # No filter hides a pod of the manifests that does not fit.
    kept = [
        (case, pod) for case, pod in zip(cases, pods, strict=True) if scope.has_pod(scenario, case.pod) or not pod.fits
    ]
    asked = [(case.pod, pod) for case, pod in zip(cases, pods, strict=True) if pod.is_subject]
    diagnostics = simulation.about((pod for pod, _ in asked), (pod for pod, result in asked if not result.fits))
    for workload in dict.fromkeys(result.workload for _, result in asked if result.preemption):
        at = scenario.places.get(workload, "")
        diagnostics.append(Code.PREEMPTS.saying(workload, "fits only by preempting other pods", at=at))
    diagnostics += about_growth
    diagnostics += about_unread_pods(scenario, (case.pod for case in cases if case.refusal))
    diagnostics += about_search_limit(
        scenario, (failed_member for failed_member in explainer.gangs.failures() if failed_member[0].key in subject)
    )
    diagnostics += replicas_together(simulation, provisioner, (pod for pod, result in asked if result.fits))
    stuck = () if targets else (*scenario.refused, *simulation.desired.plane.refused_objects)
    failed = (Stuck(pod.workload, f"pod {pod.name}: {pod.message}") for _, pod in asked if not pod.fits)
    judgement = simulation.judge(diagnostics, (*stuck, *failed), needs_nodes=bool(asked))
    unsettled = () if targets else scenario.cluster.state.unsettled_pods
    starting = [pod for pod in unsettled if is_starting(pod) and scope.has_pod(scenario, pod)]
    return Explanation(
        tuple(pod for _, pod in kept),
        judgement.warnings,
        tuple(pod.key for pod in starting),
        tuple(scenario.sources),
        judgement.verdict,
        judgement.findings,
        stuck,
        bool(targets),
        str(scope),
        everything - len(kept),
        sum(case.unlisted for case, _ in kept),
        cache(lambda: by_cause(_waiting(simulation, kept, starting))),
        rules=scenario.rules,
        failed=judgement.failed,
    )


def _waiting(simulation: Simulation, pods: list[tuple[Case, ExplainedPod]], starting: list[Pod]) -> Iterator[Waiting]:
    triager = Triager(simulation)
    sizes = Counter(explained.workload for _, explained in pods)
    for case, explained in sorted(pods, key=lambda item: -sizes[item[1].workload]):
        if not explained.is_subject or case.hypothetical:
            continue
        if case.refusal:
            yield triager.refused(case.pod, case.refusal, case.since)._replace(pods=1 + case.unlisted)
        elif case.pod.unplaced or not explained.fits:
            yield from filter(None, [triager.unplaced(case.pod, explained)])
        elif is_starting(case.pod):
            yield triager.starting(case.pod)
    yield from (
        triager.starting(pod) for pod in starting if not simulation.scenario.applied or simulation.is_applied(pod)
    )


def _with_new_nodes(
    simulation: Simulation,
    provisioner: Provisioner,
    gangs: GangVerdicts,
    cases: list[Case],
    pods: list[ExplainedPod],
) -> tuple[list[ExplainedPod], list[Diagnostic]]:
    """Mark the pods for which the cluster's own autoscaler would add a node, and return the findings about that."""
    engine, marked, found, left = simulation.engine, [], [], []
    known: dict[Hashable, tuple[str, str] | None] = {}
    for case, pod in zip(cases, pods, strict=True):
        if provisioner.groups and not (pod.fits or case.refusal or case.pod.spec.node_name):
            with engine.trial():
                engine.load(case.hypothetical.storage if case.hypothetical else ())
                signature = gang_of(case.pod) or engine.signature(case.pod) or case.pod.key
                if signature not in known:
                    known[signature] = new_node_for(provisioner, *gangs.members(case.pod))
            if new := known[signature]:
                pod = dataclasses.replace(pod, new_node_from=new[0])
                at = simulation.scenario.places.get(pod.workload, "")
                if pod.is_subject:
                    found.append(Code.NEEDS_NEW_NODES.saying(pod.workload, f"fits only on a new node: {new[1]}", at=at))
            elif pod.is_subject:
                left.append(case.pod)
        marked.append(pod)
    return marked, [*found, *doubts(simulation, provisioner, left, together=False)]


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
            causes = (*find_causes(self._around, pod, verdicts), *group_causes(self._simulation, pod, self._outage))
            return _Details(tuple(verdicts), tuple(find_fixes(self._around, pod, verdicts)), causes)

    @cached_property
    def _around(self) -> Surroundings:
        return surroundings_of(self._simulation, self._outage)

    def _refused_everywhere(self, reason: str, rule: str = "the pod would not be created") -> Callable[[], _Details]:
        objections = (Objection("admission", reason, Finding(rule)),)
        if reason not in self._shared:
            names = sorted(node.name for node in self._simulation.engine.nodes())
            self._shared[reason] = cache(lambda: _Details(tuple(NodeVerdict(name, objections, {}) for name in names)))
        return self._shared[reason]
