"""Selects preemption's victims on many nodes at once, where pods stand in the way only by their requests.

`preemption.py` does the same pod by pod on any other node. Both follow `SelectVictimsOnNode` in
defaultpreemption/default_preemption.go.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from itertools import compress

import numpy as np

from berth.engine.arrays import Indices, Ints, Mask
from berth.engine.cluster import Cluster
from berth.engine.decision import Preemption
from berth.engine.removal import DryRuns
from berth.engine.shape import PodRecord
from berth.model.pod import Pod
from berth.model.policy import PodDisruptionBudget

_NOT_STARTED = "~"
"""The start time of a pod that has none. It sorts last, since `GetPodStartTime` in util/utils.go uses the time now."""

_MOST_PODS = 256
_MOST_REQUESTED = 2**58
"""A node whose pods of lower priority are more, or request more, than these is too big for a row of int64."""

_CACHED_REQUESTS = 8
_STALE = -1


def rank(pod: Pod) -> tuple[int, str, str, str]:
    """Return a sort key that puts the most important pod first."""
    meta = pod.metadata
    return -(pod.spec.priority or 0), pod.status.start_time or _NOT_STARTED, meta.namespace, meta.name


def harm(candidate: Preemption) -> tuple[int, int, int, int]:
    """Return what `pickOneNodeForPreemption` in framework/preemption/preemption.go compares, before start times."""
    priorities = [_as_int32(victim.priority) for victim in candidate.victims]
    return candidate.budget_violations, max(priorities), sum(priorities) + 2**31 * len(priorities), len(priorities)


def protecting_budgets(cluster: Cluster, pod: PodRecord) -> list[PodDisruptionBudget]:
    """Return the PodDisruptionBudgets that preempting a pod would count against.

    As in `filterPodsWithPDBViolation` in defaultpreemption/default_preemption.go, a pod without labels has none, and a
    budget with an empty selector matches no pod.
    """
    if not pod.labels:
        return []
    return [
        budget
        for budget in cluster.listers.budgets_for(pod)
        if budget.spec.selector
        and (budget.spec.selector.match_labels or budget.spec.selector.match_expressions)
        and pod.pod.name not in budget.status.disrupted_pods
    ]


def reprieve_order(cluster: Cluster, pods: Iterable[PodRecord]) -> tuple[list[PodRecord], int, Counter[str]]:
    """Sort one node's pods into the order in which they are put back.

    Those whose eviction would violate a PodDisruptionBudget come first. Also return how many those are, and the
    number of pods under each budget.
    """
    ranked = sorted(pods, key=lambda pod: rank(pod.pod))
    spent: Counter[str] = Counter()
    violating: dict[PodRecord, None] = {}
    for pod in ranked if cluster.listers.all(PodDisruptionBudget) else ():
        for budget in protecting_budgets(cluster, pod):
            spent[budget.key] += 1
            if spent[budget.key] > budget.status.disruptions_allowed:
                violating[pod] = None
    return [*violating, *(pod for pod in ranked if pod not in violating)], len(violating), spent


class LowerPods:
    """Each node's pods of at most one priority, as a row in the order of reprieve. Rows are padded with empty pods.

    Invariant: once `catch_up` has returned True and `refresh` has been given a slot, its row is up to date with the
    node's pods and with the budgets. `row_versions` changes whenever a row is built again.
    """

    def __init__(self, cluster: Cluster, priority: int, resources: tuple[str, ...]) -> None:
        self._cluster, self._priority, self._resources = cluster, priority, resources
        size = cluster.nodes.size
        self.pods: list[list[PodRecord]] = [[]] * size
        self.requests = np.zeros((size, 0, len(resources)), np.int64)
        self.priorities = np.zeros((size, 0), np.int64)
        self.violating = np.zeros(size, np.intp)
        """How many pods at the start of each row are over their budget."""
        self.totals = np.zeros((len(resources), size), np.int64)
        self.too_big = np.zeros(size, np.bool_)
        """The nodes that have only `pods` filled in."""
        self.row_versions = np.zeros(size, np.int64)
        self._builds = 0
        self._pod_versions = np.full(size, _STALE)
        self._budget_version = cluster.listers.changes[PodDisruptionBudget].version
        self._budgets = {budget.key: budget for budget in cluster.listers.all(PodDisruptionBudget)}
        self._under_budget: dict[str, dict[int, int]] = {}
        """For each budget, how many of its pods a row had, by slot."""
        self._victims: dict[tuple[int, ...], Victims] = {}
        self._dry_runs = DryRuns(0)
        self._question: Hashable = None
        self._answers = np.zeros(size, np.bool_)
        self._answered = np.full(size, _STALE)

    def catch_up(self) -> bool:
        listers = self._cluster.listers
        log = listers.changes[PodDisruptionBudget]
        changed, self._budget_version = log.since(self._budget_version), log.version
        if changed is None or len(self.pods) != self._cluster.nodes.size:
            return False
        for key in changed:
            old, new = self._budgets.get(key), listers.get(PodDisruptionBudget, key)
            if old is None or new is None or old.spec.selector != new.spec.selector:
                return False
            self._budgets[key] = new
            self._budget_changed(old, new)
        return True

    def refresh(self, slots: Indices) -> None:
        """Bring these rows up to date."""
        versions = self._cluster.nodes.pod_changes.versions
        stale = slots[self._pod_versions[slots] != versions[slots]]
        for slot in stale.tolist():
            self._build(slot)
        self._builds += 1
        self.row_versions[stale], self._pod_versions[stale] = self._builds, versions[stale]

    def victims_of(self, requests: tuple[int, ...]) -> "Victims":
        """Return the victims that were selected for earlier preemptors with these requests."""
        if requests not in self._victims:
            if len(self._victims) >= _CACHED_REQUESTS:
                del self._victims[next(iter(self._victims))]
            self._victims[requests] = Victims(self)
        return self._victims[requests]

    def dry_runs_of(self, question: Hashable, inputs: int) -> DryRuns:
        """Return the dry runs of the last preemptors, if they had the same `question`."""
        if question != self._dry_runs.question:
            self._dry_runs = DryRuns(len(self.pods), question, inputs)
        return self._dry_runs

    def any_pod(self, slots: Indices, test: Callable[[PodRecord], bool], question: Hashable) -> Mask:
        """Return the rows in which a pod passes a test. Answers are kept while `question` is the same, and not None."""
        if question is None or question != self._question:
            self._question = question
            self._answered.fill(_STALE)
        stale = slots[self._answered[slots] != self.row_versions[slots]]
        self._answers[stale] = [any(map(test, self.pods[slot])) for slot in stale.tolist()]
        self._answered[stale] = self.row_versions[stale]
        return self._answers[slots]

    def _budget_changed(self, old: PodDisruptionBudget, new: PodDisruptionBudget) -> None:
        allowed = old.status.disruptions_allowed, new.status.disruptions_allowed
        if old.status.disrupted_pods != new.status.disrupted_pods:
            for name in {*old.status.disrupted_pods, *new.status.disrupted_pods}:
                if (pod := self._cluster.pods.get(f"{new.namespace}/{name}")) and pod.slot >= 0:
                    self._pod_versions[pod.slot] = _STALE
        if allowed[0] != allowed[1] and min(allowed) < _MOST_PODS:
            rows = self._under_budget.get(new.key, {})
            self._pod_versions[[slot for slot, pods in rows.items() if pods > min(allowed)]] = _STALE

    def _build(self, slot: int) -> None:
        cluster = self._cluster
        lower = (pod for pod in cluster.pods_on(cluster.nodes[slot].name) if pod.shape.priority <= self._priority)
        pods, self.violating[slot], spent = reprieve_order(cluster, lower)
        self.pods[slot] = pods
        for key, count in spent.items():
            self._under_budget.setdefault(key, {})[slot] = count
        requests = [[pod.shape.footprint.get(resource, 0) for pod in pods] for resource in self._resources]
        totals = [sum(amounts) for amounts in requests]
        self.too_big[slot] = len(pods) > _MOST_PODS or max(totals) > _MOST_REQUESTED
        if self.too_big[slot]:
            return
        if (missing := len(pods) - self.priorities.shape[1]) > 0:
            more = missing + -len(pods) % 8
            self.requests = np.pad(self.requests, ((0, 0), (0, more), (0, 0)))
            self.priorities = np.pad(self.priorities, ((0, 0), (0, more)))
        self.requests[slot, len(pods) :] = 0
        self.requests[slot, : len(pods)].T[:] = requests
        self.priorities[slot, : len(pods)] = [_as_int32(pod.shape.priority) for pod in pods]
        self.totals[:, slot] = totals


class Victims:
    """The victims on each node, for preemptors with the same requests.

    Invariant: a node's entries are those for the row of `lower` and the spare resources that `select` was last given
    for it. They are worked out again only if one of those two differs.
    """

    def __init__(self, lower: LowerPods) -> None:
        self._lower = lower
        size = len(lower.pods)
        self.harm = np.zeros((size, 4), np.int64)
        """For each node, what `harm` would return. The last entry is the number of victims."""
        self.started = np.full(size, "", object)
        """For each node, the start time of its most important victim."""
        self._chosen = np.zeros((size, _MOST_PODS // 8), np.uint8)
        """For each node, one bit for each pod of its row."""
        self._row_versions = np.full(size, _STALE)
        self._spare = np.zeros_like(lower.totals)

    def select(self, slots: Indices, spare: Ints) -> None:
        """Select victims. `spare` has what each node would have left with the preemptor and no lower pod: 0 or more."""
        lower = self._lower
        stale = self._row_versions[slots] != lower.row_versions[slots]
        stale |= (self._spare.take(slots, axis=1) != spare).any(axis=0)
        if not stale.any():
            return
        slots, spare = slots[stale], spare[:, stale]
        self._row_versions[slots], self._spare[:, slots] = lower.row_versions[slots], spare
        chosen = _cannot_be_reprieved(lower.requests[slots], spare)
        bits = np.packbits(chosen, axis=1)
        self._chosen[slots, : bits.shape[1]] = bits
        priorities, count = lower.priorities[slots], chosen.sum(axis=1)
        violations = (chosen & (np.arange(chosen.shape[1]) < lower.violating[slots, None])).sum(axis=1)
        highest = priorities.max(axis=1, where=chosen, initial=-(2**31))
        self.harm[slots] = np.stack(
            (violations, highest, priorities.sum(axis=1, where=chosen) + 2**31 * count, count), 1
        )
        # A row is in order of importance, unless some of its pods are over their budget.
        for slot, first, mixed in zip(slots.tolist(), chosen.argmax(axis=1).tolist(), violations.tolist(), strict=True):
            self.started[slot] = rank(self.on(slot)[0] if mixed else lower.pods[slot][first].pod)[1]

    def on(self, slot: int) -> tuple[Pod, ...]:
        """Return the victims on one node, the most important first."""
        pods = compress(self._lower.pods[slot], np.unpackbits(self._chosen[slot]).tolist())
        return tuple(sorted((pod.pod for pod in pods), key=rank))


def _as_int32(priority: int) -> int:
    """The API server accepts no other priority, but a file may have one."""
    return priority if -(2**31) <= priority < 2**31 else (2**31 - 1 if priority > 0 else -(2**31))


def _cannot_be_reprieved(requests: Ints, spare: Ints) -> Mask:
    """Put back the first pod of every row, then the second and so on, and return those that did not fit."""
    by_position = np.ascontiguousarray(requests.transpose(1, 2, 0))
    fits = np.ones((len(by_position), len(requests)), np.bool_)
    # The pods before the first one that fails to fit on some node need no turns of their own.
    left = spare - by_position.cumsum(axis=0)
    first = int(np.count_nonzero(left.min(axis=(1, 2)) >= 0))
    spare = left[first - 1] if first else spare
    for position in range(first, len(by_position)):
        fits[position] = (by_position[position] <= spare).all(axis=0)
        spare = spare - by_position[position] * fits[position]
    return ~fits.T
