"""Chooses the pods that `explain` looks at: those of the named workloads, or else all that do not run."""

from collections.abc import Container, Iterator, Sequence, Set
from dataclasses import dataclass
from itertools import islice

from berth.base.errors import InputError
from berth.controlplane.admission import RefusedPod
from berth.controlplane.controllers import Replica
from berth.model.pod import Pod
from berth.model.workloads import CronJob, Job, WorkloadRef
from berth.whatif.denials import Denial, Denials
from berth.whatif.pending import is_starting
from berth.whatif.refused import Shortfall, live_workloads, shortfall_of
from berth.whatif.scope import Scope
from berth.whatif.simulation import Simulation


@dataclass(frozen=True, slots=True)
class Case:
    """A pod to explain. `refusal` is set if admission would reject it."""

    pod: Pod
    refusal: str | None = None
    hypothetical: Replica | None = None
    """Set if the workload has no pod, and this is one that it would create."""
    note: str | None = None
    since: str | None = None
    """When the refusals began."""
    unlisted: int = 0
    """How many more refused pods it stands for."""


def named_cases(simulation: Simulation, targets: Sequence[WorkloadRef]) -> tuple[list[Case], Set[str]]:
    """Return the pods of the targets, and the keys of the subject, which is all of them."""
    found = {case.pod.key: case for target in targets for case in _cases(simulation, target)}
    return list(found.values()), found.keys()


def waiting_cases(simulation: Simulation, scope: Scope) -> tuple[list[Case], Set[str]]:
    """Return every pod that has no node or is refused, and the keys of the subject."""
    cases = [Case(pod) for pod in simulation.unplaced]
    cases += [Case(refusal.pod, refusal.reason) for refusal in simulation.desired.refused]
    if is_about_manifests(simulation, scope):
        return cases, simulation.subject()
    cases += [case for name in live_workloads(simulation.scenario) for case in _refused(shortfall_of(simulation, name))]
    return cases, {case.pod.key for case in cases}


def is_about_manifests(simulation: Simulation, scope: Scope) -> bool:
    """With manifests, their pods are the subject, unless a selector or a kind asks about others too."""
    return bool(simulation.scenario.applied) and not (scope.selector or scope.kind)


def lacking_pods(simulation: Simulation, selected: Container[WorkloadRef] | None) -> list[Denial]:
    """Return the live workloads that lack pods for no known reason, among the `selected` or else all."""
    scenario = simulation.scenario
    names = (name for name in live_workloads(scenario) if selected is None or scenario.top_owner(name) in selected)
    return [denial for denial in map(Denials.of_cluster(scenario).of, names) if denial and not denial.reason]


def _refused(shortfall: Shortfall | None) -> Iterator[Case]:
    if shortfall:
        for position, refused in enumerate(shortfall.pods):
            yield Case(
                refused.pod, refused.reason, since=shortfall.since, unlisted=0 if position else shortfall.unlisted
            )


def _cases(simulation: Simulation, target: WorkloadRef) -> Iterator[Case]:
    """Yield a workload's pending pods. If it has none, yield its running pods, or else one that it would create."""
    scenario = simulation.scenario
    inspected = {pod.key: pod for pod in simulation.unplaced}
    pods = [inspected.get(pod.key, pod) for pod in simulation.pods_of(target)]
    if target in scenario.applied or target.kind == "Pod":
        refused = [Case(refusal.pod, refusal.reason) for refusal in simulation.refused_of(target)]
    else:
        jobs = [name for name in scenario.workloads if name.kind == "Job" and scenario.top_owner(name) == target]
        refused = [case for name in dict.fromkeys((*jobs, target)) for case in _refused(shortfall_of(simulation, name))]
    if target.kind != "Pod":
        pods = [pod for pod in pods if not pod.finished and not pod.terminating]
    waiting = [pod for pod in pods if pod.unplaced or is_starting(pod)]
    yield from refused
    yield from map(Case, waiting if waiting or refused else pods)
    if pods or refused:
        return
    workload = scenario.workloads.get(target)
    suspended = isinstance(workload, Job | CronJob) and workload.spec.suspend
    note = f"The {target.kind} {'is suspended' if suspended else 'has no pods'}; this is a pod that it would create."
    for made in _next_pod(simulation, target):
        if isinstance(made, RefusedPod):
            yield Case(made.pod, made.reason)
        elif reason := simulation.desired.plane.api.refusal(made.pod):
            yield Case(made.pod, reason)
        else:
            yield Case(made.pod, hypothetical=made, note=note)


def _next_pod(simulation: Simulation, target: WorkloadRef) -> list[Replica | RefusedPod]:
    if target.kind != "DaemonSet":
        return list(islice(simulation.more_replicas(target), 1))
    count, pods = simulation.desired.missing_pods(target)
    if not count:
        raise InputError("has no pod to explain, since it runs on no node", subject=str(target))
    return [pod if isinstance(pod, RefusedPod) else Replica(pod) for pod in islice(pods, 1)]
