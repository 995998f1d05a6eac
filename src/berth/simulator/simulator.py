"""Schedules many pods in an engine, as kube-scheduler's queue would take them."""

import dataclasses
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from itertools import islice

from berth.base.progress import Progress, no_progress
from berth.controlplane.controllers import Replica
from berth.engine import Among, Decision, Engine, Failure, Trial
from berth.model.gangs import GangRef, by_gang, gang_of
from berth.model.meta import Object
from berth.model.pod import Pod, queue_order
from berth.simulator import kubelet
from berth.simulator.claims import create_ephemeral_claims, free_devices, give_up, renew_ephemeral_claims
from berth.simulator.counting import any_node_will_do
from berth.simulator.gangs import PLUGIN, GangState, decide_gang, gang_state, hold_min_resources, sparing_gangs
from berth.simulator.queue import SchedulingQueue
from berth.simulator.templates import DaemonSets, NodeTemplate

_PODS_PER_REPORT = 500
_MOST_BEYOND_CAPACITY = 10_000

Guard = Callable[[Pod, Callable[[], object]], bool]
"""Takes a pod and one attempt to schedule it. It makes the attempt, or returns False to drop the pod from the queue."""


@dataclass(frozen=True, slots=True)
class Placements:
    """What became of the pods of one call."""

    nodes: dict[str, str]
    """The node of each pod that got one, by `namespace/name`."""
    unschedulable: list[Pod]
    """The others, in the order in which they were first tried. `Simulator.failure` says why."""


class Simulator:
    """Changes the engine that it is given. Use `trial` to get the changes undone.

    A pod that fits nowhere stays queued, and is tried again after a change that could let it in: when the pod that it
    has affinity to is placed, for example. The queued members of a gang get their nodes together, or not at all.
    """

    def __init__(
        self,
        engine: Engine,
        daemon_sets: DaemonSets | None = None,
        *,
        preempt: bool = False,
        among: Among = None,
        progress: Progress = no_progress,
        guard: Guard | None = None,
        on_placed: Callable[[Decision], object] | None = None,
    ) -> None:
        """With `preempt`, a pod that fits nowhere evicts pods of lower priority. `among` limits the nodes to use.

        A pod that the `guard` drops is returned as unschedulable, but has no `failure`.
        `on_placed` hears of each decision that gives a pod a node or has victims. It may `remove` the victims; any
        that this simulator placed and that are still queued are scheduled again.
        """
        self._on_placed = on_placed
        self.engine = engine
        self._daemon_sets = daemon_sets or DaemonSets()
        self._preempt = preempt
        self._among = among
        self._progress = progress
        self._guard = guard
        self._queue = SchedulingQueue(engine)
        self._placed = 0
        self._split: set[GangRef] = set()

    def trial(self) -> AbstractContextManager[Trial]:
        """Undo the block's changes to the cluster and to the queue, unless it calls `commit` on the trial."""
        return self.engine.trial()

    def schedule(
        self,
        pods: Iterable[Pod] = (),
        *,
        node_hints: Mapping[str, str] | None = None,
        order: Callable[[Iterable[Pod]], list[Pod]] = queue_order,
        on_no_fit: Callable[[Pod], object] | None = None,
        count_only: bool = False,
    ) -> Placements:
        """Queue the pods, and run until every queued pod has a node or nothing more can be done for it.

        `node_hints` names a node for some queued pods, by key. They are tried there first, ahead of the other pods.
        A gang's members are not, and `on_no_fit` is not called for them until the gang has its minimum.
        `order` sorts pods of equal priority; the default is by age.
        `on_no_fit` is called for a pod that fits nowhere. It may add a node, and put the pod there with `schedule_on`.
        `count_only` says that it does not matter which nodes the pods get, so scoring is skipped where that is safe.
        """
        pods = order(pods)
        create_ephemeral_claims(self.engine, pods)
        for pod in pods:
            self._queue.add(pod)
        score = not (count_only and any_node_will_do(self.engine, pods))
        with self.engine.cluster.observed(self._queue.wake):
            for ref, members in by_gang(pods).items() if self._queue.members else ():
                if ref not in self._split and (state := self._state(ref)).is_partly_bound and state.waiting:
                    self._guarded(members[0], partial(self._place_gang, state, preempt=self._preempt))
            for key, hint in (node_hints or {}).items():
                if (hinted := self._queue.get(key)) and not self.node_of(hinted) and not self._gang_to_decide(hinted):
                    self.schedule_on(hinted, hint)
            self._run_queue(on_no_fit, score=score)
        nodes = {pod.key: node for pod in pods if (node := self.node_of(pod))}
        return Placements(nodes, [pod for pod in pods if pod.key not in nodes])

    def schedule_on(self, pod: Pod, node: str) -> bool:
        """Place a pod on this node if it fits there without preemption, and return whether it did.

        A gang's member keeps to the gang's required topology, but the caller must see to the other members.
        """
        if (ref := gang_of(pod)) and not gang_state(self.engine, ref, [pod]).allows(self.engine, node):
            return False
        decision = self.engine.place(pod, among=[node])
        if decision.node:
            self._record(pod, decision)
        return decision.node is not None

    def fill(self, replicas: Iterable[Replica]) -> tuple[int, Decision | None]:
        """Place replicas, which may be endless, until one does not fit. Return how many did, and that one's decision.

        They never preempt, and queued pods are not retried in between.
        """
        placed, replicas, among, is_first = 0, iter(replicas), self._among, True
        for replica in replicas:
            self.engine.load(replica.storage)
            if is_first and (ref := gang_of(replica.pod)):
                placed, failed = self._fill_minimum(ref, replica, replicas)
                if failed:
                    return placed, failed
                among, is_first = gang_state(self.engine, ref, [replica.pod]).nodes(self.engine, among), False
                if placed:
                    continue
            decision = self._place(replica.pod, among, preempt=False)
            if decision.failure:
                return placed, decision
            placed += 1
            if placed % _PODS_PER_REPORT == 0:
                self._progress("Adding replicas", placed, 0)
        return placed, None

    def add(self, *objects: Object) -> None:
        """Create or update objects. The pods that this wakes are tried by the next `schedule`."""
        with self.engine.cluster.observed(self._queue.wake):
            self.engine.load(objects)

    def add_node(self, template: NodeTemplate, name: str) -> NodeTemplate:
        """Add a node with its DaemonSet and static pods, and return them."""
        added = self._daemon_sets.onto(template).named(name)
        self.add(*added.objects())
        return added

    def remove(self, obj: Object) -> None:
        """Delete an object. The pods that this wakes are tried by the next `schedule`."""
        if isinstance(obj, Pod):
            self._queue.discard(obj.key)
        with self.engine.cluster.observed(self._queue.wake):
            self.engine.remove(obj)
            if isinstance(obj, Pod):
                free_devices(self.engine, obj)

    def withdraw(self, pod: Pod) -> None:
        """Take a pod out of the queue, and change nothing else."""
        self._queue.discard(pod.key)

    def split(self, gang: GangRef) -> None:
        """Schedule a gang's members one by one. The caller then sees to its minimum and its topology."""
        self._split.add(gang)

    def evict(self, pods: Sequence[Pod]) -> list[Pod]:
        """Delete pods, whatever their PodDisruptionBudgets say, and return their replacements, for `schedule`.

        A replacement has the name of the pod that it replaces.
        """
        for pod in pods:
            self.remove(pod)
        return [renew_ephemeral_claims(self.engine, pod) for pod in pods]

    def node_of(self, pod: Pod) -> str | None:
        """Return the node of the pod with this name, whoever placed it."""
        present = self.engine.pod(pod.key)
        return (present and present.spec.node_name) or None

    def failure(self, pod: Pod) -> Failure:
        """Return why an unschedulable pod has no node, in the cluster as it now stands."""
        last = self._queue.decision(pod.key)
        assert last and last.failure, f"{pod.key} is not unschedulable"
        if PLUGIN in last.failure.plugins:
            return last.failure
        # Later pods change the reasons without waking this one: they may take the cpu that it had not yet lacked.
        if pod.spec.node_name:
            current = kubelet.admit(self.engine, pod).failure
        else:
            current = self.engine.decide(pod, preempt=self._preempt, among=self._among).failure
        return current if current and not current.preemption else last.failure

    def placed(self) -> list[tuple[Pod, str]]:
        """Return the queued pods that have a node, with that node, in the order in which they got it."""
        return [(decision.pod, decision.node) for decision in self._queue.decisions() if decision.node]

    def unschedulable(self) -> list[Pod]:
        """Return the queued pods that have no node."""
        return [decision.pod for decision in self._queue.decisions() if decision.failure]

    def decisions(self) -> dict[str, Decision]:
        """Return the outcome of every pod that was queued, by key, in the order in which they were settled."""
        return {
            last.pod.key: dataclasses.replace(last, failure=self.failure(last.pod)) if last.failure else last
            for last in self._queue.decisions()
        }

    def _run_queue(self, on_no_fit: Callable[[Pod], object] | None, *, score: bool) -> None:
        failed: dict[Hashable, Hashable] = {}
        """By signature, the group of the pods that have failed. Until something wakes it, such pods would fail too."""

        def attempt(pod: Pod) -> None:
            if self._queue.members and (state := self._gang_to_decide(pod)):
                self._place_gang(state, preempt=self._preempt)
                return
            group = failed.get(self.engine.signature(pod)) if failed else None
            if group and (failure := self._queue.current_failure(group)):
                self._queue.record(pod, Decision(self.engine.cluster.shapes.record(pod), failure=failure), group)
                return
            if on_no_fit and self._place_or_grow(pod, on_no_fit):
                return
            decision = self._place(pod, self._among, preempt=self._preempt, score=score)
            group = signature = self.engine.signature(pod) if decision.failure else None
            # A new node may suit only some of the pods of a shape, so `on_no_fit` has to hear of them all.
            if decision.failure and decision.failure.holds_for_shape and not on_no_fit:
                group = decision.record.shape
            self._record(pod, decision, group)
            if signature:
                failed[signature] = group

        while pod := self._queue.pop():
            if self._guard is None:
                attempt(pod)
            else:
                self._guarded(pod, partial(attempt, pod))

    def _place_or_grow(self, pod: Pod, on_no_fit: Callable[[Pod], object]) -> bool:
        """Place the pod, or call `on_no_fit` if it fits nowhere. Return whether it then has a node.

        This skips two things that `Engine.decide` does. It keeps no results for like pods, because each new node would
        discard them. And it builds no failure message, because `on_no_fit` usually adds a node for the pod.
        """
        if pod.spec.node_name:
            return False
        cycle = self.engine.cycle(pod, among=self._among)
        if cycle.fits:
            self._record(pod, self.engine.carry_out(cycle.choose()))
        else:
            on_no_fit(pod)
        return self.node_of(pod) is not None

    def _guarded(self, pod: Pod, attempt: Callable[[], object]) -> None:
        if self._guard is None:
            attempt()
        elif not self._guard(pod, attempt):
            self._queue.discard(pod.key)

    def _state(self, ref: GangRef) -> GangState:
        return gang_state(self.engine, ref, self._queue.waiting(ref))

    def _gang_to_decide(self, pod: Pod) -> GangState | None:
        """Return the pod's gang, unless the pod is to be scheduled like any other."""
        ref = None if pod.spec.node_name else gang_of(pod)
        if ref is None or ref in self._split or (alone := gang_state(self.engine, ref, [pod])).is_unconstrained:
            return None
        return self._state(ref) if alone.missing else alone

    def _place_gang(self, state: GangState, *, preempt: bool, largest: bool = False) -> Failure | None:
        """Place the members that a gang needs, and queue the others again. If they do not fit, all wait together."""
        engine = self.engine
        outcome = decide_gang(engine, state, preempt=preempt, among=self._among, largest=largest)
        if not outcome.decisions:
            for pod in state.waiting:
                failed = Decision(engine.cluster.shapes.record(pod), failure=outcome.failure)
                self._queue.record(pod, failed, state.gang.ref if state.missing else None)
            return outcome.failure
        for victim in outcome.victims:
            engine.evict(victim)
            free_devices(engine, victim)
        for decision in outcome.decisions:
            engine.assume(decision)
        if state.missing and not state.placed:
            hold_min_resources(engine, state.gang)
        first, *rest = outcome.decisions
        for decision in (dataclasses.replace(first, victims=outcome.victims), *rest):
            self._record(decision.pod, decision)
        for pod in self._queue.waiting(state.gang.ref) if state.missing else ():
            self._queue.add(pod)
        return None

    def _fill_minimum(self, ref: GangRef, first: Replica, more: Iterator[Replica]) -> tuple[int, Decision | None]:
        """Place the replicas that a gang lacks, if any, with its queued members. Return as `fill` does."""
        others = self._queue.waiting(ref)
        state = gang_state(self.engine, ref, [*others, first.pod])
        if not (state.missing or state.gang.problem):
            return 0, None
        count = min(state.missing - len(state.waiting), self.engine.max_replicas(first.pod) + _MOST_BEYOND_CAPACITY)
        replicas = [first, *islice(more, max(count, 0))]
        for replica in replicas:
            self.engine.load(replica.storage)
            self._queue.add(replica.pod)
        failure = self._place_gang(self._state(ref), preempt=False, largest=True)
        if failure:
            return 0, Decision(self.engine.cluster.shapes.record(first.pod), failure=failure)
        return sum(bool(self.node_of(replica.pod)) for replica in replicas), None

    def _place(self, pod: Pod, among: Among, *, preempt: bool, score: bool = True) -> Decision:
        if pod.spec.node_name:
            decision = kubelet.admit(self.engine, pod)
            if decision.node:
                self.engine.assume(decision)
            return decision
        decision = self.engine.decide(pod, preempt=preempt, among=among, score=score)
        if decision.failure:
            decision = sparing_gangs(self.engine, decision, among)
        decision = self.engine.carry_out(decision, among)
        for victim in decision.victims:
            free_devices(self.engine, victim)
        if decision.failure and decision.failure.stale_claim:
            give_up(self.engine, decision.failure.stale_claim)
            return self._place(pod, among, preempt=preempt)
        return decision

    def _record(self, pod: Pod, decision: Decision, group: Hashable = None) -> None:
        self._queue.record(pod, decision, group)
        if self._on_placed and (decision.node or decision.victims):
            self._on_placed(decision)
        for victim in decision.victims:
            if queued := self._queue.get(victim.key):  # This simulator placed it, so it is scheduled again.
                self._queue.add(queued)
        if decision.node:
            self._placed += 1
            if self._placed % _PODS_PER_REPORT == 0:
                self._progress("Placing pods", min(self._placed, len(self._queue)), len(self._queue))
