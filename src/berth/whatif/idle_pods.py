"""The findings about a change that schedules, and may still run nothing: the wrong nodes, or none at all."""

from collections.abc import Iterable, Iterator
from difflib import SequenceMatcher

from berth.advice.causes.labels import node_requirements
from berth.controlplane.changes import Apply
from berth.manifests.scenario import Scenario
from berth.model.diagnostics import Code, Diagnostic
from berth.model.labels import OS
from berth.model.node import Node
from berth.model.pod import Pod, PodSpec, is_daemon_or_static
from berth.model.workloads import DaemonSet, WorkloadRef
from berth.nodegroups.known_taints import is_not_ready
from berth.whatif.outcome import Outcome


def may_not_start(scenario: Scenario, outcome: Outcome) -> Iterator[Diagnostic]:
    """kube-scheduler looks neither at a node's operating system nor at its Ready condition."""
    used = filter(None, map(scenario.cluster.state.of(Node).get, {pod.node for pod in outcome.pods if pod.node}))
    odd = {node.name: node for node in used if is_unusual(node)}
    tried = set[tuple[WorkloadRef, str, bool]]()
    for placed in outcome.pods if odd else ():
        workload, node = placed.workload, odd.get(placed.node or "")
        if node and placed.is_subject and workload not in outcome.stuck and (pod := outcome.samples.get(workload)):
            if (sort := (workload, _system(node), is_not_ready(node))) in tried:
                continue
            tried.add(sort)
            for problem, supply in _obstacles(pod, node, scenario.nodes):
                at = scenario.places.get(workload, "")
                yield Code.MAY_NOT_START.finding(problem, at=at, about=workload, supply=supply)


def is_unusual(node: Node) -> bool:
    """Whether a pod that the scheduler puts on this node may get a finding."""
    return is_not_ready(node) or _system(node) != "linux"


def _obstacles(pod: Pod, node: Node, nodes: Iterable[Node]) -> Iterator[tuple[str, str]]:
    spec, system = pod.spec, _system(node)
    is_meant = spec.os.name == system if spec.os else system == "linux" or _selects_system(spec, system, nodes)
    if not (is_meant or spec.node_name):
        problem = f"a pod is put on {node.name}, which runs {system}, and nothing shows that the pod is meant for that"
        yield problem, f"a nodeSelector for {OS}"
    # A network plugin's pods are what makes a node Ready.
    if is_not_ready(node) and not (spec.host_network or is_daemon_or_static(pod)):
        yield f"a pod is put on {node.name}, which is not Ready", "a Ready node, or tolerations that avoid this one"


def _selects_system(spec: PodSpec, system: str, nodes: Iterable[Node]) -> bool:
    """Whether a pod names an operating system, or selects only nodes that run this one."""
    needs = list(node_requirements(spec))
    if any(need.key.removeprefix("beta.") == OS for need in needs):
        return True
    required = spec.affinity.node_affinity.required if spec.affinity and spec.affinity.node_affinity else None
    return bool(needs) and not any(
        spec.node_selector.items() <= node.metadata.labels.items()
        and (required is None or required.matches(node.name, node.metadata.labels))
        for node in nodes
        if _system(node) != system
    )


def _system(node: Node) -> str:
    return node.metadata.labels.get(OS, "linux")


def misspelt_selectors(scenario: Scenario) -> Iterator[Diagnostic]:
    """A DaemonSet that selects no node has no pod to fail. Many are meant to wait so, and only a near miss counts."""
    for step in (step for phase in scenario.phases for step in phase.steps):
        if not (isinstance(step, Apply) and step.revision and isinstance(step.obj, DaemonSet)):
            continue
        name = WorkloadRef.of(step.obj)
        labels = {f"{key}={value}" for node in scenario.nodes for key, value in node.metadata.labels.items()}
        for key, value in step.obj.spec.template.spec.node_selector.items():
            wanted = f"{key}={value}"
            near = (
                None if wanted in labels else min((label for label in labels if _is_typo(wanted, label)), default=None)
            )
            if near:
                problem = f"it runs no pod, since no node has the label {wanted} (did you mean {near}?)"
                supply = "a label that its nodes have, or --accept if they come later"
                yield Code.SELECTS_NO_NODE.finding(problem, at=scenario.places.get(name, ""), about=name, supply=supply)


def _is_typo(written: str, label: str) -> bool:
    """Whether one letter is missing or added, or letters are swapped. `gpu-a` and `gpu-b` are two names."""
    if len(written) == len(label):
        return sorted(written) == sorted(label) and _digits(written) == _digits(label)
    if abs(len(written) - len(label)) > 1 or _digits(written) != _digits(label):
        return False
    common = sum(block.size for block in SequenceMatcher(None, written, label).get_matching_blocks())
    return common == min(len(written), len(label))


def _digits(text: str) -> list[str]:
    return [character for character in text if character.isdigit()]
