"""Moves unschedulable pods back to the active queue, after a change that could help them or after a long wait."""

import asyncio
import time

from berth.engine import Change, Engine, UnschedulablePods
from berth.scheduler import metrics
from berth.scheduler.queue import PodQueue, QueuedPod, State

_MAX_UNSCHEDULABLE_TIME = 300.0


class Retries:
    def __init__(self, engine: Engine, queue: PodQueue, wakeup: asyncio.Event) -> None:
        self._engine, self._queue = engine, queue
        self.unschedulable = UnschedulablePods(engine)
        self.notify = wakeup.set
        """Tells the scheduling loop that the queue has changed."""

    def wake(self, change: Change | None) -> None:
        """Retry the pods that a change could help."""
        for key in self.unschedulable.wake(change):
            self.retry_soon(key)

    def retry_soon(self, key: str, cause: str = "ClusterChange") -> None:
        self.unschedulable.discard(key)
        entry = self._queue.get(key)
        if entry and entry.state is State.UNSCHEDULABLE:
            self._queue.wake(entry, urgent=bool(self._engine.nominated_node(key)))
            self.notify()
            metrics.INCOMING.labels(entry.state, cause).inc()

    def flush_unschedulable(self) -> None:
        """Retry pods that have long been unschedulable. An extender or a plugin may depend on what no watch shows."""
        for key in self._queue.unschedulable_since(time.monotonic() - _MAX_UNSCHEDULABLE_TIME):
            self.retry_soon(key, "UnschedulableTimeout")

    def is_pending(self, entry: QueuedPod) -> bool:
        """Whether this pod still waits for a node, and has not been replaced, as far as the watch has shown."""
        return self._queue.get(entry.pod.key) is entry
