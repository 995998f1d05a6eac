"""For plugins that keep a pod off the nodes where another pod holds something: a port, or a disk."""

from collections.abc import Iterator
from functools import partial

from berth.engine.arrays import Slots
from berth.engine.cluster import Cluster
from berth.engine.plugin import Finding, Rejection
from berth.engine.shape import Mark

Clashes = dict[Mark, str]
"""The marks that are in the way, each with its rule in words."""


def reject_holders(cluster: Cluster, clashes: Clashes, slots: Slots, reason: str) -> Iterator[Rejection]:
    for mark, rule in clashes.items():
        tally = cluster.census.count_holders(mark)
        if tally.total:
            yield Rejection(tally.per_node[slots] > 0, reason, explain=partial(_explain, cluster, mark, rule))


def _explain(cluster: Cluster, mark: Mark, rule: str, slot: int) -> Iterator[Finding]:
    holder = min(other.key for other in cluster.pods_on(cluster.nodes[slot].name) if mark in other.marks)
    yield Finding(rule, f"held by {holder}", culprit=holder)
