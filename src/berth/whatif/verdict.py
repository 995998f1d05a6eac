"""Turns what failed, and what is in doubt, into a what-if's verdict."""

import dataclasses
from collections.abc import Iterable, Set
from dataclasses import dataclass
from difflib import get_close_matches
from enum import StrEnum

from berth.base.errors import InputError
from berth.model.diagnostics import Code, Diagnostic, Effect, Level
from berth.model.versions import Rules, VersionSource
from berth.model.workloads import WorkloadRef, kind_named
from berth.whatif.locations import FailedObject

_EFFECTS: dict[str, Effect] = {code: code.effect for code in Code}


class Verdict(StrEnum):
    FITS = "fits"
    DOES_NOT_FIT = "does-not-fit"
    UNKNOWN = "unknown"


@dataclass(frozen=True, slots=True)
class Judgement:
    verdict: Verdict
    findings: tuple[Diagnostic, ...]
    failed: tuple[FailedObject, ...] = ()

    @property
    def warnings(self) -> tuple[str, ...]:
        """The messages of the findings that are more than notes."""
        return tuple(dict.fromkeys(finding.message for finding in self.findings if finding.level is not Level.NOTE))


@dataclass(frozen=True)
class Answer:
    """The base of every what-if's result, which says what fails and whose rules it followed."""

    rules: Rules = dataclasses.field(default_factory=Rules, kw_only=True, repr=False, compare=False)
    failed: tuple[FailedObject, ...] = dataclasses.field(default=(), kw_only=True)
    """The objects that fail, each with the file and line of its manifest."""

    @property
    def kubernetes_version(self) -> str:
        """The version whose rules were followed, such as `1.36`."""
        return self.rules.features.version

    @property
    def kubernetes_version_source(self) -> VersionSource:
        return self.rules.source


class Policy:
    """Which findings a team has accepted, and whether a warning is a failure."""

    def __init__(self, accept: Iterable[str] = (), *, strict: bool = False) -> None:
        """Each item of `accept` is `CODE` or `CODE:OBJECT`."""
        self._strict = strict
        self._accepted: list[tuple[str, str]] = []
        for text in [accept] if isinstance(accept, str) else accept:
            code, _, name = text.partition(":")
            if code not in list(Code):
                close = get_close_matches(code, list(Code), 1)
                hint = f"did you mean {close[0]}?" if close else "docs/findings.md lists the codes"
                raise InputError(f"no finding has the code {code!r}; {hint}", field="--accept")
            self._accepted.append((code, name.strip()))

    def judge(self, diagnostics: Iterable[Diagnostic], failed: Set[WorkloadRef], *, needs_nodes: bool) -> Judgement:
        """`failed` are the objects that fail as far as Berth can see. `needs_nodes` is whether any pod may."""
        findings = [self._with_acceptance(finding) for finding in dict.fromkeys(diagnostics)]
        doubts = [finding for finding in findings if finding.level is Level.UNKNOWN]
        excuses = [doubt for doubt in doubts if _effect(doubt) in (Effect.DOUBTS_FAILURE, Effect.DOUBTS_EITHER)]
        excused = {excuse.object for excuse in excuses}
        surely_fails = None not in excused and not failed <= excused

        def with_level(finding: Diagnostic) -> Diagnostic:
            if finding.level is not Level.UNKNOWN:
                return finding
            effect = _effect(finding)
            if effect is Effect.DOUBTS_FAILURE:
                matters = bool(failed) and finding.object in (None, *failed)
            else:
                matters = effect is not Effect.DOUBTS_CAPACITY or needs_nodes
            if matters and not surely_fails:
                return finding
            return dataclasses.replace(finding, level=Level.WARNING if effect is Effect.SLIP else Level.NOTE)

        findings = list(map(with_level, findings))
        active = [finding for finding in findings if finding.level is not Level.NOTE]
        warned = any(finding.level is Level.WARNING or _effect(finding) is Effect.SLIP for finding in active)
        if surely_fails or (self._strict and warned):
            return Judgement(Verdict.DOES_NOT_FIT, tuple(findings))
        unsure = any(finding.level is Level.UNKNOWN for finding in active)
        return Judgement(Verdict.UNKNOWN if unsure else Verdict.FITS, tuple(findings))

    def _with_acceptance(self, finding: Diagnostic) -> Diagnostic:
        if any(code == finding.code and (not name or _names(name, finding)) for code, name in self._accepted):
            return dataclasses.replace(finding, level=Level.NOTE, accepted=True)
        return finding


def accept_argument(finding: Diagnostic) -> str:
    """Return the value of `--accept` that accepts just this finding."""
    name = finding.object
    return f"{finding.code}:{name.kind}/{name.key}" if name else finding.code


def _effect(finding: Diagnostic) -> Effect:
    return _EFFECTS[finding.code]


def _names(text: str, finding: Diagnostic) -> bool:
    """Whether `NAME`, `NAMESPACE/NAME`, either after `KIND/` or `KIND `, or a file's name means the finding's place."""
    name = finding.object
    if name is None or text in (finding.file, name.name, name.key):
        return text == finding.file or name is not None
    kind, _, rest = text.replace(" ", "/", 1).partition("/")
    return (kind_named(kind) or kind).lower() == name.kind.lower() and rest in (name.name, name.key)
