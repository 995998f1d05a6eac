"""A node's loss that is worked out without a run must end as a run does, with any seed."""

import random

import pytest

from berth.model.labels import HOSTNAME, ZONE
from berth.whatif.resilience.baseline import at_rest
from berth.whatif.resilience.sure_losses import SureLosses
from tests.support.objects import affinity, anti_affinity, node, spread, term
from tests.whatif.questions import disruption_budget, running, served, simulate

WEB = {"app": "web"}
NODES = [node(f"{zone}{number}", zone=zone) for zone in "ab" for number in range(4)]
SMALL = [node(f"c{number}", zone="c", cpu="100m") for number in range(4)]


def sure_and_simulated(documents, seeds=(0,)):
    """Return, by node, the loss as it is worked out after a run of every loss, and as each seed simulates it."""
    with at_rest(simulate(*documents)) as (baseline, _):
        sure, found = SureLosses(baseline.simulation), {}
        for domain in baseline.domains("node"):
            for seed in seeds:
                with baseline.losing(domain, seed) as run:
                    losses = run.losses.read(run.outcome.pods)
                    found.setdefault(domain.value, set()).add(losses)
                    for loss in losses:
                        sure.learn(run, loss.workload, loss.replicas)
        return {name: (sure.of(baseline.simulation.engine.node(name)), ends) for name, ends in found.items()}


def web(**spec):
    return running("web", ["a0", "a0", "b0"], cpu="500m", **spec)


def quota(**hard):
    metadata = {"name": "quota", "namespace": "default"}
    return served({"apiVersion": "v1", "kind": "ResourceQuota", "metadata": metadata, "spec": {"hard": hard}})


def scaled(documents, replicas):
    return [it if it["kind"] == "Pod" else it | {"spec": it["spec"] | {"replicas": replicas}} for it in documents]


CASES = {
    "plain pods": (web(), True),
    "a budget that is broken for a while": ([*web(), served(disruption_budget("web", minAvailable=2))], True),
    "hostname anti-affinity": (running("web", ["a0", "b0"], affinity=anti_affinity(term(WEB))), True),
    "zone affinity": (web(affinity=affinity(term(WEB, ZONE))), True),
    "zone spread": (web(topologySpreadConstraints=[spread(WEB)]), True),
    "a wide quota": ([*web(), quota(pods="10")], True),
    "a tight quota": ([*web(), quota(**{"count/pods": "4"})], False),
    "zone spread, with a full zone": ([*SMALL, *web(topologySpreadConstraints=[spread(WEB)])], False),
    "too few domains": (web(topologySpreadConstraints=[spread(WEB, minDomains=3)]), False),
    "hostname spread": (web(topologySpreadConstraints=[spread(WEB, HOSTNAME)]), False),
    "zone anti-affinity": (running("web", ["a0"], affinity=anti_affinity(term(WEB, ZONE))), False),
    "hostname affinity": (web(affinity=affinity(term(WEB))), False),
    "few nodes with room": ([*web(), *running("big", ["a2", "a3", "b0", "b1", "b2", "b3"], cpu="3600m")], False),
    "it stays on an unreachable node": (web(tolerations=[{"operator": "Exists"}]), False),
    "it may go to the lost node": (web(tolerations=[{"operator": "Exists", "effect": "NoSchedule"}]), False),
    "it may go to a Windows node": ([node("w", labels={"kubernetes.io/os": "windows"}), *web()], False),
    "it may go to another architecture": ([node("r", arch="arm64"), *web()], False),
    "its image runs on both architectures": ([node("r", arch="arm64"), *web(), *running("like", ["r"])], True),
    "it is being scaled down": (scaled(web(), 2), False),
    "it is being scaled up": (scaled(web(), 4), False),
}


@pytest.mark.parametrize(("documents", "is_sure"), CASES.values(), ids=list(CASES))
def test_which_losses_are_sure(documents, is_sure):
    sure, simulated = sure_and_simulated([*NODES, *documents])["a0"]
    assert (sure is not None) == is_sure
    assert not is_sure or simulated == {sure}


def random_cluster(dice):
    names = [f"n{number}" for number in range(10)]
    documents = [node(name, cpu=dice.choice([2, 2, 3]), zone=f"z{at % 2}") for at, name in enumerate(names)]
    for app in "abcde":
        own, other = {"app": app}, {"app": dice.choice("abcde")}
        rules = [
            {},
            {"affinity": anti_affinity(term(dice.choice([own, other])))},
            {"affinity": affinity(term(other, ZONE))},
            {"topologySpreadConstraints": [spread(dice.choice([own, other]))]},
        ]
        homes = dice.sample(names, dice.randint(1, 5))
        documents += running(app, homes, cpu=dice.choice(["300m", "600m", "1"]), **dice.choice(rules))
        documents += [served(disruption_budget(app, minAvailable=dice.randint(1, 4)))] if dice.random() < 0.5 else []
    return documents


@pytest.mark.parametrize("seed", [*range(6), *(pytest.param(seed, marks=pytest.mark.long) for seed in range(6, 150))])
def test_a_sure_loss_ends_as_every_run_does(seed):
    found = sure_and_simulated(random_cluster(random.Random(seed)), seeds=range(3)).values()
    assert all(simulated == {sure} for sure, simulated in found if sure is not None)
