"""Finds the live workloads that lack pods because the API server refuses to create them."""

from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

from berth.controlplane.admission import RefusedPod
from berth.controlplane.state import owner_of
from berth.controlplane.workloads.base import pod_of
from berth.controlplane.workloads.daemon_set import DaemonSetController
from berth.manifests.scenario import Scenario
from berth.model.diagnostics import Code, Diagnostic
from berth.model.meta import Condition, find_condition
from berth.model.pod import Pod
from berth.model.timestamps import time_or
from berth.model.workloads import CronJob, Deployment, Job, ReplicaSet, Workload, WorkloadRef
from berth.whatif.simulation import Simulation

_MOST_PODS = 1000
_MAY_LACK_PODS = (Code.MISSING_PODS, Code.NO_PODS, Code.FORBIDDEN_KIND)
_SECONDS_TO_CREATE = 60
"""A workload that is younger than this may have no pod only because its controller has yet to act."""


@dataclass(frozen=True, slots=True)
class Shortfall:
    """The pods that one workload asks for in vain."""

    pods: list[RefusedPod]
    unlisted: int
    """How many more there are. A workload may ask for millions."""
    since: str | None
    """When the refusals began, if the cluster shows that."""


@dataclass(frozen=True, slots=True)
class Unexplained:
    """A workload that has long had no pod, where neither the model nor its controller says why."""

    name: WorkloadRef
    """Its top-level owner, or itself."""
    pods: int
    since: str | None
    describe: str
    """The command that shows its events."""

    def finding(self) -> Diagnostic:
        problem = "has no pod, and Berth cannot see why; a webhook may deny its pods"
        return Code.NOT_CREATED.saying(self.name, problem, supply=f"permission to list events, or `{self.describe}`")


class Refusals:
    """Goes by the model of admission, and else by what the controllers report. Only they show a webhook's denial."""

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
        return filter(None, map(self.of, self._live_workloads()))

    def unexplained(self, among: Container[WorkloadRef] | None) -> Iterator[Unexplained]:
        """Look among these workloads and those that they own, or with None among all."""
        scenario = self._scenario
        for name, workload in self._without_pods.items():
            since, owner = workload.metadata.creation_timestamp, scenario.top_owner(name)
            is_asked = among is None or name in among or owner in among
            is_old = is_asked and since and scenario.time - time_or(since, scenario.time) >= _SECONDS_TO_CREATE
            if is_old and not (_may_be_waiting(workload) or self.of(name)):
                describe = f"kubectl describe {name.kind.lower()} -n {name.namespace} {name.name}"
                yield Unexplained(owner, self._wanted(name)[0], since, describe)

    def of(self, name: WorkloadRef) -> Shortfall | None:
        missing, wanted = self._wanted(name)
        if not missing or (first := next(wanted, None)) is None:
            return None
        workload, reported = self._scenario.workloads[name], self._reported.get(name)
        has_pods, reason = self._has_pods(name), self._desired.refusal(first)
        if not (reason or reported or has_pods):
            reported = self._from_events.get(workload.metadata.uid)
        if reported and not reason:
            reason = _without_pod_name(reported.message)
        if not reason:
            return None
        pods = [RefusedPod(pod_of(pod), reason) for pod in (first, *islice(wanted, min(missing, _MOST_PODS) - 1))]
        since = None if has_pods else workload.metadata.creation_timestamp
        return Shortfall(pods, missing - len(pods), (reported and reported.last_transition_time) or since)

    def _live_workloads(self) -> Iterator[WorkloadRef]:
        scenario, applied = self._scenario, set(self._scenario.applied)
        for name, workload in sorted(scenario.workloads.items()):
            is_run_by_deployment = isinstance(workload, ReplicaSet) and owner_of(workload) in scenario.workloads
            if not (is_run_by_deployment or scenario.top_owner(name) in applied):
                yield name

    def _wanted(self, name: WorkloadRef) -> tuple[int, Iterator[Pod | RefusedPod]]:
        """Return how many pods a workload has yet to create, and those pods."""
        plane = self._desired.plane
        workload = plane.store.workload(name)
        if workload is None or workload.terminating or isinstance(workload, CronJob) or _has_ended(workload):
            return 0, iter(())
        controller = plane.controllers.controller(name)
        if isinstance(controller, DaemonSetController):
            absent = list(controller.absent_pods())
            return len(absent), iter(absent)
        return controller.progress().missing, controller.next_pods()

    def _has_pods(self, name: WorkloadRef) -> bool:
        return any(True for _ in self._desired.plane.controllers.controller(name).all_pods())

    @cached_property
    def _without_pods(self) -> dict[WorkloadRef, Workload]:
        """The workloads that want pods and have none, in the namespaces whose pods were read."""
        scenario = self._scenario
        names = [name for name in self._live_workloads() if not self._has_pods(name) and self._wanted(name)[0]]
        if any(finding.code in _MAY_LACK_PODS for finding in scenario.diagnostics):
            read = {pod.namespace for pod in scenario.pods}
            names = [name for name in names if name.namespace in read]
        return {name: scenario.workloads[name] for name in names}

    @cached_property
    def _from_events(self) -> Mapping[str, Condition]:
        """An event may outlive its cause, so this is trusted only for a workload that still has no pod."""
        read = self._scenario.failed_creates
        return read({name.namespace for name in self._without_pods}) if read and self._without_pods else {}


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


def _may_be_waiting(workload: Workload) -> bool:
    """Whether a controller may have made no pod on purpose. A Job backs off, and may end with one success."""
    if isinstance(workload, Job):
        return bool(workload.status.failed or workload.status.succeeded)
    return isinstance(workload, Deployment) and workload.spec.paused


def _without_pod_name(message: str) -> str:
    """A snapshot leaves the message out, since it may quote the pod."""
    return message.partition(" is forbidden: ")[2] or message or "FailedCreate; `kubectl describe replicaset` says why"
