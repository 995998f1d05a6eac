"""`berth consolidate`."""

from typing import Annotated

import typer

from berth.cli.flags import duration_option, new_app, with_flags
from berth.cli.questions import NodeGroupsFlag, PlacementFlags, QuestionFlags, answer, simulating

app = new_app()


@app.command()
@with_flags()
def consolidate(
    question: QuestionFlags,
    placement: PlacementFlags,
    nodegroups: NodeGroupsFlag = None,
    prices: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="The hourly price of each instance type. Saves money rather than nodes."),
    ] = None,
    headroom: Annotated[
        str, typer.Option(metavar="PERCENT", help="Keep this share of the remaining cpu and memory unrequested.")
    ] = "0",
    max_moves: Annotated[int | None, typer.Option(metavar="N", min=0, help="Evict at most this many pods.")] = None,
    time_limit: Annotated[
        float | None, duration_option(help="Stop searching after this long, such as 30s, with the best plan so far.")
    ] = None,
) -> None:
    """Say which nodes can go, and why each of the others must stay. Nothing is changed.

    Exits with 0 if the plan holds, 1 if the manifests don't fit, 2 on bad input, and 3 if Berth cannot tell.
    """
    from berth.nodegroups.prices import read_prices
    from berth.report.consolidate import consolidation_document, consolidation_report
    from berth.whatif.consolidation.consolidate import consolidate

    share, known = _percentage(headroom), read_prices(prices) if prices else None
    with simulating(question, placement, nodegroups) as simulation:
        result = consolidate(simulation, prices=known, headroom=share, max_moves=max_moves, time_limit=time_limit)
    answer(
        question,
        simulation,
        result,
        report=lambda: consolidation_report(result, wide=question.wide, for_page=simulation.for_page),
        document=lambda: consolidation_document(result),
    )


def _percentage(text: str) -> float:
    try:
        percent = float(text.removesuffix("%"))
    except ValueError:
        percent = -1
    if not 0 <= percent < 100:
        raise typer.BadParameter("write a percentage below 100, such as 10", param_hint="--headroom")
    if 0 < percent < 1 and not text.endswith("%"):
        raise typer.BadParameter(f"write {percent * 100:g}% or {text}%, whichever you mean", param_hint="--headroom")
    return percent
