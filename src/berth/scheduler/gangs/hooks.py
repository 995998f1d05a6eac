"""The points at which the scheduling loop hands a gang's members over. With no gang about, each costs one test."""

import time
from dataclasses import replace

from berth.controlplane.controllers import replacement_pod
from berth.engine import Decision
from berth.model.gangs import GangRef, PodGroup, gang_of
from berth.model.pod import Pod
from berth.scheduler import metrics
from berth.scheduler.gangs.attempts import Attempts
from berth.scheduler.gangs.options import GangOptions
from berth.scheduler.gangs.record import LiveGang, Loop
from berth.scheduler.gangs.reservations import FIRST, Reservations
from berth.scheduler.gangs.upkeep import SETTLE_TIME, Upkeep
from berth.scheduler.queue import QueuedPod, State
from berth.simulator.gangs import gang_state, sparing_gangs

UPKEEP_EVERY = 0.25
_RESERVED = "Resources on some nodes are reserved for a gang that waits."


class Gangs:
    """Tracks each gang from its first pending member until it is whole."""

    def __init__(self, loop: Loop, options: GangOptions) -> None:
        self._loop, self._engine = loop, loop.live.engine
        self._gangs: dict[GangRef, LiveGang] = {}
        self._reservations = Reservations(self._engine, loop.retries.wake)
        self._upkeep = Upkeep(loop, options, self._reservations)
        self._attempts = Attempts(loop, options, self._reservations, self._upkeep)
        self._has_begun = False

    def __len__(self) -> int:
        return len(self._gangs)

    def begin(self) -> None:
        """Put first the gangs that an earlier scheduler left partly bound."""
        self._has_begun = True
        for gang in self._gangs.values():
            self._advance_if_partly_bound(gang)

    def changed(self, old: object, new: object) -> None:
        """Follow a change that has reached the engine and the queue."""
        obj = new or old
        if isinstance(obj, Pod):
            earlier = old if isinstance(old, Pod) else None
            before, after = gang_of(earlier) if earlier else None, gang_of(obj) if new else None
            if (before or after) and obj.spec.scheduler_name in self._engine.profiles:
                if before and before != after and earlier:
                    self._left(self._gang(before), earlier, is_gone=new is None)
                if after:
                    self._updated(after, earlier if before == after else None, obj)
        elif isinstance(obj, PodGroup) and (gang := self._gangs.get(GangRef(obj.namespace, obj.name, type(obj)))):
            self._retry(gang)

    def take(self, entry: QueuedPod, started: float) -> bool:
        """Deal with the pod that `peek` returned, or return False if it is to be scheduled on its own."""
        if not (self._gangs and (ref := gang_of(entry.pod))):
            return False
        try:
            return self._take(self._gang(ref), entry, started)
        except Exception as error:  # A user's plugin may raise anything.
            self._loop.failures.handle_error(entry, error, started)
            return True

    def _take(self, gang: LiveGang, entry: QueuedPod, started: float) -> bool:
        ref, pod = gang.ref, entry.pod
        if (decision := gang.decided.pop(pod.key, None)) and decision.pod is not pod:
            self._engine.forget(decision.pod)  # A bind must name the pod's latest version.
            decision = self._engine.place(pod, among=[decision.node or ""])
        if decision and decision.node:
            self._loop.queue.take(entry)
            self._loop.bind(entry, decision, started)
            return True
        alone = gang_state(self._engine, ref, [pod])
        if alone.is_unconstrained or not (alone.missing or gang.is_busy):
            gang.dissolve(self._loop)
        if alone.is_unconstrained:
            gang.shown.pop(pod.key, None)
            self._reservations.discard(ref, pod.key)
            return False
        self._attempts.start(gang, entry, alone, started)
        return True

    def reconsider(self, entry: QueuedPod, decision: Decision) -> Decision:
        """Correct the failure of a single pod. It may use what is reserved for a later gang, and it splits no gang."""
        engine, pod = self._engine, decision.pod
        if self._reservations.any_later_than(entry.since) and not self._loop.extenders.needed_by(pod):
            with self._reservations.as_seen_by(None, pod.priority, entry.since):
                if (earlier := engine.decide(pod, preempt=False)).node:
                    return earlier
        among = [decision.preemption.node] if decision.preemption and self._loop.extenders.needed_by(pod) else None
        decision = sparing_gangs(engine, decision, among)
        failure = decision.failure
        if failure and failure.resolvable and not failure.preemption and self._reservations.any_against(pod.priority):
            return replace(decision, failure=replace(failure, message=f"{failure.message} {_RESERVED}"))
        return decision

    def not_bound(self, entry: QueuedPod, node: str, *, is_error: bool) -> None:
        """Reserve the node of a member whose bind has failed. If no member is bound or being bound, reserve none."""
        pod, engine = entry.pod, self._engine
        if not (self._gangs and node and (ref := gang_of(pod)) and (gang := self._gangs.get(ref))):
            return
        gang.shown.pop(pod.key, None)
        gang.check_by(time.monotonic() + SETTLE_TIME)
        state = gang_state(engine, ref, [pod])
        if any(other.key not in gang.decided for other in state.placed) or (state.placed and not is_error):
            if state.missing and engine.node(node):
                self._reservations.add(ref, FIRST, pod, node)
        else:
            self._let_go(gang)
            gang.not_before = entry.backoff_until if is_error else 0

    async def keep_up(self) -> None:
        """Do what is due for each gang."""
        now = time.monotonic()
        due = [] if self._loop.live.stale else [gang for gang in self._gangs.values() if gang.check_at <= now]
        if sum(self._upkeep.expire_hold(gang, now) for gang in due):
            for gang in self._gangs.values():
                if gang.ref.kind and not gang.decided:
                    gang.retry(self._loop)
        for gang in due:
            if not self._upkeep.check(gang, now):
                del self._gangs[gang.ref]
        metrics.GANGS.labels("waiting").set(sum(bool(gang.shown) for gang in self._gangs.values()))
        metrics.GANGS.labels("reserving").set(len(self._reservations))
        metrics.GANGS.labels("incomplete").set(sum(gang.is_incomplete for gang in self._gangs.values()))

    def _gang(self, ref: GangRef) -> LiveGang:
        if ref not in self._gangs:
            self._gangs[ref] = LiveGang(ref)
        return self._gangs[ref]

    def _updated(self, ref: GangRef, old: Pod | None, new: Pod) -> None:
        if entry := self._loop.queue.get(new.key):
            gang = self._gang(ref)
            gang.queued[new.key] = entry
            if old is None and self._has_begun and not gang.decided:
                self._advance_if_partly_bound(gang)
            elif old and old.metadata.annotations != new.metadata.annotations:
                self._retry(gang)
        elif old and old.unplaced:
            self._left(self._gang(ref), old, is_gone=not new.spec.node_name)
        elif old is None or (old.terminating, old.metadata.annotations) != (new.terminating, new.metadata.annotations):
            self._retry(self._gang(ref))

    def _left(self, gang: LiveGang, pod: Pod, *, is_gone: bool) -> None:
        """Follow a member that is gone, was bound, or has left the gang."""
        gang.queued.pop(pod.key, None)
        gang.held.discard(pod.key)
        gang.shown.pop(pod.key, None)
        self._reservations.discard(gang.ref, pod.key)
        if gang.decided.pop(pod.key, None):
            self._loop.retries.wake(self._engine.forget(pod))
        placed = self._engine.placed_members(gang.ref)
        if pod.spec.node_name:
            gang.is_listed = False
            if not placed:
                self._reservations.release(gang.ref)
            elif is_gone and pod.terminating:
                self._keep_for_replacement(gang, pod)
        elif is_gone and gang.decided and len(placed) <= len(gang.decided):
            self._let_go(gang)
        self._retry(gang)

    def _keep_for_replacement(self, gang: LiveGang, lost: Pod) -> None:
        if len(gang.queued) < gang_state(self._engine, gang.ref, ()).missing:
            gang.stalled = None  # The wait for the replacement starts when its resources are free.
            stand_in = replacement_pod(lost, f"{lost.name}/replacement")
            self._reservations.add(gang.ref, FIRST, stand_in, lost.spec.node_name)

    def _let_go(self, gang: LiveGang) -> None:
        """Give back all the resources of a gang of which no member is bound."""
        self._reservations.release(gang.ref)
        while gang.decided:
            key, decision = gang.decided.popitem()
            self._loop.gauges.forget(key)
            self._loop.retries.wake(self._engine.forget(decision.pod))

    def _retry(self, gang: LiveGang) -> None:
        gang.check_by(time.monotonic() + SETTLE_TIME)
        if not gang.decided:
            gang.retry(self._loop)

    def _advance_if_partly_bound(self, gang: LiveGang) -> None:
        if self._engine.placed_members(gang.ref):
            entry = next((member for member in reversed(gang.queued.values()) if member.state is State.ACTIVE), None)
            if entry and gang_state(self._engine, gang.ref, [entry.pod]).is_partly_bound:
                gang.not_before = 0
                self._loop.queue.advance(entry)
