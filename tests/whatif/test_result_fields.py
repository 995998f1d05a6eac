"""The Python results have the fields of the JSON, with the same values, as docs/results.md says."""

import json
import keyword
import re
from collections.abc import Mapping
from pathlib import Path

import pytest

import berth
from tests.release.surface.inputs import CASES, NODES
from tests.release.test_json import GROUP
from tests.release.test_json import berth as run_command
from tests.support import devices
from tests.support.objects import deployment, job, node, pod
from tests.whatif import on_call
from tests.whatif.questions import disruption_budget, running, served, simulate, write
from tests.whatif.test_provisioning import full, pool

HOLDS_ANOTHER_TYPE = {"edits", "add_node"}


def python_name(key):
    name = re.sub("[A-Z]", lambda capital: f"_{capital[0].lower()}", key)
    return f"{name}_" if keyword.iskeyword(name) or name in HOLDS_ANOTHER_TYPE else name


def compare(document, result, path):
    """Assert that the two are equal. Yield the path of every key, and whether its value is filled in."""
    if isinstance(result, Mapping):
        assert document == json.loads(json.dumps(dict(result))), path
    elif isinstance(document, dict):
        for key, value in document.items():
            yield f"{path}.{key}", bool(value)
            yield from compare(value, getattr(result, python_name(key)), f"{path}.{key}")
    elif isinstance(document, list):
        for item, result_item in zip(document, result, strict=True):
            yield from compare(item, result_item, path)
    else:
        assert document == result and isinstance(result, type(document)), path


def questions(groups):
    """Yield a command, its input, and the keywords of `load` and of the command, which are also its flags."""
    movable = [node("a"), node("b"), *running("web", "ab", cpu=2), pod("big", cpu=4)]
    gated = pod("gated", schedulingGates=[{"name": "wait"}])
    gpus = [devices.device_class(), devices.resource_slice("a", devices.gpus(1)), devices.resource_claim("c")]
    for documents in (*CASES.values(), movable, [node("a"), *gpus, pod("p", resourceClaims=devices.using("c"))]):
        yield "plan", documents, {}, {}
        yield "explain", documents, {}, {}
    yield "explain", [*full(), pool(), pod("new", cpu=3)], {}, {}
    yield "explain", on_call.forty_pending(), {}, {}
    yield "plan", CASES["budget"], {}, {"drain": "a"}
    yield "plan", [*NODES, deployment("new", cpu=6)], {"nodegroups": groups}, {}
    yield "plan", [pod("with-no-nodes-yet", cpu=1)], {"nodegroups": groups}, {}
    yield "capacity", [*NODES, gated], {}, {"limit": 2}
    guarded = [node("a", zone="a", cpu=2), node("b", zone="b", cpu=2), *running("web", "ab", cpu=2)]
    guarded.append(disruption_budget("web", minAvailable=2))
    yield "plan", guarded, {}, {"lose": "kubernetes.io/hostname=a"}
    yield "plan", [*NODES, *running("web", "a")], {}, {"lose": "kubernetes.io/hostname=a"}
    yield "plan", guarded, {}, {"replace": "kubernetes.io/os"}
    yield "plan", guarded[:-1], {}, {"replace": "kubernetes.io/os", "max_surge": 0}
    yield "resilience", guarded, {}, {}
    yield "resilience", [node("a"), *running("web", "a")], {"accept": "no-replica-left"}, {}
    yield "capacity", CASES["fits"], {}, {}
    refused = [*NODES, *running("web", "a"), served(job("j")), job("j", cpu=1), gated]
    for command in ("plan", "explain", "capacity"):
        yield command, refused, {"accept": "gated"}, {}
    yield "resilience", refused, {"accept": "gated"}, {}
    yield "resilience", guarded, {}, {"time_limit": 0}
    yield "capacity", [*NODES, *running("web", "a", cpu=1), deployment("web", 2, cpu=1)], {}, {}


def test_every_json_key_is_a_field_with_the_same_value(tmp_path):
    groups = tmp_path / "groups.json"
    groups.write_text(json.dumps({"node_groups": [GROUP]}))
    seen = set()
    for command, documents, load_options, options in questions(groups):
        file = write(tmp_path / "input.json", *documents)
        if "accept" in load_options:
            Path(file).write_text(f"# Source: chart/templates/all.yaml\n{Path(file).read_text()}")
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in (load_options | options).items()]
        _, output = run_command(command, "--offline", "-f", file, "-o", "json", *flags)
        result = getattr(berth, command)(berth.load(file, offline=True, **load_options), **options)
        seen.update(compare(json.loads(output), result, command))
    # An empty list or a null could hide keys below it, so every key must be filled in by some input.
    never_filled = {path for path, _ in seen if (path, True) not in seen}
    assert never_filled == {"plan.notes"}  # Only --inspect-images fills in this list of sentences.


def test_capacity_refuses_a_limit_that_would_try_no_replica():
    with pytest.raises(berth.InputError, match="limit: must be at least 1"):
        berth.capacity(simulate(node("n"), deployment("web", cpu=9)), limit=0)
