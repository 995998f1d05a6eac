"""Reads the manual: its pages, their code blocks, and the commands that they show."""

import re
import textwrap
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = sorted(path.relative_to(ROOT).as_posix() for path in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")))

_BLOCK = re.compile(r"^( *)(```+)(\w*)\n(.*?)^\1\2$", re.DOTALL | re.MULTILINE)


@dataclass(frozen=True)
class Command:
    text: str
    """On one line, with no comment, and with no `&` at its end."""
    output: str = ""
    """What the page shows it printing, where `...` stands for anything."""

    def matches(self, printed):
        pattern = ".*".join(re.escape(part.strip("\n")) for part in self.output.split("..."))
        return not self.output or bool(re.fullmatch(pattern, printed.strip("\n"), re.DOTALL))


def read(page):
    return (ROOT / page).read_text()


def code_blocks(text):
    """Return each block's language and content."""
    return [(language, textwrap.dedent(body)) for _, _, language, body in _BLOCK.findall(text)]


def prose(text):
    return _BLOCK.sub("", text)


def command_blocks(text):
    """Return the commands of each `sh` and `console` block."""
    blocks = []
    for language, body in code_blocks(text):
        body = body.replace("\\\n", "")
        if language == "sh":
            blocks.append([Command(plain) for line in body.splitlines() if (plain := _plain(line))])
        elif language == "console":
            assert body.startswith("$ "), f"a console block starts with a command:\n{body}"
            entries = (entry.partition("\n") for entry in re.split(r"^\$ ", body, flags=re.MULTILINE)[1:])
            blocks.append([Command(_plain(line), output.strip("\n")) for line, _, output in entries])
    return blocks


def commands(page):
    return [command for block in command_blocks(read(page)) for command in block]


def _plain(line):
    return " ".join(re.sub(r"(^|\s)#\s.*", "", line).split()).removesuffix(" &")
