"""The ways in which the node groups could grow for a gang. The estimator keeps one only if the whole gang then fits."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from berth.base.text import some
from berth.engine import Engine
from berth.model.gangs import by_gang, gang_of, without_gang
from berth.model.pod import Pod
from berth.nodegroups.state import GroupState
from berth.simulator import Simulator
from berth.simulator.gangs import GangState, gang_state
from berth.simulator.gangs.min_resources import end_hold, holds_against, lacks_in_cluster, starting_gangs

_MOST_DOMAINS = 64
_MOST_STAND_INS = 5_000


class Way(NamedTuple):
    """A gang's waiting members, held to one domain if it asks for that, and the groups that may grow for them."""

    members: list[Pod]
    stand_ins: list[Pod]
    """Pods that stand for what the gang's `minResources` ask for beyond its members' requests."""
    groups: Sequence[GroupState]
    is_fallback: bool = False
    """Whether it gives up the preferred topology."""


def in_turn(engine: Engine, simulator: Simulator, pods: list[Pod]) -> Iterator[GangState | list[Pod]]:
    """Yield each gang on its own, and the other pods in batches, by priority. A gang goes before its equals."""
    gangs = {
        ref: members for ref, members in by_gang(pods).items() if not gang_state(engine, ref, members).is_unconstrained
    }
    singles = [pod for pod in pods if gang_of(pod) not in gangs] if gangs else pods
    for ref, members in gangs.items():
        simulator.split(ref)
        for pod in members:
            simulator.withdraw(pod)
    for ref, members in sorted(gangs.items(), key=lambda item: -item[1][0].priority):
        if ahead := [pod for pod in singles if pod.priority > members[0].priority]:
            singles = [pod for pod in singles if pod.priority <= members[0].priority]
            yield _still_waiting(simulator, ahead)
        yield gang_state(engine, ref, members)
    yield _still_waiting(simulator, singles) if gangs else singles


def _still_waiting(simulator: Simulator, pods: list[Pod]) -> list[Pod]:
    """Some pods may fit on the nodes that were added for a gang."""
    return simulator.schedule([pod for pod in pods if not simulator.node_of(pod)]).unschedulable


def ways_to_grow(engine: Engine, state: GangState, groups: Sequence[GroupState]) -> Iterator[Way]:
    gang = state.gang
    key = gang.required_topology or gang.preferred_topology
    stand_ins = _stand_ins(engine, state)
    if key:
        # The cloud chooses where a group's next node starts, so only a group that lies in one domain can be aimed.
        aimed = [(group, _only_value(group, key)) for group in groups]
        tainted = (node.metadata.labels.get(key) for group in groups for node in group.untaintable)
        values = state.values_of(engine, key)[:1] or dict.fromkeys((*(value for _, value in aimed), *tainted))
        for value in [value for value in values if value is not None][:_MOST_DOMAINS]:
            if all(pod.spec.node_selector.get(key, value) == value for pod in state.waiting):
                members, extra = ([_selecting(pod, key, value) for pod in pods] for pods in (state.waiting, stand_ins))
                yield Way(members, extra, [group for group, its_value in aimed if its_value == value])
    if not gang.required_topology:
        yield Way(list(state.waiting), stand_ins, groups, is_fallback=bool(key))


def lacks_other_resources(engine: Engine, state: GangState) -> bool:
    """Whether `minResources` cannot be met in a resource that no stand-in requests, such as the executors' GPUs."""
    requests = engine.shape(state.waiting[-1]).requests
    others = {name: amount for name, amount in state.gang.min_resources.items() if name not in requests}
    return bool(state.missing and others and lacks_in_cluster(engine, state.gang.ref, others))


def release_holds(engine: Engine, way: Way) -> None:
    """End the holds on `minResources` once stand-ins take their place, so that no later gang grows for them again."""
    for ref in list(starting_gangs(engine)) if way.stand_ins else ():
        end_hold(engine, ref)


def why_no_growth(state: GangState, most: int, groups: Sequence[GroupState]) -> str:
    """Say why no node is added for a gang, of whose waiting members at `most` so many would fit."""
    gang = state.gang
    if state.obstacle:
        return f"no node is added for gang {gang.ref}: {state.obstacle}"
    within = f" within one value of {gang.required_topology}" if gang.required_topology else ""
    if most >= state.missing:
        return f"no node is added for gang {gang.ref}: the node groups cannot meet its minResources{within}"
    fit = gang.min_count - state.missing + most
    count = f"only {fit:,}" if fit else "none"
    problem = f"no node is added for gang {gang.ref}: even with new nodes, {count} of {gang.min_count:,} fit{within}"
    key = gang.required_topology
    if key and (mixed := [other.group.name for other in groups if _only_value(other, key) is None]):
        problem += f"; a group cannot grow for it unless all its nodes have one value, which rules out {some(mixed)}"
    return problem


def _only_value(group: GroupState, key: str) -> str | None:
    nodes = (*group.nodes, *(template.node for template in group.templates))
    values = {node.metadata.labels.get(key) for node in nodes}
    return values.pop() if len(values) == 1 else None


def _selecting(pod: Pod, key: str, value: str) -> Pod:
    return replace(pod, spec=replace(pod.spec, node_selector=pod.spec.node_selector | {key: value}))


def _stand_ins(engine: Engine, state: GangState) -> list[Pod]:
    """Return copies of a member that together request the rest of `minResources`, as Spark's executors will.

    They also request what is held for other gangs.
    """
    if not (state.missing and state.gang.min_resources):
        return []
    requested = Counter[str]()
    for pod in (*state.placed, *state.waiting):
        requested.update(engine.shape(pod).requests)
    for hold in holds_against(engine, state.gang, state.waiting[-1].priority):
        requested.subtract(hold.amounts)
    sample = without_gang(state.waiting[-1])
    requests = engine.shape(sample).requests
    rest = {name: wanted - requested[name] for name, wanted in state.gang.min_resources.items()}
    count = max((-(-amount // requests[name]) for name, amount in rest.items() if name in requests), default=0)
    spec = replace(sample.spec, volumes=(), resource_claims=())
    names = (f"{sample.name}/later-{index}" for index in range(min(count, _MOST_STAND_INS)))
    return [Pod(replace(sample.metadata, name=name, uid=name), spec) for name in names]
