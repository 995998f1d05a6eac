"""Finds where a gang would fit if some running pods were gone: for preemption, and for reservations."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import NamedTuple

from berth.engine import Decision
from berth.engine.arrays import Mask
from berth.engine.shape import PodRecord
from berth.simulator.gangs.search import Search
from berth.simulator.gangs.topology import Domains
from berth.simulator.gangs.victims import Occupants, Step, Unit, Victims, budget_violations

_DOMAINS_TO_COMPARE = 8
_MOST_DOMAINS = 64
_MOST_REMOVED = 5_000
_REMOVED_PER_MEMBER = 50
_MOST_REPLAYED = 50_000


class Clearing(NamedTuple):
    """Where the members go once the units have left."""

    decisions: list[Decision]
    units: list[Unit]

    @property
    def pods(self) -> list[PodRecord]:
        return [pod for unit in self.units for pod in unit.pods]


def by_waiting(search: Search, *, with_services: bool) -> Clearing | None:
    """Return the place that is likely to be free soonest, or None if the gang would not fit even in empty nodes."""
    occupants = Occupants(search, with_services=with_services)

    def clear(area: Mask) -> Iterator[Clearing | None]:
        yield _clear(search, area, *occupants.steps(area))

    return min(_in_each_domain(search, occupants, clear), key=lambda clearing: _wait(clearing.units), default=None)


def by_preempting(search: Search) -> Clearing | None:
    """Return the least harmful eviction of pods of lower priority after which the whole gang fits, if there is one."""
    engine, waiting = search.engine, search.state.waiting
    priority = min(pod.priority for pod in waiting)
    if min(engine.cluster.pod_index.priorities, default=priority) >= priority or not all(
        pod.spec.preemption_policy != "Never" and "DefaultPreemption" in engine.profile_for(pod).post_filters
        for pod in waiting
    ):
        return None
    victims = Victims(search, priority)

    def clear(area: Mask) -> Iterator[Clearing | None]:
        steps, others = victims.steps(area)
        # Evicting one large gang may spare several small ones.
        large_first = sorted(steps, key=lambda step: (step.tier, -max(len(unit.pods) for unit in step.units)))
        for order in (steps, large_first) if large_first != steps else (steps,):
            found = _clear(search, area, order, others)
            yield found and _reprieve(search, area, found)

    def harm(clearing: Clearing) -> tuple[int, ...]:
        running = [pod for pod in clearing.pods if not pod.pod.terminating]
        highest = max((pod.shape.priority for pod in running), default=-(2**63))
        gangs = sum(len(unit.pods) > 1 for unit in clearing.units)
        return budget_violations(engine, running), highest, gangs, len(running)

    return min(_in_each_domain(search, victims, clear), key=harm, default=None)


def _wait(units: list[Unit]) -> tuple[object, ...]:
    return max((unit.tier for unit in units), default=(-1, 0)), len(units)


def _in_each_domain(
    search: Search, occupants: Occupants, clear: Callable[[Mask], Iterable[Clearing | None]]
) -> Iterator[Clearing]:
    """Yield the clearings of the few domains that hold the most members already."""
    engine, key, emptied = search.engine, search.gang.required_topology, occupants.nodes()
    areas: Iterable[Mask] = [search.nodes]
    if key:
        now = Domains(engine, key, search.groups, search.nodes)
        at_most = Domains(engine, key, search.groups, search.nodes, emptied).holds
        areas = (now.nodes(code) for code in now.largest_first() if at_most[code] >= search.need)
    elif (
        sum(min(int(group.capacity(emptied)[search.nodes].sum()), len(group.pods)) for group in search.groups)
        < search.need
    ):
        return
    found = 0
    for area in islice(areas, _MOST_DOMAINS):
        clearings = list(filter(None, clear(area)))
        yield from clearings
        if (found := found + bool(clearings)) == _DOMAINS_TO_COMPARE:
            return


def _clear(search: Search, area: Mask, steps: Sequence[Step], others: Sequence[Unit]) -> Clearing | None:
    """Remove units in order until the gang fits. After a search that fails, remove twice as many before the next."""
    cluster = search.engine.cluster
    gone: dict[Unit, Unit] = {}
    before, next_search = len(cluster.pods), 1
    with cluster.trial():
        for units, node in chain(((step.units, step.node) for step in steps), (([unit], "") for unit in others)):
            for unit in units:
                if gone.get(unit) is not unit:
                    gone[unit] = unit.part(gone.get(unit), node)
                    _remove(search, gone[unit].pods)
            removed = before - len(cluster.pods)
            if removed > _MOST_REMOVED + _REMOVED_PER_MEMBER * search.need:
                break
            if removed >= next_search and search.may_hold(area) and not search.lacking_resources(area):
                if decisions := search.run(area):
                    return Clearing(decisions, list(gone.values()))
                next_search = 2 * removed
        decisions = search.run(area) if gone else None
        return Clearing(decisions, list(gone.values())) if decisions else None


def _reprieve(search: Search, area: Mask, clearing: Clearing) -> Clearing | None:
    """Spare every unit that the members fit beside, the most important first."""
    engine, members = search.engine, clearing.decisions
    units = sorted(clearing.units, key=lambda unit: unit.importance)
    on_node: dict[str, list[Decision]] = {}
    for decision in members:
        on_node.setdefault(decision.node or "", []).append(decision)

    def stays(pods: Sequence[PodRecord]) -> bool:
        """Put pods back if the members on their nodes still fit."""
        near = [decision for node in {pod.pod.spec.node_name for pod in pods} for decision in on_node.get(node, ())]
        with engine.trial() as trial:
            for decision in near:
                engine.remove(decision.pod)
            for pod in pods:
                engine.cluster.set_pod(pod.key, pod)
            if _replay(search, near) is not None and not search.lacking_resources(
                area, (decision.pod for decision in members)
            ):
                trial.commit()
            return trial.committed

    def lost(unit: Unit) -> Unit | None:
        if stays(unit.pods):
            return None
        with engine.trial() as trial:
            needed = tuple(pod for pod in unit.pods if not stays([pod])) if unit.spare else unit.pods
            if len(needed) <= unit.spare:
                trial.commit()
        return Unit(needed, unit.tier) if trial.committed else unit

    with engine.trial():
        _remove(search, clearing.pods)
        for decision in members:
            engine.assume(decision)
        victims = list(filter(None, map(lost, units)))
    return _proven(search, area, members, victims) or _reprieve_slowly(search, area, members, units)


def _reprieve_slowly(search: Search, area: Mask, members: list[Decision], units: list[Unit]) -> Clearing | None:
    """Judge every member again for each unit, because a pod on another node is in the way, as by anti-affinity."""
    best = Clearing(members, units)
    if len(units) * (len(best.pods) + len(members)) > _MOST_REPLAYED:
        return None
    for unit in units:
        best = _proven(search, area, members, [other for other in best.units if other is not unit]) or best
    return best


def _proven(search: Search, area: Mask, members: list[Decision], units: list[Unit]) -> Clearing | None:
    with search.engine.trial():
        _remove(search, (pod for unit in units for pod in unit.pods))
        decisions = None if search.lacking_resources(area) else _replay(search, members)
    return Clearing(decisions, units) if decisions else None


def _replay(search: Search, members: Sequence[Decision]) -> list[Decision] | None:
    """Place members on the nodes that they had, and return None if one does not fit."""
    decisions = []
    for earlier in members:
        decisions.append(search.engine.place(earlier.pod, among=[earlier.node or ""]))
        if not decisions[-1].node:
            return None
    return decisions


def _remove(search: Search, pods: Iterable[PodRecord]) -> None:
    for pod in pods:
        search.engine.remove(pod.pod)
