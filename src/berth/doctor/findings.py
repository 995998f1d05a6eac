"""What a check found."""

import enum
from dataclasses import dataclass


class Level(enum.StrEnum):
    OK = "ok"
    WARNING = "warning"
    FAULT = "fault"


@dataclass(frozen=True, slots=True)
class Verdict:
    level: Level
    message: str
    remedy: str = ""


@dataclass(frozen=True, slots=True)
class Finding:
    part: str
    """A part's name, or `cluster`."""
    check: str
    level: Level
    message: str
    remedy: str = ""


def ok(message: str) -> Verdict:
    return Verdict(Level.OK, message)


def warning(message: str, remedy: str) -> Verdict:
    return Verdict(Level.WARNING, message, remedy)


def fault(message: str, remedy: str) -> Verdict:
    return Verdict(Level.FAULT, message, remedy)
