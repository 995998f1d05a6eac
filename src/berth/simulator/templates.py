"""A node that does not exist yet, and the pods that would run on it from the start."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from berth.controlplane.admission import Admission
from berth.controlplane.controllers import daemon_pod
from berth.model.admission import PriorityClass, RuntimeClass
from berth.model.features import DEFAULT_FEATURES, Features
from berth.model.labels import HOSTNAME
from berth.model.meta import Labels, Object, ObjectMeta
from berth.model.node import Node
from berth.model.pod import Pod, PodStatus, is_daemon
from berth.model.quantity import amounts
from berth.model.requests import pod_requests
from berth.model.volumes import CSINode, CSINodeDriver, CSINodeSpec, VolumeLimit
from berth.model.workloads import DaemonSet
from berth.simulator.node_devices import NodeDevices


@dataclass(frozen=True, slots=True)
class NodeTemplate:
    node: Node
    pods: tuple[Pod, ...] = ()
    """Its DaemonSet and static pods."""
    attach_limits: Mapping[str, int] = field(default_factory=dict)
    """How many volumes it can attach, by CSI driver."""
    devices: NodeDevices | None = None
    """The devices of a node like it, or None if they are not known."""

    def objects(self) -> tuple[Object, ...]:
        """Return all that comes with the node, in the order in which to create it."""
        devices = self.devices.objects_for(self.node.name) if self.devices else ()
        return *self.pods, *self.csi_nodes(), *devices, self.node

    def csi_nodes(self) -> tuple[CSINode, ...]:
        """Return the CSINode that holds the node's attach limits, if it has any."""
        drivers = tuple(CSINodeDriver(name, VolumeLimit(count)) for name, count in self.attach_limits.items())
        return (CSINode(ObjectMeta(name=self.node.name), CSINodeSpec(drivers)),) if drivers else ()

    def oversized_pods(self) -> list[Pod]:
        """Return those of its pods that alone request more cpu or memory than the node has."""
        most = {name: size for name, size in amounts(self.node.status.allocatable).items() if name in ("cpu", "memory")}
        return [pod for pod in self.pods if any(pod_requests(pod.spec).get(name, 0) > most[name] for name in most)]

    def named(self, name: str) -> "NodeTemplate":
        """Return a node of this kind, with its pods bound to it. No real pod can have the name of one of them."""
        labels = relabelled(self.node.metadata.labels, self.node.name, name) | {HOSTNAME: name}
        pods = (
            Pod(
                replace(pod.metadata, name=f"{name}/daemon-{index}", uid=f"{name}/daemon-{index}"),
                replace(pod.spec, node_name=name),
                PodStatus(phase="Running"),
            )
            for index, pod in enumerate(self.pods)
        )
        node = replace(self.node, metadata=ObjectMeta(name=name, labels=labels))
        return dataclasses.replace(self, node=node, pods=tuple(pods))


@dataclass(frozen=True, slots=True)
class DaemonSets:
    """A cluster's DaemonSets, and the admission that their pods go through."""

    daemon_sets: Sequence[DaemonSet] = ()
    admission: Admission = field(default_factory=Admission)

    @classmethod
    def among(cls, objects: Iterable[Object], features: Features = DEFAULT_FEATURES) -> "DaemonSets":
        """Pick out the DaemonSets, PriorityClasses, LimitRanges and RuntimeClasses."""
        objects = list(objects)
        admission = Admission(objects, unknown=(PriorityClass, RuntimeClass), features=features)
        return cls([obj for obj in objects if isinstance(obj, DaemonSet)], admission)

    def onto(self, template: NodeTemplate) -> NodeTemplate:
        """Add a pod of each DaemonSet that would run on the template's node and has none there yet."""
        present = {owner_of(pod) for pod in template.pods}
        absent = (daemon_set for daemon_set in self.daemon_sets if daemon_set.key not in present)
        made = (daemon_pod(daemon_set, template.node, self.admission) for daemon_set in absent)
        return dataclasses.replace(template, pods=template.pods + tuple(pod for pod in made if isinstance(pod, Pod)))


def owner_of(pod: Pod) -> str:
    """Return the name of what makes a DaemonSet or static pod. It is the same on every node."""
    if is_daemon(pod):
        return f"{pod.namespace}/{pod.metadata.owner_references[0].name}"
    return f"static/{pod.namespace}/{pod.name.removesuffix(pod.spec.node_name)}"


def relabelled(labels: Labels, old: str, new: str) -> Labels:
    """Replace a value under every key, because drivers repeat a node's name and zone under keys of their own."""
    return {key: new if value == old else value for key, value in labels.items()}
