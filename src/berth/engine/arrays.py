"""Array types. Every column has one entry a node slot, and some slots are vacant."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

Mask = NDArray[np.bool_]
Ints = NDArray[np.signedinteger[Any]]
Floats = NDArray[np.float64]
Slots = slice | NDArray[np.intp]
"""Some node slots. Index any column with it."""

EVERY_SLOT = slice(None)

V = TypeVar("V", bound=Hashable)
Scalar = TypeVar("Scalar", bound=np.generic)


def padded(column: NDArray[Scalar], size: int) -> NDArray[Scalar]:
    """Return a copy that is filled up to `size` with zeros."""
    longer = np.zeros(size, column.dtype)
    longer[: len(column)] = column
    return longer


class CodedColumn(Generic[V]):
    """One value a node, held as a small integer, so that each distinct value is judged once. Code 0 is "none"."""

    def __init__(self, size: int) -> None:
        self.codes = np.zeros(size, np.intp)
        self.values: list[V | None] = [None]
        self._code_of: dict[V, int] = {}
        self._users = [0]
        self._vacant: list[int] = []
        self._filled = 0

    @property
    def unique(self) -> bool:
        """Whether no two nodes share a value, as with hostnames."""
        return self._filled == len(self._code_of)

    def code(self, value: V) -> int:
        return self._code_of.get(value, 0)

    def set(self, slot: int, value: V | None) -> None:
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

    def among(self, values: Iterable[V]) -> Mask:
        table = np.zeros(len(self.values), np.bool_)
        table[[self.code(value) for value in values]] = True
        table[0] = False
        return table[self.codes]

    def judge(self, rule: Callable[[V | None], int]) -> Ints:
        return np.array([rule(value) for value in self.values], np.int64)[self.codes]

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


class DomainCounts:
    """Pods summed over each value of a topology label. A node without the label is in no domain, and reads 0."""

    def __init__(self, column: CodedColumn[str], per_node: Ints) -> None:
        self.codes = column.codes
        self.by_domain: Floats
        if column.unique:
            self.by_domain = np.zeros(len(column.values))
            self.by_domain[self.codes] = per_node
        else:
            occupied = (per_node != 0).nonzero()[0]
            sums = np.bincount(self.codes[occupied], per_node[occupied], len(column.values))
            self.by_domain = sums.astype(np.float64, copy=False)
        self.by_domain[0] = 0

    def at(self, slots: Slots) -> Floats:
        return self.by_domain.take(self.codes[slots])

    def add(self, slot: int, delta: int) -> None:
        if code := self.codes[slot]:
            self.by_domain[code] += delta
