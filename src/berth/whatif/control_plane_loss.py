"""Says when an outage may stop the control plane, without which no pod is rescheduled."""

from collections.abc import Iterator, Mapping, Sequence

from berth.base.text import counted
from berth.model.diagnostics import Code, Diagnostic
from berth.model.node import CONTROL_PLANE_LABELS, Node
from berth.nodegroups.known_taints import is_not_ready

_ETCD = ("node-role.kubernetes.io/etcd",)
_API_SERVER = (*CONTROL_PLANE_LABELS, "node-role.kubernetes.io/controlplane")
"""The last is Rancher's spelling."""


def runs_control_plane(node: Node) -> bool:
    """Whether a node's labels say that it runs the API server or etcd."""
    return _has_role(node, (*_API_SERVER, *_ETCD))


def control_plane_lost(
    nodes: Sequence[Node], lost: Mapping[str, Node], outage: str, *, matters: bool
) -> Iterator[Diagnostic]:
    """`outage` names what is lost, and `matters` is whether the answer counts on a pod coming back.

    If no node is labelled for etcd, each control plane node is taken to be a member.
    """
    if not any(map(runs_control_plane, lost.values())):
        return
    servers = [node for node in nodes if _has_role(node, _API_SERVER)]
    members = [node for node in nodes if _has_role(node, _ETCD)] or servers
    left = {node.name for node in (*servers, *members) if node.name not in lost and not is_not_ready(node)}
    if servers and not any(node.name in left for node in servers):
        effect = "leaves no control plane node"
    elif 2 * (count := sum(node.name in left for node in members)) <= len(members):
        effect = f"may leave etcd with {count:,} of {counted(len(members), 'member')}, which is no quorum"
    else:
        return
    finding = Code.CONTROL_PLANE_LOST.finding(
        f"the loss of {outage} {effect}, and no pod is rescheduled until the control plane is back",
        supply="three control plane nodes that fail apart, or --accept if the control plane is restored first",
    )
    yield finding if matters else finding.as_note()


def _has_role(node: Node, labels: Sequence[str]) -> bool:
    return not node.metadata.labels.keys().isdisjoint(labels)
