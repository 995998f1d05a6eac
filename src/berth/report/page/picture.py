"""The nodes and pods that the web page draws."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from berth.whatif.capacity import Capacity
from berth.whatif.consolidation.result import Consolidation
from berth.whatif.explain import Explanation
from berth.whatif.plan import Plan
from berth.whatif.resilience.result import Resilience
from berth.whatif.simulation import Simulation
from berth.whatif.usage import NodeUsage, node_usage


@dataclass(frozen=True)
class Picture:
    """The data from which the web page draws the nodes."""

    before: Mapping[str, NodeUsage]
    after: Mapping[str, NodeUsage]
    unavailable: Mapping[str, str] = field(default_factory=dict)
    """The word `drained` or `lost`, by node name."""
    pods: Sequence[tuple[str, str | None]] = ()
    """Pods to search for, each with its node."""


def picture_of(simulation: Simulation, result: object) -> Picture:
    """Return the picture for the result of any what-if."""
    match result:
        case Plan():
            replaced = [name for step in result.upgrade.steps for name in step.drained] if result.upgrade else []
            gone = dict.fromkeys((*result.drained, *replaced), "drained") | dict.fromkeys(result.lost, "lost")
            return Picture(
                result.before, result.after, gone, [(f"{p.namespace}/{p.name}", p.node) for p in result.pods]
            )
        case Capacity():
            return Picture(result.before, result.workloads[0].after)
        case Consolidation():
            moves = [(move.pod, move.to) for move in result.moves]
            return Picture(result.before, result.after, dict.fromkeys(result.remove, "drained"), moves)
    usage = result.usage if isinstance(result, Resilience) else node_usage(simulation.engine)
    pods = result.pods if isinstance(result, Explanation) else ()
    return Picture(usage, usage, pods=[(f"{pod.namespace}/{pod.name}", pod.node) for pod in pods])
