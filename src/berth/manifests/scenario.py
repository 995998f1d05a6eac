"""What the inputs say: a cluster as it stands, and the change that the manifests make to it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain

from berth.controlplane.admission import Admission
from berth.controlplane.autoscalers import Bounds
from berth.controlplane.changes import Apply, Delete, Phase, Stuck
from berth.controlplane.control_plane import ClusterModel
from berth.controlplane.state import WORKLOAD_KINDS, deployment_by_name, owner_of
from berth.controlplane.webhooks import Webhooks
from berth.formats.helm_sources import TemplateStart
from berth.manifests.records import Manifest
from berth.manifests.scheduler_config import UnknownSetting
from berth.model.diagnostics import Diagnostic
from berth.model.meta import Condition, Object
from berth.model.node import Node
from berth.model.pod import Pod
from berth.model.timestamps import time_or
from berth.model.versions import Rules
from berth.model.workloads import Workload, WorkloadRef

_LONG_AFTER_THE_EPOCH = 2e9
"""The time of a hand-written cluster. Its objects have no creation time, so all of them count as old."""
_LONGEST_OWNER_CHAIN = 10


@dataclass(frozen=True)
class Scenario:
    sources: tuple[str, ...]
    """What was read, for people: file names, `standard input`, `context prod (https://...)`."""
    namespace: str
    """Where a manifest that names no namespace goes."""
    cluster: ClusterModel
    phases: tuple[Phase, ...] = ()
    """The requests that applying the manifests sends."""
    refused: tuple[Stuck, ...] = ()
    """The manifests that the API server is sure to refuse. They are in no phase."""
    applied: tuple[WorkloadRef, ...] = ()
    """The workloads and pods that are manifests, whether or not they change anything."""
    is_change: bool = False
    """Whether there is any manifest at all, beside those that describe a hand-written cluster."""
    places: Mapping[WorkloadRef, str] = field(default_factory=dict)
    """The file and line of each manifest."""
    other_places: Mapping[WorkloadRef, str] = field(default_factory=dict)
    """The same for the manifests of kinds that have no bearing on placement."""
    helm_templates: Mapping[str, Sequence[TemplateStart]] = field(default_factory=dict)
    """By file, where the text of each Helm template starts."""
    suspended: frozenset[WorkloadRef] = frozenset()
    """The manifests of suspended Jobs and CronJobs. The phases apply them as if they were resumed."""
    is_whole: bool = False
    """Whether an object that is absent does not exist, as in a live cluster, a snapshot or a hand-written cluster."""
    unlisted: frozenset[str] = frozenset()
    """The kinds that a dump or a snapshot was not asked to list."""
    cluster_file: str = ""
    """The file that holds the nodes, if they were not read from the cluster."""
    diagnostics: tuple[Diagnostic, ...] = ()
    read_at: float | None = None
    """When the cluster was read, as a Unix time, if it came from the API server or from a snapshot."""
    rules: Rules = field(default_factory=Rules)
    """The Kubernetes version whose rules the answer follows."""
    unknown_settings: tuple[UnknownSetting, ...] = ()
    """What was left out of the scheduler's configuration."""
    webhooks: Webhooks | None = None
    """The admission step that stands in for mutating webhooks. It says what it learnt."""
    stand_ins: tuple[Manifest, ...] = ()
    """The workloads that make the pods of the custom resources, in place of their operators."""
    growing: Mapping[WorkloadRef, Bounds] = field(default_factory=dict)
    """The workloads of the change that an autoscaler may give more replicas than are planned."""
    at_maximum: "Callable[[], Scenario] | None" = None
    """Returns the same change with those at their maximum."""
    failed_creates: Callable[[str], Mapping[str, Condition]] | None = None
    """For a live cluster, reads why the workloads of a namespace could not create pods, by the workload's UID."""

    def with_steps(self, steps: Sequence[Apply | Delete]) -> "Scenario":
        """Return the scenario with more requests, which are sent with the release and after its own."""
        phases = list(self.phases)
        main = max((index for index, phase in enumerate(phases) if not phase.is_hook), default=None)
        if main is not None:
            phases[main] = replace(phases[main], steps=(*phases[main].steps, *steps))
        elif steps:
            phases.append(Phase(tuple(steps)))
        return replace(self, phases=tuple(phases))

    @cached_property
    def nodes(self) -> tuple[Node, ...]:
        return tuple(self.cluster.state.of(Node).values())

    @cached_property
    def pods(self) -> tuple[Pod, ...]:
        """The live pods, finished ones too."""
        return tuple(self.cluster.state.of(Pod).values())

    @cached_property
    def namespaces_with_pods(self) -> frozenset[str]:
        return frozenset(pod.namespace for pod in self.pods)

    @cached_property
    def scheduler_names(self) -> frozenset[str]:
        """The schedulers that have placed a live pod."""
        return frozenset(pod.spec.scheduler_name for pod in self.pods if pod.spec.node_name)

    @cached_property
    def objects(self) -> tuple[Object, ...]:
        """The live objects that are neither nodes nor pods."""
        state = self.cluster.state
        return tuple(obj for kind in state.kinds() if kind not in (Node, Pod) for obj in state.of(kind).values())

    @cached_property
    def objects_after(self) -> tuple[Object, ...]:
        """`objects`, once the manifests have been applied."""
        objects = {(type(obj), obj.key): obj for obj in self.objects}
        for step in (step for phase in self.phases for step in phase.steps if not isinstance(step.obj, Node | Pod)):
            if isinstance(step, Apply):
                objects[type(step.obj), step.obj.key] = step.obj
            else:
                objects.pop((type(step.obj), step.obj.key), None)
        return tuple(objects.values())

    @cached_property
    def workloads(self) -> Mapping[WorkloadRef, Workload]:
        """Live or not. A manifest takes the place of the live workload of its name."""
        live = (obj for kind in WORKLOAD_KINDS.values() for obj in self.cluster.state.of(kind).values())
        applied = (step.obj for phase in self.phases for step in phase.steps)
        return {WorkloadRef.of(obj): obj for obj in chain(live, applied) if isinstance(obj, Workload)}

    @cached_property
    def owners_by_workload(self) -> Mapping[WorkloadRef, Sequence[WorkloadRef]]:
        """The direct owners of the live pods, by their top-level owner."""
        state, owners = self.cluster.state, dict[WorkloadRef, list[WorkloadRef]]()
        for owner in state.owners:
            owners.setdefault(self.workload_of(state.pods_of(owner)[0]), []).append(owner)
        return owners

    @cached_property
    def applied_pods(self) -> Mapping[str, Pod]:
        """The Pod manifests by key, as they were written."""
        return {step.obj.key: step.obj for phase in self.phases for step in phase.steps if isinstance(step.obj, Pod)}

    @cached_property
    def admission(self) -> Admission:
        """The built-in admission plugins, once the manifests have been applied."""
        return Admission(self.objects_after, unknown=self.cluster.unknown_kinds, features=self.cluster.features)

    @cached_property
    def time(self) -> float:
        """The Unix time at which the cluster stood like this. For a dump, that is the newest time that it records.

        A plan never reads the clock, so one input always gives one plan.
        """
        if self.read_at is not None:
            return self.read_at
        objects: tuple[Node | Pod, ...] = (*self.nodes, *self.pods)
        created = (obj.metadata.creation_timestamp for obj in objects)
        changed = (condition.last_transition_time for obj in objects for condition in obj.status.conditions)
        return time_or(max(filter(None, chain(created, changed)), default=None), _LONG_AFTER_THE_EPOCH)

    def workload_of(self, pod: Pod) -> WorkloadRef:
        """Return the pod's top-level owner: through ReplicaSet to Deployment, and through Job to CronJob."""
        owner = owner_of(pod)
        if owner is None:
            return WorkloadRef.of(pod)
        return self.top_owner(owner if owner in self.workloads else deployment_by_name(pod) or owner)

    def top_owner(self, name: WorkloadRef) -> WorkloadRef:
        for _ in range(_LONGEST_OWNER_CHAIN):
            if not ((workload := self.workloads.get(name)) and (parent := owner_of(workload))):
                break
            name = parent
        return name

    def owns(self, workload: WorkloadRef, pod: Pod) -> bool:
        """Whether a workload owns a pod, directly or through others. A pod owns itself."""
        if pod.namespace != workload.namespace:
            return False
        return workload in (self.workload_of(pod), owner_of(pod), WorkloadRef.of(pod))
