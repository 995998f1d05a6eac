"""YAML that Go reads back as the same values."""

import re
from typing import Any

import yaml

_PLAIN = re.compile(r"(?![yYnN]$)(?:[A-Za-z/]|--[a-z]).*")


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        # PyYAML would leave `y`, `1e3` and `0o7` bare, and Go would not read them as strings.
        return self.represent_scalar("tag:yaml.org,2002:str", text, style=None if _PLAIN.fullmatch(text) else "'")


_Dumper.add_representer(str, _Dumper.represent_text)


def to_yaml(document: Any) -> str:
    return yaml.dump(document, Dumper=_Dumper, sort_keys=False, width=2**20)
