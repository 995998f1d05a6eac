"""Writes text so that GitHub and GitLab show it as it is.

Both turn `@name`, `#1`, commit hashes, URLs and emoji codes into links or pictures after they have parsed the Markdown,
so a backslash does not stop them. They leave only code alone. Plain words and numbers are therefore written as they
are, and every other word as code.
"""

import html
import re
from collections.abc import Callable, Iterator
from itertools import count

from berth.base.text import counted, printable

LONGEST_TEXT = 2000
"""A longer text is cut. Parsers allow up to 80 backticks around code, and a text of this length never needs more."""

_WORD = re.compile(r"(\(?)(`[^` ][^`]*`|\w+\(\w*\)|\S+?)([),.;:]*)(?= |$)")
_PLAIN = re.compile(r"[A-Za-z]+(?:'[a-z]+|\(s\))?|[0-9]+(?:[,./][0-9]+)*(?:%|[A-Za-z]{0,2})")
_HASH_OR_HOST = re.compile(r"[0-9a-f]{7,}|www", re.IGNORECASE)
_LIST_NUMBER = re.compile(r"[0-9]+[.)]")


def as_markdown(text: str) -> str:
    """Return text for a heading or a list item."""
    return _written(text, _code_span)


def as_cell(text: str) -> str:
    """Return text for a cell of a table. Parsers disagree on a backslash before a bar, so a space parts the two."""
    return text if text == "-" else as_markdown(text.replace("\\|", "\\ |")).replace("|", r"\|")


def as_html(text: str) -> str:
    """Return text for a place where Markdown is not parsed, such as a `<summary>`."""
    return _written(text, lambda code: f"<code>{html.escape(code, quote=False)}</code>")


def one_line(text: str) -> str:
    """Return the text with its control characters escaped, and cut if it is very long."""
    text = printable(text)
    excess = len(text) - LONGEST_TEXT
    return f"{text[:LONGEST_TEXT]} ({counted(excess, 'more character')} left out)" if excess > 0 else text


def _written(text: str, as_code: Callable[[str], str]) -> str:
    return " ".join(
        f"{before}{as_code(words) if is_code else words}{after}" for before, words, after, is_code in _phrases(text)
    )


def _phrases(text: str) -> Iterator[tuple[str, str, str, bool]]:
    """Yield each word between its punctuation, and whether it is code. Neighbouring words of code are joined."""
    text, code = one_line(text).strip(), None
    for found in _WORD.finditer(text):
        before, word, after = found.groups()
        starts_a_list = found.start() == 0 and _LIST_NUMBER.match(text) and after
        is_code = bool(starts_a_list or _HASH_OR_HOST.fullmatch(word) or not _PLAIN.fullmatch(word))
        if re.fullmatch("`[^` ][^`]*`", word):  # Berth's messages mark commands like this.
            word = word[1:-1].rstrip()
        if code and is_code and not (code[2] or before):
            code = (code[0], f"{code[1]} {word}", after)
            continue
        if code:
            yield *code, True
        code = (before, word, after) if is_code else None
        if not is_code:
            yield before, word, after, False
    if code:
        yield *code, True


def _code_span(code: str) -> str:
    taken = set(map(len, re.findall("`+", code)))
    ticks = "`" * next(length for length in count(1) if length not in taken)
    return f"{ticks} {code} {ticks}" if taken else f"{ticks}{code}{ticks}"
