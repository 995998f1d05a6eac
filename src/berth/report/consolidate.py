"""Renders the result of `consolidate` as a report for people, and as JSON."""

from collections.abc import Iterator

from berth.base.text import counted, some
from berth.model.quantity import format_amount
from berth.report.blocks import Document, Line, Report, Section, Table, long_list
from berth.report.findings import finding_lines, last_line, result_fields, stuck_documents, stuck_sections
from berth.whatif.consolidation.result import Consolidation, Cost
from berth.whatif.consolidation.waste import Waste

_ROWS_SHOWN = 10
_COMMANDS_SHOWN = 25


def consolidation_report(result: Consolidation, *, wide: bool = False, for_page: bool = False) -> Report:
    """Return the result as a report. `wide` adds a row for each node.

    What matters most comes last, near the verdict, but first in a web page, which lists the moves by itself.
    """
    stuck, summary = stuck_sections(result.stuck), _summary(result)
    if for_page:
        sections = [*stuck, summary, *_steps(result), *_kept(result), *_waste(result)]
    else:
        nodes = [_nodes(result)] if wide else []
        sections = [*_waste(result), *_kept(result), *nodes, *_moves(result), *_steps(result), summary, *stuck]
    return Report(last_line(result, _verdict(result)), sections, finding_lines(result.findings))


def consolidation_document(result: Consolidation) -> Document:
    """Return the result as a JSON document."""
    return {
        **result_fields(result),
        "stuck": stuck_documents(result.stuck),
        "remove": result.remove,
        "add": [
            {
                "instanceType": addition.instance_type,
                "count": addition.count,
                "group": addition.group,
                "zone": addition.zone,
                "nodes": addition.nodes,
            }
            for addition in result.add
        ],
        "moves": ({"pod": move.pod, "from": move.from_, "to": move.to} for move in result.moves),
        "kept": ({"node": kept.node, "reason": kept.reason} for kept in result.kept),
        "lowerBound": result.lower_bound,
        "hourlyCost": _cost_document(result.hourly_cost),
        "pricedCost": _cost_document(result.priced_cost),
        "unpriced": result.unpriced,
        "waste": [
            {
                "group": waste.group,
                "nodes": waste.nodes,
                "resource": waste.resource,
                "allocatable": waste.allocatable,
                "requested": waste.requested,
                "daemonSets": waste.daemon_sets,
                "stranded": waste.stranded,
            }
            for waste in result.waste
        ],
        "commands": result.commands,
        "seeds": result.seeds,
        "timedOut": result.timed_out,
    }


def _cost_document(cost: Cost | None) -> Document | None:
    return {"before": cost.before, "after": cost.after} if cost else None


def _verdict(result: Consolidation) -> Line:
    if result.stuck:
        return Line("The manifests do not fit even with every node, so none can go.", "bad")
    if not result.remove:
        return Line("No node was proven removable in time." if result.timed_out else "No node can go.")
    total, added = len(result.remove) + len(result.kept), sum(addition.count for addition in result.add)
    condition = f", with {counted(added, 'new node')} in their place" if added else ""
    return Line(f"{len(result.remove):,} of {counted(total, 'node')} can go{condition}.", "good")


def _waste(result: Consolidation) -> Iterator[Section]:
    def row(waste: Waste) -> list[str]:
        parts = (
            f"{format_amount(waste.resource, amount)} ({amount / waste.allocatable:.0%})"
            for amount in (waste.requested, waste.daemon_sets, waste.stranded)
        )
        allocatable = format_amount(waste.resource, waste.allocatable)
        return [waste.group or "(none)", f"{waste.nodes:,}", waste.resource, allocatable, *parts]

    if result.waste:
        header = "group", "nodes", "resource", "allocatable", "requested", "by daemonsets", "stranded"
        note = Line("Stranded room is free, but on a node where another resource has run out.", "quiet")
        yield Section("Where the room is today", [Table(header, list(map(row, result.waste)), most=_ROWS_SHOWN), note])


def _kept(result: Consolidation) -> Iterator[Section]:
    nodes: dict[str, list[str]] = {}
    for kept in result.kept:
        nodes.setdefault(kept.reason, []).append(kept.node)
    if nodes:
        by_count = sorted(nodes.items(), key=lambda item: -len(item[1]))
        lines = list(long_list(([Line(f"{some(names, 4)}: {reason}")] for reason, names in by_count), _ROWS_SHOWN))
        yield Section(f"Why the nodes that stay are needed ({len(result.kept):,})", lines)


def _nodes(result: Consolidation) -> Section:
    removed = set(result.remove)
    rows = [
        (
            name,
            node.zone or "-",
            f"{node.fullness:.0%}",
            "goes" if name in removed else f"{result.after.get(name, node).fullness:.0%}",
        )
        for name, node in sorted(result.before.items())
    ]
    return Section("How full each node is", [Table(("node", "zone", "before", "after"), rows)])


def _moves(result: Consolidation) -> Iterator[Section]:
    if result.moves:
        rows = [(move.pod, move.from_, move.to) for move in result.moves]
        table = Table(("pod", "from", "to"), rows, most=_ROWS_SHOWN, noun="pod")
        note = Line("The scheduler may choose other nodes.", "quiet")
        yield Section(f"Pods that move ({len(result.moves):,})", [table, note])


def _steps(result: Consolidation) -> Iterator[Section]:
    if result.add:
        rows = [
            (
                addition.instance_type,
                f"{addition.count:,}",
                addition.group or "(none)",
                addition.zone or "",
                some(addition.nodes),
            )
            for addition in result.add
        ]
        table = Table(("instance type", "count", "group", "zone", "called here"), rows)
        yield Section("Add these nodes first, and wait until they are Ready", [table])
    if result.commands:
        last = Line("# Once the evicted pods run, remove the machines through their node group.", "quiet", command=True)
        title = "Run, in this order" if result.fits else "Do not run these until the findings are resolved"
        commands = long_list(([Line(text, command=True)] for text in result.commands), _COMMANDS_SHOWN)
        yield Section(title, [*commands, last])


def _summary(result: Consolidation) -> Section:
    before = len(result.kept) + len(result.remove)
    after = len(result.kept) + sum(addition.count for addition in result.add)
    lines = [Line(f"Nodes: {before:,} before, {after:,} after. The proven lower bound is {result.lower_bound:,}.")]
    if cost := result.priced_cost:
        whose = f", leaving out {counted(len(result.unpriced), 'node')} with no price" if result.unpriced else ""
        saving = f", which saves {1 - cost.after / cost.before:.0%}" if cost.after < cost.before else ""
        lines.append(Line(f"Hourly cost{whose}: {_money(cost.before)} before, {_money(cost.after)} after{saving}."))
    if result.remove:
        lines.append(
            Line(f"The drain was simulated with {counted(result.seeds, 'seed')}, and every evicted pod ran again.")
        )
    return Section("Result", lines)


def _money(amount: float) -> str:
    return f"{amount:,.2f}" if amount >= 10 or amount == round(amount, 2) else f"{amount:.4f}"
