"""Runs one case on the real cluster and in Berth, and compares how the two end."""

import asyncio
import enum
import json
import traceback
from dataclasses import dataclass, field

import berth
from berth.model.labels import HOSTNAME
from berth.model.pod import Pod, is_ready
from berth.whatif.outage import Outage
from berth.whatif.plan import carried_out
from tests.changes.activity import holds, is_active
from tests.changes.change import HELM, Observation, as_list
from tests.changes.judge import (
    drain_stopped_at_a_lost_node,
    lost_node_evicted_a_new_pod,
    overshot_a_quota,
    ready_pods,
    victim_was_a_tie,
    why_stuck,
)
from tests.changes.run import Run

_CASE_SECONDS = 800
"""Some real clusters never settle, as when a ReplicaSet's pods name a node that evicts them."""
_SEEDS = 40
"""Berth's pods must equal the real ones with at least one of this many seeds, since real ties are broken at random."""
_NOT_COMPARED = victim_was_a_tie, lost_node_evicted_a_new_pod, drain_stopped_at_a_lost_node, overshot_a_quota
"""After any of these, only the verdict is compared, and not the pods."""


class Result(enum.StrEnum):
    AGREES = "agrees"
    UNKNOWN = "unknown"
    FALSE_PASS = "false pass"
    FALSE_FAILURE = "false failure"
    OTHER_PODS = "same verdict, other pods"
    ERROR = "error"

    @property
    def is_mismatch(self):
        return self not in (Result.AGREES, Result.UNKNOWN)


@dataclass
class Comparison:
    result: Result
    really_stuck: bool = False
    details: list = field(default_factory=list)


async def compare(cluster, change, folder):
    """Carry a case out, and compare. `folder` gets all that is needed to ask Berth again."""
    folder.mkdir(parents=True)
    (folder / "case.json").write_text(change.json())
    run = Run(cluster, change, folder)
    try:
        async with asyncio.timeout(_CASE_SECONDS):
            await _observe(run, folder)
    except Exception:
        return Comparison(Result.ERROR, details=[traceback.format_exc()])
    finally:
        await cluster.remove(run.name)
    return ask_berth(folder)


async def _observe(run, folder):
    await run.set_up()
    before, change = run.dump(), run.change
    if not (change.dry_run and await run.save_dry_run(folder / "manifests.yaml")):
        # `helm template` starts each document with this comment, by which Berth knows which tool applies it.
        start = "---\n# Source: chart/templates/all.yaml\n" if change.tool == HELM else "---\n"
        if change.manifests:
            (folder / "manifests.yaml").write_text(
                "".join(f"{start}{json.dumps(manifest)}\n" for manifest in change.manifests)
            )
    if change.delete:
        (folder / "delete.yaml").write_text(as_list(change.delete))
    await run.carry_out()
    Observation(run.name, change, before, run.dump(), run.errors, list(run.activity.disrupted.values())).save(folder)


def ask_berth(folder):
    """Compare Berth's answer with what a case's folder says really happened. This needs no control plane."""
    real = Observation.read(folder)
    problems = why_stuck(real)
    details = [f"themes: {', '.join(real.change.themes)}; {real.change.tool}"]
    details += [f"really: {problem}" for problem in problems or ["it finishes"]]
    try:
        result, more = _compare_with_berth(folder, real, bool(problems))
    except Exception:
        result, more = Result.ERROR, [traceback.format_exc()]
    return Comparison(result, bool(problems), details + more)


def _compare_with_berth(folder, real, really_stuck):
    files = [path for path in (folder / "cluster.json", folder / "manifests.yaml") if path.exists()]
    options = {"delete": [folder / "delete.yaml"]} if real.change.delete else {}
    simulation = berth.load(*files, namespace=real.namespace, offline=True, **options)
    drain = real.change.drain if len(real.change.drain) < 2 else [f"{HOSTNAME} in ({','.join(real.change.drain)})"]
    plan = berth.plan(simulation, drain=drain, lose=[f"{HOSTNAME}={name}" for name in real.change.lose])
    details = [f"Berth: {plan.verdict}", *(f"Berth: {stuck.object}: {stuck.message}" for stuck in plan.stuck)]
    if plan.verdict == "unknown":
        doubts = [f"Berth: {doubt.code}: {doubt.message}" for doubt in plan.findings if doubt.level == "unknown"]
        return Result.UNKNOWN, details + doubts
    if plan.fits == really_stuck:
        return Result.FALSE_PASS if plan.fits else Result.FALSE_FAILURE, details
    if any(error.startswith("helm upgrade failed") for error in real.errors):
        return (
            Result.AGREES,
            details,
        )  # Helm stops at a refused object. Berth goes on, to report all that is wrong.
    if any(has_happened(real) for has_happened in _NOT_COMPARED):
        return Result.AGREES, details
    running = (pod for pod in real.after if pod["kind"] == "Pod" and is_active(pod) and holds(pod, "Ready"))
    really_ready, seen = ready_pods((pod["metadata"]["labels"] for pod in running), real.before), []
    drained, lost = ({name: simulation.engine.node(name) for name in names} for names in (plan.drained, plan.lost))
    for seed in range(_SEEDS):
        with carried_out(simulation, drained, lost, Outage.of((), (), ()), seed) as run:
            store = run.cluster.plane.store
        pods = (pod for pod in store.all(Pod) if is_ready(pod) and not (pod.terminating or pod.finished))
        seen.append(ready_pods((pod.metadata.labels for pod in pods), real.before))
        if seen[-1] == really_ready:
            return Result.AGREES, details
    return Result.OTHER_PODS, [*details, f"really Ready: {dict(really_ready)}", f"Berth's Ready: {dict(seen[0])}"]
