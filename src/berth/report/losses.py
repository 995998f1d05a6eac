"""Renders what an outage costs each workload, for `resilience` and `plan --lose`."""

from collections.abc import Iterator, Sequence

from berth.base.text import some
from berth.model.workloads import short_names
from berth.report.blocks import Document, Line, Table, Tone, long_list
from berth.whatif.causes import cause_after_loss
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


def loss_blocks(losses: Sequence[WorkloadLoss], most: int, *, reasons: bool = True) -> Iterator[Line | Table]:
    """Yield a table of the workloads, and with `reasons` the causes for which their pods do not come back."""
    rows = [
        (
            str(loss.workload),
            f"{loss.replicas:,}",
            f"{loss.surviving:,}",
            f"{loss.recovered:,} of {loss.lost:,}",
            harm_in_words(loss),
            loss.message or "-",
        )
        for loss in losses
    ]
    header = "workload", "replicas", "survive", "come back", "harm", "message"
    yield Table(header, rows, [TONES[loss.harm] for loss in losses], most, "workload", ["message"])
    causes: dict[str, list[str]] = {}
    for loss in losses:
        if reasons and loss.message:
            causes.setdefault(cause_after_loss(loss.message, loss.workload.namespace), []).append(loss.workload.key)
    yield from long_list(
        ([Line(f"Pods of {some(names)} do not come back: {cause}")] for cause, names in causes.items()), most
    )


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


def worst_harm(losses: Sequence[WorkloadLoss]) -> str:
    """Name the workloads that have the harm of the first one, which is the worst."""
    harm = losses[0].harm
    return f"{some(short_names([loss.workload for loss in losses if loss.harm is harm]))} ({_WORDS[harm]})"
