"""The engine's copy of the cluster's state, and trials, which are changes that can be undone."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import NamedTuple

from berth.engine.changes import ChangeLog, Indexes
from berth.engine.devices.index import DeviceIndex
from berth.engine.devices.outcomes import OutcomeCache
from berth.engine.gang_index import GangIndex
from berth.engine.limits import CacheLimits
from berth.engine.listers import Listers
from berth.engine.nodes import NodeTable
from berth.engine.pod_index import PodIndex
from berth.engine.shape import PodRecord, Shape, Shapes
from berth.engine.storage_index import Reservations
from berth.model.devices import DeviceClass
from berth.model.features import DEFAULT_FEATURES, Features
from berth.model.gangs import Gang, GangRef
from berth.model.meta import Object
from berth.model.node import Node
from berth.model.pod import Pod


class Change(NamedTuple):
    """An object before and after a change. A side is None if the object did not exist, or was a pod with no node."""

    old: Object | PodRecord | None
    new: Object | PodRecord | None


class Trial:
    """Changes that are undone when their `with` block ends, unless they are committed."""

    def __init__(self) -> None:
        self.committed = False

    def commit(self) -> None:
        """Keep the changes, unless the block then raises. An enclosing trial can still undo them."""
        self.committed = True


class Cluster:
    """The state that plugins read: the `nodes`, the `pod_index` of placed pods, and `listers` for other objects."""

    def __init__(self, listers: Listers | None, limits: CacheLimits, features: Features = DEFAULT_FEATURES) -> None:
        self.features = features
        """The rules of the cluster's Kubernetes version."""
        self.nodes = NodeTable(limits)
        self.pod_index = PodIndex(self.nodes, limits)
        self.census = self.pod_index
        """An older name of `pod_index`, which plugins may still use."""
        self.listers = listers or Listers()
        self.storage_indexes = Indexes(limits.storage_indexes)
        self.preemption_indexes = Indexes(limits.preemption_indexes)
        self.shapes = Shapes(features)
        self.pods: dict[str, PodRecord] = {}
        """The pods that have a node or are nominated to one, by `namespace/name`."""
        self.nominated: dict[str, dict[str, PodRecord]] = {}
        """The nominated pods, by the name of their node."""
        self.nomination_changes: ChangeLog[str] = ChangeLog()
        """The names of the nodes whose nominated pods changed last."""
        self.reservations: dict[str, dict[str, PodRecord]] = {}
        """For each claim, the assumed pods for which the engine has chosen how to bind it."""
        self.reserved_volumes = Reservations()
        self.version = 0
        """A counter that rises at every change."""
        self._on_node: dict[str, dict[str, PodRecord]] = {}
        """The pods by node name. The node may be unknown, and its pods are then counted as soon as it is added."""
        self._undo: list[Callable[[], object]] | None = None
        self._observer: Callable[[Change], object] | None = None
        self._large_shape: Shape | None = None
        self._shares_listers = listers is not None
        self._devices: DeviceIndex | None = None
        self._placed_members: GangIndex | None = None
        self.succeeded_members = GangIndex()
        self.starting_gangs: dict[GangRef, Gang] = {}
        """The gangs that have started, and whose `minResources` are held for pods that do not exist yet."""
        self.unseen_pod_groups: Collection[type[Object]] = ()

    @property
    def placed_members(self) -> GangIndex:
        """The gangs' members that have a node. It is built on first use, so a cluster without gangs pays nothing."""
        if self._placed_members is None:
            self._placed_members = GangIndex()
            for pod in self.pods.values():
                self._placed_members.replace(None, pod)
        return self._placed_members

    @property
    def devices(self) -> DeviceIndex:
        """The devices and their use. A cluster that shares another's listers does not count that one's allocations."""
        if self._devices is None:
            self._devices = DeviceIndex(self.nodes, self.listers, self.features, counts_claims=not self._shares_listers)
        return self._devices

    @cached_property
    def device_outcomes(self) -> OutcomeCache:
        return OutcomeCache(self.devices)

    @property
    def resource_classes(self) -> dict[str, DeviceClass]:
        """The extended resources that devices meet on a node that has none of them, each with its class."""
        return self.listers.resource_classes if self.features.dra_extended_resources else {}

    def device_resources(self, shape: Shape) -> dict[str, DeviceClass]:
        """Return those of the `resource_classes` that a pod requests."""
        if not self.listers.resource_classes:
            return {}
        classes = self.resource_classes
        return {name: classes[name] for name in shape.requests if name in classes}

    def pods_on(self, node: str) -> Iterable[PodRecord]:
        """Return the pods that are bound to a node, or assumed on it."""
        return self._on_node.get(node, {}).values()

    def begin_cycle(self, pod: PodRecord) -> None:
        """Keep at most one large pod in the nodes' cache, whose keys hold parts of pods that may be long gone."""
        if pod.shape.is_large and pod.shape is not self._large_shape:
            self._large_shape = pod.shape
            self.nodes.clear_cache()

    @contextmanager
    def trial(self) -> Iterator[Trial]:
        """Record the changes that the `with` block makes, and undo them at its end unless it commits the trial."""
        outer, trial, keep = self._undo, Trial(), False
        steps = self._undo = []
        try:
            yield trial
            keep = trial.committed
        finally:
            if not keep:
                self._undo = None
                # Observers are not told, because returning to an earlier state cannot make a pod schedulable.
                with self.observed(None):
                    for step in reversed(steps):
                        step()
            elif outer is not None:
                outer += steps
            self._undo = outer

    def on_undo(self, step: Callable[[], object]) -> None:
        """Register a function to call if the current trial is undone. Functions are called newest first."""
        if self._undo is not None:
            self._undo.append(step)

    @contextmanager
    def observed(self, observer: Callable[[Change], object] | None) -> Iterator[None]:
        """Call an observer right after each change that the `with` block makes."""
        outer, self._observer = self._observer, observer
        try:
            yield
        finally:
            self._observer = outer

    def set_node(self, name: str, node: Node | None) -> Change:
        """Add or update a node, or with None remove it."""
        old = self.nodes.get(name)
        if node is not None:
            slot = self.nodes.put(node)
            if self._devices and (old is None or old.metadata.labels != node.metadata.labels):
                self._devices.node_changed(slot)
            if old is None:
                for pod in self.pods_on(name):
                    self._count(pod, slot)
        elif old is not None:
            for pod in self.pods_on(name):
                self._uncount(pod)
            self.nodes.drop(name)
        return self._changed(Change(old, node), self.set_node, name, old)

    def set_pod(self, key: str, pod: PodRecord | None) -> Change:
        """Store a placed or nominated pod, or with None remove one."""
        old = self.pods.pop(key, None)
        if old is not None:
            if node := old.pod.spec.node_name:
                self.remove_pod(old, node)
            else:
                _remove_from(self.nominated, old.nominated_node, key)
                self.nomination_changes.add(old.nominated_node)
            for binding in old.bindings:
                _remove_from(self.reservations, binding.claim, key)
                if binding.volume:
                    self.reserved_volumes.count(binding.volume, -1)
            for held in old.claim_bindings:
                self.devices.release(key, held.claim.key)
        if pod is not None:
            self.pods[key] = pod
            if node := pod.pod.spec.node_name:
                self.add_pod(pod, node)
            else:
                self.nominated.setdefault(pod.nominated_node, {})[key] = pod
                self.nomination_changes.add(pod.nominated_node)
            for binding in pod.bindings:
                self.reservations.setdefault(binding.claim, {})[key] = pod
                if binding.volume:
                    self.reserved_volumes.count(binding.volume, 1)
            for held in pod.claim_bindings:
                self.devices.hold(key, held)
        if self._placed_members is not None:
            self._placed_members.replace(old, pod)
        return self._changed(Change(old, pod), self.set_pod, key, old)

    def set_succeeded(self, ref: GangRef, key: str, pod: Pod | None) -> None:
        """Note that a member of a gang has succeeded, or with None that it is gone."""
        self.on_undo(partial(self.set_succeeded, ref, key, self.succeeded_members.of(ref).get(key)))
        self.succeeded_members.set(ref, key, pod)

    def set_starting(self, ref: GangRef, gang: Gang | None) -> None:
        """Add a gang to `starting_gangs`, or with None remove it."""
        self.on_undo(partial(self.set_starting, ref, self.starting_gangs.pop(ref, None)))
        if gang:
            self.starting_gangs[ref] = gang

    def set_object(self, kind: type[Object], key: str, obj: Object | None) -> Change:
        """Add or update an object that is neither a node nor a pod, or with None remove it."""
        old = self.listers.set(kind, key, obj)
        return self._changed(Change(old, obj), self.set_object, kind, key, old)

    def add_pod(self, pod: PodRecord, node: str) -> None:
        """Count a pod on a node. Trials do not record this, so a dry run must undo it with `remove_pod`."""
        self._on_node.setdefault(node, {})[pod.key] = pod
        slot = self.nodes.slot_of.get(node)
        if slot is not None:
            self._count(pod, slot)

    def remove_pod(self, pod: PodRecord, node: str) -> None:
        """Stop counting a pod on a node. Trials do not record this either."""
        _remove_from(self._on_node, node, pod.key)
        if pod.slot >= 0:
            self._uncount(pod)

    def _count(self, pod: PodRecord, slot: int) -> None:
        pod.slot = slot
        self.nodes.add_requests(pod, 1)
        self.pod_index.add(pod)

    def _uncount(self, pod: PodRecord) -> None:
        self.pod_index.remove(pod)
        self.nodes.add_requests(pod, -1)
        pod.slot = -1

    def _changed(self, change: Change, setter: Callable[..., object], *previous: object) -> Change:
        self.version += 1
        if self._undo is not None:
            self._undo.append(partial(setter, *previous))
        if self._observer:
            self._observer(change)
        return change


def _remove_from(index: dict[str, dict[str, PodRecord]], name: str, key: str) -> None:
    del index[name][key]
    if not index[name]:
        del index[name]
