"""Finds the local volumes that no pod uses, whose data would be lost with their node."""

from collections.abc import Iterable, Iterator

from berth.controlplane.state import ClusterState
from berth.model.labels import HOSTNAME
from berth.model.node import Node
from berth.model.volumes import PersistentVolume, PersistentVolumeClaim


def unused_local_claims(
    state: ClusterState, claims: Iterable[PersistentVolumeClaim], nodes: Iterable[Node]
) -> Iterator[tuple[str, str]]:
    """Yield a node's name and the key of a claim whose volume is only there, but which no pod uses.

    A StatefulSet that was scaled down leaves such claims. That of an ephemeral volume goes with its pod.
    """
    named = {text: node.name for node in nodes for text in (node.metadata.labels.get(HOSTNAME), node.name)}
    for claim in claims:
        volume = state.of(PersistentVolume).get(claim.spec.volume_name)
        required = volume.spec.node_affinity.required if volume else None
        is_ephemeral = any(owner.kind == "Pod" for owner in claim.metadata.owner_references)
        if required is None or claim.terminating or is_ephemeral:
            continue
        terms = required.node_selector_terms
        needs = (need for term in terms for need in (*term.match_expressions, *term.match_fields))
        values = (value for need in needs if need.operator == "In" for value in need.values)
        homes = {named[value] for value in values if value in named}
        if len(homes) == 1 and all(pod.finished for pod in state.pods_using(claim.key)):
            yield homes.pop(), claim.key
