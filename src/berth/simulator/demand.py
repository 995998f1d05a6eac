"""What a cluster's pods ask for and which nodes could take them, as arrays for reasoning about many nodes at once."""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from berth.engine import Engine
from berth.engine.arrays import EVERY_SLOT, Floats, Mask
from berth.engine.plugin import Refusal
from berth.engine.plugins.inter_pod_affinity import resolve
from berth.engine.plugins.volume_binding import nodes_for_bound_volume
from berth.engine.registry import NODE_ONLY
from berth.engine.shape import PodRecord, Shape
from berth.engine.terms import TermKind
from berth.model.labels import ZONE
from berth.model.pod import Pod, is_daemon_or_static
from berth.model.volumes import PersistentVolume, PersistentVolumeClaim

_FIT = "NodeResourcesFit"
_MOST_RESOURCES = 12


class Exclusion(NamedTuple):
    """A rule under which no two pods that have it may share a node."""

    rule: Hashable
    description: str
    topology_key: str | None = None
    """The rule does not apply on a node without this label."""


class PodClass(NamedTuple):
    """Pods that ask for the same, and could go to the same nodes."""

    pod: Pod
    requests: Mapping[str, int]
    nodes: int
    """A bit for each node that their selectors, tolerations and bound volumes allow, however full it is."""
    likely_nodes: int
    """Those in their present zone, if spread or affinity tends to keep them there. Otherwise the same as `nodes`."""
    volume: str
    """The bound volume that allows the fewest nodes, if any rules some out."""
    exclusions: tuple[Exclusion, ...]


class Demand:
    """A copy that later changes to the engine do not affect. Its arrays have a row for each node, in order of name.

    DaemonSet and static pods go with their node, so they only add load. A pod that the engine placed, and that could
    as well have gone elsewhere, has no node here.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine, table = engine, engine.cluster.nodes
        self.names = sorted(table.slot_of)
        self.row = {name: row for row, name in enumerate(self.names)}
        self._slots = np.array([table.slot_of[name] for name in self.names], np.intp)
        self.nodes = [table[slot] for slot in self._slots.tolist()]
        self.classes: list[PodClass] = []
        self._numbers: dict[Hashable, int] = {}
        self._allowed: dict[Shape, int] = {}
        self.zones: dict[str, int] = {}
        """A bit for each node of each zone."""
        for row, node in enumerate(self.nodes):
            zone = node.metadata.labels.get(ZONE, "")
            self.zones[zone] = self.zones.get(zone, 0) | 1 << row
        rows, classes, self.pods = self._read_pods()
        self.pod_rows, self.pod_classes = np.array(rows, np.intp), np.array(classes, np.intp)
        """For each of `pods`: its node's row or -1, and the index of its class."""
        self.resources = self._resources()
        self.requests = self._amounts(pod_class.requests for pod_class in self.classes)
        """A row for each class, and like the following a column for each of `resources`."""
        self.allocatable = np.column_stack([table.allocatable(name)[self._slots] for name in self.resources]) * 1.0
        self.requested = np.column_stack([table.requested(name)[self._slots] for name in self.resources]) * 1.0
        self.daemons = self._amounts(map(self._daemon_requests, self.names))
        self.free = self.allocatable - self.requested
        for index in np.flatnonzero(self.pod_rows < 0).tolist():
            self.free[self.row[self.pods[index].spec.node_name]] += self.requests[self.pod_classes[index]]
        self.free = self.free.clip(0)

    def mask(self, bits: int) -> Mask:
        """Return a set of nodes, given as bits, as an array."""
        packed = np.frombuffer(bits.to_bytes(len(self.names) // 8 + 1, "little"), np.uint8)
        return np.unpackbits(packed, count=len(self.names), bitorder="little").astype(np.bool_)

    def _bits(self, slots: Mask) -> int:
        return int.from_bytes(np.packbits(slots[self._slots], bitorder="little").tobytes(), "little")

    def _read_pods(self) -> tuple[list[int], list[int], list[Pod]]:
        rows, classes, pods = [], [], []
        for row, node in enumerate(self.nodes):
            zone = node.metadata.labels.get(ZONE, "")
            for record in self._engine.cluster.pods_on(node.name):
                if not (is_daemon_or_static(record.pod) or record.pod.terminating):
                    rows.append(-1 if record.assumed else row)
                    classes.append(self._class_of(record, zone))
                    pods.append(record.pod)
        return rows, classes, pods

    def _class_of(self, record: PodRecord, zone: str) -> int:
        shape = record.shape
        volumes = dict(self._volumes(record)) if record.volumes else {}
        exclusions = tuple(self._exclusions(record)) if shape.terms or shape.ports else ()
        key = shape, zone, tuple(volumes.values()), exclusions
        if key not in self._numbers:
            self._numbers[key] = len(self.classes)
            if shape not in self._allowed:
                self._allowed[shape] = self._allowed_nodes(record)
            nodes = self._allowed[shape]
            for bits in volumes.values():
                nodes &= bits
            likely = nodes & self.zones[zone] if _stays_in_zone(shape) else nodes
            volume = min(volumes, key=lambda name: volumes[name].bit_count(), default="")
            self.classes.append(PodClass(record.pod, self._requests(record), nodes, likely, volume, exclusions))
        return self._numbers[key]

    def _allowed_nodes(self, record: PodRecord) -> int:
        cluster, profile = self._engine.cluster, self._engine.profile_for(record.pod)
        allowed = cluster.nodes.alive.copy()
        cluster.begin_cycle(record)
        for plugin in map(profile.plugins.__getitem__, NODE_ONLY.intersection(profile.filters)):
            state = plugin.pre_filter(cluster, record)
            if isinstance(state, Refusal):
                return 0
            for rejection in plugin.filter(cluster, record, state, EVERY_SLOT) if state is not None else ():
                allowed &= ~rejection.nodes
        return self._bits(allowed)

    def _volumes(self, record: PodRecord) -> Iterator[tuple[str, int]]:
        engine = self._engine
        for key in record.claims(ephemeral=False) if "VolumeBinding" in engine.profile_for(record.pod).filters else ():
            claim = engine.get(PersistentVolumeClaim, key)
            if claim and claim.bound and (volume := engine.get(PersistentVolume, claim.spec.volume_name)):
                bits = self._bits(nodes_for_bound_volume(engine.cluster, volume))
                if bits.bit_count() < len(self.names):
                    yield volume.name, bits

    def _exclusions(self, record: PodRecord) -> Iterator[Exclusion]:
        filters = self._engine.profile_for(record.pod).filters
        for term in record.shape.terms if "InterPodAffinity" in filters else ():
            if term.kind is TermKind.ANTI_AFFINITY and resolve(self._engine.cluster, term).matches(
                record.namespace, record.labels
            ):
                yield Exclusion(term, "pod anti-affinity", term.topology_key)
        for port in record.shape.ports if "NodePorts" in filters else ():
            yield Exclusion(port, f"the host port {port.port}")

    def _requests(self, record: PodRecord) -> dict[str, int]:
        """Return the requests that only a node's allocatable resources can meet."""
        cluster, profile = self._engine.cluster, self._engine.profile_for(record.pod)
        requests = profile.plugins[_FIT].pre_filter(cluster, record) if _FIT in profile.filters else {}
        return {name: amount for name, amount in requests.items() if name not in cluster.resource_classes}

    def _resources(self) -> list[str]:
        counts = Counter(name for pod_class in self.classes for name in pod_class.requests)
        offered = sorted({name for node in self.nodes for name in node.status.allocatable if "/" in name})
        names = dict.fromkeys(("cpu", "memory", "pods", *(name for name, _ in counts.most_common()), *offered))
        return list(names)[:_MOST_RESOURCES]

    def _daemon_requests(self, node: str) -> Counter[str]:
        total: Counter[str] = Counter()
        for record in self._engine.cluster.pods_on(node):
            if is_daemon_or_static(record.pod):
                total.update(record.shape.footprint)
        return total

    def _amounts(self, lists: Iterable[Mapping[str, int]]) -> Floats:
        rows = [[float(amounts.get(name, 0)) for name in self.resources] for amounts in lists]
        return np.array(rows, np.float64).reshape(len(rows), len(self.resources))


def _stays_in_zone(shape: Shape) -> bool:
    spread = shape.spec.topology_spread_constraints
    return any(rule.topology_key == ZONE and rule.when_unsatisfiable == "DoNotSchedule" for rule in spread) or any(
        term.topology_key == ZONE and term.kind is not TermKind.PREFERRED for term in shape.terms
    )
