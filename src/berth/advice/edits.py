"""Proposes changes to a pod's spec that would make it pass the filters on one node."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import msgspec
from msgspec.structs import replace

from berth.advice.causes.labels import PLATFORM_LABELS, near_label
from berth.advice.causes.requests import Origin, request_origin
from berth.advice.safe_advice import keeps_platform, may_tolerate, selected_labels
from berth.advice.surroundings import Surroundings
from berth.engine.terms import Term, TermKind
from berth.model.affinity import REQUIRED
from berth.model.codec import convert
from berth.model.node import Node, untolerated
from berth.model.pod import Pod, PodSpec
from berth.model.quantity import amounts, format_amount
from berth.model.requests import is_scalar, pod_requests
from berth.model.selectors import Requirement

FieldPath = tuple[str | int, ...]

_MEBIBYTE = 2**20
_SKEWS_TO_TRY = 3
_VALUES_TO_TRY = 10
_SLIP_COST = 0.1
_SELECTED_TAINT_COST = 0.9


@dataclass(frozen=True, slots=True)
class Edit:
    """One change to a pod's spec, with a description for people."""

    text: str
    values: tuple[tuple[FieldPath, Any], ...]
    """Paths in the pod's spec with their new values. None removes a field, and an index past a list's end appends."""
    cost: float = 1
    """Fixes are sorted by this. Lowering a request a little costs less than dropping a rule."""
    smaller: tuple["Edit", ...] = ()
    """Smaller forms of this edit, to try first."""


def edited(pod: Pod, edits: Iterable[Edit]) -> Pod:
    """Return a copy of the pod with the edits applied."""
    spec = msgspec.json.decode(msgspec.json.encode(pod.spec))
    patch_spec(spec, [value for edit in edits for value in edit.values])
    return replace(pod, spec=convert(spec, PodSpec))


def patch_spec(spec: dict[str, Any], values: Iterable[tuple[FieldPath, Any]]) -> None:
    """Set or remove the given fields of a pod's spec, in place."""
    # Work from the last path to the first, so that removing a list item does not shift the remaining indexes.
    for path, value in sorted(values, key=lambda item: item[0], reverse=True):
        holder: Any = spec
        for step, inner in pairwise(path):
            empty: object = [] if isinstance(inner, int) else {}
            holder = holder.setdefault(step, empty) if isinstance(holder, dict) else holder[step]
        last = path[-1]
        if value is None:
            del holder[last]
        elif isinstance(last, int) and last >= len(holder):
            holder.append(value)
        else:
            holder[last] = value


def possible_edits(around: Surroundings, pod: Pod, node: Node) -> list[Edit]:
    """Return every safe edit that the pod may need to fit this node. The caller tests which ones it does need."""
    engine = around.engine
    edits = list(_lower_requests(around, pod, node))
    if keeps_platform(engine, pod, node):
        edits += _tolerate(pod, node)
        edits += _relax_node_selector(around, pod.spec, around.written_spec(pod) or pod.spec, node)
        edits += _relax_node_affinity(around, pod.spec, node)
    return [*edits, *_relax_terms(engine.shape(pod).terms), *_relax_spread(pod.spec)]


def _lower_requests(around: Surroundings, pod: Pod, node: Node) -> Iterator[Edit]:
    engine = around.engine
    for name, wanted in engine.shape(pod).requests.items():
        free = engine.free(node.name, name)
        if name in ("memory", "ephemeral-storage"):
            free -= free % _MEBIBYTE
        if name == "pods" or name.startswith("hugepages-") or not 0 < free < wanted:
            continue
        spec, values, lowered, given = pod.spec, [], [], []
        # Lower the largest request until the pod fits. Another container may then be the largest, so go on to that one.
        for path, owner, amount, origin in sorted(_requests_of(around, pod, name), key=lambda item: -item[2]):
            lower = amount - (pod_requests(spec)[name] - free)
            if 0 < lower < amount and (origin is None or origin.editable):
                text = _exact(name, lower)
                # An extended resource's request and limit must be equal.
                sides = ("requests", "limits") if is_scalar(name) else ("requests",)
                values += [((*path, side, name), text) for side in sides]
                before = format_amount(name, amount)
                if origin:
                    default = f"the {before} that it gets from {origin.text}"
                    given.append(f"set the {name} request of {owner} to {text}, in place of {default}")
                else:
                    lowered.append(f"{owner} from {before} to {text}")
                spec = edited(pod, [Edit("", tuple(values))]).spec
        if lowered:
            given.insert(0, f"lower the {name} request of {' and of '.join(lowered)}")
        if values:
            yield Edit(", and ".join(given), tuple(values), 2 * (1 - free / wanted))


def _requests_of(around: Surroundings, pod: Pod, name: str) -> Iterator[tuple[FieldPath, str, int, Origin | None]]:
    spec = pod.spec
    if spec.resources and name in spec.resources.requests:
        yield ("resources",), "the pod", amounts(spec.resources.requests)[name], None
        return
    for field, containers in (("containers", spec.containers), ("initContainers", spec.init_containers)):
        for index, container in enumerate(containers):
            if amount := amounts(container.resources.requests).get(name):
                origin = request_origin(around, pod, container, name)
                yield (field, index, "resources"), f"container {container.name}", amount, origin


def _exact(name: str, amount: int) -> str:
    if name in ("memory", "ephemeral-storage") and amount >= _MEBIBYTE:
        return f"{amount // _MEBIBYTE}Mi"
    return format_amount(name, amount) if name == "cpu" else str(amount)


def _tolerate(pod: Pod, node: Node) -> Iterator[Edit]:
    own = pod.spec.tolerations
    # Tolerating the taint of a node that the pod selects is closer to its author's intent than dropping the selector.
    usual_cost = _SELECTED_TAINT_COST if selected_labels(pod, node) else 1
    for position, taint in enumerate(untolerated(node.spec.taints, own), len(own)):
        if may_tolerate(pod, node, taint):
            match = {"operator": "Equal", "value": taint.value} if taint.value else {"operator": "Exists"}
            toleration = {"key": taint.key, **match, "effect": taint.effect}
            cost = 3 if taint.key.startswith("node-role.kubernetes.io/") else usual_cost
            yield Edit(f"tolerate the taint {taint}", ((("tolerations", position), toleration),), cost)


def _relax_node_selector(around: Surroundings, spec: PodSpec, written: PodSpec, node: Node) -> Iterator[Edit]:
    """Correct a slip, or else drop the entry. An entry that admission added is not the author's to change."""
    labels = node.metadata.labels
    for key, value in spec.node_selector.items():
        if labels.get(key) == value or key not in written.node_selector:
            continue
        removal = (("nodeSelector", key), None)
        if near := near_label(around, key, value):
            setting = (("nodeSelector", near[0]), near[1])
            values = (setting,) if near[0] == key else (removal, setting)
            yield Edit(f"change {key}={value} to {'='.join(near)} in its nodeSelector", values, _SLIP_COST)
        elif key not in PLATFORM_LABELS:
            yield Edit(f"drop {key}={value} from its nodeSelector", (removal,))


def _relax_node_affinity(around: Surroundings, spec: PodSpec, node: Node) -> Iterator[Edit]:
    labels = node.metadata.labels
    required = spec.affinity.node_affinity.required if spec.affinity and spec.affinity.node_affinity else None
    if required is None or required.matches(node.name, labels):
        return
    root: FieldPath = ("affinity", "nodeAffinity", REQUIRED)
    terms, options = required.node_selector_terms, []
    for position, term in enumerate(terms):
        unmet = {
            (*root, "nodeSelectorTerms", position, "matchExpressions", index): rule
            for index, rule in enumerate(term.match_expressions)
            if not rule.accepts(labels.get(rule.key))
        }
        if not unmet or term.match_fields:
            continue
        # An empty term matches no node, so in that case remove the whole required node affinity.
        emptied = len(unmet) == len(term.match_expressions)
        dropped = [rule for other in terms for rule in other.match_expressions] if emptied else unmet.values()
        if len(unmet) == 1 and (correction := _correct_expression(around, *next(iter(unmet.items())))):
            options.append(correction)
        elif not any(rule.key in PLATFORM_LABELS for rule in dropped):
            text = f"drop {', '.join(map(str, unmet.values()))} from its required node affinity"
            options.append(Edit(text, tuple((path, None) for path in ([root] if emptied else unmet)), len(unmet)))
    yield from sorted(options, key=lambda edit: edit.cost)[:1]


def _correct_expression(around: Surroundings, path: FieldPath, rule: Requirement) -> Edit | None:
    for index, value in enumerate(rule.values[:_VALUES_TO_TRY] if rule.operator == "In" else ()):
        if near := near_label(around, rule.key, value):
            text = f"change {rule.key}={value} to {'='.join(near)} in its required node affinity"
            return Edit(text, (((*path, "key"), near[0]), ((*path, "values", index), near[1])), _SLIP_COST)
    return None


def _relax_terms(terms: tuple[Term, ...]) -> Iterator[Edit]:
    for kind, field in ((TermKind.AFFINITY, "podAffinity"), (TermKind.ANTI_AFFINITY, "podAntiAffinity")):
        for index, term in enumerate(candidate for candidate in terms if candidate.kind is kind):
            text = f"make its {kind.value} to {term} preferred instead of required"
            yield Edit(text, ((("affinity", field, REQUIRED, index), None),))


def _relax_spread(spec: PodSpec) -> Iterator[Edit]:
    for index, rule in enumerate(spec.topology_spread_constraints):
        if rule.when_unsatisfiable == "DoNotSchedule":
            path: FieldPath = ("topologySpreadConstraints", index)
            name = f"its spread over {rule.topology_key}"
            skews = tuple(
                Edit(f"raise the maxSkew of {name} from {rule.max_skew} to {skew}", (((*path, "maxSkew"), skew),), 0.5)
                for skew in range(rule.max_skew + 1, rule.max_skew + 1 + _SKEWS_TO_TRY)
            )
            policies = tuple(
                Edit(f"set {field}: Honor on {name}", (((*path, field), "Honor"),), 0.3)
                for field in ("nodeTaintsPolicy", "nodeAffinityPolicy")
            )
            values: list[tuple[FieldPath, Any]] = [((*path, "whenUnsatisfiable"), "ScheduleAnyway")]
            if rule.min_domains is not None:  # minDomains is valid only with DoNotSchedule.
                values.append(((*path, "minDomains"), None))
            yield Edit(f"change {name} to ScheduleAnyway", tuple(values), smaller=policies + skews)
