import json
import re

import berth
from berth.report.explain import explanation_document, explanation_report
from berth.report.json import json_pieces
from berth.report.plan import plan_document, plan_report
from berth.report.terminal import print_report
from tests.support.objects import deployment, node, pod
from tests.whatif.questions import served, simulate

HOSTILE = '</script><img src=x onerror="alert(1)">[bold]\x1b[2J\u202e'


def hostile_plan():
    cluster = served(node(HOSTILE, zone=HOSTILE)), served(pod(HOSTILE, cpu=1)), served(pod(f"big{HOSTILE}", cpu=9))
    return berth.plan(simulate(*cluster))


def test_names_stay_text_in_a_terminal(capsys):
    print_report(plan_report(hostile_plan()), [HOSTILE])
    printed = capsys.readouterr().out
    assert "[bold]\\x1b[2J\\u202e" in printed
    assert printed.replace("\n", "").isprintable()


def test_many_nodes_and_replicas_fit_one_screen(capsys):
    taint = [{"key": "t", "effect": "NoSchedule"}]
    nodes = [node(f"n{n}", cpu=f"{1000 + n}m", taints=taint * (n % 2), labels={"disk": f"d{n}"}) for n in range(500)]
    simulation = simulate(*nodes, deployment("big", 200, cpu=2), deployment("small", 200, cpu="10m"))
    for report in (
        plan_report(berth.plan(simulation)),
        explanation_report(berth.explain(simulation, "deploy/big")),
    ):
        print_report(report, [])
        lines = capsys.readouterr().out.splitlines()
        assert len(lines) <= 24
        assert any(
            re.fullmatch(r" +needs 2 cpu; the most that any of these has free is \S+ of .+ \(n49[89]\)", line)
            for line in lines
        )


def test_the_json_has_the_keys_of_the_contract():
    simulation = simulate(node("n"), pod("p", cpu=9))
    [planned] = json.loads(b"".join(json_pieces(plan_document(berth.plan(simulation)))))["pods"]
    [explained] = json.loads(b"".join(json_pieces(explanation_document(berth.explain(simulation)))))["pods"]
    assert planned.items() >= {"namespace": "default", "name": "p", "node": None, "victims": []}.items()
    assert planned["message"] == explained["message"]
    assert explained["message"].startswith("0/1 nodes are available: 1 Insufficient cpu.")
    assert explained["nodes"] == [
        {
            "name": "n",
            "feasible": False,
            "reasons": ["Insufficient cpu"],
            "details": ["needs 9 cpu, 4 free of only 4"],
            "scores": {},
            "total": 0,
        }
    ]
