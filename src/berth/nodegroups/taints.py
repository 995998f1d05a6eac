"""The taints and annotations that say what may happen to a node."""

import enum
import math
import re

from berth.base.errors import InputError
from berth.model.duration import seconds
from berth.model.node import Node, Taint, with_taints
from berth.model.pod import Pod
from berth.model.timestamps import time_or

TAINT = "atlassian.com/escalator"
"""Keeps new pods off a node while its jobs finish. The value is the time of tainting, in Unix seconds."""
FORCE_TAINT = "atlassian.com/escalator-force"
"""Users set this taint to have a node removed as soon as it is empty."""
REMOVING_TAINT = "kube-berth.io/removing"
"""Set just before the final check of a node's pods. It keeps new pods off, and shows that the removal has begun."""

_NO_DELETE = "atlassian.com/no-delete"
_SCALE_DOWN_DISABLED = "cluster-autoscaler.kubernetes.io/scale-down-disabled"
_SAFE_TO_EVICT = "cluster-autoscaler.kubernetes.io/safe-to-evict"
DO_NOT_DISRUPT = "karpenter.sh/do-not-disrupt"


class State(enum.Enum):
    """How a node counts in its group. Only untainted nodes count as capacity."""

    CORDONED = "cordoned"
    FORCE_TAINTED = "force-tainted"
    TAINTED = "tainted"
    UNTAINTED = "untainted"


def state_of(node: Node) -> State:
    if node.spec.unschedulable:
        return State.CORDONED
    if find_taint(node, FORCE_TAINT):
        return State.FORCE_TAINTED
    return State.TAINTED if find_taint(node, TAINT) else State.UNTAINTED


def find_taint(node: Node, key: str) -> Taint | None:
    for taint in node.spec.taints:
        if taint.key == key:
            return taint
    return None


def is_being_removed(node: Node) -> bool:
    """Whether the node's removal has begun."""
    return find_taint(node, REMOVING_TAINT) is not None


def tainted(node: Node, effect: str, now: float, key: str = TAINT) -> Node:
    """Return the node with the taint. If the node has it already, the earlier time is kept.

    The time is rounded up, so that no grace period is cut short.
    """
    if find_taint(node, key):
        return node
    return with_taints(node, (*node.spec.taints, Taint(key, str(math.ceil(now)), effect)))


def untainted(node: Node, key: str = TAINT) -> Node:
    return with_taints(node, (taint for taint in node.spec.taints if taint.key != key))


def tainted_at(node: Node) -> int | None:
    """Return when the node was tainted, or None if the taint's value is not a time."""
    taint = find_taint(node, TAINT)
    return int(taint.value) if taint and re.fullmatch("[0-9]{1,18}", taint.value) else None


def node_protection(node: Node) -> str | None:
    """Return the annotation that forbids removing the node, if any."""
    annotations = node.metadata.annotations
    if annotations.get(_NO_DELETE):
        return _NO_DELETE
    return next((key for key in (DO_NOT_DISRUPT, _SCALE_DOWN_DISABLED) if annotations.get(key) == "true"), None)


def may_be_protected(pod: Pod) -> bool:
    """Whether the pod has one of the annotations that `pod_protection` reads."""
    return _SAFE_TO_EVICT in pod.metadata.annotations or DO_NOT_DISRUPT in pod.metadata.annotations


def pod_protection(pod: Pod, now: float) -> str | None:
    """Return the annotation that forbids disrupting the pod, if any."""
    annotations = pod.metadata.annotations
    if annotations.get(_SAFE_TO_EVICT) in ("false", "on-completion"):
        return _SAFE_TO_EVICT
    return DO_NOT_DISRUPT if karpenter_protects(pod, now) else None


def karpenter_protects(pod: Pod, now: float) -> bool:
    """Whether the pod has Karpenter's annotation, as `true` or as a time from its start that has not passed."""
    value = pod.metadata.annotations.get(DO_NOT_DISRUPT)
    if value is None or value == "true":
        return value is not None
    try:
        period = seconds(value)
    except InputError:
        return False
    return now < time_or(pod.status.start_time, now) + period
