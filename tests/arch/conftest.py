import pytest

from tests.support.registry import Registry


@pytest.fixture(scope="module")
def registry():
    """Has `arm:1`, `amd:1` and `multi:1`."""
    with Registry() as started:
        for name, platforms in {"arm:1": ["arm64"], "amd:1": ["amd64"], "multi:1": ["amd64", "arm64"]}.items():
            started.push(name, *platforms)
        yield started
