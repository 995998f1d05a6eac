"""Plans a change by carrying it out: apply the manifests, drain or lose nodes, and read the end state."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial

from berth.base.errors import InputError
from berth.base.text import some
from berth.controlplane.changes import Apply, Stuck
from berth.model.diagnostics import Code, Diagnostic
from berth.model.node import Node
from berth.model.pod import Pod
from berth.model.selector_syntax import parse_selector
from berth.model.workloads import Job, WorkloadRef
from berth.simulator import NodeTemplate
from berth.simulator.cluster import RunOptions, SimulatedCluster
from berth.simulator.pool_upgrade import PoolUpgrade, Replacement
from berth.whatif.consequences import consequences
from berth.whatif.control_plane_loss import control_plane_lost
from berth.whatif.doubts import about_subject
from berth.whatif.explainer import ExplainedPod, Explainer
from berth.whatif.losses import LossMeter, WorkloadLoss
from berth.whatif.maximum import at_maximum
from berth.whatif.new_pool import NewPool
from berth.whatif.node_names import nodes_matching, nodes_to_drain, nodes_to_lose
from berth.whatif.outage import Outage
from berth.whatif.outcome import Outcome, PlannedPod, Rollout
from berth.whatif.pool_rules import about_pools, lost_volumes
from berth.whatif.scale_up import Autoscaling, Growth
from berth.whatif.scope import Scope
from berth.whatif.simulation import Simulation
from berth.whatif.time_limit import TimeLimit
from berth.whatif.upgrade import Upgrade, fewest_spare_nodes, read_upgrade, upgrade_findings
from berth.whatif.usage import NodeUsage
from berth.whatif.verdict import Answer, Verdict

_MOST_OTHER_SEEDS = 15
DECISIONS_FOR_OTHER_SEEDS = 2000
"""The other seeds together may schedule about this many pods, so a large plan tries fewer of them, or none."""


@dataclass(frozen=True)
class Plan(Answer):
    """The result of `plan`. `before` and `after` hold each node's utilisation, by node name."""

    pods: tuple[PlannedPod, ...]
    warnings: tuple[str, ...]
    notes: tuple[str, ...]
    """Which nodes the subject's images cannot run on, if the images were inspected."""
    node_groups: tuple[Growth, ...]
    rollouts: tuple[Rollout, ...]
    """One for each workload of the manifests that has old pods to replace."""
    unplaced: tuple[ExplainedPod, ...]
    """One pod from each of the first few workloads that don't fit, explained against the cluster after the plan."""
    drained: tuple[str, ...]
    lost: tuple[str, ...]
    before: Mapping[str, NodeUsage]
    after: Mapping[str, NodeUsage]
    sources: tuple[str, ...] = ()
    """The files and the cluster that were read."""
    verdict: Verdict = Verdict.FITS
    findings: tuple[Diagnostic, ...] = ()
    stuck: tuple[Stuck, ...] = ()
    """For each object that does not end as it was asked to, the first step that stuck and why."""
    losses: tuple[WorkloadLoss, ...] = ()
    """The workloads that lose a pod in the outage, the greatest harm first."""
    upgrade: Upgrade | None = None

    @property
    def fixes(self) -> tuple[ExplainedPod, ...]:
        """The JSON's name for `unplaced`. Each item has a `workload` and its `fixes`."""
        return self.unplaced

    @property
    def fits(self) -> bool:
        """Whether the verdict is `fits`, and so every pod of the subject runs and every rollout finishes."""
        placed = all(pod.node for pod in self.pods if pod.is_subject)
        return self.verdict == Verdict.FITS and placed and all(rollout.finishes for rollout in self.rollouts)


@dataclass(frozen=True, slots=True)
class Run:
    cluster: SimulatedCluster
    outcome: Outcome
    autoscaling: Autoscaling
    losses: LossMeter
    upgrade: PoolUpgrade | None


def plan(
    simulation: Simulation,
    *,
    drain: Sequence[str] = (),
    lose: Sequence[str] = (),
    replace: str | None = None,
    max_surge: int | str | None = None,
    max_unavailable: int | str | None = None,
    new_count: int | None = None,
    new_shape: str | None = None,
    new_label: Sequence[str] = (),
    new_taint: Sequence[str] = (),
    time_limit: float | None = None,
) -> Plan:
    """Carry out the manifests as the API server, the controllers and the scheduler would, and return the end state.

    `drain` has node names or label selectors. Nodes that match a selector in `lose` become unreachable first.
    Those that match the selector `replace` are replaced last, and the keywords after it mean what their flags mean.
    """
    engine, scenario = simulation.engine, simulation.scenario
    simulation.show_live_cluster()
    limit, (lost, lose) = TimeLimit(time_limit), nodes_to_lose(engine, _listed(lose))
    drained = nodes_to_drain(engine, _listed(drain))
    pool = NewPool(max_surge, max_unavailable, new_count, new_shape, _listed(new_label), _listed(new_taint))
    if replace is None and (pool != NewPool() or time_limit is not None):
        raise InputError("is needed for --max-surge, --max-unavailable, --time-limit and --new-...", field="--replace")
    old = {} if replace is None else nodes_matching(engine, [replace], "--replace")
    asked = pool.replacing(simulation, list(old.values()), limit) if old else None
    # An autoscaler's templates are of the old nodes, and a changed pool makes no more of those.
    closed = [*lose, *([replace] if replace and pool.changes_nodes else [])]
    outage = Outage.of(scenario.nodes, [*drained, *lost, *old], map(parse_selector, closed))
    carry_out = partial(carried_out, drained=drained, lost=lost, outage=outage, replacement=asked)
    before = simulation.usage()
    with carry_out(simulation) as run:
        outcome, explainer = run.outcome, Explainer(simulation, outage)
        first_pods: dict[WorkloadRef, Pod] = {}
        # The pods that the selector matches are explained first.
        scope = Scope(selector=simulation.scope.selector)
        for pod in sorted(outcome.unschedulable, key=lambda pod: not scope.has_pod(scenario, pod)):
            first_pods.setdefault(scenario.workload_of(pod), pod)
        explained = list(first_pods.values())[: simulation.most_explained]
        unplaced = tuple(explainer.explain_failure(pod, outcome.failure_of(pod)) for pod in explained)
        after = simulation.usage()
        diagnostics = [
            *about_subject(scenario, engine, run.cluster.plane, outcome.samples, outcome.failed.items()),
            *consequences(scenario, run.cluster, outcome, list(lost.values())),
            *run.autoscaling.findings(outcome.pods, outcome.unschedulable),
            *control_plane_lost(scenario.nodes, lost, some(list(lost)), matters=bool(outcome.samples)),
        ]
    if not limit.has_passed:
        diagnostics += _other_seeds(simulation, run, lambda seed: carry_out(simulation, seed=seed))
    diagnostics += at_maximum(scenario, lambda other: _outcome_of(carry_out(simulation.with_change(other))))
    upgrade, timed_out = None, limit.has_passed
    if asked and run.upgrade:
        spare = fewest_spare_nodes(
            asked, lambda: _before_upgrade(carry_out(simulation, replacement=None)), simulation.progress
        )
        upgrade = read_upgrade(asked, run.upgrade, outcome, spare)
        diagnostics += (*about_pools(simulation, list(old.values()), asked), *lost_volumes(simulation, old))
        diagnostics += upgrade_findings(upgrade, timed_out=timed_out, search_timed_out=not spare and limit.has_passed)
    # Unless the question is only about manifests, it is also about the pods that were not read.
    needs_nodes = bool(outcome.samples or drained or lost or old) or not scenario.is_change
    judgement = simulation.judge(diagnostics, outcome.stuck.values(), needs_nodes=needs_nodes)
    return Plan(
        pods=tuple(outcome.pods),
        warnings=judgement.warnings,
        notes=tuple(dict.fromkeys(_image_notes(simulation, outcome))),
        node_groups=run.autoscaling.growth(),
        rollouts=tuple(outcome.rollouts),
        unplaced=unplaced,
        drained=tuple(drained),
        lost=tuple(lost),
        before=before,
        after=after,
        sources=tuple(scenario.sources),
        rules=scenario.rules,
        verdict=judgement.verdict,
        findings=judgement.findings,
        failed=judgement.failed,
        stuck=tuple(outcome.stuck.values()),
        losses=run.losses.read(outcome.pods),
        upgrade=upgrade,
    )


@contextmanager
def carried_out(
    simulation: Simulation,
    drained: Mapping[str, Node],
    lost: Mapping[str, Node],
    outage: Outage,
    seed: int = 0,
    *,
    added: Sequence[NodeTemplate] = (),
    replacement: Replacement | None = None,
) -> Iterator[Run]:
    """Hold the engine in the change's end state. Each `seed` breaks the random ties in another way.

    The `added` nodes join the cluster first.
    """
    engine, first_seed = simulation.engine, simulation.engine.seed
    engine.seed = first_seed + seed
    try:
        with engine.trial():
            yield _carry_out(simulation, drained, lost, outage, seed, added, replacement)
    finally:
        engine.seed = first_seed


def _carry_out(
    simulation: Simulation,
    drained: Mapping[str, Node],
    lost: Mapping[str, Node],
    outage: Outage,
    seed: int,
    added: Sequence[NodeTemplate],
    replacement: Replacement | None,
) -> Run:
    """Cordon and lose the nodes, apply the manifests, drain, and then replace nodes. The cluster settles in between."""
    scenario, autoscaling = simulation.scenario, Autoscaling(simulation, outage)
    options = RunOptions(
        seed=seed,
        prepare=simulation.inspected,
        is_held=autoscaling.is_held,
        scale_up=autoscaling.scan,
        progress=simulation.progress,
    )
    cluster = SimulatedCluster(simulation.engine, scenario.cluster, options)
    losses, upgrade = LossMeter(scenario, cluster), PoolUpgrade(cluster, replacement) if replacement else None
    is_asked = scenario.is_change or drained or lost
    outcome = Outcome(
        scenario, cluster, _subject_of(simulation, upgrade) if is_asked or upgrade else _was_pending(simulation)
    )
    for obj in (obj for template in added for obj in template.objects()):
        cluster.plane.api.put(obj)
    cluster.cordon(drained.values())
    losses.lose(list(lost.values()))
    for phase in scenario.phases:
        cluster.send(phase)
        cluster.settle()
        if phase.is_hook:
            hooks = (step.obj for step in phase.steps if isinstance(step, Apply) and isinstance(step.obj, Pod | Job))
            if not all(outcome.read_hook(WorkloadRef.of(hook)) for hook in hooks):
                break  # Helm waits for the hook, and applies nothing more.
            cluster.finish_hooks(phase)
    if drained or not scenario.phases:
        cluster.empty(list(drained))
    if upgrade:
        upgrade.carry_out(simulation.progress)
    autoscaling.release_held(cluster)
    emptied = [*drained, *(name for name in (upgrade.stalled if upgrade else ()) if name not in drained)]
    outcome.read(emptied, list(lost), autoscaling.why_no_help, autoscaling.once_released)
    return Run(cluster, outcome, autoscaling, losses, upgrade)


def _outcome_of(carrying_out: AbstractContextManager[Run]) -> Outcome:
    with carrying_out as run:
        return run.outcome


@contextmanager
def _before_upgrade(carrying_out: AbstractContextManager[Run]) -> Iterator[SimulatedCluster]:
    """Hold the cluster as the upgrade finds it. From here on, no autoscaler makes up for too few spare nodes."""
    with carrying_out as run:
        run.autoscaling.stop()
        yield run.cluster


def _subject_of(simulation: Simulation, upgrade: PoolUpgrade | None) -> Callable[[Pod], bool]:
    if upgrade is None:
        return simulation.is_applied
    return lambda pod: simulation.is_applied(pod) or upgrade.is_on_new_node(pod)


def _listed(texts: Sequence[str]) -> tuple[str, ...]:
    return (texts,) if isinstance(texts, str) else tuple(texts)


def _was_pending(simulation: Simulation) -> Callable[[Pod], bool]:
    pending = {pod.key for pod in simulation.scenario.cluster.state.unsettled_pods if pod.unplaced}
    return lambda pod: pod.key in pending


def _other_seeds(
    simulation: Simulation, run: Run, carry_out: Callable[[int], AbstractContextManager[Run]]
) -> Iterator[Diagnostic]:
    """Break ties in other ways, as kube-scheduler and the controllers do at random, and say if the answer changes."""
    stuck = run.outcome.stuck
    cost = run.cluster.cost + run.autoscaling.cost
    seeds = min(DECISIONS_FOR_OTHER_SEEDS // cost, _MOST_OTHER_SEEDS) if cost else 0
    if simulation.scenario.refused or not run.outcome.samples:
        return
    if cost and not seeds:
        yield Code.ONE_SEED.finding(
            "the change is too large to be tried with other seeds, so it is not known whether the answer depends on "
            "ties that kube-scheduler and the controllers break at random",
            supply="a second run with another --seed",
        )
    for seed in range(1, seeds + 1):
        with carry_out(seed) as other_run:
            other = other_run.outcome.stuck
        if other_run.upgrade and not (other or other_run.upgrade.is_finished):
            return  # The time limit has cut it short.
        if bool(other) != bool(stuck):
            [failure, *_] = (stuck or other).values()
            yield Code.DEPENDS_ON_CHANCE.finding(
                "the answer depends on ties that kube-scheduler and the controllers break at random: with one seed "
                f"everything fits, and with another {failure.object} does not: {failure.message}",
                supply="more spare capacity, or rules that leave the pods no bad choice",
            )
            return


def _image_notes(simulation: Simulation, outcome: Outcome) -> Iterator[str]:
    for workload, pod in outcome.samples.items():
        for note in simulation.image_notes.get(pod.key, ()):
            yield f"{workload}: {note}"
