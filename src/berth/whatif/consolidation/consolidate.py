"""Finds the most nodes, or the most money, that a cluster can do without."""

import math
import os
import shlex
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from berth.base.errors import InputError
from berth.base.text import counted, some
from berth.model.diagnostics import Code, Diagnostic
from berth.model.gangs import by_gang
from berth.model.labels import ZONE
from berth.model.node import Node
from berth.model.pod import is_daemon_or_static
from berth.model.selectors import all_hold
from berth.nodegroups.prices import Prices, instance_type, read_prices
from berth.simulator import NodeTemplate
from berth.simulator.demand import Demand
from berth.whatif.consolidation.blockers import blockers, doubtful
from berth.whatif.consolidation.gaps import Gaps
from berth.whatif.consolidation.needs import Minimum, Needs
from berth.whatif.consolidation.offers import Offers
from berth.whatif.consolidation.proposals import Proposals, Step
from berth.whatif.consolidation.replay import Proof, Refusal, Replay
from berth.whatif.consolidation.result import Addition, Consolidation, Cost, KeptNode
from berth.whatif.consolidation.risks import is_going, risks
from berth.whatif.consolidation.search import Search
from berth.whatif.consolidation.waste import waste
from berth.whatif.inputs import Source
from berth.whatif.simulation import Simulation

_NODES_PER_COMMAND = 50
_AKS_MODE = "kubernetes.azure.com/mode"
_WORK_FOR_SINGLE_DRAINS = 12_000
"""In scheduling decisions, for draining on their own the nodes that stay with no known reason."""


class _OutOfTime(Exception):
    pass


def consolidate(
    simulation: Simulation,
    *,
    prices: Source | Prices | None = None,
    headroom: float = 0,
    max_moves: int | None = None,
    time_limit: float | None = None,
) -> Consolidation:
    """Return the best plan that holds when its nodes are drained, after the manifests have been applied.

    Each keyword means what its flag means. `headroom` is a percentage, and `time_limit` is in seconds.
    """
    if not 0 <= headroom < 100:
        raise InputError("must be a percentage from 0 to below 100", field="--headroom")
    for flag, value in (("--max-moves", max_moves), ("--time-limit", time_limit)):
        if value is not None and not value >= 0:
            raise InputError("must not be negative", field=flag)
    if prices is not None and not isinstance(prices, Prices):
        prices = read_prices(os.fspath(prices))
    deadline = math.inf if time_limit is None else time.monotonic() + time_limit

    def check_time() -> None:
        if time.monotonic() >= deadline:
            raise _OutOfTime

    simulation.show_live_cluster()
    consolidator = _Consolidator(simulation, prices, headroom / 100, max_moves, check_time)
    return consolidator.run(has_time_limit=time_limit is not None)


def _not_selected(simulation: Simulation, nodes: dict[str, Node]) -> dict[str, str]:
    """As for `kubectl drain -l`, the selector is one of nodes. The others stay, and still take pods."""
    scope = simulation.scope
    others = [name for name, node in nodes.items() if not all_hold(scope.requirements, node.metadata.labels)]
    if scope.selector and len(others) == len(nodes):
        raise InputError(f"no node matches the label selector {scope.selector!r}", field="--selector")
    return dict.fromkeys(others, f"it does not match the selector {scope.selector}")


class _Consolidator:
    def __init__(
        self,
        simulation: Simulation,
        prices: Prices | None,
        headroom: float,
        max_moves: int | None,
        check_time: Callable[[], None],
    ) -> None:
        self._simulation, self._prices = simulation, prices
        self._max_moves = math.inf if max_moves is None else max_moves
        engine, scenario = simulation.engine, simulation.scenario
        self._before, live = simulation.usage(), {node.name: node for node in engine.nodes()}
        self._replay = Replay(simulation, check_time)
        with self._replay.undisturbed() as run:
            self._stuck = tuple(run.outcome.stuck.values()) if scenario.is_change else ()
            self._unchanged = self._replay.proof(run)
            present = {node.name: node for node in engine.nodes()}
            self._nodes = {name: live[name] for name in sorted(live.keys() & present.keys())}
            self._groups = {name: simulation.node_groups.group_of(node) for name, node in self._nodes.items()}
            self._offers = Offers(simulation, self._groups, prices)
            for name, offer in self._offers.by_name.items():
                engine.load(offer.template.named(name).objects())
            simulation.progress("Adding up requests", 0, 0)
            demand = Demand(engine)
            self._blockers = blockers(simulation, run.cluster.plane, demand) | _not_selected(simulation, live)
        self._members: dict[str | None, list[str]] = {}
        for name, group in self._groups.items():
            self._members.setdefault(group.name if group else None, []).append(name)
        needs = Needs(demand, np.array([name in present for name in demand.names]), self._minimums(demand), headroom)
        if headroom:
            usable = {name for name in present if needs.usable[demand.row[name]]}
            self._replay.keep_free(headroom, usable, self._unchanged.after)
        candidates = [name for name in self._nodes if name not in self._blockers]
        self._proposals = Proposals(needs, candidates, present, self._values(), self._max_moves)
        places = {name: (self._groups[name], _zone(node)) for name, node in self._nodes.items()}
        self._search = Search(self._proposals, self._replay, self._test, self._unchanged, places, doubtful(demand))
        self._timed_out = False

    def run(self, *, has_time_limit: bool) -> Consolidation:
        try:
            if not self._stuck:
                self._search.remove_nodes(has_time_limit=has_time_limit)
            if self._offers.by_name and not self._stuck:
                propose = self._proposals.replacements(self._offers.for_node, self._offers.may_add)
                self._search.replace_nodes(propose, self._emptiest_first())
            self._drain_unexplained()
        except _OutOfTime:
            self._timed_out = True
        return self._result(self._search.best, self._search.proof)

    def _minimums(self, demand: Demand) -> list[Minimum]:
        minimums = []
        for group in self._simulation.node_groups.groups:
            members = [name for name in self._members.get(group.name, ()) if not is_going(self._nodes[name])]
            least, why = group.limits.min_nodes, f"its minimum in {group.source}"
            if not least and any(self._nodes[name].metadata.labels.get(_AKS_MODE) == "system" for name in members):
                least, why = 1, "as a system pool of AKS"
            if least:
                offers = (name for name, offer in self._offers.by_name.items() if offer.group is group)
                reason = f"{group} must keep at least {counted(least, 'node')}, {why}"
                minimums.append(Minimum({*members, *offers}, least, reason))
        return [*minimums, Minimum(demand.row, 1, "it is the cluster's last node")]

    def _values(self) -> dict[str, float]:
        """Return what removing each node saves. One with no price is ranked at the others' usual price per cpu."""
        prices = {name: self._prices.of(node) if self._prices else None for name, node in self._nodes.items()}
        cpus = {name: max(self._before[name].allocatable[0], 1) for name in prices}
        rates = [price / cpus[name] for name, price in prices.items() if price]
        if not rates:
            return dict.fromkeys((*prices, *self._offers.by_name), 1)
        rate = statistics.median(rates)
        # A node that costs nothing is still worth removing.
        values = {name: rate * cpus[name] if price is None else max(price, 1e-8) for name, price in prices.items()}
        return values | {name: max(offer.price, 1e-8) for name, offer in self._offers.by_name.items()}

    def _emptiest_first(self) -> list[str]:
        return sorted(self._proposals.candidates, key=lambda name: self._search.proof.after[name].fullness)

    def _new_nodes(self, plan: Step) -> dict[str, list[NodeTemplate]]:
        """Name the new nodes, by offer."""
        numbers = (number for number in range(1, 2**31) if f"new-{number}" not in self._unchanged.after)
        return {
            name: [self._offers.by_name[name].template.named(f"new-{next(numbers)}") for _ in range(count)]
            for name, count in sorted(Counter(plan.add).items())
        }

    def _in_drain_order(self, plan: Step) -> list[str]:
        """The nodes with the fewest pods go first, so a consolidation that is stopped early has disrupted little."""
        return sorted(plan.remove, key=lambda name: (self._proposals.moves([name]), name))

    def _test(self, plan: Step) -> Proof | Refusal:
        drained = [self._nodes[name] for name in self._in_drain_order(plan)]
        added = [template for templates in self._new_nodes(plan).values() for template in templates]
        result = self._replay.test(drained, added, self._proposals.moves(plan.remove))
        if isinstance(result, Proof) and len(result.moves) > self._max_moves:
            return Refusal(f"more pods would move than --max-moves {self._max_moves} allows", {})
        return result

    def _result(self, plan: Step, proof: Proof) -> Consolidation:
        simulation, remove = self._simulation, self._in_drain_order(plan)
        kept = tuple(self._kept(plan))
        unpriced = [name for name, node in self._nodes.items() if self._prices and self._prices.of(node) is None]
        cost = self._cost(plan, self._prices) if self._prices else None
        # With nothing to apply and nothing to drain, no pod is in question, not even one that is Pending.
        asked = bool(plan.remove) or simulation.scenario.is_change
        nodes = self._nodes | {new.node.name: new.node for alike in self._new_nodes(plan).values() for new in alike}
        judgement = simulation.judge(
            (
                *(proof.diagnostics if asked else ()),
                *self._findings(plan, unpriced),
                *risks(simulation, nodes, remove, proof.moves),
            ),
            self._stuck,
            needs_nodes=True,
        )
        candidates = self._proposals.candidates
        position = {name: index for index, name in enumerate(remove)}
        return Consolidation(
            remove=tuple(remove),
            add=tuple(self._addition(name, templates) for name, templates in self._new_nodes(plan).items()),
            moves=tuple(sorted(proof.moves, key=lambda move: (position.get(move.from_, -1), move.pod))),
            kept=kept,
            lower_bound=len(self._nodes) - len(candidates) + self._proposals.needs.fewest(candidates, plan.add),
            hourly_cost=None if unpriced else cost,
            priced_cost=cost,
            unpriced=tuple(unpriced),
            waste=tuple(waste(self._proposals.needs.demand, self._members)),
            commands=tuple(self._commands(remove)),
            seeds=proof.seeds,
            timed_out=self._timed_out,
            before=self._before,
            after=proof.after,
            sources=tuple(simulation.scenario.sources),
            rules=simulation.scenario.rules,
            verdict=judgement.verdict,
            warnings=judgement.warnings,
            findings=judgement.findings,
            failed=judgement.failed,
            stuck=self._stuck,
        )

    def _drain_unexplained(self) -> None:
        """The search may have ended before it came to a node that cannot be drained even while all others stay."""
        limit, self._replay.label = self._replay.spent + _WORK_FOR_SINGLE_DRAINS, "Finding why nodes must stay"
        for name in [name for name, reason in self._reasons(self._search.best) if not reason]:
            if self._replay.spent < limit and (fault := self._replay.fault_alone(self._nodes[name])):
                self._search.objections[name] = fault

    def _kept(self, plan: Step) -> Iterator[KeptNode]:
        ended = "the time limit ended the search" if self._timed_out else "the search reached its limit of work"
        for name, reason in self._reasons(plan):
            yield KeptNode(name, reason or f"{ended} before this node was proven removable; run again after this plan")

    def _reasons(self, plan: Step) -> Iterator[tuple[str, str | None]]:
        """Yield each node that stays with its reason, if one is known. The most certain kind of reason is chosen."""
        proposals, gone = self._proposals, set(plan.remove)
        remaining, gaps = proposals.remaining(plan), Gaps(proposals, plan)
        for name in (name for name in self._nodes if name not in gone):
            reason = self._blockers.get(name) or proposals.needs.why_not(remaining.spare, name)
            if not reason and remaining.moved + (pods := proposals.moves([name])) > self._max_moves:
                reason = f"moving its {counted(pods, 'pod')} too would exceed --max-moves {self._max_moves}"
            reason = reason or self._search.objections.get(name)
            if not reason and self._stuck:
                reason = "the manifests do not fit even with every node"
            yield name, reason or gaps.why_needed(name)

    def _addition(self, name: str, templates: Sequence[NodeTemplate]) -> Addition:
        group, node = self._offers.by_name[name].group, templates[0].node
        names = tuple(template.node.name for template in templates)
        zone = node.metadata.labels.get(ZONE)
        return Addition(instance_type(node), len(names), group.name if group else None, zone, names)

    def _cost(self, plan: Step, prices: Prices) -> Cost:
        known = {name: price for name, node in self._nodes.items() if (price := prices.of(node)) is not None}
        gone = set(plan.remove)
        after = [price for name, price in known.items() if name not in gone]
        after += (self._offers.by_name[name].price for name in plan.add)
        return Cost(round(math.fsum(known.values()), 6), round(math.fsum(after), 6))

    def _findings(self, plan: Step, unpriced: Sequence[str]) -> Iterator[Diagnostic]:
        if self._timed_out:
            yield Code.TIME_LIMIT.finding("the time limit ended the search, so this is the best plan proven so far")
        for kind, names in _grouped({name: self._nodes[name] for name in unpriced}, instance_type).items():
            what = f"the instance type {kind}" if kind else "a node without an instance type label"
            problem = f"there is no price for {what}, so the costs leave out {some(names)}"
            yield Code.NO_PRICE.finding(problem, at=self._prices.file if self._prices else "")
        prices = self._prices
        if prices and (spot := [name for name, node in self._nodes.items() if prices.lacks_spot_price(node)]):
            problem = f"there is no spot price for {some(spot)}, so the costs and the saving may be too high"
            yield Code.NO_SPOT_PRICE.finding(problem, at=prices.file)
        for gang, pods in by_gang(pod for name in plan.remove for pod in self._simulation.engine.pods_on(name)).items():
            problem = f"the plan evicts {some([pod.name for pod in pods])} of the gang {gang}"
            about = self._simulation.scenario.workload_of(pods[0])
            yield Code.GANG_DISRUPTED.finding(f"{problem}, which may restart all its members", about=about)
        gone = set(plan.remove)
        filled = {_zone(self._offers.by_name[name].template.node) for name in plan.add}
        for zone, names in _grouped(self._nodes, _zone).items():
            if zone and zone not in filled and gone.issuperset(names):
                yield Code.ZONE_EMPTIED.finding(f"the plan leaves no node in the zone {zone}")

    def _commands(self, remove: Sequence[str]) -> Iterator[str]:
        """All nodes are cordoned first, or pods would move to a node that is drained later."""
        for start in range(0, len(remove), _NODES_PER_COMMAND):
            yield shlex.join(("kubectl", "cordon", *remove[start : start + _NODES_PER_COMMAND]))
        for name in remove:
            pods = (pod for pod in self._simulation.engine.pods_on(name) if not is_daemon_or_static(pod))
            has_data = any(volume.empty_dir is not None for pod in pods for volume in pod.spec.volumes)
            flags = ("--ignore-daemonsets", *(["--delete-emptydir-data"] if has_data else ()))
            yield shlex.join(("kubectl", "drain", name, *flags))


def _zone(node: Node) -> str:
    return node.metadata.labels.get(ZONE, "")


def _grouped(nodes: Mapping[str, Node], key: Callable[[Node], str]) -> dict[str, list[str]]:
    names: dict[str, list[str]] = {}
    for name, node in nodes.items():
        names.setdefault(key(node), []).append(name)
    return names
