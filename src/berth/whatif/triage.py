"""Groups the pods that do not run by their cause, with what blocks the most pods first."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from berth.model.gangs import gang_of
from berth.model.meta import find_condition
from berth.model.pod import Pod
from berth.model.timestamps import time_or
from berth.model.workloads import WorkloadRef
from berth.whatif.causes import (
    OLD_POD_STAYS,
    advice_on_refusal,
    cause_in_message,
    cause_of_refusal,
    cause_on_nodes,
    is_on_a_lost_node,
)
from berth.whatif.denials import Denial
from berth.whatif.simulation import Simulation

if TYPE_CHECKING:
    from berth.whatif.explainer import ExplainedPod
    from berth.whatif.plan import Plan

_NODE_CHECKS = 20_000
"""After about this many, causes are read from kube-scheduler's message, which does not name a label or a taint."""
_FEWEST_CHECKED = 8
_LET_IT_GO = "once its machine is sure to be off, delete the Node; its volume must still allow another node"
_USUAL_START = ("ContainerCreating", "PodInitializing")


class Waiting(NamedTuple):
    """One pod that does not run."""

    workload: WorkloadRef
    cause: str
    fix: Callable[[], str | None]
    message: str | None = None
    seconds: int | None = None
    blocked: bool = True
    pods: int = 1
    """How many pods it stands for."""


@dataclass(frozen=True)
class Cause:
    """The pods that wait for one reason."""

    cause: str
    pods: int
    workloads: tuple[WorkloadRef, ...]
    """The one with the most such pods first."""
    waiting_seconds: int | None
    """How long the oldest has waited, if the cluster shows that."""
    blocked: bool
    """False if the pods are expected to start with no help, as after a preemption."""
    message: str | None
    """What kube-scheduler or the API server says of the first workload."""
    _fix: Callable[[], str | None] = field(repr=False, compare=False)

    @property
    def fix(self) -> str | None:
        """The best fix for a pod of the first workload. It is sought on first use."""
        return self._fix()


def by_cause(waiting: Iterable[Waiting]) -> tuple[Cause, ...]:
    groups: dict[tuple[str, bool], list[Waiting]] = {}
    for pod in waiting:
        groups.setdefault((pod.cause, pod.blocked), []).append(pod)
    causes = map(_cause, groups.values())
    return tuple(sorted(causes, key=lambda row: (not row.blocked, -row.pods, -(row.waiting_seconds or 0), row.cause)))


def _cause(alike: list[Waiting]) -> Cause:
    counts: Counter[WorkloadRef] = Counter()
    for pod in alike:
        counts[pod.workload] += pod.pods
    workloads = tuple(sorted(counts, key=lambda name: (-counts[name], name)))
    first = next(pod for pod in alike if pod.workload == workloads[0])
    longest = max((pod.seconds for pod in alike if pod.seconds is not None), default=None)
    return Cause(first.cause, counts.total(), workloads, longest, first.blocked, first.message, first.fix)


def unplaced_by_cause(plan: "Plan", shown: Callable[[WorkloadRef], bool]) -> tuple[Cause, ...]:
    """Group the pods of a plan's subject that end with no node. Only a few workloads have been explained."""
    explained = {pod.workload: pod for pod in plan.unplaced if not pod.fits}
    causes = {name: cause_on_nodes(pod.nodes) for name, pod in explained.items() if _fits_no_node(pod)}
    by_message = {explained[name].message: cause for name, cause in causes.items()}

    def waiting(workload: WorkloadRef, message: str) -> Waiting:
        cause = cause_in_message(message, workload.namespace)
        if cause_of_refusal(message, workload.namespace):
            return Waiting(workload, cause, lambda: advice_on_refusal(message, workload.namespace), message)
        if not message.startswith("0/"):
            advice = _LET_IT_GO if cause == OLD_POD_STAYS else message.partition(cause)[2].lstrip(".; ")
            return Waiting(workload, cause, lambda: advice or None, message)
        cause = causes.get(workload) or by_message.get(message) or cause
        pod = explained.get(workload)
        return Waiting(
            workload,
            cause,
            lambda: _best_fix(pod) if pod else "not sought; -l chooses the workloads to explain",
            message,
        )

    failed = Counter((pod.workload, pod.message or "") for pod in plan.pods if pod.is_subject and not pod.node)
    return by_cause(waiting(*key)._replace(pods=number) for key, number in failed.items() if shown(key[0]))


class Triager:
    """Finds the cause of each pod of `explain`. Ask about the largest workloads first."""

    def __init__(self, simulation: Simulation) -> None:
        self._simulation = simulation
        self._causes: dict[Hashable, str] = {}

    def refused(self, pod: Pod, reason: str, since: str | None) -> Waiting:
        cause = cause_of_refusal(reason, pod.namespace) or f"not created: {cause_in_message(reason, pod.namespace)}"
        workload = self._simulation.scenario.workload_of(pod)
        advice = _LET_IT_GO if is_on_a_lost_node(reason) else advice_on_refusal(reason, pod.namespace)
        if advice != reason and advice in reason:  # Only a webhook's or a policy's own words say what it wants.
            advice = f"meet its rule: {advice}"
        return Waiting(workload, cause, lambda: advice, reason, self._age(since))

    def not_created(self, denial: Denial) -> Waiting:
        cause, look = "not created, for no known reason", f"see `{denial.describe}`"
        workload = self._simulation.scenario.top_owner(denial.workload)
        return Waiting(workload, cause, lambda: look, None, self._age(denial.since), pods=denial.pods)

    def starting(self, pod: Pod) -> Waiting:
        """Return the cause of a pod that has a node, but is still Pending."""
        statuses = pod.status.init_container_statuses + pod.status.container_statuses
        states = [status.state.waiting for status in statuses if status.state.waiting]
        state = next((state for state in states if state.reason not in _USUAL_START), None)
        node = self._simulation.engine.node(pod.spec.node_name)
        if node is None or (node.status.conditions and not node.ready):
            return self._waiting(pod, "its node is gone or not Ready", f"repair or delete node {pod.spec.node_name}")
        look = f"see `kubectl describe pod -n {pod.namespace} {pod.name}`"
        if state:
            return self._waiting(pod, f"has a node, but {state.reason}", look)._replace(message=state.message or None)
        return self._waiting(pod, "has a node, and is starting", look, blocked=False)

    def unplaced(self, pod: Pod, explained: "ExplainedPod") -> Waiting | None:
        """Return None for a pod of the manifests that nothing keeps from starting."""
        if not explained.fits:
            waiting = self._waiting(pod, self._why_no_node(pod, explained))
            return waiting._replace(fix=lambda: _best_fix(explained), message=explained.message)
        if gates := ", ".join(gate.name for gate in pod.spec.scheduling_gates):
            return self._waiting(pod, f"gated by {gates}", "check the controller that removes the gate")
        if explained.new_node_from:
            return self._waiting(pod, f"waits for a new node from {explained.new_node_from}", blocked=False)
        if explained.preemption:
            return self._waiting(pod, "fits by preempting other pods", blocked=False)
        if pod.key in self._simulation.desired.created:
            return None
        scheduler = pod.spec.scheduler_name
        if pod.status.nominated_node_name or find_condition(pod.status.conditions, "PodScheduled"):
            return self._waiting(pod, f"fits now, and waits for {scheduler} to retry", blocked=False)
        return self._waiting(pod, f"fits, but {scheduler} has not taken it", f"check that {scheduler} is running")

    def _why_no_node(self, pod: Pod, explained: "ExplainedPod") -> str:
        if pod.spec.node_name or (gang_of(pod) and not (explained.message or "").startswith("0/")):
            return cause_in_message(explained.message or "", pod.namespace)
        spec, engine = pod.spec, self._simulation.engine
        # Looking at every node is slow, so pods share the result if they are meant for the same nodes and fail alike.
        key = (
            explained.message,
            repr((spec.node_selector, spec.tolerations, spec.affinity and spec.affinity.node_affinity)),
        )
        if key not in self._causes:
            if len(self._causes) >= max(_NODE_CHECKS // max(len(self._simulation.scenario.nodes), 1), _FEWEST_CHECKED):
                return cause_in_message(explained.message or "", pod.namespace)
            self._simulation.show_desired_state()
            verdicts = engine.cycle(pod).verdicts()
            is_held = any(verdict.feasible for verdict in verdicts)
            self._causes[key] = "its gang does not fit" if is_held else cause_on_nodes(verdicts)
        return self._causes[key]

    def _waiting(self, pod: Pod, cause: str, fix: str | None = None, *, blocked: bool = True) -> Waiting:
        since = None if pod.key in self._simulation.desired.created else pod.metadata.creation_timestamp
        return Waiting(self._simulation.scenario.workload_of(pod), cause, lambda: fix, None, self._age(since), blocked)

    def _age(self, since: str | None) -> int | None:
        now = self._simulation.scenario.time
        return max(int(now - time_or(since, now)), 0) if since else None


def _fits_no_node(pod: "ExplainedPod") -> bool:
    return not any(verdict.feasible for verdict in pod.nodes)


def _best_fix(pod: "ExplainedPod") -> str | None:
    """Where no fix was found, what lies behind the failure is the best lead."""
    return pod.fixes[0].description if pod.fixes else next(iter(pod.causes), None)
