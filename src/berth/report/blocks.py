"""The parts of a report, which every format for people renders. Their text is never treated as markup.

A report holds everything. Blocks say which parts are detail: a terminal counts those and prints them only with
--show-all, while other formats may fold them.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, TypeVar, overload

from berth.model.workloads import WorkloadRef

T = TypeVar("T")
Tone = Literal["plain", "good", "warning", "bad", "quiet"]


@dataclass(frozen=True, slots=True)
class Line:
    """One line of text."""

    text: str
    tone: Tone = "plain"
    indent: int = 0
    detail: bool = False
    """Whether this is the rest of a long list. Indented lines belong to the line above them."""
    command: bool = False
    """Whether it is meant to be copied into a shell, and so is never wrapped."""


@dataclass(frozen=True, slots=True)
class Table:
    """Rows of text under a header."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    tones: Sequence[Tone] = ()
    """The tone of each row. If this is empty, all rows are plain."""
    most: int | None = None
    """The rows after this many are detail, so the rows that matter most come first."""
    noun: str = "row"
    """What a row is, for a line such as `12 more workloads`."""
    wide: Sequence[str] = ()
    """The columns that a terminal prints only with -o wide."""


@dataclass(frozen=True, slots=True)
class Section:
    """Lines and tables under a title, which may be empty."""

    title: str
    blocks: Sequence[Line | Table]
    tone: Tone = "plain"
    detail: bool = False
    """Whether the whole section is detail."""


@dataclass(frozen=True)
class Report:
    """A whole report. `verdict` is its one-line conclusion."""

    verdict: Line
    sections: Sequence[Section]
    findings: Sequence[Line]
    rules: str = ""
    """A sentence that says which Kubernetes version's rules the answer followed."""
    triaged: Set[WorkloadRef] = frozenset()
    """The workloads whose failure is given by the first section, which is then the table of causes."""


Document = dict[str, Any]
"""A report as JSON."""


class Lazy(Sequence[T]):
    """Blocks that are slow to work out, and are therefore made when one is first read."""

    def __init__(self, make: Callable[[], Iterable[T]]) -> None:
        self._make = make

    @cached_property
    def _items(self) -> list[T]:
        return list(self._make())

    def __len__(self) -> int:
        return len(self._items)

    @overload
    def __getitem__(self, index: int) -> T: ...

    @overload
    def __getitem__(self, index: slice) -> Sequence[T]: ...

    def __getitem__(self, index: int | slice) -> T | Sequence[T]:
        return self._items[index]


def long_list(items: Iterable[Iterable[Line]], most: int) -> Iterator[Line]:
    """Yield the lines of each item. Those of the items after the first `most` are detail."""
    for position, lines in enumerate(items):
        yield from (replace(line, detail=True) if position >= most else line for line in lines)
