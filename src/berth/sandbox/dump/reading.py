"""Reads the objects of a dump as whole JSON. The model's structs hold too few fields for an API server to accept."""

from typing import Any

from berth.base.errors import InputError
from berth.kube.resources import Json, Resource, raw
from berth.manifests.dry_run import settle
from berth.manifests.files import read_files
from berth.manifests.inventory import Inventory
from berth.model.admission import LimitRange, PriorityClass, ResourceQuota, RuntimeClass
from berth.model.codec import decode, to_document
from berth.model.configuration import Secret, ServiceAccount
from berth.model.devices import DeviceClass, ResourceClaim, ResourceClaimTemplate, ResourceSlice
from berth.model.node import Node
from berth.model.pod import Pod
from berth.model.policy import Namespace, PodDisruptionBudget, Service
from berth.model.volumes import (
    CSIDriver,
    CSINode,
    CSIStorageCapacity,
    PersistentVolume,
    PersistentVolumeClaim,
    StorageClass,
)
from berth.model.workloads import CronJob, DaemonSet, Deployment, Job, ReplicaSet, ReplicationController, StatefulSet

CONTROLLER_REVISIONS: Resource[Json] = Resource("apps/v1", "controllerrevisions", "ControllerRevision")

RESOURCES: dict[str, Resource[Json]] = {
    resource.kind: resource
    for resource in (
        *map(raw, (Namespace, PriorityClass, RuntimeClass, Node, ServiceAccount, Secret, Service)),
        *map(raw, (DeviceClass, ResourceSlice, ResourceClaimTemplate)),
        *map(raw, (CronJob, Deployment, StatefulSet, DaemonSet, ReplicationController, ReplicaSet, Job)),
        CONTROLLER_REVISIONS,
        *map(raw, (Pod, ResourceClaim, PersistentVolumeClaim, PersistentVolume)),
        *map(raw, (StorageClass, CSIDriver, CSINode, CSIStorageCapacity)),
        *map(raw, (PodDisruptionBudget, LimitRange, ResourceQuota)),
    )
}
"""The kinds that are copied, in the order of their creation.

An owner comes before what it owns, and a claim before its volume, because those refer to it by UID. What would change
or refuse an object that already exists comes after it: a default StorageClass, LimitRanges and quotas.
"""


def read_dump(source: str) -> list[Json]:
    """Return the objects of the kinds that are copied. `source` is a file, a folder or `-`."""
    documents: list[Json] = []

    def keep(api_version: str, kind: str, data: bytes) -> None:
        if kind != "Pod" and kind in RESOURCES and api_version in ("", RESOURCES[kind].api_version):
            documents.append(_without_nulls(decode(data, dict)) | {"kind": kind})

    inventory = Inventory(keep)
    read_files(inventory, [source])
    settle(inventory)
    if not inventory.has_nodes:
        raise InputError("holds no Node", file=source)
    written = (manifest.obj for manifest in inventory.manifests if isinstance(manifest.obj, Pod))
    return [*documents, *map(to_document, (*inventory.live[Pod].values(), *written))]


def _without_nulls(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_nulls(item) for item in value if item is not None]
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return value
