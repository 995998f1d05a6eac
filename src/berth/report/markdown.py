"""Writes a report as Markdown, for a pull request's comment or a job's summary.

The verdict comes first, then what fails and the findings. The rest is folded, and cut to fit in a comment.
"""

import re
from collections.abc import Iterable, Iterator, Sequence, Set
from dataclasses import dataclass, field
from itertools import groupby, islice
from typing import NamedTuple

from berth.base.text import counted, some
from berth.model.diagnostics import Diagnostic, Level
from berth.model.workloads import WorkloadRef
from berth.report.blocks import Line, Report, Section, Table, Tone
from berth.report.findings import Result
from berth.report.markdown_text import as_cell, as_html, as_markdown, one_line
from berth.whatif.locations import FailedObject
from berth.whatif.verdict import Verdict, accept_argument

MOST_BYTES = 59_000
"""GitHub refuses a comment of over 65,536 characters. This leaves room for what a job adds."""

_UNFOLDED_ROWS = 10
_MOST_SECTIONS = 50
"""Later sections are only counted, because working out a workload's fixes takes time."""
_FIRST_SHARE = 25
"""Every section gets this many lines before any gets more, so that one long table cannot push the others out."""
_ROOM_FOR_A_COUNT = 40
_ROOM_FOR_A_NOTICE = 200
_VERDICT_MARKS = {Verdict.FITS: "✅", Verdict.DOES_NOT_FIT: "❌", Verdict.UNKNOWN: "❓"}
_TONE_MARKS: dict[Tone, str] = {"bad": "❌ ", "warning": "⚠️ "}


class _Frame(NamedTuple):
    """What stands before and after the rows of one list, table or code block."""

    opening: str = ""
    closing: str = ""


class _Row(NamedTuple):
    frame: _Frame
    text: str


@dataclass
class _Part:
    """A section of the comment. Its rows are written only once there is room for them."""

    opening: str
    closing: str
    rows: Iterator[_Row]
    total: int
    kept: list[_Row] = field(default_factory=list)
    is_full: bool = False

    def keep(self, most: int, room: int) -> int:
        """Keep up to `most` more rows, and return the room that is left."""
        for row in islice(self.rows, 0 if self.is_full else most):
            needed = _size(row.text)
            if not self.kept:
                needed += _size(self.opening, self.closing) + _ROOM_FOR_A_COUNT
            if not self.kept or self.kept[-1].frame is not row.frame:
                needed += _size(*row.frame)
            if needed > room:
                self.is_full = True
                break
            self.kept.append(row)
            room -= needed
        return room

    def paragraphs(self) -> Iterator[str]:
        yield self.opening
        for _, alike in groupby(self.kept, lambda row: id(row.frame)):
            rows = list(alike)
            yield "\n".join(filter(None, (rows[0].frame.opening, *(row.text for row in rows), rows[0].frame.closing)))
        if left_out := self.total - len(self.kept):
            yield f"*{counted(left_out, 'more line')} left out.*"
        yield self.closing


def markdown(report: Report, result: Result, sources: Sequence[str]) -> str:
    """Return the report as GitHub Flavored Markdown of at most `MOST_BYTES`, which says what it leaves out."""
    verdict = f"### {_VERDICT_MARKS[result.verdict]} {as_markdown(report.verdict.text)}"
    footer = as_markdown(f"Read {some(sources, 10, '; ')}. {report.rules}")
    parts = list(_parts(report.sections[0])) if report.triaged else []
    parts += (*_failed(result, report.triaged), *_findings(result.findings))
    rest = report.sections[1:] if report.triaged else report.sections
    sections = sorted(rest, key=lambda section: (section.detail, bool(section.title), section.tone != "bad"))
    parts += (part for section in sections[:_MOST_SECTIONS] for part in _parts(section))
    parts = [part for part in (*parts, _notes(result.findings)) if part.total]
    _fill(parts, MOST_BYTES - _size(verdict, footer) - _ROOM_FOR_A_NOTICE)
    notice = _notice(parts, len(sections[_MOST_SECTIONS:]))
    paragraphs = [verdict, *(text for part in parts if part.kept for text in part.paragraphs()), notice, footer]
    return "\n\n".join(filter(None, paragraphs)) + "\n"


def _fill(parts: list[_Part], room: int) -> None:
    while growing := [part for part in parts if not part.is_full and len(part.kept) < part.total]:
        for part in growing:
            if room < _ROOM_FOR_A_COUNT:
                return
            room = part.keep(_FIRST_SHARE, room)


def _notice(parts: list[_Part], later_sections: int) -> str:
    amounts = {"line": sum(part.total - len(part.kept) for part in parts), "more section": later_sections}
    left_out = " and ".join(counted(number, noun) for noun, number in amounts.items() if number)
    return left_out and f"**Left out to fit in a comment: {left_out}.** Use `-o html` or `-o json` to see all."


def _size(*texts: str) -> int:
    return sum(len(text.encode()) + len("\n\n") for text in texts)


def _failed(result: Result, triaged: Set[WorkloadRef]) -> Iterator[_Part]:
    """Of a workload that the table of causes has, only the place of its manifest is left to say."""

    def named(one: FailedObject) -> str:
        return f"**{as_markdown(str(one.object))}**{_place(one)}"

    untold = [one for one in result.failed if one.object not in triaged]
    rows = _list(f"{named(one)}: {as_markdown(one.message)}" for one in untold)
    title = "What may fail" if result.verdict == Verdict.UNKNOWN else "What fails"
    yield from _partly_folded(f"#### {title}", rows, len(untold), "more object")
    located = [one for one in result.failed if one.object in triaged and one.file]
    yield from _partly_folded("#### Manifests", _list(map(named, located)), len(located), "more manifest")


def _findings(findings: Sequence[Diagnostic]) -> Iterator[_Part]:
    grave = [finding for level in (Level.UNKNOWN, Level.WARNING) for finding in findings if finding.level is level]
    return _partly_folded("#### Findings", _list(map(_finding, grave)), len(grave), "more finding")


def _notes(findings: Sequence[Diagnostic]) -> _Part:
    notes = [finding for finding in findings if finding.level is Level.NOTE]
    return _folded(counted(len(notes), "note"), _list(map(_finding, notes)), len(notes))


def _list(items: Iterable[str]) -> Iterator[_Row]:
    frame = _Frame()
    return (_Row(frame, f"- {item}") for item in items)


def _finding(finding: Diagnostic) -> str:
    label = "accepted" if finding.accepted else finding.level
    message = finding.message.removeprefix(f"{finding.file}:{finding.line}: ").removeprefix(f"{finding.file}: ")
    text = f"**{label}** `{finding.code}`{_place(finding)}: {as_markdown(message)}"
    if finding.level is not Level.UNKNOWN:
        return text
    supply = f"Supply: {finding.supply}. " if finding.supply and finding.supply not in message else ""
    return f"{text}\n  - {as_markdown(f'{supply}To accept it: `--accept {accept_argument(finding)}`')}"


def _place(found: Diagnostic | FailedObject) -> str:
    if not found.file:
        return ""
    place = f"`{found.file}:{found.line}`" if found.line else f"`{found.file}`"
    return f" in {as_markdown(f'`{found.template}` (rendered at {place})' if found.template else place)}"


def _partly_folded(heading: str, rows: Iterator[_Row], total: int, noun: str) -> Iterator[_Part]:
    first = list(islice(rows, _UNFOLDED_ROWS))
    yield _Part(heading, "", iter(first), len(first))
    yield _folded(counted(total - len(first), noun), rows, total - len(first))


def _folded(title: str, rows: Iterator[_Row], total: int, mark: str = "") -> _Part:
    return _Part(f"<details><summary>{mark}{as_html(title)}</summary>", "</details>", rows, total)


def _parts(section: Section) -> Iterator[_Part]:
    """A section with no title is an overview, so its first rows are not folded."""
    total = sum(len(block.rows) if isinstance(block, Table) else 1 for block in section.blocks)
    if section.title or section.detail:
        yield _folded(section.title or "More", _rows(section.blocks), total, _TONE_MARKS.get(section.tone, ""))
    else:
        # The empty comment keeps its lines from joining the list above.
        yield from _partly_folded("<!-- -->", _rows(section.blocks), total, "more line")


def _rows(blocks: Iterable[Line | Table]) -> Iterator[_Row]:
    for is_command, alike in groupby(blocks, lambda block: isinstance(block, Line) and block.command):
        if is_command:
            yield from _commands([one_line(block.text) for block in alike if isinstance(block, Line)])
            continue
        frame, deepest = _Frame(), 0
        for block in alike:
            if isinstance(block, Table):
                yield from _table(block)
                frame, deepest = _Frame(), 0
            else:
                depth = min(block.indent, deepest)
                deepest = depth + 1
                yield _Row(frame, f"{'  ' * depth}- {as_markdown(block.text) or '&nbsp;'}")


def _table(table: Table) -> Iterator[_Row]:
    columns = [position for position, name in enumerate(table.header) if name not in table.wide]

    def row(cells: Sequence[str]) -> str:
        return f"| {' | '.join(as_cell(cells[position]) for position in columns)} |"

    frame = _Frame(f"{row([name[:1].upper() + name[1:] for name in table.header])}\n|{'---|' * len(columns)}")
    return (_Row(frame, row(cells)) for cells in table.rows)


def _commands(lines: list[str]) -> Iterator[_Row]:
    """The block is indented by one space, because GitLab runs a line that starts with `/` as a quick action."""
    fence = "`" * (1 + max(map(len, re.findall("`+", " ".join(("``", *lines))))))
    frame = _Frame(f" {fence}sh", f" {fence}")
    return (_Row(frame, f" {line}") for line in lines)
