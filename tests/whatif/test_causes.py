"""What lies behind a failure, and which fixes are safe to offer."""

import pytest

import berth
from berth.model.labels import ARCH, HOSTNAME, OS, ZONE
from berth.report.reasons import fix_lines, reason_lines
from tests.nodegroups.builders import node_affinity
from tests.support.objects import deployment, node, pod, spread
from tests.whatif.questions import disruption_budget, running, served, simulate

GPU = "nvidia.com/gpu"
WEB = {"app": "web"}
CONTROL_PLANE = "node-role.kubernetes.io/control-plane"


def taint(key, value=""):
    return {"key": key, "value": value, "effect": "NoSchedule"}


def document(kind, name, api_version="v1", **fields):
    return {"apiVersion": api_version, "kind": kind, "metadata": {"name": name}, **fields}


def storage_class(name, provisioner="kubernetes.io/no-provisioner", mode="WaitForFirstConsumer", **fields):
    return document(
        "StorageClass", name, "storage.k8s.io/v1", provisioner=provisioner, volumeBindingMode=mode, **fields
    )


def claim(class_name="local", **spec):
    spec = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "10Gi"}}, **spec}
    return document("PersistentVolumeClaim", "data", spec=spec | {"storageClassName": class_name})


def volume(phase="Available", host=None, **spec):
    spec = {"accessModes": ["ReadWriteOnce"], "capacity": {"storage": "10Gi"}, "storageClassName": "local", **spec}
    if host:
        terms = [{"matchExpressions": [{"key": HOSTNAME, "operator": "In", "values": [host]}]}]
        spec["nodeAffinity"] = {"required": {"nodeSelectorTerms": terms}}
    return served(document("PersistentVolume", "pv", spec=spec), phase=phase)


def with_conditions(node_document, **condition):
    return node_document | {"status": node_document["status"] | {"conditions": [condition]}}


def explained(*documents):
    return berth.explain(simulate(*documents), "p").pods[0]


def report(*documents):
    result = explained(*documents)
    return "\n".join(line.text for line in (*reason_lines(result.nodes), *fix_lines(result)))


USER = pod("p", volumes=[{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}])
LOCAL = [node("n"), storage_class("local"), USER]
DEFAULTS = document("LimitRange", "defaults", spec={"limits": [{"type": "Container", "default": {"cpu": "5"}}]})
KATA = document("RuntimeClass", "kata", "node.k8s.io/v1", handler="kata", overhead={"podFixed": {"cpu": "2"}})
LIMIT_ONLY = pod("p", containers=[{"name": "main", "image": "i", "resources": {"limits": {"cpu": "5"}}}])
NO_NETWORK = {"type": "Ready", "status": "False", "reason": "KubeletNotReady", "message": "no network plugin"}
SPREAD = [node("n"), pod("x", labels=WEB, nodeName="n")]
SPREADER = pod("p", labels=WEB, topologySpreadConstraints=[spread(WEB, HOSTNAME)])

SAYS = {
    "a LimitRange": (
        [node("n"), DEFAULTS, pod("p")],
        "5, is not in the manifest: it comes from LimitRange default/defaults",
    ),
    "a limit with no request": ([node("n"), DEFAULTS, LIMIT_ONLY], "it comes from its limit."),
    "an overhead": ([node("n"), KATA, pod("p", cpu=3, runtimeClassName="kata")], "kata adds an overhead of 2 cpu"),
    "the most that is free": (
        [node("a", cpu="7910m"), node("b"), pod("x", cpu="1850m", nodeName="a"), pod("p", cpu=32)],
        "needs 32 cpu; the most that any of these has free is 6.06 of 7.91 (a)",
    ),
    "full GPUs apart from none": (
        [
            node("a"),
            node("g", resources={GPU: 2}),
            *running("train", "gg", resources={GPU: 1}),
            pod("p", resources={GPU: 1}),
        ],
        f"1 node: g\nneeds 1 {GPU}, 0 free of 2\n1 node: a\nneeds 1 {GPU}, the node has none\n"
        f"2 of the cluster's 2 {GPU} are in use, by Deployment default/train (2).",
    ),
    "a device plugin": ([node("g", resources={GPU: 0}), pod("p", resources={GPU: 1})], "Are the device plugin"),
    "a misspelt resource": ([node("g", resources={GPU: 1}), pod("p", resources={GPU + "s": 1})], f"mean {GPU}?"),
    "a node's condition": (
        [with_conditions(node("n", taints=[taint("node.kubernetes.io/not-ready")]), **NO_NETWORK), pod("p")],
        "set because Ready is False: KubeletNotReady: no network plugin",
    ),
    "a tainted domain": (
        [*SPREAD, node("cp", taints=[taint(CONTROL_PLANE)]), SPREADER],
        f"the emptiest, cp, has 0 and has the taint {CONTROL_PLANE}:NoSchedule; it counts unless nodeTaintsPolicy is",
    ),
    "a cordoned domain, before a full one": (
        [*SPREAD, node("a", pods=0), node("o", unschedulable=True), SPREADER],
        "the emptiest, o, has 0 and is cordoned",
    ),
    "a misspelt value": (
        [node("n", labels={"pool": "general"}), pod("p", nodeSelector={"pool": "genral"})],
        "No node has the label pool=genral; did you mean pool=general?",
    ),
    "another zone is no typo": (
        [node("n", zone="us-east-1a"), pod("p", nodeSelector={ZONE: "us-east-1b"})],
        "us-east-1b; the nodes have us-east-1a.",
    ),
    "a misspelt topologyKey": (
        [node("n", zone="a"), pod("p", topologySpreadConstraints=[spread(WEB, "zone")])],
        f"topologyKey zone; did you mean {ZONE}?",
    ),
    "a toleration that misses": (
        [node("n", taints=[taint("team", "data")]), pod("p", tolerations=[taint("team", "date")])],
        "does not match the taint team=data:NoSchedule: the value differs",
    ),
    "a missing class": ([*LOCAL, claim("locl")], "StorageClass locl, which does not exist; did you mean local?"),
    "no default class": ([*LOCAL, claim(None)], "names no StorageClass, and there is no default one"),
    "a missing claim": (LOCAL, "There is no claim data in namespace default."),
    "a Released volume": (
        [*LOCAL, claim(), volume("Released", claimRef={"namespace": "default", "name": "old", "uid": "1"})],
        "Volume pv is Released: its claimRef still names the deleted claim default/old.",
    ),
    "a small volume": ([*LOCAL, claim(), volume(capacity={"storage": "10G"})], "is too small: it has 9.3Gi of 10Gi"),
    "an access mode": ([*LOCAL, claim(accessModes=["ReadWriteMany"]), volume()], "lacks the access mode ReadWriteMany"),
    "a free volume's node is gone": ([*LOCAL, claim(), volume(host="old")], "pv is on the node old, which is gone"),
    "a bound volume's node is gone": (
        [*LOCAL, claim(volumeName="pv"), volume(host="old")],
        "Volume pv of claim default/data is on the node old, which is gone.",
    ),
    "a bound volume's node is cordoned": (
        [*LOCAL, node("o", unschedulable=True), claim(volumeName="pv"), volume(host="o")],
        "can be used only from o, which is cordoned",
    ),
}


@pytest.mark.parametrize(("documents", "want"), SAYS.values(), ids=list(SAYS))
def test_the_cause_is_named(documents, want):
    assert want in report(*documents)


def test_a_written_request_is_not_blamed_on_a_limit_range():
    assert explained(node("n"), DEFAULTS, pod("p", cpu=5)).causes == ()


FULL = [node("n"), node("o"), pod("p", cpu=4)]
MOVE = "move pod default/web-1-0 to o, by {} it while n is cordoned"
PINNED = running("web", "no", cpu=2)
for each in PINNED[2:]:
    each["metadata"]["annotations"] = {"karpenter.sh/do-not-disrupt": "true"}

OFFERS = {
    "a control plane": ([node("n", taints=[taint(CONTROL_PLANE)]), pod("p")], []),
    "a system pool": ([node("n", taints=[taint("CriticalAddonsOnly", "true")]), pod("p")], []),
    "a node that is going": ([node("n", taints=[taint("karpenter.sh/disrupted")]), pod("p")], []),
    "a tool's own drain taint": ([node("n", taints=[taint("example.com/draining")]), pod("p")], []),
    "no uncordon of a node that is going": (
        [node("n", unschedulable=True, taints=[taint("ToBeDeletedByClusterAutoscaler", "1")]), pod("p")],
        [],
    ),
    "no copy of a NotReady node": ([with_conditions(node("n", unschedulable=True), **NO_NETWORK), pod("p")], []),
    "a starting node is copied without its taint": (
        [node("n", taints=[taint("startup-taint.cluster-autoscaler.kubernetes.io/x")]), pod("p")],
        ["add a node like n"],
    ),
    "GPUs that it does not ask for": ([node("n", resources={GPU: 1}, taints=[taint("sku", "big")]), pod("p")], []),
    "GPUs that it asks for": (
        [node("n", resources={GPU: 1}, taints=[taint(GPU)]), pod("p", resources={GPU: 1})],
        [f"tolerate the taint {GPU}:NoSchedule"],
    ),
    "a GPU pool that it selects": (
        [
            node("a"),
            node("n", resources={GPU: 1}, labels={"pool": "gpu"}, taints=[taint("dedicated", "gpu")]),
            pod("p", nodeSelector={"pool": "gpu"}),
        ],
        ["tolerate the taint dedicated=gpu:NoSchedule", "drop pool=gpu from its nodeSelector"],
    ),
    "GPUs at a site that it selects": (
        [
            node("n", resources={GPU: 1}, labels={"site": "a"}, taints=[taint(GPU)]),
            pod("p", nodeSelector={"site": "a"}),
        ],
        [],
    ),
    "an architecture's taint": ([node("n", arch="arm64", taints=[taint(ARCH, "arm64")]), pod("p")], []),
    "an architecture's taint, when it selects it": (
        [node("n", arch="arm64", taints=[taint(ARCH, "arm64")]), pod("p", nodeSelector={ARCH: "arm64"})],
        [f"tolerate the taint {ARCH}=arm64:NoSchedule"],
    ),
    "an architecture selector": ([node("n"), pod("p", nodeSelector={ARCH: "arm64"})], []),
    "an operating system's affinity": ([node("n"), pod("p", affinity=node_affinity(OS, "windows"))], []),
    "a selector that implies an architecture": (
        [node("n"), node("o", arch="arm64", pods=0, labels={"pool": "arm"}), pod("p", nodeSelector={"pool": "arm"})],
        [],
    ),
    "a Windows node": ([node("n", labels={OS: "windows"}), pod("p", nodeSelector={"disk": "ssd"})], []),
    "another name of an architecture": (
        [node("n"), pod("p", nodeSelector={ARCH: "x86_64"})],
        [f"change {ARCH}=x86_64 to {ARCH}=amd64 in its nodeSelector"],
    ),
    "a misspelt key": (
        [node("n", labels={"node-pool": "a"}), pod("p", affinity=node_affinity("nodepool", "a"))],
        ["change nodepool=a to node-pool=a in its required node affinity"],
    ),
    "a tainted domain": (
        [*SPREAD, node("cp", taints=[taint(CONTROL_PLANE)]), SPREADER],
        [f"set nodeTaintsPolicy: Honor on its spread over {HOSTNAME}", "add a node like n"],
    ),
}


@pytest.mark.parametrize(("documents", "want"), OFFERS.values(), ids=list(OFFERS))
def test_only_safe_fixes_are_offered(documents, want):
    assert [fix.description for fix in explained(*documents).fixes] == want


MOVES = {
    "no budget": (running("web", "no", cpu=2), [MOVE.format("deleting")]),
    "a budget with room": (
        [*running("web", "no", cpu=2), disruption_budget("web", minAvailable=1)],
        [MOVE.format("evicting")],
    ),
    "a spent budget": ([*running("web", "no", cpu=2), disruption_budget("web", minAvailable=2)], []),
    "two budgets": (
        [*running("web", "no", cpu=2), *(disruption_budget("web", name, minAvailable=0) for name in "ab")],
        [],
    ),
    "an annotation": (PINNED, []),
}


@pytest.mark.parametrize(("documents", "want"), MOVES.values(), ids=list(MOVES))
def test_no_protected_pod_is_moved(documents, want):
    assert [fix.description for fix in explained(*FULL, *documents).fixes if fix.move] == want


@pytest.mark.parametrize(("replicas", "want"), [(2, []), (6, ["6 pods that each fit alone, but only 2 fit together"])])
def test_explain_says_when_the_replicas_do_not_all_fit(replicas, want):
    explanation = berth.explain(simulate(node("n"), deployment("web", replicas, cpu=2)))
    assert [warning.partition(" has ")[2].partition(";")[0] for warning in explanation.warnings] == want


@pytest.mark.parametrize(
    ("spec", "named"), [({"cpu": 6}, True), ({"cpu": 5}, False), ({"priorityClassName": "x"}, False)]
)
def test_a_limit_range_that_refuses_a_pod_is_named(spec, named):
    findings = berth.plan(simulate(node("n"), DEFAULTS, deployment("web", **spec))).findings
    assert any("LimitRange default/defaults" in finding.message for finding in findings) == named
