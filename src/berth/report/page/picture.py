"""Says, for the result of each what-if, which nodes and pods the web page shows."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from berth.base.text import counted, some
from berth.model.workloads import short_names
from berth.report.blocks import Line
from berth.report.losses import TONES, harm_in_words
from berth.report.page.pods import PodRow, changed_rows, explained_rows, pods_on, unchanged_rows, with_pending
from berth.whatif.audit import Audit
from berth.whatif.capacity import Capacity
from berth.whatif.consolidation.result import Consolidation
from berth.whatif.explain import Explanation
from berth.whatif.losses import Harm
from berth.whatif.outcome import PlannedPod
from berth.whatif.plan import Plan
from berth.whatif.resilience.result import Resilience
from berth.whatif.simulation import Simulation
from berth.whatif.usage import NodeUsage

DRAIN_BLOCKED = Line("drain blocked", "bad")
"""The state of a node that is taken out of service, but keeps some of its pods."""
_MOST_NODES_IN_ALL_ENDINGS = 200_000


@dataclass(frozen=True, slots=True)
class Ending:
    """The nodes at the end. `capacity` has one ending for each workload, and the other what-ifs have one in all."""

    nodes: Mapping[str, NodeUsage]
    workload: str = ""
    more: Mapping[str, int] = field(default_factory=dict)
    """How many more replicas of the `workload` each node takes."""


@dataclass(frozen=True)
class Picture:
    """The nodes and pods of one answer."""

    command: str
    before: Mapping[str, NodeUsage]
    pods: Iterable[PodRow]
    endings: Sequence[Ending] = ()
    """Empty if the what-if changes nothing."""
    emptied: Mapping[str, Line] = field(default_factory=dict)
    """For each node that the change takes out of service, how: `drained`, for example."""
    remarks: Mapping[str, Sequence[Line]] = field(default_factory=dict)
    """What the answer says of each node. The first line is short enough for a table."""
    caption: str = ""
    """What a reader must know to understand the nodes' figures."""


def picture_of(simulation: Simulation, result: object) -> Picture:
    """Return the picture of a what-if's result. The simulation must be `for_page`."""
    match result:
        case Plan():
            return _of_plan(simulation, result)
        case Explanation():
            return _of_explanation(simulation, result)
        case Capacity():
            return _of_capacity(simulation, result)
        case Consolidation():
            return _of_consolidation(simulation, result)
        case Resilience():
            return _of_resilience(simulation, result)
        case Audit():
            return Picture("arch audit", result.usage, _unchanged(simulation, result.usage))
    raise TypeError(f"there is no page for {type(result).__name__}")


def _of_plan(simulation: Simulation, plan: Plan) -> Picture:
    replaced = [name for step in plan.upgrade.steps for name in step.drained] if plan.upgrade else []
    blocked = [pod.origin for pod in plan.pods if pod.budgets and pod.origin]
    blocked += (stuck.object.name for stuck in plan.stuck if stuck.object.kind == "Node")
    emptied = {
        **dict.fromkeys((*plan.drained, *replaced), Line("drained", "warning")),
        **dict.fromkeys(blocked, DRAIN_BLOCKED),
        **dict.fromkeys(plan.lost, Line("lost", "bad")),
    }
    scenario = simulation.scenario
    before = pods_on(plan.before)
    planned = {f"{pod.namespace}/{pod.name}" for pod in plan.pods}
    before |= {pod.key: pod for pod in scenario.cluster.state.unsettled_pods if pod.unplaced and pod.key in planned}
    pods = changed_rows(scenario, plan.pods, before, pods_on(plan.after), set(plan.lost))
    return Picture("plan", plan.before, pods, [Ending(plan.after)], emptied)


def _of_explanation(simulation: Simulation, explanation: Explanation) -> Picture:
    simulation.show_desired_state()
    usage = simulation.usage()
    pods = {pod.key: pod for pod in simulation.unplaced} | pods_on(usage)
    caption = "Each pod is checked on its own, so these figures count no pod that is still to be placed."
    return Picture("explain", usage, explained_rows(simulation.scenario, explanation.pods, pods), caption=caption)


def _of_capacity(simulation: Simulation, capacity: Capacity) -> Picture:
    drawn = capacity.workloads[: max(_MOST_NODES_IN_ALL_ENDINGS // max(len(capacity.before), 1), 1)]
    endings = [Ending(headroom.after, str(headroom.workload), headroom.more_on) for headroom in drawn]
    caption = "The nodes once they hold all the replicas of this one workload that fit, and the other Pending pods."
    if rest := len(capacity.workloads) - len(drawn):
        caption += f" Not drawn, to keep the page small: {counted(rest, 'more workload')}. Name one to see it."
    return Picture("capacity", capacity.before, _unchanged(simulation, capacity.before), endings, caption=caption)


def _of_consolidation(simulation: Simulation, result: Consolidation) -> Picture:
    scenario, before, after = simulation.scenario, with_pending(simulation, pods_on(result.before)), result.after
    evicted = ((before[move.pod], move) for move in result.moves if move.pod in before)
    moved = [
        PlannedPod(pod.namespace, pod.name, scenario.workload_of(pod), move.to, origin=move.from_)
        for pod, move in evicted
    ]
    emptied = dict.fromkeys(result.remove, Line("can go", "good"))
    remarks = {kept.node: [Line(f"It stays: {kept.reason}")] for kept in result.kept}
    pods = changed_rows(scenario, moved, before, pods_on(after))
    return Picture("consolidate", result.before, pods, [Ending(after)], emptied, remarks)


def _of_resilience(simulation: Simulation, result: Resilience) -> Picture:
    remarks: dict[str, list[Line]] = {}
    for scenario in result.scenarios:
        if scenario.node and (harmed := scenario.harmed):
            worst = short_names([loss.workload for loss in harmed if loss.harm is scenario.harm])
            summary = f"If it is lost: {harm_in_words(harmed[0])} for {some(worst)}"
            remarks[scenario.node] = [Line(summary, TONES[scenario.harm])]
        elif scenario.node:
            remarks[scenario.node] = [Line("If it is lost: every workload recovers", TONES[Harm.RECOVERS])]
    for node in result.undrainable:
        lines = remarks.setdefault(node.node, [])
        position = 1 if lines and lines[0].tone == "bad" else 0
        reasons = (Line(f"{stuck.object}: {stuck.message}", indent=1) for stuck in node.stuck)
        lines[position:position] = [Line("It cannot be drained", "warning"), *reasons]
    pods, caption = _unchanged(simulation, result.usage), "The nodes before anything is lost."
    return Picture("resilience", result.usage, pods, remarks=remarks, caption=caption)


def _unchanged(simulation: Simulation, nodes: Mapping[str, NodeUsage]) -> Iterable[PodRow]:
    return unchanged_rows(simulation.scenario, with_pending(simulation, pods_on(nodes)).values())
