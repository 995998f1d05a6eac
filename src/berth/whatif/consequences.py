"""The findings about how a change unfolds: preemptions, lost data, and what was assumed of evicted pods."""

from collections.abc import Iterator, Sequence

from berth.base.text import counted, some
from berth.controlplane.apiserver import Cause
from berth.controlplane.changes import Apply, Delete
from berth.controlplane.controllers import replacement_pod
from berth.controlplane.state import has_custom_owner
from berth.manifests.scenario import Scenario
from berth.model.diagnostics import Code, Diagnostic
from berth.model.gangs import gang_of
from berth.model.node import CORDON, Node, untolerated
from berth.model.pod import Pod
from berth.model.policy import PodDisruptionBudget
from berth.model.workloads import DaemonSet, WorkloadRef
from berth.simulator import Simulator
from berth.simulator.cluster import SimulatedCluster
from berth.whatif.gangs import about_search_limit
from berth.whatif.gaps import missing_for_evictions
from berth.whatif.idle_pods import may_not_start, misspelt_selectors
from berth.whatif.other_architecture import other_architecture
from berth.whatif.outcome import Outcome

_PASSING_FINALIZERS = ("batch.kubernetes.io/job-tracking", "kueue.x-k8s.io/managed", "foregroundDeletion")
"""Their controllers remove these as soon as the pod has stopped."""


def consequences(
    scenario: Scenario, cluster: SimulatedCluster, outcome: Outcome, lost: Sequence[Node]
) -> Iterator[Diagnostic]:
    yield from _preemptions(scenario, cluster, outcome)
    yield from _evictions(scenario, outcome)
    yield from _left_short(scenario, cluster, outcome)
    yield from _finalizers(scenario, cluster)
    yield from _daemon_devices(scenario, cluster, outcome)
    yield from _shared_disks(scenario, cluster, outcome)
    yield from _may_return(scenario, cluster, outcome)
    yield from may_not_start(scenario, outcome)
    yield from other_architecture(scenario, cluster.simulator.engine, outcome)
    yield from misspelt_selectors(scenario)
    yield from missing_for_evictions(scenario, outcome)
    for step in (step for phase in scenario.phases for step in phase.steps if isinstance(step, Apply)):
        name = WorkloadRef.of(step.obj)
        if _changes_budget(scenario, step) and (cause := cluster.plane.api.budgets.why_never(name.key)):
            problem = f"it can never allow an eviction, so it blocks every drain of its pods' nodes: {cause}"
            yield Code.BUDGET_ALLOWS_NOTHING.finding(problem, at=scenario.places.get(name, ""), about=name)
    if lost and (spreading := [pod for pod in outcome.unschedulable if pod.spec.topology_spread_constraints]):
        yield from _lost_domain(cluster, lost, spreading)
    members = filter(gang_of, outcome.unschedulable)
    yield from about_search_limit(scenario, ((pod, cluster.simulator.failure(pod)) for pod in members))
    if cluster.stopped:
        yield Code.STEP_LIMIT.finding("the simulation stopped at its limit of steps, before the cluster had settled")


def _changes_budget(scenario: Scenario, step: Apply) -> bool:
    live = scenario.cluster.state.of(PodDisruptionBudget).get(step.obj.key)
    return isinstance(step.obj, PodDisruptionBudget) and not (live and live.spec == step.obj.spec)


def _preemptions(scenario: Scenario, cluster: SimulatedCluster, outcome: Outcome) -> Iterator[Diagnostic]:
    victims: dict[WorkloadRef, list[Pod]] = {}
    for decision in cluster.preemptions:
        if (workload := scenario.workload_of(decision.pod)) in outcome.samples:
            victims.setdefault(workload, []).extend(decision.victims)
    harmed = set()
    for workload, pods in victims.items():
        at, real = scenario.places.get(workload, ""), [pod for pod in pods if pod.priority >= 0]
        harmed |= set(map(scenario.workload_of, real))
        if real:
            yield Code.PREEMPTS.saying(workload, f"fits only by preempting {some([pod.key for pod in real])}", at=at)
        else:
            problem = f"preempts placeholder pods of negative priority: {some([pod.key for pod in pods])}"
            yield Code.PREEMPTS_PLACEHOLDER.saying(workload, problem, at=at)
    short: dict[WorkloadRef, list[str]] = {}
    for pod in outcome.pods:
        if pod.origin and not pod.node and not pod.is_subject and pod.workload in harmed:
            short.setdefault(pod.workload, []).append(pod.message or "")
    for workload, messages in short.items():
        problem = f"is left {counted(len(messages), 'pod')} short by preemption: {messages[0]}"
        yield Code.WORKLOAD_LEFT_SHORT.saying(workload, problem)


def _left_short(scenario: Scenario, cluster: SimulatedCluster, outcome: Outcome) -> Iterator[Diagnostic]:
    """Find the other workloads that lack a pod because the change deletes it, or adds or edits a node."""
    plane, live = cluster.plane, scenario.cluster.state.of(Pod)
    short: dict[WorkloadRef, str] = {}
    steps = (step for phase in scenario.phases for step in phase.steps)
    deleted = [step.obj for step in steps if isinstance(step, Delete) and isinstance(step.obj, Pod)]
    for gone in deleted:
        if (controller := plane.controllers.controller_of(gone)) and (wait := controller.progress().wait):
            short[scenario.workload_of(gone)] = f"is left short when {gone.name} is deleted: {plane.describe(wait)}"
    replacing = set(map(scenario.workload_of, deleted))
    for pod in (pod for pod in outcome.pods if not (pod.is_subject or pod.node or pod.origin)):
        is_new_daemon = pod.workload.kind == "DaemonSet" and f"{pod.namespace}/{pod.name}" not in live
        if is_new_daemon or pod.workload in replacing:
            short[pod.workload] = f"needs a pod that cannot run: {pod.message}"
    for workload, problem in short.items():
        if workload not in outcome.stuck:
            yield Code.WORKLOAD_LEFT_SHORT.saying(workload, problem)


def lasting_finalizer(pod: Pod) -> str | None:
    """Return a finalizer of the pod that is not known to be removed when it stops."""
    return next((name for name in pod.metadata.finalizers if name not in _PASSING_FINALIZERS), None)


def _finalizers(scenario: Scenario, cluster: SimulatedCluster) -> Iterator[Diagnostic]:
    held: dict[WorkloadRef, str] = {}
    for pod in cluster.drain.with_finalizers:
        if name := lasting_finalizer(pod):
            problem = f"the drain waits until something removes the finalizer {name} from pod {pod.name}"
            held.setdefault(scenario.workload_of(pod), problem)
    return (Code.POD_FINALIZER.finding(problem, about=workload) for workload, problem in held.items())


def _daemon_devices(scenario: Scenario, cluster: SimulatedCluster, outcome: Outcome) -> Iterator[Diagnostic]:
    """A group's new node lacks the devices that running DaemonSet pods hold, but not those of the change's own."""
    applied = cluster.plane.applied.items()
    daemons = [name for name, obj in applied if isinstance(obj, DaemonSet) and obj.spec.template.spec.resource_claims]
    if not daemons:
        return
    known = {*scenario.cluster.state.of(Node), *(name.name for name in scenario.places if name.kind == "Node")}
    if on_new := next((pod for pod in outcome.pods if pod.is_subject and pod.devices and pod.node not in known), None):
        for name in daemons:
            problem = f"may take the devices of the new node {on_new.node}, which {on_new.workload} needs"
            yield Code.DEVICES_UNKNOWN.saying(name, problem, supply="--accept, if a new node has devices for both")


def _evictions(scenario: Scenario, outcome: Outcome) -> Iterator[Diagnostic]:
    for owner, disruption in outcome.evicted_owners():
        if disruption.cause is not Cause.PREEMPTION and has_custom_owner(disruption.pod):
            yield Code.UNKNOWN_OWNER.finding(
                f"Berth does not know whether this kind replaces an evicted pod, such as {disruption.pod.name}; "
                "it tried a copy of the pod",
                about=owner,
                supply="--accept, if its operator does replace evicted pods",
            )
    with_data: dict[WorkloadRef, list[str]] = {}
    for disruption in outcome.evicted:
        pod = disruption.pod
        if disruption.cause is Cause.DRAIN and any(volume.empty_dir is not None for volume in pod.spec.volumes):
            with_data.setdefault(scenario.workload_of(pod), []).append(pod.name)
    for workload, names in with_data.items():
        problem = f"the emptyDir data of {some(names)} would be lost, so kubectl drain needs --delete-emptydir-data"
        yield Code.EMPTYDIR_LOST.finding(problem, about=workload)


def _shared_disks(scenario: Scenario, cluster: SimulatedCluster, outcome: Outcome) -> Iterator[Diagnostic]:
    """kube-scheduler does not know where a disk is attached, so any change in its scores could part such pods."""
    engine, seen = cluster.simulator.engine, set(outcome.stuck)
    for key, claim in cluster.plane.kubelets.shared_disks.items():
        pod = cluster.plane.store.get(Pod, key)
        if pod is None or (workload := scenario.workload_of(pod)) in seen or workload not in outcome.samples:
            continue
        seen.add(workload)
        node, affinity = pod.spec.node_name, pod.spec.affinity
        if outcome.samples[workload].spec.node_name or (affinity and affinity.pod_affinity):
            continue
        if engine.cycle(
            replacement_pod(pod), among=[other_node.name for other_node in engine.nodes() if other_node.name != node]
        ).fits:
            yield Code.DEPENDS_ON_CHANCE.saying(
                workload,
                f"starts only if the scheduler happens to choose {node}, where the ReadWriteOnce claim {claim} is "
                "attached for another pod, and nothing makes it choose that node",
                at=scenario.places.get(workload, ""),
                supply="one replica with the Recreate strategy, or pod affinity that keeps the pods on one node",
            )


def _may_return(scenario: Scenario, cluster: SimulatedCluster, outcome: Outcome) -> Iterator[Diagnostic]:
    """A drained node scores best once it is empty, so a pod that tolerates its cordon may well be put on it again."""
    engine, seen = cluster.simulator.engine, set(outcome.stuck)
    for key, disruption in cluster.plane.replaces.items():
        pod = cluster.plane.store.get(Pod, key) if disruption.cause is Cause.DRAIN else None
        if pod is None or untolerated((CORDON,), pod.spec.tolerations, ("NoSchedule",)):
            continue
        node, workload = disruption.pod.spec.node_name, scenario.workload_of(pod)
        if (
            workload not in seen
            and pod.spec.node_name != node
            and engine.cycle(replacement_pod(pod), among=[node]).fits
        ):
            seen.add(workload)
            yield Code.DEPENDS_ON_CHANCE.saying(
                workload,
                f"tolerates the cordon, so the replacement of {disruption.pod.name} may be put on {node} again",
                supply=f"tolerations that do not cover {CORDON.key}",
            )


def _lost_domain(cluster: SimulatedCluster, lost: Sequence[Node], pods: list[Pod]) -> Iterator[Diagnostic]:
    simulator = Simulator(cluster.simulator.engine, preempt=True)
    with simulator.trial():
        for node in lost:
            simulator.remove(node)
        freed = len(simulator.schedule(pods).nodes)
    if freed:
        yield Code.LOST_DOMAIN_COUNTS.finding(
            f"{freed:,} of the unschedulable pods would fit once the lost Node objects are deleted: until then "
            "their domain still counts for topology spread, unless the constraint has nodeTaintsPolicy: Honor"
        )
