"""Explains why a pod does or does not fit. Each is checked alone, or with its gang, against the cluster as it is."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from functools import cache

from berth.controlplane.changes import Stuck
from berth.manifests.scenario import Scenario
from berth.model.diagnostics import Code, Diagnostic
from berth.model.gangs import gang_of
from berth.model.pod import Pod
from berth.nodegroups.provisioning import Provisioner
from berth.whatif.cases import Case, is_about_manifests, lacking_pods, named_cases, waiting_cases
from berth.whatif.denials import Denial, about_denials
from berth.whatif.explainer import ExplainedPod, Explainer
from berth.whatif.gangs import GangVerdicts, about_search_limit
from berth.whatif.outage import Outage
from berth.whatif.pending import is_starting
from berth.whatif.provisioning import doubts, new_node_for, provisioner_for
from berth.whatif.refused import about_unread_pods
from berth.whatif.replicas_together import replicas_together
from berth.whatif.simulation import Simulation
from berth.whatif.targets import find_targets
from berth.whatif.triage import Cause, Triager, Waiting, by_cause
from berth.whatif.verdict import Answer, Verdict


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
    selected = scope.workloads(scenario) if scope else None
    if scope:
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
    diagnostics = [*_about_pods(simulation, asked), *about_growth]
    diagnostics += about_unread_pods(scenario, (case.pod for case in cases if case.refusal))
    diagnostics += about_search_limit(
        scenario, (failed_member for failed_member in explainer.gangs.failures() if failed_member[0].key in subject)
    )
    diagnostics += replicas_together(simulation, provisioner, (pod for pod, result in asked if result.fits))
    is_about_cluster = not (targets or is_about_manifests(simulation, scope))
    unexplained = lacking_pods(simulation, selected) if is_about_cluster else []
    diagnostics += about_denials(scenario, (denial.workload for denial in unexplained))
    stuck = () if targets else (*scenario.refused, *simulation.desired.plane.refused_objects)
    failed = (Stuck(pod.workload, f"pod {pod.name}: {pod.message}") for _, pod in asked if not pod.fits)
    may_miss_pods = is_about_cluster and not _was_read(scenario, scope.namespace)
    judgement = simulation.judge(diagnostics, (*stuck, *failed), needs_nodes=bool(asked) or may_miss_pods)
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
        cache(lambda: by_cause(_waiting(simulation, kept, starting, unexplained))),
        rules=scenario.rules,
        failed=judgement.failed,
    )


def _was_read(scenario: Scenario, namespace: str) -> bool:
    """Whether the inputs show a namespace's pods and workloads. If not, those that wait may have been left out."""
    return namespace in scenario.namespaces_with_pods and any(
        name.namespace == namespace for name in scenario.workloads
    )


def _about_pods(simulation: Simulation, asked: list[tuple[Pod, ExplainedPod]]) -> Iterator[Diagnostic]:
    yield from simulation.about((pod for pod, _ in asked), (pod for pod, result in asked if not result.fits))
    for workload in dict.fromkeys(result.workload for _, result in asked if result.preemption):
        at = simulation.scenario.places.get(workload, "")
        yield Code.PREEMPTS.saying(workload, "fits only by preempting other pods", at=at)


def _waiting(
    simulation: Simulation, pods: list[tuple[Case, ExplainedPod]], starting: list[Pod], unexplained: list[Denial]
) -> Iterator[Waiting]:
    triager = Triager(simulation)
    yield from map(triager.not_created, unexplained)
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
