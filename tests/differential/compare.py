"""Puts the same questions to Berth and to kube-scheduler, and lists where the answers differ."""

import json
import re

from typer.testing import CliRunner

from berth.cli.main import app
from tests.differential.world import key_of


def compare(case, upstream, folder, coverage):
    """Return the differences, as sentences. `folder` is left holding the files that Berth read."""
    upstream.load(case)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(case.config, indent=1))
    _write_list(folder / "cluster.json", upstream.dump())
    differences = []
    for step, pod, verdict, problem in (*_explained(case, upstream, folder), *_planned(case, upstream, folder)):
        coverage.count(case, step, pod, verdict)
        if problem:
            differences.append(f"{step} {key_of(pod)}: {problem}")
    return differences


def explain(folder, name, pods):
    """Return `berth explain`'s answers by key, for these pods in the cluster that `folder` holds."""
    return _ask_berth("explain", folder, name, pods)


def explanation_problem(verdict, answer):
    if verdict.refusal or verdict.error:
        return _failure_problem(verdict, answer)
    feasible = {node["name"]: node for node in answer["nodes"] if node["feasible"]}
    if sorted(feasible) != sorted(verdict.scores) and not _took_nomination(verdict, feasible):
        return (
            f"feasible: want {sorted(verdict.scores)} ({verdict.message}), got {sorted(feasible)} ({answer['message']})"
        )
    if not feasible:
        return _failure_problem(verdict, answer) or _preemption_problem(verdict, answer["preemption"])
    for name, wanted in verdict.scores.items():
        got = feasible[name]["scores"]
        if len(verdict.scores) > 1 and _without_zeros(got) != _without_zeros(wanted):
            return f"scores on {name}: want {wanted}, got {got}"
    return _choice_problem(verdict, answer)


def _explained(case, upstream, folder):
    manifests = [pod for pod in case.probes if "status" not in pod]
    answers = explain(folder, "probes", manifests) if manifests else {}
    for pod in case.probes:
        verdict = upstream.ask(pod)
        if "status" in pod:  # Apart from the others, which its nomination would affect.
            if verdict.refusal:
                continue
            answers |= explain(folder, pod["metadata"]["name"], [verdict.served])
        yield "explain", pod, verdict, explanation_problem(verdict, answers[key_of(pod)])


def _planned(case, upstream, folder):
    """Follow Berth's plan on the real cluster, and ask before each step whether it is among the best."""
    pods = {key_of(pod): pod for pod in case.batch}
    answers = _ask_berth("plan", folder, "batch", case.batch) if pods else {}
    assert pods.keys() <= answers.keys(), f"the plan leaves out {pods.keys() - answers.keys()}"
    last_priority = None
    for key, answer in answers.items():
        if key not in pods:
            continue
        first = verdict = upstream.ask(pods[key])
        victims = []
        while verdict.preemption:
            victims += verdict.preemption["victims"]
            upstream.preempt(verdict)
            verdict = upstream.ask({**pods[key], "status": {"nominatedNodeName": verdict.preempted_node}})
        if sorted(victims) != sorted(answer["victims"]):
            problem = f"victims: want {victims} of {first.victims}, got {answer['victims']} on {answer['node']}"
        elif verdict.scores and not verdict.error:
            problem = _choice_problem(verdict, answer)
        else:
            problem = _failure_problem(verdict, answer)
        if verdict.served:
            priority = verdict.served["spec"]["priority"]
            if last_priority is not None and priority > last_priority:
                problem = f"comes after a pod of priority {last_priority}, though its own is {priority}"
            last_priority = priority
        yield "plan", pods[key], first, problem
        if problem:
            return
        if answer["node"]:
            upstream.place(pods[key], answer["node"], verdict)


def _took_nomination(verdict, feasible):
    """kube-scheduler looks at no other node if the nominated one will do, but `explain` still lists them."""
    nominated = verdict.served["status"].get("nominatedNodeName")
    return nominated in feasible and [*verdict.scores] == [nominated]


def _choice_problem(verdict, answer):
    if answer["node"] not in verdict.best:
        return f"node: want one of {verdict.best} by {verdict.scores}, got {answer['node']} ({answer['message']})"
    return None


def _failure_problem(verdict, answer):
    wanted, got = verdict.message or verdict.refusal or verdict.error, answer["message"] or ""
    if answer["node"] is not None:
        return f"want no node ({wanted}), got {answer['node']}"
    if verdict.refusal:
        # The server names the pod first, and lists several faults in no fixed order.
        faults = re.split(r", (?!but)", wanted.partition(" is forbidden: ")[2].strip("[]"))
        same = all(fault in got for fault in faults) and not got.startswith("0/")
    else:
        same = got == wanted
    return None if same else f"message: want {wanted!r}, got {got!r}"


def _preemption_problem(verdict, chosen):
    got = chosen and {"node": chosen["node"], "victims": sorted(chosen["victims"])}
    if got != verdict.preemption:
        return f"preemption: want {verdict.preemption} of {verdict.victims}, got {got}"
    return None


def _without_zeros(scores):
    return {plugin: score for plugin, score in scores.items() if score}


def _ask_berth(command, folder, name, pods):
    _write_list(folder / f"{name}.json", pods)
    files = ["-f", folder / "cluster.json", "-f", folder / f"{name}.json", "--scheduler-config", folder / "config.json"]
    result = CliRunner().invoke(app, [command, *map(str, files), "--offline", "-o", "json"], catch_exceptions=False)
    return {f"{pod['namespace']}/{pod['name']}": pod for pod in json.loads(result.stdout)["pods"]}


def _write_list(path, items):
    path.write_text(json.dumps({"apiVersion": "v1", "kind": "List", "items": items}))
