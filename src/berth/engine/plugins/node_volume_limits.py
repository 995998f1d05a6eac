"""NodeVolumeLimits: a node can attach only a limited number of volumes for each CSI driver."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from berth.engine.arrays import Mask, Slots
from berth.engine.cluster import Cluster
from berth.engine.plugin import Event, Finding, Plugin, Rejection, Trigger
from berth.engine.plugins.attached_volumes import FreeAttachments, Handles, handles_of, node_volumes, volumes_of_new_pod
from berth.engine.plugins.storage import storage_triggers
from berth.engine.shape import HAS_VOLUMES, PodRecord
from berth.model.node import Node
from berth.model.volumes import (
    CSIDriver,
    CSINode,
    PersistentVolume,
    PersistentVolumeClaim,
    StorageClass,
    VolumeAttachment,
)


class _State(NamedTuple):
    migrated: Handles
    unmigrated: Handles
    """The pod's volumes, on a node that has migrated Portworx to CSI and on one that has not."""
    near_limit: Mask
    """The nodes that could be over a limit, whichever pods a dry run removes and whichever nominated pods it adds."""
    required_drivers: list[str]


class NodeVolumeLimits(Plugin):
    def pre_filter(self, cluster: Cluster, pod: PodRecord) -> _State | None:
        volumes = list(volumes_of_new_pod(cluster, pod)) if pod.volumes else None
        if not volumes:
            return None
        migrated = handles_of(volumes, migrated=True)
        near_limit = cluster.nodes.named(
            node for node, pods in cluster.nominated.items() if any(other.volumes for other in pods.values())
        )
        for driver, handles in migrated.items():
            near_limit |= cluster.storage_indexes.get(FreeAttachments, cluster, driver).free < len(handles)
        required = [name for name in sorted(migrated) if _must_be_installed(cluster, name)]
        if not (required or near_limit.any()):
            return None
        return _State(migrated, handles_of(volumes, migrated=False), near_limit, required)

    def filter(self, cluster: Cluster, pod: PodRecord, state: _State, slots: Slots) -> Iterable[Rejection]:
        for name in state.required_drivers:
            yield Rejection(_without_driver(cluster, name)[slots], f"{name} CSI driver is not installed on the node")
        over, unsure = np.zeros((2, cluster.nodes.size), np.bool_)
        for driver, handles in state.migrated.items():
            index = cluster.storage_indexes.get(FreeAttachments, cluster, driver)
            over |= index.free < len(handles)
            unsure[[slot for handle in handles for slot in index.mounting.get(handle, ())]] = True
        # A node that mounts one of the volumes already, or that has not migrated Portworx, needs fewer attachments.
        unsure = over & (unsure | (state.migrated != state.unmigrated))
        for slot in np.arange(len(over))[slots][unsure[slots]].tolist() if unsure.any() else ():
            over[slot] = any(_excesses(cluster, state, slot))
        yield Rejection(over[slots], "node(s) exceed max volume count", explain=partial(_excesses, cluster, state))

    def concerns(self, pod: PodRecord, state: _State, other: PodRecord) -> bool:
        return bool(other.volumes) and (other.slot < 0 or state.near_limit.item(other.slot))

    def retry_on(self, pod: PodRecord, state: _State) -> Iterable[Trigger]:
        yield from storage_triggers(
            pod, CSIDriver, CSINode, VolumeAttachment, PersistentVolume, PersistentVolumeClaim, StorageClass
        )
        yield Trigger(Event.POD_REMOVED, HAS_VOLUMES, local=True)
        # If another pod attaches one of this pod's volumes to a node, this pod needs fewer new attachments there.
        yield Trigger(Event.POD_ADDED, HAS_VOLUMES, local=True)


def _must_be_installed(cluster: Cluster, driver: str) -> bool:
    found = cluster.listers.get(CSIDriver, driver) if cluster.features.missing_csi_driver_check else None
    return bool(found and found.spec.prevent_pod_scheduling_if_missing)


def _without_driver(cluster: Cluster, driver: str) -> Mask:
    """Return the nodes on which a CSI driver is not registered. A planned node has no UID, and is taken to get it."""

    def lacks(node: Node) -> bool:
        csi_node = cluster.listers.get(CSINode, node.name)
        return all(entry.name != driver for entry in csi_node.spec.drivers) if csi_node else bool(node.metadata.uid)

    nodes, key = cluster.nodes, ("without driver", driver, cluster.listers.versions[CSINode])
    return nodes.cached(key, lambda: nodes.named(node.name for node in nodes if lacks(node)))


def _excesses(cluster: Cluster, state: _State, slot: int) -> Iterator[Finding]:
    """Yield a finding for each CSI driver whose limit the pod's volumes would exceed on a node."""
    node = node_volumes(cluster, slot, cluster.listers.get)
    needed = state.migrated if node.migrated else state.unmigrated
    for driver, limit in node.limits.items():
        new, used = len(needed.get(driver, set()).difference(node.mounted.get(driver, ()))), node.used[driver]
        if new and used + new > limit:
            yield Finding(f"needs to attach {new} more of {driver}", f"{used} of {limit} attached")
