"""What a NodePool's disruption budgets let Karpenter do. See `GetAllowedDisruptionsByReason` in its nodepool.go."""

import re

from berth.controlplane.budgets import scaled
from berth.model.node_autoscalers import NodePool

EMPTY, UNDERUTILIZED, DRIFTED = "Empty", "Underutilized", "Drifted"

_NODES = re.compile("([0-9]{1,18})(%?)")


def allowed_at_once(pool: NodePool, reason: str, nodes: int, *, scheduled: bool = False) -> int:
    """Return how many of a pool's nodes Karpenter may disrupt together. Budgets with a schedule count if asked for."""
    allowed = nodes
    for budget in pool.spec.disruption.budgets:
        if (budget.reasons is None or reason in budget.reasons) and (scheduled or not budget.schedule):
            # Karpenter takes a budget that it cannot read to allow nothing.
            found = _NODES.fullmatch(str(budget.nodes))
            allowed = min(allowed, scaled(found[0] if found[2] else int(found[1]), nodes) if found else 0)
    return allowed
