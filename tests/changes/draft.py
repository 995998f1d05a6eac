"""A case while it is being drawn: a random small cluster, to which each theme adds its part of the change."""

import copy

from berth.model.labels import HOSTNAME, ZONE
from tests.changes import documents
from tests.changes.change import HELM, KUBECTL, OWN, SERVER_SIDE, Change, name_of
from tests.changes.documents import POOL, container_of, spec_of
from tests.differential.dice import Dice
from tests.support.objects import anti_affinity, spread, term

DEDICATED = "example.com/dedicated"
ROLLING_KINDS = ("Deployment", "StatefulSet", "DaemonSet")
SCALABLE_KINDS = ("Deployment", "StatefulSet")


class Draft:
    def __init__(self, seed):
        dice = self.dice = Dice(seed)
        self.change = Change(tool=dice.pick(KUBECTL, KUBECTL, KUBECTL, SERVER_SIDE, HELM))
        self.namespace = self.exists(documents.document("Namespace", OWN))
        self.nodes = [self.exists(self.node(number)) for number in range(1, dice.randint(2, 4) + 1)]
        self.workloads = []
        self._names = iter("abcdefghijklmnopqrstuvwxyz")
        for _ in range(dice.randint(1, 2)):
            self.add_running(dice.pick("Deployment", "Deployment", "Deployment", "StatefulSet", "DaemonSet", "Job"))

    def exists(self, document):
        self.change.cluster.append(document)
        return document

    def happens(self, action, argument):
        self.change.history.append([action, argument])

    def applies(self, document):
        """Add a manifest, in place of any other of its name."""
        others = [other for other in self.change.manifests if name_of(other) != name_of(document)]
        self.change.manifests = [*others, document]
        return document

    def edit(self, document):
        """Return the manifest of an existing object, to be changed."""
        known = (other for other in self.change.manifests if name_of(other) == name_of(document))
        return next(known, None) or self.applies(copy.deepcopy(document))

    def node(self, number):
        return documents.node(number, self.dice.pick(2, 3, 4, 4, 6), "ab"[number % 2], self.dice.pick("x", "x", "y"))

    def node_name(self):
        return self.dice.choice(self.nodes)["metadata"]["name"]

    def nodes_named_by_deployments(self):
        """If such a node evicts its pods, the ReplicaSet makes more for ever, and the cluster never comes to rest."""
        everything = (*self.change.cluster, *self.change.manifests)
        return {spec_of(document).get("nodeName") for document in everything if document["kind"] == "Deployment"}

    def node_to_lose(self):
        named = self.nodes_named_by_deployments()
        return self.dice.choice([name for node in self.nodes if (name := node["metadata"]["name"]) not in named])

    def running(self, *kinds):
        """Return a running workload of one of these kinds. If there is none, add one."""
        found = [workload for workload in self.workloads if workload["kind"] in kinds]
        return self.dice.choice(found) if found else self.add_running(self.dice.choice(kinds))

    def add_running(self, kind, **options):
        self.workloads.append(self.exists(self.workload(kind, **options)))
        return self.workloads[-1]

    def workload(self, kind, *, replicas=None, cpu=None, namespace=OWN):
        """Draw a workload that is in neither the cluster nor the change yet."""
        dice, name = self.dice, f"{kind.lower()}-{next(self._names)}"
        replicas = replicas or dice.randint(1, 2 if kind == "Job" else 3)
        cpu = cpu or (dice.pick("100m", "300m") if kind == "DaemonSet" else dice.pick("200m", "500m", "700m", "1"))
        made = documents.workload(kind, name, replicas, cpu, namespace)
        self._draw_strategy(made)
        spec, own = spec_of(made), {"app": name}
        if kind != "DaemonSet" and dice.chance(0.15):
            spec["affinity"] = anti_affinity(term(own, HOSTNAME))
        elif kind != "DaemonSet" and dice.chance(0.12):
            spec["topologySpreadConstraints"] = [spread(own, dice.pick(ZONE, HOSTNAME))]
        if dice.chance(0.3 if kind == "DaemonSet" else 0.07):
            container_of(made)["ports"] = [{"containerPort": 80, "hostPort": 8000 + ord(name[-1])}]
        if dice.chance(0.1):
            spec["nodeSelector"][POOL] = dice.choice(self.nodes)["metadata"]["labels"][POOL]
        if dice.chance(0.1):
            spec["volumes"] = [{"name": "scratch", "emptyDir": {}}]
        return made

    def _draw_strategy(self, workload):
        dice, kind, spec = self.dice, workload["kind"], workload["spec"]
        if kind == "Deployment" and dice.chance(0.2):
            spec["strategy"] = {"type": "Recreate"}
        elif kind == "Deployment" and dice.chance(0.6):
            surge, unavailable = dice.pick((0, 1), (1, 0), (1, 1), (2, 0), ("50%", "50%"), ("100%", 0), (0, "100%"))
            spec["strategy"] = {"rollingUpdate": {"maxSurge": surge, "maxUnavailable": unavailable}}
        elif kind in ROLLING_KINDS[1:] and dice.chance(0.12):
            spec["updateStrategy"] = {"type": "OnDelete"}
        elif kind == "StatefulSet" and dice.chance(0.2):
            spec["updateStrategy"] = {"type": "RollingUpdate", "rollingUpdate": {"partition": dice.randint(1, 2)}}
        elif kind == "DaemonSet" and dice.chance(0.6):
            surge, unavailable = dice.pick((1, 0), ("50%", 0), (0, 2), (0, "100%"))
            spec["updateStrategy"] = {"rollingUpdate": {"maxSurge": surge, "maxUnavailable": unavailable}}
        if kind == "StatefulSet":
            spec["podManagementPolicy"] = dice.pick("OrderedReady", "OrderedReady", "Parallel")
            if dice.chance(0.35):
                spec["volumeClaimTemplates"] = [{"metadata": {"name": "data"}, "spec": documents.claim_spec()}]
        if kind == "Job":
            spec["backoffLimit"] = dice.pick(0, 1, 6)
            if dice.chance(0.2):
                rule = {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]}
                spec["podFailurePolicy"] = {"rules": [rule]}
