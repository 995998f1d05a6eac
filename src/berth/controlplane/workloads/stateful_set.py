"""The StatefulSet controller. See `updateStatefulSet` in upstream's stateful_set_control.go."""

import heapq
from collections.abc import Iterator
from itertools import count

from msgspec.structs import replace

from berth.controlplane.admission import RefusedPod
from berth.controlplane.apiserver import ApiServer, PodSource
from berth.controlplane.controllers import REVISION_HASH, stateful_pod, template_hash
from berth.controlplane.workloads.base import Controller, PodSet, Progress, Wait, whole_number
from berth.controlplane.workloads.revisions import outdated_pods
from berth.model.meta import Object
from berth.model.pod import Pod, PodTemplate, is_ready
from berth.model.workloads import StatefulSet, WorkloadRef

_IN_ORDER = "podManagementPolicy is OrderedReady, so the StatefulSet waits for one pod before it touches the next"
_NAME_IS_TAKEN = "a StatefulSet's pod is not created again until the old one of its name has gone"


class StatefulSetController(Controller):
    def __init__(
        self,
        api: ApiServer,
        obj: StatefulSet,
        pods: PodSet,
        seed: int,
        *,
        previous: StatefulSet | None = None,
        revision: str = "",
    ) -> None:
        super().__init__(api, WorkloadRef.of(obj), pods, seed)
        self.obj = obj
        spec = obj.spec
        self.claim_templates = spec.volume_claim_templates
        self._ordinals = range(
            spec.ordinals.start, spec.ordinals.start + (1 if spec.replicas is None else spec.replicas)
        )
        self._ordered = spec.pod_management_policy != "Parallel"
        self._partition = spec.ordinals.start + spec.update_strategy.rolling_update.partition
        self._earlier = self._earlier_revision(previous if revision else None)
        self._is_new = bool(revision)
        current, outdated = outdated_pods(obj, list(pods.active.values()), revision)
        self._revision = current or f"{obj.name}-{template_hash(spec.template)}"
        self._outdated: list[Pod] = []
        """The pods that the rollout has yet to replace, the highest ordinal last."""
        if spec.update_strategy.type != "OnDelete":
            rolling = (pod for pod in outdated if _ordinal(pod) in self._ordinals and _ordinal(pod) >= self._partition)
            self._outdated = sorted(rolling, key=_ordinal)
        self._old_uids = {pod.key: pod.metadata.uid for pod in outdated}
        self._rolled = bool(self._outdated)
        self._absent = [number for number in self._ordinals if self._key(number) not in pods.active]
        """A heap of the ordinals that have no active pod."""
        self._surplus = sorted((pod for pod in self.all_pods() if _ordinal(pod) not in self._ordinals), key=_ordinal)
        self._wait: Wait | None = None

    def pod_changed(self, old: Pod | None, new: Pod | None) -> None:
        if old and not old.terminating and (new is None or new.terminating) and _ordinal(old) in self._ordinals:
            heapq.heappush(self._absent, _ordinal(old))

    def sync(self) -> None:
        self.refused = None
        if self._ordered:
            self._wait = self._create_in_order() or self._scale_down_in_order() or self._update()
            return
        self._wait = self._create_all()
        if not self.refused:
            for pod in filter(self._is_present, self._surplus):
                self.api.delete_pod(pod)
            self._surplus.clear()
            updating = self._update()
            self._wait = self._wait or updating

    def progress(self) -> Progress:
        old = sum(map(self._is_present, self._outdated))
        wait = self._wait if self._absent or old or any(map(self._is_present, self._surplus)) else None
        return Progress(
            len(self._ordinals), len(self._absent), wait, max(self.pods.ready - old, 0), old, 0, 1, self._rolled
        )

    def next_pods(self) -> Iterator[Pod | RefusedPod]:
        yield from map(self._pod, sorted(self._absent))
        yield from map(self._pod, count(self._ordinals.stop))

    def obstacle(self) -> Wait | None:
        holder = self.pods.terminating.get(self._key(self._absent[0])) if self._absent else None
        return Wait(_NAME_IS_TAKEN, holder) if holder and self.never_stops(holder) else None

    @property
    def is_due(self) -> bool:
        if not self._absent or self.api.store.get(Pod, self._key(self._absent[0])):
            return False
        waited_for = (*self.pods.unready.values(), *self.pods.terminating.values()) if self._ordered else ()
        return all(_ordinal(pod) > self._absent[0] for pod in waited_for)

    def records(self) -> Iterator[Object]:
        yield replace(self.obj, status=replace(self.obj.status, update_revision=self._revision))

    def _create_in_order(self) -> Wait | None:
        """Create the lowest missing pod, if all below it are Ready. Return what it then waits for."""
        unready = min(
            (pod for pod in self.pods.unready.values() if _ordinal(pod) in self._ordinals), key=_ordinal, default=None
        )
        if unready and not (self._absent and self._absent[0] < _ordinal(unready)):
            advice = ""
            if self._old_uids.get(unready.key) == unready.metadata.uid:
                command = f"kubectl -n {unready.namespace} delete pod {unready.name}"
                advice = f"It keeps the old template until you delete it: {command}"
            return Wait(_IN_ORDER, unready, advice)
        if not self._absent:
            return None
        key = self._key(self._absent[0])
        return self._create(heapq.heappop(self._absent)) or Wait(_IN_ORDER, self.pods.active.get(key))

    def _create_all(self) -> Wait | None:
        absent, self._absent = sorted(self._absent), []
        first, refused = None, None
        for ordinal in absent:
            wait = self._create(ordinal)
            first, refused = first or wait, refused or self.refused
        self.refused = refused
        return first

    def _create(self, ordinal: int) -> Wait | None:
        holder = self.api.store.get(Pod, self._key(ordinal))
        if holder and holder.finished:
            self.api.remove(holder)
        elif holder:
            heapq.heappush(self._absent, ordinal)
            if holder.terminating:
                return Wait(_NAME_IS_TAKEN, holder)
            return Wait(f'pods "{holder.name}" already exists')
        if self.create(self._pod(ordinal)):
            return None
        heapq.heappush(self._absent, ordinal)
        return self.refusal()

    def _scale_down_in_order(self) -> Wait | None:
        """Delete the highest pod beyond `replicas`. If it is not Ready, it must be the lowest such pod."""
        while self._surplus:
            if pod := self.api.store.get(Pod, self._surplus[-1].key):
                if not (pod.terminating or is_ready(pod)):
                    lowest = min((*self.pods.unready.values(), *self.pods.terminating.values()), key=_ordinal)
                    if lowest.key != pod.key:
                        return Wait(f"{_IN_ORDER}, even to scale down", lowest)
                self.api.delete_pod(pod)
                if self.api.store.get(Pod, pod.key):
                    return Wait(f"{_IN_ORDER}, even to scale down", pod)
            self._surplus.pop()
        return None

    def _update(self) -> Wait | None:
        """Delete the highest outdated pod, once every pod above it is Ready."""
        while self._outdated and not self._is_present(self._outdated[-1]):
            self._outdated.pop()
        if not self._outdated:
            return None
        target = self.pods.active[self._outdated[-1].key]
        unavailable = (*self.pods.unready.values(), *self.pods.terminating.values())
        above = (pod for pod in unavailable if _ordinal(target) < _ordinal(pod) < self._ordinals.stop)
        if unready := max(above, key=_ordinal, default=None):
            return Wait("a StatefulSet updates one pod at a time, and waits for each to be Ready", unready)
        self.api.delete_pod(target)
        return Wait("it is replacing a pod", target)

    def _is_present(self, pod: Pod) -> bool:
        present = self.pods.active.get(pod.key)
        return present is not None and present.metadata.uid == pod.metadata.uid

    def _pod(self, ordinal: int) -> Pod | RefusedPod:
        """Below the partition, a pod keeps the earlier template."""
        obj, revision, is_new = self.obj, self._revision, self._is_new
        if self._earlier and ordinal < self._partition:
            (obj, revision), is_new = self._earlier, False
        return stateful_pod(obj, ordinal, revision, self.api.admission(PodSource(obj, self.name, is_new)))

    def _earlier_revision(self, previous: StatefulSet | None) -> tuple[StatefulSet, str] | None:
        """Return the StatefulSet as it was at `status.currentRevision`, and that hash, if it has changed since."""
        obj, pods = previous or self.obj, self.api.store.initial.pods_of(self.name)
        current = obj.status.current_revision
        if current and current != obj.status.update_revision:
            # A rollout was under way already, so only a pod still shows the template.
            for pod in (pod for pod in pods if pod.metadata.labels.get(REVISION_HASH) == current):
                spec = replace(pod.spec, node_name=obj.spec.template.spec.node_name)
                return replace(obj, spec=replace(obj.spec, template=PodTemplate(pod.metadata, spec))), current
        if previous is None:
            return None
        live = next(filter(None, (pod.metadata.labels.get(REVISION_HASH) for pod in pods)), "")
        return previous, current or live or f"{obj.name}-{template_hash(obj.spec.template)}"

    def _key(self, ordinal: int) -> str:
        return f"{self.obj.key}-{ordinal}"


def _ordinal(pod: Pod) -> int:
    return whole_number(pod.name.rpartition("-")[2], otherwise=-1)
