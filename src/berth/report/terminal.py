"""Prints a report as text in a terminal."""

import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, zip_longest
from shutil import get_terminal_size
from textwrap import wrap

from rich.console import Console
from rich.text import Text

from berth.base.text import counted, printable
from berth.report.blocks import Line, Report, Section, Table, Tone

_STYLES: dict[Tone, str] = {"plain": "", "good": "green", "warning": "yellow", "bad": "red", "quiet": "dim"}
_INDENT = "  "
_GAP = "  "
_NARROWEST = 40
_PROSE = 26
"""A column that is wider than this holds sentences or lists, which can be wrapped to this width."""


def print_report(report: Report, sources: Sequence[str], *, wide: bool = False, show_all: bool = False) -> None:
    """Print the report, with the verdict as its last line.

    Lines are wrapped, between words, only for a terminal or for $COLUMNS. In a pipe, each stays whole for grep.
    """
    is_sized = sys.stdout.isatty() or os.environ.get("COLUMNS", "").isdecimal()
    layout = _Layout(max(get_terminal_size().columns, _NARROWEST) if is_sized else sys.maxsize, wide, show_all)
    console = Console(soft_wrap=True, color_system=None if os.environ.get("NO_COLOR") else "auto")
    with console.capture() as captured:  # Rich would take a closed pipe as its cue to exit with 1.
        console.print(Text("\n").join(layout.report(report, sources)))
    encoding = sys.stdout.encoding or "utf-8"
    sys.stdout.write(captured.get().encode(encoding, "backslashreplace").decode(encoding))


@dataclass(frozen=True)
class _Layout:
    width: int
    wide: bool
    show_all: bool

    def report(self, report: Report, sources: Sequence[str]) -> Iterator[Text]:
        yield from self._lines(Line(text, "quiet") for text in (f"Read {'; '.join(sources)}", report.rules) if text)
        for section in report.sections:
            if self.show_all or not section.detail:
                yield from self._section(section)
        yield Text()
        yield from self._lines(report.findings)
        yield Text(printable(report.verdict.text), f"bold {_STYLES[report.verdict.tone]}")

    def _section(self, section: Section) -> Iterator[Text]:
        yield Text()
        if section.title:
            yield from self._wrapped(section.title, f"bold {_STYLES[section.tone]}")
        margin = _INDENT if section.title else ""
        for is_text, blocks in groupby(section.blocks, lambda block: isinstance(block, Line)):
            if is_text:
                yield from self._lines((block for block in blocks if isinstance(block, Line)), margin)
            else:
                yield from (text for block in blocks if isinstance(block, Table) for text in self._table(block, margin))

    def _lines(self, lines: Iterable[Line], margin: str = "") -> Iterator[Text]:
        for is_left_out, run in groupby(lines, lambda line: line.detail and not self.show_all):
            if is_left_out:
                indents = [line.indent for line in run]
                yield _more(margin + _INDENT * min(indents), f"{indents.count(min(indents)):,} more")
                continue
            for line in run:
                start = margin + _INDENT * line.indent
                if line.command:
                    yield Text(start + printable(line.text), _STYLES[line.tone])
                else:
                    yield from self._wrapped(line.text, _STYLES[line.tone], start)

    def _table(self, table: Table, margin: str) -> Iterator[Text]:
        """A table that is too wide has its sentences wrapped, or put on a line below each row. No name is cut."""
        kept = [column for column, name in enumerate(table.header) if self.wide or name not in table.wide]
        shown = table.rows if self.show_all else table.rows[: table.most]
        header = [table.header[column] for column in kept]
        rows = [[printable(row[column]) for column in kept] for row in shown]
        widths = _widths(list(zip(header, *rows, strict=True)), self.width - len(margin))
        beside = len(widths)
        below = margin + " " * (min(widths[0], 4) + len(_GAP))
        yield from (Text(margin + line, _STYLES["quiet"]) for line in _row([name.upper() for name in header], widths))
        for position, row in enumerate(rows):
            style = _STYLES[table.tones[position]] if table.tones else ""
            yield from (Text(margin + line, style) for line in _row(row, widths))
            for name, cell in zip(header[beside:], row[beside:], strict=True):
                if cell not in ("", "-"):
                    yield from self._wrapped(f"{name}: {cell}", "", below)
        if rest := len(table.rows) - len(rows):
            yield _more(margin, counted(rest, f"more {table.noun}"))

    def _wrapped(self, text: str, style: str, start: str = "") -> list[Text]:
        return [Text(line, style) for line in _wrap(printable(text), self.width, start, start + 2 * _INDENT)]


def _widths(columns: list[tuple[str, ...]], room: int) -> list[int]:
    """Return the widths of the columns that stand side by side. The others, from the right, go below each row."""
    whole = [max(map(len, column)) for column in columns]
    if sum(whole) + len(_GAP) * (len(whole) - 1) <= room:
        return whole
    least = whole[:1] + [
        max(min(width, _PROSE), *(len(word) for cell in column for word in cell.split()))
        for width, column in zip(whole[1:], columns[1:], strict=True)
    ]
    while (spare := room - sum(least) - len(_GAP) * (len(least) - 1)) < 0 and max(
        whole[1 : len(least)], default=0
    ) > _PROSE:
        least.pop()
    while spare > 0 and (tight := [column for column, width in enumerate(least) if width < whole[column]]):
        least[max(tight, key=lambda column: whole[column] / least[column] ** 2)] += 1
        spare -= 1
    return least


def _row(cells: Sequence[str], widths: Sequence[int]) -> Iterator[str]:
    for line in zip_longest(*map(_wrap, cells, widths), fillvalue=""):
        yield _GAP.join(map(str.ljust, line, widths)).rstrip()


def _wrap(text: str, width: int, first: str = "", later: str = "") -> list[str]:
    if len(first) + len(text) <= width:
        return [first + text]
    return wrap(
        text, width, initial_indent=first, subsequent_indent=later, break_long_words=False, break_on_hyphens=False
    )


def _more(margin: str, what: str) -> Text:
    return Text(f"{margin}and {what}; --show-all lists them", _STYLES["quiet"])
