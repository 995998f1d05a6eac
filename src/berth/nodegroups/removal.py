"""Whether a closed node may go. The same rule is applied to the cache, and then to a live read."""

import enum
from collections.abc import Iterable
from dataclasses import dataclass

from berth.model.node import Node
from berth.model.pod import Pod
from berth.nodegroups.group import NodeGroup
from berth.nodegroups.marks import State, node_protection, pod_protection, state_of, tainted_at, time_or
from berth.nodegroups.membership import goes_with_node


class Action(enum.Enum):
    WAIT = "wait"
    KEEP = "keep"
    """It is due, but something forbids it, which its owner should know."""
    EVICT = "evict"
    REMOVE = "remove"


@dataclass(frozen=True, slots=True)
class Verdict:
    action: Action
    reason: str = ""
    pods: tuple[Pod, ...] = ()
    """Those to evict, or those that the removal kills."""


def judge(node: Node, pods: Iterable[Pod], group: NodeGroup, now: float) -> Verdict:
    """Decide from the node's marks and all the pods that are bound to it."""
    state = state_of(node)
    if state not in (State.TAINTED, State.FORCE_TAINTED):
        return Verdict(Action.WAIT)
    working = tuple(pod for pod in pods if not pod.finished and not goes_with_node(pod))
    if state is State.FORCE_TAINTED:
        return Verdict(Action.WAIT) if working else Verdict(Action.REMOVE, "it is force-tainted and empty")

    since = tainted_at(node)
    if since is None:
        return Verdict(Action.KEEP, "the value of its taint is not a time")
    closed_for = now - since
    if closed_for <= (group.hard_delete_grace_period if working else group.soft_delete_grace_period):
        return Verdict(Action.WAIT)
    if annotation := node_protection(node):
        return Verdict(Action.KEEP, f"it has the annotation {annotation}")
    if not working:
        return Verdict(Action.REMOVE, "it is empty and past the soft grace period")
    return _past_hard_grace(working, group, now)


def _past_hard_grace(working: tuple[Pod, ...], group: NodeGroup, now: float) -> Verdict:
    # A deletion timestamp is the end of the pod's own grace. A dead kubelet never confirms that the pod has gone.
    alive = tuple(pod for pod in working if time_or(pod.metadata.deletion_timestamp, now) >= now)
    staying = tuple(pod for pod in alive if not pod.terminating)
    for pod in staying:
        if annotation := pod_protection(pod, now):
            return Verdict(Action.KEEP, f"pod {pod.key} has the annotation {annotation}")
    reason = "it is past the hard grace period"
    if alive and group.respect_disruption_budgets:
        return Verdict(Action.EVICT, reason, staying)
    return Verdict(Action.REMOVE, reason, staying)
