"""The parts of a report, which both the terminal and the web page render. Their text is never treated as markup."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

Tone = Literal["plain", "good", "warning", "bad", "quiet"]


@dataclass(frozen=True, slots=True)
class Line:
    """One line of text."""

    text: str
    tone: Tone = "plain"
    indent: int = 0


@dataclass(frozen=True, slots=True)
class Table:
    """Rows of text under a header."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    tones: Sequence[Tone] = ()
    """The tone of each row. If this is empty, all rows are plain."""


@dataclass(frozen=True, slots=True)
class Section:
    """Lines and tables under a title, which may be empty."""

    title: str
    blocks: Sequence[Line | Table]
    tone: Tone = "plain"


@dataclass(frozen=True)
class Report:
    """A whole report. `verdict` is its one-line conclusion."""

    verdict: Line
    sections: Sequence[Section]
    findings: Sequence[Line]
    rules: str = ""
    """A sentence that says which Kubernetes version's rules the answer followed."""


Document = dict[str, Any]
"""A report as JSON."""
