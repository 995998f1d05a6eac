"""On small random clusters, the bound and the plan are compared with trying every choice."""

import random
from itertools import combinations
from typing import NamedTuple

import pytest

import berth
from tests.support.objects import anti_affinity, node, term
from tests.whatif.questions import running, served, simulate


class Node(NamedTuple):
    cpu: int
    memory: int
    pool: str


class App(NamedTuple):
    name: str
    cpu: int
    memory: int
    pool: str | None
    apart: bool


def fits(app, node, present):
    return (
        app.pool in (None, node.pool)
        and not (app.apart and app in present)
        and app.cpu + sum(each.cpu for each in present) <= node.cpu
        and app.memory + sum(each.memory for each in present) <= node.memory
    )


def can_pack(waiting, nodes, pods):
    """Whether any assignment puts the waiting pods on the nodes, beside the pods that are there."""
    return not waiting or any(
        fits(waiting[0], nodes[name], pods[name])
        and can_pack(waiting[1:], nodes, pods | {name: [*pods[name], waiting[0]]})
        for name in pods
    )


def random_cluster(dice):
    nodes = {name: Node(dice.choice((4, 6, 8)), dice.choice((4, 8)), dice.choice("xxy")) for name in "abcde"}
    pods = {name: [] for name in nodes}
    for number in range(dice.randint(2, 4)):
        pool, apart = dice.choice((None, None, "x", "y")), dice.random() < 0.3
        app = App(f"app-{number}", dice.randint(1, 3), dice.randint(1, 3), pool, apart)
        for name in dice.choices(list(nodes), k=dice.randint(2, 4)):
            if fits(app, nodes[name], pods[name]):
                pods[name].append(app)
    return nodes, pods


def documents(nodes, pods):
    for name, each in nodes.items():
        yield served(node(name, cpu=each.cpu, memory=f"{each.memory}Gi", labels={"pool": each.pool}))
    for app in dict.fromkeys(app for present in pods.values() for app in present):
        rules = {"affinity": anti_affinity(term({"app": app.name}))} if app.apart else {}
        rules |= {"nodeSelector": {"pool": app.pool}} if app.pool else {}
        homes = [name for name, present in pods.items() for each in present if each == app]
        yield from running(app.name, homes, cpu=app.cpu, memory=f"{app.memory}Gi", **rules)


@pytest.mark.parametrize("seed", [*range(25), *(pytest.param(seed, marks=pytest.mark.long) for seed in range(25, 400))])
def test_the_bound_holds_and_no_better_plan_passes(seed):
    nodes, pods = random_cluster(random.Random(seed))
    simulation = simulate(*documents(nodes, pods), accept="missing-pods")  # A few clusters really have none.
    result = berth.consolidate(simulation)

    def evicted(gone):
        return [app for name in gone for app in pods[name]]

    def worth(gone):
        return len(gone), -len(evicted(gone))

    choices = (gone for count in range(len(nodes)) for gone in combinations(nodes, count))
    possible = [
        gone for gone in choices if can_pack(evicted(gone), nodes, {n: pods[n] for n in nodes if n not in gone})
    ]
    assert 1 <= result.lower_bound <= len(nodes) - max(map(len, possible))
    assert tuple(sorted(result.remove)) in possible
    assert not result.remove or berth.plan(simulation, drain=result.remove).fits
    better = (gone for gone in possible if worth(gone) > worth(result.remove))
    assert [gone for gone in better if berth.plan(simulation, drain=gone).fits] == []
    assert not any("search" in kept.reason for kept in result.kept)
