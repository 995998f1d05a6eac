"""What Berth lacks in order to judge the pods that need devices."""

from collections.abc import Iterator, Mapping

from berth.base.text import some
from berth.controlplane.control_plane import ControlPlane
from berth.controlplane.resource_claims import CLASS_QUOTA_SUFFIX, claims_to_create
from berth.engine import Engine
from berth.manifests.scenario import Scenario
from berth.model.admission import ResourceQuota
from berth.model.devices import (
    DEVICE_KINDS,
    DeviceClass,
    DeviceTaintRule,
    ResourceClaim,
    ResourceClaimTemplate,
    ResourceSlice,
)
from berth.model.diagnostics import Code, Diagnostic
from berth.model.features import GATES
from berth.model.meta import Object
from berth.model.pod import Pod
from berth.model.requests import is_extended
from berth.model.workloads import WorkloadRef

_GATE = "DynamicResourceAllocation"
_EXTENDED_GATE = "DRAExtendedResource"
_DUMP = "kubectl get deviceclasses,resourceslices,resourceclaims,resourceclaimtemplates -A -o json"


def about_devices(
    scenario: Scenario,
    engine: Engine,
    plane: ControlPlane,
    samples: Mapping[WorkloadRef, Pod],
    failed: Mapping[WorkloadRef, Pod],
) -> Iterator[Diagnostic]:
    """`samples` has a pod of each workload of the subject that needs a node, and `failed` one of each that fails."""
    if not engine.features.dynamic_resource_allocation:
        yield from _about_ignored_claims(scenario, engine, samples)
        return
    needy = {workload: pod for workload, pod in (*samples.items(), *failed.items()) if engine.needs_devices(pod)}
    forbidden = ", ".join(sorted(kind.__name__ for kind in DEVICE_KINDS if kind in scenario.cluster.unknown_kinds))
    for workload, pod in needy.items():
        at = scenario.places.get(workload, "")
        if forbidden:
            problem = f"it needs devices, and Berth is not allowed to list every {forbidden}"
            yield Code.FORBIDDEN_KIND.finding(problem, at=at, about=workload, supply=f"permission to list {forbidden}")
        if workload in failed:
            for problem, supply in _why_failure_is_unsure(scenario, engine, plane, pod):
                yield Code.RESOURCE_CLAIMS.saying(workload, problem, at=at, supply=supply)
        elif quota := _class_quota(engine, plane, pod):
            problem = f"may get an extended resource from devices, which Berth does not charge to {quota}"
            yield Code.DEVICES_UNKNOWN.saying(workload, problem, at=at)
        elif pod.metadata.creation_timestamp and (refusal := _claim_refusal(plane, pod)):
            yield Code.DEVICES_UNKNOWN.saying(workload, f"waits for a ResourceClaim that is refused: {refusal}", at=at)
    if engine.features.dra_extended_resources and _was_not_read(scenario, DeviceClass):
        for workload, pod in failed.items():
            if resource := _unoffered_resource(engine, pod):
                problem = f"requests {resource}, which devices may provide, and DeviceClasses were not read"
                yield Code.RESOURCE_CLAIMS.saying(workload, problem, at=scenario.places.get(workload, ""), supply=_DUMP)
    if not engine.features.dra_extended_resources and _EXTENDED_GATE not in scenario.rules.gates:
        classes = [
            device_class
            for device_class in scenario.cluster.state.of(DeviceClass).values()
            if device_class.metadata.uid
        ]
        provided = {device_class.spec.extended_resource_name for device_class in classes} - {""}
        for workload, pod in failed.items() if provided else ():
            if resource := next((name for name in engine.shape(pod).requests if name in provided), None):
                problem = f"requests {resource}, which a DeviceClass provides only with the gate {_EXTENDED_GATE}"
                at, supply = scenario.places.get(workload, ""), f"--feature-gates {_EXTENDED_GATE}=true"
                yield Code.RESOURCE_CLAIMS.saying(workload, problem, at=at, supply=supply)
    for gate in sorted(_gates_in_use(scenario, engine, bool(needy)) - scenario.rules.gates.keys()):
        problem = f"the objects for devices use the feature gate {gate}, which is off by default in this version"
        yield Code.DEVICES_UNKNOWN.finding(problem, supply=f"--feature-gates {gate}=true")
    if needy and (hidden := _pods_with_unseen_claims(scenario)):
        problem = f"the input lacks the ResourceClaims of {some(hidden)}, so their devices look free; add `{_DUMP}`"
        yield Code.MISSING_CLAIMS.finding(problem, supply=_DUMP)


def _about_ignored_claims(
    scenario: Scenario, engine: Engine, samples: Mapping[WorkloadRef, Pod]
) -> Iterator[Diagnostic]:
    problem = f"has resourceClaims, which Kubernetes {engine.features.version} ignores without the feature gate {_GATE}"
    code = Code.FIELD_DROPPED if _GATE in scenario.rules.gates else Code.DEVICES_UNKNOWN
    for workload, pod in samples.items():
        if pod.spec.resource_claims:
            yield code.saying(
                workload, problem, at=scenario.places.get(workload, ""), supply=f"--feature-gates {_GATE}=true"
            )


def _why_failure_is_unsure(
    scenario: Scenario, engine: Engine, plane: ControlPlane, pod: Pod
) -> Iterator[tuple[str, str]]:
    failure = engine.decide(pod, preempt=False).failure
    if failure and failure.doubt:
        supply = "pip install 'kube-berth[devices]'" if "kube-berth[devices]" in failure.doubt else ""
        yield f"has devices that Berth cannot judge: {failure.doubt}", supply
    if failure and failure.summary.endswith("feature is disabled."):
        yield f"has a claim that needs a feature gate: {failure.summary.partition(': ')[2]}", "--feature-gates"
    kinds: list[type[Object]] = [DeviceClass, ResourceSlice]
    if any(not plane.store.get(ResourceClaim, key) for key in pod.resource_claim_keys):
        kinds.append(ResourceClaim)
    templates = (pod_claim.resource_claim_template_name for pod_claim in pod.spec.resource_claims)
    if any(name and not plane.store.get(ResourceClaimTemplate, f"{pod.namespace}/{name}") for name in templates):
        kinds.append(ResourceClaimTemplate)
    absent = [kind.__name__ for kind in kinds if not _is_known(scenario, plane, kind)]
    if absent:
        yield (
            f"needs devices, and the input has no {' or '.join(absent)}; if the cluster has some, add `{_DUMP}`",
            _DUMP,
        )


def _is_known(scenario: Scenario, plane: ControlPlane, kind: type[Object]) -> bool:
    """Whether the input holds the cluster's objects of a kind."""
    if _was_not_read(scenario, kind):
        return False
    return scenario.is_whole or bool(plane.store.initial.of(kind)) or any(plane.store.all(kind))


def _gates_in_use(scenario: Scenario, engine: Engine, has_needy_pods: bool) -> set[str]:
    """Return the feature gates that Berth has off, though an object that bears on the answer needs them."""
    state = scenario.cluster.state
    slices = (
        [resource_slice.spec for resource_slice in state.of(ResourceSlice).values() if resource_slice.metadata.uid]
        if has_needy_pods
        else []
    )
    applied = (step.obj for phase in scenario.phases for step in phase.steps)
    has_rules = (has_needy_pods and state.of(DeviceTaintRule)) or any(type(it) is DeviceTaintRule for it in applied)
    devices = [device for resource_slice in slices for device in resource_slice.devices]
    in_use = {
        "DRAConsumableCapacity": any(device.allow_multiple_allocations for device in devices),
        "DRADeviceBindingConditions": any(device.binding_conditions for device in devices),
        "DRADeviceTaintRules": has_rules,
        "DRADeviceTaints": has_rules or any(device.taints for device in devices),
        "DRAPartitionableDevices": any(
            resource_slice.shared_counters or resource_slice.per_device_node_selection for resource_slice in slices
        ),
    }
    return {gate for gate, is_used in in_use.items() if is_used and not getattr(engine.features, GATES[gate])}


def _was_not_read(scenario: Scenario, kind: type[Object]) -> bool:
    return kind in scenario.cluster.unknown_kinds or kind.__name__ in scenario.unlisted


def _unoffered_resource(engine: Engine, pod: Pod) -> str | None:
    """Return an extended resource of the pod that no node offers."""
    names = filter(is_extended, engine.shape(pod).requests)
    return next((name for name in names if not any(usage.allocatable[0] for usage in engine.usage([name]))), None)


def _class_quota(engine: Engine, plane: ControlPlane, pod: Pod) -> str | None:
    """Name a quota's limit on a class whose devices could meet one of the pod's extended resources."""
    for device_class in engine.extended_resource_classes(pod):
        for quota in plane.store.all(ResourceQuota, pod.namespace):
            if (limit := device_class.name + CLASS_QUOTA_SUFFIX) in quota.spec.hard:
                return f"{limit} in ResourceQuota {quota.key}"
    return None


def _claim_refusal(plane: ControlPlane, pod: Pod) -> str | None:
    claims = [claim for claim in claims_to_create(plane.store, pod) if not plane.store.get(ResourceClaim, claim.key)]
    return next(filter(None, map(plane.api.refusal, claims)), None)


def _pods_with_unseen_claims(scenario: Scenario) -> list[str]:
    claims = scenario.cluster.state.of(ResourceClaim)
    return [
        pod.key
        for pod in scenario.pods
        if (pod.spec.resource_claims or pod.status.extended_resource_claim_status)
        and pod.spec.node_name
        and not pod.finished
        and (
            any(key not in claims for key in pod.resource_claim_keys)
            or (not pod.resource_claim_keys and not pod.status.resource_claim_statuses)
        )
    ]
