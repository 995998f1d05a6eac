"""Prints the answers, warnings and errors of commands."""

import enum
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated, TextIO

import typer

from berth.base.errors import InputError
from berth.base.text import printable


class Output(enum.StrEnum):
    """The output formats of the commands that are not what-ifs."""

    TABLE = "table"
    JSON = "json"


OutputFlag = Annotated[Output, typer.Option("--output", "-o", help="The output format.")]


def print_json(answer: object) -> None:
    """Print a value as indented JSON."""
    import msgspec

    print(msgspec.json.format(msgspec.json.encode(answer)).decode())


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Print rows in aligned columns, with control characters escaped."""
    table = [tuple(map(printable, row)) for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for row in table:
        print("   ".join(map(str.ljust, row, widths)).rstrip())


def tell(text: str) -> None:
    """Print a message on standard error, which keeps it apart from the answer."""
    with until_closed(sys.stderr):
        print(printable(text), file=sys.stderr)


def warn(text: str) -> None:
    """Print a warning on standard error."""
    tell(f"warning: {text}")


def complain(text: str) -> None:
    """Print an error on standard error."""
    with until_closed(sys.stderr):
        print(f"error: {printable(text, multiline=True)}", file=sys.stderr)


@contextmanager
def until_closed(stream: TextIO, *, status: int | None = None) -> Iterator[None]:
    """Stop writing, with no message, when the reader has gone, as `head` does. Then exit if a `status` is given."""
    try:
        yield
        stream.flush()
    except OSError as error:
        # Python flushes the stream again at exit, and a failure there would change the exit status.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        if not isinstance(error, BrokenPipeError) and stream is sys.stdout:
            raise InputError(error.strerror or "cannot be written", file="standard output") from None
        if status is not None:
            raise typer.Exit(status) from None
