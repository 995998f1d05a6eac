import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_the_reference_is_current():
    written = subprocess.check_output([sys.executable, "-m", "tests.reference"], cwd=ROOT, text=True)
    assert (ROOT / "docs/reference.md").read_text() == written, "run `make reference`"
