"""`berth capacity`."""

from typing import Annotated

import typer

from berth.cli import completion
from berth.cli.flags import new_app, with_flags
from berth.cli.questions import PlacementFlags, QuestionFlags, answer, simulating

app = new_app()


@app.command()
@with_flags()
def capacity(
    question: QuestionFlags,
    placement: PlacementFlags,
    limit: Annotated[int, typer.Option(metavar="N", min=1, help="Stop counting at this many replicas.")] = 100_000,
    names: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[KIND/NAME | KIND NAME]...",
            autocompletion=completion.workloads,
            help="Default: each workload in the manifests.",
        ),
    ] = None,
) -> None:
    """Say how many more replicas of a workload fit, and what runs out first.

    Exits with 0 if the desired replicas fit, 1 if they don't, 2 on bad input, and 3 if Berth cannot tell.
    """
    from berth.report.capacity import capacity_document, capacity_report
    from berth.whatif.capacity import capacity

    with simulating(question, placement) as simulation:
        result = capacity(simulation, *names or (), limit=limit)
    answer(
        question,
        simulation,
        result,
        report=lambda: capacity_report(result, wide=question.wide),
        document=lambda: capacity_document(result),
    )
