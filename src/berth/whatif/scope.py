"""What `-n`, `-A`, `-l` and a kind select. They narrow the question, and never the cluster that answers it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

from berth.base.errors import InputError, located
from berth.manifests.scenario import Scenario
from berth.model.meta import Labels
from berth.model.pod import Pod
from berth.model.policy import Namespace
from berth.model.selector_syntax import parse_selector
from berth.model.selectors import Requirement, all_hold
from berth.model.workloads import CronJob, Workload, WorkloadRef


@dataclass(frozen=True)
class Scope:
    """Each field that is empty selects everything."""

    namespace: str = ""
    selector: str = ""
    kind: str = ""

    def __bool__(self) -> bool:
        return bool(self.namespace or self.selector or self.kind)

    def __str__(self) -> str:
        """Words to follow a noun, such as ` in namespace shop with app=web`."""
        parts = (("of kind", self.kind), ("in namespace", self.namespace), ("with", self.selector))
        return "".join(f" {words} {value}" for words, value in parts if value)

    @cached_property
    def requirements(self) -> tuple[Requirement, ...]:
        with located(field="--selector"):
            return parse_selector(self.selector)

    def has_pod(self, scenario: Scenario, pod: Pod) -> bool:
        return not self or self._has(scenario, scenario.workload_of(pod), pod.metadata.labels)

    def workloads(self, scenario: Scenario) -> set[WorkloadRef]:
        """Return the selected top-level workloads, live or not.

        It is an error if there is none, since a slip of the keys would otherwise pass. A namespace may be empty.
        """
        found = {name for name, labels in _labelled(scenario) if self._has(scenario, name, labels)}
        is_known = any(isinstance(obj, Namespace) and obj.name == self.namespace for obj in scenario.objects_after)
        if self and not found and (self.selector or self.kind or not is_known):
            raise InputError(f"there is no pod or workload{self}")
        return found

    def _has(self, scenario: Scenario, name: WorkloadRef, labels: Labels) -> bool:
        """A pod has its workload's labels too, so that `-l` finds what `kubectl get deploy -l` does."""
        if self.namespace not in ("", name.namespace) or self.kind not in ("", name.kind):
            return False
        workload = scenario.workloads.get(name)
        return all_hold(self.requirements, {**workload.metadata.labels, **labels} if workload else labels)


def _labelled(scenario: Scenario) -> Iterator[tuple[WorkloadRef, Labels]]:
    """Yield the labels of each pod and pod template, with its top-level workload."""
    for name, workload in scenario.workloads.items():
        if scenario.top_owner(name) == name or name.kind != "ReplicaSet":
            yield scenario.top_owner(name), _template_labels(workload)
    pods: Iterable[Pod] = (*scenario.pods, *scenario.applied_pods.values())
    yield from ((scenario.workload_of(pod), pod.metadata.labels) for pod in pods if not pod.finished)


def _template_labels(workload: Workload) -> Labels:
    spec = workload.spec.job_template.spec if isinstance(workload, CronJob) else workload.spec
    return spec.template.metadata.labels
