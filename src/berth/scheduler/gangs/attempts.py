"""One attempt to schedule a gang, which starts when any of its members reaches the head of the queue."""

import time
from collections.abc import Sequence

from berth.engine import Among, Decision, Failure, Preemption
from berth.model.pod import Pod
from berth.scheduler import metrics
from berth.scheduler.gangs.options import GangOptions
from berth.scheduler.gangs.record import LiveGang, Loop
from berth.scheduler.gangs.reservations import FIRST, Reservations
from berth.scheduler.gangs.upkeep import SETTLE_TIME, Upkeep
from berth.scheduler.queue import QueuedPod, State
from berth.simulator.gangs import GangDecision, GangState, decide_gang, gang_state, hold_min_resources, nodes_to_reserve

_LEAST_PAUSE = 0.05
_PAUSE_PER_SECOND_SPENT = 10
"""A gang that does not fit pauses for this many times as long as its attempt took, so that it holds up no other pod."""


class Attempts:
    def __init__(self, loop: Loop, options: GangOptions, reservations: Reservations, upkeep: Upkeep) -> None:
        self._loop, self._options, self._reservations, self._upkeep = loop, options, reservations, upkeep
        self._engine = loop.live.engine

    def start(self, gang: LiveGang, entry: QueuedPod, alone: GangState, started: float) -> None:
        """Try the gang of the pod that `peek` returned. `alone` is its state with only that pod waiting."""
        loop = self._loop
        if alone.missing and started < gang.not_before:
            loop.queue.postpone(entry, gang.not_before)
            return
        loop.queue.take(entry)
        if gang.is_busy or alone.gang.problem or len(gang.queued) < alone.missing:
            # Most gangs are complete a moment later, so the members are told why they wait only if that lasts.
            loop.queue.add_unschedulable(entry, started)
            gang.held.add(entry.pod.key)
            gang.check_by(started + SETTLE_TIME)
            return
        members = [entry, *gang.waiting()] if alone.missing else [entry]
        if asking := [member.pod for member in members if loop.extenders.needed_by(member.pod)]:
            gang.is_busy = True
            loop.context.spawn_for(entry.pod, self._ask_extenders(gang, entry, asking, started))
        else:
            self._decide(gang, members, None, started)

    async def _ask_extenders(self, gang: LiveGang, entry: QueuedPod, pods: list[Pod], started: float) -> None:
        """Decide among the nodes that the extenders accept for every kind of member."""
        loop, engine, changes = self._loop, self._engine, self._loop.extenders.changes
        try:
            kinds = {engine.shape(pod): pod for pod in pods}
            among = set.intersection(*[await loop.extenders.accepted_nodes(pod) for pod in kinds.values()])
            await loop.live.wait_current()
            gang.is_busy = False
            if gang.queued.get(entry.pod.key) is entry:
                others = gang.waiting() if gang_state(engine, gang.ref, [entry.pod]).missing else []
                if all(engine.shape(member.pod) in kinds for member in others if loop.extenders.needed_by(member.pod)):
                    self._decide(gang, [entry, *others], among, started)
                    if loop.extenders.changes != changes:  # They were not asked about a node that came meanwhile.
                        loop.retries.retry_soon(entry.pod.key)
                    return
                loop.queue.retry(entry)
        except Exception as error:
            gang.is_busy = False
            if gang.queued.get(entry.pod.key) is entry:
                loop.failures.handle_error(entry, error, started)
                return
        finally:
            loop.retries.notify()
        gang.retry(loop)

    def _decide(self, gang: LiveGang, members: list[QueuedPod], among: Among, started: float) -> None:
        """The first of the members is in flight."""
        engine, options, began = self._engine, self._options, time.monotonic()
        state = gang_state(engine, gang.ref, [member.pod for member in members])
        since = FIRST if state.is_partly_bound else min(member.since for member in members)
        due = since + options.reserve_after
        services_until = min(member.since for member in members) + options.reserve_after + options.wait_for_services
        is_awaiting_victims, reserved = self._awaits_victims(gang, state.waiting), {}
        with self._reservations.as_seen_by(gang.ref, members[0].pod.priority, since):
            outcome = decide_gang(engine, state, preempt=not is_awaiting_victims, among=among)
            if state.missing and not (outcome.decisions or is_awaiting_victims) and started >= due:
                reserved = nodes_to_reserve(engine, state, among, with_services=started < services_until)
        now = time.monotonic()
        metrics.ALGORITHM_DURATION.observe(now - began)
        if outcome.failure is None:
            self._assume(gang, members, outcome.decisions)
            if state.missing and not state.placed and hold_min_resources(engine, state.gang):
                gang.holds_until = now + options.hold_min_resources
                gang.check_by(now + SETTLE_TIME)
            return
        if not is_awaiting_victims:
            self._nominate(gang, state, outcome, since, reserved)
        gang.not_before = now + max(_LEAST_PAUSE, _PAUSE_PER_SECOND_SPENT * (now - began))
        if state.missing or outcome.victims:
            gang.held.update(pod.key for pod in state.waiting)
        if state.missing and started < services_until:
            gang.retry_at = due if started < due else services_until
            gang.check_by(gang.retry_at)
        self._wait(gang, members, outcome.failure, started)
        if victims := [victim for victim in outcome.victims if not victim.terminating]:
            gang.is_busy = True
            self._loop.context.spawn_for(members[0].pod, self._preempt(gang, outcome.decisions, victims, started))

    def _awaits_victims(self, gang: LiveGang, pods: Sequence[Pod]) -> bool:
        """Whether the gang has preempted pods that are still terminating. It then preempts no more."""
        nodes = {self._engine.nominated_node(pod.key) for pod in pods if not self._reservations.has(gang.ref, pod.key)}
        others = (other for node in nodes for other in self._engine.pods_on(node) if node)
        return any(other.terminating and other.priority < pods[0].priority for other in others)

    def _assume(self, gang: LiveGang, members: list[QueuedPod], decisions: Sequence[Decision]) -> None:
        """Assume all the members at once. The members then go first in the queue, and are bound as slots come free."""
        loop, engine = self._loop, self._engine
        gang.failure = None
        gang.held.difference_update(member.pod.key for member in members)
        for decision in decisions:
            loop.retries.wake(engine.assume(decision))
            gang.decided[decision.pod.key] = decision
        self._reservations.release(gang.ref)
        for entry in members:
            key = entry.pod.key
            loop.retries.unschedulable.discard(key)
            gang.shown.pop(key, None)
            loop.status.withdraw(key)
            if key in gang.decided:
                loop.gauges.assume(key)
                loop.queue.advance(entry)
            else:
                loop.retries.wake(engine.nominate(entry.pod, None))
                loop.queue.retry(entry)

    def _nominate(
        self, gang: LiveGang, state: GangState, outcome: GangDecision, since: float, reserved: dict[str, str]
    ) -> None:
        """Nominate the members to where they preempt, or else to their `reserved` nodes, if any."""
        if state.is_partly_bound and state.obstacle:
            return  # The nodes of lost members stay reserved for their replacements.
        self._reservations.replace(gang.ref, since, {pod.key: pod for pod in state.waiting}, reserved)
        nodes = {decision.pod.key: decision.node for decision in outcome.decisions}
        for pod in state.waiting:
            if pod.key not in reserved and self._engine.nominated_node(pod.key) != nodes.get(pod.key, ""):
                self._loop.retries.wake(self._engine.nominate(pod, nodes.get(pod.key)))
                gang.shown.pop(pod.key, None)
                gang.shown_at = FIRST

    def _wait(self, gang: LiveGang, members: list[QueuedPod], failure: Failure, started: float) -> None:
        loop, pod, now = self._loop, members[0].pod, time.monotonic()
        gang.failure = failure
        for entry in members:
            if entry.state is not State.UNSCHEDULABLE:
                loop.queue.add_unschedulable(entry, now)
        loop.retries.unschedulable.park(pod.key, failure)
        metrics.count_attempt("unschedulable", pod.spec.scheduler_name, now - started)
        self._upkeep.report(gang, members, failure.message, now)

    async def _preempt(self, gang: LiveGang, decisions: Sequence[Decision], victims: list[Pod], started: float) -> None:
        """Delete the victims, unless a member has gone or could not be bound anyway."""
        loop, node = self._loop, decisions[0].node or ""
        metrics.PREEMPTION_ATTEMPTS.inc()
        entry = gang.queued.get(decisions[0].pod.key)
        try:
            if entry:
                loop.binder.slots.start(entry, time.monotonic())
                await loop.binder.check(entry, [(decision.pod, decision.node or "") for decision in decisions])
            if entry and all(decision.pod.key in gang.queued for decision in decisions):
                metrics.PREEMPTION_VICTIMS.observe(len(victims))
                await loop.victims.delete(entry.pod, Preemption(node, tuple(victims)))
        except Exception as error:
            for decision in decisions:
                loop.retries.wake(self._engine.nominate(decision.pod, None))
            gang.shown.clear()
            if entry and gang.queued.get(entry.pod.key) is entry:
                loop.failures.handle_error(entry, error, started)
                gang.not_before = entry.backoff_until
        finally:
            gang.is_busy = False
        gang.retry(loop)
