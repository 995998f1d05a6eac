"""What one scan does to each group, and why. Pure: the same function serves the autoscaler and `berth plan`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from berth.engine import Engine
from berth.model.node import Node
from berth.nodegroups.census import Census
from berth.nodegroups.closing import Closer
from berth.nodegroups.demand import Demand, count_demand
from berth.nodegroups.fit import Fit, Growth, fitting
from berth.nodegroups.marks import State, age, is_sealed, state_of
from berth.nodegroups.removal import Action, Verdict, judge
from berth.nodegroups.standing import Standing, is_unhealthy
from berth.nodegroups.templates import Daemons
from berth.nodegroups.totals import Total, capacity_of, exceeds, percentages, threshold_delta
from berth.text import counted

_Close = Callable[[Standing, Node], bool]


@dataclass(frozen=True, slots=True)
class Decision:
    standing: Standing
    demand: Demand
    capacity: Total
    """Of the untainted nodes."""
    growth: Growth
    """What the pending pods need of this group."""
    delta: int = 0
    """How many untainted nodes the group should gain or lose, before any limit."""
    reason: str = ""
    add: int = 0
    """How many nodes to ask the cloud for."""
    held: bool = False
    """Whether a limit or a backoff keeps the group from growing as far as it should."""
    untaint: tuple[Node, ...] = ()
    taint: tuple[Node, ...] = ()
    due: tuple[tuple[Node, Verdict], ...] = ()
    """The nodes that the cache says are due to go, and those whose removal has begun."""

    @property
    def name(self) -> str:
        return self.standing.group.name


@dataclass(frozen=True, slots=True)
class Scan:
    decisions: tuple[Decision, ...]
    fit: Fit | None


def decide(
    census: Census,
    standings: Sequence[Standing],
    now: float,
    engine: Engine | None = None,
    daemons: Daemons | None = None,
) -> Scan:
    """Decide for every group; with no engine, by totals alone. The engine is left as it is."""
    if engine is None:
        demands = count_demand(census, standings, None)
        decisions = [_size(each, demands[each.group.name], None, now) for each in standings]
        return Scan(tuple(_finish(each, census, now, lambda _standing, _node: True) for each in decisions), None)
    with fitting(engine, standings, daemons or Daemons(), now) as packer:
        fit = packer.place(census.waiting.values())
        demands = count_demand(census, standings, fit)
        decisions = [_size(each, demands[each.group.name], fit.growth[each.group.name], now) for each in standings]
        closer = Closer(engine, standings, fit)
        return Scan(tuple(_finish(each, census, now, closer.close) for each in decisions), fit)


def _size(standing: Standing, demand: Demand, growth: Growth | None, now: float) -> Decision:
    """Work out the delta and, if it is positive, where the nodes come from."""
    group, size = standing.group, len(standing.untainted)
    decision = Decision(standing, demand, capacity_of(standing.untainted), growth or Growth())
    wants = []
    if size < standing.min_nodes:
        wants.append((standing.min_nodes - size, f"{size} untainted, below min_nodes {standing.min_nodes}"))
    if standing.locked or not standing.healthy:
        hold = "cooling down after a scale-up" if standing.locked else "too many of the newest nodes are unhealthy"
        return _grow(decision, *wants[0], Growth()) if wants else replace(decision, reason=hold)

    sample = capacity_of([standing.templates[0].node]) if standing.templates else None
    wants.append((threshold_delta(group, demand.requested, decision.capacity, sample), _use(decision)))
    wants += _overrides(decision, growth, now)
    delta, reason = max(wants, key=lambda want: want[0])
    if size > standing.max_nodes and delta > standing.max_nodes - size:
        delta, reason = standing.max_nodes - size, f"{size} untainted, above max_nodes {standing.max_nodes}"
    if delta > 0:
        decision = _grow(decision, delta, reason, decision.growth)
    else:
        decision = replace(decision, delta=delta if standing.nodes else 0, reason=reason)
    if blocked := decision.growth.blocked:
        reason = decision.reason if decision.held else f"{decision.reason}; {_hold(standing)}"
        return replace(decision, held=True, reason=f"{reason}; no room for {counted(blocked, 'pod')}")
    return decision


def _hold(standing: Standing) -> str:
    return "backing off after a failed scale-up" if standing.backing_off else "held at the maximum size"


def _use(decision: Decision) -> str:
    group, requested = decision.standing.group, decision.demand.requested
    if not decision.capacity.count:
        return f"{counted(requested.count, 'pod')} and no untainted node"
    cpu, memory = percentages(requested, decision.capacity)
    use, resource = (cpu, "cpu") if cpu >= memory else (memory, "memory")
    lower, upper = group.taint_lower_capacity_threshold_percent, group.taint_upper_capacity_threshold_percent
    if use > group.scale_up_threshold_percent:
        where = f"above {group.scale_up_threshold_percent}%"
    elif use >= upper:
        where = f"between {upper}% and {group.scale_up_threshold_percent}%"
    else:
        where = f"below {lower if use < lower else upper}%"
    return f"{resource} requests are {float(use):.1f}% of capacity, {where}"


def _overrides(decision: Decision, growth: Growth | None, now: float) -> Iterator[tuple[int, str]]:
    standing, demand = decision.standing, decision.demand
    group, untainted = standing.group, standing.untainted
    if growth is None:
        if group.scale_on_starve and len(untainted) < standing.max_nodes and _starves(demand):
            yield 1, "a pending pod is larger than the room on any node"
    elif growth.pods:
        yield len(growth.reopened) + len(growth.new), f"no untainted node has room for {counted(growth.pods, 'pod')}"
    elif demand.pending and not standing.templates and not untainted:
        yield 1, f"{counted(len(demand.pending), 'pending pod')}, and no template to try them on"
    at_minimum = 0 < len(untainted) == standing.min_nodes and not standing.classes[State.TAINTED]
    if at_minimum and _is_too_old(untainted[0], standing, now):
        yield 1, f"{untainted[0].name} is older than max_node_age"


def _starves(demand: Demand) -> bool:
    return any(
        max((pod.amounts[resource] for pod in demand.pending), default=0)
        > max((max(free.amounts[resource], 0) for free in demand.free), default=0)
        for resource in (0, 1)
    )


def _is_too_old(node: Node, standing: Standing, now: float) -> bool:
    return bool(node.metadata.creation_timestamp) and 0 < standing.group.max_node_age < age(node, now)


def _grow(decision: Decision, delta: int, reason: str, growth: Growth) -> Decision:
    """Count what is on its way, then untaint, and ask the cloud only for the rest."""
    standing = decision.standing
    chosen = {node.name for node in growth.reopened}
    others = [node for node in standing.reusable if node.name not in chosen]
    count = max(delta - max(standing.booting - standing.overdue, len(growth.new)), len(chosen))
    untaint = (*growth.reopened, *others)[: max(min(count, standing.max_nodes - len(standing.untainted)), 0)]
    short = max(delta - len(untaint) - standing.booting, 0)
    add = 0 if standing.backing_off else min(short, standing.room)

    notes = [reason]
    if standing.booting:
        overdue = f", {standing.overdue} overdue" if standing.overdue else ""
        notes.append(f"{counted(standing.booting, 'node')} on the way{overdue}")
    if held := add < short:
        notes.append(_hold(standing))
    return replace(decision, delta=delta, reason="; ".join(notes), add=add, held=held, untaint=untaint)


def _finish(decision: Decision, census: Census, now: float, close: _Close) -> Decision:
    """Choose the nodes to taint, and those to remove."""
    if decision.delta < 0:
        decision = _shrink(decision, now, close)
    return replace(decision, due=tuple(_due(decision, census, now)))


def _shrink(decision: Decision, now: float, close: _Close) -> Decision:
    standing, capacity = decision.standing, decision.capacity
    limit = min(-decision.delta, capacity.count - standing.min_nodes)
    if cloud := standing.cloud:
        limit = min(limit, cloud.target - sum(map(cloud.runs, standing.closed)) - cloud.min_size)
    taint: list[Node] = []
    hold = "held at the minimum size" if limit <= 0 else ""
    for node in standing.untainted:
        if len(taint) >= limit:
            break
        rest = capacity - capacity_of([node])
        if capacity.count <= standing.max_nodes:
            if exceeds(decision.demand.requested, rest, standing.group.scale_up_threshold_percent):
                hold = "tainting more would set off a scale-up"
                continue
            if not close(standing, node) and not _is_too_old(node, standing, now):
                hold = "some nodes stay because their pods fit nowhere else"
                continue
        taint.append(node)
        capacity = rest
    return replace(decision, taint=tuple(taint), reason="; ".join(filter(None, (decision.reason, hold))))


def _due(decision: Decision, census: Census, now: float) -> Iterator[tuple[Node, Verdict]]:
    standing = decision.standing
    staying = {node.name for node in decision.untaint}
    growing = decision.add or decision.untaint
    for node in standing.nodes:
        if node.name in staying or not node.spec.taints:
            continue
        forced = state_of(node) is State.FORCE_TAINTED
        may_go = forced or (not growing and (standing.healthy or is_unhealthy(node, standing.group, now)))
        verdict = judge(node, census.pods_on(node.name), standing.group, now)
        if is_sealed(node) or (may_go and not standing.locked and verdict.action is not Action.WAIT):
            yield node, verdict
