"""An outage is not passed on the strength of a control plane, or of a new node, that may be lost with it."""

import json

import pytest

import berth
from berth.model.labels import ZONE
from tests.release.test_json import GROUP
from tests.support.objects import node
from tests.whatif.questions import running, served, simulate
from tests.whatif.test_provisioning import POOL, pool

ROLE = "node-role.kubernetes.io/control-plane"


def levels(result, code):
    return {finding.level for finding in result.findings if finding.code == code}


def control_plane(zones, role=ROLE):
    taints = [{"key": ROLE, "effect": "NoSchedule"}]
    name = role.rpartition("/")[2]
    return [node(f"{name}-{at}", zone=zone, labels={role: ""}, taints=taints) for at, zone in enumerate(zones)]


CONTROL_PLANES = {
    "its only node": (control_plane("a"), "unknown"),
    "two of three": (control_plane("aab"), "unknown"),
    "one of two": (control_plane("ab"), "unknown"),
    "one of three": (control_plane("abc"), "fits"),
    "etcd apart": (
        [*control_plane("ab"), *control_plane("abc", "node-role.kubernetes.io/etcd")],
        "fits",
    ),
    "elsewhere": (control_plane("b"), "fits"),
}


@pytest.mark.parametrize(("masters", "verdict"), CONTROL_PLANES.values(), ids=list(CONTROL_PLANES))
def test_no_pod_comes_back_without_a_control_plane(masters, verdict):
    simulation = simulate(*masters, node("a1", zone="a"), node("b1", zone="b"), *running("web", ["a1"]))
    assert berth.resilience(simulation, by="zone").verdict == verdict
    assert berth.plan(simulation, lose=f"{ZONE}=a").verdict == verdict


def test_a_lone_control_plane_node_that_runs_workloads():
    cluster = node("a"), node("b"), node("c"), node("z", labels={ROLE: ""}), *running("web", "az")
    assert levels(berth.resilience(simulate(*cluster), by="node"), "control-plane-lost") == {"note"}


def test_a_survivor_needs_no_control_plane():
    cluster = *control_plane("a"), node("a1", zone="a"), node("b1", zone="b"), *running("web", ["a1", "b1"])
    result = berth.resilience(simulate(*cluster), by="zone")
    assert (result.verdict, levels(result, "control-plane-lost")) == ("fits", {"note"})


@pytest.mark.parametrize(("labels", "verdict"), [({}, "unknown"), ({ZONE: "b"}, "fits"), ({ZONE: "a"}, "does-not-fit")])
def test_a_template_with_no_zone_may_start_in_the_lost_one(tmp_path, labels, verdict):
    template = {"labels": labels, "allocatable": {"cpu": "4", "memory": "16Gi"}}
    group = GROUP | {"min_nodes": 0, "max_nodes": 3, "template": template}
    (tmp_path / "groups.json").write_text(json.dumps({"node_groups": [group]}))
    web = running("web", ["a1"], cpu=1, nodeSelector={"pool": "pool"})
    simulation = simulate(node("a1", zone="a"), *web, nodegroups=tmp_path / "groups.json")
    assert berth.plan(simulation, lose=f"{ZONE}=a").verdict == verdict
    assert berth.resilience(simulation, by="zone").verdict == verdict


def test_karpenters_new_node_may_start_in_the_lost_rack():
    racked = served(node("n", zone="a", labels={POOL: "general", "rack": "1"}))
    result = berth.resilience(simulate(racked, pool(), *running("web", "n", cpu=1)), by="rack")
    assert levels(result, "new-node-may-be-lost") == {"unknown"}


def test_resilience_says_why_no_node_is_added():
    cluster = served(node("n", labels={POOL: "general"})), pool(limits={"cpu": 4}), *running("web", "n", cpu=1)
    [note] = [each for each in berth.resilience(simulate(*cluster)).findings if each.code == "no-new-node"]
    assert "would add no node from the pool general: its limit is 4 cpu" in note.message
