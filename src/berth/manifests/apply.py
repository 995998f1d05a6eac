"""Splits what was read into a cluster as it stands, and the requests that applying the manifests would send."""

from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import replace

from berth.base.errors import InputError
from berth.controlplane.admission import Admission
from berth.controlplane.changes import Apply, Delete, Phase, Stuck
from berth.controlplane.control_plane import ClusterModel
from berth.controlplane.controllers import initial_parallelism, invented_uid
from berth.controlplane.defaults import with_defaults
from berth.controlplane.state import ClusterState, owner_of
from berth.manifests import object_counts, overlay, oversights, refusals
from berth.manifests.admission import admission_steps, webhooks_of
from berth.manifests.deletions import Deletion, deleted_objects
from berth.manifests.dry_run import settle
from berth.manifests.hooks import hooks_for, is_deleted_after, is_deleted_first, is_hook
from berth.manifests.inventory import Inventory, Manifest
from berth.manifests.kinds import KINDS
from berth.manifests.scenario import Scenario
from berth.manifests.updates import Update
from berth.manifests.workloads import WorkloadUpdates
from berth.model.admission import PriorityClass
from berth.model.diagnostics import Code, Diagnostic
from berth.model.features import Features
from berth.model.meta import Object
from berth.model.node import Node
from berth.model.pod import Pod
from berth.model.policy import Namespace
from berth.model.versions import Rules, VersionOptions
from berth.model.workloads import (
    DaemonSet,
    Deployment,
    Job,
    ReplicaSet,
    ReplicationController,
    StatefulSet,
    Workload,
    WorkloadRef,
)

MAX_PODS = 500_000
"""How many pods the manifests may ask for in all."""


def apply(
    inventory: Inventory,
    *,
    namespace: str = "default",
    sources: Iterable[str] = (),
    deletions: Sequence[Deletion] = (),
    versions: VersionOptions | None = None,
    is_namespace_given: bool = False,
) -> Scenario:
    """Return the scenario of what was read. Manifests that name no namespace go to `namespace`."""
    settle(inventory)
    diagnostics = list(inventory.diagnostics)
    manifests = overlay.distinct(inventory, namespace, diagnostics)
    objects = {kind: dict(inventory.live[kind]) for kind in KINDS}
    if not objects[PriorityClass]:
        pods = (pod for pod in objects[Pod].values() if isinstance(pod, Pod))
        objects[PriorityClass] = {obj.name: obj for obj in overlay.implied_priority_classes(pods)}
    rules = _choose_rules(inventory, manifests, versions or VersionOptions())
    if rules.range_warning:
        diagnostics.append(Code.VERSION_OUT_OF_RANGE.finding(rules.range_warning))
    setup, manifests = _split_hand_written(inventory, manifests, objects, rules.features)
    diagnostics += oversights.about_cluster(inventory, manifests, has_pods=bool(objects[Pod]))
    used = {manifest.obj.namespace for manifest in (*setup, *manifests)}
    used |= {obj.metadata.namespace for kind in KINDS if kind.NAMESPACED for obj in objects[kind].values()}
    objects[Namespace] = dict(overlay.namespaces(objects[Namespace], used - {""}))
    state = ClusterState(objects)
    if not is_namespace_given:
        diagnostics += oversights.forgotten_namespace(inventory, state, namespace)
    deleted = deleted_objects(deletions, state, {WorkloadRef.of(manifest.obj) for manifest in manifests}, namespace)
    planner = _Planner(inventory, state, diagnostics, deleted)
    phases = planner.phases(setup, manifests)
    for excess in object_counts.exceeded(inventory, state, [*setup, *manifests], namespace):
        planner.refused.append(excess) if isinstance(excess, Stuck) else diagnostics.append(excess)
    webhooks = webhooks_of(inventory, rules.features, state, setup, manifests)
    steps = admission_steps(inventory, rules.features, webhooks, setup, manifests)
    return Scenario(
        sources=tuple(sources),
        namespace=namespace,
        cluster=ClusterModel(
            state,
            tuple(kind for kind in KINDS if kind.__name__ in inventory.unreadable),
            steps,
            features=rules.features,
        ),
        phases=phases,
        refused=tuple(planner.refused),
        applied=tuple(planner.applied),
        is_change=bool(manifests or deletions or inventory.other_manifests),
        places={WorkloadRef.of(manifest.obj): manifest.file for manifest in (*setup, *manifests)},
        other_places={
            WorkloadRef(other.kind, other.namespace or namespace, other.name): other.file for other in inventory.others
        },
        helm_templates=inventory.helm_templates,
        suspended=frozenset(planner.workloads.suspended),
        is_whole=inventory.complete or inventory.is_hand_assembled or not inventory.live[Node],
        unlisted=frozenset(oversights.unlisted_kinds(inventory)),
        cluster_file=inventory.node_file if not inventory.complete or inventory.snapshots else "",
        diagnostics=tuple(dict.fromkeys(diagnostics)),
        read_at=inventory.read_at,
        rules=rules,
        webhooks=webhooks,
    )


def _choose_rules(inventory: Inventory, manifests: list[Manifest], versions: VersionOptions) -> Rules:
    nodes = inventory.live[Node].values() or [manifest.obj for manifest in manifests]
    kubelets = (node.status.node_info.kubelet_version for node in nodes if isinstance(node, Node))
    return versions.choose(server=inventory.server_version, snapshot=inventory.recorded_version, kubelets=kubelets)


def _split_hand_written(
    inventory: Inventory, manifests: list[Manifest], objects: dict[type[Object], dict[str, Object]], features: Features
) -> tuple[list[Manifest], list[Manifest]]:
    """Move into `objects` the manifests that describe a cluster: one written by hand, or a dump that lost its UIDs.

    Return the other objects of that cluster's files, which are created before the change, and then the change.
    """
    nodes = {manifest.obj.name: manifest for manifest in manifests if isinstance(manifest.obj, Node)}
    new_nodes = nodes.keys() - objects[Node].keys()
    cluster_files = set() if objects[Node] else {_file_of(manifest) for manifest in nodes.values()}
    written = {WorkloadRef.of(manifest.obj) for manifest in manifests}
    workloads = written | {
        WorkloadRef.of(obj) for kind in KINDS if issubclass(kind, Workload) for obj in objects[kind].values()
    }
    plain = (manifest.obj for manifest in manifests)
    admission = Admission(
        (*(obj for kind in KINDS if kind is not Pod for obj in objects[kind].values()), *plain), features=features
    )
    setup, change = [], []
    for manifest in manifests:
        obj = manifest.obj
        if isinstance(obj, Node) and cluster_files:
            objects[Node][obj.name] = overlay.created(manifest)
        elif isinstance(obj, Pod) and (
            obj.spec.node_name in new_nodes
            or owner_of(obj) in (workloads if obj.spec.node_name or cluster_files else written)
        ):
            pod = replace(obj, metadata=replace(obj.metadata, uid=invented_uid(f"Pod/{obj.key}")))
            admitted = admission.admit(pod)  # It is there, whatever admission says.
            objects[Pod][obj.key] = (
                admitted if isinstance(admitted, Pod) else replace(pod, spec=with_defaults(pod.spec, features))
            )
        elif isinstance(obj, Workload) and owner_of(obj) in workloads:
            objects[type(obj)][obj.key] = obj
        elif _file_of(manifest) in cluster_files and not (isinstance(obj, Pod | Workload) or is_hook(manifest)):
            setup.append(manifest)
        else:
            change.append(manifest)
    return setup, change


def _file_of(manifest: Manifest) -> str:
    return manifest.file.rpartition(":")[0]


class _Planner:
    """Turns manifests into phases of requests."""

    def __init__(
        self,
        inventory: Inventory,
        state: ClusterState,
        diagnostics: list[Diagnostic],
        deleted: dict[WorkloadRef, Object],
    ) -> None:
        self._inventory = inventory
        self._deleted = deleted
        self._state = state
        self._pod_count = 0
        self.workloads = WorkloadUpdates(inventory, state, diagnostics)
        self.applied: dict[WorkloadRef, None] = {}
        self.refused: list[Stuck] = []

    def phases(self, setup: list[Manifest], manifests: list[Manifest]) -> tuple[Phase, ...]:
        release = [manifest for manifest in manifests if not is_hook(manifest)]
        upgrading = any(self._live(manifest) for manifest in release if isinstance(manifest.obj, Workload))
        event = "upgrade" if upgrading else "install"
        before = list(self._hooks(hooks_for(f"pre-{event}", manifests)))
        first, main = self._steps(setup), self._steps(release)
        again = dict.fromkeys(name for manifest in release if (name := WorkloadRef.of(manifest.obj)) in self._deleted)
        if again:
            before.insert(0, Phase(tuple(Delete(self._deleted[name]) for name in again)))
        main += tuple(Delete(obj) for name, obj in self._deleted.items() if name not in again)
        after = list(self._hooks(hooks_for(f"post-{event}", manifests)))
        phases = [Phase(first), *before, Phase(main)] if before else [Phase(first + main)]
        return tuple(phase for phase in (*phases, *after) if phase.steps)

    def _hooks(self, hooks: list[Manifest]) -> Iterator[Phase]:
        """Run the hooks of one event. Those that make pods are gone once they have run, whatever their policy."""
        for hook in hooks:
            yield from self._hook(hook)
        spent = (hook.obj for hook in hooks if is_deleted_after(hook) and not isinstance(hook.obj, Pod | Workload))
        if steps := tuple(map(Delete, spent)):
            yield Phase(steps, is_hook=True)

    def _hook(self, manifest: Manifest) -> Iterator[Phase]:
        """Helm deletes what the hook made last time, and creates it again."""
        live = self._live(manifest)
        if not isinstance(manifest.obj, Pod | Job):
            yield Phase(self._steps([manifest]), is_hook=True)
            return
        if live and not is_deleted_first(manifest):
            problem = "it exists already, and its helm.sh/hook-delete-policy lacks before-hook-creation"
            self._refuse(manifest, problem)
            return
        if live:
            yield Phase((Delete(live),), is_hook=True)
        yield Phase(tuple(self._apply(manifest, None, replaced=True)), is_hook=True)

    def _steps(self, manifests: Iterable[Manifest]) -> tuple[Apply | Delete, ...]:
        return tuple(step for manifest in manifests for step in self._apply(manifest, self._live(manifest)))

    def _apply(self, manifest: Manifest, live: Object | None, *, replaced: bool = False) -> list[Apply]:
        obj, name = manifest.obj, WorkloadRef.of(manifest.obj)
        if name in self._deleted:
            live, replaced = None, True
        if not isinstance(obj, Pod | Workload):
            return self._apply_other(manifest, live)
        self.applied[name] = None
        steps = self.workloads.steps(manifest, live, replaced=replaced)
        if isinstance(steps, str):
            self._refuse(manifest, steps)
            return []
        for step in steps:
            self._count_pods(manifest, step.obj)
        return steps

    def _apply_other(self, manifest: Manifest, live: Object | None) -> list[Apply]:
        update = Update(manifest, self._inventory, replaced=live is None)
        obj = update.result()
        knows_expansion = all(header.kinds for header in self._inventory.snapshots.values())
        reason = refusals.of_other(obj, live, self._state, knows_expansion=knows_expansion)
        if reason and not is_hook(manifest):
            self._refuse(manifest, reason)
            return []
        applied = overlay.overlaid(obj, live, is_merged=update.is_exact) if live else overlay.created(manifest)
        return [] if applied == live else [Apply(applied)]

    def _refuse(self, manifest: Manifest, reason: str) -> None:
        self.refused.append(Stuck(WorkloadRef.of(manifest.obj), f"the API server would refuse it: {reason}"))

    def _live(self, manifest: Manifest) -> Object | None:
        return self._state.of(type(manifest.obj)).get(manifest.obj.key)

    def _count_pods(self, manifest: Manifest, obj: Object) -> None:
        if isinstance(obj, DaemonSet):
            self._pod_count += len(self._state.of(Node))
        elif isinstance(obj, Job):
            self._pod_count += initial_parallelism(obj.spec)
        elif isinstance(obj, Deployment | ReplicaSet | ReplicationController | StatefulSet):
            self._pod_count += obj.spec.replicas or 0
        if self._pod_count > MAX_PODS:
            problem = f"the manifests would make {self._pod_count:,} pods, and the limit is {MAX_PODS:,}"
            field = "spec" if isinstance(obj, DaemonSet | Job) else "spec.replicas"
            raise InputError(problem, file=manifest.file, subject=str(WorkloadRef.of(manifest.obj)), field=field)
