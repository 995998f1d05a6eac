"""Completes the names of nodes, namespaces and workloads, from the command line's files or else from its cluster.

A shell waits for the answer, so any failure, and anything slow, gives no names and no message.
"""

import os
import re
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

if TYPE_CHECKING:
    from berth.model.meta import Object
    from berth.model.workloads import WorkloadRef

_SECONDS = 3.0
_SAFE = re.compile(r"[\w./-]+", re.ASCII)
"""A file may hold any name, and the shell would expand some."""
_SHORT_KINDS = {"Deployment": "deploy", "StatefulSet": "sts", "DaemonSet": "ds", "Job": "job", "CronJob": "cronjob"}

_Flags = Mapping[str, Any]


def nodes(call: typer.Context, incomplete: str) -> list[str]:
    prefix = "node/" if incomplete.startswith("node/") else ""
    return _in_time(lambda: (prefix + ref.name for ref in _objects(call.params, ["Node"])))


def namespaces(call: typer.Context) -> list[str]:
    return _in_time(lambda: (ref.namespace or ref.name for ref in _objects(call.params, ["Namespace"])))


def workloads(call: typer.Context, incomplete: str) -> list[str]:
    """Complete `KIND/NAME`, the name after a kind, or a pod that is Pending."""
    return _in_time(lambda: _workloads(call.params, [*(call.params.get("names") or ()), *call.args], incomplete))


def deletable(call: typer.Context, incomplete: str) -> list[str]:
    """Complete `KIND/NAME` or `NAMESPACE/NAME`. With no match, the shell offers files."""
    return _in_time(lambda: (name for name in _workloads(call.params, (), incomplete) if "/" in name))


def _workloads(flags: _Flags, words: Sequence[str], incomplete: str) -> Iterable[str]:
    from berth.model.workloads import kind_named

    namespace = "" if flags.get("all_namespaces") else flags.get("namespace") or ""
    written, slash, _ = incomplete.partition("/")
    kind = kind_named(written if slash else words[0] if words else "")
    found = _objects(flags, [kind] if kind else [*_SHORT_KINDS, "Pod"], namespace)
    for ref in (ref for ref in found if namespace in ("", ref.namespace) or not ref.namespace):
        if kind:
            yield f"{written}/{ref.name}" if slash else ref.name
        elif slash:
            yield ref.key
        else:
            if incomplete and ref.kind != "Pod" and ref.namespace.startswith(incomplete):
                yield ref.key
            yield f"{_SHORT_KINDS[ref.kind]}/{ref.name}" if ref.kind in _SHORT_KINDS else ref.name


def _objects(flags: _Flags, kinds: Sequence[str], namespace: str = "") -> list["WorkloadRef"]:
    """Like the what-ifs, read the cluster only if the files hold no Node."""
    from berth.manifests.files import read_files
    from berth.manifests.inventory import Inventory
    from berth.manifests.kinds import KINDS
    from berth.model.pod import Pod
    from berth.model.workloads import WorkloadRef

    inventory = Inventory()
    paths = [Path(name).expanduser() for name in flags.get("filename") or () if name != "-"]
    read_files(inventory, [str(path) for path in paths if path.is_file() or path.is_dir()])
    objects = [obj for found in inventory.live.values() for obj in found.values()]
    objects += [manifest.obj for manifest in inventory.manifests]
    refs = [WorkloadRef.of(obj) for obj in objects if not (isinstance(obj, Pod) and obj.status.phase == "Running")]
    if "Namespace" in kinds:
        refs += [WorkloadRef("Namespace", "", obj.namespace) for obj in objects]
    if not (inventory.has_nodes or flags.get("offline")):
        with suppress(Exception):
            refs += _listed(flags, [kind for kind in KINDS if kind.__name__ in kinds], namespace)
    return [ref for ref in refs if ref.kind in kinds]


def _listed(flags: _Flags, kinds: Sequence[type["Object"]], namespace: str) -> list["WorkloadRef"]:
    import asyncio

    from berth.kube.client import Client
    from berth.kube.errors import Forbidden
    from berth.kube.kubeconfig import find_cluster
    from berth.kube.resources import metadata_of
    from berth.model.identity import Identity
    from berth.model.workloads import WorkloadRef

    identity = Identity.of(flags.get("as_user"), flags.get("as_group"), flags.get("as_uid"))
    connection = find_cluster(flags.get("kubeconfig"), flags.get("context"), identity=identity)

    async def names(client: Client, kind: type["Object"]) -> list[WorkloadRef]:
        fields = "status.phase=Pending" if kind.__name__ == "Pod" else ""
        for where in (namespace, namespace or connection.namespace) if kind.NAMESPACED else ("",):
            with suppress(Forbidden):
                found = await client.list(metadata_of(kind), where, fields=fields)
                return [WorkloadRef(kind.__name__, obj.namespace, obj.name) for obj in found]
        return []

    async def everything() -> list[WorkloadRef]:
        async with Client(connection) as client:
            return [ref for refs in await asyncio.gather(*(names(client, kind) for kind in kinds)) for ref in refs]

    return asyncio.run(everything())


def _in_time(find: Callable[[], Iterable[str]]) -> list[str]:
    found: list[str] = []

    def work() -> None:
        with suppress(Exception):
            found.extend(sorted(set(filter(_SAFE.fullmatch, find()))))

    thread = threading.Thread(target=work, daemon=True)
    # A login plugin writes to the process's own standard error, and would ask questions on its standard input.
    nowhere = os.open(os.devnull, os.O_RDWR)
    os.dup2(nowhere, 0)
    os.dup2(nowhere, 2)
    thread.start()
    thread.join(_SECONDS)
    if thread.is_alive():
        os._exit(0)  # A usual exit would wait for a login plugin or a name lookup.
    return found
