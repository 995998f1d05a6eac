"""Finds the live workloads that lack pods because those cannot be created."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

from berth.controlplane.admission import RefusedPod
from berth.controlplane.state import owner_of
from berth.controlplane.workloads.base import pod_of
from berth.manifests.scenario import Scenario
from berth.model.diagnostics import Code, Diagnostic
from berth.model.pod import Pod
from berth.model.workloads import ReplicaSet, WorkloadRef
from berth.whatif.denials import Denials
from berth.whatif.simulation import Simulation

_MOST_PODS = 1000


@dataclass(frozen=True, slots=True)
class Shortfall:
    """The pods that one workload asks for in vain."""

    pods: list[RefusedPod]
    unlisted: int
    """How many more there are. A workload may ask for millions."""
    since: str | None
    """When the refusals began, if the cluster shows that."""


def live_workloads(scenario: Scenario) -> Iterator[WorkloadRef]:
    """Yield the workloads that are not among the manifests. A Deployment stands for its ReplicaSets."""
    applied = set(scenario.applied)
    for name, workload in sorted(scenario.workloads.items()):
        is_run_by_deployment = isinstance(workload, ReplicaSet) and owner_of(workload) in scenario.workloads
        if not (is_run_by_deployment or scenario.top_owner(name) in applied):
            yield name


def shortfall_of(simulation: Simulation, name: WorkloadRef) -> Shortfall | None:
    """Go by the model, and else by what the workload's controller reports."""
    desired, denials = simulation.desired, Denials.of_cluster(simulation.scenario)
    missing, wanted = desired.missing_pods(name)
    if not missing:
        return None
    first, denial = next(wanted), denials.of(name)
    reason = desired.refusal(name, first) or (denial.reason if denial else None)
    if not reason:
        return None
    pods = [RefusedPod(pod_of(pod), reason) for pod in (first, *islice(wanted, min(missing, _MOST_PODS) - 1))]
    return Shortfall(pods, missing - len(pods), denials.since(name))


def about_unread_pods(scenario: Scenario, refused: Iterable[Pod]) -> Iterator[Diagnostic]:
    """A live workload only seems to lack pods if those of its namespace were not read."""
    if not any(finding.code == Code.MISSING_PODS for finding in scenario.diagnostics):
        return
    unread = (pod for pod in refused if pod.namespace not in scenario.namespaces_with_pods)
    for name in dict.fromkeys(map(scenario.workload_of, unread)):
        if name not in scenario.applied:
            problem = "no pod of its namespace was read, so it may have all its pods already"
            yield Code.MISSING_KIND.finding(problem, about=name, supply=f"kubectl get pods -n {name.namespace} -o json")
