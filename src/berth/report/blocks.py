"""A report as plain blocks, which the terminal and the web page both render. No text in them is markup."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from berth.whatif.usage import NodeUsage

Tone = Literal["plain", "good", "warning", "bad", "quiet"]


@dataclass(frozen=True, slots=True)
class Line:
    text: str
    tone: Tone = "plain"
    indent: int = 0


@dataclass(frozen=True, slots=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    tones: Sequence[Tone] = ()
    """One a row, or none."""


@dataclass(frozen=True, slots=True)
class Section:
    title: str
    blocks: Sequence[Line | Table]
    tone: Tone = "plain"


@dataclass(frozen=True)
class Picture:
    """The nodes, for the web page."""

    before: Mapping[str, NodeUsage]
    after: Mapping[str, NodeUsage]
    closed: Mapping[str, str] = field(default_factory=dict)
    """By node, `drained` or `lost`."""
    pods: Sequence[tuple[str, str | None]] = ()
    """Pods to search for, each with its node."""


@dataclass(frozen=True)
class Report:
    verdict: Line
    sections: Sequence[Section]
    warnings: Sequence[str]
    picture: Picture


Document = dict[str, Any]
"""A report as JSON."""
