"""Reads a file as UTF-8 text, one chunk at a time, and defines the limits on what a file may hold."""

import codecs
import json
import re
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any, NamedTuple, Protocol

from berth.base.errors import InputError
from berth.formats.helm_sources import TemplateStart, noting_templates

MAX_FILE_BYTES = 8 * 2**30
MAX_OBJECT_BYTES = 32 * 2**20
MAX_ALIAS_BYTES = 256 * 2**20
MAX_DEPTH = 200
CHUNK_BYTES = 2**19

TOO_LARGE = f"an object is larger than the limit of {MAX_OBJECT_BYTES // 2**20} MiB"
TOO_DEEP = f"the nesting is deeper than the limit of {MAX_DEPTH} levels"

# `kubectl cluster-info dump` prints containers' logs between its lists.
_LOGS_START = b"==== START logs for container "
_LOGS_END = b"==== END logs for container "
_KUBECTL_LINE = re.compile(
    rb"^(?:Cluster info dumped to |No resources found|Warning: |Error from server \(|[EIW]\d{4} \d\d:\d\d:).*",
    re.MULTILINE,
)
"""What kubectl prints before and after its output, which `2>&1` puts in the file."""


class Readable(Protocol):
    """A stream of bytes, such as an open file or standard input."""

    def read(self, size: int, /) -> bytes: ...


class Piece(NamedTuple):
    """One document, or one item of a list, as JSON.

    The items of a list are yielded first. The document that held them follows, with an empty `items`.
    """

    line: int
    json: bytes
    within: dict[str, Any] | None = None
    """For an item, those fields of its list that came before it."""


class Text:
    """The part of a file that is in memory. The bytes of `data` before `position` have been consumed."""

    def __init__(self, stream: Readable, name: str, on_message: Callable[[str], None] | None = None) -> None:
        """With `on_message`, kubectl's own lines near the start and the end are passed to it and left out."""
        self.name = name
        self.data = b""
        self.position = 0
        self.line = 1
        self._chunks = _without_logs(_as_utf8(stream))
        if on_message:
            self._chunks = _without_messages(self._chunks, on_message)
        self._size = 0

    def note_templates(self, starts: list[TemplateStart]) -> None:
        """Add Helm's `# Source:` comments to `starts` as they are read. Call this before any text is consumed."""
        self._chunks = noting_templates(chain([self.data], self._chunks), starts)
        next(self._chunks)

    def extend(self) -> bool:
        """Read one more chunk. Return False at the end of the file."""
        if len(self.data) - self.position > MAX_OBJECT_BYTES:
            raise self.error(TOO_LARGE)
        try:
            chunk = next(self._chunks, None)
        except UnicodeError as error:
            raise InputError(f"the text is damaged: {error}", file=self.name) from None
        if chunk is None:
            return False
        self._size += len(chunk)
        if self._size > MAX_FILE_BYTES:
            raise InputError(f"larger than the limit of {MAX_FILE_BYTES // 2**30} GiB", file=self.name)
        if b"\0" in chunk:
            raise InputError("not YAML or JSON text (if it is compressed, unpack it first)", file=self.name)
        self.data, self.position = self.data[self.position :] + chunk, 0
        return True

    def look_ahead(self, size: int) -> bool:
        """Read until `size` unconsumed bytes are in memory. Return False if the file ends sooner."""
        while len(self.data) - self.position < size:
            if not self.extend():
                return False
        return True

    def take(self, end: int) -> bytes:
        """Consume and return the bytes up to the offset `end`."""
        taken = self.data[self.position : end]
        self.position += len(taken)
        self.line += taken.count(b"\n")
        return taken

    def read(self, size: int) -> bytes:
        self.look_ahead(size)
        return self.take(self.position + size)

    def error(self, problem: str, line: int | None = None) -> InputError:
        """Return an error that names the file and the line, which is the current one by default."""
        return InputError(problem, file=f"{self.name}:{line or self.line}")


def is_too_deep(data: Any) -> bool:
    """Whether plain data is nested more than `MAX_DEPTH` levels deep."""
    level = [data] if isinstance(data, dict | list) else []
    for _ in range(MAX_DEPTH):
        members = (item for parent in level for item in (parent.values() if isinstance(parent, dict) else parent))
        if not (level := [item for item in members if isinstance(item, dict | list)]):
            return False
    return True


def _as_utf8(stream: Readable) -> Iterator[bytes]:
    """Yield the stream as UTF-8, in chunks that end at the end of a line unless the line is very long.

    UTF-8 input is passed on undecoded. The parsers check it, and can name the line of a bad byte.
    """
    raw = stream.read(CHUNK_BYTES)
    encoding = json.detect_encoding(raw)
    decoder = codecs.getincrementaldecoder(encoding)()
    held = b""
    while raw:
        chunk = held + (raw if encoding.startswith("utf-8") else decoder.decode(raw).encode())
        raw = stream.read(CHUNK_BYTES)
        end = (chunk.rfind(b"\n") + 1 if raw else 0) or len(chunk)
        chunk, held = chunk[:end], chunk[end:]
        if b"\r" in chunk:
            chunk = chunk.replace(b"\r\n", b"\n")
        if b"\xef" in chunk:  # Files that were joined with `cat` have a byte order mark each.
            chunk = chunk.removeprefix(codecs.BOM_UTF8).replace(b"\n" + codecs.BOM_UTF8, b"\n")
        yield chunk
    decoder.decode(b"", final=True)


def _without_messages(chunks: Iterator[bytes], on_message: Callable[[str], None]) -> Iterator[bytes]:
    """Only the first and the last chunk are searched, because a search of a large dump would be slow."""

    def blank(line: re.Match[bytes]) -> bytes:
        on_message(line[0].decode(errors="replace"))
        return b""

    held = _KUBECTL_LINE.sub(blank, next(chunks, b""))
    is_first = True
    for chunk in chunks:
        yield held
        held, is_first = chunk, False
    if held:
        yield held if is_first else _KUBECTL_LINE.sub(blank, held)


def _without_logs(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Replace container logs with blank lines, so that the other lines keep their numbers."""
    inside = False
    for chunk in chunks:
        kept, start = [], 0
        while start < len(chunk):
            if inside:
                found = chunk.find(_LOGS_END, start)
                end = (chunk.find(b"\n", found) + 1 if found >= 0 else 0) or len(chunk)
                kept.append(b"\n" * chunk.count(b"\n", start, end))
                inside = found < 0
            else:
                found = start if chunk.startswith(_LOGS_START, start) else chunk.find(b"\n" + _LOGS_START, start)
                inside = found >= 0
                end = found if inside else len(chunk)
                kept.append(chunk[start:end])
            start = end
        yield b"".join(kept)
