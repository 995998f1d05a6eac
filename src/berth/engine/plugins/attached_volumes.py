"""Counts the volumes that are attached to each node, by CSI driver, for NodeVolumeLimits."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from berth.engine.arrays import Ints
from berth.engine.cluster import Cluster
from berth.engine.plugins.csi_migration import has_migrated
from berth.engine.shape import PodRecord, VolumeBinding
from berth.model.meta import Object
from berth.model.volumes import (
    CSINode,
    DiskSources,
    PersistentVolume,
    PersistentVolumeClaim,
    StorageClass,
    VolumeAttachment,
)

UNLIMITED = 2**40

_PORTWORX = "kubernetes.io/portworx-volume"
_CSI_DRIVERS = {
    "kubernetes.io/aws-ebs": "ebs.csi.aws.com",
    "kubernetes.io/gce-pd": "pd.csi.storage.gke.io",
    "kubernetes.io/azure-disk": "disk.csi.azure.com",
    "kubernetes.io/cinder": "cinder.csi.openstack.org",
    _PORTWORX: "pxd.portworx.com",
}
"""The in-tree plugins whose volumes count against a CSI driver's limit."""

_KINDS: tuple[type[Object], ...] = (CSINode, VolumeAttachment, PersistentVolumeClaim, PersistentVolume, StorageClass)

_Get = Callable[[Any, str], Any]
"""Takes a kind and a key, as `Listers.get` does."""

Handles = dict[str, set[str]]
"""Volume handles by CSI driver."""


class Volume(NamedTuple):
    provider: str
    """The name of a CSI driver, or of an in-tree plugin."""
    handle: str


class NodeVolumes(NamedTuple):
    """What one node has attached, and may."""

    limits: dict[str, int]
    mounted: Handles
    """The volumes of its pods."""
    used: dict[str, int]
    """The number of those and of the volumes that have a VolumeAttachment."""
    migrated: bool
    """Whether it has migrated Portworx to CSI."""


def node_volumes(cluster: Cluster, slot: int, get: _Get) -> NodeVolumes:
    """Count a node's volumes. Every object other than its CSINode is read through `get`."""
    name = cluster.nodes[slot].name
    csi_node = cluster.listers.get(CSINode, name)
    if csi_node is None:
        return NodeVolumes({}, {}, {}, False)
    migrated = has_migrated(csi_node, _PORTWORX)
    users = (pod for pod in cluster.pods_on(name) if pod.volumes)
    mounted = handles_of((volume for pod in users for volume in _volumes_of(pod, get, pod.bindings)), migrated=migrated)
    attached: Handles = {}
    for key in cluster.listers.by_index(VolumeAttachment, name):
        spec = get(VolumeAttachment, key).spec
        if (volume := get(PersistentVolume, spec.source.persistent_volume_name)) and volume.spec.csi:
            attached.setdefault(spec.attacher, set()).add(volume.spec.csi.volume_handle)
    limits = {
        driver.name: driver.allocatable.count
        for driver in csi_node.spec.drivers
        if driver.allocatable.count is not None
    }
    used = {driver: len(mounted.get(driver, set()).union(attached.get(driver, ()))) for driver in limits}
    return NodeVolumes(limits, mounted, used, migrated)


class FreeAttachments:
    """How many more volumes of one driver each node can attach.

    Invariant, once `catch_up` has returned True: `free` and `mounting` agree with `node_volumes`. A node is counted
    again only if it, its pods, or an object that its count read has changed.
    """

    def __init__(self, cluster: Cluster, driver: str) -> None:
        self._cluster, self._driver = cluster, driver
        self.free: Ints = np.full(cluster.nodes.size, UNLIMITED, np.int64)
        self.mounting: dict[str, set[int]] = {}
        """By handle, the slots of the nodes with a limit whose pods mount that volume."""
        self._readers: dict[tuple[type[Object], str], set[int]] = {}
        self._counted: dict[int, tuple[set[str], set[tuple[type[Object], str]]]] = {}
        """By slot, its entries in `mounting` and `_readers`."""
        self._seen = self._versions()
        for slot in cluster.nodes.slot_of.values():
            self._count(slot)

    def catch_up(self) -> bool:
        nodes, listers = self._cluster.nodes, self._cluster.listers
        if len(self.free) != nodes.size:
            return False
        (node_version, pod_version, *versions), self._seen = self._seen, self._versions()
        stale = {*nodes.node_changes.latest(node_version).tolist(), *nodes.pod_changes.latest(pod_version).tolist()}
        for kind, version in zip(_KINDS, versions, strict=True):
            if (keys := listers.changes[kind].since(version)) is None:
                return False
            for key in keys:
                stale |= self._readers.get((kind, key), set())
                attachment = listers.get(VolumeAttachment, key) if kind is VolumeAttachment else None
                node = attachment.spec.node_name if attachment else key if kind is CSINode else ""
                if node in nodes.slot_of:
                    stale.add(nodes.slot_of[node])
        for slot in stale:
            self._count(slot)
        return True

    def _versions(self) -> list[int]:
        nodes, changes = self._cluster.nodes, self._cluster.listers.changes
        return [nodes.node_changes.version, nodes.pod_changes.version, *(changes[kind].version for kind in _KINDS)]

    def _count(self, slot: int) -> None:
        cluster, driver = self._cluster, self._driver
        handles, read = self._counted.pop(slot, (set(), set()))
        _forget(self.mounting, handles, slot)
        _forget(self._readers, read, slot)
        self.free[slot], handles, read = UNLIMITED, set(), set()
        if not cluster.nodes.alive[slot]:
            return

        def get(kind: Any, key: str) -> Any:
            read.add((kind, key))
            return cluster.listers.get(kind, key)

        found = node_volumes(cluster, slot, get)
        if driver in found.limits:
            self.free[slot] = max(min(found.limits[driver] - found.used[driver], UNLIMITED), -UNLIMITED)
            handles = found.mounted.get(driver, handles)
        if read or handles:
            self._counted[slot] = handles, read
        for handle in handles:
            self.mounting.setdefault(handle, set()).add(slot)
        for entry in read:
            self._readers.setdefault(entry, set()).add(slot)


def _forget(index: dict[Any, set[int]], keys: Iterable[object], slot: int) -> None:
    for key in keys:
        index[key].remove(slot)
        if not index[key]:
            del index[key]


def handles_of(volumes: Iterable[Volume], *, migrated: bool) -> Handles:
    """Group volumes by driver. In-tree Portworx volumes count only on a node that has migrated them."""
    handles: Handles = {}
    for provider, handle in volumes:
        if migrated or provider != _PORTWORX:
            handles.setdefault(_CSI_DRIVERS.get(provider, provider), set()).add(handle)
    return handles


def volumes_of_new_pod(cluster: Cluster, pod: PodRecord) -> Iterator[Volume]:
    """Yield the volumes that a pod would need. It shares any that another pod has reserved for one of its claims.

    kube-scheduler counts an unbound claim against its class's provisioner, so a volume of another driver is ignored.
    """
    get = cluster.listers.get
    others = (other for key in pod.claims() for other in cluster.reservations.get(key, {}).values())
    shared = (binding for other in others for binding in other.bindings if _is_of_the_provisioner(binding, get))
    return _volumes_of(pod, get, shared)


def _is_of_the_provisioner(binding: VolumeBinding, get: _Get) -> bool:
    claim, volume = get(PersistentVolumeClaim, binding.claim), get(PersistentVolume, binding.volume or "")
    storage_class = claim and get(StorageClass, claim.storage_class)
    return bool(volume and storage_class and storage_class.provisioner in {it.provider for it in _disks_of(volume)})


def _volumes_of(pod: PodRecord, get: _Get, bindings: Iterable[VolumeBinding]) -> Iterator[Volume]:
    """Yield the volumes that a pod needs attached."""
    for volume in pod.volumes:
        yield from _in_tree(volume)
    reserved = dict(bindings)
    for key in pod.claims():
        claim = get(PersistentVolumeClaim, key)
        if claim is None:
            continue
        if (name := claim.spec.volume_name or reserved.get(key)) and (bound := get(PersistentVolume, name)):
            yield from _disks_of(bound)
        elif storage_class := get(StorageClass, claim.storage_class):
            yield Volume(storage_class.provisioner, f"for claim {key}")


def _disks_of(volume: PersistentVolume) -> Iterable[Volume]:
    csi = volume.spec.csi
    return [Volume(csi.driver, csi.volume_handle)] if csi else _in_tree(volume.spec)


def _in_tree(source: DiskSources) -> Iterator[Volume]:
    if disk := source.aws_elastic_block_store:
        yield Volume("kubernetes.io/aws-ebs", disk.volume_id.rpartition("/")[2])
    if disk := source.gce_persistent_disk:
        yield Volume("kubernetes.io/gce-pd", disk.pd_name)
    if disk := source.azure_disk:
        yield Volume("kubernetes.io/azure-disk", disk.disk_uri)
    if disk := source.cinder:
        yield Volume("kubernetes.io/cinder", disk.volume_id)
    if disk := source.portworx_volume:
        yield Volume(_PORTWORX, disk.volume_id)
