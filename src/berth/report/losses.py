"""Renders what an outage costs each workload, for `resilience` and `plan --lose`."""

from collections.abc import Iterator, Sequence

from berth.base.text import counted, some
from berth.report.blocks import Document, Line, Table, Tone
from berth.whatif.losses import Harm, WorkloadLoss

TONES: dict[Harm, Tone] = {
    Harm.DOWN: "bad",
    Harm.INTERRUPTED: "warning",
    Harm.BELOW_BUDGET: "warning",
    Harm.REDUCED: "warning",
    Harm.RECOVERS: "plain",
}
_WORDS = {
    Harm.DOWN: "no replica left",
    Harm.INTERRUPTED: "no replica for a while",
    Harm.BELOW_BUDGET: "below its budget",
    Harm.REDUCED: "fewer replicas",
    Harm.RECOVERS: "recovers",
}


def loss_blocks(losses: Sequence[WorkloadLoss], most: int | None, *, reasons: bool = True) -> Iterator[Line | Table]:
    """Yield a table of the first `most` workloads, and why their pods do not come back."""
    shown = losses[:most]
    rows = [
        (
            str(loss.workload),
            f"{loss.replicas:,}",
            f"{loss.surviving:,}",
            f"{loss.recovered:,} of {loss.lost:,}",
            harm_in_words(loss),
        )
        for loss in shown
    ]
    yield Table(("workload", "replicas", "survive", "come back", "harm"), rows, [TONES[loss.harm] for loss in shown])
    if rest := len(losses) - len(shown):
        yield Line(
            f"{counted(rest, 'more workload')}, with no greater harm. Use -o json or -o html to see all.", "quiet"
        )
    yield from (Line(f"{loss.workload}: {loss.message}") for loss in shown if reasons and loss.message)


def loss_document(loss: WorkloadLoss) -> Document:
    return {
        "workload": loss.workload._asdict(),
        "replicas": loss.replicas,
        "lost": loss.lost,
        "surviving": loss.surviving,
        "recovered": loss.recovered,
        "harm": loss.harm,
        "budgets": loss.budgets,
        "message": loss.message,
    }


def harm_in_words(loss: WorkloadLoss) -> str:
    return _WORDS[loss.harm] + (f" ({some(loss.budgets)})" if loss.harm is Harm.BELOW_BUDGET else "")
