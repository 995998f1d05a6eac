"""Loses and drains one place after another in the control plane model, and keeps what came of each."""

from collections.abc import Callable, Iterable

from berth.base.text import some
from berth.controlplane.budgets import DisruptionController
from berth.controlplane.state import Store
from berth.model.diagnostics import Code, Diagnostic
from berth.model.node import CORDON, Node, untolerated
from berth.model.pod import is_daemon_or_static
from berth.model.workloads import WorkloadRef
from berth.whatif.consequences import consequences
from berth.whatif.control_plane_loss import control_plane_lost
from berth.whatif.doubts import about_subject
from berth.whatif.losses import Harm
from berth.whatif.plan import Run
from berth.whatif.resilience.baseline import Baseline, Domain
from berth.whatif.resilience.result import NODE, LossScenario, Undrainable
from berth.whatif.resilience.sure_losses import SureLosses

_MOST_OTHER_SEEDS = 15
_DECISIONS_FOR_OTHER_SEEDS = 4000
_OF_A_DRAIN = (Code.MISSING_BUDGETS, Code.STEP_LIMIT)
"""The findings of a drain that bear on the answer. The node's loss has given the others."""


class ScenarioRunner:
    def __init__(self, baseline: Baseline) -> None:
        self.losses: list[tuple[Domain, LossScenario]] = []
        self.undrainable: list[Undrainable] = []
        self.drained = 0
        self._baseline = baseline
        self._scenario = baseline.simulation.scenario
        self._budgets = DisruptionController(Store(self._scenario.cluster.state))
        self._findings: dict[object, Diagnostic] = {}
        self._seen: set[tuple[WorkloadRef, bool]] = set()
        """The workloads whose findings have been collected, and whether they were down then."""
        self._shapes: list[object] = []
        """The engine keeps what it has worked out about a kind of pod only while something refers to its shape."""
        self._harmless: set[str] = set()
        """The nodes whose pods all came back at once, on the nodes that there are."""
        self._sure = SureLosses(baseline.simulation)
        self._has_evicted = False
        self._close: list[tuple[Domain, LossScenario, int]] = []
        """The losses that leave a workload with no survivor, each with its cost. Chance may decide these."""

    @property
    def findings(self) -> list[Diagnostic]:
        return list(self._findings.values())

    def lose(self, domain: Domain) -> None:
        # The first loss is always simulated, for the findings that every run gives.
        if domain.by == NODE and self.losses and (sure := self._sure.of(domain.nodes[domain.value])) is not None:
            self.losses.append((domain, LossScenario(NODE, domain.value, 1, sure)))
            self._harmless.add(domain.value)
            return
        with self._baseline.losing(domain) as run:
            scenario = LossScenario(domain.by, domain.value, len(domain.nodes), run.losses.read(run.outcome.pods))
            self._collect(run, _down(scenario))
            for loss in scenario.workloads:
                if (loss.workload, False) in self._seen:
                    self._sure.learn(run, loss.workload, loss.replicas)
        self.losses.append((domain, scenario))
        relies = any(loss.recovered and not loss.surviving for loss in scenario.workloads)
        self._keep(control_plane_lost(self._scenario.nodes, domain.nodes, str(scenario), matters=relies))
        cluster = run.cluster
        if cluster.cost and not all(loss.surviving for loss in scenario.workloads):
            self._close.append((domain, scenario, cluster.cost + run.autoscaling.cost))
        is_whole = all(loss.recovered == loss.lost for loss in scenario.workloads) and not run.outcome.stuck
        if domain.by == NODE and is_whole and not (cluster.preemptions or cluster.stopped or run.autoscaling.growth()):
            self._harmless.add(domain.value)

    def drain(self, node: Node) -> None:
        if not (self._has_evicted and self._repeats_its_loss(node)):
            with self._baseline.draining(node) as run:
                outcome = run.outcome
                self._keep(
                    finding
                    for finding in consequences(self._scenario, run.cluster, outcome, ())
                    if finding.code in _OF_A_DRAIN
                )
            self._has_evicted |= bool(outcome.evicted)
            if outcome.stuck:
                budgets = sorted({key for pod in outcome.pods for key in pod.budgets})
                self.undrainable.append(Undrainable(node.name, tuple(outcome.stuck.values()), tuple(budgets)))
        self.drained += 1

    def try_other_seeds(self, on_step: Callable[[], None]) -> None:
        """Break ties in other ways, as `plan` does, and say if that decides whether a loss takes anything down."""
        cost = sum(cost for _, _, cost in self._close)
        seeds = range(1, min(_DECISIONS_FOR_OTHER_SEEDS // cost, _MOST_OTHER_SEEDS) + 1 if cost else 0)
        by_chance: dict[WorkloadRef, LossScenario] = {}
        unsure = set()
        for domain, scenario, _ in self._close:
            for seed in seeds:
                on_step()
                with self._baseline.losing(domain, seed) as run:
                    down = [loss.workload for loss in run.losses.read() if loss.harm is Harm.DOWN]
                if bool(down) != bool(_down(scenario)):
                    by_chance |= dict.fromkeys(down or _down(scenario), scenario)
                    unsure.add(str(scenario))
                    break
        surely = {name for _, scenario in self.losses if str(scenario) not in unsure for name in _down(scenario)}
        for name, scenario in by_chance.items():
            if name not in surely:
                problem = f"keeps a replica after the loss of {scenario} only if kube-scheduler breaks ties its way"
                self._keep([Code.DEPENDS_ON_CHANCE.saying(name, problem, supply="more spare capacity")])

    def _repeats_its_loss(self, node: Node) -> bool:
        """Whether a drain would evict all the pods at once, and give the scheduler the work that the loss gave it."""
        if node.name not in self._harmless:
            return False
        pods = [pod for pod in self._scenario.cluster.state.pods_on(node.name) if not is_daemon_or_static(pod)]
        stay_away = all(untolerated((CORDON,), pod.spec.tolerations, ("NoSchedule",)) for pod in pods)
        return stay_away and not any(pod.terminating for pod in pods) and self._budgets.allow_together(pods)

    def _collect(self, run: Run, down: list[WorkloadRef]) -> None:
        scenario, outcome, cluster = self._scenario, run.outcome, run.cluster
        samples = {name: pod for name, pod in outcome.samples.items() if (name, name in down) not in self._seen}
        self._seen.update((name, name in down) for name in samples)
        if samples:
            self._shapes += map(cluster.simulator.engine.shape, samples.values())
            failed = [(name, pod) for name, pod in outcome.failed.items() if name in samples and name in down]
            self._keep(about_subject(scenario, cluster.simulator.engine, cluster.plane, samples, failed))
        self._keep(consequences(scenario, cluster, outcome, ()))
        stranded = [pod for pod in outcome.unschedulable if scenario.workload_of(pod) in down]
        self._keep(run.autoscaling.findings(outcome.pods, stranded))
        for name, pod in {scenario.workload_of(pod): pod for pod in stranded}.items():
            if name in samples and (refusals := run.autoscaling.refusals(pod)):
                self._keep([Code.NO_NEW_NODE.finding(some(refusals, separator="; "), about=name)])

    def _keep(self, findings: Iterable[Diagnostic]) -> None:
        """Keep one finding of each code for each workload, though its words may differ by scenario."""
        for finding in findings:
            self._findings.setdefault((finding.code, finding.level, finding.object or finding.message), finding)


def _down(scenario: LossScenario) -> list[WorkloadRef]:
    return [loss.workload for loss in scenario.workloads if loss.harm is Harm.DOWN]
