"""Renders what every what-if's result has: its verdict, its findings, and the steps that are stuck."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol

from berth.base.text import counted
from berth.controlplane.changes import Stuck
from berth.model.diagnostics import Diagnostic, Level
from berth.report.blocks import Document, Line, Report, Section, Tone, long_list
from berth.whatif.locations import FailedObject
from berth.whatif.verdict import Verdict, accept_argument

_SHOWN_PER_CODE = 3
_STUCK_IN_FULL = 3
_STUCK_SHOWN = 10
_TONES: dict[Level, Tone] = {Level.NOTE: "quiet", Level.WARNING: "warning", Level.UNKNOWN: "warning"}


class Result(Protocol):
    """The fields that the result of every what-if has."""

    @property
    def fits(self) -> bool: ...

    @property
    def verdict(self) -> Verdict: ...

    @property
    def warnings(self) -> tuple[str, ...]: ...

    @property
    def findings(self) -> tuple[Diagnostic, ...]: ...

    @property
    def failed(self) -> tuple[FailedObject, ...]: ...


def finding_lines(findings: Iterable[Diagnostic]) -> list[Line]:
    """Return a line for each finding, the gravest last. One that makes the verdict `unknown` says what to do."""
    alike: dict[tuple[Level, bool, str], list[Diagnostic]] = {}
    for finding in sorted(findings, key=lambda finding: list(Level).index(finding.level)):
        alike.setdefault((finding.level, finding.accepted, finding.code), []).append(finding)
    return [line for group in alike.values() for line in long_list(map(_lines, group), _SHOWN_PER_CODE)]


def _lines(finding: Diagnostic) -> Iterator[Line]:
    label = "accepted" if finding.accepted else finding.level
    template = f" (rendered from {finding.template})" if finding.template else ""
    yield Line(f"{label}: {finding.message}{template} [{finding.code}]", _TONES[finding.level])
    if finding.level is Level.UNKNOWN:
        supply = f"Supply: {finding.supply}. " if finding.supply and finding.supply not in finding.message else ""
        yield Line(f"{supply}To accept it: --accept {accept_argument(finding)}", "quiet", indent=1)


def last_line(result: Result, seen: Line) -> Line:
    """Return the verdict in words. `seen` is what the what-if would say if it had no findings."""
    if result.verdict == Verdict.UNKNOWN:
        doubts = sum(finding.level is Level.UNKNOWN for finding in result.findings)
        return Line(f"Cannot tell: {counted(doubts, 'finding')} could change the answer.", "warning")
    if result.verdict == Verdict.DOES_NOT_FIT and seen.tone != "bad":
        return Line(f"Failed under --strict, for {counted(len(result.warnings), 'warning')}.", "bad")
    return seen


def with_templates(report: Report, failed: Iterable[FailedObject]) -> Report:
    """Return the report with the Helm template of each object that fails, after the sections on the failures."""
    texts = dict.fromkeys(f"{one.object} is rendered from {one.template}" for one in failed if one.template)
    if not texts:
        return report
    sections = list(report.sections)
    at = max((after for after, section in enumerate(sections, 1) if section.tone == "bad"), default=len(sections))
    sections.insert(at, Section("", list(long_list(([Line(text)] for text in texts), _STUCK_SHOWN))))
    return dataclasses.replace(report, sections=sections)


def stuck_sections(stuck: Iterable[Stuck]) -> list[Section]:
    objects = list(stuck)
    if len(objects) <= _STUCK_IN_FULL:
        return [Section(f"{workload.object}: stuck", [Line(workload.message)], "bad") for workload in objects]
    lines = long_list(([Line(f"{workload.object}: {workload.message}")] for workload in objects), _STUCK_SHOWN)
    return [Section(f"{len(objects):,} objects are stuck", list(lines), "bad")]


def refused_line(stuck: Sequence[Stuck]) -> Line:
    return Line(f"The API server would refuse {counted(len(stuck), 'manifest')}.", "bad")


def result_fields(result: Result) -> Document:
    """Return the JSON keys that every what-if has."""
    findings = [
        {
            "code": finding.code,
            "level": finding.level,
            "message": finding.message,
            "file": finding.file,
            "line": finding.line,
            "template": finding.template,
            "object": finding.object and finding.object._asdict(),
            "supply": finding.supply,
            "accepted": finding.accepted,
        }
        for finding in result.findings
    ]
    failed = [{**dataclasses.asdict(one), "object": one.object._asdict()} for one in result.failed]
    return {
        "fits": result.fits,
        "verdict": result.verdict,
        "warnings": result.warnings,
        "findings": findings,
        "failed": failed,
    }


def stuck_documents(stuck: Iterable[Stuck]) -> list[Document]:
    return [{"object": workload.object._asdict(), "message": workload.message} for workload in stuck]
