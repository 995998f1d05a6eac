"""A pool upgrade under its group's limits and Karpenter's rules, and what the new nodes do not inherit."""

import json

import pytest

import berth
from benchmarks.objects import volume
from berth.model.labels import ARCH, HOSTNAME, INSTANCE_TYPE, ZONE
from tests.release.test_json import GROUP
from tests.support.objects import node
from tests.whatif.consolidation.test_consolidate import CLAIM, KARPENTER, changed, nodes, with_pod
from tests.whatif.questions import running, served, simulate
from tests.whatif.test_devices import CLASS, TEMPLATE, gpu_node, training
from tests.whatif.test_provisioning import POOL, pool
from tests.whatif.test_resilience import codes

OLD, WEB = nodes("ab", labels={POOL: "general", INSTANCE_TYPE: "m5.xlarge"}), running("web", "ab")
HELD = with_pod(WEB, annotations={KARPENTER: "true"})
MARKED = [OLD[0], changed(OLD[1], annotations={KARPENTER: "true"})]
GRACEFUL = pool()
GRACEFUL["spec"]["template"]["spec"]["terminationGracePeriod"] = "1h"


def with_budget(**budget):
    return [*OLD, *WEB, pool(disruption={"budgets": [{"nodes": "0", **budget}]})]


UPGRADES = {
    "a surge may exceed the limit": ([*OLD, *WEB, pool(limits={"cpu": 8})], {}, None),
    "larger nodes": ([*OLD, *WEB, pool(limits={"cpu": 8})], {"new_shape": "cpu=8"}, "over-group-limit"),
    "fewer, larger nodes": ([*OLD, *WEB, pool(limits={"cpu": 8})], {"new_shape": "cpu=8", "new_count": 1}, None),
    "more nodes": ([*OLD, *WEB, pool(limits={"nodes": 2})], {"new_count": 3}, "over-group-limit"),
    "a protected pod": ([*OLD, *HELD, pool()], {}, "karpenter-waits"),
    "a protected pod, with a grace period": ([*OLD, *HELD, GRACEFUL], {}, None),
    "a protected node, with a grace period": ([*MARKED, *WEB, GRACEFUL], {}, "karpenter-waits"),
    "a budget of 0": (with_budget(), {}, "karpenter-waits"),
    "a budget for another reason": (with_budget(reasons=["Empty"]), {}, None),
    "a scheduled budget": (with_budget(schedule="0 9 * * *"), {}, None),
}


@pytest.mark.parametrize(("documents", "options", "code"), UPGRADES.values(), ids=list(UPGRADES))
def test_an_upgrade_of_a_node_pool(documents, options, code):
    plan = berth.plan(simulate(*documents), replace=f"{POOL}=general", **options)
    assert (plan.verdict, codes(plan) - {"missing-budgets"}) == (("unknown", {code}) if code else ("fits", set()))


@pytest.mark.parametrize(("count", "verdict"), [(2, "fits"), (3, "unknown")])
def test_an_upgrade_ends_within_its_groups_maximum(tmp_path, count, verdict):
    (tmp_path / "groups.json").write_text(json.dumps({"node_groups": [GROUP | {"max_nodes": 2}]}))
    simulation = simulate(*nodes("ab", labels={"pool": "pool"}), *WEB, nodegroups=tmp_path / "groups.json")
    assert berth.plan(simulation, replace="pool=pool", new_count=count).verdict == verdict


@pytest.mark.parametrize(("shape", "fits"), [("cpu=16", False), ("cpu=4,pods=50", True)])
def test_another_size_is_another_instance_type(shape, fits):
    simulation = simulate(*OLD, *running("web", "ab", nodeSelector={INSTANCE_TYPE: "m5.xlarge"}))
    assert berth.plan(simulation, replace=f"{POOL}=general", new_shape=shape).fits == fits


@pytest.mark.parametrize(("shape", "fits"), [(None, True), ("plain", False)])
def test_another_instance_type_does_not_have_the_old_ones_devices(shape, fits):
    cluster = *gpu_node("a", 1), *nodes("b", labels={INSTANCE_TYPE: "plain"}), CLASS, TEMPLATE, *training(["a"])
    assert berth.plan(simulate(*cluster), replace=f"{HOSTNAME}=a", new_shape=shape).fits == fits


@pytest.mark.parametrize(("replaced", "is_lost"), [("a", True), ("b", False)])
def test_a_local_volume_that_no_pod_uses_goes_with_its_node(replaced, is_lost):
    simulation = simulate(*OLD, *WEB, served(CLAIM, phase="Bound"), volume("disk", HOSTNAME, "a", "data"))
    assert ("local-volume-lost" in codes(berth.plan(simulation, replace=f"{HOSTNAME}={replaced}"))) == is_lost


def test_another_architecture_is_warned_of():
    plan = berth.plan(simulate(*OLD, *WEB), replace=f"{POOL}=general", new_label=f"{ARCH}=arm64")
    assert plan.fits and "moves from amd64 to arm64" in plan.warnings[0]


def test_the_first_spare_node_is_for_the_zone_that_has_none():
    old = [node(f"{zone}1", zone=zone, labels={"pool": "main"}) for zone in "abc"]
    plan = berth.plan(
        simulate(*old, *running("web", ["c1"], nodeSelector={ZONE: "c"})), replace="pool=main", new_count=2
    )
    assert (plan.fits, plan.upgrade.nodes_needed) == (False, 3)
