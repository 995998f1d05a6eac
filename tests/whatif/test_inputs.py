"""Input as kubectl really prints it, the live cluster, and snapshots."""

import json
import subprocess

import pytest
import yaml

from berth.base.errors import InputError
from berth.sandbox.binaries import program
from berth.whatif import inputs
from berth.whatif.cluster_options import ClusterOptions
from tests.manifests.scenarios import Applied, names, served, thing
from tests.support.objects import deployment, node, pod
from tests.support.processes import free_port, run_berth
from tests.support.waiting import wait_until

CONTROLLERS = ("deployment", "replicaset")
EVERY_KIND = (
    "nodes,pods,ns,svc,pdb,priorityclass,runtimeclass,limitrange,quota,deploy,rs,rc,sts,ds,job,cronjob,"
    "sc,pv,pvc,csinode,csidriver,csistoragecapacity,volumeattachment"
)
SECRET = "hunter2-hunter2"


def load(*sources, kubeconfig=None, **options):
    return Applied(inputs.load(*sources, cluster=ClusterOptions(kubeconfig), **options))


def web(replicas=2, *, password=SECRET, checksum="1", **spec):
    document = deployment("web", replicas, **spec)
    del document["metadata"]["namespace"]
    template = document["spec"]["template"]
    template["metadata"]["annotations"] = {"checksum/config": checksum, "checks": f"password={SECRET}"}
    template["spec"]["containers"][0] |= {
        "env": [{"name": "PASSWORD", "value": password}],
        "command": ["run", SECRET],
        "args": [f"--token={SECRET}"],
        "livenessProbe": {
            "httpGet": {"port": 1, "path": f"/{SECRET}", "httpHeaders": [{"name": "A", "value": SECRET}]}
        },
        "lifecycle": {"preStop": {"exec": {"command": [SECRET]}}},
    }
    return document


@pytest.fixture(scope="module")
def kubectl(plane):
    def run(*arguments, stdin=None):
        command = [program("kubectl"), "--kubeconfig", plane.kubeconfig, *arguments]
        return subprocess.run(command, input=stdin, capture_output=True, check=True, timeout=120).stdout

    return run


@pytest.fixture(scope="module")
def cluster(api, plane, kubectl):
    """Two nodes, a Deployment of two pods and a Secret. The value is what Berth reads of it live."""
    api.create_all([node("n1"), node("n2"), thing("Secret", "s", stringData={"a": SECRET})])
    kubectl("apply", "-f", "-", stdin=json.dumps(web()).encode())
    wait_until(lambda: len(api.list("Pod")) == 2)
    waiting = {"waiting": {"reason": "CreateContainerError", "message": f"cannot run {SECRET}: " + "a long story " * 9}}
    for name in api.placements():
        api.patch_status("Pod", name, {"containerStatuses": [{"name": "main", "state": waiting}]})
    return load(kubeconfig=plane.kubeconfig)


def write(folder, name, *documents):
    path = folder / name
    path.write_text(yaml.safe_dump_all(documents))
    return path


@pytest.mark.parametrize(
    "commands",
    [
        [("get", EVERY_KIND, "-A", "-o", "json")],
        [("get", "nodes,all", "-A", "-o", "yaml", "--show-managed-fields")],
        [("get", "nodes", "-o", "yaml"), ("get", "pods", "-o", "yaml")],
        [("get", "--raw", "/api/v1/nodes"), ("get", "--raw", "/api/v1/pods")],
        [("cluster-info", "dump", "-A")],
        [("cluster-info", "dump", "-A", "-o", "yaml")],
    ],
    ids=lambda commands: " ".join(word[:12] for word in commands[0]),
)
def test_what_kubectl_prints_reads_as_the_cluster_does(cluster, kubectl, tmp_path, commands):
    (tmp_path / "dump").write_bytes(b"".join(kubectl(*command) for command in commands))
    result = load(tmp_path / "dump", offline=True)
    assert (names(result.nodes), len(result.pods)) == (["n1", "n2"], 2)
    assert (result.nodes, result.pods, result.warnings) == (cluster.nodes, cluster.pods, ())


def test_kyaml(cluster, kubectl, tmp_path, monkeypatch):
    monkeypatch.setenv("KUBECTL_KYAML", "true")
    (tmp_path / "dump").write_bytes(kubectl("get", "nodes,pods", "-o", "kyaml"))
    assert load(tmp_path / "dump", offline=True).pods == cluster.pods


def test_a_folder_from_cluster_info_dump(cluster, kubectl, tmp_path):
    kubectl("cluster-info", "dump", "-A", "--output-directory", tmp_path)
    (tmp_path / "README.md").write_text("a: [")
    (tmp_path / "Chart.yaml").write_text("apiVersion: v2\nname: shop\n")
    (tmp_path / ".git").mkdir()
    (tmp_path / ".git" / "a.json").write_text("{")
    result = load(tmp_path, offline=True)
    assert (result.pods, result.sources, result.warnings) == (cluster.pods, (str(tmp_path),), ())


@pytest.mark.parametrize("form", ["json", "yaml"])
def test_a_large_dump_reads_whole_and_its_faults_are_found(cluster, api, tmp_path, form):
    real = api.list("Pod")[0]
    pods = [real | {"metadata": real["metadata"] | {"name": f"p{i}"}} for i in range(600)]

    def read(odd):
        items = json.loads(json.dumps([served(node("n0")), *pods[:500], odd, *pods[500:]]))
        document = {"apiVersion": "v1", "items": items, "kind": "List"}
        written = json.dumps(document, indent=4) if form == "json" else yaml.dump(document, Dumper=yaml.CDumper)
        (tmp_path / "dump").write_text(written)
        return load(tmp_path / "dump", progress=lambda _, done, total: reports.append(done / total))

    reports = []
    result = read(pod("new"))
    assert names(result.pods) == [f"p{i}" for i in range(600)] + ["new"]
    assert {str(planned.spec) for planned in result.pods[:600]} == {str(cluster.pods[0].spec)}
    assert reports[0] < reports[-1] == 1
    with pytest.raises(InputError, match=r"Pod default/bad: spec.containers\[0\].resources.requests.cpu") as caught:
        read(served(pod("bad", cpu="1x")))
    line = int(caught.value.file.rpartition(":")[2])
    assert "bad" in "".join((tmp_path / "dump").read_text().splitlines()[line : line + 6])


def test_manifests_alone_are_planned_against_the_live_cluster(cluster, plane, tmp_path):
    result = load(write(tmp_path, "web.yaml", web(5)), kubeconfig=plane.kubeconfig)
    assert (len(result.made), len(result.pods), result.warnings) == (3, 5, ())
    assert f"127.0.0.1:{plane.port}" in result.sources[1]


async def test_the_cluster_can_be_read_from_inside_an_event_loop(cluster, plane):
    assert load(kubeconfig=plane.kubeconfig).pods == cluster.pods


def test_an_edited_copy_of_a_live_workload_is_a_change(cluster, api, plane, tmp_path):
    result = load(write(tmp_path, "web.yaml", api.get("Deployment", "web")), kubeconfig=plane.kubeconfig)
    assert "planned as a change" in result.warnings[0]


def test_forbidden_lists_are_named_and_the_rest_is_read(cluster, api, tmp_path):
    def rule(resource):
        return [{"apiGroups": [""], "resources": [resource], "verbs": ["list"]}]

    manifest = write(tmp_path, "pod.yaml", pod("p", priorityClassName="unseen"))
    limited = api.service_account_kubeconfig("limited", rule("nodes"), namespace_rules={"default": rule("pods")})
    result = load(manifest, kubeconfig=limited)
    assert (len(result.pods), names(result.made)) == (3, ["p"])
    assert "Pod, PriorityClass" in result.warnings[0]
    with pytest.raises(InputError, match=r"cannot read the cluster.*nodes is forbidden"):
        load(manifest, kubeconfig=api.service_account_kubeconfig("blind"))


def test_sources_that_cannot_be_read(plane, tmp_path):
    manifest, dump = write(tmp_path, "pod.yaml", pod("p")), write(tmp_path, "dump.yaml", node("n0"))
    empty = write(tmp_path, "empty.yaml")
    closed = plane.write_kubeconfig(server=f"https://127.0.0.1:{free_port()}")
    for sources, options, message in [
        ([tmp_path / "absent"], {}, "absent: no such file"),
        ([dump, empty], {}, "empty.yaml: holds no Kubernetes objects"),
        ([dump, dump], {}, "duplicate of the node"),
        ([manifest], {"offline": True}, "--offline"),
        ([manifest], {}, "no Node, and there is no cluster"),
        ([manifest], {"kubeconfig": closed}, "cannot read the cluster.*127.0.0.1"),
    ]:
        with pytest.raises(InputError, match=message):
            load(sources, **options)
    assert load([dump, empty, manifest]).warnings == (f"{empty}: holds no Kubernetes objects",)


@pytest.fixture(scope="module")
def snapshot(cluster, plane, tmp_path_factory):
    path = tmp_path_factory.mktemp("snapshot") / "cluster.json"
    done = run_berth("snapshot", "--kubeconfig", plane.kubeconfig, "-o", path)
    assert (done.returncode, done.stdout) == (0, "")
    assert "Saved 2 nodes and 2 pods" in done.stderr
    return path


def test_a_snapshot_holds_nothing_secret(cluster, snapshot):
    assert SECRET not in snapshot.read_text()
    assert "Secret" not in {item["kind"] for item in json.loads(snapshot.read_text())["items"]}
    result = load(snapshot, offline=True)
    assert [(planned.key, planned.spec) for planned in result.pods] == [
        (planned.key, planned.spec) for planned in cluster.pods
    ]
    # Other tests add ServiceAccounts between the two reads.
    saved, live = ([obj for obj in each.objects if obj.PLURAL != "serviceaccounts"] for each in (result, cluster))
    assert names(saved) == names(live)


@pytest.mark.parametrize(
    ("manifest", "made"), [(web(3), 1), (web(3, password="new"), 3), (web(3, checksum="2"), 3), (web(3, cpu=1), 3)]
)
def test_a_plan_against_a_snapshot_sees_any_change_of_a_template(snapshot, tmp_path, manifest, made):
    result = load([snapshot, write(tmp_path, "web.yaml", manifest)], offline=True)
    assert (len(result.made), result.warnings) == (made, ())


def test_a_snapshot_of_a_snapshot_on_standard_input_is_the_same(snapshot):
    done = run_berth("snapshot", "-f", "-", stdin=snapshot.read_text().encode("utf-16"))
    assert json.loads(done.stdout)["items"] == json.loads(snapshot.read_text())["items"]


def test_a_failed_snapshot_leaves_the_earlier_one(tmp_path):
    (tmp_path / "out.json").write_text("earlier")
    done = run_berth("snapshot", "-o", tmp_path / "out.json")
    assert (done.returncode, (tmp_path / "out.json").read_text()) == (2, "earlier")
    done = run_berth("snapshot", "-f", write(tmp_path, "n.yaml", served(node("n0"))), "-o", tmp_path / "absent" / "a")
    assert (done.returncode, done.stderr) == (2, f"error: {tmp_path}/absent/a: no such file or directory\n")
