"""Takes what may be secret out of a pod template, and leaves checksums that show whether a manifest changes it."""

import hashlib
import hmac
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec
from msgspec.structs import replace

from berth.base.errors import InputError
from berth.manifests.ownership import Fields, members
from berth.manifests.template_diff import FREE_MAPS
from berth.model import gangs
from berth.model.workloads import CronJob, Workload, template_of

FINGERPRINT = "kube-berth.io/fingerprint"
"""The annotation in which a snapshot keeps one checksum of all that it removed from an object."""
KEY_VARIABLE = "BERTH_SNAPSHOT_KEY"

_PRIVATE = frozenset({"command", "args", "options", "volumeAttributes", "repository"})


@dataclass(frozen=True, slots=True)
class Redactor:
    """With a key, a checksum is an HMAC, against which no guess can be tested.

    Without one it has 16 bits: enough to show a change, and so few that one wrong guess in 65,536 matches too.
    """

    key: bytes = field(default=b"", repr=False)

    def for_reading(self, fingerprints: Sequence[str], file: str) -> "Redactor":
        """Return the redactor that made a snapshot's fingerprints."""
        if not fingerprints or ":" not in fingerprints[0]:
            return Redactor()
        if not self.key or not fingerprints[0].startswith(self._key_id()):
            raise InputError(f"the snapshot was taken with a key; set {KEY_VARIABLE} to that key", file=file)
        return self

    def redacted(self, value: Any, field: str = "") -> Any:
        """Remove environment values, commands, arguments and volume options. Annotations and paths become checksums."""
        if isinstance(value, list):
            return [self.redacted(item, field) for item in value]
        if not isinstance(value, dict) or (field in FREE_MAPS and field != "annotations"):
            return value
        if field == "annotations":
            return {key: item if key in gangs.ANNOTATIONS else self._checksum(item) for key, item in value.items()}
        kept = {key: self.redacted(item, key) for key, item in value.items() if not _is_private(field, key)}
        return kept | {"path": self._checksum(value.get("path") or "/")} if field == "httpGet" else kept

    def redacted_like(self, value: Any, saved: Any) -> Any:
        """Redact a document so that it can be compared with the one that a snapshot `saved`.

        A snapshot holds the annotations of gangs either as they are or, if an earlier release wrote it, as checksums.
        """
        return self._with_checksums_of(saved, self.redacted(value))

    def _with_checksums_of(self, saved: Any, value: Any) -> Any:
        if not (isinstance(value, dict) and isinstance(saved, dict)):
            return value
        return {
            key: saved[key]
            if key in gangs.ANNOTATIONS and saved.get(key) == self._checksum(item)
            else self._with_checksums_of(saved.get(key), item)
            for key, item in value.items()
        }

    def fingerprint(self, template: Any, applied: Fields | None = None) -> str:
        """Return one checksum of all that `redacted` removes, or of as much of it as is among the `applied` fields."""
        return self.checksum_of(sorted(_private_values(template, applied), key=lambda entry: entry[0]))

    def checksum_of(self, value: Any) -> str:
        return self._key_id() + self._checksum(msgspec.json.encode(value, order="sorted").decode())

    def _key_id(self) -> str:
        return f"{self._checksum('key')[:8]}:" if self.key else ""

    def _checksum(self, value: Any) -> str:
        text = str(value or "").encode()
        if self.key:
            return hmac.new(self.key, text, "sha256").hexdigest()[:32]
        return hashlib.blake2b(text, digest_size=2).hexdigest()


def has_private_values(template: Any) -> bool:
    return any(_private_values(template, None))


def without_gang_checksums(workload: Workload) -> Workload:
    """Drop the annotations of gangs from a template. A snapshot without fingerprints has only their checksums."""
    template = template_of(workload)
    kept = {key: value for key, value in template.metadata.annotations.items() if key not in gangs.ANNOTATIONS}
    template = replace(template, metadata=replace(template.metadata, annotations=kept))
    spec: Any = workload.spec
    if isinstance(workload, CronJob):
        job = replace(spec.job_template, spec=replace(spec.job_template.spec, template=template))
        return replace(workload, spec=replace(spec, job_template=job))
    return replace(workload, spec=replace(spec, template=template))


def without_private_names(applied: Fields) -> Fields:
    """Drop the keys of a volume's options, which may be secret too."""
    return {
        key: {} if key in ("options", "volumeAttributes") else without_private_names(below)
        for key, below in applied.items()
        if isinstance(below, dict)
    }


def _is_private(parent: str, key: str) -> bool:
    return key in _PRIVATE or (key == "value" and parent in ("env", "httpHeaders"))


def _private_values(value: Any, applied: Fields | None, field: str = "", at: str = "") -> Iterator[tuple[str, Any]]:
    parts = members(field, value)
    if parts is None and isinstance(value, list):
        parts, applied = {str(index): item for index, item in enumerate(value)}, None
    for key, item in (parts or {}).items() if field not in FREE_MAPS else ():
        if not item or not (applied is None or key in applied):
            continue
        if isinstance(value, dict) and _is_private(field, key):
            yield f"{at}/{key}", item
        else:
            below = applied[key] if applied and isinstance(applied[key], dict) else None
            yield from _private_values(item, below or None, field if isinstance(value, list) else key, f"{at}/{key}")
