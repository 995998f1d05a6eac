"""The end state that a change asks for, if every pod found a node. `explain` and `capacity` start from this."""

from collections.abc import Callable, Iterator, Sequence

from msgspec.structs import replace

from berth.base.errors import InputError
from berth.controlplane.admission import RefusedPod
from berth.controlplane.changes import Delete, Phase
from berth.controlplane.control_plane import ClusterModel, ControlPlane, in_order
from berth.controlplane.controllers import Replica, next_job, unused_name
from berth.controlplane.state import owner_of
from berth.controlplane.workloads.base import PodSet, copies, pod_of
from berth.controlplane.workloads.daemon_set import DaemonSetController
from berth.controlplane.workloads.job import JobController
from berth.model.meta import Object
from berth.model.pod import Pod
from berth.model.policy import PodDisruptionBudget
from berth.model.volumes import ClaimTemplate
from berth.model.workloads import CronJob, Job, WorkloadRef


class DesiredState:
    """Runs the control plane model with no scheduler: each new pod counts as Ready, though it has no node."""

    def __init__(self, model: ClusterModel, phases: Sequence[Phase], is_applied: Callable[[Pod], bool]) -> None:
        """`is_applied` says whether a live pod belongs to a workload of the change. Other pods stay as they are."""
        self.plane = plane = ControlPlane(model)
        self.created: dict[str, Pod] = {}
        """The new pods, by key and in the order of their creation. None has been given a node."""
        self.refused: list[RefusedPod] = []
        """The pods that are asked for but would never be created."""
        plane.api.watchers.append(self._changed)
        own = [pod for pod in model.state.unsettled_pods if is_applied(pod)] if phases else []
        plane.kubelets.resume(own)
        for pod in own:
            if pod.unplaced:
                plane.kubelets.start(pod)
        for phase in phases:
            for steps in in_order(phase):
                plane.send(steps)
            self._settle()
            if phase.is_hook:
                self._finish_hooks(phase)
        self._note_refusals()
        self.refused += plane.refused_pods

    def changes(self) -> Iterator[tuple[Object, bool]]:
        """Yield each object that the change creates or updates with True, and each that it deletes with False.

        New pods are left out, since they have no node. A hook's claims stay, so that its pods can be explained.
        """
        store = self.plane.store
        for kind, changed in list(store.changed.items()):
            for key, obj in changed.items():
                initial = store.initial.of(kind).get(key)
                if initial and (obj is None or (kind is Pod and key in self.created)):
                    yield initial, False
                elif obj and kind is not Pod:
                    yield obj, True
        # New pods are Ready only in this model. They may make up for a budget's deleted pods, but never loosen it.
        budgets = self.plane.api.budgets
        old_pods = (store.initial.of(Pod).get(key) for key in store.changed[Pod])
        touched = {key for pod in old_pods if pod for key in budgets.budgets_of(pod)}
        touched.update(store.changed[PodDisruptionBudget])
        yield from ((budget, True) for budget in budgets.updated() if budget.key in touched)

    def pods(self) -> Iterator[Pod]:
        """Yield the live pods that stay, as they are today, and then the new ones."""
        yield from filter(self.keeps, self.plane.store.initial.of(Pod).values())
        yield from self.created.values()

    def keeps(self, pod: Pod) -> bool:
        """Whether a live pod is still there."""
        changed = self.plane.store.changed[Pod]
        return not changed or (changed.get(pod.key, pod) is not None and pod.key not in self.created)

    def missing_pods(self, name: WorkloadRef) -> tuple[int, Iterator[Pod | RefusedPod]]:
        """Return how many pods a workload has yet to create, and its next pods, of which there are at least so many."""
        workload = self.plane.store.workload(name)
        if workload is None or workload.terminating:
            return 0, iter(())
        if isinstance(workload, CronJob):
            return self._refused_run(workload)
        controller = self.plane.controllers.controller(name)
        if isinstance(controller, DaemonSetController):
            absent = list(controller.absent_pods())
            return len(absent), iter(absent)
        return controller.progress().missing, controller.next_pods()

    def refusal(self, name: WorkloadRef, pod: Pod | RefusedPod) -> str | None:
        """Return why a workload's next pod could not be created now, if it could not."""
        controller, api = self.plane.controllers.controller(name), self.plane.api
        if wait := controller.obstacle():
            return self.plane.describe(wait)
        if isinstance(pod, RefusedPod):
            return pod.reason
        claims = api.storage.missing_claims(pod, controller.claim_templates) if controller.claim_templates else ()
        return next(filter(None, map(api.refusal, (*(claim for claim in claims if not claim.controller), pod))), None)

    def refused_claims(self, pod: Pod) -> Iterator[str]:
        """Say why the claims of a live pod's ephemeral volumes cannot be created. The pod waits for them."""
        api = self.plane.api
        for claim in api.storage.missing_claims(pod, ()) if any(it.ephemeral for it in pod.spec.volumes) else ():
            if claim.key not in api.storage.claims and (reason := api.refusal(claim)):
                yield f"Its claim {claim.name} cannot be created: {reason}."

    def more_replicas(self, name: WorkloadRef, sample: Pod | RefusedPod | None) -> Iterator[Replica | RefusedPod]:
        """Yield the next pods of a workload without end. One that has no known controller gets copies of `sample`.

        The quotas' totals are not applied; see `QuotaUsage.headroom`.
        """
        api = self.plane.api
        workload = api.store.workload(name)
        if name.kind == "DaemonSet":
            raise InputError("makes one pod for each node, so it has no further replicas", subject=str(name))
        claim_templates: tuple[ClaimTemplate, ...] = ()
        pods: Iterator[Pod | RefusedPod]
        if isinstance(workload, CronJob):
            pods = self._next_run(workload).next_pods()
        elif workload:
            controller = self.plane.controllers.controller(name)
            pods, claim_templates = controller.next_pods(), controller.claim_templates
        elif sample:
            pods = (pod for pod in copies(pod_of(sample)) if api.store.get(Pod, pod.key) is None)
            if isinstance(sample, RefusedPod):
                pods = (RefusedPod(pod_of(pod), sample.reason) for pod in pods)
        else:
            raise InputError("not found", subject=str(name))
        storage = api.storage.fork()
        return (
            pod if isinstance(pod, RefusedPod) else Replica(pod, storage.add_for(pod, claim_templates)) for pod in pods
        )

    def _next_run(self, cron_job: CronJob) -> JobController:
        api = self.plane.api
        name = unused_name(f"{cron_job.name}-next", lambda job: api.store.get(Job, f"{cron_job.namespace}/{job}"))
        return JobController(api, next_job(cron_job, name), PodSet(()), 0)

    def _refused_run(self, cron_job: CronJob) -> tuple[int, Iterator[RefusedPod]]:
        """Return the pods of a CronJob's next run if its Job would be refused, unless a Job of its own still runs."""
        plane, run = self.plane, self._next_run(cron_job)
        reason = None if cron_job.spec.suspend else plane.api.refusal(run.obj)
        if not reason or self._has_active_job(cron_job):
            return 0, iter(())

        def refused(pod: Pod) -> RefusedPod:
            # The Job never exists, so the CronJob stands in as the pod's owner.
            metadata = replace(pod.metadata, owner_references=run.obj.metadata.owner_references)
            return RefusedPod(replace(pod, metadata=metadata), f"its next Job cannot be created: {reason}")

        return run.progress().missing, map(refused, map(pod_of, run.next_pods()))

    def _has_active_job(self, cron_job: CronJob) -> bool:
        jobs = self.plane.store.all(Job, cron_job.namespace)
        own = (WorkloadRef.of(job) for job in jobs if owner_of(job) == WorkloadRef.of(cron_job))
        return any(self.plane.controllers.controller(job).progress().replicas for job in own)

    def _settle(self) -> None:
        api, version = self.plane.api, -1
        while version != api.version:
            version = api.version
            self.plane.controllers.sync()
            self.plane.kubelets.step()

    def _finish_hooks(self, phase: Phase) -> None:
        self._note_refusals()
        created = dict(self.created)
        self.plane.send(Delete(step.obj) for step in phase.steps if isinstance(step.obj, Pod | Job))
        self._settle()
        self.created = created

    def _note_refusals(self) -> None:
        known = {refused.pod.key for refused in self.refused}
        for controller in self.plane.applied_controllers():
            if wait := controller.progress().wait:
                missing = self.plane.not_created(controller, self.plane.describe(wait))
                self.refused += [refused for refused in missing if refused.pod.key not in known]

    def _changed(self, old: Object | None, new: Object | None) -> None:
        if old is None and isinstance(new, Pod):
            self.created[new.key] = replace(new, status=Pod().status) if new.spec.node_name else new
            self.plane.kubelets.start(new)
        elif new is None and isinstance(old, Pod):
            self.created.pop(old.key, None)
