"""NodePorts: two pods on one node cannot share a host port."""

from collections.abc import Iterable

from berth.engine.arrays import Slots
from berth.engine.cluster import Cluster
from berth.engine.plugin import Event, Plugin, Rejection, Trigger
from berth.engine.plugins.conflicts import Conflicts, reject_holders
from berth.engine.removal import RemovalEffect
from berth.engine.shape import ANY_IP, PodRecord


class NodePorts(Plugin):
    def pre_filter(self, cluster: Cluster, pod: PodRecord) -> Conflicts | None:
        conflicts: Conflicts = {}
        for port in pod.shape.ports:
            for ip in (None,) if port.ip == ANY_IP else (port.ip, ANY_IP):
                conflicts[port._replace(ip=ip)] = f"needs host port {port.port}/{port.protocol}"
        return conflicts or None

    def filter(self, cluster: Cluster, pod: PodRecord, state: Conflicts, slots: Slots) -> Iterable[Rejection]:
        return reject_holders(cluster, state, slots, "node(s) didn't have free ports for the requested pod ports")

    def concerns(self, pod: PodRecord, state: Conflicts, other: PodRecord) -> bool:
        return not state.keys().isdisjoint(other.index_keys)

    def removal_effect(self, cluster: Cluster, pod: PodRecord, state: Conflicts) -> RemovalEffect:
        holders = cluster.pod_index.sum_holders(dict.fromkeys(state, 1))
        return RemovalEffect((cluster.nodes.zeros if holders is None else holders) > 0, [], None)

    def retry_on(self, pod: PodRecord, state: Conflicts) -> Iterable[Trigger]:
        return [Trigger(Event.POD_REMOVED, index_key, local=True) for index_key in state]
