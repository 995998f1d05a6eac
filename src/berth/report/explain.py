"""Renders an explanation as a report for people, and as JSON."""

from collections.abc import Iterator

from berth.base.text import counted, some
from berth.engine import NodeVerdict
from berth.model.diagnostics import Code
from berth.report.blocks import Document, Lazy, Line, Report, Section, Table, Tone
from berth.report.findings import finding_lines, last_line, refused_line, result_fields, stuck_documents, stuck_sections
from berth.report.reasons import failure_lines, fix_document, pod_fields
from berth.report.triage import cause_document, triage_table
from berth.whatif.explain import Explanation
from berth.whatif.explainer import ExplainedPod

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


def explanation_report(
    explanation: Explanation, *, wide: bool = False, most: int | None = None, for_page: bool = False
) -> Report:
    """Return the explanation as a report, with the reasons and fixes of the first `most` results.

    With no names it starts with the table of causes, and the sections on the workloads are detail if there are several.
    Replicas with the same result share one section. `wide` adds a row for each pod. A web page has every section.
    """
    subject = [pod for pod in explanation.pods if pod.is_subject]
    cases: dict[object, list[ExplainedPod]] = {}
    for pod in sorted(subject, key=lambda pod: pod.fits):
        cases.setdefault((pod.workload, pod.message, pod.notes), []).append(pod)
    most, results = most or _CASES_SHOWN, list(cases.values())
    causes = () if explanation.is_named else explanation.triage
    is_overview = bool(causes) and len({pod.workload for pod in subject}) > 1
    sections = [Section("", [triage_table(causes, most)])] if causes else []
    shown = results if for_page else results[:most]
    sections += [_section(pods, detail=is_overview) for pods in shown]
    if rows := [(str(pods[0].workload), f"{len(pods):,}", _outcome(pods[0])) for pods in results[len(shown) :]]:
        table = Table(("workload", "pods", "outcome"), rows, most=_CASES_SHOWN, noun="workload")
        sections.append(Section("More (name one to see its details)", [table], detail=is_overview))
    if wide and subject:
        listed = [(f"{pod.namespace}/{pod.name}", str(pod.workload), _outcome(pod)) for pod in subject]
        sections.append(Section("", [Table(("pod", "workload", "outcome"), listed)]))
    if asides := list(_asides(explanation, subject, has_details=not is_overview or for_page)):
        sections.append(Section("", asides))
    sections += stuck_sections(explanation.stuck)
    seen = refused_line(explanation.stuck) if explanation.stuck else _verdict(explanation, subject)
    triaged = {name for cause in causes for name in cause.workloads} - {stuck.object for stuck in explanation.stuck}
    return Report(last_line(explanation, seen), sections, finding_lines(explanation.findings), triaged=triaged)


def _asides(explanation: Explanation, subject: list[ExplainedPod], *, has_details: bool) -> Iterator[Line]:
    if not has_details:
        name = explanation.triage[0].workloads[0].key
        yield Line(f"Each fix is for one pod. For the details: berth explain {name}", "quiet")
    if others := len(explanation.pods) - len(subject):
        yield Line(f"Not shown: {counted(others, 'other unplaced pod')}, not from these manifests.", "quiet")
    if explanation.left_out:
        yield Line(
            f"Not shown: {counted(explanation.left_out, 'other pod')} with no node, which the filter leaves out.",
            "quiet",
        )
    if explanation.starting and has_details:
        yield Line(f"Pending, though bound to a node: {some(explanation.starting)}. Name one to see why.")


def explanation_document(explanation: Explanation) -> Document:
    """Return the explanation as a JSON document. `pods` is an iterator, because each pod lists every node."""
    return {
        **result_fields(explanation),
        "stuck": stuck_documents(explanation.stuck),
        "triage": map(cause_document, explanation.triage),
        "pods": map(_pod_document, explanation.pods),
    }


def _verdict(explanation: Explanation, pods: list[ExplainedPod]) -> Line:
    scope, unlisted = explanation.scope if explanation.left_out or not pods else "", explanation.unlisted
    held = 0 if explanation.is_named else sum(cause.pods for cause in explanation.triage if cause.blocked)
    if stuck := sum(not pod.fits for pod in pods) + unlisted:
        more = f", and {held - stuck:,} more cannot start for another reason" if held > stuck else ""
        return Line(f"{stuck:,} of {counted(len(pods) + unlisted, 'pod')} cannot be placed{more}.", "bad")
    but = f", but {counted(held, 'pod')} cannot start for another reason" if held else ""
    tone: Tone = "warning" if held else "good"
    if not pods:
        return Line(f"No pod{scope} is waiting for a node{but}.", tone)
    if any(finding.code == Code.REPLICAS_DO_NOT_FIT for finding in explanation.findings):
        return Line(f"Each of the {len(pods):,} pods fits on its own, but they do not all fit together.", "warning")
    if len(pods) == 1:
        return Line(f"The pod{scope} fits{but}.", tone)
    return Line(f"Each of the {len(pods):,} pods{scope} fits when checked on its own{but}.", tone)


def _section(pods: list[ExplainedPod], *, detail: bool) -> Section:
    pod = pods[0]
    title = f"{pod.namespace}/{pod.name}"
    if pod.workload.kind != "Pod":
        title += f" ({pod.workload.kind} {pod.workload.name}" + (
            f", and {len(pods) - 1:,} more like it)" if pods[1:] else ")"
        )
    tone: Tone = "good" if pod.node else "warning" if pod.fits else "bad"
    return Section(f"{title}: {_outcome(pod)}", Lazy(lambda: _details(pod)), tone, detail)


def _outcome(pod: ExplainedPod) -> str:
    if pod.new_node_from:
        return f"fits a new node from {pod.new_node_from}"
    return f"fits {pod.node}" if pod.node else "fits by preempting" if pod.preemption else "does not fit"


def _details(pod: ExplainedPod) -> Iterator[Line | Table]:
    if pod.message:
        yield Line(pod.message)
    yield from (Line(note, "warning") for note in pod.notes)
    if pod.devices:
        names = [f"{device.driver}/{device.pool}/{device.device}" for device in pod.devices]
        yield Line(f"Devices on {pod.node}: {some(names, 8)}.")
    if pod.preemption:
        yield Line(f"It would preempt {some(pod.preemption.victims, 5)} on {pod.preemption.node}.", "warning")
    feasible = [node for node in pod.nodes if node.feasible]
    if feasible and not pod.node:
        yield Line(f"Without its gang, it would fit {len(feasible):,} of {counted(len(pod.nodes), 'node')}.")
    elif feasible:
        yield Line(f"{len(feasible):,} of {counted(len(pod.nodes), 'node')} passed the filters. The highest scores:")
        yield _scores(sorted(feasible, key=lambda node: (-node.total, node.name != pod.node))[:_BEST_NODES_SHOWN])
        if len(feasible) < len(pod.nodes):
            yield Line("The other nodes:")
    yield from failure_lines(pod)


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
