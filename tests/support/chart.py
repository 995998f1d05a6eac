"""Installs the chart with the real Helm, and runs its pods as local processes.

The real controllers and kube-scheduler turn the chart's workloads into pods on `HOST`. `ProcessKubelet` runs each with
its own command, environment, mounted files and ServiceAccount token. Only addresses and paths are changed.
"""

import contextlib
import json
import re
import signal
import subprocess
import threading
from dataclasses import dataclass
from pathlib import Path

import yaml

from berth.dispatcher.names import WORKER
from berth.kube.clock import timestamp
from berth.model.node import CONTROL_PLANE_LABELS
from berth.sandbox.binaries import program
from berth.sandbox.kubelet import KUBELET
from berth.sandbox.processes import LOOPBACK
from tests.patcher.hosts import Machine, mirror
from tests.support import objects
from tests.support.api import JSON_PATCH, ApiFailure
from tests.support.processes import BERTH, Process, free_port

ROOT = Path(__file__).parents[2]
CHART = ROOT / "charts" / "berth"
IMAGE = {"repository": "images.invalid/berth"}
HOST = "control-plane"
ON_HOST = {"nodeSelector": {CONTROL_PLANE_LABELS[0]: ""}, "tolerations": [{"operator": "Exists"}]}
"""Values for `common`."""

_ADDRESS_FLAGS = {"metrics": "--address", "webhook": "--webhook-address"}
"""By the name of the container's port."""


def helm(*arguments, values=None, plane=None, check=True):
    command = [program("helm"), *arguments]
    command += ["--values=-"] if values is not None else []
    command += [f"--kubeconfig={plane.kubeconfig}"] if plane else []
    done = subprocess.run(command, input=json.dumps(values), capture_output=True, text=True, timeout=280)
    assert done.returncode == 0 or not check, done.stderr
    return done


def render(values, namespace="berth"):
    text = helm("template", "berth", CHART, "--namespace", namespace, values={"image": IMAGE, **values}).stdout
    return [document for document in yaml.load_all(text, yaml.CSafeLoader) if document]


def settled(api, host):
    """Whether every workload has rolled out, and no replaced process still runs. Use it in `wait_until`."""
    for workload in (*api.list("Deployment"), *api.list("DaemonSet")):
        status, wanted = workload["status"], workload["spec"].get("replicas", 1)
        assert status.get("observedGeneration") == workload["metadata"]["generation"]
        counts = (
            ("replicas", "updatedReplicas", "readyReplicas") if "replicas" in workload["spec"] else ("numberReady",)
        )
        assert all(status.get(count) == wanted for count in counts), (workload["metadata"]["name"], status)
    return not any(container.stopping and container.process.running for container in host.containers)


def add_worker(api, worker):
    """Give the dispatcher the worker `east`, with the account that the chart made there."""
    token = worker.request("POST", worker.path("ServiceAccount", "berth-worker", "berth", "token"), {"spec": {}})
    kubeconfig = worker.plane.write_kubeconfig(token=token["status"]["token"]).read_text()
    metadata = {"name": "east", "namespace": "berth", "labels": {WORKER: ""}}
    api.create({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": {"kubeconfig": kubeconfig}})


@dataclass
class Container:
    pod: dict
    process: Process
    addresses: dict
    folders: dict
    """By the volume's name."""
    reported: tuple | None = None
    stopping: bool = False

    @property
    def component(self):
        return self.pod["metadata"]["labels"]["app.kubernetes.io/component"]

    @property
    def tag(self):
        return self.pod["spec"]["containers"][0]["image"].rpartition(":")[2]


class ProcessKubelet:
    """Serves the node `HOST`, whose files are `machine`'s, during a `with` block."""

    def __init__(self, api, processes, images=None):
        """`images` has the environment that runs another version of Berth, by its image's tag."""
        self.api, self.processes = api, processes
        self._images = images or {}
        self.machine = Machine(processes.folder / "host")
        self._containers = {}
        self._mirrored = None
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._serve, daemon=True)

    def __enter__(self):
        taint = {"key": CONTROL_PLANE_LABELS[0], "effect": "NoSchedule"}
        node = objects.node(HOST, cpu=16, labels={CONTROL_PLANE_LABELS[0]: ""}, taints=[taint])
        node["metadata"]["annotations"] = {KUBELET: "down"}  # The simulated kubelet then leaves its pods alone.
        self.api.create(node)
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stop.set()
        self._thread.join()

    @property
    def containers(self):
        """All that ever ran."""
        return list(self._containers.values())

    def running(self, component):
        alive = (container for container in self.containers if container.process.running and not container.stopping)
        return [container for container in alive if container.component == component]

    @contextlib.contextmanager
    def routing(self, component):
        """Let the API server reach a webhook. A Service cannot lead to loopback, so a URL stands in for it."""
        name = f"berth-{component}"
        service = self.api.get("MutatingWebhookConfiguration", name)["webhooks"][0]["clientConfig"]["service"]

        def change(old, new, value):
            place = "/webhooks/0/clientConfig"
            patch = [
                {"op": "remove", "path": f"{place}/{old}"},
                {"op": "add", "path": f"{place}/{new}", "value": value},
            ]
            self.api.patch("MutatingWebhookConfiguration", name, patch, content_type=JSON_PATCH)

        found = self.api.get("Service", service["name"], service["namespace"])["spec"]
        (port,) = (entry["targetPort"] for entry in found["ports"] if entry["port"] == service["port"])
        behind = self.running(component)[0]
        assert found["selector"].items() <= behind.pod["metadata"]["labels"].items()
        change("service", "url", f"https://{behind.addresses[port]}{service['path']}")
        try:
            yield
        finally:
            if self.api.get("MutatingWebhookConfiguration", name):
                change("url", "service", service)

    def _serve(self):
        while not self._stop.wait(0.3):
            if self._mirrored != (manifest := self.machine.manifest.read_bytes()):
                mirror(self.api, HOST, self.machine)
                self._mirrored = manifest
            for pod in self.api.list("Pod", fields=f"spec.nodeName={HOST}", labels="app.kubernetes.io/name=berth"):
                try:
                    self._step(pod)
                except ApiFailure as failure:
                    if failure.status not in (404, 409):  # The pod, or its account, has just gone.
                        raise

    def _step(self, pod):
        name, namespace, uid = (pod["metadata"][key] for key in ("name", "namespace", "uid"))
        container = self._containers.get(uid)
        if "deletionTimestamp" in pod["metadata"]:
            if not (container and container.process.running):
                self.api.delete("Pod", name, namespace)
            elif not container.stopping:
                container.stopping = True
                container.process.child.send_signal(signal.SIGTERM)
            return
        container = self._containers[uid] = container or self._start(pod)
        self._project(pod, container.folders)
        if container.reported != (state := self._state(container)):
            phase, ready = state
            condition = {"type": "Ready", "status": str(ready), "lastTransitionTime": timestamp()}
            self.api.patch_status("Pod", name, {"phase": phase, "conditions": [condition]}, namespace)
            container.reported = state

    def _state(self, container):
        if (status := container.process.child.poll()) is not None:
            return "Failed" if status else "Succeeded", False
        spec = container.pod["spec"]["containers"][0]
        paths = [value["httpGet"]["path"] for key, value in spec.items() if key.endswith("Probe")]
        return "Running", all(container.process.get(path)[0] == 200 for path in paths)

    def _start(self, pod):
        metadata, spec = pod["metadata"], pod["spec"]
        (container,) = spec["containers"]
        program_name, *words = [*container["command"], *container["args"]]
        assert program_name == "berth"

        home = self.processes.folder / metadata["uid"]
        folders = {
            volume["name"]: self.machine.file(volume["hostPath"]["path"])
            if "hostPath" in volume
            else home / volume["name"]
            for volume in spec["volumes"]
        }
        self._project(pod, folders)
        mounts = {mount["mountPath"]: str(folders[mount["name"]]) for mount in container["volumeMounts"]}
        mounted = re.compile(f"(?<==)({'|'.join(map(re.escape, mounts))})(?=/|$)")
        words = [mounted.sub(lambda found: mounts[found[0]], word) for word in words]

        ports = (port["name"] for port in container.get("ports", ()))
        addresses = {name: f"{LOOPBACK}:{free_port()}" for name in ports if name in _ADDRESS_FLAGS}
        words += [f"{_ADDRESS_FLAGS[name]}={address}" for name, address in addresses.items()]

        path = self.api.path("ServiceAccount", spec["serviceAccountName"], metadata["namespace"], "token")
        bound = {"apiVersion": "v1", "kind": "Pod", "name": metadata["name"], "uid": metadata["uid"]}
        token = self.api.request("POST", path, {"spec": {"boundObjectRef": bound}})["status"]["token"]
        env = dict(self._images.get(container["image"].rpartition(":")[2], {}))
        env |= {variable["name"]: _value(variable, pod) for variable in container["env"]}
        env["KUBECONFIG"] = self.api.plane.write_kubeconfig(token=token)
        process = self.processes.command(
            *BERTH, *words, name=metadata["name"], env=env, address=addresses.get("metrics")
        )
        return Container(pod, process, addresses, folders)

    def _project(self, pod, folders):
        for volume in pod["spec"]["volumes"]:
            folder = folders[volume["name"]]
            folder.mkdir(parents=True, exist_ok=True)
            if source := volume.get("configMap"):
                found = self.api.get("ConfigMap", source["name"], pod["metadata"]["namespace"])
                for key, text in (found or {}).get("data", {}).items():
                    (folder / "..new").write_text(text)
                    (folder / "..new").replace(folder / key)


def _value(variable, pod):
    if "value" in variable:
        return variable["value"]
    section, key = variable["valueFrom"]["fieldRef"]["fieldPath"].split(".")
    return pod[section][key]
