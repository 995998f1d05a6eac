"""Seeded random objects that the API server accepts, but that nobody would write on purpose.

They have absurd quantities, odd Unicode, deep nesting, long lists, and extreme numbers and times. `Odd(seed)` makes
them as documents, which `nesting.dumps` turns into JSON. tests/fuzz/test_odd_objects.py checks that a real API server
does accept them.
"""

import base64
import random

from berth.model.affinity import PREFERRED, REQUIRED
from berth.model.labels import ARCH, HOSTNAME, ZONE
from tests.support import nesting, objects

MAX_INT32 = 2**31 - 1
MAX_INT64 = 2**63 - 1

WHOLE_QUANTITIES = ("0", "1", "001", "+1", "1.e3", "0" * 300 + "1k", "9Ei", "1e400", "1e10002", "9" * 5000, str(2**63))
QUANTITIES = (*WHOLE_QUANTITIES, "1n", "1e-10002", "0." + "0" * 5000 + "1", ".5Ki", "100m")
TEXTS = (
    "\ud800",
    "\x00",
    "\x1b[2J",
    "\u202egnp.exe",
    "a\u2028b\x85c\r\nd",
    "\U0001f600" * 70,
    "\u0661\u00b2",
    "İß",
    "{0} %s [/bold] <b> `x`",
    "9" * 5000,
    "-1e999",
    "nan",
    "[" * 5000,
    '{"version": 1, "terms": [-1, 99999999999999999999999]}',
    "true",
)
TIMESTAMPS = ("0000-01-01T00:00:00Z", "0001-01-01T00:00:01Z", "1969-12-31T23:59:59Z", "9999-12-31T23:59:59Z")
LABEL_KEYS = ("app", "size", "a" * 63, "example.test/0", HOSTNAME, ZONE, ARCH)
LABEL_VALUES = ("", "a", "0", "0" * 62 + "7", "9" * 63, "1e3", "true")
ANNOTATION_KEYS = (
    "kube-berth.io/added-affinity",
    "cluster-autoscaler.kubernetes.io/safe-to-evict",
    "kubectl.kubernetes.io/last-applied-configuration",
    "volume.kubernetes.io/selected-node",
    "example.test/note",
)
EFFECTS = ("NoSchedule", "PreferNoSchedule", "NoExecute")


class Odd:
    """A source of odd objects. Now and then a list has `long_list` entries."""

    def __init__(self, seed, *, long_list=200):
        self.dice = random.Random(seed)
        self._long_list = long_list

    def text(self):
        return self.dice.choice(TEXTS)

    def quantity(self, choices=QUANTITIES):
        """Return an odd quantity, or about half the time an ordinary one, so that some pods fit."""
        return self.dice.choice(choices) if self._chance(0.5) else "1"

    def labels(self):
        return dict(self._some(lambda index: (self._key(index), self.dice.choice(LABEL_VALUES))))

    def pod(self, name, *, namespace="default", node=None):
        """Return a pod. One with a `node` is bound to it, and has a status."""
        document = objects.pod(name, namespace=namespace)
        document["metadata"] |= self._metadata()
        document["spec"] = self.pod_spec()
        if node:
            document["spec"]["nodeName"] = node
            document["status"] = self._pod_status(document["spec"]["containers"][0]["name"])
        return document

    def pod_spec(self):
        optional = {
            "initContainers": lambda: self._some(self._init_container),
            "nodeSelector": self.labels,
            "tolerations": lambda: self._some(self._toleration),
            "affinity": self._affinity,
            "topologySpreadConstraints": lambda: self._some(self._spread),
            "volumes": lambda: self._some(self._volume),
            "imagePullSecrets": lambda: self._some(lambda _: {"name": self.text()}),
            "resourceClaims": lambda: [{"name": "device", "resourceClaimName": "device"}],
            "terminationGracePeriodSeconds": lambda: MAX_INT64,
            "activeDeadlineSeconds": lambda: MAX_INT32,
        }
        container = self._container("main") | {"ports": self._some(self._port)}
        return {"containers": [container]} | {key: make() for key, make in optional.items() if self._chance(0.25)}

    def node(self, name):
        document = objects.node(name, cpu=self.quantity(), memory=self.quantity(("9Ei", "1e400", "0")), zone="a")
        metadata = self._metadata()
        document["metadata"] |= metadata | {"labels": document["metadata"]["labels"] | metadata["labels"]}
        document["spec"] = {"providerID": self.text(), "taints": self._some(self._taint) if self._chance(0.3) else []}
        status = document["status"]
        status["allocatable"] |= dict(self._some(lambda index: (f"example.test/r{index}", "9P")))
        status["conditions"] = [self._condition("Ready")]
        sizes = (-MAX_INT64, 0, MAX_INT64)
        status["images"] = self._some(lambda _: {"names": [self._image()] * 2, "sizeBytes": self.dice.choice(sizes)})
        return document

    def node_pool(self, name):
        """Return a NodePool of Karpenter's."""

        def requirement(index):
            bound = {"key": "size", "operator": self.dice.choice(("Gt", "Lt", "Gte", "Lte"))}
            bound["values"] = [self.dice.choice(("0", "7", str(MAX_INT64), "9" * 63))]
            return self.dice.choice((bound, self._expression(index), self._expression(index) | {"minValues": 50}))

        def budget(_):
            nodes = self.dice.choice(("0", "0%", "100%", "007", "9" * 5000))
            when = {"schedule": self.text(), "duration": "1h"}
            return {"nodes": nodes} | self.dice.choice(({}, when, {"reasons": []}, {"reasons": ["Drifted"]}))

        claim = {"requirements": self._some(requirement), "taints": self._some(self._taint, may_be_long=False)}
        spec = {
            "template": {"metadata": {"labels": self.labels()}, "spec": claim},
            "limits": {key: self.quantity() for key in ("cpu", "memory", "nodes") if self._chance(0.3)},
            "disruption": {"budgets": self._some(budget, may_be_long=False)},
        } | self.dice.choice(({}, {}, {"weight": 100}, {"replicas": self.dice.choice((0, MAX_INT64))}))
        status = {"resources": {"cpu": self.quantity()}, "conditions": self._some(lambda _: self._condition("Ready"))}
        metadata = {"name": name, **self._metadata()}
        return {
            "apiVersion": "karpenter.sh/v1",
            "kind": "NodePool",
            "metadata": metadata,
            "spec": spec,
            "status": status,
        }

    def job(self, name, *, namespace="default"):
        document = objects.job(name, self.dice.choice((0, 1, 3, MAX_INT32)), namespace=namespace)
        document["metadata"] |= self._metadata()
        document["spec"]["template"] = {"metadata": {"labels": self.labels()}, "spec": self.pod_spec()}
        document["spec"]["template"]["spec"]["restartPolicy"] = "Never"
        return document

    def others(self, *, namespace="default"):
        """Return the storage objects and the PodDisruptionBudget that the odd pods may refer to."""

        def made(version, kind, name, namespace=None, **fields):
            metadata = {"name": name, **({"namespace": namespace} if namespace else {}), **self._metadata()}
            return {"apiVersion": version, "kind": kind, "metadata": metadata, **fields}

        def size():
            return {"storage": self.quantity(QUANTITIES[1:])}

        storage, name = "storage.k8s.io/v1", "odd"
        common = {"storageClassName": name, "accessModes": ["ReadWriteOnce"]}
        volume = common | {"capacity": size(), "csi": {"driver": name, "volumeHandle": self.text()}}
        capacity = {"storageClassName": name, "nodeTopology": {}, "capacity": self.quantity()}
        budget = {"selector": self._selector(), "maxUnavailable": self.dice.choice((MAX_INT32, "0" * 5000 + "7%", 0))}
        return [
            made(storage, "StorageClass", name, provisioner=name, volumeBindingMode="WaitForFirstConsumer"),
            made(storage, "CSIDriver", name, spec={"storageCapacity": True}),
            made(storage, "CSIStorageCapacity", name, namespace, **capacity),
            made("v1", "PersistentVolume", name, spec=volume, status={"phase": "Available"}),
            made("v1", "PersistentVolumeClaim", name, namespace, spec=common | {"resources": {"requests": size()}}),
            made("policy/v1", "PodDisruptionBudget", name, namespace, spec=budget),
        ]

    def pull_secret(self, name, *, namespace="default"):
        def value():
            return self.dice.choice((self.text(), self.text(), None, 10**40, [], nesting.nested(600), "dTpw"))

        def login(_):
            return self.text(), dict(self._some(lambda _: (self.dice.choice(("auth", "Username", "\ud800")), value())))

        content = {"auths": dict(self._some(login)) if self._chance(0.8) else value(), self.text(): value()}
        return {
            "apiVersion": "v1",
            "kind": "Secret",
            "metadata": {"name": name, "namespace": namespace},
            "type": "kubernetes.io/dockerconfigjson",
            "data": {".dockerconfigjson": base64.b64encode(nesting.dumps(content)).decode()},
        }

    def _chance(self, odds):
        return self.dice.random() < odds

    def _some(self, make, *, may_be_long=True):
        """Call `make` with 0, 1, 2 and so on: usually a few times, and now and then very many."""
        count = self._long_list if may_be_long and self._chance(0.04) else self.dice.randrange(3)
        return [make(index) for index in range(count)]

    def _key(self, index):
        return self.dice.choice(LABEL_KEYS) if index == 0 else f"key-{index}"

    def _metadata(self):
        annotations = {key: self.text() for key in ANNOTATION_KEYS if self._chance(0.3)}
        metadata = {"labels": self.labels(), "annotations": annotations}
        if self._chance(0.1):
            entry = {"manager": "odd", "operation": "Update", "apiVersion": "v1", "fieldsType": "FieldsV1"}
            metadata["managedFields"] = [entry | {"fieldsV1": nesting.nested(1500)}]
        return metadata

    def _image(self):
        return self.dice.choice((objects.IMAGE, f"x{self.text()}x"))

    def _container(self, name):
        requests = {resource: self.quantity() for resource in ("cpu", "memory") if self._chance(0.6)}
        extended = {}
        if self._chance(0.2):
            extended = dict(self._some(lambda index: (f"example.test/r{index}", "9P"), may_be_long=name == "main"))
        return {
            "name": name,
            "image": self._image(),
            "resources": {"requests": requests | extended, "limits": extended},
        }

    def _init_container(self, index):
        return self._container(f"init-{index}") | ({"restartPolicy": "Always"} if self._chance(0.5) else {})

    def _port(self, index):
        return {"containerPort": 65535 - index, "hostPort": 65535 - index, "hostIP": self.dice.choice(("", "::1"))}

    def _volume(self, index):
        sources = (
            {"persistentVolumeClaim": {"claimName": "odd"}},
            {"persistentVolumeClaim": {"claimName": self.text()}},
            {"awsElasticBlockStore": {"volumeID": self.text()}},
            {"emptyDir": {"sizeLimit": self.quantity()}},
        )
        return {"name": f"volume-{index}", **self.dice.choice(sources)}

    def _taint(self, index):
        value, time = self.dice.choice(LABEL_VALUES), self.dice.choice(TIMESTAMPS)
        key = "atlassian.com/escalator" if index == 1 else self._key(index)
        return {"key": key, "value": value, "effect": self.dice.choice(EFFECTS), "timeAdded": time}

    def _toleration(self, index):
        lasting = {"effect": "NoExecute", "tolerationSeconds": self.dice.choice((-MAX_INT64, MAX_INT64))}
        specific = {"key": self._key(index), "value": self.dice.choice(LABEL_VALUES)}
        return self.dice.choice((specific, {"operator": "Exists"}, {"operator": "Exists"} | lasting))

    def _expression(self, index, operators=("In", "NotIn", "Exists", "DoesNotExist")):
        operator, values = self.dice.choice(operators), [self.dice.choice(LABEL_VALUES)]
        if "In" in operator and index == 0:
            values += self._some(str)
        return {"key": self._key(index), "operator": operator, "values": [] if "Exist" in operator else values}

    def _selector(self, *, may_be_long=True):
        expressions = self._some(self._expression, may_be_long=may_be_long)
        return self.dice.choice((None, {}, {"matchExpressions": expressions}))

    def _affinity(self):
        def node_term(_=0):
            operators = ("In", "NotIn", "Exists", "Gt", "Lt")
            return {"matchExpressions": self._some(lambda index: self._expression(index, operators), may_be_long=False)}

        def pod_term(index):
            selectors = {key: self._selector(may_be_long=index == 0) for key in ("labelSelector", "namespaceSelector")}
            return {"topologyKey": self._key(index), **selectors}

        def pod_rules():
            preferred = self._some(lambda index: {"weight": 100, "podAffinityTerm": pod_term(index)})
            return {REQUIRED: self._some(pod_term), PREFERRED: preferred}

        node_rules = {
            REQUIRED: {"nodeSelectorTerms": [node_term(), *self._some(node_term)]},
            PREFERRED: self._some(lambda _: {"weight": 100, "preference": node_term()}),
        }
        rules = {"nodeAffinity": node_rules, "podAffinity": pod_rules(), "podAntiAffinity": pod_rules()}
        return {key: value for key, value in rules.items() if self._chance(0.5)}

    def _spread(self, index):
        hard = {"whenUnsatisfiable": "DoNotSchedule", "minDomains": self.dice.choice((1, MAX_INT32))}
        return {
            "maxSkew": self.dice.choice((1, MAX_INT32)),
            "topologyKey": self.text() if index == 1 else self._key(index),
            "labelSelector": self._selector(may_be_long=index == 0),
            **self.dice.choice((hard, {"whenUnsatisfiable": "ScheduleAnyway"})),
        }

    def _condition(self, kind):
        times = {"lastTransitionTime": self.dice.choice(TIMESTAMPS)}
        return {"type": kind, "status": "True" if self._chance(0.8) else self.text(), "reason": self.text(), **times}

    def _pod_status(self, container):
        """The API server does not validate the quantities in a pod's status, so they can be negative."""
        sizes = {"cpu": self.quantity((*QUANTITIES, "-1e30")), self.text(): "-1"}
        status = {"name": container, "image": "", "imageID": "", "ready": True, "restartCount": 0}
        return {
            "phase": "Running",
            "startTime": self.dice.choice(TIMESTAMPS),
            "conditions": [self._condition("Ready")],
            "containerStatuses": [status | {"resources": {"requests": sizes}, "allocatedResources": sizes}],
        }
