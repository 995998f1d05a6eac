"""The nodes' side: starting and stopping pods, attaching their disks, and eviction by NoExecute taints."""

from collections.abc import Iterable

from msgspec.structs import replace

from berth.controlplane.apiserver import ApiServer, Cause
from berth.controlplane.device_taints import DeviceTaints
from berth.controlplane.pace import Pace
from berth.controlplane.state import claims_of
from berth.model.devices import DeviceResult, DeviceTaintRule, ResourceSlice
from berth.model.meta import Condition
from berth.model.node import Node, Taint
from berth.model.pod import Pod, PodStatus, is_ready, is_static
from berth.model.volumes import CSIDriver, PersistentVolume, PersistentVolumeClaim, StorageClass

_READY = PodStatus(phase="Running", conditions=(Condition("Ready", "True"),))
_NOT_READY = (Condition("Ready", "False"),)
_STILL_STARTING = ("ContainerCreating", "PodInitializing")


class Kubelets:
    """A pod that has a node becomes Ready, unless that node is unreachable or its disk is attached elsewhere."""

    def __init__(self, api: ApiServer, pace: Pace | None = None) -> None:
        """With `pace`, some pods take several steps to start or stop."""
        self._api = api
        self._pace = pace
        self._starting: dict[str, None] = {}
        self._stopping: dict[str, None] = {}
        self._blocked: dict[str, str] = {}
        """Why a pod cannot start, by its key."""
        self._awaiting_disk: dict[str, dict[str, None]] = {}
        """The pods that wait for a claim's disk to be detached from another node, by claim."""
        self._users: dict[str, dict[str, str]] = {}
        """By claim, the node of each pod that has its disk mounted."""
        self.shared_disks: dict[str, str] = {}
        """The pods that started only because they got the node that their disk was attached to, with that claim."""
        self._devices: dict[str, list[DeviceResult]] = {}
        """The devices of the pods that were bound in this run, by pod."""
        self._known_taints: DeviceTaints | None = None
        api.watchers.append(self._changed)

    def resume(self, pods: Iterable[Pod]) -> None:
        """Take on live pods that are starting or terminating. One that has failed to start stays as it is."""
        for pod in pods:
            statuses = pod.status.init_container_statuses + pod.status.container_statuses
            reasons = [status.state.waiting.reason for status in statuses if status.state.waiting]
            if pod.terminating:
                self._stopping[pod.key] = None
            elif pod.spec.node_name and all(reason in _STILL_STARTING for reason in reasons):
                self.start(pod)

    @property
    def is_busy(self) -> bool:
        return bool(self._starting or self._stopping)

    def start(self, pod: Pod) -> None:
        """Have a pod started at the next step."""
        self._starting[pod.key] = None

    def step(self) -> None:
        """Finish the terminations that have begun, and then start the pods that have been bound."""
        api = self._api
        for key in self._take_due(self._stopping):
            if (pod := api.store.get(Pod, key)) and pod.terminating and api.is_reachable(pod.spec.node_name):
                api.remove(pod)
        for key in self._take_due(self._starting):
            if (pod := api.store.get(Pod, key)) and not pod.terminating:
                if obstacle := self._obstacle(pod):
                    self._blocked[key] = obstacle
                else:
                    self._blocked.pop(key, None)
                    api.put(replace(pod, status=_READY))

    def why_blocked(self, pod: Pod) -> str | None:
        """Say why a bound pod can never start or never finish terminating, if that is so."""
        node = pod.spec.node_name
        if pod.terminating and not self._api.is_reachable(node):
            return f"it stays Terminating, because {node} is unreachable and no kubelet confirms that it has stopped"
        return self._blocked.get(pod.key)

    def node_changed(self, node: Node, pods: Iterable[Pod]) -> None:
        """Act on a node's new taints, as the node lifecycle and taint eviction controllers do."""
        reachable = self._api.is_reachable(node.name)
        for pod in pods:
            if not (pod.terminating or self.evict_by_taint(pod) or reachable) and is_ready(pod):
                self._api.put(replace(pod, status=replace(pod.status, conditions=_NOT_READY)))

    def evict_by_taint(self, pod: Pod) -> bool:
        """Evict a pod if a NoExecute taint of its node would in time, and return whether one would."""
        node = self._api.store.get(Node, pod.spec.node_name)
        if not (node and evicting_taint(pod, node)) or is_static(pod) or not self._api.is_bound(pod):
            return False
        self._api.delete_pod(pod, Cause.TAINT)
        return True

    def give_devices(self, pod: Pod, devices: Iterable[DeviceResult]) -> None:
        """Note the devices that the scheduler has chosen for a pod, which the store's claims do not show."""
        self._devices[pod.key] = list(devices)

    def evict_by_device_taints(self) -> None:
        """Evict the pods that a NoExecute taint of one of their devices would in time."""
        taints, store = self._device_taints(), self._api.store
        placed = (store.get(Pod, key) for key, devices in self._devices.items() if taints.evicting(devices))
        for pod in {pod.key: pod for pod in (*taints.pods_to_evict(), *filter(None, placed))}.values():
            self._api.delete_pod(pod, Cause.TAINT)

    def _device_taints(self) -> DeviceTaints:
        if self._known_taints is None:
            self._known_taints = DeviceTaints(self._api.store, self._api.features)
        return self._known_taints

    def _take_due(self, waiting: dict[str, None]) -> list[str]:
        due = [key for key in waiting if self._pace.below(2)] if self._pace else list(waiting)
        for key in due:
            del waiting[key]
        return due

    def _obstacle(self, pod: Pod) -> str | None:
        node = pod.spec.node_name
        if not self._api.is_reachable(node):
            return f"it is bound to {node}, which is unreachable, so it never starts"
        if (stored := self._api.store.get(Node, node)) and (taint := evicting_taint(pod, stored)):
            return f"it is bound to {node}, and evicted again when its tolerationSeconds for {taint.key} have passed"
        if pod.key in self._devices and (found := self._device_taints().evicting(self._devices[pod.key])):
            device, taint = found
            return (
                f"it is bound to {node}, and evicted again: its device {device.pool}/{device.device} has the taint "
                f"{taint.key}:NoExecute, and its claim has no toleration of that effect without tolerationSeconds"
            )
        disks = [claim for claim in claims_of(pod) if node and self._attaches_to_one_node(claim)]
        for claim in disks:
            if holder := next(((key, at) for key, at in self._users_of(claim).items() if at != node), None):
                self._awaiting_disk.setdefault(claim, {})[pod.key] = None
                return (
                    f"it is bound to {node}, but never starts (Multi-Attach error): the ReadWriteOnce claim {claim} "
                    f"is attached to {holder[1]} for pod {holder[0]}"
                )
        for claim in disks:
            if self._users_of(claim):
                self.shared_disks[pod.key] = claim
            self._users_of(claim)[pod.key] = node
        return None

    def _attaches_to_one_node(self, key: str) -> bool:
        """Follows `IsMultiAttachAllowed` in upstream's pkg/volume/util. Only an attachable volume is held to it."""
        store = self._api.store
        claim = store.get(PersistentVolumeClaim, key)
        if claim is None:
            return False
        if volume := store.get(PersistentVolume, claim.spec.volume_name):
            spec = volume.spec
            modes, driver = spec.access_modes, spec.csi.driver if spec.csi else ""
            disks = (spec.aws_elastic_block_store, spec.gce_persistent_disk, spec.azure_disk, spec.cinder, spec.iscsi)
            attachable = bool(driver) or any(disks)
        else:
            storage_class = store.get(StorageClass, claim.storage_class)
            modes, driver = claim.spec.access_modes, storage_class.provisioner if storage_class else ""
            attachable = bool(storage_class and storage_class.provisions)
        declared = store.get(CSIDriver, driver)
        shared = "ReadWriteMany" in modes or "ReadOnlyMany" in modes
        return attachable and bool(modes) and not shared and (declared is None or declared.spec.attach_required)

    def _users_of(self, claim: str) -> dict[str, str]:
        if claim not in self._users:
            store = self._api.store
            users = (pod for pod in store.initial.pods_using(claim) if pod.spec.node_name and not pod.finished)
            self._users[claim] = {
                pod.key: pod.spec.node_name
                for pod in users
                if pod.status.phase != "Pending"
                and (present := store.get(Pod, pod.key))
                and present.metadata.uid == pod.metadata.uid
            }
        return self._users[claim]

    def _changed(self, old: object, new: object) -> None:
        if isinstance(new, Pod):
            if new.terminating:
                self._stopping[new.key] = None
        elif isinstance(old, Pod):
            self._blocked.pop(old.key, None)
            self._starting.pop(old.key, None)
            self._devices.pop(old.key, None)
            for claim in claims_of(old):
                self._users.get(claim, {}).pop(old.key, None)
                self._starting |= self._awaiting_disk.pop(claim, {})
        elif isinstance(new or old, ResourceSlice | DeviceTaintRule):
            self._known_taints = None


def evicting_taint(pod: Pod, node: Node) -> Taint | None:
    """Return a NoExecute taint that evicts the pod. A toleration with `tolerationSeconds` only delays that."""
    for taint in node.spec.taints:
        if taint.effect == "NoExecute":
            used = next((toleration for toleration in pod.spec.tolerations if toleration.covers(taint)), None)
            if used is None or used.toleration_seconds is not None:
                return taint
    return None
