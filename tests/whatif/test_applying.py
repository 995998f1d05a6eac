"""Applying manifests: removed fields, deletions, hooks and the counts in quotas."""

import json

import pytest

import berth
from berth.base.errors import InputError
from berth.manifests.redaction import Redactor
from berth.whatif.snapshot import snapshot_lines
from tests.manifests.scenarios import claim_template, thing
from tests.manifests.test_updates import CONTAINER, SIZE, edited, inventory_of
from tests.support.objects import deployment, job, node
from tests.whatif.questions import running, served, simulate, write

N1 = served(node("n1", cpu=4))
TOLERATING = {"tolerations": [{"key": "gpu", "operator": "Exists"}]}


def codes(plan):
    return [finding.code for finding in plan.findings]


def managed_by(manager, operation):
    fields = {"f:spec": {"f:template": {"f:spec": {"f:tolerations": {}}}}}
    return {"managedFields": [{"manager": manager, "operation": operation, "fieldsV1": fields}]}


EVIDENCE = {
    "none": ({}, "unknown", ["field-left-out"]),
    "Helm's annotation": ({"annotations": {"meta.helm.sh/release-name": "web"}}, "does-not-fit", []),
    "Helm 3": (managed_by("helm", "Update"), "does-not-fit", []),
    "Flux": (managed_by("kustomize-controller", "Apply"), "does-not-fit", []),
    "an edit by hand": (managed_by("kubectl-edit", "Update"), "fits", ["field-kept"]),
    "a broken annotation": (
        {"annotations": {"kubectl.kubernetes.io/last-applied-configuration": "{"}},
        "unknown",
        ["field-left-out"],
    ),
}


@pytest.mark.parametrize(("metadata", "verdict", "found"), EVIDENCE.values(), ids=list(EVIDENCE))
def test_a_toleration_that_the_manifest_lacks(metadata, verdict, found):
    live, *rest = running("web", ["n1"], **TOLERATING)
    live["metadata"] |= metadata
    tainted = N1 | {"spec": {"taints": [{"key": "gpu", "effect": "NoSchedule"}]}}
    plan = berth.plan(simulate(tainted, live, *rest, deployment("web", 1)))
    assert (plan.verdict, codes(plan)) == (verdict, found)


def test_a_deleted_workload_makes_room(tmp_path):
    documents = N1, *running("old", ["n1"], cpu=3), deployment("new", 1, cpu=3)
    earlier = write(tmp_path / "earlier.json", deployment("old"), deployment("new"), deployment("gone"))
    verdicts = [
        berth.plan(simulate(*documents, delete=deletions)).fits for deletions in ([], ["deploy/old"], [str(earlier)])
    ]
    assert verdicts == [False, True, True]


def test_an_object_that_is_deleted_by_name_and_applied_is_created_again():
    documents = N1, *running("other", ["n1"]), served(job("j")), job("j", image="other")
    assert [berth.plan(simulate(*documents, delete=deletions)).fits for deletions in ([], ["job/default/j"])] == [
        False,
        True,
    ]


@pytest.mark.parametrize(("text", "error"), [("deploy/x", "no Deployment default/x"), ("x", "neither a file")])
def test_a_deletion_that_names_nothing_is_an_error(text, error):
    with pytest.raises(InputError, match=error):
        simulate(N1, delete=[text])


@pytest.mark.parametrize(
    ("policy", "fits"), [("", True), ("hook-failed, before-hook-creation", True), ("hook-failed", False)]
)
def test_a_hook_that_is_still_there(policy, fits):
    hook = job("migrate")
    hook["metadata"]["annotations"] = {"helm.sh/hook": "pre-upgrade", "helm.sh/hook-delete-policy": policy}
    assert berth.plan(simulate(N1, *running("web", ["n1"]), served(hook), hook, deployment("web", 1))).fits == fits


MOUNTS = {"volumes": [{"name": "v", "configMap": {"name": "c"}}]}
CONFIG = thing("ConfigMap", "c")
BOUND = thing("PersistentVolumeClaim", "c", spec=claim_template(volumeName="v", storageClassName="s")["spec"])
COUNTS = {
    "an install": ("configmaps", [deployment("new", 1), CONFIG], "does-not-fit"),
    "an upgrade": ("count/configmaps", [deployment("web", 1, **MOUNTS), thing("ConfigMap", "d")], "unknown"),
    "one that is mounted": ("configmaps", [deployment("web", 1, **MOUNTS), CONFIG], "fits"),
    "one that a list lacks": (
        "secrets",
        [served(edited(thing("Secret", "a"), {"metadata.namespace": "default"})), thing("Secret", "b")],
        "does-not-fit",
    ),
    "a Service": ("services", [thing("Service", "s")], "does-not-fit"),
    "a load balancer": (
        "services.loadbalancers",
        [thing("Service", "s", spec={"type": "LoadBalancer"})],
        "does-not-fit",
    ),
    "another Service": ("services.loadbalancers", [thing("Service", "s")], "fits"),
    "a claim that grows": ("requests.storage", [served(BOUND), edited(BOUND, {SIZE: "2Gi"})], "does-not-fit"),
}


@pytest.mark.parametrize(("resource", "documents", "verdict"), COUNTS.values(), ids=list(COUNTS))
def test_a_full_quota(resource, documents, verdict):
    quota = served(thing("ResourceQuota", "q", spec={"hard": {resource: "1"}}), used={resource: "1"})
    assert berth.plan(simulate(N1, quota, *running("web", ["n1"], **MOUNTS), *documents)).verdict == verdict


def test_a_snapshot_with_a_key_can_be_compared_only_with_that_key(tmp_path, monkeypatch):
    def with_password(document, password):
        return edited(document, {f"{CONTAINER}.env": [{"name": "PASSWORD", "value": password}]})

    def rolls(password):
        manifest = write(tmp_path / "web.json", with_password(deployment("web", 1), password))
        return bool(berth.plan(berth.load(tmp_path / "snapshot.json", manifest)).rollouts)

    live, replica_set, running_pod = running("web", ["n1"])
    inventory = inventory_of([N1, with_password(live, "a"), with_password(replica_set, "a"), running_pod])
    inventory.redactor = Redactor(b"right")
    (tmp_path / "snapshot.json").write_bytes(b"".join(snapshot_lines(inventory, cluster="c", taken_at="")))
    assert "right" not in json.dumps((tmp_path / "snapshot.json").read_text())
    for key in ("", "wrong"):
        monkeypatch.setenv("BERTH_SNAPSHOT_KEY", key)
        with pytest.raises(InputError, match="set BERTH_SNAPSHOT_KEY"):
            rolls("a")
    monkeypatch.setenv("BERTH_SNAPSHOT_KEY", "right")
    assert [rolls("a"), rolls("b")] == [False, True]


def test_a_workload_is_deleted_by_the_name_that_berth_prints_unless_two_have_it():
    cluster = N1, *running("old", ["n1"], cpu=3), deployment("new", cpu=3)
    assert berth.plan(simulate(*cluster, delete=["default/old"])).fits
    with pytest.raises(berth.InputError, match="write Deployment/default/old or Job/default/old"):
        simulate(*cluster, served(job("old")), delete=["default/old"])


def test_a_broken_link_to_a_manifest_is_an_error(tmp_path):
    write(tmp_path / "cluster.json", N1, deployment("web"))
    (tmp_path / "notes.txt").symlink_to("gone")
    assert berth.plan(berth.load(tmp_path, offline=True)).fits
    (tmp_path / "more.yaml").symlink_to("gone")
    with pytest.raises(berth.InputError, match=r"more\.yaml: no such file"):
        berth.load(tmp_path, offline=True)
