"""Puts the same questions to Berth and to kube-scheduler, and lists where the answers differ."""

import json
import re

import msgspec

import berth
from berth.report.explain import explanation_document
from berth.report.json import json_pieces
from tests.differential.world import PRIORITIES, key_of


def compare(case, upstream, folder, coverage):
    """Return the differences, as sentences. `folder` is left holding the files that Berth read."""
    upstream.load(case)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(case.config, indent=1))
    _write_list(folder / "cluster.json", upstream.dump())
    differences = []
    for step, pod, cycle, problem in (*_explained(case, upstream, folder), *_planned(case, upstream, folder)):
        coverage.count(case, step, pod, cycle)
        if problem:
            differences.append(f"{step} {key_of(pod)}: {problem}")
    return differences


def _explanation_problem(cycle, answer):
    if cycle.refusal or cycle.error:
        return _failure_problem(cycle, answer)
    feasible = {node["name"]: node for node in answer["nodes"] if node["feasible"]}
    if sorted(feasible) != sorted(cycle.scores) and not _took_nomination(cycle, feasible):
        return f"feasible: want {sorted(cycle.scores)} ({cycle.message}), got {sorted(feasible)} ({answer['message']})"
    if not feasible:
        return _failure_problem(cycle, answer) or _preemption_problem(cycle, answer["preemption"])
    for name, wanted in cycle.scores.items():
        got = feasible[name]["scores"]
        if len(cycle.scores) > 1 and _without_zeros(got) != _without_zeros(wanted):
            return f"scores on {name}: want {wanted}, got {got}"
    return _choice_problem(cycle, answer)


def _explained(case, upstream, folder):
    manifests = [pod for pod in case.probes if "status" not in pod]
    answers = _explain(upstream, folder, "probes", manifests) if manifests else {}
    simulation = _load(upstream, folder, "probes", manifests) if case.has_fixed_device_order else None
    for pod in case.probes:
        cycle = upstream.ask(pod)
        if "status" in pod:  # Apart from the others, which its nomination would affect.
            if cycle.refusal:
                continue
            answers |= _explain(upstream, folder, pod["metadata"]["name"], [cycle.live])
        problem = _explanation_problem(cycle, answers[key_of(pod)])
        if problem and cycle.error and cycle.error in _messages_by_node(upstream, folder, pod):
            problem = None  # kube-scheduler filters nodes side by side, and reports whichever error comes first.
        yield "explain", pod, cycle, problem or (simulation and _allocation_problem(cycle, simulation, key_of(pod)))


def _messages_by_node(upstream, folder, document):
    simulation = _load(upstream, folder, "one-probe", [document])
    simulation.show_desired_state()
    engine, pods = simulation.engine, [pod for pod in simulation.unplaced if pod.key == key_of(document)]
    if not any(engine.decide(pod).failure for pod in pods):
        return set()
    return {engine.decide(pod, among=[node.name]).message for pod in pods for node in engine.nodes()}


def _allocation_problem(cycle, simulation, key):
    """Compare the whole `status.allocation` of each claim, on the node that kube-scheduler chose."""
    if not cycle.allocations:
        return None
    [pod] = [pod for pod in simulation.unplaced if pod.key == key]
    bindings = simulation.engine.decide(pod, among=[cycle.node]).claim_bindings
    got = {binding.claim.key: binding.allocation for binding in bindings if not binding.claim.status.allocation}
    got = json.loads(msgspec.json.encode(got))
    return None if got == cycle.allocations else f"devices on {cycle.node}: want {cycle.allocations}, got {got}"


def _planned(case, upstream, folder):
    """Follow Berth's plan on the real cluster, and ask before each step whether it is among the best."""
    pods = {key_of(pod): pod for pod in case.batch}
    answers = _plan(upstream, folder, case.batch) if pods else {}
    assert pods.keys() <= answers.keys(), f"the plan leaves out {pods.keys() - answers.keys()}"
    steps = {key: answer for key, answer in answers.items() if key in pods}
    if any(pods.keys() & answer["victims"] for answer in steps.values()):
        return  # The plan shows only where such a victim ends up, so it cannot be followed.
    to_place = [key for key, answer in steps.items() if answer["node"]]
    left_out = []
    for key, answer in steps.items():
        # A pod may come after one of lower priority only if it has to wait for something.
        passed_over = [pods[other] for other in to_place if _priority(pods[other]) > _priority(pods[key])]
        first, last, problem = _step(upstream, pods[key], answer, passed_over, is_final=not to_place)
        yield "plan", pods[key], first, problem
        if problem:
            return
        if answer["node"]:
            upstream.place(pods[key], answer["node"], last)
            to_place.remove(key)
        elif to_place:
            left_out.append(pods[key])
    for pod in left_out:
        cycle = upstream.ask(pod)
        if _can_run(cycle):
            yield "plan", pod, cycle, "is left out, but fits once the others are placed"
        else:
            yield "plan", pod, cycle, _failure_problem(cycle, steps[key_of(pod)])


def _step(upstream, pod, answer, passed_over, *, is_final):
    """Return the pod's first cycle, its cycle after any preemption, and what is wrong with Berth's answer.

    A plan words a failure for its end state, so the message is compared only if the cluster `is_final`.
    """
    first = cycle = upstream.ask(pod)
    for other in passed_over:
        if _can_run(upstream.ask(other)):
            return first, cycle, f"comes before {key_of(other)}, which has a higher priority and fits"
    victims = []
    while cycle.preemption:
        victims += cycle.preemption["victims"]
        upstream.preempt(cycle)
        cycle = upstream.ask({**pod, "status": {"nominatedNodeName": cycle.preempted_node}})
    if sorted(victims) != sorted(answer["victims"]):
        return (
            first,
            cycle,
            f"victims: want {victims} of {first.victims}, got {answer['victims']} on {answer['node']}",
        )
    if not (is_final or answer["node"] or _can_run(cycle)):
        return first, cycle, None
    return first, cycle, (_choice_problem if _can_run(cycle) else _failure_problem)(cycle, answer)


def _can_run(cycle):
    return bool(cycle.scores or cycle.preemption) and not cycle.error


def _priority(pod):
    return PRIORITIES.get(pod["spec"].get("priorityClassName"), PRIORITIES["usual"])


def _took_nomination(cycle, feasible):
    """kube-scheduler looks at no other node if the nominated one will do, but `explain` still lists them."""
    nominated = cycle.live["status"].get("nominatedNodeName")
    return nominated in feasible and [*cycle.scores] == [nominated]


def _choice_problem(cycle, answer):
    if answer["node"] not in cycle.best:
        return f"node: want one of {cycle.best} by {cycle.scores}, got {answer['node']} ({answer['message']})"
    return None


def _failure_problem(cycle, answer):
    wanted, got = cycle.message or cycle.refusal or cycle.error, answer["message"] or ""
    if answer["node"] is not None:
        return f"want no node ({wanted}), got {answer['node']}"
    if cycle.refusal:
        # The server names the pod first, and lists several faults in no fixed order.
        faults = re.split(r", (?!but)", wanted.partition(" is forbidden: ")[2].strip("[]"))
        same = all(fault in got for fault in faults) and not got.startswith("0/")
    else:
        same = got == wanted
    return None if same else f"message: want {wanted!r}, got {got!r}"


def _preemption_problem(cycle, chosen):
    got = chosen and {"node": chosen["node"], "victims": sorted(chosen["victims"])}
    if got != cycle.preemption:
        return f"preemption: want {cycle.preemption} of {cycle.victims}, got {got}"
    return None


def _without_zeros(scores):
    return {plugin: score for plugin, score in scores.items() if score}


def _explain(upstream, folder, name, pods):
    return _by_key(explanation_document(berth.explain(_load(upstream, folder, name, pods))))


def _plan(upstream, folder, pods):
    """Schedule the pods as `plan` does, but with no controller or kubelet at work, since the server has none."""
    simulation = _load(upstream, folder, "batch", pods)
    simulation.show_desired_state()
    simulator = simulation.simulator()
    simulator.schedule(pod for pod in simulation.unplaced if simulation.is_applied(pod))
    answers = {
        key: {"node": decision.node, "message": decision.message, "victims": [pod.key for pod in decision.victims]}
        for key, decision in simulator.decisions().items()
    }
    refused = simulation.desired.refused
    return answers | {each.pod.key: {"node": None, "message": each.reason, "victims": []} for each in refused}


def _load(upstream, folder, name, pods):
    _write_list(folder / f"{name}.json", pods)
    return berth.load(
        folder / "cluster.json",
        folder / f"{name}.json",
        scheduler_config=folder / "config.json",
        offline=True,
        kubernetes_version=upstream.version,
    )


def _by_key(document):
    """Return the pods of what `-o json` prints."""
    return {f"{pod['namespace']}/{pod['name']}": pod for pod in json.loads(b"".join(json_pieces(document)))["pods"]}


def _write_list(path, items):
    path.write_text(json.dumps({"apiVersion": "v1", "kind": "List", "items": items}))
