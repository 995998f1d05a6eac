"""kube-scheduler's main metrics, with its names, labels and buckets."""

from collections.abc import Callable, Iterable
from functools import cache, partial

from prometheus_client import Counter, Gauge, Histogram

from berth.model.pod import Pod
from berth.runtime.live_cluster import LiveCluster
from berth.scheduler.queue import PodQueue, State


def _doubling(first: float, count: int) -> list[float]:
    return [first * 2**step for step in range(count)]


ATTEMPTS = Counter(
    "scheduler_schedule_attempts",
    "Attempts to schedule a pod, by result: scheduled, unschedulable or error.",
    ["result", "profile"],
)
ATTEMPT_DURATION = Histogram(
    "scheduler_scheduling_attempt_duration_seconds",
    "Time that an attempt took, deciding and binding.",
    ["result", "profile"],
    buckets=_doubling(0.001, 15),
)
ALGORITHM_DURATION = Histogram(
    "scheduler_scheduling_algorithm_duration_seconds", "Time that a decision took.", buckets=_doubling(0.001, 15)
)
POD_DURATION = Histogram(
    "scheduler_pod_scheduling_sli_duration_seconds",
    "Time from a pod's entering the queue, free of gates, to its bind. `attempts` stops at 15+.",
    ["attempts"],
    buckets=_doubling(0.01, 20),
)
POD_ATTEMPTS = Histogram(
    "scheduler_pod_scheduling_attempts", "Attempts that it took to schedule a pod.", buckets=_doubling(1, 5)
)
PENDING = Gauge("scheduler_pending_pods", "Waiting pods, by queue: active, backoff, unschedulable or gated.", ["queue"])
INCOMING = Counter(
    "scheduler_queue_incoming_pods", "Pods that entered a queue, by what moved them.", ["queue", "event"]
)
UNSCHEDULABLE = Gauge(
    "scheduler_unschedulable_pods",
    "Pods that do not fit, once for each plugin that rejected them.",
    ["plugin", "profile"],
)
PREEMPTION_ATTEMPTS = Counter("scheduler_preemption_attempts", "Searches for pods to preempt.")
PREEMPTION_VICTIMS = Histogram("scheduler_preemption_victims", "Victims of one preemption.", buckets=_doubling(1, 7))
GANGS = Gauge(
    "berth_gangs",
    "Gangs by state: waiting, reserving (resources are kept for it) or incomplete (it stays partly bound).",
    ["state"],
)
GANGS_RELEASED = Counter("berth_gangs_released", "Incomplete gangs whose bound members were deleted.")
CACHE_SIZE = Gauge("scheduler_cache_size", "Objects that the scheduler holds: nodes, pods and assumed_pods.", ["type"])


def count_attempt(result: str, profile: str, seconds: float) -> None:
    """Count a scheduling attempt, and how long it took."""
    attempts, duration = _of_attempts(result, profile)
    attempts.inc()
    duration.observe(seconds)


@cache
def _of_attempts(result: str, profile: str) -> tuple[Counter, Histogram]:
    return ATTEMPTS.labels(result, profile), ATTEMPT_DURATION.labels(result, profile)


@cache
def _pod_duration(attempts: int) -> Histogram:
    return POD_DURATION.labels(attempts if attempts < 15 else "15+")


def count_scheduled_pod(attempts: int, seconds: float) -> None:
    """Record how many attempts and how much time a pod needed until it was bound."""
    POD_ATTEMPTS.observe(attempts)
    _pod_duration(min(attempts, 15)).observe(seconds)


class Gauges:
    """Exports the scheduler's state as gauges for the length of a `with` block, and zeros after it."""

    def __init__(self, queue: PodQueue, live: LiveCluster) -> None:
        self._assumed: set[str] = set()
        self._rejections: dict[str, list[Gauge]] = {}
        self._readings: dict[Gauge, Callable[[], float]] = {
            CACHE_SIZE.labels("nodes"): partial(len, live.nodes),
            CACHE_SIZE.labels("pods"): live.engine.pod_count,
            CACHE_SIZE.labels("assumed_pods"): partial(len, self._assumed),
        }
        self._readings[PENDING.labels(State.ACTIVE)] = lambda: queue.sizes[State.ACTIVE] + queue.sizes[State.THROTTLED]
        for state in (State.BACKOFF, State.UNSCHEDULABLE, State.GATED):
            self._readings[PENDING.labels(state)] = partial(queue.sizes.__getitem__, state)

    def __len__(self) -> int:
        return len(self._assumed) + len(self._rejections)

    def __enter__(self) -> None:
        for gauge, reading in self._readings.items():
            gauge.set_function(reading)

    def __exit__(self, *_: object) -> None:
        for gauge in self._readings:
            gauge.set_function(float)
        UNSCHEDULABLE.clear()
        GANGS.clear()

    def assume(self, key: str) -> None:
        """Count a pod as assumed."""
        self.forget(key)
        self._assumed.add(key)

    def reject(self, pod: Pod, plugins: Iterable[str]) -> None:
        """Count a pod as unschedulable because of these plugins."""
        self.forget(pod.key)
        self._rejections[pod.key] = [UNSCHEDULABLE.labels(plugin, pod.spec.scheduler_name) for plugin in plugins]
        for gauge in self._rejections[pod.key]:
            gauge.inc()

    def forget(self, key: str) -> None:
        """Stop counting a pod."""
        self._assumed.discard(key)
        for gauge in self._rejections.pop(key, ()):
            gauge.dec()
