"""NodeResourcesBalancedAllocation: prefers nodes whose resources would be evenly used."""

from functools import partial

import numpy as np

from berth.engine.arrays import Ints, Slots
from berth.engine.cluster import Cluster
from berth.engine.nodes import NodeTable
from berth.engine.plugin import MAX_SCORE, Plugin, PluginArgs
from berth.engine.plugins.node_resources_fit import DEFAULT_RESOURCES, ResourceWeight, scored_resources
from berth.engine.shape import PodRecord

_Wanted = tuple[tuple[str, int, int], ...]


class BalancedAllocationArgs(PluginArgs, frozen=True):
    resources: tuple[ResourceWeight, ...] = ()


class NodeResourcesBalancedAllocation(Plugin):
    Args = BalancedAllocationArgs

    def pre_score(self, cluster: Cluster, pod: PodRecord, slots: Slots) -> _Wanted | None:
        wanted = scored_resources(self.args.resources or DEFAULT_RESOURCES, pod.shape.footprint)
        return wanted if any(request for _, _, request in wanted) else None

    def score(self, cluster: Cluster, pod: PodRecord, state: _Wanted, slots: Slots) -> Ints:
        return cluster.nodes.kept_current((self, state), partial(_score, cluster.nodes, state))[slots]


def _score(nodes: NodeTable, wanted: _Wanted, slots: Slots) -> Ints:
    """Follow upstream's floating-point steps exactly: their rounding shows in the result."""
    offered, fractions = [], []
    for name, _, request in wanted:
        allocatable = nodes.allocatable(name)[slots]
        offered.append(allocatable > 0)
        fractions.append(np.minimum(nodes.requested(name)[slots] + request, allocatable) / np.maximum(allocatable, 1))
    if len(wanted) == 2:
        deviation = np.abs((fractions[0] - fractions[1]) / 2) * (offered[0] & offered[1])
    else:
        counted, shares = np.array(offered), np.array(fractions)
        number = np.maximum(counted.sum(axis=0), 1)
        mean = sum(fractions) / number
        spread = np.sqrt(sum(np.square(shares - mean) * counted) / number)
        half_range = (shares.max(axis=0) - np.where(counted, shares, 1).min(axis=0)) / 2
        deviation = np.where(number == 2, half_range, spread)
    scores: Ints = ((1 - deviation) * MAX_SCORE).astype(np.int64)
    return scores
