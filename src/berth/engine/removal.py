"""Spares preemption the dry runs whose result is known.

On most nodes, removing pods cannot change what a filter says. On the others, a like preemptor has often had the same
dry run.
"""

from collections.abc import Hashable
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from berth.engine.arrays import Indices, Ints, Mask
from berth.engine.cluster import Cluster
from berth.engine.shape import PodRecord


class RemovalEffect(NamedTuple):
    """How removing some of a node's pods can change what one filter says about that node."""

    nodes: Mask
    """Outside these nodes, it changes nothing."""
    inputs: list[NDArray[Any]]
    """Columns that hold all that the result takes from other nodes' pods."""
    key: Hashable
    """For two pods of one shape, this is equal only if the filter treats every placed pod alike for both."""


class KnowsRemovalEffect(Protocol):
    def removal_effect(self, cluster: Cluster, pod: PodRecord, state: Any) -> RemovalEffect:
        """Return the effect for the state that `pre_filter` gave. Nominated pods are left out."""


class DryRuns:
    """The result of the last dry run on each node, for one kind of preemptor.

    Invariant: a node's entries are those of a dry run that had the inputs last given to `stamp` for that node.
    """

    def __init__(self, size: int, question: Hashable = None, inputs: int = 0) -> None:
        self.question = question
        """What the preemptors that may share these results have in common."""
        self.results = np.full(size, None, object)
        """For each node, a Preemption or a FilterFailure."""
        self.harm = np.zeros((size, 4), np.int64)
        self.started = np.full(size, "", object)
        """For each node, the start time of its most important victim."""
        self._inputs = np.zeros((inputs, size), np.int64)
        self._stamped = np.zeros(size, np.bool_)

    def known(self, slots: Indices, inputs: Ints) -> Mask:
        """Return which of these slots have had a dry run with these inputs, of which there is a column for each."""
        known: Mask = self._stamped[slots] & (self._inputs[:, slots] == inputs).all(axis=0)
        return known

    def stamp(self, slots: Indices, inputs: Ints, reusable: Mask) -> None:
        """Note the inputs of the dry runs that have just been stored."""
        self._inputs[:, slots], self._stamped[slots] = inputs, reusable
