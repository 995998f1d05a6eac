"""Counts how many more replicas of a workload fit, and finds what runs out first."""

import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, islice

from berth.base.errors import InputError
from berth.base.text import counted
from berth.controlplane.admission import RefusedPod
from berth.controlplane.changes import Stuck
from berth.controlplane.controllers import Replica
from berth.controlplane.resource_claims import claims_to_create
from berth.engine import Decision, Failure
from berth.model.diagnostics import Diagnostic
from berth.model.pod import Pod
from berth.model.volumes import PersistentVolumeClaim
from berth.model.workloads import WorkloadRef
from berth.simulator.gangs import refusal
from berth.whatif.explainer import ExplainedPod, Explainer
from berth.whatif.gangs import about_search_limit, never_complete
from berth.whatif.refused import shortfall_of
from berth.whatif.simulation import Simulation
from berth.whatif.targets import find_targets
from berth.whatif.usage import NodeUsage
from berth.whatif.verdict import Answer, Verdict


@dataclass(frozen=True, slots=True)
class Headroom:
    """How many more replicas of one workload fit."""

    workload: WorkloadRef
    running: int
    """Its pods that have a node already and stay."""
    wanted: int
    """Its pods that wait for a node, that it has yet to create, or that the manifests add."""
    more: int
    """How many fit beside the running ones, without preempting."""
    runs_out: str | None
    """What stops the next one. None if the search stopped at its limit."""
    next_pod: ExplainedPod | None
    after: Mapping[str, NodeUsage]
    more_on: Mapping[str, int] = dataclasses.field(default_factory=dict, repr=False)
    """How many of the `more` each node takes."""

    @property
    def kind(self) -> str:
        return self.workload.kind

    @property
    def namespace(self) -> str:
        return self.workload.namespace

    @property
    def name(self) -> str:
        return self.workload.name

    @property
    def total(self) -> int:
        """How many replicas fit in all, the running ones included."""
        return self.running + self.more

    @property
    def message(self) -> str | None:
        """What kube-scheduler would report for the first replica that fits no node."""
        return self.next_pod.message if self.next_pod else None

    @property
    def enough(self) -> bool:
        """Whether the wanted replicas fit, or the count stopped at its limit before any failed."""
        return self.more >= self.wanted or self.runs_out is None


@dataclass(frozen=True)
class Capacity(Answer):
    """The result of `capacity`."""

    workloads: tuple[Headroom, ...]
    warnings: tuple[str, ...]
    before: Mapping[str, NodeUsage]
    sources: tuple[str, ...] = ()
    """The files and the cluster that were read."""
    verdict: Verdict = Verdict.FITS
    findings: tuple[Diagnostic, ...] = ()
    stuck: tuple[Stuck, ...] = ()
    """The manifests that the API server would refuse."""

    @property
    def fits(self) -> bool:
        """Whether the verdict is `fits`, and so every workload can have the replicas that it wants."""
        return self.verdict == Verdict.FITS


def capacity(simulation: Simulation, *names: str, limit: int = 100_000) -> Capacity:
    """Count how many more replicas of each named workload fit, up to `limit`.

    With no names, count each workload in the manifests, and each live one that the simulation selects. Each is counted
    alone, after all other pending pods have been scheduled.
    """
    if limit < 1:
        raise InputError("must be at least 1", field="limit")
    scenario = simulation.scenario
    simulation.show_desired_state()
    named, scope = find_targets(simulation, names)
    is_selected = not named and (names or scope.selector or simulation.all_namespaces)
    selected = scope.workloads(scenario) if is_selected else set(named or scenario.applied)
    known = scenario.workloads.keys() | scenario.owners_by_workload.keys() if is_selected else set()
    live = sorted(name for name in selected & known if name.kind not in ("Pod", "Node"))
    targets = named or [workload for workload in (*scenario.applied, *live) if workload.kind != "DaemonSet"]
    if not targets:
        raise InputError("nothing to count: give a workload's manifest with -f, or name one, as in deploy/web")
    stuck = () if named else (*scenario.refused, *simulation.desired.plane.refused_objects)
    samples: dict[WorkloadRef, Pod] = {}
    failures: list[tuple[Pod, Failure]] = []
    found = tuple(_headroom(simulation, name, limit, samples, failures) for name in dict.fromkeys(targets))
    # No filter hides a manifest that does not fit.
    found = tuple(headroom for headroom in found if headroom.workload in selected or not headroom.enough)
    if not found:
        raise InputError(f"nothing to count: no workload{scope} can have more replicas")
    short = {headroom.workload: _shortfall(headroom) for headroom in found if not headroom.enough}
    diagnostics = simulation.about(samples.values(), (pod for name, pod in samples.items() if name in short))
    diagnostics += about_search_limit(scenario, failures)
    judgement = simulation.judge(diagnostics, (*stuck, *short.values()), needs_nodes=True)
    usage, sources = simulation.usage(), tuple(scenario.sources)
    return Capacity(
        found,
        judgement.warnings,
        usage,
        sources,
        judgement.verdict,
        judgement.findings,
        stuck,
        rules=scenario.rules,
        failed=judgement.failed,
    )


def _shortfall(headroom: Headroom) -> Stuck:
    desired = counted(headroom.running + headroom.wanted, "desired replica")
    return Stuck(
        headroom.workload, f"capacity for {headroom.total:,} of {desired}; what runs out first: {headroom.runs_out}"
    )


def _headroom(
    simulation: Simulation,
    target: WorkloadRef,
    limit: int,
    samples: dict[WorkloadRef, Pod],
    failures: list[tuple[Pod, Failure]],
) -> Headroom:
    engine, api = simulation.engine, simulation.desired.plane.api
    own = {pod.key: pod for pod in simulation.pods_of(target) if not pod.finished and not pod.terminating}
    waiting = [Replica(pod) for pod in simulation.unplaced if pod.key in own]
    is_live = target not in simulation.scenario.applied
    shortfall = shortfall_of(simulation, target) if is_live else None
    absent = len(simulation.refused_of(target))
    # In a rollout, a Deployment's old pods stand in for the new ones that it has yet to create.
    if is_live and (shortfall or target.kind != "Deployment" or not own):
        absent += simulation.desired.missing_pods(target)[0]
    runs_out, next_pod = None, None

    def admitted() -> Iterator[Replica]:
        """Yield replicas until admission or a ResourceQuota would refuse the next."""
        nonlocal runs_out
        quota = None
        for number, replica in enumerate(islice(chain(waiting, simulation.more_replicas(target)), limit)):
            samples.setdefault(target, replica.pod)
            if isinstance(replica, RefusedPod):
                runs_out = replica.reason
                return
            if number == len(waiting):  # The quotas have counted the waiting pods already.
                claims = (obj for obj in replica.storage if isinstance(obj, PersistentVolumeClaim))
                quota = api.quotas.headroom(replica.pod, *claims, *claims_to_create(api.store, replica.pod))
                if not quota and (runs_out := api.refusal(replica.pod)):
                    return
                if shortfall and not (quota and quota[0] == 0):
                    runs_out = shortfall.pods[0].reason
                    return
            if quota and number - len(waiting) >= quota[0]:
                runs_out = quota[1]
                return
            yield replica

    simulator = simulation.simulator()
    with simulator.trial():
        failure = never_complete(simulation.scenario, engine, waiting[0].pod, simulation.unplaced) if waiting else None
        simulator.schedule(pod for pod in simulation.unplaced if pod.key not in own)
        others = engine.usage(["pods"])
        stopped: Decision | None
        if failure:
            samples[target] = waiting[0].pod
            more, stopped = 0, refusal(engine, waiting[0].pod, failure)
        else:
            more, stopped = simulator.fill(admitted())
        if stopped and stopped.failure:
            failures.append((samples[target], stopped.failure))
            runs_out = _scarcest(stopped.failure)
            next_pod = Explainer(simulation).explain_failure(stopped.pod, stopped.failure)
        after = simulation.usage(pods=False)
        filled = zip(others, engine.usage(["pods"]), strict=True)
        more_on = {was.node.name: added for was, now in filled if (added := now.requested[0] - was.requested[0])}
    return Headroom(target, len(own) - len(waiting), len(waiting) + absent, more, runs_out, next_pod, after, more_on)


def _scarcest(failure: Failure) -> str:
    """Name what runs out on the nodes that the pod may use. Taints and selectors count only if nothing else does."""
    fixed = ("untolerated taint", "node affinity", "unschedulable")
    reasons = {reason: n for reason, n in failure.reasons.items() if not any(words in reason for words in fixed)}
    reasons = reasons or dict(failure.reasons)
    if not reasons or not failure.summary.startswith("0/"):
        return failure.summary
    reason = max(sorted(reasons), key=lambda candidate: reasons[candidate])
    names = {"Too many pods": "pod slots", "cannot allocate all claims": "devices"}
    return names.get(reason, reason.removeprefix("Insufficient "))
