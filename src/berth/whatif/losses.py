"""What an outage costs each workload: how many replicas survive it, how many come back, and how much harm that is."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum

from berth.controlplane.apiserver import Cause
from berth.controlplane.workloads.base import PodSet
from berth.manifests.scenario import Scenario
from berth.model.node import Node
from berth.model.pod import Pod, is_daemon_or_static, is_ready
from berth.model.policy import PodDisruptionBudget
from berth.model.workloads import WorkloadRef
from berth.simulator.cluster import SimulatedCluster
from berth.whatif.outcome import PlannedPod


class Harm(StrEnum):
    """The worst comes first."""

    DOWN = "down"
    """No replica runs, even after rescheduling."""
    INTERRUPTED = "interrupted"
    """No replica runs until the first one comes back."""
    BELOW_BUDGET = "below-budget"
    """Fewer pods are Ready than a PodDisruptionBudget asks for, at least for a while."""
    REDUCED = "reduced"
    """Some replicas never come back."""
    RECOVERS = "recovers"


_RANKS = {harm: rank for rank, harm in enumerate(Harm)}


@dataclass(frozen=True, slots=True)
class WorkloadLoss:
    """One workload that loses a pod, with its node or by preemption."""

    workload: WorkloadRef
    replicas: int
    """Its pods before the outage, Ready or not."""
    lost: int
    surviving: int
    """The Ready pods that the outage leaves."""
    recovered: int
    """How many of the lost pods come back."""
    harm: Harm
    budgets: tuple[str, ...] = ()
    """The PodDisruptionBudgets that it falls below."""
    message: str | None = None
    """Why the other lost pods do not come back."""

    @property
    def rank(self) -> tuple[int, float, float]:
        """Sorts the greatest harm first, and then by the share of the replicas that is left."""
        replicas = max(self.replicas, 1)
        return _RANKS[self.harm], (self.surviving + self.recovered) / replicas, self.surviving / replicas


class LossMeter:
    """Loses nodes in a run that has yet to change any pod, and later reads what that has cost."""

    def __init__(self, scenario: Scenario, cluster: SimulatedCluster) -> None:
        self._scenario = scenario
        self._cluster = cluster
        self._lost: dict[WorkloadRef, list[Pod]] = {}
        self._unmet: dict[WorkloadRef, set[str]] = {}
        self._workloads: dict[object, WorkloadRef] = {}

    def lose(self, nodes: Sequence[Node]) -> None:
        plane = self._cluster.plane
        for pod in (pod for node in nodes for pod in plane.pods_on(node.name)):
            if not (pod.terminating or is_daemon_or_static(pod)):
                self._lost.setdefault(self._workload_of(pod), []).append(pod)
        self._cluster.lose(nodes)
        for workload, pods in self._lost.items():
            alike = {tuple(pod.metadata.labels.items()): pod for pod in pods if is_ready(pod)}
            self._unmet[workload] = {key for pod in alike.values() for key in plane.api.budgets.unmet(pod)}
        if nodes:
            plane.api.disruption_watchers.append(self._disrupted)

    def read(self, pods: Iterable[PlannedPod] = ()) -> tuple[WorkloadLoss, ...]:
        """Return the losses, the worst first. The run's `pods` say why some do not come back."""
        if not self._lost:
            return ()
        reasons = {pod.workload: pod.message for pod in reversed(list(pods)) if not pod.node}
        self._check_applied_budgets()
        store, change = self._cluster.plane.store, Counter[WorkloadRef]()
        initial = store.initial.of(Pod)
        for key, now in store.changed[Pod].items():
            for pod, sign in ((initial.get(key), -1), (now, 1)):
                if isinstance(pod, Pod) and _is_serving(pod):
                    change[self._workload_of(pod)] += sign
        return worst_first(
            workload_loss(self._scenario, name, lost, change[name], self._unmet.get(name, ()), reasons.get(name))
            for name, lost in self._lost.items()
        )

    def _check_applied_budgets(self) -> None:
        """The manifests are applied after the loss, but their budgets are meant for it too."""
        store = self._cluster.plane.store
        applied = store.changed[PodDisruptionBudget]
        for budget in self._cluster.plane.api.budgets.records() if applied else ():
            if budget.key in applied and budget.spec.selector is not None:
                selected = store.initial.select(budget.namespace, budget.spec.selector)
                ready = {pod.key for pod in selected if _is_serving(pod)}
                hit = {name: count for name, pods in self._lost.items() if (count := sum(p.key in ready for p in pods))}
                for name in hit:
                    self._unmet[name].discard(budget.key)
                    if len(ready) - sum(hit.values()) < budget.status.desired_healthy:
                        self._unmet[name].add(budget.key)

    def _disrupted(self, pod: Pod, cause: Cause) -> None:
        """Count a victim of preemption, unless it is a placeholder, which is there to be preempted."""
        if cause is not Cause.PREEMPTION or pod.priority < 0 or is_daemon_or_static(pod):
            return
        plane, workload = self._cluster.plane, self._workload_of(pod)
        live = plane.store.initial.of(Pod).get(pod.key)
        if live and live.metadata.uid == pod.metadata.uid:
            self._lost.setdefault(workload, []).append(live)
            self._unmet.setdefault(workload, set()).update(plane.api.budgets.unmet(pod, fewer=is_ready(pod)))

    def _workload_of(self, pod: Pod) -> WorkloadRef:
        owner = pod.controller
        key = pod.metadata.namespace, owner if owner and owner.kind != "Node" else pod.metadata.name
        if key not in self._workloads:
            self._workloads[key] = self._scenario.workload_of(pod)
        return self._workloads[key]


def workload_loss(
    scenario: Scenario,
    workload: WorkloadRef,
    lost: Sequence[Pod],
    change: int,
    unmet: Iterable[str],
    reason: str | None = None,
) -> WorkloadLoss:
    """`change` is how many more Ready pods the workload has in the end than before, and `unmet` names budgets."""
    replicas, ready = _at_start(scenario, workload, lost)
    surviving = ready - sum(map(is_ready, lost))
    recovered = min(max(ready + change - surviving, 0), len(lost))
    budgets = tuple(sorted(unmet))
    if not surviving + recovered:
        harm = Harm.DOWN
    elif not surviving and workload.kind not in ("Job", "CronJob"):  # Nobody waits on a Job as on a service.
        harm = Harm.INTERRUPTED
    else:
        harm = Harm.BELOW_BUDGET if budgets else Harm.REDUCED if recovered < len(lost) else Harm.RECOVERS
    message = (reason or "its controller makes no replacement") if recovered < len(lost) else None
    return WorkloadLoss(workload, replicas, len(lost), surviving, recovered, harm, budgets, message)


def worst_first(losses: Iterable[WorkloadLoss]) -> tuple[WorkloadLoss, ...]:
    return tuple(sorted(losses, key=lambda loss: (loss.rank, loss.workload)))


def _at_start(scenario: Scenario, workload: WorkloadRef, lost: Sequence[Pod]) -> tuple[int, int]:
    """Return how many pods a workload had, and how many of them were Ready."""
    owners = scenario.owners_by_workload.get(workload)
    if not owners:
        return len(lost), sum(map(is_ready, lost))
    sets = [PodSet.at_start(scenario.cluster.state, owner) for owner in owners]
    return sum(len(pods.active) for pods in sets), sum(pods.ready for pods in sets)


def _is_serving(pod: Pod) -> bool:
    return not pod.terminating and is_ready(pod) and not pod.finished
