"""The nodes that a what-if takes away, and the places where no new node can start."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from berth.model.labels import BETA_ZONE, HOSTNAME, ZONE
from berth.model.meta import Labels
from berth.model.node import UNREACHABLE, Node
from berth.model.selectors import Requirement, all_hold
from berth.nodegroups.state import GroupState
from berth.simulator import NodeTemplate

Selector = tuple[Requirement, ...]


@dataclass(frozen=True, slots=True)
class Outage:
    nodes: frozenset[str] = frozenset()
    """The drained and the lost nodes."""
    places: tuple[Selector, ...] = ()
    """A new node that matches one of these would be lost too."""

    @classmethod
    def of(
        cls, cluster: Iterable[Node], nodes: Iterable[str] = (), selectors: Iterable[Sequence[Requirement]] = ()
    ) -> "Outage":
        """`selectors` are those of `--lose`. A zone with several nodes, all unreachable, is lost too."""
        zones: dict[str, list[bool]] = {}
        for node in cluster:
            if zone := node.metadata.labels.get(ZONE):
                zones.setdefault(zone, []).append(any(taint.key == UNREACHABLE for taint in node.spec.taints))
        down = [(Requirement(ZONE, "In", (zone,)),) for zone, lost in zones.items() if len(lost) > 1 and all(lost)]
        return cls(frozenset(nodes), (*map(tuple, selectors), *down))

    def place_of(self, template: NodeTemplate) -> str | None:
        """Return the lost place that a new node would be in, as a selector, if there is one."""
        if not self.places:
            return None
        labels: Labels = template.named("new").node.metadata.labels
        if ZONE in labels:
            labels = {BETA_ZONE: labels[ZONE], **labels}
        lost = (place for place in self.places if all(need.key != HOSTNAME for need in place))
        return next((",".join(map(str, place)) for place in lost if all_hold(place, labels)), None)

    def missing_label(self, node: Node, others: Sequence[Node]) -> Requirement | None:
        """Return what a lost place asks of a label that a new node lacks, but will get as it starts.

        Every cloud sets the zone. Any other label counts if the `others` of the node's group have it.
        """
        labels = node.metadata.labels
        unknown = {key for other in others for key in other.metadata.labels} - labels.keys() - {ZONE, BETA_ZONE}
        if labels.keys().isdisjoint((ZONE, BETA_ZONE)):
            unknown |= {ZONE, BETA_ZONE}
        for place in self.places:
            open_needs = [need for need in place if need.key in unknown]
            if open_needs and all_hold([need for need in place if need.key not in unknown], labels):
                return open_needs[0]
        return None

    def narrow(self, state: GroupState) -> GroupState:
        """Return a group's state without the kinds of node that it cannot start."""
        places = [self.place_of(template) for template in state.templates]
        if not any(places):
            return state
        templates = tuple(template for template, place in zip(state.templates, places, strict=True) if not place)
        obstacle = "" if templates else f"its new nodes would have {places[0]}, which is lost"
        return replace(state, templates=templates, obstacle=obstacle)
