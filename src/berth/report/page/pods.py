"""Lists every pod for the web page: where it was, where it ends, and why."""

from collections.abc import Iterable, Iterator, Mapping, Set
from dataclasses import dataclass
from enum import StrEnum

from berth.base.text import some
from berth.manifests.scenario import Scenario
from berth.model.pod import Pod
from berth.model.workloads import WorkloadRef
from berth.whatif.explainer import ExplainedPod
from berth.whatif.outcome import PlannedPod
from berth.whatif.pending import is_starting
from berth.whatif.simulation import Simulation
from berth.whatif.usage import NodeUsage


class Status(StrEnum):
    """What becomes of a pod. The worst comes first."""

    BLOCKED = "eviction refused"
    STRANDED = "stranded"
    UNPLACED = "unplaced"
    PREEMPTED = "preempted"
    LOST = "lost"
    PREEMPTS = "fits by preempting"
    NEW_NODE = "fits a new node"
    MOVES = "moves"
    REPLACED = "replaced"
    PLACED = "placed"
    FITS = "fits"
    DELETED = "deleted"
    PENDING = "pending"
    STARTING = "starting"
    TERMINATING = "terminating"
    RUNNING = "running"


@dataclass(frozen=True, slots=True)
class PodRow:
    """One pod. A replacement has the name of the pod that it replaces."""

    name: str
    workload: WorkloadRef
    status: Status
    before: str | None
    """Its node before the change."""
    after: str | None
    note: str = ""
    pod: Pod | None = None
    """The pod itself, for its requests, if it is at hand."""


def pods_on(nodes: Mapping[str, NodeUsage]) -> dict[str, Pod]:
    """Return the pods of all the nodes, by key."""
    return {pod.key: pod for node in nodes.values() if node.contents for pod in node.contents.pods}


def unchanged_rows(scenario: Scenario, pods: Iterable[Pod]) -> Iterator[PodRow]:
    for pod in pods:
        node = pod.spec.node_name or None
        yield PodRow(pod.name, scenario.workload_of(pod), _own_status(pod), node, node, pod=pod)


def with_pending(simulation: Simulation, placed: Mapping[str, Pod]) -> dict[str, Pod]:
    """Return the placed pods and the live Pending ones that the manifests keep."""
    scenario = simulation.scenario
    pending = (pod for pod in scenario.cluster.state.unsettled_pods if pod.unplaced)
    return {pod.key: pod for pod in pending if not scenario.phases or simulation.desired.keeps(pod)} | dict(placed)


def explained_rows(scenario: Scenario, explained: Iterable[ExplainedPod], pods: Mapping[str, Pod]) -> Iterator[PodRow]:
    """Yield the explained pods, and then the rest of `pods`."""
    rest = dict(pods)
    for one in explained:
        pod = rest.pop(f"{one.namespace}/{one.name}", None)
        status, node, note = Status.UNPLACED, None, one.message
        if pod and pod.spec.node_name and one.node:
            status, node = _own_status(pod), one.node
        elif one.node:
            status, node = Status.FITS, one.node
        elif one.preemption:
            status, node, note = Status.PREEMPTS, one.preemption.node, _preempts(one.preemption.victims)
        elif one.new_node_from:
            status, note = Status.NEW_NODE, f"The node would be added to {one.new_node_from}."
        before = pod.spec.node_name or None if pod else None
        yield PodRow(one.name, one.workload, status, before, node, " ".join(filter(None, (note, *one.notes))), pod)
    yield from unchanged_rows(scenario, rest.values())


def changed_rows(
    scenario: Scenario,
    planned: Iterable[PlannedPod],
    before: Mapping[str, Pod],
    after: Mapping[str, Pod],
    lost: Set[str] = frozenset(),
) -> Iterator[PodRow]:
    """Yield every pod of a change once. `before` and `after` have the pods by key, and `lost` names nodes."""
    rest, preemptors = dict(before), {}
    arrivals: dict[tuple[WorkloadRef, str | None], list[Pod]] = {}
    for key, pod in after.items():
        if not _is_same(before.get(key), pod):
            arrivals.setdefault((scenario.workload_of(pod), pod.spec.node_name), []).append(pod)
    planned = list(planned)
    for one in planned:
        preemptors.update(dict.fromkeys(one.victims, f"Preempted by {one.namespace}/{one.name}."))
    for one in planned:
        key = f"{one.namespace}/{one.name}"
        old, arrived = rest.pop(key, None), arrivals.get((one.workload, one.node))
        origin = one.origin or (old.spec.node_name or None if old else None)
        note = " ".join(filter(None, (preemptors.get(key), _preempts(one.victims), one.message)))
        node = origin if one.budgets else one.node
        status = _planned_status(one, origin)
        yield PodRow(one.name, one.workload, status, origin, node, note, arrived.pop() if arrived else old)
    for key, pod in rest.items():
        node = pod.spec.node_name
        if node and (node in lost or not _is_same(pod, after.get(key))):
            status = Status.LOST if node in lost else Status.PREEMPTED if key in preemptors else Status.DELETED
            yield PodRow(pod.name, scenario.workload_of(pod), status, node, None, preemptors.get(key, ""), pod)
        elif key not in after or node:
            yield from unchanged_rows(scenario, [pod])
    for (workload, node), pods in arrivals.items():
        yield from (PodRow(pod.name, workload, Status.PLACED, None, node, pod=pod) for pod in pods)


def _is_same(old: Pod | None, new: Pod | None) -> bool:
    """Whether two pods with one name are the same pod, on the same node."""
    if old is None or new is None:
        return False
    return old is new or (old.metadata.uid, old.spec.node_name) == (new.metadata.uid, new.spec.node_name)


def _own_status(pod: Pod) -> Status:
    if not pod.spec.node_name:
        return Status.PENDING
    return Status.TERMINATING if pod.terminating else Status.STARTING if is_starting(pod) else Status.RUNNING


def _planned_status(pod: PlannedPod, origin: str | None) -> Status:
    if not pod.node:
        if not (origin or pod.is_subject):
            return Status.PENDING
        return Status.BLOCKED if pod.budgets else Status.STRANDED if origin else Status.UNPLACED
    return Status.PLACED if not origin else Status.REPLACED if origin == pod.node else Status.MOVES


def _preempts(victims: tuple[str, ...]) -> str:
    return f"It preempts {some(victims, 10)}." if victims else ""
