"""`berth explain`."""

import sys
from typing import Annotated

import typer

from berth.cli import completion
from berth.cli.flags import new_app, with_flags
from berth.cli.questions import NodeGroupsFlag, PlacementFlags, QuestionFlags, answer, simulating

app = new_app()


@app.command()
@with_flags()
def explain(
    question: QuestionFlags,
    placement: PlacementFlags,
    nodegroups: NodeGroupsFlag = None,
    names: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[POD | KIND/NAME | KIND NAME]...",
            autocompletion=completion.workloads,
            help="Default: a table of every Pending pod, by cause.",
        ),
    ] = None,
) -> None:
    """Say why pods are Pending, and what would fix it. Name one to see every rule that fails on each node.

    Exits with 0 if the pods fit, 1 if one doesn't, 2 on bad input, and 3 if Berth cannot tell.
    """
    from berth.report.explain import explanation_document, explanation_report
    from berth.whatif.explain import explain

    with simulating(question, placement, nodegroups) as simulation:
        result = explain(simulation, *names or ())
    most = sys.maxsize if question.show_all else simulation.most_explained if simulation.for_page else None
    answer(
        question,
        simulation,
        result,
        report=lambda: explanation_report(result, wide=question.wide, most=most, for_page=simulation.for_page),
        document=lambda: explanation_document(result),
    )
