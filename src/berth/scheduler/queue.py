"""The order in which pods get their turn. Pure: the time, in seconds, is an argument."""

import enum
import heapq
import itertools
from collections import Counter
from dataclasses import dataclass
from typing import Any

from berth.model.pod import Pod

_TURNS_OWED = 16


class State(enum.StrEnum):
    """The first four are upstream's names for its queues."""

    ACTIVE = "active"
    BACKOFF = "backoff"
    PARKED = "unschedulable"
    GATED = "gated"
    TAKEN = "taken"
    """In a cycle, or being bound."""


@dataclass(slots=True, eq=False)
class Entry:
    pod: Pod
    since: float
    """When the pod was first free to be scheduled."""
    place: int
    """Its place in line among pods of its priority. A failure sends it to the back."""
    state: State = State.TAKEN
    attempts: int = 0
    rejections: int = 0
    errors: int = 0
    """In a row."""
    due: float = 0.0
    """The end of its backoff."""
    outdated: bool = False
    """Whether it is backing off only until a newer version of the pod is seen."""
    ticket: int = 0
    """Changes with each move, which voids what the heaps still hold of it."""


_Heap = list[tuple[Any, int, Entry]]


class PodQueue:
    """Higher priority first, then first come, first served.

    A rejected pod is parked until it is woken. It may then go before its backoff ends, if no other pod is waiting.
    A pod that met an error always sits out its backoff.
    """

    def __init__(self, first_backoff: float = 1.0, longest_backoff: float = 10.0) -> None:
        self.sizes: Counter[State] = Counter()
        self._first_backoff = first_backoff
        self._longest_backoff = longest_backoff
        self._entries: dict[str, Entry] = {}
        self._numbers = itertools.count(1)
        self._fresh: _Heap = []
        self._retries: _Heap = []
        self._early: _Heap = []
        """Woken pods that are still backing off, in queue order."""
        self._timers: _Heap = []
        self._turns_owed = 0

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, key: str) -> Entry | None:
        return self._entries.get(key)

    def put(self, pod: Pod, now: float) -> Entry:
        """Add a pod, or take note of its new version. A gated pod gets in line when its last gate goes."""
        entry = self._entries.get(pod.key)
        if entry is None:
            entry = self._entries[pod.key] = Entry(pod, now, 0, State.GATED)
            self.sizes[State.GATED] += 1
        entry.pod = pod
        if entry.state is State.GATED and not pod.spec.scheduling_gates:
            entry.since, entry.place = now, next(self._numbers)
            self._activate(entry)
        elif entry.outdated:
            self._activate(entry)
        return entry

    def remove(self, key: str) -> Entry | None:
        if entry := self._entries.pop(key, None):
            self.sizes[entry.state] -= 1
            entry.ticket = 0
        return entry

    def pop(self, now: float) -> Entry | None:
        """Take the pod whose turn it is."""
        while (entry := _top(self._timers)) and entry.due <= now:
            self._activate(entry)
        fresh, retry = _top(self._fresh), _top(self._retries)
        if fresh and retry:
            # Thousands of woken pods that still do not fit must not hold up new pods of their own priority.
            owed = self._turns_owed > 0 and fresh.pod.priority == retry.pod.priority
            entry = fresh if owed or _order(fresh) < _order(retry) else retry
        else:
            entry = fresh or retry or _top(self._early)
        if entry:
            self._turns_owed = max(0, self._turns_owed - 1)
            entry.attempts += 1
            self._move(entry, State.TAKEN)
        return entry

    def next_due(self) -> float | None:
        entry = _top(self._timers)
        return entry.due if entry else None

    def parked_since(self, moment: float) -> list[str]:
        """Return the parked pods whose backoff had ended by then."""
        return [key for key, entry in self._entries.items() if entry.state is State.PARKED and entry.due <= moment]

    def park(self, entry: Entry, now: float) -> None:
        """The pod does not fit."""
        if entry.rejections:
            self._turns_owed = _TURNS_OWED
        entry.rejections += 1
        entry.errors = 0
        entry.place, entry.due = next(self._numbers), now + self._backoff(entry.rejections)
        self._move(entry, State.PARKED)

    def wake(self, entry: Entry, *, urgent: bool = False) -> None:
        """Something has changed that may let a parked pod in. An `urgent` one has no backoff."""
        if entry.state is not State.PARKED:
            return
        if urgent:
            self._activate(entry)
        else:
            self._move(entry, State.BACKOFF)
            self._push(self._timers, entry.due, entry)
            self._push(self._early, _order(entry), entry)

    def retry(self, entry: Entry) -> None:
        """The decision went out of date before it was carried out, so the pod keeps its place."""
        self._activate(entry)

    def await_update(self, entry: Entry, now: float) -> None:
        """The server has a newer version of the pod. Try again when that is seen, or else after a backoff."""
        self.back_off(entry, now)
        entry.outdated = True

    def back_off(self, entry: Entry, now: float) -> None:
        """The attempt met an error."""
        entry.errors += 1
        entry.place, entry.due = next(self._numbers), now + self._backoff(entry.errors)
        self._move(entry, State.BACKOFF)
        self._push(self._timers, entry.due, entry)

    def _backoff(self, failures: int) -> float:
        return min(self._first_backoff * 2.0 ** min(failures - 1, 64), self._longest_backoff)

    def _activate(self, entry: Entry) -> None:
        self._move(entry, State.ACTIVE)
        self._push(self._retries if entry.rejections else self._fresh, _order(entry), entry)

    def _move(self, entry: Entry, state: State) -> None:
        self.sizes[entry.state] -= 1
        self.sizes[state] += 1
        entry.state, entry.ticket, entry.outdated = state, next(self._numbers), False

    def _push(self, heap: _Heap, order: Any, entry: Entry) -> None:
        heapq.heappush(heap, (order, entry.ticket, entry))
        if len(heap) > 2 * len(self._entries) + 64:
            heap[:] = sorted(item for item in heap if item[1] == item[2].ticket)


def _order(entry: Entry) -> tuple[int, int]:
    return -entry.pod.priority, entry.place


def _top(heap: _Heap) -> Entry | None:
    while heap and heap[0][1] != heap[0][2].ticket:
        heapq.heappop(heap)
    return heap[0][2] if heap else None
