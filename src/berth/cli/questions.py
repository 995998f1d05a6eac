"""The code that the what-if commands share: flags, reading the inputs, progress, output and exit status."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

from berth.base.errors import located
from berth.cli import completion
from berth.cli.flags import ClusterFlags, IdentityFlags, RecursiveFlag, VersionFlags, duration_option
from berth.cli.outputs import Answer, Output, print_answer
from berth.cli.progress import progress_bar
from berth.cli.registry_flags import RegistryFlags

if TYPE_CHECKING:
    from berth.report.blocks import Document, Report
    from berth.report.findings import Result
    from berth.whatif.simulation import Simulation

_EXIT_STATUSES = {"fits": 0, "does-not-fit": 1, "unknown": 3}

NodeGroupsFlag = Annotated[
    str | None, typer.Option(metavar="FILE", help="The autoscaler's node group file. Includes the nodes it would add.")
]


class Replicas(StrEnum):
    """How many replicas an autoscaled workload is planned with."""

    min = "min"
    max = "max"


@dataclass(frozen=True, kw_only=True)
class QuestionFlags:
    """The input and output flags of every what-if."""

    filename: Annotated[
        list[str] | None,
        typer.Option(
            "-f",
            "--filename",
            metavar="PATH",
            help="A cluster dump or manifests: a file, a folder, an archive, or - for standard input. Repeatable.",
        ),
    ] = None
    recursive: RecursiveFlag = False
    kustomize: Annotated[
        list[str] | None,
        typer.Option("-k", "--kustomize", metavar="FOLDER", help="A kustomization to render and apply. Repeatable."),
    ] = None
    delete: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KIND/NAME|PATH",
            autocompletion=completion.deletable,
            help="An object that the change deletes, or manifests of such. Repeatable.",
        ),
    ] = None
    namespace: Annotated[
        str | None,
        typer.Option(
            "-n",
            "--namespace",
            metavar="NAME",
            autocompletion=completion.namespaces,
            help="The namespace for names and manifests that have none. Narrows explain, resilience and arch audit.",
        ),
    ] = None
    all_namespaces: Annotated[
        bool, typer.Option("-A", "--all-namespaces", help="Ask about every namespace, even with -n.")
    ] = False
    selector: Annotated[
        str | None,
        typer.Option(
            "-l",
            "--selector",
            metavar="SELECTOR",
            help="Only the pods and workloads with these labels, or for consolidate the nodes. All others still count.",
        ),
    ] = None
    output: Annotated[
        Output,
        typer.Option(
            "-o",
            "--output",
            help="The output format. html is one self-contained page.",
        ),
    ] = Output.table
    show_all: Annotated[
        bool, typer.Option("--show-all", help="Print long lists and details in full, rather than a summary.")
    ] = False
    strict: Annotated[bool, typer.Option("--strict", help="Exit with 1 on any warning.")] = False
    accept: Annotated[
        list[str] | None,
        typer.Option(
            metavar="CODE[:OBJECT]", help="Keep a finding from affecting the verdict or --strict. Repeatable."
        ),
    ] = None
    max_age: Annotated[
        float | None, duration_option(help="Answer `unknown` if a snapshot is older than this, such as 24h.")
    ] = None
    offline: Annotated[
        bool, typer.Option("--offline", help="Never read a cluster, even if the files hold no Node.")
    ] = False
    cluster: ClusterFlags
    impersonation: IdentityFlags
    version: VersionFlags
    registry: RegistryFlags

    @property
    def wide(self) -> bool:
        return self.output is Output.wide


@dataclass(frozen=True, kw_only=True)
class PlacementFlags:
    """The flags of the what-ifs that schedule pods."""

    scheduler_config: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="A KubeSchedulerConfiguration, if the cluster's is not the default."),
    ] = None
    seed: Annotated[int, typer.Option(metavar="N", help="Breaks ties between equally good nodes.")] = 0
    instance_types: Annotated[
        str | None, typer.Option(metavar="FILE", help="The sizes of the nodes that Karpenter's pools may launch.")
    ] = None
    inspect_images: Annotated[
        bool, typer.Option("--inspect-images", help="Ask registries which architectures the pods' images run on.")
    ] = False
    replicas: Annotated[
        Replicas, typer.Option(help="Plan autoscaled workloads with at least their minimum, or with their maximum.")
    ] = Replicas.min
    kinds: Annotated[
        str | None, typer.Option(metavar="FILE", help="Describes the pods that more custom kinds make.")
    ] = None
    server_dry_run: Annotated[
        bool,
        typer.Option("--server-dry-run", help="Ask the live cluster what admission does to each manifest's pods."),
    ] = False


@contextmanager
def simulating(
    flags: QuestionFlags, placement: PlacementFlags = PlacementFlags(), nodegroups: str | None = None
) -> Iterator["Simulation"]:
    """Read the inputs and yield the simulation. A terminal shows progress until the block ends."""
    from berth.engine import Engine
    from berth.manifests.scheduler_config import read_config_file
    from berth.model.selector_syntax import parse_selector
    from berth.nodegroups.instance_types import read_instance_types
    from berth.whatif.cluster_options import ClusterOptions
    from berth.whatif.inputs import load
    from berth.whatif.newer import with_config
    from berth.whatif.real_pods import PodOptions
    from berth.whatif.simulation import Simulation, read_node_groups
    from berth.whatif.verdict import Policy

    # Garbage collection would double the time on a large cluster, and this short process makes few reference cycles.
    gc.disable()
    with located(field="--selector"):
        parse_selector(flags.selector or "")  # Before a large cluster is read.
    policy = Policy(flags.accept or (), strict=flags.strict)
    versions, config = flags.version.options(), read_config_file(placement.scheduler_config)
    groups = read_node_groups(nodegroups)
    types = read_instance_types(placement.instance_types) if placement.instance_types else ()
    images = flags.registry.options() if placement.inspect_images else None
    with progress_bar() as progress:
        scenario = load(
            flags.filename or (),
            namespace=flags.namespace,
            cluster=ClusterOptions(flags.cluster.kubeconfig, flags.cluster.context, flags.impersonation.identity()),
            offline=flags.offline,
            may_grow=bool(groups or types),
            delete=flags.delete or (),
            kustomize=flags.kustomize or (),
            max_age=flags.max_age,
            progress=progress,
            versions=versions,
            pods=PodOptions(
                replicas=placement.replicas, server_dry_run=placement.server_dry_run, kinds=placement.kinds
            ),
        )
        scenario = with_config(scenario, config)
        engine = Engine(config.config, seed=placement.seed, features=scenario.rules.features)
        yield Simulation(
            scenario,
            engine,
            namespace=flags.namespace,
            all_namespaces=flags.all_namespaces,
            selector=flags.selector,
            groups=groups,
            instance_types=types,
            images=images,
            progress=progress,
            policy=policy,
            for_page=flags.output is Output.html,
        )


def answer(
    flags: QuestionFlags,
    simulation: "Simulation",
    result: "Result",
    *,
    report: Callable[[], "Report"],
    document: Callable[[], "Document"],
) -> None:
    """Print the result in the chosen form, and exit with its status, even if the reader has closed the pipe."""
    print_answer(Answer(simulation, result, report, document), flags.output, show_all=flags.show_all)
    raise typer.Exit(_EXIT_STATUSES[result.verdict])
