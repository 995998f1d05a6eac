"""Finds what the names on a command line mean. They may be written as for kubectl, or as Berth prints them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from difflib import get_close_matches
from functools import cached_property

from berth.base.errors import InputError
from berth.base.text import some
from berth.model.workloads import WorkloadRef, kind_named
from berth.whatif.refused import shortfall_of
from berth.whatif.scope import Scope
from berth.whatif.simulation import Simulation


def find_targets(simulation: Simulation, names: Sequence[str]) -> tuple[list[WorkloadRef], Scope]:
    """Return the named pods and workloads. With no name, or only a kind, return the scope that selects them instead.

    A name is `[KIND/][NAMESPACE/]NAME`. A kind can also be a word of its own, before the names that it applies to.
    """
    words = [word for name in names for word in name.replace(",", " ").split()]
    if not words:
        if names:
            raise InputError("a name is empty")
        return [], simulation.scope
    known = _Known(simulation)
    if len(words) == 1 and (kind := known.kind(words[0])) and not known.matching("", "", words[0]):
        return [], replace(simulation.scope, kind="" if kind == "Pod" else kind)
    if simulation.scope.selector:
        raise InputError("a name cannot be given together with a selector", field="--selector")
    return list(dict.fromkeys(known.find_all(words))), Scope()


class _Known:
    """The pods and workloads that can be named."""

    def __init__(self, simulation: Simulation) -> None:
        self._simulation = simulation

    @cached_property
    def _by_name(self) -> dict[str, list[WorkloadRef]]:
        scenario, desired = self._simulation.scenario, self._simulation.desired
        pods = (*desired.pods(), *(refused.pod for refused in desired.refused))
        found: dict[str, list[WorkloadRef]] = {}
        for ref in {
            *map(WorkloadRef.of, pods),
            *map(scenario.workload_of, pods),
            *scenario.workloads,
            *scenario.applied,
        }:
            found.setdefault(ref.name, []).append(ref)
        return found

    @cached_property
    def _kinds(self) -> dict[str, str]:
        kinds = {ref.kind for refs in self._by_name.values() for ref in refs}
        return {spelling: kind for kind in kinds for spelling in (kind.lower(), f"{kind.lower()}s")}

    def kind(self, word: str) -> str | None:
        return None if "/" in word else kind_named(word) or self._kinds.get(word.lower().partition(".")[0])

    def matching(self, kind: str, namespace: str, name: str) -> list[WorkloadRef]:
        """A name alone means a pod before it means a workload."""
        named = [
            ref for ref in self._by_name.get(name, ()) if kind in ("", ref.kind) and namespace in ("", ref.namespace)
        ]
        pods = [ref for ref in named if ref.kind == "Pod" and not namespace]
        return sorted(pods or named)

    def find_all(self, words: list[str]) -> Iterator[WorkloadRef]:
        kind, after_kind = "", False
        for position, word in enumerate(words):
            # A name has no capital, so `Deployment` is a kind wherever it stands, and `deploy` only at the start.
            may_be_kind = not after_kind and position + 1 < len(words) and (position == 0 or word[0].isupper())
            if after_kind := bool(may_be_kind and self.kind(word)):
                kind = self.kind(word) or ""
            else:
                yield from self._find(word.rstrip(":"), kind)

    def _find(self, text: str, kind: str) -> list[WorkloadRef]:
        *before, name = text.split("/")
        readings = [(kind, "/".join(before))]
        if before and (written := self.kind(before[0])):
            readings.insert(len(readings) if kind else 0, (written, "/".join(before[1:])))
        for reading in readings:
            if found := self.matching(*reading, name):
                return found if reading[1] else self._choose(text, found)
        return [self._absent(text, *readings[0], name)]

    def _choose(self, text: str, found: list[WorkloadRef]) -> list[WorkloadRef]:
        """With no -n, a name that is unique is found in any namespace."""
        simulation = self._simulation
        if simulation.all_namespaces:
            return found
        home = simulation.namespace or simulation.scenario.namespace
        here = [ref for ref in found if ref.namespace == home]
        if here or (simulation.namespace is None and len(found) == 1):
            return here or found
        namespaces = list(dict.fromkeys(ref.namespace for ref in found))
        raise InputError(f"choose its namespace with -n: {some(namespaces, 10)}", subject=text)

    def _absent(self, text: str, kind: str, namespace: str, name: str) -> WorkloadRef:
        """Return the workload whose pod of this name has yet to be created, or else raise an error."""
        if kind in ("", "Pod") and (owner := self._future_owner(namespace, name)):
            return owner
        if self._simulation.engine.node(name):
            raise InputError(f"that is a node; to ask about it, run `berth plan --drain {name}`", subject=text)
        everything = [ref for refs in self._by_name.values() for ref in refs]
        if any(ref.namespace == text.partition("/")[0] for ref in everything):
            kind = ""  # As in jobs/web, the first word may be a namespace as well as a kind.
        elif not kind and namespace and all(ref.namespace != namespace for ref in everything):
            problem = "write POD, or KIND/NAME with a kind such as deploy, sts, ds or job, or NAMESPACE/NAME"
            raise InputError(problem, subject=text)
        alike = sorted({ref.name for ref in everything if kind in ("", ref.kind) and ref.name[:2] == name[:2]} - {name})
        hint = "".join(f"; did you mean {similar}?" for similar in get_close_matches(name, alike[:5000], 1))
        if elsewhere := self.matching("", "", name):
            hint = f"; did you mean {elsewhere[0]}?"
        raise InputError(f"there is no such {kind or 'Pod or workload'}{hint}", subject=text)

    def _future_owner(self, namespace: str, name: str) -> WorkloadRef | None:
        """`explain` names the pods that the API server refuses, though they do not exist."""
        simulation = self._simulation
        namespace = namespace or simulation.scope.namespace
        for ref in sorted(simulation.scenario.workloads):
            if name.startswith(f"{ref.name}-") and namespace in ("", ref.namespace):
                shortfall = shortfall_of(simulation, ref)
                if shortfall and any(refused.pod.name == name for refused in shortfall.pods):
                    return ref
        return None
