"""The decision for a gang: all or nothing, topology, preemption, and the room to reserve."""

import itertools
import random
from collections import Counter

import pytest

from berth.model.gangs import GANG_SIZE, gang_of
from berth.simulator import Simulator
from berth.simulator.gangs import SEARCH_LIMIT, decide_gang, gang_state, nodes_to_reserve
from tests.engine.engines import budget, engine_with
from tests.support.gangs import RACK, joined, members, racks
from tests.support.objects import affinity, anti_affinity, node, pod, term, typed


def state_of(engine, documents):
    pods = list(map(typed, documents))
    return gang_state(engine, gang_of(pods[0]), pods)


def schedule(cluster, documents, **options):
    """Return the placed pods' nodes, the first failure's message, and the victims."""
    simulator = Simulator(engine_with(*cluster), **options)
    placed = simulator.schedule(map(typed, documents))
    message = next((simulator.failure(each).message for each in placed.unschedulable), None)
    victims = sorted(victim.name for each in simulator.decisions().values() for victim in each.victims)
    return sorted(placed.nodes.values()), message, victims


def on(nodes, documents):
    return [each | {"spec": each["spec"] | {"nodeName": name}} for name, each in zip(nodes, documents, strict=True)]


def test_of_two_interleaved_gangs_with_room_for_one_the_first_is_whole():
    pods = [each for pair in zip(members("x", 3, cpu=1), members("y", 3, cpu=1), strict=True) for each in pair]
    placed = Simulator(engine_with(*racks(a=4))).schedule(map(typed, pods))
    assert sorted(placed.nodes) == ["default/x-0", "default/x-1", "default/x-2"]


def test_a_gang_that_does_not_fit_holds_nothing_and_is_placed_when_a_node_comes():
    simulator = Simulator(engine_with(*racks(a=2)))
    simulator.schedule(map(typed, members("g", 3, cpu=1)))
    assert simulator.engine.pod_count() == 0
    simulator.add(typed(node("late")))
    simulator.schedule()
    assert len(simulator.placed()) == 3


def test_members_beyond_the_minimum_follow_singly_within_the_domain():
    nodes, message, _ = schedule(racks(a=3, b=2), members("g", 5, 2, cpu=1, required=RACK))
    assert nodes == ["a0", "a1", "a2"]
    assert message.startswith("gang default/g: it has its minimum, and no more fit; rack-a has room for 3.")


WAITS = {
    "too few members": (members("g", 2, 3), "it waits for more members: 2 of 3 exist"),
    "a bad size": (
        members("g", 1, "-2"),
        "size of pod g-0 must be a whole number from 1 to 999999999, not '-2'",
    ),
    "a huge size": (members("g", 1, "9" * 5000), "must be a whole number"),
    "no size": ([pod("p", labels={"kube-berth.io/gang": "g"})], f"pod p lacks the annotation {GANG_SIZE}"),
    "two sizes": (members("g", 1, 2) + members("g", 1, 3, first=1), "g-0 has 2, and g-1 has 3"),
    "two topologies": (members("g", 1, 2, required="x") + members("g", 1, 2, first=1, required="y"), "disagree"),
    "no such label": (members("g", 2, required="row"), "one value of row, and no node that it may use has"),
    "no rack": (members("g", 16, cpu=1, required=RACK), "12 of 16 fit; rack-a has room for 12 and rack-b for 9."),
    "no room": (members("g", 22, cpu=1), "21 of 22 fit. For the next member, 0/21 nodes are available: 21 Insuff"),
}


@pytest.mark.parametrize(("gang", "cause"), WAITS.values(), ids=list(WAITS))
def test_a_gang_that_waits_says_why_and_stops_no_other_pod(gang, cause):
    nodes, message, _ = schedule(racks(a=12, b=9), [*gang, pod("other", cpu=1)])
    assert len(nodes) == 1
    assert cause in message


TOPOLOGIES = {
    "the tightest that fits": ({"required": RACK}, 3, {"b": 3}),
    "the only one that fits": ({"required": RACK}, 5, {"c": 5}),
    "one if it can": ({"preferred": RACK}, 3, {"b": 3}),
    "the largest, then the tightest": ({"preferred": RACK}, 8, {"c": 6, "a": 2}),
    "all of them": ({"preferred": RACK}, 12, {"a": 2, "b": 4, "c": 6}),
}


@pytest.mark.parametrize(("rule", "count", "want"), TOPOLOGIES.values(), ids=list(TOPOLOGIES))
def test_choosing_racks(rule, count, want):
    nodes, _, _ = schedule(racks(a=2, b=4, c=6), members("g", count, cpu=1, **rule))
    assert Counter(name[0] for name in nodes) == want


def test_a_replacement_rejoins_its_gang_in_its_rack_ahead_of_other_pods():
    *running, lost = members("g", 3, cpu=1, required=RACK)
    stranger = pod("stranger", cpu=1, priority=5, nodeSelector={RACK: "rack-a"})
    placed = Simulator(engine_with(*racks(a=3, b=1), *on(["a0", "a1"], running))).schedule(map(typed, [stranger, lost]))
    assert placed.nodes == {"default/g-2": "a2"}


def test_a_succeeded_member_counts_while_the_others_run():
    done, running, retry = members("g", 3)
    cluster = [node("n"), *on("nn", [done | {"status": {"phase": "Succeeded"}}, running])]
    assert schedule(cluster, [retry])[0] == ["n"]
    assert schedule(cluster[:2], [running, retry])[0] == []


def test_members_with_affinity_to_each_other_find_the_rack_that_holds_them():
    near = {"labels": {"app": "g"}, "affinity": affinity(term({"app": "g"}, RACK))}
    cluster = [*racks(cpu=2, a=1), *racks(b=3)]
    assert schedule(cluster, members("g", 3, cpu=1, **near))[0] == ["b0", "b1", "b2"]


def test_a_search_that_stops_at_its_limit_says_so():
    cluster = [node(f"n{index}", cpu=f"{10_000 + index}m") for index in range(12)]
    pods = [joined(pod(f"p{index}", cpu=f"{5_100 + index}m"), "g", 13) for index in range(13)]
    engine = engine_with(*cluster)
    assert decide_gang(engine, state_of(engine, pods)).failure.doubt == SEARCH_LIMIT


LOW = {"cpu": 1, "priority": 0}
PREEMPTIONS = {
    "nothing unless the whole gang fits": (
        on(["a0", "a1", "a2", "a3"], [pod("p", **LOW), pod("q", **LOW), *members("top", 2, cpu=1, priority=9)]),
        3,
        [],
    ),
    "only as many as it needs": (on(["a0", "a1"], [pod("p", **LOW), pod("q", cpu=1, priority=1)]), 3, ["p"]),
    "a gang goes whole": (on(["a0", "a1", "a2"], members("v", 3, **LOW)), 2, ["v-0", "v-1", "v-2"]),
    "a single pod before a gang": (on(["a0", "a1", "a2"], [*members("v", 2, **LOW), pod("p", **LOW)]), 2, ["p"]),
    "a member beyond the minimum": (on(["a0", "a1", "a2"], members("v", 3, 2, **LOW)), 2, 1),
    "one gang, not two": (on(["a0", "a2", "a1", "a3"], members("v", 2, **LOW) + members("w", 2, **LOW)), 2, 2),
    "within a budget": (
        [budget({"app": "p"}, 0), *on(["a0", "a1"], [pod("p", labels={"app": "p"}, **LOW), pod("q", **LOW)])],
        3,
        ["q"],
    ),
    "a single preemptor": (on(["a0", "a1", "a2", "a3"], members("v", 4, **LOW)), 1, 4),
    "a gang with a member that outranks it": (
        on(["a0", "a1", "a2", "a3"], members("v", 3, 4, **LOW) + members("v", 1, 4, first=3, cpu=1, priority=9)),
        1,
        [],
    ),
}


@pytest.mark.parametrize(("running", "count", "want"), PREEMPTIONS.values(), ids=list(PREEMPTIONS))
def test_preemption(running, count, want):
    pods = members("g", count, cpu=1, priority=5) if count > 1 else [pod("g", cpu=1, priority=5)]
    nodes, _, victims = schedule([*racks(a=4), *running], pods, preempt=True)
    assert len(nodes) == (count if want else 0)
    assert (len(victims) if isinstance(want, int) else victims) == want
    assert len({name[0] for name in victims}) <= 1


def test_preemption_evicts_a_pod_whose_anti_affinity_is_in_the_way_from_another_node():
    hostile = pod("hostile", nodeName="a2", affinity=anti_affinity(term({"app": "g"}, RACK)), **LOW)
    cluster = [*racks(a=2), node("a2", labels={RACK: "rack-a", "x": "y"}), hostile, pod("calm", nodeName="a2", **LOW)]
    assert schedule(cluster, members("g", 2, cpu=1, priority=5, labels={"app": "g"}), preempt=True)[2] == ["hostile"]


def test_the_nodes_to_reserve_is_what_is_free_and_then_that_of_pods_which_end():
    running = on(["a0", "a1", "a2"], [pod("web", cpu=1), pod("job", cpu=1, restartPolicy="Never"), pod("db", cpu=1)])
    engine = engine_with(*racks(a=4), *running)
    assert sorted(nodes_to_reserve(engine, state_of(engine, members("g", 2, cpu=1))).values()) == ["a1", "a3"]
    assert nodes_to_reserve(engine, state_of(engine, members("g", 5, cpu=1))) == {}


def test_the_shortcut_for_replicas_chooses_as_a_full_cycle_does():
    dice = random.Random(1)
    engine = engine_with(*(node(f"n{index}", cpu=dice.randint(1, 9)) for index in range(20)))
    for each in map(typed, members("g", 120, cpu=1)):
        among = engine.node_set(f"n{index}" for index in dice.sample(range(20), 4))
        decision = engine.decide_replica(each, among)
        assert decision == engine.decide(each, preempt=False, among=among)
        engine.carry_out(decision)
    assert engine.reuse.hits > 50


def fits_by_brute_force(free, rack_of, requests, need, required):
    """Try every node, or none, for every member."""
    for nodes in itertools.product([None, *free], repeat=len(requests)):
        chosen = [(name, wanted) for name, wanted in zip(nodes, requests, strict=True) if name]
        if len(chosen) == need and holds(free, rack_of, chosen, required):
            return True
    return False


def holds(free, rack_of, chosen, required):
    return not (required and len({rack_of[name] for name, _ in chosen}) > 1) and all(
        sum(wanted[row] for name, wanted in chosen if name == each) <= free[each][row]
        for each in free
        for row in (0, 1)
    )


def test_the_decision_agrees_with_brute_force():
    outcomes = Counter()
    for seed in range(300):
        dice = random.Random(seed)
        sizes = {f"n{index}": (dice.randint(2, 8), dice.randint(2, 8)) for index in range(dice.randint(2, 4))}
        rack_of = {name: dice.choice("ab") for name in sizes}
        taken = {name: dice.randint(0, 2) for name in sizes}
        shapes = [(dice.randint(1, 4), dice.randint(1, 4)) for _ in range(dice.randint(1, 4))]
        requests = [dice.choice(shapes) for _ in range(dice.randint(2, 5))]
        need, required = len(requests) - dice.choice((0, 0, 1)), dice.choice((None, None, RACK))
        preempt = dice.random() < 0.3
        engine = engine_with(
            *(node(name, cpu=cpu, memory=f"{gi}Gi", labels={RACK: rack_of[name]}) for name, (cpu, gi) in sizes.items()),
            *(pod(f"on-{name}", cpu=cpu, nodeName=name, priority=-1) for name, cpu in taken.items()),
        )
        pods = [pod(str(index), cpu=cpu, memory=f"{gi}Gi") for index, (cpu, gi) in enumerate(requests)]
        state = state_of(engine, [joined(each, "g", need, required=required) for each in pods])
        outcome = decide_gang(engine, state, preempt=preempt)

        def free_without(gone, sizes=sizes, taken=taken):
            return {name: (cpu - taken[name] * (name not in gone), gi) for name, (cpu, gi) in sizes.items()}

        want = fits_by_brute_force(free_without(sizes if preempt else ()), rack_of, requests, need, required)
        assert len(outcome.decisions) == (need if want else 0), seed
        chosen = [(each.node, requests[int(each.pod.name)]) for each in outcome.decisions]
        gone = {victim.spec.node_name for victim in outcome.victims}
        assert holds(free_without(gone), rack_of, chosen, required), seed
        assert not any(holds(free_without(gone - {name}), rack_of, chosen, required) for name in gone), seed
        assert engine.pod_count() == len(sizes)
        outcomes[want, bool(gone)] += 1
    assert len(outcomes) == 3 and min(outcomes.values()) > 5


def test_the_next_member_is_judged_on_the_nodes_of_its_domain():
    _, message, _ = schedule(racks(a=3, b=2), members("g", 4, cpu=1, required=RACK))
    assert message.endswith("For the next member in rack-a, 0/3 nodes are available: 3 Insufficient cpu.")


@pytest.mark.parametrize(("owner", "reserved"), [("ReplicaSet", 0), ("StatefulSet", 0), ("RayCluster", 2)])
def test_a_gang_can_be_kept_from_waiting_for_a_service(owner, reserved):
    reference = {"apiVersion": "apps/v1", "kind": owner, "name": "x", "uid": "x", "controller": True}
    running = pod("running", cpu=1, nodeName="a0")
    running["metadata"]["ownerReferences"] = [reference]
    engine = engine_with(*racks(a=2), running)
    state = state_of(engine, members("g", 2, cpu=1))
    assert len(nodes_to_reserve(engine, state)) == 2
    assert len(nodes_to_reserve(engine, state, with_services=False)) == reserved
