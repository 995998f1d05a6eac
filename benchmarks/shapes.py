"""Clusters of any size in which the work grows with the nodes, and in which a plain search would grow faster."""

from dataclasses import dataclass, field

from benchmarks.objects import (
    DRIVER,
    apart_from,
    app,
    apps,
    attach_limits,
    budget,
    drains,
    full_of_low_priority,
    gpus,
    nodes,
    one_group,
    pod_with_disk,
    resource,
    rolling,
    running,
    stateful_set,
    storage_class,
    trainers,
    volume,
    waiting,
)
from berth.model.labels import HOSTNAME
from tests.engine.engines import with_port
from tests.nodegroups.builders import daemon_set
from tests.support.objects import anti_affinity, deployment, pod, spread, term

SHAPES = {}
NEXT_IMAGE = "images.invalid/app:2"


@dataclass
class Case:
    cluster: list
    change: list = field(default_factory=list)
    flags: list = field(default_factory=list)
    node_groups: list = field(default_factory=list)
    status: int = 0
    """The exit status of `berth plan`."""


def shape(function):
    SHAPES[function.__name__.replace("_", "-")] = function
    return function


@shape
def ordinary(n):
    return Case(nodes(n) + apps(n, 10, "500m"), [deployment("web", n, cpu="100m")])


@shape
def local_volumes(n):
    free = [volume(f"v{i}-{disk}", HOSTNAME, f"n{i}") for i in range(n) for disk in range(4)]
    return Case(
        [*nodes(n), *apps(n, 1, "100m"), storage_class("kubernetes.io/no-provisioner"), *free], [stateful_set(n, 2)]
    )


@shape
def scored_storage_capacity(n):
    pools = [
        resource(
            "storage.k8s.io/v1", "CSIStorageCapacity", f"c{i}", "default",
            storageClassName="disks", capacity=f"{500 + i}Gi", nodeTopology={"matchLabels": {HOSTNAME: f"n{i}"}},
        )
        for i in range(n)
    ]  # fmt: skip
    driver = resource("storage.k8s.io/v1", "CSIDriver", DRIVER, spec={"storageCapacity": True})
    cluster = [*nodes(n), *apps(n, 1, "100m"), storage_class(), driver, *pools]
    return Case(cluster, [stateful_set(n)], ["--kubernetes-version", "1.37"])


@shape
def at_attach_limit(n):
    """Half the nodes have all the disks that they can attach, and the others fill up."""
    disks = [document for i in range(0, n, 2) for disk in range(3) for document in pod_with_disk(f"old-{i}-{disk}", i)]
    return Case([*nodes(n), storage_class(), *attach_limits(n, 3), *disks], [stateful_set(n)])


@shape
def scale_up_with_disks(n):
    cluster = [*nodes(n), *apps(n, 2, "7"), storage_class(), *attach_limits(n, 25)]
    return Case(cluster, [stateful_set(n, cpu=8, nodeSelector={"pool": "all"})], node_groups=one_group())


@shape
def preempt(n):
    return Case(full_of_low_priority(n), [deployment("urgent", n, cpu=2, priorityClassName="high")])


@shape
def preempt_unlike(n):
    urgent = (pod(f"urgent-{i}", cpu=f"{1000 + i}m", priority=9, priorityClassName="high") for i in range(n))
    return Case([*full_of_low_priority(n), *map(waiting, urgent)])


@shape
def preempt_under_budgets(n):
    budgets = [budget(f"app-{i}", 20) for i in range(n)]
    return Case(full_of_low_priority(n) + budgets, [deployment("urgent", n, cpu=2, priorityClassName="high")])


@shape
def preempt_apart(n):
    rules = {
        "affinity": anti_affinity(term({"app": "urgent"})),
        "topologySpreadConstraints": [spread({"app": "urgent"})],
    }
    return Case(full_of_low_priority(n), [deployment("urgent", n // 2, cpu=2, priorityClassName="high", **rules)])


@shape
def preempt_many_apps(n):
    """Each of many small apps has rules of its own."""

    def urgent(name):
        rules = {"affinity": anti_affinity(term({"app": name})), "topologySpreadConstraints": [spread({"app": name})]}
        return deployment(name, 3, cpu=2, priorityClassName="high", **rules)

    return Case(full_of_low_priority(n), [urgent(f"urgent-{i}") for i in range(n // 6)])


@shape
def preempt_for_host_port(n):
    old, urgent = app("old", range(n)), deployment("urgent", n // 2, priorityClassName="high")
    for document in (*old, urgent):
        with_port(document["spec"].get("template", document), 80)
    return Case(full_of_low_priority(n) + old, [urgent])


@shape
def preempt_by_anti_affinity(n):
    """A StatefulSet's pods, which all differ in their labels, each need a node without the other app."""
    urgent = stateful_set(n // 2, 0, priorityClassName="high", affinity=anti_affinity(term({"app": "old"})))
    return Case(full_of_low_priority(n) + app("old", range(n)), [urgent])


@shape
def preempt_own_replicas(n):
    """A rollout on full nodes raises an app's priority, and its old pods count in the spread of the new ones."""
    spec = {"cpu": 4, "topologySpreadConstraints": [spread({"app": "web"})]}
    cluster = nodes(n) + apps(n, 3, "4") + app("web", range(n), **spec)
    high = resource("scheduling.k8s.io/v1", "PriorityClass", "high", value=9)
    return Case([*cluster, high], [deployment("web", n, priorityClassName="high", **spec)])


@shape
def preempt_with_disks(n):
    disks = [document for i in range(n) for document in pod_with_disk(f"old-{i}", i)]
    cluster = [*full_of_low_priority(n), storage_class(), *attach_limits(n, 25), *disks]
    return Case(cluster, [stateful_set(n // 4, cpu=2, priorityClassName="high")])


@shape
def nominated(n):
    nominees = [waiting(pod(f"urgent-{i}", cpu=8)) | {"status": {"nominatedNodeName": f"n{i}"}} for i in range(n)]
    return Case(nodes(n) + apps(n, 10, "500m") + nominees)


@shape
def nominated_apart(n):
    rules = {"affinity": anti_affinity(term({"app": "urgent"})), "labels": {"app": "urgent"}}
    nominees = [waiting(pod(f"u{i}", **rules)) | {"status": {"nominatedNodeName": f"n{i}"}} for i in range(n)]
    return Case(nodes(n) + apps(n, 10, "500m") + nominees)


@shape
def jobs_apart(n):
    """Each job keeps off the nodes of other jobs, as with `mismatchLabelKeys`."""

    def worker(i):
        job = f"job-{i // 4}"
        others = apart_from({"key": "job", "operator": "Exists"}, {"key": "job", "operator": "NotIn", "values": [job]})
        return pod(f"worker-{i}", labels={"job": job}, cpu="100m", affinity=others)

    return Case(
        nodes(n) + [running(worker(i), i // 4) if i < 2 * n else waiting(worker(i)) for i in range(2 * n + n // 3)]
    )


@shape
def label_keys(n):
    """Each app has a label key of its own, and selects by `Exists`."""

    def member(i):
        key = f"app-{i % n}"
        return pod(f"p{i}", labels={key: "yes"}, cpu="100m", affinity=apart_from({"key": key, "operator": "Exists"}))

    return Case(
        nodes(n) + [running(member(i), (i + i // n) % n) if i < 2 * n else waiting(member(i)) for i in range(4 * n)]
    )


@shape
def namespace_selectors(n):
    cluster, change = nodes(n), []
    for i in range(n):
        team = {"team": f"team-{i // 5}"}
        spec = {"cpu": "100m", "affinity": anti_affinity(term({"app": "web"}, namespaceSelector={"matchLabels": team}))}
        cluster += [resource("v1", "Namespace", f"t{i}", labels=team), *app("web", [i], f"t{i}", **spec)]
        change.append(deployment("web", 3, namespace=f"t{i}", **spec))
    return Case(cluster, change)


@shape
def host_ports(n):
    change = [deployment(f"edge-{i}", 10, cpu="100m") for i in range(n // 5)]
    for i, document in enumerate(change):
        document["spec"]["template"]["spec"]["containers"][0]["ports"] = [
            {"containerPort": 80, "hostPort": 2000 + i // 2}
        ]
    return Case(nodes(n) + apps(n, 5, "500m"), change)


@shape
def dedicated_nodes(n):
    """Each node has a taint of its own, and a tenant that tolerates only that."""
    cluster = nodes(n)
    for i, document in enumerate(cluster[:n]):
        document["spec"] = {"taints": [{"key": "tenant", "value": f"t{i}", "effect": "NoSchedule"}]}
    tenants = (pod(f"p{i}", cpu=1, tolerations=[{"key": "tenant", "value": f"t{i}"}]) for i in range(n))
    return Case([*cluster, *map(waiting, tenants)])


@shape
def spread_by_hostname(n):
    rules = [spread({"app": "web"}, HOSTNAME, 2), spread({"app": "web"})]
    return Case(nodes(n) + apps(n, 5, "500m"), [deployment("web", 2 * n, cpu="100m", topologySpreadConstraints=rules)])


@shape
def drain(n):
    return Case([*nodes(n), *app("web", list(range(n)) * 20, cpu="500m"), budget("web", 20 * n)], flags=drains(n // 10))


@shape
def drain_past_blocked_budgets(n):
    """A long drain under one budget, while many others refuse throughout."""
    blocked = [
        document
        for i in range(n // 2)
        for document in (*app(f"one-{i}", [i % (n // 10)], cpu="10m"), budget(f"one-{i}", 1, 0))
    ]
    cluster = [*nodes(n), *app("web", list(range(n)) * 10, cpu="500m"), budget("web", 10 * n), *blocked]
    return Case(cluster, flags=drains(n // 10), status=1)


@shape
def rollout_on_full_nodes(n):
    spec = {"cpu": 10, "strategy": rolling("25%", 1)}
    return Case(nodes(n) + app("web", range(n), **spec), [deployment("web", n, image=NEXT_IMAGE, **spec)])


@shape
def rollout_past_pending_pods(n):
    """Pods of many sizes wait for a node that never comes, while a rollout frees a little capacity at each step."""
    spec = {"cpu": 1, "strategy": rolling(0, 1)}
    stuck = [waiting(pod(f"big-{i}", cpu=f"{8000 + i}m")) for i in range(n // 2)]
    cluster = nodes(n) + apps(n, 2, "6") + app("web", range(n), **spec) + stuck
    return Case(cluster, [deployment("web", n, image=NEXT_IMAGE, **spec)])


@shape
def rollout_past_pending_ordinals(n):
    """A StatefulSet's pods, which all differ in their labels, take what a rollout frees one node at a time."""
    spec = {"strategy": rolling(0, 1)}
    cluster = nodes(n) + app("web", range(n), cpu=12, **spec)
    return Case(cluster, [deployment("web", n, cpu=1, **spec), stateful_set(n // 2, 0, cpu=10)])


@shape
def daemon_sets(n):
    return Case(nodes(n) + apps(n, 1, "100m"), [daemon_set(f"agent-{i}", cpu="50m") for i in range(5)])


@shape
def devices(n):
    return Case(nodes(n) + apps(n, 1, "100m") + gpus(n, 4), [trainers(2 * n, cpu=1)])


@shape
def too_few_devices(n):
    return Case(nodes(n) + apps(n, 1, "100m") + gpus(n, 1), [trainers(2 * n, cpu=1)], status=1)


@shape
def preempt_with_devices(n):
    return Case(full_of_low_priority(n) + gpus(n, 1), [trainers(n // 4, cpu=2, priorityClassName="high")])
