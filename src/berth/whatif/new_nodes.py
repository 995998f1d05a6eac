"""The nodes that could be added to a cluster."""

import time
from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from berth.model.labels import ARCH, HOSTNAME, ZONE
from berth.model.meta import ObjectMeta
from berth.model.node import Node, NodeSpec, NodeStatus, Taint
from berth.model.pod import Pod
from berth.whatif.disruption import UNREACHABLE
from berth.whatif.replacement import tied_to_node
from berth.whatif.simulation import Simulation

_GROUP_LABELS = (
    "eks.amazonaws.com/nodegroup",
    "alpha.eksctl.io/nodegroup-name",
    "cloud.google.com/gke-nodepool",
    "kubernetes.azure.com/agentpool",
    "karpenter.sh/nodepool",
    "kops.k8s.io/instancegroup",
)
_CONTROL_PLANE = frozenset({"node-role.kubernetes.io/control-plane", "node-role.kubernetes.io/master"})
_NEW_NODE = "a-new-node"
_MOST_KINDS = 100


class NewNode(NamedTuple):
    description: str
    node: Node
    residents: list[Pod]
    """Its DaemonSet and static pods."""


def new_nodes(simulation: Simulation) -> Iterator[NewNode]:
    """Yield each kind of node that a group can add. Without a group file, the present nodes show what there is."""
    return _from_groups(simulation) if simulation.groups else _like_present(simulation)


def _from_groups(simulation: Simulation) -> Iterator[NewNode]:
    from berth.nodegroups.questions import new_nodes as templates_of
    from berth.nodegroups.templates import Daemons

    daemons = Daemons.among(simulation.scenario.objects)
    for group in simulation.groups:
        for template in templates_of(simulation.engine, group, daemons, time.time()):
            new = template.named(_NEW_NODE)
            zone = new.node.metadata.labels.get(ZONE)
            yield NewNode(
                f"add a node to the group {group.name}" + (f" in {zone}" if zone else ""), new.node, [*new.pods]
            )


def _like_present(simulation: Simulation) -> Iterator[NewNode]:
    """The smallest come first."""
    kinds: dict[object, Node] = {}
    for node in sorted(simulation.engine.nodes(), key=lambda node: node.name):
        labels = node.metadata.labels
        if _CONTROL_PLANE.isdisjoint(labels) and all(taint.key != UNREACHABLE for taint in node.spec.taints):
            place = [labels.get(key) for key in (ARCH, ZONE, *_GROUP_LABELS)]
            kinds.setdefault((*place, _lasting_taints(node), *sorted(node.status.allocatable.items())), node)
    nodes = simulation.engine.cluster.nodes
    for node in sorted(kinds.values(), key=lambda node: nodes.allocatable("cpu")[nodes.slot_of[node.name]])[
        :_MOST_KINDS
    ]:
        yield _copy(simulation, node)


def _copy(simulation: Simulation, node: Node) -> NewNode:
    labels = node.metadata.labels
    group = next((labels[key] for key in _GROUP_LABELS if key in labels), None)
    copy = Node(
        ObjectMeta(name=_NEW_NODE, labels=labels | {HOSTNAME: _NEW_NODE}),
        NodeSpec(taints=_lasting_taints(node)),
        NodeStatus(node.status.capacity, node.status.allocatable),
    )
    residents = [
        Pod(replace(pod.metadata, name=f"{pod.name}-{_NEW_NODE}"), replace(pod.spec, node_name=_NEW_NODE))
        for pod in simulation.engine.pods_on(node.name)
        if tied_to_node(pod)
    ]
    return NewNode(f"add a node like {node.name}" + (f" to the group {group}" if group else ""), copy, residents)


def _lasting_taints(node: Node) -> tuple[Taint, ...]:
    return tuple(
        Taint(taint.key, taint.value, taint.effect)
        for taint in node.spec.taints
        if not taint.key.startswith("node.kubernetes.io/")
    )
