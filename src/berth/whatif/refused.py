"""Finds the live workloads that lack pods because the API server refuses to create them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

from berth.controlplane.admission import RefusedPod
from berth.controlplane.state import owner_of
from berth.controlplane.workloads.base import pod_of
from berth.controlplane.workloads.daemon_set import DaemonSetController
from berth.manifests.scenario import Scenario
from berth.model.diagnostics import Code, Diagnostic
from berth.model.meta import Condition, find_condition
from berth.model.pod import Pod
from berth.model.workloads import CronJob, Job, ReplicaSet, Workload, WorkloadRef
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


class Refusals:
    """Goes by the model of admission, and else by what a ReplicaSet reports, which is how a webhook's denial shows."""

    def __init__(self, simulation: Simulation) -> None:
        self._scenario, self._desired = simulation.scenario, simulation.desired
        self._reported: dict[WorkloadRef, Condition] = {}
        for replica_set in self._scenario.cluster.state.of(ReplicaSet).values():
            failure = find_condition(replica_set.status.conditions, "ReplicaFailure")
            if failure and (failure.status, failure.reason) == ("True", "FailedCreate"):
                name = WorkloadRef.of(replica_set)
                self._reported[name] = self._reported[self._scenario.top_owner(name)] = failure

    def everywhere(self) -> Iterator[Shortfall]:
        """Yield the shortfall of each workload that is not one of the manifests."""
        scenario, applied = self._scenario, set(self._scenario.applied)
        for name, workload in sorted(scenario.workloads.items()):
            is_run_by_deployment = isinstance(workload, ReplicaSet) and owner_of(workload) in scenario.workloads
            if not (is_run_by_deployment or scenario.top_owner(name) in applied) and (found := self.of(name)):
                yield found

    def of(self, name: WorkloadRef) -> Shortfall | None:
        plane = self._desired.plane
        workload = plane.store.workload(name)
        if workload is None or workload.terminating or isinstance(workload, CronJob) or _has_ended(workload):
            return None
        controller = plane.controllers.controller(name)
        if isinstance(controller, DaemonSetController):
            absent = list(controller.absent_pods())
            missing, wanted = len(absent), iter(absent)
        else:
            missing, wanted = controller.progress().missing, controller.next_pods()
        if not missing or (first := next(wanted, None)) is None:
            return None
        reported = self._reported.get(name)
        reason = self._desired.refusal(first) or (reported and _without_pod_name(reported.message))
        if not reason:
            return None
        pods = [RefusedPod(pod_of(pod), reason) for pod in (first, *islice(wanted, min(missing, _MOST_PODS) - 1))]
        since = None if any(True for _ in controller.all_pods()) else workload.metadata.creation_timestamp
        return Shortfall(pods, missing - len(pods), reported.last_transition_time if reported else since)


def about_unread_pods(scenario: Scenario, refused: Iterable[Pod]) -> Iterator[Diagnostic]:
    """A live workload only seems to lack pods if those of its namespace were not read."""
    if not any(finding.code == Code.MISSING_PODS for finding in scenario.diagnostics):
        return
    read = {pod.namespace for pod in scenario.pods}
    for name in dict.fromkeys(scenario.workload_of(pod) for pod in refused if pod.namespace not in read):
        if name not in scenario.applied:
            problem = "no pod of its namespace was read, so it may have all its pods already"
            yield Code.MISSING_KIND.finding(problem, about=name, supply=f"kubectl get pods -n {name.namespace} -o json")


def _has_ended(workload: Workload) -> bool:
    conditions = workload.status.conditions if isinstance(workload, Job) else ()
    return any(condition.type in ("Complete", "Failed") and condition.status == "True" for condition in conditions)


def _without_pod_name(message: str) -> str:
    """A snapshot leaves the message out, since it may quote the pod."""
    return message.partition(" is forbidden: ")[2] or message or "FailedCreate; `kubectl describe replicaset` says why"
