"""What people expect of a command because kubectl does it, and how much a what-if prints."""

import json
import os
import re
import subprocess
import sys

import pytest
import yaml

import berth
from berth.formats.documents import parse_document
from tests.release.test_json import berth as run
from tests.support import devices
from tests.support.objects import deployment, node, pod
from tests.whatif.on_call import forty_pending, live, refused, three_full_zones
from tests.whatif.questions import served, simulate, write

QUESTIONS = [["plan"], ["explain"], ["capacity", "deploy"], ["consolidate"], ["resilience"]]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clusters")
    small = [served(node("n")), served(node("1e3")), *live("shop", "web", ["n", "1e3"], pending=1, cpu=3)]
    clusters = {
        "small": small,
        "forty": forty_pending(),
        "messy": forty_pending() + refused(),
        "zones": three_full_zones(3, 18),
    }
    return {name: write(folder / f"{name}.json", *documents) for name, documents in clusters.items()}


@pytest.fixture(autouse=True)
def no_terminal_settings(monkeypatch):
    for name in ("COLUMNS", "FORCE_COLOR", "NO_COLOR"):
        monkeypatch.delenv(name, raising=False)


def printed(*arguments):
    return run(*arguments)[1].decode()


@pytest.mark.parametrize("columns", [80, 120, 200])
def test_forty_pods_fit_on_one_screen(files, monkeypatch, columns):
    monkeypatch.setenv("COLUMNS", str(columns))
    _, _, _, header, *lines = printed("explain", "-f", files["forty"]).splitlines()
    assert header.split()[:4] == ["PODS", "AGE", "CAUSE", "WORKLOADS"]
    assert len(lines) <= 19 and max(map(len, lines)) <= columns
    assert lines[0].split()[:4] == ["15", "3h", "Insufficient", "cpu"]
    assert "drop disk=ssd from its nodeSelector" in " ".join(lines)
    assert lines[-1] == "40 of 40 pods cannot be placed."


def test_a_lost_zone_is_summarised_and_one_flag_shows_it_all(files):
    short, whole = (printed("plan", "--lose", "eu-a", "-f", files["zones"], *flag) for flag in ([], ["--show-all"]))
    assert len(short.splitlines()) <= 28 and "--show-all lists them" in short
    assert not re.search(r"and \d+ more", whole)
    assert all(f"/service-{number} " in whole for number in range(18))
    assert short.splitlines()[-1] == whole.splitlines()[-1]


def test_a_selector_narrows_what_a_plan_shows_but_not_its_verdict(files):
    arguments = "plan", "--lose", "zone eu-a", "-f", files["zones"], "-l", "app=service-1"
    status, output = run(*arguments)
    assert status == 1
    assert re.findall(r"^ *Deployment (\S+)", output.decode(), re.MULTILINE) == ["team-1/service-1"]
    assert "these fail, and count for the verdict: Deployment team-" in output.decode()
    pods = json.loads(printed(*arguments, "-o", "json"))["pods"]
    assert {planned["workload"]["name"] for planned in pods if planned["node"]} <= {"service-1"}
    assert run(*arguments[:-1], "app=typo")[0] == 2


@pytest.mark.parametrize("question", QUESTIONS, ids=lambda words: words[0])
def test_every_what_if_has_the_flags_and_formats(files, question):
    arguments = [*question, "-A", "-R", "-f", files["small"]]
    status, as_json = run(*arguments, "-o", "json")
    yaml_status, as_yaml = run(*arguments, "-o", "yaml")
    assert parse_document(as_yaml, "output") == yaml.safe_load(as_yaml) == json.loads(as_json)
    (table_status, table), (wide_status, wide) = run(*arguments), run(*arguments, "-o", "wide")
    assert status == yaml_status == table_status == wide_status
    assert len(wide) > len(table)
    assert wide.splitlines()[-1] == table.splitlines()[-1]
    assert re.fullmatch(rb"[A-Z0-9].* .*\.", table.splitlines()[-1])


@pytest.mark.parametrize(
    "names",
    [
        "deploy checkout",
        "deployments.apps checkout",
        "Deployment shop/checkout",
        "deploy/shop/checkout",
        "checkout",
        "shop/checkout,",
    ],
)
def test_ways_to_name_a_workload(names):
    simulation = simulate(served(node("n")), *live("shop", "checkout", pending=2), *live("shop", "other", pending=1))
    for words in ([names], names.split()):
        assert [explained.name for explained in berth.explain(simulation, *words).pods] == [
            "checkout-1-0",
            "checkout-1-1",
        ]


def test_a_name_in_several_namespaces():
    cluster = served(node("n")), *live("a", "web", pending=1), *live("job", "web", pending=1)
    with pytest.raises(berth.InputError, match="choose its namespace with -n: a, job"):
        berth.explain(simulate(*cluster), "deploy", "web")
    assert len(berth.explain(simulate(*cluster, all_namespaces=True), "deploy", "web").pods) == 2
    assert berth.explain(simulate(*cluster, namespace="a"), "job/web").pods[0].namespace == "job"
    with pytest.raises(berth.InputError, match="cannot be given together with a selector"):
        berth.explain(simulate(*cluster, selector="app=web"), "deploy", "web")


def test_every_printed_name_can_be_pasted_back(files, tmp_path):
    change = write(tmp_path / "change.json", deployment("new", 2, namespace="shop", cpu="100m"))
    inputs = "-f", files["messy"], "-f", change
    flags = "--show-all", "-o", "wide"
    text = printed("explain", "-f", files["messy"], *flags) + printed("plan", *inputs, "--drain", "worker-a", *flags)
    simulation = berth.load(files["messy"], change)
    names = set(
        re.findall(r"(?<!Quota )(?<!quota )\b(?:Deployment )?(?:shop|data|ml|billing|secure|tools)/[\w-]+", text)
    )
    assert {"Deployment shop/new", "shop/checkout", "shop/web-1-0", "tools/wiki"} < names and len(names) > 70
    for name in names:
        explained = berth.explain(simulation, *name.split()).pods[0]
        assert name.split()[-1].startswith(explained.workload.key)
    assert berth.plan(berth.load(files["small"], delete="Deployment shop/web")).fits


def test_every_printed_node_and_zone_can_be_pasted_back(files):
    places = set(
        re.findall(r"(?:zone eu-.|(?:node )?ip-[\w.-]+l)", printed("resilience", "-f", files["zones"], "--show-all"))
    )
    simulation = berth.load(files["zones"])
    a_node = min(place for place in places if "ip-" in place).removeprefix("node ")
    assert "zone eu-a" in places
    for kind, name, size in (("zone", "eu-a", 3), ("node", a_node, 1)):
        lost = berth.plan(simulation, lose=f"{kind} {name}").lost
        assert lost == berth.plan(simulation, lose=name).lost and len(lost) == size
    assert berth.plan(simulation, drain=f"Node {a_node}").drained == (a_node,)


def test_no_color(files, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("FORCE_COLOR", "1")
    assert "\x1b[" in printed("explain", "-f", files["small"])
    monkeypatch.setenv("NO_COLOR", "1")
    assert "\x1b" not in printed("explain", "-f", files["small"])


@pytest.mark.parametrize(
    ("arguments", "want"),
    [(["explain", "-l", "app=web"], 0), (["explain", "-l", "app=web", "-o", "yaml"], 0), (["snapshot"], 141)],
)
def test_a_closed_pipe_leaves_the_exit_status_honest(files, arguments, want):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "berth", *arguments, "-f", files["forty"]]
    done = subprocess.run(
        command, stdout=writer, stderr=writer if "yaml" in arguments else subprocess.PIPE, check=False
    )
    os.close(writer)
    assert (done.returncode, done.stderr or b"") == (want, b"")


def test_the_verdict_does_not_contradict_the_lines_above_it(tmp_path):
    path = write(tmp_path / "input.json", served(node("n")), served(pod("big", cpu=9)), deployment("idle", 0))
    assert printed("plan", "-f", path).splitlines()[-1] == "The change itself leaves no pod without a node."


@pytest.mark.parametrize("question", ["plan", "explain"])
def test_an_error_in_a_device_selector_is_printed_once(tmp_path, question):
    claim = devices.resource_claim("c", devices.wanting(1, 'device.attributes["x.example.com"].absent == 1'))
    gpus = devices.device_class(), devices.resource_slice("n", devices.gpus(1)), claim
    path = write(tmp_path / "input.json", node("n"), *gpus, pod("p", resourceClaims=devices.using("c")))
    assert printed(question, "-f", path).count("no such key") == 1
