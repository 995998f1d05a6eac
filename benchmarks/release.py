"""Runs a measurement on this checkout and on the last release, side by side in one benchmark run.

    with both_versions() as (ours, release):
        ratio = ours.call(decision_rate, dump) / release.call(decision_rate, dump)
        release.berth("plan", "-f", dump).cpu_seconds

The release's source comes from this repository's git history, and uses this environment's dependencies.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from benchmarks.harness import measure

RELEASE = "ba89ab5"
ROOT = Path(__file__).parent.parent

_CALL = """
import json, runpy, sys
print(json.dumps(runpy.run_path(sys.argv[1])[sys.argv[2]](*json.loads(sys.argv[3]))))
"""


@dataclass(frozen=True)
class Version:
    source: Path

    @property
    def env(self):
        """The environment in which `python -m berth` runs this version."""
        return os.environ | {"PYTHONPATH": str(self.source), "OPENBLAS_NUM_THREADS": "1"}

    @property
    def chart(self):
        return self.source.parent / "charts" / "berth"

    def compiled(self):
        subprocess.run([sys.executable, "-m", "compileall", "-q", self.source], check=True)
        return self

    def berth(self, *arguments, **options):
        """Run a command to its end, and return what `measure` does."""
        return measure([sys.executable, "-m", "berth", *arguments], env=self.env, **options)

    def call(self, function, *arguments):
        """Call a function in a new process. Its file may import only what both versions have. Values go as JSON."""
        called = [function.__code__.co_filename, function.__name__, json.dumps(arguments, default=str)]
        done = subprocess.run([sys.executable, "-c", _CALL, *called], env=self.env, stdout=subprocess.PIPE, check=True)
        return json.loads(done.stdout)


OURS = Version(ROOT / "src")


class MissingRelease(Exception):
    """This clone lacks the release's commit."""


def unpack_release(folder):
    """Put the release's source and chart in a folder, and compile the source."""
    archive = shutil.which("git") and subprocess.run(
        ["git", "archive", RELEASE, "src", "charts"], cwd=ROOT, capture_output=True, check=False
    )
    if not archive or archive.returncode:
        raise MissingRelease(f"This needs the commit {RELEASE}. In a shallow clone, run `git fetch --unshallow`.")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return Version(Path(folder, "src")).compiled()


@contextmanager
def both_versions():
    """Yield this checkout and the release."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            release = unpack_release(folder)
        except MissingRelease as missing:
            sys.exit(str(missing))
        yield OURS.compiled(), release
