"""Renders the result of `resilience` as a report for people, and as JSON."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from berth.base.text import counted, some
from berth.model.diagnostics import Code
from berth.report.blocks import Document, Line, Report, Section
from berth.report.findings import finding_lines, last_line, result_fields, stuck_documents, stuck_sections
from berth.report.losses import TONES, loss_blocks, loss_document
from berth.whatif.losses import Harm
from berth.whatif.resilience.result import NODE, ZONE, LossScenario, Resilience, Undrainable

_SHOWN_IN_A_TERMINAL = 10
_SHOWN_ON_A_PAGE = 500


def resilience_report(result: Resilience, *, for_page: bool = False) -> Report:
    """Return the result as a report, the greatest harm first."""
    most = _SHOWN_ON_A_PAGE if for_page else _SHOWN_IN_A_TERMINAL
    groups = [list(alike) for _, alike in groupby(result.scenarios, lambda scenario: scenario.group)]
    harmful = [alike for alike in groups if alike[0].harmed]
    sections = stuck_sections(result.stuck)
    for alike in harmful[:most]:
        blocks = list(loss_blocks(alike[0].harmed, most))
        sections.append(Section(f"Losing {_places(alike)}", blocks, TONES[alike[0].harm]))
    lines = []
    if rest := sum(map(len, harmful[most:])):
        lines.append(Line(f"{counted(rest, 'more scenario')} with no greater harm. Use -o json to see all.", "quiet"))
    for alike in (alike for alike in groups if not alike[0].harmed):
        lines.append(Line(f"Every workload recovers from losing {_places(alike)}.", "good"))
    sections += [
        Section("", lines),
        Section("Nodes that cannot be drained", list(_undrainable(result.undrainable, most)), "warning"),
        Section("Fixes, each tried on its own", list(_fixes(result))),
    ]
    return Report(
        last_line(result, _verdict(result)),
        [section for section in sections if section.blocks],
        finding_lines(result.findings),
    )


def resilience_document(result: Resilience) -> Document:
    """Return the result as a JSON document."""
    return {
        **result_fields(result),
        "stuck": stuck_documents(result.stuck),
        "notTried": result.not_tried,
        "scenarios": map(_scenario_document, result.scenarios),
        "undrainable": [
            {"node": node.node, "blockedBy": node.blocked_by, "stuck": stuck_documents(node.stuck)}
            for node in result.undrainable
        ],
        "fixes": [
            {"object": fix.object._asdict(), "description": fix.description, "effect": fix.effect}
            for fix in result.fixes
        ],
    }


def _scenario_document(scenario: LossScenario) -> Document:
    return {
        **({scenario.by: scenario.value} if scenario.by in (NODE, ZONE) else {}),
        "by": scenario.by,
        "value": scenario.value,
        "nodes": scenario.nodes,
        "harm": scenario.harm,
        "group": scenario.group,
        "workloads": [loss_document(loss) for loss in scenario.workloads],
    }


def _places(alike: Sequence[LossScenario]) -> str:
    first, names = alike[0], some([scenario.value for scenario in alike])
    if len(alike) == 1:
        return str(first) + ("" if first.by == NODE else f" ({counted(first.nodes, 'node')})")
    kind = f"{first.by}s" if first.by in (NODE, ZONE) else f"values of {first.by}"
    return f"any one of {len(alike):,} {kind} ({names})"


def _undrainable(nodes: Sequence[Undrainable], most: int) -> Iterator[Line]:
    """Nodes that the same workloads and budgets hold are listed together, with the first one's messages."""
    groups: dict[object, list[Undrainable]] = {}
    for node in nodes:
        groups.setdefault((node.blocked_by, frozenset(stuck.object for stuck in node.stuck)), []).append(node)
    for alike in list(groups.values())[:most]:
        yield Line(some([node.node for node in alike]))
        yield from (Line(f"{stuck.object}: {stuck.message}", indent=1) for stuck in alike[0].stuck[:most])
    if rest := sum(map(len, list(groups.values())[most:])):
        yield Line(f"{counted(rest, 'more node')}. Use -o json to see all.", "quiet")


def _fixes(result: Resilience) -> Iterator[Line]:
    for name in dict.fromkeys(fix.object for fix in result.fixes):
        yield Line(str(name))
        yield from (Line(f"{fix.description}; {fix.effect}", "good", 1) for fix in result.fixes if fix.object == name)


def _verdict(result: Resilience) -> Line:
    if result.stuck:
        return Line(
            f"The change would get stuck at {some([str(workload.object) for workload in result.stuck])}.", "bad"
        )
    down = [finding for finding in result.findings if finding.code == Code.NO_REPLICA_LEFT]
    tried = counted(len(result.scenarios), "scenario")
    if failing := {finding.object for finding in down if not finding.accepted}:
        fatal = sum(
            any(loss.harm is Harm.DOWN and loss.workload in failing for loss in scenario.workloads)
            for scenario in result.scenarios
        )
        return Line(
            f"{counted(len(failing), 'workload')} would be left with no replica, in {fatal:,} of {tried}.", "bad"
        )
    others = "other " if down else ""
    return Line(f"No {others}workload loses its last replica for good, in {tried}.", "good")
