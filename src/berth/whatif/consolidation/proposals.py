"""Proposes which nodes to remove or replace next, from the sums in `needs` alone."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, combinations, groupby, islice

import numpy as np

from berth.engine.arrays import Floats
from berth.whatif.consolidation.needs import Needs
from berth.whatif.consolidation.zones import Zones

_SIZES_PER_DOUBLING = 8
"""Nodes whose sizes differ by less than this fraction of a doubling count as equal, so that fewer moves decide."""
_LEAST_MARGIN = 0.01
_REPLACED_TOGETHER = (1, 2, 3, 4, 8)
_MOST_NEW_FOR_ONE_STEP = 16


@dataclass(frozen=True, slots=True)
class Step:
    """Nodes to remove, and the kinds of node to add in their place. A plan is a sum of steps."""

    remove: tuple[str, ...] = ()
    add: tuple[str, ...] = ()

    def plus(self, steps: Sequence["Step"]) -> "Step":
        remove = (name for step in steps for name in step.remove)
        return Step((*self.remove, *remove), (*self.add, *(name for step in steps for name in step.add)))


Propose = Callable[[Step, Sequence[str], float], list[Step]]
"""Takes the plan so far, the nodes to consider in order, and a margin. Returns steps that could follow each other."""


class Remaining:
    """What is left of each need after some steps.

    The scheduler spreads pods, so all nodes fill up together, and a large pod that comes last may find no gap. With a
    margin of 1, the nodes that stay keep capacity for the largest moved pod on average. With 0, they keep none.
    """

    def __init__(self, needs: Needs, plan: Step, present: Floats, moves: Floats, margin: float) -> None:
        self._needs, self._moves, self._margin = needs, moves, margin
        self._ignored = np.zeros_like(needs.is_certain) if margin else ~needs.is_certain
        self.spare, self._nodes = needs.spare.copy(), present.copy()
        self._largest = np.zeros_like(self.spare)
        self.moved = 0.0
        self.take(plan)

    def take(self, step: Step) -> None:
        needs = self._needs
        gone, new = ([needs.demand.row[name] for name in names] for names in (step.remove, step.add))
        self.spare += needs.gives[new].sum(axis=0) - needs.gives[gone].sum(axis=0)
        self._nodes += needs.counts[new].sum(axis=0) - needs.counts[gone].sum(axis=0)
        self._largest = np.maximum(self._largest, needs.largest[gone].max(axis=0, initial=0))
        self.moved += self._moves[gone].sum()

    def lacking(self, rows: list[int]) -> Floats:
        """Return how much of each need must be added if these nodes go too."""
        needs = self._needs
        gives = needs.gives[rows].sum(axis=0)
        largest = np.maximum(self._largest, needs.largest[rows].max(axis=0))
        reserve = self._margin * largest * (self._nodes - needs.counts[rows].sum(axis=0))
        lacking: Floats = np.minimum(gives - self.spare + reserve, gives)
        lacking[self._ignored] = 0
        return lacking

    def after(self, row: int) -> tuple[Floats, Floats]:
        """Return what would be spare of each need if this node went too, and on how many nodes."""
        return self.spare - self._needs.gives[row], self._nodes - self._needs.counts[row]


class Proposals:
    def __init__(
        self,
        needs: Needs,
        candidates: Sequence[str],
        present: Collection[str],
        values: Mapping[str, float],
        most: float,
    ) -> None:
        """`values` has what each node costs, or 1 if only their number matters. At `most` so many pods may move."""
        self.needs, self.candidates, self._values, self._most = needs, candidates, values, most
        demand = self._demand = needs.demand
        placed = demand.pod_rows >= 0
        self._moves = np.bincount(demand.pod_rows[placed], minlength=len(demand.names)).astype(np.float64)
        self._present = needs.counts[[demand.row[name] for name in present]].sum(axis=0).astype(np.float64)
        self._zones = Zones(demand, present)
        self._failures = np.zeros(len(demand.classes))
        self._largest = np.zeros_like(demand.free)
        np.maximum.at(self._largest, demand.pod_rows[placed], demand.requests[demand.pod_classes[placed]])

    def learn(self, stranded: Collection[str]) -> None:
        """Note that these pods found no node, so that later orders are slower to move them and their like."""
        if stranded:
            self._failures[self._demand.pod_classes[[pod.key in stranded for pod in self._demand.pods]]] += 1

    def remaining(self, plan: Step, margin: float = 0) -> Remaining:
        return Remaining(self.needs, plan, self._present, self._moves, margin)

    def moves(self, names: Iterable[str]) -> int:
        """Count the pods that would be evicted from these nodes."""
        return int(self._moves[[self._demand.row[name] for name in names]].sum())

    def worth(self, plan: Step) -> tuple[float, int]:
        """Return a key by which the better plan is the greater: it saves more, or as much with fewer moves."""
        gone, new = (math.fsum(map(self._values.__getitem__, names)) for names in (plan.remove, plan.add))
        return round(gone - new, 9), -self.moves(plan.remove)

    def orders(self) -> list[list[str]]:
        """Return the orders in which to take the candidates, the most promising first.

        The nodes that give the least capacity for their cost come first. Among equals, one order takes those whose pods
        are easiest to place, and another those with the fewest pods.
        """
        needs, demand, row = self.needs, self._demand, self._demand.row
        plain = [index for index, need in enumerate(needs.all) if need.nodes is not None and need.is_certain]
        whole = [index for index in plain if np.array_equal(needs.counts[:, index], needs.usable)]
        shares = 1 / np.maximum(needs.spare[whole], 1)
        size = (needs.gives[:, whole] * shares).max(axis=1, initial=0)
        hardness = self._hardness()

        def per_value(amounts: Floats, name: str) -> float:
            return float(amounts[row[name]]) / max(self._values[name], 1e-9)

        def size_class(name: str) -> int:
            return round(math.log2(per_value(size, name) or 1e-30) * _SIZES_PER_DOUBLING)

        by_moves = sorted(self.candidates, key=lambda name: self._moves[row[name]])
        orders = [
            list(self._zones.in_turn(list(alike) for _, alike in groupby(sorted(names, key=size_class), size_class)))
            for names in (sorted(by_moves, key=lambda name: hardness[row[name]]), by_moves)
        ]
        if self._most < len(demand.pods):
            orders.append(sorted(by_moves, key=lambda name: per_value(self._moves, name)))
        return sorted(orders, key=lambda order: -self.worth(Step().plus(self.removals(Step(), order, 1)))[0])

    def _hardness(self) -> Floats:
        """Rate each node's pods. Small ones fill any gap, while large ones and those tied to a zone may find none."""
        demand, placed = self._demand, self._demand.pod_rows >= 0
        size = (demand.requests / np.maximum(demand.free.sum(axis=0), 1))[:, :2].max(axis=1, initial=0)
        choice = np.array([max(pod_class.likely_nodes.bit_count(), 1) for pod_class in demand.classes])
        rating = (size**2 / choice * (1 + 2 * self._failures) ** 2)[demand.pod_classes[placed]]
        return np.bincount(demand.pod_rows[placed], rating, len(demand.names)).astype(np.float64)

    def as_good_as(self, best: Step, order: Sequence[str], further: int = 0) -> Step:
        """Take the first nodes that the sums allow, until they save as much as the best plan, and then some further."""
        steps, wanted = self.removals(Step(), order, _LEAST_MARGIN), self.worth(best)[0] - 1e-9
        savings = accumulate(self._values[step.remove[0]] for step in steps)
        return Step().plus(steps[: 1 + further + sum(saving < wanted for saving in savings)])

    def removals(self, plan: Step, order: Sequence[str], margin: float) -> list[Step]:
        """Take each node in turn that the sums allow."""
        remaining, steps = self.remaining(plan, margin), []
        for name in order:
            row = self._demand.row[name]
            if remaining.moved + self._moves[row] <= self._most and remaining.lacking([row]).max() <= 0:
                steps.append(Step((name,)))
                remaining.take(steps[-1])
        return steps

    def all_better_than(self, best: Step) -> list[Step]:
        """Return every set of candidates that the sums allow and that would be a better plan, the best first."""
        names, floor = self.candidates, self.worth(best)
        plans = (Step(chosen) for count in range(len(names)) for chosen in combinations(names, count + 1))
        better = (plan for plan in plans if self.worth(plan) > floor and self.is_possible(plan))
        return sorted(better, key=self.worth, reverse=True)

    def is_possible(self, plan: Step) -> bool:
        """Whether a plan keeps the limit on moves and all the certain sums."""
        return self.moves(plan.remove) <= self._most and self.remaining(plan).spare[self.needs.is_certain].min() >= 0

    def replacements(self, offers: Mapping[str, tuple[str, ...]], may_add: Callable[[Counter[str]], bool]) -> Propose:
        """`offers` has the kinds of node that could replace each node, and `may_add` checks their groups' limits."""

        def propose(plan: Step, order: Sequence[str], margin: float) -> list[Step]:
            remaining, added, steps = self.remaining(plan, margin), Counter(plan.add), []
            alike: dict[tuple[str, ...], dict[str, None]] = {}
            for name in filter(offers.get, order):
                alike.setdefault(offers[name], {})[name] = None
            for kinds, waiting in alike.items():
                while first := list(islice(waiting, _REPLACED_TOGETHER[-1])):
                    options = sorted(self._cheaper(remaining, first, kinds), key=lambda option: -option[0])
                    if step := next((step for _, step in options if may_add(added + Counter(step.add))), None):
                        steps.append(step)
                        remaining.take(step)
                        added.update(step.add)
                    for name in step.remove if step else first[:1]:
                        del waiting[name]
            return steps

        return propose

    def _cheaper(self, remaining: Remaining, names: list[str], kinds: tuple[str, ...]) -> Iterator[tuple[float, Step]]:
        """Yield ways to replace the first few nodes by nodes of one kind, each with the share of the cost it saves."""
        demand = self._demand
        new = [demand.row[kind] for kind in kinds]
        gives, prices = np.maximum(self.needs.gives[new], 1e-9), np.array([self._values[kind] for kind in kinds])
        for count in (count for count in _REPLACED_TOGETHER if count <= len(names)):
            rows = [demand.row[name] for name in names[:count]]
            if remaining.moved + self._moves[rows].sum() > self._most:
                return
            numbers = np.ceil((remaining.lacking(rows) / gives).max(axis=1)).clip(1)
            cost = math.fsum(self._values[name] for name in names[:count])
            holds_largest = (demand.free[new] >= self._largest[rows].max(axis=0)).all(axis=1)
            holds_largest &= (demand.requested[new] <= demand.allocatable[new]).all(axis=1)  # Its DaemonSet pods.
            saves = (numbers * prices < cost - 1e-9) & (numbers <= _MOST_NEW_FOR_ONE_STEP) & holds_largest
            for index in np.flatnonzero(saves).tolist():
                step = Step(tuple(names[:count]), (kinds[index],) * int(numbers[index]))
                yield round(1 - float(numbers[index] * prices[index]) / cost, 9), step
