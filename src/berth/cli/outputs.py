"""The output formats of the what-ifs. Each imports its renderer only when it is chosen, which keeps start-up quick."""

import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import TYPE_CHECKING

from berth.base.errors import InputError
from berth.base.text import whole_lists
from berth.cli.printing import tell, until_closed, warn

if TYPE_CHECKING:
    from berth.report.blocks import Document, Report
    from berth.report.findings import Result
    from berth.whatif.simulation import Simulation


class Output(StrEnum):
    """The output formats of a what-if."""

    table = "table"
    wide = "wide"
    json = "json"
    yaml = "yaml"
    html = "html"
    markdown = "markdown"


@dataclass(frozen=True)
class Answer:
    """A what-if's result, and how to turn it into a report for people or a document for programs."""

    simulation: "Simulation"
    result: "Result"
    make_report: Callable[[], "Report"]
    make_document: Callable[[], "Document"]

    def report(self) -> "Report":
        return replace(self.make_report(), rules=f"Rules of {self.simulation.scenario.rules}")

    def document(self) -> "Document":
        rules = self.simulation.scenario.rules
        return {
            "sources": self.simulation.scenario.sources,
            "kubernetesVersion": rules.features.version,
            "kubernetesVersionSource": rules.source,
            **self.make_document(),
        }


def print_answer(answer: Answer, output: Output, *, show_all: bool) -> None:
    """Print the answer. With a format for a file or a program, what was read and the warnings go to standard error."""
    if sys.stdout is None:
        raise InputError("is closed", file="standard output")
    if output in (Output.table, Output.wide):
        from berth.report.findings import with_templates
        from berth.report.terminal import print_report

        with whole_lists(show_all), until_closed(sys.stdout):
            sources = answer.simulation.scenario.sources
            report = with_templates(answer.report(), answer.result.failed)
            print_report(report, sources, wide=output is Output.wide, show_all=show_all)
        return
    tell(f"Read {'; '.join(answer.simulation.scenario.sources)}")
    tell(f"Rules of {answer.simulation.scenario.rules}")
    for warning in answer.result.warnings:
        warn(warning)
    with until_closed(sys.stdout):
        sys.stdout.buffer.writelines(_FORMATS[output](answer))


def _json(answer: Answer) -> Iterable[bytes]:
    from berth.report.json import json_pieces

    return json_pieces(answer.document())


def _yaml(answer: Answer) -> Iterable[bytes]:
    from berth.report.yaml import yaml_pieces

    return yaml_pieces(answer.document())


def _html(answer: Answer) -> Iterable[bytes]:
    from berth.report.findings import with_templates
    from berth.report.html import page

    report = with_templates(answer.report(), answer.result.failed)
    return [page(report, answer.simulation, answer.result).encode()]


def _markdown(answer: Answer) -> Iterable[bytes]:
    from berth.report.markdown import markdown

    return [markdown(answer.report(), answer.result, answer.simulation.scenario.sources).encode()]


_FORMATS: dict[Output, Callable[[Answer], Iterable[bytes]]] = {
    Output.json: _json,
    Output.yaml: _yaml,
    Output.html: _html,
    Output.markdown: _markdown,
}
