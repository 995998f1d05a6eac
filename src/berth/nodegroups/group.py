"""A node group: what its owner configured, and what its cloud reports."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from berth.model.meta import Labels
from berth.model.node import Node, Taint
from berth.model.quantity import ResourceList

DEFAULT_GROUP = "default"
"""The name of the group that serves pods which select no node."""


@dataclass(frozen=True, slots=True)
class Declared:
    """What the group file or the cloud says about a group's nodes. It may be partial."""

    labels: Labels = field(default_factory=dict)
    taints: tuple[Taint, ...] = ()
    allocatable: ResourceList = field(default_factory=dict)
    zones: tuple[str, ...] = ()

    def over(self, other: "Declared") -> "Declared":
        """Return this, with its gaps filled from `other`."""
        return Declared(
            other.labels | self.labels,
            self.taints or other.taints,
            other.allocatable | self.allocatable,
            self.zones or other.zones,
        )


@dataclass(frozen=True, slots=True)
class AwsOptions:
    launch_template_id: str = ""
    launch_template_version: str = ""
    fleet_instance_ready_timeout: float = 60.0
    lifecycle: str = "on-demand"
    instance_type_overrides: tuple[str, ...] = ()
    resource_tagging: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class NodeGroup:
    """One entry of the group file, under the file's own names. Periods are seconds, and 0 turns one off."""

    name: str
    label_key: str
    label_value: str
    cloud_provider_group_name: str
    min_nodes: int = 0
    max_nodes: int = 0
    taint_lower_capacity_threshold_percent: int
    taint_upper_capacity_threshold_percent: int
    scale_up_threshold_percent: int
    slow_node_removal_rate: int = 0
    fast_node_removal_rate: int = 0
    soft_delete_grace_period: float
    hard_delete_grace_period: float
    scale_up_cool_down_period: float
    taint_effect: str = "NoSchedule"
    dry_mode: bool = False
    scale_on_starve: bool = False
    exclude_tainted_node_pods: bool = False
    max_node_age: float = 0.0
    unhealthy_node_grace_period: float = 0.0
    health_check_newest_nodes_percent: int = 0
    max_unhealthy_nodes_percent: int = 0
    aws: AwsOptions = AwsOptions()
    # Escalator has none of the rest.
    priority: int = 0
    template: Declared = field(default_factory=Declared)
    max_node_provision_time: float = 900.0
    respect_disruption_budgets: bool = True

    def selects(self, node: Node) -> bool:
        return node.metadata.labels.get(self.label_key) == self.label_value

    @property
    def sized_by_cloud(self) -> bool:
        return self.min_nodes == self.max_nodes == 0


@dataclass(frozen=True, slots=True)
class Machine:
    leaving: bool = False
    """Whether it is being terminated, and so is no longer part of the target."""
    launched: float | None = None


@dataclass(frozen=True, slots=True)
class CloudGroup:
    """A group as its provider sees it."""

    min_size: int
    max_size: int
    target: int
    machines: Mapping[str, Machine] = field(default_factory=dict)
    """By the `spec.providerID` that each one's Node has, or will have."""
    template: Declared = field(default_factory=Declared)

    def runs(self, node: Node) -> bool:
        """Whether the node's machine is in this group, and staying."""
        machine = self.machines.get(node.spec.provider_id)
        return machine is not None and not machine.leaving
