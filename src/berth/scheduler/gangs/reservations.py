"""Reserves resources for gangs by nominating their members, which holds off pods of equal or lower priority.

These nominations are not written to the pods: an autoscaler would take them to mean that no node is needed.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

from berth.engine import Change, Engine
from berth.model.gangs import GangRef
from berth.model.pod import Pod

FIRST = -math.inf
"""The waiting time of a partly bound gang, which comes before every other."""


@dataclass(slots=True)
class _Reservation:
    since: float
    """When the gang began to wait. Pods that have waited longer may use what it reserves."""
    pods: dict[str, Pod] = field(default_factory=dict)


class Reservations:
    def __init__(self, engine: Engine, wake: Callable[[Change | None], None]) -> None:
        self._engine, self._wake = engine, wake
        self._of: dict[GangRef, _Reservation] = {}

    def __len__(self) -> int:
        return len(self._of)

    def has(self, ref: GangRef, key: str) -> bool:
        return ref in self._of and key in self._of[ref].pods

    def add(self, ref: GangRef, since: float, pod: Pod, node: str) -> None:
        reservation = self._of.setdefault(ref, _Reservation(since))
        reservation.since, reservation.pods[pod.key] = since, pod
        if self._engine.nominated_node(pod.key) != node:
            self._wake(self._engine.nominate(pod, node))

    def replace(self, ref: GangRef, since: float, pods: Mapping[str, Pod], nodes: Mapping[str, str]) -> None:
        """Reserve resources on these nodes, by pod, and no other."""
        for key in [key for key in self._of[ref].pods if key not in nodes] if ref in self._of else ():
            self.discard(ref, key)
        for key, node in nodes.items():
            self.add(ref, since, pods[key], node)

    def discard(self, ref: GangRef, key: str) -> None:
        if (reservation := self._of.get(ref)) and (pod := reservation.pods.pop(key, None)):
            self._wake(self._engine.nominate(pod, None))
            if not reservation.pods:
                del self._of[ref]

    def release(self, ref: GangRef) -> None:
        self.replace(ref, FIRST, {}, {})

    def any_later_than(self, since: float) -> bool:
        return any(reservation.since > since for reservation in self._of.values())

    def any_against(self, priority: int) -> bool:
        """Whether some reservation holds off the pods of this priority."""
        return any(next(iter(reservation.pods.values())).priority >= priority for reservation in self._of.values())

    @contextmanager
    def as_seen_by(self, ref: GangRef | None, priority: int, since: float) -> Iterator[None]:
        """Hide a gang's own reservation, and those of gangs of its priority that began to wait after it did."""
        with self._engine.trial():
            for other, reservation in self._of.items():
                for pod in reservation.pods.values() if other == ref or reservation.since > since else ():
                    if other == ref or pod.priority <= priority:
                        self._engine.nominate(pod, None)
            yield
