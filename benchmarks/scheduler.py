"""Compares `berth scheduler` with kube-scheduler and with a bare client that only makes the same writes.

Each run has a fresh API server that starts from the same etcd data. A pod counts once its `Scheduled` event is stored.

make bench-scheduler                                   every row, for about an hour
make bench-scheduler ARGS="plain --against bare"       one row, without kube-scheduler
make bench-scheduler ARGS="mixed --runs 1 --keep DIR"  one run, keeping the etcd data for the next time
"""

import argparse
import math
import statistics
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import uvloop

from benchmarks import preemption
from benchmarks.bare_client import BareClient
from benchmarks.harness import print_table
from benchmarks.race import bare_race, extend, latencies, race, start_berth, start_kube_scheduler, summary, take_turns
from berth.model.admission import PriorityClass
from berth.model.labels import HOSTNAME, ZONE
from berth.model.node import Node
from berth.model.pod import Pod
from berth.model.volumes import PersistentVolume, PersistentVolumeClaim, StorageClass
from tests.support.objects import affinity, anti_affinity, node, pod, spread, term

APPS = 500
ZONES = 3
LATENCY = "latency"
PEER, BARE = "kube-scheduler", "bare"
SHARE_OF_BARE = 0.9
"""A row also meets its target with this share of the bare client's rate, since no scheduler can pass that client."""


def plain(labels):
    return {}


def apart(labels):
    return {"affinity": anti_affinity(term(labels))}


def together(labels):
    return {"affinity": affinity(term(labels, ZONE))}


def rather_apart(labels):
    terms = [{"weight": 1, "podAffinityTerm": term(labels)}]
    return {"affinity": {"podAntiAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": terms}}}


def spread_out(labels):
    return {"topologySpreadConstraints": [spread(labels)]}


def app_pod(name, number, rules=(plain,), apps=1, **spec):
    """Return a pod of one of the apps. Each app follows one of the rules, towards its own pods."""
    labels = {"app": f"app-{number % apps}"}
    rule = rules[number % apps % len(rules)]
    return pod(
        name, labels=labels, **{"cpu": "100m", "memory": "500Mi", "schedulerName": "berth", **rule(labels), **spec}
    )


def apps(*rules, count=1, occupied=1.0, unschedulable=0):
    """Return a maker of objects. A share of the nodes is `occupied` by a pod, and `unschedulable` pods fit nowhere."""

    def objects(nodes, backlog):
        pods = [app_pod(f"old-{i}", i, rules, count, nodeName=f"node-{i}") for i in range(int(nodes * occupied))]
        pods += [app_pod(f"big-{i}", i, cpu=17 + i % 50) for i in range(unschedulable * nodes)]
        return {Pod: pods + [app_pod(f"new-{i}", i, rules, count) for i in range(backlog)]}

    return objects


def with_volumes(*, bound):
    """Return a maker of pods with a claim each: `bound` to a zonal volume, or waiting among free local volumes."""

    def objects(nodes, backlog):
        common = {"storageClassName": "disks", "accessModes": ["ReadWriteOnce"]}
        volumes, claims, pods = [], [], []
        for i in range(backlog):
            name = f"new-{i}"
            key, value = (ZONE, f"zone-{i % nodes % ZONES}") if bound else (HOSTNAME, f"node-{i % nodes}")
            place = {"nodeSelectorTerms": [{"matchExpressions": [{"key": key, "operator": "In", "values": [value]}]}]}
            volume = {**common, "capacity": {"storage": "1Gi"}, "nodeAffinity": {"required": place}}
            claim = {"metadata": {"name": name}, "spec": {**common, "resources": {"requests": {"storage": "1Gi"}}}}
            if bound:
                volume |= {"csi": {"driver": "disks.example.test", "volumeHandle": name}}
                volume |= {"claimRef": {"namespace": "default", "name": name}}
                claim["metadata"]["annotations"] = {"pv.kubernetes.io/bind-completed": "yes"}
                claim["spec"]["volumeName"] = name
            else:
                volume |= {"local": {"path": f"/disks/{name}"}}
            volumes.append({"metadata": {"name": name}, "spec": volume})
            claims.append(claim)
            pods.append(app_pod(name, i, volumes=[{"name": "data", "persistentVolumeClaim": {"claimName": name}}]))
        disks = {"provisioner": "kubernetes.io/no-provisioner", "volumeBindingMode": "WaitForFirstConsumer"}
        classes = [{"metadata": {"name": "disks"}, **disks}]
        return {StorageClass: classes, PersistentVolume: volumes, PersistentVolumeClaim: claims, Pod: pods}

    return objects


def preemptors(nodes, backlog):
    return {PriorityClass: [preemption.PRIORITY_CLASS], Pod: preemption.pods(nodes, backlog)}


@dataclass(frozen=True)
class Workload:
    title: str
    target: float | None
    """The least ratio of Berth's speed to kube-scheduler's. With None, kube-scheduler is not run."""
    objects: Callable[[int, int], dict]
    most_per_node: float = 100
    """The backlog is cut to this many pods for each node."""
    writes: Callable | None = BareClient.bind
    """What the bare client does for one pod."""
    controllers: tuple[str, ...] = ()
    unschedulable_per_node: int = 0
    has_steady_rate: bool = True
    """Whether kube-scheduler binds from the start, so that a run can be cut short. It preempts for all pods first."""


WORKLOADS = {
    "plain": Workload("plain", 1.3, apps(plain)),
    "anti-affinity": Workload("required hostname anti-affinity", 5, apps(apart, occupied=0.2), 0.8),
    "affinity": Workload("required zone affinity", 8, apps(together)),
    "preferred": Workload("preferred hostname anti-affinity", 8, apps(rather_apart)),
    "spread": Workload("hard zone spread", 4, apps(spread_out)),
    "mixed": Workload(f"{APPS} mixed apps", 4, apps(apart, together, rather_apart, spread_out, plain, count=APPS)),
    "crowded": Workload(
        "plain, behind an unschedulable pod for each node", None, apps(plain, unschedulable=1), 100, None, (), 1
    ),
    "bound-volumes": Workload("a bound zonal volume each", 1, with_volumes(bound=True), 1),
    "local-volumes": Workload(
        "a free local volume each",
        None,  # kube-scheduler takes half a minute to finish its first pod, so a short run gives no rate.
        with_volumes(bound=False),
        0.4,
        BareClient.bind_with_volume,
        ("persistentvolume-binder",),
    ),
    "preemption": Workload("preemption on full nodes", 5, preemptors, 0.4, preemption.writes, has_steady_rate=False),
}


async def seed_with(folder, name, objects, nodes):
    """Return the etcd data of the nodes with these objects, and make it unless an earlier run has kept it."""
    documents = [node(f"node-{i}", cpu=16, memory="64Gi", zone=f"zone-{i % ZONES}") for i in range(nodes)]
    seed = folder / "nothing"
    for kind, of_kind in {Node: documents, **objects}.items():
        before, seed = seed, folder / (f"{nodes}-nodes" if kind is Node else f"{nodes}-{name}-{kind.PLURAL}")
        if not seed.exists():
            await extend(before, seed, kind, of_kind)
    return seed


async def rate_row(folder, name, options):
    """Return a workload's row, and whether Berth met its target."""
    workload, nodes = WORKLOADS[name], options.nodes
    backlog = min(options.backlog, int(workload.most_per_node * nodes))
    seed = await seed_with(folder, f"{name}-{backlog}", workload.objects(nodes, backlog), nodes)
    waiting, common = workload.unschedulable_per_node * nodes, {"controllers": workload.controllers}
    contenders = {"Berth": lambda: race(seed, start_berth, backlog, waiting, **common)}
    if workload.writes and BARE in options.against:
        contenders[BARE] = lambda: bare_race(seed, workload.writes, **common)
    if workload.target and PEER in options.against:
        limit = options.seconds if workload.has_steady_rate else math.inf
        contenders[PEER] = lambda: race(seed, start_kube_scheduler, backlog, limit=limit, **common)
    results = await take_turns(name, contenders, options.runs)

    def median(who, field="pods_per_second"):
        return statistics.median(getattr(result, field) for result in results[who]) if results[who] else ""

    ratio, share = (median(who) and median("Berth") / median(who) for who in (PEER, BARE))
    reaches_bare = bool(share) and share >= SHARE_OF_BARE
    met = not ratio or ratio >= workload.target or reaches_bare
    met &= not ratio or median("Berth", "peak_megabytes") <= median(PEER, "peak_megabytes")
    met &= name != "plain" or not share or reaches_bare
    rates = (summary([result.pods_per_second for result in results[who]]) for who in (PEER, "Berth", BARE))
    costs = median("Berth", "cpu_milliseconds_per_pod"), *(median(who, "peak_megabytes") for who in (PEER, "Berth"))
    return [workload.title, backlog, *rates, ratio and f"{ratio:.1f}x", share and f"{share:.0%}", *costs], met


async def latency_table(folder, options):
    seed = await seed_with(folder, LATENCY, apps(plain)(options.nodes, 0), options.nodes)
    documents = [app_pod(f"new-{i}", i) for i in range(int(options.rate * options.seconds))]
    starts = {"Berth": start_berth, PEER: start_kube_scheduler, BARE: None}
    contenders = {
        who: lambda start=start: latencies(seed, start, documents, options.rate)
        for who, start in starts.items()
        if who in ("Berth", *options.against)
    }
    results = await take_turns(LATENCY, contenders, options.runs)
    rows = [(who, *map(summary, zip(*results[who], strict=True))) for who in contenders]
    title = f"From creation to bind, at {options.rate:g} plain pods a second on {options.nodes:,} nodes"
    print_table(title, ("", "median, ms", "99th percentile, ms"), rows)


async def main(options):
    chosen = options.rows or [*WORKLOADS, LATENCY]
    with tempfile.TemporaryDirectory() as temporary:
        folder = options.keep or Path(temporary)
        results = [await rate_row(folder, name, options) for name in chosen if name in WORKLOADS]
        if results:
            header = ["workload", "pods", f"{PEER}, pods/s", "Berth, pods/s", "bare client, pods/s", f"to {PEER}"]
            header += ["of the bare client", "Berth, processor ms a pod", f"{PEER}, MB", "Berth, MB"]
            title = f"{options.nodes:,} nodes: the median and range of {options.runs} runs"
            print_table(title, header, [row for row, _ in results])
        if LATENCY in chosen:
            await latency_table(folder, options)
    missed = [row[0] for row, met in results if not met]
    return f"A target was missed: {'; '.join(missed)}." if missed else 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of: {', '.join(WORKLOADS)}, {LATENCY}")
    parser.add_argument("--nodes", type=int, default=5000)
    parser.add_argument("--backlog", type=int, default=15000)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--against", nargs="*", choices=(PEER, BARE), default=(PEER, BARE), help="who else runs")
    parser.add_argument("--seconds", type=float, default=10, help=f"the length of {PEER}'s runs, and of latency runs")
    parser.add_argument("--rate", type=float, default=100, help="pods created a second, in the latency row")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the etcd data here, and use what is here")
    arguments = parser.parse_args()
    if unknown := set(arguments.rows).difference(WORKLOADS, [LATENCY]):
        parser.error(f"no such row: {min(unknown)}")
    sys.exit(uvloop.run(main(arguments)))
