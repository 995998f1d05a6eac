"""Finds the evicted pods that are put on another CPU architecture, for which their images may have no build."""

from collections.abc import Iterator

from berth.advice.causes.labels import node_requirements
from berth.controlplane.state import ClusterState
from berth.engine import Engine
from berth.manifests.scenario import Scenario
from berth.model.diagnostics import Code, Diagnostic
from berth.model.labels import ARCH
from berth.model.node import Node
from berth.model.pod import Pod, is_ready
from berth.model.workloads import WorkloadRef
from berth.whatif.outcome import Outcome


def other_architecture(scenario: Scenario, engine: Engine, outcome: Outcome) -> Iterator[Diagnostic]:
    """A pod is taken to run there if it selects an architecture, or if its images are running on that one."""
    state, tried = scenario.cluster.state, set[tuple[WorkloadRef, str]]()
    live = state.of(Node)
    for moved in outcome.pods:
        if not (moved.origin and moved.node and moved.is_subject):
            continue
        old, new = architecture(live.get(moved.origin)), architecture(live.get(moved.node) or engine.node(moved.node))
        if old == new or not (old and new) or (moved.workload, new) in tried:
            continue
        tried.add((moved.workload, new))
        pod = outcome.samples.get(moved.workload)
        if pod and (image := unproven_image(state, pod, new)):
            yield Code.OTHER_ARCHITECTURE.saying(
                moved.workload,
                f"has a pod that moves from {old} to {new} ({moved.node}), and nothing shows that {image} runs there",
                supply=f"--inspect-images, or a nodeSelector for {ARCH}",
            )


def unproven_image(state: ClusterState, pod: Pod, arch: str) -> str | None:
    """Return one of the pod's images that is not known to run on an architecture."""
    if any(need.key.removeprefix("beta.") == ARCH for need in node_requirements(pod.spec)):
        return None
    running = state.cached("images by architecture", lambda: _running_images(state))
    return next((image for image in _images(pod) if (image, arch) not in running), None)


def architecture(node: Node | None) -> str:
    return node.metadata.labels.get(ARCH, "") if node else ""


def _images(pod: Pod) -> Iterator[str]:
    return (container.image for container in (*pod.spec.containers, *pod.spec.init_containers))


def _running_images(state: ClusterState) -> set[tuple[str, str]]:
    return {
        (image, architecture(node))
        for node in state.of(Node).values()
        for pod in state.pods_on(node.name)
        if is_ready(pod)
        for image in _images(pod)
    }
