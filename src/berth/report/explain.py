"""Renders an explanation as a report for people, and as JSON."""

from collections.abc import Iterator

from berth.base.text import counted, some
from berth.engine import NodeVerdict
from berth.model.diagnostics import Code
from berth.report.blocks import Document, Line, Report, Section, Table
from berth.report.findings import finding_lines, last_line, refused_line, result_fields, stuck_documents, stuck_sections
from berth.report.reasons import fix_document, fix_lines, pod_fields, reason_lines
from berth.whatif.explain import ExplainedPod, Explanation

_CASES_SHOWN = 10
_BEST_NODES_SHOWN = 3
_SHORT_NAMES = {
    "TaintToleration": "taints",
    "NodeAffinity": "node affinity",
    "NodeResourcesFit": "resources",
    "NodeResourcesBalancedAllocation": "balance",
    "PodTopologySpread": "spread",
    "InterPodAffinity": "pod affinity",
    "ImageLocality": "images",
    "DynamicResources": "devices",
}


def explanation_report(explanation: Explanation) -> Report:
    """Return the explanation as a report. Replicas with the same result share one section."""
    subject = [pod for pod in explanation.pods if pod.is_subject]
    cases: dict[object, list[ExplainedPod]] = {}
    for pod in sorted(subject, key=lambda pod: pod.fits):
        cases.setdefault((pod.workload, pod.message, pod.notes), []).append(pod)
    shown, hidden = list(cases.values())[:_CASES_SHOWN], list(cases.values())[_CASES_SHOWN:]
    sections = [_section(pods) for pods in shown]
    if hidden:
        rows = [(str(pods[0].workload), f"{len(pods):,}", pods[0].message or "fits") for pods in hidden]
        sections.append(
            Section("More workloads (name one to see its details)", [Table(("workload", "pods", "outcome"), rows)])
        )
    asides = []
    if others := len(explanation.pods) - len(subject):
        asides.append(Line(f"Not shown: {counted(others, 'other unplaced pod')}, not from these manifests.", "quiet"))
    if explanation.starting:
        asides.append(Line(f"Pending, though bound to a node: {some(explanation.starting)}. Name one to see why."))
    if asides:
        sections.append(Section("", asides))
    sections += stuck_sections(explanation.stuck)
    seen = refused_line(explanation.stuck) if explanation.stuck else _verdict(explanation, subject)
    return Report(last_line(explanation, seen), sections, finding_lines(explanation.findings))


def explanation_document(explanation: Explanation) -> Document:
    """Return the explanation as a JSON document. `pods` is an iterator, because each pod lists every node."""
    return {
        **result_fields(explanation),
        "stuck": stuck_documents(explanation.stuck),
        "pods": map(_pod_document, explanation.pods),
    }


def _verdict(explanation: Explanation, pods: list[ExplainedPod]) -> Line:
    if not pods:
        return Line("No pod is waiting for a node.", "good")
    if stuck := sum(not pod.fits for pod in pods):
        return Line(f"{stuck:,} of {counted(len(pods), 'pod')} cannot be placed.", "bad")
    if any(finding.code == Code.REPLICAS_DO_NOT_FIT for finding in explanation.findings):
        return Line(f"Each of the {len(pods):,} pods fits on its own, but they do not all fit together.", "warning")
    return Line(
        "The pod fits." if len(pods) == 1 else f"Each of the {len(pods):,} pods fits when checked on its own.", "good"
    )


def _section(pods: list[ExplainedPod]) -> Section:
    pod = pods[0]
    title = f"{pod.namespace}/{pod.name}"
    if pod.workload.kind != "Pod":
        title += f" ({pod.workload.kind} {pod.workload.name}" + (
            f", and {len(pods) - 1:,} more like it)" if pods[1:] else ")"
        )
    outcome = f"fits {pod.node}" if pod.node else "fits by preempting" if pod.preemption else "does not fit"
    if pod.new_node_from:
        outcome = f"fits a new node from {pod.new_node_from}"
    return Section(f"{title}: {outcome}", list(_details(pod)), "good" if pod.node else "warning" if pod.fits else "bad")


def _details(pod: ExplainedPod) -> Iterator[Line | Table]:
    if pod.message:
        yield Line(pod.message)
    yield from (Line(note, "warning") for note in pod.notes)
    if pod.devices:
        names = [f"{device.driver}/{device.pool}/{device.device}" for device in pod.devices]
        yield Line(f"Devices on {pod.node}: {some(names, 8)}.")
    if pod.preemption:
        yield Line(f"It would preempt {some(pod.preemption.victims, 5)} on {pod.preemption.node}.", "warning")
    if feasible := [node for node in pod.nodes if node.feasible]:
        yield Line(f"{len(feasible):,} of {counted(len(pod.nodes), 'node')} passed the filters. The highest scores:")
        yield _scores(sorted(feasible, key=lambda node: (-node.total, node.name != pod.node))[:_BEST_NODES_SHOWN])
        if len(feasible) < len(pod.nodes):
            yield Line("The other nodes:")
    yield from reason_lines(pod.nodes)
    yield from fix_lines(pod)


def _scores(nodes: list[NodeVerdict]) -> Table:
    plugins = [name for name in nodes[0].scores if any(node.scores[name] for node in nodes)]
    rows = [(node.name, str(node.total), *(str(node.scores[name]) for name in plugins)) for node in nodes]
    return Table(("node", "total", *(_SHORT_NAMES.get(name, name) for name in plugins)), rows)


def _pod_document(pod: ExplainedPod) -> Document:
    return {
        **pod_fields(pod),
        "preemption": pod.preemption and {"node": pod.preemption.node, "victims": pod.preemption.victims},
        "newNodeFrom": pod.new_node_from,
        "notes": pod.notes,
        "causes": pod.causes,
        "fixes": [fix_document(fix) for fix in pod.fixes],
        "nodes": [
            {
                "name": node.name,
                "feasible": node.feasible,
                "reasons": node.reasons,
                "details": node.details,
                "scores": node.scores,
                "total": node.total,
            }
            for node in pod.nodes
        ],
    }
