"""Preemption skips and reuses dry runs only where that changes no answer."""

import random

import pytest

from berth.engine import CacheLimits, Engine
from berth.model.labels import HOSTNAME, ZONE
from tests.engine.engines import budget, engine_with, named, with_port
from tests.support.objects import affinity, anti_affinity, node, pod, spread, term, typed

NODES = [f"n{number}" for number in range(6)]
APPS = "ab"


def some_term(dice):
    scope = {"namespaceSelector": {"matchLabels": {"env": "prod"}}} if dice.random() < 0.1 else {}
    return term({"app": dice.choice(APPS)}, dice.choice([HOSTNAME, ZONE]), **scope)


def some_spread(dice):
    return spread({"app": dice.choice(APPS)}, dice.choice([HOSTNAME, ZONE]), dice.choice([1, 1, 2]))


RULES = {
    "none": lambda dice: {},
    "affinity": lambda dice: {"affinity": affinity(*(some_term(dice) for _ in range(dice.choice([1, 1, 2]))))},
    "anti-affinity": lambda dice: {"affinity": anti_affinity(some_term(dice))},
    "spread": lambda dice: {"topologySpreadConstraints": [some_spread(dice)]},
    "all": lambda dice: {
        "affinity": affinity(some_term(dice)) | anti_affinity(some_term(dice)),
        "topologySpreadConstraints": [some_spread(dice)],
    },
}


def placed_pod(dice, name):
    rules = RULES["anti-affinity" if dice.random() < 0.15 else "none"](dice)
    document = pod(name, labels={"app": dice.choice("abcc")}, cpu=1, priority=dice.choice([0, 0, 1, 9]), **rules)
    document["status"] = {"startTime": f"2026-01-0{dice.randrange(1, 5)}T00:00:00Z"}
    if dice.random() < 0.05:
        document["status"] = {"nominatedNodeName": dice.choice(NODES)}
    else:
        document["spec"]["nodeName"] = dice.choice(NODES)
        if dice.random() < 0.1:
            document["metadata"]["deletionTimestamp"] = "2026-01-01T00:00:00Z"
    return with_port(document, 80) if dice.random() < 0.2 else document


def some_change(dice):
    others = [
        budget({"app": "c"}, dice.randrange(2)),
        named("Namespace", "default", labels={"env": dice.choice(["prod", "dev"])}),
    ]
    return typed(dice.choice(others) if dice.random() < 0.15 else placed_pod(dice, f"p{dice.randrange(12)}"))


def answers(engine, probe):
    cycle = engine.cycle(probe)
    if cycle.fits:
        return None
    failure = cycle.fail().failure
    return cycle.preemption_candidates(), failure.message, failure.preemption


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("rules", RULES)
def test_like_preemptors_get_the_answers_of_fresh_dry_runs(rules, seed):
    dice = random.Random(f"{rules} {seed}")
    engines = [Engine(cache_limits=CacheLimits(preemption_indexes=limit)) for limit in (8, 0)]
    changes = [typed(node(name, cpu=2, zone=zone)) for name, zone in zip(NODES, [*"xxyyz", None], strict=True)]
    changes += [typed(placed_pod(dice, f"p{number}")) for number in range(12)]
    for step in range(60):
        if step % 15 == 0:
            spec, has_port, app = RULES[rules](dice), dice.random() < 0.3, dice.choice(APPS)
        for obj in changes:
            is_removed = step and dice.random() < 0.25
            for engine in engines:
                engine.remove(obj) if is_removed else engine.upsert(obj)
        app = dice.choice(APPS) if dice.random() < 0.2 else app
        document = pod(f"urgent-{step}", labels={"app": app, "ordinal": str(step)}, cpu=2, priority=5, **spec)
        probe = typed(with_port(document, 80) if has_port else document)
        kept, fresh = (answers(engine, probe) for engine in engines)
        assert kept == fresh
        changes = [some_change(dice)]


def test_preemptors_that_differ_only_in_labels_each_evict_the_pod_that_objects_to_them():
    objectors = (pod(f"not-{app}", nodeName="n", affinity=anti_affinity(term({"app": app}))) for app in APPS)
    engine = engine_with(node("n"), *objectors)
    for app in APPS:
        _, _, preemption = answers(engine, typed(pod("urgent", labels={"app": app}, priority=9)))
        assert [victim.name for victim in preemption.victims] == [f"not-{app}"]


IN_THE_WAY = {
    "host port": lambda name, **spec: with_port(pod(name, **spec), 80),
    "anti-affinity": lambda name, **spec: pod(name, affinity=anti_affinity(term({"app": "web"})), **spec),
    "spread": lambda name, **spec: pod(name, cpu=4, topologySpreadConstraints=[spread({"app": "web"})], **spec),
}


def pods_moved(make, count):
    """Let a StatefulSet's pods preempt on half of the nodes, and count how often a pod joins or leaves a node."""
    nodes = [node(f"n{i}", cpu=4, zone=f"z{i % 3}") for i in range(count)]
    engine = engine_with(*nodes, *(make(f"old-{i}", labels={"app": "web"}, nodeName=f"n{i}") for i in range(count)))
    for i in range(count // 2):
        urgent = make(f"web-{i}", labels={"app": "web", "ordinal": str(i)}, priority=9)
        assert len(engine.place(typed(urgent), preempt=True).victims) == 1
    return engine.cluster.nodes.pod_changes.version


@pytest.mark.parametrize("rule", IN_THE_WAY)
def test_dry_runs_grow_no_faster_than_the_preemptors(rule):
    assert pods_moved(IN_THE_WAY[rule], 60) <= 5 * pods_moved(IN_THE_WAY[rule], 15)


def test_a_pod_that_fits_its_nominated_node_causes_no_dry_run_on_other_nodes():
    nominees = [
        IN_THE_WAY["anti-affinity"](f"web-{name}", labels={"app": "web"}) | {"status": {"nominatedNodeName": name}}
        for name in NODES
    ]
    engine = engine_with(*map(node, NODES), *nominees)
    before = engine.cluster.nodes.pod_changes.version
    assert [engine.decide(typed(nominee)).node for nominee in nominees] == NODES
    assert engine.cluster.nodes.pod_changes.version == before
