"""Renders a report as one web page that needs no network."""

from base64 import b64encode
from dataclasses import dataclass
from hashlib import sha256
from importlib.resources import files

from jinja2 import Environment, StrictUndefined

from berth.base.text import counted, printable
from berth.model.quantity import format_amount
from berth.report.blocks import Line, Report
from berth.report.page.picture import Picture, picture_of
from berth.whatif.simulation import Simulation
from berth.whatif.usage import SHOWN_RESOURCES, NodeUsage

_FEW_NODES = 60
"""With up to this many nodes, each is drawn large, with its name."""


@dataclass(frozen=True, slots=True)
class _Cell:
    name: str
    before: int
    """The node's utilisation, in per cent."""
    after: int
    state: str
    detail: str


@dataclass(frozen=True, slots=True)
class _Pool:
    architecture: str
    summary: str
    cells: list[_Cell]


def page(report: Report, simulation: Simulation, result: object) -> str:
    """Return the report as HTML. All text is escaped, and the Content-Security-Policy allows only the page's script."""
    picture = picture_of(simulation, result)
    assets = files("berth.report") / "page"
    style, script, layout = ((assets / f"page.{kind}").read_text("utf-8") for kind in ("css", "js", "html"))
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.tests["line"] = lambda block: isinstance(block, Line)
    environment.filters["text"] = printable
    return environment.from_string(layout).render(
        report=report,
        sources=simulation.scenario.sources,
        picture=picture,
        zones=_zones(picture),
        large=len(picture.after) <= _FEW_NODES,
        style=style,
        script=script,
        script_hash=b64encode(sha256(script.encode()).digest()).decode(),
    )


def _zones(picture: Picture) -> dict[str, list[_Pool]]:
    nodes: dict[str, dict[str, list[NodeUsage]]] = {}
    for node in picture.after.values():
        nodes.setdefault(node.zone or "no zone", {}).setdefault(node.architecture or "unlabelled", []).append(node)
    return {
        zone: [_pool(picture, architecture, members) for architecture, members in sorted(pools.items())]
        for zone, pools in sorted(nodes.items())
    }


def _pool(picture: Picture, architecture: str, nodes: list[NodeUsage]) -> _Pool:
    earlier = [picture.before[node.name] for node in nodes if node.name in picture.before]
    shares = [
        _change(name, _percent(earlier, position), _percent(nodes, position))
        for position, name in enumerate(SHOWN_RESOURCES[:2])
    ]
    cells = sorted((_cell(picture, node) for node in nodes), key=lambda cell: (-cell.after, -cell.before))
    return _Pool(architecture, " · ".join((counted(len(nodes), "node"), *shares)), cells)


def _cell(picture: Picture, node: NodeUsage) -> _Cell:
    earlier = picture.before.get(node.name)
    parts = []
    for position, name in enumerate(SHOWN_RESOURCES):
        was, now, allocatable = (
            format_amount(name, amount)
            for amount in (
                earlier.requested[position] if earlier else 0,
                node.requested[position],
                node.allocatable[position],
            )
        )
        parts.append(f"{name} {now if was == now else f'{was} → {now}'} of {allocatable}")
    before, after = (min(round(100 * usage.fullness), 100) if usage else 0 for usage in (earlier, node))
    return _Cell(
        node.name, before, after, picture.unavailable.get(node.name, "" if earlier else "new"), ", ".join(parts)
    )


def _percent(nodes: list[NodeUsage], position: int) -> int:
    allocatable = sum(node.allocatable[position] for node in nodes)
    return round(100 * sum(node.requested[position] for node in nodes) / allocatable) if allocatable else 0


def _change(name: str, before: int, after: int) -> str:
    return f"{name} {after}%" if before == after else f"{name} {before}% → {after}%"
