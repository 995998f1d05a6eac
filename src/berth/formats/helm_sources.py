"""Reads the `# Source:` comment that `helm template` puts at the top of each document."""

import re
from collections.abc import Iterator
from typing import NamedTuple

_COMMENT = b"# Source: "
_COMMENT_OR_NEXT_DOCUMENT = re.compile(rb"^(?:# Source: ([^\s:]+/(?:templates|crds)/.+)|---)", re.MULTILINE)


class TemplateStart(NamedTuple):
    """From this line on, the text was rendered from this template, or from none."""

    line: int
    template: str | None


def noting_templates(chunks: Iterator[bytes], starts: list[TemplateStart]) -> Iterator[bytes]:
    """Pass on chunks that end at the end of a line, and add to `starts` what they say of their templates."""
    line = 1
    for chunk in chunks:
        position = 0
        for found in _COMMENT_OR_NEXT_DOCUMENT.finditer(chunk) if starts or _COMMENT in chunk else ():
            line, position = line + chunk.count(b"\n", position, found.start()), found.start()
            if found[1] or starts:
                starts.append(TemplateStart(line, found[1].decode(errors="replace").rstrip() if found[1] else None))
        line += chunk.count(b"\n", position)
        yield chunk
