"""The record that `berth arch` leaves on a pod, which tells its node affinity from the author's."""

import msgspec
from msgspec.structs import replace

from berth.model.affinity import NodeAffinity, PreferredSchedulingTerm
from berth.model.meta import Model
from berth.model.pod import Pod
from berth.model.selectors import NodeSelector, NodeSelectorTerm, Requirement

ADDED_AFFINITY = "kube-berth.io/added-affinity"
"""The annotation that holds an `AddedAffinity` as JSON."""

RECORD_VERSION = 1


class AddedAffinity(Model, frozen=True):
    version: int
    requirement: Requirement | None = None
    terms: tuple[int, ...] = ()
    """The positions of the required terms that got `requirement`."""
    preferred: tuple[PreferredSchedulingTerm, ...] = ()

    def __str__(self) -> str:
        return msgspec.json.encode(self).decode()


def authored_node_affinity(pod: Pod) -> NodeAffinity | None:
    """Return the pod's node affinity less what `berth arch` added; None if that leaves nothing.

    Anybody can write the annotation, so one that is malformed or newer takes nothing away.
    """
    affinity = pod.spec.affinity.node_affinity if pod.spec.affinity else None
    added = _read(pod) if affinity else None
    if affinity is None or added is None:
        return affinity
    terms = []
    for position, term in enumerate(affinity.required.node_selector_terms if affinity.required else ()):
        if position in added.terms:
            term = replace(term, match_expressions=tuple(e for e in term.match_expressions if e != added.requirement))
            if term == NodeSelectorTerm():  # An author's empty term is never extended, so this one was Berth's.
                continue
        terms.append(term)
    preferred = tuple(term for term in affinity.preferred if term not in added.preferred)
    return NodeAffinity(NodeSelector(tuple(terms)) if terms else None, preferred) if terms or preferred else None


def _read(pod: Pod) -> AddedAffinity | None:
    try:
        added = msgspec.json.decode(pod.metadata.annotations[ADDED_AFFINITY], type=AddedAffinity)
    except (KeyError, RecursionError, msgspec.DecodeError):
        return None
    return added if added.version == RECORD_VERSION else None
