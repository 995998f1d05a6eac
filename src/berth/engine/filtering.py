"""The filter stage: which nodes can take a pod, and why the others cannot."""

from collections import Counter
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, reduce
from itertools import islice, takewhile
from typing import Any, cast

import numpy as np

from berth.engine.arrays import EVERY_SLOT, Ints, Mask
from berth.engine.cluster import Cluster
from berth.engine.decision import Objection
from berth.engine.dry_run import DryRun, Filter, FilterFailure, nominated_pods
from berth.engine.limits import MAX_OBJECTIONS
from berth.engine.nominations import NominatedRequests
from berth.engine.plugin import CycleError, FaultyNodes, Finding, Refusal, Rejection, WordedByNode
from berth.engine.profile import Profile
from berth.engine.registry import NODE_ONLY, overrides
from berth.engine.shape import PodRecord

EXTENDER = "extender"
"""Used in place of a plugin's name when an extender rejects a node."""

_NODE_AFFINITY = "NodeAffinity"
"""This plugin's PreFilter limits a pod to the nodes that it names, even if the plugin's Filter is disabled."""

_FIT = "NodeResourcesFit"
_FEW_RESOURCES = 8
_IGNORE_PODS = NODE_ONLY | {"NodeName", "VolumeBinding", "VolumeZone", "DynamicResources"}
"""The plugins whose `concerns` is always false."""

_MORE_RULES = Finding("fails more rules than are listed here")


@dataclass(slots=True)
class Diagnosis:
    """The rejections as kube-scheduler counts them: on each node, only the first plugin that fails counts."""

    resolvable: Mask
    reasons: Counter[str] = field(default_factory=Counter)
    plugins: set[str] = field(default_factory=set)


_Rejections = list[tuple[Filter, list[Rejection]]]


class Filtering:
    """Runs the PreFilter and Filter plugins for one pod on all nodes, and holds the results."""

    def __init__(
        self,
        cluster: Cluster,
        profile: Profile,
        pod: PodRecord,
        among: Mask | None,
        states: Mapping[str, Any] | None = None,
    ) -> None:
        self._cluster = cluster
        self._pod = pod
        self._candidates = cluster.nodes.alive if among is None else cluster.nodes.alive & among
        self._node_failures: dict[int, FilterFailure] = {}
        """By slot, the failures of nodes that were filtered on their own. They take precedence over the rejections."""
        self.states: dict[str, Any] = dict(states) if states else {}
        self.refusal: tuple[str, Refusal] | None = None
        for name, plugin in profile.pre_filters:
            state = plugin.pre_filter(cluster, pod)
            if state is not None:
                self.states[name] = state
                if isinstance(state, Refusal) and self.refusal is None:
                    self.refusal = name, state
        self.filters = [
            Filter(name, profile.plugins[name], state)
            for name in profile.filters
            if (state := self.states.get(name)) is not None and not isinstance(state, Refusal)
        ]
        self._rejections = [
            (active, list(active.plugin.filter(cluster, pod, active.state, EVERY_SLOT))) for active in self.filters
        ]
        if _NODE_AFFINITY in self.states and _NODE_AFFINITY not in profile.filters and self.refusal is None:
            affinity = Filter(_NODE_AFFINITY, profile.plugins[_NODE_AFFINITY], self.states[_NODE_AFFINITY])
            found = affinity.plugin.filter(cluster, pod, affinity.state, EVERY_SLOT)
            self._rejections.append((affinity, [rejection for rejection in found if rejection.overrides]))
        rejected = ~self._candidates
        self.error: CycleError | None = None
        self.doubt = ""
        """The limit of Berth because of which some node was rejected, if one was."""
        for active, rejections in self._rejections:
            for rejection in rejections:
                if type(rejection) is FaultyNodes and self.refusal is None:
                    self._check_fault(active.name, rejection, rejection.nodes & ~rejected)
                rejected |= rejection.nodes
        self.passing: Mask = ~rejected if self.refusal is None else np.zeros_like(rejected)
        self.saw_nominated_pods = False
        self._crowded: Mask | None = None
        """The nodes that fail only because of their nominated pods' requests, and that have had no dry run."""
        if cluster.nominated:
            self._filter_with_nominated_pods()

    @cached_property
    def requests(self) -> Mapping[str, int] | None:
        """The pod's requests, or None if even pods that `concerns` is false for cannot be judged without a dry run."""
        fit = next((active for active in self.filters if active.name == _FIT), None)
        if fit is None or len(fit.state) > _FEW_RESOURCES or not self._cluster.preemption_indexes.limit:
            return None
        if self._cluster.device_resources(self._pod.shape):  # Whether such a request counts depends on the node.
            return None
        counts_every_pod = (
            overrides(type(active.plugin), method)
            for active in self.pod_filters
            for method in ("incremental_filter", "ledger")
        )
        return None if any(counts_every_pod) else cast("Mapping[str, int]", fit.state)

    @cached_property
    def pod_filters(self) -> list[Filter]:
        """The filters that other pods may affect, apart from NodeResourcesFit."""
        return [active for active in self.filters if active.name != _FIT and active.name not in _IGNORE_PODS]

    def concerns(self, other: PodRecord) -> bool:
        """Whether another pod can affect the filters by more than its requests."""
        return any(active.plugin.concerns(self._pod, active.state, other) for active in self.pod_filters)

    @cached_property
    def spare(self) -> Ints:
        """For each of `requests`, what each node would have left with the pod and the nominated pods on it."""
        nodes = self._cluster.nodes
        assert self.requests
        spare = np.array(
            [nodes.allocatable(name) - nodes.requested(name) - amount for name, amount in self.requests.items()]
        )
        return spare - self._nominated.amounts * ~self.needing_dry_run if self._cluster.nominated else spare

    @cached_property
    def needing_dry_run(self) -> Mask:
        """Of the nodes being filtered, those whose nominated pods `spare` does not account for in full."""
        cluster = self._cluster
        if not cluster.nominated:
            return np.zeros_like(self.passing)
        if self.requests is None:
            return cluster.nodes.named(cluster.nominated)
        names = [known.nominated_node] if (known := cluster.pods.get(self._pod.key)) else []
        if self.pod_filters:
            slots = (self._nominated.nodes & self._candidates).nonzero()[0].tolist()
            nodes = (cluster.nodes[slot].name for slot in slots)
            names += [name for name in nodes if any(map(self.concerns, cluster.nominated[name].values()))]
        return cluster.nodes.named(names)

    def rejected_by_others(self, left_out: Container[str] = ()) -> Mask:
        """Return the nodes that a filter rejects, apart from NodeResourcesFit and the filters that are left out."""
        filters = self._rejections[: len(self.filters)]
        others = (found for active, found in filters if active.name != _FIT and active.name not in left_out)
        return reduce(np.logical_or, (one.nodes for found in others for one in found), np.zeros_like(self.passing))

    def diagnose_with(self, spare: Ints, nodes: Mask) -> Diagnosis:
        """Count the reasons why these nodes would fail if they had other `spare` resources."""
        diagnosis = Diagnosis(np.zeros_like(self.passing))
        _record_each(diagnosis, self._rejections_with(spare)[: len(self.filters)], nodes.copy())
        return diagnosis

    def reject(self, reasons: Mapping[str, str], *, unresolvable: bool) -> None:
        """Rule out feasible nodes that an extender rejected."""
        for node, reason in reasons.items():
            slot = self._cluster.nodes.slot_of.get(node)
            if slot is not None and self.passing[slot]:
                self.passing[slot] = False
                self._node_failures[slot] = FilterFailure(EXTENDER, [reason] if reason else [], unresolvable)

    def reached(self, plugin: str) -> Mask:
        """Return the nodes that pass the filters before this plugin's."""
        nodes = self._candidates.copy()
        for _, rejections in takewhile(lambda entry: entry[0].name != plugin, self._rejections):
            for rejection in rejections:
                nodes &= ~rejection.nodes
        return nodes

    def diagnose(self) -> Diagnosis:
        """Count the reasons for kube-scheduler's message."""
        diagnosis = Diagnosis(np.zeros_like(self.passing))
        if self.refusal:
            diagnosis.plugins.add(self.refusal[0])
            return diagnosis
        undecided = self._candidates & ~self.passing
        for active, found in self._rejections:
            for rejection in found:
                if rejection.overrides:
                    self._record_skipped_nodes(diagnosis, active.name, rejection, undecided)
        # With nominated pods counted, a different plugin may be the first to reject a node.
        rejections = self._rejections
        if self._cluster.nominated:
            self._dry_run(undecided & self.needing_dry_run)
            if self.requests:
                rejections = self._rejections_with(self.spare)
                self.saw_nominated_pods |= bool((undecided & self._nominated.nodes & ~self.needing_dry_run).any())
        for slot, failure in self._node_failures.items():
            undecided[slot] = False
            diagnosis.resolvable[slot] = not failure.unresolvable
            diagnosis.reasons.update(failure.reasons)
            diagnosis.plugins.add(failure.plugin)
        _record_each(diagnosis, rejections, undecided)
        return diagnosis

    def first_reasons(self) -> Iterator[tuple[Mask, str, bool]]:
        """Group the rejected nodes by their first reason, and by whether preemption cannot resolve it."""
        self._dry_run_crowded()
        undecided = self._candidates & ~self.passing
        if self.refusal:
            yield undecided, self.refusal[1].reason, True
            return
        for slot, failure in self._node_failures.items():
            undecided[slot] = False
            yield np.arange(len(undecided)) == slot, ", ".join(failure.reasons), failure.unresolvable
        for _, rejections in self._rejections:
            for rejection in rejections:
                hit, unresolvable_nodes = rejection.nodes & undecided, rejection.unresolvable_mask()
                undecided &= ~hit
                yield hit & unresolvable_nodes, rejection.reason, True
                yield hit & ~unresolvable_nodes, rejection.reason, False

    def objections(self) -> dict[int, list[Objection]]:
        """Return, by slot, every rule that each node fails, up to `MAX_OBJECTIONS` of them."""
        self._dry_run_crowded()
        found: dict[int, list[Objection]] = {
            slot: [] for slot in (self._candidates & ~self.passing).nonzero()[0].tolist()
        }
        if self.refusal:
            name, (reason,) = self.refusal
            for objections in found.values():
                objections.append(Objection(name, reason, Finding(self.error.message if self.error else reason)))
        unfinished = self._candidates.copy()
        for active, rejections in self._rejections:
            for rejection in rejections:
                for slot in (rejection.nodes & unfinished).nonzero()[0].tolist():
                    findings = rejection.explain(slot) if rejection.explain else [Finding(rejection.reason)]
                    objections = found[slot]
                    for finding in islice(findings, MAX_OBJECTIONS + 1 - len(objections)):
                        objections.append(Objection(active.name, rejection.reason_for(slot), finding))
                    if len(objections) > MAX_OBJECTIONS:
                        objections[-1] = Objection(active.name, rejection.reason_for(slot), _MORE_RULES)
                        unfinished[slot] = False
        for slot, objections in found.items():
            found[slot] = list(dict.fromkeys(objections or self._other_objections(slot)))
        return found

    def _check_fault(self, plugin: str, rejection: FaultyNodes, reached: Mask) -> None:
        if reached.any() and rejection.error:
            self.error = rejection.error(int(reached.argmax()))
            self.refusal = plugin, Refusal(f'running "{plugin}" filter plugin: {self.error.message}')
        if reached.any():
            self.doubt = self.error.doubt if self.error else rejection.doubt

    def _record_skipped_nodes(self, diagnosis: Diagnosis, plugin: str, rejection: Rejection, undecided: Mask) -> None:
        """Count the nodes that a PreFilter result excludes, which kube-scheduler does not filter.

        `findNodesThatFitPod` in schedule_one.go still filters the nominated node. The plugin that rejects that node is
        then named in the reason for all the others.
        """
        slot = self._cluster.nodes.slot_of.get(self._pod.nominated_node)
        if slot is not None and undecided[slot]:
            with DryRun(self._cluster, self._pod, self.filters, slot) as run:
                failure = run.failure()
            if failure:
                self._node_failures[slot] = failure
                undecided[slot] = False
                plugins = " ".join(sorted({plugin, failure.plugin}))
                rejection = rejection._replace(reason=rejection.reason.replace(plugin, plugins))
        _record(diagnosis, plugin, [rejection], undecided)

    def _other_objections(self, slot: int) -> Iterator[Objection]:
        failure = self._node_failures.get(slot)
        if failure is None:  # The plugin's `explain` function returned no findings.
            for active, rejections in self._rejections:
                yield from (
                    Objection(active.name, r.reason_for(slot), Finding(r.reason)) for r in rejections if r.nodes[slot]
                )
            return
        nominated = sorted(
            other.key for other in nominated_pods(self._cluster, self._pod, self._cluster.nodes[slot].name)
        )
        for reason in failure.reasons or ["rejected by an extender"]:
            kept = Finding(f"{reason}, counting nominated pods", f"kept for {', '.join(nominated)}")
            yield Objection(failure.plugin, reason, Finding(reason) if failure.plugin == EXTENDER else kept)

    @cached_property
    def _nominated(self) -> NominatedRequests:
        resources = tuple(self.requests or ())
        return self._cluster.preemption_indexes.get(
            NominatedRequests, self._cluster, self._pod.shape.priority, resources
        )

    def _rejections_with(self, spare: Ints) -> _Rejections:
        """Return the rejections for other `spare` resources. NodeResourcesFit has one for each resource, in order."""
        return [
            (active, [rejection._replace(nodes=row < 0) for rejection, row in zip(found, spare, strict=True)])
            if active.name == _FIT
            else (active, found)
            for active, found in self._rejections
        ]

    def _filter_with_nominated_pods(self) -> None:
        self._dry_run(self.passing & self.needing_dry_run)
        if self.requests:
            nominated = self.passing & self._nominated.nodes & ~self.needing_dry_run
            if nominated.any():
                self.saw_nominated_pods = True
                self._crowded = nominated & (self.spare < 0).any(axis=0)
                self.passing &= ~self._crowded

    def _dry_run_crowded(self) -> None:
        if self._crowded is not None:
            self._dry_run(self._crowded)

    def _dry_run(self, nodes: Mask) -> None:
        """Filter each of these nodes on its own, with its nominated pods."""
        cluster = self._cluster
        for slot in nodes.nonzero()[0].tolist():
            if slot not in self._node_failures and nominated_pods(cluster, self._pod, cluster.nodes[slot].name):
                self.saw_nominated_pods = True
                with DryRun(cluster, self._pod, self.filters, slot) as run:
                    if failure := run.failure():
                        self._node_failures[slot] = failure
                        self.passing[slot] = False


def _record_each(diagnosis: Diagnosis, rejections: _Rejections, undecided: Mask) -> None:
    for active, found in rejections:
        for together in [found] if active.plugin.reports_every_reason else [[one] for one in found]:
            _record(diagnosis, active.name, together, undecided)


def _record(diagnosis: Diagnosis, plugin: str, rejections: list[Rejection], undecided: Mask) -> None:
    """Count rejections that are reported together, and take their nodes out of `undecided`."""
    decided = np.zeros_like(undecided)
    unresolvable_nodes = np.zeros_like(undecided)
    for rejection in rejections:
        hit = rejection.nodes & undecided
        if number := int(np.count_nonzero(hit)):
            if isinstance(rejection, WordedByNode):
                diagnosis.reasons.update(map(rejection.reason_at, hit.nonzero()[0].tolist()))
            else:
                diagnosis.reasons[rejection.reason] += number
            diagnosis.plugins.add(plugin)
            decided |= hit
            unresolvable_nodes |= hit & rejection.unresolvable_mask()
    diagnosis.resolvable |= decided & ~unresolvable_nodes
    undecided &= ~decided
