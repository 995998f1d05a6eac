"""Estimates where pending pods would go if the groups grew, as Cluster Autoscaler's binpacking estimator does.

This module chooses the nodes to add or untaint. The simulator places the pods.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from msgspec.structs import replace

from berth.engine import Engine
from berth.engine.shape import Shape
from berth.model.devices import DeviceClass, ResourceClaim
from berth.model.node import Node, Toleration
from berth.model.pod import Pod, is_daemon_or_static
from berth.model.timestamps import age
from berth.model.volumes import CSINode
from berth.nodegroups.affinity_order import in_affinity_order
from berth.nodegroups.estimate import Estimate, Growth, NewNode, why_no_group
from berth.nodegroups.expansion import ExpansionOption, expansion_options, template_nodes, with_daemon_pods
from berth.nodegroups.gangs import Way, in_turn, lacks_other_resources, release_holds, ways_to_grow, why_no_growth
from berth.nodegroups.isolation import NO_ISOLATION, Isolation
from berth.nodegroups.membership import Membership
from berth.nodegroups.state import GroupState
from berth.nodegroups.taints import REMOVING_TAINT, TAINT, untainted
from berth.nodegroups.templates import after_startup
from berth.simulator import DaemonSets, NodeTemplate, Simulator
from berth.simulator.gangs import GangState
from berth.simulator.node_devices import node_devices
from berth.simulator.templates import owner_of

_TOLERATE_OUR_TAINTS = (Toleration(TAINT, "Exists"), Toleration(REMOVING_TAINT, "Exists"))


@contextmanager
def estimating(
    engine: Engine,
    group_states: Sequence[GroupState],
    daemon_sets: DaemonSets,
    now: float,
    isolation: Isolation = NO_ISOLATION,
) -> Iterator["BinpackingEstimator"]:
    """Yield an estimator. The nodes and pods that it adds stay in the engine until the block ends."""
    with engine.trial():
        yield BinpackingEstimator(engine, group_states, daemon_sets, now, isolation)


class BinpackingEstimator:
    """Places pending pods, and untaints or adds a node whenever a pod fits nowhere."""

    def __init__(
        self,
        engine: Engine,
        group_states: Sequence[GroupState],
        daemon_sets: DaemonSets,
        now: float,
        isolation: Isolation,
    ) -> None:
        self._isolation = isolation
        self._engine = engine
        self._states = group_states
        self._daemon_sets = daemon_sets
        self._now = now
        self._simulator = Simulator(engine)
        self._node_adder = Simulator(engine)
        self._membership = Membership([state.group for state in group_states])
        self._estimate = Estimate({state.group.name: Growth() for state in group_states})
        self._added_earlier = Counter(
            state.group.name for state in group_states for node in state.nodes if "/" in node.name
        )
        """By group, the nodes that an earlier scan of the same plan invented."""
        self._group_of = {node.name: state.group.name for state in group_states for node in state.nodes}
        self._added: dict[str, NewNode | None] = {}
        """The nodes that were added, by name. A node that was untainted has the value None."""
        self._options_for: dict[str, list[ExpansionOption]] = {}
        """For each pod, the expansion options whose node could take it."""
        self._skipped: set[str] = set()
        """The pods whose simulation failed or ran out of time. The estimate says nothing about them."""

    def place(self, pods: Iterable[Pod]) -> Estimate:
        """Try the pods on the existing nodes, then on tainted nodes, then on upcoming nodes, and then on new ones."""
        pods = list(pods)
        if not pods:
            return self._estimate
        self._update_nodes()
        # A new simulator does not try again the pods that an earlier call left over.
        self._simulator = Simulator(self._engine, guard=self._attempt)
        to_place = []
        for pod in pods:
            if self._engine.node(pod.status.nominated_node_name):  # It gets that node once its victims have gone.
                self._record(pod, pod.status.nominated_node_name)
            else:
                to_place.append(pod)
        left = self._not_skipped(self._simulator.schedule(to_place).unschedulable)
        for batch in in_turn(self._engine, self._simulator, left):
            left = self._grow_for_gang(batch) if isinstance(batch, GangState) else self._grow(batch, self._states)
            options = expansion_options(self._states, self._daemon_sets) if left else []
            if left := self._surely_unfit(left, options):
                self._explain(left, options)
        for pod, node in self._simulator.placed():
            self._record(pod, node)
        return self._estimate

    def _grow(self, pods: list[Pod], groups: Sequence[GroupState]) -> list[Pod]:
        """Untaint nodes, and add nodes to these groups. Return the pods that still have none."""
        left = self._use_tainted_nodes(sorted(pods, key=self._size_order))
        return self._use_new_nodes(left, expansion_options(groups, self._daemon_sets)) if left else left

    def _grow_for_gang(self, state: GangState) -> list[Pod]:
        """Grow for a gang's whole minimum in the cheapest way, or not at all. Return the extra members left over."""
        best, most = None, 0
        for way in () if state.obstacle else ways_to_grow(self._engine, state, self._states):
            if best and (way.is_fallback or not any(best[0])):
                break
            with self._trial():
                left = {pod.key for pod in self._try(way)}
                placed = sum(bool(self._simulator.node_of(pod)) for pod in way.members)
                is_short = lacks_other_resources(self._engine, state)
                cost = len(way.members) - placed, self._nodes_to_ask_for()
            most = max(most, placed)
            if placed >= state.missing and not is_short and left.isdisjoint(pod.key for pod in way.stand_ins):
                best = min(best, (cost, way), key=lambda pair: pair[0]) if best else (cost, way)
        if best:
            release_holds(self._engine, best[1])
            return self._try(best[1])
        unfit = self._not_skipped(list(state.waiting))
        if not state.obstacle and not all(group.templates or group.obstacle for group in self._states):
            unfit = [pod for pod in unfit if not self._awaits_template(pod)]
        reason = why_no_growth(state, most, self._states)
        self._estimate.unschedulable |= dict.fromkeys((pod.key for pod in unfit), reason)
        return []

    def _awaits_template(self, pod: Pod) -> bool:
        """Whether the pod's own group has no template. It must grow by a node before any pod can be tried on it."""
        own = self._membership.of(pod)
        return any(state.group.name in own and not (state.templates or state.obstacle) for state in self._states)

    def _try(self, way: Way) -> list[Pod]:
        left = self._simulator.schedule([*way.members, *way.stand_ins]).unschedulable
        return self._grow(self._not_skipped(left), way.groups)

    def _nodes_to_ask_for(self) -> int:
        return sum(max(len(self._estimate.growth[state.group.name].new) - state.upcoming, 0) for state in self._states)

    @contextmanager
    def _trial(self) -> Iterator[None]:
        """Undo the block's changes to the engine and to the estimate."""
        growth, added = self._estimate.growth, self._added
        self._added = dict(added)
        self._estimate.growth = {name: group_growth.copy() for name, group_growth in growth.items()}
        with self._simulator.trial():
            yield
        self._estimate.growth, self._added = growth, added

    def _attempt(self, pod: Pod, step: Callable[[], object]) -> bool:
        if pod.key in self._skipped or not self._isolation.attempt(pod, step):
            self._skipped.add(pod.key)
            return False
        return True

    def _not_skipped(self, pods: list[Pod]) -> list[Pod]:
        return [pod for pod in pods if pod.key not in self._skipped] if self._skipped else pods

    def _update_nodes(self) -> None:
        """Update the engine's nodes: add the taints that this scan writes, and treat starting nodes as ready."""
        for state in self._states:
            for node in state.nodes:
                if self._engine.node(node.name) is not node:
                    self._engine.upsert(node)
            for node in state.untainted:
                if state.templates and age(node, self._now) < state.group.max_node_provision_time:
                    self._finish_starting(node, state.template_like(node))

    def _finish_starting(self, node: Node, template: NodeTemplate) -> None:
        started = after_startup(node, template)
        if started != node:
            self._engine.upsert(started)
            present = {owner_of(pod) for pod in self._engine.pods_on(node.name) if is_daemon_or_static(pod)}
            expected = with_daemon_pods(template, self._daemon_sets).pods
            coming = tuple(pod for pod in expected if owner_of(pod) not in present)
            self._engine.load(NodeTemplate(template.node, coming).named(node.name).pods)
        csi_node = self._engine.get(CSINode, node.name)
        if template.attach_limits and not (csi_node and csi_node.spec.drivers):
            self._engine.load(template.named(node.name).csi_nodes())
        if template.devices and template.devices.slices:  # A node is Ready before its drivers have published.
            published = node_devices(self._engine.slices_on(node.name)).drivers
            self._engine.load(template.devices.without(published).objects_for(node.name))

    def _size_order(self, pod: Pod) -> tuple[int, ...]:
        """Sort by priority, and then large pods first, so that the small ones fill the gaps."""
        requests = self._engine.shape(pod).requests
        return -pod.priority, -requests.get("cpu", 0), -requests.get("memory", 0)

    def _schedule(self, pods: list[Pod], on_no_fit: Callable[[Pod], object]) -> list[Pod]:
        return self._not_skipped(self._simulator.schedule(pods, order=list, on_no_fit=on_no_fit).unschedulable)

    def _record(self, pod: Pod, node: str) -> None:
        self._estimate.nodes[pod.key] = node
        if group := self._group_of.get(node):
            self._estimate.groups[pod.key] = group
            self._estimate.growth[group].pods += node in self._added
        if new := self._added.get(node):
            new.pods.append(pod)

    def _use_tainted_nodes(self, pods: list[Pod]) -> list[Pod]:
        may_grow = (state for state in self._states if state.healthy and len(state.untainted) < state.max_nodes)
        nodes = [node for state in sorted(may_grow, key=lambda state: state.rank) for node in state.untaintable]
        if not (nodes and pods):
            return pods
        rank = {node.name: position for position, node in enumerate(nodes)}
        tainted = self._engine.node_set(rank)

        def untaint_for(pod: Pod) -> None:
            nonlocal tainted
            tolerant = replace(pod, spec=replace(pod.spec, tolerations=pod.spec.tolerations + _TOLERATE_OUR_TAINTS))
            for position in sorted(map(rank.__getitem__, self._engine.cycle(tolerant, among=tainted).feasible_nodes())):
                node = nodes[position]
                with self._simulator.trial() as trial:
                    self._simulator.add(untainted(untainted(node), REMOVING_TAINT))
                    if self._simulator.schedule_on(pod, node.name):
                        trial.commit()
                        tainted = tainted.without([node.name])
                        self._added[node.name] = None
                        self._estimate.growth[self._group_of[node.name]].to_untaint.append(node)
                        return

        return self._schedule(pods, untaint_for)

    def _use_new_nodes(self, pods: list[Pod], options: Sequence[ExpansionOption]) -> list[Pod]:
        pods = self._find_options(pods, options)
        if any(state.upcoming > state.overdue for state in self._states):
            pods = self._schedule(pods, partial(self._add_node_for, self._count_remaining(pods), upcoming_only=True))
        # A pod may fit a new node only after another pod has been placed. The queue does not retry it for that.
        while pods:
            before = len(pods)
            pods = self._schedule(pods, partial(self._add_node_for, self._count_remaining(pods), upcoming_only=False))
            if len(pods) == before:
                break
            pods = in_affinity_order(self._engine, pods, self._attempt)
        return pods

    def _find_options(self, pods: list[Pod], options: Sequence[ExpansionOption]) -> list[Pod]:
        """Record the options that could take each pod, and return the pods for which that could be worked out."""
        by_signature: dict[Hashable, list[ExpansionOption]] = {}
        with template_nodes(self._engine, options) as samples:

            def find(pod: Pod) -> None:
                signature = self._engine.signature(pod) or pod.key
                if signature not in by_signature:
                    by_signature[signature] = samples.options_for(pod)
                self._options_for[pod.key] = by_signature[signature]

            return [pod for pod in pods if self._attempt(pod, partial(find, pod))]

    def _surely_unfit(self, pods: list[Pod], options: Sequence[ExpansionOption]) -> list[Pod]:
        """Leave out the pods with resourceClaims that could fit a node whose devices are not known.

        Such a pod gets no node here, and counts only in its group's utilisation.
        """
        with_claims = [pod for pod in pods if pod.spec.resource_claims]
        if not with_claims:
            return pods
        sees_devices = any(self._engine.all(DeviceClass))
        unsure: set[str] = set()

        def check(pod: Pod) -> None:
            names = filter(None, (pod_claim.resource_claim_name for pod_claim in pod.spec.resource_claims))
            if sees_devices and not all(self._engine.get(ResourceClaim, f"{pod.namespace}/{name}") for name in names):
                return  # No node can run a pod whose claim does not exist.
            bare = replace(pod, spec=replace(pod.spec, resource_claims=()))
            if samples.options_for(bare) or (not sees_devices and self._engine.cycle(bare).fits):
                unsure.add(pod.key)

        with template_nodes(self._engine, [option for option in options if option.template.devices is None]) as samples:
            for pod in with_claims:
                self._attempt(pod, partial(check, pod))
        return self._not_skipped([pod for pod in pods if pod.key not in unsure])

    def _count_remaining(self, pods: Sequence[Pod]) -> dict[str, int]:
        """For each pod, count the pods of the same shape from that pod to the end of the list."""
        seen: Counter[Shape] = Counter()
        counts = {}
        for pod in reversed(pods):
            shape = self._engine.shape(pod)
            seen[shape] += 1
            counts[pod.key] = seen[shape]
        return counts

    def _add_node_for(self, remaining: dict[str, int], pod: Pod, *, upcoming_only: bool) -> None:
        for option in self._ranked(pod, remaining[pod.key]):
            growth, state = self._estimate.growth[option.name], option.group_state
            if len(growth.new) >= (state.upcoming - state.overdue if upcoming_only else state.max_new_nodes):
                continue
            if any(growth.capacity[key] + option.capacity.get(key, 0) > left for key, left in state.headroom.items()):
                continue
            name = f"{option.name}/new-{self._added_earlier[option.name] + len(growth.new) + 1}"
            with self._simulator.trial() as trial:
                # Another simulator adds the node, so that each node that is only tried does not wake every waiting pod.
                new = NewNode(self._node_adder.add_node(option.template, name))
                if self._simulator.schedule_on(pod, name):
                    trial.commit()
                    self._group_of[name], self._added[name] = option.name, new
                    growth.new.append(new)
                    growth.capacity.update(option.capacity)
                    return

    def _ranked(self, pod: Pod, count: int) -> Sequence[ExpansionOption]:
        """Return the pod's expansion options, starting with the best one for `count` such pods."""
        options = self._options_for[pod.key]
        if len(options) < 2:
            return options
        own, shape = self._membership.of(pod), self._engine.shape(pod)
        return sorted(
            options, key=lambda option: (option.group_state.rank, option.waste(shape, count), option.name not in own)
        )

    def _explain(self, pods: Sequence[Pod], options: Sequence[ExpansionOption]) -> None:
        """For each pod without a node, record which group it waits for, or why no group could take it."""
        estimate = self._estimate
        obstacles = {state.group.name: state.obstacle for state in self._states if state.obstacle}
        unknown = [state.group.name for state in self._states if not (state.templates or state.obstacle)]
        summaries: dict[Hashable, str] = {}

        def explain(pod: Pod) -> None:
            states = (option.group_state for option in self._options_for[pod.key])
            if full := [state for state in states if len(estimate.growth[state.group.name].new) >= state.max_new_nodes]:
                estimate.groups[pod.key] = name = min(full, key=lambda state: state.rank).group.name
                estimate.growth[name].blocked += 1
            elif own := [name for name in self._membership.of(pod) if name in unknown]:
                estimate.groups[pod.key] = own[0]
            else:
                signature = self._engine.signature(pod) or pod.key
                if signature not in summaries:
                    reasons = samples.reasons_against(pod) | dict.fromkeys(unknown, "no template is known")
                    summaries[signature] = why_no_group(reasons | obstacles)
                estimate.unschedulable[pod.key] = summaries[signature]

        with template_nodes(self._engine, options) as samples:
            for pod in pods:
                self._attempt(pod, partial(explain, pod))
