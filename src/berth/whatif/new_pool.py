"""Reads the flags of `plan --replace`, and builds the nodes that take the old ones' place."""

import dataclasses
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from msgspec.structs import replace

from berth.base.errors import InputError, located
from berth.controlplane.budgets import scaled
from berth.controlplane.controllers import unused_name
from berth.model.labels import HOSTNAME, ZONE
from berth.model.node import Node, Taint, with_taints
from berth.model.quantity import milli
from berth.simulator import NodeTemplate
from berth.simulator.pool_upgrade import Replacement
from berth.whatif.simulation import Simulation
from berth.whatif.time_limit import TimeLimit

MOST_NEW_NODES = 10_000

_KEY = r"(?P<key>(?:[a-z0-9][a-z0-9.-]{0,252}/)?[A-Za-z0-9](?:[\w.-]{0,61}[A-Za-z0-9])?)"
_VALUE = r"(?P<value>(?:[A-Za-z0-9](?:[\w.-]{0,61}[A-Za-z0-9])?)?)"
_EFFECT = "(?P<effect>NoSchedule|PreferNoSchedule|NoExecute)"
_LABEL = re.compile(rf"{_KEY}(?:={_VALUE}|(?P<remove>-))", re.ASCII)
_TAINT = re.compile(rf"{_KEY}(?:={_VALUE})?(?::{_EFFECT})?(?P<remove>-)?", re.ASCII)
_OF_ONE_SIZE = re.compile(r".*/(instance|sku)-(type|name|size|cpu|memory)")
"""A node of another size is of another instance type, so it does not have the old node's value of these labels."""
_USUAL_RESOURCES = ("cpu", "memory", "pods", "ephemeral-storage")


@dataclass(frozen=True)
class NewPool:
    """The flags that go with `--replace`, as they were written."""

    max_surge: int | str | None = None
    max_unavailable: int | str | None = None
    count: int | None = None
    shape: str | None = None
    labels: Sequence[str] = ()
    taints: Sequence[str] = ()

    @property
    def changes_nodes(self) -> bool:
        return bool(self.shape or self.labels or self.taints)

    def replacing(self, simulation: Simulation, nodes: Sequence[Node], limit: TimeLimit) -> Replacement:
        """The nodes go zone by zone. Each new one is modelled on an old one, so every zone keeps its share."""
        old = sorted(nodes, key=lambda node: (node.metadata.labels.get(ZONE, ""), node.name))
        count = len(old) if self.count is None else self.count
        if not 0 <= count <= MOST_NEW_NODES:
            raise InputError(f"must be between 0 and {MOST_NEW_NODES:,}", field="--new-count")
        surge = _number(1 if self.max_surge is None else self.max_surge, len(old), "--max-surge", round_up=True)
        unavailable = _number(self.max_unavailable or 0, len(old), "--max-unavailable", round_up=False)
        if not surge and (self.max_unavailable is None or str(self.max_unavailable).strip("0%")):
            unavailable = unavailable or 1
        if not (surge or unavailable):
            raise InputError("cannot be 0 when --max-surge is 0", field="--max-unavailable")
        templates = [self._like(simulation, node) for node in old]
        state, zones = simulation.scenario.cluster.state, _zones_in_turn(old, count)
        taken = {*state.of(Node), *(step.obj.name for phase in simulation.scenario.phases for step in phase.steps)}

        @cache
        def new(number: int) -> NodeTemplate:
            model = number * len(old) // count if number < count else zones[(number - count) % len(old)]
            name = unused_name(f"new-node-{number + 1}", lambda name: name in taken or state.pods_on(name))
            return templates[model].named(name)

        return Replacement([node.name for node in old], new, count, surge, unavailable, lambda: limit.has_passed)

    def _like(self, simulation: Simulation, old: Node) -> NodeTemplate:
        sizes = self.shape if self.shape and "=" in self.shape else None
        template = simulation.node_groups.like(old, None if sizes else self.shape or None)
        if template is None:
            problem = f"no instance type {self.shape!r} is known in the zone of {old.name}"
            raise InputError(
                f"{problem}; pass --instance-types, or sizes such as cpu=16,memory=64Gi", field="--new-shape"
            )
        node = template.node
        with located(field="--new-shape"):
            for size in sizes.split(",") if sizes else ():
                node = _resized(node, size)
        for label in self.labels:
            node = _labelled(node, label)
        for taint in self.taints:
            node = _tainted(node, taint)
        return dataclasses.replace(template, node=node)


def _zones_in_turn(nodes: Sequence[Node], count: int) -> list[int]:
    """Return the nodes' positions, zone after zone in turn. The zones with fewer of the `count` new nodes lead."""
    zones, first = [node.metadata.labels.get(ZONE) for node in nodes], dict[str | None, int]()
    new = Counter(zones[number * len(nodes) // count] for number in range(count))
    ranks = [(at - first.setdefault(zone, at), new[zone]) for at, zone in enumerate(zones)]
    return sorted(range(len(nodes)), key=ranks.__getitem__)


def _number(value: int | str, total: int, flag: str, *, round_up: bool) -> int:
    text = str(value).strip()
    if not re.fullmatch(r"[0-9]{1,9}%?", text):
        raise InputError(f"{text!r} is neither a number of nodes nor a percentage, such as 2 or 25%", field=flag)
    return min(scaled(text if "%" in text else int(text), total, round_up=round_up), total)


def _resized(node: Node, size: str) -> Node:
    """Give a node another capacity. It reserves as much for the system as before."""
    name, _, amount = (part.strip() for part in size.partition("="))
    status = node.status
    if not amount or not (name in (*_USUAL_RESOURCES, *status.allocatable) or "/" in name or "hugepages-" in name):
        raise InputError(f"{size!r} is not a resource and its amount, such as cpu=16 or memory=64Gi")
    reserved = max(milli(status.capacity.get(name, 0)) - milli(status.allocatable.get(name, 0)), 0)
    if milli(amount) < reserved:
        raise InputError(f"{size!r} is less than {node.name} reserves for the system")
    if name in ("cpu", "memory") and milli(amount) != milli(status.capacity.get(name, 0)):
        labels = {key: value for key, value in node.metadata.labels.items() if not _OF_ONE_SIZE.fullmatch(key)}
        node = replace(node, metadata=replace(node.metadata, labels=labels))
    allocatable = status.allocatable | {name: f"{milli(amount) - reserved}m" if reserved else amount}
    return replace(node, status=replace(status, capacity=status.capacity | {name: amount}, allocatable=allocatable))


def _labelled(node: Node, text: str) -> Node:
    found = _LABEL.fullmatch(text)
    if not found or found["key"] == HOSTNAME:
        raise InputError(
            f"{text!r} is not a label for a pool; write KEY=VALUE, or KEY- to remove one", field="--new-label"
        )
    labels = {key: value for key, value in node.metadata.labels.items() if key != found["key"]}
    if not found["remove"]:
        labels[found["key"]] = found["value"]
    return replace(node, metadata=replace(node.metadata, labels=labels))


def _tainted(node: Node, text: str) -> Node:
    found = _TAINT.fullmatch(text)
    if not (found and (found["effect"] or found["remove"])):
        problem = f"{text!r} is not a taint; write KEY=VALUE:NoSchedule, or KEY- to remove one"
        raise InputError(problem, field="--new-taint")
    key, effect = found["key"], found["effect"]
    others = [taint for taint in node.spec.taints if taint.key != key or effect not in (None, taint.effect)]
    return with_taints(node, others if found["remove"] else [*others, Taint(key, found["value"] or "", effect)])
