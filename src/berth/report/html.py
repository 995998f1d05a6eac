"""Renders a what-if's answer as one web page that loads nothing."""

import gzip
from base64 import b64encode
from collections.abc import Iterable, Iterator
from dataclasses import replace
from hashlib import sha256
from importlib.resources import files
from itertools import count

import msgspec
from jinja2 import Environment, StrictUndefined

from berth.base.text import printable
from berth.report.blocks import Lazy, Line, Report, Section
from berth.report.page.data import page_data
from berth.report.page.picture import picture_of
from berth.report.reasons import not_worked_out
from berth.whatif.simulation import Simulation

_STYLES = ("theme", "layout", "tables", "charts")
_SCRIPTS = (
    *("dom", "format", "route", "model", "links", "lists", "sections", "charts"),
    *("pods", "nodes", "workloads", "overview", "search", "main"),
)
"""They are joined into one script, in this order. `main` starts it."""


def page(report: Report, simulation: Simulation, result: object) -> str:
    """Return the page. Its Content-Security-Policy allows its own script and styles, and nothing else.

    The simulation must be `for_page`, so that the result has the pods on each node.
    """
    report = replace(report, sections=list(_affordable(report.sections, simulation.most_explained)))
    picture = picture_of(simulation, result)
    data = msgspec.json.encode(page_data(report, picture, simulation))
    style = "".join(_asset(f"{name}.css") for name in _STYLES)
    script = '"use strict";\n' + "".join(_asset(f"{name}.js") for name in _SCRIPTS)
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.tests["line"] = lambda block: isinstance(block, Line)
    environment.filters |= {"text": printable, "hash": _hash}
    return environment.from_string(_asset("page.html")).render(
        command=picture.command,
        report=report,
        sources=simulation.scenario.sources,
        data=b64encode(gzip.compress(data, compresslevel=4, mtime=0)).decode(),
        style=style,
        script=script,
    )


def _affordable(sections: Iterable[Section], most: int) -> Iterator[Section]:
    """Yield the sections. Of those that are slow to work out, the ones after the first `most` only say so."""
    slow = count()
    for section in sections:
        if isinstance(section.blocks, Lazy) and next(slow) >= most:
            yield replace(section, blocks=[not_worked_out("To get them, give its name to berth explain.")])
        else:
            yield section


def _asset(name: str) -> str:
    return (files("berth.report.page") / "assets" / name).read_text("utf-8")


def _hash(text: str) -> str:
    return f"sha256-{b64encode(sha256(text.encode()).digest()).decode()}"
