"""Minimal Cluster API definitions, and as much of its controllers as an autoscaler can see."""

import itertools

from tests.support.api import crd

GROUP = "cluster.x-k8s.io"
DELETE = f"{GROUP}/delete-machine"
CAPACITY = "capacity.cluster-autoscaler.kubernetes.io/"

_serial = itertools.count()


def install(api, version, kinds=("MachineDeployment", "MachineSet", "Machine")):
    for kind in kinds:
        definition = crd(GROUP, kind, f"{kind.lower()}s", version=version)
        scale = {"specReplicasPath": ".spec.replicas", "statusReplicasPath": ".status.replicas"}
        definition["spec"]["versions"][0]["subresources"]["scale"] = scale
        api.install_crd(definition)


class Deployment:
    """A MachineDeployment with one MachineSet, in the default namespace."""

    def __init__(self, api, name, replicas=0, *, version, least=0, capacity=None, machine=None):
        self.api, self.name, self._version = api, name, version
        sizes = {"min": str(least), "max": "50"}
        annotations = {f"{GROUP}/cluster-api-autoscaler-node-group-{key}-size": size for key, size in sizes.items()}
        annotations |= {CAPACITY + key: value for key, value in (capacity or {}).items()}
        spec = {"replicas": replicas, "template": {"spec": machine or {}}}
        self._object = self._create("MachineDeployment", name, spec, annotations=annotations)
        self.new_machine_set()
        self.reconcile()

    def new_machine_set(self):
        self._set = self._create("MachineSet", f"{self.name}-{next(_serial)}", {}, self._object)

    @property
    def replicas(self):
        return self.api.get("MachineDeployment", self.name)["spec"]["replicas"]

    def machines(self):
        """Return the provider ID of each Machine, by name."""
        return {each["metadata"]["name"]: each["spec"]["providerID"] for each in self._machines()}

    def marked(self):
        return {
            each["metadata"]["name"] for each in self._machines() if DELETE in each["metadata"].get("annotations", {})
        }

    def reconcile(self):
        """Make or delete Machines until they match the replicas. The marked go first, and then the first by name."""
        replicas, names, marked = self.replicas, self.machines(), self.marked()
        for name in sorted(names, key=lambda name: name not in marked)[: max(len(names) - replicas, 0)]:
            self.api.delete("Machine", name)
        for _ in range(replicas - len(names)):
            name = f"{self.name}-{next(_serial):03}"
            self._create("Machine", name, {"providerID": f"test:///{name}"}, self._set, labels={"of": self.name})

    def _machines(self):
        return self.api.list("Machine", labels=f"of={self.name}")

    def _create(self, kind, name, spec, owner=None, **metadata):
        if owner:
            reference = {key: owner[key] for key in ("apiVersion", "kind")}
            metadata["ownerReferences"] = [reference | {key: owner["metadata"][key] for key in ("name", "uid")}]
        document = {"apiVersion": f"{GROUP}/{self._version}", "kind": kind, "spec": spec}
        return self.api.create(document | {"metadata": {"name": name, **metadata}})
