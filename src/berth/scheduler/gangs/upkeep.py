"""What gangs need as time passes: telling members why they wait, and dealing with a gang that stays partly bound."""

import math
import time
from collections.abc import Sequence

from berth.base.logs import log
from berth.kube.errors import ApiError
from berth.model.pod import Pod
from berth.runtime.gangs import succeeded_members
from berth.scheduler import metrics
from berth.scheduler.gangs.options import GangOptions
from berth.scheduler.gangs.record import LiveGang, Loop
from berth.scheduler.gangs.reservations import Reservations
from berth.scheduler.queue import QueuedPod, State
from berth.scheduler.status import UNSCHEDULABLE, SchedulingStatus
from berth.simulator.gangs import PLUGIN, GangState, gang_state
from berth.simulator.gangs.min_resources import end_hold, starting_gangs, unused

SETTLE_TIME = 1.0
"""How long a gang may lack members, or its PodGroup, before that is reported."""
_INCOMPLETE_AFTER = 10.0
"""How long a gang may be partly bound, with no further member bound, before that is reported."""
_WRITES_PER_SECOND = 50


class Upkeep:
    def __init__(self, loop: Loop, options: GangOptions, reservations: Reservations) -> None:
        self._loop, self._options, self._reservations = loop, options, reservations
        self._engine = loop.live.engine
        self._listing: set[LiveGang] = set()

    def report(self, gang: LiveGang, members: Sequence[QueuedPod], message: str, now: float) -> None:
        """Give the members a condition and an event. A large gang's message is changed less often."""
        outdated = [entry.pod for entry in members if gang.shown.get(entry.pod.key) != message]
        if outdated and now < (due := gang.shown_at + max(SETTLE_TIME, len(outdated) / _WRITES_PER_SECOND)):
            gang.check_by(due)
            return
        loop, plugins = self._loop, gang.failure.plugins if gang.failure else (PLUGIN,)
        for pod in outdated:
            gang.shown[pod.key], gang.shown_at = message, now
            nominated = "" if self._reservations.has(gang.ref, pod.key) else self._engine.nominated_node(pod.key)
            loop.status.report(pod, SchedulingStatus(UNSCHEDULABLE, message, nominated))
            loop.gauges.reject(pod, plugins)
            self._warn(pod, "FailedScheduling", message)

    def check(self, gang: LiveGang, now: float) -> bool:
        """Do what is due, and return whether the gang must still be tracked."""
        gang.check_at = math.inf
        waiting = gang.waiting()
        state = gang_state(self._engine, gang.ref, [entry.pod for entry in waiting])
        message = self._why_waiting(gang, state)
        if message and not state.is_unconstrained:
            self.report(gang, [entry for entry in waiting if entry.state is State.UNSCHEDULABLE], message, now)
        if gang.retry_at <= now:
            gang.retry_at = math.inf
            gang.retry(self._loop)
        gang.check_by(min(gang.retry_at, now + SETTLE_TIME) if gang.holds_until else gang.retry_at)
        is_short = bool(state.obstacle and not state.gang.problem and (state.placed or waiting))
        if (is_short or state.is_partly_bound) and not gang.is_listed and gang not in self._listing:
            self._listing.add(gang)
            self._loop.context.spawn(self._list_succeeded(gang))
        if state.obstacle and not state.is_partly_bound:
            self._reservations.release(gang.ref)
        self._check_whole(gang, state, message, now)
        if gang.queued or gang.stalled or gang.is_busy or gang.holds_until or gang in self._listing:
            return True
        self._reservations.release(gang.ref)
        self._set_succeeded(gang, [])
        return False

    def expire_hold(self, gang: LiveGang, now: float) -> bool:
        """End the hold on a gang's `minResources` if its pods use them or it is too late, and return whether it did."""
        if gang.holds_until is None:
            return False
        if now < gang.holds_until and unused(self._engine, starting_gangs(self._engine)[gang.ref]):
            return False
        gang.holds_until = None
        end_hold(self._engine, gang.ref)
        return True

    def _why_waiting(self, gang: LiveGang, state: GangState) -> str:
        ref = gang.ref
        if state.gang.problem and ref.kind and (problem := self._loop.live.why_unreadable(ref.kind)):
            return f"gang {ref}: Berth cannot read its PodGroup: {problem}"
        if state.obstacle:
            return f"gang {ref}: {state.obstacle}."
        return gang.failure.message if gang.failure else ""

    def _check_whole(self, gang: LiveGang, state: GangState, message: str, now: float) -> None:
        bound = [pod for key, pod in self._engine.placed_members(gang.ref).items() if not self._engine.is_assumed(key)]
        if not bound or len(bound) + state.succeeded >= state.gang.min_count:
            gang.stalled, gang.is_incomplete = None, False
            return
        if gang.stalled is None or len(bound) > gang.stalled[0]:
            gang.stalled = len(bound), now
        gang.stalled = len(bound), (since := gang.stalled[1])
        gang.check_by(now + SETTLE_TIME)
        limit = self._options.release_after
        if now - since < min(_INCOMPLETE_AFTER, limit or math.inf) or not gang.is_listed or gang in self._listing:
            return
        problem = f"Only {len(bound):,} of the {state.gang.min_count:,} members that gang {gang.ref} needs are bound"
        if not gang.is_incomplete:
            gang.is_incomplete = True
            log.warning("A gang is incomplete", gang=str(gang.ref), bound=len(bound), needed=state.gang.min_count)
            cause = message.removeprefix(f"gang {gang.ref}: ") or "the binds of the others fail."
            for pod in (*bound, *(entry.pod for entry in gang.queued.values())):
                self._warn(pod, "GangIncomplete", f"{problem}: {cause}")
        if state.obstacle:
            self._reservations.release(gang.ref)  # No replacement has come for the lost members.
        # With no member waiting, the others may have finished and been deleted, so the gang is left alone.
        if limit and now - since >= limit and state.waiting and not gang.decided:
            gang.stalled = len(bound), now
            metrics.GANGS_RELEASED.inc()
            for pod in bound:
                self._loop.context.spawn_for(pod, self._release(pod, problem))

    async def _release(self, pod: Pod, problem: str) -> None:
        try:
            if await self._loop.context.client.delete(Pod, pod.key, uid=pod.metadata.uid):
                self._warn(pod, "GangReleased", f"{problem}, so this pod is deleted")
        except ApiError as error:
            log.warning("Cannot delete a member of an incomplete gang", pod=pod.key, error=str(error))

    async def _list_succeeded(self, gang: LiveGang) -> None:
        """Tell the engine of the members that have succeeded, since they count toward the minimum."""
        gang.is_listed, pause = True, 0.0
        try:
            pods = await succeeded_members(self._loop.context.client, [gang.ref])
            members = [pod for pod in pods if pod.key not in self._loop.live.pods]
            self._set_succeeded(gang, members)
            if members:
                gang.retry(self._loop)
        except Exception as error:
            gang.is_listed, pause = False, _INCOMPLETE_AFTER
            log.warning("Cannot list a gang's members", gang=str(gang.ref), error=str(error))
        self._listing.discard(gang)
        gang.check_by(time.monotonic() + pause)

    def _set_succeeded(self, gang: LiveGang, pods: list[Pod]) -> None:
        for pod in gang.succeeded:
            self._engine.set_succeeded(gang.ref, pod.key, None)
        gang.succeeded = pods
        for pod in pods:
            self._engine.set_succeeded(gang.ref, pod.key, pod)

    def _warn(self, pod: Pod, reason: str, message: str) -> None:
        self._loop.context.events.record(
            pod, reason, message, warning=True, action="Scheduling", component=pod.spec.scheduler_name
        )
