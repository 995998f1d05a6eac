import contextlib

import pytest

from tests.dispatcher.clusters import World


@pytest.fixture(scope="package")
def _three_clusters():
    with contextlib.ExitStack() as stack:
        yield World(stack)


@pytest.fixture
def world(_three_clusters):
    """A manager and two workers, with no nodes, no jobs and no dispatcher."""
    yield _three_clusters
    _three_clusters.clear()


@pytest.fixture(scope="module")
def api(_three_clusters):
    yield _three_clusters.manager
    _three_clusters.clear()
