"""The kinds that bear on placement."""

from berth.model.admission import LimitRange, PriorityClass, ResourceQuota, RuntimeClass
from berth.model.meta import Object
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
    VolumeAttachment,
)
from berth.model.workloads import CronJob, DaemonSet, Deployment, Job, ReplicaSet, ReplicationController, StatefulSet

KINDS: tuple[type[Object], ...] = (
    *(Node, Namespace, Service, PodDisruptionBudget),
    *(PriorityClass, RuntimeClass, LimitRange, ResourceQuota),
    *(StorageClass, PersistentVolume, PersistentVolumeClaim, CSINode, CSIDriver, CSIStorageCapacity, VolumeAttachment),
    *(Deployment, ReplicaSet, ReplicationController, StatefulSet, DaemonSet, Job, CronJob, Pod),
)

_BY_NAME = {kind.__name__: kind for kind in KINDS}


def model_of(api_version: str, kind: str) -> type[Object] | None:
    """Return the struct for a kind. The group counts: a Volcano Job is not a Job, nor a Longhorn Node a Node."""
    model = _BY_NAME.get(kind)
    if model is None or api_version == model.API_VERSION:
        return model
    # Only a custom resource's group has a dot that a built-in one's does not.
    group = api_version.rpartition("/")[0]
    return model if "." not in group or group == model.API_VERSION.rpartition("/")[0] else None
