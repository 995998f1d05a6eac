"""The parts that several reports share: why a pod fits no node, what would fix it, and a pod's JSON keys."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from berth.advice.fixes import Fix
from berth.base.text import counted, some
from berth.engine import NodeVerdict
from berth.engine.plugin import Finding
from berth.report.blocks import Document, Line
from berth.whatif.causes import advice_on_refusal, cause_of_refusal
from berth.whatif.explainer import ExplainedPod, is_never_created
from berth.whatif.outcome import PlannedPod

_GROUPS_SHOWN = 6


def failure_lines(pod: ExplainedPod, called: str = "it") -> Iterator[Line]:
    """Yield what follows the scheduler's or the API server's message: the failed rules, the causes and the fixes."""
    message = pod.message or ""
    if cause_of_refusal(message, pod.namespace) or is_never_created(pod):
        advice = advice_on_refusal(message, pod.namespace)
        yield Line("The pod would not be created." + ("" if advice in message else f" To admit it, {advice}."))
        return
    yield from reason_lines(pod.nodes, said=message)
    yield from fix_lines(pod, called)


def reason_lines(verdicts: Sequence[NodeVerdict], said: str = "") -> Iterator[Line]:
    """Yield the rules that the nodes fail. Nodes that fail the same rules are grouped, fewest failures first.

    An error that the message `said` has in full, such as one in a CEL selector, is not repeated.
    """
    groups: dict[tuple[int, tuple[str, ...]], list[NodeVerdict]] = {}
    for verdict in verdicts:
        if verdict.objections:
            # A node with no GPU is further from fitting than one whose GPUs are in use, though both fail one rule.
            absent_resources, *_ = verdict.distance
            groups.setdefault((absent_resources, _rules(verdict)), []).append(verdict)
    order = sorted(groups, key=lambda key: (key[0], len(key[1]), -len(groups[key])))
    ranked = [(key[1], groups[key]) for key in order]
    for rules, nodes in ranked[:_GROUPS_SHOWN]:
        yield Line(f"{counted(len(nodes), 'node')}: {some([node.name for node in nodes])}")
        for rule in rules:
            findings = [(n.name, o.finding) for n in nodes for o in n.objections if o.finding.rule == rule]
            is_said = " filter plugin: " in said and said.endswith(rule)
            yield Line("the error above" if is_said else _summed_up(rule, findings), indent=1)
    if rest := [(rules, len(nodes)) for rules, nodes in ranked[_GROUPS_SHOWN:]]:
        by_rule = Counter(rule for rules, number in rest for rule in rules * number)
        yield Line(f"{counted(sum(number for _, number in rest), 'more node')}, failing several of these:")
        yield from (Line(f"{rule} ({number:,})", indent=1) for rule, number in by_rule.most_common(_GROUPS_SHOWN))


def fix_lines(pod: ExplainedPod, called: str = "it") -> Iterator[Line]:
    """Yield the pod's causes, and then its fixes under a heading, which refers to the pod as `called`."""
    yield from (Line(cause, "warning") for cause in pod.causes)
    if pod.fixes:
        yield Line(f"Any one of these would make {called} schedulable:")
        for fix in pod.fixes:
            yield Line(fix.description + ("" if fix.add_node else f" (it then fits {fix.node})"), "good", indent=1)
    elif not (pod.fits or (pod.message or "").startswith("gang ")):  # No change is tried for a gang.
        yield Line(f"No fix was found: none of the changes that Berth tried makes {called} schedulable.", "warning")


def not_worked_out(advice: str) -> Line:
    """Return the line that stands in for the reasons and fixes of a workload that came too late in a long list."""
    return Line(
        f"Reasons by node and fixes were not worked out, since so many workloads need them. {advice}", "warning"
    )


def pod_fields(pod: PlannedPod | ExplainedPod) -> Document:
    """Return the JSON keys that a pod has in both `plan` and `explain`."""
    return {
        "namespace": pod.namespace,
        "name": pod.name,
        "workload": pod.workload._asdict(),
        "subject": pod.subject,
        "node": pod.node,
        "message": pod.message,
        "devices": pod.devices,
    }


def fix_document(fix: Fix) -> Document:
    """Return a fix as JSON."""
    return {
        "description": fix.description,
        "node": fix.node,
        "edits": [edit._asdict() for edit in fix.edits_],
        "uncordon": fix.uncordon,
        "movePod": fix.move_pod,
        "addNode": fix.add_node_,
    }


def _sentence(finding: Finding) -> str:
    return f"{finding.rule}, {finding.detail}" if finding.detail else finding.rule


def _rules(verdict: NodeVerdict) -> tuple[str, ...]:
    """Return the rules that a node fails.

    Replicas with anti-affinity to each other fail two rules because of the same pod. Only the first is kept.
    """
    rules: dict[object, str] = {}
    for objection in verdict.objections:
        rules.setdefault(
            (objection.plugin, objection.finding.culprit or objection.finding.rule), objection.finding.rule
        )
    return tuple(dict.fromkeys(rules.values()))


def _summed_up(rule: str, findings: list[tuple[str, Finding]]) -> str:
    """Describe how a group of nodes fails one rule. If their details differ, give those of the closest node."""
    details = list(dict.fromkeys(finding.detail for _, finding in findings))
    name, nearest = min(findings, key=lambda item: item[1].gap)
    if len(details) == 1:
        return _sentence(nearest)
    if not nearest.gap:
        return f"{_sentence(nearest)} (on {name}, for example)"
    if amounts := re.fullmatch(r"(\S+) free(?: of (?:only )?(.+))?", nearest.detail):
        return f"{rule}; the most that any of these has free is {' of '.join(filter(None, amounts.groups()))} ({name})"
    return f"{rule}; on the closest of these ({name}): {nearest.detail}"
