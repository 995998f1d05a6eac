"""The NumPy types of the engine.

Each node has a slot, which is its position in every column. A column is an array with one entry for each slot. Some
slots are vacant.
"""

from collections.abc import Callable, Hashable, Iterable
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

Mask = NDArray[np.bool_]
Ints = NDArray[np.signedinteger[Any]]
Floats = NDArray[np.float64]
Indices = NDArray[np.intp]
Slots = slice | Indices
"""A selection of node slots, which can index any column."""

EVERY_SLOT = slice(None)

V = TypeVar("V", bound=Hashable)
Scalar = TypeVar("Scalar", bound=np.generic)


def padded(column: NDArray[Scalar], size: int) -> NDArray[Scalar]:
    """Return a copy of a column that is extended to `size` with zeros."""
    longer = np.zeros(size, column.dtype)
    longer[: len(column)] = column
    return longer


class CodedColumn(Generic[V]):
    """A column of values such as label values, each stored as a small integer code. Code 0 means no value.

    A test then has to run only once for each distinct value, and not once for each node.
    """

    def __init__(self, size: int) -> None:
        self.codes = np.zeros(size, np.intp)
        self.values: list[V | None] = [None]
        self._code_of: dict[V, int] = {}
        self._users = [0]
        self._vacant: list[int] = []
        self._filled = 0

    @property
    def distinct(self) -> int:
        """The number of distinct values."""
        return len(self._code_of)

    @property
    def unique(self) -> bool:
        """Whether no two nodes share a value, as with hostnames."""
        return self._filled == self.distinct

    def code(self, value: V) -> int:
        """Return a value's code, or 0 if no node has that value."""
        return self._code_of.get(value, 0)

    def set(self, slot: int, value: V | None) -> None:
        """Set one node's value, or with None clear it."""
        old = int(self.codes[slot])
        previous = self.values[old]
        if previous == value:
            return
        if previous is not None:
            self._filled -= 1
            self._users[old] -= 1
            if not self._users[old]:
                del self._code_of[previous]
                self.values[old] = None
                self._vacant.append(old)
        self.codes[slot] = 0 if value is None else self._use(value)

    def is_in(self, values: Iterable[V]) -> Mask:
        """Return the nodes whose value is one of these."""
        table = np.zeros(len(self.values), np.bool_)
        table[[self.code(value) for value in values]] = True
        table[0] = False
        return table[self.codes]

    def map_values(self, rule: Callable[[V | None], int]) -> Ints:
        """Return an integer for each node. The function is called once for each distinct value, and for None."""
        return np.array([rule(value) for value in self.values], np.int64)[self.codes]

    # Plugins may still use these older names.
    among = is_in
    judge = map_values

    def _use(self, value: V) -> int:
        code = self._code_of.get(value)
        if code is None:
            if not self._vacant:
                self._vacant.append(len(self.values))
                self.values.append(None)
                self._users.append(0)
            code = self._code_of[value] = self._vacant.pop()
            self.values[code] = value
        self._users[code] += 1
        self._filled += 1
        return code


def sum_by_domain(column: CodedColumn[str], per_node: Ints) -> Floats:
    """Add up per-node counts for each code of a label. Code 0, the nodes without the label, gets 0."""
    occupied = (per_node != 0).nonzero()[0]
    sums = np.bincount(column.codes[occupied], per_node[occupied], len(column.values)).astype(np.float64, copy=False)
    sums[0] = 0
    return sums


class DomainCounts:
    """Pod counts for each topology domain, which is a value of a node label. A node without the label reads 0."""

    def __init__(self, column: CodedColumn[str], per_node: Ints) -> None:
        self._codes = column.codes
        self._by_slot = column.unique
        """True if each domain is a single node. The counts are then kept by slot, which saves adding them up."""
        self._sums: NDArray[Any] = per_node * (self._codes != 0) if self._by_slot else sum_by_domain(column, per_node)

    def any(self) -> bool:
        """Whether any domain has a pod."""
        return bool(self._sums.any())

    def total(self) -> int:
        """Return the number of pods in all domains."""
        return int(self._sums.sum())

    def at(self, slots: Slots) -> NDArray[Any]:
        """Return the count of each slot's domain."""
        return self._sums[slots] if self._by_slot else self._sums.take(self._codes[slots])

    def add(self, slot: int, delta: int) -> None:
        """Change the count of the domain that a slot is in."""
        if code := self._codes[slot]:
            self._sums[slot if self._by_slot else code] += delta
