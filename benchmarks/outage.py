"""Simulates the outage of one zone in three, on 5,000 nodes that hold 150,000 pods, beside the last release."""

import gc
import sys
import tempfile
import time
from pathlib import Path

import berth
from benchmarks.harness import print_table
from benchmarks.in_process import outage
from benchmarks.large_cluster import ZONES, write_dump
from benchmarks.release import both_versions
from berth.model.labels import ZONE
from berth.report.html import page
from berth.report.plan import plan_report

LOST = f"{ZONE}={ZONES[0]}"
MOST = 1.2


def draw(dump):
    """Return the seconds that it takes to write the plan as a page, and the page's size."""
    gc.disable()
    simulation = berth.load(dump)
    plan = berth.plan(simulation, lose=[LOST])
    started = time.process_time()
    html = page(plan_report(plan, for_page=True), simulation, plan)
    return time.process_time() - started, len(html) / 1e6


def main():
    with tempfile.TemporaryDirectory() as folder, both_versions() as versions:
        dump = Path(folder, "cluster.json")
        write_dump(dump, pending=0)
        (seconds, *counts), (release_seconds, *release_counts) = (
            version.call(outage, dump, LOST) for version in versions
        )
        drawing, megabytes = draw(dump)
    names = "nodes lost", "pods displaced", "pods left unschedulable"
    rows = [
        *((*row, "", "") for row in zip(names, counts, release_counts, strict=True)),
        (
            "processor seconds to plan, after loading",
            seconds,
            release_seconds,
            seconds / release_seconds,
            f"at most {MOST}",
        ),
        ("processor seconds to write the page", drawing, "", "", ""),
        ("the page, MB", megabytes, "", "", ""),
    ]
    print_table("berth plan --lose", ("measure", "this checkout", "release", "ratio", "target"), rows)
    return 0 if seconds <= MOST * release_seconds else "A target was missed."


if __name__ == "__main__":
    sys.exit(main())
