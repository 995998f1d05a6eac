"""Finds the nodes that `--drain`, `--lose` and `--replace` mean."""

import re
from collections.abc import Sequence

from berth.base.errors import InputError, located
from berth.engine import Engine
from berth.model.labels import BETA_ZONE, ZONE
from berth.model.node import Node
from berth.model.selector_syntax import parse_selector

_NODE_PREFIX = re.compile(r"^(?:nodes?|no)[/ ]", re.IGNORECASE)
_ZONE_PREFIX = re.compile(r"^zone[/ ]")


def nodes_matching(engine: Engine, selectors: Sequence[str], flag: str) -> dict[str, Node]:
    found: dict[str, Node] = {}
    for selector in selectors:
        with located(field=flag):
            requirements = parse_selector(selector)
            if not requirements or not (nodes := engine.nodes(requirements)):
                raise InputError(f"no node matches the label selector {selector!r}")
        found |= {node.name: node for node in nodes}
    return dict(sorted(found.items()))


def nodes_to_drain(engine: Engine, names: Sequence[str]) -> dict[str, Node]:
    """A text is a selector if it has an operator. A bare word is always a node's name, so that a typo is an error."""
    found = {}
    for name in names:
        if node := _named(engine, name):
            found[node.name] = node
        elif set(name) & set("=!("):
            found |= nodes_matching(engine, [name], "--drain")
        else:
            raise InputError(f"there is no node {name!r}", field="--drain")
    return found


def nodes_to_lose(engine: Engine, texts: Sequence[str]) -> tuple[dict[str, Node], list[str]]:
    """Return the nodes, and the selectors of the places that are lost.

    A text is a selector. If no node has a label of that key, it can also be the name of a node or of a zone.
    """
    found, selectors = {}, []
    labels = [node.metadata.labels for node in engine.nodes()] if texts else []
    for text in texts:
        zone = _ZONE_PREFIX.sub("", text)
        if any(text in held for held in labels):
            selectors.append(text)
        elif node := _named(engine, text):
            found[node.name] = node
        else:
            keys = (key for key in (ZONE, BETA_ZONE) if zone and any(held.get(key) == zone for held in labels))
            selectors.append(next((f"{key}={zone}" for key in keys), text))
    return dict(sorted((found | nodes_matching(engine, selectors, "--lose")).items())), selectors


def _named(engine: Engine, text: str) -> Node | None:
    return engine.node(_NODE_PREFIX.sub("", text).rstrip(",:"))
