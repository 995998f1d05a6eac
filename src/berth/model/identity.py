"""Whom to impersonate, as with kubectl's `--as`."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Identity:
    """Each field that is set takes the place of the kubeconfig's `as`, `as-groups` or `as-uid`."""

    user: str = ""
    groups: tuple[str, ...] = ()
    uid: str = ""

    @classmethod
    def of(cls, user: str | None, groups: str | Iterable[str] | None, uid: str | None) -> "Identity | None":
        """Return None if no flag was given."""
        listed = (groups,) if isinstance(groups, str) else tuple(groups or ())
        return cls(user or "", listed, uid or "") if user or listed or uid else None
