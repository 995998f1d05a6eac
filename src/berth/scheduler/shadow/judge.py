"""Compares each bind and refusal of another scheduler with the engine's answer. The time is an argument."""

import enum
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from berth.engine import Engine
from berth.model.gangs import COSCHEDULING_LABEL
from berth.model.meta import find_condition
from berth.model.pod import Pod
from berth.scheduler.shadow.history import KEEP_SECONDS, History
from berth.scheduler.shadow.races import Answer, Race
from berth.scheduler.status import UNSCHEDULABLE

LAG = 5.0
"""How far behind the API server the other scheduler's cache may be."""
SETTLE = 2.0
"""How long a differing answer waits for the changes that the scheduler knew of first."""
_MOST_WAITING = 2000


class Result(enum.StrEnum):
    """How an answer of the other scheduler compares with the engine's."""

    AGREE = "agree"
    DISAGREE = "disagree"
    RACED = "raced"
    """The answers differ, and a concurrent change could explain that."""
    SKIPPED = "skipped"
    """The answer could not be judged."""


@dataclass(frozen=True, slots=True)
class Finding:
    """The result for one answer."""

    result: Result
    answer: Answer
    detail: str = ""
    """The engine's answer if it differs, or why the answer was skipped."""
    among_best: bool | None = None
    """For a bind to a feasible node: whether no node scored higher."""


@dataclass(frozen=True, slots=True)
class _Mismatch:
    answer: Answer
    ours: str
    since: float
    """The scheduler cannot have decided before this time."""
    feasible: list[str]
    node_count: int


class Judge:
    """Call `before_change` just before each change reaches the engine, and `settle` from time to time."""

    def __init__(self, engine: Engine, report: Callable[[Finding], None]) -> None:
        self.started: float | None = None
        """When the first lists had been read. Until this is set, changes are not answers."""
        self._engine = engine
        self._report = report
        self._history = History()
        self._pending: dict[str, tuple[Pod, float]] = {}
        """The pods that the scheduler can try, each with the time since which it has not answered."""
        self._mismatches: deque[_Mismatch] = deque()

    def __len__(self) -> int:
        """Count the answers that wait for `settle`."""
        return len(self._mismatches)

    def before_change(self, old: Any, new: Any, now: float, *, in_order: bool = True) -> None:
        """Judge the answer that a change shows, if any. It is not `in_order` if a watch has missed changes."""
        if self.started is not None:
            self._history.add(old, new, now)
        if not isinstance(pod := new or old, Pod) or pod.spec.scheduler_name not in self._engine.profiles:
            return
        _, since = self._pending.pop(pod.key, (pod, now))
        answer = _answer_in(old, new, now) if self.started is not None else None
        if new and new.unplaced and not new.spec.scheduling_gates:
            self._pending[pod.key] = new, now if answer else since
        if answer and in_order:
            self._judge(answer, since)
        elif answer:
            self._report(Finding(Result.SKIPPED, answer, "watch-down"))

    def settle(self, now: float) -> Iterator[None]:
        """Decide the differing answers that have waited long enough, and yield after each."""
        while self._mismatches and self._mismatches[0].answer.time <= now - SETTLE:
            self._report(self._conclude(self._mismatches.popleft()))
            yield

    def give_up(self, why: str) -> None:
        """Skip the answers that still wait."""
        while self._mismatches:
            self._report(Finding(Result.SKIPPED, self._mismatches.popleft().answer, why))

    def _judge(self, answer: Answer, since: float) -> None:
        engine, node = self._engine, answer.node
        cycle = engine.cycle(answer.pod)
        if node and cycle.filter_results([node]).passed[0]:
            self._report(Finding(Result.AGREE, answer, among_best=cycle.is_among_best(node)))
        elif not cycle.fits and (failure := cycle.fail(preempt=False).failure) and (failure.doubt or failure.is_error):
            self._report(Finding(Result.SKIPPED, answer, "limit"))
        elif not (node or cycle.fits):
            self._report(Finding(Result.AGREE, answer))
        elif not node and self._waits_for_gang(answer.pod):
            self._report(Finding(Result.SKIPPED, answer, "gang"))
        elif not node and any(
            extender.filter_verb and extender.interested_in(answer.pod.spec) for extender in engine.config.extenders
        ):
            self._report(Finding(Result.SKIPPED, answer, "extender"))
        elif len(self._mismatches) >= _MOST_WAITING:
            self._report(Finding(Result.SKIPPED, answer, "overload"))
        else:
            feasible = [] if node else cycle.feasible_nodes()
            ours = self._objections(answer) if node else f"fits {cycle.choose().node}"
            self._mismatches.append(_Mismatch(answer, ours, since, feasible, len(engine.nodes())))

    def _waits_for_gang(self, pod: Pod) -> bool:
        """Whether the scheduler may refuse a pod that fits, or hold a node for it, on account of its PodGroup."""
        if COSCHEDULING_LABEL in pod.metadata.labels and self._engine.profile_for(pod).has_coscheduling:
            return True
        return pod.spec.scheduling_group is not None

    def _objections(self, answer: Answer) -> str:
        verdicts = self._engine.cycle(answer.pod, among=[answer.node]).verdicts()
        return f"does not fit {answer.node}: " + (
            "; ".join(verdicts[0].details) if verdicts else "there is no such node"
        )

    def _conclude(self, mismatch: _Mismatch) -> Finding:
        answer = mismatch.answer
        start = max(mismatch.since - LAG, answer.time - KEEP_SECONDS)
        unanswered = [
            pod
            for pod, since in self._pending.values()
            if since <= answer.time and (not _refusal(pod) or self._waits_for_gang(pod))
        ]
        race = Race(self._engine, answer, self._history.since(start), unanswered)
        if race.explains_bind() if answer.node else race.explains_refusal(mismatch.feasible, mismatch.node_count):
            return Finding(Result.RACED, answer, mismatch.ours)
        if start <= self._history.complete_since:
            return Finding(Result.SKIPPED, answer, "overload")
        if self.started is not None and mismatch.since <= self.started and answer.time < self.started + LAG:
            return Finding(Result.SKIPPED, answer, "starting")
        return Finding(Result.DISAGREE, answer, mismatch.ours)


def _answer_in(old: Pod | None, new: Pod | None, now: float) -> Answer | None:
    if not (old and new and old.unplaced):
        return None
    if new.spec.node_name:
        return Answer(old, now, node=new.spec.node_name)
    message = _refusal(new)
    return Answer(old, now, message=message) if message and message != _refusal(old) else None


def _refusal(pod: Pod) -> str:
    condition = find_condition(pod.status.conditions, "PodScheduled")
    return (condition.message or UNSCHEDULABLE) if condition and condition.reason == UNSCHEDULABLE else ""
