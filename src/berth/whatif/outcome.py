"""Reads the end state of a simulated change: where each pod is, and which steps are stuck."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from berth.base.text import counted, some
from berth.controlplane.apiserver import Cause
from berth.controlplane.changes import Stuck
from berth.controlplane.control_plane import Disruption
from berth.controlplane.state import owner_of
from berth.controlplane.workloads.base import Controller, Wait
from berth.engine import Decision, Failure, PodDevice
from berth.manifests.scenario import Scenario
from berth.model.pod import Pod, is_daemon_or_static
from berth.model.workloads import WorkloadRef
from berth.simulator.claims import free_devices
from berth.simulator.cluster import SimulatedCluster
from berth.simulator.gangs import PLUGIN

NEVER_CREATED = "it is never created"


@dataclass(frozen=True, slots=True)
class PlannedPod:
    """One pod of a plan, with its node or the reason why it has none."""

    namespace: str
    name: str
    workload: WorkloadRef
    node: str | None
    message: str | None = None
    """Why it has no node, or never runs."""
    victims: tuple[str, ...] = ()
    """The pods that it preempts, as `namespace/name`."""
    is_subject: bool = True
    """Whether it is one of the pods that were asked about. Only those decide whether the plan fits."""
    origin: str | None = None
    """The node that it was evicted or preempted from. A replacement has the name of the pod that it replaces."""
    budgets: tuple[str, ...] = ()
    """The PodDisruptionBudgets that keep it on a drained node."""
    devices: tuple[PodDevice, ...] = ()
    """The devices that it gets on its node."""

    @property
    def subject(self) -> bool:
        """The JSON's name for `is_subject`."""
        return self.is_subject

    @property
    def from_(self) -> str | None:
        """The JSON's name for `origin`. It ends in an underscore because `from` is a keyword."""
        return self.origin

    @property
    def blocked_by(self) -> tuple[str, ...]:
        """The JSON's name for `budgets`."""
        return self.budgets


@dataclass(frozen=True, slots=True)
class Rollout:
    """How the replacement of a Deployment's, a StatefulSet's or a DaemonSet's pods ends."""

    workload: WorkloadRef
    replicas: int
    max_surge: int
    max_unavailable: int
    updated: int
    """The new pods that become Ready."""
    old: int
    """The old pods that are left at the end."""
    message: str | None
    """What it waits for, if it is stuck."""
    advice: str | None = None
    """A change that would let it go on."""

    @property
    def finishes(self) -> bool:
        return self.message is None


class Outcome:
    """Collects what became of the pods and workloads of one run."""

    def __init__(self, scenario: Scenario, cluster: SimulatedCluster, is_subject: Callable[[Pod], bool]) -> None:
        self.pods: list[PlannedPod] = []
        self.rollouts: list[Rollout] = []
        self.stuck: dict[WorkloadRef, Stuck] = {refusal.object: refusal for refusal in scenario.refused}
        """The first stuck step of each object of the subject that has one."""
        self.samples: dict[WorkloadRef, Pod] = {}
        """One pod of each workload of the subject that needs a node."""
        self.failed: dict[WorkloadRef, Pod] = {}
        """The first pod of each workload of the subject that never runs."""
        self.unschedulable: list[Pod] = []
        """The pods of the subject that fit no node."""
        self.evicted: list[Disruption] = []
        """The pods that were evicted or preempted, whether or not they were replaced."""
        self._scenario = scenario
        self._cluster = cluster
        self._plane = cluster.plane
        self._is_subject = is_subject
        self._decisions: dict[str, Decision] = {}
        self._notes: dict[str, str] = {}

    def read_hook(self, name: WorkloadRef) -> bool:
        """Record a hook's pods before they complete. Return whether all of them run."""
        self._decisions = self._cluster.simulator.decisions()
        own = [decision for decision in self._decisions.values() if self._scenario.owns(name, decision.pod)]
        refused = [refusal for refusal in self._plane.refused_pods if WorkloadRef.of(refusal.pod) == name]
        waits = [
            controller.progress().wait for controller in self._plane.applied_controllers() if controller.name == name
        ]
        if refused or any(waits) or any(self._problem(decision) for decision in own):
            return False
        for decision in own:
            self._read_decision(decision)
        return True

    def read(self, drained: Sequence[str], lost: Sequence[str], notes: dict[str, str], nodes: dict[str, str]) -> None:
        """Read the end state. By pod, `notes` adds to an unschedulable pod's message, and `nodes` gives it a node."""
        plane = self._plane
        self._decisions, self._notes = self._cluster.simulator.decisions(), notes
        self.stuck |= {refusal.object: refusal for refusal in plane.refused_objects}
        for name in self._scenario.applied:
            if plane.api.is_terminating(name.namespace):
                problem = f"namespace {name.namespace} is being terminated, so everything in it is deleted"
                self.stuck.setdefault(name, Stuck(name, problem))
        for key, decision in self._decisions.items():
            if key in nodes and not decision.node:
                decision = Decision(decision.record, nodes[key])
            if (stored := plane.store.get(Pod, key)) and not stored.terminating:
                self._read_decision(decision)
        for refused in plane.refused_pods:
            self._add(refused.pod, None, refused.reason)
        listed = self._read_unreplaced()
        for controller in plane.applied_controllers():
            self._read_workload(controller, listed.get(controller.name, 0))
        self._read_drain(drained)
        for pod in (pod for node in lost for pod in plane.pods_on(node) if pod.key not in self._decisions):
            if not (pod.terminating or is_daemon_or_static(pod)):
                reason = "it tolerates an unreachable node for ever, so it stays down"
                self._add(pod, None, reason, Disruption(pod, Cause.TAINT))

    def _read_decision(self, decision: Decision) -> None:
        pod, problem = decision.pod, self._problem(decision)
        replaced = self._plane.replaces.get(pod.key)
        if replaced:
            self.evicted.append(replaced)
        victims = tuple(victim.key for victim in decision.victims) if decision.victims else ()
        devices = self._cluster.simulator.engine.devices_of(decision) if decision.claim_bindings and not problem else ()
        planned = self._add(pod, None if problem else decision.node, problem, replaced, victims, devices=devices)
        if decision.failure and planned.is_subject:
            self.unschedulable.append(pod)

    def failure_of(self, pod: Pod) -> Failure:
        """Return why one of the `unschedulable` pods has no node, with the message that the plan gives it."""
        decision = self._decisions[pod.key]
        assert decision.failure
        return dataclasses.replace(decision.failure, message=self._problem(decision) or "")

    def _problem(self, decision: Decision) -> str | None:
        if decision.failure:
            message, note = decision.failure.message, self._notes.get(decision.pod.key)
            if note and PLUGIN in decision.failure.plugins:
                return f"{message} {note[0].upper()}{note[1:]}."
            return "; ".join(filter(None, (message, note)))
        return self._plane.kubelets.why_blocked(decision.pod)

    def _read_unreplaced(self) -> dict[WorkloadRef, int]:
        """Add the evicted pods whose controller still wants them. Return how many there are, by controller."""
        listed: dict[WorkloadRef, int] = {}
        for owner, waiting in self._plane.unreplaced.items():
            disruptions = list(waiting.values())
            self.evicted += disruptions
            reason, count = "it has no controller to bring it back", len(disruptions)
            if owner and disruptions:
                controller = self._plane.controllers.controller_of(disruptions[0].pod)
                progress = controller.progress() if controller else None
                if not (controller and progress and progress.wait):
                    continue
                count = min(count, progress.missing - listed.get(controller.name, 0))
                listed[controller.name] = listed.get(controller.name, 0) + count
                reason = f"it is not replaced: {self._describe(progress.wait)}"
            for disruption in disruptions[:count]:
                if owner or disruption.cause is not Cause.PREEMPTION or self._is_subject(disruption.pod):
                    self._add(disruption.pod, None, reason, disruption)
        return listed

    def _read_workload(self, controller: Controller, listed: int) -> None:
        progress, name = controller.progress(), self._scenario.top_owner(controller.name)
        wait = progress.wait
        if wait:
            described = self._describe(wait)
            for refused in self._plane.not_created(controller, f"{NEVER_CREATED}: {described}")[listed:]:
                self._add(refused.pod, None, refused.reason)
            self.stuck[name] = Stuck(name, f"the rollout would get stuck: {described}" if progress.old else described)
        if progress.rolled:
            limits = progress.replicas, progress.max_surge, progress.max_unavailable
            message = self._describe(wait, advise=False) if wait else None
            if message is None and name in self.stuck:
                message = self.stuck[name].message
            advice = wait.advice if wait and self._advice_holds(controller, wait) else ""
            self.rollouts.append(Rollout(name, *limits, progress.updated, progress.old, message, advice or None))

    def _read_drain(self, nodes: Sequence[str]) -> None:
        held = set()
        for pod, refusal in self._cluster.drain.refused():
            held.add(pod.key)
            self._add(pod, None, refusal.reason, Disruption(pod, Cause.DRAIN), budgets=refusal.budgets)
        for node in nodes:
            left = [pod for pod in self._cluster.drain.remaining_on(node) if pod.key not in held]
            if stopping := [pod for pod in left if pod.terminating]:
                cause = f"pod {stopping[0].key}: {self._plane.kubelets.why_blocked(stopping[0])}"
                message = f"the drain never finishes, since it waits for {counted(len(stopping), 'pod')} to go; {cause}"
            elif left:
                names = some([pod.key for pod in left])
                message = f"the node is not emptied: {names} tolerates the cordon or names the node, and is put on it"
            else:
                continue
            self.stuck[WorkloadRef("Node", "", node)] = Stuck(WorkloadRef("Node", "", node), message)

    def _describe(self, wait: Wait, *, advise: bool = True) -> str:
        decision = wait.pod and self._decisions.get(wait.pod.key)
        text = self._plane.describe(wait, (self._problem(decision) or "") if decision and decision.failure else "")
        return f"{text.removesuffix('.')}. {wait.advice}" if advise and wait.advice and not wait.needs_proof else text

    def _advice_holds(self, controller: Controller, wait: Wait) -> bool:
        """Advice to delete old pods first holds only if the new pod would then fit."""
        decision = wait.pod and self._decisions.get(wait.pod.key)
        if not (wait.needs_proof and decision and decision.failure):
            return True
        engine, pod = self._cluster.simulator.engine, decision.pod
        with engine.trial():
            for other in controller.all_pods():
                if other.key not in self._decisions:
                    engine.remove(other)
                    free_devices(engine, other)
            return engine.cycle(pod).fits

    def _add(
        self,
        pod: Pod,
        node: str | None,
        message: str | None,
        disruption: Disruption | None = None,
        victims: tuple[str, ...] = (),
        budgets: tuple[str, ...] = (),
        devices: tuple[PodDevice, ...] = (),
    ) -> PlannedPod:
        workload = self._scenario.workload_of(pod)
        is_subject = bool(disruption and disruption.cause is not Cause.PREEMPTION) or self._is_subject(pod)
        name, origin = (disruption.pod.name, disruption.pod.spec.node_name) if disruption else (pod.name, None)
        planned = PlannedPod(
            pod.namespace, name, workload, node, message, victims, is_subject, origin, budgets, devices
        )
        self.pods.append(planned)
        if is_subject:
            self.samples.setdefault(workload, pod)
            if node is None and workload not in self.failed:
                self.failed[workload] = pod
                self.stuck.setdefault(workload, Stuck(workload, f"pod {name}: {message}"))
        return planned

    def evicted_owners(self) -> Iterator[tuple[WorkloadRef, Disruption]]:
        """Yield each direct owner of an evicted or preempted pod once, with the first such pod."""
        seen = set()
        for disruption in self.evicted:
            if (owner := owner_of(disruption.pod)) and owner not in seen:
                seen.add(owner)
                yield owner, disruption
