"""One run of the control plane model: the API server, the controllers and the kubelets, without the scheduler."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from msgspec.structs import replace

from berth.controlplane.admission import RefusedPod
from berth.controlplane.apiserver import PENDING, AdmissionStep, ApiServer, Cause
from berth.controlplane.changes import Apply, Delete, Phase, Stuck
from berth.controlplane.controllers import daemon_node
from berth.controlplane.kubelets import Kubelets
from berth.controlplane.manager import ControllerManager
from berth.controlplane.pace import Pace
from berth.controlplane.state import ClusterState, Store, owner_of
from berth.controlplane.workloads.base import Controller, Wait, pod_of
from berth.model.devices import DeviceTaintRule, ResourceSlice
from berth.model.features import DEFAULT_FEATURES, Features
from berth.model.meta import Object
from berth.model.node import Node
from berth.model.pod import Pod, is_daemon, is_daemon_or_static
from berth.model.volumes import PersistentVolumeClaim
from berth.model.workloads import Workload, WorkloadRef


@dataclass(frozen=True)
class ClusterModel:
    """A cluster as it stands, with what is known of its admission."""

    state: ClusterState
    unknown_kinds: Sequence[type[Object]] = ()
    """The kinds that could not be read, so that no pod is refused for naming a missing one."""
    admission_steps: Sequence[AdmissionStep] = ()
    features: Features = DEFAULT_FEATURES


@dataclass(frozen=True, slots=True)
class Disruption:
    """A pod that was evicted or preempted, as it was before."""

    pod: Pod
    cause: Cause


class ControlPlane:
    def __init__(self, model: ClusterModel, seed: int = 0) -> None:
        self.store = Store(model.state)
        self.api = ApiServer(
            self.store, unknown=model.unknown_kinds, admission_steps=model.admission_steps, features=model.features
        )
        self.pace = Pace(seed) if seed % 2 else None
        """With an odd seed, this varies how long things take. Otherwise, all that can happen at once does."""
        self.controllers = ControllerManager(self.api, seed, self.pace)
        self.kubelets = Kubelets(self.api, self.pace)
        self.applied: dict[WorkloadRef, Object] = {}
        """The workloads and pods that the change has applied."""
        self.refused_pods: list[RefusedPod] = []
        """The change's own Pod manifests that the API server refused."""
        self.refused_objects: list[Stuck] = []
        self.replaces: dict[str, Disruption] = {}
        """By the key of a new pod, the pod that it replaces."""
        self.unreplaced: dict[WorkloadRef | None, dict[str, Disruption]] = {}
        """The evicted and preempted pods that have no replacement yet, by owner and key."""
        self._bound_to: dict[str, dict[str, None]] = {}
        self.api.watchers.append(self._changed)
        self.api.disruption_watchers.append(self._disrupted)

    @property
    def is_busy(self) -> bool:
        """Whether more happens as time passes."""
        return self.kubelets.is_busy or self.controllers.is_busy

    def step(self) -> None:
        """Let time pass."""
        self.kubelets.step()
        self.controllers.step()

    def send(self, steps: Iterable[Apply | Delete]) -> None:
        """Send requests to the API server, and note those that it refuses. A workload's controller acts at once."""
        may_taint_devices = False
        for step in steps:
            obj = step.obj
            may_taint_devices |= isinstance(step, Apply) and isinstance(obj, DeviceTaintRule | ResourceSlice)
            old = self.store.get(Node, obj.key) if isinstance(obj, Node) else None
            refused = self.controllers.send(step)
            if isinstance(refused, str):
                self.refused_objects.append(Stuck(WorkloadRef.of(obj), f"the API server would refuse it: {refused}"))
            elif isinstance(step, Delete):
                self.applied.pop(WorkloadRef.of(obj), None)
            elif isinstance(obj, Pod | Workload):
                self.applied[WorkloadRef.of(obj)] = obj
                self.refused_pods += filter(None, [refused])
            elif isinstance(obj, Node):
                self.controllers.node_changed(obj)
                if old and old.spec.taints != obj.spec.taints:
                    self.kubelets.node_changed(obj, self.pods_on(obj.name))
            if isinstance(obj, Pod | Workload):
                self.controllers.sync()
        if may_taint_devices:
            self.kubelets.evict_by_device_taints()
        self.controllers.sync()

    def bind(self, pod: Pod, node: str) -> None:
        """Record the scheduler's choice. The pod starts at the kubelets' next step."""
        self.api.unbound.discard(pod.key)
        self._bound_to.setdefault(node, {})[pod.key] = None
        self.api.put(Pod(pod.metadata, replace(pod.spec, node_name=node), PENDING))
        self.kubelets.start(pod)

    def pods_on(self, node: str) -> list[Pod]:
        keys = dict.fromkeys(pod.key for pod in self.store.initial.pods_on(node)) | self._bound_to.get(node, {})
        pods = filter(None, (self.store.get(Pod, key) for key in keys))
        return [pod for pod in pods if pod.spec.node_name == node]

    def delete_node(self, name: str) -> None:
        """Delete a Node, and then its pods as the pod garbage collector does, without waiting for a kubelet."""
        if node := self.store.get(Node, name):
            self.api.remove(node)
        for pod in self.pods_on(name):
            if not is_daemon_or_static(pod):
                self.api.delete_pod(pod, Cause.TAINT)
            self.api.remove(pod)

    def settled_state(self) -> ClusterState:
        """Return the cluster as this run has left it."""
        workloads = (obj for controller in self.controllers.controllers() for obj in controller.records())
        return self.store.settled((*workloads, *self.api.budgets.records(), *self.api.quotas.records()))

    def applied_controllers(self) -> Iterator[Controller]:
        for name in self.applied:
            if name.kind not in ("Pod", "CronJob"):
                yield self.controllers.controller(name)

    def not_created(self, controller: Controller, reason: str) -> list[RefusedPod]:
        """Return the pods that a controller has yet to create."""
        return [
            RefusedPod(pod_of(pod), reason) for pod in islice(controller.next_pods(), controller.progress().missing)
        ]

    def describe(self, wait: Wait, why_pending: str = "") -> str:
        """Put in words what a controller waits for. `why_pending` is the scheduler's message for that pod."""
        pod = wait.pod and self.store.get(Pod, wait.pod.key)
        if pod is None:
            return wait.reason
        state = why_pending or self.kubelets.why_blocked(pod) or "it is not Ready"
        return f"{wait.reason}. Pod {pod.name}: {state}"

    def _disrupted(self, pod: Pod, cause: Cause) -> None:
        earlier = self.replaces.pop(pod.key, None)
        if earlier is None or earlier.cause is Cause.PREEMPTION:
            earlier = Disruption(pod, cause)
        self.unreplaced.setdefault(owner_of(pod), {})[_identity(pod)] = earlier

    def _changed(self, old: Object | None, new: Object | None) -> None:
        if old is None and isinstance(new, Pod):
            owner = owner_of(new)
            if owner and (waiting := self.unreplaced.get(owner)):
                key = _identity(new) if owner.kind in ("StatefulSet", "DaemonSet") else next(iter(waiting))
                if key in waiting:
                    self.replaces[new.key] = waiting.pop(key)
        elif new is None and isinstance(old, Pod):
            self.replaces.pop(old.key, None)


def _identity(pod: Pod) -> str:
    """Return what a pod's replacement has in common with it: a DaemonSet pod's node, or a StatefulSet pod's name."""
    return daemon_node(pod) if is_daemon(pod) else pod.key


def in_order(phase: Phase) -> tuple[list[Apply | Delete], list[Apply | Delete]]:
    """Split a phase into the requests that make no pod, and the rest. The controllers retry, so the former go first."""
    makes_pods = [isinstance(step.obj, Pod | Workload) for step in phase.steps]
    first = [step for step, late in zip(phase.steps, makes_pods, strict=True) if not late]
    # A claim is bound when it is created, so it follows the classes and volumes.
    first.sort(key=lambda step: isinstance(step.obj, PersistentVolumeClaim))
    return first, [step for step, late in zip(phase.steps, makes_pods, strict=True) if late]
