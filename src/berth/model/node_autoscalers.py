"""What a cluster's own node autoscaler publishes: Karpenter's objects, and Cluster Autoscaler's status."""

from berth.model.meta import Condition, Model, Object, ObjectMeta
from berth.model.node import Taint
from berth.model.quantity import ResourceList

NODE_POOL = "karpenter.sh/nodepool"
"""The label of Karpenter's nodes and NodeClaims that names their NodePool."""


class PoolRequirement(Model, frozen=True):
    """A node selector requirement, which may also have the operators `Gte` and `Lte`."""

    key: str = ""
    operator: str = ""
    values: tuple[str, ...] = ()
    min_values: int = 0


class NodeClaimSpec(Model, frozen=True):
    requirements: tuple[PoolRequirement, ...] = ()
    taints: tuple[Taint, ...] = ()
    termination_grace_period: str | None = None


class NodeClaimTemplate(Model, frozen=True):
    metadata: ObjectMeta = ObjectMeta()
    spec: NodeClaimSpec = NodeClaimSpec()


class NodeBudget(Model, frozen=True):
    """How many of a pool's nodes Karpenter may disrupt at once."""

    nodes: int | str = "10%"
    reasons: tuple[str, ...] | None = None
    """None stands for every reason."""
    schedule: str | None = None


class PoolDisruption(Model, frozen=True):
    budgets: tuple[NodeBudget, ...] = (NodeBudget(),)


class NodePoolSpec(Model, frozen=True):
    template: NodeClaimTemplate = NodeClaimTemplate()
    limits: ResourceList = {}
    disruption: PoolDisruption = PoolDisruption()
    weight: int = 0
    replicas: int | None = None
    """If this is set, the pool is static: it has this many nodes, whatever pods are pending."""


class NodePoolStatus(Model, frozen=True):
    resources: ResourceList = {}
    """The total capacity of the pool's nodes and NodeClaims."""
    conditions: tuple[Condition, ...] = ()


class NodePool(Object, frozen=True):
    API_VERSION = "karpenter.sh/v1"
    PLURAL = "nodepools"
    NAMESPACED = False

    spec: NodePoolSpec = NodePoolSpec()
    status: NodePoolStatus = NodePoolStatus()


class NodeClaimStatus(Model, frozen=True):
    node_name: str = ""
    capacity: ResourceList = {}
    allocatable: ResourceList = {}


class NodeClaim(Object, frozen=True):
    API_VERSION = "karpenter.sh/v1"
    PLURAL = "nodeclaims"
    NAMESPACED = False

    status: NodeClaimStatus = NodeClaimStatus()


class AutoscaledGroup(Model, frozen=True):
    """One node group in Cluster Autoscaler's status."""

    name: str = ""
    """The cloud's name for it."""
    min_size: int = 0
    max_size: int = 0
    target: int = 0
    healthy: bool = True
    backoff: str = ""
    """If a scale-up has failed and is not being retried yet, its error code or `unknown`."""


class ClusterAutoscalerStatus(Object, frozen=True):
    """What Berth reads from the ConfigMap `cluster-autoscaler-status`. Only a snapshot has it in this form."""

    API_VERSION = "kube-berth.io/v1"
    PLURAL = "clusterautoscalerstatuses"

    time: str = ""
    groups: tuple[AutoscaledGroup, ...] = ()
