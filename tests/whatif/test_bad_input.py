"""Whatever the input, the answer is a result or a clear error."""

import copy
import json
import random

import pytest
import yaml

import berth
from berth.whatif.inputs import gather
from berth.whatif.snapshot import snapshot_lines
from tests.manifests.scenarios import claim_template, cron_job, running_deployment, served, thing, workload
from tests.support.objects import anti_affinity, deployment, node, pod, spread, term
from tests.support.processes import run_berth

ODD_VALUES = [None, None, "", "x", -1, 0, 10**30, "7Ei", 1.5, True, [], [None], [[]], {}, {"a": None}]


def documents():
    rules = {"affinity": anti_affinity(term({"a": "b"})), "topologySpreadConstraints": [spread({"a": "b"})], "cpu": 1}
    budget = {"selector": {"matchLabels": {"app": "web"}}, "minAvailable": "50%"}
    return [
        served(node("n1", zone="a")),
        *running_deployment("web", 1, **rules),
        deployment("web", 2, **rules),
        workload("StatefulSet", "db", memory="1Gi", fields={"volumeClaimTemplates": [claim_template()]}),
        workload("DaemonSet", "agent", tolerations=[{"key": "a", "operator": "Exists"}]),
        cron_job("c", cpu=4, priorityClassName="high"),
        thing("PriorityClass", "high", "scheduling.k8s.io/v1", value=1),
        thing("StorageClass", "fast", "storage.k8s.io/v1", provisioner="a", volumeBindingMode="WaitForFirstConsumer"),
        thing("PodDisruptionBudget", "b", "policy/v1", spec=budget),
        thing("ResourceQuota", "q", spec={"hard": {"pods": 3}}),
        thing("LimitRange", "l", spec={"limits": [{"type": "Container", "max": {"cpu": 4}}]}),
        {"apiVersion": "v1", "kind": "List", "items": [pod("p", **rules)]},
    ]


def places(value):
    for key in range(len(value)) if isinstance(value, list) else value if isinstance(value, dict) else ():
        yield value, key
        yield from places(value[key])


def with_an_odd_value(draw):
    broken = json.loads(json.dumps(documents()))
    holder, key = draw.choice(list(places(broken)))
    holder[key] = copy.deepcopy(draw.choice(ODD_VALUES))
    return json.dumps({"apiVersion": "v1", "kind": "List", "items": broken}).encode()


def with_an_odd_byte(draw):
    written = draw.choice([json.dumps(documents()), yaml.dump_all(documents(), Dumper=yaml.CDumper)]).encode()
    at = draw.randrange(len(written))
    return written[:at] + bytes([draw.choice(b'\xff\x01\t\n"\\{}[]:,-&*e9')]) + written[at + draw.choice([0, 1, 40]) :]


@pytest.mark.parametrize("rounds", [100, pytest.param(3000, marks=pytest.mark.long)])
@pytest.mark.parametrize("damaged", [with_an_odd_value, with_an_odd_byte])
def test_damaged_input_never_crashes(tmp_path, damaged, rounds):
    path, draw, refused = tmp_path / "in", random.Random(rounds), 0
    for _ in range(rounds):
        path.write_bytes(damaged(draw))
        try:
            simulation = berth.load(path, offline=True)
            assert json.loads(b"".join(snapshot_lines(gather(path)[0], cluster="", taken_at="")))["kind"] == "Snapshot"
        except berth.InputError as error:
            refused += 1
            assert error.file.startswith(str(path)) or "no Node" in error.problem
        else:
            assert berth.plan(simulation).verdict in ("fits", "does-not-fit", "unknown")
            assert len(berth.explain(simulation).pods) >= len(simulation.desired.created)
    assert rounds / 10 < refused < rounds * 0.95


FAULTS = {
    "broken YAML": ("a: [", "standard input:2: broken YAML"),
    "a bad quantity": (
        json.dumps(pod("p", memory="1GB")),
        "standard input:1: Pod default/p: spec.containers[0].resources.requests.memory: '1GB' is not a quantity",
    ),
    "a name that drives the terminal": (json.dumps(pod("\x1b[2J", cpu="x")), "standard input:1: Pod default/\\x1b[2J"),
    "nothing": ("", "standard input: holds no Kubernetes objects"),
}


@pytest.mark.parametrize(("written", "message"), FAULTS.values(), ids=list(FAULTS))
def test_the_command_exits_with_2_and_one_line(tmp_path, written, message):
    (tmp_path / "nodes.json").write_text(json.dumps(node("n1")))
    done = run_berth("plan", "-f", tmp_path / "nodes.json", "-f", "-", stdin=written)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert done.stderr.startswith(f"error: {message}")


@pytest.mark.parametrize("replicas", [2, 2.0])
def test_a_bad_byte_in_a_field_that_is_not_read_is_replaced_as_the_api_server_does(tmp_path, replicas):
    manifest = deployment("web", replicas, hostname="odd")
    written = json.dumps([served(node("n1")), *running_deployment("web", 1), manifest])
    (tmp_path / "in").write_bytes(written.encode().replace(b'"odd"', b'"\xff"'))
    assert berth.plan(berth.load(tmp_path / "in", offline=True)).fits
