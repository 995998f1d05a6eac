"""Runs every command that the manual shows in a `sh` or `console` block, and compares any output with the page's.

Each page's commands run in order, in a folder of their own. The kubeconfig's cluster is a sandbox that holds the demo
cluster, and the context `WORKER` is a second API server. A command that needs a file or an object of the reader's gets
it from reader.py. The only commands that do not run here are those in the two tables below.
"""

import ast
import json
import os
import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest
import yaml

from berth.sandbox.binaries import program
from tests.docs import reader
from tests.docs.pages import PAGES, ROOT, code_blocks, command_blocks, commands, read
from tests.docs.terminal import Terminal
from tests.support.processes import free_port
from tests.support.registry import Registry

SANDBOX = "berth sandbox --snapshot prod.json --stock-scheduler"
RUN_BY = {
    SANDBOX: "docs/test_commands.py::kubeconfig",
    "berth sandbox --nodes 4 --zone east,west": (
        "sandbox/test_command.py::test_workloads_run_finish_and_go_and_ctrl_c_leaves_nothing"
    ),
    "make tour": "test_tour.py::test_the_tour_tells_the_whole_story",
    **dict.fromkeys(
        (
            "python3 -m venv ~/berth-env && . ~/berth-env/bin/activate",
            "pip install .",
            "pip install '.[devices]'",
            "pip install '.[sandbox]'",
        ),
        "test_distribution.py::test_the_manuals_commands_install_berth_and_its_extras",
    ),
}
"""The commands that another test runs, word for word."""

NOT_RUN = {
    "make test": "It runs this test.",
    "make (differential|differential-versions|differential-changes|soak)( .*)?": "They take from minutes to an hour.",
    r"\.venv/bin/python -m tests\.(differential|changes|soak) .*": "They are those long runs, for chosen seeds.",
    "make (image|image-check) .*": "They need a container builder and a base image.",
    "docker buildx build .*": "It needs Docker, and pushes to a registry.",
}
"""Patterns of the commands that no test can run, and why. Each command gets a dry run, or at least is parsed."""

RUNS_HERE = r"(berth (?!sandbox)|kubectl |helm |echo |grep |make demo$).*"
"""What each step of any other command must look like. Anything else might not end, or might leave this machine."""

SHOWN = sorted({command.text for page in PAGES for command in commands(page)})
_IN_ORDER = [*(page for page in PAGES if page not in reader.PREPARATIONS), *reader.PREPARATIONS]


def cannot_run(text):
    return any(re.fullmatch(pattern, text) for pattern in NOT_RUN)


def runs_here(command):
    steps = re.split(r" \|\|? | && |; ", command.text)
    return all(re.fullmatch(RUNS_HERE, step) for step in steps)


@pytest.fixture(scope="module")
def kubeconfig(tmp_path_factory, module_processes, plane):
    folder = tmp_path_factory.mktemp("sandbox")
    (folder / "prod.json").write_text(reader.demo_cluster())
    sandbox = module_processes.berth(*SANDBOX.split()[1:], cwd=folder).wait_for_log("Ctrl-C stops")
    config = yaml.safe_load(Path(re.search("export KUBECONFIG=(.*)", sandbox.log)[1]).read_text())
    worker = yaml.safe_load(plane.kubeconfig.read_text())
    worker["contexts"][0]["context"] = {"cluster": "WORKER", "user": "WORKER"}
    for section in ("clusters", "users", "contexts"):
        config[section].append(worker[section][0] | {"name": "WORKER"})
    (folder / "kubeconfig").write_text(json.dumps(config))
    (folder / "kubeconfig").chmod(0o600)
    return folder / "kubeconfig"


@pytest.fixture(scope="module")
def registries_conf(tmp_path_factory):
    """A file that sends every image of the manual to a registry on loopback."""
    path = tmp_path_factory.mktemp("registry") / "registries.conf"
    with Registry() as registry:
        for name, architectures in reader.IMAGES.items():
            registry.push(f"{name}:1.8", *architectures)
        entry = '[[registry]]\nprefix = "{}"\nlocation = "{}"\ninsecure = true\n'
        hosts = ("registry.example", "images.invalid", "docker.io")
        path.write_text("".join(entry.format(host, registry.host) for host in hosts))
        yield path


@pytest.fixture
def terminal(tmp_path, monkeypatch, processes, plane, kubeconfig, registries_conf):
    reader.write_files(tmp_path, plane.kubeconfig.read_text())
    programs = (Path(sys.executable).parent, program("kubectl").parent, program("helm").parent, os.environ["PATH"])
    environment = {
        "PATH": os.pathsep.join(map(str, programs)),
        "KUBECONFIG": kubeconfig,
        "REGISTRIES_CONF": registries_conf,
        "MAKEFLAGS": f"--no-print-directory READY= BIN={programs[0]}",
        # Nothing listens here. The autoscaler's own tests give it a cloud.
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{free_port()}",
        **dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_DEFAULT_REGION"), "test"),
    }
    for name, value in environment.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.chdir(tmp_path)
    return Terminal(processes)


def test_every_command_is_run_here_or_is_in_a_table():
    others = {command.text for page in PAGES for command in commands(page) if not runs_here(command)}
    assert sorted(text for text in others if text not in RUN_BY and not cannot_run(text)) == []


def test_the_python_example(terminal, capsys):
    [example] = (body for language, body in code_blocks(read("docs/results.md")) if language == "python")
    exec(example, {})
    assert capsys.readouterr().out == "False\nlower the cpu request of container model from 2500m to 2320m\n"


def test_make_demo_fits(terminal):
    assert "All 16 pods fit." in terminal.must("make demo").splitlines()[-1]


@pytest.mark.parametrize("page", [page for page in _IN_ORDER if any(map(runs_here, commands(page)))])
def test_a_pages_commands_work_and_print_what_it_shows(terminal, page):
    for text in reader.PREPARATIONS.get(page, ()):
        terminal.must(text)
    for block in command_blocks(read(page)):
        for command in filter(runs_here, block):
            status, printed = terminal.run(command.text)
            # Berth's 1 is an answer, such as "does not fit". So is the 3 of `unknown`, if the page shows it.
            answers = {0, 1, 3} if "unknown" in command.output else {0, 1}
            is_answer = re.search(r"(^|\| )(kubectl )?berth [^|;&]*$", command.text) and status in answers
            assert status == 0 or is_answer, f"$ {command.text}\n{printed}"
            assert command.matches(printed) and "Traceback" not in printed, f"$ {command.text}\n{printed}"
        terminal.stop()


@pytest.mark.parametrize(("text", "test"), RUN_BY.items(), ids=list(RUN_BY))
def test_the_named_test_has_that_very_command(text, test):
    file, name = test.split("::")
    module = ast.parse((ROOT / "tests" / file).read_text())
    [function] = (node for node in module.body if getattr(node, "name", "") == name)
    used = {node.id for node in ast.walk(function) if isinstance(node, ast.Name)}
    constants = [node for node in module.body if isinstance(node, ast.Assign) and ast.unparse(node.targets) in used]
    assert text in {getattr(node, "value", None) for tree in (function, *constants) for node in ast.walk(tree)}


@pytest.mark.parametrize("text", [text for text in SHOWN if cannot_run(text)])
def test_a_command_that_cannot_run_has_a_dry_run(text, processes, monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    name, *arguments = shlex.split(text)
    if name == "make":
        Terminal(processes).must(f"{text} --dry-run BUILDER=docker")
    elif name.endswith("python"):
        monkeypatch.setattr(sys, "argv", ["python", *arguments[2:], "--help"])
        with pytest.raises(SystemExit, match="0"):
            runpy.run_module(arguments[1], run_name="__main__")
        flags = {word for word in arguments if word.startswith("--")}
        assert flags <= set(re.findall(r"--[\w-]+", capsys.readouterr().out))
    else:
        Terminal(processes).must(f"bash -n -c {shlex.quote(text)}")


def test_the_tables_hold_only_commands_that_are_shown_without_output():
    assert set(RUN_BY) <= set(SHOWN)
    assert [pattern for pattern in NOT_RUN if not any(re.fullmatch(pattern, text) for text in SHOWN)] == []
    assert [command for page in PAGES for command in commands(page) if command.output and not runs_here(command)] == []
