"""Simulates the outage of one zone in three, on 5,000 nodes that hold 150,000 pods, beside the last release."""

import sys
import tempfile
from pathlib import Path

from benchmarks.harness import print_table
from benchmarks.in_process import outage
from benchmarks.large_cluster import ZONES, write_dump
from benchmarks.release import both_versions
from berth.model.labels import ZONE

LOST = f"{ZONE}={ZONES[0]}"
MOST = 1.2


def main():
    with tempfile.TemporaryDirectory() as folder, both_versions() as versions:
        dump = Path(folder, "cluster.json")
        write_dump(dump, pending=0)
        (seconds, *counts), (release_seconds, *release_counts) = (
            version.call(outage, dump, LOST) for version in versions
        )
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
    ]
    print_table("berth plan --lose", ("measure", "this checkout", "release", "ratio", "target"), rows)
    return 0 if seconds <= MOST * release_seconds else "A target was missed."


if __name__ == "__main__":
    sys.exit(main())
