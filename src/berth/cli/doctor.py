"""`berth doctor`."""

import enum
from typing import Annotated

import typer

from berth.cli.flags import ClusterFlags, duration_option, new_app, with_flags
from berth.doctor.findings import Finding, Level
from berth.report.text import counted, printable

app = new_app()


class Output(enum.StrEnum):
    TABLE = "table"
    JSON = "json"


@app.command()
@with_flags()
def doctor(
    cluster: ClusterFlags,
    gated_for: Annotated[float, duration_option(help="A pod that has been gated for longer is a fault.")] = 300.0,
    strict: Annotated[bool, typer.Option("--strict", help="Exit with 1 on a warning too.")] = False,
    output: Annotated[Output, typer.Option("--output", "-o", help="The form of the answer.")] = Output.TABLE,
) -> None:
    """Check the parts that are installed, and say how to mend each fault.

    It changes nothing, and exits with 1 if it finds a fault.
    """
    import asyncio

    import msgspec

    from berth.doctor.examination import examine
    from berth.kube.client import Client
    from berth.kube.kubeconfig import find_cluster

    async def work() -> list[Finding]:
        async with Client(find_cluster(cluster.kubeconfig, cluster.context), name="berth-doctor") as client:
            return await examine(client, gated_for=gated_for)

    findings = asyncio.run(work())
    faults, warnings = (sum(each.level is level for each in findings) for level in (Level.FAULT, Level.WARNING))
    if output is Output.JSON:
        print(msgspec.json.format(msgspec.json.encode({"findings": findings})).decode())
    else:
        _print(findings)
        print(f"\n{counted(faults, 'fault')}, {counted(warnings, 'warning')}.")
    raise typer.Exit(1 if faults or (strict and warnings) else 0)


def _print(findings: list[Finding]) -> None:
    width = max(len(f"{each.part} {each.check}") for each in findings)
    for each in findings:
        start = f"{each.level:<7}  {f'{each.part} {each.check}':<{width}}  "
        print(start + printable(each.message))
        if each.remedy:
            print(" " * len(start) + printable(each.remedy))
