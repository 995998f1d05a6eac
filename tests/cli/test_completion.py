"""Completion, which must find the commands although they are loaded lazily."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.objects import node
from tests.support.processes import run_berth
from tests.whatif.on_call import forty_pending
from tests.whatif.questions import served, write

TAB = """
eval "$(berth --show-completion)"
COMP_WORDS=("$@") COMP_CWORD=$(($# - 1))
_berth_completion berth
echo "${COMPREPLY[@]}"
"""
CASES = {
    "berth d": "dispatcher doctor",
    "berth patcher un": "uninstall",
    "berth doctor --ga": "--gated-for",
    "berth autoscaler --cloud-provider s": "sandbox",
}


def offered(*words):
    """Return what bash offers for the last word, and anything that is printed on the way."""
    env = {**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    return subprocess.check_output(
        ["bash", "-c", TAB, "bash", *words], env=env, text=True, stderr=subprocess.STDOUT
    ).strip()


@pytest.mark.parametrize(("typed", "want"), CASES.items())
def test_bash(typed, want):
    assert offered(*typed.split()) == want


@pytest.mark.parametrize(
    ("typed", "want"),
    [
        ("plan --drain w", "worker-a worker-b worker-c"),
        ("explain -n s", "shop"),
        ("explain -n data deploy/", "deploy/etl deploy/kafka deploy/reports"),
        ("explain dat", "data/etl data/kafka data/reports"),
        ("plan --delete deploy/k", "deploy/kafka"),
        ("capacity deploy c", "cache checkout"),
    ],
)
def test_names_come_from_the_files(tmp_path, typed, want):
    command, *rest = typed.split()
    path = write(tmp_path / "cluster.json", *forty_pending(), served(node("w$(date) *")))
    assert offered("berth", command, "-f", str(path), *rest) == want


def test_a_cluster_that_cannot_be_read_gives_no_names_and_no_message(tmp_path):
    assert offered("berth", "plan", "--kubeconfig", str(tmp_path / "absent"), "--drain", "") == ""


def test_what_zsh_is_told():
    told = run_berth(env={"_BERTH_COMPLETE": "complete_zsh", "_TYPER_COMPLETE_ARGS": "berth arch ung"}).stdout
    assert told.startswith("""_arguments '*: :(("ungate":"Remove Berth""")
