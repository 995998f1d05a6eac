"""One run of one scheduler, or of a bare client, on a fresh API server that starts from saved etcd data."""

import asyncio
import math
import shutil
import statistics
import sys
import time
from collections import defaultdict
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass
from pathlib import Path

from benchmarks.bare_client import BareClient, in_parallel
from benchmarks.harness import cpu_seconds, peak_rss
from berth.kube.client import Client
from berth.kube.informer import Informer
from berth.kube.kubeconfig import find_cluster
from berth.kube.resources import metadata_of, raw
from berth.model.node import Node
from berth.model.pod import Pod
from berth.runtime.events import EVENTS
from berth.sandbox.control_plane import ControlPlane
from tests.scheduler.rules import violations
from tests.support.api import Api
from tests.support.processes import Processes

PATIENCE = 900


@dataclass(frozen=True)
class Result:
    pods_per_second: float
    peak_megabytes: float = 0.0
    cpu_milliseconds_per_pod: float = 0.0
    all_cpu_milliseconds_per_pod: float = 0.0
    """With that of etcd, the API server and this process. It is what sets the rate when they share the cores."""


class SeededPlane(ControlPlane):
    """Starts from a copy of another control plane's etcd data, which is much quicker than creating the objects."""

    def __init__(self, seed: Path, controllers=()):
        super().__init__(controllers=controllers)
        self.seed = seed

    def _start_etcd(self):
        if self.seed.exists():
            shutil.copytree(self.seed, self.folder / "etcd-data")
        super()._start_etcd()

    def save(self, seed: Path):
        self.stop_api_server()
        self.etcd.end()
        shutil.copytree(self.folder / "etcd-data", seed)


async def extend(seed, new_seed, kind, documents):
    with SeededPlane(seed) as plane:
        async with Client(find_cluster(plane.kubeconfig), concurrency=32) as client:
            path = raw(kind).collection("default")
            await in_parallel(documents, lambda document: client.request("POST", path, document), 32)
        plane.save(new_seed)


def start_kube_scheduler(plane, _):
    """Return the process, and what it logs once its caches have synced. It takes its Lease only after that."""
    config = {
        "profiles": [{"schedulerName": "berth"}],
        "clientConnection": {"qps": 5000, "burst": 5000},
        "leaderElection": {"leaderElect": True, "resourceName": "race"},
    }
    return plane.start_scheduler(config), "successfully acquired lease"


def start_berth(plane, processes):
    return processes.part("scheduler", "--kubeconfig", plane.kubeconfig, "--lease-name", "race").child, "caches synced"


@asynccontextmanager
async def watching(client, kind, fields=""):
    informer = Informer(client, kind, fields=fields)
    task = asyncio.create_task(informer.run())
    try:
        await informer.wait_synced()
        yield informer
    finally:
        task.cancel()


@asynccontextmanager
async def cluster(seed, controllers=()):
    """Yield a control plane, a client, and the `Scheduled` events. A pod is done when its event has been stored."""
    with SeededPlane(seed, controllers) as plane:
        async with (
            Client(find_cluster(plane.kubeconfig), concurrency=96) as client,
            watching(client, metadata_of(EVENTS), "reason=Scheduled") as done,
        ):
            yield plane, client, done


@asynccontextmanager
async def scheduler(plane, start):
    """Yield a scheduler's process as soon as its caches have synced, and check afterwards that it kept its Lease."""
    with Processes() as processes, closing(Api(plane)) as api:
        child, synced = start(plane, processes)
        await soon(lambda: synced in child.log.read_text().lower(), child, every=0.01)
        yield child
        lease = api.get("Lease", "race", "kube-system")["spec"]
        assert lease["leaseTransitions"] == 0 and "Lost the Lease" not in child.log.read_text(), "lost its Lease"
        child.end()


async def race(seed, start, backlog, unschedulable=0, check=None, *, controllers=(), limit=math.inf):
    """Time a scheduler until every pod of the backlog is done, or for `limit` seconds, and check its placement."""
    async with cluster(seed, controllers) as (plane, client, done):
        async with scheduler(plane, start) as child:
            started, cpu_before, others = time.perf_counter(), cpu_seconds(child.pid), other_cpu_seconds(plane)
            await soon(lambda: len(done) >= backlog or (len(done) and time.perf_counter() - started > limit), child)
            seconds, cpu, count = time.perf_counter() - started, cpu_seconds(child.pid) - cpu_before, len(done)
            peak, others = peak_rss(child.pid), other_cpu_seconds(plane) - others
        pods = await client.list(raw(Pod))
        placed = [item for item in pods if item["spec"].get("nodeName")]
        if count == backlog:
            assert len(pods) - len(placed) == unschedulable
            broken = violations(await client.list(raw(Node)), placed)
            assert not broken, broken[:10]
            if check:
                await check(client, placed)
    return Result(count / seconds, peak / 1e6, 1000 * cpu / count, 1000 * (cpu + others) / count)


async def bare_race(seed, writes, *, controllers=()):
    """Time a client that decides nothing. `writes(bare, pod, node)` makes the writes for one pod of the backlog."""
    async with cluster(seed, controllers) as (plane, client, done):
        pods = await client.list(Pod, fields="spec.nodeName=")
        pods = [pod for pod in pods if pod.name.startswith("new-")]
        nodes = len(await client.list(metadata_of(Node)))
        async with BareClient(client, has_claims=bool(controllers)) as bare:
            started, cpu_before = time.perf_counter(), other_cpu_seconds(plane)
            await bare.each(pods, lambda pod: writes(bare, pod, f"node-{int(pod.name[4:]) % nodes}"))
            await soon(lambda: len(done) >= len(pods), plane)
            seconds, cpu = time.perf_counter() - started, other_cpu_seconds(plane) - cpu_before
    return Result(len(pods) / seconds, all_cpu_milliseconds_per_pod=1000 * cpu / len(pods))


async def latencies(seed, start, documents, rate):
    """Create pods at a steady rate. Return the median and the 99th percentile of the milliseconds until each is bound.

    With no scheduler to `start`, a bare client binds each pod as soon as it is created.
    """
    sent, waits = {}, []

    def note(old, new):
        if new and not old and new.name in sent:
            waits.append(1000 * (time.perf_counter() - sent[new.name]))

    async with (
        cluster(seed) as (plane, client, done),
        watching(client, Pod, "spec.nodeName!=") as bound,
        scheduler(plane, start) if start else BareClient(client) as contender,
    ):

        async def create(document):
            sent[document["metadata"]["name"]] = time.perf_counter()
            pod = await client.create(Pod, document)
            if not start:
                await contender.bind(pod, "node-0")

        bound.on_change(note)
        started = time.perf_counter()
        async with asyncio.TaskGroup() as group:
            for number, document in enumerate(documents):
                await asyncio.sleep(max(0.0, started + number / rate - time.perf_counter()))
                group.create_task(create(document))
        await soon(lambda: min(len(waits), len(done)) >= len(documents), plane)
    return statistics.median(waits), statistics.quantiles(waits, n=100, method="inclusive")[-1]


async def take_turns(name, contenders, runs):
    """Return each contender's results. They take turns, so that a change in the machine's speed affects all alike."""
    results = defaultdict(list)
    for _ in range(runs):
        for who, run in contenders.items():
            results[who].append(await run())
            print(f"{name}, {who}: {results[who][-1]}", file=sys.stderr, flush=True)
    return results


def summary(values):
    """Return the median and the range."""
    if not values:
        return ""
    form = ",.0f" if min(values) >= 20 else ".1f"
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def other_cpu_seconds(plane):
    return cpu_seconds(plane.etcd.pid) + cpu_seconds(plane.api_server.pid) + time.process_time()


async def soon(condition, running, every=0.02):
    async with asyncio.timeout(PATIENCE):
        while not condition():
            running.check()
            await asyncio.sleep(every)
