"""The DaemonSet controller. See `podsShouldBeOnNode` and `rollingUpdate` in upstream's pkg/controller/daemon."""

from collections.abc import Iterator
from enum import Enum, auto
from itertools import islice

from msgspec.structs import replace

from berth.controlplane.admission import RefusedPod
from berth.controlplane.apiserver import ApiServer, PodSource
from berth.controlplane.budgets import scaled
from berth.controlplane.controllers import (
    daemon_belongs,
    daemon_node,
    daemon_pod,
    invented_uid,
    regenerated_name,
    template_hash,
)
from berth.controlplane.workloads.base import Controller, PodSet, Progress, Wait, chance, pod_of
from berth.controlplane.workloads.revisions import outdated_pods
from berth.model.meta import Object
from berth.model.node import Node
from berth.model.pod import Pod, is_ready
from berth.model.workloads import DaemonSet, WorkloadRef


class _State(Enum):
    """Where one node stands."""

    MISSING = auto()
    """It should have a pod, and has no active one."""
    STARTING = auto()
    """Its new pod is not Ready."""
    SURGING = auto()
    """Its new pod is not Ready, and its old one is."""
    STOPPING = auto()
    """It should have no new pod, and its last one is terminating. That still counts against maxUnavailable."""
    OUTDATED = auto()
    """It has only an old pod, which is Ready."""
    UPDATED = auto()


class DaemonSetController(Controller):
    def __init__(
        self, api: ApiServer, obj: DaemonSet, pods: PodSet, seed: int, *, applied: bool = False, revision: str = ""
    ) -> None:
        """Unless it was just `applied`, it adds pods only to nodes that have changed or that had one."""
        super().__init__(api, WorkloadRef.of(obj), pods, seed)
        self.obj = obj
        self._is_new = bool(revision)
        current, outdated = outdated_pods(obj, list(pods.active.values()), revision)
        self._revision = current or template_hash(obj.spec.template)
        self._old = {pod.key for pod in outdated} if obj.spec.update_strategy.type != "OnDelete" else set()
        self._rolled = bool(self._old)
        self._on_node: dict[str, dict[str, Pod]] = {}
        for pod in self.all_pods():
            self._on_node.setdefault(daemon_node(pod), {})[pod.key] = pod
        wanted = (
            [node.name for node in api.store.all(Node) if daemon_belongs(obj, node)] if applied or self._old else []
        )
        self._changed = dict.fromkeys(
            sorted({*wanted, *self._on_node}, key=lambda name: (chance(self.seed, name), name))
        )
        self._nodes: dict[_State, dict[str, None]] = {state: {} for state in _State}
        limits = obj.spec.update_strategy.rolling_update
        self._surge = scaled(limits.max_surge, len(wanted))
        self._unavailable = scaled(limits.max_unavailable, len(wanted)) or int(not self._surge)
        if not (wanted or self._surge or scaled(limits.max_unavailable, 0)):
            # With no node to run on, a percentage comes to 0, so the controller replaces no Ready pod.
            self._old = {key for key in self._old if not is_ready(pods.active[key])}
        self._refused_on: dict[str, RefusedPod] = {}

    def node_changed(self, name: str) -> None:
        self._changed[name] = None

    def pod_changed(self, old: Pod | None, new: Pod | None) -> None:
        pod = new or old
        assert pod
        node = daemon_node(pod)
        if new:
            self._on_node.setdefault(node, {})[pod.key] = pod
        else:
            self._on_node.get(node, {}).pop(pod.key, None)
        if new is None or new.terminating:
            self._old.discard(pod.key)
        self._changed[node] = None

    def sync(self) -> None:
        self._changed |= dict.fromkeys(self._refused_on)
        self._refused_on.clear()
        self._manage_changed_nodes()
        if self._surge:
            waiting = len(self._nodes[_State.SURGING])
            for name in list(islice(self._nodes[_State.OUTDATED], max(self._surge - waiting, 0))):
                self._create_on(name)
        else:
            waiting = sum(len(self._nodes[state]) for state in (_State.STARTING, _State.MISSING, _State.STOPPING))
            for name in list(islice(self._nodes[_State.OUTDATED], max(self._unavailable - waiting, 0))):
                self._delete(self._active_on(name))
        self._manage_changed_nodes()
        self.refused = next(iter(self._refused_on.values()), None)

    def progress(self) -> Progress:
        counts = {state: len(nodes) for state, nodes in self._nodes.items()}
        missing = counts[_State.MISSING] + counts[_State.OUTDATED]
        wait = self._wait() if missing or self._old else None
        limits = self._surge, 0 if self._surge else self._unavailable
        replicas = sum(counts.values()) - counts[_State.STOPPING]
        return Progress(replicas, missing, wait, counts[_State.UPDATED], len(self._old), *limits, self._rolled)

    def next_pods(self) -> Iterator[Pod | RefusedPod]:
        return filter(None, map(self._pod_for, (*self._nodes[_State.MISSING], *self._nodes[_State.OUTDATED])))

    def absent_pods(self) -> Iterator[Pod | RefusedPod]:
        """Yield the pod for each node that should have one and has none, whether or not the node has changed."""
        bare = (node.name for node in self.api.store.all(Node) if not self._on_node.get(node.name))
        return filter(None, map(self._pod_for, bare))

    @property
    def is_due(self) -> bool:
        """A node that is out of service may have been deleted, with its pods, while the cluster was being read."""
        nodes = filter(None, (self.api.store.get(Node, daemon_node(pod_of(pod))) for pod in self.absent_pods()))
        in_service = (node for node in nodes if not (node.spec.unschedulable or node.terminating))
        return any(self.api.is_reachable(node.name) for node in in_service)

    def records(self) -> Iterator[Object]:
        updated = len(self.pods.active) - len(self._old)
        yield replace(self.obj, status=replace(self.obj.status, updated_number_scheduled=updated))

    def _wait(self) -> Wait:
        if refusal := self.refusal():
            return refusal
        for name in self._nodes[_State.SURGING if self._surge else _State.STARTING]:
            [pod, *_] = [pod for pod in self._active_on(name) if pod.key not in self._old]
            if self._surge:
                reason = f"maxSurge is {self._surge}, so a node's old pod stays until its new one is Ready"
                return Wait(reason, pod, "To let the old pod be deleted first, set maxSurge to 0.", needs_proof=True)
            return Wait(f"maxUnavailable is {self._unavailable}, so the rollout waits for a new pod to be Ready", pod)
        for name in self._nodes[_State.STOPPING]:
            reason = f"maxUnavailable is {self._unavailable}, and a node whose pod is terminating counts as unavailable"
            return Wait(reason, next(iter(self._on_node[name].values())), "Delete that Node, or raise maxUnavailable.")
        stopping = (pod for name in self._nodes[_State.MISSING] for pod in self._on_node.get(name, {}).values())
        return Wait("a node gets no new pod until its old one has gone", next(stopping, None))

    def _manage_changed_nodes(self) -> None:
        while self._changed:
            changed, self._changed = self._changed, {}
            for name in changed:
                state = self._manage(name)
                for other, nodes in self._nodes.items():
                    if other is state:
                        nodes.setdefault(name)
                    else:
                        nodes.pop(name, None)

    def _manage(self, name: str) -> _State | None:
        """Do for one node what no limit of the rollout holds back, and return its state."""
        node, active = self.api.store.get(Node, name), self._active_on(name)
        if node is None:
            return None
        if not daemon_belongs(self.obj, node, running=True):
            self._delete(active)
            return _State.STOPPING if self._on_node.get(name) else None
        old = [pod for pod in active if pod.key in self._old]
        new = [pod for pod in active if pod.key not in self._old]
        should_run = daemon_belongs(self.obj, node)
        if new:
            if not is_ready(new[0]):
                self._delete([pod for pod in old if not is_ready(pod)])
                return _State.SURGING if any(map(is_ready, old)) else _State.STARTING
            self._delete(old)
            return _State.UPDATED
        if old and is_ready(old[0]) and (should_run or not self._surge):
            return _State.OUTDATED
        if old and not (self._surge and should_run):
            self._delete(old)
        elif should_run and name not in self._refused_on and (self._surge or not self._on_node.get(name)):
            self._create_on(name)
        return _State.MISSING if should_run else _State.STOPPING if self._on_node.get(name) else None

    def _create_on(self, name: str) -> None:
        if name not in self._refused_on and (pod := self._pod_for(name)) and not self.create(pod) and self.refused:
            self._refused_on[name] = self.refused

    def _pod_for(self, name: str) -> Pod | RefusedPod | None:
        store = self.api.store
        node, admission = store.get(Node, name), self.api.admission(PodSource(self.obj, self.name, self._is_new))
        pod = daemon_pod(self.obj, node, admission, self._revision) if node else None
        if isinstance(pod, Pod) and store.get(Pod, pod.key):
            free = regenerated_name(pod.name, lambda candidate: store.get(Pod, f"{self.name.namespace}/{candidate}"))
            return replace(pod, metadata=replace(pod.metadata, name=free, uid=invented_uid(pod.metadata.uid + free)))
        return pod

    def _active_on(self, name: str) -> list[Pod]:
        return [pod for pod in self._on_node.get(name, {}).values() if not pod.terminating]

    def _delete(self, pods: list[Pod]) -> None:
        for pod in pods:
            self.api.delete_pod(pod)
