"""Loses each node and each zone in turn, ranks what that does, and gives the verdict."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

from berth.base.progress import Progress
from berth.base.text import counted, some
from berth.controlplane.changes import Stuck
from berth.model.diagnostics import Code, Diagnostic
from berth.model.workloads import WorkloadRef
from berth.whatif.losses import Harm
from berth.whatif.plan import plan
from berth.whatif.resilience.baseline import Baseline, Domain, about_labels, at_rest, ways_to_fail
from berth.whatif.resilience.fixes import Fixer
from berth.whatif.resilience.result import NODE, LossScenario, ProvenFix, Resilience, Undrainable
from berth.whatif.resilience.runner import ScenarioRunner
from berth.whatif.simulation import Simulation
from berth.whatif.time_limit import OutOfTime, TimeLimit


def resilience(simulation: Simulation, *, by: str | Iterable[str] = (), time_limit: float | None = None) -> Resilience:
    """Carry out the manifests, and then lose each zone and each node in turn, and drain each node.

    `by` has `node`, `zone` or label keys, in place of those two. `time_limit` is in seconds.
    """
    limit, by = TimeLimit(time_limit), [by] if isinstance(by, str) else list(by)
    ways, scenario = ways_to_fail(by), simulation.scenario
    simulation.show_live_cluster()
    scope, selected = _selected(simulation)
    stuck, diagnostics = _the_change(simulation)
    with at_rest(simulation) as (baseline, _):
        diagnostics += about_labels(baseline.simulation.scenario.nodes, ways, are_asked_for=bool(by))
        baseline.simulation.progress = lambda label, done, total: limit.check()
        domains = [domain for way in ways for domain in baseline.domains(way)]
        runner, usage = ScenarioRunner(baseline), simulation.usage()
        is_finished = _try_all(runner, domains, limit, simulation.progress)
        losses = _ranked(
            [(domain, _only(loss, selected)) for domain, loss in runner.losses] if scope else runner.losses
        )
        undrainable = [
            node for node in runner.undrainable if not scope or any(held.object in selected for held in node.stuck)
        ]
        fixes, are_all_sought = _fixes(baseline, losses, undrainable, limit, simulation.progress)
    not_tried = len(domains) + sum(domain.by == NODE for domain in domains) - len(losses) - runner.drained
    if not is_finished:
        left = f"{not_tried:,} of the losses and drains" if not_tried else "other ways to break ties"
        diagnostics.append(Code.NOT_FINISHED.finding(f"the time limit came before {left} were tried"))
    elif not are_all_sought:
        diagnostics.append(Code.FIXES_NOT_SOUGHT.finding("the search for fixes ended before it had tried them all"))
    scenarios = tuple(loss for _, loss in losses)
    down = list(_left_down(scenarios))
    diagnostics += [*runner.findings, *down, *_cannot_drain(undrainable)]
    failed = (
        Stuck(finding.object, finding.message.removeprefix(str(finding.object)).lstrip(": "))
        for finding in down
        if finding.object and not simulation.accepts(finding)
    )
    judgement = simulation.judge(diagnostics, (*stuck, *failed), needs_nodes=True)
    return Resilience(
        scenarios=scenarios,
        undrainable=tuple(undrainable),
        fixes=fixes,
        not_tried=not_tried,
        stuck=stuck,
        usage=usage,
        sources=tuple(scenario.sources),
        verdict=judgement.verdict,
        warnings=judgement.warnings,
        findings=judgement.findings,
        failed=judgement.failed,
        scope=scope,
        rules=scenario.rules,
    )


def _selected(simulation: Simulation) -> tuple[str, set[WorkloadRef]]:
    """Return the words for what was selected, and its workloads. No filter hides a workload of the manifests.

    With manifests, -n only says where they go: the harm that they do in other namespaces counts too.
    """
    scenario, scope = simulation.scenario, simulation.scope
    if scenario.is_change:
        scope = dataclasses.replace(scope, namespace="")
    if not scope:
        return "", set()
    return f"{scope}{' or in the manifests' * bool(scenario.applied)}", {*scope.workloads(scenario), *scenario.applied}


def _only(scenario: LossScenario, selected: set[WorkloadRef]) -> LossScenario:
    return dataclasses.replace(
        scenario, workloads=tuple(loss for loss in scenario.workloads if loss.workload in selected)
    )


def _the_change(simulation: Simulation) -> tuple[tuple[Stuck, ...], list[Diagnostic]]:
    """Return what `plan` says of the manifests, without the findings about the inputs, which every verdict gets."""
    if not simulation.scenario.is_change:
        return (), []
    planned = plan(simulation)
    of_inputs = {(finding.code, finding.message) for finding in simulation.judge((), (), needs_nodes=True).findings}
    return planned.stuck, [finding for finding in planned.findings if (finding.code, finding.message) not in of_inputs]


def _try_all(runner: ScenarioRunner, domains: Sequence[Domain], limit: TimeLimit, progress: Progress) -> bool:
    """Return whether there was time for everything."""
    nodes = [domain.nodes[domain.value] for domain in domains if domain.by == NODE]
    done, total = 0, sum(len(domain.nodes) for domain in domains)
    with suppress(OutOfTime):
        for domain in domains:
            limit.check()
            progress(f"Losing each {domain.by}", done, total)
            runner.lose(domain)
            done += len(domain.nodes)
        runner.try_other_seeds(limit.check)
        for done, node in enumerate(nodes):
            limit.check()
            progress("Draining each node", done, len(nodes))
            runner.drain(node)
        return True
    return False


def _fixes(
    baseline: Baseline,
    losses: Sequence[tuple[Domain, LossScenario]],
    undrainable: Sequence[Undrainable],
    limit: TimeLimit,
    progress: Progress,
) -> tuple[tuple[ProvenFix, ...], bool]:
    def on_step() -> None:
        limit.check()
        progress("Proving fixes", 0, 0)

    fixer = Fixer(baseline, on_step)
    try:
        fixer.for_drains(undrainable)
        fixer.for_losses(losses)
    except OutOfTime:
        return tuple(fixer.fixes), False
    return tuple(fixer.fixes), fixer.is_complete


def _ranked(losses: Sequence[tuple[Domain, LossScenario]]) -> list[tuple[Domain, LossScenario]]:
    """Sort by harm, and number the groups: those of one kind in which the harmed workloads fare alike."""
    groups: dict[object, list[tuple[Domain, LossScenario]]] = {}
    for domain, scenario in sorted(losses, key=lambda item: _rank(item[1])):
        ending = [(loss.workload, loss.harm, loss.surviving, loss.recovered) for loss in scenario.harmed]
        groups.setdefault((scenario.by, *ending), []).append((domain, scenario))
    return [
        (domain, dataclasses.replace(scenario, group=number))
        for number, alike in enumerate(groups.values(), 1)
        for domain, scenario in alike
    ]


def _rank(scenario: LossScenario) -> tuple[list[int], list[tuple[int, float, float]], int]:
    """The scenario with more workloads at the worst level of harm comes first. Then the smaller loss, as likelier."""
    harmed = scenario.harmed
    counts = [-sum(loss.harm is harm for loss in harmed) for harm in Harm]
    return counts, [loss.rank for loss in harmed], scenario.nodes


def _left_down(scenarios: Sequence[LossScenario]) -> Iterator[Diagnostic]:
    places: dict[WorkloadRef, list[str]] = {}
    for scenario in scenarios:
        for loss in scenario.workloads:
            if loss.harm is Harm.DOWN:
                places.setdefault(loss.workload, []).append(str(scenario))
    for workload, names in places.items():
        yield Code.NO_REPLICA_LEFT.saying(workload, f"is left with no replica by the loss of {some(names, 3, ', or ')}")


def _cannot_drain(nodes: Sequence[Undrainable]) -> Iterator[Diagnostic]:
    if names := [node.node for node in nodes]:
        yield Code.CANNOT_DRAIN.finding(f"{counted(len(names), 'node')} cannot be drained: {some(names)}")
