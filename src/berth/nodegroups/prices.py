"""Reads the file of `--prices`: what each instance type costs per hour, as a table or as YAML or JSON."""

import csv
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from io import BytesIO
from typing import Any, NamedTuple

from berth.base.errors import InputError, located
from berth.formats.documents import opened, read_pieces
from berth.formats.text import MAX_OBJECT_BYTES, TOO_LARGE, Text
from berth.model.codec import convert, decode
from berth.model.labels import INSTANCE_TYPE, VALUE
from berth.model.meta import Model
from berth.model.node import Node
from berth.nodegroups.instance_types import API_VERSION
from berth.nodegroups.requirements import CAPACITY_TYPE

KIND = "PriceList"

_CAPACITY_TYPES = ("on-demand", "spot", "reserved")
_SPOT_LABELS = {
    "eks.amazonaws.com/capacityType": "SPOT",
    "cloud.google.com/gke-spot": "true",
    "cloud.google.com/gke-preemptible": "true",
    "kubernetes.azure.com/scalesetpriority": "spot",
}
_YAML_START = re.compile(r"(?:\s*#.*\n)*\s*(?:[{\[%]|---|- |[\"']?[\w.-]+[\"']?\s*:(?:\s|$))")
_NAME_HEADER = re.compile(r"(instance|machine|node|vm|api)?(type|name|size)|instance")
_PRICE_HEADER = re.compile(r".*(price|cost|hourly).*")
_OTHER_PERIOD = re.compile(r"month|year|annual|daily|day|week|minute|second")
_AMOUNT = re.compile(r"([$€£]?)\s*((?:[0-9]{1,12}(?:[.,][0-9]*)?|[.,][0-9]+)(?:[eE][-+]?[0-9]{1,2})?)\s*([$€£]?)")
_MAY_BE_THOUSANDS = re.compile(r"[1-9][0-9]{0,2},[0-9]{3}")
_TOTAL = re.compile(r"(grand |sub[ -]?)?totals?:?|sum:?|average:?", re.IGNORECASE)
"""The first cell of a spreadsheet's summary row."""
_MOST_LINES_ABOVE_HEADER = 10


@dataclass(frozen=True, slots=True)
class Prices:
    file: str
    hourly: Mapping[tuple[str, str], float]
    """By instance type, in lower case, and capacity type. An empty capacity type stands for any."""

    def of(self, node: Node) -> float | None:
        name = instance_type(node).lower()
        return self.hourly.get((name, capacity_type(node)), self.hourly.get((name, "")))

    def lacks_spot_price(self, node: Node) -> bool:
        """Whether this is a spot node that has only the price for any capacity type."""
        name = instance_type(node).lower()
        return capacity_type(node) == "spot" and (name, "") in self.hourly and (name, "spot") not in self.hourly


def instance_type(node: Node) -> str:
    labels = node.metadata.labels
    return labels.get(INSTANCE_TYPE) or labels.get("beta.kubernetes.io/instance-type", "")


def capacity_type(node: Node) -> str:
    labels = node.metadata.labels
    is_spot = any(labels.get(key) == value for key, value in _SPOT_LABELS.items())
    return labels.get(CAPACITY_TYPE, "spot" if is_spot else "on-demand")


class _Item(Model, frozen=True, forbid_unknown_fields=True):
    name: str
    price: float | str
    capacity_type: str = ""


class _Entry(NamedTuple):
    line: int
    name: str
    price: str
    capacity_type: str = ""


def read_prices(path: str) -> Prices:
    with opened(path) as stream:
        source = Text(stream, path)
        if source.look_ahead(MAX_OBJECT_BYTES):
            raise InputError(TOO_LARGE, file=path)
    text = source.data.decode(errors="replace")
    hourly: dict[tuple[str, str], float] = {}
    currencies: set[str] = set()
    for entry in _of_documents(text, path) if _YAML_START.match(text) else _of_table(text, path):
        with located(file=f"{path}:{entry.line}"):
            if not VALUE.fullmatch(entry.name):
                raise InputError(f"{entry.name[:80]!r} is not the name of an instance type")
            with located(subject=entry.name):
                key, price = (entry.name.lower(), _capacity(entry.capacity_type)), _amount(entry.price, currencies)
                if hourly.setdefault(key, price) != price:
                    raise InputError("is listed twice, with different prices")
    if not hourly:
        raise InputError("lists no price", file=path)
    return Prices(path, hourly)


def _capacity(text: str) -> str:
    name = re.sub("^on[ _]?demand$", "on-demand", text.lower())
    if name and name not in _CAPACITY_TYPES:
        raise InputError(f"{text[:80]!r} is not one of {', '.join(_CAPACITY_TYPES)}", field="capacityType")
    return name


def _amount(text: str, currencies: set[str]) -> float:
    """`currencies` collects the signs that the file has used."""
    found = _AMOUNT.fullmatch(text)
    if found is None:
        raise InputError(f"{text[:80]!r} is not a price per hour (write it like 0.096)", field="price")
    if _MAY_BE_THOUSANDS.fullmatch(found[2]):
        either = f"{found[2].replace(',', '.')} or {found[2].replace(',', '')}"
        raise InputError(f"{text} could be {either}; write one of those", field="price")
    currencies.update(found[1], found[3])
    if len(currencies) > 1:
        raise InputError(f"the file mixes the currencies {' and '.join(sorted(currencies))}", field="price")
    return float(found[2].replace(",", "."))


def _of_documents(text: str, path: str) -> Iterator[_Entry]:
    def refuse(repeat: InputError) -> None:
        raise InputError(str(repeat).partition(";")[0])

    # A list's own fields come after its items. They are read first, since the version says how to read the items.
    for piece in sorted(read_pieces(BytesIO(text.encode()), path, refuse), key=lambda piece: piece.within is not None):
        with located(file=f"{path}:{piece.line}"):
            document = decode(piece.json, dict)
            if piece.within is not None or "name" in document:
                item = convert(document, _Item)
                yield _Entry(piece.line, item.name.strip(), str(item.price).strip(), item.capacity_type)
            elif not document.keys() & {"kind", "apiVersion", "items"}:
                yield from _of_mapping(document, text, piece.line)
            elif document.get("kind") != KIND:
                raise InputError(f"expected {KIND}", field="kind")
            elif document.get("apiVersion") != API_VERSION:
                raise InputError(f"this Berth reads only {API_VERSION}", field="apiVersion")


def _of_mapping(document: dict[str, Any], text: str, first_line: int) -> Iterator[_Entry]:
    lines: dict[str, int] = {}
    for number, line in enumerate(text.split("\n")[first_line - 1 :], first_line):
        for name in re.findall(r"([\w.-]{1,63})[\"']?\s?:", line.partition("#")[0]):
            lines.setdefault(name, number)
    for name, price in document.items():
        yield _Entry(lines.get(name, first_line), name.strip(), "" if price is None else str(price).strip())


def _of_table(text: str, path: str) -> Iterator[_Entry]:
    """With a header, the columns are found by name. Without, they are the instance type and the price."""
    rows = list(_rows(text, path))
    start = next((at for at, (_, row) in enumerate(rows[:_MOST_LINES_ABOVE_HEADER]) if _is_header(row)), None)
    width, columns = 2, [0, 1]
    if start is not None:
        with located(file=f"{path}:{rows[start][0]}"):
            width, columns = len(rows[start][1]), _columns(rows[start][1])
    for line, row in rows[0 if start is None else start + 1 :]:
        if _TOTAL.fullmatch(next(filter(None, row))):
            continue
        if len(row) > width or len(row) <= max(columns[:2]):
            expected = "an instance type and a price" if start is None else f"the header's {width} columns"
            raise InputError(f"expected {expected}, but the line has {len(row)}", file=f"{path}:{line}")
        if start is None or row != rows[start][1]:
            yield _Entry(line, *(row[column] if column < len(row) else "" for column in columns))


def _rows(text: str, path: str) -> Iterator[tuple[int, list[str]]]:
    lines = ["" if line.lstrip().startswith(("#", "sep=")) else line for line in text.splitlines()]
    filled = [line for line in lines if line.strip()]
    delimiter = max("\t;,|", key=lambda sign: sum(sign in line for line in filled))
    if not any(delimiter in line for line in filled):
        lines, delimiter = ["\t".join(line.split()) for line in lines], "\t"
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield reader.line_num, cells
    except csv.Error as error:
        raise InputError(str(error), file=f"{path}:{reader.line_num}") from None


def _words(row: list[str]) -> list[str]:
    return [re.sub("[^a-z]", "", cell.lower()) for cell in row]


def _is_header(row: list[str]) -> bool:
    return any(map(_NAME_HEADER.fullmatch, _words(row))) and any(map(_PRICE_HEADER.fullmatch, _words(row)))


def _columns(header: list[str]) -> list[int]:
    """Return the positions of the instance type, the price and, if it is there, the capacity type."""
    words, columns = _words(header), []
    for what, pattern in (("instance type", _NAME_HEADER), ("price", _PRICE_HEADER)):
        found = [at for at, word in enumerate(words) if pattern.fullmatch(word)]
        if len(found) > 1:
            raise InputError(f"either of {header[found[0]]!r} and {header[found[1]]!r} could be the {what}; keep one")
        columns += found
    if _OTHER_PERIOD.search(words[columns[1]]):
        raise InputError(f"the column {header[columns[1]]!r} must hold the price per hour")
    return columns + [at for at, word in enumerate(words) if word == "capacitytype"][:1]
