"""Consolidates seeded half-empty clusters, beside the lower bound and a prefix search like Karpenter's."""

import argparse
import gc
import json
import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import berth
from benchmarks.half_empty import MIXES, half_empty
from benchmarks.harness import print_table
from berth.model.pod import is_daemon_or_static
from berth.whatif.consolidation.replay import Proof, Replay

LARGEST_GAP = {"simple": 0.05, "full": 0.08}
MOST_SECONDS, MOST_MEBIBYTES = 120, 1024
MOST_NODES_COMPARED = 2000
"""Up to this size, the prefix search is run too, and each plan is replayed by `plan --drain`."""


def prefix_search(simulation):
    """Return the nodes that Karpenter's search removes, given the same test of a plan that `consolidate` has.

    It sorts the nodes by how many pods they would disrupt, and halves its way to the longest prefix that can go.
    Karpenter looks at 100 nodes at a time and repeats. This looks at all of them at once.
    """
    engine, replay = simulation.engine, Replay(simulation)
    with replay.undisturbed():
        pods = {
            node.name: sum(not is_daemon_or_static(pod) for pod in engine.pods_on(node.name)) for node in engine.nodes()
        }
    order = sorted(pods, key=lambda name: (pods[name], name))
    low, high = 0, len(order) - 1
    while low < high:
        prefix = order[: (low + high + 1) // 2]
        if isinstance(replay.test([engine.node(name) for name in prefix], (), sum(map(pods.get, prefix))), Proof):
            low = len(prefix)
        else:
            high = len(prefix) - 1
    return order[:low]


def measure(path, *, with_replay):
    gc.disable()  # As the command does.
    simulation = berth.load(path, offline=True)
    started = time.process_time()
    result = berth.consolidate(simulation)
    seconds, peak = time.process_time() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    assert result.fits, "the plan does not hold"
    if with_replay:
        replayed = berth.plan(simulation, drain=result.remove)
        assert replayed.fits and not replayed.node_groups, "the plan does not hold when it is replayed"
    return len(result.kept), result.lower_bound, len(result.moves), seconds, peak


def left_by_prefix_search(path):
    gc.disable()
    simulation = berth.load(path, offline=True)
    return len(simulation.engine.nodes()) - len(prefix_search(simulation))


def write_cluster(folder, row):
    path = Path(folder, "{}-{}-{}.json".format(*row))
    with path.open("w") as file:
        file.writelines(f"{json.dumps(document)}\n" for document in half_empty(*row))
    return path


def run_all(rows, jobs):
    """Yield each row with its measures and its baseline. Every run has a process of its own, the longest first."""
    spawn, started = multiprocessing.get_context("spawn"), {}
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(jobs, spawn, max_tasks_per_child=1) as pool:
        for row in sorted(rows, reverse=True):
            path, is_compared = write_cluster(folder, row), row[0] <= MOST_NODES_COMPARED
            measured = pool.submit(measure, path, with_replay=is_compared)
            started[row] = measured, pool.submit(left_by_prefix_search, path) if is_compared else None
        for row in rows:
            measured, baseline = started[row]
            yield row, measured.result(), baseline and baseline.result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", nargs="+", type=int, default=[100, 500, 2000, 5000])
    parser.add_argument("--mix", nargs="+", choices=MIXES, help="by default both, and above 2,000 nodes only `full`")
    parser.add_argument("--seeds", nargs="+", type=int, default=[1])
    parser.add_argument("--jobs", type=int, default=2, help="how many processes run at once")
    options, table, met = parser.parse_args(), [], True
    rows = [
        (nodes, mix, seed)
        for nodes in options.nodes
        for mix in options.mix or (MIXES if nodes <= MOST_NODES_COMPARED else ["full"])
        for seed in options.seeds
    ]
    for (nodes, mix, seed), (kept, bound, moves, seconds, peak), baseline in run_all(rows, options.jobs):
        gap = kept / bound - 1
        table.append((nodes, mix, seed, kept, bound, f"{gap:.1%}", baseline or "", moves, seconds, peak))
        met &= gap <= LARGEST_GAP[mix] and kept <= (baseline or kept)
        met &= seconds < MOST_SECONDS and peak < MOST_MEBIBYTES
    header = "nodes", "rules", "seed", "stay", "bound", "gap", "prefix search", "moves", "cpu s", "peak MiB"
    print_table("berth consolidate", header, table)
    return 0 if met else "A target was missed."


if __name__ == "__main__":
    sys.exit(main())
