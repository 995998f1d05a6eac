"""Which version's rules a what-if follows, and what it does with inputs that are newer than Berth."""

import json

import pytest

import berth
from berth.manifests.scheduler_config import read_scheduler_config
from berth.whatif.cluster_options import ClusterOptions
from berth.whatif.inputs import gather
from berth.whatif.snapshot import snapshot_lines
from tests.engine.engines import arguments, config
from tests.support.objects import anti_affinity, deployment, node, pod, term
from tests.whatif.questions import disruption_budget, priority_class, running, served, simulate

NODE = served(node("a"), **node("a")["status"])
BUSY = served(pod("busy", nodeName="a"), phase="Running")


def outcome(*documents, **options):
    result = berth.plan(simulate(*documents, **options))
    return result.verdict, sorted({finding.code for finding in result.findings})


def with_kubelet(name, version):
    return served(node(name), **node(name)["status"], nodeInfo={"kubeletVersion": version})


@pytest.mark.parametrize("ask", [berth.plan, berth.explain, berth.capacity])
def test_every_answer_says_that_it_followed_the_newest_kubelet(ask):
    nodes = with_kubelet("a", "v1.33.5-eks-113cf36"), with_kubelet("b", "v1.36.1+rke2r1")
    simulation = simulate(*nodes, deployment("web"))
    result = ask(simulation)
    assert (result.kubernetes_version, result.kubernetes_version_source) == ("1.36", "kubelet")
    assert simulation.engine.features.balance_scores_change


def test_a_snapshot_records_the_servers_version_and_passes_it_on(plane, api, tmp_path):
    api.create(node("a"))
    sources = []
    for name in ("first.json", "second.json"):
        inventory = gather(sources, cluster=ClusterOptions(plane.kubeconfig))[0]
        sources = [tmp_path / name]
        sources[0].write_bytes(b"".join(snapshot_lines(inventory, cluster="test", taken_at="")))
    assert json.loads(sources[0].read_text())["kubernetesVersion"].startswith("v1.34.")
    assert berth.plan(berth.load(*sources)).kubernetes_version_source == "snapshot"
    assert berth.plan(berth.load(kubeconfig=plane.kubeconfig)).kubernetes_version_source == "server"


def test_a_version_outside_the_range_is_a_warning():
    assert outcome(NODE, BUSY, pod("p"), kubernetes_version="1.40") == ("fits", ["version-out-of-range"])


def test_pod_level_resources_follow_the_version():
    probe = pod("p")
    probe["spec"]["resources"] = {"requests": {"cpu": "5"}}
    assert outcome(NODE, BUSY, probe, kubernetes_version="1.34") == ("does-not-fit", [])
    assert outcome(NODE, BUSY, probe, kubernetes_version="1.33") == ("fits", ["field-dropped"])


@pytest.mark.parametrize(("version", "memory"), [("1.36", "1Gi"), ("1.37", "256Mi")])
def test_pod_level_requests_default_before_or_after_a_limit_range(version, memory):
    limits = {"limits": [{"type": "Container", "defaultRequest": {"memory": "256Mi"}}]}
    limit_range = {"apiVersion": "v1", "kind": "LimitRange", "metadata": {"name": "usual"}, "spec": limits}
    probe = pod("p")
    probe["spec"]["resources"] = {"limits": {"memory": "1Gi"}}
    (admitted,) = simulate(NODE, BUSY, limit_range, probe, kubernetes_version=version).unplaced
    assert admitted.spec.resources.requests == {"memory": memory}


SLA = served(node("a", taints=[{"key": "sla", "value": "950", "effect": "NoSchedule"}]), **node("a")["status"])
COMPARING = {"tolerations": [{"key": "sla", "operator": "Gt", "value": "900"}]}
GATE = "TaintTolerationComparisonOperators"
ODD_TAINT = served(node("a", taints=[{"key": "new", "effect": "NoLanding"}]), **node("a")["status"])
ODD_SELECTOR = {"matchLabels": {"app": "web"}, "matchExpressions": [{"key": "v", "operator": "Like", "values": ["1*"]}]}
REPELLING = served(pod("r", nodeName="a", affinity=anti_affinity(term({}) | {"labelSelector": ODD_SELECTOR})))
ODD_TOLERATION = {"tolerations": [{"key": "x", "operator": "Matches", "value": "a*"}]}

NEWER = {
    "a running pod's operator": ([NODE, served(pod("r", nodeName="a", **ODD_TOLERATION)), pod("p")], {}, "fits", []),
    "a pending pod's operator": ([NODE, served(pod("p", **ODD_TOLERATION))], {}, "unknown", ["unknown-value"]),
    "an untolerated effect": ([ODD_TAINT, BUSY, pod("p")], {}, "unknown", ["unknown-value"]),
    "a tolerated effect": ([ODD_TAINT, BUSY, pod("p", tolerations=[{"operator": "Exists"}])], {}, "fits", []),
    "anti-affinity that may match": ([NODE, REPELLING, deployment("web")], {}, "unknown", ["unknown-value"]),
    "anti-affinity that cannot": ([NODE, REPELLING, deployment("db")], {}, "fits", []),
    "a pod group": ([NODE, BUSY, pod("p", schedulingGroup={"podGroupName": "g"})], {}, "unknown", ["missing-kind"]),
    "Gt in a manifest": ([SLA, BUSY, pod("p", **COMPARING)], {}, "unknown", ["feature-gate"]),
    "Gt with its gate on": ([SLA, BUSY, pod("p", **COMPARING)], {GATE: True}, "fits", []),
    "Gt with its gate off": ([SLA, BUSY, pod("p", **COMPARING)], {GATE: False}, "does-not-fit", ["field-dropped"]),
    "Gt in a live pod that needs it": ([SLA, served(pod("p", **COMPARING))], {}, "unknown", ["feature-gate-may-help"]),
    "Gt in a live pod that does not": ([NODE, served(pod("p", **COMPARING))], {}, "fits", ["feature-gate-may-help"]),
}


@pytest.mark.parametrize(("documents", "gates", "verdict", "codes"), NEWER.values(), ids=list(NEWER))
def test_a_newer_value_matters_only_where_it_bears_on_the_subject(documents, gates, verdict, codes):
    assert outcome(*documents, feature_gates=gates) == (verdict, codes)


def test_an_unknown_value_in_a_manifest_is_an_error():
    with pytest.raises(berth.InputError, match=r"tolerations\[0\].operator: must be one of"):
        simulate(NODE, pod("p", **ODD_TOLERATION))


def written(*plugins):
    names = ("PrioritySort", "NodeResourcesFit", "DefaultBinder", *plugins)
    return {"plugins": {"multiPoint": {"enabled": [{"name": name} for name in names]}}}


IGNORED, DOUBTED = ("fits", ["setting-ignored"]), ("unknown", ["setting-ignored", "unknown-setting"])
CONFIGS = {
    "what 1.37 names": (
        config(
            {
                "plugins": written("NodeDeclaredFeatures", "GangScheduling")["plugins"] | {"placementScore": {}},
                **arguments("VolumeBinding", shape=[{"utilization": 0, "score": 10}]),
            }
        ),
        ("fits", []),
    ),
    "a top-level field": (config({}, warpFactor=9), IGNORED),
    "an empty extension point": (config({"plugins": {"afterLanding": {}}}), IGNORED),
    "a scoring strategy": (config(arguments("NodeResourcesFit", scoringStrategy={"type": "Cheapest"})), IGNORED),
    "an argument of a filter that skips the pod": (config(arguments("VolumeBinding", warpFactor=9)), IGNORED),
    "an argument of a filter that checks it": (config(arguments("NodeResourcesFit", warpFactor=9)), DOUBTED),
    "a plugin": (config(written("Warp")), DOUBTED),
    "a plugin of another profile": (config(written(), {"schedulerName": "other", **written("Warp")}), IGNORED),
}


@pytest.mark.parametrize(("document", "want"), CONFIGS.values(), ids=list(CONFIGS))
def test_a_newer_scheduler_configuration(document, want, tmp_path):
    path = tmp_path / "config.json"
    path.write_text(json.dumps(document))
    assert outcome(NODE, BUSY, pod("p"), scheduler_config=path) == want
    if want == DOUBTED:
        with pytest.raises(berth.InputError, match=r"(?i)warp"):
            read_scheduler_config(path)


@pytest.mark.parametrize(
    ("profile", "message"),
    [
        ({"pluginConfigs": []}, "unknown field `pluginConfigs`"),
        (arguments("NodeResourcesFit", scoringStrategy={"type": "MostAlocated"}), "MostAlocated"),
        ({"plugins": {"score": {"enabled": [{"name": "Warp"}]}}}, "unknown plugin 'Warp'"),
    ],
)
def test_a_likely_mistake_is_an_error_unless_the_cluster_is_newer_than_berth(profile, message, tmp_path):
    path = tmp_path / "config.json"
    path.write_text(json.dumps(config(profile)))
    with pytest.raises(berth.InputError, match=f"config.json: .*{message}"):
        simulate(NODE, scheduler_config=path)
    assert outcome(NODE, BUSY, pod("p"), scheduler_config=path, kubernetes_version="1.99")[0] == "fits"


@pytest.mark.parametrize("ask", [berth.plan, berth.explain])
@pytest.mark.parametrize("owner", ["web-1", "absent"])
def test_a_pod_manifest_that_names_an_owner_is_still_the_subject(ask, owner):
    reference = served(pod("p"), ("ReplicaSet", owner))["metadata"]["ownerReferences"]
    probe = pod("p", cpu=5)
    probe["metadata"]["ownerReferences"] = reference
    assert ask(simulate(NODE, *running("web", "a"), probe, pod("small"))).verdict == "does-not-fit"


def test_a_pod_that_has_no_node_yet_does_not_loosen_a_budget():
    nodes = NODE, served(node("b"), **node("b")["status"])
    guarded = served(pod("guarded", cpu=4, nodeName="a", labels={"app": "web"}), phase="Running")
    free = served(pod("free", cpu=4, nodeName="b", priority=5), phase="Running")
    budget = served(disruption_budget("web", minAvailable=1), disruptionsAllowed=0, observedGeneration=1)
    probe = pod("p", cpu=4, labels={"app": "web"}, priorityClassName="high")
    (explained,) = berth.explain(simulate(*nodes, guarded, free, budget, priority_class("high", 10), probe)).pods
    assert explained.preemption.node == "b"
