"""`berth autoscaler` as a process, with real schedulers, the Job controller and the simulated kubelet."""

import itertools
import json
import re

import pytest

from berth.autoscaler.permissions import CLUSTER_API_PERMISSIONS, PERMISSIONS
from berth.kube.access import lease_permissions
from berth.sandbox import provider
from berth.sandbox.control_plane import SANDBOX_LABEL
from tests.autoscaler import cluster_api
from tests.autoscaler.moto_cloud import moto_server
from tests.nodegroups.builders import SIZE, entry, node, pod, pods
from tests.support import objects
from tests.support.processes import run_berth
from tests.support.waiting import wait_until

CONTROLLERS = ("job",)
ARCH = "kubernetes.io/arch"
QUICK = {"scale_up_cool_down_period": "500ms", "soft_delete_grace_period": "500ms"}
LEASE = lease_permissions("kube-system", "escalator-leader-elect")
ESCALATORS_ROLE = [
    {"apiGroups": [""], "resources": ["pods"], "verbs": ["get", "list", "watch"]},
    {"apiGroups": [""], "resources": ["nodes"], "verbs": ["get", "list", "watch", "update", "patch", "delete"]},
    {"apiGroups": [""], "resources": ["events"], "verbs": ["create", "update", "patch"]},
    *(permission.rule() for permission in LEASE),
]

_accounts = (f"autoscaler-{number}" for number in itertools.count())


@pytest.fixture(scope="module")
def schedulers(plane, kubelet, module_processes):
    plane.start_scheduler()
    module_processes.part("scheduler", "--kubeconfig", plane.kubeconfig, "--no-leader-elect")


@pytest.fixture(scope="module")
def moto():
    with moto_server() as cloud:
        yield cloud


@pytest.fixture
def autoscaler(api, processes, tmp_path):
    api.delete_all("Job", "Pod", "Node")

    def start(groups, *flags, rules=None, env=None):
        file = tmp_path / "groups.json"
        file.write_text(json.dumps({"node_groups": groups}))
        kubeconfig = api.service_account_kubeconfig(
            next(_accounts), rules or [permission.rule() for permission in PERMISSIONS]
        )
        common = ("--nodegroups", file, "--kubeconfig", kubeconfig, "--scaninterval", "250ms")
        return processes.part("autoscaler", *common, *flags, env=env).wait_ready()

    return start


@pytest.fixture
def jobs(api, schedulers, autoscaler):
    """Jobs wait for the groups `stock` and `berth`, under those schedulers, and for any arm64 node."""
    selectors = {"stock": {"pool": "stock"}, "berth": {"pool": "berth"}, "arm": {ARCH: "arm64"}}
    for name, selector in selectors.items():
        scheduler = "berth" if name == "berth" else "default-scheduler"
        api.create(objects.job(name, 4, cpu="1400m", nodeSelector=selector, schedulerName=scheduler))
    wait_until(lambda: len(api.list("Pod")) == 12)


def burst(api, boot, targets):
    """Wait until the Jobs are done and the groups empty again, and return the most nodes that each group had.

    `boot` lets the cloud take a step, and `targets` gives each group's target.
    """
    most, ran_on = {}, {}

    def over():
        boot()
        now = targets()
        most.update({name: max(size, most.get(name, 0)) for name, size in now.items()})
        # Nodes first: a pod that still runs in the later read has outlived a node that the earlier one lacks.
        known = set(ran_on.values())
        nodes = {document["metadata"]["name"] for document in api.list("Node")}
        for document in api.list("Pod"):
            ran_on[document["metadata"]["name"]] = home = document["spec"].get("nodeName")
            if document["status"]["phase"] == "Running" and home in known - nodes:
                pytest.fail(f"{home} went from under a running pod")
        done = all(job["status"].get("succeeded") == 4 for job in api.list("Job"))
        return done and not nodes and not any(now.values())

    wait_until(over)
    assert len(ran_on) == 12, "a pod was killed and replaced"
    return most


def register(api, group, machines, done):
    """Be the kubelet of each new machine."""
    for name in machines.keys() - done:
        done.add(name)
        arch = "arm64" if group == "arm" else "amd64"
        api.create(objects.node(name, arch=arch, labels={"pool": group}, providerID=machines[name]))


GROUPS = [entry(name, **QUICK) for name in ("idle", "stock", "berth", "arm")]
NAMES = [group["name"] for group in GROUPS]
MOST = {"idle": 0, "stock": 2, "berth": 2, "arm": 2}


def test_a_burst_on_aws(api, jobs, autoscaler, moto):
    for name in NAMES:
        arch = "arm64" if name == "arm" else "amd64"
        moto.create_group(name, tags={"resources/cpu": "4", "resources/memory": "16Gi", f"label/{ARCH}": arch})
    process, done = autoscaler(GROUPS, env=moto.environment), set()

    def boot():
        for name in NAMES:
            register(api, name, moto.machines(name), done)

    assert burst(api, boot, lambda: {name: moto.target(name) for name in NAMES}) == MOST
    assert process.metric("escalator_cloud_provider_max_size", cloud_provider="aws", id="arm") == 100
    assert process.metric("escalator_node_group_node_registration_lag_count", node_group="arm") == 2
    assert (process.metric("berth_autoscaler_faults_total"), process.stop()) == (0, 0)


def test_a_burst_on_cluster_api(api, jobs, autoscaler):
    cluster_api.install(api, "v1beta1")
    deployments, done = [], set()
    for name in NAMES:
        capacity = {"cpu": "4", "memory": "16Gi", "labels": f"{ARCH}=arm64" if name == "arm" else ""}
        deployments.append(cluster_api.Pool(api, name, version="v1beta1", capacity=capacity))
    management = api.service_account_kubeconfig(
        "management", [permission.rule() for permission in CLUSTER_API_PERMISSIONS]
    )
    process = autoscaler(GROUPS, "--cloud-provider", "clusterapi", "--clusterapi-kubeconfig", management)

    def boot():
        for deployment in deployments:
            deployment.reconcile()
            machines = deployment.machines()
            register(api, deployment.name, machines, done)
            for gone in api.list("Node", labels=f"pool={deployment.name}"):
                if gone["metadata"]["name"] not in machines:
                    api.delete("Node", gone["metadata"]["name"])

    assert burst(api, boot, lambda: {deployment.name: deployment.replicas for deployment in deployments}) == MOST
    assert process.stop() == 0


def test_a_burst_in_the_sandbox(api, jobs, autoscaler):
    groups = [
        group | {"template": {"labels": {ARCH: "arm64"}}} if group["name"] == "arm" else group for group in GROUPS
    ]
    rules = [permission.rule() for permission in (*PERMISSIONS, *provider.PERMISSIONS)]
    autoscaler(groups, "--cloud-provider", "sandbox", rules=rules)
    assert (
        burst(api, lambda: None, lambda: {name: len(api.list("Node", labels=f"pool={name}")) for name in NAMES}) == MOST
    )


def test_the_sandboxs_provider_refuses_any_other_cluster(api, plane, autoscaler):
    api.patch("Namespace", "kube-system", {"metadata": {"labels": {SANDBOX_LABEL: None}}})
    try:
        process = autoscaler([entry(min_nodes=1)], "--cloud-provider", "sandbox", "--kubeconfig", plane.kubeconfig)
        assert process.wait_for_log("is not a sandbox").stop() == 0
    finally:
        api.patch("Namespace", "kube-system", {"metadata": {"labels": {SANDBOX_LABEL: "true"}}})
    assert api.list("Node") == []


def test_escalators_flags_role_lease_and_metrics(api, autoscaler, moto):
    api.create_all(pods(5, cpu=1, schedulerName="nobody"))
    flags = (
        *("--leader-elect", "--leader-elect-lease-duration=30s", "--leader-elect-renew-deadline=20s"),
        *("--leader-elect-retry-period=1s", "-v", "5", "--logfmt", "json", "--cloud-provider", "aws"),
    )
    moto.create_group("batch")
    environment = moto.environment | {"POD_NAME": "escalator-0"}
    process = autoscaler([entry(template=SIZE)], *flags, rules=ESCALATORS_ROLE, env=environment)
    wait_until(
        lambda: (
            moto.target("batch") == 2
            and re.search(r"\nescalator_run_count ([2-9]|[0-9]{2})", process.get("/metrics")[1])
        )
    )
    lease = api.get("Lease", "escalator-leader-elect", "kube-system")["spec"]
    assert (lease["holderIdentity"], lease["leaseDurationSeconds"]) == ("escalator-0", 30)
    missing = {line["msg"]: line["missing"] for line in map(json.loads, process.log.splitlines()) if "missing" in line}
    assert "daemonsets.apps" in missing["Scaling by utilisation alone"]
    assert "create pods/eviction" in missing["Permissions are missing"]
    samples = {"pods": 5, "cpu_request": 5000, "scale_lock": 1, "scale_delta": 2, "unhealthy_nodes": 1}
    samples["pods_evicted"] = 0
    lines = {f'escalator_node_group_{name}{{node_group="batch"}} {value}.0' for name, value in samples.items()}

    def are_served():
        assert not lines.difference(process.get("/metrics")[1].splitlines())
        return True

    wait_until(are_served)  # The cloud has the new target before the autoscaler has its answer.


def test_dry_mode_writes_nothing_at_all(api, plane, autoscaler, moto):
    moto.create_group("spare", 1)
    moto.create_group("empty")
    [(name, key)] = moto.machines("spare").items()
    api.create(node(name, "spare", providerID=key))
    api.create_all(pod(f"needs-{cpu}", "empty", cpu=cpu, schedulerName="nobody") for cpu in (1, 99))
    api.delete_all("Event")
    groups = [entry("spare", aws={"resource_tagging": True}, **QUICK), entry("empty", template=SIZE)]
    flags = ("--drymode", "--leader-elect", "--lease-name=dry", "--kubeconfig", plane.kubeconfig)
    process = autoscaler(groups, *flags, env=moto.environment)
    process.wait_for_log("Would remove the node").wait_for_log("from 0 to 1 nodes").wait_for_log("default/needs-99")
    assert process.stop() == 0
    assert (moto.target("spare"), moto.target("empty"), moto.group("spare")["Tags"]) == (1, 0, [])
    assert "taints" not in api.get("Node", name)["spec"]
    assert api.get("Lease", "dry", "kube-system") is None
    assert api.list("Event", fields="reportingComponent=berth-autoscaler") == []


def test_a_bad_file_is_refused_before_anything_is_reached(tmp_path):
    file = tmp_path / "groups.json"
    file.write_text(json.dumps({"node_groups": [entry("a", min_nodes=500), entry("b", label_key="")]}))
    done = run_berth("autoscaler", "--nodegroups", file, "--cloud-provider", "sandbox")
    assert done.returncode == 2
    assert done.stderr.splitlines() == [
        f"error: {file}: 2 faults",
        "  group a: min_nodes: must be less than max_nodes",
        "  group b: label_key: is required",
    ]
