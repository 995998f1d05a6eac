"""Small helpers for text that people read."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

_LISTS_ARE_WHOLE = ContextVar("lists_are_whole", default=False)


def printable(text: str, *, multiline: bool = False) -> str:
    """Escape control characters, so that a name or message from a cluster cannot drive the terminal."""
    if text.isprintable():
        return text
    return "".join(
        char if char.isprintable() or (multiline and char == "\n") else char.encode("unicode_escape").decode()
        for char in text
    )


def counted(number: int, noun: str) -> str:
    """Return a number with its noun, such as `1 node` or `5,000 nodes`."""
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def some(names: Sequence[str], most: int = 3, separator: str = ", ") -> str:
    """List the first few names and count the rest, as in `a, b, c and 4,997 more`."""
    if _LISTS_ARE_WHOLE.get():
        return separator.join(names)
    return separator.join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


@contextmanager
def whole_lists(wanted: bool) -> Iterator[None]:
    """If `wanted`, have `some` list every name until the block ends."""
    token = _LISTS_ARE_WHOLE.set(wanted)
    try:
        yield
    finally:
        _LISTS_ARE_WHOLE.reset(token)
