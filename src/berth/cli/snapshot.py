"""`berth snapshot`."""

import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer

from berth.base.errors import InputError, accessing
from berth.base.text import counted
from berth.cli.flags import ClusterFlags, IdentityFlags, RecursiveFlag, new_app, with_flags
from berth.cli.printing import tell, until_closed, warn

_EXIT_PIPE_CLOSED = 141
"""What a shell reports for SIGPIPE. A snapshot that was cut short is no success."""

app = new_app()


@app.command()
@with_flags()
def snapshot(
    cluster: ClusterFlags,
    impersonation: IdentityFlags,
    output: Annotated[
        str, typer.Option("--output", "-o", metavar="FILE", help="Where to save it. Default: standard output.")
    ] = "-",
    filename: Annotated[
        list[str] | None,
        typer.Option("--filename", "-f", metavar="PATH", help="Read this dump instead of the cluster. Repeatable."),
    ] = None,
    recursive: RecursiveFlag = False,
    all_namespaces: Annotated[
        bool, typer.Option("-A", "--all-namespaces", help="Accepted as in kubectl. A snapshot always has them all.")
    ] = False,
) -> None:
    """Save the parts of a cluster that scheduling depends on, for `berth plan -f`.

    The snapshot holds no Secrets, ConfigMaps, environment values, commands or arguments, only checksums that show
    whether a manifest changes them. Set BERTH_SNAPSHOT_KEY to make those checksums with a key.
    """
    from berth.kube.clock import timestamp
    from berth.manifests.oversights import why_pods_are_missing
    from berth.model.node import Node
    from berth.model.pod import Pod
    from berth.whatif.cluster_options import ClusterOptions
    from berth.whatif.inputs import gather
    from berth.whatif.snapshot import snapshot_lines

    if output in ("json", "yaml", "wide"):
        raise InputError(
            f"-o names a file, and a snapshot is always JSON; for a file called {output}, write ./{output}"
        )
    inventory, sources, _ = gather(
        filename or (), cluster=ClusterOptions(cluster.kubeconfig, cluster.context, impersonation.identity())
    )
    read = ", ".join(sources)
    taken_at = min((header.taken_at for header in inventory.snapshots.values()), default="") or timestamp()
    lines = snapshot_lines(inventory, cluster=read, taken_at=taken_at)
    if output == "-":
        with until_closed(sys.stdout, status=_EXIT_PIPE_CLOSED):
            sys.stdout.buffer.writelines(lines)
    else:
        _save(lines, Path(output))
    nodes, pods = counted(len(inventory.live[Node]), "node"), counted(len(inventory.live[Pod]), "pod")
    tell(f"Saved {nodes} and {pods} from {read}.")
    if inventory.unreadable:
        warn(f"not allowed to list every {', '.join(sorted(inventory.unreadable))}")
    if reason := why_pods_are_missing(inventory):
        warn(reason)
    if inventory.manifests:
        warn(f"left out {counted(len(inventory.manifests), 'object')} with no metadata.uid")


def _save(lines: Iterable[bytes], path: Path) -> None:
    """Write to a temporary file and rename it, so that a failure leaves an earlier snapshot intact."""
    with accessing(path):
        in_place = path.is_symlink() or (path.exists() and not path.is_file())
        draft = path if in_place else path.with_name(f".{path.name}.{os.getpid()}")
        try:
            with draft.open("wb") as file:
                file.writelines(lines)
            if not in_place:
                draft.replace(path)
        finally:
            if not in_place:
                draft.unlink(missing_ok=True)
