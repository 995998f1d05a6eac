"""Searches for the best plan that survives a simulated drain. At any moment it holds the best one proven so far."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import chain

from berth.base.text import counted
from berth.whatif.consolidation.proposals import Proposals, Propose, Step
from berth.whatif.consolidation.replay import Proof, Refusal, Replay

_MARGINS = (0.75, 0.5, 0.25)
_BOLD_MARGINS = (0.4, 0.5)
"""A plan that fails usually takes one seed, and one that holds takes all. So with many seeds, these are tried first."""
_FEW_SEEDS = 2
_REFUSALS_PER_MARGIN = 2
"""After this many single steps have failed, the search goes on with the next margin."""
_MOST_FRESH_FAILURES = 2
_FURTHER = 1 / 256
"""The share of its nodes by which a plan that holds is enlarged."""
_FIRST_CUT = 1 / 64
"""The share of its steps that a refuted plan loses. It doubles with each further failure."""
_EARLY_PLAN_ABOVE = 4000
_EARLY_SHARE = 16
"""A plan that moves more pods than that is slow to prove. Under a time limit, one part in so many goes first."""
_EXHAUSTIVE_UP_TO = 12
"""With no more candidates than this, every set of them is considered."""
_LEAST_WORK, _WORK_PER_POD, _MOST_WORK = 36_000, 4.5, 160_000
"""The search stops after so many scheduling decisions. It counts those, not seconds, so that its result repeats."""
_NEAR_THE_BOUND, _SHARE_WHEN_NEAR = 1.05, 1 / 3
"""Little is left to gain once the nodes that stay are this near to the lower bound, so the search does less work."""
_ALL_PREFIXES_UP_TO = 60_000
"""With no more pods than this, the search of prefixes does not count against the limit on work."""
_WORK_FOR_LAST_NODES = 12_000
"""Trying the nodes that stay one by one rarely removes any, but gives each an exact reason."""


class Search:
    def __init__(
        self,
        proposals: Proposals,
        replay: Replay,
        test: Callable[[Step], Proof | Refusal],
        unchanged: Proof,
        groups: Mapping[str, object],
        doubtful: Collection[str],
    ) -> None:
        """`groups` has each candidate's node group and zone. The `doubtful` candidates are tried last."""
        self.best, self.proof = Step(), unchanged
        self.objections: dict[str, str] = {}
        """For each node that was part of a refuted plan and is to blame, what went wrong."""
        self._proposals, self._replay, self._test = proposals, replay, test
        self._groups, self._doubtful = groups, set(doubtful)
        self._known: dict[tuple[frozenset[str], tuple[str, ...]], Refusal | None] = {}
        self._full_work = _LEAST_WORK + _WORK_PER_POD * len(proposals.needs.demand.pods)
        self._limit = self._most_work = min(self._full_work, _MOST_WORK)
        candidates = proposals.candidates
        self._lower_bound = len(groups) - len(candidates) + proposals.needs.fewest(candidates, ())
        self._has_result = False
        """Whether a full-sized plan has held. Until one has, the limit on work does not apply."""

    def remove_nodes(self, *, has_time_limit: bool) -> None:
        proposals, orders = self._proposals, self._proposals.orders()
        if has_time_limit:
            self._start_small(orders[0])
        self._start_boldly(orders[0])
        self._limit = self._work() / 3
        self._extend(self.best if self._has_result else Step(), orders[0], proposals.removals, _MARGINS)
        # If there is enough for three proofs, the last is kept for a plan with fewer moves.
        work, proof = self._work(), self._replay.cost_of(proposals.moves(self.best.remove))
        self._limit, self._has_result = work - (proof if 3 * proof <= work else 0), True
        self._choose_afresh()
        self._limit = self._work()
        self._search_prefixes()
        for order in orders[1:]:
            challenger = proposals.as_good_as(self.best, self._blameless(order))
            if proposals.worth(challenger) > proposals.worth(self.best) and self._can_afford(challenger):
                self._refute(challenger)
        if len(proposals.candidates) <= _EXHAUSTIVE_UP_TO:
            self._limit = self._most_work
            for plan in proposals.all_better_than(self.best):
                if not self._can_afford(plan) or not self._refute(plan):
                    break
        self._limit = min(self._limit, self._replay.spent + _WORK_FOR_LAST_NODES)
        self._extend(self.best, orders[0], proposals.removals, (0,))

    def replace_nodes(self, propose: Propose, order: Sequence[str]) -> None:
        """Go on from the best plan, with as much work again. A replacement that fails is no reason for a node."""
        self._limit, objections = self._replay.spent + self._most_work, dict(self.objections)
        try:
            self._extend(self.best, order, propose, (1, *_MARGINS, 0))
        finally:
            self.objections = objections

    def _work(self) -> float:
        is_near = len(self._groups) - len(self.best.remove) <= self._lower_bound * _NEAR_THE_BOUND
        return min(self._full_work * _SHARE_WHEN_NEAR, _MOST_WORK) if is_near else self._most_work

    def _start_boldly(self, order: Sequence[str]) -> None:
        """Try the plans that hold in most clusters, and stop at the first that does."""
        proposals, order = self._proposals, self._blameless(order)
        usual = Step().plus(proposals.removals(Step(), order, _MARGINS[0]))
        has_many_seeds = self._replay.seeds_for(proposals.moves(usual.remove)) > _FEW_SEEDS
        bold = (Step().plus(proposals.removals(Step(), order, margin)) for margin in _BOLD_MARGINS if has_many_seeds)
        self._has_result = any(plan.remove and not self._refute(plan) for plan in chain(bold, [usual]))

    def _start_small(self, order: Sequence[str]) -> None:
        proposals = self._proposals
        steps = proposals.removals(Step(), [name for name in order if name not in self._doubtful], 1)
        if proposals.moves(Step().plus(steps).remove) > _EARLY_PLAN_ABOVE:
            steps.sort(key=lambda step: proposals.moves(step.remove))
            steps = steps[: len(steps) // _EARLY_SHARE + 1]
            if refusal := self._refute(Step().plus(steps)):
                self.objections |= refusal.nodes
                self._doubtful.update(refusal.nodes)
                if others := [step for step in steps if step.remove[0] not in refusal.nodes]:
                    self._refute(Step().plus(others))

    def _blameless(self, order: Sequence[str]) -> list[str]:
        return [name for name in order if name not in self._doubtful and name not in self.objections]

    def _choose_afresh(self) -> None:
        """Try for a few more nodes than the best plan has, chosen anew with what each failure has taught."""
        proposals, failures = self._proposals, 0
        further = math.ceil(len(self.best.remove) * _FURTHER) or 1
        while failures < _MOST_FRESH_FAILURES:
            order = self._blameless(proposals.orders()[0])
            challenger = proposals.as_good_as(self.best, order, math.ceil(further / 2**failures))
            if proposals.worth(challenger)[0] <= proposals.worth(self.best)[0] or not self._can_afford(challenger):
                return
            failures = failures + 1 if self._refute(challenger) else 0

    def _search_prefixes(self) -> None:
        """Halve the way to the longest prefix that can go, as Karpenter does, so that no result is worse than that.

        Few prefixes need a drain. One that saves no more than the best plan is taken to hold, and the sums refute most
        of the others.
        """
        proposals = self._proposals
        order = sorted(proposals.candidates, key=lambda name: (proposals.moves([name]), name))
        spent, must_finish = self._replay.spent, len(proposals.needs.demand.pods) <= _ALL_PREFIXES_UP_TO
        low, high = 0, min(len(order), len(self._groups) - 1)
        while low < high:
            prefix = Step(tuple(order[: (low + high + 1) // 2]))
            holds = proposals.worth(prefix)[0] <= proposals.worth(self.best)[0]
            if not holds and proposals.is_possible(prefix):
                if not (must_finish or self._can_afford(prefix)):
                    return
                holds = not self._refute(prefix)
            low, high = (len(prefix.remove), high) if holds else (low, len(prefix.remove) - 1)
        if must_finish:
            self._limit += self._replay.spent - spent

    def _extend(self, plan: Step, order: Sequence[str], propose: Propose, margins: Sequence[float]) -> None:
        """Add steps to a plan in batches. A batch that fails swaps the nodes to blame for others, and shrinks."""
        order, cut = list(order), _FIRST_CUT
        suspects = set(self._doubtful)
        short: set[object] = set()
        for margin in margins:
            suspects = suspects if margin else set()
            size, after_failure, refusals = len(order), 0, 0
            while not margin or refusals < _REFUSALS_PER_MARGIN:
                skipped = suspects.union(plan.remove)
                batch = propose(plan, [name for name in order if name not in skipped], margin)[:size]
                larger = plan.plus(batch)
                if not batch or not self._can_afford(larger):
                    break
                refusal = self._refute(larger)
                if refusal is None:
                    plan, self._has_result = larger, True
                    order.sort(key=lambda name: self._groups[name] in short)
                    size, after_failure = max(after_failure // 2, 1) if after_failure else size * 2, 0
                    continue
                blamed = [step for step in batch if not refusal.nodes.keys().isdisjoint(step.remove)]
                self.objections = {**refusal.nodes, **self.objections}
                if len(batch) == 1:
                    first = batch[0].remove[0]
                    self.objections[first] = refusal.nodes.get(first, refusal.reason)
                    suspects.add(first)
                    refusals += 1
                    continue
                if margin and len(blamed) <= len(batch) // 2:
                    suspects.update(step.remove[0] for step in blamed)
                after_failure = min(math.ceil(cut * len(larger.remove)), len(batch) // 2)
                size, cut = len(batch) - after_failure, min(cut * 2, 1)
                # The nodes to give up are those to blame, and then the others of the groups that ran out of capacity.
                short = {self._groups[name] for name in refusal.nodes}
                chosen = {name for step in batch for name in step.remove}
                order.sort(key=lambda name: (name not in chosen, name in refusal.nodes, self._groups[name] in short))

    def _can_afford(self, plan: Step) -> bool:
        cost = 0 if _key(plan) in self._known else self._replay.cost_of(self._proposals.moves(plan.remove))
        return not (self._has_result and cost) or self._replay.spent + cost <= self._limit

    def _refute(self, plan: Step) -> Refusal | None:
        """Test a plan, and keep it if it is the best so far."""
        if _key(plan) not in self._known:
            self._replay.label = f"{counted(len(self.best.remove), 'node')} can go; trying {len(plan.remove):,}"
            result = self._test(plan)
            self._known[_key(plan)] = result if isinstance(result, Refusal) else None
            if isinstance(result, Refusal):
                self._proposals.learn(result.pods)
            elif self._proposals.worth(plan) > self._proposals.worth(self.best):
                self.best, self.proof = plan, result
        return self._known[_key(plan)]


def _key(plan: Step) -> tuple[frozenset[str], tuple[str, ...]]:
    return frozenset(plan.remove), tuple(sorted(plan.add))
