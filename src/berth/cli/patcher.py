"""`berth patcher`."""

import dataclasses
import enum
import sys
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

from berth.cli.flags import ClusterFlags, duration_option, new_app, with_flags
from berth.cli.service import LeaseFlags, ServiceFlags
from berth.errors import InputError
from berth.patcher.layouts import LAYOUTS, OPENSHIFT, check_platform
from berth.report.text import printable

if TYPE_CHECKING:
    from berth.kube.client import Client
    from berth.patcher.host import Change, Host
    from berth.patcher.installation import Installation

T = TypeVar("T")

app = new_app()

Namespace = Annotated[
    str | None,
    typer.Option(
        "--namespace",
        "-n",
        metavar="NAME",
        help="The patcher's namespace. Default: the pod's own, or else kube-system.",
    ),
]
Interval = Annotated[float, duration_option(help="How often to look at the cluster and the manifests.")]
RootFolder = Annotated[Path, typer.Option(metavar="DIR", help="The folder that stands for the host's /.")]


class Output(enum.StrEnum):
    TABLE = "table"
    JSON = "json"


@dataclasses.dataclass(frozen=True)
class InstallationFlags:
    """What to install."""

    extenders: Annotated[
        str | None, typer.Option(metavar="FILE", help="A YAML list in the format of kube-scheduler's `extenders`.")
    ] = None
    berth_extender: Annotated[
        str | None,
        typer.Option(metavar="URL", help="Install `berth extender`, which listens here: http://127.0.0.1:8889."),
    ] = None
    percentage_of_nodes_to_score: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            min=0,
            max=100,
            help="Set this for every profile. Default: 100 with --berth-extender, or if a filter is nodeCacheCapable "
            "and the scheduler's configuration has no value of its own.",
        ),
    ] = None
    scheduler_version: Annotated[
        str | None,
        typer.Option(metavar="1.N", help="The scheduler's version. Default: from the tag of its image."),
    ] = None

    def read(self) -> "Installation":
        from berth.patcher.config import minor_version
        from berth.patcher.installation import Installation, berth_extender, checked, read_extenders

        entries = read_extenders(self.extenders) if self.extenders else []
        percentage = self.percentage_of_nodes_to_score
        if self.berth_extender:
            entries.append(berth_extender(self.berth_extender))
            percentage = 100 if percentage is None else percentage
            try:
                checked(entries)
            except InputError as error:
                raise InputError(error.problem, field="--berth-extender") from None
        if not entries:
            raise InputError("there is nothing to install: give --extenders FILE or --berth-extender URL")
        if self.scheduler_version and minor_version(self.scheduler_version) is None:
            raise InputError(f"{self.scheduler_version!r} is not like 1.34", field="--scheduler-version")
        return Installation(tuple(entries), percentage, self.scheduler_version or "")


@dataclasses.dataclass(frozen=True)
class HostFlags:
    root: RootFolder = Path("/")
    platform: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="vanilla (kubeadm), rke (RKE2), k3s, openshift or managed. Default: told from the files.",
        ),
    ] = None
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show the diff, and change nothing.")] = False

    def find(self) -> "Host | str":
        """Return the host, or the name of a platform that has no static pod."""
        from berth.patcher.files import Root
        from berth.patcher.host import Host, detect_platform

        root = Root(self.root)
        platform = check_platform(self.platform) if self.platform is not None else detect_platform(root)
        return Host(root, LAYOUTS[platform]) if platform in LAYOUTS else platform


@dataclasses.dataclass(frozen=True)
class AgentFlags:
    """The agents' DaemonSet, on vanilla and rke."""

    agent_image: Annotated[str | None, typer.Option(metavar="IMAGE", help="Berth's image, for the agents.")] = None
    agent_service_account: Annotated[str, typer.Option(metavar="NAME", help="The agents' ServiceAccount.")] = (
        "berth-patcher-agent"
    )
    agent_privileged: Annotated[bool, typer.Option(help="Run the agents as privileged containers.")] = False


@dataclasses.dataclass(frozen=True)
class SecondaryFlags:
    """The secondary scheduler, on OpenShift 4.10 and later."""

    secondary_scheduler_name: Annotated[
        str, typer.Option(metavar="NAME", help="OpenShift: the schedulerName of the pods that use the extenders.")
    ] = "berth-secondary"
    secondary_scheduler_image: Annotated[
        str | None,
        typer.Option(metavar="IMAGE", help="OpenShift: default, upstream's kube-scheduler of the same version."),
    ] = None
    extender_selector: Annotated[
        str, typer.Option(metavar="SELECTOR", help="OpenShift: the extender's pods, in the patcher's namespace.")
    ] = "app.kubernetes.io/component=extender"
    extender_health_path: Annotated[
        str, typer.Option(metavar="PATH", help="OpenShift: where a healthy extender answers GET with 200.")
    ] = "/filter"


@app.callback(no_args_is_help=True)
def patcher() -> None:
    """Install any extender into the stock kube-scheduler, and prove that it is in effect."""


@app.command()
@with_flags()
def apply(wanted: InstallationFlags, where: HostFlags) -> None:
    """Patch this host's kube-scheduler.

    Where there is no static pod to patch, print what to do instead and exit with 1.
    """
    from berth.patcher.advice import instead

    installation, host = wanted.read(), where.find()
    if isinstance(host, str):
        print(printable(instead(host, installation), multiline=True), end="")
        raise typer.Exit(1)
    for extender in installation.entries:
        if extender.filter_verb and not extender.ignorable and not extender.managed_resources:
            warning = f"{extender.name} is not ignorable: while it is down, no pod is placed, not even its own"
            print(f"warning: {printable(warning)}", file=sys.stderr)
    _carry_out(host, host.plan_apply(installation), where.dry_run, "Patched", "is already patched")


@app.command()
@with_flags()
def restore(where: HostFlags) -> None:
    """Take Berth's edits out of this host's kube-scheduler, and leave all others."""
    host = where.find()
    if isinstance(host, str):
        print(f"Berth changes no file on a {host} host, so there is nothing to restore.")
    else:
        _carry_out(host, host.plan_restore(), where.dry_run, "Restored", "is not patched")


@app.command()
@with_flags(environment=True)
def controller(
    wanted: InstallationFlags,
    agents: AgentFlags,
    secondary: SecondaryFlags,
    service: ServiceFlags,
    lease: LeaseFlags,
    enable: Annotated[bool, typer.Option(help="Patch. Without it, an earlier installation is undone.")] = False,
    platform: Annotated[
        str, typer.Option(metavar="NAME", help="vanilla (kubeadm), rke (RKE2) or openshift.")
    ] = "vanilla",
    namespace: Namespace = None,
    readiness_timeout: Annotated[
        float | None, duration_option(help="How long a scheduler has to come back. Default: 3m, or 20m on OpenShift.")
    ] = None,
    min_ready: Annotated[float, duration_option(help="How long a scheduler must stay up to count as back.")] = 10.0,
    interval: Interval = 10.0,
) -> None:
    """Keep every kube-scheduler in the cluster patched, changing one node at a time."""
    from berth.patcher.advice import instead
    from berth.patcher.controller import run
    from berth.patcher.rollout import Agents, Intent, Secondary

    check_platform(platform)
    _check_interval(interval)
    intent = None
    if enable:
        installation = wanted.read()
        if platform not in (*LAYOUTS, OPENSHIFT):
            raise InputError(instead(platform, installation))
        if platform in LAYOUTS and not agents.agent_image:
            raise InputError(f"is needed on {platform}", field="--agent-image")
        intent = Intent(
            platform=platform,
            installation=installation,
            readiness_timeout=(1200.0 if platform == OPENSHIFT else 180.0)
            if readiness_timeout is None
            else readiness_timeout,
            min_ready=min_ready,
            agents=Agents(agents.agent_image, agents.agent_service_account, agents.agent_privileged, interval)
            if agents.agent_image and platform in LAYOUTS
            else None,
            secondary=Secondary(
                secondary.secondary_scheduler_name,
                secondary.secondary_scheduler_image or "",
                secondary.extender_selector,
                secondary.extender_health_path,
            ),
        )
        intent.check()
    service.build("patcher", lease).serve(lambda context: run(context, _home(namespace), intent, interval))


@app.command()
@with_flags(environment=True)
def agent(
    service: ServiceFlags,
    node_name: Annotated[str, typer.Option(metavar="NAME", help="The node that this runs on.")],
    platform: Annotated[str, typer.Option(metavar="NAME", help="vanilla (kubeadm) or rke (RKE2).")] = "vanilla",
    root: RootFolder = Path("/"),
    namespace: Namespace = None,
    interval: Interval = 10.0,
) -> None:
    """Look after one node's kube-scheduler. The controller runs this on each control-plane node."""
    from berth.patcher.agent import run
    from berth.patcher.files import Root
    from berth.patcher.host import Host

    if platform not in LAYOUTS:
        raise InputError(f"{platform!r} is not one of {', '.join(LAYOUTS)}", field="--platform")
    _check_interval(interval)
    host = Host(Root(root), LAYOUTS[platform])
    service.build("patcher-agent").serve(lambda context: run(context, host, node_name, _home(namespace), interval))


@app.command()
@with_flags()
def status(
    cluster: ClusterFlags,
    namespace: Namespace = None,
    output: Annotated[Output, typer.Option("--output", "-o", help="The form of the answer.")] = Output.TABLE,
) -> None:
    """Show which schedulers run with the present configuration. Exit with 1 unless all do."""
    import msgspec

    from berth.patcher.status import read_status

    found = _with_client(cluster, lambda client: read_status(client, _home(namespace)))
    if output is Output.JSON:
        print(msgspec.json.format(msgspec.json.encode(found)).decode())
    else:
        print(printable(f"Wanted: {found.wanted}{f' ({found.platform})' if found.platform else ''}"))
        if found.problem:
            print(f"Problem: {printable(found.problem)}")
        rows = [
            (each.node, each.scheduler or "-", str(each.restarted).lower(), each.state, each.message)
            for each in found.nodes
        ]
        table = [("NODE", "SCHEDULER", "RESTARTED", "STATE", "MESSAGE"), *rows] if rows else []
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        for row in table:
            print(printable("   ".join(map(str.ljust, row, widths)).rstrip()))
    raise typer.Exit(0 if found.ready else 1)


@app.command()
@with_flags(environment=True)
def uninstall(
    cluster: ClusterFlags,
    namespace: Namespace = None,
    timeout: Annotated[float, duration_option(help="How long to wait for the schedulers to be restored.")] = 600.0,
    owner: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="A ServiceAccount whose deletion also deletes the marker that this leaves."),
    ] = None,
) -> None:
    """Restore every scheduler and delete what the controller made. Fail if any scheduler is still patched.

    The ConfigMap berth-patcher stays as a marker that stops a running controller from patching again.
    """
    from berth.patcher import removal

    def say(left: str) -> None:
        print(f"Waiting: {printable(left)}", flush=True)

    home = _home(namespace)
    _with_client(cluster, lambda client: removal.uninstall(client, home, owner=owner or "", timeout=timeout, say=say))
    print(printable(f"Uninstalled. To patch again, first delete ConfigMap {home}/berth-patcher."))


def _carry_out(host: "Host", change: "Change", dry_run: bool, done: str, unneeded: str) -> None:
    manifest = printable(host.root.describe(host.layout.manifest))
    if dry_run:
        print(printable(change.diff(), multiline=True), end="")
    else:
        host.commit(change)
    if not change.writes:
        print(f"{manifest} {unneeded}; nothing changed.")
    elif not dry_run:
        print(f"{done} {manifest}. The kubelet will now restart kube-scheduler.")


def _check_interval(interval: float) -> None:
    if interval < 0.01:
        raise InputError("must be at least 10ms", field="--interval")


def _home(namespace: str | None) -> str:
    from berth.kube.kubeconfig import own_namespace

    return namespace or own_namespace() or "kube-system"


def _with_client(cluster: ClusterFlags, work: "Callable[[Client], Awaitable[T]]") -> T:
    import asyncio

    from berth.kube.client import Client
    from berth.kube.kubeconfig import find_cluster

    async def run() -> T:
        async with Client(find_cluster(cluster.kubeconfig, cluster.context), name="berth-patcher") as client:
            print(f"Cluster: {printable(str(client.connection))}", file=sys.stderr)
            return await work(client)

    return asyncio.run(run())
