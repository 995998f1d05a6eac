"""`berth plan`."""

from dataclasses import asdict, dataclass
from typing import Annotated

import typer

from berth.cli import completion
from berth.cli.flags import duration_option, new_app, with_flags
from berth.cli.outputs import Output
from berth.cli.questions import NodeGroupsFlag, PlacementFlags, QuestionFlags, answer, simulating

app = new_app()


@dataclass(frozen=True, kw_only=True)
class UpgradeFlags:
    """The flags of a pool upgrade."""

    replace: Annotated[
        str | None,
        typer.Option(metavar="SELECTOR", help="Simulate replacing the nodes with these labels, step by step."),
    ] = None
    max_surge: Annotated[
        str | None, typer.Option(metavar="N|PERCENT", help="How many new nodes start before old ones go. Default: 1.")
    ] = None
    max_unavailable: Annotated[
        str | None,
        typer.Option(
            metavar="N|PERCENT", help="How many old nodes go before new ones start. Default: 0, or 1 with no surge."
        ),
    ] = None
    new_count: Annotated[
        int | None, typer.Option(metavar="N", help="How many new nodes there are. Default: as many as are replaced.")
    ] = None
    new_shape: Annotated[
        str | None,
        typer.Option(metavar="SHAPE", help="The new nodes' instance type, or sizes such as cpu=16,memory=64Gi."),
    ] = None
    new_label: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=VALUE", help="A label of the new nodes. KEY- removes one. Repeatable."),
    ] = None
    new_taint: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=VALUE:EFFECT", help="A taint of the new nodes. KEY- removes one. Repeatable."),
    ] = None
    time_limit: Annotated[
        float | None,
        duration_option(help="Stop replacing nodes after this long, such as 30s, with what is known so far."),
    ] = None


@app.command()
@with_flags()
def plan(
    question: QuestionFlags,
    placement: PlacementFlags,
    upgrade: UpgradeFlags,
    nodegroups: NodeGroupsFlag = None,
    drain: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NODE",
            autocompletion=completion.nodes,
            help="Simulate draining this node, or those of a label selector. Repeatable.",
        ),
    ] = None,
    lose: Annotated[
        list[str] | None,
        typer.Option(
            metavar="SELECTOR",
            autocompletion=completion.nodes,
            help="Simulate an outage of the nodes with these labels, or of this node or zone. Repeatable.",
        ),
    ] = None,
) -> None:
    """Say where each new or pending pod will be scheduled, or why it cannot be.

    Exits with 0 if everything fits, 1 if something doesn't, 2 on bad input, and 3 if Berth cannot tell.
    """
    from berth.report.plan import plan_document, plan_report
    from berth.whatif.plan import plan
    from berth.whatif.scope import Scope

    with simulating(question, placement, nodegroups) as simulation:
        # A plan is of the whole change. The selector chooses what is shown, and -n only where the manifests go.
        scope = Scope(selector=simulation.scope.selector)
        selected = scope.workloads(simulation.scenario) if scope else None
        given = {name: value for name, value in asdict(upgrade).items() if value is not None}
        result = plan(simulation, drain=drain or (), lose=lose or (), **given)
    answer(
        question,
        simulation,
        result,
        report=lambda: plan_report(
            result, for_page=question.output in (Output.html, Output.markdown), wide=question.wide, selected=selected
        ),
        document=lambda: plan_document(result, selected),
    )
