"""Stores the objects that the engine reads other than nodes and pods."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TypeVar, cast

from berth.engine.changes import ChangeLog
from berth.engine.matching import PodSelector, SelectorIndex
from berth.engine.shape import PodRecord
from berth.model.devices import CLASS_RESOURCE_PREFIX, DEVICE_KINDS, DeviceClass, ResourceSlice
from berth.model.gangs import POD_GROUP_KINDS
from berth.model.meta import Object
from berth.model.policy import Namespace, PodDisruptionBudget, Service
from berth.model.selectors import Requirement, all_hold, equalities
from berth.model.volumes import (
    CSIDriver,
    CSINode,
    CSIStorageCapacity,
    PersistentVolume,
    PersistentVolumeClaim,
    StorageClass,
    VolumeAttachment,
)
from berth.model.workloads import ReplicaSet, ReplicationController, StatefulSet

Kind = TypeVar("Kind", bound=Object)

LISTED_KINDS: tuple[type[Object], ...] = (
    Namespace,
    Service,
    ReplicaSet,
    ReplicationController,
    StatefulSet,
    PodDisruptionBudget,
    PersistentVolumeClaim,
    PersistentVolume,
    StorageClass,
    CSINode,
    CSIDriver,
    CSIStorageCapacity,
    VolumeAttachment,
    *DEVICE_KINDS,
    *POD_GROUP_KINDS,
)

_CACHED_SELECTORS = 1024
_MANY_LABELS = 100
"""The cache holds at most one pod with more labels than this, since its keys include the labels."""
_SPREADING_OWNERS: dict[tuple[str, str], type[ReplicaSet | StatefulSet | ReplicationController]] = {
    (kind.API_VERSION, kind.__name__): kind for kind in (ReplicaSet, StatefulSet, ReplicationController)
}


class Listers:
    """The objects by kind and key, with the indexes that plugins need."""

    def __init__(self) -> None:
        self._objects: dict[type[Object], dict[str, Object]] = {kind: {} for kind in LISTED_KINDS}
        self._by_index: dict[tuple[type[Object], Hashable], dict[str, Object]] = {}
        self._services: SelectorIndex[str] = SelectorIndex()
        self._budgets: SelectorIndex[str] = SelectorIndex()
        self._default_selectors: dict[Hashable, PodSelector] = {}
        self.versions: Counter[type[Object]] = Counter()
        """For each kind, a counter that rises at every change, for use in cache keys."""
        self.changes: defaultdict[type[Object], ChangeLog[str]] = defaultdict(ChangeLog)
        """For each kind, the keys of the latest changes."""
        self.version = 0
        """A counter that rises at every change of any kind."""
        self.device_watchers: list[Callable[[Object | None, Object | None], object]] = []
        """Each is called with the old and the new version of an object of the `DEVICE_KINDS`."""
        self.resource_classes: dict[str, DeviceClass] = {}
        """By extended resource, the DeviceClass whose devices can meet it."""

    def get(self, kind: type[Kind], key: str) -> Kind | None:
        """Return the object of a kind that has this key, if there is one."""
        return cast("Kind | None", self._objects[kind].get(key))

    def all(self, kind: type[Kind]) -> Iterable[Kind]:
        """Return every object of a kind."""
        return cast("Iterable[Kind]", self._objects[kind].values())

    def by_index(self, kind: type[Kind], name: str) -> Mapping[str, Kind]:
        """Return the PersistentVolumes or CSIStorageCapacities of a class, or the VolumeAttachments of a node."""
        return cast("Mapping[str, Kind]", self._by_index.get((kind, name), {}))

    def volumes_claimed_by(self, claim: str) -> Iterable[PersistentVolume]:
        """Return the PersistentVolumes whose `claimRef` has this `namespace/name`."""
        return cast("Iterable[PersistentVolume]", self._by_index.get((PersistentVolume, ("claim", claim)), {}).values())

    def namespaces_matching(self, requirements: Sequence[Requirement]) -> frozenset[str]:
        """Return the names of the namespaces whose labels meet every requirement."""
        choices = [
            [self._by_index.get((Namespace, (rule.key, value)), {}) for value in rule.values]
            for rule in requirements
            if rule.operator == "In"
        ]
        fewest = min(choices, key=lambda choice: sum(map(len, choice)), default=[self._objects[Namespace]])
        return frozenset(
            name for found in fewest for name, obj in found.items() if all_hold(requirements, obj.metadata.labels)
        )

    def namespace_labels(self, name: str) -> Mapping[str, str]:
        """Return a namespace's labels. An unknown namespace has none."""
        namespace = self._objects[Namespace].get(name)
        return namespace.metadata.labels if namespace else {}

    def budgets_for(self, pod: PodRecord) -> list[PodDisruptionBudget]:
        """Return the PodDisruptionBudgets whose selector matches a pod."""
        keys = sorted(self._budgets.matching(pod.namespace, pod.labels))
        return [cast(PodDisruptionBudget, self._objects[PodDisruptionBudget][key]) for key in keys]

    def default_selector(self, pod: PodRecord) -> PodSelector:
        """Return the selector for a pod's default spread constraints, made from its Services and its controller.

        This is `DefaultSelector` in helper/spread.go.
        """
        key = pod.namespace, pod.pod.controller, *pod.labels.items()
        if key not in self._default_selectors:
            if len(self._default_selectors) >= _CACHED_SELECTORS or len(pod.labels) > _MANY_LABELS:
                self._default_selectors.clear()
            self._default_selectors[key] = PodSelector(
                frozenset((pod.namespace,)), self._default_requirements(pod), counts_terminating=False
            )
        return self._default_selectors[key]

    def _default_requirements(self, pod: PodRecord) -> tuple[Requirement, ...]:
        labels: dict[str, str] = {}
        for key in self._services.matching(pod.namespace, pod.labels):
            labels.update(cast(Service, self._objects[Service][key]).spec.selector)
        expressions: tuple[Requirement, ...] = ()
        reference = pod.pod.controller
        if reference and (kind := _SPREADING_OWNERS.get((reference.api_version, reference.kind))):
            owner = self._objects[kind].get(f"{pod.namespace}/{reference.name}")
            if isinstance(owner, ReplicationController):
                labels.update(owner.spec.selector)
            elif isinstance(owner, ReplicaSet | StatefulSet) and owner.spec.selector:
                expressions = owner.spec.selector.requirements
        return tuple(sorted({*equalities(labels), *expressions}))

    @property
    def version_without_budgets(self) -> int:
        """Leaves out PodDisruptionBudgets, which change at every eviction and which only preemption reads."""
        return self.version - self.versions.get(PodDisruptionBudget, 0)

    def set(self, kind: type[Object], key: str, new: Object | None) -> Object | None:
        """Store or, with None, remove an object. Return the one that was there."""
        objects = self._objects[kind]
        index = self._services if kind is Service else self._budgets
        old = objects.pop(key, None)
        if old is not None:
            if _pods_of(old):
                index.remove(key)
            for name in _index_names(old):
                del self._by_index[kind, name][key]
                if not self._by_index[kind, name]:
                    del self._by_index[kind, name]
        if new is not None:
            objects[key] = new
            if selector := _pods_of(new):
                index.add(key, selector)
            for name in _index_names(new):
                self._by_index.setdefault((kind, name), {})[key] = new
        self.versions[kind] += 1
        self.version += 1
        self.changes[kind].add(key)
        if kind is Service or kind in _SPREADING_OWNERS.values():
            self._default_selectors.clear()
        if kind is DeviceClass:
            self.resource_classes = _resource_classes(self.all(DeviceClass))
        for watcher in self.device_watchers if kind in DEVICE_KINDS else ():
            watcher(old, new)
        return old


def _resource_classes(classes: Iterable[DeviceClass]) -> dict[str, DeviceClass]:
    """Where classes name the same resource, the newest wins, and then the one with the lower name."""
    by_name = sorted(classes, key=lambda device_class: device_class.name, reverse=True)
    ranked = sorted(by_name, key=lambda device_class: device_class.metadata.creation_timestamp or "~")
    named = {
        device_class.spec.extended_resource_name: device_class
        for device_class in ranked
        if device_class.spec.extended_resource_name
    }
    return named | {CLASS_RESOURCE_PREFIX + device_class.name: device_class for device_class in ranked}


def _pods_of(obj: Object) -> PodSelector | None:
    if isinstance(obj, Service) and obj.spec.selector:
        return PodSelector(frozenset((obj.namespace,)), equalities(obj.spec.selector))
    if isinstance(obj, PodDisruptionBudget) and obj.spec.selector is not None:
        return PodSelector(frozenset((obj.namespace,)), obj.spec.selector.requirements)
    return None


def _index_names(obj: Object) -> Iterable[Hashable]:
    if isinstance(obj, PersistentVolume):
        owner = obj.spec.claim_ref
        return [obj.storage_class, ("claim", f"{owner.namespace}/{owner.name}")] if owner else [obj.storage_class]
    if isinstance(obj, CSIStorageCapacity):
        return [obj.storage_class_name]
    if isinstance(obj, ResourceSlice):
        return [obj.spec.node_name]
    if isinstance(obj, Namespace):
        return obj.metadata.labels.items()
    return [obj.spec.node_name] if isinstance(obj, VolumeAttachment) else []
