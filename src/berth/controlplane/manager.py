"""The controller manager: it starts a workload's controller when a change first touches it, and runs those."""

from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from berth.controlplane.admission import RefusedPod
from berth.controlplane.apiserver import ApiServer, Cause, PodSource
from berth.controlplane.changes import Apply, Delete
from berth.controlplane.pace import Pace
from berth.controlplane.state import WORKLOAD_KINDS, deployment_by_name, has_custom_owner, owner_of
from berth.controlplane.workloads.base import Controller, PodSet, chance
from berth.controlplane.workloads.daemon_set import DaemonSetController
from berth.controlplane.workloads.deployment import DeploymentController
from berth.controlplane.workloads.job import JobController
from berth.controlplane.workloads.replica_set import ReplicaSetController
from berth.controlplane.workloads.stateful_set import StatefulSetController
from berth.controlplane.workloads.unknown import UnknownController
from berth.model.meta import Object
from berth.model.node import Node
from berth.model.pod import Pod, is_ready
from berth.model.policy import Namespace
from berth.model.workloads import (
    CronJob,
    DaemonSet,
    Deployment,
    Job,
    ReplicaSet,
    ReplicationController,
    StatefulSet,
    Workload,
    WorkloadRef,
)

_BACKOFF_ENDS_ONE_IN = 3
"""The chance that a Job's backoff ends at a step. A real one starts at 10 s, about the time a pod takes to stop."""


class ControllerManager:
    def __init__(self, api: ApiServer, seed: int = 0, pace: Pace | None = None) -> None:
        """A `seed` other than 0 varies the choices that the real controllers leave to chance.

        With `pace`, a Job waits for some steps before it replaces a pod that has failed.
        """
        self._api = api
        self._seed = seed
        self._pace = pace
        self._backing_off: dict[JobController, None] = {}
        self._controllers: dict[WorkloadRef, Controller] = {}
        self._pod_sets: dict[WorkloadRef, PodSet] = {}
        self._parents: dict[WorkloadRef, WorkloadRef] = {}
        """The Deployment of each ReplicaSet that has a controller."""
        self._deleted: set[WorkloadRef] = set()
        self._written: set[str] = set()
        """The keys of the change's Pod manifests. They are what the user asks about, so no owner scales them away."""
        self._dirty: dict[WorkloadRef, None] = {}
        self._refused: dict[str, dict[WorkloadRef, None]] = {}
        """By namespace, the controllers that the API server refused. They try again when something is deleted."""
        api.watchers.append(self._changed)
        api.disruption_watchers.append(self._disrupted)

    def send(self, step: Apply | Delete) -> RefusedPod | str | None:
        """Send one request. Return the refused pod, or the API server's error, if it fails."""
        api, obj = self._api, step.obj
        if isinstance(step, Delete):
            self._delete(obj)
            return None
        if isinstance(obj, Pod):
            if api.store.get(Pod, obj.key) is None:
                self._written.add(obj.key)
            result = api.create_pod(api.admission(PodSource(obj, WorkloadRef.of(obj), is_new=True)).admit(obj))
            return result if isinstance(result, RefusedPod) else None
        previous: Any = api.store.get(type(obj), obj.key)
        if reason := api.apply(obj):
            return reason
        if isinstance(obj, Workload) and not isinstance(obj, CronJob):
            name = WorkloadRef.of(obj)
            self._deleted.discard(name)
            self._controllers[name] = self._start(name, obj, step, previous)
            self._dirty[name] = None
        for refused in self._refused.values():
            self._dirty |= refused
        self._refused.clear()
        return None

    def sync(self) -> None:
        """Let each controller that has news act, until none has."""
        while self._dirty:
            dirty, self._dirty = self._dirty, {}
            for name in sorted(dirty, key=lambda name: chance(self._seed, str(name))) if self._seed else dirty:
                if name not in self._deleted:
                    controller = self._controllers[name]
                    controller.sync()
                    if controller.must_retry:
                        self._refused.setdefault(name.namespace, {})[name] = None

    @property
    def is_busy(self) -> bool:
        return bool(self._backing_off or self._dirty)

    def step(self) -> None:
        """Let time pass, so that some Jobs' backoffs end."""
        for job in [job for job in self._backing_off if self._pace and not self._pace.below(_BACKOFF_ENDS_ONE_IN)]:
            del self._backing_off[job]
            job.is_backing_off = False
            self._dirty[job.name] = None

    def node_changed(self, node: Node) -> None:
        for daemon_set in list(self._api.store.all(DaemonSet)):
            controller = self.controller(WorkloadRef.of(daemon_set))
            if isinstance(controller, DaemonSetController):
                controller.node_changed(node.name)
                self._dirty[controller.name] = None

    def controller(self, name: WorkloadRef) -> Controller:
        if name not in self._controllers:
            self._controllers[name] = self._start(name, self._api.store.workload(name))
        return self._controllers[name]

    def controller_of(self, pod: Pod) -> Controller | None:
        """Return what replaces a pod: for one of a ReplicaSet, its Deployment if that is known."""
        name = owner_of(pod)
        return None if name is None or (self._written and pod.key in self._written) else self._replacing(pod, name)

    def controllers(self) -> Iterator[Controller]:
        """Yield the controllers that have been touched, but for the ReplicaSets of Deployments."""
        skipped = self._parents.keys() | self._deleted
        return (controller for name, controller in self._controllers.items() if name not in skipped)

    def _replacing(self, pod: Pod, name: WorkloadRef) -> Controller | None:
        if name in self._deleted:
            return None
        if name not in self._controllers:
            store = self._api.store
            if has_custom_owner(pod):
                self._controllers[name] = UnknownController(self._api, name, self._pod_set(name), self._seed)
            elif name.kind == "ReplicaSet":
                replica_set = store.workload(name)
                parent = owner_of(replica_set) if replica_set else deployment_by_name(pod)
                if parent and isinstance(store.workload(parent), Deployment):
                    self.controller(parent)
        return self._controllers[self._parents[name]] if name in self._parents else self.controller(name)

    def _start(
        self, name: WorkloadRef, obj: Workload | None, step: Apply | None = None, previous: Any = None
    ) -> Controller:
        api, seed, revision = self._api, self._seed, step.revision if step else ""
        if isinstance(obj, Deployment):
            return self._start_deployment(name, obj, previous, revision)
        pods = self._pod_set(name)
        if isinstance(obj, StatefulSet):
            return StatefulSetController(api, obj, pods, seed, previous=previous, revision=revision)
        if isinstance(obj, DaemonSet):
            return DaemonSetController(api, obj, pods, seed, applied=step is not None, revision=revision)
        if isinstance(obj, Job):
            return self._start_job(name, obj, previous, is_new=bool(revision))
        if isinstance(obj, ReplicaSet | ReplicationController) or (obj is None and name.kind == "ReplicaSet"):
            return ReplicaSetController(api, name, pods, seed, obj, is_new=bool(revision))
        return UnknownController(api, name, pods, seed)

    def _start_job(self, name: WorkloadRef, obj: Job, previous: Job | None, *, is_new: bool) -> Controller:
        job = self._controllers.get(name) if previous else None
        if not isinstance(job, JobController):
            job = JobController(self._api, obj, self._pod_set(name), self._seed, is_new=is_new)
        if previous:
            job.update(obj)
        return job

    def _start_deployment(self, name: WorkloadRef, obj: Deployment, previous: Any, revision: str) -> Controller:
        def control(replica_set: ReplicaSet) -> ReplicaSetController:
            child = WorkloadRef.of(replica_set)
            controller = ReplicaSetController(
                self._api, child, self._pod_set(child), self._seed, replica_set, is_new=True
            )
            self._controllers[child], self._parents[child] = controller, name
            self._deleted.discard(child)
            return controller

        names = dict.fromkeys(self._api.store.initial.replica_sets_of(name))
        if isinstance(earlier := self._controllers.get(name), DeploymentController):
            names |= dict.fromkeys(pod_set.name for pod_set in earlier.sets)
        children = [self.controller(child) for child in names if child not in self._deleted]
        sets = [child for child in children if isinstance(child, ReplicaSetController)]
        self._parents |= dict.fromkeys((child.name for child in sets), name)
        return DeploymentController(self._api, obj, self._seed, sets, control, previous=previous, revision=revision)

    def _pod_set(self, name: WorkloadRef) -> PodSet:
        if name not in self._pod_sets:
            self._pod_sets[name] = PodSet.at_start(self._api.store.initial, name).copy()
        return self._pod_sets[name]

    def _delete(self, obj: Object) -> None:
        """Delete an object and, as the garbage collector would, what it owns."""
        api = self._api
        if isinstance(obj, Pod):
            if pod := api.store.get(Pod, obj.key):
                api.delete_pod(pod)
            return
        name = WorkloadRef.of(obj)
        if isinstance(obj, Namespace):
            owned = [
                namespaced for kind in (*WORKLOAD_KINDS.values(), Pod) for namespaced in api.store.all(kind, obj.name)
            ]
            api.put(replace(obj, metadata=replace(obj.metadata, deletion_timestamp="")))
        elif isinstance(obj, CronJob):
            owned = [job for job in api.store.all(Job, obj.namespace) if owner_of(job) == name]
        elif isinstance(obj, Workload):
            controller = self.controller(name)
            sets = controller.sets if isinstance(controller, DeploymentController) else []
            self._deleted |= {name, *(pod_set.name for pod_set in sets)}
            owned = [*controller.all_pods(), *(pod_set.obj for pod_set in sets if pod_set.obj)]
        else:
            owned = []
        for child in owned:
            self._delete(child)
        if not isinstance(obj, Namespace):
            api.delete(obj)

    def _disrupted(self, pod: Pod, cause: Cause) -> None:
        controller = self.controller_of(pod)
        if isinstance(controller, JobController | UnknownController):
            controller.pod_disrupted(pod)
        if self._pace and isinstance(controller, JobController):
            controller.is_backing_off = True
            self._backing_off[controller] = None

    def _changed(self, old: Object | None, new: Object | None) -> None:
        obj = new or old
        assert obj
        if self._refused and (new is None or new.terminating):  # That may have freed some quota.
            self._dirty |= self._refused.pop(obj.namespace, {})
        if not isinstance(obj, Pod) or (name := owner_of(obj)) is None or obj.key in self._written:
            return
        assert isinstance(old, Pod | None) and isinstance(new, Pod | None)
        # Starting a DaemonSet's controller reads a pod on every node, and it does nothing about a lost node's pod.
        is_idle = name.kind == "DaemonSet" and name not in self._controllers and _turned_unready(old, new)
        controller = None if is_idle else self._replacing(obj, name)
        self._pod_set(name).update(obj.key, new)
        if controller:
            controller.pod_changed(old, new)
            self._dirty[controller.name] = None


def _turned_unready(old: Pod | None, new: Pod | None) -> bool:
    return bool(old and new and not new.terminating and is_ready(old) and not is_ready(new))
