"""A scheduling queue in which no time passes. A trial undoes its changes together with the cluster's."""

import heapq
from bisect import bisect_left, insort
from collections.abc import Hashable, Iterator
from dataclasses import replace
from functools import partial
from itertools import count
from typing import NamedTuple

from berth.engine import Change, Decision, Engine, Failure, UnschedulablePods
from berth.engine.gang_index import GangIndex
from berth.model.gangs import GangRef, gang_of
from berth.model.pod import Pod


class _Entry(NamedTuple):
    pod: Pod
    decision: Decision | None = None
    """The outcome of its last attempt."""
    position: int = 0
    """Orders the decisions: by when the pod got its node, or else by when it first failed."""
    turn: int | None = None
    """Set until its first attempt. Among pods of one priority, the lowest turn goes first, and then the lowest key."""
    group: "_Group | None" = None
    """Set while it is unschedulable."""


class _Group:
    """Unschedulable pods that are alike. They are woken together and tried in order, until one of them fails.

    The rest would then fail too, so a change costs as much as the pods that it lets in, however many are waiting.
    """

    def __init__(self, name: str, signature: Hashable) -> None:
        self.name = name
        self.signature = signature
        self.keys: list[str] = []
        """The pods, sorted."""
        self.failure: Failure | None = None
        self.turn: int | None = None
        """Set from when the pods are woken until one fails again."""


class SchedulingQueue:
    """Each pod is in one of three states: waiting for an attempt, unschedulable until a change wakes it, or placed."""

    def __init__(self, engine: Engine) -> None:
        self._cluster = engine.cluster
        self._entries: dict[str, _Entry] = {}
        self._active: list[tuple[int, int, str]] = []
        """A heap of negated priority, turn and key. An item is stale if its pod no longer has that turn."""
        self._groups: dict[Hashable, _Group] = {}
        """By signature."""
        self._groups_by_name: dict[str, _Group] = {}
        self._unschedulable = UnschedulablePods(engine)
        """Holds the groups that have no turn, by name."""
        self._counter = count()
        self.members = GangIndex()
        """The members of gangs that wait for a node."""

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, key: str) -> Pod | None:
        entry = self._entries.get(key)
        return entry.pod if entry else None

    def decision(self, key: str) -> Decision | None:
        entry = self._entries.get(key)
        return entry.decision if entry else None

    def decisions(self) -> Iterator[Decision]:
        entries = sorted(self._entries.values(), key=lambda entry: entry.position)
        return (entry.decision for entry in entries if entry.decision)

    def waiting(self, ref: GangRef) -> list[Pod]:
        """Return a gang's members that wait for a node, the oldest first."""
        return sorted(self.members.of(ref).values(), key=lambda pod: (pod.metadata.creation_timestamp or "~", pod.key))

    def current_failure(self, signature: Hashable) -> Failure | None:
        """Return why the pods with this signature failed, if nothing that could help them has changed since."""
        group = self._groups.get(signature)
        return group.failure if group and group.turn is None else None

    def add(self, pod: Pod) -> None:
        """Queue a pod behind the others of its priority, and forget its earlier attempts."""
        self._set(pod.key, _Entry(pod, turn=next(self._counter)))

    def discard(self, key: str) -> None:
        if key in self._entries:
            self._set(key, None)

    def pop(self) -> Pod | None:
        """Return the next pod to attempt. The caller must `record` the outcome."""
        while self._active:
            _, turn, key = heapq.heappop(self._active)
            entry = self._entries.get(key)
            if entry and turn == (entry.group or entry).turn:
                return entry.pod
        return None

    def record(self, pod: Pod, decision: Decision, signature: Hashable = None) -> None:
        """Note the outcome of an attempt. A failure stands for all the pods that failed with the same `signature`."""
        earlier = self._entries.get(pod.key)
        # An earlier attempt may have preempted pods and still failed. They remain this pod's victims.
        if earlier and earlier.decision and earlier.decision.victims:
            decision = replace(decision, victims=earlier.decision.victims + decision.victims)
        position = earlier.position if decision.failure and earlier and earlier.decision else next(self._counter)
        group = None
        if decision.failure:
            signature = signature or pod.key
            group = self._groups.get(signature) or _Group(str(next(self._counter)), signature)
            if group.turn is not None or group.failure is not decision.failure:
                self._set_state(group, decision.failure, None)
        self._set(pod.key, _Entry(pod, decision, position, group=group))

    def wake(self, change: Change | None) -> None:
        """Queue again the unschedulable pods that a change could let in."""
        if names := self._unschedulable.wake(change):
            turn = next(self._counter)
            for group in map(self._groups_by_name.__getitem__, names):
                self._set_state(group, group.failure, turn)

    def _set(self, key: str, entry: _Entry | None) -> None:
        old = self._entries.pop(key, None)
        self._cluster.on_undo(partial(self._set, key, old))
        if old and old.group:
            del old.group.keys[bisect_left(old.group.keys, key)]
            self._file(old.group, is_new=False)
        if self.members and old and (ref := gang_of(old.pod)):
            self.members.set(ref, key, None)
        if entry is None:
            return
        self._entries[key] = entry
        if not (entry.decision and entry.decision.node) and (ref := gang_of(entry.pod)):
            self.members.set(ref, key, None if entry.pod.spec.node_name else entry.pod)
        if entry.group:
            insort(entry.group.keys, key)
            self._file(entry.group, is_new=len(entry.group.keys) == 1)
        elif entry.turn is not None:
            heapq.heappush(self._active, (-entry.pod.priority, entry.turn, key))

    def _set_state(self, group: _Group, failure: Failure | None, turn: int | None) -> None:
        self._cluster.on_undo(partial(self._set_state, group, group.failure, group.turn))
        group.failure, group.turn = failure, turn
        if group.keys:
            self._file(group, is_new=True)

    def _file(self, group: _Group, *, is_new: bool) -> None:
        """Put a group where its state says. `is_new` says that it has just got that state, or its first pod."""
        if not group.keys:
            del self._groups[group.signature], self._groups_by_name[group.name]
            self._unschedulable.discard(group.name)
            return
        self._groups[group.signature] = self._groups_by_name[group.name] = group
        if group.turn is not None:
            self._unschedulable.discard(group.name)
            first = self._entries[group.keys[0]].pod
            heapq.heappush(self._active, (-first.priority, group.turn, first.key))
        elif is_new and group.failure:
            self._unschedulable.park(group.name, group.failure)
