"""What users install works from a new environment, with no checkout in sight."""

import importlib.metadata
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from berth.sandbox.binaries import program

ROOT = Path(__file__).parents[1]
NEEDS_CEL = ("plan", "-f", ROOT / "examples/devices/cluster.yaml", "-f", ROOT / "examples/devices/finetune.yaml")
HAS_CEL = "with memory over 40Gi, gpu-a has 4"


def run(*command, **options):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, **options)
    assert done.returncode in (0, 1) and "Traceback" not in done.stderr, done.stderr
    return done


def pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *map(str, arguments)], check=True)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A repository of just what the Dockerfile copies, which shows that to be enough."""
    folder = tmp_path_factory.mktemp("source")
    allowed = (ROOT / ".dockerignore").read_text().split()
    for names in re.findall(r"^COPY (?!--)(.+) \S+$", (ROOT / "Dockerfile").read_text(), re.MULTILINE):
        for name in names.split():
            assert f"!{name}" in allowed
            (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, folder / name)
    shutil.copy(ROOT / ".gitignore", folder)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for step in (["init"], ["add", "."], ["commit", "--message=Source"]):
        subprocess.run([*git, *step], cwd=folder, check=True, capture_output=True)
    return folder


def link_dependencies(distribution, site, extra=""):
    """Give the environment what the distribution declares, and no more, without downloading it."""
    for requirement in map(Requirement, distribution.requires or ()):
        if not requirement.marker or requirement.marker.evaluate({"extra": extra}):
            found = importlib.metadata.distribution(requirement.name)
            for name in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
                if not (site / name).exists():
                    (site / name).symlink_to(found.locate_file(name))
            link_dependencies(found, site)


@pytest.mark.parametrize("resolve", [False, pytest.param(True, marks=pytest.mark.long)], ids=["linked", "resolved"])
@pytest.mark.parametrize("form", ["wheel", "git"])
@pytest.mark.control_plane
def test_an_installed_berth_plans_and_explains(source, tmp_path, form, resolve):
    environment = tmp_path / "environment"
    venv.create(environment, symlinks=True)
    package = f"git+{source.as_uri()}"
    if form == "wheel":
        pip("wheel", "--no-deps", "--wheel-dir", tmp_path, source)
        (package,) = tmp_path.glob("*.whl")
    pip("--python", environment / "bin/python", "install", "--no-compile", *([] if resolve else ["--no-deps"]), package)
    site = Path(sysconfig.get_path("purelib", vars={"base": environment}))
    (installed,) = importlib.metadata.distributions(name="kube-berth", path=[str(site)])
    if not resolve:
        link_dependencies(installed, site)

    def files(package):
        return {path.relative_to(package) for path in package.rglob("*.*") if path.suffix != ".pyc"}

    assert files(site / "berth") == files(source / "src/berth")

    shutil.copytree(ROOT / "examples/demo", tmp_path / "demo")
    outside = {"cwd": tmp_path / "demo", "env": {"PATH": str(environment / "bin"), "HOME": os.environ["HOME"]}}
    inputs = ["-f", "cluster.yaml", "-f", "shop.yaml", "-o"]
    kubectl = program("kubectl")
    assert "<style" in run(environment / "bin/berth", "plan", *inputs, "html", **outside).stdout
    explained = json.loads(run(kubectl, "berth", "explain", *inputs, "json", **outside).stdout)
    assert any(pod["node"] for pod in explained["pods"])
    assert run(kubectl, "berth", "plan", "--help", **outside).stdout.startswith("Usage: kubectl berth plan ")

    if form == "wheel" and not resolve:
        without = subprocess.run([environment / "bin/berth", *NEEDS_CEL], capture_output=True, text=True, **outside)
        assert without.returncode == 3 and "kube-berth[devices]" in without.stdout
        for extra in ("aws", "devices", "sandbox"):
            link_dependencies(installed, site, extra)
        assert HAS_CEL in run(environment / "bin/berth", *NEEDS_CEL, **outside).stdout
        assert run(environment / "bin/python", "-c", "import berth.autoscaler.aws, rattler", **outside).returncode == 0


@pytest.mark.long
def test_the_manuals_commands_install_berth_and_its_extras(source, tmp_path):
    script = (
        "python3 -m venv ~/berth-env && . ~/berth-env/bin/activate",
        "pip install .",
        "berth --version",
        "pip install '.[devices]'",
        "pip install '.[sandbox]'",
        "python -c 'import rattler'",
    )
    path = f"{Path(sys.executable).resolve().parent}{os.pathsep}{os.defpath}"
    options = {"cwd": source, "env": os.environ | {"HOME": str(tmp_path), "PATH": path}}
    done = run("bash", "-e", "-c", "\n".join(script), **options)
    assert done.returncode == 0, done.stderr
    assert HAS_CEL in run(tmp_path / "berth-env/bin/berth", *NEEDS_CEL, cwd=tmp_path).stdout


def make_image(folder, tools, *arguments):
    """Run `make image` with only these stand-in tools on the PATH. Each exits with its given status."""
    for name, status in tools.items():
        (folder / name).write_text(f'#!/bin/sh\n[ "$1" = build ] && echo "built by {name}: $*"\nexit {status}\n')
        (folder / name).chmod(0o755)
    command = [shutil.which("make"), "--silent", "image", *arguments]
    return subprocess.run(command, cwd=ROOT, env={"PATH": str(folder)}, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("tools", "want"),
    [
        ({"docker": 0, "buildah": 0}, "docker"),
        ({"docker": 1, "podman": 0}, "podman"),
        ({"docker": 1, "buildah": 0}, "buildah"),
    ],
)
def test_make_image_uses_the_first_tool_that_works(tmp_path, tools, want):
    done = make_image(tmp_path, tools, "BASE=localhost/base:1")
    assert done.stdout == f"built by {want}: build --build-arg BASE=localhost/base:1 --tag localhost/berth:dev .\n"


@pytest.mark.parametrize(
    ("tools", "arguments", "message"),
    [
        ({"docker": 1}, ["BASE=localhost/base:1"], "none of docker, podman and buildah works"),
        ({"docker": 0}, [], "name a base image"),
    ],
)
def test_make_image_says_what_is_missing(tmp_path, tools, arguments, message):
    done = make_image(tmp_path, tools, *arguments)
    assert (done.returncode, done.stdout) == (2, "") and message in done.stderr
