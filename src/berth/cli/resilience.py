"""`berth resilience`."""

from typing import Annotated

import typer

from berth.cli.flags import duration_option, new_app, with_flags
from berth.cli.outputs import Output
from berth.cli.questions import NodeGroupsFlag, PlacementFlags, QuestionFlags, answer, simulating

app = new_app()


@app.command()
@with_flags()
def resilience(
    question: QuestionFlags,
    placement: PlacementFlags,
    nodegroups: NodeGroupsFlag = None,
    by: Annotated[
        list[str] | None,
        typer.Option(
            metavar="LABEL",
            help="What to lose in turn: node, zone, or a label's key. Repeatable. Default: node and zone.",
        ),
    ] = None,
    time_limit: Annotated[
        float | None, duration_option(help="Stop after this long, such as 30s, with what is known so far.")
    ] = None,
) -> None:
    """Say what losing each node and each zone would take down, and which nodes cannot be drained.

    Exits with 0 if every workload keeps or regains a replica, 1 if not, 2 on bad input, and 3 if Berth cannot tell.
    """
    from berth.report.resilience import resilience_document, resilience_report
    from berth.whatif.resilience.resilience import resilience

    with simulating(question, placement, nodegroups) as simulation:
        result = resilience(simulation, by=by or (), time_limit=time_limit)
    answer(
        question,
        simulation,
        result,
        report=lambda: resilience_report(result, for_page=question.output in (Output.html, Output.markdown)),
        document=lambda: resilience_document(result),
    )
