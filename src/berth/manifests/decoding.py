"""Decodes one object's JSON, with errors that name the file, the object and the field."""

import re
from collections.abc import Iterator
from typing import Any, TypeVar, cast

import msgspec

from berth.base.errors import InputError, located
from berth.formats.text import TOO_DEEP, is_too_deep
from berth.model.codec import decode, encode
from berth.model.device_quantities import check_quantities
from berth.model.devices import DEVICE_KINDS
from berth.model.meta import Model, Object

T = TypeVar("T")


class _WithMetadata(Model, frozen=True):
    metadata: dict[str, Any] = {}


def plain(data: bytes, file: str) -> Any:
    """Decode an object as plain data, and refuse it if it is nested too deeply."""
    try:
        document = decode(data, dict)
    except InputError as error:
        raise error.within(file=file) from None
    except RecursionError:
        raise InputError(TOO_DEEP, file=file) from None
    if is_too_deep(document):
        raise InputError(TOO_DEEP, file=file)
    return document


def typed(data: bytes, model: type[T], file: str) -> T:
    """Decode an object as the struct `model`."""
    try:
        obj = decode(data, model)
    except RecursionError:
        raise InputError(TOO_DEEP, file=file) from None
    except InputError as error:
        document = plain(data, file)
        if "got `float`" in error.problem:  # kubectl sends 2.0 as 2.
            whole = encode(msgspec.json.Decoder(float_hook=_whole_if_possible).decode(encode(document)))
            if whole != data:
                return typed(whole, model, file)
        field = next(_faulty_keys(document, error.field), error.field)
        hint = " (put it in quotes)" if re.match(r"expected `str`, got `(bool|int|float)`", error.problem) else ""
        subject = f"{model.__name__} {key_in(data)}".strip()
        raise InputError(error.problem + hint, file=file, subject=subject, field=field) from None
    if model in DEVICE_KINDS:
        with located(file=file):
            check_quantities(cast(Object, obj))
    return obj


def _faulty_keys(value: Any, field: str) -> Iterator[str]:
    """Yield the paths of a map's likely bad entries. msgspec reports only `labels[...]`, without the key."""
    if not field.endswith("[...]"):
        return
    path = field.removesuffix("[...]")
    try:
        for name, index in re.findall(r"([A-Za-z]+)|\[(\d+)\]", path):
            value = value[name] if name else [item for item in value if item is not None][int(index)]
    except (LookupError, TypeError):
        return
    odd = [key for key, item in value.items() if not isinstance(item, str | None)]
    yield from (f"{path}.{key}" for key in sorted(odd, key=lambda key: type(value[key]) in (int, float)))


def metadata_in(data: bytes) -> dict[str, Any]:
    """Return an object's metadata as plain data, or an empty dict if it cannot be decoded."""
    try:
        return decode(data, _WithMetadata).metadata
    except (InputError, RecursionError):
        return {}


def key_in(data: bytes) -> str:
    """Return an object's `namespace/name` for an error message, as far as it can be decoded."""
    meta = metadata_in(data)
    return "/".join(str(part) for part in (meta.get("namespace"), meta.get("name") or meta.get("generateName")) if part)


def _whole_if_possible(text: str) -> int | float:
    number = float(text)
    return int(number) if number.is_integer() and abs(number) < 2**63 else number
