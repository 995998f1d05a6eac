import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.waiting import TIMEOUT, wait_until

TOUR = (sys.executable, "-m", "tests.tour")
ROOT = Path(__file__).parents[1]


@pytest.mark.control_plane
def test_the_tour_tells_the_whole_story():
    installed = os.environ | {"MAKEFLAGS": f"READY= BIN={Path(sys.executable).parent}", "MAKELEVEL": "0"}
    done = subprocess.run("make tour", shell=True, cwd=ROOT, env=installed, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, ""), done.stdout
    story = (
        "which has no linux/amd64 build",
        "attempt 1 goes to east",
        "now requires kubernetes.io/arch in ['arm64']",
        "grows from 0 to",
        "east has 2 amd64 nodes and 3 arm64 nodes",
        "anti-affinity rules",
        "is Complete: 3 pods succeeded",
        "it ran on east, which now has 0 jobs",
        "east is back to 2 amd64 nodes\n",
    )
    assert re.search(".*".join(map(re.escape, story)), done.stdout, re.DOTALL), done.stdout


@pytest.mark.long
@pytest.mark.control_plane
def test_ctrl_c_leaves_nothing_behind():
    with subprocess.Popen(TOUR, cwd=ROOT, stdout=subprocess.PIPE, text=True) as tour:
        try:
            assert any("2. Start Berth" in line for line in tour.stdout)
            wait_until(lambda: any(b"dispatcher" in words for words in children(tour.pid).values()))
            started = children(tour.pid)
            folders = [Path(words[-1].decode()) for words in started.values() if b"berth-guard" in words]
            assert folders and all(folder.exists() for folder in folders)
            tour.send_signal(signal.SIGINT)
            assert tour.wait(TIMEOUT) == 130
        finally:
            tour.kill()
    assert [path for path in (*folders, *started) if path.exists()] == []


def children(pid):
    """Return the words of each child's command, by its folder in /proc."""
    found = {}
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if f"\nPPid:\t{pid}\n" in (folder / "status").read_text():
                found[folder] = (folder / "cmdline").read_bytes().rstrip(b"\0").split(b"\0")
    return found
