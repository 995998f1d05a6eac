"""Says why a node's room is needed though the sums allow its removal: the room that would be left is in small gaps."""

from functools import cache

import numpy as np

from berth.engine.arrays import Indices
from berth.model.quantity import format_amount
from berth.whatif.consolidation.proposals import Proposals, Step

_STEPS = {"cpu": 10, "memory": 2**20, "ephemeral-storage": 2**20}
"""An average is rounded up to a multiple of this."""


class Gaps:
    """The scheduler fills nodes evenly, so a pod that is larger than the average gap may find no node."""

    def __init__(self, proposals: Proposals, plan: Step) -> None:
        self._needs, self._demand = proposals.needs, proposals.needs.demand
        self._remaining = proposals.remaining(plan, 1)
        self._gone = [self._demand.row[name] for name in plan.remove]
        self._largest = cache(self._find_largest)

    def why_needed(self, node: str) -> str | None:
        """Name the resource and the nodes that would be tightest without this node, and the largest pod to move."""
        row = self._demand.row[node]
        spare, nodes = self._remaining.after(row)
        found = []
        for index in np.flatnonzero(self._remaining.lacking([row]) > 0).tolist():
            need = self._needs.all[index]
            if spare[index] < 0:
                return f"{need.reason(-spare[index])}, as long as spread or affinity keeps their pods in that zone"
            by_row, of_plan = self._largest(index)
            pod = max(by_row[row], of_plan, key=lambda pod: self._request(index, pod))
            gap, size = spare[index] / max(nodes[index], 1), self._request(index, pod)
            found.append((gap / size, gap, size, pod, index))
        if not found:
            return None
        _, gap, size, pod, index = min(found)
        resource, where = self._needs.all[index].resource, self._needs.all[index].where
        step = _STEPS.get(resource, 1)
        free, wanted = (format_amount(resource, int(amount)) for amount in (-(-gap // step) * step, size))
        return (
            f"its room is needed: {where} would average at most {free} {resource} free, "
            f"so pod {self._demand.pods[pod].key}, which requests {wanted}, may find no gap"
        )

    def _request(self, need: int, pod: int) -> float:
        demand = self._demand
        column = demand.resources.index(self._needs.all[need].resource)
        return float(demand.requests[demand.pod_classes[pod], column]) if pod >= 0 else 0

    def _find_largest(self, index: int) -> tuple[Indices, int]:
        """Return a need's largest pod on each node, and on all those that the plan removes. -1 stands for none."""
        demand, need = self._demand, self._needs.all[index]
        assert need.classes is not None
        pods = np.flatnonzero(need.classes[demand.pod_classes] & (demand.pod_rows >= 0))
        sizes = demand.requests[demand.pod_classes[pods], demand.resources.index(need.resource)]
        by_size = np.append(pods[sizes.argsort(kind="stable")], -1)
        ranks = np.full(len(demand.names), -1)
        np.maximum.at(ranks, demand.pod_rows[by_size[:-1]], np.arange(len(pods)))
        return by_size[ranks], int(by_size[ranks[self._gone].max(initial=-1)])
