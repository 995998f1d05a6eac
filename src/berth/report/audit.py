"""Renders an architecture audit as a report for people, and as JSON."""

from berth.base.text import counted, some
from berth.model.quantity import format_amount
from berth.report.blocks import Document, Line, Report, Section, Table, Tone, long_list
from berth.report.findings import finding_lines, last_line, result_fields
from berth.whatif.audit import Audit, AuditedWorkload, Portability

_ROWS_SHOWN = 10
_TONES: dict[Portability, Tone] = {
    Portability.HELD: "warning",
    Portability.UNKNOWN: "warning",
    Portability.MOVABLE: "good",
    Portability.THERE: "plain",
}


def audit_report(audit: Audit) -> Report:
    """Return the audit as a report for the terminal or the web page."""
    sections = []
    if faults := [Line(f"{failed.object} {failed.message}") for failed in audit.failed]:
        sections.append(Section("These would fail", list(long_list(([line] for line in faults), _ROWS_SHOWN)), "bad"))
    for portability, tone in _TONES.items():
        rows = [
            (
                str(audited.workload),
                _pods(audited),
                *_amounts(audited.total_cpu, audited.total_memory),
                _why(audited, audit.target),
                ", ".join((*audited.holding_back, *audited.unreadable)) or "-",
            )
            for audited in audit.workloads
            if audited.portability is portability
        ]
        if rows:
            table = Table(
                ("workload", "pods", "cpu", "memory", "why", "images at fault"),
                rows,
                most=_ROWS_SHOWN,
                noun="workload",
                wide=["images at fault"],
            )
            title = f"{portability.capitalize()}: {counted(len(rows), 'workload')}"
            sections.append(Section(title, [table], tone, detail=portability is Portability.THERE))
    totals = [
        (str(name), f"{share.pods:,}", *_amounts(share.cpu, share.memory)) for name, share in audit.shares.items()
    ]
    sections.append(Section(f"Requests, for {audit.target}", [Table(("", "pods", "cpu", "memory"), totals)]))
    movable = sum(audited.portability is Portability.MOVABLE for audited in audit.workloads)
    verdict = f"{movable:,} of {counted(len(audit.workloads), 'workload')}{audit.scope} could move to {audit.target}."
    failing = any(workload.would_fail or workload.contradiction for workload in audit.workloads)
    if failing:
        verdict += " Fix the workloads that would fail before you add such nodes."
    return Report(
        last_line(audit, Line(verdict, "bad" if failing else "good")), sections, finding_lines(audit.findings)
    )


def audit_document(audit: Audit) -> Document:
    """Return the audit as a JSON document."""
    return {
        **result_fields(audit),
        "architecture": audit.target,
        "totals": {
            str(name): {"pods": share.pods, "cpuMillicores": share.cpu, "memoryBytes": share.memory}
            for name, share in audit.shares.items()
        },
        "workloads": [
            {
                **audited.workload._asdict(),
                "standing": audited.portability,
                "pods": audited.pods,
                "cpuMillicores": audited.cpu,
                "memoryBytes": audited.memory,
                "heldBackBy": audited.holding_back,
                "unreadable": audited.unreadable,
                "needlessPin": audited.needless_pin,
                "pinContradictsImagesOn": audited.contradiction,
                "wouldFail": audited.would_fail,
            }
            for audited in audit.workloads
        ],
    }


def _why(audited: AuditedWorkload, target: str) -> str:
    if audited.holding_back:
        return f"no {target} build of {some(audited.holding_back)}"
    if audited.unreadable:
        return f"cannot read {some(audited.unreadable)}"
    return (
        f"every image runs on {target}, but its nodeSelector or node affinity must allow it"
        if audited.needless_pin
        else ""
    )


def _pods(audited: AuditedWorkload) -> str:
    return ", ".join(f"{number:,} on {name}" for name, number in audited.pods.items()) or "none"


def _amounts(cpu: int, memory: int) -> tuple[str, str]:
    return format_amount("cpu", cpu), format_amount("memory", memory)
