"""Renders the result of `capacity` as a report for people, and as JSON."""

from berth.base.text import counted
from berth.report.blocks import Document, Line, Report, Section, Table, Tone
from berth.report.findings import finding_lines, last_line, refused_line, result_fields, stuck_documents, stuck_sections
from berth.report.reasons import reason_lines
from berth.whatif.capacity import Capacity, Headroom

_WORKLOADS_IN_FULL = 3
_ROWS_SHOWN = 20


def capacity_report(capacity: Capacity, *, wide: bool = False) -> Report:
    """Return the result as a report. Many workloads get one table, as do any number with `wide`."""
    short = sum(not headroom.enough for headroom in capacity.workloads)
    verdict = Line("All the desired replicas fit.", "good")
    if short:
        verdict = Line(f"{counted(short, 'workload')} cannot reach the desired number of replicas.", "bad")
    elif capacity.stuck:
        verdict = refused_line(capacity.stuck)
    are_many = len(capacity.workloads) > _WORKLOADS_IN_FULL
    sections = [Section("", [_table(capacity)])] if are_many or wide else []
    sections += [
        *(_section(headroom, detail=are_many) for headroom in capacity.workloads),
        *stuck_sections(capacity.stuck),
    ]
    return Report(last_line(capacity, verdict), sections, finding_lines(capacity.findings))


def capacity_document(capacity: Capacity) -> Document:
    """Return the result as a JSON document."""
    return {
        **result_fields(capacity),
        "stuck": stuck_documents(capacity.stuck),
        "workloads": [
            {
                **headroom.workload._asdict(),
                "running": headroom.running,
                "wanted": headroom.wanted,
                "more": headroom.more,
                "total": headroom.total,
                "runsOut": headroom.runs_out,
                "message": headroom.message,
            }
            for headroom in capacity.workloads
        ],
    }


def _table(capacity: Capacity) -> Table:
    ranked = sorted(capacity.workloads, key=lambda headroom: (headroom.enough, headroom.more))
    rows = [
        (
            str(headroom.workload),
            *(f"{number:,}" for number in (headroom.running, headroom.running + headroom.wanted, headroom.more)),
            headroom.runs_out or "nothing, up to --limit",
            headroom.message or "-",
        )
        for headroom in ranked
    ]
    tones: list[Tone] = ["plain" if headroom.enough else "bad" for headroom in ranked]
    return Table(
        ("workload", "running", "desired", "room for", "runs out", "message"),
        rows,
        tones,
        _ROWS_SHOWN,
        "workload",
        ["message"],
    )


def _section(headroom: Headroom, *, detail: bool) -> Section:
    total, desired = headroom.total, headroom.running + headroom.wanted
    lines = [Line(f"{headroom.running:,} running, {desired:,} desired, capacity for {total:,} in total.")]
    if headroom.runs_out:
        lines.append(Line(f"What runs out first: {headroom.runs_out}"))
    else:
        lines.append(Line("Counting stopped at the limit. Raise --limit to count further."))
    if headroom.next_pod:
        lines += reason_lines(headroom.next_pod.nodes)
    more = counted(headroom.more, "more replica")
    title = f"{headroom.workload}: capacity for {more if headroom.runs_out else f'at least {more}'}"
    return Section(title, lines, "good" if headroom.enough else "bad", detail)
