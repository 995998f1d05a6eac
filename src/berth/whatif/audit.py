"""Finds the running workloads that could move to another CPU architecture, and what holds back the rest."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from enum import StrEnum

from berth.base.text import some
from berth.controlplane.changes import Stuck
from berth.images.options import RegistryOptions
from berth.images.platforms import images_of
from berth.model.architecture import authored_node_affinity
from berth.model.diagnostics import Code, Diagnostic
from berth.model.labels import ARCH
from berth.model.pod import Pod, is_static
from berth.model.selectors import Requirement, equalities
from berth.model.workloads import DaemonSet, WorkloadRef
from berth.whatif.images import ImageResults, platforms_of, read_images
from berth.whatif.simulation import Simulation
from berth.whatif.usage import NodeUsage
from berth.whatif.verdict import Answer, Verdict

_ARCH_KEYS = (ARCH, "beta.kubernetes.io/arch")


class Portability(StrEnum):
    """Whether a workload can move to the target architecture."""

    HELD = "held back"
    UNKNOWN = "unknown"
    MOVABLE = "could move"
    THERE = "already there"


@dataclass(frozen=True, slots=True)
class AuditedWorkload:
    """One workload, with what its images and its node selection rules allow."""

    workload: WorkloadRef
    portability: Portability
    pods: Mapping[str, int]
    """How many run on each architecture."""
    cpu: int
    """The cpu requested by the pods that are not on the target, in millicores."""
    memory: int
    holding_back: tuple[str, ...]
    """The images that have no build for the target."""
    unreadable: tuple[str, ...]
    needless_pin: bool
    """Whether its own nodeSelector or node affinity keeps it off the target, though its images run there."""
    contradiction: tuple[str, ...]
    """The architectures that its own nodeSelector or node affinity allows, though its images don't run there."""
    would_fail: bool
    """Whether it is a DaemonSet that would start on the target's nodes and fail."""
    total_cpu: int
    """The cpu requested by all its pods, on any architecture."""
    total_memory: int

    def fault(self, target: str) -> str | None:
        """Say how it would fail, if it would, in words that follow its name."""
        if self.would_fail:
            return f"would start on every {target} node, but {some(self.holding_back)} has no {target} build"
        if self.contradiction:
            return f"selects {', '.join(self.contradiction)} nodes, where its images cannot run"
        return None


@dataclass(frozen=True, slots=True)
class Share:
    """The total requests of some pods: cpu in millicores, and memory in bytes."""

    pods: int = 0
    cpu: int = 0
    memory: int = 0


@dataclass(frozen=True)
class Audit(Answer):
    """The result of `audit`."""

    target: str
    workloads: tuple[AuditedWorkload, ...]
    """The largest first within each kind of portability."""
    shares: Mapping[Portability, Share]
    warnings: tuple[str, ...]
    usage: Mapping[str, NodeUsage]
    verdict: Verdict
    findings: tuple[Diagnostic, ...]
    scope: str = ""
    """Which workloads were asked about, in words such as ` in namespace shop`. Empty if all were."""

    @property
    def fits(self) -> bool:
        """Whether nodes of the target could be added without a DaemonSet or a pinned pod failing."""
        return self.verdict == Verdict.FITS


def audit(simulation: Simulation, target: str, options: RegistryOptions) -> Audit:
    """Inspect the images of every running workload, and say whether each could run on the `target` architecture."""
    scenario, usage = simulation.scenario, simulation.usage()
    pods: dict[WorkloadRef, list[Pod]] = {}
    for pod in scenario.pods:
        if not (pod.finished or pod.terminating or is_static(pod)) and pod.spec.node_name in usage:
            pods.setdefault(scenario.workload_of(pod), []).append(pod)
    samples = {workload: _one_pod_per_image_set(replicas) for workload, replicas in pods.items()}
    for workload, found in scenario.workloads.items():
        if isinstance(found, DaemonSet):  # Use the template: the controller rewrites its pods' node affinity.
            samples[workload] = [Pod(found.metadata, found.spec.template.spec)]
    if simulation.scope:
        selected = simulation.scope.workloads(scenario) | set(scenario.applied if simulation.scope.selector else ())
        samples = {workload: sample for workload, sample in samples.items() if workload in selected}
    simulation.progress("Reading images", 0, 0)
    answers = read_images((image for sample in samples.values() for pod in sample for image in images_of(pod)), options)
    present = {node.architecture for node in usage.values()} - {""} | {target}
    workloads = []
    totals: dict[Portability, Counter[str]] = {portability: Counter() for portability in Portability}
    for workload, sample in samples.items():
        requests_by_arch: dict[str, Counter[str]] = {}
        for pod in pods.get(workload, ()):
            footprint = simulation.engine.shape(pod).footprint
            requests_by_arch.setdefault(usage[pod.spec.node_name].architecture or "unlabelled", Counter()).update(
                footprint
            )
        audited = _audit_workload(workload, sample, requests_by_arch, answers, target, present)
        workloads.append(audited)
        for architecture, requested in requests_by_arch.items():
            totals[Portability.THERE if architecture == target else audited.portability].update(requested)
    order = list(Portability)
    unreadable = [
        Code.IMAGE_UNREADABLE.finding(f"cannot read the image {name}: {found}")
        for name, found in answers.items()
        if isinstance(found, Exception)
    ]
    failed = (Stuck(audited.workload, fault) for audited in workloads if (fault := audited.fault(target)))
    judgement = simulation.judge(unreadable, failed, needs_nodes=True)
    return Audit(
        target,
        tuple(
            sorted(workloads, key=lambda audited: (order.index(audited.portability), -audited.cpu, audited.workload))
        ),
        {portability: Share(total["pods"], total["cpu"], total["memory"]) for portability, total in totals.items()},
        judgement.warnings,
        usage,
        judgement.verdict,
        judgement.findings,
        str(simulation.scope),
        rules=simulation.scenario.rules,
        failed=judgement.failed,
    )


def _one_pod_per_image_set(pods: Iterable[Pod]) -> list[Pod]:
    """Return one pod for each set of images, of which a workload has two during a rollout."""
    return list({tuple(images_of(pod)): pod for pod in pods}.values())


def _audit_workload(
    workload: WorkloadRef,
    sample: list[Pod],
    requests_by_arch: Mapping[str, Counter[str]],
    answers: ImageResults,
    target: str,
    present: set[str],
) -> AuditedWorkload:
    platforms = [platforms_of(pod, answers) for pod in sample]
    holding_back = tuple(dict.fromkeys(image for found in platforms for image in found.lacking(target)))
    unreadable = tuple(dict.fromkeys(image for found in platforms for image in found.errors))
    pins = [_allowed_architectures(pod, present) for pod in sample]
    allows_target = all(allowed is None or target in allowed for allowed in pins)
    wrong = {
        name for allowed, found in zip(pins, platforms, strict=True) for name in allowed or () if found.lacking(name)
    }
    elsewhere = sum((requested for name, requested in requests_by_arch.items() if name != target), Counter[str]())
    portability = Portability.MOVABLE if elsewhere or not requests_by_arch else Portability.THERE
    return AuditedWorkload(
        workload,
        Portability.HELD if holding_back else Portability.UNKNOWN if unreadable else portability,
        {name: requested["pods"] for name, requested in sorted(requests_by_arch.items())},
        elsewhere["cpu"],
        elsewhere["memory"],
        holding_back,
        unreadable,
        needless_pin=not (allows_target or holding_back or unreadable),
        contradiction=tuple(sorted(wrong)),
        would_fail=workload.kind == "DaemonSet" and bool(holding_back) and allows_target and platforms[0].os == "linux",
        total_cpu=sum(requested["cpu"] for requested in requests_by_arch.values()),
        total_memory=sum(requested["memory"] for requested in requests_by_arch.values()),
    )


def _allowed_architectures(pod: Pod, present: set[str]) -> set[str] | None:
    """Return the architectures that the author's rules allow, or None if they say nothing of architecture."""
    selector = list(_on_architecture(equalities(pod.spec.node_selector)))
    affinity = authored_node_affinity(pod)
    terms = affinity.required.node_selector_terms if affinity and affinity.required else ()
    options = [selector + list(_on_architecture(term.match_expressions)) for term in terms if term.can_match] or [
        selector
    ]
    if not all(options):
        return None
    named = {
        value
        for option in options
        for requirement in option
        if requirement.operator == "In"
        for value in requirement.values
    }
    return {
        name
        for name in present | named
        if any(all(requirement.accepts(name) for requirement in option) for option in options)
    }


def _on_architecture(requirements: Iterable[Requirement]) -> Iterator[Requirement]:
    return (
        requirement
        for requirement in requirements
        if requirement.key in _ARCH_KEYS and requirement.operator in ("In", "NotIn")
    )
