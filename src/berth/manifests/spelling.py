"""Finds the misspelt and misplaced fields of a manifest that would change where its pods go."""

import difflib
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any, get_args

import msgspec

from berth.model.meta import Model
from berth.model.pod import PodSpec, Resources

_CLOSED = ("affinity", "resources", "tolerations", "topologySpreadConstraints")
"""The model holds every field below these, so any other is a mistake."""
_OF_A_POD = (*_CLOSED, "nodeSelector", "priorityClassName", "initContainers", "runtimeClassName", "schedulerName")
_RESOURCE_NAMES = ("cpu", "memory", "ephemeral-storage")


def misspellings(document: dict[str, Any], spec_path: str) -> Iterator[str]:
    """Describe each suspect field. `spec_path` leads to the pod's spec, and the document has the model's types."""
    spec, at = document, ""
    for step in spec_path.split("."):
        yield from _misplaced(spec, at, _OF_A_POD, spec_path)
        spec, at = spec.get(step) or {}, f"{at}{step}."
    fields = _fields(PodSpec)
    yield from _near_misses(spec.keys() - fields.keys(), at, _OF_A_POD)
    yield from _misplaced(spec, at, ("nodeAffinity", "podAffinity", "podAntiAffinity"), f"{at}affinity")
    for name in _CLOSED:
        yield from _unknown(spec.get(name), fields[name], at + name)
    for name in ("containers", "initContainers"):
        for index, container in enumerate(spec.get(name) or ()):
            place = f"{at}{name}[{index}]."
            container = container or {}
            yield from _near_misses(container.keys() - {"resources"}, place, ("resources",))
            yield from _misplaced(container, place, ("requests", "limits"), f"{place}resources")
            yield from _misplaced(container, place, [each for each in _OF_A_POD if each != "resources"], spec_path)
            yield from _unknown(container.get("resources"), Resources, f"{place}resources")


def _unknown(value: Any, model: type[Model] | None, at: str) -> Iterator[str]:
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from _unknown(item, model, f"{at}[{index}]")
    elif isinstance(value, dict) and model:
        fields = _fields(model)
        for name, item in value.items():
            if model is Resources and name in fields:
                odd = (each for each in item or () if "/" not in each and not each.startswith("hugepages-"))
                for each in odd:
                    if each not in _RESOURCE_NAMES:
                        yield f"{at}.{name}.{each} is not a resource, and is ignored{_hint(each, _RESOURCE_NAMES)}"
            elif name in fields:
                yield from _unknown(item, fields[name], f"{at}.{name}")
            elif (model, name) != (Resources, "claims"):
                yield f"{at}.{name} is not a field, and is ignored{_hint(name, fields)}"


def _near_misses(names: Iterable[str], at: str, known: Iterable[str]) -> Iterator[str]:
    for name in sorted(names):
        if hint := _hint(name, known, closeness=0.8):
            yield f"{at}{name} is not a field, and is ignored{hint}"


def _misplaced(holder: dict[str, Any], at: str, names: Iterable[str], home: str) -> Iterator[str]:
    return (f"{at}{name} is ignored there; it belongs under {home}" for name in names if holder.get(name))


def _hint(name: str, known: Iterable[str], closeness: float = 0.6) -> str:
    choices = {each.lower(): each for each in known}
    found = difflib.get_close_matches(name[:100].lower(), choices, n=1, cutoff=closeness)
    return f" (did you mean {choices[found[0]]}?)" if found else ""


@cache
def _fields(model: type[Model]) -> dict[str, type[Model] | None]:
    """Return each field's name on the wire, and the struct that it holds, if any."""

    def inner(annotation: Any) -> type[Model] | None:
        choices = (annotation, *get_args(annotation))
        return next((each for each in choices if isinstance(each, type) and issubclass(each, Model)), None)

    return {field.encode_name: inner(field.type) for field in msgspec.structs.fields(model)}
