from itertools import islice

import pytest

from berth.base.errors import InputError
from berth.model.node import Taint
from berth.model.policy import Namespace, PodDisruptionBudget
from berth.model.volumes import PersistentVolume, PersistentVolumeClaim
from berth.model.workloads import ReplicaSet, WorkloadRef
from tests.manifests.scenarios import (
    claim_template,
    cron_job,
    names,
    of_kind,
    running_deployment,
    scenario,
    served,
    thing,
    workload,
)
from tests.support.objects import deployment, job, node, pod, pod_spec

N1 = served(node("n1"))
CLUSTER = (N1, served(pod("other", nodeName="n1")))
WEB = WorkloadRef("Deployment", "default", "web")


def with_container(document, **fields):
    document["spec"]["template"]["spec"]["containers"][0] |= fields
    return document


def test_a_dump_counts_nothing_twice():
    dump = running_deployment("web", 3)
    result = scenario(N1, *dump, *dump)
    assert (len(result.pods), result.made, result.applied, result.warnings) == (3, (), (), ())
    assert {result.workload_of(planned) for planned in result.pods} == {WEB}


def test_a_dump_without_uids_counts_nothing_twice():
    dump = running_deployment("web", 3)
    for document in dump:
        del document["metadata"]["uid"]
    dump[1]["spec"]["template"]["metadata"]["labels"]["pod-template-hash"] = "abc"
    result = scenario(node("n1"), *dump)
    assert (len(result.pods), result.made, result.warnings) == (3, (), ())


CHANGES = {
    "the same": (deployment("web", 3, cpu=1), 0, []),
    "a quantity spelt another way": (deployment("web", 3, cpu="1000m"), 0, []),
    "a field left out": (deployment("web", 3), 0, []),
    "zero values": (deployment("web", 3, hostNetwork=False, volumes=[], affinity=None, nodeSelector={}), 0, []),
    "replicas left out": (deployment("web", None), 0, []),
    "a whole number with a point": (deployment("web", 4.0), 1, []),
    "more": (deployment("web", 5), 2, []),
    "fewer": (deployment("web", 1), 0, [2, 1]),
    "none": (deployment("web", 0), 0, [2, 1, 0]),
    "a new size": (deployment("web", 2, cpu=2), 2, [2, 1, 0]),
    "a new image, replicas left out": (deployment("web", None, image="b"), 3, [2, 1, 0]),
    "a new variable": (with_container(deployment("web", 3), env=[{"name": "A", "value": "1"}]), 3, [2, 1, 0]),
    "a false that the server keeps": (deployment("web", 3, automountServiceAccountToken=False), 3, [2, 1, 0]),
}


@pytest.mark.parametrize(("manifest", "made", "removed"), CHANGES.values(), ids=list(CHANGES))
def test_a_manifest_for_a_running_deployment(manifest, made, removed):
    result = scenario(N1, *running_deployment("web", 3, cpu=1), manifest)
    assert len(result.made) == made
    assert names(result.removed) == [f"web-abc-{i}" for i in sorted(removed)]
    assert len(result.pods) == 3 + made - len(removed)
    assert (result.applied, result.warnings) == ((WEB,), ())
    assert result.pods_of(WEB) == list(result.pods)


def test_added_replicas_join_the_running_replica_set_and_take_its_template():
    result = scenario(N1, *running_deployment("web", 1, cpu=1, nodeSelector={"a": "b"}), deployment("web", 2))
    (added,) = result.made
    assert (added.controller.name, added.controller.uid) == ("web-abc", "uid-web-abc")
    assert (added.spec.node_selector, added.spec.containers[0].resources.requests) == ({"a": "b"}, {"cpu": "1"})
    assert "has nodeSelector, which the manifest leaves out" in result.warnings[0]


def test_a_new_template_gets_a_new_replica_set():
    result = scenario(N1, *running_deployment("web", 1), deployment("web", 1, cpu=1, strategy={"type": "Recreate"}))
    (added,) = result.made
    assert added.metadata.labels["pod-template-hash"] != "abc"
    assert of_kind(result, ReplicaSet)[added.controller.name].spec.selector.matches(added.metadata.labels)


def test_a_rollout_under_way_is_planned_to_its_end():
    _, old, *old_pods = running_deployment("web", 2, revision="old")
    live, new, new_pod = running_deployment("web", 1, revision="new", cpu=1)
    new["metadata"]["annotations"] = {"deployment.kubernetes.io/revision": "10"}
    old["metadata"]["annotations"] = {"deployment.kubernetes.io/revision": "9"}
    result = scenario(N1, live, old, new, new_pod, *old_pods, deployment("web", 2, cpu=1))
    assert [planned.controller.name for planned in result.pods] == ["web-new", "web-new"]


@pytest.mark.parametrize(("cpu", "made"), [(1, 1), (2, 4)])
def test_a_dump_of_pods_alone_still_shows_what_runs(cpu, made):
    result = scenario(N1, *running_deployment("web", 3, cpu=1)[2:], deployment("web", 4, cpu=cpu))
    assert (len(result.made), len(result.pods)) == (made, 4)
    assert any("pods but not the workload" in warning for warning in result.warnings) == (cpu == 1)


def test_a_stateful_set_fills_its_gaps_and_keeps_its_claims():
    manifest = workload("StatefulSet", "db", 3, fields={"volumeClaimTemplates": [claim_template()]})
    pods = [served(pod(f"db-{i}", nodeName="n1"), owner=("StatefulSet", "db")) for i in (1, 3)]
    kept = served(thing("PersistentVolumeClaim", "data-db-0", spec={"volumeName": "old"}))
    result = scenario(N1, served(manifest), *pods, kept, manifest)
    assert (names(result.made), names(result.removed)) == (["db-0", "db-2"], ["db-3"])
    claims = of_kind(result, PersistentVolumeClaim)
    assert {name: claim.spec.volume_name for name, claim in claims.items()} == {"data-db-0": "old", "data-db-2": ""}


def test_a_daemon_set_covers_the_nodes_that_lack_it():
    manifest = workload("DaemonSet", "agent")
    running = served(pod("agent-a", nodeName="n1"), owner=("DaemonSet", "agent"))
    tainted = node("n3", taints=[{"key": "a", "effect": "NoSchedule"}])
    dump = (N1, node("n2"), tainted, served(manifest), running)
    (added,) = scenario(*dump).made  # A new node gets its pod, with or without the DaemonSet's manifest.
    assert scenario(*dump, manifest).made == (added,)
    assert added.spec.affinity.node_affinity.required.node_selector_terms[0].match_fields[0].values == ("n2",)
    with pytest.raises(InputError, match="one pod for each node"):
        next(scenario(*dump).more_replicas(WorkloadRef("DaemonSet", "default", "agent")))


def test_jobs():
    result = scenario(
        node("n1"), job("a", 5, job_spec={"completions": 2}), job("b", job_spec={"suspend": True}), cron_job("c", 2)
    )
    assert [result.workload_of(obj)[::2] for obj in result.made] == [
        *[("Job", "a")] * 2,
        ("Job", "b"),
        *[("CronJob", "c")] * 2,
    ]
    assert result.suspended == {WorkloadRef("Job", "default", "b")}


def test_a_finished_job_neither_runs_again_nor_changes():
    done = served(job("j")) | {"status": {"conditions": [{"type": "Complete", "status": "True"}]}}
    assert scenario(*CLUSTER, done, job("j")).made == ()
    assert "template is immutable" in scenario(*CLUSTER, done, job("j", image="b")).refused_manifests[0]


def test_an_unchanged_cron_job_adds_nothing():
    assert scenario(*CLUSTER, served(cron_job("c")), cron_job("c")).made == ()
    assert len(scenario(*CLUSTER, served(cron_job("c")), cron_job("c", cpu=1)).made) == 1


def test_pods_come_in_the_manifests_order_with_their_own_names():
    nameless = {"apiVersion": "v1", "kind": "Pod", "metadata": {"generateName": "x-"}, "spec": pod_spec()}
    result = scenario(node("n1"), deployment("a", 2000), nameless, nameless, deployment("b"), namespace="shop")
    assert [obj.name[0] for obj in result.made] == ["a"] * 2000 + ["x", "x", "b"]
    assert len({obj.key for obj in result.made}) == len({obj.metadata.uid for obj in result.made}) == 2003
    assert result.made[2000].namespace == "shop"
    assert of_kind(result, Namespace)["shop"].metadata.labels == {"kubernetes.io/metadata.name": "shop"}


def test_a_refused_pod_uses_no_capacity():
    result = scenario(*CLUSTER, deployment("web", 2, priorityClassName="high"))
    assert [refusal.reason for refusal in result.refused] == ["no PriorityClass with name high was found"] * 2
    assert (names(result.pods), result.workload_of(result.refused[0].pod)) == (["other"], WEB)
    assert "the files hold no PriorityClass" in result.warnings[0]


def test_a_live_pod_shows_a_priority_class_that_the_dump_lacks():
    witness = served(pod("old", nodeName="n1", priorityClassName="high", priority=7))
    assert scenario(N1, witness, pod("new", priorityClassName="high")).made[0].priority == 7


def test_a_pod_with_a_node_name():
    by_hand = scenario(node("n1"), pod("p", nodeName="n1", priority=5))
    assert (names(by_hand.pods), by_hand.pods[0].priority, by_hand.applied, by_hand.warnings) == (["p"], 5, (), ())
    assert names(scenario(*CLUSTER, pod("p", nodeName="n1")).made) == ["p"]


def test_a_manifest_of_a_pod_that_exists():
    assert scenario(*CLUSTER, pod("other")).made == ()
    changed = scenario(*CLUSTER, pod("other", cpu=1))
    assert "cannot change" in changed.refused_manifests[0]


def test_a_manifest_edits_a_live_node():
    edit = thing("Node", "n1", spec={"taints": [{"key": "a", "effect": "NoSchedule"}]})
    edit["metadata"]["labels"] = {"pool": "x"}
    (edited,) = scenario(*CLUSTER, edit).nodes
    assert (edited.metadata.labels["pool"], edited.metadata.labels["kubernetes.io/os"]) == ("x", "linux")
    assert (edited.spec.taints, edited.status.allocatable["cpu"]) == ((Taint("a", effect="NoSchedule"),), "4")


@pytest.mark.parametrize(("rule", "allowed"), [({"minAvailable": "50%"}, 1), ({"maxUnavailable": 2}, 2), ({}, 0)])
def test_a_new_budget_gets_a_status(rule, allowed):
    budget = thing("PodDisruptionBudget", "b", "policy/v1", spec={"selector": {"matchLabels": {"app": "web"}}, **rule})
    result = scenario(*CLUSTER, *running_deployment("web", 3), budget)
    assert of_kind(result, PodDisruptionBudget)["b"].status.disruptions_allowed == allowed


def storage_class(**fields):
    document = thing("StorageClass", "fast", "storage.k8s.io/v1", **{"provisioner": "disk.invalid", **fields})
    return served(document, annotations={"storageclass.kubernetes.io/is-default-class": "true"})


DB = workload("StatefulSet", "db", fields={"volumeClaimTemplates": [claim_template()]})


@pytest.mark.parametrize(
    ("fields", "bound"),
    [
        ({}, True),
        ({"volumeBindingMode": "WaitForFirstConsumer"}, False),
        ({"provisioner": "kubernetes.io/no-provisioner"}, False),
    ],
)
def test_a_new_claim_is_bound_if_a_provisioner_would_bind_it_at_once(fields, bound):
    result = scenario(*CLUSTER, storage_class(**fields), DB)
    claim = of_kind(result, PersistentVolumeClaim)["data-db-0"]
    assert (claim.storage_class, claim.bound, len(of_kind(result, PersistentVolume))) == ("fast", bound, bound)


def test_a_provisioned_volume_lies_where_its_class_allows():
    zones = [{"matchLabelExpressions": [{"key": "zone", "values": ["a"]}]}]
    result = scenario(node("a", zone="a"), node("b", zone="b"), storage_class(allowedTopologies=zones), DB)
    (volume,) = of_kind(result, PersistentVolume).values()
    assert [volume.spec.node_affinity.required.matches("n", {"zone": zone}) for zone in "ab"] == [True, False]
    assert "StorageClass fast: it binds immediately" in result.warnings[0]


def test_further_replicas_bring_their_claims_and_leave_the_scenario_alone():
    result = scenario(*CLUSTER, storage_class(), DB, *running_deployment("web", 1), pod("p"))
    for _ in range(2):
        first, second = islice(result.more_replicas(WorkloadRef("StatefulSet", "default", "db")), 2)
        assert (first.pod.name, second.pod.name, second.storage[1].name) == ("db-1", "db-2", "data-db-2")
    assert next(result.more_replicas(WEB)).pod.controller.name == "web-abc"
    assert next(result.more_replicas(WorkloadRef("Pod", "default", "p"))).pod.name == "p-1"


def quota(used="1", **spec):
    hard = {"hard": {"requests.cpu": "4"}}
    return served(thing("ResourceQuota", "q", spec=hard | spec, status={"used": {"requests.cpu": used}}))


def test_a_quota_has_headroom_after_the_apply():
    result = scenario(N1, quota("3"), *running_deployment("web", 1, cpu=2), deployment("web", 2, cpu="500m"))
    assert result.api.quotas.headroom(result.made[0]) == (4, "requests.cpu in ResourceQuota default/q")


ROLLOUT = deployment("r") | {"apiVersion": "argoproj.io/v1alpha1", "kind": "Rollout"}
WARNINGS = {
    "no pods": ([N1], "holds nodes but no pods"),
    "a live unknown workload": ([*CLUSTER, served(ROLLOUT)], None),
    "other kinds": ([*CLUSTER, thing("ConfigMap", "c", data={"a": '{"containers": [{}]}'}), {"a": 1}], None),
    "an old version": ([*CLUSTER, deployment("d") | {"apiVersion": "extensions/v1beta1"}], "serves this as apps/v1"),
    "a quota met": ([*CLUSTER, quota(), deployment("d", 3, cpu=1)], None),
    "a quota that a replacement frees": (
        [N1, quota("4"), *running_deployment("web", 2, cpu=2), deployment("web", 4, cpu=1)],
        None,
    ),
    "another scope's quota": ([*CLUSTER, quota(scopes=["Terminating"]), deployment("d", 2, cpu=2)], None),
    "no such namespace": ([*CLUSTER, served(thing("Namespace", "a")), pod("p")], "namespace default does not exist"),
    "a name": ([*CLUSTER, pod("Web_1")], "metadata.name would be refused"),
    "a StatefulSet's long name": ([*CLUSTER, workload("StatefulSet", "a" * 53)], "controller-revision-hash label"),
    "a StatefulSet's dot": ([*CLUSTER, workload("StatefulSet", "a.b")], "takes no dot"),
    "a CronJob's long name": ([*CLUSTER, cron_job("a" * 53)], "at most 52 characters"),
    "a label": ([*CLUSTER, pod("p", labels={"chart": "a-1+2"})], "chart=a-1+2 would be refused"),
    "an edited copy": ([N1, *running_deployment("web", 1), served(deployment("web", 9))], "planned as a change"),
    "no classes": ([*CLUSTER, DB], "no StorageClass"),
    "given twice": ([*CLUSTER, pod("p"), pod("p", cpu=1)], "only this later one counts"),
    "paused": (
        [N1, *running_deployment("web", 1), workload("Deployment", "web", cpu=1, fields={"paused": True})],
        "it is paused",
    ),
}


@pytest.mark.parametrize(("documents", "want"), WARNINGS.values(), ids=list(WARNINGS))
def test_warnings(documents, want):
    warnings = scenario(*documents).warnings
    assert [want in warning for warning in warnings] == [True] if want else warnings == ()
