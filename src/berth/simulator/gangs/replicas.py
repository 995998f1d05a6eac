"""Upper bounds on how many members each node could take. They choose where to try, and the engine decides."""

from collections.abc import Hashable, Iterable, Sequence

import numpy as np

from berth.engine import Engine
from berth.engine.arrays import EVERY_SLOT, Ints, Mask
from berth.engine.nominations import NominatedRequests
from berth.engine.plugin import Refusal
from berth.engine.registry import NODE_ONLY
from berth.engine.shape import PodRecord
from berth.model.labels import HOSTNAME
from berth.model.pod import Pod

_FIT = "NodeResourcesFit"
_WITH_VOLUMES = NODE_ONLY | {"VolumeBinding", "VolumeZone"}
_MOST_PER_NODE = 2**20


class Replicas:
    """The waiting members that have the same shape and volumes."""

    def __init__(self, engine: Engine, record: PodRecord) -> None:
        self._cluster = cluster = engine.cluster
        self.pods: list[Pod] = []
        self.shape = shape = record.shape
        profile = engine.profile_for(record.pod)
        requests = profile.plugins[_FIT].pre_filter(cluster, record) if _FIT in profile.filters else {}
        of_devices = cluster.device_resources(shape)
        self.requests: dict[str, int] = {name: amount for name, amount in requests.items() if name not in of_devices}
        self.allowed: Mask = cluster.nodes.alive.copy()
        """The nodes that pass the filters which no other pod affects."""
        for name in (_WITH_VOLUMES if record.volumes else NODE_ONLY).intersection(profile.filters):
            state = profile.plugins[name].pre_filter(cluster, record)
            if isinstance(state, Refusal):
                self.allowed[:] = False
            elif state is not None:
                for rejection in profile.plugins[name].filter(cluster, record, state, EVERY_SLOT):
                    self.allowed &= ~rejection.nodes
        affinity = shape.spec.affinity and shape.spec.affinity.pod_affinity
        self.affinity_keys = [term.topology_key for term in affinity.required] if affinity else []
        """The topology keys of its required pod affinity."""
        self.is_plain = not (
            shape.terms
            or shape.ports
            or record.volumes
            or shape.spec.topology_spread_constraints
            or profile.user_plugins
            or engine.needs_devices(record.pod)
        )
        """Whether other members affect it only by their requests."""
        self._most = 1 if shape.ports and "NodePorts" in profile.filters else _MOST_PER_NODE
        self._repels = "InterPodAffinity" in profile.filters and bool(shape.terms)

    def add(self, pod: Pod) -> None:
        self.pods.append(pod)
        self._repels = self._repels and _repels_its_like(pod)

    def free(self) -> list[Ints]:
        """Return, for each of `requests`, what each node has left beside its pods and the nominated pods."""
        cluster = self._cluster
        free = [cluster.nodes.allocatable(name) - cluster.nodes.requested(name) for name in self.requests]
        if cluster.nominated and free:
            index = cluster.preemption_indexes.get(
                NominatedRequests, cluster, self.shape.priority, tuple(self.requests)
            )
            return [row - held for row, held in zip(free, index.amounts, strict=True)]
        return free

    def capacity(self, emptied: Mask | None = None) -> Ints:
        """Return how many of these each node could take, if the `emptied` nodes had no pods."""
        capacity: Ints = self.allowed * (1 if self._repels else self._most)
        for (name, amount), free in zip(self.requests.items(), self.free(), strict=True):
            if emptied is not None:
                free = free + self._cluster.nodes.requested(name) * emptied
            np.minimum(capacity, free // amount, out=capacity)
        return np.maximum(capacity, 0, out=capacity)


def hardest_first(engine: Engine, pods: Iterable[Pod]) -> list[Replicas]:
    """Group the members. Those of which the fewest fit go first, but after any that they may have affinity to."""
    groups: dict[Hashable, Replicas] = {}
    for pod in pods:
        record = engine.cluster.shapes.record(pod)
        if (key := (record.shape, record.volumes)) not in groups:
            groups[key] = Replicas(engine, record)
        groups[key].add(pod)
    if len(groups) == 1:
        return list(groups.values())
    return sorted(
        groups.values(), key=lambda group: (bool(group.affinity_keys), -group.shape.priority, group.capacity().sum())
    )


def held(groups: Sequence[Replicas], capacities: Iterable[Ints]) -> Ints:
    """Return at most how many members each of some places holds, given each group's capacity in them."""
    total: Ints = np.sum(
        [np.minimum(capacity, len(group.pods)) for group, capacity in zip(groups, capacities, strict=True)], axis=0
    )
    return total


def _repels_its_like(pod: Pod) -> bool:
    rules = pod.spec.affinity and pod.spec.affinity.pod_anti_affinity
    return any(
        term.topology_key == HOSTNAME
        and not (term.namespaces or term.namespace_selector or term.match_label_keys or term.mismatch_label_keys)
        and term.label_selector is not None
        and term.label_selector.matches(pod.metadata.labels)
        for term in (rules.required if rules else ())
    )
