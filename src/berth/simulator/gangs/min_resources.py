"""A PodGroup's `minResources`, which may ask for more than its members do: Spark's driver creates its executors later.

What they ask for beyond the members is held against other PodGroups, so that drivers cannot fill the cluster and then
all wait for executors.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from berth.engine import Engine
from berth.engine.arrays import Mask
from berth.model.gangs import Gang, GangRef
from berth.model.pod import Pod
from berth.model.quantity import format_amount


class Hold(NamedTuple):
    """What a gang that has started still needs."""

    amounts: Mapping[str, int]
    slot: int | None
    """One of its nodes, if it has a required topology."""


def unused(engine: Engine, gang: Gang) -> Counter[str]:
    """Return what a gang's `minResources` ask for beyond its placed members. It is empty if none is placed."""
    members = engine.placed_members(gang.ref).values()
    return Counter(gang.min_resources) - _footprint(engine, members) if members else Counter()


def hold_min_resources(engine: Engine, gang: Gang) -> bool:
    """Hold the rest of the `minResources` of a gang whose minimum was just placed, and return whether there is any."""
    if is_held := bool(gang.min_resources and unused(engine, gang)):
        engine.cluster.set_starting(gang.ref, gang)
    return is_held


def starting_gangs(engine: Engine) -> Mapping[GangRef, Gang]:
    """Return the gangs whose `minResources` are held."""
    return engine.cluster.starting_gangs


def end_hold(engine: Engine, ref: GangRef) -> None:
    engine.cluster.set_starting(ref, None)


def holds_against(engine: Engine, gang: Gang, priority: int) -> list[Hold]:
    """Return the holds of the other gangs of at least this priority. They count only against `minResources`."""
    holds = []
    for other in engine.cluster.starting_gangs.values() if gang.min_resources else ():
        member = next(iter(engine.placed_members(other.ref).values()), None)
        if member and other.ref != gang.ref and member.priority >= priority:
            slot = engine.cluster.nodes.slot_of.get(member.spec.node_name) if other.required_topology else None
            holds.append(Hold(unused(engine, other), slot))
    return holds


def shortfall(engine: Engine, wanted: Mapping[str, int], area: Mask, members: Iterable[Pod], holds: list[Hold]) -> str:
    """Say how the uncordoned nodes of an area fall short of what is wanted, if they do. `members` are placed."""
    nodes, own = engine.cluster.nodes, _footprint(engine, members)
    local = [hold for hold in holds if hold.slot is not None and area[hold.slot]]
    # A gang without a required topology may use any node, so its hold counts against the cluster as a whole.
    for within, counted in ((area, local), (nodes.alive, holds)) if holds else ((area, local),):
        for name, amount in wanted.items():
            free = (nodes.allocatable(name) - nodes.requested(name))[within & ~nodes.unschedulable]
            total, held = sum(free[free > 0].tolist()) + own[name], sum(hold.amounts.get(name, 0) for hold in counted)
            if total - held < amount:
                problem = f"its minResources ask for {format_amount(name, amount)} {name}"
                problem += f", and {format_amount(name, total)} is free"
                if total >= amount:
                    problem += f", of which {format_amount(name, min(held, total))} is held for gangs that are starting"
                return problem
    return ""


def lacks_in_cluster(engine: Engine, ref: GangRef, wanted: Mapping[str, int]) -> bool:
    """Whether the whole cluster has less free than is wanted, counting what a gang's placed members use."""
    return bool(shortfall(engine, wanted, engine.cluster.nodes.alive, engine.placed_members(ref).values(), []))


def _footprint(engine: Engine, pods: Iterable[Pod]) -> Counter[str]:
    total = Counter[str]()
    for pod in pods:
        total.update(engine.shape(pod).footprint)
    return total
