"""The API server's validation of the fields that affect scheduling. Each error names its field.

The engine can read any object that passes.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NoReturn

from berth.base.errors import InputError
from berth.controlplane.names import LABEL_KEY, LABEL_VALUE
from berth.model.admission import LimitRange, PriorityClass, ResourceQuota, RuntimeClass
from berth.model.affinity import (
    PREFERRED,
    REQUIRED,
    NodeAffinity,
    PodAffinity,
    PodAffinityTerm,
    TopologySpreadConstraint,
)
from berth.model.autoscalers import HorizontalPodAutoscaler, ScaledObject
from berth.model.meta import Object
from berth.model.node import COMPARISONS, TAINT_EFFECTS, Node, Toleration
from berth.model.node_autoscalers import NodeClaim, NodePool
from berth.model.pod import Pod, PodSpec, PodStatus, Resources
from berth.model.policy import PodDisruptionBudget
from berth.model.quantity import Quantity, ResourceList, milli, scheduler_amount
from berth.model.selectors import LabelSelector, NodeSelector, NodeSelectorTerm, Requirement
from berth.model.volumes import (
    ClaimSpec,
    CSINode,
    CSIStorageCapacity,
    PersistentVolume,
    PersistentVolumeClaim,
    StorageClass,
)
from berth.model.workloads import (
    CronJob,
    DaemonSet,
    Deployment,
    Job,
    ReplicaSet,
    ReplicationController,
    StatefulSet,
    Workload,
    template_of,
    template_path,
)

_PERCENT = re.compile(r"[0-9]+%")
_SET_OPERATORS = ("In", "NotIn", "Exists", "DoesNotExist")
_INT32 = 2**31 - 1
_INT64 = 2**63 - 1


class _Live:
    """Marks an object that the API server has accepted, and collects its values that a newer Kubernetes may define."""

    def __init__(self) -> None:
        self.unknown: list[str] = []


def check(obj: Object) -> None:
    """Raise InputError for the first fault of an object of any kind. In a live one, an unknown value is no fault."""
    _object(obj, _Live() if obj.metadata.uid else None)


def unknown_values(obj: Object) -> list[str]:
    """Return the object's operators, effects and other fixed values that Berth does not know, as `FIELD is VALUE`."""
    live = _Live()
    with suppress(InputError):
        _object(obj, live)
    return live.unknown


def _object(obj: Object, live: _Live | None) -> None:
    if isinstance(obj, Pod):
        _pod_spec(obj.spec, "spec", live)
        check_pod_status(obj.status)
    elif isinstance(obj, Workload):
        _workload(obj, live)
    elif isinstance(obj, Node):
        _node(obj, live)
    elif isinstance(obj, PodDisruptionBudget):
        _selector(obj.spec.selector, "spec.selector", live=live)
        _count_or_percent(obj.spec.min_available, "spec.minAvailable")
        _count_or_percent(obj.spec.max_unavailable, "spec.maxUnavailable")
    else:
        _storage(obj, live)
        _policy(obj, live)


def check_pod_spec(spec: PodSpec, at: str = "spec", *, live: bool = False) -> None:
    """Raise InputError for the first fault of a pod spec, whose path in its object is `at`.

    Label syntax is not checked in a `live` pod, which may have been created before those rules existed. Nor is the size
    of its quantities, which the API server does not limit.
    """
    _pod_spec(spec, at, _Live() if live else None)


def _pod_spec(spec: PodSpec, at: str, live: _Live | None) -> None:
    if not (spec.containers or live or spec.node_name):
        _fail(f"{at}.containers", "there must be at least one")
    for name, containers in (("containers", spec.containers), ("initContainers", spec.init_containers)):
        for place, container in _with_paths(containers, f"{at}.{name}"):
            _resources(container.resources, f"{place}.resources", bounded=not live)
            for port_place, port in _with_paths(container.ports, f"{place}.ports"):
                _between(port.container_port, 0, 65535, f"{port_place}.containerPort")
                _between(port.host_port, 0, 65535, f"{port_place}.hostPort")
                _one_of(port.protocol or "TCP", ("TCP", "UDP", "SCTP"), f"{port_place}.protocol", live)
    _resources(spec.resources, f"{at}.resources", bounded=not live)
    _quantities(spec.overhead, f"{at}.overhead")
    _between(spec.priority, -_INT32 - 1, _INT32, f"{at}.priority")
    _tolerations(spec.tolerations, f"{at}.tolerations", live)
    if affinity := spec.affinity:
        _node_affinity(affinity.node_affinity or NodeAffinity(), f"{at}.affinity.nodeAffinity", live)
        _pod_affinity(affinity.pod_affinity or PodAffinity(), f"{at}.affinity.podAffinity", live)
        _pod_affinity(affinity.pod_anti_affinity or PodAffinity(), f"{at}.affinity.podAntiAffinity", live)
    for place, constraint in _with_paths(spec.topology_spread_constraints, f"{at}.topologySpreadConstraints"):
        _spread(constraint, place, live)
    for place, volume in _with_paths(spec.volumes, f"{at}.volumes"):
        if volume.ephemeral:
            _claim(volume.ephemeral.volume_claim_template.spec, f"{place}.ephemeral.volumeClaimTemplate.spec", live)


def check_pod_status(status: PodStatus) -> None:
    """Raise InputError for a malformed quantity in a pod's container statuses. The API server allows any amount."""
    lists = {"containerStatuses": status.container_statuses, "initContainerStatuses": status.init_container_statuses}
    for name, statuses in lists.items():
        for place, container in _with_paths(statuses, f"status.{name}"):
            resources = container.resources or Resources()
            for field, quantities in (
                ("resources.requests", resources.requests),
                ("resources.limits", resources.limits),
                ("allocatedResources", container.allocated_resources),
            ):
                for resource, quantity in quantities.items():
                    _quantity(quantity, f"{place}.{field}.{resource}", signed=True)


def _workload(workload: Workload, live: _Live | None) -> None:
    template = template_of(workload)
    _pod_spec(template.spec, f"{template_path(workload)}.spec", live)
    if isinstance(workload, Job | CronJob):
        job = workload.spec if isinstance(workload, Job) else workload.spec.job_template.spec
        at = template_path(workload).removesuffix(".template")
        _between(job.parallelism, 0, _INT32, f"{at}.parallelism")
        _between(job.completions, 0, _INT32, f"{at}.completions")
        _selector(job.selector, f"{at}.selector", live)
        return
    if not isinstance(workload, DaemonSet):
        _between(workload.spec.replicas, 0, _INT32, "spec.replicas")
    if isinstance(workload, ReplicationController):
        selector: LabelSelector | None = LabelSelector(workload.spec.selector or template.metadata.labels)
    else:
        selector = workload.spec.selector
    _selector(selector, "spec.selector", live)
    if not live:
        if selector is None or not selector.requirements:
            _fail("spec.selector", "is required, and may not be empty")
        if not selector.matches(template.metadata.labels):
            _fail("spec.selector", "does not match the labels in spec.template.metadata.labels")
    if isinstance(workload, StatefulSet):
        _between(workload.spec.ordinals.start, 0, _INT32, "spec.ordinals.start")
        for place, claim in _with_paths(workload.spec.volume_claim_templates, "spec.volumeClaimTemplates"):
            _claim(claim.spec, f"{place}.spec", live)
    if not isinstance(workload, ReplicaSet | ReplicationController):
        _strategy(workload, live)


def _strategy(workload: Deployment | StatefulSet | DaemonSet, live: _Live | None) -> None:
    replaces = isinstance(workload, Deployment)
    strategy = workload.spec.strategy if isinstance(workload, Deployment) else workload.spec.update_strategy
    at = "spec.strategy" if replaces else "spec.updateStrategy"
    _one_of(
        strategy.type or "RollingUpdate", ("RollingUpdate", "Recreate" if replaces else "OnDelete"), f"{at}.type", live
    )
    _count_or_percent(strategy.rolling_update.max_surge, f"{at}.rollingUpdate.maxSurge")
    _count_or_percent(strategy.rolling_update.max_unavailable, f"{at}.rollingUpdate.maxUnavailable")


def _node(node: Node, live: _Live | None) -> None:
    _quantities(node.status.capacity, "status.capacity")
    _quantities(node.status.allocatable, "status.allocatable")
    for place, taint in _with_paths(node.spec.taints, "spec.taints"):
        _one_of(taint.effect, TAINT_EFFECTS, f"{place}.effect", live)
    for place, image in _with_paths(node.status.images, "status.images"):
        _between(image.size_bytes, -_INT64, _INT64, f"{place}.sizeBytes")


def _storage(obj: Object, live: _Live | None) -> None:
    if isinstance(obj, PersistentVolumeClaim):
        _claim(obj.spec, "spec", live)
    elif isinstance(obj, PersistentVolume):
        _quantities(obj.spec.capacity, "spec.capacity")
        _node_selector(obj.spec.node_affinity.required, "spec.nodeAffinity.required", live or _Live())
    elif isinstance(obj, StorageClass):
        _one_of(obj.volume_binding_mode, ("Immediate", "WaitForFirstConsumer"), "volumeBindingMode", live)
    elif isinstance(obj, CSIStorageCapacity):
        _selector(obj.node_topology, "nodeTopology", live or _Live())
        _quantity(obj.capacity or 0, "capacity")
        _quantity(obj.maximum_volume_size or 0, "maximumVolumeSize")
    elif isinstance(obj, CSINode):
        for place, driver in _with_paths(obj.spec.drivers, "spec.drivers"):
            _between(driver.allocatable.count, 0, _INT32, f"{place}.allocatable.count")


def _policy(obj: Object, live: _Live | None) -> None:
    if isinstance(obj, PriorityClass):
        _between(obj.value, -_INT32 - 1, _INT32, "value")
        _one_of(obj.preemption_policy, ("PreemptLowerPriority", "Never"), "preemptionPolicy", live)
    elif isinstance(obj, RuntimeClass):
        _quantities(obj.overhead.pod_fixed, "overhead.podFixed")
        _tolerations(obj.scheduling.tolerations, "scheduling.tolerations", live)
    elif isinstance(obj, LimitRange):
        for place, item in _with_paths(obj.spec.limits, "spec.limits"):
            for attribute, name in zip(item.__struct_fields__[1:], item.__struct_encode_fields__[1:], strict=True):
                _quantities(getattr(item, attribute), f"{place}.{name}")
    elif isinstance(obj, ResourceQuota):
        # A quota only adds up, so it may be larger than any one request.
        _quantities(obj.spec.hard, "spec.hard")
        _quantities(obj.status.used, "status.used")
    elif isinstance(obj, NodePool):
        _quantities(obj.spec.limits, "spec.limits")
        _quantities(obj.status.resources, "status.resources")
    elif isinstance(obj, NodeClaim):
        _quantities(obj.status.capacity, "status.capacity")
        _quantities(obj.status.allocatable, "status.allocatable")
    elif isinstance(obj, HorizontalPodAutoscaler) and not obj.metadata.uid:
        _between(obj.spec.min_replicas, 0, _INT32, "spec.minReplicas")
        _between(obj.spec.max_replicas, max(obj.spec.min_replicas, 1), _INT32, "spec.maxReplicas")
    elif isinstance(obj, ScaledObject) and not obj.metadata.uid:
        _between(obj.spec.min_replica_count, 0, _INT32, "spec.minReplicaCount")
        _between(obj.spec.max_replica_count, obj.spec.min_replica_count, _INT32, "spec.maxReplicaCount")


def _claim(spec: ClaimSpec, at: str, live: _Live | None) -> None:
    _quantities(spec.resources.requests, f"{at}.resources.requests")
    _selector(spec.selector, f"{at}.selector", live or _Live())


def _tolerations(tolerations: tuple[Toleration, ...], at: str, live: _Live | None) -> None:
    for place, toleration in _with_paths(tolerations, at):
        _one_of(toleration.operator or "Equal", ("Equal", "Exists", *COMPARISONS), f"{place}.operator", live)
        if toleration.effect:
            _one_of(toleration.effect, TAINT_EFFECTS, f"{place}.effect", live)
        if not toleration.key and toleration.operator != "Exists" and not live:
            _fail(f"{place}.operator", "must be Exists when there is no key")
        if toleration.value and toleration.operator == "Exists":
            _fail(f"{place}.value", "must be empty when the operator is Exists")


def _node_affinity(affinity: NodeAffinity, at: str, live: _Live | None) -> None:
    _node_selector(affinity.required, f"{at}.{REQUIRED}", live)
    for place, term in _with_paths(affinity.preferred, f"{at}.{PREFERRED}"):
        _between(term.weight, 1, 100, f"{place}.weight")
        _node_term(term.preference, f"{place}.preference", live)


def _node_selector(selector: NodeSelector | None, at: str, live: _Live | None) -> None:
    if selector is None:
        return
    for place, term in _with_paths(selector.node_selector_terms, f"{at}.nodeSelectorTerms"):
        _node_term(term, place, live)


def _node_term(term: NodeSelectorTerm, at: str, live: _Live | None) -> None:
    for place, expression in _with_paths(term.match_expressions, f"{at}.matchExpressions"):
        _requirement(expression, (*_SET_OPERATORS, "Gt", "Lt"), place, live)
    for place, field in _with_paths(term.match_fields, f"{at}.matchFields"):
        _one_of(field.key, ("metadata.name",), f"{place}.key", live)
        _one_of(field.operator, ("In", "NotIn"), f"{place}.operator", live)
        if len(field.values) != 1 and not live:
            _fail(f"{place}.values", "must hold exactly one value")


def _pod_affinity(affinity: PodAffinity, at: str, live: _Live | None) -> None:
    for place, term in _with_paths(affinity.required, f"{at}.{REQUIRED}"):
        _pod_term(term, place, live)
    for place, weighted in _with_paths(affinity.preferred, f"{at}.{PREFERRED}"):
        _between(weighted.weight, 1, 100, f"{place}.weight")
        _pod_term(weighted.pod_affinity_term, f"{place}.podAffinityTerm", live)


def _pod_term(term: PodAffinityTerm | TopologySpreadConstraint, at: str, live: _Live | None) -> None:
    if not term.topology_key:
        _fail(f"{at}.topologyKey", "is required")
    _selector(term.label_selector, f"{at}.labelSelector", live)
    if isinstance(term, PodAffinityTerm):
        _selector(term.namespace_selector, f"{at}.namespaceSelector", live)


def _spread(constraint: TopologySpreadConstraint, at: str, live: _Live | None) -> None:
    _pod_term(constraint, at, live)
    _between(constraint.max_skew, 1, _INT32, f"{at}.maxSkew")
    _between(constraint.min_domains, 1, _INT32, f"{at}.minDomains")
    _one_of(constraint.when_unsatisfiable, ("DoNotSchedule", "ScheduleAnyway"), f"{at}.whenUnsatisfiable", live)
    _one_of(constraint.node_affinity_policy, ("Honor", "Ignore"), f"{at}.nodeAffinityPolicy", live)
    _one_of(constraint.node_taints_policy, ("Honor", "Ignore"), f"{at}.nodeTaintsPolicy", live)


def _selector(selector: LabelSelector | None, at: str, live: _Live | None) -> None:
    if selector is None:
        return
    for place, expression in _with_paths(selector.match_expressions, f"{at}.matchExpressions"):
        _requirement(expression, _SET_OPERATORS, place, live)
    if not live:
        for key, value in selector.match_labels.items():
            _label_syntax(key, LABEL_KEY, "key", f"{at}.matchLabels")
            _label_syntax(value, LABEL_VALUE, "value", f"{at}.matchLabels.{key}")
        for place, expression in _with_paths(selector.match_expressions, f"{at}.matchExpressions"):
            for value in expression.values:
                _label_syntax(value, LABEL_VALUE, "value", f"{place}.values")


def _requirement(requirement: Requirement, operators: tuple[str, ...], at: str, live: _Live | None) -> None:
    operator, count = requirement.operator, len(requirement.values)
    _one_of(operator, operators, f"{at}.operator", live)
    if not live:
        _label_syntax(requirement.key, LABEL_KEY, "key", f"{at}.key")
    if operator in ("In", "NotIn") and not count:
        _fail(f"{at}.values", f"may not be empty when the operator is {operator}")
    if operator in ("Exists", "DoesNotExist") and count:
        _fail(f"{at}.values", f"must be empty when the operator is {operator}")
    if operator in ("Gt", "Lt") and count != 1:
        _fail(f"{at}.values", f"must hold exactly one value when the operator is {operator}")


def _label_syntax(text: str, syntax: re.Pattern[str], part: str, at: str) -> None:
    if not syntax.fullmatch(text):
        _fail(at, f"{text[:100]!r} is not a valid label {part}")


def _resources(resources: Resources | None, at: str, *, bounded: bool) -> None:
    if resources:
        _quantities(resources.requests, f"{at}.requests", bounded=bounded)
        _quantities(resources.limits, f"{at}.limits", bounded=bounded)


def _quantities(resources: ResourceList, at: str, *, bounded: bool = False) -> None:
    for name, quantity in resources.items():
        if scheduler_amount(name, _quantity(quantity, f"{at}.{name}")) > _INT64 and bounded:
            _fail(f"{at}.{name}", f"{quantity} is more than Kubernetes can count")


def _quantity(quantity: Quantity, at: str, *, signed: bool = False) -> int:
    try:
        amount = milli(quantity)
    except InputError as error:
        raise error.within(field=at) from None
    if amount < 0 and not signed:
        _fail(at, f"{quantity} is negative")
    return amount


def _count_or_percent(value: int | str | None, at: str) -> None:
    if not isinstance(value, str):
        _between(value, 0, _INT32, at)
    elif not _PERCENT.fullmatch(value):
        _fail(at, f"{value[:100]!r} must be a number without quotes, or a percentage such as 25%")


def _between(number: int | None, least: int, most: int, at: str) -> None:
    if number is not None and not least <= number <= most:
        _fail(at, f"must be from {least:,} to {most:,}, not {number:,}")


def _one_of(value: str, choices: tuple[str, ...], at: str, live: _Live | None = None) -> None:
    if value not in choices and live:
        live.unknown.append(f"{at} is {value[:100]!r}")
    elif value not in choices:
        _fail(at, f"must be one of {', '.join(choices)}, not {value[:100]!r}")


def _with_paths(items: tuple[Any, ...], at: str) -> Iterator[tuple[str, Any]]:
    return ((f"{at}[{index}]", item) for index, item in enumerate(items))


def _fail(at: str, problem: str) -> NoReturn:
    raise InputError(problem, field=at)
