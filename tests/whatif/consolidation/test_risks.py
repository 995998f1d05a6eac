"""What a plan must not do, or must warn of, though the scheduler would find every pod a node."""

import pytest

from benchmarks.objects import volume
from berth.model.labels import HOSTNAME, INSTANCE_TYPE, OS, ZONE
from tests.support.objects import job, pod
from tests.whatif.consolidation.test_consolidate import (
    CLAIM,
    DB,
    KARPENTER,
    MOUNT,
    changed,
    consolidated,
    nodes,
    reasons,
    with_pod,
)
from tests.whatif.questions import running, served
from tests.whatif.test_provisioning import CAPACITY_TYPE, POOL, pool
from tests.whatif.test_resilience import codes

PINNED = running("web", "b", nodeSelector={HOSTNAME: "b"})
OTHER_IMAGE = running("db", "a", image="r.test/db:1")
AKS = {"kubernetes.azure.com/agentpool": "sys", "kubernetes.azure.com/mode": "system"}


def budgets(*entries):
    return [*nodes("a", labels={POOL: "general"}), *nodes("b"), pool(disruption={"budgets": entries})]


STAYS = {
    "etcd": ([*nodes("a", labels={"node-role.kubernetes.io/etcd": "true"}), *nodes("b")], "control plane", None),
    "Fargate": ([*nodes("a", labels={"eks.amazonaws.com/compute-type": "fargate"}), *nodes("b")], "virtual", None),
    "a system pool": ([*nodes("a", labels=AKS), *nodes("b")], "system pool of AKS", None),
    "a budget of 0": ([*budgets({"nodes": "0"}), *DB], "allows no Underutilized node", "node-pool-budget"),
    "a budget for empty nodes": (budgets({"nodes": "0%", "reasons": ["Empty"]}), "no Empty node", "node-pool-budget"),
    "a finalizer": ([*nodes("ab"), *with_pod(DB, finalizers=["x.test/y"])], "finalizer x.test/y", "pod-finalizer"),
    "an unused local volume": (
        [*nodes("ab"), served(CLAIM, phase="Bound"), volume("disk", HOSTNAME, "a", "data")],
        "the claim default/data, which no pod uses",
        None,
    ),
    "Windows": ([*nodes("a"), *nodes("b", labels={OS: "windows"}), *DB], "runs windows", "may-not-start"),
    "arm64": ([*nodes("a"), *nodes("b", arch="arm64"), *OTHER_IMAGE], "from amd64 to arm64", "other-architecture"),
}


@pytest.mark.parametrize(("documents", "reason", "code"), STAYS.values(), ids=list(STAYS))
def test_a_node_stays_unless_the_risk_is_accepted(documents, reason, code):
    result = consolidated(*documents, *PINNED)
    assert (result.remove, result.fits) == ((), True) and reason in reasons(result)["a"]
    if code:
        assert f"--accept {code}:" in reasons(result)["a"]
        assert consolidated(*documents, *PINNED, load={"accept": code}).remove == ("a",)


STATIC = served(pod("proxy-a", nodeName="a"), ("Node", "a"), phase="Running")
STATIC = changed(STATIC, annotations={"kubernetes.io/config.source": "file", "kubernetes.io/config.mirror": "x"})
LEAVING = changed(*nodes("b"), deletionTimestamp="2026-01-01T00:00:00Z")
NIGHTLY = served(job("nightly", cpu=6))
NIGHTLY |= {"kind": "CronJob", "spec": {"schedule": "0 0 * * *", "jobTemplate": {"spec": NIGHTLY["spec"]}}}
UNMATCHED = {"apiVersion": "kube-berth.io/v1", "kind": "ClusterAutoscalerStatus", "metadata": {"name": "status"}}
UNMATCHED = served(UNMATCHED | {"groups": [{"name": "asg", "minSize": 2, "maxSize": 2, "target": 2}]})
GOES = {
    "nothing": ([*nodes("ab"), *DB], None),
    "its image runs on arm64": ([*nodes("a"), *nodes("b", arch="arm64"), *DB], None),
    "a budget for another reason": ([*budgets({"nodes": "0", "reasons": ["Drifted"]}), *DB], None),
    "a scheduled budget": ([*budgets({"nodes": "0", "schedule": "0 9 * * *"}), *DB], "node-pool-budget"),
    "a static pod": ([*nodes("ab"), STATIC], "static-pod-lost"),
    "an unused zonal volume": ([*nodes("ab", zone="x"), served(CLAIM), volume("disk", ZONE, "x", "data")], None),
    "a workload at 0": ([*nodes("ab"), *running("idle", "", nodeSelector={HOSTNAME: "a"})], "no-node-left"),
    "a workload at 0 that fits elsewhere": ([*nodes("ab"), *running("idle", "")], None),
    "a CronJob": ([*nodes("a", cpu=8), *nodes("b"), NIGHTLY], "no-node-left"),
    "a CronJob that Karpenter serves": (
        [*nodes("a", cpu=8, labels={POOL: "general"}), *nodes("b"), pool(), NIGHTLY],
        None,
    ),
    "a group with no known minimum": ([*nodes("a", labels={POOL: "general"}), *nodes("b")], "node-group"),
    "a minimum with no known nodes": ([*nodes("ab"), UNMATCHED], "node-group"),
    "one node": ([*nodes("ab"), *running("db", "ab")], "less-resilient"),
    "spot": ([*nodes("a"), *nodes("b", labels={CAPACITY_TYPE: "spot"}), *DB], "less-resilient"),
    "a node that is being deleted": ([*nodes("a"), LEAVING, *DB], "node-leaving"),
}


@pytest.mark.parametrize(("documents", "code"), GOES.values(), ids=list(GOES))
def test_a_node_goes_with_a_finding(documents, code):
    result = consolidated(*documents, *PINNED)
    assert (result.remove, codes(result) - {"missing-budgets"}) == (("a",), {code} - {None})
    assert result.fits == (code != "node-leaving")


def test_a_node_that_is_being_removed_does_not_count_towards_a_minimum():
    taints = [{"key": "karpenter.sh/disrupted", "effect": "NoSchedule"}]
    going = changed(*nodes("a", labels={POOL: "general"}, taints=taints), annotations={KARPENTER: "true"})
    result = consolidated(going, *nodes("bc", labels={POOL: "general"}), pool(replicas=2), *PINNED)
    assert result.remove == () and "at least 2 nodes" in reasons(result)["c"]


def test_volumes_that_the_dump_lacks_leave_the_answer_unknown():
    result = consolidated(*nodes("ab"), *PINNED, *running("db", "a", volumes=MOUNT), served(CLAIM, phase="Bound"))
    assert (result.verdict, result.remove) == ("unknown", ()) and "missing-volumes" in codes(result)
    assert "kubectl get pvc,pv" in reasons(result)["a"]


@pytest.mark.parametrize(("row", "is_warned_of"), [("", True), ("big,1,spot\n", False)])
def test_a_spot_node_at_the_ordinary_price(tmp_path, row, is_warned_of):
    (tmp_path / "prices").write_text(f"type,price,capacityType\nbig,3,\n{row}")
    spot = nodes("b", labels={CAPACITY_TYPE: "spot", INSTANCE_TYPE: "big"})
    assert ("no-spot-price" in codes(consolidated(*spot, *PINNED, prices=tmp_path / "prices"))) == is_warned_of
