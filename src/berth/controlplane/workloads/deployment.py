"""The Deployment controller, which acts by scaling ReplicaSets. See upstream's rolling.go, recreate.go and sync.go."""

from collections.abc import Callable, Iterator
from itertools import chain

from msgspec.structs import replace

from berth.controlplane.admission import RefusedPod
from berth.controlplane.apiserver import ApiServer
from berth.controlplane.budgets import scaled
from berth.controlplane.controllers import TEMPLATE_HASH, replica_set, template_hash
from berth.controlplane.workloads.base import Controller, PodSet, Progress, Wait, whole_number
from berth.controlplane.workloads.replica_set import ReplicaSetController
from berth.model.meta import Object
from berth.model.pod import Pod
from berth.model.workloads import Deployment, ReplicaSet, WorkloadRef

_REVISION = "deployment.kubernetes.io/revision"
_PAUSED = "the Deployment is paused, so it creates no pod"
_SET_REFUSED = "its new ReplicaSet cannot be created"
_RECREATES = "the strategy is Recreate, so no new pod is created until every old one has stopped"


class DeploymentController(Controller):
    def __init__(
        self,
        api: ApiServer,
        obj: Deployment,
        seed: int,
        replica_sets: list[ReplicaSetController],
        control: Callable[[ReplicaSet], ReplicaSetController],
        *,
        previous: Deployment | None = None,
        revision: str = "",
    ) -> None:
        """`control` starts the controller of a new ReplicaSet. `previous` is the Deployment before it was updated."""
        super().__init__(api, WorkloadRef.of(obj), PodSet(()), seed)
        self.obj = obj
        self._replicas = _replicas_of(obj)
        self._rolling = obj.spec.strategy.type != "Recreate"
        self._surge, self._unavailable = _limits(obj)
        self.sets = sorted(replica_sets, key=_age)
        """The oldest first."""
        self._control = control
        self._revision = revision or ("" if self.sets else template_hash(obj.spec.template))
        if revision:
            self._new = next((rs for rs in self.sets if _hash_of(rs) == revision), None)
        else:
            self._new = max(self.sets, key=_revision_order, default=None)
        self._resized_from = previous if previous and _replicas_of(previous) != self._replicas else None
        self._set_refusal: str | None = None
        self._rolled = any(rs.pods.active for rs in self._old)
        self._relate()

    @property
    def _old(self) -> list[ReplicaSetController]:
        return [rs for rs in self.sets if rs is not self._new]

    @property
    def must_retry(self) -> bool:
        return super().must_retry or self._set_refusal is not None

    def sync(self) -> None:
        if self._resized_from or self.obj.spec.paused:
            self._resize()
        while True:
            for rs in self.sets:
                rs.sync()
            if self.obj.spec.paused or not (self._roll() if self._rolling else self._recreate()):
                break
        self.refused = next((rs.refused for rs in reversed(self.sets) if rs.refused), None)

    def progress(self) -> Progress:
        if self.obj.spec.paused:
            missing = sum(rs.progress().missing for rs in self.sets)
            if not self.sets and self._replicas:
                return Progress(self._replicas, self._replicas, Wait(_PAUSED))
            return Progress(self._replicas, missing, self.refusal())
        new = self._new.pods if self._new else PodSet(())
        missing, old = max(self._replicas - len(new.active), 0), sum(len(rs.pods.active) for rs in self._old)
        wait = self._wait(new) if missing or old else None
        rolled = self._rolled and (self._rolling or wait is not None)
        return Progress(self._replicas, missing, wait, new.ready, old, self._surge, self._unavailable, rolled)

    def next_pods(self) -> Iterator[Pod | RefusedPod]:
        if self._new:
            return self._new.next_pods()
        obj = replica_set(self.obj, self._revision)
        return ReplicaSetController(self.api, WorkloadRef.of(obj), PodSet(()), 0, obj, is_new=True).next_pods()

    def obstacle(self) -> Wait | None:
        if self.obj.spec.paused:
            return None if self.sets else Wait(_PAUSED)
        if self._new is None and (reason := self.api.refusal(replica_set(self.obj, self._revision))):
            return Wait(f"{_SET_REFUSED}: {reason}")
        # Until the old pods have gone, a live Deployment has no ReplicaSet of the new template, and all are at 0.
        is_recreating = not (self._rolling or any(rs.replicas for rs in self.sets))
        stopping = next(filter(self.never_stops, self.all_pods()), None) if is_recreating else None
        return Wait(_RECREATES, stopping) if stopping else None

    def all_pods(self) -> Iterator[Pod]:
        return chain.from_iterable(rs.all_pods() for rs in self.sets)

    def records(self) -> Iterator[Object]:
        latest = {_REVISION: str(max((_revision_order(rs)[0] for rs in self._old), default=0) + 1)}
        for rs in self.sets:
            for obj in rs.records():
                annotations = obj.metadata.annotations | (latest if rs is self._new else {})
                yield replace(obj, metadata=replace(obj.metadata, annotations=annotations))

    def _wait(self, new: PodSet) -> Wait:
        advice = ""
        if self._rolling and any(rs.pods.active for rs in self._old):
            advice = f"To let old pods be deleted first, raise maxUnavailable above {self._unavailable}."
        if self._set_refusal:
            return Wait(f"{_SET_REFUSED}: {self._set_refusal}")
        if self._new and self._new.refused:
            reason = self._new.refused.reason
            return Wait(reason, advice=advice if reason.startswith("exceeded quota") else "", needs_proof=True)
        if self._rolling:
            limits = f"maxSurge is {self._surge} and maxUnavailable is {self._unavailable}"
            waited_for = next(iter(new.unready.values()), None)
            return Wait(
                f"{limits}, so the rollout waits for a new pod to be Ready", waited_for, advice, needs_proof=True
            )
        stopping = next((pod for rs in self._old for pod in rs.all_pods()), None)
        return Wait(_RECREATES, stopping)

    def _roll(self) -> bool:
        """Take one step of a rolling update, and return whether anything was scaled."""
        new = self._new or self._create_set()
        if new is None:
            return False
        total = sum(rs.replicas for rs in self.sets)
        wanted = min(new.replicas + max(self._replicas + self._surge - total, 0), self._replicas)
        if wanted != new.replicas:
            new.replicas = wanted
            return True
        least = self._replicas - self._unavailable
        allowed = total - least - (new.replicas - new.pods.ready)
        if allowed <= 0:
            return False
        # Unavailable old pods go first, since deleting them costs no availability.
        for rs in self._old:
            unhealthy = min(allowed, max(rs.replicas - rs.pods.ready, 0))
            rs.replicas -= unhealthy
            allowed -= unhealthy
        spare = sum(rs.pods.ready for rs in self.sets) - least
        for rs in self._old:
            surplus = min(rs.replicas, max(spare, 0))
            rs.replicas -= surplus
            spare -= surplus
        return total != sum(rs.replicas for rs in self.sets)

    def _recreate(self) -> bool:
        if any(rs.replicas for rs in self._old):
            for rs in self._old:
                rs.replicas = 0
            return True
        if any(rs.pods.terminating for rs in self._old):
            return False
        new = self._new or self._create_set()
        if new is None or new.replicas == self._replicas:
            return False
        new.replicas = self._replicas
        return True

    def _resize(self) -> None:
        """Share a new number of replicas among the ReplicaSets that have pods. This comes before any rollout."""
        previous, self._resized_from = self._resized_from, None
        active = [rs for rs in self.sets if rs.replicas]
        if len(active) == 1:
            active[0].replicas = self._replicas
        elif not active and self.obj.spec.paused and self.sets:
            (self._new or self.sets[-1]).replicas = self._replicas
        elif active and previous and self._rolling:
            self._resize_in_proportion(active, _replicas_of(previous) + _limits(previous)[0])

    def _resize_in_proportion(self, active: list[ReplicaSetController], most_before: int) -> None:
        most = self._replicas + self._surge if self._replicas else 0
        left = most - sum(rs.replicas for rs in active)
        # The largest first. Among equals, new ReplicaSets grow first and old ones shrink first.
        ordered = sorted(reversed(active) if left > 0 else active, key=lambda rs: -rs.replicas)
        for rs in ordered:
            share = (2 * rs.replicas * most + most_before) // (2 * max(most_before, 1)) - rs.replicas
            share = min(share, left) if left > 0 else max(share, left) if left else 0
            rs.replicas += share
            left -= share
        ordered[0].replicas = max(ordered[0].replicas + left, 0)

    def _create_set(self) -> ReplicaSetController | None:
        obj = replica_set(self.obj, self._revision)
        obj = replace(obj, spec=replace(obj.spec, replicas=0))
        self._set_refusal = self.api.apply(obj)
        if self._set_refusal is None:
            self._new = self._control(obj)
            self.sets.append(self._new)
            self._relate()
        return self._new

    def _relate(self) -> None:
        for rs in self.sets:
            rs.related = [other.pods for other in self.sets]


def _replicas_of(deployment: Deployment) -> int:
    return 1 if deployment.spec.replicas is None else deployment.spec.replicas


def _limits(deployment: Deployment) -> tuple[int, int]:
    """Return maxSurge and maxUnavailable as numbers of pods. They are never both 0 in a rolling update."""
    strategy, replicas = deployment.spec.strategy, _replicas_of(deployment)
    if strategy.type == "Recreate":
        return 0, replicas
    surge = scaled(strategy.rolling_update.max_surge, replicas)
    unavailable = scaled(strategy.rolling_update.max_unavailable, replicas, round_up=False) or int(not surge)
    return surge, min(unavailable, replicas)


def _hash_of(controller: ReplicaSetController) -> str:
    labels = controller.obj.spec.template.metadata.labels | controller.obj.metadata.labels if controller.obj else {}
    return labels.get(TEMPLATE_HASH, controller.name.name.rpartition("-")[2])


def _age(controller: ReplicaSetController) -> str:
    if controller.obj:
        return controller.obj.metadata.creation_timestamp or ""
    return min((pod.metadata.creation_timestamp or "" for pod in controller.all_pods()), default="")


def _revision_order(controller: ReplicaSetController) -> tuple[int, bool, str]:
    annotations = controller.obj.metadata.annotations if controller.obj else {}
    return whole_number(annotations.get(_REVISION, "")), bool(controller.replicas), _age(controller)
