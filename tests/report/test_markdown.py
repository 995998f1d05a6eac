"""`-o markdown`, as GitHub's parser (cmark-gfm) and GitLab's (comrak) read it."""

import gzip
import json
import random
import re
from base64 import b64decode
from html.parser import HTMLParser
from types import SimpleNamespace

import cmarkgfm
import comrak
import pytest
from typer.testing import CliRunner

from berth.base.text import printable
from berth.cli.main import app
from berth.model.diagnostics import Code
from berth.model.workloads import WorkloadRef
from berth.report.blocks import Lazy, Line, Report, Section, Table
from berth.report.markdown import markdown
from berth.report.markdown_text import as_markdown
from berth.whatif.locations import FailedObject
from berth.whatif.verdict import Verdict
from tests.support import objects
from tests.support.chart import ROOT
from tests.support.registry import Registry

DEMO = ROOT / "examples/demo"
OWN_TAGS = {"h3", "h4", "p", "ul", "li", "strong", "em", "code", "pre", "details", "summary"}
OWN_TAGS |= {"table", "thead", "tbody", "tr", "th", "td"}
LINKED_AFTER_PARSING = re.compile(r"[@#!~%&$^*]\w|:[\w+-]+:|\w-\d|\b[0-9a-f]{7,}\b|://|www\.|[\[{]")
"""Mentions, references, emoji, tickets, commits and addresses, which the sites look for in text outside code."""
PIECES = [
    *"`|\\*_~<>[]()!#@$%&:;-+=.,'\"/{}^ \t\n\r\x00\x1b\x85\u2028\u202eé\U0001f680",
    *("``", "```", "~~~", "\\|", "\\\\|", "**", "---", "    ", "\n\n", "1. ", "2) ", "- ", "> ", ">>>", "[ ] ", "$$"),
    *("<b>", "</details>", "</code>", "<!--", "-->", "<img src=x>", "&amp;", "&#64;all", "[a](b)", "![a](b)", "[^1]"),
    *(
        "@all",
        "@org/team",
        "#1",
        "GH-1",
        "!2",
        "~bug",
        "%v1",
        "a/b#3",
        ":+1:",
        "deadbeef",
        "1234567",
        "{+x+}",
        "[[_TOC_]]",
    ),
    *("\n/close", "/merge ", "www.example.com", "https://example.com", "a@example.com", "word", " word ", "node(s)"),
]


def github(text):
    return cmarkgfm.github_flavored_markdown_to_html(text, cmarkgfm.Options.CMARK_OPT_UNSAFE)


def gitlab(text):
    extensions, rendering = comrak.ExtensionOptions(), comrak.RenderOptions()
    for name in (
        "table",
        "autolink",
        "strikethrough",
        "tasklist",
        "footnotes",
        "multiline_block_quotes",
        "math_dollars",
    ):
        setattr(extensions, name, True)
    rendering.unsafe_ = True
    return comrak.render_markdown(text, extension_options=extensions, render_options=rendering)


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text, self.outside_code, self.unfolded = [], "", "", ""
        self._open = []
        self.feed(html)
        assert self._open == []

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self._open.append(tag)

    def handle_endtag(self, tag):
        assert self._open.pop() == tag

    def handle_data(self, data):
        self.text += data
        self.outside_code += " " if "code" in self._open else data
        self.unfolded += "" if "details" in self._open else data

    @property
    def structure(self):
        return [tag for tag in self.tags if tag != "code"]


def result(verdict=Verdict.DOES_NOT_FIT, findings=(), failed=()):
    return SimpleNamespace(verdict=verdict, findings=findings, failed=failed)


def everywhere(text):
    """A comment with the text in each place that can hold a user's."""
    name = WorkloadRef("Job", "x", text)
    blocks = [
        Line(text),
        Line(text, indent=1),
        Table((text, "b"), [(text, text)]),
        Line(text, command=True),
        Line(text),
    ]
    report = Report(Line(text), [Section("", blocks), Section(text, blocks)], [], text)
    findings = [code.finding(text, at=f"{text}:3", about=name, supply=text) for code in (Code.GATED, Code.UNKNOWN_KIND)]
    return markdown(report, result(findings=findings, failed=[FailedObject(name, text, text, 3, text)]), [text])


def visible(text):
    """Backticks around a phrase show as code, and spaces may be merged."""
    return re.sub(r"[`\s]", "", text)


@pytest.mark.parametrize("parse", [github, gitlab])
def test_users_text_stays_text(parse):
    plain, chance = Page(parse(everywhere("harmless"))), random.Random(1)
    assert set(plain.tags) <= OWN_TAGS
    texts = [*PIECES, *("".join(chance.choices(PIECES, k=chance.randint(2, 8))) for _ in range(500))]
    for text in (text for text in texts if text.strip(" ")):
        comment = everywhere(text)
        page = Page(parse(comment))
        assert page.structure == plain.structure, text
        assert visible(page.text) == visible(plain.text).replace("harmless", visible(printable(text))).replace(
            "Harmless", visible(printable(text[:1].upper() + text[1:]))
        ), text
        assert not LINKED_AFTER_PARSING.search(page.outside_code), text
        assert not any(line.startswith("/") for line in comment.splitlines()), "GitLab would run a quick action"


@pytest.mark.parametrize("parse", [github, gitlab])
def test_a_text_with_backticks_of_every_length_is_cut_and_stays_code(parse):
    page = Page(parse(as_markdown("@a".join("`" * length for length in range(1, 200)))))
    assert "@" not in page.outside_code and page.text.endswith("more characters left out)\n")


@pytest.mark.parametrize(
    ("text", "written"),
    [
        ("Deployment shop/web: 2 of 1,200 pods (50%)", "Deployment `shop/web`: 2 of 1,200 pods (50%)"),
        ("0/7 nodes: 1 node(s) didn't fit on a-1, b-2.", "0/7 nodes: 1 node(s) didn't fit on `a-1`, `b-2`."),
        ("run `kubectl get pods -A`, or use -o json", "run `kubectl get pods -A`, or use `-o` json"),
    ],
)
def test_prose_stays_prose(text, written):
    assert as_markdown(text) == written


@pytest.mark.parametrize("word", ["x", "\U0001f680<" * 900], ids=["short", "long"])
def test_a_report_of_any_size_fits_in_a_comment_and_counts_what_it_leaves_out(word):
    table = Table(("pod", "node"), [(f"row-{number}", word) for number in range(150_000)])
    sections = [Section("Moves", [table]), *(Section(f"s-{number}", [Line(f"row-{word}")]) for number in range(300))]
    findings = [Code.GATED.finding(f"row-{number}") for number in range(5000)]
    failed = [FailedObject(WorkloadRef("Job", "x", "y"), f"row-{number}") for number in range(5000)]
    comment = markdown(Report(Line("Bad."), sections, []), result(findings=findings, failed=failed), [word] * 5000)
    assert 40_000 < len(comment.encode()) < 60_000
    page = Page(github(comment))
    left_out = int(re.search(r"Left out to fit in a comment: ([\d,]+) lines", page.unfolded)[1].replace(",", ""))
    assert (
        page.text.count("row-") + left_out == 150_000 + 49 + 5000 + 5000 and "and 251 more sections." in page.unfolded
    )
    assert comment.startswith("### ❌ Bad.\n\n#### What fails") and "#### Findings" in comment
    assert word != "x" or "s-48<" in comment, "the long table leaves room for the sections after it"


def test_a_section_that_is_left_out_is_never_worked_out():
    sections = [*[Section("early", [Line("a")])] * 50, Section("late", Lazy(pytest.fail))]
    assert "Left out to fit in a comment: 1 more section." in markdown(Report(Line("Bad."), sections, []), result(), [])


def run(*arguments, stdin=None):
    done = CliRunner().invoke(app, [*map(str, arguments), "-f", str(DEMO / "cluster.yaml")], input=stdin)
    return done.exit_code, done.stdout


@pytest.mark.parametrize(
    ("arguments", "status", "first_line"),
    [
        (("plan", "-f", DEMO / "shop.yaml"), 0, "### ✅ All 16 pods fit."),
        (("plan", "--drain=x86-a", "--drain=x86-b"), 1, "### ❌ 2 of 2 displaced pods cannot be placed."),
        (("explain", "-f", DEMO / "recommender.yaml"), 1, "### ❌ 2 of 2 pods cannot be placed."),
        (("capacity", "deploy/search"), 0, "### ✅ All the desired replicas fit."),
        (("consolidate",), 0, "### ✅ No node can go."),
        (("resilience",), 0, "### ✅ No workload loses its last replica for good, in 10 scenarios."),
    ],
)
def test_every_what_if_starts_with_its_verdict_and_folds_its_detail(arguments, status, first_line):
    exit_status, comment = run(*arguments, "-o", "markdown")
    assert (exit_status, comment.splitlines()[0]) == (status, first_line)
    page = Page(github(comment))
    assert set(page.tags) <= OWN_TAGS and len(page.unfolded) < 1500


def test_the_audit(tmp_path):
    with Registry() as registry:
        registry.push("log-agent:1.8", "amd64")
        mirror = f'[[registry]]\nprefix = "registry.example"\nlocation = "{registry.host}"\ninsecure = true\n'
        (tmp_path / "registries.conf").write_text(mirror)
        status, comment = run("arch", "audit", "--registries-conf", tmp_path / "registries.conf", "-o", "markdown")
    assert status == 1
    assert "DaemonSet kube-system/log-agent: would start on every arm64 node" in Page(github(comment)).unfolded


def test_a_failure_and_a_finding_point_to_the_charts_template():
    recommender = (DEMO / "recommender.yaml").read_text().replace("replicas:", "replica:")
    chart = f"---\n# Source: shop/templates/recommender.yaml\n{recommender}"
    shown = Page(github(run("plan", "-f", "-", "-o", "markdown", stdin=chart)[1])).unfolded
    place = "in shop/templates/recommender.yaml (rendered at standard input:4): "
    assert f"Deployment shop/recommender {place}" in shown and f"warning unknown-field {place}" in shown
    document = json.loads(run("plan", "-f", "-", "-o", "json", stdin=chart)[1])
    for found in (*document["failed"], *document["findings"]):
        assert (found["file"], found["line"], found["template"]) == (
            "standard input",
            4,
            "shop/templates/recommender.yaml",
        )


@pytest.mark.parametrize("command", ["plan", "explain"])
def test_the_terminal_and_the_page_name_the_template_too(command):
    recommender = (DEMO / "recommender.yaml").read_text().replace("replicas:", "replica:")
    chart = f"---\n# Source: shop/templates/recommender.yaml\n{recommender}"
    said = "Deployment shop/recommender is rendered from shop/templates/recommender.yaml"
    text = run(command, "-f", "-", stdin=chart)[1]
    assert said in text and "(rendered from shop/templates/recommender.yaml) [unknown-field]" in text
    data = re.search(r"H4sI[\w+/=]+", run(command, "-f", "-", "-o", "html", stdin=chart)[1])[0]
    assert said in gzip.decompress(b64decode(data)).decode()


def test_explain_starts_with_the_causes_and_does_not_repeat_them():
    shown = Page(github(run("explain", "-f", ROOT / "examples/triage/stuck.yaml", "-o", "markdown")[1])).unfolded
    assert "What fails" not in shown and "nodes are available" not in shown
    assert shown.index("Insufficient cpu") < shown.index("Deployment shop/indexer in ")


def test_a_plan_says_what_would_admit_a_refused_pod(tmp_path):
    quota = {"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": "few", "namespace": "default"}}
    documents = quota | {"spec": {"hard": {"pods": "1"}}}, objects.deployment("web", 2)
    (tmp_path / "web.yaml").write_text("\n---\n".join(map(json.dumps, documents)))
    assert "To admit it, raise pods in ResourceQuota default/few" in run("plan", "-f", tmp_path / "web.yaml")[1]


def test_commands_can_be_copied(tmp_path):
    spare = objects.node("spare", cpu=1)
    spare["metadata"]["uid"] = "spare"
    (tmp_path / "spare.json").write_text(json.dumps(spare))
    html = github(run("consolidate", "-f", tmp_path / "spare.json", "-o", "markdown")[1])
    assert re.search(r"<pre[^>]*><code[^>]*>kubectl cordon spare\nkubectl drain spare ", html)
