"""Small helpers for text that people read."""


def printable(text: str, *, multiline: bool = False) -> str:
    """Escape control characters, so that a name or message from a cluster cannot drive the terminal."""
    if text.isprintable():
        return text
    return "".join(
        char if char.isprintable() or (multiline and char == "\n") else char.encode("unicode_escape").decode()
        for char in text
    )


def counted(number: int, noun: str) -> str:
    """`1 node`, `5,000 nodes`."""
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"
