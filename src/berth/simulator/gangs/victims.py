"""Orders the running pods that could free resources for a gang, by being evicted or by ending."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from berth.engine import Engine
from berth.engine.arrays import Mask
from berth.engine.shape import PodRecord
from berth.engine.victims import protecting_budgets, rank
from berth.model.gangs import GangRef, gang_of
from berth.model.pod import is_daemon_or_static
from berth.simulator.gangs.search import Search
from berth.simulator.gangs.state import gang_state

_ENOUGH_NODES = 100
_NODES_PER_MEMBER = 4
_FEW_GROUPS = 8
_SERVICE_KINDS = ("ReplicaSet", "StatefulSet", "ReplicationController")

Tier = tuple[int, int]
_TERMINATING: Tier = (-1, 0)


@dataclass(frozen=True, eq=False)
class Unit:
    """Pods that go together: a single pod, or all the placed members of a gang."""

    pods: tuple[PodRecord, ...]
    tier: Tier
    """The units of a lower tier go first."""
    spare: int = 0
    """How many members the gang can lose and still have its minimum."""

    def part(self, gone: "Unit | None", node: str) -> "Unit":
        """Return what must go for the unit to leave a node, beside the part that is `gone` already."""
        if gone is self or not (self.spare and node):
            return self
        pods = {*(gone.pods if gone else ()), *(pod for pod in self.pods if pod.pod.spec.node_name == node)}
        return self if len(pods) > self.spare else Unit(tuple(pod for pod in self.pods if pod in pods), self.tier)

    @cached_property
    def importance(self) -> tuple[int, int, int, object]:
        """A sort key that puts first the units to spare."""
        return -self.tier[0], -self.tier[1], -len(self.pods), rank(self.pods[0].pod)


class Step(NamedTuple):
    """The units that must leave a node for it to take one more member. Steps sort from the least harm up."""

    tier: Tier
    size: int
    shortfall: float
    position: int
    units: list[Unit]
    node: str


class Occupants:
    """The pods whose end a gang may wait for: all but DaemonSet and static pods, and its own members."""

    def __init__(self, search: Search, *, with_services: bool = True) -> None:
        """A service is a pod that does not run to completion, and that its controller would replace."""
        self._search, self._engine, self._with_services = search, search.engine, with_services
        self._least: Tier = (0, 0)

    def nodes(self) -> Mask:
        """Return the nodes that may have such pods."""
        return self._engine.cluster.nodes.alive

    def unit_of(self, record: PodRecord) -> Unit | None:
        pod = record.pod
        if pod.terminating:
            return Unit((record,), _TERMINATING)
        if is_daemon_or_static(pod) or gang_of(pod) == self._search.gang.ref:
            return None
        runs_on = pod.spec.restart_policy not in ("Never", "OnFailure")
        owner = pod.controller if runs_on and not self._with_services else None
        return None if owner and owner.kind in _SERVICE_KINDS else Unit((record,), (runs_on, 0))

    def size(self, units: list[Unit]) -> int:
        """Every step counts the same, so the nodes that are closest to free are chosen, and the choice is stable."""
        return 0

    def steps(self, area: Mask) -> tuple[list[Step], list[Unit]]:
        """Return the steps, in order, and the units that free no member's resources but may be in the way otherwise."""
        steps: list[Step] = []
        others: list[Unit] = []
        wanted = max(_ENOUGH_NODES, _NODES_PER_MEMBER * self._search.need)
        groups = self._search.groups[:_FEW_GROUPS]
        free = [group.free() for group in groups]
        for slot, shortfall in self._closest_first(area):
            left = [
                (group.requests, [row.item(slot) for row in rows])
                for group, rows in zip(groups, free, strict=True)
                if group.allowed[slot]
            ]
            first, pending, size = len(steps), [], 0
            for unit, fits_more in self._units_on(slot, left):
                pending.append(unit)
                if fits_more:
                    size = max(size, self.size(pending))
                    lacks, node = shortfall if len(steps) == first else 1, self._engine.cluster.nodes[slot].name
                    steps.append(Step(unit.tier, size, lacks, len(steps), pending, node))
                    pending = []
            others += pending
            wanted -= len(steps) > first and steps[first].tier <= self._least
            if not wanted:
                break
        return sorted(steps), sorted(others, key=lambda unit: unit.tier)

    def _closest_first(self, area: Mask) -> Iterator[tuple[int, float]]:
        """Yield each node with the share of a member's requests that it lacks to take one more."""
        shortfall = np.full(len(area), 2.0)
        for group in self._search.groups[:_FEW_GROUPS]:
            capacity = group.capacity()
            rows = zip(group.requests.values(), group.free(), strict=True)
            lacks = np.max([np.zeros(len(area)), *(capacity + 1 - free / amount for amount, free in rows)], axis=0)
            shortfall = np.where(group.allowed, np.minimum(shortfall, lacks.clip(0, 1)), shortfall)
        usable = np.any([group.allowed for group in self._search.groups], axis=0)
        slots = (area & usable & self.nodes()).nonzero()[0]
        slots = slots[shortfall[slots].argsort(kind="stable")]
        return zip(slots.tolist(), shortfall[slots].tolist(), strict=True)

    def _units_on(self, slot: int, left: list[tuple[dict[str, int], list[int]]]) -> Iterator[tuple[Unit, bool]]:
        """Yield a node's units, the least important first, and whether each lets one more member fit."""
        cluster = self._engine.cluster
        here: dict[Unit, list[PodRecord]] = {}
        for record in cluster.pods_on(cluster.nodes[slot].name):
            if unit := self.unit_of(record):
                here.setdefault(unit, []).append(record)
        for unit in sorted(here, key=lambda unit: unit.importance, reverse=True):
            fits_more = False
            for requests, free in left:
                before = _count(requests, free)
                for row, name in enumerate(requests):
                    free[row] += sum(record.shape.footprint.get(name, 0) for record in here[unit])
                fits_more |= _count(requests, free) > before
            yield unit, fits_more


class Victims(Occupants):
    """The pods that a gang may preempt. A gang is one of them only if all its placed members are."""

    def __init__(self, search: Search, priority: int) -> None:
        super().__init__(search)
        self._priority = priority
        self._gangs: dict[GangRef, Unit | None] = {}
        self._least = (0, min(search.engine.cluster.pod_index.priorities))

    def nodes(self) -> Mask:
        index = self._engine.cluster.pod_index
        lower = (priority for priority in index.priorities if priority < self._priority)
        holders = index.sum_holders({("priority", priority): 1 for priority in lower})
        return self._engine.cluster.nodes.zeros > 0 if holders is None else holders > 0

    def unit_of(self, record: PodRecord) -> Unit | None:
        if record.shape.priority >= self._priority:
            return None
        if record.pod.terminating:
            return Unit((record,), _TERMINATING)
        if ref := gang_of(record.pod):
            if ref == self._search.gang.ref:
                return None
            if ref not in self._gangs:
                self._gangs[ref] = self._gang(ref)
            if unit := self._gangs[ref]:
                return unit if unit.tier[1] < self._priority else None
        return Unit((record,), self._tier((record,)))

    def size(self, units: list[Unit]) -> int:
        return sum(len(unit.pods) for unit in units)

    def _gang(self, ref: GangRef) -> Unit | None:
        """Return None if the members do not depend on each other, or if that is not known."""
        state = gang_state(self._engine, ref, ())
        if state.gang.min_count == 1:
            return None
        pods = tuple(self._engine.cluster.pods[key] for key in self._engine.placed_members(ref))
        return Unit(pods, self._tier(pods), max(len(pods) - state.gang.min_count, 0))

    def _tier(self, pods: tuple[PodRecord, ...]) -> Tier:
        return budget_violations(self._engine, pods) > 0, max(record.shape.priority for record in pods)


def budget_violations(engine: Engine, pods: tuple[PodRecord, ...] | list[PodRecord]) -> int:
    """Count the evictions that a PodDisruptionBudget would not allow."""
    spent: Counter[str] = Counter()
    violations = 0
    for pod in pods:
        budgets = protecting_budgets(engine.cluster, pod)
        spent.update(budget.key for budget in budgets)
        violations += any(spent[budget.key] > budget.status.disruptions_allowed for budget in budgets)
    return violations


def _count(requests: dict[str, int], free: list[int]) -> int:
    return max(
        min((available // amount for amount, available in zip(requests.values(), free, strict=True)), default=0), 0
    )
