"""Selectors over pods, and an index that finds the selectors which match a pod."""

from collections.abc import Hashable, Mapping
from typing import Generic, TypeVar

import msgspec

from berth.model.selectors import Requirement, all_hold

T = TypeVar("T", bound=Hashable)

_Anchor = tuple[str, str] | None


class PodSelector(msgspec.Struct, frozen=True, gc=False, cache_hash=True):
    """The pods in some namespaces (None is all of them) whose labels meet every requirement."""

    namespaces: frozenset[str] | None
    requirements: tuple[Requirement, ...] = ()
    counts_terminating: bool = True

    def matches(self, namespace: str, labels: Mapping[str, str]) -> bool:
        return (self.namespaces is None or namespace in self.namespaces) and all_hold(self.requirements, labels)

    def __and__(self, other: "PodSelector") -> "PodSelector":
        if self.namespaces is None or other.namespaces is None:
            namespaces = other.namespaces if self.namespaces is None else self.namespaces
        else:
            namespaces = self.namespaces & other.namespaces
        return PodSelector(namespaces, tuple(sorted({*self.requirements, *other.requirements})))

    def __str__(self) -> str:
        if self.namespaces is not None and not self.namespaces:
            return "nothing"
        return ",".join(map(str, self.requirements)) or "any labels"


NO_PODS = PodSelector(frozenset())


class SelectorIndex(Generic[T]):
    """Files each item under one label that its selector demands, so that a pod meets only likely matches."""

    def __init__(self) -> None:
        self._shelves: dict[str | None, dict[_Anchor, dict[T, PodSelector]]] = {}
        self._filed: dict[T, tuple[str | None, list[_Anchor]]] = {}

    def __len__(self) -> int:
        return len(self._filed)

    def add(self, item: T, selector: PodSelector) -> None:
        namespaces = selector.namespaces
        namespace = next(iter(namespaces)) if namespaces is not None and len(namespaces) == 1 else None
        shelf = self._shelves.setdefault(namespace, {})
        choices: list[list[_Anchor]] = [
            [(requirement.key, value) for value in set(requirement.values)]
            for requirement in selector.requirements
            if requirement.operator == "In" and requirement.values
        ]
        # The least crowded label tells selectors apart best.
        choices = choices or [[None]]
        anchors = min(choices, key=lambda choice: sum(len(shelf.get(anchor, ())) for anchor in choice))
        for anchor in anchors:
            shelf.setdefault(anchor, {})[item] = selector
        self._filed[item] = namespace, anchors

    def remove(self, item: T) -> None:
        namespace, anchors = self._filed.pop(item)
        shelf = self._shelves[namespace]
        for anchor in anchors:
            del shelf[anchor][item]
            if not shelf[anchor]:
                del shelf[anchor]
        if not shelf:
            del self._shelves[namespace]

    def matching(self, namespace: str, labels: Mapping[str, str]) -> list[T]:
        found = []
        for shelf in (self._shelves.get(namespace), self._shelves.get(None)):
            if shelf:
                for anchor in (None, *labels.items()):
                    if filed := shelf.get(anchor):
                        found += [item for item, selector in filed.items() if selector.matches(namespace, labels)]
        return found
