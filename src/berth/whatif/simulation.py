"""Loads a scenario into an engine. Every what-if starts from the resulting `Simulation`."""

import copy
import dataclasses
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property
from typing import TYPE_CHECKING

from msgspec.structs import replace

from berth.base.progress import Progress, no_progress
from berth.controlplane.admission import RefusedPod
from berth.controlplane.changes import Stuck
from berth.controlplane.controllers import Replica
from berth.controlplane.desired import DesiredState
from berth.engine import Engine
from berth.manifests.scenario import Scenario
from berth.manifests.scheduler_config import read_config_file
from berth.model.diagnostics import Code, Diagnostic
from berth.model.identity import Identity
from berth.model.node_autoscalers import ClusterAutoscalerStatus
from berth.model.pod import Pod
from berth.model.policy import Namespace
from berth.model.versions import VersionOptions
from berth.model.workloads import WorkloadRef
from berth.nodegroups.groups import NodeGroups
from berth.nodegroups.instance_types import InstanceType, read_instance_types
from berth.simulator import DaemonSets, Simulator
from berth.whatif import inputs
from berth.whatif.cluster_options import ClusterOptions
from berth.whatif.doubts import about_subject, has_profile
from berth.whatif.inputs import Source
from berth.whatif.locations import failed_object, located
from berth.whatif.newer import with_config
from berth.whatif.real_pods import PodOptions
from berth.whatif.scope import Scope
from berth.whatif.usage import NodeUsage, node_usage, usage_with_contents
from berth.whatif.verdict import Judgement, Policy

if TYPE_CHECKING:
    from berth.images.options import RegistryOptions
    from berth.nodegroups.file import GroupFile
    from berth.whatif.images import ImageResults

_PODS_PER_PROGRESS_UPDATE = 2000
_EXPLAINED_WORKLOADS = 20
_NODE_CHECKS_FOR_A_PAGE = 250_000
_FEW_NODES = 250
"""With fewer nodes than this, a workload is no quicker to explain."""


class Simulation:
    """A cluster and the manifests to apply to it. `plan`, `explain` and `capacity` read it and leave it unchanged.

    The engine shows one of two states, and each what-if asks for the one that it needs: the live cluster, or the
    desired state, which has the manifests' objects and lacks the pods that they replace.
    """

    def __init__(
        self,
        scenario: Scenario,
        engine: Engine,
        *,
        namespace: str | None = None,
        all_namespaces: bool = False,
        selector: str | None = None,
        groups: "GroupFile | None" = None,
        instance_types: Sequence[InstanceType] = (),
        images: "RegistryOptions | None" = None,
        progress: Progress | None = None,
        policy: Policy | None = None,
        for_page: bool = False,
    ) -> None:
        self.scenario = scenario
        self.engine = engine
        self.namespace = namespace
        self.all_namespaces = all_namespaces
        self.scope = Scope("" if all_namespaces else namespace or "", (selector or "").strip())
        """What the question is narrowed to. The cluster is always whole."""
        self.groups = groups.groups if groups else ()
        self.images = images
        self.for_page = for_page
        """Whether results keep what only the web page shows, such as the pods on each node."""
        self._instance_types = instance_types
        self.progress: Progress = progress or no_progress
        self.image_notes: dict[str, tuple[str, ...]] = {}
        """By pod key, notes on which nodes its images cannot run on."""
        self._policy = policy or Policy()
        self._diagnostics = [*scenario.diagnostics, *map(Code.NODE_GROUP.finding, groups.warnings if groups else ())]
        self._image_results: ImageResults = {}
        self._applied = frozenset(scenario.applied)
        self._desired_trial: ExitStack | None = None
        engine.load((*scenario.nodes, *scenario.objects))
        for start in range(0, len(scenario.pods), _PODS_PER_PROGRESS_UPDATE):
            engine.load(scenario.pods[start : start + _PODS_PER_PROGRESS_UPDATE])
            self.progress("Indexing pods", start, len(scenario.pods))

    @cached_property
    def desired(self) -> DesiredState:
        return DesiredState(self.scenario.cluster, self.scenario.phases, self.is_applied)

    @cached_property
    def unplaced(self) -> list[Pod]:
        """The pods of the desired state that need a node: the live ones that stay, and then the new ones."""
        desired = self.desired
        live = (pod for pod in self.scenario.cluster.state.unsettled_pods if pod.unplaced and desired.keeps(pod))
        return self.inspected([*live, *desired.created.values()])

    @cached_property
    def daemon_sets(self) -> DaemonSets:
        return DaemonSets.among(self.scenario.objects_after, self.engine.features)

    def with_change(self, scenario: Scenario) -> "Simulation":
        """Return a simulation on the same engine, for `plan` to carry out another change to the same cluster."""
        other = copy.copy(self)
        other.scenario, other._applied = scenario, frozenset(scenario.applied)
        return other

    @cached_property
    def node_groups(self) -> NodeGroups:
        """The node groups from every source. `groups` has only the entries of the node group file."""
        scenario = self.scenario
        has_times = scenario.read_at is not None or any(node.metadata.creation_timestamp for node in scenario.nodes)
        return NodeGroups(
            scenario.cluster.state,
            scenario.objects_after,
            entries=self.groups,
            instance_types=self._instance_types,
            changed_daemon_sets={name.key for name in self._applied if name.kind == "DaemonSet"},
            now=scenario.time if has_times and scenario.cluster.state.of(ClusterAutoscalerStatus) else None,
        )

    def show_desired_state(self) -> None:
        """Have the engine show the desired state. Call this outside any trial."""
        if self._desired_trial is None and self.scenario.phases:
            self._desired_trial = ExitStack()
            self._desired_trial.enter_context(self.engine.trial())
            for obj, exists in self.desired.changes():
                (self.engine.upsert if exists else self.engine.remove)(obj)

    def show_live_cluster(self) -> None:
        """Have the engine show the cluster as it stands. Call this outside any trial."""
        if self._desired_trial:
            self._desired_trial.close()
            self._desired_trial = None

    def usage(self, *, pods: bool = True) -> dict[str, NodeUsage]:
        """Return each node's usage in the state that the engine shows. A web page gets its `pods` too."""
        return usage_with_contents(self.engine, pods=pods) if self.for_page else node_usage(self.engine)

    @property
    def most_explained(self) -> int:
        """For how many workloads the reasons on each node and the fixes are worked out."""
        if not self.for_page:
            return _EXPLAINED_WORKLOADS
        return max(_EXPLAINED_WORKLOADS, _NODE_CHECKS_FOR_A_PAGE // max(len(self.scenario.nodes), _FEW_NODES))

    def simulator(self) -> Simulator:
        """Return a simulator that schedules as kube-scheduler does, with preemption. Use it inside a trial."""
        return Simulator(self.engine, self.daemon_sets, preempt=True, progress=self.progress)

    def inspected(self, pods: list[Pod]) -> list[Pod]:
        """Return the pods with the node affinity that `berth arch` would add, if images are being inspected."""
        if self.images is None or not pods:
            return pods
        from berth.whatif.images import inspect_pods

        self.progress("Reading images", 0, 0)
        namespaces = self.engine.all(Namespace)
        found = inspect_pods(pods, self.scenario.nodes, self.images, namespaces=namespaces, known=self._image_results)
        self._image_results = found.images
        self.image_notes |= found.sentences
        self._diagnostics += map(Code.IMAGE_UNREADABLE.finding, found.warnings)
        return found.pods

    def pods_of(self, workload: WorkloadRef) -> list[Pod]:
        """Return a workload's pods in the desired state."""
        return [pod for pod in self.desired.pods() if self.scenario.owns(workload, pod)]

    def refused_of(self, workload: WorkloadRef) -> list[RefusedPod]:
        """Return the pods that a workload of the manifests asks for, but that would never be created."""
        return [refusal for refusal in self.desired.refused if self.scenario.owns(workload, refusal.pod)]

    def more_replicas(self, workload: WorkloadRef) -> Iterator[Replica | RefusedPod]:
        """Yield more pods of a workload, endlessly, with the node affinity that their images need."""
        added: Pod | None = None
        samples: list[Pod | RefusedPod] = []
        if workload not in self.scenario.workloads:
            samples += [*self.pods_of(workload), *self.refused_of(workload)]
        for replica in self.desired.more_replicas(workload, next(iter(samples), None)):
            if isinstance(replica, RefusedPod) or self.images is None:
                yield replica
                continue
            added = added or self.inspected([replica.pod])[0]
            yield Replica(
                replace(replica.pod, spec=replace(replica.pod.spec, affinity=added.spec.affinity)), replica.storage
            )

    def is_applied(self, pod: Pod) -> bool:
        """Whether a pod is one of the manifests, or belongs to one."""
        return bool(self._applied) and (
            self.scenario.workload_of(pod) in self._applied or WorkloadRef.of(pod) in self._applied
        )

    def subject(self) -> frozenset[str]:
        """Return the keys of the pods that `explain` is about: the manifests' pods, or else all pending pods."""
        pods = (*self.unplaced, *(refused.pod for refused in self.desired.refused))
        return frozenset(pod.key for pod in pods if not self._applied or self.is_applied(pod))

    def judge(self, diagnostics: Iterable[Diagnostic], failed: Iterable[Stuck], *, needs_nodes: bool) -> Judgement:
        """Return the verdict, given a what-if's own findings and those about the inputs, and why each object fails."""
        findings = (located(self.scenario, finding) for finding in (*self._diagnostics, *diagnostics))
        reasons: dict[WorkloadRef, str] = {}
        for failure in failed:
            reasons.setdefault(failure.object, failure.message)
        judgement = self._policy.judge(findings, reasons.keys(), needs_nodes=needs_nodes)
        return dataclasses.replace(
            judgement, failed=tuple(failed_object(self.scenario, *one) for one in reasons.items())
        )

    def accepts(self, finding: Diagnostic) -> bool:
        """Whether `--accept` names a finding."""
        return self._policy.judge([located(self.scenario, finding)], frozenset(), needs_nodes=True).findings[0].accepted

    def about(self, pods: Iterable[Pod], failed: Iterable[Pod] = ()) -> list[Diagnostic]:
        """Return the findings about some pods of the desired state, of which those in `failed` do not fit."""
        samples, failures = ({self.scenario.workload_of(pod): pod for pod in group} for group in (pods, failed))
        return list(about_subject(self.scenario, self.engine, self.desired.plane, samples, failures.items()))

    def warnings(self, subject: Iterable[Pod]) -> list[str]:
        """Return the reasons why the answer could be wrong, for the inputs and for these pods."""
        return list(self.judge(self.about(subject), (), needs_nodes=True).warnings)

    def is_served(self, pod: Pod) -> bool:
        """Whether the engine has the profile of the pod's scheduler."""
        return has_profile(self.engine, pod)


def load(
    *sources: Source,
    namespace: str | None = None,
    all_namespaces: bool = False,
    selector: str | None = None,
    scheduler_config: Source | None = None,
    seed: int = 0,
    kubeconfig: Source | None = None,
    context: str | None = None,
    as_user: str | None = None,
    as_group: str | Iterable[str] = (),
    as_uid: str | None = None,
    offline: bool = False,
    nodegroups: Source | None = None,
    instance_types: Source | None = None,
    delete: Iterable[str] = (),
    kustomize: Source | Iterable[Source] = (),
    max_age: float | None = None,
    accept: Iterable[str] = (),
    strict: bool = False,
    replicas: str = "min",
    server_dry_run: bool = False,
    kinds: Source | None = None,
    kubernetes_version: str | None = None,
    feature_gates: str | Mapping[str, bool] | None = None,
) -> Simulation:
    """Read files, folders and `-` (standard input) into a simulation. Each keyword means what its flag means.

    If the files hold no cluster, the kubeconfig's is read too, unless `offline` is set. `max_age` is in seconds.
    """
    policy = Policy(accept, strict=strict)
    versions, config = VersionOptions.parse(kubernetes_version, feature_gates), read_config_file(scheduler_config)
    groups = read_node_groups(nodegroups)
    types = read_instance_types(os.fspath(instance_types)) if instance_types else ()
    scenario = inputs.load(
        sources,
        namespace=namespace,
        cluster=ClusterOptions(kubeconfig, context, Identity.of(as_user, as_group, as_uid)),
        offline=offline,
        may_grow=bool(groups or types),
        delete=delete,
        versions=versions,
        kustomize=kustomize,
        max_age=max_age,
        pods=PodOptions(replicas=replicas, server_dry_run=server_dry_run, kinds=kinds),
    )
    scenario, engine = with_config(scenario, config), Engine(config.config, seed=seed, features=scenario.rules.features)
    with inputs.collector_off():
        return Simulation(
            scenario,
            engine,
            namespace=namespace,
            all_namespaces=all_namespaces,
            selector=selector,
            groups=groups,
            instance_types=types,
            policy=policy,
        )


def read_node_groups(path: Source | None) -> "GroupFile | None":
    """Read the autoscaler's node group file, if one is given."""
    if not path:
        return None
    from berth.nodegroups.file import read_groups

    return read_groups(os.fspath(path))
