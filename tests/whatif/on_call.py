"""Clusters as an engineer on call finds them."""

from tests.support.objects import anti_affinity, deployment, node, pod, term
from tests.whatif.questions import served

GPU = "nvidia.com/gpu"
NOON = "2026-01-01T12:00:00Z"


def live(namespace, name, homes=(), pending=0, *, replicas=None, since="2026-01-01T09:00:00Z", failure=None, **spec):
    """Return a served Deployment and its ReplicaSet, with a pod on each of `homes` and some that are Pending."""
    manifest = deployment(name, replicas or len(homes) + pending, namespace=namespace, **spec)
    manifest["metadata"]["labels"] = {"team": namespace}
    replica_set = manifest | {"kind": "ReplicaSet", "metadata": {"name": f"{name}-1", "namespace": namespace}}
    condition = {"type": "ReplicaFailure", "status": "True", "reason": "FailedCreate", "lastTransitionTime": since}
    status = {"conditions": [condition | {"message": failure}]} if failure else {}
    documents = [served(manifest), served(replica_set, ("Deployment", name), **status)]
    for index, home in enumerate([*homes, *[""] * pending]):
        made = pod(f"{name}-1-{index}", namespace=namespace, labels={"app": name}, nodeName=home, **spec)
        documents.append(served(made, ("ReplicaSet", f"{name}-1"), phase="Running" if home else "Pending"))
        documents[-1]["metadata"]["creationTimestamp"] = since
    return documents


def ready(document):
    condition = {"type": "Ready", "status": "True", "lastTransitionTime": NOON}
    return served(document, **document["status"], conditions=[condition])


def namespace(name, **labels):
    return served({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}})


def nodes():
    def tainted(key):
        return [{"key": key, "effect": "NoSchedule"}]

    workers = [node(f"worker-{zone}", zone=f"eu-{zone}") for zone in "abc"]
    control = node("control", cpu=16, taints=tainted("node-role.kubernetes.io/control-plane"))
    return [*map(ready, [*workers, control, node("gpu-a", resources={GPU: "8"}, taints=tainted("dedicated"))])]


def forty_pending():
    """Forty Pending pods with five causes."""
    workers = [f"worker-{zone}" for zone in "abc"]
    return [
        *nodes(),
        *live("shop", "web", workers, cpu=2),
        *live("shop", "checkout", pending=9, cpu=3),
        *live("shop", "search", pending=4, cpu="2500m", since="2026-01-01T11:40:00Z"),
        *live("data", "etl", pending=2, cpu=4),
        *live("ml", "trainer", pending=10, resources={GPU: "1"}, since="2026-01-01T11:15:00Z"),
        *live("data", "kafka", pending=7, nodeSelector={"disk": "ssd"}, since="2025-12-29T12:00:00Z"),
        *live("shop", "cache", workers, pending=5, affinity=anti_affinity(term({"app": "cache"}))),
        *live("data", "reports", pending=3, volumes=[{"name": "v", "persistentVolumeClaim": {"claimName": "gone"}}]),
    ]


def refused():
    """Workloads with no pods, because of a quota, Pod Security and a webhook."""
    hard = {"requests.cpu": "2"}
    quota = {"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": "compute", "namespace": "billing"}}
    denial = 'admission webhook "validate.kyverno.svc" denied the request: images must be signed'
    return [
        served(quota | {"spec": {"hard": hard}}, hard=hard, used=hard),
        *live("billing", "ledger", ["worker-a", "worker-b"], cpu=1),
        *live("billing", "invoices", replicas=6, cpu="500m"),
        namespace("secure", **{"pod-security.kubernetes.io/enforce": "baseline"}),
        *live("secure", "agent", replicas=2, hostNetwork=True),
        *live("tools", "wiki", replicas=1, failure=denial),
    ]


def three_full_zones(nodes_per_zone=6, workloads=36):
    """A cluster that cannot make up for a lost zone."""
    names = [f"ip-10-0-{number}-17.eu-west-1.compute.internal" for number in range(3 * nodes_per_zone)]
    documents = [ready(node(name, cpu=8, zone=f"eu-{'abc'[index % 3]}")) for index, name in enumerate(names)]
    for number in range(workloads):
        homes = [names[(3 * number + step * (1 if number % 4 else 3)) % len(names)] for step in range(3)]
        pinned = {} if number % 8 else {"nodeSelector": {"topology.kubernetes.io/zone": "eu-a"}}
        documents += live(f"team-{number % 5}", f"service-{number}", homes, cpu=f"{1100 + number}m", **pinned)
    return documents
