"""An upgrade from the release, by the real Helm: its chart and its code do work, and this checkout's take over.

The release comes from git's history. The fixture `before` has it leave unfinished work for every part, `upgraded`
replaces it, and each test finishes one part's work. The worker cluster keeps the release's chart until its own test.
"""

import contextlib
import itertools
import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import yaml

import berth
from benchmarks.release import RELEASE, MissingRelease, unpack_release
from berth.arch.names import EXCLUDE_LABEL, GATE
from berth.dispatcher.names import OWN_NAME
from berth.model.labels import ARCH
from berth.nodegroups.taints import TAINT
from berth.sandbox.control_plane import ControlPlane
from tests.arch.support import terms
from tests.dispatcher.clusters import record_of
from tests.dispatcher.documents import RUN_FOR, job
from tests.patcher.clusters import published
from tests.release.in_the_release import rules_to_plan
from tests.support import objects
from tests.support.api import Api
from tests.support.chart import CHART, HOST, IMAGE, ON_HOST, ROOT, ProcessKubelet, add_worker, helm, settled
from tests.support.kubelet import KubeletThread
from tests.support.processes import free_port, run_berth
from tests.support.registry import Front, Registry
from tests.support.waiting import wait_until

CONTROLLERS = ("deployment", "replicaset", "daemonset", "job")
THE_RELEASE = ("berth", "--namespace=berth")
PARTS = {"scheduler", "arch", "autoscaler", "dispatcher", "extender", "patcher", "patcher-agent"}
LEASES = {
    "scheduler": ("berth-scheduler", "berth"),
    "arch": ("berth-arch", "berth"),
    "autoscaler": ("escalator-leader-elect", "kube-system"),
    "dispatcher": ("berth-dispatcher", "berth"),
    "patcher": ("berth-patcher", "berth"),
}
ROOM = 20
"""How many pods of the backlog fit on one node."""
OTHER_GATE = {"name": "example.com/approval"}
ARM_ONLY = [{"matchExpressions": [{"key": ARCH, "operator": "In", "values": ["arm64"]}]}]


def group(name, grace="1h"):
    example = yaml.safe_load((ROOT / "examples/autoscaler/nodegroups.yaml").read_text())["node_groups"][1]
    names = dict.fromkeys(("name", "label_value", "cloud_provider_group_name"), name)
    periods = {"scale_up_cool_down_period": "1s", "soft_delete_grace_period": grace, "hard_delete_grace_period": "2h"}
    return example | names | periods


def released_values(*registries):
    return {
        "image": {**IMAGE, "tag": RELEASE},
        "common": {**ON_HOST, "replicas": 1},
        "registry": {"insecure": registries},
        "scheduler": {"enabled": True},
        "arch": {"enabled": True, "extraArgs": ["--gate-deadline=1h", "--registry-timeout=1h"]},
        "autoscaler": {
            "enabled": True,
            "cloudProvider": "sandbox",
            "nodeGroups": {"node_groups": [group("reused"), group("removed")]},
            "extraArgs": ["--scaninterval=1s"],
        },
        "dispatcher": {"enabled": True, "extraArgs": ["--events-batch-period=100ms"]},
        "extender": {"enabled": True, "port": free_port()},
        "patcher": {"enabled": True, "extraArgs": ["--interval=2s", "--min-ready=0s"]},
    }


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    try:
        return unpack_release(tmp_path_factory.mktemp("release"))
    except MissingRelease as missing:
        pytest.skip(str(missing))


@pytest.fixture(scope="module")
def worker(release):
    with (
        ControlPlane(controllers=["job", "garbagecollector"]) as plane,
        KubeletThread(plane),
        contextlib.closing(Api(plane)) as api,
    ):
        plane.start_scheduler()
        api.create(objects.node("far"))
        values = {"worker": {"enabled": True}}
        helm("install", *THE_RELEASE, release.chart, "--create-namespace", values=values, plane=plane)
        yield api


@pytest.fixture(scope="module")
def before(release, plane, api, kubelet, worker, module_processes):
    """The release at work, and the records that it has left."""
    images = {RELEASE: {"PYTHONPATH": release.source}}
    with Registry() as registry, Front(registry) as slow, ProcessKubelet(api, module_processes, images) as host:
        plane.start_scheduler()
        api.ensure_namespace("ungated", {EXCLUDE_LABEL: ""})
        stock = host.machine.manifest.read_bytes()
        values = released_values(registry.host, slow.host)
        helm("install", *THE_RELEASE, release.chart, "--create-namespace", values=values, plane=plane)
        add_worker(api, worker)
        wait_until(lambda: host.machine.config and settled(api, host), timeout=240)
        image = registry.push("app:1", "arm64")
        with ThreadPoolExecutor() as pool:
            work = {
                "backlog": pool.submit(leave_a_backlog, api),
                "gated": pool.submit(leave_gated_pods, api, host, image, slow),
                "tainted": pool.submit(leave_tainted_nodes, api),
                "jobs": pool.submit(leave_jobs, api, worker),
                "snapshot": pool.submit(leave_a_snapshot, api, release, module_processes.folder),
            }
        wait_until(lambda: published(api, "berth") == {HOST: True})
        yield SimpleNamespace(
            **{name: done.result() for name, done in work.items()},
            host=host,
            image=image,
            slow=slow,
            stock=stock,
            files=scheduler_files(host),
            leases={part: api.get("Lease", *lease) for part, lease in LEASES.items()},
        )


@pytest.fixture(scope="module")
def upgraded(plane, api, before):
    """Upgrades as docs/operations.md says, while pods keep arriving. Returns when the release's last process ended."""
    # The shorter grace period stands for the hour that would have to pass.
    groups = {"node_groups": [group("reused"), group("removed", grace="1s")]}
    values = {"image": {"tag": "next"}, "autoscaler": {"nodeGroups": groups}}
    helm("upgrade", *THE_RELEASE, CHART, "--reset-then-reuse-values", values=values, plane=plane)
    arrivals = iter(range(2 * ROOM, 4 * ROOM))

    def rolled_out():
        api.create_all(map(backlog_pod, itertools.islice(arrivals, 1)))
        running = {(one.component, one.tag) for one in before.host.containers if one.process.running}
        return running == {(part, "next") for part in PARTS}

    wait_until(lambda: rolled_out() and settled(api, before.host), timeout=240)
    api.create_all(map(backlog_pod, arrivals))


@pytest.fixture(autouse=True)
def no_process_fails(release, upgraded, module_processes):
    yield
    assert [process.child.name for process in module_processes.started if process.child.poll()] == []


def backlog_pod(number):
    spec = {"schedulerName": "berth", "cpu": "100m", "nodeSelector": {"pool": "backlog"}}
    return objects.pod(f"backlog-{number}", namespace="ungated", labels={"app": "backlog"}, **spec)


def backlog_node(name):
    return objects.node(name, cpu=f"{ROOM}00m", labels={"pool": "backlog"})


def bound_backlog(api):
    return {name: node for name, node in api.placements(labels="app=backlog").items() if node}


def leave_a_backlog(api):
    api.create(backlog_node("first"))
    api.create_all(map(backlog_pod, range(2 * ROOM)))
    wait_until(lambda: len(events(api, "Scheduled", "backlog-")) == ROOM)
    return bound_backlog(api)


def leave_gated_pods(api, host, image, slow):
    """None has a node yet. One is released, one is held by somebody else's gate, and one waits for its registry."""
    spec = {"nodeSelector": {"pool": "late"}}
    slow.hang()
    with gating(api, host, image):
        api.create(objects.pod("released", image=image, **spec))
        api.create(objects.pod("unapproved", image=image, schedulingGates=[OTHER_GATE], **spec))
        api.create(objects.pod("held", image=f"{slow.host}/app:1", **spec))
    wait_until(lambda: gates(api) == {"released": [], "unapproved": [OTHER_GATE], "held": [{"name": GATE}]})
    return {name: api.get("Pod", name) for name in ("released", "unapproved")}


def leave_tainted_nodes(api):
    for pool in ("reused", "removed"):
        api.create(objects.pod(pool, namespace="ungated", cpu=1, nodeSelector={"pool": pool}))
    for pool in ("reused", "removed"):
        wait_until(lambda pool=pool: api.placements("ungated")[pool])
        api.delete("Pod", pool, "ungated")
    wait_until(lambda: len(taints(api)) == 2 and all(taints(api).values()))
    return taints(api)


def leave_jobs(api, worker):
    """Returns the UIDs of the copies and their pods."""
    api.create_all([job("finished"), job("running", run_for="forever"), job("cancelled", run_for="forever")])
    api.create(job("waiting", nodeSelector={"pool": "late"}))
    wait_until(lambda: phases(api)["finished"] == "Finished")
    wait_until(lambda: api.list("Event", fields="involvedObject.name=waiting"))
    wait_until(lambda: all(api.get("Job", name)["status"].get("ready") for name in ("running", "cancelled")))
    wait_until(lambda: not worker.get("Job", "finished"))
    return uids(worker)


def leave_a_snapshot(api, release, folder):
    web = objects.deployment("web", 2, namespace="ungated", cpu=1, nodeSelector={"pool": "web"})
    web["spec"]["template"]["spec"]["containers"][0]["env"] = [{"name": "MODE", "value": "quiet"}]
    api.create(objects.node("web", labels={"pool": "web"}))
    api.apply(web)
    wait_until(lambda: api.get("Deployment", "web", "ungated")["status"].get("availableReplicas") == 2)
    path, env = folder / "snapshot.json", {"PYTHONPATH": release.source}
    done = run_berth("snapshot", "-o", path, "--kubeconfig", api.plane.kubeconfig, env=env)
    assert done.returncode == 0, done.stderr
    return path, web


@contextlib.contextmanager
def gating(api, host, image):
    with host.routing("arch"):
        wait_until(lambda: api.create(objects.pod("trial", image=image), dryRun="All")["spec"].get("schedulingGates"))
        yield


def gates(api):
    return {pod["metadata"]["name"]: pod["spec"].get("schedulingGates", []) for pod in api.list("Pod", "default")}


def taints(api):
    """When each node of the groups was tainted, if it is."""
    return {
        node["metadata"]["name"]: [taint["value"] for taint in node["spec"].get("taints", ()) if taint["key"] == TAINT]
        for node in api.list("Node", labels="pool in (reused, removed)")
    }


def phases(api):
    return {found["metadata"]["name"]: record_of(found).get("phase") for found in api.list("Job", "default")}


def uids(worker):
    found = (obj for kind in ("Job", "Pod") for obj in worker.list(kind, "default"))
    return {obj["metadata"]["name"]: obj["metadata"]["uid"] for obj in found}


def events(api, reason, prefix=""):
    """How often the event was recorded, by the name of its object."""
    counts = Counter()
    for event in api.list("Event", fields=f"reason={reason}"):
        if (name := event["involvedObject"].get("name", "")).startswith(prefix):
            counts[name] += event.get("count") or 1
    return counts


def scheduler_files(host):
    """The files whose change would restart kube-scheduler, or lose the way back."""
    return {path: state for path, state in host.machine.files().items() if path.suffix == ".yaml"}


def test_every_part_ran_as_the_release_and_then_as_this_checkout(before):
    ran = {(container.component, container.tag) for container in before.host.containers}
    assert ran == set(itertools.product(PARTS, (RELEASE, "next")))
    (old,) = (one for one in before.host.containers if (one.component, one.tag) == ("scheduler", RELEASE))
    (new,) = before.host.running("scheduler")
    new.process.wait_for_log("Chose the rules")  # It says so once it has the Lease.
    assert "Chose the rules" not in old.process.log, "the release never says so"


@pytest.mark.parametrize("part", LEASES)
def test_the_lease_passes_to_the_new_pod_once(api, before, part):
    (new,) = before.host.running(part)
    old = before.leases[part]
    wait_until(lambda: new.pod["metadata"]["name"] in api.get("Lease", *LEASES[part])["spec"].get("holderIdentity", ""))
    lease = api.get("Lease", *LEASES[part])
    assert lease["metadata"]["uid"] == old["metadata"]["uid"]
    assert lease["spec"]["leaseTransitions"] == old["spec"].get("leaseTransitions", 0) + 1


def test_the_scheduler_finishes_the_backlog_and_overfills_no_node(api, before):
    api.create_all(map(backlog_node, ("second", "third", "fourth")))
    wait_until(lambda: len(events(api, "Scheduled", "backlog-")) == 4 * ROOM)
    bound = bound_backlog(api)
    assert Counter(bound.values()) == dict.fromkeys(("first", "second", "third", "fourth"), ROOM)
    assert before.backlog.items() <= bound.items()
    assert events(api, "Scheduled", "backlog-") == dict.fromkeys(bound, 1)


def test_arch_releases_the_gated_pod_and_adds_no_affinity_twice(api, before):
    assert gates(api)["held"] == [{"name": GATE}]
    before.slow.resume()
    with gating(api, before.host, before.image):
        api.create(objects.pod("later", image=before.image, nodeSelector={"pool": "late"}))
    wait_until(lambda: gates(api) == {"released": [], "unapproved": [OTHER_GATE], "held": [], "later": []})
    assert {name: terms(api.get("Pod", name)) for name in gates(api)} == dict.fromkeys(gates(api), ARM_ONLY)
    for name, pod in before.gated.items():
        now = api.get("Pod", name)
        assert all(now["metadata"][key] == pod["metadata"][key] for key in ("labels", "annotations", "generation"))

    api.patch("Pod", "unapproved", {"spec": {"schedulingGates": None}})
    api.create_all(objects.node(arch, arch=arch, labels={"pool": "late"}) for arch in ("amd64", "arm64"))
    wait_until(lambda: set(api.placements("default").values()) == {"arm64"})


def test_the_dispatcher_runs_each_job_once_while_the_worker_has_the_releases_role(api, worker, before):
    def states():
        done = run_berth("dispatcher", "status", "-n", "berth", "-o", "json", "--kubeconfig", api.plane.kubeconfig)
        return [(found["name"], found["state"]) for found in json.loads(done.stdout)["workers"]]

    worker.create(objects.node("late", labels={"pool": "late"}))
    wait_until(lambda: phases(api)["waiting"] == "Finished")
    assert before.jobs.items() <= uids(worker).items()
    assert states() == [("east", "Connected")]

    api.delete("Job", "cancelled")
    (pod,) = worker.placements(labels="app=running")
    worker.patch("Pod", pod, {"metadata": {"annotations": {RUN_FOR: "0s"}}})
    wait_until(lambda: phases(api) == dict.fromkeys(("finished", "running", "waiting"), "Finished"))
    wait_until(lambda: not worker.list("Job"))
    for done in api.list("Job", "default"):
        assert (done["status"]["succeeded"], record_of(done)["attempt"]) == (1, 1)
        assert OWN_NAME not in done["metadata"].get("finalizers", ())
    assert events(worker, "SuccessfulCreate") == dict.fromkeys(("finished", "running", "cancelled", "waiting"), 1)


def test_the_releases_snapshot_shows_whether_a_manifest_rolls_out(before, tmp_path):
    snapshot, web = before.snapshot

    def plan():
        (tmp_path / "web.json").write_text(json.dumps(web))
        planned = berth.plan(berth.load(snapshot, tmp_path / "web.json", offline=True))
        assert planned.verdict == "fits"
        warnings = [finding.code for finding in planned.findings if finding.level == "warning"]
        return [rollout.updated for rollout in planned.rollouts], warnings

    assert plan() == ([], ["redacted-template"]), "it cannot show a change in the environment, and says so"
    web["spec"]["template"]["spec"]["containers"][0]["image"] += "-fixed"
    assert plan() == ([2], [])


def verdicts(tmp_path, *cluster, **options):
    """The verdicts on a plain pod, and on one that claims a device."""
    claim = {"resourceClaims": [{"name": "gpu", "resourceClaimTemplateName": "gpu"}]}
    for spec in ({}, claim):
        (tmp_path / "pod.json").write_text(json.dumps(objects.pod("new", nodeSelector={"pool": "web"}, **spec)))
        yield berth.plan(berth.load(*cluster, tmp_path / "pod.json", **options)).verdict


def test_the_releases_snapshot_is_not_taken_to_show_that_there_are_no_devices(before, tmp_path):
    assert list(verdicts(tmp_path, before.snapshot[0], offline=True)) == ["fits", "unknown"]


def test_an_account_that_sufficed_for_the_releases_plans_still_does_except_for_devices(api, release, tmp_path):
    kubeconfig = api.service_account_kubeconfig("planner", release.call(rules_to_plan))
    assert list(verdicts(tmp_path, kubeconfig=kubeconfig)) == ["fits", "unknown"]


def test_the_autoscaler_removes_or_reuses_the_nodes_that_the_release_tainted(api, before):
    (kept,) = (name for name in before.tainted if name.startswith("reused-"))
    wait_until(lambda: list(taints(api)) == [kept])
    assert taints(api)[kept] == before.tainted[kept], "its grace period has not begun again"
    api.create(objects.pod("again", namespace="ungated", cpu=1, nodeSelector={"pool": "reused"}))
    wait_until(lambda: api.placements("ungated")["again"])
    assert taints(api) == {kept: []}


def test_the_patched_scheduler_is_not_restarted(api, before):
    for part in ("patcher", "patcher-agent"):
        (new,) = before.host.running(part)
        wait_until(lambda new=new: new.process.metric("workqueue_work_duration_seconds_count") >= 2)
    wait_until(lambda: published(api, "berth") == {HOST: True})
    assert scheduler_files(before.host) == before.files


def test_doctor_finds_no_fault(plane, api, before):
    with gating(api, before.host, before.image):
        done = run_berth("doctor", "--kubeconfig", plane.kubeconfig, "-o", "json")
    assert [found for found in json.loads(done.stdout)["findings"] if found["level"] != "ok"] == []


def test_the_worker_upgrades_with_its_values_as_they_were_stored(worker):
    """Unlike `--reset-then-reuse-values`, this flag hides the defaults of the values that the release lacked."""
    helm("upgrade", *THE_RELEASE, CHART, "--reuse-values", plane=worker.plane)
    assert any("resourcequotas" in rule["resources"] for rule in worker.get("ClusterRole", "berth-worker")["rules"])


@pytest.mark.long
def test_switching_the_patcher_off_restores_the_scheduler_that_the_release_patched(plane, before):
    helm("upgrade", *THE_RELEASE, CHART, "--reuse-values", "--set=patcher.enabled=false", plane=plane)
    assert before.host.machine.manifest.read_bytes() == before.stock
