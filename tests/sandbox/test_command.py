"""`berth sandbox` as a user meets it, with the real kubectl."""

import contextlib
import json
import os
import re
import signal
import subprocess
from collections import Counter
from pathlib import Path

import pytest

from berth.model.labels import ARCH, ZONE
from berth.sandbox.nodes import generated_nodes
from tests.support.objects import IMAGE, anti_affinity, deployment, job, node, pod, term
from tests.support.processes import run_berth
from tests.support.waiting import wait_until


class Shell:
    """A terminal in which the lines that the sandbox printed have been run."""

    def __init__(self, sandbox):
        sandbox.wait_for_log("Ctrl-C stops")
        self._exports = "\n".join(re.findall(r"^export .*", sandbox.log, re.MULTILINE))

    def __call__(self, command, *documents):
        listed = json.dumps({"apiVersion": "v1", "kind": "List", "items": documents})
        done = subprocess.run(["sh", "-c", f"{self._exports}\n{command}"], input=listed, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def items(self, arguments):
        return json.loads(self(f"kubectl get -o json {arguments}"))["items"]


def children_of(pid):
    children = []
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):  # It has ended meanwhile.
            if f"PPid:\t{pid}\n".encode() in (entry / "status").read_bytes():
                children.append(int(entry.name))
    return children


@pytest.mark.control_plane
def test_workloads_run_finish_and_go_and_ctrl_c_leaves_nothing(processes, tmp_path):
    command = "berth sandbox --nodes 4 --zone east,west"
    sandbox = processes.berth(*command.split()[1:], env={"HOME": tmp_path}, cwd=tmp_path)
    shell = Shell(sandbox)
    claim = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
    scratch = [{"name": "scratch", "ephemeral": {"volumeClaimTemplate": {"spec": claim}}}]
    apart = anti_affinity(term({"app": "web"}))
    shell(
        "kubectl apply -f -",
        deployment("web", 2, affinity=apart, nodeSelector={ARCH: "arm64"}),
        job("report", schedulerName="berth", volumes=scratch),
    )
    shell("kubectl rollout status deployment/web --timeout=90s")
    assert sorted(each["spec"]["nodeName"] for each in shell.items("pods -l app=web")) == ["node-2", "node-3"]
    shell("kubectl wait job/report --for=condition=Complete --timeout=90s")
    shell("kubectl delete deployment/web job/report")
    wait_until(lambda: shell.items("pods,replicasets,pvc,pv") == [])

    children = children_of(sandbox.pid)
    folders = [Path(shell('printf %s "$KUBECONFIG"')).parent, Path(re.search(r"log is (.*)", sandbox.log)[1]).parent]
    assert len(children) >= 4
    assert sandbox.stop(signal.SIGINT) == 0
    for pid in children:
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)
    assert [path for path in (*folders, *tmp_path.iterdir()) if path.exists()] == []


@pytest.mark.control_plane
def test_a_snapshot_brings_its_nodes_and_the_requests_of_their_pods(processes, tmp_path):
    def served(document, **status):
        document["metadata"]["uid"] = document["metadata"]["name"]
        document.setdefault("status", {}).update(status)
        return document

    shy = anti_affinity(term({"app": "web"}, matchLabelKeys=["version"]))
    old = pod("old", namespace="shop", cpu=3, nodeName="busy", priority=77, overhead={"cpu": "500m"}, affinity=shy)
    old["spec"]["volumes"] = [{"name": "data", "persistentVolumeClaim": {"claimName": "absent"}}]
    old["metadata"]["ownerReferences"] = [{"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "gone", "uid": "x"}]
    items = [
        served(node("busy", providerID="aws:///z/i-1")),
        served(node("small", cpu=1)),
        served(node("lost", cpu=64), conditions=[{"type": "Ready", "status": "False"}]),
        served(old, phase="Running"),
        served(pod("done", cpu=1, nodeName="small"), phase="Succeeded"),
    ]
    (tmp_path / "cluster.json").write_text(json.dumps({"apiVersion": "v1", "kind": "List", "items": items}))
    sandbox = processes.berth("sandbox", "--snapshot", tmp_path / "cluster.json", "--stock-scheduler")
    shell = Shell(sandbox)
    assert "with 3 nodes and 1 pod." in sandbox.log

    shell("kubectl apply -f -", pod("new", cpu=1))
    shell("kubectl wait pod/new --for=condition=Ready --timeout=90s")
    found = {item["metadata"]["name"]: item["spec"] for item in shell.items("pods,nodes -A")}
    assert (found["new"]["nodeName"], found["old"]["priority"], found["busy"]) == ("small", 77, {})
    assert found["old"]["containers"][0]["image"] == IMAGE
    assert sandbox.stop() == 0


BAD_INPUT = {
    "--memory: '1GB' is not a quantity": ["--memory", "1GB"],
    "--cpu: must be more than 0": ["--cpu", "0"],
    "--zone: 'a b' cannot be the value of a label": ["--zone", "a b,c"],
    "--snapshot gives the nodes": ["--snapshot", "cluster.json", "--nodes", "3"],
    "absent.yaml: no such file": ["--scheduler-config", "absent.yaml"],
}


@pytest.mark.parametrize(("message", "arguments"), BAD_INPUT.items(), ids=list(BAD_INPUT))
def test_bad_input_is_refused_before_anything_starts(message, arguments):
    done = run_berth("sandbox", *arguments)
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr.startswith(f"error: {message}")


@pytest.mark.parametrize(("architectures", "zones"), [("a", "xyz"), ("ab", "xy"), ("ab", "xyz"), ("abcd", "xy")])
def test_every_architecture_is_in_every_zone_equally_often(architectures, zones):
    nodes = generated_nodes(2 * len(architectures) * len(zones), architectures, zones)
    pairs = Counter((each["metadata"]["labels"][ARCH], each["metadata"]["labels"][ZONE]) for each in nodes)
    assert pairs == {(arch, zone): 2 for arch in architectures for zone in zones}
