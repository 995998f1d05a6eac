"""Works out a node's loss without simulating it, where all its pods are sure to come back on the other nodes."""

from collections.abc import Hashable
from functools import partial

from berth.controlplane.apiserver import ApiServer
from berth.controlplane.kubelets import evicting_taint
from berth.controlplane.state import Store, has_custom_owner, owner_of
from berth.model.node import Node, untolerated
from berth.model.pod import Pod, is_daemon_or_static, is_ready, is_static
from berth.model.workloads import WorkloadRef
from berth.simulator.cluster import OUTAGE_TAINTS, unreachable
from berth.simulator.spare_nodes import SpareNodes
from berth.whatif.control_plane_loss import runs_control_plane
from berth.whatif.idle_pods import is_unusual
from berth.whatif.losses import WorkloadLoss, workload_loss, worst_first
from berth.whatif.other_architecture import architecture, unproven_image
from berth.whatif.plan import Run
from berth.whatif.simulation import Simulation


class SureLosses:
    """A loss is sure if each of the node's pods has a ReplicaSet that an earlier run has seen replace its pods, and the
    quotas and the nodes have room for the replacements wherever the scheduler puts them.
    """

    def __init__(self, simulation: Simulation) -> None:
        """The engine must show the simulation's cluster, both here and in `of`."""
        self._scenario = scenario = simulation.scenario
        self._api = ApiServer(Store(scenario.cluster.state), features=scenario.cluster.features)
        self._spare = SpareNodes(simulation.engine, _kind)
        self._is_mixed = len(set(filter(None, map(architecture, scenario.nodes)))) > 1
        self._replacements: dict[WorkloadRef, tuple[WorkloadRef, Pod]] = {}
        """By ReplicaSet, its workload and a pod that it has made."""
        self._room: dict[WorkloadRef, int] = {}

    def learn(self, run: Run, workload: WorkloadRef, replicas: int) -> None:
        """Note the new pod of a workload that had so many replicas, if the run did nothing but replace those lost."""
        pod = run.outcome.samples.get(workload)
        owner = pod and owner_of(pod)
        if not (pod and owner) or owner in self._replacements or owner.kind != "ReplicaSet" or has_custom_owner(pod):
            return
        controller = run.cluster.plane.controllers.controller_of(pod)
        if controller is None or list(self._scenario.owners_by_workload.get(workload, ())) != [owner]:
            return
        progress = controller.progress()
        is_steady = progress.replicas == replicas and not (progress.missing or progress.old or progress.rolled)
        if is_steady and not pod.spec.node_name and sum(not it.terminating for it in controller.all_pods()) == replicas:
            self._replacements[owner] = workload, pod

    def of(self, node: Node) -> tuple[WorkloadLoss, ...] | None:
        """Return what a run would, or None if it takes a run to say."""
        pods, lost_node = self._scenario.cluster.state.pods_on(node.name), unreachable(node)
        if runs_control_plane(node) or not self._api.is_reachable(node.name) or any(pod.terminating for pod in pods):
            return None
        lost: dict[WorkloadRef, list[Pod]] = {}
        for pod in (pod for pod in pods if not is_static(pod)):
            is_evicted = evicting_taint(pod, lost_node) is not None
            if is_daemon_or_static(pod) and not is_evicted:
                continue
            owner = owner_of(pod)
            # The lost node may be among those counted, hence more than one for each pod.
            if not (is_evicted and owner and owner in self._replacements and self._room_for(owner) > len(pods)):
                return None
            lost.setdefault(self._replacements[owner][0], []).append(pod)
        unmet = self._api.budgets.unmet_without(pods)
        return worst_first(self._loss(workload, its_pods, unmet) for workload, its_pods in lost.items())

    def _loss(self, workload: WorkloadRef, lost: list[Pod], unmet: set[str]) -> WorkloadLoss:
        ready = list(filter(is_ready, lost))
        budgets = {key for pod in ready for key in self._api.budgets.budgets_of(pod) if key in unmet} if unmet else ()
        return workload_loss(self._scenario, workload, lost, len(lost) - len(ready), budgets)

    def _room_for(self, owner: WorkloadRef) -> int:
        """Among so many new pods, those of this ReplicaSet are sure to be admitted, to get a node and to start."""
        if owner not in self._room:
            _, pod = self._replacements[owner]
            avoids_lost_node = untolerated(OUTAGE_TAINTS, pod.spec.tolerations, ("NoSchedule",))
            room = 0
            if avoids_lost_node and not pod.spec.scheduling_gates:
                room = self._spare.count(pod, partial(self._starts_on, pod))
            quota = self._api.quotas.headroom(pod)
            self._room[owner] = min(room, quota[0]) if quota else room
        return self._room[owner]

    def _starts_on(self, pod: Pod, node: Node) -> bool:
        """Whether a pod that is put on the node becomes Ready, and gets no finding for being there."""
        if self._is_mixed and unproven_image(self._scenario.cluster.state, pod, architecture(node)):
            return False
        return self._api.is_reachable(node.name) and not (is_unusual(node) or evicting_taint(pod, node))


def _kind(node: Node) -> Hashable:
    """Return all that `_starts_on` reads of a node."""
    taints = tuple((taint.key, taint.value, taint.effect) for taint in node.spec.taints)
    return taints, architecture(node), is_unusual(node)
