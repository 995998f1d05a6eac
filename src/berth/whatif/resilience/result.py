"""The result of `resilience`."""

from collections.abc import Mapping
from dataclasses import dataclass

from berth.controlplane.changes import Stuck
from berth.model.diagnostics import Diagnostic
from berth.model.workloads import WorkloadRef
from berth.whatif.losses import Harm, WorkloadLoss
from berth.whatif.usage import NodeUsage
from berth.whatif.verdict import Answer, Verdict

NODE, ZONE = "node", "zone"
"""The two values of `--by` that are not labels."""


@dataclass(frozen=True, slots=True)
class LossScenario:
    """The loss of one node, or of all the nodes that have one value of a label."""

    by: str
    """`node`, `zone`, or a label's key."""
    value: str
    """The node's name, the zone, or the label's value."""
    nodes: int
    workloads: tuple[WorkloadLoss, ...]
    """Those that lose a pod, the worst first."""
    group: int = 0
    """Scenarios that end alike have the same number."""

    @property
    def node(self) -> str | None:
        return self.value if self.by == NODE else None

    @property
    def zone(self) -> str | None:
        return self.value if self.by == ZONE else None

    @property
    def harm(self) -> Harm:
        return self.workloads[0].harm if self.workloads else Harm.RECOVERS

    @property
    def harmed(self) -> list[WorkloadLoss]:
        return [loss for loss in self.workloads if loss.harm is not Harm.RECOVERS]

    def __str__(self) -> str:
        return f"{self.by} {self.value}" if self.by in (NODE, ZONE) else f"the nodes with {self.by}={self.value}"


@dataclass(frozen=True, slots=True)
class Undrainable:
    """A node for which `plan --drain` fails."""

    node: str
    stuck: tuple[Stuck, ...]
    blocked_by: tuple[str, ...]
    """The PodDisruptionBudgets that keep a pod on it."""


@dataclass(frozen=True, slots=True)
class ProvenFix:
    """A change that was carried out in the model, and did what it says."""

    object: WorkloadRef
    """The workload that it helps, or the PodDisruptionBudget that no longer blocks a drain."""
    description: str
    effect: str


@dataclass(frozen=True)
class Resilience(Answer):
    """The result of `resilience`."""

    scenarios: tuple[LossScenario, ...]
    """The greatest harm first."""
    undrainable: tuple[Undrainable, ...]
    fixes: tuple[ProvenFix, ...]
    not_tried: int
    """How many losses and drains the time limit left out."""
    stuck: tuple[Stuck, ...]
    """The steps of the manifests that are stuck before anything is lost."""
    usage: Mapping[str, NodeUsage]
    """Each node's utilisation before anything is lost."""
    sources: tuple[str, ...]
    verdict: Verdict
    warnings: tuple[str, ...]
    findings: tuple[Diagnostic, ...]
    scope: str = ""
    """Which workloads were asked about, in words such as ` in namespace shop`. Empty if all were."""

    @property
    def fits(self) -> bool:
        """Whether the verdict is `fits`, and so only an accepted workload is ever left with no replica."""
        return self.verdict == Verdict.FITS
