"""Carries out a change: the controllers, the scheduler and the kubelets take turns until nothing changes any more."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from berth.base.progress import Progress, no_progress
from berth.controlplane import state
from berth.controlplane.apiserver import Cause
from berth.controlplane.changes import Apply, Delete, Phase
from berth.controlplane.control_plane import ClusterModel, ControlPlane, in_order
from berth.controlplane.controllers import daemon_node
from berth.controlplane.pace import Pace
from berth.controlplane.state import ClusterState, Store
from berth.controlplane.workloads.base import chance
from berth.engine import Decision, Engine
from berth.model.meta import Object
from berth.model.node import CORDON, UNREACHABLE, Node, Taint, with_taints
from berth.model.pod import Pod, is_daemon
from berth.model.policy import PodDisruptionBudget
from berth.model.workloads import DaemonSet, Job, ReplicaSet, WorkloadRef, template_of
from berth.simulator import kubelet
from berth.simulator.drain import Drain
from berth.simulator.simulator import Simulator
from berth.simulator.templates import NodeTemplate, owner_of

MAX_ROUNDS = 2_000_000
"""A run stops after this many rounds. Replacing the most pods that a change may have, one at a time, takes fewer."""

_PODS_READ_PER_DECISION = 50
OUTAGE_TAINTS = tuple(Taint(UNREACHABLE, effect=effect) for effect in ("NoSchedule", "NoExecute"))


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    seed: int = 0
    """Any but 0 varies the choices that the controllers leave to chance. The engine has a seed of its own."""
    prepare: Callable[[list[Pod]], list[Pod]] = list
    """Changes pods just before they are queued, as `berth arch` does."""
    is_held: Callable[[Pod], bool] = lambda pod: False
    """Says which pods stay out of the queue until `release_held`."""
    scale_up: Callable[["SimulatedCluster"], bool] = lambda cluster: False
    """Is called when nothing more happens. It may add nodes, and returns whether it did."""
    max_rounds: int = MAX_ROUNDS
    progress: Progress = no_progress


class SimulatedCluster:
    """Joins the control plane model to an engine that holds the same cluster. Use it inside a trial.

    A round follows the real order of events. The controllers act within milliseconds, and then the scheduler. Only
    then do the kubelets start and stop pods, so a replacement is scheduled while the old pod is still terminating.
    """

    def __init__(self, engine: Engine, model: ClusterModel, options: RunOptions = RunOptions()) -> None:
        self.plane = ControlPlane(model, options.seed)
        self.simulator = Simulator(engine, preempt=True, progress=options.progress, on_placed=self._placed)
        self.drain = Drain(self.plane, options.seed)
        self.held: dict[str, Pod] = {}
        self.preemptions: list[Decision] = []
        self.cost = 0
        """How much work the run took, in units of one scheduled pod."""
        self.stopped = False
        """Whether the run reached its limit of rounds."""
        self._options = options
        self._holding = True
        self._rounds = 0
        self._out_of_service: dict[str, Callable[[Node], Node]] = {}
        unsettled = model.state.unsettled_pods
        self._new = {pod.key: pod for pod in unsettled if pod.unplaced}
        """The pods that have yet to be queued."""
        self._with_new_volumes: dict[str, Decision] = {}
        unseen = (pod for pod in unsettled if _awaits_admission(pod, self.plane.store))
        rejected = {pod.key: pod for pod in unseen if self._is_rejected(pod)}
        self._new |= rejected
        self.plane.api.unbound.update(rejected)
        self.plane.kubelets.resume(pod for pod in unsettled if pod.key not in rejected)
        self.plane.api.watchers.append(self._changed)

    def cordon(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            self._out_of_service[node.name] = _cordoned
            self.plane.api.put(_cordoned(node))

    def lose(self, nodes: Sequence[Node]) -> None:
        """Make nodes unreachable. Their Node objects stay, as in a real outage, so their zone counts for spread."""
        lost = list(map(unreachable, nodes))
        for node in lost:
            self._out_of_service[node.name] = unreachable
            self.plane.api.put(node)
        for node in lost:
            self.plane.kubelets.node_changed(node, self.plane.pods_on(node.name))

    def join(self, templates: Iterable[NodeTemplate]) -> None:
        """Add named nodes. The DaemonSets make their own pods; a template's stand in for those that were not read."""
        store, steps = self.plane.store, []
        for template in templates:
            for obj in template.objects():
                if isinstance(obj, Node):
                    steps.append(Apply(obj))
                elif not (isinstance(obj, Pod) and is_daemon(obj) and store.get(DaemonSet, owner_of(obj))):
                    self.plane.api.put(obj)
        if steps:
            self.send(Phase(tuple(steps)))

    def send(self, phase: Phase) -> None:
        """Send a phase's requests, the workloads last.

        Before those, a new node gets its DaemonSet pods, and the pods that an outage or a taint evicted are replaced.
        """
        first, rest = in_order(phase)
        self.plane.send(map(self._still_out_of_service, first))
        if added := {step.obj.name for step in first if isinstance(step, Apply) and isinstance(step.obj, Node)}:
            for pod in [pod for pod in self._new.values() if is_daemon(pod) and daemon_node(pod) in added]:
                if self.simulator.schedule_on(pod, daemon_node(pod)):
                    del self._new[pod.key]
        if rest and (added or self.plane.unreplaced):
            self.settle()
        if pace := self.plane.pace:  # One workload may be well under way before the controller of the next acts.
            for step in _in_any_order(rest, pace):
                self.plane.send([step])
                for _ in range(pace.below(3)):
                    self._run_until_settled()
        else:
            self.plane.send(rest)
        # A node may have gone down just before the cluster was read, so that its pods have yet to be evicted.
        pods = [pod for controller in self.plane.applied_controllers() for pod in controller.all_pods()]
        for pod in pods:
            self.plane.kubelets.evict_by_taint(pod)
        self.cost += len(phase.steps) + len(pods) // _PODS_READ_PER_DECISION

    def empty(self, nodes: Sequence[str]) -> None:
        """Drain the nodes side by side, or with some seeds one after another, as a single `kubectl drain` does."""
        pace = self.plane.pace
        for batch in [[node] for node in pace.shuffled(nodes)] if pace and nodes else [nodes]:
            self.drain.start(batch)
            self.settle()
            if any(self.drain.refused()):
                return

    def finish_hooks(self, phase: Phase) -> None:
        """Let a hook's pods run to completion, which frees their capacity."""
        self.plane.send(Delete(step.obj) for step in phase.steps if isinstance(step.obj, Pod | Job))
        self.settle()

    def settle(self) -> None:
        """Take turns until nothing changes."""
        plane, version = self.plane, -1
        while version != plane.api.version or plane.is_busy or self._options.scale_up(self):
            self._rounds += 1
            if self._rounds > self._options.max_rounds:
                self.stopped = True
                return
            version = plane.api.version
            self._run_until_settled()

    def schedule(self, node_hints: Mapping[str, str] | None = None) -> None:
        """Queue the new pods, and let the scheduler place all that it can."""
        engine = self.simulator.engine
        for budget in self.plane.api.budgets.updated():  # Preemption prefers victims that their budget can spare.
            known = engine.get(PodDisruptionBudget, budget.key)
            if known is None or known.status.disruptions_allowed != budget.status.disruptions_allowed:
                engine.upsert(budget)
        pods, self._new = list(self._new.values()), {}
        if self._holding and (held := {pod.key: pod for pod in pods if self._options.is_held(pod)}):
            self.held |= held
            pods = [pod for pod in pods if pod.key not in held]
        if seed := self._options.seed:  # Controllers work side by side, so their pods arrive in any order.
            pods.sort(key=lambda pod: chance(seed, pod.key))
        self.cost += len(pods)
        self.simulator.schedule(self._options.prepare(pods), node_hints=node_hints)

    def settled_state(self) -> ClusterState:
        """Return the cluster as it now stands, for other runs on the same engine. This run must not go on."""
        for key in list(self._with_new_volumes):
            if pod := self.plane.store.get(Pod, key):
                self._bind_volumes(pod)
                self.simulator.add(pod)
        return self.plane.settled_state()

    def release_held(self) -> None:
        self._new, self.held, self._holding = self.held | self._new, {}, False

    def _run_until_settled(self) -> None:
        self.plane.controllers.sync()
        self.drain.evict()
        self.plane.controllers.sync()
        self.schedule()
        self.plane.step()

    def _is_rejected(self, pod: Pod) -> bool:
        """Whether a live pod's kubelet is about to reject it. If so, the pod is taken off its node."""
        engine = self.simulator.engine
        with engine.trial():
            engine.remove(pod)
            if kubelet.admit(engine, pod).node:
                return False
        engine.remove(pod)
        return True

    def _still_out_of_service(self, step: Apply | Delete) -> Apply | Delete:
        """A manifest that edits a cordoned or lost node does not bring it back."""
        if isinstance(step, Apply) and isinstance(step.obj, Node) and step.obj.name in self._out_of_service:
            return Apply(self._out_of_service[step.obj.name](step.obj))
        return step

    def _placed(self, decision: Decision) -> None:
        api = self.plane.api
        if decision.victims:
            self.preemptions.append(decision)
        for victim in decision.victims:
            if stored := api.store.get(Pod, victim.key):
                api.delete_pod(stored, Cause.PREEMPTION)
        if decision.node:
            if decision.bindings:
                self._with_new_volumes[decision.pod.key] = decision
            if decision.claim_bindings:
                allocations = (binding.allocation.devices for binding in decision.claim_bindings)
                self.plane.kubelets.give_devices(
                    decision.pod, (it for allocation in allocations for it in allocation.results)
                )
            self.plane.bind(decision.pod, decision.node)

    def _changed(self, old: Object | None, new: Object | None) -> None:
        """Show the engine a change to the store."""
        obj = new or old
        assert obj
        if not isinstance(obj, Pod):
            if new is None:
                self.simulator.remove(obj)
            elif not (isinstance(obj, ReplicaSet) and old):
                self.simulator.add(obj)
        elif new is None or obj.terminating:
            self._bind_volumes(obj)
            self._new.pop(obj.key, None)
            self.held.pop(obj.key, None)
            if new is None:
                self.simulator.remove(obj)
            else:
                self.simulator.add(obj)
        elif old is None and self.plane.api.is_bound(obj):
            self.simulator.add(obj)
        elif old is None:
            self._new[obj.key] = obj

    def _bind_volumes(self, pod: Pod) -> None:
        """Bind the claims that waited for a pod, as it goes. Until then the engine holds their volumes for it."""
        if (decision := self._with_new_volumes.pop(pod.key, None)) and decision.node:
            for claim, volume in decision.bindings:
                self.plane.api.bind_claim(claim, volume, decision.node)


def _awaits_admission(pod: Pod, store: Store) -> bool:
    """Whether a workload's template has named the pod's node, and that node's kubelet has yet to see the pod."""
    if not pod.spec.node_name or pod.terminating or pod.status.start_time or pod.status.conditions:
        return False
    owner = state.owner_of(pod)
    workload = store.workload(owner) if owner else None
    return workload is not None and template_of(workload).spec.node_name == pod.spec.node_name


def _in_any_order(steps: list[Apply | Delete], pace: Pace) -> list[Apply | Delete]:
    """Shuffle the requests, but keep those for one object in their order."""
    places = {WorkloadRef.of(step.obj): place for place, step in enumerate(pace.shuffled(steps))}
    return sorted(steps, key=lambda step: places[WorkloadRef.of(step.obj)])


def _cordoned(node: Node) -> Node:
    taints = (*(taint for taint in node.spec.taints if taint.key != CORDON.key), CORDON)
    return replace(node, spec=replace(node.spec, unschedulable=True, taints=taints))


def unreachable(node: Node) -> Node:
    return with_taints(node, node.spec.taints + OUTAGE_TAINTS)
