"""The disruption controller and the Eviction API: what each PodDisruptionBudget allows as its pods come and go."""

import copy
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from msgspec.structs import replace

from berth.base.text import counted
from berth.controlplane.state import ClusterState, Store, has_custom_owner, owner_of
from berth.engine.matching import PodSelector, SelectorIndex
from berth.model.meta import Labels
from berth.model.pod import Pod, is_ready
from berth.model.policy import BudgetStatus, PodDisruptionBudget
from berth.model.selectors import parse_int64
from berth.model.workloads import Deployment, ReplicaSet, ReplicationController, StatefulSet, WorkloadRef

_NOT_SCALABLE = ("Job", "DaemonSet")
_KEPT_MATCHES = 4096
_COUNT = "give minAvailable as a whole number"


def scaled(value: int | str, total: int, *, round_up: bool = True) -> int:
    """Resolve an int-or-percent field, such as `maxUnavailable`, against `total`."""
    if isinstance(value, int):
        return value
    percent = parse_int64(value.removesuffix("%"))  # The API server accepts any number of digits.
    hundredths = (2**63 if percent is None else percent) * total
    return -(-hundredths // 100) if round_up else hundredths // 100


@dataclass(frozen=True, slots=True)
class RefusedEviction:
    budgets: tuple[str, ...]
    reason: str


class _Budget:
    """One PodDisruptionBudget, with counts of the pods that it selects."""

    def __init__(self, obj: PodDisruptionBudget, pods: list[Pod], store: Store) -> None:
        self.obj = obj
        self._store = store
        self._selected = 0
        self._healthy = 0
        self._owners: Counter[WorkloadRef | None] = Counter()
        self._withheld = 0
        """How many fewer disruptions the cluster's own status allowed than these counts do, for a cause not seen."""
        for pod in pods:
            self.count(pod, 1)
        if obj.status != BudgetStatus() or (obj.metadata.uid and any(map(has_custom_owner, pods))):
            self._withheld = max(self.status(at_start=True).disruptions_allowed - obj.status.disruptions_allowed, 0)

    @classmethod
    def at_start(cls, store: Store, key: str) -> "_Budget":
        """Return a budget of the initial state. Its pods are counted once for all runs."""
        state = store.initial
        obj = state.of(PodDisruptionBudget)[key]
        selector = obj.spec.selector
        assert selector is not None
        budget = copy.copy(
            state.cached(("budget", key), lambda: cls(obj, state.select(obj.namespace, selector), Store(state)))
        )
        budget._store, budget._owners = store, budget._owners.copy()
        return budget

    def count(self, pod: Pod, sign: int) -> None:
        self._selected += sign
        self._healthy += sign * (not pod.terminating and not pod.finished and is_ready(pod))
        owner = owner_of(pod)
        self._owners[owner] += sign
        if not self._owners[owner]:
            del self._owners[owner]

    def status(self, *, at_start: bool = False) -> BudgetStatus:
        """Follows `getExpectedPodCount` in upstream's pkg/controller/disruption/disruption.go."""
        spec = self.obj.spec
        if self._unscalable_owner():
            return BudgetStatus(0, self._healthy)
        if spec.max_unavailable is not None:
            expected = self._scale(at_start)
            desired = max(expected - scaled(spec.max_unavailable, expected), 0)
        elif spec.min_available is not None:
            expected = self._selected if isinstance(spec.min_available, int) else self._scale(at_start)
            desired = scaled(spec.min_available, expected)
        else:
            expected = desired = 0
        allowed = max(self._healthy - desired - self._withheld, 0) if expected else 0
        return BudgetStatus(allowed, self._healthy, desired, expected)

    def allows(self, pod: Pod) -> bool:
        status = self.status()
        if status.disruptions_allowed:
            return True
        always = self.obj.spec.unhealthy_pod_eviction_policy == "AlwaysAllow"
        return not is_ready(pod) and (always or status.current_healthy >= status.desired_healthy > 0)

    def why_never(self) -> str | None:
        """Say why the budget would allow nothing even if all its pods were Ready, with the cure."""
        spec, status = self.obj.spec, self.status()
        if owner := self._unscalable_owner():
            return f"{owner} cannot be scaled, so maxUnavailable or a percentage has no meaning for it; {_COUNT}"
        if spec.max_unavailable is None and spec.min_available is None:
            return "it has neither minAvailable nor maxUnavailable; set one"
        if self._selected and not status.expected_pods:
            return f"its pods have no controller, so maxUnavailable or a percentage has no meaning for them; {_COUNT}"
        if self._selected and status.desired_healthy >= status.expected_pods:
            cure = "raise maxUnavailable" if spec.min_available is None else "add a replica or lower minAvailable"
            return (
                f"it needs {counted(status.desired_healthy, 'Ready pod')} and there are {status.expected_pods}; {cure}"
            )
        return None

    def why_not(self, pod: Pod) -> str:
        status = self.status()
        if not is_ready(pod):
            ready = f"only {status.current_healthy} of its pods are" if status.current_healthy else "no pod under it is"
            return f"{ready} Ready; set unhealthyPodEvictionPolicy: AlwaysAllow to let unhealthy pods be evicted"
        if cause := self.why_never():
            return cause
        if status.current_healthy > status.desired_healthy:
            return "its status in the cluster allows no more; see `kubectl describe pdb`"
        needed = counted(status.desired_healthy, "Ready pod")
        return f"it needs {needed}, has {status.current_healthy}, and gets no more; make its other pods Ready first"

    def _unscalable_owner(self) -> WorkloadRef | None:
        spec = self.obj.spec
        if spec.max_unavailable is None and not isinstance(spec.min_available, str):
            return None
        return next((owner for owner in self._owners if owner and owner.kind in _NOT_SCALABLE), None)

    def _scale(self, at_start: bool) -> int:
        """Add up the `replicas` of the pods' workloads. One that is not known counts with the pods that it had."""
        store = Store(self._store.initial) if at_start else self._store
        scales = {}
        for name in filter(None, self._owners):
            workload = store.workload(name) or self._store.workload(name)
            if isinstance(workload, ReplicaSet) and (parent := owner_of(workload)) and store.workload(parent):
                name, workload = parent, store.workload(parent)
            if isinstance(workload, Deployment | ReplicaSet | ReplicationController | StatefulSet):
                scales[name] = 1 if workload.spec.replicas is None else workload.spec.replicas
            else:
                scales[name] = sum(not pod.terminating for pod in store.initial.pods_of(name))
        return sum(scales.values())


class DisruptionController:
    """A budget's pods are counted when one of them first changes, so untouched budgets cost nothing."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._selectors = store.initial.cached("budget selectors", lambda: _selectors_of(store.initial))
        self._shares_selectors = True
        self._budgets: dict[str, _Budget] = {}
        self._stale: dict[str, None] = {}
        self._matches: dict[tuple[str, int], tuple[Labels, tuple[str, ...]]] = {}
        """By a namespace and the `id` of some labels, which replicas share: those labels, and their budgets' keys."""

    def pod_changed(self, old: Pod | None, new: Pod | None) -> None:
        pod = old or new
        if pod is None or not len(self._selectors):
            return
        for budget in self._selecting(pod):
            if old:
                budget.count(old, -1)
            if new:
                budget.count(new, 1)
            self._stale[budget.obj.key] = None

    def budget_changed(self, old: PodDisruptionBudget | None, new: PodDisruptionBudget | None) -> None:
        self._matches.clear()
        if self._shares_selectors:
            self._selectors, self._shares_selectors = _selectors_of(self._store.initial), False
        if old and old.spec.selector is not None:
            self._selectors.remove(old.key)
            self._budgets.pop(old.key, None)
        if new and new.spec.selector is not None:
            _index(self._selectors, new)
            self._budgets[new.key] = _Budget(new, self._pods_under(new), self._store)
            if new.status == BudgetStatus():
                self._stale[new.key] = None

    def updated(self) -> Iterator[PodDisruptionBudget]:
        """Yield the budgets whose pods have changed since the last call, with their new status."""
        stale, self._stale = self._stale, {}
        for budget in filter(None, map(self._budgets.get, stale)):
            yield replace(budget.obj, status=budget.status())

    def records(self) -> Iterator[PodDisruptionBudget]:
        """Yield the budgets that have been counted, with their present status."""
        return (replace(budget.obj, status=budget.status()) for budget in self._budgets.values())

    def unmet(self, pod: Pod, *, fewer: int = 0) -> Iterator[str]:
        """Yield those of a pod's budgets that have too few Ready pods, or would have with some `fewer`."""
        for budget in self._selecting(pod):
            status = budget.status()
            if status.current_healthy - fewer < status.desired_healthy:
                yield budget.obj.key

    def unmet_without(self, pods: Iterable[Pod]) -> set[str]:
        """Return those of the pods' budgets that would have too few Ready pods if none of these were Ready."""
        fewer = Counter(budget for pod in pods if is_ready(pod) for budget in self._selecting(pod))
        statuses = ((budget.obj.key, budget.status(), count) for budget, count in fewer.items())
        return {key for key, status, count in statuses if status.current_healthy - count < status.desired_healthy}

    def allow_together(self, pods: Iterable[Pod]) -> bool:
        """Whether the API server would evict all these pods without waiting for any replacement."""
        wanted = Counter(tuple(self._selecting(pod)) for pod in pods)
        return all(
            len(budgets) == 1 and count <= budgets[0].status().disruptions_allowed
            for budgets, count in wanted.items()
            if budgets
        )

    def budgets_of(self, pod: Pod) -> tuple[str, ...]:
        namespace, labels = pod.metadata.namespace, pod.metadata.labels
        found = self._matches.get((namespace, id(labels)))
        if found is None:
            if len(self._matches) >= _KEPT_MATCHES:
                self._matches.clear()
            found = labels, tuple(sorted(self._selectors.matching(namespace, labels)))
            self._matches[namespace, id(labels)] = found
        return found[1]

    def refusal(self, pod: Pod) -> RefusedEviction | None:
        """Return why the API server would refuse to evict a pod, if it would."""
        if pod.status.phase == "Pending" or pod.terminating or not (budgets := list(self._selecting(pod))):
            return None
        names = tuple(budget.obj.key for budget in budgets)
        if len(budgets) > 1:
            return RefusedEviction(names, _several(names))
        if budgets[0].allows(pod):
            return None
        reason = f"PodDisruptionBudget {names[0]} allows no further disruption, so the drain waits for it"
        return RefusedEviction(names, f"{reason}: {budgets[0].why_not(pod)}")

    def why_never(self, key: str) -> str | None:
        """Say why a budget that the change applied can never allow an eviction, if that is so."""
        if (budget := self._budgets.get(key)) is None:
            return None
        shared = (names for pod in self._pods_under(budget.obj) if len(names := self.budgets_of(pod)) > 1)
        return budget.why_never() or next(map(_several, shared), None)

    def _pods_under(self, budget: PodDisruptionBudget) -> list[Pod]:
        namespace, selector, changed = budget.namespace, budget.spec.selector, self._store.changed[Pod]
        assert selector is not None
        untouched = [pod for pod in self._store.initial.select(namespace, selector) if pod.key not in changed]
        return untouched + [
            pod
            for pod in changed.values()
            if isinstance(pod, Pod) and pod.namespace == namespace and selector.matches(pod.metadata.labels)
        ]

    def _selecting(self, pod: Pod) -> Iterable[_Budget]:
        for key in self.budgets_of(pod):
            if key not in self._budgets:
                self._budgets[key] = _Budget.at_start(self._store, key)
            yield self._budgets[key]


def _selectors_of(state: ClusterState) -> SelectorIndex[str]:
    selectors: SelectorIndex[str] = SelectorIndex()
    for budget in state.of(PodDisruptionBudget).values():
        _index(selectors, budget)
    return selectors


def _index(selectors: SelectorIndex[str], budget: PodDisruptionBudget) -> None:
    if budget.spec.selector is not None:
        selectors.add(budget.key, PodSelector(frozenset([budget.namespace]), budget.spec.selector.requirements))


def _several(names: Iterable[str]) -> str:
    reason = f"the API server evicts no pod that has several PodDisruptionBudgets: {', '.join(names)}"
    return f"{reason}; narrow their selectors so that only one matches"
