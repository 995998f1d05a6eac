"""Fixtures for every test, and an environment that holds nothing of the developer's."""

import asyncio
import contextlib
import gc
import itertools
import os
import tempfile
from pathlib import Path

import pytest

from berth.kube.client import Client
from berth.kube.kubeconfig import find_cluster
from berth.sandbox.binaries import cache_folder
from berth.sandbox.control_plane import ControlPlane
from tests.support.api import Api
from tests.support.processes import Processes
from tests.support.proxy import Proxy

_FOREIGN_PREFIXES = ("AWS_", "BERTH_", "DOCKER_", "HELM_", "KUBERNETES_", "REGISTRY_", "CONTAINERS_", "BOTO_")
_FOREIGN = ("KUBECONFIG", "KUBERC", "XDG_CONFIG_HOME", "XDG_DATA_HOME", "XDG_RUNTIME_DIR", "FORCE_COLOR", "COLUMNS")
_LONGEST = (
    "dispatcher",
    "chart/test_release.py",
    "release/test_upgrade.py",
    "differential/test_differential.py",
    "test_tour.py",
)
_CONTROL_PLANE_FIXTURES = {"plane", "three_clusters", "moto", "browser"}
"""A test that uses one of these gets the marker `control_plane`. Any other that needs it sets it itself."""
_namespaces = itertools.count(1)


def pytest_configure(config):
    """Give the whole run, subprocesses included, an empty home and no credentials."""
    patch = pytest.MonkeyPatch()
    home = tempfile.TemporaryDirectory(prefix="berth-home-")
    config.add_cleanup(home.cleanup)
    config.add_cleanup(patch.undo)
    patch.setenv("XDG_CACHE_HOME", str(cache_folder().parents[1]))
    for name in list(os.environ):
        if name in _FOREIGN or name.startswith(_FOREIGN_PREFIXES):
            patch.delenv(name)
    patch.setenv("HOME", home.name)
    patch.setenv("BOTO_CONFIG", str(Path(home.name, ".boto")))
    patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    patch.setenv("GOGC", "400")  # The control plane then takes about a fifth less processor time, and more memory.
    # Proxy variables stay, since installing the control plane may need them.
    for name in ("no_proxy", "NO_PROXY"):
        patch.setenv(name, ",".join(filter(None, ("127.0.0.1", "localhost", os.environ.get(name)))))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Give tests that share control planes to one worker, and start the longest first so that none runs on alone."""

    def group(item):
        path = item.path.relative_to(Path(__file__).parent)
        return "dispatcher" if path.parts[0] == "dispatcher" else path.as_posix()

    for item in items:
        item.add_marker(pytest.mark.xdist_group(group(item)))
        if _CONTROL_PLANE_FIXTURES.intersection(item.fixturenames):
            item.add_marker(pytest.mark.control_plane)
    items.sort(key=lambda item: group(item) not in _LONGEST)


def pytest_collection_finish():
    """Keep the garbage collector from walking the imported modules and the collected tests again and again."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """Show the logs of a failed test's processes."""
    report = yield
    if report.failed:
        for value in getattr(item, "funcargs", {}).values():
            for process in value.started if isinstance(value, Processes) else ():
                if process.child.log.exists():
                    title = f"{process.child.name} (pid {process.pid}, exit status {process.child.poll()})"
                    report.sections.append((title, process.child.tail(60)))
    return report


@pytest.fixture(scope="module")
def plane(request):
    """A control plane for the whole file. The file may set CONTROLLERS and API_SERVER_FLAGS."""
    controllers = getattr(request.module, "CONTROLLERS", ())
    with ControlPlane(controllers=controllers, api_server_flags=getattr(request.module, "API_SERVER_FLAGS", ())) as one:
        yield one


@pytest.fixture(scope="module")
def api(plane):
    """An administrator's client for `plane`."""
    with contextlib.closing(Api(plane)) as client:
        yield client


@pytest.fixture(scope="module")
def kubelet(plane):
    """Keeps every Node of `plane` Ready, and runs its pods. docs/sandbox.md lists the annotations that steer it."""
    from tests.support.kubelet import KubeletThread

    with KubeletThread(plane) as thread:
        yield thread


@pytest.fixture
def namespace(api):
    """The name of a new namespace."""
    return api.ensure_namespace(f"test-{next(_namespaces)}")


@pytest.fixture
def processes():
    """Starts `berth` and other programs, and kills them after the test."""
    with Processes() as started:
        yield started


@pytest.fixture(scope="module")
def module_processes():
    """`processes`, for programs that serve a whole file."""
    with Processes() as started:
        yield started


@pytest.fixture
def proxy(plane):
    """A link to `plane` that can be broken. `proxy.kubeconfig(plane)` goes through it."""
    with Proxy(plane.port) as link:
        yield link


@pytest.fixture
async def client(plane):
    """Berth's own client for `plane`."""
    async with Client(find_cluster(plane.kubeconfig)) as connected:
        yield connected


@pytest.fixture
async def background():
    """Starts coroutines that are cancelled after the test."""
    tasks = []

    def start(work):
        tasks.append(asyncio.create_task(work))
        return tasks[-1]

    yield start
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
