"""The decision for a gang, and the message that says why it waits."""

import dataclasses
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from berth.engine import Among, Decision, Engine, Failure, Preemption
from berth.engine.plugin import Event, Trigger
from berth.engine.victims import rank
from berth.model.gangs import Gang, GangRef, gang_of
from berth.model.pod import Pod
from berth.simulator.gangs.freeing_nodes import by_preempting, by_waiting
from berth.simulator.gangs.search import Attempt, Search
from berth.simulator.gangs.state import GangState
from berth.simulator.gangs.topology import Domains

PLUGIN = "GangScheduling"
"""Stands for a plugin's name in a gang's failure."""
SEARCH_LIMIT = "the search for a placement stopped at its limit, so one may exist"

_DOMAINS_SHOWN = 3
_TRIGGERS = frozenset(Trigger(event) for event in Event if event is not Event.POD_ADDED)


@dataclass(frozen=True, slots=True)
class GangDecision:
    """A node for each member that a gang needs, or a failure. It is valid only until the cluster next changes."""

    decisions: tuple[Decision, ...] = ()
    """To be assumed in this order. Waiting members that are not here are beyond the minimum."""
    victims: tuple[Pod, ...] = ()
    """The pods that must be gone first, the most important first."""
    failure: Failure | None = None
    """Why the gang does not fit as the cluster stands. It is also set if there are victims."""


def decide_gang(
    engine: Engine, state: GangState, *, preempt: bool = False, among: Among = None, largest: bool = False
) -> GangDecision:
    """Choose nodes for all the missing members, or for none. If none is missing, choose a node for one waiting member.

    With `largest`, a required topology gets the domain that holds the most members, and not the tightest.
    """
    if state.obstacle:
        return GangDecision(failure=_failure(state, state.obstacle))
    with _searching(engine, state, among) as search:
        if decisions := search.run(search.nodes, largest=largest):
            return GangDecision(tuple(decisions))
        failure = _why_not(search)
        if preempt and (clearing := by_preempting(search)):
            victims = sorted((record.pod for record in clearing.pods), key=rank)
            return GangDecision(tuple(clearing.decisions), tuple(victims), failure)
        return GangDecision(failure=failure)


def nodes_to_reserve(
    engine: Engine, state: GangState, among: Among = None, *, with_services: bool = True
) -> dict[str, str]:
    """Return, by pod, the nodes that a gang would get once running pods end. It is empty if it could never fit.

    Without `with_services`, the pods of Deployments and StatefulSets are taken never to end.
    """
    if state.obstacle:
        return {}
    with _searching(engine, state, among) as search:
        clearing = by_waiting(search, with_services=with_services)
    return {decision.pod.key: decision.node for decision in clearing.decisions if decision.node} if clearing else {}


def refusal(engine: Engine, pod: Pod, failure: Failure) -> Decision:
    """Return the decision that gives a member its gang's failure."""
    return Decision(engine.cluster.shapes.record(pod), failure=failure)


def sparing_gangs(engine: Engine, decision: Decision, among: Among = None) -> Decision:
    """Choose a single pod's victims again if one is a member of a gang, since a gang is evicted whole or not at all."""
    failure, pod = decision.failure, decision.pod
    if not (failure and failure.preemption and any(map(gang_of, failure.preemption.victims))):
        return decision
    alone = GangState(Gang(gang_of(pod) or GangRef(pod.namespace, "")), [pod])
    with _searching(engine, alone, among) as search:
        clearing = by_preempting(search)
    if clearing and clearing.units:
        victims = tuple(sorted((record.pod for record in clearing.pods), key=rank))
        chosen = Preemption(clearing.decisions[0].node or "", victims)
        return Decision(
            decision.record, failure=dataclasses.replace(failure, preemption=chosen, message=failure.summary)
        )
    message = f"{failure.summary} preemption: the pods in the way belong to a gang that this pod may not evict."
    failure = dataclasses.replace(failure, preemption=None, message=message, clears_nomination=True, node_tests=())
    return Decision(decision.record, failure=dataclasses.replace(failure, triggers=failure.triggers | _TRIGGERS))


@contextmanager
def _searching(engine: Engine, state: GangState, among: Among) -> Iterator[Search]:
    with engine.cluster.observed(None), engine.trial():
        for pod in state.waiting if engine.cluster.nominated else ():
            engine.nominate(pod, None)  # The resources that are reserved for the members are theirs to use.
        yield Search(engine, state, among)


def _why_not(search: Search) -> Failure:
    state, key = search.state, search.gang.required_topology
    area, details, domain = search.nodes, "", None
    if key:
        domains = Domains(search.engine, key, search.groups, search.nodes)
        attempts = {code: search.one_pass(domains.nodes(code)) for code in domains.largest_first()[:_DOMAINS_SHOWN]}
        if not attempts:
            return _failure(state, f"it must lie within one value of {key}, and no node that it may use has that label")
        codes = sorted(attempts, key=lambda code: (-len(attempts[code].decisions), domains.name(code)))
        placed = len(search.engine.placed_members(state.gang.ref))
        area, attempt = domains.nodes(codes[0]), attempts[codes[0]]
        domain = domains.name(codes[0]), int(area.sum())
        details = _by_domain({domains.name(code): placed + len(attempts[code].decisions) for code in codes})
    else:
        attempt = search.one_pass(area)
    if attempt.refused is None:
        return _failure(state, search.lacking_resources(area) or SEARCH_LIMIT, attempt, gave_up=search.gave_up)
    fit = state.gang.min_count - state.missing + len(attempt.decisions)
    counts = f"{fit:,} of {state.gang.min_count:,} fit" if state.missing else "it has its minimum, and no more fit"
    return _failure(state, counts + details, attempt, gave_up=search.gave_up, domain=domain)


def _by_domain(counts: dict[str, int]) -> str:
    """Say how many members fit in some domains, as in `; rack-a has room for 12 and rack-b for 9`."""
    (first, most), *others = counts.items()
    parts = [f"{first} has room for {most:,}", *(f"{name} for {count:,}" for name, count in others)]
    return f"; {', '.join(parts[:-1])} and {parts[-1]}" if others else f"; {parts[0]}"


def _failure(
    state: GangState,
    problem: str,
    attempt: Attempt | None = None,
    *,
    gave_up: bool = False,
    domain: tuple[str, int] | None = None,
) -> Failure:
    """`domain` has the name of the domain that the attempt was made in, and its number of nodes."""
    message = f"gang {state.gang.ref}: {problem}."
    refused = attempt.refused if attempt else None
    if not (refused and refused.failure):
        doubt = SEARCH_LIMIT if gave_up else ""
        return Failure(message, message, {}, frozenset((PLUGIN,)), resolvable=False, triggers=_TRIGGERS, doubt=doubt)
    cause = refused.failure
    where, summary = "", cause.summary
    if domain:
        where, summary = f" in {domain[0]}", re.sub(r"^0/\d+", f"0/{domain[1]}", summary)
    message += f" For the next member{where}, {summary}" + (f" ({SEARCH_LIMIT})" if gave_up else "")
    return dataclasses.replace(
        cause,
        summary=message,
        message=message,
        plugins=cause.plugins | {PLUGIN},
        triggers=_TRIGGERS | {trigger._replace(local=False) for trigger in cause.triggers},
        node_tests=(),
        doubt=cause.doubt or (SEARCH_LIMIT if gave_up else ""),
    )
