"""Lets commands share groups of flags, each declared once as a dataclass."""

import dataclasses
import functools
import inspect
from collections.abc import Awaitable, Callable, Iterator
from typing import TYPE_CHECKING, Annotated, Any, TypeVar, get_args

import typer
from typer.models import OptionInfo

from berth.base.errors import InputError
from berth.cli.printing import tell
from berth.model.duration import seconds
from berth.model.identity import Identity
from berth.model.versions import VersionOptions

if TYPE_CHECKING:
    from berth.kube.client import Client

T = TypeVar("T")


def new_app() -> typer.Typer:
    """Return the `app` of a command module. Help is plain text, so brackets in it stay as written."""
    return typer.Typer(add_completion=False, rich_markup_mode=None)


def with_flags(*, environment: bool = False) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Turn each field of a command's dataclass parameters into a flag.

    With `environment`, every flag can also be set by a variable: `--lease-name` by `BERTH_LEASE_NAME`.
    """

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def run(**values: Any) -> None:
            _call(command, values)

        flags = list(_flatten(command))
        if environment:
            flags = [_with_variable(flag) for flag in flags]
        run.__signature__ = inspect.Signature(flags)  # type: ignore[attr-defined]
        run.__annotations__ = {flag.name: flag.annotation for flag in flags}
        return run

    return decorate


def duration_option(*names: str, help: str, least: float = 0.0) -> Any:
    """Declare a flag that is written as a Go duration and read as seconds."""

    def parse(value: str | float) -> float:
        try:
            duration = seconds(value) if isinstance(value, str) else value
        except InputError as error:
            raise typer.BadParameter(str(error)) from None
        if duration < least:
            raise typer.BadParameter(f"must be at least {least * 1000:g}ms" if least else "must not be negative")
        return duration

    return typer.Option(*names, parser=parse, metavar="DURATION", help=help)


@dataclasses.dataclass(frozen=True)
class ClusterFlags:
    """Which cluster to read."""

    kubeconfig: Annotated[
        str | None, typer.Option(metavar="FILE", help="The kubeconfig. Default: as kubectl, then in-cluster.")
    ] = None
    context: Annotated[str | None, typer.Option(metavar="NAME", help="The kubeconfig's context.")] = None

    def run(self, part: str, work: "Callable[[Client], Awaitable[T]]") -> T:
        """Connect to the cluster, print which one it is, and run `work` with a client named `berth-PART`."""
        import asyncio

        from berth.kube.client import Client
        from berth.kube.kubeconfig import find_cluster

        async def connected() -> T:
            async with Client(find_cluster(self.kubeconfig, self.context), name=f"berth-{part}") as client:
                tell(f"Cluster: {client.connection}")
                return await work(client)

        return asyncio.run(connected())


@dataclasses.dataclass(frozen=True)
class IdentityFlags:
    """Whom to impersonate while reading a cluster."""

    as_user: Annotated[
        str | None, typer.Option("--as", metavar="USER", help="Read the cluster as this user or ServiceAccount.")
    ] = None
    as_group: Annotated[
        list[str] | None, typer.Option(metavar="GROUP", help="A group of the user in --as. Repeatable.")
    ] = None
    as_uid: Annotated[str | None, typer.Option(metavar="UID", help="The UID of the user in --as.")] = None

    def identity(self) -> Identity | None:
        return Identity.of(self.as_user, self.as_group, self.as_uid)


RecursiveFlag = Annotated[
    bool, typer.Option("-R", "--recursive", help="Accepted as in kubectl. A folder's subfolders are always read.")
]


@dataclasses.dataclass(frozen=True)
class VersionFlags:
    """Which Kubernetes version's rules to follow."""

    kubernetes_version: Annotated[
        str | None,
        typer.Option(metavar="VERSION", help="Follow this version's rules, such as 1.36. Default: the cluster's."),
    ] = None
    feature_gates: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=BOOL,...", help="The feature gates that the cluster sets, if not the defaults."),
    ] = None

    def options(self) -> VersionOptions:
        return VersionOptions.parse(self.kubernetes_version, ",".join(self.feature_gates or ()))


def defers_to_subcommand(call: typer.Context) -> bool:
    """Return whether a subcommand was given, for a command that can also run alone.

    Flags before the subcommand are an error: ignoring a --kubeconfig there would send it to the wrong cluster.
    """
    sources = (call.get_parameter_source(name) for name in call.params)
    if call.invoked_subcommand and any(source and source.name == "COMMANDLINE" for source in sources):
        raise InputError(f"write the flags after `{call.invoked_subcommand}`")
    return call.invoked_subcommand is not None


def _flatten(function: Callable[..., Any]) -> Iterator[inspect.Parameter]:
    for parameter in inspect.signature(function).parameters.values():
        if _is_group(parameter.annotation):
            yield from _flatten(parameter.annotation)
        else:
            yield parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY)


def _call(function: Callable[..., Any], values: dict[str, Any]) -> Any:
    return function(
        **{
            name: _call(parameter.annotation, values) if _is_group(parameter.annotation) else values[name]
            for name, parameter in inspect.signature(function).parameters.items()
        }
    )


def _is_group(annotation: Any) -> bool:
    return isinstance(annotation, type) and dataclasses.is_dataclass(annotation)


def _with_variable(flag: inspect.Parameter) -> inspect.Parameter:
    """Return a copy of the flag that also reads its `BERTH_` environment variable."""
    kind, option, *_ = (*get_args(flag.annotation), None, None)
    if not isinstance(option, OptionInfo) or option.envvar:
        return flag
    # Inside Annotated, typer keeps an option's first name as its `default`.
    names = [name for name in (option.default, *(option.param_decls or ())) if str(name).startswith("--")]
    name = names[0].split("/")[0].removeprefix("--") if names else flag.name
    named = OptionInfo.__new__(OptionInfo)
    vars(named).update(vars(option), envvar=f"BERTH_{name.upper().replace('-', '_')}")
    return flag.replace(annotation=Annotated[kind, named])
