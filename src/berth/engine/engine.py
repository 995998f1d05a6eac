"""The `Engine` class. Its owner tells it of every change to the cluster, and asks it where pods should go."""

import dataclasses
from collections.abc import Hashable, Iterable, Mapping
from contextlib import AbstractContextManager

from msgspec.structs import replace

from berth.base.errors import located
from berth.engine.cluster import Change, Cluster, Trial
from berth.engine.config import ProfileConfig, SchedulerConfig
from berth.engine.cycle import Cycle, break_tie
from berth.engine.decision import Decision, Failure, Preemption
from berth.engine.limits import CacheLimits
from berth.engine.listers import LISTED_KINDS
from berth.engine.profile import Profile
from berth.engine.reuse import Reuse
from berth.engine.shape import ClaimBinding, PodRecord
from berth.engine.victims import protecting_budgets
from berth.engine.view import Among, ClusterView, NodeSet
from berth.model.device_quantities import check_quantities
from berth.model.devices import DEVICE_KINDS, ResourceClaim, ResourceClaimStatus
from berth.model.features import DEFAULT_FEATURES, Features
from berth.model.gangs import GangRef, PodGroup, gang_of
from berth.model.meta import Object
from berth.model.node import Node
from berth.model.pod import Pod

KINDS: tuple[type[Object], ...] = (Node, Pod, *LISTED_KINDS)
"""The kinds that the engine reads. It ignores objects of other kinds."""

_CACHED_FAILURES = 1024


class Engine(ClusterView):
    """Schedules pods as kube-scheduler does. It does no I/O, and only one thread may use it at a time.

    Pods must have the API server's defaults filled in. A pod whose `schedulerName` has no profile is scheduled with the
    first profile, and scheduling gates are ignored.
    """

    def __init__(
        self,
        config: SchedulerConfig | None = None,
        *,
        seed: int = 0,
        features: Features | None = None,
        objects_of: "Engine | None" = None,
        cache_limits: CacheLimits | None = None,
    ) -> None:
        """With `objects_of`, the new engine has its own nodes and pods, and shares that engine's other objects.

        `features` are the rules of a Kubernetes version. The default is those of `objects_of`, or else of 1.34.
        """
        self.features: Features = features or (objects_of.features if objects_of else DEFAULT_FEATURES)
        listers = objects_of.cluster.listers if objects_of else None
        limits = cache_limits or CacheLimits()
        super().__init__(Cluster(listers, limits, self.features))
        self.reuse = Reuse(self.cluster, limits.reuse_bytes)
        self.config = config or SchedulerConfig()
        self.seed = seed
        self.profiles: dict[str, Profile] = {}
        for position, profile in enumerate(self.config.profiles or (ProfileConfig(),)):
            with located(field=f"profiles[{position}]"):
                self.profiles[profile.scheduler_name] = Profile(profile, self.config.extenders, self.features)
        self._first_profile = next(iter(self.profiles.values()))
        self._failures: dict[Hashable, Failure] = {}
        self._failures_version = -1, -1

    def load(self, objects: Iterable[Object]) -> None:
        """Add or update many objects."""
        for obj in objects:
            self.upsert(obj)

    def upsert(self, obj: Object) -> Change | None:
        """Add or update an object. A pod is counted while it has a node or is nominated to one, until it finishes.

        An object that cannot be read raises an InputError, and leaves the engine as it was.
        """
        if isinstance(obj, Pod):
            return self._upsert_pod(obj)
        if isinstance(obj, Node):
            return self.cluster.set_node(obj.name, obj)
        if type(obj) in DEVICE_KINDS:
            check_quantities(obj)
        return self.cluster.set_object(type(obj), obj.key, obj) if type(obj) in LISTED_KINDS else None

    def remove(self, obj: Object) -> Change | None:
        """Remove the object of this kind and key. A removed node's pods are remembered, but no longer counted."""
        if isinstance(obj, Pod):
            if self.cluster.succeeded_members and (ref := gang_of(obj)):
                self.cluster.set_succeeded(ref, obj.key, None)
            return self.cluster.set_pod(obj.key, None) if obj.key in self.cluster.pods else None
        if isinstance(obj, Node):
            return self.cluster.set_node(obj.name, None)
        return self.cluster.set_object(type(obj), obj.key, None) if type(obj) in LISTED_KINDS else None

    def trial(self) -> AbstractContextManager[Trial]:
        """Return a context that undoes its block's changes, unless the block commits the trial.

        Undoing costs as much as the changes did. Trials can be nested.
        """
        return self.cluster.trial()

    def profile_for(self, pod: Pod) -> Profile:
        """Return the profile that the pod's `schedulerName` names, or else the first one."""
        return self.profiles.get(pod.spec.scheduler_name, self._first_profile)

    def cycle(self, pod: Pod, *, among: Among = None, states: Mapping[str, object] | None = None) -> Cycle:
        """Run the filters for a pod, and return the cycle so that the caller can run its later stages.

        `states` gives a filter, by its plugin's name, a state that its PreFilter cannot compute because that needs I/O.
        """
        return self._cycle(self._record(pod), among, states)

    def is_filtered_by(self, pod: Pod, plugin: str) -> bool:
        """Whether a plugin's filter has anything to check for this pod."""
        profile = self.profile_for(pod)
        return (
            plugin in profile.filters
            and profile.plugins[plugin].pre_filter(self.cluster, self._record(pod)) is not None
        )

    def decide(self, pod: Pod, *, preempt: bool = True, among: Among = None, score: bool = True) -> Decision:
        """Run a whole scheduling cycle for a pod, without changing the cluster. Without `score`, any node will do."""
        record = self._record(pod)
        failures = self._current_failures()
        if failures and among is None and (known := failures.get((self._signature(record), preempt))):
            return Decision(record, failure=known)
        if among is None and (best := self.reuse.best(self.profile_for(pod), record)) is not None:
            return Decision(record, self.cluster.nodes[break_tie(self.cluster, record, self.seed, best)].name)
        # The nominated node is tried on its own first, as by `evaluateNominatedNode` in schedule_one.go.
        nominated = record.nominated_node
        if nominated and score and among is None and (cycle := self._cycle(record, [nominated])).fits:
            return cycle.choose()
        cycle = self._cycle(record, among)
        if cycle.fits:
            return cycle.choose() if score else cycle.choose_unscored()
        decision = cycle.fail(preempt=preempt)
        signature = self._signature(record)
        if signature and among is None and decision.failure and not decision.preemption:
            failures[signature, preempt] = decision.failure
        return decision

    def decide_replica(self, pod: Pod, among: NodeSet | None) -> Decision:
        """Do as `decide` does without preemption. This is quicker for many like pods, even if `among` is given."""
        if among is not None:
            record = self._record(pod)
            if (best := self.reuse.best(self.profile_for(pod), record, among.mask())) is not None:
                return Decision(record, self.cluster.nodes[break_tie(self.cluster, record, self.seed, best)].name)
        return self.decide(pod, preempt=False, among=among)

    def place(self, pod: Pod, *, preempt: bool = False, among: Among = None) -> Decision:
        """Choose a node for a pod, and assume the pod there. With `preempt`, any victims are removed at once."""
        return self.carry_out(self.decide(pod, preempt=preempt, among=among), among)

    def carry_out(self, decision: Decision, among: Among = None) -> Decision:
        """Do what `place` does with a decision that has just been made."""
        if decision.preemption:
            with self.trial() as trial:  # If a plugin raises, the victims are put back.
                decision = self._preempt(decision.pod, decision.preemption, among)
                trial.commit()
        elif decision.node:
            self.assume(decision)
        return decision

    def assume(self, decision: Decision) -> Change:
        """Count a pod and its reservations on the chosen node, until the pod is seen bound, removed or forgotten."""
        assert decision.node, "only a decision with a node can be assumed"
        pod = decision.pod
        record = PodRecord(replace(pod, spec=replace(pod.spec, node_name=decision.node)), decision.record.shape)
        record.assumed, record.bindings = True, decision.bindings
        record.claim_bindings = decision.claim_bindings
        return self.cluster.set_pod(record.key, record)

    def forget(self, pod: Pod) -> Change | None:
        """Stop counting an assumed pod whose bind failed. A pod that has been seen bound is left alone."""
        known = self._known(pod)
        return self.cluster.set_pod(known.key, None) if known and known.assumed else None

    def hold_devices(self, holder: str, binding: ClaimBinding) -> None:
        """Keep devices from other claims until `release_devices`, even if their pod goes. Trials do not undo this.

        A scheduler needs this while the write of an allocation may still take effect.
        """
        self.cluster.devices.hold(holder, binding)

    def release_devices(self, holder: str, binding: ClaimBinding) -> Change | None:
        """End a hold that `hold_devices` began. There is a change only if that frees a device."""
        if not self.cluster.devices.release(holder, binding.claim.key):
            return None
        self.cluster.version += 1
        return Change(replace(binding.claim, status=ResourceClaimStatus(binding.allocation)), binding.claim)

    def nominate(self, pod: Pod, node: str | None) -> Change | None:
        """Nominate a pod to a node before the API server shows it, or with None clear its nomination."""
        known = self.cluster.pods.get(pod.key)
        if (known and known.pod.spec.node_name) or not (known or node):
            return None
        record = self.cluster.shapes.record(pod)
        record.nominated_node = node or ""
        return self.cluster.set_pod(record.key, record if node else None)

    def assume_pod_groups(self, kinds: Iterable[type[PodGroup]]) -> None:
        """Name the kinds of PodGroup that may exist though the engine lacks them. Their pods are then judged singly."""
        self.cluster.unseen_pod_groups = frozenset(kinds)

    def set_succeeded(self, gang: GangRef, key: str, pod: Pod | None) -> None:
        """Note a gang's member that has succeeded, or with None forget it. No running pod of that name is affected."""
        self.cluster.set_succeeded(gang, key, pod)

    def outranked_nominees(self, pod: Pod, node: str) -> list[Pod]:
        """Return the pods that lose their nomination to a node when this pod preempts there."""
        nominated = self.cluster.nominated.get(node, {}).values()
        return [nominated_pod.pod for nominated_pod in nominated if nominated_pod.shape.priority < pod.priority]

    def signature(self, pod: Pod) -> Hashable | None:
        """Return a value that is equal for pods that get the same result on every node, or None if unsure.

        This is Berth's one definition of "these pods are alike".
        """
        return self._signature(self._record(pod))

    def _upsert_pod(self, pod: Pod) -> Change | None:
        if pod.finished:
            change = self.remove(pod)
            if pod.status.phase == "Succeeded" and (ref := gang_of(pod)):
                self.cluster.set_succeeded(ref, pod.key, pod)
            return change
        if pod.spec.node_name:
            earlier = self.cluster.pods.get(pod.key)
            if earlier and earlier.pod.spec is pod.spec and earlier.pod.status is pod.status:
                record = PodRecord(pod, earlier.shape)  # Only its metadata has changed, as when it is being deleted.
            else:
                record = self.cluster.shapes.record(pod)
            if earlier and earlier.claim_bindings and _is_same_placement(earlier.pod, pod):
                # The watch may show that a pod is bound before it shows that its claims are allocated.
                record.claim_bindings = earlier.claim_bindings
            return self.cluster.set_pod(record.key, record)
        known = self._known(pod)
        if known and known.assumed:
            return None  # This version of the pod is older than the bind.
        if pod.terminating or not (known or pod.status.nominated_node_name):
            return self.remove(pod)
        record = self._record(pod)
        return self.cluster.set_pod(record.key, record if record.nominated_node else None)

    def _known(self, pod: Pod) -> PodRecord | None:
        known = self.cluster.pods.get(pod.key)
        return known if known and known.pod.metadata.uid == pod.metadata.uid else None

    def _record(self, pod: Pod) -> PodRecord:
        record = self.cluster.shapes.record(pod)
        known = self._known(pod) if self.cluster.nominated else None
        if known and known.nominated_node and known.pod.status.nominated_node_name == pod.status.nominated_node_name:
            record.nominated_node = known.nominated_node  # The engine's nomination is newer than the pod's status.
        return record

    def _cycle(self, record: PodRecord, among: Among, states: Mapping[str, object] | None = None) -> Cycle:
        mask = None if among is None else self._mask(among)
        return Cycle(self.cluster, self.profile_for(record.pod), record, self.seed, mask, states)

    def _preempt(self, pod: Pod, chosen: Preemption, among: Among) -> Decision:
        """Remove the victims, and place the pod."""
        for victim in chosen.victims:
            self.evict(victim)
        for outranked in self.outranked_nominees(pod, chosen.node):
            self.nominate(outranked, None)
        decision = self.place(pod, among=[chosen.node])
        if decision.node is None:
            # A dry run can be wrong, here as in kube-scheduler. When the nominated node fails,
            # `findNodesThatFitPod` in schedule_one.go tries all nodes again.
            decision = self.place(pod, preempt=True, among=among)
        return dataclasses.replace(decision, victims=chosen.victims + decision.victims)

    def evict(self, victim: Pod) -> None:
        """Remove a preempted pod, and count that against its PodDisruptionBudgets."""
        for budget in protecting_budgets(self.cluster, self.cluster.pods[victim.key]):
            allowed = max(budget.status.disruptions_allowed - 1, 0)
            self.upsert(replace(budget, status=replace(budget.status, disruptions_allowed=allowed)))
        self.remove(victim)

    def _current_failures(self) -> dict[Hashable, Failure]:
        """Return the cached failures by pod signature. They are valid only while the cluster does not change."""
        version = self.cluster.version, self.cluster.listers.version
        if self._failures_version != version or len(self._failures) >= _CACHED_FAILURES:
            self._failures_version = version
            self._failures.clear()
        return self._failures

    def _is_reserved(self, pod: Pod) -> bool:
        claims = (self.get(ResourceClaim, key) for key in pod.resource_claim_keys)
        return any(claim and claim.is_reserved_for(pod) for claim in claims)

    def _signature(self, record: PodRecord) -> Hashable | None:
        pod = record.pod
        if record.nominated_node or record.key in self.cluster.pods:
            return None
        # An ephemeral volume's claim is named after its pod, so no two such pods are alike.
        if record.volumes and any(volume.ephemeral for volume in record.volumes):
            return None
        if self.profile_for(pod).user_plugins:  # A user's plugin may read any field of the pod.
            return None
        if self.cluster.device_resources(record.shape) and self.cluster.devices.extended_claims(pod):
            return None
        if pod.spec.resource_claims and (pod.status.resource_claim_statuses or self._is_reserved(pod)):
            return None  # A claim may be owned by this pod, or reserved for it.
        return record.shape, tuple(record.labels.items()), pod.controller, pod.spec.node_name, record.volumes


def _is_same_placement(earlier: Pod, later: Pod) -> bool:
    return (earlier.metadata.uid, earlier.spec.node_name) == (later.metadata.uid, later.spec.node_name)
