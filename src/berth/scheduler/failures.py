"""What follows an attempt that gave a pod no node: its condition and event, a preemption, or a backoff."""

import time
from dataclasses import dataclass

from berth.base.errors import BerthError, describe
from berth.base.logs import log
from berth.engine import Engine, Failure, Preemption
from berth.kube.set_aside import set_aside
from berth.model.meta import find_condition
from berth.model.pod import Pod
from berth.runtime.context import Context
from berth.scheduler import metrics
from berth.scheduler.binder import Binder
from berth.scheduler.devices import Claims
from berth.scheduler.preemption import VictimDeleter
from berth.scheduler.queue import PodQueue, QueuedPod, State
from berth.scheduler.retries import Retries
from berth.scheduler.status import SCHEDULER_ERROR, UNSCHEDULABLE, SchedulingStatus, StatusWriter


@dataclass(frozen=True, slots=True)
class Failures:
    context: Context
    engine: Engine
    claims: Claims
    queue: PodQueue
    retries: Retries
    status: StatusWriter
    gauges: metrics.Gauges
    binder: Binder
    victims: VictimDeleter

    def handle_unschedulable(self, entry: QueuedPod, failure: Failure, started: float) -> None:
        """Report that a pod fits no node, and start its preemption if it has one."""
        pod, preemption = entry.pod, failure.preemption
        if preemption or failure.clears_nomination:
            metrics.PREEMPTION_ATTEMPTS.inc()
            self._nominate(pod, preemption.node if preemption else None)
        if failure.stale_claim:
            self.context.spawn_for(pod, self.claims.give_up(failure.stale_claim))
        self.retries.unschedulable.park(pod.key, failure)
        self.report(pod, UNSCHEDULABLE, failure.message)
        self.gauges.reject(pod, failure.plugins)
        metrics.count_attempt("unschedulable", pod.spec.scheduler_name, time.monotonic() - started)
        if preemption:
            metrics.PREEMPTION_VICTIMS.observe(len(preemption.victims))
            self.binder.slots.start(entry, time.monotonic())
            self.context.spawn_for(pod, self._preempt(entry, preemption, started))
        else:
            self._add_unschedulable(entry)

    def _nominate(self, pod: Pod, node: str | None) -> None:
        outranked = self.engine.outranked_nominees(pod, node) if node else []
        for nominee in outranked:
            if self.queue.get(nominee.key):  # Another scheduler's nominations are left alone.
                self._nominate(nominee, None)
                shown = find_condition(nominee.status.conditions, "PodScheduled")
                self.status.report(nominee, SchedulingStatus(UNSCHEDULABLE, shown.message if shown else "", ""))
                self.retries.retry_soon(nominee.key)
        self.retries.wake(self.engine.nominate(pod, node))

    async def _preempt(self, entry: QueuedPod, preemption: Preemption, started: float) -> None:
        """Delete the victims, unless the preemptor could not be bound anyway. It stays out of the queue meanwhile."""
        problem = None
        try:
            await self.binder.check(entry, [(entry.pod, preemption.node)])
            if self.retries.is_pending(entry):
                await self.victims.delete(entry.pod, preemption)
        except Exception as error:
            problem = error
        if problem is None and self.retries.is_pending(entry):
            self._add_unschedulable(entry)
        elif problem and self.retries.is_pending(entry):
            self.retries.unschedulable.discard(entry.pod.key)
            self._nominate(entry.pod, None)
            self.handle_error(entry, problem, started)

    def _add_unschedulable(self, entry: QueuedPod) -> None:
        self.queue.add_unschedulable(entry, time.monotonic())
        metrics.INCOMING.labels(State.UNSCHEDULABLE, "ScheduleAttemptFailure").inc()
        if entry.pod.key not in self.retries.unschedulable:  # It was woken while its victims were being deleted.
            self.retries.retry_soon(entry.pod.key)

    def handle_error(self, entry: QueuedPod, error: Exception, started: float) -> None:
        """Report that an attempt ended in an error, and back off."""
        pod, message = entry.pod, describe(error)
        if isinstance(error, BerthError):
            log.warning("Cannot schedule a pod", pod=pod.key, error=message)
        else:
            set_aside(self.context.client, pod, error)
        self.report(pod, SCHEDULER_ERROR, message)
        self.queue.back_off(entry, time.monotonic())
        self.retries.notify()
        metrics.INCOMING.labels(State.BACKOFF, "ScheduleAttemptFailure").inc()
        metrics.count_attempt("error", pod.spec.scheduler_name, time.monotonic() - started)

    def report(self, pod: Pod, reason: str, message: str) -> None:
        self.status.report(pod, SchedulingStatus(reason, message, self.engine.nominated_node(pod.key)))
        profile = pod.spec.scheduler_name
        self.context.events.record(
            pod, "FailedScheduling", message, warning=True, action="Scheduling", component=profile
        )
