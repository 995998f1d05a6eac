"""PodTopologySpread: keeps matching pods evenly spread over the values of a node label."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np
from msgspec.structs import replace

from berth.base.errors import InputError
from berth.engine.arrays import EVERY_SLOT, DomainCounts, Floats, Indices, Ints, Mask, Slots, sum_by_domain
from berth.engine.cluster import Cluster
from berth.engine.matching import NO_PODS, PodSelector
from berth.engine.nodes import NodeTable
from berth.engine.plugin import MAX_SCORE, Event, Finding, Plugin, PluginArgs, Refusal, Rejection, Trigger
from berth.engine.plugins.affinity_findings import lazily
from berth.engine.plugins.selector_limit import TOO_MANY_SELECTORS, has_too_many_selectors
from berth.engine.plugins.spread_findings import explain_skew
from berth.engine.removal import RemovalEffect
from berth.engine.shape import PodRecord
from berth.model.affinity import TopologySpreadConstraint
from berth.model.labels import HOSTNAME, ZONE
from berth.model.selectors import Requirement, equalities

HARD = "DoNotSchedule"
SOFT = "ScheduleAnyway"

_SYSTEM_DEFAULTS = (TopologySpreadConstraint(3, HOSTNAME, SOFT), TopologySpreadConstraint(5, ZONE, SOFT))
_REASON = "node(s) didn't match pod topology spread constraints"

_SAMPLE = 100

_Constraint = tuple[TopologySpreadConstraint, PodSelector]


class SpreadArgs(PluginArgs, frozen=True):
    default_constraints: tuple[TopologySpreadConstraint, ...] = ()
    defaulting_type: Literal["System", "List"] = "System"


@dataclass(slots=True)
class HardConstraint:
    """One DoNotSchedule constraint in one cycle."""

    rule: TopologySpreadConstraint
    selector: PodSelector
    counted_nodes: Mask
    """The nodes whose pods count."""
    domains: Indices
    """For each domain, the slot of one of those nodes in it."""
    counts: DomainCounts
    counts_itself: bool

    def global_minimum(self) -> float:
        """Return the fewest matching pods in any domain, or 0 if there are fewer domains than `minDomains`."""
        if len(self.domains) < (self.rule.min_domains or 1):
            return 0
        return float(self.counts.at(self.domains).min())


@dataclass(slots=True)
class _Soft:
    """The ScheduleAnyway constraints in one cycle."""

    constraints: list[_Constraint]
    eligible: Mask | None
    """The nodes that have every topology key. It is None for the system's default constraints, which need no key."""
    scored: Mask | None
    """The same mask for only the feasible slots, or None if all of them are eligible."""


class PodTopologySpread(Plugin):
    Args = SpreadArgs

    def __init__(self, args: SpreadArgs) -> None:
        self._system_defaults = args.defaulting_type == "System"
        self._defaults = _SYSTEM_DEFAULTS if self._system_defaults else args.default_constraints
        if self._system_defaults and args.default_constraints:
            raise InputError("must be List when defaultConstraints are given", field="defaultingType")
        for position, rule in enumerate(args.default_constraints):
            if rule.max_skew < 1 or not rule.topology_key or rule.when_unsatisfiable not in (HARD, SOFT):
                problem = f"needs a maxSkew of 1 or more, a topologyKey, and whenUnsatisfiable {HARD} or {SOFT}"
                raise InputError(problem, field=f"defaultConstraints[{position}]")
            if rule.label_selector is not None:
                raise InputError("must not be set", field=f"defaultConstraints[{position}].labelSelector")

    def pre_filter(self, cluster: Cluster, pod: PodRecord) -> list[HardConstraint] | Refusal | None:
        if pod.shape.spec.topology_spread_constraints and has_too_many_selectors(cluster, pod):
            return TOO_MANY_SELECTORS
        constraints = self._constraints(cluster, pod, HARD)
        if not constraints:
            return None
        nodes = cluster.nodes
        keys = frozenset(rule.topology_key for rule, _ in constraints)
        state = []
        for rule, selector in constraints:
            cache_key = ("spread", rule.topology_key, keys, _inclusion(rule, pod))
            counted_nodes, domains = nodes.cached(cache_key, partial(_counted_nodes, nodes, rule, pod, keys))
            counts = DomainCounts(nodes.label(rule.topology_key), _count(cluster, selector) * counted_nodes)
            state.append(
                HardConstraint(
                    rule, selector, counted_nodes, domains, counts, selector.matches(pod.namespace, pod.labels)
                )
            )
        return state

    def filter(
        self, cluster: Cluster, pod: PodRecord, state: list[HardConstraint], slots: Slots
    ) -> Iterable[Rejection]:
        for hard in state:
            has_key = cluster.nodes.has_label(hard.rule.topology_key)[slots]
            yield Rejection(~has_key, f"{_REASON} (missing required label)", True, partial(_explain_label, hard))
            global_minimum = hard.global_minimum()
            too_skewed = hard.counts.at(slots) > global_minimum + hard.rule.max_skew - hard.counts_itself
            yield Rejection(too_skewed & has_key, _REASON, explain=lazily(explain_skew, cluster, pod, hard))

    def concerns(self, pod: PodRecord, state: list[HardConstraint], other: PodRecord) -> bool:
        return any(hard.selector.matches(other.namespace, other.labels) for hard in state)

    def add_pod(self, pod: PodRecord, state: list[HardConstraint], other: PodRecord, slot: int) -> None:
        _recount(state, other, slot, 1)

    def remove_pod(self, pod: PodRecord, state: list[HardConstraint], other: PodRecord, slot: int) -> None:
        _recount(state, other, slot, -1)

    def removal_effect(self, cluster: Cluster, pod: PodRecord, state: list[HardConstraint]) -> RemovalEffect:
        """Removing a node's pods never adds to its domain's skew, so it matters only where the skew is too high."""
        nodes, inputs = np.zeros_like(cluster.nodes.alive), []
        for hard in state:
            removable = cluster.pod_index.count(replace(hard.selector, counts_terminating=True)).per_node
            excess = hard.counts.at(EVERY_SLOT) + hard.counts_itself - hard.global_minimum() - hard.rule.max_skew
            nodes |= (excess > 0) & (removable > 0)
            inputs.append(excess.clip(0, removable + 1))
        return RemovalEffect(nodes, inputs, tuple((hard.selector, hard.counts_itself) for hard in state))

    def pre_score(self, cluster: Cluster, pod: PodRecord, slots: Slots) -> _Soft | None:
        constraints = self._constraints(cluster, pod, SOFT)
        if not constraints:
            return None
        if self._system_defaults and not pod.shape.spec.topology_spread_constraints:
            return _Soft(constraints, None, None)
        eligible = _with_keys(cluster.nodes, frozenset(rule.topology_key for rule, _ in constraints))
        scored = eligible[slots]
        return _Soft(constraints, eligible, None if scored.all() else scored)

    def score(self, cluster: Cluster, pod: PodRecord, state: _Soft, slots: Indices) -> Ints:
        parts = (_constraint_scores(cluster, pod, state, *constraint, slots) for constraint in state.constraints)
        total = next(parts)
        for part in parts:
            total += part
        total += 0.5
        return total[slots].astype(np.int64)

    def normalize_score(self, state: _Soft, scores: Ints) -> Ints | int:
        counted = scores if state.scored is None else scores[state.scored]
        if not counted.size:
            return 0
        low, high = int(counted.min()), int(counted.max())
        result = (high + low - scores) * MAX_SCORE // high if high else MAX_SCORE
        return result if state.scored is None else result * state.scored

    def retry_on(self, pod: PodRecord, state: list[HardConstraint] | Refusal) -> Iterable[Trigger]:
        if isinstance(state, Refusal):
            return
        yield from (Trigger(Event.NODE_ADDED), Trigger(Event.NODE_REMOVED))
        if not pod.shape.spec.topology_spread_constraints:
            yield Trigger(Event.SIBLINGS_CHANGED, pod.namespace)
        rules = pod.shape.node_rules
        terms = rules.required.node_selector_terms if rules.required else ()
        for requirement in (*rules.selector, *(expression for term in terms for expression in term.match_expressions)):
            yield Trigger(Event.NODE_RELABELLED, requirement.key)
        for hard in state:
            yield from (Trigger(Event.POD_ADDED, hard.selector), Trigger(Event.POD_REMOVED, hard.selector))
            yield Trigger(Event.NODE_RELABELLED, hard.rule.topology_key)
            if hard.rule.node_taints_policy == "Honor":
                yield Trigger(Event.NODE_TAINTS_CHANGED)

    def _constraints(self, cluster: Cluster, pod: PodRecord, action: str) -> list[_Constraint]:
        own = pod.shape.spec.topology_spread_constraints
        rules = [rule for rule in own or self._defaults if rule.when_unsatisfiable == action]
        if own or not rules:
            return [(rule, _selector(rule, pod)) for rule in rules]
        default_selector = cluster.listers.default_selector(pod)
        return [(rule, default_selector) for rule in rules] if default_selector.requirements else []


def _selector(rule: TopologySpreadConstraint, pod: PodRecord) -> PodSelector:
    if rule.label_selector is None:
        return NO_PODS
    inherited = equalities({key: pod.labels[key] for key in rule.match_label_keys if key in pod.labels})
    requirements = tuple(sorted({*rule.label_selector.requirements, *inherited}))
    return PodSelector(frozenset((pod.namespace,)), requirements, counts_terminating=False)


def _count(cluster: Cluster, selector: PodSelector) -> Ints:
    # `countPodsMatchSelector` in podtopologyspread/common.go counts no pods for an empty selector.
    return cluster.pod_index.count(selector).per_node if selector.requirements else cluster.nodes.zeros


def _recount(state: list[HardConstraint], other: PodRecord, slot: int, delta: int) -> None:
    # Unlike `_count`, this counts terminating pods, and every pod for an empty selector.
    # So does `updateWithPod` in podtopologyspread/filtering.go.
    for hard in state:
        if hard.counted_nodes[slot] and hard.selector.matches(other.namespace, other.labels):
            hard.counts.add(slot, delta)


def _with_keys(nodes: NodeTable, keys: frozenset[str]) -> Mask:
    return nodes.cached(("keys", keys), lambda: nodes.matching_labels(Requirement(key, "Exists") for key in keys))


def _inclusion(rule: TopologySpreadConstraint, pod: PodRecord) -> object:
    """Return everything that `included_nodes` depends on, for use in a cache key."""
    return (
        rule.node_affinity_policy == "Honor" and pod.shape.node_rules,
        rule.node_taints_policy == "Honor" and pod.shape.tolerations,
    )


def included_nodes(nodes: NodeTable, rule: TopologySpreadConstraint, pod: PodRecord, among: Mask | None) -> Mask | None:
    """Narrow `among` by the constraint's `nodeAffinityPolicy` and `nodeTaintsPolicy`. None means all nodes."""
    masks = [] if among is None else [among]
    if rule.node_affinity_policy == "Honor" and pod.shape.node_rules:
        masks.append(nodes.selected_by(pod.shape.node_rules))
    if rule.node_taints_policy == "Honor":
        tainted = nodes.with_untolerated_taints(pod.shape.tolerations)
        if tainted is not None:
            masks.append(~tainted)
    return np.logical_and.reduce(masks) if masks else None


def _counted_nodes(
    nodes: NodeTable, rule: TopologySpreadConstraint, pod: PodRecord, keys: frozenset[str]
) -> tuple[Mask, Indices]:
    counted_nodes = included_nodes(nodes, rule, pod, _with_keys(nodes, keys))
    assert counted_nodes is not None
    column, slots = nodes.label(rule.topology_key), counted_nodes.nonzero()[0]
    one_of_each = np.full(len(column.values), -1)
    one_of_each[column.codes[slots]] = slots
    return counted_nodes, one_of_each[one_of_each >= 0]


def _constraint_scores(
    cluster: Cluster,
    pod: PodRecord,
    state: _Soft,
    rule: TopologySpreadConstraint,
    selector: PodSelector,
    slots: Indices,
) -> Floats:
    """Return what one constraint adds to each slot's raw score, which is 0 on a node without its topology key.

    `slots` are the feasible nodes.
    """
    nodes, key, counts = cluster.nodes, rule.topology_key, _count(cluster, selector)
    if key == HOSTNAME:
        size = len(slots) if state.scored is None else np.count_nonzero(state.scored)
        scores = counts.astype(np.float64)
        scores *= math.log(size + 2)
        scores += rule.max_skew - 1
        return scores if _on_every_node(nodes, key) else scores * nodes.has_label(key)
    column = nodes.label(key)
    included = included_nodes(nodes, rule, pod, state.eligible)
    per_node = counts if included is None else counts * included
    by_domain = sum_by_domain(column, per_node)
    feasible = _domains_among(nodes, key, slots if state.scored is None else slots[state.scored])
    if empty := column.code(""):
        # `initPreScoreState` in podtopologyspread/scoring.go treats a missing label as the empty value.
        by_domain[empty] += per_node[column.codes == 0].sum()
        feasible[empty] |= feasible[0]
        feasible[0] = False
    table = by_domain * math.log(np.count_nonzero(feasible) + 2) + (rule.max_skew - 1)
    table[0] = 0
    return table.take(column.codes)


def _domains_among(nodes: NodeTable, key: str, slots: Indices) -> Mask:
    """Return a mask, by code, of the label's values that these nodes have."""
    column = nodes.label(key)
    found = np.zeros(len(column.values), np.bool_)
    # There are usually few zones, so a sample of the nodes often finds them all.
    found[column.codes[slots[:: len(slots) // _SAMPLE + 1]]] = True
    if not _on_every_node(nodes, key) or np.count_nonzero(found) < column.distinct:
        found[column.codes[slots]] = True
    return found


def _on_every_node(nodes: NodeTable, key: str) -> bool:
    return nodes.count_with_label(key) == len(nodes)


def _explain_label(hard: HardConstraint, slot: int) -> Iterable[Finding]:
    yield Finding(f"spread needs the label {hard.rule.topology_key}", "no such label")
