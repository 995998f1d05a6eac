"""Finds the live workloads whose pods are refused for a reason that the model lacks, such as a webhook or a policy."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from berth.base.text import counted
from berth.controlplane.desired import DesiredState
from berth.controlplane.state import owner_of
from berth.manifests.scenario import Scenario
from berth.model.diagnostics import Code, Diagnostic
from berth.model.meta import Condition, find_condition
from berth.model.timestamps import time_or
from berth.model.workloads import Deployment, Job, ReplicaSet, Workload, WorkloadRef

_SECONDS_TO_CREATE = 60
"""If a workload or one of its pods has changed more lately than this, its controller may have yet to act."""


@dataclass(frozen=True, slots=True)
class Denial:
    """A live workload lacks pods that the model would create."""

    workload: WorkloadRef
    pods: int
    since: str | None
    reason: str | None
    """What its controller reports. With None, all that is known is that its next pod is overdue."""

    @property
    def describe(self) -> str:
        """The command that shows the workload's events."""
        return f"kubectl describe {self.workload.kind.lower()} -n {self.workload.namespace} {self.workload.name}"


class Denials:
    """Reads the cluster as it stands, before any change. Use `of_cluster`, so that events are read only once."""

    def __init__(self, scenario: Scenario) -> None:
        self._scenario, self._state = scenario, scenario.cluster.state
        self._live = DesiredState(scenario.cluster, (), lambda pod: False)
        self._codes = {finding.code for finding in scenario.diagnostics}
        self._known: dict[WorkloadRef, Denial | None] = {}
        self._events: dict[str, Mapping[str, Condition]] = {}
        self._failures: dict[WorkloadRef, Condition] = {}
        for replica_set in self._state.of(ReplicaSet).values():
            failure = find_condition(replica_set.status.conditions, "ReplicaFailure")
            if failure and (failure.status, failure.reason) == ("True", "FailedCreate"):
                name = WorkloadRef.of(replica_set)
                self._failures[name] = self._failures[owner_of(replica_set) or name] = failure

    @staticmethod
    def of_cluster(scenario: Scenario) -> "Denials":
        return scenario.cluster.state.cached("denials", lambda: Denials(scenario))

    def of(self, name: WorkloadRef) -> Denial | None:
        if name not in self._known:
            self._known[name] = self._find(name)
        return self._known[name]

    def since(self, name: WorkloadRef) -> str | None:
        """Return when a workload began to lack pods, if the cluster shows that."""
        if failure := self._failures.get(name):
            return failure.last_transition_time
        workload = self._live.plane.store.workload(name)
        if workload is None or name.kind == "CronJob" or self._has_pods(name):
            return None
        return workload.metadata.creation_timestamp

    def _find(self, name: WorkloadRef) -> Denial | None:
        workload, failure = self._live.plane.store.workload(name), self._failures.get(name)
        if workload is None or not (failure or self._were_pods_read(name.namespace)):
            return None
        if isinstance(workload, Deployment | ReplicaSet) and not failure and self._has_pods(name):
            return None  # Its ReplicaSet would have the condition.
        missing, pods = self._live.missing_pods(name)
        if not missing or self._live.refusal(name, next(pods)):
            return None
        if failure:
            return Denial(name, missing, self.since(name), _without_pod_name(failure.message))
        return self._overdue(name, workload, missing) if self._live.plane.controllers.controller(name).is_due else None

    def _overdue(self, name: WorkloadRef, workload: Workload, missing: int) -> Denial | None:
        """An event may outlive its cause, so it counts only if the workload has made no pod since."""
        pods, event = self._state.pods_of(name), self._failed_create(workload)
        made = max(filter(None, (obj.metadata.creation_timestamp for obj in (workload, *pods))), default="")
        if event and (event.last_transition_time or made) >= made:
            return Denial(name, missing, self.since(name), _without_pod_name(event.message))
        changed = max([made, *(it.last_transition_time or "" for pod in pods for it in pod.status.conditions)])
        is_old = made and self._scenario.time - time_or(changed, self._scenario.time) >= _SECONDS_TO_CREATE
        return Denial(name, missing, self.since(name), None) if is_old and not _may_be_waiting(workload) else None

    def _has_pods(self, name: WorkloadRef) -> bool:
        return any(map(self._state.pods_of, (name, *self._state.replica_sets_of(name))))

    def _were_pods_read(self, namespace: str) -> bool:
        if Code.FORBIDDEN_KIND in self._codes:
            return namespace in self._scenario.namespaces_with_pods
        return self._codes.isdisjoint((Code.MISSING_PODS, Code.NO_PODS))

    def _failed_create(self, workload: Workload) -> Condition | None:
        read, namespace = self._scenario.failed_creates, workload.namespace
        if namespace not in self._events:
            self._events[namespace] = read(namespace) if read else {}
        return self._events[namespace].get(workload.metadata.uid)


def about_denials(scenario: Scenario, workloads: Iterable[WorkloadRef]) -> Iterator[Diagnostic]:
    """Doubt that these workloads get new pods, unless the API server was asked for one."""
    asked = scenario.webhooks.dry_runs if scenario.webhooks else {}
    for denial in filter(None, map(Denials.of_cluster(scenario).of, workloads)):
        name, at = denial.workload, scenario.places.get(denial.workload, "")
        if name in asked:
            continue
        if denial.reason:
            problem = f"has its pods refused today, and the new ones may be too: {denial.reason}"
            supply = "a cure for that, or for a manifest --server-dry-run"
        else:
            problem = f"lacks {counted(denial.pods, 'pod')} for no known reason; a webhook or a policy may deny them"
            supply = f"the live cluster, with permission to list events; `{denial.describe}` shows them"
        yield Code.NOT_CREATED.saying(name, problem, at=at, supply=supply)


def _may_be_waiting(workload: Workload) -> bool:
    """A Job backs off after a failure, pauses between one pod and the next, and may end with one success."""
    return isinstance(workload, Job) and bool(workload.status.failed or workload.status.succeeded)


def _without_pod_name(message: str) -> str:
    """A snapshot leaves the message out, since it may quote the pod."""
    return message.partition(" is forbidden: ")[2] or message or "FailedCreate; `kubectl describe replicaset` says why"
