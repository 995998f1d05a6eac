"""Workloads: the objects whose controllers create pods."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from berth.model.meta import Condition, Labels, Model, Object, ObjectMeta
from berth.model.pod import PodTemplate
from berth.model.selectors import LabelSelector
from berth.model.volumes import ClaimTemplate


class ReplicaSetSpec(Model, frozen=True):
    replicas: int | None = None
    selector: LabelSelector | None = None
    template: PodTemplate = PodTemplate()


class ReplicaSetStatus(Model, frozen=True):
    conditions: tuple[Condition, ...] = ()
    """Empty unless its pods cannot be created or deleted."""


class ReplicaSet(Object, frozen=True):
    API_VERSION = "apps/v1"
    PLURAL = "replicasets"

    spec: ReplicaSetSpec = ReplicaSetSpec()
    status: ReplicaSetStatus = ReplicaSetStatus()


class RollingUpdate(Model, frozen=True):
    max_surge: int | str = "25%"
    max_unavailable: int | str = "25%"


class DeploymentStrategy(Model, frozen=True):
    type: str = "RollingUpdate"
    rolling_update: RollingUpdate = RollingUpdate()


class DeploymentSpec(ReplicaSetSpec, frozen=True):
    strategy: DeploymentStrategy = DeploymentStrategy()
    paused: bool = False


class Deployment(Object, frozen=True):
    API_VERSION = "apps/v1"
    PLURAL = "deployments"

    spec: DeploymentSpec = DeploymentSpec()


class PacedUpdate(Model, frozen=True):
    """The `rollingUpdate` of a StatefulSet or a DaemonSet."""

    partition: int = 0
    max_surge: int | str = 0
    max_unavailable: int | str = 1


class UpdateStrategy(Model, frozen=True):
    """The `updateStrategy` of a StatefulSet or a DaemonSet."""

    type: str = "RollingUpdate"
    rolling_update: PacedUpdate = PacedUpdate()


class Ordinals(Model, frozen=True):
    start: int = 0


class StatefulSetSpec(ReplicaSetSpec, frozen=True):
    volume_claim_templates: tuple[ClaimTemplate, ...] = ()
    ordinals: Ordinals = Ordinals()
    update_strategy: UpdateStrategy = UpdateStrategy()
    pod_management_policy: str = "OrderedReady"
    service_name: str | None = None


class StatefulSetStatus(Model, frozen=True):
    current_revision: str = ""
    update_revision: str = ""


class StatefulSet(Object, frozen=True):
    API_VERSION = "apps/v1"
    PLURAL = "statefulsets"

    spec: StatefulSetSpec = StatefulSetSpec()
    status: StatefulSetStatus = StatefulSetStatus()


class DaemonSetSpec(Model, frozen=True):
    selector: LabelSelector | None = None
    template: PodTemplate = PodTemplate()
    update_strategy: UpdateStrategy = UpdateStrategy()


class DaemonSetStatus(Model, frozen=True):
    updated_number_scheduled: int = 0


class DaemonSet(Object, frozen=True):
    API_VERSION = "apps/v1"
    PLURAL = "daemonsets"

    spec: DaemonSetSpec = DaemonSetSpec()
    status: DaemonSetStatus = DaemonSetStatus()


class ReplicationControllerSpec(Model, frozen=True):
    replicas: int | None = None
    selector: Labels = {}
    template: PodTemplate = PodTemplate()


class ReplicationController(Object, frozen=True):
    PLURAL = "replicationcontrollers"

    spec: ReplicationControllerSpec = ReplicationControllerSpec()


class PodConditionPattern(Model, frozen=True):
    type: str = ""
    status: str = "True"


class PodFailureRule(Model, frozen=True):
    action: str = ""
    on_pod_conditions: tuple[PodConditionPattern, ...] = ()

    @property
    def matches_disruption(self) -> bool:
        """Whether the rule applies to a pod that was evicted or preempted."""
        return PodConditionPattern("DisruptionTarget", "True") in self.on_pod_conditions


class PodFailurePolicy(Model, frozen=True):
    rules: tuple[PodFailureRule, ...] = ()


class JobSpec(Model, frozen=True):
    parallelism: int | None = None
    completions: int | None = None
    completion_mode: str = "NonIndexed"
    suspend: bool = False
    manual_selector: bool = False
    managed_by: str = ""
    selector: LabelSelector | None = None
    template: PodTemplate = PodTemplate()
    backoff_limit: int | None = None
    backoff_limit_per_index: int | None = None
    pod_failure_policy: PodFailurePolicy | None = None
    pod_replacement_policy: str = ""


class JobStatus(Model, frozen=True):
    succeeded: int = 0
    conditions: tuple[Condition, ...] = ()
    failed: int = 0
    completed_indexes: str = ""
    """Ranges such as `0,2-5`."""
    start_time: str | None = None


class Job(Object, frozen=True):
    API_VERSION = "batch/v1"
    PLURAL = "jobs"

    spec: JobSpec = JobSpec()
    status: JobStatus = JobStatus()


class JobTemplate(Model, frozen=True):
    metadata: ObjectMeta = ObjectMeta()
    spec: JobSpec = JobSpec()


class CronJobSpec(Model, frozen=True):
    suspend: bool = False
    job_template: JobTemplate = JobTemplate()


class CronJob(Object, frozen=True):
    API_VERSION = "batch/v1"
    PLURAL = "cronjobs"

    spec: CronJobSpec = CronJobSpec()


Workload = Deployment | ReplicaSet | ReplicationController | StatefulSet | DaemonSet | Job | CronJob


def template_of(workload: Workload) -> PodTemplate:
    """Return a workload's pod template."""
    return workload.spec.job_template.spec.template if isinstance(workload, CronJob) else workload.spec.template


def template_path(workload: Workload) -> str:
    """Return the field path of a workload's pod template, for messages."""
    return "spec.jobTemplate.spec.template" if isinstance(workload, CronJob) else "spec.template"


class WorkloadRef(NamedTuple):
    """A reference to a workload of any kind, even a kind that Berth has no struct for.

    A pod with no owner counts as its own workload.
    """

    kind: str
    namespace: str
    name: str

    @classmethod
    def of(cls, obj: Object) -> "WorkloadRef":
        return cls(type(obj).__name__, obj.namespace, obj.name)

    @property
    def key(self) -> str:
        """`namespace/name`, or the name alone outside a namespace."""
        return f"{self.namespace}/{self.name}" if self.namespace else self.name

    def __str__(self) -> str:
        return f"{self.kind} {self.namespace}/{self.name}" if self.namespace else f"{self.kind} {self.name}"


def short_names(workloads: Sequence[WorkloadRef]) -> list[str]:
    """Return each workload's key, with its kind where that is needed to tell two of them apart."""
    uses = Counter(workload.key for workload in workloads)
    return [workload.key if uses[workload.key] == 1 else str(workload) for workload in workloads]


_KINDS = {
    spelling: kind
    for kind, *short in (
        ("Pod", "po"),
        ("Deployment", "deploy"),
        ("ReplicaSet", "rs"),
        ("ReplicationController", "rc"),
        ("StatefulSet", "sts"),
        ("DaemonSet", "ds"),
        ("Job",),
        ("CronJob", "cj"),
    )
    for spelling in (kind.lower(), f"{kind.lower()}s", *short)
}


def kind_named(text: str) -> str | None:
    """Return the built-in kind that kubectl takes a word such as `deploy` or `jobs.batch` to mean."""
    return _KINDS.get(text.lower().partition(".")[0])
