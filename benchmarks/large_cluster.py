"""A large cluster's dump, with objects as an API server gives them."""

import json
import random
from dataclasses import dataclass

import yaml

from berth.model.labels import HOSTNAME, ZONE
from tests.support import objects

ZONES = ("zone-a", "zone-b", "zone-c")
APPS = 500
RULES = ("plain", "hostname anti-affinity", "zone affinity", "preferred anti-affinity", "zone spread")

_DAY = "2026-01-05T"


@dataclass(frozen=True)
class App:
    name: str
    namespace: str
    rule: str
    weight: float
    cpu: str
    memory: str
    home_zone: int

    @property
    def labels(self):
        return {"app.kubernetes.io/name": self.name, "team": self.namespace, "pod-template-hash": "6d4b75cb6d"}


def write_dump(path, *, nodes=5000, placed=150_000, pending=10_000, seed=1):
    """Write one List, as JSON or YAML by the file's suffix. The pending pods of all apps are interleaved."""
    as_yaml = path.suffix == ".yaml"

    def spell(document):
        return (
            yaml.dump([document], Dumper=yaml.CSafeDumper) if as_yaml else json.dumps(document, separators=(",", ":"))
        )

    with path.open("w") as file:
        file.write("apiVersion: v1\nitems:\n" if as_yaml else '{"apiVersion":"v1","items":[\n')
        for position, item in enumerate(_items(spell, nodes, placed, pending, random.Random(seed))):
            file.write(item if as_yaml or not position else f",\n{item}")
        file.write("kind: List\n" if as_yaml else '\n],"kind":"List"}\n')


def _items(spell, nodes, placed, pending, dice):
    apps = [
        App(
            name=f"app-{number}",
            namespace=f"team-{number % 23}",
            rule=RULES[number % len(RULES)],
            weight=1 / (number + 25),
            cpu=f"{dice.randrange(50, 800, 25)}m",
            memory=f"{dice.randrange(128, 3072, 64)}Mi",
            home_zone=dice.randrange(len(ZONES)),
        )
        for number in range(APPS)
    ]
    node = spell(_node())
    for number in range(nodes):
        yield node.replace("NODE", f"node-{number}").replace("ZONE", ZONES[number % len(ZONES)])
    yield from (spell(_replica_set(app)) for app in apps)
    weights = [app.weight for app in apps]
    running = {app: spell(_pod(app, running=True)) for app in apps}
    sizes = dict.fromkeys(apps, 0)
    for app in dice.choices(apps, weights, k=placed):
        sizes[app] += 1
    serial = 0
    for app, size in sizes.items():
        for number in _homes(app, size, nodes, dice):
            serial += 1
            yield (
                running[app]
                .replace("SERIAL", f"{serial:06x}")
                .replace("NODE", f"node-{number}")
                .replace("00:00Z", _clock(serial))
            )
    waiting = {app: spell(_pod(app, running=False)) for app in apps}
    for app in dice.choices(apps, weights, k=pending):
        serial += 1
        yield waiting[app].replace("SERIAL", f"{serial:06x}")


def _clock(serial):
    return f"{serial // 60 % 60:02}:{serial % 60:02}Z"


def _homes(app, size, nodes, dice):
    """Choose nodes that keep the app's own rule."""
    zones = len(ZONES)
    if app.rule == "hostname anti-affinity":
        return dice.sample(range(nodes), min(size, nodes))
    if app.rule == "zone affinity":
        return [dice.randrange(app.home_zone, nodes, zones) for _ in range(size)]
    if app.rule == "zone spread":
        return [dice.randrange(number % zones, nodes, zones) for number in range(size)]
    return dice.choices(range(nodes), k=size)


def _node():
    node = objects.node("NODE", cpu="32", memory="128Gi", zone="ZONE", resources={"ephemeral-storage": "200Gi"})
    node["metadata"] |= {"uid": "uid-NODE", "creationTimestamp": f"{_DAY}08:00:00Z"}
    node["status"]["conditions"] = [{"type": "Ready", "status": "True", "reason": "KubeletReady"}]
    node["status"]["images"] = [{"names": [f"images.invalid/base-{n}:1"], "sizeBytes": 10**8} for n in range(10)]
    return json.loads(json.dumps(node))  # YAML would write shared parts as aliases.


def _spec(app):
    own = {"app.kubernetes.io/name": app.name}
    preferred = [{"weight": 100, "podAffinityTerm": objects.term(own, HOSTNAME)}]
    rules = {
        "plain": {},
        "hostname anti-affinity": {"affinity": objects.anti_affinity(objects.term(own, HOSTNAME))},
        "zone affinity": {"affinity": objects.affinity(objects.term(own, ZONE))},
        "preferred anti-affinity": {
            "affinity": {"podAntiAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": preferred}}
        },
        "zone spread": {"topologySpreadConstraints": [objects.spread(own)]},
    }
    container = {
        "name": "main",
        "image": f"images.invalid/{app.name}:1.4.2",
        "imagePullPolicy": "IfNotPresent",
        "env": [{"name": "LOG_LEVEL", "value": "info"}],
        "ports": [{"containerPort": 8080, "name": "http", "protocol": "TCP"}],
        "resources": {"requests": {"cpu": app.cpu, "memory": app.memory}, "limits": {"memory": app.memory}},
        "terminationMessagePath": "/dev/termination-log",
        "terminationMessagePolicy": "File",
    }
    return {
        "containers": [container],
        "restartPolicy": "Always",
        "schedulerName": "default-scheduler",
        **rules[app.rule],
    }


def _replica_set(app):
    return {
        "apiVersion": "apps/v1",
        "kind": "ReplicaSet",
        "metadata": {"name": f"{app.name}-6d4b75cb6d", "namespace": app.namespace, "uid": f"uid-{app.name}"},
        "spec": {
            "selector": {"matchLabels": app.labels},
            "template": {"metadata": {"labels": app.labels}, "spec": _spec(app)},
        },
    }


def _pod(app, *, running):
    owner = f"{app.name}-6d4b75cb6d"
    spec = _spec(app) | {
        "dnsPolicy": "ClusterFirst",
        "enableServiceLinks": True,
        "preemptionPolicy": "PreemptLowerPriority",
        "priority": 0,
        "securityContext": {},
        "serviceAccountName": "default",
        "terminationGracePeriodSeconds": 30,
        "tolerations": [
            {
                "key": f"node.kubernetes.io/{state}",
                "operator": "Exists",
                "effect": "NoExecute",
                "tolerationSeconds": 300,
            }
            for state in ("not-ready", "unreachable")
        ],
        "volumes": [{"name": "kube-api-access-SERIAL", "projected": _token()}],
    }
    mount = {"name": "kube-api-access-SERIAL", "mountPath": "/var/run/secrets/kubernetes.io/serviceaccount"}
    spec["containers"][0]["volumeMounts"] = [mount | {"readOnly": True}]
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            "name": f"{owner}-SERIAL",
            "generateName": f"{owner}-",
            "namespace": app.namespace,
            "uid": "8b61f3d6-ada2-4da4-afee-122e38SERIAL",
            "resourceVersion": "rSERIAL",
            "creationTimestamp": f"{_DAY}09:00:00Z",
            "labels": app.labels,
            "ownerReferences": [
                {
                    "apiVersion": "apps/v1",
                    "kind": "ReplicaSet",
                    "name": owner,
                    "uid": f"uid-{app.name}",
                    "controller": True,
                }
            ],
        },
        "spec": spec | {"nodeName": "NODE"} if running else spec,
        "status": _running(app) if running else {"phase": "Pending", "qosClass": "Burstable"},
    }


def _token():
    namespace = {"path": "namespace", "fieldRef": {"apiVersion": "v1", "fieldPath": "metadata.namespace"}}
    return {
        "defaultMode": 420,
        "sources": [
            {"serviceAccountToken": {"expirationSeconds": 3607, "path": "token"}},
            {"configMap": {"name": "kube-root-ca.crt", "items": [{"key": "ca.crt", "path": "ca.crt"}]}},
            {"downwardAPI": {"items": [namespace]}},
        ],
    }


def _running(app):
    since = f"{_DAY}09:00:00Z"
    steps = ("PodReadyToStartContainers", "Initialized", "Ready", "ContainersReady", "PodScheduled")
    return {
        "phase": "Running",
        "qosClass": "Burstable",
        "startTime": since,
        "conditions": [
            {"type": step, "status": "True", "lastProbeTime": None, "lastTransitionTime": since} for step in steps
        ],
        "containerStatuses": [
            {
                "name": "main",
                "ready": True,
                "started": True,
                "restartCount": 0,
                "state": {"running": {"startedAt": since}},
                "lastState": {},
                "image": f"images.invalid/{app.name}:1.4.2",
                "containerID": f"containerd://{'5f' * 29}SERIAL",
                "allocatedResources": {"cpu": app.cpu, "memory": app.memory},
                "resources": {"requests": {"cpu": app.cpu, "memory": app.memory}, "limits": {"memory": app.memory}},
            }
        ],
    }
