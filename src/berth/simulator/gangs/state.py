"""How far a gang has got: which members have a node, and how many more it needs."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

from berth.engine import Among, Engine, NodeSet
from berth.engine.arrays import Mask
from berth.model.gangs import Gang, GangRef, read_gang
from berth.model.pod import Pod

_SAMPLE = 64
"""How many placed members are read, so that each further member of a very large gang costs no more than the last."""


@dataclass(frozen=True, slots=True)
class GangState:
    gang: Gang
    waiting: Sequence[Pod]
    """The members to find nodes for."""
    placed: Sequence[Pod] = ()
    """The members that are bound or assumed, and are not being deleted. Of those beyond the minimum, only some."""
    succeeded: int = 0

    @property
    def missing(self) -> int:
        """How many more members must get a node before the gang has its minimum."""
        return max(self.gang.min_count - len(self.placed) - self.succeeded, 0)

    @property
    def is_partly_bound(self) -> bool:
        return bool(self.placed and self.missing and not self.gang.problem)

    @property
    def is_unconstrained(self) -> bool:
        """Whether the waiting members can be scheduled as if they were in no gang."""
        gang = self.gang
        if gang.problem or gang.required_topology or gang.preferred_topology:
            return False
        return not self.missing or (gang.min_count == 1 and not gang.min_resources)

    @property
    def obstacle(self) -> str:
        """Why the gang must wait, whatever is free."""
        if self.gang.problem or len(self.waiting) >= self.missing:
            return self.gang.problem
        present = len(self.waiting) + len(self.placed) + self.succeeded
        return f"it waits for more members: {present:,} of {self.gang.min_count:,} exist"

    def values_of(self, engine: Engine, key: str) -> list[str]:
        """Return a label's values on the placed members' nodes, the most used first."""
        nodes = filter(None, (engine.node(pod.spec.node_name) for pod in self.placed))
        values = Counter(node.metadata.labels[key] for node in nodes if key in node.metadata.labels)
        return sorted(values, key=lambda value: (-values[value], value))

    def nodes(self, engine: Engine, among: Among = None) -> Among:
        """Narrow some nodes to the required domain, if placed members have fixed it."""
        key, nodes = self.gang.required_topology, engine.cluster.nodes
        if not (key and (values := self.values_of(engine, key))):
            return among
        in_domain = nodes.label(key).is_in(values[:1])
        return NodeSet(engine.cluster, in_domain & mask_of(engine, among))

    def allows(self, engine: Engine, name: str) -> bool:
        """Whether the required topology lets a member go to this node."""
        key, node = self.gang.required_topology, engine.node(name)
        if not (key and node):
            return True
        labels = node.metadata.labels
        return key in labels and self.values_of(engine, key)[:1] in ([], [labels[key]])


def mask_of(engine: Engine, among: Among) -> Mask:
    nodes = engine.cluster.nodes
    if among is None:
        return nodes.alive
    return nodes.alive & (among.mask() if isinstance(among, NodeSet) else nodes.named(among))


def gang_state(engine: Engine, ref: GangRef, waiting: Sequence[Pod]) -> GangState:
    """Return the state of a gang that has these waiting members.

    A member that has succeeded counts toward the minimum, so that a Job can retry its last pod. It may be left from an
    earlier run of that name, so it counts only while others run, or for the pods of its own controller.
    """
    members = engine.placed_members(ref).values()
    placed = list(islice(members, _SAMPLE))
    group = engine.get(ref.kind, str(ref)) if ref.kind else None
    if group is None and ref.kind in engine.cluster.unseen_pod_groups:
        return GangState(Gang(ref), waiting, placed)
    gang = read_gang(ref, [*placed, *waiting], group)
    placed += islice(members, _SAMPLE, max(gang.min_count, _SAMPLE))
    succeeded = list(engine.cluster.succeeded_members.of(ref).values()) if len(placed) < gang.min_count else []
    if succeeded and not placed:
        owners = {pod.controller for pod in waiting} - {None}
        succeeded = [pod for pod in succeeded if pod.controller in owners]
    return GangState(gang, waiting, placed, len(succeeded))
