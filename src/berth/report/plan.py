"""Renders a plan as a report for people, and as JSON."""

from collections import Counter
from collections.abc import Iterator, Sequence

from berth.base.text import counted, some
from berth.model.workloads import WorkloadRef
from berth.report.blocks import Document, Line, Report, Section, Table, Tone
from berth.report.findings import finding_lines, last_line, result_fields, stuck_documents, stuck_sections
from berth.report.losses import loss_blocks, loss_document
from berth.report.reasons import fix_document, fix_lines, pod_fields, reason_lines
from berth.report.upgrade import upgrade_document, upgrade_section
from berth.whatif.explain import ExplainedPod
from berth.whatif.outcome import NEVER_CREATED, PlannedPod, Rollout
from berth.whatif.plan import Plan

_ROWS_SHOWN = 30
_FAILURES_SHOWN = 20


def plan_report(plan: Plan, *, for_page: bool = False) -> Report:
    """Return the plan as a report.

    For a terminal, the table is short and the problems come last. For a web page, the problems come first and
    everything is listed.
    """
    subject = [pod for pod in plan.pods if pod.is_subject]
    workloads: dict[WorkloadRef, list[PlannedPod]] = {}
    for pod in subject:
        workloads.setdefault(pod.workload, []).append(pod)
    explained = {pod.workload: pod for pod in plan.unplaced}
    failed = [pods for pods in workloads.values() if not all(pod.node for pod in pods)]
    rollouts = {rollout.workload: rollout for rollout in plan.rollouts if not rollout.finishes}
    detailed = {pods[0].workload: pods for pods in failed[: None if for_page else _FAILURES_SHOWN]}
    problems = [_failure(pods, explained.get(name), rollouts.get(name)) for name, pods in detailed.items()]
    problems += [
        _stuck(rollout, explained.get(name) if name in detailed else None) for name, rollout in rollouts.items()
    ]
    shown = {pods[0].workload for pods in failed} | rollouts.keys()
    problems += stuck_sections(workload for workload in plan.stuck if workload.object not in shown)
    placed = [pods for pods in workloads.values() if all(pod.node for pod in pods)]
    summary = [Section("", list(_summary(plan, failed + placed, None if for_page else _ROWS_SHOWN)))]
    if plan.losses:
        blocks = loss_blocks(plan.losses, None if for_page else _ROWS_SHOWN, reasons=False)
        summary.append(Section("What the outage costs", list(blocks)))
    if plan.upgrade:
        summary.append(upgrade_section(plan.upgrade, None if for_page else _ROWS_SHOWN))
    if growing := [group for group in plan.node_groups if group.add]:
        rows = [(group.group, f"+{group.add}", group.reason) for group in growing]
        summary.append(Section("Nodes to add", [Table(("group", "nodes", "why"), rows)], "warning"))
    summary.append(Section("Images", [Line(note, "warning") for note in plan.notes]))
    summary = [section for section in summary if section.blocks]
    sections = problems + summary if for_page else summary + problems
    return Report(
        last_line(plan, _verdict(plan, subject)),
        sections,
        finding_lines(plan.findings),
    )


def plan_document(plan: Plan) -> Document:
    """Return the plan as a JSON document."""
    return {
        **result_fields(plan),
        "stuck": stuck_documents(plan.stuck),
        "notes": plan.notes,
        "losses": [loss_document(loss) for loss in plan.losses],
        "upgrade": plan.upgrade and upgrade_document(plan.upgrade),
        "pods": map(_pod_document, plan.pods),
        "nodeGroups": [{"name": group.group, "add": group.add, "reason": group.reason} for group in plan.node_groups],
        "rollouts": [
            {
                "workload": rollout.workload._asdict(),
                "finishes": rollout.finishes,
                "updated": rollout.updated,
                "old": rollout.old,
                "message": rollout.message,
                "advice": rollout.advice,
            }
            for rollout in plan.rollouts
        ],
        "fixes": [
            {
                "workload": pod.workload._asdict(),
                "causes": pod.causes,
                "fixes": [fix_document(fix) for fix in pod.fixes],
            }
            for pod in plan.unplaced
        ],
    }


def _pod_document(pod: PlannedPod) -> Document:
    return {**pod_fields(pod), "victims": pod.victims, "from": pod.from_, "blockedBy": pod.blocked_by}


def _verdict(plan: Plan, subject: list[PlannedPod]) -> Line:
    noun = "displaced pod" if subject and all(pod.origin for pod in subject) else "pod"
    if (upgrade := plan.upgrade) and upgrade.stalls_at:
        done = f"{upgrade.replaced:,} of {counted(upgrade.old_nodes, 'node')} replaced"
        return Line(f"The upgrade would stall at {upgrade.stalls_at}, with {done}.", "bad")
    if stuck := sum(not rollout.finishes for rollout in plan.rollouts):
        return Line(f"{counted(stuck, 'rollout')} would never finish.", "bad")
    if unplaced := sum(not pod.node for pod in subject):
        return Line(f"{unplaced:,} of {counted(len(subject), noun)} cannot be placed.", "bad")
    if plan.stuck:
        return Line(f"The change would get stuck at {some([str(workload.object) for workload in plan.stuck])}.", "bad")
    if upgrade:
        return Line("The upgrade finishes, and every evicted pod runs again.", "good")
    if not subject:
        return Line("No pod needs a node.", "good")
    return Line(f"The {noun} fits." if len(subject) == 1 else f"All {counted(len(subject), noun)} fit.", "good")


def _summary(plan: Plan, workloads: list[list[PlannedPod]], most: int | None) -> Iterator[Line | Table]:
    for verb, nodes in (("Draining", plan.drained), ("Losing", plan.lost)):
        if nodes:
            yield Line(f"{verb} {counted(len(nodes), 'node')}: {some(nodes)}")
    if workloads:
        shown = workloads[:most]
        rows = [(str(pods[0].workload), _placed(pods), _where(plan, pods)) for pods in shown]
        yield Table(("workload", "placed", "where"), rows, [_tone(pods) for pods in shown])
        if rest := [pod for pods in workloads[len(shown) :] for pod in pods]:
            more = counted(len(workloads) - len(shown), "more workload")
            yield Line(f"{more}, {_placed(rest)} placed. Use -o json or -o html to see all.", "quiet")
    if others := [pod for pod in plan.pods if not pod.is_subject]:
        yield Line(f"Other pods that need a node: {_placed(others)} placed.", "quiet")


def _placed(pods: Sequence[PlannedPod]) -> str:
    return f"{sum(bool(pod.node) for pod in pods):,}/{len(pods):,}"


def _tone(pods: list[PlannedPod]) -> Tone:
    if not all(pod.node for pod in pods):
        return "bad"
    return "warning" if any(pod.victims for pod in pods) else "plain"


def _where(plan: Plan, pods: list[PlannedPod]) -> str:
    nodes = Counter(pod.node for pod in pods if pod.node)
    if len(nodes) <= 3 or not nodes.keys() <= plan.after.keys():
        return some([name if number == 1 else f"{name} ({number})" for name, number in sorted(nodes.items())]) or "-"
    zones = {plan.after[name].zone for name in nodes} - {""}
    architectures = Counter(plan.after[name].architecture or "other" for name in nodes.elements())
    mix = ", ".join(f"{number:,} on {name}" for name, number in architectures.most_common())
    return counted(len(nodes), "node") + (f" in {counted(len(zones), 'zone')}" if zones else "") + f": {mix}"


def _failure(pods: list[PlannedPod], explained: ExplainedPod | None, rollout: Rollout | None) -> Section:
    unplaced = [pod for pod in pods if not pod.node]
    lines = []
    if explained:
        lines.append(Line(explained.message or ""))
        lines += [*reason_lines(explained.nodes), *fix_lines(explained, "the next pod" if unplaced[1:] else "it")]
    others: dict[str, list[str]] = {}
    for pod in unplaced:
        is_told_later = rollout and (pod.message or "").startswith(NEVER_CREATED)
        if pod.message and not (explained and pod.message.startswith("0/")) and not is_told_later:
            others.setdefault(pod.message, []).append(pod.name)
    lines += [Line(f"{some(names)}: {message}") for message, names in list(others.items())[:3]]
    return Section(f"{pods[0].workload}: {len(unplaced):,} of {counted(len(pods), 'pod')} unplaced", lines, "bad")


def _stuck(rollout: Rollout, explained: ExplainedPod | None) -> Section:
    """The scheduler's message for the `explained` pod has been printed already."""
    cause = rollout.message or ""
    if explained and explained.message:
        cause = cause.replace(f": {explained.message}", " fits no node.")
    progress = f"{rollout.updated:,} of {rollout.replicas:,} pods updated and {counted(rollout.old, 'old pod')} left"
    lines = [Line(f"It stops with {progress}."), Line(f"The cause: {cause}")]
    if rollout.advice:
        lines.append(Line(rollout.advice, "good"))
    return Section(f"{rollout.workload}: the rollout would get stuck", lines, "bad")
