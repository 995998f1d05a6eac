"""Plans clusters of many hard shapes at two sizes. Eight times the work may cost ten times the time and memory.

make bench-growth                                   every shape
make bench-growth ARGS="preempt drain --nodes 100"  some of them, at 100 and 800 nodes
"""

import argparse
import json
import multiprocessing
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import MEBIBYTE, measure, print_table
from benchmarks.release import OURS
from benchmarks.shapes import SHAPES

GROWTH = 8
MOST = 10

# A small plan is carried out again with other seeds, and a large one is not. That would hide up to 16 times the growth.
WITH_ONE_SEED = """
import importlib, runpy
plan = importlib.import_module("berth.whatif.plan")
assert plan.DECISIONS_FOR_OTHER_SEEDS
plan.DECISIONS_FOR_OTHER_SEEDS = 0
runpy.run_module("berth", run_name="__main__")
"""


def write(shape, nodes, folder):
    """Write a shape's files, and return the arguments of `berth plan`."""
    case = SHAPES[shape](nodes)
    arguments = ["plan", "--offline", *case.flags]
    for name, flag, document in (
        ("cluster", "-f", case.cluster and {"apiVersion": "v1", "kind": "List", "items": case.cluster}),
        ("change", "-f", case.change and {"apiVersion": "v1", "kind": "List", "items": case.change}),
        ("groups", "--nodegroups", case.node_groups and {"node_groups": case.node_groups}),
    ):
        if document:
            path = folder / f"{name}.json"
            path.write_text(json.dumps(document))
            arguments += [flag, path]
    return arguments, case.status


def plan(shape, nodes):
    # Another process writes the files, because a child's peak memory is counted from its parent's size.
    with tempfile.TemporaryDirectory() as folder, multiprocessing.Pool(1) as pool:
        arguments, status = pool.apply(write, (shape, nodes, Path(folder)))
        run = measure([sys.executable, "-c", WITH_ONE_SEED, *arguments], env=OURS.env, stderr=subprocess.DEVNULL)
    assert run.status == status, f"{shape} on {nodes} nodes exited with {run.status}, not {status}"
    return run.cpu_seconds, run.peak_rss / MEBIBYTE


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shapes", nargs="*", metavar="SHAPE", help=f"any of: {', '.join(SHAPES)}")
    parser.add_argument("--nodes", type=int, default=300, help="the smaller size")
    options = parser.parse_args()
    if unknown := set(options.shapes).difference(SHAPES):
        parser.error(f"no such shape: {min(unknown)}")
    sizes, rows = (options.nodes, options.nodes * GROWTH), []
    for shape in options.shapes or SHAPES:
        (seconds, memory), (more_seconds, more_memory) = (plan(shape, nodes) for nodes in sizes)
        rows.append((shape, seconds, more_seconds, more_seconds / seconds, memory, more_memory, more_memory / memory))
        print(f"{shape}: {seconds:.1f} s and {more_seconds:.1f} s", file=sys.stderr, flush=True)
    columns = (name for unit in ("s", "MiB") for name in (*(f"{nodes:,} nodes, {unit}" for nodes in sizes), "ratio"))
    print_table("berth plan: processor time and peak memory", ("shape", *columns), rows)
    missed = [row[0] for row in rows if max(row[3], row[6]) > MOST]
    return f"These grow more than {MOST} times: {', '.join(missed)}" if missed else 0


if __name__ == "__main__":
    sys.exit(main())
