"""InterPodAffinity: the pod's own affinity and anti-affinity terms, and the placed pods' terms that match it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial, reduce
from typing import Annotated

import numpy as np
from msgspec import Meta

from berth.engine.arrays import EVERY_SLOT, DomainCounts, Floats, Ints, Mask, Slots
from berth.engine.cluster import Cluster
from berth.engine.matching import PodSelector, intersection
from berth.engine.plugin import MAX_SCORE, Event, Plugin, PluginArgs, Refusal, Rejection, Trigger
from berth.engine.plugins.affinity_findings import (
    explain_affinity,
    explain_anti_affinity,
    explain_existing_anti_affinity,
    lazily,
)
from berth.engine.plugins.selector_limit import TOO_MANY_SELECTORS, has_too_many_selectors
from berth.engine.removal import RemovalEffect
from berth.engine.shape import PodRecord
from berth.engine.terms import Term, TermKind
from berth.model.policy import Namespace
from berth.model.selectors import all_hold

_AFFINITY = "node(s) didn't match pod affinity rules"
_ANTI_AFFINITY = "node(s) didn't match pod anti-affinity rules"
_EXISTING_ANTI_AFFINITY = "node(s) didn't satisfy existing pods anti-affinity rules"


class InterPodAffinityArgs(PluginArgs, frozen=True):
    hard_pod_affinity_weight: Annotated[int, Meta(ge=0, le=100)] = 1
    ignore_preferred_terms_of_existing_pods: bool = False


@dataclass(slots=True)
class _RequiredTerm:
    """One of the pod's required terms."""

    term: Term
    selector: PodSelector
    counts: DomainCounts


@dataclass(slots=True)
class _ExistingTerms:
    """The other pods' required anti-affinity terms that match the pod and have one topology key."""

    terms: set[Term]
    """Each is widened, so some of the pods that have it may not object to this pod."""
    counts: DomainCounts


@dataclass(slots=True)
class _State:
    cluster: Cluster
    affinity_selector: PodSelector | None
    """Selects the pods that match all of the required affinity terms. Only those count for any of the terms, as in
    `podMatchesAllAffinityTerms` in interpodaffinity/filtering.go.
    """
    affinity: list[_RequiredTerm]
    anti_affinity: list[_RequiredTerm]
    existing_anti_affinity: dict[str, _ExistingTerms]
    """By topology key."""


class InterPodAffinity(Plugin):
    Args = InterPodAffinityArgs

    def pre_filter(self, cluster: Cluster, pod: PodRecord) -> _State | Refusal | None:
        nodes, pod_index = cluster.nodes, cluster.pod_index
        if pod.shape.terms and has_too_many_selectors(cluster, pod):
            return TOO_MANY_SELECTORS
        existing = _existing_anti_affinity(cluster, pod)
        required = [(term, resolve(cluster, term)) for term in pod.shape.terms if term.kind is not TermKind.PREFERRED]
        if not required and not any(group.counts.any() for group in existing.values()):
            return None
        wanted = [selector for term, selector in required if term.kind is TermKind.AFFINITY]
        state = _State(cluster, intersection(wanted) if wanted else None, [], [], existing)
        matching_all = pod_index.count(state.affinity_selector).per_node if state.affinity_selector else nodes.zeros
        for term, selector in required:
            if term.kind is TermKind.AFFINITY:
                terms, per_node = state.affinity, matching_all
            else:
                terms, per_node = state.anti_affinity, pod_index.count(selector).per_node
            terms.append(_RequiredTerm(term, selector, DomainCounts(nodes.label(term.topology_key), per_node)))
        return state

    def filter(self, cluster: Cluster, pod: PodRecord, state: _State, slots: Slots) -> Iterable[Rejection]:
        if state.affinity:
            first = _is_first_pod(pod, state)

            def unmatched(own: _RequiredTerm) -> Mask:
                return ~cluster.nodes.has_label(own.term.topology_key)[slots] if first else own.counts.at(slots) <= 0

            explain = lazily(explain_affinity, cluster, [(own.term, own.selector) for own in state.affinity], first)
            yield Rejection(reduce(np.logical_or, map(unmatched, state.affinity)), _AFFINITY, True, explain)
        for own in state.anti_affinity:
            explain = lazily(explain_anti_affinity, cluster, own.term, own.selector)
            yield Rejection(own.counts.at(slots) > 0, _ANTI_AFFINITY, explain=explain)
        for key in sorted(state.existing_anti_affinity):
            group = state.existing_anti_affinity[key]
            explain = lazily(explain_existing_anti_affinity, cluster, pod, group.terms)
            yield Rejection(group.counts.at(slots) > 0, _EXISTING_ANTI_AFFINITY, explain=explain)

    def concerns(self, pod: PodRecord, state: _State, other: PodRecord) -> bool:
        return any(True for _ in _counts_of(pod, state, other))

    def add_pod(self, pod: PodRecord, state: _State, other: PodRecord, slot: int) -> None:
        for counts in _counts_of(pod, state, other):
            counts.add(slot, 1)

    def remove_pod(self, pod: PodRecord, state: _State, other: PodRecord, slot: int) -> None:
        for counts in _counts_of(pod, state, other):
            counts.add(slot, -1)

    def removal_effect(self, cluster: Cluster, pod: PodRecord, state: _State) -> RemovalEffect:
        """What a dry run takes from other nodes is whether they have counted pods, in the node's domain or outside."""
        index, by_key = cluster.pod_index, _anti_affinity_terms(cluster, pod)
        nodes, inputs = np.zeros_like(cluster.nodes.alive), []
        own_terms = [(own.counts, index.count(own.selector).per_node) for own in state.anti_affinity]
        existing = [(state.existing_anti_affinity[key].counts, index.sum_terms(terms)) for key, terms in by_key.items()]
        for counted in (own_terms, existing):
            on_other_nodes = np.zeros_like(nodes)
            for counts, per_node in counted:
                nodes |= per_node > 0
                on_other_nodes |= counts.at(EVERY_SLOT) > per_node
            inputs.append(on_other_nodes)
        wanted = state.affinity_selector
        per_node = index.count(wanted).per_node if wanted else cluster.nodes.zeros
        for own in state.affinity:
            in_domain = own.counts.at(EVERY_SLOT)
            nodes |= (per_node > 0) & (in_domain <= per_node)
            inputs += [in_domain > per_node, in_domain < own.counts.total()]
        selectors = tuple(own.selector for own in state.affinity + state.anti_affinity)
        matching = frozenset(item for terms in by_key.values() for item in terms.items())
        return RemovalEffect(nodes, inputs, (selectors, matching, wanted and wanted.matches(pod.namespace, pod.labels)))

    def pre_score(self, cluster: Cluster, pod: PodRecord, slots: Slots) -> list[DomainCounts] | None:
        preferences = [term for term in pod.shape.terms if term.kind is TermKind.PREFERRED]
        if self.args.ignore_preferred_terms_of_existing_pods and not preferences:
            return None
        existing: dict[str, dict[Term, int]] = {}
        for term, sign in terms_matching(cluster, pod).items():
            if weight := self.args.hard_pod_affinity_weight if term.kind is TermKind.AFFINITY else term.weight:
                existing.setdefault(term.topology_key, {})[term] = sign * weight
        weighted = {key: cluster.pod_index.sum_terms(weights) for key, weights in existing.items()}
        for term in preferences:
            if (counts := cluster.pod_index.count(resolve(cluster, term))).total:
                key, more = term.topology_key, counts.per_node.astype(np.int64) * term.weight
                weighted[key] = weighted[key] + more if key in weighted else more
        return [DomainCounts(cluster.nodes.label(key), per_node) for key, per_node in weighted.items()] or None

    def score(self, cluster: Cluster, pod: PodRecord, state: list[DomainCounts], slots: Slots) -> Floats:
        return np.asarray(reduce(np.add, (counts.at(slots) for counts in state)), np.float64)

    def normalize_score(self, state: list[DomainCounts], scores: Floats) -> Ints | int:
        low, high = scores.min(), scores.max()
        # `NormalizeScore` in interpodaffinity/scoring.go divides before it multiplies, which affects the rounding.
        return np.asarray(MAX_SCORE * ((scores - low) / (high - low))).astype(np.int64) if high > low else 0

    def retry_on(self, pod: PodRecord, state: _State | Refusal) -> Iterable[Trigger]:
        if isinstance(state, Refusal):
            return
        if state.affinity_selector:
            yield Trigger(Event.POD_ADDED, state.affinity_selector)
            if state.affinity_selector.matches(pod.namespace, pod.labels):
                # Once no other pod matches, the pod may be scheduled as the first of its group.
                yield Trigger(Event.POD_REMOVED, state.affinity_selector)
        for own in state.anti_affinity:
            yield Trigger(Event.POD_REMOVED, own.selector)
        for own in state.affinity + state.anti_affinity:
            yield Trigger(Event.NODE_RELABELLED, own.term.topology_key)
            if own.term.namespace_selector:
                yield Trigger(Event.NAMESPACE_RELABELLED)
        for key, group in state.existing_anti_affinity.items():
            yield Trigger(Event.NODE_RELABELLED, key)
            for term in group.terms:
                yield Trigger(Event.POD_REMOVED, (term, 0))
                if term.namespace_selector:
                    yield Trigger(Event.NAMESPACE_RELABELLED, pod.namespace)


def terms_matching(cluster: Cluster, pod: PodRecord) -> dict[Term, int]:
    """Return the placed pods' terms that match a pod. A term whose topology key no node has is left out."""
    terms = cluster.pod_index.terms_matching(pod, cluster.listers.namespace_labels(pod.namespace))
    return terms and {term: sign for term, sign in terms.items() if cluster.nodes.count_with_label(term.topology_key)}


def _anti_affinity_terms(cluster: Cluster, pod: PodRecord) -> dict[str, dict[Term, int]]:
    """Return the placed pods' required anti-affinity terms that match a pod, by topology key."""
    by_key: dict[str, dict[Term, int]] = {}
    for term, sign in terms_matching(cluster, pod).items():
        if term.kind is TermKind.ANTI_AFFINITY:
            by_key.setdefault(term.topology_key, {})[term] = sign
    return by_key


def _existing_anti_affinity(cluster: Cluster, pod: PodRecord) -> dict[str, _ExistingTerms]:
    existing = {}
    for key, terms in _anti_affinity_terms(cluster, pod).items():
        counts = DomainCounts(cluster.nodes.label(key), cluster.pod_index.sum_terms(terms))
        existing[key] = _ExistingTerms({term for term, sign in terms.items() if sign > 0}, counts)
    return existing


def resolve(cluster: Cluster, term: Term) -> PodSelector:
    """Return the selector of one of the pod's own terms, with its namespace selector resolved to names."""
    by_labels = term.namespace_selector
    # `podMatchesAllAffinityTerms` in interpodaffinity/filtering.go also tests the namespace selector against no labels.
    # So a selector that only excludes namespaces matches every namespace.
    if not by_labels or term.selector.namespaces is not None:
        return term.selector
    if cluster.features.namespace_selector_sees_no_labels and all_hold(by_labels, {}):
        return term.selector
    names = partial(cluster.listers.namespaces_matching, by_labels)
    selected = cluster.nodes.cached(("namespaces", by_labels, cluster.listers.versions[Namespace]), names)
    return PodSelector(selected | term.namespaces, term.selector.requirements)


def _is_first_pod(pod: PodRecord, state: _State) -> bool:
    """Whether the pod is the first of a group with affinity to itself, and so may be scheduled anyway.

    See `satisfyPodAffinity` in interpodaffinity/filtering.go.
    """
    return (
        state.affinity_selector is not None
        and not any(own.counts.any() for own in state.affinity)
        and state.affinity_selector.matches(pod.namespace, pod.labels)
    )


def _counts_of(pod: PodRecord, state: _State, other: PodRecord) -> Iterator[DomainCounts]:
    """Yield the counts that include another pod, once for each time that it is counted."""
    if state.affinity_selector and state.affinity_selector.matches(other.namespace, other.labels):
        yield from (own.counts for own in state.affinity)
    yield from (own.counts for own in state.anti_affinity if own.selector.matches(other.namespace, other.labels))
    nodes, listers = state.cluster.nodes, state.cluster.listers
    for term in other.shape.terms:
        if (
            term.kind is TermKind.ANTI_AFFINITY
            and nodes.count_with_label(term.topology_key)
            and term.selector.matches(pod.namespace, pod.labels)
            and term.covers(pod.namespace, listers.namespace_labels(pod.namespace))
        ):
            group = state.existing_anti_affinity.get(term.topology_key)
            if group is None:  # Only a nominated pod has a term with this key.
                counts = DomainCounts(nodes.label(term.topology_key), nodes.zeros)
                group = state.existing_anti_affinity[term.topology_key] = _ExistingTerms(set(), counts)
            group.terms.add(term.widened())
            yield group.counts
