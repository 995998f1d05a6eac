"""The reasons of the nodes that no refuted plan was blamed on, and the search of prefixes."""

import random

import pytest

import berth
from benchmarks.consolidate import prefix_search
from berth.model.labels import HOSTNAME, ZONE
from berth.simulator.demand import Demand
from berth.whatif.consolidation.gaps import Gaps
from berth.whatif.consolidation.needs import Needs
from berth.whatif.consolidation.proposals import Proposals, Step
from berth.whatif.consolidation.replay import Replay
from tests.support.objects import affinity, anti_affinity, node, spread, term
from tests.whatif.questions import disruption_budget, running, served, simulate

NAMES = [f"{zone}{number}" for zone in "xy" for number in range(4)]
NODES = [served(node(name, zone=name[0])) for name in NAMES]
IN_X = {"nodeSelector": {ZONE: "x"}}
SPREAD = {"topologySpreadConstraints": [spread({"app": "big"})]}
GAPS = {
    "cpu in a zone": (
        [*running("big", ["x0"], cpu=3, **IN_X), *running("small", NAMES[1:4], cpu=1, **IN_X), *running("any", ["y0"])],
        "the other nodes in zone x would average at most 1 cpu free, so pod default/big-1-0, which requests 3, may",
    ),
    "memory anywhere": (
        [*running("big", ["x1"], memory="14Gi"), *running("small", NAMES[1:], memory="2Gi")],
        "the other nodes would average at most 11.3Gi memory free, so pod default/big-1-0, which requests 14Gi, may",
    ),
    "a zone that spread keeps pods in": (
        running("big", NAMES[:4], cpu=3, **SPREAD),
        "the other nodes in zone x would be short of room for 4 cpu, as long as spread or affinity keeps",
    ),
    "plenty of room": (running("small", ["x0", "x1"], cpu=1), None),
}


@pytest.mark.parametrize(("documents", "reason"), GAPS.values(), ids=list(GAPS))
def test_a_node_whose_room_is_needed_says_which_resource_and_where(documents, reason):
    demand = Demand(simulate(*NODES, *documents).engine)
    needs = Needs(demand, demand.mask(2 ** len(NODES) - 1), [], 0)
    proposals = Proposals(needs, NAMES, NAMES, dict.fromkeys(NAMES, 1), 100)
    found = Gaps(proposals, Step(("x0",))).why_needed("x1")
    assert found is None if reason is None else found.startswith(f"its room is needed: {reason}"), found


def test_a_drain_names_the_pod_with_no_node_and_not_the_budget_that_waits_for_it():
    near = running("near", ["x0", "x1"], affinity=affinity(term({"app": "db"}, HOSTNAME)))
    simulation = simulate(*NODES, *near, served(disruption_budget("near", maxUnavailable=1)))
    replay, (x0, x1, x2) = Replay(simulation), map(simulation.engine.node, NAMES[:3])
    with replay.undisturbed():
        pass
    reasons = [replay.fault_alone(x0), *replay.test([x0, x1], (), 2).nodes.values()]
    assert ["didn't match pod affinity rules" in reason for reason in reasons] == [True] * 3
    assert replay.fault_alone(x2) is None


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.long) for seed in range(1, 12))])
def test_no_more_nodes_stay_than_a_prefix_search_leaves(seed):
    dice, names = random.Random(seed), [f"n{number}" for number in range(14)]
    documents = [served(node(name, cpu=dice.choice([8, 12]))) for name in names]
    for app in "abcde":
        rules = dice.choice([{}, {"affinity": anti_affinity(term({"app": app}))}])
        documents += running(app, dice.sample(names, dice.randint(2, 5)), cpu=dice.choice([1, "1500m"]), **rules)
    simulation = simulate(*documents)
    assert len(berth.consolidate(simulation).remove) >= len(prefix_search(simulation))
