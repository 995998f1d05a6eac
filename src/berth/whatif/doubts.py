"""The findings that depend on which pods a what-if is about, and on how those pods fared."""

from collections.abc import Iterable, Iterator, Mapping
from difflib import get_close_matches

from berth.controlplane.admission import Admission, RefusedPod
from berth.controlplane.control_plane import ControlPlane
from berth.engine import Engine
from berth.manifests.scenario import Scenario
from berth.model.admission import LimitRange, PriorityClass, RuntimeClass
from berth.model.diagnostics import Code, Diagnostic
from berth.model.labels import ZONE
from berth.model.meta import Object
from berth.model.pod import DEFAULT_SCHEDULER, Pod
from berth.model.volumes import PersistentVolumeClaim, StorageClass
from berth.model.workloads import Job, WorkloadRef
from berth.whatif.claim_doubts import about_new_claims
from berth.whatif.denials import about_denials
from berth.whatif.device_doubts import about_devices
from berth.whatif.gangs import about_gangs
from berth.whatif.gaps import missing_volumes
from berth.whatif.newer import about_newer

_OWN_SCHEDULERS = (DEFAULT_SCHEDULER, "berth")


def about_subject(
    scenario: Scenario,
    engine: Engine,
    plane: ControlPlane,
    samples: Mapping[WorkloadRef, Pod],
    failed: Iterable[tuple[WorkloadRef, Pod]],
) -> Iterator[Diagnostic]:
    """`samples` has a pod of each workload of the subject that needs a node, and `failed` one of each that fails."""
    for workload, pod in samples.items():
        if scenario.webhooks:
            yield from scenario.webhooks.findings(workload, pod, scenario.places.get(workload, ""))
        for code, problem, supply in _about_pod(scenario, engine, workload, pod):
            finding = code.saying(workload, problem, at=scenario.places.get(workload, ""), supply=supply)
            live = plane.store.initial.of(Job).get(workload.key) if code is Code.SUSPENDED else None
            yield finding.as_note() if live and live.spec.suspend else finding
    yield from about_newer(scenario, engine, plane, samples)
    yield from missing_volumes(scenario, samples)
    yield from about_new_claims(scenario, plane.store, samples)
    failures = dict(failed)
    yield from about_denials(scenario, (workload for workload in samples if workload not in failures))
    yield from about_devices(scenario, engine, plane, samples, failures)
    yield from about_gangs(scenario, engine, plane, samples, failures)
    for workload, pod in failures.items():
        for problem in _limit_range_refusals(scenario, pod):
            yield Code.LIMIT_RANGE.saying(workload, problem, at=scenario.places.get(workload, ""))
        for kind, effect in _absent_kinds(scenario, plane, pod):
            command = f"kubectl get {kind.PLURAL}{' -A' if kind.NAMESPACED else ''} -o json"
            problem = f"the files hold no {kind.__name__}, so {effect}; if the cluster has some, add `{command}`"
            yield Code.MISSING_KIND.finding(
                problem, at=scenario.places.get(workload, ""), about=workload, supply=command
            )
    if plane.api.provisioned_anywhere and len({node.metadata.labels.get(ZONE) for node in scenario.nodes}) > 1:
        for name in sorted(plane.api.provisioned_anywhere):
            yield Code.IMMEDIATE_BINDING.finding(
                "it binds immediately, so a new volume may be put in a zone where its pod does not fit; "
                "it is planned as reachable from any node that the class allows",
                at=scenario.places.get(WorkloadRef("StorageClass", "", name), ""),
                about=WorkloadRef("StorageClass", "", name),
                supply="volumeBindingMode: WaitForFirstConsumer",
            )


def has_profile(engine: Engine, pod: Pod) -> bool:
    """Whether the engine has the rules of the pod's scheduler."""
    return pod.spec.scheduler_name in (*_OWN_SCHEDULERS, *engine.profiles)


def _about_pod(scenario: Scenario, engine: Engine, workload: WorkloadRef, pod: Pod) -> Iterator[tuple[Code, str, str]]:
    spec = pod.spec
    if spec.scheduling_gates:
        gates = ", ".join(gate.name for gate in spec.scheduling_gates)
        yield Code.GATED, f"is gated by {gates}, and is judged as if released", ""
    if workload in scenario.suspended:
        yield Code.SUSPENDED, "is suspended, and is judged as if resumed", "the manifest without `suspend`"
    if not has_profile(engine, pod) and spec.scheduler_name not in scenario.scheduler_names:
        known = sorted({*_OWN_SCHEDULERS, *engine.profiles, *scenario.scheduler_names})
        hint = "".join(f" (did you mean {name}?)" for name in get_close_matches(spec.scheduler_name, known, 1))
        problem = f"is for the scheduler {spec.scheduler_name}{hint}, which has placed no pod here and may not exist"
        yield Code.UNUSED_SCHEDULER, problem, "the right schedulerName, or its profile with --scheduler-config"
    elif not has_profile(engine, pod):
        profile = engine.profile_for(pod).name
        problem = f"is for the scheduler {spec.scheduler_name}, and is judged by the rules of {profile}"
        yield Code.OTHER_SCHEDULER, problem, "that scheduler's configuration, with --scheduler-config"
    for extender in engine.config.extenders:
        if extender.interested_in(spec):
            yield (
                Code.EXTENDER_NOT_CALLED,
                f"is judged without the extender {extender.name}, which was not called",
                "",
            )


def _limit_range_refusals(scenario: Scenario, pod: Pod) -> Iterator[str]:
    """Name the LimitRanges that make admission refuse a pod, which the API server's own message does not."""
    ranges = [obj for obj in scenario.objects_after if isinstance(obj, LimitRange) and obj.namespace == pod.namespace]
    unknown = (PriorityClass, RuntimeClass)
    if ranges and isinstance(scenario.admission.admit(pod), RefusedPod):
        without = Admission(unknown=unknown).admit(pod)
        for limit_range in ranges:
            alone = Admission([limit_range], unknown=unknown).admit(pod)
            if isinstance(alone, RefusedPod) and alone != without:
                yield f"has its pods refused because of the defaults or bounds of LimitRange {limit_range.key}"


def _absent_kinds(scenario: Scenario, plane: ControlPlane, pod: Pod) -> Iterator[tuple[type[Object], str]]:
    """Yield the kinds that a failing pod refers to, and of which a dump holds none."""
    if scenario.is_whole:
        return
    store, spec = plane.store, pod.spec
    named: tuple[tuple[type[Object], str], ...] = (
        (PriorityClass, "" if spec.priority_class_name.startswith("system-") else spec.priority_class_name),
        (RuntimeClass, spec.runtime_class_name),
    )
    for kind, name in named:
        if name and not store.get(kind, name) and not any(obj.metadata.uid for obj in store.initial.of(kind).values()):
            yield kind, f"{name} is not found"
    names = filter(None, (volume.claim_name(pod.name) for volume in spec.volumes))
    claims = [store.get(PersistentVolumeClaim, f"{pod.namespace}/{name}") for name in names]
    if not (store.initial.of(StorageClass) or any(store.all(StorageClass))) and any(
        claim and not claim.bound and claim.spec.storage_class_name != "" for claim in claims
    ):
        yield StorageClass, "its claims stay unbound"
