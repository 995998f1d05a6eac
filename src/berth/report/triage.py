"""Renders the table of the pods that do not run, by cause."""

from collections.abc import Sequence

from berth.base.text import some
from berth.model.workloads import short_names
from berth.report.blocks import Document, Table
from berth.whatif.triage import Cause

_CAUSES_SHOWN = 10
_UNITS = (("d", 86400), ("h", 3600), ("m", 60))


def triage_table(causes: Sequence[Cause], most_fixes: int | None = None) -> Table:
    """Seeking a fix is slow, so only the first `most_fixes` rows have one."""
    has_ages = any(cause.waiting_seconds is not None for cause in causes)
    header = ("pods", *["age"] * has_ages, "cause", "workloads", "best fix", "message")

    def row(cause: Cause, fix: str) -> tuple[str, ...]:
        workloads = some(short_names(cause.workloads))
        ages = [age(cause.waiting_seconds)] * has_ages
        return f"{cause.pods:,}", *ages, cause.cause, workloads, fix, cause.message or "-"

    rows = [row(cause, _fix(cause)) for cause in causes[:most_fixes]]
    rows += [row(cause, "name a workload to see") for cause in causes[len(rows) :]]
    return Table(
        header, rows, ["bad" if cause.blocked else "warning" for cause in causes], _CAUSES_SHOWN, "cause", ["message"]
    )


def cause_document(cause: Cause) -> Document:
    return {
        "cause": cause.cause,
        "pods": cause.pods,
        "workloads": [workload._asdict() for workload in cause.workloads],
        "waitingSeconds": cause.waiting_seconds,
        "blocked": cause.blocked,
        "fix": cause.fix,
        "message": cause.message,
    }


def age(seconds: int | None) -> str:
    """Return an age in its largest unit of which there are two, such as `90m` or `3h`."""
    if seconds is None:
        return "-"
    return next((f"{seconds // size}{unit}" for unit, size in _UNITS if seconds >= 2 * size), f"{seconds}s")


def _fix(cause: Cause) -> str:
    if cause.fix is None:
        return "none found" if cause.blocked else "-"
    return f"for {short_names(cause.workloads)[0]}, {cause.fix}" if cause.workloads[1:] else cause.fix
