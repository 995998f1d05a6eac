"""How answers are judged, with a watch whose events and times the test chooses."""

import json

import pytest
from msgspec.structs import replace

from berth.engine import Engine
from berth.manifests.scheduler_config import read_scheduler_config
from berth.model.labels import ZONE
from berth.model.meta import Condition
from berth.scheduler.shadow.judge import Judge
from tests.engine.engines import config
from tests.support.gangs import COSCHEDULING, in_group
from tests.support.objects import affinity, anti_affinity, node, pod, spread, term, typed

WEB = {"app": "web"}
SPREAD = {"labels": WEB, "topologySpreadConstraints": [spread(WEB)]}
TAINTS = [{"key": "k", "effect": "NoSchedule"}]
NO_CPU = "0/2 nodes are available: 2 Insufficient cpu."


class Watch:
    """Starts with the nodes a and b, of 4 cpu each, in two zones."""

    def __init__(self, engine=None):
        self.engine, self.findings, self.objects, self.now = engine or Engine(), [], {}, 0.0
        self.judge = Judge(self.engine, self.findings.append)
        self.put(node("a", zone="a"), node("b", zone="b"))
        self.judge.started = 0.0
        self.wait()

    def change(self, name, new, **options):
        old, self.objects[name] = self.objects.get(name), new
        self.now += 0.01
        self.judge.before_change(old, new, self.now, **options)
        self.engine.upsert(new) if new else self.engine.remove(old)

    def put(self, *documents):
        for document in documents:
            name = document["metadata"]["uid"] = document["metadata"]["name"]
            self.change(name, typed(document))

    def bind(self, name, to, **options):
        old = self.objects[name]
        self.change(name, replace(old, spec=replace(old.spec, node_name=to)), **options)

    def refuse(self, name, message):
        old, condition = self.objects[name], Condition("PodScheduled", "False", "Unschedulable", message)
        self.change(name, replace(old, status=replace(old.status, conditions=(condition,))))

    def wait(self):
        self.now += 60
        list(self.judge.settle(self.now))

    def results(self, name="p"):
        before = sorted(map(repr, (*self.engine.pods(), *self.engine.nodes())))
        self.wait()
        assert sorted(map(repr, (*self.engine.pods(), *self.engine.nodes()))) == before
        return " ".join(finding.result for finding in self.findings if finding.answer.pod.name == name)


@pytest.fixture
def watch():
    return Watch()


def test_a_bind_to_a_feasible_node_agrees_even_if_another_is_better(watch):
    watch.put(pod("p", cpu=1), pod("q", cpu=1))
    watch.bind("p", "a")
    watch.bind("q", "a")
    assert [(finding.result, finding.among_best) for finding in watch.findings] == [("agree", True), ("agree", False)]


def test_only_a_profiles_own_answers_are_judged_and_each_once(watch):
    watch.put(pod("p", cpu=5), pod("fixed", cpu=9, nodeName="a"), pod("other", schedulerName="other"))
    watch.bind("other", "nowhere")
    watch.refuse("p", NO_CPU)
    watch.refuse("p", NO_CPU)
    assert (watch.results(), len(watch.findings)) == ("agree", 1)


@pytest.mark.parametrize(("is_recent", "want"), [(True, "raced"), (False, "disagree")])
@pytest.mark.parametrize("obstacle", [node("a", taints=TAINTS), pod("squatter", cpu=4, nodeName="a")])
def test_a_bind_that_missed_a_change(watch, obstacle, is_recent, want):
    watch.put(obstacle)
    if not is_recent:
        watch.wait()
    watch.put(pod("p", cpu=1))
    watch.bind("p", "a")
    assert watch.results() == want


def test_a_bind_may_be_as_late_as_the_pod_is_old(watch):
    watch.put(pod("p"), node("a", taints=TAINTS))
    watch.wait()
    watch.bind("p", "a")
    assert watch.results() == "raced"


def test_a_bind_to_a_node_that_the_other_watch_shows_later(watch):
    watch.put(pod("p"))
    watch.bind("p", "c")
    watch.put(node("c"))
    assert watch.results() == "raced"


def test_changes_that_could_not_have_helped_excuse_nothing(watch):
    watch.put(node("c", taints=TAINTS), pod("p"), pod("noise", nodeName="c"), node("c", taints=TAINTS, zone="c"))
    watch.bind("p", "c")
    assert watch.results() == "disagree"


@pytest.mark.parametrize("spec", [{"cpu": 3}, {"labels": WEB, "affinity": anti_affinity(term(WEB))}, SPREAD])
def test_a_scheduler_knows_its_own_binds(watch, spec):
    watch.put(pod("first", **spec), pod("p", **spec))
    watch.bind("first", "a")
    watch.bind("p", "a")
    if "cpu" in spec:
        watch.change("first", None)  # The scheduler cannot have seen a deletion that came after the bind.
    assert watch.results() == "disagree"


def test_binds_that_arrive_out_of_order(watch):
    watch.put(*(pod(name, **SPREAD) for name in ("first", "second", "p")), pod("q", affinity=affinity(term(WEB, ZONE))))
    watch.bind("q", "b")
    watch.bind("first", "a")
    watch.bind("p", "a")
    watch.bind("second", "b")
    assert (watch.results("p"), watch.results("q")) == ("raced", "raced")


@pytest.mark.parametrize("fate", ["bound later", "still being bound", "deleted"])
def test_a_refusal_that_counted_an_assumed_pod(watch, fate):
    watch.put(pod("on-b", cpu=4, nodeName="b"))
    watch.wait()
    watch.put(pod("assumed", cpu=4), pod("p", cpu=1))
    watch.refuse("p", NO_CPU)
    if fate == "bound later":
        watch.bind("assumed", "a")
    elif fate == "deleted":
        watch.change("assumed", None)
    assert watch.results() == "raced"


@pytest.mark.parametrize(("freed", "want"), [("a", "raced"), ("ab", "raced"), ("", "disagree")])
def test_a_refusal_that_missed_deletions(watch, freed, want):
    watch.put(*(pod(f"on-{name}", cpu=4 if freed else 1, nodeName=name) for name in "ab"))
    watch.wait()
    for name in freed or "ab":
        watch.change(f"on-{name}", None)
    watch.put(pod("p", cpu=1))
    watch.refuse("p", NO_CPU)
    assert watch.results() == want


@pytest.mark.parametrize(("nodes_seen", "want"), [(2, "raced"), (3, "disagree")])
def test_a_refusal_says_whether_it_saw_a_new_node(watch, nodes_seen, want):
    watch.put(node("c", cpu=8), pod("p", cpu=5))
    watch.refuse("p", f"0/{nodes_seen} nodes are available: {nodes_seen} Insufficient cpu.")
    assert watch.results() == want


def test_a_refusal_of_the_pod_before_its_edit(watch):
    watch.put(node("a", taints=TAINTS), node("b", taints=TAINTS))
    watch.wait()
    watch.put(pod("p"), pod("p", tolerations=TAINTS))
    watch.refuse("p", "0/2 nodes are available: 2 node(s) had untolerated taint(s).")
    assert watch.results() == "raced"


def test_an_answer_that_is_seen_in_a_new_list_is_not_judged(watch):
    watch.put(pod("p"))
    watch.bind("p", "a", in_order=False)
    assert watch.results() == "skipped"


@pytest.mark.parametrize(("plugins", "want"), [(["Coscheduling"], ["skipped", "raced"]), ([], ["disagree"] * 2)])
def test_coscheduling_may_refuse_a_member_that_fits_and_hold_a_node_for_it(tmp_path, plugins, want):
    path = tmp_path / "config.json"
    path.write_text(json.dumps(config({"plugins": {"multiPoint": {"enabled": [{"name": name} for name in plugins]}}})))
    watch = Watch(Engine(read_scheduler_config(path)))
    watch.put(in_group(pod("member", cpu=4), COSCHEDULING, "g"), pod("full", cpu=4, nodeName="a"))
    watch.wait()
    watch.refuse("member", "0/2 nodes are available: pre-filter pod member cannot find enough sibling pods.")
    watch.wait()
    watch.put(pod("p", cpu=4))
    watch.refuse("p", NO_CPU)
    assert [watch.results("member"), watch.results()] == want
