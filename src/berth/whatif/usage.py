"""How full the nodes are."""

from dataclasses import dataclass

from berth.engine import Engine
from berth.model.labels import ARCH, BETA_ZONE, ZONE

SHOWN_RESOURCES = ("cpu", "memory", "pods")


@dataclass(frozen=True, slots=True)
class NodeUsage:
    name: str
    zone: str
    architecture: str
    allocatable: tuple[int, ...]
    """One entry for each of `SHOWN_RESOURCES`, in the scheduler's units."""
    requested: tuple[int, ...]

    @property
    def fullness(self) -> float:
        """The share in use of whichever resource is scarcest."""
        return max(
            (used / offered for used, offered in zip(self.requested, self.allocatable, strict=True) if offered),
            default=0,
        )


def node_usage(engine: Engine) -> dict[str, NodeUsage]:
    nodes = engine.cluster.nodes
    allocatable = list(zip(*(nodes.allocatable(name).tolist() for name in SHOWN_RESOURCES), strict=True))
    requested = list(zip(*(nodes.requested(name).tolist() for name in SHOWN_RESOURCES), strict=True))
    usage = {}
    for name, slot in sorted(nodes.slot_of.items()):
        labels = nodes[slot].metadata.labels
        zone = labels.get(ZONE, labels.get(BETA_ZONE, ""))
        usage[name] = NodeUsage(name, zone, labels.get(ARCH, ""), allocatable[slot], requested[slot])
    return usage
