"""The life of an installation: the real Helm, and every part as the chart runs it, under its own ServiceAccount.

The tests share it, and the last two upgrade and uninstall it. The parts that use the hosts are a release of their own,
so that the others' namespace can enforce the `restricted` Pod Security level.
"""

import base64
import contextlib
import json
import re
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import yaml

from berth.arch.names import EXCLUDE_LABEL, GATE
from berth.dispatcher.names import OWN_NAME, QUEUE_NAME
from berth.model.labels import ARCH
from berth.sandbox.control_plane import ControlPlane
from tests.dispatcher import kueue
from tests.support import objects
from tests.support.api import Api, ApiFailure
from tests.support.chart import CHART, IMAGE, ON_HOST, ROOT, ProcessKubelet, add_worker, helm, render, settled
from tests.support.kubelet import KubeletThread
from tests.support.processes import free_port, run_berth
from tests.support.registry import Front, Registry
from tests.support.waiting import wait_until

CONTROLLERS = ("deployment", "replicaset", "daemonset", "job", "garbagecollector")
ENFORCE = "pod-security.kubernetes.io/enforce"
RELEASES = {"berth": "restricted", "berth-hosts": "privileged"}
"""Each is in a namespace of the same name."""
FIXED = {"pool": "fixed"}


def chart_values(*registries):
    group = yaml.safe_load((ROOT / "examples/autoscaler/nodegroups.yaml").read_text())["node_groups"][1]
    group |= {"scale_up_cool_down_period": "1s", "soft_delete_grace_period": "1s"}
    shared = {"image": IMAGE, "common": ON_HOST, "registry": {"insecure": registries}}
    return {
        "berth": {
            **shared,
            "scheduler": {"enabled": True},
            "shadow": {"enabled": True, "explainPending": True},
            "arch": {"enabled": True, "extraArgs": ["--gate-deadline=1h", "--registry-timeout=1h"]},
            "autoscaler": {
                "enabled": True,
                "cloudProvider": "sandbox",
                "nodeGroups": {"node_groups": [group]},
                "extraArgs": ["--scaninterval=500ms"],
            },
            "dispatcher": {
                "enabled": True,
                "webhook": True,
                "inspectImages": True,
                "extraArgs": ["--lease-duration=8s", "--lease-renew-deadline=7s", "--events-batch-period=100ms"],
            },
        },
        "berth-hosts": {
            **shared,
            "extender": {"enabled": True, "port": free_port()},
            "patcher": {"enabled": True, "extraArgs": ["--interval=500ms", "--min-ready=0s"]},
        },
    }


@pytest.fixture(scope="module")
def worker():
    with ControlPlane(controllers=["job"]) as plane, KubeletThread(plane), contextlib.closing(Api(plane)) as api:
        plane.start_scheduler()
        api.create(objects.node("far", arch="arm64"))
        values = {"worker": {"enabled": True}, "dispatcher": {"inspectImages": True}}
        helm("install", "berth", CHART, "--namespace=berth", "--create-namespace", values=values, plane=plane)
        yield api


@pytest.fixture(scope="module")
def berth(plane, api, kubelet, worker, module_processes):
    with Registry() as registry, Front(registry) as slow, ProcessKubelet(api, module_processes) as host:
        plane.start_scheduler()
        api.create_all([objects.node(arch, arch=arch, labels=FIXED) for arch in ("amd64", "arm64")])
        api.ensure_namespace("ungated", {EXCLUDE_LABEL: ""})
        for definition in kueue.definitions("v1beta2"):
            api.install_crd(definition)
        values = chart_values(registry.host, slow.host)
        for name, level in RELEASES.items():
            api.ensure_namespace(name, {ENFORCE: level})
            helm("install", name, CHART, "--namespace", name, values=values[name], plane=plane)
        add_worker(api, worker)
        wait_until(lambda: settled(api, host), timeout=240)
        yield SimpleNamespace(host=host, values=values, slow=slow, image=registry.push("app:1", "arm64"))


@pytest.fixture(autouse=True)
def no_process_fails(berth, module_processes):
    yield
    assert [process.child.name for process in module_processes.started if process.child.poll()] == []


def node_of(api, name, namespace="default"):
    return wait_until(lambda: api.get("Pod", name, namespace)["spec"].get("nodeName"))


@contextlib.contextmanager
def gating(api, berth):
    def gated():
        return api.create(objects.pod("trial", image=berth.image), dryRun="All")["spec"].get("schedulingGates")

    with berth.host.routing("arch"):
        wait_until(gated)
        yield


def dispatched_job(api, worker, name, image, run_for):
    job = objects.job(name, image=image, job_spec={"managedBy": OWN_NAME})
    job["spec"]["template"]["metadata"]["annotations"] = {"kube-berth.io/run-for": run_for}
    api.create(job)
    wait_until(lambda: worker.get("Job", name))


def doctor(plane):
    done = run_berth("doctor", "--kubeconfig", plane.kubeconfig, "-o", "json")
    assert done.stdout, done.stderr
    return {(finding["part"], finding["check"]): finding for finding in json.loads(done.stdout)["findings"]}


def troubles(plane):
    return {key: finding["message"] for key, finding in doctor(plane).items() if finding["level"] != "ok"}


def test_restricted_admits_every_pod_that_does_not_use_the_host(api, berth):
    values = berth.values["berth"] | berth.values["berth-hosts"]
    without_host = {"image": IMAGE, "extender": {"enabled": True, "hostNetwork": False}}
    refused = set()
    for workload in (*render(values), *render(without_host)):
        if template := workload.get("spec", {}).get("template"):
            pod = {"kind": "Pod", "metadata": {"name": "trial", "namespace": "berth"}, "spec": template["spec"]}
            try:
                api.create(pod, dryRun="All")
            except ApiFailure as failure:
                assert "violates PodSecurity" in failure.message
                refused.add((workload["metadata"]["name"], template["spec"].get("hostNetwork")))
    assert refused == {("berth-extender", True)}


def test_the_scheduler_binds_a_pod(api, berth):
    api.create(objects.pod("own", namespace="ungated", schedulerName="berth", nodeSelector={ARCH: "arm64", **FIXED}))
    assert node_of(api, "own", "ungated") == "arm64"


def test_shadow_mode_judges_kube_schedulers_answer_and_advises_the_pod(api, berth):
    api.create(objects.pod("typo", namespace="ungated", nodeSelector={"pool": "Fixed"}))
    fields = "reason=PlacementAdvice,involvedObject.name=typo"
    [advice] = wait_until(lambda: api.list("Event", "ungated", fields=fields))
    assert "pool=fixed" in advice["message"]
    [shadow] = berth.host.running("shadow")
    wait_until(lambda: shadow.process.metric("berth_shadow_decisions_total", result="agree"))
    api.delete("Pod", "typo", "ungated")


def test_arch_gates_a_pod_and_gives_it_its_affinity(api, berth):
    with gating(api, berth):
        created = api.create(objects.pod("arm-only", image=berth.image, nodeSelector=FIXED))
    assert created["spec"]["schedulingGates"] == [{"name": GATE}]
    assert node_of(api, "arm-only") == "arm64"
    assert '"values": ["arm64"]' in json.dumps(api.get("Pod", "arm-only")["spec"]["affinity"])


def test_the_autoscaler_grows_a_group_from_zero_and_shrinks_it(api, berth):
    api.create(objects.pod("burst", namespace="ungated", cpu=1, nodeSelector={"pool": "arm"}))
    assert node_of(api, "burst", "ungated").startswith("arm-")
    api.delete("Pod", "burst", "ungated")
    wait_until(lambda: not api.list("Node", labels="pool=arm"))


def test_the_dispatcher_runs_a_job_on_a_worker(api, worker, berth):
    dispatched_job(api, worker, "short", berth.image, "0s")
    wait_until(lambda: api.get("Job", "short")["status"].get("succeeded") == 1)


def test_the_dispatchers_webhook_takes_over_jobs_in_its_queues(api, berth):
    api.create_all(
        [kueue.check(), kueue.cluster_queue(), kueue.document("LocalQueue", "q", "default", clusterQueue="main")]
    )
    job = objects.job("queued")
    job["metadata"]["labels"] = {QUEUE_NAME: "q"}
    with berth.host.routing("dispatcher"):
        wait_until(lambda: api.create(job, dryRun="All")["spec"].get("managedBy") == OWN_NAME)


def test_the_patcher_installs_the_extender_and_kube_scheduler_obeys_it(plane, api, berth):
    extenders = berth.host.machine.config["extenders"]
    scheduler = plane.start_scheduler({"profiles": [{"schedulerName": "patched"}], "extenders": extenders})

    def reason():
        return api.get("Pod", "misfit", "ungated")["status"].get("conditions", [{}])[0].get("message", "")

    try:
        spec = {"image": berth.image, "schedulerName": "patched", "nodeSelector": {ARCH: "amd64"}}
        # The extender lets a pod pass while its image is being read.
        for _ in range(10):
            api.create(objects.pod("misfit", namespace="ungated", **spec))
            wait_until(lambda: reason() or api.placements("ungated")["misfit"])
            said = reason()
            api.delete("Pod", "misfit", "ungated")
            if said:
                break
        assert "which has no linux/amd64 build" in said
    finally:
        scheduler.end()


def test_the_dashboard_and_the_alerts_name_only_metrics_that_are_served(berth):
    served = {"up"}
    for container in berth.host.containers:
        text = container.process.get("/metrics")[1]
        for name, kind in re.findall(r"^# TYPE (\S+) (\S+)", text, re.MULTILINE):
            served.add(f"{name}_bucket" if kind == "histogram" else name)
    panels = json.loads((CHART / "files/dashboard.json").read_text())["panels"]
    (group,) = yaml.safe_load((CHART / "files/alerts.yaml").read_text())["groups"]
    queries = [
        query["expr"] for query in (*group["rules"], *(target for one in panels for target in one.get("targets", ())))
    ]
    for query in queries:
        bare = re.sub(r"\{.*?\}|\[.*?\]|\bby \(.*?\)|\b(and|or|unless|offset)\b", "", query)
        names = set(re.findall(r"\b[a-z]\w*\b(?!\s*\()", bare))
        assert names and names <= served, query


def test_doctor_finds_every_part_well_and_then_a_role_that_was_cut(plane, api, berth):
    def well():
        assert troubles(plane) == {}
        return True

    with gating(api, berth):
        wait_until(well)
    role = api.get("ClusterRole", "berth-scheduler")
    kept = [rule for rule in role["rules"] if rule["resources"] != ["pods/binding"]]
    api.patch("ClusterRole", "berth-scheduler", {"rules": kept})
    try:
        found = wait_until(lambda: (now := doctor(plane))["scheduler", "permissions"]["level"] == "fault" and now)
    finally:
        api.patch("ClusterRole", "berth-scheduler", {"rules": role["rules"]})
    assert found["scheduler", "permissions"]["message"].endswith("may not: create pods/binding (placing pods)")
    assert found["arch", "webhook"]["level"] == "warning", "its Service leads nowhere"
    assert len([check for _, check in found if check == "permissions"]) == 8


@pytest.mark.long
def test_an_upgrade_replaces_what_changed_and_cleans_up_after_a_part_switched_off(plane, api, berth):
    def certificate():
        bundle = api.get("MutatingWebhookConfiguration", "berth-arch")["webhooks"][0]["clientConfig"]["caBundle"]
        return api.get("Secret", "berth-arch-webhook", "berth")["data"]["tls.crt"], bundle

    def trusted():
        served, bundle = map(base64.b64decode, certificate())
        return served in bundle

    def upgrade(name, values):
        helm("upgrade", name, CHART, "--namespace", name, "--wait", values=berth.values[name] | values, plane=plane)
        wait_until(lambda: settled(api, berth.host))

    wait_until(trusted)
    before, arch = certificate(), berth.host.running("arch")
    config = {"apiVersion": "kubescheduler.config.k8s.io/v1", "kind": "KubeSchedulerConfiguration"}
    upgrade("berth", {"scheduler": {"enabled": True, "config": {**config, "profiles": [{"schedulerName": "renamed"}]}}})
    api.create(objects.pod("later", namespace="ungated", schedulerName="renamed", nodeSelector=FIXED))
    assert node_of(api, "later", "ungated")
    assert (certificate(), berth.host.running("arch")) == (before, arch)

    upgrade("berth-hosts", {"patcher": {"enabled": False}})
    assert berth.host.machine.config is None
    wait_until(lambda: not api.get("ConfigMap", "berth-patcher", "berth-hosts"))
    upgrade("berth-hosts", {})
    wait_until(lambda: berth.host.machine.config)


@pytest.mark.long
def test_uninstalling_is_refused_while_a_scheduler_is_patched_and_can_be_tried_again(plane, api, berth):
    release, values = ("berth-hosts", "--namespace=berth-hosts"), berth.values["berth-hosts"]
    helm("upgrade", *release, CHART, "--set=patcher.uninstallTimeout=2s", values=values, plane=plane)
    (agent,) = berth.host.running("patcher-agent")
    agent.process.freeze()
    assert helm("uninstall", *release, plane=plane, check=False).returncode
    (hook,) = (container.process for container in berth.host.containers if container.process.child.poll())
    berth.host.processes.started.remove(hook)
    assert "still patched: control-plane" in hook.log
    assert api.get("ServiceAccount", "berth-patcher-agent", "berth-hosts")

    agent.process.resume()
    wait_until(lambda: not api.get("DaemonSet", "berth-patcher-agent", "berth-hosts"))
    helm("uninstall", *release, plane=plane)
    wait_until(lambda: not api.get("ConfigMap", "berth-patcher", "berth-hosts"))
    helm("install", *release, CHART, values=values, plane=plane)
    wait_until(lambda: berth.host.machine.config)


def test_uninstalling_leaves_no_pod_gated_no_finalizer_and_no_scheduler_patched(plane, api, worker, berth):
    dispatched_job(api, worker, "long", berth.image, "forever")
    assert api.get("Job", "long")["metadata"]["finalizers"] == [OWN_NAME]
    assert berth.host.machine.config
    berth.slow.hang()
    with gating(api, berth), ThreadPoolExecutor() as pool:
        assert api.create(objects.pod("held", image=f"{berth.slow.host}/app:1"))["spec"]["schedulingGates"]
        list(pool.map(lambda name: helm("uninstall", name, "--namespace", name, plane=plane), RELEASES))
    wait_until(lambda: not any(container.process.running for container in berth.host.containers))

    assert "schedulingGates" not in api.get("Pod", "held")["spec"]
    assert [job["metadata"].get("finalizers") for job in api.list("Job")] == [None] * len(api.list("Job", "default"))
    assert worker.get("Job", "long"), "uninstalling stops no job"
    assert berth.host.machine.config is None
    for kind in ("ServiceAccount", "ClusterRole", "Role", "Secret", "DaemonSet", "MutatingWebhookConfiguration"):
        wait_until(lambda kind=kind: not api.list(kind, labels="app.kubernetes.io/name=berth"), kind)
    wait_until(lambda: not api.list("ConfigMap", "berth-hosts"))
    assert troubles(plane) == {}
