"""What users stored with a release opens whole in every later one.

Release ba89ab5 wrote the samples in `stored/`, or read them if users write that kind of file. Never edit or regenerate
a sample: add one for a new version of a format. When code moves, change the imports and names here, not the values.
"""

import dataclasses
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import msgspec
import pytest
import yaml

import berth
from berth.arch.decision import gated
from berth.arch.policy import read_config
from berth.autoscaler.aws_fleet import attach_leftovers
from berth.autoscaler.clusterapi_objects import CapiMachine
from berth.dispatcher.adapters.config import load_adapters
from berth.dispatcher.kueue.workload import workload_name
from berth.dispatcher.state.documents import Document
from berth.dispatcher.state.record import attempt_id_of, read_record
from berth.dispatcher.state.summary import read_summary
from berth.dispatcher.workers.remote import RemoteJob
from berth.extender.service import not_in_effect
from berth.images.export import check_destination
from berth.images.node_files import read_registry_config
from berth.images.options import RegistryOptions
from berth.kube.client import Client
from berth.kube.kubeconfig import find_cluster
from berth.model.architecture import authored_node_affinity
from berth.model.node import Node
from berth.model.pod import Pod
from berth.nodegroups import taints
from berth.nodegroups.file import read_groups
from berth.patcher import records, rollout
from berth.patcher.agent import PendingPatch
from tests.support.processes import run_berth

STORED = Path(__file__).parent / "stored"
TIME = 1767323045
"""2026-01-02T03:04:05Z, from which the samples' times count."""


def sample(name):
    return yaml.safe_load((STORED / name).read_text())


def fields(value):
    """Return what was read as plain data, under its attributes' names and with every default filled in."""
    if isinstance(value, msgspec.Struct):
        return fields(msgspec.structs.asdict(value))
    if dataclasses.is_dataclass(value):
        return {each.name: fields(getattr(value, each.name)) for each in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {key: fields(item) for key, item in value.items()}
    return [fields(item) for item in value] if isinstance(value, list | tuple) else value


def narrowed(found, expected):
    """Leave out the keys that `expected` lacks, since a later release may add fields."""
    if isinstance(found, dict) and isinstance(expected, dict):
        return {key: narrowed(found[key], item) for key, item in expected.items() if key in found}
    if isinstance(found, list) and isinstance(expected, list) and len(found) == len(expected):
        return list(map(narrowed, found, expected))
    return found


def assert_has(found, expected):
    assert narrowed(fields(found), expected) == expected


def berth_output(*arguments, status=0):
    done = run_berth(*arguments)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout


class ApiServer(ThreadingHTTPServer):
    """Answers a GET with the document that `documents` has for its path."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            document = self.server.documents.get(self.path.partition("?")[0])
            body = json.dumps(document or {"kind": "Status", "reason": "NotFound", "code": 404}).encode()
            self.send_response(200 if document else 404)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    def __init__(self, kubeconfig):
        super().__init__(("127.0.0.1", 0), self.Handler)
        self.documents = {}
        self.kubeconfig = kubeconfig
        config = {
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test"}}],
            "clusters": [{"name": "test", "cluster": {"server": f"http://127.0.0.1:{self.server_port}"}}],
        }
        kubeconfig.write_text(json.dumps(config))

    def add_config_maps(self, *config_maps):
        for each in config_maps:
            self.documents["/api/v1/namespaces/{namespace}/configmaps/{name}".format(**each["metadata"])] = each

    def add_list(self, path, *items):
        self.documents[path] = {"metadata": {}, "items": items}

    def client(self):
        return Client(find_cluster(self.kubeconfig))

    def status_of(self, part, *flags, status=0):
        flags = ("--kubeconfig", self.kubeconfig, "-n", "berth", "-o", "json", *flags)
        return json.loads(berth_output(part, "status", *flags, status=status))


@pytest.fixture
def server(tmp_path):
    with ApiServer(tmp_path / "kubeconfig") as started:
        threading.Thread(target=started.serve_forever, args=(0.01,), daemon=True).start()
        yield started
        started.shutdown()


# Files.


def test_a_snapshot_keeps_every_field_of_every_kind():
    def by_name(snapshot):
        return {(each["kind"], each["metadata"]["name"]): each for each in snapshot["items"]}

    stored = by_name(json.loads((STORED / "snapshot.json").read_text()))
    assert len({kind for kind, _ in stored}) == 23
    assert_has(by_name(json.loads(berth_output("snapshot", "-f", STORED / "snapshot.json"))), stored)


def test_a_snapshot_can_be_planned():
    plan = berth.plan(berth.load(STORED / "snapshot.json", offline=True))
    # Its volume is in zone b, whose other node is cordoned.
    assert [pod.node for pod in plan.pods if pod.workload.name == "db"] == ["node-b"]


@pytest.mark.parametrize(("checksum", "replaced"), [("one", False), ("two", True)])
def test_a_snapshots_redacted_template_shows_whether_a_manifest_replaces_pods(tmp_path, checksum, replaced):
    container = {
        "name": "web",
        "image": "registry.example/web:1",
        "resources": {"requests": {"cpu": "500m"}},
        "env": [{"name": "MODE", "value": "fast"}],
        "args": ["serve"],
        "readinessProbe": {"httpGet": {"path": "/ready", "port": 80}},
    }
    template = {
        "metadata": {"labels": {"app": "web"}, "annotations": {"checksum/config": checksum}},
        "spec": {"containers": [container]},
    }
    deployment = {
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {"name": "web", "namespace": "shop"},
        "spec": {"replicas": 1, "selector": {"matchLabels": {"app": "web"}}, "template": template},
    }
    (tmp_path / "web.json").write_text(json.dumps(deployment))
    plan = berth.plan(berth.load(STORED / "snapshot.json", tmp_path / "web.json", offline=True))
    assert any(pod.workload.name == "web" for pod in plan.pods) == replaced


@pytest.mark.parametrize(("group", "replaced"), [("ray-pg", False), ("other", True)])
def test_a_snapshots_checksum_of_a_gangs_annotation_is_compared_with_the_manifest(tmp_path, group, replaced):
    template = {
        "metadata": {"labels": {"app": "ray"}, "annotations": {"scheduling.k8s.io/group-name": group}},
        "spec": {"containers": [{"name": "main", "image": "registry.example/ray:1"}]},
    }
    spec = {"replicas": 1, "selector": {"matchLabels": {"app": "ray"}}, "template": template}
    manifest = {"apiVersion": "apps/v1", "kind": "StatefulSet", "metadata": {"name": "ray"}, "spec": spec}
    (tmp_path / "ray.json").write_text(json.dumps(manifest))
    plan = berth.plan(berth.load(STORED / "snapshot-volcano.json", tmp_path / "ray.json", offline=True))
    assert bool(plan.pods) == replaced


def test_a_snapshots_checksum_is_not_taken_for_the_name_of_a_pod_group():
    plan = berth.plan(berth.load(STORED / "snapshot-volcano.json", offline=True), drain=["a"])
    assert [pod.node for pod in plan.pods] == ["b"]


def test_a_snapshot_says_where_and_when_it_was_taken_and_what_could_not_be_listed():
    saved = json.loads(berth_output("snapshot", "-f", STORED / "snapshot-restricted.json"))
    assert_has(saved, {"complete": True, "unreadable": ["PodDisruptionBudget"]})
    assert "https://cluster.example (context shop)" in saved["cluster"]
    assert "2026-01-02T03:04:05Z" in saved["cluster"]


@pytest.mark.parametrize(("config", "node"), [(None, "node-a"), (STORED / "scheduler-config.yaml", None)])
def test_a_scheduler_configuration(tmp_path, config, node):
    spec = {"containers": [{"name": "main", "image": "registry.example/web:1"}]}
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "new"}, "spec": spec}
    (tmp_path / "pod.json").write_text(json.dumps(pod))
    files = (STORED / "snapshot-restricted.json", tmp_path / "pod.json")
    # The profile's added affinity rules out the only node.
    assert [pod.node or None for pod in berth.plan(berth.load(*files, scheduler_config=config, offline=True)).pods] == [
        node
    ]


def test_an_arch_config():
    expected = {
        "namespace_selector": {
            "match_labels": {"team": "shop"},
            "match_expressions": [{"key": "stage", "operator": "NotIn", "values": ["test"]}],
        },
        "preferences": [{"architecture": "arm64", "weight": 50}, {"architecture": "amd64", "weight": 10}],
        "fallback_architecture": "amd64",
        "tolerate_taints": ["example.com/arch"],
    }
    assert_has(read_config(STORED / "arch-config.yaml"), expected)


def test_a_node_group_file():
    group = {
        "name": "batch",
        "label_key": "pool",
        "label_value": "jobs",
        "cloud_provider_group_name": "batch-asg",
        "min_nodes": 1,
        "max_nodes": 30,
        "taint_lower_capacity_threshold_percent": 10,
        "taint_upper_capacity_threshold_percent": 40,
        "scale_up_threshold_percent": 70,
        "slow_node_removal_rate": 2,
        "fast_node_removal_rate": 5,
        "soft_delete_grace_period": 60,
        "hard_delete_grace_period": 5400,
        "scale_up_cool_down_period": 120,
        "taint_effect": "PreferNoSchedule",
        "dry_mode": True,
        "scale_on_starve": True,
        "exclude_tainted_node_pods": True,
        "max_node_age": 86400,
        "unhealthy_node_grace_period": 300,
        "health_check_newest_nodes_percent": 50,
        "max_unhealthy_nodes_percent": 20,
        "priority": 7,
        "max_node_provision_time": 600,
        "respect_disruption_budgets": False,
        "aws": {
            "launch_template_id": "lt-0123456789abcdef0",
            "launch_template_version": "3",
            "fleet_instance_ready_timeout": 90,
            "lifecycle": "spot",
            "instance_type_overrides": ["m7g.large", "m6g.large"],
            "resource_tagging": True,
        },
        "template": {
            "labels": {"kubernetes.io/arch": "arm64"},
            "taints": [{"key": "dedicated", "value": "batch", "effect": "NoSchedule"}],
            "allocatable": {"cpu": "8", "memory": "32Gi", "pods": "110"},
        },
    }
    assert_has(read_groups(str(STORED / "node-groups.yaml")), {"groups": [group], "warnings": []})


def test_the_dispatchers_kinds_file():
    expected = {
        "resource": {"api_version": "example.com/v1", "kind": "Study", "plural": "studies"},
        "managed_by_path": "spec.runPolicy.managedBy",
        "managed_by": "example.com/dispatcher",
        "suspend_path": "spec.runPolicy.paused",
        "pods": [{"path": "spec.groups.*", "template": "pod", "count": "size", "name": "role"}],
        "finish": {"path": "status.state", "succeeded": ["Done"], "failed": ["Broken"]},
        "removed": ["spec.runPolicy.ttlSecondsAfterFinished", "spec.localOnly"],
        "stopped_status": {"state": "Paused"},
    }
    assert_has(load_adapters(str(STORED / "dispatcher-kinds.yaml"))[-1], expected)


def test_an_exported_registry_configuration(tmp_path):
    folder = shutil.copytree(STORED / "registry-export", tmp_path / "export")
    check_destination(folder)  # Raises unless the folder is recognized as Berth's own.
    rule = {
        "location": "registry.example/moved",
        "insecure": True,
        "blocked": True,
        "mirrors": [{"location": "mirror.registry.example/team", "serves": "digest-only", "insecure": True}],
    }
    expected = {
        "rules": {"registry.example/team": rule},
        "search": ["registry.example"],
        "aliases": {"web": "registry.example/team/web"},
    }
    assert_has(read_registry_config(RegistryOptions(registries_conf=folder / "registries.conf")), expected)


# What `berth arch` leaves on pods.


def arch_pod(name):
    return msgspec.convert(sample("arch-pods.json")[name], Pod)


def test_the_scheduling_gate():
    assert gated(arch_pod("gated"))
    assert not gated(arch_pod("multi-arch"))


def test_added_affinity_is_told_from_the_authors():
    arch = {"match_expressions": [{"key": "kubernetes.io/arch", "operator": "In", "values": ["amd64", "arm64"]}]}
    pool = {"match_expressions": [{"key": "pool", "operator": "In", "values": ["web"]}]}
    expected = {"required": {"node_selector_terms": [arch, pool]}, "preferred": [{"weight": 5, "preference": pool}]}
    assert_has(authored_node_affinity(arch_pod("multi-arch")), expected)


@pytest.mark.parametrize("name", ["single-arch", "no-supported-arch", "fallback"])
def test_added_affinity_on_a_pod_that_had_none(name):
    pod = arch_pod(name)
    assert pod.spec.affinity.node_affinity.required
    assert authored_node_affinity(pod) is None


# What the autoscaler leaves on nodes and machines.


@pytest.mark.parametrize(
    ("name", "state", "since", "removing", "protection"),
    [
        ("tainted", "tainted", TIME, False, None),
        ("removing", "tainted", TIME, True, None),
        ("force-tainted", "force-tainted", None, False, None),
        ("no-delete", "untainted", None, False, "atlassian.com/no-delete"),
    ],
)
def test_the_autoscalers_taints_and_annotations(name, state, since, removing, protection):
    node = msgspec.convert(sample("autoscaler-nodes.json")[name], Node)
    found = (
        taints.state_of(node).value,
        taints.tainted_at(node),
        taints.is_being_removed(node),
        taints.node_protection(node),
    )
    assert found == (state, since, removing, protection)


def test_a_machine_that_is_annotated_for_deletion():
    assert msgspec.convert(sample("autoscaler-machine.json"), CapiMachine).marked


async def test_a_fleets_instances_are_looked_up_by_their_tag():
    asked = {}

    class Aws:
        async def instances(self, filters):
            asked.update(filters)
            return []

    (group,) = read_groups(str(STORED / "node-groups.yaml")).groups
    await attach_leftovers(Aws(), group, {"AutoScalingGroupName": "batch-asg", "Instances": []})
    (tag,) = sample("autoscaler-fleet-tags.json")[0]["Tags"]
    assert asked[f"tag:{tag['Key']}"] == [tag["Value"]]


# The dispatcher's records.

WAITING = {
    "origin": "manager-1",
    "phase": "Waiting",
    "attempt": 1,
    "cluster": "",
    "cluster_uid": "",
    "queue": "",
    "workload_uid": "",
    "remote_uid": "",
    "since": 0,
    "scheduled": False,
    "failed_before": 0,
    "lost_since": None,
    "declared_dead": False,
    "outcome_unknown": False,
    "passed_over": ["west"],
    "message": "released from west: it was suspended there",
}
ASSIGNED = WAITING | {
    "phase": "Assigned",
    "attempt": 2,
    "cluster": "east",
    "cluster_uid": "uid-east",
    "queue": "team",
    "since": TIME,
    "failed_before": 3,
    "message": "preparing on east",
}
COMMITTED = ASSIGNED | {
    "phase": "Committed",
    "workload_uid": "uid-workload",
    "remote_uid": "uid-copy",
    "since": TIME + 10,
    "scheduled": True,
    "message": "attempt 2 goes to east",
}
DISPATCH_RECORDS = {
    "waiting": WAITING,
    "assigned": ASSIGNED,
    "committed": COMMITTED,
    "held": {
        **COMMITTED,
        "lost_since": TIME + 30.5,
        "declared_dead": True,
        "message": "held: east is unreachable, and the job may still be running there",
    },
    "releasing": COMMITTED | {"phase": "Releasing", "message": "released from east: the job was suspended"},
    "unknown": {
        **COMMITTED,
        "phase": "Releasing",
        "outcome_unknown": True,
        "message": "the copy on east was deleted by somebody else, so its outcome is unknown; "
        "to run the job again, suspend and resume it (with Kueue, delete its Workload)",
    },
    "finished": WAITING | {"phase": "Finished", "attempt": 2, "cluster": "east", "message": "ran on east"},
}


def dispatch_record(name):
    (job,) = (each for each in sample("dispatcher-jobs.json")["items"] if each["metadata"]["name"] == name)
    return read_record(msgspec.convert(job, Document), "manager-1")


@pytest.mark.parametrize("name", DISPATCH_RECORDS)
def test_a_dispatch_record(name):
    assert_has(dispatch_record(name), DISPATCH_RECORDS[name] | {"job_uid": f"uid-{name}"})


def test_the_job_and_workload_on_a_worker_belong_to_their_record():
    stored, record = sample("dispatcher-worker-objects.json"), dispatch_record("committed")
    job, workload = (msgspec.convert(stored[name], Document) for name in ("job", "workload"))
    assert attempt_id_of(job) == attempt_id_of(workload) == record.attempt_id == ("manager-1", "uid-committed", 2)
    assert workload_name(record) == workload.name
    assert RemoteJob.job_of(workload) == ("jobs.batch", "shop/committed")
    started = load_adapters(None)[0].start_patch(job)["metadata"]["annotations"]
    assert started.items() & job.metadata.annotations.items() == {("kube-berth.io/started", "true")}


async def test_the_dispatchers_summary(server):
    server.add_config_maps(sample("dispatcher-summary.json"))
    async with server.client() as client:
        summary = await read_summary(client, "berth/berth-dispatcher")
    since = {"since": "2026-01-02T03:04:05Z"}
    expected = {
        "origin": "manager-1",
        "updated": "2026-12-30T05:44:39Z",
        "workers": [
            {"name": "east", "state": "Connected", "message": "", "labels": {"region": "east"}, **since},
            {
                "name": "west",
                "state": "Unreachable",
                "message": "connection refused",
                "labels": {"region": "west"},
                **since,
            },
        ],
        "kinds": [
            {"api_version": "batch/v1", "kind": "Job", "plural": "jobs"},
            {"api_version": "jobset.x-k8s.io/v1alpha2", "kind": "JobSet", "plural": "jobsets"},
            {"api_version": "example.com/v1", "kind": "Study", "plural": "studies"},
        ],
    }
    assert_has(summary, expected)


def test_dispatcher_commands_find_the_summary_records_and_finalizers(server):
    server.add_config_maps(sample("dispatcher-summary.json"))
    server.add_list("/apis/batch/v1/jobs", *sample("dispatcher-jobs.json")["items"])
    expected = {
        "workers": [
            {"name": "east", "state": "Connected", "jobs": 5},
            {"name": "west", "state": "Unreachable", "jobs": 0},
        ],
        "jobs": [{"name": name, "state": name.title()} for name in DISPATCH_RECORDS if name != "finished"],
    }
    assert_has(server.status_of("dispatcher"), expected)
    listed = berth_output(
        "dispatcher", "remove-finalizers", "--dry-run", "--kubeconfig", server.kubeconfig, "-n", "berth"
    )
    with_finalizer = [name for name in DISPATCH_RECORDS if f"shop/{name}" in listed]
    assert with_finalizer == ["assigned", "committed", "held", "releasing", "unknown"]


# The patcher's records.

REVISION = "48e7a7c4167509c5"
MANIFEST = "etc/kubernetes/manifests/kube-scheduler.yaml"
ORIGINAL = "etc/kubernetes/berth/kube-scheduler.original.yaml"


@pytest.fixture
def host(tmp_path):
    root = shutil.copytree(STORED / "patched-host", tmp_path / "host")
    (root / "etc/extender").mkdir()
    for name in ("ca.crt", "client.crt", "client.key"):
        (root / "etc/extender" / name).touch()
    return root


def test_the_same_extenders_file_leaves_a_patched_host_as_it_is(host):
    """Any change to the static pod would restart kube-scheduler."""

    def files():
        return {path: path.read_text() for path in host.rglob("*") if path.is_file()}

    before = files()
    flags = ("--extenders", STORED / "extenders.yaml", "--percentage-of-nodes-to-score", 60)
    berth_output("patcher", "apply", "--root", host, *flags)
    assert files() == before


def test_a_patched_host_is_restored_from_its_backup(host):
    berth_output("patcher", "restore", "--root", host)
    assert (host / MANIFEST).read_text() == (STORED / "patched-host" / ORIGINAL).read_text()
    assert [path.name for path in (host / "etc/kubernetes/berth").glob("*.yaml")] == ["kube-scheduler.original.yaml"]


def test_a_patched_manifest_is_restored_from_its_annotation_alone(host):
    shutil.rmtree(host / "etc/kubernetes/berth")
    berth_output("patcher", "restore", "--root", host)
    assert yaml.safe_load((host / MANIFEST).read_text()) == sample(f"patched-host/{ORIGINAL}")


@pytest.mark.parametrize(
    ("name", "state"),
    [
        ("patched-host/etc/kubernetes/berth/trial.json", {"phase": "running", "failures": 0, "retry_at": 0}),
        ("patcher-failed-trial.json", {"phase": "failed", "failures": 1, "retry_at": TIME + 780}),
    ],
)
def test_the_agents_record_of_a_change(name, state):
    change = {"revision": REVISION, "config_hash": "95f2b67853fb2e03"}
    timing = {"deadline": TIME + 240, "min_ready": 20, "retry_delay": 480}
    assert_has(records.load((STORED / name).read_bytes(), PendingPatch, name), change | timing | state)


async def test_the_patchers_config_map(server):
    server.add_config_maps(sample("patcher-configmap.json"))
    async with server.client() as client:
        found = await rollout.read(client, "berth")
    intent = {
        "wanted": "patched",
        "platform": "vanilla",
        "installation": {
            "extenders": sample("extenders.yaml"),
            "percentage_of_nodes_to_score": 60,
            "scheduler_version": "1.34",
        },
        "readiness_timeout": 240,
        "min_ready": 20,
        "agents": {"image": "registry.example/berth:1", "service_account": "agent", "privileged": True, "interval": 5},
        "secondary": {
            "scheduler_name": "second",
            "image": "registry.example/kube-scheduler:v1.34.0",
            "extender_selector": "app=extender",
            "health_path": "/healthz",
        },
    }
    progress = {
        "problem": "the agents may not run",
        "extender_ip": "192.0.2.7",
        "revision": REVISION,
        "retry_at": TIME + 600,
        "retries": 2,
    }
    failure = "the scheduler did not come back, and was rolled back; the next try is at 2026-01-02T03:17:05Z"
    reports = {
        "cp-1": {"state": "trying", "revision": REVISION, "config_hash": "", "message": "", "since": TIME},
        "cp-2": {"state": "failed", "revision": REVISION, "config_hash": "", "message": failure, "since": TIME + 300},
        "cp-3": {"state": "patched", "revision": REVISION, "config_hash": "95f2b67853fb2e03", "since": TIME - 60},
    }
    assert_has(found, {"intent": intent, "progress": progress, "reports": reports})


def running(pod, name, node, **metadata):
    status = {
        "conditions": [{"type": "Ready", "status": "True"}],
        "containerStatuses": [{"state": {"running": {"startedAt": "2026-01-02T03:05:00Z"}}}],
    }
    metadata = {**pod.get("metadata", {}), "name": name, **metadata}
    return {"metadata": metadata, "spec": {**pod["spec"], "nodeName": node}, "status": status}


def test_patcher_status_recognizes_a_patched_scheduler(server):
    server.add_config_maps(sample("patcher-configmap.json"))
    mirror = running(sample(f"patched-host/{MANIFEST}"), "kube-scheduler-cp-3", "cp-3")
    server.add_list("/api/v1/namespaces/kube-system/pods", mirror)
    nodes = [
        {"node": "cp-1", "state": "trying", "restarted": False},
        {"node": "cp-2", "state": "failed", "restarted": False},
        {"node": "cp-3", "state": "patched", "restarted": True},
    ]
    assert_has(server.status_of("patcher", status=1), {"problem": "the agents may not run", "nodes": nodes})


def test_patcher_status_recognizes_openshifts_secondary_scheduler(server):
    server.add_config_maps(*sample("patcher-openshift.json")["items"])
    server.documents["/version"] = {"gitVersion": "v1.34.0"}
    server.add_list("/api/v1/nodes", {"metadata": {"name": "cp-1"}})
    spec = {"volumes": [{"configMap": {"name": "berth-scheduler-config"}}]}
    pod = running({"spec": spec}, "secondary", "cp-1", creationTimestamp="2026-01-02T03:05:00Z")
    server.add_list("/api/v1/namespaces/openshift-secondary-scheduler-operator/pods", pod)
    assert_has(server.status_of("patcher"), {"platform": "openshift", "nodes": [{"node": "cp-1", "restarted": True}]})


def test_patcher_status_recognizes_openshifts_policy(server):
    patcher, _, policy = sample("patcher-openshift.json")["items"]
    operators_copy = {**policy, "metadata": {"namespace": "openshift-kube-scheduler", "name": "policy-configmap-7"}}
    server.add_config_maps(patcher, policy, operators_copy)
    server.documents["/version"] = {"gitVersion": "v1.22.0"}
    pod = running({"spec": {}}, "scheduler", "cp-1", labels={"revision": "7"})
    server.add_list("/api/v1/namespaces/openshift-kube-scheduler/pods", pod)
    assert_has(server.status_of("patcher"), {"platform": "openshift", "nodes": [{"node": "cp-1", "restarted": True}]})


def test_the_extenders_readiness_file(tmp_path):
    file = tmp_path / "nodes.yaml"
    file.write_text(sample("patcher-readiness.json")["data"]["nodes.yaml"])
    assert not_in_effect(file, "cp-1") is None
    assert "cp-2" in not_in_effect(file, "cp-2")
