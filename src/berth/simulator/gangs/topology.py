"""Orders the topology domains that a gang could lie in. A domain is the nodes with one value of a label."""

from collections.abc import Iterator, Sequence

import numpy as np

from berth.engine import Engine
from berth.engine.arrays import Indices, Ints, Mask
from berth.simulator.gangs.replicas import Replicas, held

_FEW = 8


class Domains:
    """How many of a gang's members fit in each domain of one label, by the code of its value."""

    def __init__(
        self, engine: Engine, key: str, groups: Sequence[Replicas], within: Mask, emptied: Mask | None = None
    ) -> None:
        self._column = column = engine.cluster.nodes.label(key)
        self._groups, self._within = groups, within
        self._wanted = sum(len(group.pods) for group in groups)
        sums = [np.bincount(column.codes, group.capacity(emptied) * within, len(column.values)) for group in groups]
        self._capacities: Ints = np.array(sums, np.int64)
        self._capacities[:, 0] = 0
        self.holds = held(groups, self._capacities)
        """At most how many of the members each domain holds."""

    def nodes(self, codes: int | Indices) -> Mask:
        if isinstance(codes, int):
            in_one: Mask = (self._column.codes == codes) & self._within
            return in_one
        return np.isin(self._column.codes, codes) & self._within

    def name(self, code: int) -> str:
        return self._column.values[code] or '""'

    def tightest_first(self, need: int, beside: Ints | None = None) -> list[int]:
        """Return the domains that may hold `need` members, together with the capacity `beside` them.

        Those that may hold every waiting member go first, so that members beyond the minimum can follow.
        """
        holds = self.holds if beside is None else held(self._groups, self._capacities + beside[:, None])
        codes = ((holds >= need) & (self.holds > 0)).nonzero()[0]
        ordered: list[int] = codes[np.lexsort((self._capacities[0, codes], -holds[codes]))].tolist()
        return ordered

    def largest_first(self) -> list[int]:
        """Return every domain that has a node."""
        codes = np.unique(self._column.codes[self._within])
        codes = codes[codes > 0]
        ordered: list[int] = codes[np.lexsort((-self._capacities[0, codes], -self.holds[codes]))].tolist()
        return ordered

    def fewest_first(self, need: int, in_use: Sequence[str]) -> Iterator[Mask]:
        """Yield ever wider sets of domains that may hold the members, each with the domains that are `in_use`."""
        used = [code for code in map(self._column.code, in_use) if code]
        order = used + [code for code in self.largest_first() if code not in used]
        capacities = self._capacities[:, order].cumsum(axis=1)
        holds = held(self._groups, capacities)
        if not order or holds[-1] < need:
            return
        target = self._wanted if holds[-1] >= self._wanted else need
        count = max(int((holds >= target).argmax()) + 1, len(used))
        if count > len(used):
            # The last domain takes only what is left over, so it can be a tighter one.
            first = order[: count - 1]
            last = self.tightest_first(target, capacities[:, count - 2] if first else None)
            for code in [code for code in last if code not in first][:_FEW]:
                yield self.nodes(np.array([*first, code]))
        while count < len(order):
            yield self.nodes(np.array(order[:count]))
            count += 1 + count // _FEW
        yield self.nodes(np.array(order))
