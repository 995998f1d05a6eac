"""Nodes as slots in columns, with caches of what depends only on them."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from hashlib import blake2b
from typing import Any, TypeVar, cast

import numpy as np

from berth.engine.arrays import CodedColumn, Floats, Ints, Mask, padded
from berth.engine.shape import LARGEST_AMOUNT, NodeRules, Shape
from berth.model.node import Node, Taint, Toleration, untolerated
from berth.model.quantity import amounts
from berth.model.selectors import NodeSelectorTerm, Requirement

T = TypeVar("T")

_CACHED_ANSWERS = 1024
_CACHED_LABELS = 256


def name_hash(text: str) -> int:
    return int.from_bytes(blake2b(text.encode(errors="replace"), digest_size=8).digest(), "little")


class NodeTable:
    """The columns are shared with plugins and caches, so only this class writes to them."""

    def __init__(self) -> None:
        self.size = 0
        """The length of every column."""
        self.slot_of: dict[str, int] = {}
        self.alive: Mask = np.zeros(0, np.bool_)
        self.unschedulable: Mask = np.zeros(0, np.bool_)
        self.zeros: Ints = np.zeros(0, np.int64)
        self.name_hashes = np.zeros(0, np.uint64)
        self.taints: CodedColumn[tuple[Taint, ...]] = CodedColumn(0)
        self.images: dict[str, dict[str, int]] = {}
        """Image name to node name to size."""
        self._nodes: list[Node | None] = []
        self._vacant: list[int] = []
        self._allocatable: dict[str, Ints] = {}
        self._requested: dict[str, Ints] = {}
        self._scored: dict[str, Ints] = {}
        self._labels: dict[str, CodedColumn[str]] = {}
        self._by_layout: dict[Hashable, Any] = {}

    def __len__(self) -> int:
        return len(self.slot_of)

    def __iter__(self) -> Iterator[Node]:
        return (node for node in self._nodes if node is not None)

    def __getitem__(self, slot: int) -> Node:
        return cast(Node, self._nodes[slot])

    def get(self, name: str) -> Node | None:
        slot = self.slot_of.get(name)
        return None if slot is None else self._nodes[slot]

    def allocatable(self, resource: str) -> Ints:
        return self._allocatable.get(resource, self.zeros)

    def requested(self, resource: str) -> Ints:
        """What the pods on each node request; for `pods`, their number."""
        return self._requested.get(resource, self.zeros)

    def scored(self, resource: str) -> Ints:
        """Like `requested`, with the defaults that scoring gives to containers without cpu or memory requests."""
        return self._scored.get(resource, self.requested(resource))

    def divisor(self, resource: str) -> tuple[Floats, Mask | None]:
        """Return the allocatable to divide by, infinite where there is none; and the nodes with some, unless all."""

        def compute() -> tuple[Floats, Mask | None]:
            offered = self.allocatable(resource) > 0
            everywhere = np.count_nonzero(offered) == len(self)
            return np.where(offered, self.allocatable(resource), np.inf), None if everywhere else offered

        return self.cached(("divisor", resource), compute)

    def label(self, key: str) -> CodedColumn[str]:
        column = self._labels.get(key)
        if column is None:
            column = CodedColumn(self.size)
            for slot in self.slot_of.values():
                column.set(slot, self[slot].metadata.labels.get(key))
            _keep(self._labels, key, column, _CACHED_LABELS)
        return column

    def has_label(self, key: str) -> Mask:
        return self.cached(("has", key), lambda: self.label(key).codes > 0)

    def named(self, names: Iterable[str]) -> Mask:
        mask = np.zeros(self.size, np.bool_)
        mask[[self.slot_of[name] for name in names if name in self.slot_of]] = True
        return mask

    def meeting(self, requirements: Iterable[Requirement]) -> Mask:
        """Return the nodes whose labels meet every requirement."""
        mask = self.alive.copy()
        for requirement in requirements:
            column = self.label(requirement.key)
            if requirement.operator in ("In", "NotIn"):
                mask &= column.among(requirement.values) == (requirement.operator == "In")
            elif requirement.operator in ("Exists", "DoesNotExist"):
                mask &= self.has_label(requirement.key) == (requirement.operator == "Exists")
            else:
                mask &= column.judge(requirement.accepts) != 0
        return mask

    def matching(self, terms: Iterable[NodeSelectorTerm], *, fields: bool = True) -> Mask:
        """Return the nodes that match any of the terms. Without `fields`, `matchFields` always hold."""
        mask = np.zeros(self.size, np.bool_)
        for term in terms:
            if term.can_match:
                matched = self.meeting(term.match_expressions)
                for field in term.match_fields if fields else ():
                    is_name = field.key == "metadata.name"
                    matched &= self.named(field.values) == (field.operator == "In") if is_name else field.accepts("")
                mask |= matched
        return mask

    def selected_by(self, rules: NodeRules) -> Mask:
        def compute() -> Mask:
            mask = self.meeting(rules.selector)
            return mask if rules.required is None else mask & self.matching(rules.required.node_selector_terms)

        return self.cached(rules, compute)

    def repelling(self, tolerations: tuple[Toleration, ...]) -> Mask | None:
        """Return the nodes with a NoSchedule or NoExecute taint that is not tolerated, or None if there is none."""

        def compute() -> Mask | None:
            mask: Mask = self.taints.judge(lambda taints: len(untolerated(taints or (), tolerations))) != 0
            return mask if mask.any() else None

        return self.cached(("repelling", tolerations), compute)

    def cached(self, key: Hashable, compute: Callable[[], T]) -> T:
        """Keep an answer until a node comes, goes, or changes its labels, taints, images or allocatable."""
        try:
            return cast(T, self._by_layout[key])
        except KeyError:
            return cast(T, _keep(self._by_layout, key, compute(), _CACHED_ANSWERS))

    def put(self, node: Node) -> int:
        """Add or update a node, and return its slot."""
        allocatable = amounts(node.status.allocatable)
        slot = self.slot_of.get(node.name)
        if slot is None:
            if not self._vacant:
                self._grow()
            slot = self.slot_of[node.name] = self._vacant.pop()
            self.name_hashes[slot] = name_hash(node.name)
        elif _layout(self[slot]) == _layout(node):
            self._nodes[slot] = node
            return slot
        self._write(slot, node, allocatable)
        return slot

    def drop(self, name: str) -> None:
        """Remove a node, whose pods have been taken off."""
        slot = self.slot_of.pop(name)
        self._write(slot, None, {})
        self._vacant.append(slot)

    def charge(self, slot: int, shape: Shape, sign: int) -> None:
        """Count a pod's requests on a node, or with a `sign` of -1 take them off."""
        for columns, footprint in ((self._requested, shape.footprint), (self._scored, shape.scored_footprint)):
            for resource, amount in footprint.items():
                column = columns.get(resource)
                if column is None:
                    column = columns[resource] = self.zeros.copy()
                column[slot] += sign * amount

    def _write(self, slot: int, node: Node | None, allocatable: dict[str, int]) -> None:
        self._index_images(self._nodes[slot], node)
        self._nodes[slot] = node
        self.alive[slot] = node is not None
        self.unschedulable[slot] = node is not None and node.spec.unschedulable
        taints = tuple(Taint(taint.key, taint.value, taint.effect) for taint in node.spec.taints) if node else ()
        self.taints.set(slot, taints or None)
        for key, label in self._labels.items():
            label.set(slot, node.metadata.labels.get(key) if node else None)
        for resource in allocatable.keys() - self._allocatable.keys():
            self._allocatable[resource] = self.zeros.copy()
        for resource, column in self._allocatable.items():
            column[slot] = min(allocatable.get(resource, 0), LARGEST_AMOUNT)
        self._by_layout.clear()

    def _index_images(self, old: Node | None, new: Node | None) -> None:
        if old:
            for name in {name for image in old.status.images for name in image.names}:
                del self.images[name][old.name]
                if not self.images[name]:
                    del self.images[name]
        if new:
            for image in new.status.images:
                for name in image.names:
                    self.images.setdefault(name, {}).setdefault(new.name, image.size_bytes)

    def _grow(self) -> None:
        # Every decision pays for vacant slots too, so grow in small steps.
        old, size = self.size, self.size + self.size // 16 + 8
        self.size = size
        self._nodes += [None] * (size - old)
        self._vacant = list(reversed(range(old, size)))
        self.alive = padded(self.alive, size)
        self.unschedulable = padded(self.unschedulable, size)
        self.zeros = padded(self.zeros, size)
        self.zeros.flags.writeable = False
        self.name_hashes = padded(self.name_hashes, size)
        for columns in (self._allocatable, self._requested, self._scored):
            columns.update({resource: padded(column, size) for resource, column in columns.items()})
        self.taints.codes = padded(self.taints.codes, size)
        for label in self._labels.values():
            label.codes = padded(label.codes, size)


def _layout(node: Node) -> object:
    return node.metadata.labels, node.spec, node.status.allocatable, node.status.images


def _keep(cache: dict[Any, T], key: Hashable, value: T, limit: int) -> T:
    if len(cache) >= limit and key not in cache:
        del cache[next(iter(cache))]
    cache[key] = value
    return value
