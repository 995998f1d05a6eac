import pytest

from berth.model.codec import convert
from berth.model.pod import PodSpec, PodStatus
from berth.model.requests import NON_ZERO_DEFAULTS, pod_requests


def container(cpu, name="c", **fields):
    return {"name": name, "resources": {"requests": {"cpu": cpu}}, **fields}


def sidecar(cpu):
    return container(cpu, restartPolicy="Always")


CASES = {
    "containers add up": ({"containers": [container(1), container(2)]}, 3000),
    "the largest init container counts": (
        {"containers": [container(1)], "initContainers": [container(2), container(3)]},
        3000,
    ),
    "a sidecar runs beside the containers": ({"containers": [container(1)], "initContainers": [sidecar(2)]}, 3000),
    "and beside later init containers": (
        {"containers": [container(1)], "initContainers": [sidecar(2), container(3)]},
        5000,
    ),
    "but not earlier ones": ({"containers": [container(1)], "initContainers": [container(4), sidecar(2)]}, 4000),
    "a pod-level request replaces the sum": (
        {"containers": [container(1)], "resources": {"requests": {"cpu": 4}}},
        4000,
    ),
    "overhead comes on top": ({"containers": [container(1)], "overhead": {"cpu": "250m"}}, 1250),
}


@pytest.mark.parametrize(("spec", "want"), CASES.values(), ids=list(CASES))
def test_a_pods_cpu(spec, want):
    assert pod_requests(convert(spec, PodSpec)) == {"cpu": want}


@pytest.mark.parametrize(
    ("wanted", "running", "reason", "want"), [(1, 2, "", 2000), (3, 2, "Deferred", 3000), (3, 2, "Infeasible", 2000)]
)
def test_a_pod_being_resized(wanted, running, reason, want):
    status = {"containerStatuses": [container(running)], "conditions": [{"type": "PodResizePending", "reason": reason}]}
    assert pod_requests(convert({"containers": [container(wanted)]}, PodSpec), convert(status, PodStatus)) == {
        "cpu": want
    }


def test_scoring_defaults_fill_only_absent_requests():
    spec = convert({"containers": [container(0), {"name": "bare"}]}, PodSpec)
    assert pod_requests(spec, defaults=NON_ZERO_DEFAULTS) == {"cpu": 100, "memory": 400 * 2**20}
