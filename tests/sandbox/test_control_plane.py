import contextlib
import json
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from berth.base.errors import BerthError
from berth.sandbox.binaries import program
from berth.sandbox.control_plane import ControlPlane
from berth.sandbox.processes import LOOPBACK, reserved_port
from tests.support.api import Api, ApiFailure, crd
from tests.support.objects import deployment, node, pod
from tests.support.waiting import wait_until

CONTROLLERS = ("deployment", "replicaset")


def test_the_chosen_controllers_and_the_stock_scheduler_place_a_deployment(plane, api, namespace):
    scheduler = plane.start_scheduler({"profiles": [{"schedulerName": "stock"}]})
    api.create(node("n1"))
    api.apply(deployment("web", 2, namespace=namespace, schedulerName="stock"))
    wait_until(lambda: list(api.placements(namespace).values()) == ["n1", "n1"])
    scheduler.end()


def test_a_service_account_may_do_only_what_its_rules_allow(plane, api):
    token = api.service_account_token("reader", [{"apiGroups": [""], "resources": ["pods"], "verbs": ["list"]}])
    with contextlib.closing(Api(plane, token)) as reader:
        assert reader.list("Pod", "kube-system") == []
        with pytest.raises(ApiFailure, match="403"):
            reader.list("Secret")


def test_objects_and_custom_kinds_outlive_an_api_server_restart(plane, api, namespace):
    api.install_crd(crd("example.test", "Widget", "widgets"))
    api.create({"apiVersion": "example.test/v1", "kind": "Widget", "metadata": {"name": "w"}, "status": {"size": 1}})
    api.create_all(pod(f"p{index}", namespace=namespace) for index in range(20))
    plane.restart_api_server()
    assert api.get("Widget", "w")["status"] == {"size": 1}
    assert len(api.list("Pod", namespace)) == 20
    api.delete_all("Pod", namespace=namespace)
    assert api.get("Pod", "p0", namespace) is None


def test_kubectl_works_through_the_proxy_unless_it_is_cut_or_hung(plane, proxy):
    command = [program("kubectl"), "--kubeconfig", proxy.kubeconfig(plane), "get", "--raw", "/livez/ping"]
    proxy.hang()
    assert subprocess.run([*command, "--request-timeout=300ms"], capture_output=True).returncode == 1
    proxy.cut()
    assert subprocess.run([*command, "--request-timeout=300ms"], capture_output=True).returncode == 1
    proxy.slow(0.001)
    assert subprocess.check_output(command) == b"ok"


@pytest.mark.control_plane
def test_a_server_that_cannot_start_is_reported_with_its_log_and_leaves_nothing():
    plane = ControlPlane(api_server_flags=["--no-such-flag"])
    with pytest.raises(BerthError, match=r"(?s)kube-apiserver exited.*no-such-flag"):
        plane.start()
    assert plane.etcd.poll() is not None
    assert not plane.folder.exists()


OWNER = """
import json, time
from berth.sandbox.processes import ProcessGroup
group = ProcessGroup()
child = group.start("sleep", ["/bin/sleep", "600"], environment={})
print(json.dumps([child.pid, str(group.folder)]), "started")
time.sleep(600)
"""


def is_running(pid):
    """A zombie counts as gone: an orphan stays one for good where process 1 reaps nothing."""
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


@pytest.mark.control_plane
def test_children_and_files_go_when_their_owner_is_killed(processes):
    owner = processes.command(sys.executable, "-c", OWNER).wait_for_log("started\n")
    pid, folder = json.loads(owner.log.removesuffix("started\n"))
    assert is_running(pid)
    owner.kill()
    wait_until(lambda: not is_running(pid) and not Path(folder).exists())


def test_a_reserved_port_is_given_to_nobody_else_and_can_be_listened_on(monkeypatch):
    with reserved_port() as port:
        monkeypatch.setattr("random.SystemRandom.sample", lambda *_: [port])
        with pytest.raises(BerthError, match="no free port"), reserved_port():
            pass
        socket.create_server((LOOPBACK, port)).close()
