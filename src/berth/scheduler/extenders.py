"""Runs a scheduling cycle with calls to the scheduler extenders between its stages.

Other pods are scheduled while an extender answers. So an answer only narrows and ranks the nodes, and the filters are
run again, on the cluster as it then is, before a node or a victim is chosen.
"""

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple

from berth.engine import Change, Cycle, Decision, Preemption
from berth.extender_api.client import Extenders, Filtered, Victims
from berth.kube.errors import NotFound
from berth.kube.resources import Json, raw, resource_of
from berth.model.codec import encode, to_document
from berth.model.extender import Extender
from berth.model.node import Node
from berth.model.pod import Pod
from berth.runtime.context import Context
from berth.runtime.live_cluster import LiveCluster

Prefer = Callable[[list[Preemption]], list[Preemption]]

_ROUNDS = 3
"""How often one attempt asks the extenders, if the cluster's changes keep making their answers useless."""
_UNASKED = "node(s) changed while an extender was answering"


class Outcome(NamedTuple):
    """The result of a cycle. Its decision is valid until the caller's next `await`."""

    decision: Decision
    missed_changes: bool
    """Whether the cluster changed after the extenders were asked, so that a failure is worth a retry."""


@dataclass(frozen=True, slots=True)
class _Answers:
    asked: Mapping[str, Node]
    """The nodes that were feasible, as they were then."""
    filtered: Filtered
    scores: Mapping[str, int]


class ExtenderCycles:
    """Runs cycles for pods that extenders manage. They get whole objects, with the fields that the engine drops."""

    def __init__(self, context: Context, live: LiveCluster, extenders: Extenders) -> None:
        self.busy: set[Extender] = set()
        """The extenders that are considering a pod. As with kube-scheduler, each is asked about one pod at a time."""
        self.changes = 0
        """How often the cluster has changed. It shows whether an answer may be out of date."""
        self._client = context.client
        self._live = live
        self._extenders = extenders
        wants_nodes = not all(extender.node_cache_capable for extender in live.engine.config.extenders)
        self._nodes = context.informer(raw(Node), transform=_with_encoded_json) if wants_nodes else None
        if live.engine.config.extenders:
            live.on_change(self._count_change)

    def needed_by(self, pod: Pod) -> frozenset[Extender]:
        """Return the extenders that have a say in the choice of a pod's node."""
        interested = self._extenders.interested_in(pod)
        return frozenset(
            extender
            for extender in interested
            if extender.filter_verb or extender.prioritize_verb or extender.preempt_verb
        )

    async def decide(self, pod: Pod, prefer: Prefer) -> Outcome:
        """Choose a node for a pod. `prefer` narrows the preemption candidates that the extenders have left."""
        pod_json = await self._pod_json(pod)
        for _ in range(_ROUNDS):
            changes = self.changes
            answers = await self._ask(pod, pod_json)
            if decision := await self._conclude(pod, pod_json, answers, prefer):
                return Outcome(decision, self.changes != changes)
        cycle, _ = self._cycle(pod, answers)
        return Outcome(cycle.choose(answers.scores) if cycle.fits else cycle.fail(preempt=False), missed_changes=True)

    async def accepted_nodes(self, pod: Pod) -> set[str]:
        """Return those of all the nodes that the extenders' filters accept for a gang's member."""
        nodes = {node.name: node for node in self._live.engine.nodes()}
        filtered = await self._extenders.filter(
            pod, await self._pod_json(pod), list(nodes), partial(self._node_json, nodes)
        )
        return set(filtered.nodes)

    def _node_json(self, asked: Mapping[str, Node], name: str) -> bytes:
        packed = self._nodes and self._nodes.get(name)
        return bytes(packed["json"]) if packed else _encoded(asked[name])  # The two watches are not in step.

    def _count_change(self, _old: object, _new: object, change: Change | None) -> None:
        self.changes += change is not None

    async def _ask(self, pod: Pod, pod_json: bytes) -> _Answers:
        engine = self._live.engine
        asked = {node.name: node for node in map(engine.node, engine.cycle(pod).feasible_nodes()) if node}
        node_json = partial(self._node_json, asked)
        filtered = await self._extenders.filter(pod, pod_json, list(asked), node_json)
        scores = await self._extenders.prioritize(pod, pod_json, filtered.nodes, node_json)
        await self._live.wait_current()
        return _Answers(asked, filtered, scores)

    def _cycle(self, pod: Pod, answers: _Answers) -> tuple[Cycle, bool]:
        """Return a cycle on the cluster as it is now, and whether the extenders saw all of its feasible nodes."""
        engine, filtered = self._live.engine, answers.filtered
        cycle = engine.cycle(pod)
        feasible = cycle.feasible_nodes()
        unasked = {name for name in feasible if not _is_same_node(answers.asked.get(name), engine.node(name))}
        dropped = set(feasible).difference(filtered.nodes, unasked)
        cycle.reject({node: why for node, why in filtered.unresolvable.items() if node in dropped}, unresolvable=True)
        cycle.reject({node: filtered.failed.get(node, "") for node in dropped} | dict.fromkeys(unasked, _UNASKED))
        return cycle, not unasked

    async def _conclude(self, pod: Pod, pod_json: bytes, answers: _Answers, prefer: Prefer) -> Decision | None:
        """Return the decision, or None if the extenders must be asked again."""
        cycle, is_complete = self._cycle(pod, answers)
        if cycle.fits or not is_complete:
            return cycle.choose(answers.scores) if cycle.fits else None
        proposed = cycle.preemption_candidates()
        if not (proposed and any(extender.preempt_verb for extender in self.needed_by(pod))):
            return cycle.fail(prefer(proposed))
        kept = await self._narrow(pod, pod_json, proposed)
        await self._live.wait_current()
        cycle, is_complete = self._cycle(pod, answers)
        if cycle.fits or not is_complete:
            return cycle.choose(answers.scores) if cycle.fits else None
        before, after = _victims_by_node(proposed), _victims_by_node(cycle.preemption_candidates())
        valid = [
            candidate
            for candidate in kept
            if before.get(candidate.node) == after.get(candidate.node) and self._still_run(candidate)
        ]
        return cycle.fail(prefer(valid)) if valid or not kept else None

    def _still_run(self, option: Preemption) -> bool:
        running = {pod.metadata.uid for pod in self._live.engine.pods_on(option.node)}
        return running.issuperset(_uids(option))

    async def _narrow(self, pod: Pod, pod_json: bytes, candidates: list[Preemption]) -> list[Preemption]:
        """Return the preemption candidates that the extenders keep, with the victims that they name."""

        @cache
        def pods_on(node: str) -> dict[str, Pod]:
            return {placed.metadata.uid: placed for placed in self._live.engine.pods_on(node)}

        # These are read before any call, so that a victim that ends meanwhile is no fault of the extender.
        known = {uid: placed for option in candidates for uid, placed in pods_on(option.node).items()}
        whole: dict[str, bytes] = {}
        if any(extender.preempt_verb and not extender.node_cache_capable for extender in self.needed_by(pod)):
            victims = [victim for candidate in candidates for victim in candidate.victims]
            documents = await asyncio.gather(*map(self._pod_json, victims))
            whole = {victim.metadata.uid: document for victim, document in zip(victims, documents, strict=True)}

        def pods_named_on(node: str) -> dict[str, Pod]:
            known.update(pods_on(node))
            return pods_on(node)

        def victim_json(uid: str) -> bytes:
            return whole.get(uid) or _encoded(known[uid])  # An earlier extender may have named a victim of its own.

        proposed = {option.node: Victims(_uids(option), option.budget_violations) for option in candidates}
        kept = await self._extenders.preempt(pod, pod_json, proposed, victim_json, pods_named_on)
        return [
            Preemption(node, tuple(map(known.__getitem__, victims.uids)), victims.pdb_violations)
            for node, victims in kept.items()
        ]

    async def _pod_json(self, pod: Pod) -> bytes:
        try:
            return await self._client.request("GET", resource_of(Pod).path(pod.key))
        except NotFound:
            return _encoded(pod)


def _is_same_node(then: Node | None, now: Node | None) -> bool:
    """Whether an answer about a node still holds. A kubelet's routine status update does not end that."""
    if then is None or now is None:
        return False
    return then is now or (then.metadata.uid, then.metadata.labels) == (now.metadata.uid, now.metadata.labels)


def _uids(option: Preemption) -> tuple[str, ...]:
    return tuple(victim.metadata.uid for victim in option.victims)


def _victims_by_node(options: list[Preemption]) -> dict[str, tuple[str, ...]]:
    return {option.node: _uids(option) for option in options}


def _with_encoded_json(node: Json) -> Json:
    """Keep a node encoded, which takes a fraction of the memory and saves encoding it for each pod."""
    metadata = node["metadata"]
    metadata.pop("managedFields", None)
    return {
        "metadata": {field: metadata[field] for field in ("name", "uid", "resourceVersion")},
        "json": encode(node),
    }


def _encoded(obj: Pod | Node) -> bytes:
    return encode(to_document(obj))
