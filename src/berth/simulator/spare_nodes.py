"""Counts the nodes that are sure to stay open to a pod while other pods are placed, whatever the scheduler chooses."""

from collections.abc import Callable, Hashable

import numpy as np

from berth.engine import Engine
from berth.engine.arrays import EVERY_SLOT, Mask
from berth.engine.filtering import Filtering
from berth.engine.plugins.pod_topology_spread import HardConstraint
from berth.engine.registry import NODE_ONLY
from berth.engine.shape import PodRecord
from berth.engine.terms import TermKind
from berth.model.gangs import gang_of
from berth.model.labels import HOSTNAME
from berth.model.node import Node
from berth.model.pod import Pod

_SPREAD, _AFFINITY = "PodTopologySpread", "InterPodAffinity"
_UNDERSTOOD = NODE_ONLY | {"NodeName", "NodePorts", "NodeResourcesFit", _SPREAD, _AFFINITY}


class SpareNodes:
    """Take some new pods, each with a `count` of at least their number. They all get a node, in any order.

    That is because such a pod can close only its own node to the others: by its requests, host ports or anti-affinity.
    Pod affinity only opens nodes. A spread constraint always allows its emptiest domain, so each domain is counted on
    its own. A pod with any other rule gets a count of 0.
    """

    def __init__(self, engine: Engine, kind: Callable[[Node], Hashable]) -> None:
        """A pod must start on all the nodes of one `kind`, or on none. The engine's nodes must not change."""
        self._engine, nodes = engine, engine.cluster.nodes
        first: dict[Hashable, int] = {}
        self._examples = np.zeros(nodes.size, np.intp)
        """For each slot, that of the first node of its kind."""
        for slot in nodes.slot_of.values():
            self._examples[slot] = first.setdefault(kind(nodes[slot]), slot)

    def count(self, pod: Pod, starts_on: Callable[[Node], bool]) -> int:
        """`starts_on` is asked about one node of each kind that the pod could get. One "no" makes the count 0."""
        cluster, record = self._engine.cluster, self._engine.cluster.shapes.record(pod)
        if not self._is_simple(record):
            return 0
        cluster.begin_cycle(record)
        filtering = Filtering(cluster, self._engine.profile_for(pod), record, None)
        if filtering.refusal or filtering.error or not _UNDERSTOOD.issuperset(filtering.states):
            return 0
        if (state := filtering.states.get(_AFFINITY)) and not all(term.counts.any() for term in state.affinity):
            return 0  # The first pod of a series may go anywhere, and so decides where the others must go.
        allowed, passing = cluster.nodes.alive.copy(), cluster.nodes.alive.copy()
        for name, plugin, state in filtering.filters:
            for rejection in plugin.filter(cluster, record, state, EVERY_SLOT) if name != _SPREAD else ():
                passing &= ~rejection.nodes
                if name in NODE_ONLY:
                    allowed &= ~rejection.nodes
        examples = np.bincount(self._examples[allowed]).nonzero()[0]
        if not all(starts_on(cluster.nodes[slot]) for slot in examples.tolist()):
            return 0
        return self._in_every_domain(passing, filtering.states.get(_SPREAD, []))

    def _is_simple(self, record: PodRecord) -> bool:
        engine, pod = self._engine, record.pod
        if pod.spec.node_name or record.volumes or gang_of(pod) or engine.needs_devices(pod):
            return False
        profile = engine.profile_for(pod)
        if engine.cluster.nominated or profile.user_plugins:
            return False
        if any(name not in profile.filters for name, _ in profile.pre_filters):
            return False
        keys = {term.topology_key for term in record.shape.terms if term.kind is TermKind.ANTI_AFFINITY}
        return not keys or (keys == {HOSTNAME} and engine.cluster.nodes.label(HOSTNAME).unique)

    def _in_every_domain(self, passing: Mask, constraints: list[HardConstraint]) -> int:
        if not constraints:
            return int(np.count_nonzero(passing))
        [hard, *others] = constraints
        if others or len(hard.domains) < (hard.rule.min_domains or 1):
            return 0
        codes = self._engine.cluster.nodes.label(hard.rule.topology_key).codes
        by_domain = np.bincount(codes[passing & hard.counted_nodes], minlength=int(codes.max()) + 1)
        return int(by_domain[codes[hard.domains]].min())
