"""Gangs: pods that must be scheduled all together or not at all. This module reads how pods name and describe one."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from berth.base.errors import InputError
from berth.model.meta import Model, Object
from berth.model.pod import Pod
from berth.model.quantity import ResourceList, amounts

GANG = "kube-berth.io/gang"
GANG_SIZE = "kube-berth.io/gang-size"
REQUIRED_TOPOLOGY = "kube-berth.io/gang-required-topology"
PREFERRED_TOPOLOGY = "kube-berth.io/gang-preferred-topology"

COSCHEDULING_LABEL = "scheduling.x-k8s.io/pod-group"
VOLCANO_ANNOTATIONS = ("scheduling.k8s.io/group-name", "scheduling.volcano.sh/group-name")
ANNOTATIONS = (GANG_SIZE, REQUIRED_TOPOLOGY, PREFERRED_TOPOLOGY, *VOLCANO_ANNOTATIONS)

_LONGEST_NAME = 253
_SIZE = re.compile(r"0*[1-9][0-9]{0,8}")
_SIZES = "a whole number from 1 to 999999999"
_QUOTA_PREFIXES = ("count/", "limits.", "requests.")
"""Volcano repeats `minResources` under the names that a ResourceQuota uses. No node has those."""


class GangPolicy(Model, frozen=True):
    min_count: int = 0


class SchedulingPolicy(Model, frozen=True):
    gang: GangPolicy | None = None


class TopologyConstraint(Model, frozen=True):
    key: str = ""


class SchedulingConstraints(Model, frozen=True):
    topology: tuple[TopologyConstraint, ...] = ()


class PodGroupSpec(Model, frozen=True):
    """Upstream's PodGroup has the last two fields, and those of scheduler-plugins and Volcano have the first two."""

    min_member: int = 0
    min_resources: ResourceList = {}
    scheduling_policy: SchedulingPolicy = SchedulingPolicy()
    scheduling_constraints: SchedulingConstraints = SchedulingConstraints()


class PodGroup(Object, frozen=True):
    """Kubernetes' own PodGroup, and the base class of the two custom resources of that name."""

    API_VERSION = "scheduling.k8s.io/v1beta1"
    PLURAL = "podgroups"

    spec: PodGroupSpec = PodGroupSpec()


class CoschedulingPodGroup(PodGroup, frozen=True):
    API_VERSION = "scheduling.x-k8s.io/v1alpha1"


class VolcanoPodGroup(PodGroup, frozen=True):
    API_VERSION = "scheduling.volcano.sh/v1beta1"


# A class's name is its kind.
CoschedulingPodGroup.__name__ = VolcanoPodGroup.__name__ = PodGroup.__name__

POD_GROUP_KINDS: tuple[type[PodGroup], ...] = (PodGroup, CoschedulingPodGroup, VolcanoPodGroup)
POD_GROUP_VERSIONS = ("v1beta1", "v1alpha3", "v1alpha2")
"""The versions of upstream's API group that have a PodGroup, the newest first. Berth reads the same fields in all."""


class GangRef(NamedTuple):
    """Names a gang. `kind` is that of its PodGroup, or None if Berth's own label names it."""

    namespace: str
    name: str
    kind: type[PodGroup] | None = None

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name[: _LONGEST_NAME + 1]}"  # Still too long to match a PodGroup.

    @property
    def resource(self) -> str:
        """The PodGroup's resource, as `kubectl get` takes it."""
        return f"podgroups.{self.kind.API_VERSION.partition('/')[0]}" if self.kind else ""


@dataclass(frozen=True, slots=True)
class Gang:
    """What a gang asks for. If it has a `problem`, that is not known, and its members must wait."""

    ref: GangRef
    min_count: int = 1
    min_resources: Mapping[str, int] = field(default_factory=dict)
    """What must be free in all, in the scheduler's units, before the gang starts."""
    required_topology: str = ""
    """A node label, of which all members' nodes must have the same value."""
    preferred_topology: str = ""
    """A node label, of which the members' nodes should have as few values as possible."""
    problem: str = ""


def gang_of(pod: Pod) -> GangRef | None:
    """Return the gang that a pod is a member of, if any."""
    meta = pod.metadata
    if name := meta.labels.get(GANG):
        return GangRef(meta.namespace, name)
    if (group := pod.spec.scheduling_group) and group.pod_group_name:
        return GangRef(meta.namespace, group.pod_group_name, PodGroup)
    if name := meta.labels.get(COSCHEDULING_LABEL):
        return GangRef(meta.namespace, name, CoschedulingPodGroup)
    notes = meta.annotations
    if notes and (name := notes.get(VOLCANO_ANNOTATIONS[0]) or notes.get(VOLCANO_ANNOTATIONS[1])):
        return GangRef(meta.namespace, name, VolcanoPodGroup)
    return None


def by_gang(pods: Iterable[Pod]) -> dict[GangRef, list[Pod]]:
    """Group the pods that are members of gangs, and leave out the others."""
    gangs: dict[GangRef, list[Pod]] = {}
    for pod in pods:
        if ref := gang_of(pod):
            gangs.setdefault(ref, []).append(pod)
    return gangs


def without_gang(pod: Pod) -> Pod:
    """Return the pod as a member of no gang."""
    meta = pod.metadata
    labels = {key: value for key, value in meta.labels.items() if key not in (GANG, COSCHEDULING_LABEL)}
    annotations = {key: value for key, value in meta.annotations.items() if key not in VOLCANO_ANNOTATIONS}
    metadata = replace(meta, labels=labels, annotations=annotations)
    return replace(pod, metadata=metadata, spec=replace(pod.spec, scheduling_group=None))


def read_gang(ref: GangRef, members: Sequence[Pod], group: PodGroup | None) -> Gang:
    """Read what a gang asks for from its members, and from its PodGroup if it should have one."""
    if ref.kind and group is None:
        return Gang(ref, problem=f"its PodGroup is not found in {ref.resource}")
    try:
        sources: Sequence[Object] = (group, *members) if group else members
        required, preferred = _agreed(sources, REQUIRED_TOPOLOGY), _agreed(sources, PREFERRED_TOPOLOGY)
        if group is None:
            return Gang(ref, _size(members), {}, required, preferred)
        spec = group.spec
        for constraint in spec.scheduling_constraints.topology:
            if required not in ("", constraint.key):
                raise InputError(f"its PodGroup has the topology key {constraint.key}, and an annotation {required}")
            required = constraint.key
        count = spec.scheduling_policy.gang.min_count if spec.scheduling_policy.gang else spec.min_member
        return Gang(ref, max(count, 1), _min_resources(spec), required, preferred)
    except InputError as error:
        return Gang(ref, problem=error.problem)


def _min_resources(spec: PodGroupSpec) -> dict[str, int]:
    try:
        found = amounts(
            {name: amount for name, amount in spec.min_resources.items() if not name.startswith(_QUOTA_PREFIXES)}
        )
    except InputError as error:
        raise InputError(f"the minResources of its PodGroup cannot be read: {error.problem}") from None
    return {name: amount for name, amount in found.items() if amount > 0}


def _size(members: Sequence[Pod]) -> int:
    sizes: dict[int, str] = {}
    for text, name in _values(members, GANG_SIZE).items():
        if text is None:
            raise InputError(f"pod {name} lacks the annotation {GANG_SIZE}")
        if not _SIZE.fullmatch(text := text.strip()[:64]):
            raise InputError(f"the annotation {GANG_SIZE} of pod {name} must be {_SIZES}, not {text!r}")
        sizes.setdefault(int(text), name)
    if len(sizes) > 1:
        raise _disagreement(GANG_SIZE, {str(size): name for size, name in sizes.items()})
    return next(iter(sizes), 1)


def _agreed(sources: Sequence[Object], annotation: str) -> str:
    """Return an annotation's value. Some members may leave it out, but no two may differ."""
    stated = {text.strip(): name for text, name in _values(sources, annotation).items() if text}
    if len(stated) > 1:
        raise _disagreement(annotation, stated)
    return next(iter(stated), "")[:317]  # No label's key is longer.


def _values(sources: Sequence[Object], annotation: str) -> dict[str | None, str]:
    """Return each value of an annotation, with the name of an object that has it."""
    return {source.metadata.annotations.get(annotation): source.metadata.name for source in sources}


def _disagreement(annotation: str, names: dict[str, str]) -> InputError:
    first, second, *_ = (f"{name} has {value[:100]}" for value, name in sorted(names.items()))
    return InputError(f"its members disagree on the annotation {annotation}: {first}, and {second}")
