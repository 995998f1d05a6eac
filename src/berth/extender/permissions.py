"""The least that the extender needs. It writes nothing."""

from berth.kube.access import READ, Permission, allow
from berth.live import cluster
from berth.model.node import Node
from berth.platforms.cluster import platform_permissions
from berth.platforms.options import RegistryOptions


def permissions(registry: RegistryOptions, *, whole_cluster: bool = False) -> tuple[Permission, ...]:
    """`whole_cluster` is for an extender with plugins or node groups."""
    watched = cluster.permissions() if whole_cluster else (allow(Node, *READ, why="the nodes' architectures"),)
    return (*watched, *platform_permissions(registry))
