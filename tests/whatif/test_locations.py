"""Findings and failures point to the file and line of their manifest, and to the Helm template behind it."""

import pytest
import yaml

import berth
from berth.formats.text import CHUNK_BYTES
from tests.support import objects

NODE = objects.node("a")
NODE["metadata"]["uid"] = "a"
BIG = yaml.safe_dump(objects.deployment("big", cpu=64))
SMALL = yaml.safe_dump(objects.deployment("small", cpu=1))


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load(text, *cluster):
        (tmp_path / "cluster.yaml").write_text(yaml.safe_dump_all([NODE, *cluster]))
        (tmp_path / "change.yaml").write_bytes(text.encode())
        return berth.load("cluster.yaml", "change.yaml", offline=True)

    return load


def places(found):
    return [(one.object.name, one.file, one.line, one.template) for one in found]


def line_of_big(text):
    return text.replace("\r", "").partition(BIG)[0].count("\n") + 1


@pytest.mark.parametrize("ask", [berth.plan, berth.explain, berth.capacity, berth.consolidate, berth.resilience])
def test_every_what_if_says_where_a_failing_workload_is_written(load, ask):
    text = f"# A comment.\n---\n{BIG}"
    answer = ask(load(text))
    assert places(answer.failed) == [("big", "change.yaml", 3, None)]
    assert "cpu" in answer.failed[0].message


CHARTS = {
    "the first template": (f"---\n# Source: c/templates/b.yaml\n{BIG}", "c/templates/b.yaml"),
    "a subchart's, between others": (
        f"---\n# Source: c/templates/a.yaml\n---\n# Source: c/charts/d/templates/b.yaml\n{BIG}---\n"
        f"# Source: c/templates/s.yaml\n{SMALL}",
        "c/charts/d/templates/b.yaml",
    ),
    "a manifest appended to a chart": (f"---\n# Source: c/templates/s.yaml\n{SMALL}---\n{BIG}", None),
    "somebody's own comment": (f"# Source: https://example.com/templates/b.yaml\n{BIG}", None),
    "Windows line ends": (f"---\n# Source: c/templates/b.yaml\n{BIG}".replace("\n", "\r\n"), "c/templates/b.yaml"),
    "past the first chunks": (
        f"{SMALL}{('#' * 99 + chr(10)) * (CHUNK_BYTES // 40)}---\n# Source: c/templates/b.yaml\n{BIG}",
        "c/templates/b.yaml",
    ),
}


@pytest.mark.parametrize(("text", "template"), CHARTS.values(), ids=list(CHARTS))
def test_a_rendered_chart_names_its_template(load, text, template):
    assert places(berth.plan(load(text)).failed) == [("big", "change.yaml", line_of_big(text), template)]


def test_a_finding_about_an_object_points_to_its_manifest(load):
    findings = [found for found in berth.resilience(load(f"\n{SMALL}")).findings if found.code == "no-replica-left"]
    assert places(findings) == [("small", "change.yaml", 2, None)]


def test_a_workload_that_is_only_in_the_cluster_has_no_file(load):
    pending = objects.pod("pending", cpu=64)
    pending["metadata"]["uid"] = "p"
    assert places(berth.explain(load(SMALL, pending), "pending").failed) == [("pending", None, None, None)]


def test_a_config_map_that_a_quota_refuses_has_its_place(load):
    quota = {"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": "q", "namespace": "default", "uid": "q"}}
    quota["spec"] = {"hard": {"configmaps": "0"}}
    known = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "old", "namespace": "default", "uid": "c"}}
    text = "\n\napiVersion: v1\nkind: ConfigMap\nmetadata: {name: settings}\n"
    assert places(berth.plan(load(text, quota, known)).failed) == [("settings", "change.yaml", 3, None)]
