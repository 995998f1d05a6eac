"""Reads every YAML or JSON file that a user gives to Berth, with kubectl's rules for scalars and with size limits.

As in kubectl, text is tried as JSON first and then as YAML. Every fault is an InputError that names the file, and the
line if there is one.
"""

import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from io import BytesIO
from pathlib import Path
from typing import IO, Any

import msgspec

from berth.base.errors import InputError, accessing
from berth.formats.helm_sources import TemplateStart
from berth.formats.json_stream import BatchHandler, json_pieces
from berth.formats.text import (
    CHUNK_BYTES,
    MAX_FILE_BYTES,
    MAX_OBJECT_BYTES,
    TOO_DEEP,
    TOO_LARGE,
    Piece,
    Readable,
    Text,
    is_too_deep,
)

_JSON_START = re.compile(rb'\s*(?:\[\s*)?\{\s*"')


def read_document(path: str | os.PathLike[str]) -> Any:
    """Return a file's one document as plain data, or None if it is empty. `model.codec.convert` gives it types."""
    with opened(path) as stream:
        return _only(_documents(stream, str(path)), str(path))


def parse_document(data: bytes | str, name: str) -> Any:
    """Like `read_document`, for text that is already in memory. Errors use `name` as the file's name."""
    return _only(parse_documents(data, name), name)


def parse_documents(data: bytes | str, name: str) -> list[Any]:
    """Return every document that is not empty."""
    return _documents(BytesIO(data.encode(errors="replace") if isinstance(data, str) else data), name)


def parse_first_document(data: bytes | str, name: str) -> Any:
    """Return the first document, or None, as client-go reads a kubeconfig. The last of a repeated key counts."""
    from berth.formats.yaml_values import YamlReader

    text = Text(BytesIO(data.encode(errors="replace") if isinstance(data, str) else data), name)
    if text.look_ahead(MAX_OBJECT_BYTES):
        raise InputError(TOO_LARGE, file=name)
    with suppress(ValueError, msgspec.DecodeError, RecursionError):
        return _json_document(text.data)
    return next((value.data for value in YamlReader(name, lambda repeat: None).values(text.read)), None)


def read_pieces(
    stream: Readable,
    name: str,
    warn: Callable[[InputError], None],
    take_batch: BatchHandler | None = None,
    on_message: Callable[[str], None] | None = None,
    templates: list[TemplateStart] | None = None,
) -> Iterator[Piece]:
    """Yield the documents and list items of a file of any size, each as JSON.

    A large file that starts as JSON is read only as JSON, because a stream cannot be read twice. `warn` is called for
    a repeated key, and `on_message` for each of kubectl's own lines. Helm's comments are added to `templates`.
    """
    text = Text(stream, name, on_message)
    large = text.look_ahead(CHUNK_BYTES)
    if not _JSON_START.match(text.data):
        if templates is not None:
            text.note_templates(templates)
        return _yaml_pieces(text, warn)
    if large:
        return json_pieces(text, take_batch)
    data = text.data
    try:
        return iter(list(json_pieces(text)))
    except InputError as error:
        # kubectl then tries YAML, which allows comments, trailing commas and `---`.
        try:
            return iter(list(_yaml_pieces(Text(BytesIO(data), name), warn)))
        except InputError:
            raise error from None


@contextmanager
def opened(path: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """Open a file. An operating system error in opening or reading it becomes an InputError."""
    with accessing(path), Path(path).open("rb") as stream:
        if os.fstat(stream.fileno()).st_size > MAX_FILE_BYTES:
            raise InputError(f"larger than the limit of {MAX_FILE_BYTES // 2**30} GiB", file=str(path))
        yield stream


def _yaml_pieces(text: Text, warn: Callable[[InputError], None]) -> Iterator[Piece]:
    from berth.formats.yaml_stream import yaml_pieces

    return yaml_pieces(text, warn)


def _documents(stream: IO[bytes], name: str) -> list[Any]:
    from berth.formats.yaml_values import YamlReader

    def refuse(repeat: InputError) -> None:
        raise repeat

    text = Text(stream, name)
    if text.look_ahead(MAX_OBJECT_BYTES):
        raise InputError(TOO_LARGE, file=name)
    with suppress(ValueError, msgspec.DecodeError, RecursionError):
        document = _json_document(text.data)
        return [] if document is None else [document]
    return [value.data for value in YamlReader(name, refuse).values(text.read)]


def _json_document(data: bytes) -> Any:
    """Parse one JSON value. Raise for anything else, and leave it to the YAML reader to read it or name the line."""
    from berth.formats.yaml_values import plain_scalar

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        fields = dict(pairs)
        if len(fields) < len(pairs):
            raise ValueError("a key is given twice")
        return fields

    # msgspec refuses NaN and half of a surrogate pair, which `json` accepts. Only `json` shows a repeated key.
    msgspec.json.decode(data)
    document = json.loads(data, object_pairs_hook=without_repeats, parse_int=plain_scalar, parse_float=plain_scalar)
    if is_too_deep(document):
        raise ValueError(TOO_DEEP)
    return document


def _only(documents: list[Any], name: str) -> Any:
    if len(documents) > 1:
        raise InputError(f"holds {len(documents)} documents, and must hold one", file=name)
    return documents[0] if documents else None
