"""DefaultPreemption: chooses a node, and the pods of lower priority to evict from it, so that a pod fits."""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import cast

import numpy as np

from berth.engine.arrays import Indices, Ints, Mask
from berth.engine.cluster import Cluster
from berth.engine.decision import Preemption
from berth.engine.dry_run import DryRun, FilterFailure
from berth.engine.filtering import Filtering
from berth.engine.registry import PreemptionArgs
from berth.engine.removal import DryRuns, KnowsRemovalEffect, RemovalEffect
from berth.engine.shape import PodRecord
from berth.engine.victims import LowerPods, Victims, harm, rank, reprieve_order
from berth.model.meta import find_condition
from berth.model.pod import Pod

_KNOW_REMOVAL_EFFECT = frozenset(("NodePorts", "PodTopologySpread", "InterPodAffinity"))
"""The plugins that have `removal_effect`. A user's subclass of one may filter otherwise, so they go by name."""


def ineligibility(cluster: Cluster, pod: PodRecord, resolvable: Mask) -> str | None:
    """Return why the pod may not preempt now, or None if it may.

    This is `PodEligibleToPreemptOthers` in defaultpreemption/default_preemption.go.
    """
    if pod.shape.spec.preemption_policy == "Never":
        return "not eligible due to preemptionPolicy=Never."
    slot = cluster.nodes.slot_of.get(pod.nominated_node)
    if slot is not None and resolvable[slot]:
        for other in cluster.pods_on(pod.nominated_node):
            if other.shape.priority < pod.shape.priority and _is_being_preempted(other.pod):
                return "not eligible due to a terminating pod on the nominated node."
    return None


class Search:
    """Looks for candidates in some slots, in order, until there are as many as kube-scheduler would collect.

    See `DryRunPreemption` in framework/preemption/preemption.go. A node gets a real dry run only if one of its pods
    matters by more than its requests. For all the others, `Victims` does the same with arrays. A dry run is not
    repeated for a like preemptor until something that it reads has changed.
    """

    def __init__(
        self, cluster: Cluster, pod: PodRecord, filtering: Filtering, slots: Indices, args: PreemptionArgs
    ) -> None:
        self._cluster, self._pod, self._filtering = cluster, pod, filtering
        self.reasons: Counter[str] = Counter()
        """Why the other nodes are not candidates. The counts are complete only if there is no candidate."""
        self.plugins: set[str] = set()
        """The plugins that still rejected a node after all its pods of lower priority were removed."""
        self._priorities = [priority for priority in cluster.pod_index.priorities if priority < pod.shape.priority]
        has_lower = np.zeros(len(slots), np.bool_)
        for priority in self._priorities:
            has_lower |= cluster.pod_index.count_holders(("priority", priority)).per_node[slots] > 0
        self.reasons["Preemption is not helpful for scheduling"] = len(cluster.nodes) - len(slots)
        self.reasons["No preemption victims found for incoming pod"] = len(slots) - int(np.count_nonzero(has_lower))
        self._results = np.empty(cluster.nodes.size, object)
        """By slot, the result of the node's dry run, if it needed one."""
        self._slots = slots[has_lower]
        self._harm = np.zeros((len(self._slots), 4), np.int64)
        """What `harm` gives for each of the slots. A node that is no candidate has no victims."""
        self._started = np.empty(len(self._slots), object)
        """The start time of each candidate's most important victim."""
        self._by_dry_run = np.zeros(len(self._slots), np.bool_)
        self._cannot_fit = np.zeros(len(self._slots), np.bool_)
        """The slots that fail even without their pods of lower priority, and have had no dry run."""
        wanted = max(len(slots) * args.min_candidate_nodes_percentage // 100, args.min_candidate_nodes_absolute, 1)
        examined = self._examine_until(wanted)
        self._count_reasons(examined)
        found = self._harm[:examined, -1].nonzero()[0]
        self._slots, self._harm, self._started = self._slots[found], self._harm[found], self._started[found]

    @cached_property
    def candidates(self) -> list[Preemption]:
        """The nodes on which preemption would let the pod fit."""
        return [self._candidate(slot) for slot in self._slots.tolist()]

    def best(self) -> Preemption | None:
        """Return what `pick_one_node` would for the candidates, without listing each one's victims."""
        if not len(self._slots):
            return None
        tied = np.ones(len(self._slots), np.bool_)
        for column in self._harm.T:
            tied &= column == column[tied].min()
        return self._candidate(int(self._slots[tied][self._started[tied].argmax()]))

    def _examine_until(self, wanted: int) -> int:
        """Examine the slots in batches, and return how many of them kube-scheduler would have examined."""
        done = found = 0
        while done < len(self._slots):
            # With enough candidates, but none within its budgets, the search often goes through all the slots.
            batch = slice(done, done + (max(wanted - found, done // 2) if found < wanted else 3 * done))
            self._examine(batch)
            done = min(batch.stop, len(self._slots))
            is_candidate = self._harm[:done, -1] > 0
            within_budgets = np.logical_or.accumulate(is_candidate & (self._harm[:done, 0] == 0))
            counts = is_candidate.cumsum()
            enough, found = within_budgets & (counts >= wanted), int(counts[-1])
            if enough[-1]:
                return int(enough.argmax()) + 1
        return done

    def _examine(self, batch: slice) -> None:
        slots, filtering = self._slots[batch], self._filtering
        harms, started = self._harm[batch], self._started[batch]
        by_dry_run = np.ones(len(slots), np.bool_)
        if filtering.requests:
            lower = self._lower
            lower.refresh(slots)
            by_dry_run = lower.too_big[slots] | filtering.needing_dry_run[slots]
            if filtering.pod_filters:
                affected = self._effect.nodes[slots]
                by_dry_run[affected] |= lower.any_pod(slots[affected], filtering.concerns, self._effect.key)
            spare = filtering.spare.take(slots, axis=1) + lower.totals.take(slots, axis=1)
            fits = (spare >= 0).all(axis=0) & ~filtering.rejected_by_others()[slots]
            self._cannot_fit[batch] = ~fits & ~by_dry_run
            fits &= ~by_dry_run
            fitting, victims = slots[fits], self._victims
            victims.select(fitting, spare.compress(fits, axis=1))
            harms[fits], started[fits] = victims.harm.take(fitting, axis=0), victims.started[fitting]
        if by_dry_run.any():
            slots = slots[by_dry_run]
            runs = self._dry_runs_on(slots)
            self._by_dry_run[batch], self._results[slots] = by_dry_run, runs.results[slots]
            harms[by_dry_run], started[by_dry_run] = runs.harm[slots], runs.started[slots]

    def _dry_runs_on(self, slots: Indices) -> DryRuns:
        """Return results that are up to date for these slots."""
        filtering = self._filtering
        if not filtering.requests or self._effect.key is None:
            return self._run_each(slots, DryRuns(self._cluster.nodes.size))
        inputs = self._inputs(slots)
        runs = self._lower.dry_runs_of(self._effect.key, len(inputs))
        # The inputs leave out what nominated pods do beyond their requests, and why the other filters reject a node.
        unusual = filtering.needing_dry_run | filtering.rejected_by_others(_KNOW_REMOVAL_EFFECT) | self._lower.too_big
        stale = slots[unusual[slots] | ~runs.known(slots, inputs)]
        self._run_each(stale, runs)
        self._lower.refresh(stale)  # A dry run moves pods, which counts as a change of the node.
        runs.stamp(stale, self._inputs(stale), ~unusual[stale])
        return runs

    def _inputs(self, slots: Indices) -> Ints:
        """Return all that can make the dry runs of like preemptors differ, with a column for each slot."""
        rows = self._lower.row_versions, *self._filtering.spare, *self._effect.inputs
        return np.array([row[slots] for row in rows], np.int64)

    def _run_each(self, slots: Indices, runs: DryRuns) -> DryRuns:
        for slot in slots.tolist():
            result = self._dry_run(slot)
            runs.results[slot], runs.harm[slot] = result, 0
            if isinstance(result, Preemption) and result.victims:
                runs.harm[slot], runs.started[slot] = harm(result), rank(result.victims[0])[1]
        return runs

    def _count_reasons(self, examined: int) -> None:
        slots, filtering = self._slots[:examined], self._filtering
        for result in self._results[slots[self._by_dry_run[:examined] & (self._harm[:examined, -1] == 0)]]:
            if isinstance(result, FilterFailure):
                self.reasons.update(result.reasons)
                self.plugins.add(result.plugin)
        if self._cannot_fit[:examined].any():
            cannot_fit = np.zeros_like(filtering.passing)
            cannot_fit[slots] = self._cannot_fit[:examined]
            diagnosis = filtering.diagnose_with(filtering.spare + self._lower.totals, cannot_fit)
            self.reasons.update(diagnosis.reasons)
            self.plugins |= diagnosis.plugins

    def _dry_run(self, slot: int) -> Preemption | FilterFailure:
        """Remove every pod of lower priority, and then put back each one that the pod still fits beside.

        This is `SelectVictimsOnNode` in defaultpreemption/default_preemption.go.
        """
        cluster, node = self._cluster, self._cluster.nodes[slot].name
        lower = [other for other in cluster.pods_on(node) if other.shape.priority < self._pod.shape.priority]
        with DryRun(cluster, self._pod, self._filtering.filters, slot) as run:
            for other in lower:
                run.move(other, -1)
            if failure := run.failure():
                return failure
            lower, violating, _ = reprieve_order(cluster, lower)
            victims, violations = [], 0
            for position, other in enumerate(lower):
                run.move(other, 1)
                if run.failure():
                    run.move(other, -1)
                    victims.append(other.pod)
                    violations += position < violating
        return Preemption(node, tuple(sorted(victims, key=rank)), violations)

    def _candidate(self, slot: int) -> Preemption:
        if isinstance(result := self._results[slot], Preemption):
            return result
        return Preemption(self._cluster.nodes[slot].name, self._victims.on(slot), self._victims.harm.item(slot, 0))

    @cached_property
    def _effect(self) -> RemovalEffect:
        """The effect on all the filters together. Its key is None if one of them cannot say what its effect is."""
        cluster, filters = self._cluster, self._filtering.pod_filters
        if not _KNOW_REMOVAL_EFFECT.issuperset(active.name for active in filters):
            return RemovalEffect(cluster.nodes.alive, [], None)
        nodes, inputs, keys = np.zeros_like(cluster.nodes.alive), [], []
        for _, plugin, state in filters:
            effect = cast(KnowsRemovalEffect, plugin).removal_effect(cluster, self._pod, state)
            nodes |= effect.nodes
            inputs += effect.inputs
            keys.append((plugin, effect.key))
        return RemovalEffect(nodes, inputs, (self._pod.shape, cluster.nodes.node_changes.version, *keys))

    @cached_property
    def _lower(self) -> LowerPods:
        resources = tuple(self._filtering.requests or ())
        return self._cluster.preemption_indexes.get(LowerPods, self._cluster, max(self._priorities), resources)

    @cached_property
    def _victims(self) -> Victims:
        return self._lower.victims_of(tuple((self._filtering.requests or {}).values()))


def pick_one_node(candidates: Sequence[Preemption]) -> Preemption:
    """Return the least disruptive candidate, as `pickOneNodeForPreemption` in framework/preemption/preemption.go."""
    least = min(map(harm, candidates))
    tied = (candidate for candidate in candidates if harm(candidate) == least)
    # A tie goes to the candidate whose most important victim started last.
    return max(tied, key=lambda candidate: min(map(rank, candidate.victims))[1])


def _is_being_preempted(pod: Pod) -> bool:
    target = find_condition(pod.status.conditions, "DisruptionTarget")
    return (
        pod.terminating and target is not None and (target.status, target.reason) == ("True", "PreemptionByScheduler")
    )
