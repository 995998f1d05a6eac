"""Gangs in a what-if: the findings about them, and the verdict on one member for `explain`."""

import dataclasses
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from berth.controlplane.control_plane import ControlPlane
from berth.engine import Decision, Engine, Failure, Preemption
from berth.manifests.scenario import Scenario
from berth.model.diagnostics import Code, Diagnostic
from berth.model.gangs import GANG_SIZE, PREFERRED_TOPOLOGY, REQUIRED_TOPOLOGY, GangRef, PodGroup, by_gang, gang_of
from berth.model.pod import DEFAULT_SCHEDULER, Pod
from berth.model.workloads import StatefulSet, WorkloadRef
from berth.simulator import Simulator
from berth.simulator.gangs import PLUGIN, SEARCH_LIMIT, gang_state, refusal
from berth.simulator.gangs.min_resources import starting_gangs

_OWN_ANNOTATIONS = (GANG_SIZE, REQUIRED_TOPOLOGY, PREFERRED_TOPOLOGY)


def about_gangs(
    scenario: Scenario,
    engine: Engine,
    plane: ControlPlane,
    samples: Mapping[WorkloadRef, Pod],
    failed: Mapping[WorkloadRef, Pod],
) -> Iterator[Diagnostic]:
    for workload, pod in samples.items():
        if (ref := gang_of(pod)) and ref.kind is not PodGroup and pod.spec.scheduler_name == DEFAULT_SCHEDULER:
            problem = f"is judged as part of gang {ref}, which kube-scheduler on its own would place pod by pod"
            at = scenario.places.get(workload, "")
            yield Code.GANG_SCHEDULER.saying(workload, problem, at=at, supply="schedulerName: berth")
        if ref in starting_gangs(engine):
            problem = "has minResources for pods that do not exist yet; only their sum was checked, on any node"
            yield Code.GANG_LATER_PODS.saying(workload, problem, at=scenario.places.get(workload, ""))
        if ref is None and (stated := [key for key in _OWN_ANNOTATIONS if pod.metadata.annotations.get(key)]):
            problem = f"has the annotation {stated[0]} but names no gang, so it is planned pod by pod"
            yield Code.GANG_UNNAMED.saying(workload, problem, at=scenario.places.get(workload, ""))
    for workload, pod in failed.items():
        if (ref := gang_of(pod)) and ref.kind and not plane.store.get(ref.kind, str(ref)) and _may_exist(scenario, ref):
            command = f"kubectl get {ref.resource} -A -o json"
            problem = f"names the PodGroup {ref}, which the inputs lack; if the cluster has it, add `{command}`"
            yield Code.MISSING_KIND.saying(workload, problem, at=scenario.places.get(workload, ""), supply=command)


def about_search_limit(scenario: Scenario, failures: Iterable[tuple[Pod, Failure | None]]) -> Iterator[Diagnostic]:
    limited = {scenario.workload_of(pod): pod for pod, failure in failures if failure and failure.doubt == SEARCH_LIMIT}
    for workload, pod in limited.items():
        problem = f"is part of gang {gang_of(pod)}: {SEARCH_LIMIT}"
        yield Code.GANG_SEARCH_LIMIT.saying(workload, problem, at=scenario.places.get(workload, ""))


def never_complete(scenario: Scenario, engine: Engine, pod: Pod, unplaced: Iterable[Pod]) -> Failure | None:
    """Return a failure if a pod's gang never has its minimum of members at one time, whatever the nodes."""
    if (ref := gang_of(pod)) is None:
        return None
    members = [other for other in unplaced if gang_of(other) == ref and not other.spec.node_name]
    state, counts = gang_state(engine, ref, members), Counter(map(scenario.workload_of, members))
    in_order = [name for name, count in counts.items() if count > 1 and _is_ordered(scenario.workloads.get(name))]
    at_once = len(members) - sum(counts[name] - 1 for name in in_order)
    if at_once >= state.missing or state.gang.problem:
        return None
    message = f"gang {ref}: {dataclasses.replace(state, waiting=members[:at_once]).obstacle}."
    if in_order:
        message += f" {in_order[0]} creates one pod at a time, unless its podManagementPolicy is Parallel."
    return Failure(message, message, {}, frozenset((PLUGIN,)), resolvable=False)


def needs_others(engine: Engine, pod: Pod) -> bool:
    """Whether a node that fits a pod may not be enough for it, on account of its gang."""
    if (ref := gang_of(pod)) is None:
        return False
    state = gang_state(engine, ref, [pod])
    return bool(state.obstacle or state.gang.required_topology or (state.missing and state.gang.min_resources))


def _is_ordered(workload: object) -> bool:
    return isinstance(workload, StatefulSet) and workload.spec.pod_management_policy != "Parallel"


def _may_exist(scenario: Scenario, ref: GangRef) -> bool:
    if ref.kind in scenario.cluster.unknown_kinds or PodGroup.__name__ in scenario.unlisted or not scenario.is_whole:
        return True
    return ref.kind is PodGroup and not scenario.rules.features.pod_group_api


class GangVerdicts:
    """Decides each gang once, with all its pending members, so that `explain` can answer for each of them."""

    def __init__(self, scenario: Scenario, engine: Engine, unplaced: Iterable[Pod]) -> None:
        self._scenario, self._engine = scenario, engine
        self._members = by_gang(pod for pod in unplaced if not pod.spec.node_name)
        self._decisions: dict[str, Decision] = {}

    def members(self, pod: Pod) -> list[Pod]:
        """Return the pending pods that a pod is judged with, itself included."""
        members = self._members.get(ref, []) if (ref := gang_of(pod)) else []
        return members if any(member.key == pod.key for member in members) else [pod]

    def failures(self) -> Iterator[tuple[Pod, Failure | None]]:
        return ((decision.pod, decision.failure) for decision in self._decisions.values())

    def decide(self, pod: Pod) -> Decision | None:
        """Return None for a pod that is judged alone. A member that fits by preemption has its gang's victims."""
        if pod.key in self._decisions or (ref := gang_of(pod)) is None:
            return self._decisions.get(pod.key)
        members = self._members.get(ref, [])
        if all(member.key != pod.key for member in members) or gang_state(self._engine, ref, members).is_unconstrained:
            return None
        if failure := never_complete(self._scenario, self._engine, pod, members):
            self._decisions |= {member.key: refusal(self._engine, member, failure) for member in members}
            return self._decisions[pod.key]
        simulator = Simulator(self._engine, preempt=True)
        with simulator.trial():
            simulator.schedule(members)
            decisions = simulator.decisions()
        victims = tuple(victim for decision in decisions.values() for victim in decision.victims)
        for key, decision in decisions.items():
            if victims and decision.node:
                message = f"gang {ref}: it fits only by preempting other pods."
                chosen = Preemption(decision.node, victims)
                decision = Decision(decision.record, failure=Failure(message, message, {}, frozenset(), True, chosen))
            self._decisions[key] = decision
        return self._decisions[pod.key]
