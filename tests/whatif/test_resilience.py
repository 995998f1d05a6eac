import json
import random

import pytest

import berth
from berth.model.labels import HOSTNAME, ZONE
from tests.release.test_json import berth as run_command
from tests.support.objects import anti_affinity, deployment, job, node, pod, spread, term
from tests.whatif import test_provisioning as karpenter
from tests.whatif.questions import disruption_budget, priority_class, running, served, simulate, write

ZONES = [node("a1", zone="a"), node("a2", zone="a"), node("b1", zone="b"), node("b2", zone="b")]
WEB = {"app": "web"}


def owned(kind, name, homes, **spec):
    """Return a served StatefulSet or DaemonSet with a pod on each of the nodes."""
    pods = [pod(f"{name}-{at}", labels={"app": name}, nodeName=home, **spec) for at, home in enumerate(homes)]
    owner = deployment(name, len(homes), **spec) | {"kind": kind}
    if kind == "DaemonSet":
        del owner["spec"]["replicas"]
    return [served(owner), *(served(document, (kind, name), phase="Running") for document in pods)]


def losses(result, value):
    [scenario] = [scenario for scenario in result.scenarios if scenario.value == value]
    return [
        (workload.workload.name, workload.replicas, workload.surviving, workload.recovered, workload.harm)
        for workload in scenario.workloads
    ]


def fixes(result, name):
    return [fix.description for fix in result.fixes if fix.object.name == name]


def codes(result):
    return {finding.code for finding in result.findings}


def every_harm():
    return [
        *ZONES,
        *running("three", ["a1", "a2", "b1"]),
        *running("apart", ["a1", "a2", "b1", "b2"], affinity=anti_affinity(term({"app": "apart"}))),
        *running("guarded", ["a1", "b1"]),
        disruption_budget("guarded", minAvailable=2),
        *running("lone", ["a1"]),
        *owned("StatefulSet", "db", ["a1"]),
        *owned("DaemonSet", "agent", ["a1", "a2", "b1", "b2"], tolerations=[{"operator": "Exists"}]),
    ]


def test_workloads_and_scenarios_are_ranked_by_harm_and_plan_shows_the_same():
    simulation = simulate(*every_harm())
    result = berth.resilience(simulation)
    assert losses(result, "a1") == [
        ("db", 1, 0, 0, "down"),
        ("lone", 1, 0, 1, "interrupted"),
        ("guarded", 2, 1, 1, "below-budget"),
        ("apart", 4, 3, 0, "reduced"),
        ("three", 3, 2, 1, "recovers"),
    ]
    ranked = [(scenario.value, scenario.group) for scenario in result.scenarios]
    assert ranked == [("a", 1), ("a1", 2), ("b", 3), ("b1", 4), ("a2", 5), ("b2", 5)]
    assert result.verdict == "does-not-fit"
    assert "stays Terminating" in result.scenarios[0].workloads[0].message
    assert berth.plan(simulation, lose=f"{HOSTNAME}=a1").losses == result.scenarios[1].workloads
    assert berth.resilience(simulation) == result


def test_each_harm_gets_a_fix():
    result = berth.resilience(simulate(*every_harm()), by="node")
    assert fixes(result, "db") == ["in an outage, delete the lost Node objects once their machines are sure to be off"]
    assert fixes(result, "lone")[0].startswith(f"spread 2 replicas over {HOSTNAME}")
    assert "add 1 node like a1" in fixes(result, "apart")
    assert fixes(result, "guarded")[0] == "run 3 replicas of Deployment default/guarded"
    assert fixes(result, "guarded")[1].startswith("spread 3 replicas")
    assert fixes(result, "three") == []
    assert [(undrainable.node, undrainable.blocked_by) for undrainable in result.undrainable] == [
        ("a1", ("default/guarded",)),
        ("a2", ()),
        ("b1", ("default/guarded",)),
        ("b2", ()),
    ]


def test_a_fix_that_does_not_hold_is_not_offered():
    pinned = running("web", ["a1"], nodeSelector={ZONE: "a"})
    result = berth.resilience(simulate(*ZONES, *pinned), by="zone")
    assert (losses(result, "a"), result.fixes) == ([("web", 1, 0, 0, "down")], ())


def test_a_lost_zone_still_counts_for_spread_unless_taints_are_honoured():
    web = running("web", ["a1", "a2", "b1", "b2"], topologySpreadConstraints=[spread(WEB)])
    result = berth.resilience(simulate(*ZONES, *web), by="zone")
    assert losses(result, "a") == [("web", 4, 2, 0, "reduced")]
    assert fixes(result, "web")[0] == "set nodeTaintsPolicy: Honor in its topologySpreadConstraints"
    assert result.fits


def test_nodes_for_a_lost_zone_are_added_in_another():
    web = running("web", ["a1", "a2", "b1", "b2"], cpu=3)
    assert fixes(berth.resilience(simulate(*ZONES, *web), by="zone"), "web") == [
        f"add 2 nodes like a1, a2, with {ZONE} set to b"
    ]


def test_a_pod_that_is_not_ready_does_not_survive():
    web = running("web", ["a1", "b1"])
    web[-1]["status"]["conditions"] = [{"type": "Ready", "status": "False"}]
    assert losses(berth.resilience(simulate(*ZONES, *web)), "a") == [("web", 2, 0, 1, "interrupted")]


def test_a_job_that_restarts_is_no_outage():
    worker = served(
        pod("j-0", labels={"app": "j"}, nodeName="a1", restartPolicy="Never"), ("Job", "j"), phase="Running"
    )
    worker["metadata"]["ownerReferences"][0]["apiVersion"] = "batch/v1"
    assert losses(berth.resilience(simulate(*ZONES, served(job("j")), worker)), "a") == [("j", 1, 0, 1, "recovers")]


@pytest.mark.parametrize(("priority", "fits"), [(0, False), (-1, True)])
def test_a_victim_of_preemption_counts_unless_it_is_a_placeholder(priority, fits):
    classes = [served(priority_class("high", 10)), served(priority_class("low", priority))]
    high = running("high", ["a"], cpu=3, priority=10, priorityClassName="high")
    low = running("low", ["b"], cpu=3, priority=priority, priorityClassName="low")
    result = berth.resilience(simulate(node("a", labels={"rack": "1"}), node("b"), *classes, *high, *low), by="rack")
    victims = [] if fits else [("low", 1, 0, 0, "down")]
    assert (losses(result, "1"), result.fits) == ([*victims, ("high", 1, 0, 1, "interrupted")], fits)


def test_a_workload_that_may_go_down_can_be_accepted():
    cluster = [*ZONES, *owned("StatefulSet", "db", ["a1"]), *owned("StatefulSet", "cache", ["b1"])]
    assert not berth.resilience(simulate(*cluster, accept="no-replica-left:sts/db")).fits
    assert berth.resilience(simulate(*cluster, accept=["no-replica-left:sts/db", "no-replica-left:sts/cache"])).fits


def test_the_manifests_are_carried_out_before_anything_is_lost():
    cluster = [*ZONES, *running("web", ["a1"], cpu=1), disruption_budget("web", minAvailable=1)]
    assert losses(berth.resilience(simulate(*cluster)), "a") == [("web", 1, 0, 1, "interrupted")]
    apart = deployment("web", 4, cpu=3, image="images.invalid/app:2")
    result = berth.resilience(simulate(*cluster, apart))
    # The replacements have the new template, which is too large to share a node.
    assert losses(result, "a") == [("web", 4, 2, 0, "reduced")]
    assert [undrainable.blocked_by for undrainable in result.undrainable] == [()] * 4
    too_large = berth.resilience(simulate(*cluster, deployment("new", cpu=9)))
    assert (too_large.verdict, [stuck.object.name for stuck in too_large.stuck]) == ("does-not-fit", ["new"])


def test_a_jobs_pod_that_the_manifests_preempt_still_counts_as_failed_in_an_outage():
    worker = served(pod("j-0", labels={"app": "j"}, nodeName="a1", cpu=3), ("Job", "j"), phase="Running")
    cluster = [*ZONES, served(job("j", cpu=3, job_spec={"backoffLimit": 1})), worker, served(priority_class("high", 9))]
    urgent = deployment("urgent", cpu=3, priorityClassName="high", nodeSelector={HOSTNAME: "a1"})

    def harms(*manifests):
        scenarios = berth.resilience(simulate(*cluster, *manifests), by="node").scenarios
        return [loss.recovered for one in scenarios for loss in one.workloads if loss.workload.name == "j"]

    assert (harms(), harms(urgent)) == ([1], [0])


def test_a_quota_counts_the_pods_of_the_manifests():
    quota = {"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": "q", "namespace": "default"}}
    quota = served(quota | {"spec": {"hard": {"count/pods": "2"}}}, used={"count/pods": "1"})
    result = berth.resilience(simulate(*ZONES, quota, *running("web", ["a1"]), deployment("web", 2)), by="node")
    assert "exceeded quota" in result.scenarios[0].workloads[0].message


def test_an_operators_pod_makes_the_verdict_unknown():
    operated = served(pod("kafka-0", nodeName="a1"), ("Kafka", "kafka"), phase="Running")
    result = berth.resilience(simulate(*ZONES, operated))
    assert result.verdict == "unknown" and "unknown-owner" in codes(result)


def test_an_outcome_that_depends_on_ties_is_unknown():
    """`large` comes back only if it is scheduled before `small`, which prefers the one node with room for it."""
    nodes = [node("a", cpu=5, labels={"rack": "1"}), node("b", cpu=3), node("c", cpu=2)]
    result = berth.resilience(simulate(*nodes, *running("large", "a", cpu=3), *running("small", "a", cpu=2)), by="rack")
    assert result.verdict == "unknown" and "depends-on-chance" in codes(result)


@pytest.mark.parametrize(("zones", "harm"), [("a", "down"), ("ab", "interrupted")])
def test_karpenter_adds_a_node_but_not_in_the_lost_zone(zones, harm):
    cluster = [karpenter.full()[0], karpenter.pool(karpenter.rule(ZONE, *zones)), *running("web", "n", cpu=3)]
    result = berth.resilience(simulate(*cluster))
    assert {scenario.value: scenario.harm for scenario in result.scenarios} == {"a": harm, "n": "interrupted"}
    assert "needs-new-nodes" in codes(result)


def test_a_time_limit_never_gives_a_pass():
    simulation = simulate(*ZONES, *running("web", ["a1", "b1"]))
    result = berth.resilience(simulation, time_limit=0)
    assert (result.verdict, result.not_tried, codes(result)) == ("unknown", 10, {"not-finished"})
    assert berth.resilience(simulation, time_limit=3600).fits


def test_nodes_that_no_scenario_loses_are_named_and_a_mistyped_label_is_an_error():
    simulation = simulate(*ZONES, node("c", labels={"example.com/rack": "1"}))
    assert berth.resilience(simulation).warnings == (
        f"the label {ZONE} is missing on 1 node (c), which no loss by zone includes",
    )
    with pytest.raises(berth.InputError, match=r"no node has the label 'rack'; did you mean example\.com/rack"):
        berth.resilience(simulation, by="rack")


def random_cluster(dice):
    names = [f"n{number}" for number in range(4)]
    documents = [node(name, cpu=dice.choice([4, 8]), zone=f"z{at % 2}") for at, name in enumerate(names)]
    for app in "abc":
        rules = dice.choice([{}, {}, {"affinity": anti_affinity(term({"app": app}))}])
        homes = dice.sample(names, dice.randint(1, 3)) if rules else dice.choices(names, k=dice.randint(1, 3))
        documents += running(app, homes, cpu="500m", **rules)
        limit = dice.choice([None, {"minAvailable": 1}, {"minAvailable": 2}, {"maxUnavailable": 1}])
        documents += [served(disruption_budget(app, **limit))] if limit else []
    return documents


@pytest.mark.parametrize("seed", range(6))
def test_every_loss_and_drain_ends_as_it_does_in_a_plan(seed):
    simulation = simulate(*random_cluster(random.Random(seed)))
    result = berth.resilience(simulation)
    for scenario in result.scenarios:
        selector = f"{HOSTNAME if scenario.node else ZONE}={scenario.value}"
        assert berth.plan(simulation, lose=selector).losses == scenario.workloads
    stuck = {name: berth.plan(simulation, drain=name).stuck for name in result.usage}
    assert {undrainable.node: undrainable.stuck for undrainable in result.undrainable} == {
        name: why for name, why in stuck.items() if why
    }


def test_the_command_prints_each_format(tmp_path):
    file = write(tmp_path / "cluster.json", *every_harm())
    status, output = run_command("resilience", "--offline", "-f", file, "-o", "json")
    zone, one, *_ = json.loads(output)["scenarios"]
    assert (status, one["node"], zone["zone"], "zone" in one) == (1, "a1", "a", False)
    _, output = run_command("resilience", "--offline", "-f", file)
    output = output.decode()
    assert "Losing any one of 2 nodes (a2, b2)" in output
    assert "1 workload would be left with no replica, in 2 of 6 scenarios." in output
    assert b"no replica left" in run_command("resilience", "--offline", "-f", file, "-o", "html")[1]


def test_a_messy_cluster_fits_on_a_screen_with_the_worst_first(tmp_path):
    pinned = [
        document
        for home in ("a1", "a2", "b1", "b2")
        for document in running(f"on-{home}", [home], nodeSelector={HOSTNAME: home})
    ]
    file = write(tmp_path / "cluster.json", *every_harm(), *pinned)
    brief, whole, outage = (
        run_command(*arguments, "--offline", "-f", file)[1].decode()
        for arguments in (["resilience"], ["resilience", "--show-all"], ["plan", "--lose", "a"])
    )
    assert len(brief.splitlines()) <= 45 and brief.count("\nLosing ") == 1 and whole.count("\nLosing ") == 6
    assert "zone b (2 nodes): default/on-b1, default/on-b2 (no replica left)" in brief
    assert "rule out every node that is left" in brief and "untolerated taint" not in brief
    assert "What holds up drains" in brief and "Nodes that cannot be drained" in whole
    assert "old pod stays Terminating" in outage and "delete the Node" in outage
