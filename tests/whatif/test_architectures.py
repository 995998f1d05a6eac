"""`--inspect-images`, `--nodegroups` and `berth arch audit`, with a real registry."""

import json

import pytest

from tests.support.objects import deployment, node, pod
from tests.support.processes import run_berth
from tests.support.registry import Registry
from tests.whatif.questions import running, served, write

AMD64, ARM64 = ({"kubernetes.io/arch": name} for name in ("amd64", "arm64"))


@pytest.fixture(scope="module")
def registry():
    with Registry() as one:
        one.images = {name: one.push(f"{name}:1", *name.split("-")) for name in ("amd64", "arm64", "amd64-arm64")}
        yield one


def ask(registry, tmp_path, command, *documents):
    file = write(tmp_path / "input.json", *documents)
    return run_berth(*command, "-f", file, "--insecure-registry", registry.host)


def test_an_image_rules_out_nodes_only_when_asked(registry, tmp_path):
    documents = node("a", arch="arm64"), node("b", arch="arm64"), deployment("web", image=registry.images["amd64"])
    assert ask(registry, tmp_path, ["plan"], *documents).returncode == 0
    for command in ("plan", "explain"):
        run = ask(registry, tmp_path, [command, "--inspect-images"], *documents)
        assert run.returncode == 1
        assert "is amd64-only, which rules out 2 nodes" in run.stdout
        assert "drop kubernetes.io/arch" not in run.stdout
    fitting = ask(registry, tmp_path, ["plan", "--inspect-images"], node("c"), *documents)
    assert (fitting.returncode, "is amd64-only, which rules out 2 nodes" in fitting.stdout) == (0, True)


def test_only_the_group_that_can_run_the_pods_grows(registry, tmp_path):
    settings = {
        "label_key": "pool",
        "min_nodes": 0,
        "max_nodes": 2,
        "taint_lower_capacity_threshold_percent": 10,
        "taint_upper_capacity_threshold_percent": 40,
        "scale_up_threshold_percent": 100,
        "soft_delete_grace_period": "1m",
        "hard_delete_grace_period": "1h",
        "scale_up_cool_down_period": "1m",
    }
    groups = [
        settings
        | dict.fromkeys(("name", "label_value", "cloud_provider_group_name"), name)
        | {"template": {"labels": labels, "allocatable": {"cpu": "4", "memory": "16Gi"}}}
        for name, labels in (("x86", AMD64), ("arm", ARM64))
    ]
    (tmp_path / "groups.json").write_text(json.dumps({"node_groups": groups}))
    flags = ["--inspect-images", "--nodegroups", tmp_path / "groups.json", "-o", "json"]

    def plan(replicas):
        web = deployment("web", replicas, cpu=3, image=registry.images["arm64"])
        run = ask(registry, tmp_path, ["plan", *flags], node("n"), web)
        return run.returncode, json.loads(run.stdout)

    status, answer = plan(2)
    assert {group["name"]: group["add"] for group in answer["nodeGroups"]} == {"x86": 0, "arm": 2}
    assert (status, sorted(planned["node"] for planned in answer["pods"])) == (0, ["arm/new-1", "arm/new-2"])
    assert "Deployment default/web fits only on nodes that the autoscaler would have to add" in answer["warnings"]

    from_nothing = ask(registry, tmp_path, ["plan", "--offline", *flags], pod("p", image=registry.images["amd64"]))
    assert [planned["node"] for planned in json.loads(from_nothing.stdout)["pods"]] == ["x86/new-1"]

    status, answer = plan(3)
    [left] = [planned for planned in answer["pods"] if not planned["node"]]
    assert status == 1
    assert "node group arm" in left["message"]

    run = ask(registry, tmp_path, ["explain", *flags], node("n"), pod("p", image=registry.images["arm64"]))
    assert [fix["description"] for fix in json.loads(run.stdout)["pods"][0]["fixes"]] == ["add a node to the group arm"]


def daemon_set(name, **spec):
    return served(deployment(name, **spec) | {"kind": "DaemonSet"})


def test_the_audit(registry, tmp_path):
    old, new, both = registry.images.values()
    cluster = [
        served(node("x")),
        served(node("a", arch="arm64")),
        *running("free", "xxa", cpu=1, image=both),
        *running("legacy", "x", cpu="500m", image=old),
        *running("pinned", "x", image=both, nodeSelector=AMD64),
        *running("wrong", "a", image=old, nodeSelector=ARM64),
        *running("native", "a", image=new),
        *running("private", "x", image=f"{registry.host}/absent:1"),
        daemon_set("agent", image=old),
        daemon_set("careful", image=old, nodeSelector=AMD64),
    ]
    run = ask(registry, tmp_path, ["arch", "audit", "-o", "json"], *cluster)
    answer = json.loads(run.stdout)
    flags = ("needlessPin", "pinContradictsImagesOn", "wouldFail")
    found = {
        workload["name"]: (workload["standing"], *(flag for flag in flags if workload[flag]))
        for workload in answer["workloads"]
    }
    assert found == {
        "free": ("could move",),
        "legacy": ("held back",),
        "pinned": ("could move", "needlessPin"),
        "wrong": ("held back", "pinContradictsImagesOn"),
        "native": ("already there",),
        "private": ("unknown",),
        "agent": ("held back", "wouldFail"),
        "careful": ("held back",),
    }
    assert answer["workloads"][0]["heldBackBy"] == [old]
    cpu = {side: totals["cpuMillicores"] for side, totals in answer["totals"].items()}
    assert cpu == {"held back": 500, "unknown": 0, "could move": 2000, "already there": 1000}
    assert run.returncode == 1
    narrowed = ask(
        registry, tmp_path, ["arch", "audit", "-A", "-l", "app in (agent,free)", "-o", "wide"], *cluster
    ).stdout
    assert "DaemonSet default/agent would start on every arm64 node" in narrowed
    assert "1 of 2 workloads with app in (agent,free) could move" in narrowed
