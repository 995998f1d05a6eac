"""What other parts ask about a cluster's groups. The answers come from its engine alone, with no cloud."""

from collections.abc import Iterable, Sequence

from berth.engine import Engine
from berth.model.pod import Pod
from berth.nodegroups.fit import Fit, fitting
from berth.nodegroups.group import NodeGroup
from berth.nodegroups.standing import survey
from berth.nodegroups.templates import Daemons, Template


def fit_with_growth(
    engine: Engine, groups: Sequence[NodeGroup], pods: Iterable[Pod], daemons: Daemons, now: float
) -> Fit:
    """Return where unplaced pods would go if the groups grew, within their limits. The engine is left as it is."""
    with fitting(engine, survey(groups, engine.nodes(), engine.pods_on, now), daemons, now) as packer:
        return packer.place(pods)


def new_nodes(engine: Engine, group: NodeGroup, daemons: Daemons, now: float) -> list[Template]:
    """Return each kind of node that the group might add, the likeliest first; none if that is not known."""
    [standing] = survey([group], engine.nodes(), engine.pods_on, now)
    return [daemons.onto(template) for template in standing.templates]
