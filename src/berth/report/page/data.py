"""Turns a report and its picture into the JSON that the page's scripts read. `assets/model.js` reads it."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Generic, TypeVar

from berth.base.text import printable
from berth.nodegroups.known_taints import is_not_ready
from berth.report.blocks import Document, Line, Report, Section, Table
from berth.report.page.picture import DRAIN_BLOCKED, Ending, Picture
from berth.report.page.pods import PodRow, Status
from berth.whatif.simulation import Simulation
from berth.whatif.usage import NodeUsage

_Value = TypeVar("_Value", bound=Hashable)


class _Numbering(dict[_Value, int], Generic[_Value]):
    """Gives each value a number on first use, so that the JSON holds the value once."""

    @classmethod
    def of(cls, values: Iterable[_Value]) -> "_Numbering[_Value]":
        return cls((value, number) for number, value in enumerate(dict.fromkeys(values)))

    def __missing__(self, value: _Value) -> int:
        self[value] = len(self)
        return self[value]


def page_data(report: Report, picture: Picture, simulation: Simulation) -> Document:
    """Return the page's data. Control characters in users' text are escaped, as they are in a terminal."""
    last = picture.endings[0].nodes if picture.endings else picture.before
    names = _Numbering.of((*picture.before, *last))
    pods = _pods(picture.pods, names, simulation)
    return {
        "findings": [_block(line) for line in report.findings],
        "sections": [_section(section) for section in report.sections],
        "caption": picture.caption,
        "nodes": [_node(name, picture, last) for name in names],
        "endings": [_ending(ending, picture.before, names) for ending in picture.endings],
        **pods,
    }


def _section(section: Section) -> Document:
    blocks = list(map(_block, section.blocks))
    return {"title": printable(section.title), "tone": section.tone, "isDetail": section.detail, "blocks": blocks}


def _block(block: Line | Table) -> Document:
    if isinstance(block, Line):
        return {"text": printable(block.text), "tone": block.tone, "indent": block.indent, "isCommand": block.command}
    tones = block.tones or ["plain"] * len(block.rows)
    kept = [column for column, title in enumerate(block.header) if title not in block.wide]
    header, *cells = ([printable(row[column]) for column in kept] for row in (block.header, *block.rows))
    return {"header": header, "rows": [{"cells": row, "tone": tone} for row, tone in zip(cells, tones, strict=True)]}


def _node(name: str, picture: Picture, last: Mapping[str, NodeUsage]) -> Document:
    """A node that neither state has is one that a pod would get only later, from an autoscaler."""
    before = picture.before.get(name)
    usage = before or last.get(name)
    node = usage.contents.node if usage and usage.contents else None
    state = picture.emptied.get(name)
    is_idle = bool(before and node and (node.spec.unschedulable or is_not_ready(node)))
    if not before:
        state = state or Line("new", "good")
    elif name not in last:
        state = Line("removed", "warning")
    elif node and is_idle:
        state = state or Line("not Ready" if is_not_ready(node) else "cordoned", "warning")
    labels = node.metadata.labels if node else {}
    return {
        "name": printable(name),
        "zone": printable(usage.zone) if usage else "",
        "architecture": printable(usage.architecture) if usage else "",
        "state": state and _block(state),
        "servesBefore": before is not None and not is_idle,
        "servesAfter": name in last and name not in picture.emptied and not is_idle,
        "isEmptied": name not in last or picture.emptied.get(name) not in (None, DRAIN_BLOCKED),
        "before": _resources(before),
        "remarks": [_block(line) for line in picture.remarks.get(name, ())],
        "labels": [printable(f"{key}={value}") for key, value in sorted(labels.items())],
        "taints": [printable(str(taint)) for taint in node.spec.taints] if node else [],
    }


def _ending(ending: Ending, before: Mapping[str, NodeUsage], names: Mapping[str, int]) -> Document:
    """Only the nodes that change are listed."""
    after = ((name, _resources(ending.nodes.get(name))) for name in names)
    return {
        "workload": printable(ending.workload),
        "after": {names[name]: resources for name, resources in after if resources != _resources(before.get(name))},
        "more": {names[name]: number for name, number in ending.more.items()},
    }


def _resources(usage: NodeUsage | None) -> dict[str, tuple[int, int]] | None:
    if not (usage and usage.contents):
        return None
    return {printable(name): amounts for name, amounts in usage.contents.resources.items()}


def _pods(pods: Iterable[PodRow], nodes: _Numbering[str], simulation: Simulation) -> Document:
    """Each pod is its name and then numbers, which are places in the other lists."""
    scenario, engine = simulation.scenario, simulation.engine
    workloads = _Numbering.of(map(scenario.top_owner, (*scenario.applied, *scenario.workloads)))
    notes = _Numbering[str]()
    requests = _Numbering[tuple[tuple[str, int], ...]]()
    statuses = {status: index for index, status in enumerate(Status)}
    rows = [
        (
            printable(row.name),
            workloads[row.workload],
            statuses[row.status],
            nodes[row.before] if row.before else None,
            nodes[row.after] if row.after else None,
            notes[row.note],
            requests[tuple(engine.shape(row.pod).footprint.items())] if row.pod else None,
        )
        for row in pods
    ]
    return {
        "pods": rows,
        "statuses": list(statuses),
        "workloads": [list(map(printable, workload)) for workload in workloads],
        "notes": list(map(printable, notes)),
        "requests": [{printable(name): amount for name, amount in amounts} for amounts in requests],
    }
