"""Finds the smallest changes that would make a pod schedulable. Each one is tested in the engine first."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

from msgspec.structs import replace

from berth.advice.edits import Edit, FieldPath, edited, possible_edits
from berth.advice.safe_advice import is_in_service, may_move, may_tolerate
from berth.advice.surroundings import Surroundings
from berth.controlplane.admission import RefusedPod
from berth.controlplane.budgets import DisruptionController
from berth.controlplane.controllers import unused_name
from berth.controlplane.state import Store
from berth.engine import NodeVerdict
from berth.model.codec import to_document
from berth.model.labels import ARCH
from berth.model.node import CORDON, Node, untolerated
from berth.model.pod import Pod
from berth.simulator import Simulator

_MAX_FIXES = 5
_NODES_TO_TRY = 20
_MOVES_TO_TRY = 100
_MOVE_COST = 1.2
_NEW_NODE_COST = 1.4


class FieldEdit(NamedTuple):
    """A new value for one field of a pod's spec. None removes the field."""

    path: FieldPath
    value: Any


@dataclass(frozen=True, slots=True)
class Fix:
    """A set of changes that together make a pod schedulable."""

    description: str
    node: str
    """Where the pod would then fit."""
    cost: float
    edits: tuple[tuple[FieldPath, Any], ...] = ()
    """Paths in the pod's spec with their new values. None removes a field."""
    uncordon: str | None = None
    move: str | None = None
    """A pod to delete while its node is cordoned. Its replacement pod fits elsewhere."""
    add_node: Node | None = None

    @property
    def move_pod(self) -> str | None:
        """The JSON's name for `move`."""
        return self.move

    @property
    def edits_(self) -> tuple[FieldEdit, ...]:
        """`edits` as the JSON has them: each with a `path` and a `value`."""
        return tuple(FieldEdit(path, value) for path, value in self.edits)

    @property
    def add_node_(self) -> dict[str, Any] | None:
        """`add_node` as the JSON has it: a Node manifest."""
        return to_document(self.add_node) if self.add_node else None


def find_fixes(around: Surroundings, pod: Pod, verdicts: Sequence[NodeVerdict]) -> list[Fix]:
    """Return a few fixes for a pod that fits no node, the smallest first. None uses a drained or lost node."""
    usable = {node.name for node in around.engine.nodes() if node.name not in around.lost_nodes and _may_use(pod, node)}
    closest = _closest([verdict for verdict in verdicts if verdict.name in usable])
    found = [fix for verdict in closest if (fix := _edit_for(around, pod, verdict.name))]
    # Keep only the smallest fix of each kind. Lowering the same request further, for another node, adds nothing.
    smallest: dict[frozenset[object], Fix] = {}
    for fix in sorted(found, key=lambda fix: fix.cost):
        kind = frozenset[object]((path, str(value) if path[0] == "tolerations" else None) for path, value in fix.edits)
        if fix.uncordon:
            kind |= {"uncordon"}
        if not any(other <= kind for other in smallest):
            smallest[kind] = fix
    others = [*islice(_moves(around, pod, closest), 1), *islice(_additions(around, pod), 1)]
    return sorted([*list(smallest.values())[: _MAX_FIXES - len(others)], *others], key=lambda fix: fix.cost)


def _may_use(pod: Pod, node: Node) -> bool:
    if not node.spec.taints:
        return is_in_service(node)
    taints = (taint for taint in untolerated(node.spec.taints, pod.spec.tolerations) if taint.key != CORDON.key)
    return is_in_service(node) and all(may_tolerate(pod, node, taint) for taint in taints)


def _closest(verdicts: Sequence[NodeVerdict]) -> list[NodeVerdict]:
    """Return the nodes that come closest to fitting the pod.

    Nodes that fail the same rules form a group. The best node of each group comes first, then the second best of each,
    and so on.
    """
    by_failed_rules: dict[frozenset[str], list[NodeVerdict]] = {}
    for verdict in sorted(verdicts, key=lambda verdict: verdict.distance):
        by_failed_rules.setdefault(frozenset(objection.finding.rule for objection in verdict.objections), []).append(
            verdict
        )
    ranked = [
        (rank, verdict) for group in by_failed_rules.values() for rank, verdict in enumerate(group[:_NODES_TO_TRY])
    ]
    return [verdict for _, verdict in sorted(ranked, key=lambda item: item[0])[:_NODES_TO_TRY]]


def _edit_for(around: Surroundings, pod: Pod, name: str) -> Fix | None:
    """Return the fewest edits that make the pod fit the named node, or None if no edits do."""
    engine = around.engine
    node = engine.node(name)
    assert node

    def fits(edits: list[Edit]) -> bool:
        return engine.cycle(edited(pod, edits), among=[name]).fits

    with engine.trial():
        cordoned = node.spec.unschedulable
        if cordoned:
            taints = tuple(taint for taint in node.spec.taints if taint.key != CORDON.key)
            node = replace(node, spec=replace(node.spec, unschedulable=False, taints=taints))
            engine.upsert(node)
        edits = possible_edits(around, pod, node)
        if not fits(edits):
            return None
        for edit in list(edits):
            others = [other for other in edits if other is not edit]
            edits = next(filter(fits, (others, *([*others, smaller] for smaller in edit.smaller))), edits)
    if _is_ruled_out(around, pod, edits):
        return None
    steps = [edit.text for edit in edits]
    if cordoned:
        steps.insert(0, f"uncordon {name}")
    values = tuple(value for edit in edits for value in edit.values)
    cost = sum(edit.cost for edit in edits) + cordoned
    return Fix(", and ".join(steps), name, cost, values, uncordon=name if cordoned else None)


def _is_ruled_out(around: Surroundings, pod: Pod, edits: list[Edit]) -> bool:
    """Whether the edits allow an architecture that the images don't support, or would violate a LimitRange."""
    if pod.key in around.limited_by_images and any(ARCH in edit.text for edit in edits):
        return True
    admit = around.admission.admit
    return isinstance(admit(edited(pod, edits)), RefusedPod) and not isinstance(admit(pod), RefusedPod)


def _moves(around: Surroundings, pod: Pod, closest: list[NodeVerdict]) -> Iterator[Fix]:
    """Yield the fixes that free capacity by moving one other pod to another node."""
    engine = around.engine
    for other in islice(_movable(around, closest), _MOVES_TO_TRY):
        simulator = Simulator(engine, among=engine.node_set().without([other.spec.node_name]))
        with simulator.trial():
            replacements = simulator.evict([other])
            if not engine.cycle(pod).fits:
                continue
            # The replacement is scheduled while the old pod is still terminating, and the pending pod only after.
            terminating = replace(other.metadata, name=f"{other.name}/terminating", deletion_timestamp="")
            simulator.add(replace(other, metadata=terminating))
            destination = simulator.schedule(replacements).nodes.get(other.key)
            simulator.remove(Pod(terminating))
            node = engine.decide(pod, preempt=False).node
        if destination and node:
            verb = "evicting" if engine.budgets_for(other) else "deleting"  # Only an eviction asks the budget.
            text = f"move pod {other.key} to {destination}, by {verb} it while {other.spec.node_name} is cordoned"
            yield Fix(text, node, _MOVE_COST, move=other.key)


def _movable(around: Surroundings, closest: list[NodeVerdict]) -> Iterator[Pod]:
    """Yield pods that could move: first those that a filter named, then the smallest on the closest nodes."""
    engine = around.engine
    disruptions = DisruptionController(Store(around.state))

    def size(pod: Pod) -> tuple[int, str]:
        return engine.shape(pod).footprint.get("cpu", 0), pod.key

    named = (objection.finding.culprit for verdict in closest for objection in verdict.objections)
    nearby = (pod.key for verdict in closest for pod in sorted(engine.pods_on(verdict.name), key=size))
    for other in filter(None, map(engine.pod, dict.fromkeys((*named, *nearby)))):
        if around.may_name(other.namespace) and may_move(engine, disruptions, other, around.time):
            yield other


def _additions(around: Surroundings, pod: Pod) -> Iterator[Fix]:
    """Yield the fixes that add one node."""
    engine, simulator = around.engine, Simulator(around.engine, around.daemon_sets, preempt=True)
    name = unused_name("a-new-node", lambda name: engine.node(name) or engine.pods_on(name))
    for text, template in around.new_nodes(pod):
        with simulator.trial():
            added = simulator.add_node(template, name)
            for daemon in added.oversized_pods():  # Those stay Pending, and leave the node to others.
                engine.remove(daemon)
            chosen = engine.decide(pod, preempt=False).node
        if chosen:
            yield Fix(text, chosen, _NEW_NODE_COST, add_node=added.node)
