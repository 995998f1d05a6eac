"""Reads files, folders, standard input and the live cluster into a scenario."""

import gc
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from berth.base.errors import InputError
from berth.base.progress import Progress
from berth.manifests.apply import apply
from berth.manifests.deletions import read_deletions
from berth.manifests.dry_run import settle
from berth.manifests.files import read_files, read_kustomizations
from berth.manifests.inventory import Inventory
from berth.manifests.redaction import KEY_VARIABLE, Redactor
from berth.manifests.scenario import Scenario
from berth.model.diagnostics import Code, Diagnostic
from berth.model.node import Node
from berth.model.pod import Pod
from berth.model.timestamps import time_or
from berth.model.versions import VersionOptions
from berth.whatif.cluster_options import ClusterOptions
from berth.whatif.real_pods import PodOptions, with_real_pods

Source = str | os.PathLike[str]

_USUAL_MAX_AGE = 7 * 24 * 3600
_DEFAULT_CLUSTER = ClusterOptions()


def load(
    sources: Source | Iterable[Source] = (),
    *,
    namespace: str | None = None,
    cluster: ClusterOptions = _DEFAULT_CLUSTER,
    offline: bool = False,
    may_grow: bool = False,
    delete: Iterable[str] = (),
    kustomize: Source | Iterable[Source] = (),
    max_age: float | None = None,
    progress: Progress | None = None,
    versions: VersionOptions | None = None,
    pods: PodOptions | None = None,
) -> Scenario:
    """Read files, folders and `-` into a scenario.

    If they hold no cluster, the kubeconfig's cluster is read too, unless `offline` is set. Offline, a cluster without
    nodes is an error, unless `may_grow` says that node groups can add some.
    """
    deletions = read_deletions([delete] if isinstance(delete, str) else delete)
    with collector_off():
        inventory, read, default_namespace = gather(
            sources,
            namespace=namespace,
            cluster=cluster,
            offline=offline,
            may_grow=may_grow,
            kustomize=kustomize,
            progress=progress,
        )
        inventory.diagnostics += _old_snapshots(inventory, max_age)
        scenario = apply(
            inventory,
            namespace=default_namespace,
            sources=read,
            deletions=deletions,
            versions=versions,
            is_namespace_given=bool(namespace),
        )
        if inventory.is_live:
            from berth.whatif.failed_creates import read_failed_creates

            scenario = replace(scenario, failed_creates=partial(read_failed_creates, cluster))
        return with_real_pods(scenario, inventory, pods or PodOptions(), cluster)


def gather(
    sources: Source | Iterable[Source],
    *,
    namespace: str | None = None,
    cluster: ClusterOptions = _DEFAULT_CLUSTER,
    offline: bool = False,
    may_grow: bool = False,
    kustomize: Source | Iterable[Source] = (),
    progress: Progress | None = None,
) -> tuple[Inventory, list[str], str]:
    """Return the objects, what they were read from, and the namespace for manifests that name none."""
    inventory = Inventory()
    inventory.redactor = Redactor(os.fsencode(os.environ.get(KEY_VARIABLE, "")))
    with collector_off():
        read = read_files(inventory, _names(sources), progress) + read_kustomizations(inventory, _names(kustomize))
        settle(inventory, all_are_changes=not inventory.has_nodes and not offline)
        if _is_a_cluster(inventory) or (offline and (inventory.has_nodes or may_grow)):
            if cluster.identity:
                raise InputError("it needs a live cluster, but the answer would come from the files", field="--as")
            return inventory, read, namespace or "default"
        if offline:
            raise InputError("the files hold no Node, and --offline forbids reading the cluster; add a dump with -f")
        from berth.whatif.cluster import read_cluster

        connection = read_cluster(inventory, namespace, cluster, progress)
    if connection is None:
        return inventory, read, namespace or "default"
    return inventory, [*read, str(connection)], namespace or connection.namespace


def _names(sources: Source | Iterable[Source]) -> list[str]:
    return [str(source) for source in ([sources] if isinstance(sources, str | os.PathLike) else sources)]


def _is_a_cluster(inventory: Inventory) -> bool:
    """Whether the files hold live nodes, or written nodes with pods on them. Other Nodes may be new to a cluster."""
    written = [manifest.obj for manifest in inventory.manifests]
    nodes = {obj.name for obj in written if isinstance(obj, Node) and obj.status.allocatable}
    pods = (*written, *inventory.live[Pod].values()) if nodes else ()
    return bool(inventory.live[Node]) or any(isinstance(pod, Pod) and pod.spec.node_name in nodes for pod in pods)


def _old_snapshots(inventory: Inventory, max_age: float | None) -> Iterator[Diagnostic]:
    """With no `max_age`, an old snapshot gets only a note, so that the verdict does not depend on the clock."""
    oldest = time.time() - (_USUAL_MAX_AGE if max_age is None else max_age)
    for name, header in inventory.snapshots.items():
        if time_or(header.taken_at, 0) < oldest:
            limit = "over a week ago" if max_age is None else "longer ago than --max-age allows"
            problem = f"it was taken at {header.taken_at or 'an unknown time'}, {limit}; the cluster may have changed"
            finding = Code.OLD_SNAPSHOT.finding(problem, at=name, supply="a snapshot from `berth snapshot`")
            yield finding.as_note() if max_age is None else finding


@contextmanager
def collector_off() -> Iterator[None]:
    """Turn off garbage collection. Reading makes no reference cycles, and collecting would take most of its time."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def free_ended_runs() -> None:
    """The commands run with garbage collection off, but a run of the control plane model is full of reference cycles.

    This looks only at the objects that were made since the last call.
    """
    if not gc.isenabled():
        gc.collect(0)
