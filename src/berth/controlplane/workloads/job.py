"""The Job controller. A Job's pods run for ever here, so it only replaces the ones that are evicted or preempted."""

from collections import Counter
from collections.abc import Iterator
from itertools import count, islice

from msgspec.structs import replace

from berth.controlplane.admission import RefusedPod
from berth.controlplane.apiserver import ApiServer, PodSource
from berth.controlplane.controllers import COMPLETION_INDEX, initial_parallelism, job_replicas
from berth.controlplane.workloads.base import Controller, PodSet, Progress, Wait, pod_of, whole_number
from berth.model.meta import Condition, Object
from berth.model.pod import Pod, is_ready
from berth.model.workloads import Job, WorkloadRef

_ENDED = ("Complete", "Failed", "SuccessCriteriaMet", "FailureTarget")
_DEFAULT_BACKOFF_LIMIT = 6
_REPLACED_ONCE_STOPPED = "its podReplacementPolicy is Failed, so a pod is replaced only once it has stopped"
_IGNORE_DISRUPTIONS = "To keep evictions from counting, add a podFailurePolicy rule that ignores DisruptionTarget."


class JobController(Controller):
    def __init__(self, api: ApiServer, obj: Job, pods: PodSet, seed: int, *, is_new: bool = False) -> None:
        super().__init__(api, WorkloadRef.of(obj), pods, seed)
        self.obj = obj
        self._is_new = is_new
        self._wanted = _pods_wanted(obj)
        self._failures = obj.status.failed
        self._failures_by_index: Counter[str] = Counter()
        self.failure: Wait | None = None
        """Why the whole Job has failed, if it has."""
        self.is_backing_off = False
        """Whether it waits, after a pod has failed, before it creates another."""

    def update(self, obj: Job) -> None:
        """Take on an edit of the Job. The failures so far still count, and a Job that has failed stays so."""
        self.obj, self._wanted = obj, _pods_wanted(obj)
        if not self.failure and (limit := self._exceeded_limit()) is not None:
            self.failure = Wait(f"more of its pods have failed than its backoffLimit of {limit}, so the Job fails")

    def pod_disrupted(self, pod: Pod) -> None:
        """Count an evicted or preempted pod as failed, unless the Job's podFailurePolicy says otherwise."""
        spec = self.obj.spec
        rules = spec.pod_failure_policy.rules if spec.pod_failure_policy else ()
        action = next((rule.action for rule in rules if rule.matches_disruption), "Count")
        if action == "Ignore" or self.failure:
            return
        self._failures += 1
        index = pod.metadata.labels.get(COMPLETION_INDEX, "")
        self._failures_by_index[index] += 1
        per_index = spec.backoff_limit_per_index
        if action in ("FailJob", "FailIndex"):
            self.failure = Wait(f"the Job fails, because its podFailurePolicy has {action} for an evicted pod")
        elif (limit := self._exceeded_limit()) is not None:
            reason = f"an evicted pod counts as failed, which exceeds the Job's backoffLimit of {limit}"
            self.failure = Wait(f"{reason}, so the Job fails and all its pods are stopped", advice=_IGNORE_DISRUPTIONS)
        elif per_index is not None and self._failures_by_index[index] > per_index:
            reason = f"an evicted pod counts as failed, which exceeds the Job's backoffLimitPerIndex of {per_index}"
            self.failure = Wait(f"{reason}, so index {index} and with it the Job fails", advice=_IGNORE_DISRUPTIONS)

    def sync(self) -> None:
        self.refused = None
        wanted = 0 if self.failure else self._wanted
        excess = (
            sorted(self.pods.active.values(), key=is_ready)[: -wanted or None] if len(self.pods.active) > wanted else []
        )
        for pod in excess:
            self.api.delete_pod(pod)
        if self.is_backing_off:
            return
        taken = len(self.pods.active) + (len(self.pods.terminating) if self._waits_for_termination() else 0)
        for made in islice(self.next_pods(), max(wanted - taken, 0)):
            if not self.create(made):
                break

    def progress(self) -> Progress:
        missing = max(self._wanted - len(self.pods.active), 0)
        stopping = next(iter(self.pods.terminating.values()), None)
        waiting = Wait(_REPLACED_ONCE_STOPPED, stopping)
        return Progress(self._wanted, missing, (self.failure or self.refusal() or waiting) if missing else None)

    def next_pods(self) -> Iterator[Pod | RefusedPod]:
        """An index is skipped while it has a pod. Each attempt at an index gets another name."""
        admission = self.api.admission(PodSource(self.obj, self.name, self._is_new))
        if self.obj.spec.completion_mode != "Indexed":
            yield from self.unused(job_replicas(self.obj, admission))
            return
        pods = self.all_pods() if self._waits_for_termination() else self.pods.active.values()
        busy = {pod.metadata.labels.get(COMPLETION_INDEX) for pod in pods}
        completed = _ranges(self.obj.status.completed_indexes)
        for index in count():
            if str(index) not in busy and not any(index in indexes for indexes in completed):
                attempts = (next(job_replicas(self.obj, admission, index, attempt)) for attempt in count())
                yield next(made for made in attempts if self.api.store.get(Pod, pod_of(made).key) is None)

    def obstacle(self) -> Wait | None:
        stopping = next(filter(self.never_stops, self.pods.terminating.values()), None)
        return Wait(_REPLACED_ONCE_STOPPED, stopping) if stopping and self._waits_for_termination() else None

    @property
    def is_due(self) -> bool:
        return not self.pods.terminating

    def records(self) -> Iterator[Object]:
        status = self.obj.status
        conditions = (*status.conditions, Condition("Failed", "True")) if self.failure else status.conditions
        yield replace(self.obj, status=replace(status, failed=self._failures, conditions=conditions))

    def _exceeded_limit(self) -> int | None:
        """Return the Job's backoffLimit, if more pods than that have failed."""
        limit = self.obj.spec.backoff_limit
        if limit is None and self.obj.spec.backoff_limit_per_index is None:
            limit = _DEFAULT_BACKOFF_LIMIT
        return limit if limit is not None and self._failures > limit else None

    def _waits_for_termination(self) -> bool:
        spec = self.obj.spec
        return spec.pod_replacement_policy == "Failed" or spec.pod_failure_policy is not None


def _ranges(text: str) -> list[range]:
    ends = (part.split("-") for part in text.split(",") if part)
    return [range(whole_number(pair[0]), whole_number(pair[-1]) + 1) for pair in ends]


def _pods_wanted(job: Job) -> int:
    ended = any(condition.type in _ENDED and condition.status == "True" for condition in job.status.conditions)
    if ended or job.spec.suspend or job.spec.managed_by not in ("", "kubernetes.io/job-controller"):
        return 0
    if job.spec.completions is None:
        return initial_parallelism(job.spec)
    return max(min(initial_parallelism(job.spec), job.spec.completions - job.status.succeeded), 0)
