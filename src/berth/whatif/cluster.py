"""Lists what a plan needs from a live cluster. It never writes."""

import asyncio
import time
from contextlib import suppress

from berth.base.blocking import run_blocking
from berth.base.errors import BerthError, InputError
from berth.base.progress import Progress
from berth.kube.client import Client
from berth.kube.errors import ApiError, Forbidden, NotFound
from berth.kube.kubeconfig import Connection, NoCluster
from berth.kube.resources import raw, resource_of
from berth.kube.version import server_version
from berth.manifests.autoscaler_status import STATUS_NAME
from berth.manifests.inventory import Inventory
from berth.manifests.kinds import KINDS
from berth.model.codec import encode
from berth.model.configuration import ConfigMap
from berth.model.diagnostics import Code
from berth.model.gangs import POD_GROUP_KINDS, POD_GROUP_VERSIONS, PodGroup
from berth.model.meta import Object
from berth.model.node import Node
from berth.model.node_autoscalers import ClusterAutoscalerStatus, NodeClaim, NodePool
from berth.whatif.cluster_options import ClusterOptions


def read_cluster(
    inventory: Inventory, namespace: str | None, cluster: ClusterOptions, progress: Progress | None
) -> Connection | None:
    """Add the cluster's objects to the inventory. Kinds that RBAC forbids listing go in its `unreadable`.

    If the files have Nodes, and no cluster was asked for or can be read, those are the cluster: return None.
    """
    new_nodes = inventory.node_file
    is_optional = inventory.has_nodes and not cluster.is_chosen
    try:
        connection = cluster.find()
        run_blocking(_read(inventory, connection, namespace or connection.namespace, progress))
    except NoCluster as error:
        if is_optional:
            return None
        raise InputError(f"{'' if new_nodes else 'the files hold no Node, and '}there is {error}") from None
    except BerthError as error:
        if not is_optional or inventory.live[Node]:
            raise
        problem = f"its Nodes are planned as a whole cluster, since the kubeconfig's could not be read: {error}"
        inventory.diagnostics.append(Code.CLUSTER_NOT_READ.finding(problem, at=new_nodes, supply="--offline"))
        return None
    if new_nodes:
        problem = f"its Nodes are added to {connection}; if they are a whole cluster, pass --offline"
        inventory.diagnostics.append(Code.NODES_ADDED.finding(problem, at=new_nodes))
    inventory.complete, inventory.read_at = True, time.time()
    return connection


async def _pod_group_version(client: Client) -> str | None:
    """Return the `apiVersion` in which the cluster serves Kubernetes' own PodGroup, if it does."""
    group = resource_of(PodGroup).group
    served = {version.rpartition("/")[2] for version in await client.versions(group)}
    return next((f"{group}/{version}" for version in POD_GROUP_VERSIONS if version in served), None)


async def _read(
    inventory: Inventory, connection: Connection, default_namespace: str, progress: Progress | None
) -> None:
    source = str(connection)
    namespaces = sorted({default_namespace} | {manifest.obj.namespace for manifest in inventory.manifests} - {""})

    served: dict[type[Object], str] = {}

    async def read(kind: type[Object], namespace: str = "") -> None:
        async for page in client.pages(resource_of(kind).at(served.get(kind, kind.API_VERSION)), namespace):
            inventory.add_listed(kind, page.items, source)
            if progress:
                progress(f"Reading {source}", sum(map(len, inventory.live.values())), 0)

    async def read_autoscaler_status() -> None:
        """Read the one ConfigMap of that name, in any namespace, or failing that permission in `kube-system`."""
        with suppress(Forbidden, NotFound):
            try:
                found = await client.list(raw(ConfigMap), fields=f"metadata.name={STATUS_NAME}")
            except Forbidden:
                found = [await client.get(raw(ConfigMap), f"kube-system/{STATUS_NAME}")]
            for config_map in found:
                inventory.add_autoscaler_status(encode(config_map))

    async def read_what_is_allowed(kind: type[Object]) -> None:
        if kind is ClusterAutoscalerStatus:
            await read_autoscaler_status()
            return
        if kind is PodGroup:
            if (version := await _pod_group_version(client)) is None:
                return
            served[kind] = version
        try:
            await read(kind)
        except NotFound:
            pass  # An older cluster has no objects of a kind that it does not serve.
        except Forbidden:
            if kind in (NodePool, NodeClaim, *POD_GROUP_KINDS) and not await client.versions(resource_of(kind).group):
                return  # RBAC refuses a request before the server finds that it has no such kind.
            inventory.unreadable.add(kind.__name__)
            if not kind.NAMESPACED:
                return
            for namespace in namespaces:
                with suppress(Forbidden):
                    await read(kind, namespace)

    async with Client(connection) as client:
        try:
            await read(Node)
            inventory.server_version = await server_version(client)
            results = await asyncio.gather(
                *(read_what_is_allowed(kind) for kind in KINDS if kind is not Node), return_exceptions=True
            )
            for failure in filter(None, results):
                raise failure
        except ApiError as error:
            where = "" if connection.server in str(error) else f" {source}"
            raise InputError(f"cannot read the cluster{where}: {error}") from None
