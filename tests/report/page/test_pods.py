"""Every pod is on the page once, with what becomes of it."""

from collections import Counter

import pytest

import berth
from berth.report.page.picture import picture_of
from tests.support.objects import deployment, node, pod
from tests.whatif.questions import priority_class, running, served, simulate

LOSE_A = {"lose": "kubernetes.io/hostname=a"}
AGENT = served(pod("agent", nodeName="a"), ("DaemonSet", "agent"), phase="Running")
URGENT = [priority_class("high", 100), pod("urgent", cpu=3, priorityClassName="high")]
WAITING = served(pod("waiting", cpu=1), phase="Pending")
ON_A = {"nodeSelector": {"kubernetes.io/hostname": "a"}}

CASES = {
    "a rollout deletes the old pod and places a new one": (
        berth.plan,
        [*running("web", "a", cpu=1), deployment("web", cpu=2, **ON_A)],
        {},
        [("web", "deleted", "a", None), ("web", "placed", None, "a")],
    ),
    "a drain leaves a DaemonSet's pod": (berth.plan, [AGENT], {"drain": "a"}, [("agent", "running", "a", "a")]),
    "an outage takes it": (berth.plan, [AGENT], LOSE_A, [("agent", "lost", "a", None)]),
    "a victim with no controller is gone": (
        berth.plan,
        [served(pod("low", cpu=3, nodeName="a"), phase="Running"), *URGENT],
        {},
        [("low", "preempted", "a", None), ("urgent", "placed", None, "a")],
    ),
    "a victim whose replacement fits nowhere is stranded": (
        berth.plan,
        [*running("low", "a", cpu=3), *URGENT],
        {},
        [("low", "stranded", "a", None), ("urgent", "placed", None, "a")],
    ),
    "a Pending pod that is placed": (berth.plan, [served(pod("p", **ON_A))], {}, [("p", "placed", None, "a")]),
    "explain places nothing": (berth.explain, [served(pod("p", **ON_A))], {}, [("p", "fits", None, "a")]),
    "capacity keeps a Pending pod pending": (
        berth.capacity,
        [WAITING, deployment("web", cpu=1)],
        {},
        [("waiting", "pending", None, None)],
    ),
    "consolidation lists a Pending pod once": (
        berth.consolidate,
        [served(pod("p", cpu=3), phase="Pending")],
        {},
        [("p", "placed", None, "a")],
    ),
}


def picture(command, documents, options):
    simulation = simulate(served(node("a")), served(node("b", cpu=2)), *documents)
    simulation.for_page = True
    return picture_of(simulation, command(simulation, **options))


@pytest.mark.parametrize(("command", "documents", "options", "want"), CASES.values(), ids=list(CASES))
def test_what_becomes_of_each_pod(command, documents, options, want):
    rows = picture(command, documents, options).pods
    assert sorted((row.workload.name, row.status, row.before, row.after) for row in rows) == want


@pytest.mark.parametrize("options", [{}, {"drain": "b"}, {"replace": "kubernetes.io/os"}], ids=str)
def test_the_pods_on_each_node_add_up_to_its_figures(options):
    change = [*running("web", "aab", cpu="500m"), *running("db", "ab", cpu="250m"), deployment("web", 4, cpu="400m")]
    drawn = picture(berth.plan, change, options)
    listed = Counter(row.after for row in drawn.pods if row.after)
    assert listed.total() == 6
    assert listed == +Counter({name: usage.requested[2] for name, usage in drawn.endings[0].nodes.items()})
