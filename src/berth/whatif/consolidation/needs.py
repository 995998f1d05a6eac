"""The sums that every plan must keep, such as "the nodes that these pods can use have enough cpu for them".

They ignore most scheduling rules, so meeting them proves nothing. But a plan that breaks one cannot work, which gives
the lower bound, and a reason why a node stays. The pods of a node that stays are never moved.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from operator import or_

import numpy as np

from berth.base.text import counted
from berth.engine.arrays import Floats, Mask
from berth.model.quantity import format_amount
from berth.simulator.demand import Demand, Exclusion

_MOST_NODE_SETS = 32
_LARGE_SIZES = 3
"""The pods of each of this many sizes, from the largest down, are also counted whole."""
_EXCLUSIONS_PER_NODE_SET = 3


@dataclass(frozen=True, slots=True)
class Need:
    """One sum over the nodes. The arrays have an entry for each node."""

    gives: Floats
    """What the node adds to the sum: its free capacity, and what its own pods would need elsewhere."""
    spare: float
    """How much the nodes that go may give together."""
    reason: Callable[[float], str]
    """Says why a node stays, given how much would be lacking without it."""
    is_certain: bool = True
    """If not, it only steers the search."""
    resource: str = ""
    """For a plain sum of requests, the resource. Only such a need has the following."""
    nodes: Mask | None = None
    largest: Floats | None = None
    """By how much the node's largest pod exceeds the smallest of all. That much may be unusable on any node."""
    classes: Mask | None = None
    """The classes of pods that it adds up."""
    where: str = ""
    """Its nodes in words."""


@dataclass(frozen=True, slots=True)
class Minimum:
    """The fewest of some nodes that must stay."""

    nodes: Collection[str]
    count: int
    reason: str


class Needs:
    """All the needs of a cluster. The matrices have a row for each node and a column for each need."""

    def __init__(self, demand: Demand, present: Mask, minimums: Sequence[Minimum], headroom: float) -> None:
        """The nodes that are not `present` could be added. `headroom` is the share that must stay unrequested."""
        self.demand, self._present, self._headroom = demand, present, headroom
        self._usable = reduce(or_, (pod_class.nodes for pod_class in demand.classes), 0)
        self.usable = demand.mask(self._usable)
        """The nodes that some pod could move to."""
        self.all = [*map(self._minimum, minimums), *self._exclusions(), *self._resources()]
        nothing = np.zeros(len(demand.names))
        self.gives = np.column_stack([need.gives for need in self.all])
        self.spare = np.array([max(need.spare, 0) for need in self.all], np.float64)
        self.is_certain = np.array([need.is_certain for need in self.all])
        self.largest = np.column_stack([nothing if need.largest is None else need.largest for need in self.all])
        self.counts = np.column_stack([nothing > 0 if need.nodes is None else need.nodes for need in self.all])

    def why_not(self, spare: Floats, node: str) -> str | None:
        """Say which certain need forbids removing one more node, if any does."""
        lacking = (self.gives[self.demand.row[node]] - spare) * self.is_certain
        broken = np.flatnonzero(lacking > 0).tolist()
        return self.all[broken[0]].reason(float(lacking[broken[0]])) if broken else None

    def fewest(self, candidates: Sequence[str], added: Sequence[str]) -> int:
        """Return how many of the candidates and the added nodes must stay, whichever are chosen."""
        gives = self.gives[[self.demand.row[name] for name in (*candidates, *added)]]
        spare = self.spare + gives[len(candidates) :].sum(axis=0)
        bounds = [(_must_stay(column, limit), column > 0) for column, limit in self._certain_sums(gives, spare)]
        bounds = [bound for bound in bounds if bound[0]]
        by_count = sorted(bounds, key=lambda bound: -bound[0])
        by_share = sorted(by_count, key=lambda bound: -bound[0] / int(bound[1].sum()))
        by_size = sorted(by_count, key=lambda bound: int(bound[1].sum()))
        return max(map(_sum_of_disjoint, (by_count, by_share, by_size)))

    def _certain_sums(self, gives: Floats, spare: Floats) -> Iterator[tuple[Floats, float]]:
        """A mix of two sums must hold too. That tightens the bound where nodes have different shapes."""
        for index, need in enumerate(self.all):
            if need.is_certain:
                yield gives[:, index], spare[index]
                if need.resource == "memory" and spare[index] and spare[index - 1]:
                    cpu, memory = (gives[:, position] / spare[position] for position in (index - 1, index))
                    yield from ((cpu * share + memory * (1 - share), 1 + 1e-9) for share in (0.25, 0.5, 0.75))

    def _minimum(self, minimum: Minimum) -> Need:
        gives = np.array([name in minimum.nodes for name in self.demand.names], np.float64)
        return Need(gives, gives[self._present].sum() - minimum.count, lambda lacking: minimum.reason)

    def _exclusions(self) -> Iterator[Need]:
        demand = self.demand
        sizes = np.bincount(demand.pod_classes, minlength=len(demand.classes)).tolist()
        members: dict[tuple[Exclusion, int], list[int]] = {}
        for index, pod_class in enumerate(demand.classes):
            for exclusion in pod_class.exclusions:
                members.setdefault((exclusion, pod_class.nodes), []).append(index)
        taken: Counter[int] = Counter()
        for (exclusion, bits), classes in sorted(members.items(), key=lambda item: -sum(sizes[i] for i in item[1])):
            if taken[bits] < _EXCLUSIONS_PER_NODE_SET and (bits in taken or len(taken) < _MOST_NODE_SETS):
                taken[bits] += 1
                yield self._exclusion(exclusion, demand.mask(bits), classes)

    def _exclusion(self, exclusion: Exclusion, allowed: Mask, classes: list[int]) -> Need:
        demand, key = self.demand, exclusion.topology_key
        rows = demand.pod_rows[np.isin(demand.pod_classes, classes)]
        holds = np.bincount(rows[rows >= 0], minlength=len(allowed)) > 0
        has_capacity = allowed & (demand.free >= demand.requests[classes].min(axis=0)).all(axis=1)
        exempt = np.array([key is not None and key not in node.metadata.labels for node in demand.nodes])
        gives = np.where(has_capacity & exempt, len(rows), holds | has_capacity).astype(np.float64)
        needed = int(holds.sum() + (rows < 0).sum())
        reason = (
            f"{exclusion.description} keeps {demand.classes[classes[0]].pod.key} and the pods like it apart, "
            f"so they need {counted(needed, 'node')} with room for them"
        )
        return Need(gives, gives[self._present].sum() - needed, lambda lacking: reason)

    def _resources(self) -> Iterator[Need]:
        classes = self.demand.classes
        sizes = np.bincount(self.demand.pod_classes, minlength=len(classes)).tolist()
        certain: Counter[int] = Counter()
        likely: Counter[int] = Counter()
        for pod_class, size in zip(classes, sizes, strict=True):
            certain[pod_class.nodes] += size
            if pod_class.likely_nodes != pod_class.nodes:
                likely[pod_class.likely_nodes] += size
        common = (bits for bits, _ in certain.most_common(_MOST_NODE_SETS))
        for bits in dict.fromkeys((self._usable, *common)) if classes else ():
            yield from self._within(
                bits, np.array([not pod_class.nodes & ~bits for pod_class in classes]), is_certain=True
            )
        for bits, _ in likely.most_common(_MOST_NODE_SETS // 2):
            confined = np.array([not pod_class.likely_nodes & ~bits for pod_class in classes])
            yield from self._within(bits, confined, is_certain=False)

    def _within(self, bits: int, confined: Mask, *, is_certain: bool) -> Iterator[Need]:
        """Yield the needs of the classes of pods that can go only to these nodes."""
        demand, nodes = self.demand, self.demand.mask(bits)
        is_confined = confined[demand.pod_classes]
        rows, requests = demand.pod_rows[is_confined] + 1, demand.requests[demand.pod_classes[is_confined]]
        where = self._in_words(bits, confined)

        def sums(amounts: Floats, spare: Floats) -> tuple[Floats, float]:
            own = np.bincount(rows, amounts, len(nodes) + 1)  # The first entry is for the pods that have no node.
            return own[1:] + spare * nodes, spare[nodes & self._present].sum() - own[0]

        further = []
        for column, name in enumerate(demand.resources):
            amounts, free = requests[:, column], demand.free[:, column]
            sizes = np.unique(amounts[amounts > 0])
            if not len(sizes) and name not in ("cpu", "memory"):
                continue
            largest = np.zeros(len(nodes) + 1)
            np.maximum.at(largest, rows, amounts - (sizes[0] if len(sizes) else 0))
            reason = partial(_lacks, where, name)
            yield Need(*sums(amounts, free), reason, is_certain, name, nodes, largest[1:], confined, where)
            for size in sizes[-_LARGE_SIZES:].tolist() if is_certain and name != "pods" else ():
                further.append(Need(*sums(amounts // size, free // size), partial(_no_gap, where, name, size)))
            if self._headroom and is_certain and name in ("cpu", "memory"):
                spare = free - np.floor(demand.allocatable[:, column] * self._headroom)
                further.append(Need(*sums(amounts, spare), partial(lacks_headroom, where, name, self._headroom)))
        yield from further

    def _in_words(self, bits: int, confined: Mask) -> str:
        if bits == self._usable:
            return "the other nodes"
        demand = self.demand
        zone = next((zone for zone, own in demand.zones.items() if zone and bits and not bits & ~own), None)
        if zone and bits == demand.zones[zone] & self._usable:
            return f"the other nodes in zone {zone}"
        alike = [demand.classes[index] for index in np.flatnonzero(confined).tolist()]
        example = next(pod_class for pod_class in alike if bits in (pod_class.nodes, pod_class.likely_nodes))
        return f"the other nodes that pod {example.pod.key} can use"


def _lacks(where: str, resource: str, lacking: float) -> str:
    amount = (
        counted(int(lacking), "pod") if resource == "pods" else f"{format_amount(resource, int(lacking))} {resource}"
    )
    return f"its room is needed: {where} would be short of room for {amount}"


def _no_gap(where: str, resource: str, size: float, lacking: float) -> str:
    amount = format_amount(resource, int(size))
    return f"its room is needed: too few of {where} have {amount} {resource} free for the pods that ask for that much"


def lacks_headroom(where: str, resource: str, headroom: float, lacking: float = 0) -> str:
    return f"its room is needed for --headroom: {where} would have under {headroom * 100:g}% of their {resource} free"


def _must_stay(gives: Floats, spare: float) -> int:
    """The most nodes can go if those that give the least do."""
    return int((np.sort(gives).cumsum() > spare).sum())


def _sum_of_disjoint(bounds: Sequence[tuple[int, Mask]]) -> int:
    """Add up the bounds of needs that no node serves two of."""
    total, used = 0, None
    for count, nodes in bounds:
        if used is None or not (used & nodes).any():
            total, used = total + count, nodes if used is None else used | nodes
    return total
