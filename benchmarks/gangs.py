"""Decides one large gang in process, and compares the scheduler's rate for gangs of 4 with its rate for plain pods.

make bench-gangs                    about 4 minutes
make bench-gangs ARGS=--in-process  only the decisions
"""

import argparse
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from functools import partial
from pathlib import Path

import uvloop

from benchmarks.harness import print_table
from benchmarks.race import extend, race, start_berth, summary, take_turns
from berth.engine import Engine
from berth.model.gangs import GANG, gang_of
from berth.model.node import Node
from berth.model.pod import Pod
from berth.simulator.gangs import decide_gang, gang_state
from tests.support.gangs import RACK, members
from tests.support.objects import anti_affinity, node, pod, term, typed

RACKS = 50
SMALL = {"cpu": "100m", "memory": "500Mi", "schedulerName": "berth"}


def nodes(count):
    return [node(f"node-{i}", cpu=16, memory="64Gi", labels={RACK: f"rack-{i % RACKS}"}) for i in range(count)]


def running(count):
    return [pod(f"old-{i}", nodeName=f"node-{i}", **SMALL) for i in range(count)]


def decisions(count):
    """Yield a title, and the seconds that it takes to decide a gang with a member for every fifth node."""
    size, own = count // 5, {"app": "g"}
    gangs = {
        "anywhere": members("g", size, cpu=8),
        "within one rack": members("g", size, cpu=1, required=RACK),
        "in few racks": members("g", size, cpu=8, preferred=RACK),
        "one on each node": members("g", size, cpu=1, labels=own, affinity=anti_affinity(term(own))),
        "of two kinds": members("g", size - 10, size, cpu=8) + members("g", 10, size, first=size, cpu=12),
        "by preemption": members("g", size, cpu=16, priority=9),
    }
    engine = Engine()
    engine.load(map(typed, (*nodes(count), *running(count))))
    for title, documents in gangs.items():
        pods = list(map(typed, documents))
        started = time.process_time()
        outcome = decide_gang(engine, gang_state(engine, gang_of(pods[0]), pods), preempt=True)
        yield title, time.process_time() - started
        assert len(outcome.decisions) == size, outcome.failure


async def each_gang_is_in_one_rack(_, pods):
    racks = defaultdict(set)
    for member in pods:
        if gang := member["metadata"].get("labels", {}).get(GANG):
            racks[gang].add(int(member["spec"]["nodeName"].removeprefix("node-")) % RACKS)
    assert all(len(used) == 1 for used in racks.values())


async def rates(count, backlog, runs):
    backlogs = {
        "plain pods": [pod(f"new-{i}", **SMALL) for i in range(backlog)],
        "gangs of 4 within a rack": [
            p for i in range(backlog // 4) for p in members(f"g{i}", 4, required=RACK, **SMALL)
        ],
    }
    contenders = {}
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        await extend(folder / "nothing", folder / "nodes", Node, nodes(count))
        for title, pods in backlogs.items():
            await extend(folder / "nodes", folder / title, Pod, running(count) + pods)
            contenders[title] = partial(race, folder / title, start_berth, len(pods), 0, each_gang_is_in_one_rack)
        return await take_turns("gangs", contenders, runs)


def main(options):
    times = dict(decisions(options.nodes))
    rows = [(title, round(seconds * 1000)) for title, seconds in times.items()]
    print_table(f"One gang of {options.nodes // 5:,} on {options.nodes:,} nodes", ("gang", "processor ms"), rows)
    met = max(seconds for title, seconds in times.items() if title != "by preemption") < 1
    if not options.in_process:
        results = uvloop.run(rates(options.nodes, options.backlog, options.runs))
        speeds = {title: [run.pods_per_second for run in runs] for title, runs in results.items()}
        costs = {title: [run.cpu_milliseconds_per_pod for run in runs] for title, runs in results.items()}
        plain, gangs = map(statistics.median, speeds.values())
        rows = [
            (title, summary(runs), statistics.median(runs) / plain, statistics.median(costs[title]))
            for title, runs in speeds.items()
        ]
        header = "backlog", "pods/s", "ratio (target 0.8)", "processor ms a pod"
        print_table(f"{options.nodes:,} nodes and a backlog of {options.backlog:,} pods", header, rows)
        met &= gangs >= 0.8 * plain
    return 0 if met else "A target was missed."


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--nodes", type=int, default=5000)
    parser.add_argument("--backlog", type=int, default=4000)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--in-process", action="store_true")
    sys.exit(main(parser.parse_args()))
