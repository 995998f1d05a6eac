"""What the benchmarks share: filling a cluster, measuring a process, and printing results. Needs Linux."""

import os
import platform
import re
import subprocess
import time
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from tests.support.api import Api

MEBIBYTE = 1 << 20


def bulk_create(plane, documents):
    """Create objects as fast as the API server takes them, in no particular order."""
    with closing(Api(plane)) as api:
        api.create_all(documents, workers=16)


def peak_rss(pid):
    """Return the most memory that a running process has held, in bytes."""
    return _kibibytes(f"/proc/{pid}/status", "VmHWM")


def rss(pid):
    """Return the memory that a running process holds now, in bytes."""
    return _kibibytes(f"/proc/{pid}/status", "VmRSS")


def cpu_seconds(pid):
    """Return the processor time that a running process has used."""
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


@dataclass(frozen=True)
class Measured:
    status: int
    seconds: float
    cpu_seconds: float
    peak_rss: int
    """In bytes. Linux counts from the caller's size at the start, so free large inputs first."""


def measure(command, **options):
    """Run a command to its end. `options` are Popen's; output is dropped unless they say otherwise."""
    started = time.perf_counter()
    process = subprocess.Popen([*map(str, command)], **{"stdout": subprocess.DEVNULL, **options})
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    seconds = time.perf_counter() - started
    return Measured(process.returncode, seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024)


def hardware():
    model = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    memory = _kibibytes("/proc/meminfo", "MemTotal") / (1 << 30)
    processor = model[1] if model else platform.machine()
    return f"{len(os.sched_getaffinity(0))} cores of {processor}, {memory:.0f} GiB, Python {platform.python_version()}"


def print_table(title, header, rows):
    """Print a Markdown table, and the hardware that it was measured on."""
    cells = [[_cell(value) for value in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    print(f"\n{title}\n")
    for row in cells:
        print("| " + " | ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) + " |")
    print(f"\nMeasured on {hardware()}.", flush=True)


def _cell(value):
    if isinstance(value, bool) or not isinstance(value, int | float):
        return str(value)
    return f"{value:,.0f}" if isinstance(value, int) or abs(value) >= 100 else f"{value:.3g}"


def _kibibytes(path, field):
    return int(re.search(rf"^{field}:\s+(\d+) kB", Path(path).read_text(), re.MULTILINE)[1]) * 1024
