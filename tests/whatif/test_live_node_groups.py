"""A live read and a snapshot hold what Karpenter and Cluster Autoscaler publish."""

import pytest

import berth
from berth.whatif.cluster_options import ClusterOptions
from berth.whatif.inputs import gather
from berth.whatif.snapshot import snapshot_lines
from tests.support.api import crd
from tests.support.objects import node
from tests.whatif.questions import write
from tests.whatif.test_provisioning import ASG, EKS, POOL, pool, rule, status, web


@pytest.fixture(scope="module", autouse=True)
def cluster(api):
    for kind in ("NodePool", "NodeClaim"):
        api.install_crd(crd("karpenter.sh", kind, f"{kind.lower()}s", namespaced=False))
    api.create_all([node("n", labels={POOL: "general"}), node("o", labels={EKS: "apps"})])
    for name in "no":
        api.patch("Node", name, {"spec": {"taints": None}})
    api.create(pool(rule("team", "x"), limits={"cpu": "8"}) | {"metadata": {"name": "general"}})
    api.create(status(ASG, time=""))


def growth(*sources, **options):
    return {group.name: group.add for group in berth.plan(berth.load(*sources, **options)).node_groups}


def test_the_cluster_and_its_snapshot_give_the_same_groups(plane, tmp_path):
    manifest, snapshot = write(tmp_path / "web.json", web(5)), tmp_path / "snapshot.json"
    inventory, *_ = gather((), cluster=ClusterOptions(plane.kubeconfig))
    snapshot.write_bytes(b"".join(snapshot_lines(inventory, cluster="test", taken_at="2026-01-01T00:00:00Z")))
    want = {"general": 1, "apps": 2}
    assert growth(manifest, kubeconfig=plane.kubeconfig) == growth(snapshot, manifest, offline=True) == want


def test_permission_to_get_the_one_config_map_is_enough(api, tmp_path):
    nodes = {"apiGroups": [""], "resources": ["nodes"], "verbs": ["list"]}
    one = {
        "apiGroups": [""],
        "resources": ["configmaps"],
        "resourceNames": ["cluster-autoscaler-status"],
        "verbs": ["get"],
    }
    limited = api.service_account_kubeconfig("limited", [nodes, one])
    assert growth(write(tmp_path / "web.json", web(5)), kubeconfig=limited) == {"apps": 2}
