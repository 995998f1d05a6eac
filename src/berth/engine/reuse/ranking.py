"""Keeps, for pods that are alike, all that it takes to find their best nodes."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import repeat
from weakref import WeakKeyDictionary

import numpy as np

from berth.engine.arrays import Indices, Mask
from berth.engine.cluster import Cluster
from berth.engine.limits import FREE_SELECTOR_COST
from berth.engine.plugin import MAX_SCORE, Plugin, Refusal
from berth.engine.profile import Profile
from berth.engine.registry import NODE_ONLY
from berth.engine.reuse import resources, rules
from berth.engine.reuse.classes import NodeClasses, TooVaried
from berth.engine.reuse.resources import ResourceResults
from berth.engine.reuse.rules import Rules, rules_for, summed
from berth.engine.shape import PodRecord, Shape

_IDLE = frozenset(
    ("NodeName", "VolumeRestrictions", "NodeVolumeLimits", "VolumeBinding", "VolumeZone", "DynamicResources")
)
"""The plugins that do nothing for a pod that has no node name, no volume and no device."""
_COVERED = _IDLE | NODE_ONLY | resources.PLUGINS | rules.PLUGINS

_BYTES_PER_NODE = 8
_LEAST_BYTES = 32 * 2**10
_MANY_LABELS = 100
_MANY_REPLICAS = 8


class Ranking:
    """The filters' and scores' results on every node, for the pods that have one shape and the same rules.

    Invariant: `best` first brings `ResourceResults` and `NodeClasses` up to date, and works out the rest from the
    classes each time. The nodes must not have changed.
    """

    def __init__(self, cluster: Cluster, profile: Profile, pod: PodRecord, rules: Rules) -> None:
        self._cluster, self._rules = cluster, rules
        self._resources = ResourceResults(cluster, profile, pod)
        self._infeasible = np.iinfo(self._resources.scores.dtype).min
        every_slot = np.arange(cluster.nodes.size)
        self._normalized: list[tuple[Plugin, object, Indices, int]] = [
            (plugin, state, scores, weight)
            for name, plugin, weight in profile.scorers
            if name in NODE_ONLY
            and (state := plugin.pre_score(cluster, pod, every_slot)) is not None
            and isinstance(scores := plugin.score(cluster, pod, state, every_slot), np.ndarray)
        ]
        """The raw scores that depend only on the node, but that are scaled to the best among the feasible nodes."""
        self._sort_nodes()

    def best(self, pod: PodRecord, among: Mask | None = None) -> Indices | None:
        """Return the feasible nodes with the highest score, or None if no node is feasible. May raise TooVaried."""
        if among is not None and (self._scorers or self._normalized):
            return None  # Those scores are scaled to the feasible nodes, and a class may lie partly outside `among`.
        if not self._classes.catch_up(self._resources.catch_up(pod)):
            self._sort_nodes()
        classes = self._classes
        feasible = classes.fitting
        for rule, counts in self._filters:
            feasible = rule.passing(classes, counts, feasible)
        if not feasible:
            return None
        columns = [scorer.scores(classes, counts, feasible) for scorer, counts in self._scorers]
        for plugin, state, raw, weight in self._normalized:
            scaled = plugin.normalize_score(state, raw[[classes.samples[node_class] for node_class in feasible]])
            columns.append(np.broadcast_to(scaled * weight, len(feasible)).tolist())
        by_class = [self._infeasible] * len(classes.sizes)
        for number, score in zip(feasible, summed(columns) if columns else repeat(0), strict=False):
            by_class[number] = score
        totals = np.array(by_class, self._resources.scores.dtype).take(classes.of_slot, mode="clip")
        if among is not None:
            slots = (among & (totals == 0)).nonzero()[0]
            scores = self._resources.scores[slots]
            return slots[scores == scores.max()] if len(slots) else None
        totals += self._resources.scores
        best: Indices = (totals == totals[totals.argmax()]).nonzero()[0]
        return best

    def _sort_nodes(self) -> None:
        filters, scorers = self._rules
        counted_pods = [counted for group in self._rules for rule in group for counted in rule.counted_pods]
        static = [raw for _, _, raw, _ in self._normalized]
        if any(raw.min() < 0 for raw in static):
            raise TooVaried
        self._classes = classes = NodeClasses(self._cluster, counted_pods, self._resources.fits, static)
        self._filters = [(rule, [classes.counts[counted] for counted in rule.counted_pods]) for rule in filters]
        self._scorers = [(rule, [classes.counts[counted] for counted in rule.counted_pods]) for rule in scorers]


@dataclass(slots=True)
class _Known:
    """What is kept for one shape."""

    rules_of: dict[Hashable, tuple[tuple[int, int], "_Entry"]] = field(default_factory=dict)
    """By a pod's controller and labels: the versions of the terms and other objects, and the entry for its rules."""
    entries: dict[Rules, "_Entry"] = field(default_factory=dict)


@dataclass(slots=True)
class _Entry:
    rules: Rules | None
    """None if these pods need a full cycle."""
    uses: int = 0
    ranking: Ranking | None = None


class Reuse:
    """The Rankings. One is made only for a workload with many replicas, or when a shape and rules come again.

    Invariant: all are dropped when a node changes, or when they take too much memory. A shape's go with the shape.
    """

    def __init__(self, cluster: Cluster, max_bytes: int) -> None:
        self._cluster, self._max_bytes = cluster, max_bytes
        self._known: WeakKeyDictionary[Shape, _Known] = WeakKeyDictionary()
        self._node_version = -1
        self._bytes = 0
        self.hits = 0
        """How many times `best` has had an answer."""

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Use full cycles. They cost less where a node changes every few pods, so that no Ranking is used twice."""
        max_bytes, self._max_bytes = self._max_bytes, 0
        try:
            yield
        finally:
            self._max_bytes = max_bytes

    def best(self, profile: Profile, pod: PodRecord, among: Mask | None = None) -> Indices | None:
        """Return the nodes that tie for a pod's highest score, or None if it takes a full cycle to say."""
        cluster = self._cluster
        if pod.volumes or pod.nominated_node or cluster.nominated or pod.pod.spec.node_name or not self._max_bytes:
            return None
        if self._node_version != cluster.nodes.node_changes.version or self._bytes > self._max_bytes:
            self._known.clear()
            self._node_version, self._bytes = cluster.nodes.node_changes.version, 0
        entry = self._entry(profile, pod)
        if entry is None or entry.rules is None:
            return None
        try:
            if entry.ranking is None:
                entry.uses += 1
                if entry.uses < 2:
                    return None
                self._bytes += max(cluster.nodes.size * _BYTES_PER_NODE, _LEAST_BYTES)
                entry.ranking = Ranking(cluster, profile, pod, entry.rules)
            best = entry.ranking.best(pod, among)
        except TooVaried:
            entry.rules = entry.ranking = None
            return None
        self.hits += best is not None
        return best

    def _entry(self, profile: Profile, pod: PodRecord) -> _Entry | None:
        cluster = self._cluster
        known = self._known.get(pod.shape)
        if known is None:
            required = pod.shape.node_rules.required
            if required and any(term.match_fields for term in required.node_selector_terms):
                return None  # It names its node, as a DaemonSet's pod does, so its replicas have other shapes.
            known = self._known[pod.shape] = _Known()
            if cluster.pod_index.count_alike(pod) < _MANY_REPLICAS:
                return None
        key, versions = (
            (pod.pod.controller, *pod.labels.items()),
            (cluster.pod_index.term_version, cluster.listers.version_without_budgets),
        )
        last = known.rules_of.get(key)
        if last and last[0] == versions:
            return last[1]
        if len(pod.labels) > _MANY_LABELS:
            return None
        entry = _Entry(None)
        with suppress(TooVaried):
            if _is_covered(cluster, profile, pod):
                found = rules_for(cluster, profile, pod)
                # The pod that brought the shape is taken to have had these rules too.
                entry = known.entries.setdefault(found, _Entry(found, uses=int(not known.entries)))
        known.rules_of[key] = versions, entry
        self._bytes += _LEAST_BYTES // 4 if entry.uses == 0 or not last else 0
        return entry


def _is_covered(cluster: Cluster, profile: Profile, pod: PodRecord) -> bool:
    """Whether `ResourceResults` and the rules account for all that the profile's plugins would say about a pod."""
    shape, weights = pod.shape, [weight for _, _, weight in profile.scorers]
    if shape.spec.resource_claims or cluster.device_resources(shape):
        return False
    if shape.is_large or shape.selector_cost > FREE_SELECTOR_COST or not cluster.nodes:
        return False
    if min(weights, default=0) < 0 or sum(weights) * MAX_SCORE >= 2**31:
        return False
    for name, plugin in profile.pre_filters:
        # A PreFilter acts even if its Filter is disabled.
        state = plugin.pre_filter(cluster, pod) if name in NODE_ONLY else None
        if isinstance(state, Refusal) or (state is not None and name not in profile.filters):
            return False
    return _COVERED.issuperset(name for name, *_ in (*profile.pre_filters, *profile.scorers))
