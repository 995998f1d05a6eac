"""Renders the result of `resilience` as a report for people, and as JSON."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby

from berth.base.text import counted, some
from berth.model.diagnostics import Code
from berth.report.blocks import Document, Line, Report, Section, long_list
from berth.report.findings import finding_lines, last_line, result_fields, stuck_documents, stuck_sections
from berth.report.losses import TONES, loss_blocks, loss_document, worst_harm
from berth.whatif.losses import Harm, worst_first
from berth.whatif.resilience.result import NODE, ZONE, LossScenario, Resilience, Undrainable

_LINES_IN_FULL = 30
"""If the scenarios take more lines than about this, only the worst is printed in full, and the rest is summarised."""
_ITEMS_SHOWN = 3
_ROWS_SHOWN = 5
_PREEMPTION = re.compile(r"(?: no new claims to deallocate,)? preemption: [^.]*\.")
"""The part of kube-scheduler's message that says that preemption does not help."""
_MOST_SCENARIOS = 500
"""The JSON has the rest."""


def resilience_report(result: Resilience, *, for_page: bool = False) -> Report:
    """Return the result as a report, the greatest harm first."""
    groups = [list(alike) for _, alike in groupby(result.scenarios, lambda scenario: scenario.group)]
    harmful = [alike for alike in groups if alike[0].harmed]
    is_short = sum(len(alike[0].harmed) + 3 for alike in harmful) <= _LINES_IN_FULL
    in_full = len(harmful) if is_short else 1
    sections = stuck_sections(result.stuck)
    for position, alike in enumerate(harmful[:_MOST_SCENARIOS]):
        blocks = list(loss_blocks(alike[0].harmed, _ROWS_SHOWN))
        sections.append(Section(f"Losing {_places(alike)}", blocks, TONES[alike[0].harm], position >= in_full))
    if rest := harmful[in_full:]:
        lines = ([Line(f"{_places(alike)}: {worst_harm(alike[0].harmed)}", TONES[alike[0].harm])] for alike in rest)
        sections.append(Section("Other losses, with the worst harm of each", list(long_list(lines, _ROWS_SHOWN))))
    safe = (alike for alike in groups if not alike[0].harmed)
    drains = Section("Nodes that cannot be drained", list(_undrainable(result.undrainable)), "warning")
    sections += [
        Section(
            "", [Line(f"Every workload{result.scope} recovers from losing {_places(alike)}.", "good") for alike in safe]
        ),
        Section("What holds up drains", [] if is_short else list(_holders(result.undrainable, for_page)), "warning"),
        replace(drains, detail=not is_short),
        Section("Fixes, each tried on its own", list(_fixes(result, _ROWS_SHOWN if is_short else _ITEMS_SHOWN))),
        Section("No fix was found for these", list(_unfixed(result)), detail=True),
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


def _undrainable(nodes: Sequence[Undrainable]) -> Iterator[Line]:
    """Nodes that the same workloads and budgets hold are listed together, with the first one's messages."""
    groups: dict[object, list[Undrainable]] = {}
    for node in nodes:
        groups.setdefault((node.blocked_by, frozenset(stuck.object for stuck in node.stuck)), []).append(node)

    def lines(alike: list[Undrainable]) -> Iterator[Line]:
        yield Line(some([node.node for node in alike]))
        yield from long_list(
            ([Line(f"{held.object}: {_PREEMPTION.sub('', held.message)}", indent=1)] for held in alike[0].stuck), 2
        )

    return long_list(map(lines, groups.values()), _ITEMS_SHOWN)


def _holders(nodes: Sequence[Undrainable], has_details: bool) -> Iterator[Line]:
    """Count the nodes that each budget holds, or each workload if no budget holds the node."""
    held: Counter[str] = Counter()
    for node in nodes:
        budgets = [f"PodDisruptionBudget {budget}" for budget in node.blocked_by]
        held.update(budgets or list(dict.fromkeys(str(stuck.object) for stuck in node.stuck)))
    if held:
        holders = some([f"{name} ({counted(number, 'node')})" for name, number in held.most_common()], _ROWS_SHOWN)
        yield Line(f"{holders}." + ("" if has_details else " --show-all says why."))


def _fixes(result: Resilience, most: int) -> Iterator[Line]:
    """The worst-hit workloads come first. Objects that have the same fixes are listed together."""
    harmed = worst_first(loss for scenario in result.scenarios for loss in scenario.harmed)
    ranks = {name: rank for rank, name in enumerate(dict.fromkeys(loss.workload for loss in harmed))}
    fixes: dict[str, list[str]] = {}
    for fix in sorted(result.fixes, key=lambda fix: ranks.get(fix.object, len(ranks))):
        fixes.setdefault(str(fix.object), []).append(f"{fix.description}; {fix.effect}")
    names: dict[tuple[str, ...], list[str]] = {}
    for name, texts in fixes.items():
        names.setdefault(tuple(texts), []).append(name)
    lines = ([Line(some(alike)), *(Line(text, "good", 1) for text in texts)] for texts, alike in names.items())
    return long_list(lines, most)


def _unfixed(result: Resilience) -> Iterator[Line]:
    fixed = {fix.object for fix in result.fixes}
    harmed = dict.fromkeys(loss.workload for scenario in result.scenarios for loss in scenario.harmed)
    return (Line(str(workload)) for workload in harmed if workload not in fixed)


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
        workloads = counted(len(failing), "workload") + result.scope
        return Line(f"{workloads} would be left with no replica, in {fatal:,} of {tried}.", "bad")
    others = "other " if down else ""
    return Line(f"No {others}workload{result.scope} loses its last replica for good, in {tried}.", "good")
