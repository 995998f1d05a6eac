"""Writes a report as YAML with the keys and values of its JSON, piece by piece."""

from collections.abc import Iterator

import msgspec
import yaml

from berth.formats.yaml_values import plain_scalar
from berth.report.blocks import Document

_NEVER_FOLD = 2**30


class _Dumper(yaml.CSafeDumper):
    """Also quotes the strings that only kubectl reads as something else, such as a node called `n` or `1e3`."""


def _string(dumper: _Dumper, text: str) -> yaml.ScalarNode:
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, None if plain_scalar(text) == text else '"')


_Dumper.add_representer(str, _string)


def yaml_pieces(document: Document) -> Iterator[bytes]:
    """Yield the document's bytes, one item of a top-level list at a time."""
    for key, value in document.items():
        if isinstance(value, Iterator):
            items = (_dump([item]) for item in value)
            first = next(items, None)
            yield f"{key}:\n".encode() + first if first else _dump({key: []})
            yield from items
        else:
            yield _dump({key: value})


def _dump(value: object) -> bytes:
    plain = msgspec.json.decode(msgspec.json.encode(value))
    return yaml.dump(plain, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=_NEVER_FOLD).encode()
