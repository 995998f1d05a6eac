"""The findings of a what-if: what Berth assumed, what looks wrong, and what it lacks. docs/findings.md lists them."""

import dataclasses
from dataclasses import dataclass
from enum import Enum, StrEnum, auto

from berth.model.workloads import WorkloadRef


class Level(StrEnum):
    NOTE = "note"
    """It never affects the verdict."""
    WARNING = "warning"
    """It makes the verdict `does-not-fit` under `--strict`."""
    UNKNOWN = "unknown"
    """Berth lacks something that the answer depends on."""


class Effect(Enum):
    """What a finding does to the verdict. A doubt that cannot change the answer in hand is reported as a note."""

    NOTE = auto()
    WARNING = auto()
    SLIP = auto()
    """A likely mistake in a manifest. It turns a pass into `unknown`, and is a warning for `--strict` too."""
    DOUBTS_PASS = auto()
    """More may be needed than Berth could plan."""
    DOUBTS_CAPACITY = auto()
    """Less may be free than Berth could see. This matters only if some pod of the subject may need a node."""
    DOUBTS_FAILURE = auto()
    """The finding's object, or with none every object, may fail only because Berth lacks something."""
    DOUBTS_EITHER = auto()
    """The finding's object may pass or fail."""


@dataclass(frozen=True, slots=True)
class Diagnostic:
    """One entry of a result's `findings`."""

    code: str
    level: Level
    message: str
    file: str | None = None
    line: int | None = None
    object: WorkloadRef | None = None
    supply: str | None = None
    """What to give Berth, or to change, so that the finding goes away."""
    accepted: bool = False
    """Whether `--accept` named it."""
    template: str | None = None
    """The Helm template from which that part of the file was rendered."""

    def as_note(self) -> "Diagnostic":
        """Return the finding so that it has no effect on the verdict."""
        return dataclasses.replace(self, level=Level.NOTE)


def file_and_line(place: str) -> tuple[str | None, int | None]:
    """Split a place, which is empty, a file, or `FILE:LINE`."""
    file, _, line = place.rpartition(":")
    return (file or None, int(line)) if line.isascii() and line.isdigit() else (place or None, None)


class Code(StrEnum):
    """A finding's code, which never changes, with its effect."""

    effect: Effect

    def __new__(cls, code: str, effect: Effect) -> "Code":
        member = str.__new__(cls, code)
        member._value_, member.effect = code, effect
        return member

    # The files
    DUPLICATE_MANIFEST = "duplicate-manifest", Effect.WARNING
    EMPTY_FILE = "empty-file", Effect.WARNING
    DUPLICATE_KEY = "duplicate-key", Effect.WARNING
    MISSING_SEPARATOR = "missing-separator", Effect.SLIP
    UNKNOWN_FIELD = "unknown-field", Effect.SLIP
    IGNORED_FIELD = "ignored-field", Effect.WARNING
    WRONG_UNIT = "wrong-unit", Effect.SLIP
    OTHER_NAMESPACE = "other-namespace", Effect.SLIP
    BROKEN_FILE = "broken-file", Effect.WARNING
    INVALID_TEMPLATE = "invalid-template", Effect.SLIP
    INVALID_NAME = "invalid-name", Effect.SLIP
    UNSERVED_API_VERSION = "unserved-api-version", Effect.SLIP
    MANIFEST_HAS_UID = "manifest-has-uid", Effect.NOTE

    # What is known of the cluster
    MISSING_PODS = "missing-pods", Effect.DOUBTS_CAPACITY
    NO_PODS = "no-pods", Effect.WARNING
    MISSING_KIND = "missing-kind", Effect.DOUBTS_FAILURE
    MISSING_VOLUMES = "missing-volumes", Effect.DOUBTS_EITHER
    MISSING_BUDGETS = "missing-budgets", Effect.DOUBTS_PASS
    MISSING_OWNER = "missing-owner", Effect.DOUBTS_PASS
    OLD_SNAPSHOT = "old-snapshot", Effect.DOUBTS_PASS
    NODES_ADDED = "nodes-added", Effect.NOTE
    CLUSTER_NOT_READ = "cluster-not-read", Effect.WARNING
    MISSING_CLAIMS = "missing-claims", Effect.DOUBTS_CAPACITY
    MISSING_NAMESPACE = "missing-namespace", Effect.WARNING
    MISSING_WORKLOAD = "missing-workload", Effect.DOUBTS_PASS
    NOT_CREATED = "not-created", Effect.DOUBTS_PASS
    FORBIDDEN_KIND = "forbidden-kind", Effect.DOUBTS_CAPACITY
    KIND_NOT_READ = "kind-not-read", Effect.NOTE

    # Kubernetes versions
    VERSION_OUT_OF_RANGE = "version-out-of-range", Effect.WARNING
    UNKNOWN_VALUE = "unknown-value", Effect.DOUBTS_EITHER
    UNKNOWN_SETTING = "unknown-setting", Effect.DOUBTS_EITHER
    SETTING_IGNORED = "setting-ignored", Effect.NOTE
    FEATURE_GATE = "feature-gate", Effect.DOUBTS_EITHER
    FEATURE_GATE_MAY_HELP = "feature-gate-may-help", Effect.DOUBTS_FAILURE
    FIELD_DROPPED = "field-dropped", Effect.WARNING

    # Applying the manifests
    REDACTED_TEMPLATE = "redacted-template", Effect.WARNING
    FIELD_LEFT_OUT = "field-left-out", Effect.DOUBTS_PASS
    FIELD_CONFLICT = "field-conflict", Effect.DOUBTS_PASS
    FIELD_KEPT = "field-kept", Effect.NOTE
    QUOTA_COUNT = "quota-count", Effect.DOUBTS_PASS
    TEMPLATE_NOT_ROLLED_OUT = "template-not-rolled-out", Effect.WARNING

    # The pods that will run
    UNKNOWN_KIND = "unknown-kind", Effect.DOUBTS_PASS
    INJECTED = "injected", Effect.NOTE
    UNKNOWN_WEBHOOK = "unknown-webhook", Effect.DOUBTS_PASS
    SIDECAR_REFUSED = "sidecar-refused", Effect.DOUBTS_PASS
    SELECTS_NO_NODE = "selects-no-node", Effect.SLIP
    DRY_RUN_FAILED = "dry-run-failed", Effect.WARNING
    AUTOSCALED = "autoscaled", Effect.NOTE
    MAXIMUM_FITS = "maximum-fits", Effect.NOTE
    MAXIMUM_DOES_NOT_FIT = "maximum-does-not-fit", Effect.NOTE
    MAXIMUM_NOT_PLANNED = "maximum-not-planned", Effect.NOTE
    UNKNOWN_SCALE_TARGET = "unknown-scale-target", Effect.DOUBTS_PASS
    LIMIT_RANGE = "limit-range", Effect.NOTE
    GATED = "gated", Effect.WARNING
    SUSPENDED = "suspended", Effect.WARNING
    GANG_SCHEDULER = "gang-scheduler", Effect.NOTE
    GANG_LATER_PODS = "gang-later-pods", Effect.NOTE
    GANG_UNNAMED = "gang-unnamed", Effect.WARNING
    GANG_SEARCH_LIMIT = "gang-search-limit", Effect.DOUBTS_FAILURE
    OTHER_SCHEDULER = "other-scheduler", Effect.WARNING
    UNUSED_SCHEDULER = "unused-scheduler", Effect.SLIP
    EXTENDER_NOT_CALLED = "extender-not-called", Effect.WARNING
    IMAGE_UNREADABLE = "image-unreadable", Effect.WARNING
    RESOURCE_CLAIMS = "resource-claims", Effect.DOUBTS_FAILURE
    DEVICES_UNKNOWN = "devices-unknown", Effect.DOUBTS_EITHER

    # How the change unfolds
    PREEMPTS = "preempts", Effect.WARNING
    PREEMPTS_PLACEHOLDER = "preempts-placeholder", Effect.NOTE
    REPLICAS_DO_NOT_FIT = "replicas-do-not-fit", Effect.WARNING
    WORKLOAD_LEFT_SHORT = "workload-left-short", Effect.WARNING
    MAY_NOT_START = "may-not-start", Effect.DOUBTS_PASS
    OTHER_ARCHITECTURE = "other-architecture", Effect.WARNING
    NOT_PROVISIONED = "not-provisioned", Effect.DOUBTS_PASS
    UNKNOWN_OWNER = "unknown-owner", Effect.DOUBTS_PASS
    POD_FINALIZER = "pod-finalizer", Effect.DOUBTS_PASS
    EMPTYDIR_LOST = "emptydir-lost", Effect.WARNING
    BUDGET_ALLOWS_NOTHING = "budget-allows-nothing", Effect.WARNING
    IMMEDIATE_BINDING = "immediate-binding", Effect.WARNING
    LOST_DOMAIN_COUNTS = "lost-domain-counts", Effect.WARNING
    DEPENDS_ON_CHANCE = "depends-on-chance", Effect.DOUBTS_EITHER
    ONE_SEED = "one-seed", Effect.NOTE
    STEP_LIMIT = "step-limit", Effect.DOUBTS_EITHER

    # Outages and pool upgrades
    NO_REPLICA_LEFT = "no-replica-left", Effect.WARNING
    CANNOT_DRAIN = "cannot-drain", Effect.WARNING
    NODES_WITHOUT_LABEL = "nodes-without-label", Effect.WARNING
    UPGRADE_INTERRUPTS = "upgrade-interrupts", Effect.WARNING
    CONTROL_PLANE_LOST = "control-plane-lost", Effect.DOUBTS_PASS
    LOCAL_VOLUME_LOST = "local-volume-lost", Effect.WARNING
    OVER_GROUP_LIMIT = "over-group-limit", Effect.DOUBTS_PASS
    KARPENTER_WAITS = "karpenter-waits", Effect.DOUBTS_PASS
    NOT_FINISHED = "not-finished", Effect.DOUBTS_PASS
    FIXES_NOT_SOUGHT = "fixes-not-sought", Effect.NOTE

    # Node groups
    NEEDS_NEW_NODES = "needs-new-nodes", Effect.WARNING
    UNKNOWN_NODE_SHAPE = "unknown-node-shape", Effect.DOUBTS_FAILURE
    NEW_NODE_MAY_BE_LOST = "new-node-may-be-lost", Effect.DOUBTS_PASS
    NO_NEW_NODE = "no-new-node", Effect.NOTE
    NODE_GROUP = "node-group", Effect.WARNING

    # Consolidation
    GANG_DISRUPTED = "gang-disrupted", Effect.WARNING
    NO_PRICE = "no-price", Effect.WARNING
    NO_NODE_LEFT = "no-node-left", Effect.WARNING
    NO_SPOT_PRICE = "no-spot-price", Effect.WARNING
    LESS_RESILIENT = "less-resilient", Effect.WARNING
    NODE_LEAVING = "node-leaving", Effect.DOUBTS_PASS
    NODE_POOL_BUDGET = "node-pool-budget", Effect.NOTE
    STATIC_POD_LOST = "static-pod-lost", Effect.WARNING
    TIME_LIMIT = "time-limit", Effect.WARNING
    ZONE_EMPTIED = "zone-emptied", Effect.WARNING

    def finding(self, problem: str, *, at: str = "", about: WorkloadRef | None = None, supply: str = "") -> Diagnostic:
        """Return a finding. `at` is a file, or `FILE:LINE`. The message starts with the place and the object."""
        message = ": ".join(filter(None, (at, str(about or ""), problem)))
        level = {Effect.NOTE: Level.NOTE, Effect.WARNING: Level.WARNING}.get(self.effect, Level.UNKNOWN)
        return Diagnostic(self, level, message, *file_and_line(at), about, supply or _TO_SUPPLY.get(self))

    def saying(self, about: WorkloadRef, predicate: str, *, at: str = "", supply: str = "") -> Diagnostic:
        """Return a finding whose message is one sentence about an object, such as `Job a/b is suspended`."""
        return dataclasses.replace(self.finding("", at=at, about=about, supply=supply), message=f"{about} {predicate}")


_TO_SUPPLY = {
    Code.DUPLICATE_MANIFEST: "one manifest for the object",
    Code.EMPTY_FILE: "the manifests that the file was meant to hold",
    Code.DUPLICATE_KEY: "one value for the key",
    Code.MISSING_SEPARATOR: "a line of --- between the two objects",
    Code.MANIFEST_HAS_UID: "the file without uid and resourceVersion",
    Code.NODES_ADDED: "--offline, if the files' Nodes are the whole cluster",
    Code.VERSION_OUT_OF_RANGE: "a release of Berth that knows this version, or --accept",
    Code.SETTING_IGNORED: "the configuration without the setting, or a plugin that implements it",
    Code.INJECTED: "--server-dry-run, to ask the webhooks themselves",
    Code.SIDECAR_REFUSED: "the mesh's CNI plugin, a privileged namespace, or --server-dry-run with a live cluster",
    Code.DRY_RUN_FAILED: "a second run, once what the pod needs has been applied",
    Code.AUTOSCALED: "other bounds for the autoscaler, to plan another number",
    Code.MAXIMUM_FITS: "--replicas max, to see where those pods go",
    Code.LIMIT_RANGE: "requests and limits that the LimitRange allows",
    Code.DEVICES_UNKNOWN: "--feature-gates, or a quota that allows the claim",
    Code.PREEMPTS_PLACEHOLDER: "more spare capacity, to keep the placeholders running",
    Code.REPLICAS_DO_NOT_FIT: "more spare capacity, or fewer replicas",
    Code.NO_NEW_NODE: "a node group whose limits and requirements allow a node for it",
    Code.NO_SPOT_PRICE: "a price with capacityType spot for each of those types",
    Code.NODE_POOL_BUDGET: "pauses between the drains, to keep to that pace",
    Code.NODE_GROUP: "a --nodegroups file that describes the group in full",
    Code.UNKNOWN_FIELD: "the field under its right name, in its right place",
    Code.IGNORED_FIELD: "the field under its right name, in its right place",
    Code.WRONG_UNIT: "the amount in Mi or Gi",
    Code.BROKEN_FILE: "a folder without the file, or the file mended",
    Code.INVALID_TEMPLATE: "a template that the API server accepts",
    Code.INVALID_NAME: "a name or a label that the API server accepts",
    Code.UNSERVED_API_VERSION: "an apiVersion that the cluster serves",
    Code.TEMPLATE_NOT_ROLLED_OUT: "the manifest without its pause, partition or OnDelete, to try the whole rollout",
    Code.UNKNOWN_KIND: "the workloads that its operator would make",
    Code.FIELD_CONFLICT: "a manifest without the field, or --accept if you apply with --force-conflicts",
    Code.GATED: "the pod without its schedulingGates",
    Code.GANG_UNNAMED: "the label kube-berth.io/gang, or the name of a PodGroup",
    Code.GANG_SEARCH_LIMIT: "more room, or a gang with fewer kinds of member",
    Code.EXTENDER_NOT_CALLED: "--accept, if the extender rules out no node for this pod",
    Code.IMAGE_UNREADABLE: "access to the image's registry",
    Code.PREEMPTS: "more spare capacity, or a lower priority",
    Code.WORKLOAD_LEFT_SHORT: "more spare capacity",
    Code.POD_FINALIZER: "--accept, if a controller removes the finalizer",
    Code.EMPTYDIR_LOST: "--accept, if the data can be lost",
    Code.BUDGET_ALLOWS_NOTHING: "more replicas, or a budget that lets one pod go",
    Code.LOST_DOMAIN_COUNTS: "nodeTaintsPolicy: Honor",
    Code.GANG_DISRUPTED: "the annotation karpenter.sh/do-not-disrupt on its pods, or --accept",
    Code.NO_PRICE: "a line for the instance type in the prices file",
    Code.TIME_LIMIT: "a longer --time-limit",
    Code.ZONE_EMPTIED: "a topology spread constraint for the workloads that must span zones, or --accept",
    Code.NO_REPLICA_LEFT: "one of the fixes, or --accept if the workload may go down",
    Code.CANNOT_DRAIN: "one of the fixes, or --accept",
    Code.NODES_WITHOUT_LABEL: "the label on every node, or --by with the labels that they have",
    Code.UPGRADE_INTERRUPTS: "a higher --max-surge",
    Code.NOT_FINISHED: "a longer --time-limit",
    Code.STEP_LIMIT: "a smaller change",
    Code.NEEDS_NEW_NODES: "--accept, if waiting for the autoscaler is fine",
}
"""What makes a finding go away, where that is the same for every finding of its code."""
