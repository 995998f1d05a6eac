"""Whole changes, carried out by the control plane model. Each expectation is what Kubernetes 1.34 does."""

import copy

import pytest

import berth
from berth.simulator.cluster import RunOptions, SimulatedCluster
from berth.whatif.outage import Outage
from berth.whatif.plan import carried_out
from tests.manifests.scenarios import claim_template, thing, workload
from tests.support.objects import anti_affinity, deployment, job, node, pod, term
from tests.whatif.questions import disruption_budget, priority_class, rolling, running, served, simulate

A, B, C = (served(node(name, zone=name)) for name in "abc")
NEW = {"image": "images.invalid/app:2"}
APART = {"affinity": anti_affinity(term({"app": "web"}))}
UNREACHABLE = [{"key": "node.kubernetes.io/unreachable", "effect": effect} for effect in ("NoSchedule", "NoExecute")]
DEAD = served(node("dead", taints=UNREACHABLE))
FILLER = served(pod("filler", namespace="other", nodeName="a"))


def owned(owner, homes, *, unready=(), **spec):
    """Return a live workload, and a pod of it on each of the nodes named."""
    kind, name = owner["kind"], owner["metadata"]["name"]
    pods = [
        served(
            pod(f"{name}-{index}", labels={"app": name}, nodeName=home, **spec),
            (kind, name),
            phase="Running" if home else "Pending",
            conditions=[{"type": "Ready", "status": str(bool(home) and index not in unready)}],
        )
        for index, home in enumerate(homes)
    ]
    return [served(owner), *pods]


def not_ready(documents):
    status = {"phase": "Running", "conditions": [{"type": "Ready", "status": "False"}]}
    return [document | {"status": status} if document["kind"] == "Pod" else document for document in documents]


def annotated(document, **annotations):
    document = copy.deepcopy(document)
    document["metadata"]["annotations"] = {
        f"helm.sh/{key.replace('_', '-')}": text for key, text in annotations.items()
    }
    return document


def quota(**hard):
    return served(thing("ResourceQuota", "team", spec={"hard": hard})) | {
        "metadata": {"name": "team", "namespace": "default", "uid": "q"}
    }


def claim(size, **spec):
    spec |= {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": size}}}
    return thing("PersistentVolumeClaim", "data", spec=spec)


def stateful(replicas, **options):
    return workload("StatefulSet", "db", replicas, **options)


def daemons(surge, **spec):
    strategy = {"updateStrategy": {"rollingUpdate": {"maxSurge": surge, "maxUnavailable": int(not surge)}}}
    document = workload("DaemonSet", "edge", fields=strategy, **spec)
    document["spec"]["template"]["spec"]["containers"][0]["ports"] = [{"containerPort": 80, "hostPort": 80}]
    return document


def with_port(documents):
    for document in documents[1:]:
        document["spec"]["containers"][0]["ports"] = [{"containerPort": 80, "hostPort": 80}]
    return documents


def revision(documents, number):
    """Make the ReplicaSet and pods of `running` those of a numbered revision."""
    _, replica_set, *pods = copy.deepcopy(documents)
    name = replica_set["metadata"]["name"] = f"web-r{number}"
    replica_set["metadata"] |= {"uid": name, "annotations": {"deployment.kubernetes.io/revision": str(number)}}
    for index, document in enumerate(pods):
        document["metadata"] |= {"name": f"{name}-{index}", "uid": f"{name}-{index}"}
        document["metadata"]["ownerReferences"][0]["name"] = name
    return [replica_set, *pods]


DISK = [
    served(thing("StorageClass", "disk", provisioner="disk.invalid", volumeBindingMode="WaitForFirstConsumer")),
    served(thing("PersistentVolume", "pv", spec={"accessModes": ["ReadWriteOnce"], "csi": {"driver": "disk.invalid"}})),
    {
        "apiVersion": "v1",
        "kind": "PersistentVolumeClaim",
        "metadata": {"name": "data", "uid": "c", "annotations": {"pv.kubernetes.io/bind-completed": "yes"}},
        "spec": {"accessModes": ["ReadWriteOnce"], "volumeName": "pv"},
    },
]
GROWABLE = [
    served(thing("StorageClass", "disk", provisioner="disk.invalid", allowVolumeExpansion=True)),
    served(claim("1Gi", volumeName="pv", storageClassName="disk")),
]
MOUNT = {"volumes": [{"name": "v", "persistentVolumeClaim": {"claimName": "data"}}]}
STUCK_ROLLOUT = [
    A,
    B,
    served(deployment("web", 2, **APART, **NEW)),
    *revision(running("web", "ab", **APART), 1),
    *revision(running("web", [""], **APART, **NEW), 2),
]
IGNORE = {"podFailurePolicy": {"rules": [{"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget"}]}]}}
ANY_NO_EXECUTE = {"operator": "Exists", "effect": "NoExecute"}
RECREATE = {"strategy": {"type": "Recreate"}}
TERMINATING = served(thing("Namespace", "default"), phase="Terminating")

APPLIED = {
    "a stuck rollout stays stuck": ([*STUCK_ROLLOUT, deployment("web", 2, **APART, **NEW)], "anti-affinity"),
    "its rollback finishes": ([*STUCK_ROLLOUT, deployment("web", 2, **APART)], None),
    "a quota refuses the surge pod": (
        [A, quota(pods="2"), *running("web", "aa"), deployment("web", 2, **NEW)],
        "exceeded quota: team, requested: pods=1, used: pods=2, limited: pods=2",
    ),
    "an old pod that goes first frees the quota": (
        [A, quota(pods="2"), *running("web", "aa"), deployment("web", 2, strategy=rolling(0, 1), **NEW)],
        None,
    ),
    "a quota on ReplicaSets": (
        [A, quota(**{"count/replicasets.apps": "1"}), *running("web", "a"), deployment("web", **NEW)],
        "new ReplicaSet cannot be created",
    ),
    "a quota on storage": (
        [
            A,
            FILLER,
            *DISK,
            quota(**{"requests.storage": "1Gi"}),
            stateful(2, fields={"volumeClaimTemplates": [claim_template(storageClassName="disk")]}),
        ],
        "requested: requests.storage=1Gi",
    ),
    "a namespace that is being deleted": ([A, FILLER, TERMINATING, deployment("web")], "being terminated"),
    "Recreate frees the node first": (
        [A, *running("web", "a", cpu=3), deployment("web", cpu=3, **NEW, **RECREATE)],
        None,
    ),
    "Recreate waits for a pod on an unreachable node": (
        [A, DEAD, *running("web", ["dead"]), deployment("web", **NEW, **RECREATE)],
        "stays Terminating",
    ),
    "a pod whose node has just gone down is replaced": (
        [A, DEAD, *running("web", ["a", "dead"], cpu=3), deployment("web", 2, cpu=3)],
        "Insufficient cpu",
    ),
    "a rolling update replaces pods that are not Ready": (
        [A, *not_ready(running("web", "aa")), deployment("web", 2, **NEW)],
        None,
    ),
    "a ReadWriteOnce disk holds up a rollout": (
        [A, B, *DISK, *running("web", "a", cpu=3, **MOUNT), deployment("web", cpu=3, **MOUNT, **NEW)],
        "Multi-Attach",
    ),
    "but not if the old pod goes first": (
        [A, B, *DISK, *running("web", "a", cpu=3, **MOUNT), deployment("web", cpu=3, **MOUNT, **NEW, **RECREATE)],
        None,
    ),
    "a StatefulSet rolls in place": ([A, B, *owned(stateful(2, cpu=3), "ab", cpu=3), stateful(2, cpu=4)], None),
    "a Pending ordinal is never replaced": (
        [A, FILLER, *owned(stateful(2, cpu=9), [""], cpu=9), stateful(2, cpu=1)],
        "delete pod db-0",
    ),
    "unless the policy is Parallel": (
        [
            A,
            FILLER,
            *owned(stateful(1, cpu=9, fields={"podManagementPolicy": "Parallel"}), [""], cpu=9),
            stateful(1, cpu=1, fields={"podManagementPolicy": "Parallel"}),
        ],
        None,
    ),
    "a StatefulSet does not scale down past a lower pod that is not Ready": (
        [A, *owned(stateful(3), ["a", "a", ""], unready=[1], cpu=9), stateful(0)],
        "even to scale down. Pod db-1",
    ),
    "but it removes one that is the only such pod": (
        [A, *owned(stateful(2), "aa", unready=[1]), stateful(1)],
        None,
    ),
    "an unchanged workload goes with its namespace": (
        [A, TERMINATING, *running("web", "a"), deployment("web")],
        "everything in it is deleted",
    ),
    "a finished pod still counts as an object": (
        [A, FILLER, quota(**{"count/pods": "1"}), served(pod("done"), phase="Succeeded"), deployment("web")],
        "requested: count/pods=1",
    ),
    "but not as a pod": ([A, FILLER, quota(pods="1"), served(pod("done"), phase="Succeeded"), deployment("web")], None),
    "a quota refuses a larger claim": (
        [A, FILLER, quota(**{"requests.storage": "2Gi"}), *GROWABLE, claim("3Gi")],
        "requested: requests.storage=2Gi, used: requests.storage=1Gi",
    ),
    "it counts only the growth": (
        [A, FILLER, quota(**{"requests.storage": "2Gi"}), *GROWABLE, claim("2Gi")],
        None,
    ),
    "a LimitRange refuses a large claim": (
        [
            A,
            FILLER,
            thing("LimitRange", "l", spec={"limits": [{"type": "PersistentVolumeClaim", "max": {"storage": "1Gi"}}]}),
            claim("2Gi"),
        ],
        "maximum storage usage per PersistentVolumeClaim is 1Gi, but request is 2Gi",
    ),
    "a quota on load balancers": (
        [A, FILLER, quota(**{"services.loadbalancers": "0"}), thing("Service", "s", spec={"type": "LoadBalancer"})],
        "requested: services.loadbalancers=1",
    ),
    "a toleration that runs out": (
        [
            served(node("a", taints=[{"key": "k", "effect": "NoExecute"}])),
            FILLER,
            deployment("web", tolerations=[{**ANY_NO_EXECUTE, "tolerationSeconds": 60}]),
        ],
        "evicted again",
    ),
    "a partition keeps the lower ordinals": (
        [
            A,
            *owned(stateful(2), "aa"),
            stateful(2, cpu=3, fields={"updateStrategy": {"rollingUpdate": {"partition": 1}}}),
        ],
        None,
    ),
    "a surge pod waits for a host port": ([A, *with_port(owned(daemons(1), "a")), daemons(1, **NEW)], "free ports"),
    "an unreachable node uses up a DaemonSet's maxUnavailable": (
        [A, DEAD, *owned(daemons(0), ["a", "dead"], unready=[1]), daemons(0, **NEW)],
        "a node whose pod is terminating counts as unavailable",
    ),
    "but not its maxSurge": ([A, DEAD, *owned(daemons(1), ["a", "dead"], unready=[1]), daemons(1, **NEW)], None),
    "a StatefulSet cannot gain a serviceName": (
        [A, *owned(stateful(1, fields={"serviceName": ""}), "a"), stateful(1, fields={"serviceName": "db"})],
        "spec.serviceName",
    ),
    "with no surge the port is free": ([A, *with_port(owned(daemons(0), "a")), daemons(0, **NEW)], None),
    "a new node gets its DaemonSet pods first": (
        [A, *owned(workload("DaemonSet", "agent", cpu=1), "a", cpu=1), node("new"), deployment("web", cpu=4)],
        "Insufficient cpu",
    ),
    "a NoExecute taint evicts": (
        [A, *running("web", "a"), thing("Node", "a", spec={"taints": [{"key": "k", "effect": "NoExecute"}]})],
        "untolerated taint",
    ),
    "the kubelet rejects what is too large": (
        [A, FILLER, deployment("web", cpu=9, nodeName="a")],
        "kubelet would reject",
    ),
    "a release preempts its own pod": (
        [
            A,
            priority_class("high", 9),
            *running("api", "a", cpu=3),
            deployment("api", cpu=3),
            deployment("web", cpu=2, priorityClassName="high"),
        ],
        "Insufficient cpu",
    ),
    "test and delete hooks are left out": (
        [
            A,
            FILLER,
            annotated(job("t", cpu=9), hook="test"),
            annotated(job("d", cpu=9), hook="pre-delete"),
            deployment("web"),
        ],
        None,
    ),
    "a hook ends before the release starts": (
        [A, FILLER, annotated(job("migrate", cpu=3), hook="pre-install"), deployment("web", cpu=3)],
        None,
    ),
    "a hook runs again at each upgrade": (
        [
            A,
            *running("web", "a", cpu=3),
            served(job("migrate", cpu=2), succeeded=1, conditions=[{"type": "Complete", "status": "True"}]),
            annotated(job("migrate", cpu=2), hook="pre-install,pre-upgrade"),
            deployment("web", cpu=3),
        ],
        "Insufficient cpu",
    ),
}
BUDGET = disruption_budget("web", maxUnavailable=1)
DRAINED = {
    "one at a time under a budget": ([A, B, *running("web", "aaa"), BUDGET], None),
    "a budget that needs every pod": (
        [A, B, *running("web", "a"), disruption_budget("web", minAvailable=1)],
        "add a replica",
    ),
    "a scale-up cures that": (
        [A, B, *running("web", "a"), served(disruption_budget("web", minAvailable=1)), deployment("web", 2)],
        None,
    ),
    "no pod is Ready": ([A, B, *not_ready(running("web", "ab")), BUDGET], "AlwaysAllow"),
    "AlwaysAllow cures that": (
        [
            A,
            B,
            *not_ready(running("web", "ab")),
            disruption_budget("web", maxUnavailable=1, unhealthyPodEvictionPolicy="AlwaysAllow"),
        ],
        None,
    ),
    "another pod is not Ready": (
        [A, B, *owned(stateful(2), "ab", unready=[1]), disruption_budget("db", maxUnavailable=1)],
        "make its other pods Ready",
    ),
    "two budgets": (
        [A, B, *running("web", "ab"), BUDGET, disruption_budget("web", "second", maxUnavailable=1)],
        "several",
    ),
    "an owner that cannot be scaled": ([A, B, *owned(job("web", 2), "ab"), BUDGET], "cannot be scaled"),
    "a quota refuses the replacement": ([A, B, quota(pods="1"), *running("web", "aa"), BUDGET], "exceeded quota"),
    "the replacement has the present template": (
        [A, B, *owned(stateful(1, cpu=9, fields={"updateStrategy": {"type": "OnDelete"}}), "a", cpu=1)],
        "Insufficient cpu",
    ),
    "a lower ordinal is not Ready": ([A, B, *owned(stateful(2), "ba", unready=[0])], "Pod db-0: it is not Ready"),
    "an eviction fails a Job": (
        [A, B, *owned(job("train", 2, job_spec={"backoffLimit": 0}), "ab")],
        "backoffLimit of 0",
    ),
    "unless it is ignored": ([A, B, *owned(job("train", 2, job_spec={"backoffLimit": 0, **IGNORE}), "ab")], None),
    "the replacement tolerates the cordon": (
        [A, *running("web", "a", tolerations=[{"operator": "Exists"}])],
        "not emptied",
    ),
    "the drain takes the surge pod's node": (
        [A, B, C, *running("web", "bc", **APART), deployment("web", 2, **APART, **NEW)],
        "rollout",
    ),
    "a disk moves once its pod has gone": ([A, B, *DISK, *running("web", "a", **MOUNT)], None),
}


def check(plan, want):
    messages = " ".join(stuck.message for stuck in plan.stuck)
    assert plan.verdict == ("does-not-fit" if want else "fits"), (messages, plan.warnings)
    assert (want or "") in messages


@pytest.mark.parametrize(("documents", "want"), APPLIED.values(), ids=list(APPLIED))
def test_applying(documents, want):
    check(berth.plan(simulate(*documents)), want)


@pytest.mark.parametrize(("documents", "want"), DRAINED.values(), ids=list(DRAINED))
def test_draining(documents, want):
    check(berth.plan(simulate(*documents), drain=["a"]), want)


def test_a_drain_of_an_unreachable_node_never_finishes():
    check(berth.plan(simulate(A, DEAD, *running("web", ["dead"])), drain=["dead"]), "the drain never finishes")


def test_nor_does_a_drain_of_a_node_that_is_lost():
    plan = berth.plan(simulate(A, B, *running("web", "a")), drain=["a"], lose=["kubernetes.io/hostname=a"])
    check(plan, "the drain never finishes")


def test_a_deployment_tries_again_when_a_deletion_frees_the_quota_on_replica_sets():
    cluster = A, quota(**{"count/replicasets.apps": "1"}), *running("old", "a")
    check(berth.plan(simulate(*cluster, deployment("web"), delete=["deployment/old"])), None)


@pytest.mark.parametrize(("max_unavailable", "want"), [(1, None), ("100%", "Insufficient cpu")])
def test_a_daemonset_that_tolerates_no_node_any_more_stops_its_pods_unless_its_limit_is_a_share(max_unavailable, want):
    tolerant = {"tolerations": [{"key": "k", "operator": "Exists"}]}
    strategy = {"updateStrategy": {"rollingUpdate": {"maxUnavailable": max_unavailable}}}
    tainted = served(node("a", taints=[{"key": "k", "effect": "NoSchedule"}]))
    live = owned(workload("DaemonSet", "agent", cpu=3, **tolerant), "a", cpu=3, **tolerant)
    edited = workload("DaemonSet", "agent", cpu=3, fields=strategy, tolerations=[{"key": "other"}])
    check(berth.plan(simulate(tainted, *live, edited, deployment("web", cpu=3, **tolerant))), want)


def test_a_drain_takes_a_selector():
    assert berth.plan(simulate(A, B, C, *running("web", "a")), drain=["kubernetes.io/hostname in (a,b)"]).drained == (
        "a",
        "b",
    )


def test_in_an_outage_a_deployment_recovers_and_a_statefulset_does_not():
    plan = berth.plan(simulate(A, B, *running("web", "a"), *owned(stateful(1), "a")), lose=["kubernetes.io/hostname=a"])
    assert {planned.name: planned.node for planned in plan.pods} == {"web-1-0": "b", "db-0": None}
    assert "stays Terminating" in plan.stuck[0].message


@pytest.mark.parametrize("applied_limit", [0, 6])
def test_a_job_that_an_outage_has_failed_stays_so_when_it_is_applied(applied_limit):
    cluster = A, B, *owned(job("train", 2, job_spec={"backoffLimit": 0}), "ab")
    manifest = job("train", 2, job_spec={"backoffLimit": applied_limit})
    check(berth.plan(simulate(*cluster, manifest), lose=["kubernetes.io/hostname=a"]), "backoffLimit of 0")


@pytest.mark.parametrize(("applied_limit", "want"), [(1, "backoffLimit of 1"), (2, None)])
def test_a_job_fails_if_its_backoff_limit_is_set_below_its_failures(applied_limit, want):
    live, *pods = owned(job("train", 2), "ab")
    manifest = job("train", 2, job_spec={"backoffLimit": applied_limit})
    check(berth.plan(simulate(A, B, live | {"status": {"failed": 2}}, *pods, manifest)), want)


@pytest.mark.parametrize(("cpu", "want"), [(3, "kubelet would reject"), (2, None)])
def test_a_live_pod_that_names_its_node_may_yet_be_rejected(cpu, want):
    manifest = stateful(2, cpu=cpu, nodeName="a")
    live, first, second = owned(copy.deepcopy(manifest), "aa", cpu=cpu)
    second["status"] = {"phase": "Pending"}
    check(berth.plan(simulate(A, live, first, second, manifest)), want)


def test_a_job_that_backs_off_may_lose_the_last_room_to_a_statefulset():
    cluster = served(node("a", cpu=2)), served(node("b", cpu=1))
    simulation = simulate(*cluster, *owned(stateful(1, cpu=1), "a", cpu=1), *owned(job("train", cpu=1), "a", cpu=1))
    drained, left_out = {"a": simulation.engine.node("a")}, set()
    for seed in range(16):
        with carried_out(simulation, drained, {}, Outage.of((), (), ()), seed) as run:
            left_out |= {workload.name for workload in run.outcome.stuck}
    assert left_out == {"db", "train"}


@pytest.mark.parametrize("out_of_service", [{"drain": ["b"]}, {"lose": ["kubernetes.io/hostname=b"]}])
def test_a_new_label_does_not_bring_a_node_back(out_of_service):
    edit = thing("Node", "b")
    edit["metadata"]["labels"] = {"pool": "new"}
    plan = berth.plan(simulate(A, B, FILLER, edit, deployment("web", nodeSelector={"pool": "new"})), **out_of_service)
    check(plan, "0/2 nodes are available")


def codes(plan):
    return {finding.code: finding.level for finding in plan.findings}


def test_an_operator_is_not_assumed_to_replace_its_pod():
    cluster = A, B, served(pod("pg-1", nodeName="a"), ("Cluster", "pg"))
    plan = berth.plan(simulate(*cluster), drain=["a"])
    assert (plan.verdict, codes(plan)["unknown-owner"]) == ("unknown", "unknown")
    assert berth.plan(simulate(*cluster, accept=["unknown-owner:Cluster/pg"]), drain=["a"]).fits


@pytest.mark.parametrize(
    ("priority", "want"),
    [(0, {"preempts": "warning", "workload-left-short": "warning"}), (-10, {"preempts-placeholder": "note"})],
)
def test_a_victim_that_is_left_without_a_node(priority, want):
    victim = running("other", "a", cpu=3, priority=priority, priorityClassName="low")
    classes = priority_class("high", 9), priority_class("low", priority)
    plan = berth.plan(simulate(A, *classes, *victim, deployment("web", cpu=3, priorityClassName="high")))
    assert (plan.verdict, codes(plan)) == ("fits", want)


def test_a_drain_names_the_emptydir_data_that_it_loses():
    plan = berth.plan(simulate(A, B, *running("web", "a", volumes=[{"name": "v", "emptyDir": {}}])), drain=["a"])
    assert plan.fits and "emptyDir data of web-1-0" in plan.warnings[0]


def test_a_new_budget_that_can_never_allow_an_eviction():
    plan = berth.plan(simulate(A, FILLER, deployment("web", 2), disruption_budget("web", minAvailable=2)))
    assert codes(plan) == {"budget-allows-nothing": "warning"}


def test_a_second_budget_for_the_same_pods_can_never_allow_an_eviction():
    second = disruption_budget("web", "second", maxUnavailable=1)
    plan = berth.plan(simulate(A, *running("web", "aa"), served(BUDGET), second))
    assert "several PodDisruptionBudgets" in plan.warnings[0]


def test_an_answer_that_hangs_on_a_tie_is_unknown():
    pinned = deployment("pinned", cpu=3, nodeSelector={"kubernetes.io/hostname": "a"})
    verdicts = {
        berth.plan(simulate(node("a"), node("b"), deployment("web", cpu=3), pinned, seed=seed)).verdict
        for seed in range(3)
    }
    assert verdicts == {"unknown"}


def test_a_change_that_is_too_large_for_other_seeds_says_so():
    plan = berth.plan(simulate(node("a", cpu=100, pods=3000), deployment("web", 2001, cpu="1m", memory="1Mi")))
    assert (plan.verdict, codes(plan)) == ("fits", {"one-seed": "note"})


def test_an_answer_that_hangs_on_which_workload_acts_first_is_unknown():
    cluster = served(node("a", cpu=4)), served(node("b", cpu=3)), FILLER
    plan = berth.plan(simulate(*cluster, deployment("large", cpu="3500m"), deployment("small", cpu=1)))
    assert (plan.verdict, codes(plan)["depends-on-chance"]) == ("unknown", "unknown")


@pytest.mark.parametrize(("other_nodes", "want"), [([served(node("small", cpu=1))], "unknown"), ([], "fits")])
def test_a_rollout_that_needs_the_node_of_its_disk_fits_only_if_no_other_node_would_do(other_nodes, want):
    cluster = served(node("a", cpu=64)), *other_nodes, *DISK, *running("web", "a", cpu=1, **MOUNT)
    assert berth.plan(simulate(*cluster, deployment("web", cpu=1, **MOUNT, **NEW))).verdict == want


def test_a_pod_that_tolerates_the_cordon_may_return_though_another_node_scores_better():
    cluster = A, served(node("large", cpu=64)), *running("web", "a", cpu=1, tolerations=[{"operator": "Exists"}])
    plan = berth.plan(simulate(*cluster), drain=["a"])
    assert (plan.verdict, plan.stuck) == ("unknown", ()) and "may be put on a again" in plan.warnings[0]


def test_the_model_stops_at_its_limit_of_rounds():
    simulation = simulate(A, FILLER, stateful(5))
    cluster = SimulatedCluster(simulation.engine, simulation.scenario.cluster, RunOptions(max_rounds=3))
    cluster.send(simulation.scenario.phases[0])
    cluster.settle()
    assert (cluster.stopped, len(cluster.simulator.placed())) == (True, 3)
