"""The `berth scheduler` command."""

import dataclasses
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from berth.base.errors import InputError, located
from berth.cli.flags import VersionFlags, duration_option, new_app, with_flags
from berth.cli.service import LeaseFlags, ServiceFlags
from berth.scheduler.gangs.options import GangOptions

if TYPE_CHECKING:
    from berth.engine import SchedulerConfig

app = new_app()

_GANGS = GangOptions()


@app.command()
@with_flags(environment=True)
def scheduler(
    command: typer.Context,
    *,
    scheduler_config: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="A KubeSchedulerConfiguration, for its profiles, extenders, backoff and Lease."
        ),
    ] = None,
    replace_kube_scheduler: Annotated[
        bool,
        typer.Option(
            "--replace-kube-scheduler",
            help="Also schedule default-scheduler's pods, unless the configuration names profiles, and use"
            " kube-scheduler's Lease. Without this flag, both are refused.",
        ),
    ] = False,
    shadow: Annotated[
        bool,
        typer.Option(
            "--shadow",
            help="Schedule nothing and write nothing. Watch kube-scheduler, and report where Berth would answer"
            " otherwise. Give kube-scheduler's own configuration as --scheduler-config, if it has one.",
        ),
    ] = False,
    explain_pending: Annotated[
        bool,
        typer.Option(
            "--explain-pending",
            help="With --shadow, record a PlacementAdvice event on each Pending pod, with the cause and a proven fix.",
        ),
    ] = False,
    seed: Annotated[int, typer.Option(help="The seed for breaking ties between equally good nodes.")] = 0,
    gang_reserve_after: Annotated[
        float, duration_option(help="How long a gang waits before it reserves resources as running pods end.")
    ] = _GANGS.reserve_after,
    gang_release_after: Annotated[
        float,
        duration_option(help="Delete the bound members of a gang that stays partly bound this long. 0s never does."),
    ] = _GANGS.release_after,
    gang_wait_for_services: Annotated[
        float,
        duration_option(help="How long a gang may reserve nodes that hold a Deployment's or StatefulSet's pods."),
    ] = _GANGS.wait_for_services,
    gang_hold_min_resources: Annotated[
        float, duration_option(help="How long a PodGroup's minResources are held for pods that do not exist yet.")
    ] = _GANGS.hold_min_resources,
    version: VersionFlags,
    service: ServiceFlags,
    lease: LeaseFlags,
) -> None:
    """Bind the pods that have `schedulerName: berth` to nodes, by kube-scheduler's rules."""
    from berth.manifests.scheduler_config import read_scheduler_config
    from berth.scheduler import settings
    from berth.scheduler.loop import schedule

    if explain_pending and not shadow:
        raise InputError("--explain-pending needs --shadow")
    if shadow and replace_kube_scheduler:
        raise InputError("--shadow schedules nothing, so it cannot be used with --replace-kube-scheduler")
    config = read_scheduler_config(scheduler_config)
    if shadow:
        _shadow(settings.with_watched_profiles(config), service, version, explain=explain_pending, seed=seed)
        return
    with located(file=scheduler_config):
        config = settings.with_profiles(config, replacing=replace_kube_scheduler)
        options: dict[str, Any] = settings.lease_options(config, replacing=replace_kube_scheduler)
    lease = dataclasses.replace(lease, **{name: value for name, value in options.items() if _is_unset(command, name)})
    if lease.leader_elect:
        settings.check_lease(lease.lease_name or "", replacing=replace_kube_scheduler)
    gangs = GangOptions(gang_reserve_after, gang_release_after, gang_wait_for_services, gang_hold_min_resources)
    work = partial(schedule, config=config, seed=seed, versions=version.options(), gangs=gangs)
    service.build("scheduler", lease).serve(lambda context: context.lead(work))


def _shadow(
    config: "SchedulerConfig", service: ServiceFlags, version: VersionFlags, *, explain: bool, seed: int
) -> None:
    from berth.scheduler.shadow.service import Totals, shadow

    totals = Totals()
    work = partial(shadow, config=config, totals=totals, explain=explain, seed=seed, versions=version.options())
    dataclasses.replace(service.build("shadow"), events=explain).serve(work)
    typer.echo(totals.summary())


def _is_unset(command: typer.Context, flag: str) -> bool:
    source = command.get_parameter_source(flag)
    return source is None or source.name == "DEFAULT"
