"""Looks for nodes for a gang's missing members, in the cluster as it stands."""

from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from berth.engine import Among, Decision, Engine, NodeSet
from berth.engine.arrays import Ints, Mask
from berth.model.pod import Pod
from berth.simulator.gangs.min_resources import holds_against, shortfall
from berth.simulator.gangs.replicas import Replicas, hardest_first
from berth.simulator.gangs.state import GangState, mask_of
from berth.simulator.gangs.topology import Domains

SPARE_TRIES = 2_000
"""A search gives up after placing this many members in vain, plus `TRIES_PER_MEMBER` for each one that it needs."""
TRIES_PER_MEMBER = 4


class Attempt(NamedTuple):
    """The members that one pass has placed, and the first that it could not."""

    decisions: list[Decision]
    refused: Decision | None = None


class Search:
    """Every method leaves the engine as it found it."""

    def __init__(self, engine: Engine, state: GangState, among: Among = None) -> None:
        self.engine, self.state, self.gang = engine, state, state.gang
        self.need = state.missing or 1
        """How many members to place. A member beyond the minimum is placed on its own."""
        self.groups = hardest_first(engine, state.waiting)
        self.gave_up = False
        self._tries = 0
        self.nodes = mask_of(engine, state.nodes(engine, among))
        """The nodes that the gang may use."""
        self._holds = holds_against(engine, self.gang, self.groups[0].shape.priority) if state.missing else []

    def run(self, within: Mask, *, largest: bool = False) -> list[Decision] | None:
        """Return a decision for each member needed, in the order in which to assume them, or None."""
        self._tries = SPARE_TRIES + TRIES_PER_MEMBER * self.need
        refused = []
        for area in self._areas(within, largest):
            if self._is_spent():
                return None
            if len(decisions := self.one_pass(area).decisions) == self.need:
                return decisions
            if len(self.groups) > 1:
                # Half of the tries may go to the better areas, and the rest are kept for a first pass in the others.
                if self._tries > SPARE_TRIES // 2 and (found := self._backtrack(area, SPARE_TRIES // 2)):
                    return found
                if self._tries <= SPARE_TRIES // 2:
                    refused.append(area)
        return next(filter(None, (self._backtrack(area, 0) for area in reversed(refused))), None)

    def may_hold(self, area: Mask) -> bool:
        """Whether the free resources of some nodes leave a chance for the members needed."""
        return sum(min(int(group.capacity()[area].sum()), len(group.pods)) for group in self.groups) >= self.need

    def lacking_resources(self, area: Mask, assumed: Iterable[Pod] = ()) -> str:
        """Say how the uncordoned nodes of an area fall short of the gang's `minResources`, if they do."""
        if not (self.gang.min_resources and self.state.missing):
            return ""
        return shortfall(self.engine, self.gang.min_resources, area, (*self.state.placed, *assumed), self._holds)

    def one_pass(self, area: Mask) -> Attempt:
        """Give each member its best node, the hardest first. Those that fail are tried again if others were placed."""
        engine, among = self.engine, self._among(area)
        decisions: list[Decision] = []
        left, refused, before = [group.pods for group in self.groups], None, -1
        with engine.trial():
            while left and before < len(decisions):
                groups, left, refused, before = left, [], None, len(decisions)
                for pods in groups:
                    for position, pod in enumerate(pods):
                        self._tries -= 1
                        decision = engine.decide_replica(pod, among)
                        if not decision.node:
                            left.append(pods[position:])
                            refused = refused or decision
                            break
                        decisions.append(decision)
                        if len(decisions) == self.need:
                            return Attempt(decisions)
                        engine.assume(decision)
        return Attempt(decisions, refused)

    def _among(self, area: Mask) -> NodeSet | None:
        return None if area is self.engine.cluster.nodes.alive else NodeSet(self.engine.cluster, area)

    def _is_spent(self, floor: int = 0) -> bool:
        self.gave_up |= self._tries <= 0
        return self._tries <= floor

    def _areas(self, within: Mask, largest: bool) -> Iterator[Mask]:
        """Yield the sets of nodes to try, the best first."""
        engine, gang = self.engine, self.gang
        required: Iterable[Mask] = [within]
        if gang.required_topology:
            domains = Domains(engine, gang.required_topology, self.groups, within)
            required = map(domains.nodes, domains.largest_first() if largest else domains.tightest_first(self.need))
        elif not self.may_hold(within):
            return
        for area in required:
            if self.lacking_resources(area):
                continue
            if key := gang.preferred_topology:
                yield from Domains(engine, key, self.groups, area).fewest_first(
                    self.need, self.state.values_of(engine, key)
                )
            yield area
            # Members with affinity to each other follow the first, whose best node may be in too small a domain.
            for key in dict.fromkeys(key for group in self.groups for key in group.affinity_keys):
                domains = Domains(engine, key, self.groups, area)
                yield from map(domains.nodes, domains.tightest_first(self.need))

    def _backtrack(self, area: Mask, floor: int) -> list[Decision] | None:
        """Try every way to place the members, depth first, until only `floor` tries are left."""
        if not self._has_enough_in_all(area):
            return None
        members = [(group, pod) for group in self.groups for pod in group.pods]
        decisions: list[Decision] = []
        with self.engine.trial():
            stack = [self._choices(members, 0, area, area, decisions)]
            while stack and not self._is_spent(floor):
                step = next(stack[-1], None)
                if len(decisions) == self.need:
                    return decisions
                if step is None:
                    stack.pop()
                elif len(decisions) + len(members) - step[0] >= self.need:
                    stack.append(self._choices(members, *step, area, decisions))
        return None

    def _choices(
        self, members: list[tuple[Replicas, Pod]], position: int, untried: Mask, area: Mask, decisions: list[Decision]
    ) -> Iterator[tuple[int, Mask]]:
        """Put one member on each of its nodes in turn, and then leave it out. Yield the next member and its nodes.

        A node that led nowhere for this member would do the same for its replicas, so they do not try it again.
        """
        engine, (group, pod) = self.engine, members[position]
        is_last = position + 1 == len(members) or members[position + 1][0] is not group
        untried, seen = untried.copy(), set[Hashable]()
        slots = engine.cycle(pod, among=NodeSet(engine.cluster, untried)).passing.nonzero()[0]
        likeness = self._likeness()
        for slot in slots[group.capacity()[slots].argsort(kind="stable")].tolist():
            like = slot if likeness is None else likeness[:, slot].tobytes()
            if like not in seen:
                seen.add(like)
                self._tries -= 1
                decisions.append(engine.place(pod, among=[engine.cluster.nodes[slot].name]))
                yield position + 1, area if is_last else untried
                engine.remove(decisions.pop().pod)
            untried[slot] = False
        yield next((at for at in range(position, len(members)) if members[at][0] is not group), len(members)), area

    def _likeness(self) -> Ints | None:
        """Return a column for each node that is equal for nodes which no member can tell apart, if that is known."""
        if not all(group.is_plain for group in self.groups) or self.engine.cluster.pod_index.has_terms:
            return None
        return np.array([row for group in self.groups for row in (group.allowed, *group.free())], np.int64)

    def _has_enough_in_all(self, area: Mask) -> bool:
        """Whether the free resources add up to what the smallest members needed request."""
        nodes = self.engine.cluster.nodes
        usable = area & np.any([group.capacity() > 0 for group in self.groups], axis=0)
        for name in {name for group in self.groups for name in group.requests}:
            requests = sorted(group.requests.get(name, 0) for group in self.groups for _ in group.pods)
            free = (nodes.allocatable(name) - nodes.requested(name))[usable]
            if sum(requests[: self.need]) > sum(free[free > 0].tolist()):
                return False
        return True
