"""The scheduling loop. It takes a pod from the queue, chooses a node, assumes the pod there, and binds it.

As in kube-scheduler, scheduling cycles run one at a time, and binding cycles run in the background. A cycle that
waits for an extender runs in the background too.
"""

import asyncio
import math
import time
from contextlib import suppress
from typing import Any

from berth.base.errors import BerthError
from berth.base.logs import log
from berth.engine import KINDS, Change, Decision, Engine, SchedulerConfig
from berth.extender_api.client import Extenders
from berth.model.devices import ResourceClaim
from berth.model.extender import Extender
from berth.model.features import Features
from berth.model.pod import Pod
from berth.model.versions import VersionOptions
from berth.runtime.context import Context
from berth.runtime.live_cluster import LiveCluster
from berth.runtime.queue import repeat
from berth.runtime.versions import follow_version
from berth.scheduler import metrics
from berth.scheduler.bind_slots import PAUSE_AFTER_FAILURE, PER_NAMESPACE, SLOW_CYCLE, Turn
from berth.scheduler.binder import Binder
from berth.scheduler.devices import Claims
from berth.scheduler.extenders import ExtenderCycles
from berth.scheduler.failures import Failures
from berth.scheduler.gangs.hooks import UPKEEP_EVERY, Gangs
from berth.scheduler.gangs.options import GangOptions
from berth.scheduler.gangs.record import Loop
from berth.scheduler.permissions import UNWATCHED
from berth.scheduler.preemption import VictimDeleter
from berth.scheduler.queue import PodQueue, QueuedPod, State
from berth.scheduler.retries import Retries
from berth.scheduler.status import SCHEDULER_ERROR, StatusWriter

_BATCH_SECONDS = 0.01
_DRAIN_TIMEOUT = 5.0
_FLUSH_EVERY = 30.0


async def schedule(
    context: Context,
    config: SchedulerConfig,
    seed: int = 0,
    versions: VersionOptions | None = None,
    gangs: GangOptions | None = None,
) -> None:
    """Schedule for one term of leadership. Nothing is kept from the term before."""

    async def run(context: Context, features: Features) -> None:
        async with Extenders(config.extenders) as extenders:
            await Scheduler(context, Engine(config, seed=seed, features=features), extenders, gangs).run()

    await follow_version(context, versions or VersionOptions(), run)


class Scheduler:
    """Schedules pods. A decision is acted on before the next `await`, so the cluster cannot change under it."""

    def __init__(
        self, context: Context, engine: Engine, extenders: Extenders, gangs: GangOptions | None = None
    ) -> None:
        self._context = context
        self._engine = engine
        self._is_stopping = False
        self._live = LiveCluster(context.client, engine, without=UNWATCHED, required=KINDS).start(context)
        self._live.on_change(self._handle_change)
        self._extender_cycles = ExtenderCycles(context, self._live, extenders)
        self._queue = PodQueue(engine.config.pod_initial_backoff_seconds, engine.config.pod_max_backoff_seconds)
        self._wakeup = asyncio.Event()
        self._retries = Retries(engine, self._queue, self._wakeup)
        self._status = StatusWriter(context.client, self._live.pods, self._busy)
        self._gauges = metrics.Gauges(self._queue, self._live)
        self._claims = Claims(context, self._live, self._retries.wake)
        self._binder = Binder(context, self._live, extenders, self._claims, self._queue, self._wakeup)
        self._binds = self._binder.slots
        in_memory = engine.features.preempt_unbound_in_memory
        self._victims = VictimDeleter(context, self._live.pods, self._binder if in_memory else None)
        parts = self._queue, self._retries, self._status, self._gauges, self._binder, self._victims
        self._failures = Failures(context, engine, self._claims, *parts)
        loop = Loop(context, self._live, self._extender_cycles, self._failures, self._start_bind, *parts)
        self._gangs = Gangs(loop, gangs or GangOptions())

    async def run(self) -> None:
        """Schedule pods until cancelled."""
        context = self._context
        await context.synced()
        await self._claims.writer.fence()
        log.info("Caches synced", profiles=",".join(self._engine.profiles), waiting=len(self._queue))
        context.ready_when(lambda: self._live.problem)
        context.events.busy = self._busy
        context.spawn(self._status.run())
        context.spawn(repeat("parked-pods", self._flush, every=_FLUSH_EVERY))
        context.spawn(repeat("gangs", self._gangs.keep_up, every=UPKEEP_EVERY))
        self._gangs.begin()
        try:
            with self._gauges:
                while True:
                    await self._schedule_batch()
        finally:
            self._is_stopping = True
            context.events.busy = lambda: False
            await self._drain()

    def sizes(self) -> dict[str, int]:
        """Return how many pods each of the scheduler's collections holds. All are zero in a cluster without pods."""
        return {
            "watched": len(self._live.pods),
            "counted": self._engine.pod_count(),
            "queued": len(self._queue),
            "unschedulable": len(self._retries.unschedulable),
            "binding": len(self._binds),
            "claims": len(self._claims),
            "statuses": len(self._status),
            "gauges": len(self._gauges),
            "gangs": len(self._gangs),
        }

    async def _drain(self) -> None:
        """Wait for the binds in flight. If any remains, the next leader must wait for the Lease to expire."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_DRAIN_TIMEOUT):
                while self._binds:
                    self._wakeup.clear()
                    await self._wakeup.wait()
                await self._claims.settled()
        if self._binds or self._claims.unsettled:
            log.warning("The outcome of some binds is unknown, so the Lease is left to expire", binds=len(self._binds))
            self._context.release_lease = False

    async def _schedule_batch(self) -> None:
        """Schedule pods for about 10 ms and then let I/O run, or wait until there is more to do."""
        await self._live.wait_current()
        self._wakeup.clear()
        now = time.monotonic()
        end = now + _BATCH_SECONDS
        # One more than the slots, so that a namespace that has recovered keeps its place at the head of the queue.
        self._queue.unthrottle(
            lambda namespace, retry: self._binds.turn(namespace, retry, now) is not Turn.SKIP, PER_NAMESPACE + 1
        )
        self._queue.unblock(self._extender_cycles.busy)
        while entry := self._queue.peek(now):
            turn = self._binds.turn(entry.pod.namespace, entry.is_retry, now)
            if turn is Turn.WAIT:
                # Several slots are free after this pause, and a run of decisions costs less than one for each wake-up.
                await asyncio.sleep(_BATCH_SECONDS)
                return
            if turn is Turn.SKIP:
                self._queue.throttle(entry)
            elif not self._gangs.take(entry, now):
                self._start_cycle(entry, now)
            started, now = now, time.monotonic()
            if now > end:
                if now - started > SLOW_CYCLE and entry.state in (State.UNSCHEDULABLE, State.BACKOFF):
                    self._binds.charge(entry.pod.namespace, started, now)
                await asyncio.sleep(0)
                return
        due = self._queue.next_due()
        if self._queue.sizes[State.THROTTLED]:
            # No event marks the moment at which a namespace's pause ends.
            due = min(due or math.inf, now + PAUSE_AFTER_FAILURE)
        with suppress(TimeoutError):
            async with asyncio.timeout(due and due - time.monotonic()):
                await self._wakeup.wait()

    def _start_cycle(self, entry: QueuedPod, started: float) -> None:
        """Schedule a pod at once, or in the background if extenders must be asked."""
        pod, extenders = entry.pod, self._extender_cycles
        needs = extenders.needed_by(pod)
        if not needs.isdisjoint(extenders.busy):
            self._queue.block(entry, needs)
            return
        self._queue.take(entry)
        if needs:
            extenders.busy |= needs
            self._context.spawn_for(pod, self._cycle_with_extenders(entry, needs, started))
            return
        try:
            self._act_on(entry, self._decide(pod), started)
        except Exception as error:
            self._unreserve(entry, pod, "", error, started)

    async def _cycle_with_extenders(self, entry: QueuedPod, needs: frozenset[Extender], started: float) -> None:
        pod = entry.pod
        try:
            decision, missed_changes = await self._extender_cycles.decide(pod, self._victims.preferred)
            if self._is_stopping or not self._retries.is_pending(entry):
                return
            if (pod.metadata.labels, pod.spec) != (entry.pod.metadata.labels, entry.pod.spec):
                self._queue.retry(entry)
                return
            self._act_on(entry, decision, started)
            if decision.failure and missed_changes:
                self._retries.retry_soon(pod.key)
        except Exception as error:
            self._unreserve(entry, pod, "", error, started)
        finally:
            self._extender_cycles.busy -= needs
            self._wakeup.set()

    def _act_on(self, entry: QueuedPod, decision: Decision, started: float) -> None:
        """Assume the pod on its node and start its bind, or report why it has none."""
        pod = decision.pod
        metrics.ALGORITHM_DURATION.observe(time.monotonic() - started)
        if decision.failure and decision.failure.is_error:
            raise BerthError(decision.failure.message)
        if decision.failure:
            decision = self._gangs.reconsider(entry, decision)
        if decision.failure:
            self._failures.handle_unschedulable(entry, decision.failure, started)
            return
        self._status.withdraw(pod.key)
        self._gauges.assume(pod.key)
        self._retries.wake(self._engine.assume(decision))
        self._start_bind(entry, decision, started)

    def _start_bind(self, entry: QueuedPod, decision: Decision, started: float) -> None:
        self._binds.start(entry, time.monotonic())
        self._context.spawn_for(decision.pod, self._binding_cycle(entry, decision, started))

    def _decide(self, pod: Pod) -> Decision:
        decision = self._engine.decide(pod)
        if decision.preemption and self._victims.is_likely_to_fail(decision.preemption):
            cycle = self._engine.cycle(pod)
            return cycle.fail(self._victims.preferred(cycle.preemption_candidates()))
        return decision

    async def _binding_cycle(self, entry: QueuedPod, decision: Decision, started: float) -> None:
        pod, node = decision.pod, decision.node or ""
        try:
            bound = await self._binder.bind(entry, decision)
        except Exception as error:
            self._unreserve(entry, pod, node, error, started)
            return
        if not bound:
            self._unreserve(entry, pod, node, None, started)
            return
        profile, now = pod.spec.scheduler_name, time.monotonic()
        message = f"Successfully assigned {pod.key} to {node}"
        self._context.events.record(pod, "Scheduled", message, action="Binding", component=profile)
        metrics.count_attempt("scheduled", profile, now - started)
        metrics.count_scheduled_pod(entry.attempts, now - entry.since)
        log.debug("Bound a pod", pod=pod.key, node=node)

    def _unreserve(self, entry: QueuedPod, pod: Pod, node: str, error: Exception | None, started: float) -> None:
        """Free the capacity of a pod that was not bound, and queue it again. `pod` is the version that was tried."""
        self._retries.wake(self._engine.forget(pod))
        if not self._retries.is_pending(entry):
            return
        self._gauges.forget(entry.pod.key)
        if error:
            self._failures.handle_error(entry, error, started)
        elif entry.pod is not pod or not self._engine.node(node):
            self._queue.retry(entry)
        else:
            self._queue.await_update(entry, time.monotonic())
        self._gangs.not_bound(entry, node, is_error=error is not None)
        self._wakeup.set()

    def _handle_change(self, old: Any, new: Any, change: Change | None) -> None:
        self._retries.wake(change)
        if isinstance(new, Pod) and new.unplaced and new.spec.scheduler_name in self._engine.profiles:
            entry = self._enqueue(new)
            self._status.check(new)
            self._wakeup.set()
            if old is None:
                metrics.INCOMING.labels(entry.state, "UnschedulablePodAdd").inc()
            elif (old.metadata.labels, old.spec) != (new.metadata.labels, new.spec):
                self._retries.retry_soon(new.key, "UnschedulablePodUpdate")
        elif isinstance(old, Pod) and self._queue.remove(old.key):
            self._retries.unschedulable.discard(old.key)
            self._status.withdraw(old.key)
            self._gauges.forget(old.key)
            self._claims.forget(old.key)
        elif isinstance(new, ResourceClaim):
            for waiting in filter(None, map(self._queue.get, self._claims.waiting_for(new))):
                self._enqueue(waiting.pod)
                self._wakeup.set()
        self._gangs.changed(old, new)

    def _enqueue(self, pod: Pod) -> QueuedPod:
        lacks_claim = bool(pod.spec.resource_claims) and self._claims.lacks_claim(pod)
        if lacks_claim and (problem := self._live.devices_problem):
            self._failures.report(pod, SCHEDULER_ERROR, f"the pod has resourceClaims, and Berth {problem}")
        return self._queue.put(pod, time.monotonic(), lacks_claim=lacks_claim)

    async def _flush(self) -> None:
        self._retries.flush_unschedulable()
        self._binds.forget_old_failures(time.monotonic())

    def _busy(self) -> bool:
        """Whether pods are waiting for binds to finish. Throttled pods do not count, as they may wait for long."""
        return bool(self._binds) and self._queue.sizes[State.ACTIVE] > 0
