"""Renders a plan as a report for people, and as JSON."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from dataclasses import replace

from berth.base.text import counted, some
from berth.model.workloads import WorkloadRef
from berth.report.blocks import Document, Line, Report, Section, Table, Tone, long_list
from berth.report.findings import finding_lines, last_line, result_fields, stuck_documents, stuck_sections
from berth.report.losses import loss_blocks, loss_document
from berth.report.reasons import failure_lines, fix_document, not_worked_out, pod_fields
from berth.report.triage import triage_table
from berth.report.upgrade import upgrade_document, upgrade_section
from berth.whatif.causes import advice_on_refusal
from berth.whatif.explainer import ExplainedPod
from berth.whatif.outcome import NEVER_CREATED, PlannedPod, Rollout
from berth.whatif.plan import Plan
from berth.whatif.triage import unplaced_by_cause

_ROWS_SHOWN = 10
_FAILURES_IN_FULL = 3


def plan_report(
    plan: Plan, *, for_page: bool = False, wide: bool = False, selected: Set[WorkloadRef] | None = None
) -> Report:
    """Return the plan as a report. The problems come last, near the verdict, but first in a web page.

    Only the `selected` workloads are listed, though the verdict is on all. `wide` adds a row for each pod.
    """

    def is_shown(name: WorkloadRef) -> bool:
        return selected is None or name in selected

    subject = [pod for pod in plan.pods if pod.is_subject]
    workloads: dict[WorkloadRef, list[PlannedPod]] = {}
    for pod in subject:
        if is_shown(pod.workload):
            workloads.setdefault(pod.workload, []).append(pod)
    failed = [pods for pods in workloads.values() if not all(pod.node for pod in pods)]
    placed = [pods for pods in workloads.values() if all(pod.node for pod in pods)]
    summary = [Section("", list(_summary(plan, failed + placed)))]
    if losses := [loss for loss in plan.losses if is_shown(loss.workload)]:
        summary.append(Section("What the outage costs", list(loss_blocks(losses, _ROWS_SHOWN, reasons=False))))
    if plan.upgrade:
        summary.append(upgrade_section(plan.upgrade, _ROWS_SHOWN))
    if growing := [group for group in plan.node_groups if group.add]:
        rows = [(group.group, f"+{group.add}", group.reason) for group in growing]
        summary.append(Section("Nodes to add", [Table(("group", "nodes", "why"), rows)], "warning"))
    summary.append(Section("Images", list(long_list(([Line(note, "warning")] for note in plan.notes), _ROWS_SHOWN))))
    if wide and workloads:
        summary.append(Section("", [_pod_table([pod for pods in failed + placed for pod in pods])]))
    summary = [section for section in summary if section.blocks]
    problems = list(_problems(plan, failed, is_shown, for_page=for_page))
    if selected is not None:
        problems.append(Section("", list(_left_out(plan, subject, selected))))
    sections = problems + summary if for_page else summary + problems
    return Report(last_line(plan, _verdict(plan, subject)), sections, finding_lines(plan.findings))


def _problems(
    plan: Plan, failed: list[list[PlannedPod]], is_shown: Callable[[WorkloadRef], bool], *, for_page: bool
) -> Iterator[Section]:
    """When many workloads fail, one table has their causes, and the section on each is detail."""
    explained = {pod.workload: pod for pod in plan.unplaced}
    rollouts = {rollout.workload: rollout for rollout in plan.rollouts if not rollout.finishes}
    if are_many := len(failed) > _FAILURES_IN_FULL:
        hint = Line(
            f"Each fix is for one pod. For the details, {'open a workload' if for_page else 'add --show-all'}.", "quiet"
        )
        yield Section("Why pods cannot be placed", [triage_table(unplaced_by_cause(plan, is_shown)), hint], "bad")
    for pods in failed:
        name = pods[0].workload
        yield replace(_failure(pods, explained.get(name), rollouts.get(name), for_page=for_page), detail=are_many)
    listed = {pods[0].workload for pods in failed}
    stuck = [rollout for name, rollout in rollouts.items() if is_shown(name)]
    for position, rollout in enumerate(stuck):
        is_told = rollout.workload in listed and not are_many
        section = _stuck(rollout, explained.get(rollout.workload) if is_told else None)
        yield replace(section, detail=position >= _FAILURES_IN_FULL)
    if rest := [str(rollout.workload) for rollout in stuck[_FAILURES_IN_FULL:]]:
        yield Section("", [Line(f"The rollout would also get stuck for {some(rest)}.", "bad")])
    told = listed | rollouts.keys() | {pod.workload for pod in plan.pods if pod.is_subject and not pod.node}
    yield from stuck_sections(workload for workload in plan.stuck if workload.object not in told)


def _left_out(plan: Plan, subject: list[PlannedPod], selected: Set[WorkloadRef]) -> Iterator[Line]:
    others = [pod for pod in subject if pod.workload not in selected]
    if len(others) == len(subject):
        yield Line("The plan places no pod that matches the selector.", "warning")
    yield Line(f"Not shown: {counted(len(others), 'pod')} that the selector leaves out.", "quiet")
    failing = [pod.workload for pod in others if not pod.node]
    failing += [rollout.workload for rollout in plan.rollouts if not (rollout.finishes or rollout.workload in selected)]
    if names := list(dict.fromkeys(map(str, failing))):
        yield Line(f"Of those, these fail, and count for the verdict: {some(names)}.", "bad")


def _pod_table(pods: Sequence[PlannedPod]) -> Table:
    rows = [
        (f"{pod.namespace}/{pod.name}", pod.origin or "-", pod.node or "-", some(pod.victims) or "-") for pod in pods
    ]
    return Table(("pod", "from", "node", "preempts"), rows, [_tone([pod]) for pod in pods])


def plan_document(plan: Plan, selected: Set[WorkloadRef] | None = None) -> Document:
    """Return the plan as a JSON document. It lists the pods of the `selected` workloads, and any that fail it."""
    pods = (
        pod for pod in plan.pods if selected is None or pod.workload in selected or (pod.is_subject and not pod.node)
    )
    return {
        **result_fields(plan),
        "stuck": stuck_documents(plan.stuck),
        "notes": plan.notes,
        "losses": [loss_document(loss) for loss in plan.losses],
        "upgrade": plan.upgrade and upgrade_document(plan.upgrade),
        "pods": map(_pod_document, pods),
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
        return Line("The change itself leaves no pod without a node." if plan.pods else "No pod needs a node.", "good")
    return Line(f"The {noun} fits." if len(subject) == 1 else f"All {counted(len(subject), noun)} fit.", "good")


def _summary(plan: Plan, workloads: list[list[PlannedPod]]) -> Iterator[Line | Table]:
    for verb, nodes in (("Draining", plan.drained), ("Losing", plan.lost)):
        if nodes:
            yield Line(f"{verb} {counted(len(nodes), 'node')}: {some(nodes)}")
    # An outage has a table of its own. A long one is not printed twice.
    harmed = {loss.workload for loss in plan.losses} if len(plan.losses) > _FAILURES_IN_FULL else set()
    if listed := [pods for pods in workloads if pods[0].workload not in harmed]:
        rows = [(str(pods[0].workload), _placed(pods), _where(plan, pods)) for pods in listed]
        yield Table(("workload", "placed", "where"), rows, [_tone(pods) for pods in listed], _ROWS_SHOWN, "workload")
    if others := [pod for pod in plan.pods if not pod.is_subject]:
        yield Line(
            f"Other pods that need a node, which do not count for the verdict: {_placed(others)} placed.", "quiet"
        )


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


def _failure(
    pods: list[PlannedPod], explained: ExplainedPod | None, rollout: Rollout | None, *, for_page: bool
) -> Section:
    unplaced = [pod for pod in pods if not pod.node]
    lines = []
    if explained:
        lines.append(Line(explained.message or ""))
        lines += failure_lines(explained, "the next pod" if unplaced[1:] else "it")
    others: dict[str, list[str]] = {}
    for pod in unplaced:
        is_told_later = rollout and (pod.message or "").startswith(NEVER_CREATED)
        if (
            pod.message
            and not (explained and pod.message.startswith(("0/", explained.message or "0/")))
            and not is_told_later
        ):
            others.setdefault(pod.message, []).append(f"{pod.namespace}/{pod.name}")
    lines += long_list(([Line(f"{some(names)}: {message}")] for message, names in others.items()), 3)
    if not explained and any(message.startswith("0/") for message in others):
        lines.append(not_worked_out("To get them, select this workload with -l."))
    elif advice := [] if rollout else _advice_on_refusals(others, pods[0].namespace):
        lines += advice
    elif for_page and not rollout and (not explained or explained.fits):
        lines.append(Line("No fix was sought: Berth tries changes only for a pod that fits no node.", "quiet"))
    return Section(f"{pods[0].workload}: {len(unplaced):,} of {counted(len(pods), 'pod')} unplaced", lines, "bad")


def _advice_on_refusals(messages: Iterable[str], namespace: str) -> list[Line]:
    """Advice that only repeats a part of the message is left out."""
    advice = ((advice_on_refusal(message, namespace), message) for message in messages)
    return [Line(f"To admit it, {text}.") for text, message in advice if text not in message][:1]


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
