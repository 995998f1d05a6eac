"""Merges a manifest with its live object, as `kubectl apply`, server-side apply and Helm do."""

from functools import cached_property
from typing import Any

import msgspec
from msgspec.structs import replace

from berth.manifests import ownership, template_diff
from berth.manifests.decoding import plain, typed
from berth.manifests.inventory import Inventory
from berth.manifests.ownership import Fields
from berth.manifests.records import LiveJson, Manifest
from berth.manifests.redaction import has_private_values
from berth.model.meta import Object
from berth.model.workloads import CronJob, WorkloadRef


class Update:
    """One manifest, and what the cluster holds under its name."""

    def __init__(self, manifest: Manifest, inventory: Inventory, *, replaced: bool = False) -> None:
        """A `replaced` object is deleted first, so nothing is merged."""
        name = WorkloadRef.of(manifest.obj)
        self._manifest = manifest
        self._redactor = inventory.redactor
        self._stored = None if replaced or not manifest.document else inventory.documents.get(name)
        self.live_template = None if replaced else inventory.templates.get(name)

    @cached_property
    def _live(self) -> dict[str, Any]:
        return self._stored.decoded() if self._stored else {}

    @cached_property
    def _applied(self) -> Fields | None:
        if self._stored is None or self._manifest.is_whole:
            return None
        return ownership.applied_fields(self._live, from_snapshot=self._stored.redacted)

    @cached_property
    def _template(self) -> dict[str, Any]:
        template: dict[str, Any] = plain(self._manifest.template, self._manifest.file)
        return template

    @property
    def is_exact(self) -> bool:
        """Whether it is known what becomes of the fields that the manifest leaves out."""
        return self._manifest.is_whole or self._applied is not None

    def result(self) -> Object:
        """Return the manifest with the labels and the fields of `spec` that it leaves out, but that stay."""
        obj, file = self._manifest.obj, self._manifest.file
        if self._applied is None:
            return obj
        wanted = plain(self._manifest.document, file)
        wanted["metadata"] = {"labels": obj.metadata.labels}
        live = {"metadata": {"labels": self._live["metadata"].get("labels")}, "spec": self._live.get("spec") or {}}
        document = ownership.merged({"spec": {}} | wanted, live, self._applied)
        if "replicas" in self._applied.get("spec", ()) and document.get("spec"):
            document["spec"].setdefault("replicas", 1)
        result = typed(msgspec.json.encode(document), type(obj), file)
        return replace(result, metadata=replace(obj.metadata, labels=result.metadata.labels))

    def has_template(self, other: LiveJson) -> bool:
        """Whether the workload's template, once applied, is this one: its live template or that of a ReplicaSet."""
        ours, theirs = self._template, other.decoded()
        if other.redacted:
            redactor = self._redactor.for_reading(other.fingerprints, other.file)
            if other.fingerprints and redactor.fingerprint(ours) not in other.fingerprints:
                return False
            ours = redactor.redacted_like(ours, theirs)
        if not self.is_exact:
            keeps_all = other is self.live_template or not template_diff.left_out(ours, theirs)
            return keeps_all and template_diff.is_unchanged(ours, theirs)
        if self.live_template and self._applied is not None:
            applied = template_fields(self._manifest.obj, self._applied)
            ours = ownership.merged(ours, self.live_template.decoded(), applied)
        return bool(template_diff.canonical(ours) == template_diff.canonical(theirs))

    def left_out(self) -> list[str]:
        """Return the placement fields of the live template that the manifest lacks, unless it is sure that they go."""
        if self.live_template is None or self._manifest.is_whole:
            return []
        live = self.live_template.decoded()
        missing = template_diff.left_out(self._template, live)
        if missing and self._applied is not None:
            result = ownership.merged(self._template, live, template_fields(self._manifest.obj, self._applied))
            return template_diff.left_out(self._template, result)
        return missing

    def conflicts(self) -> list[str]:
        """Return the fields over which a server-side apply would stop. A snapshot does not show those that it hides."""
        if not (self._stored and self._applied and (contested := self._applied.get(ownership.CONTESTED))):
            return []
        wanted = plain(self._manifest.document, self._manifest.file)
        if self._stored.redacted and self.live_template:
            redactor = self._redactor.for_reading(self.live_template.fingerprints, self._stored.file)
            wanted = redactor.redacted_like(wanted, self._live)
        return list(
            ownership.conflicts(template_diff.canonical(wanted), template_diff.canonical(self._live), contested)
        )

    def has_rolling_update(self) -> bool:
        """Whether a Deployment's `strategy.rollingUpdate` is in the manifest, or outlasts a change of its `type`."""
        wanted = plain(self._manifest.document or b"{}", self._manifest.file)
        is_written = ownership.field_at(wanted, "spec", "strategy", "rollingUpdate") is not None
        return is_written or ownership.KEEPS_ROLLING_UPDATE in (self._applied or ())

    def hides_values(self) -> bool:
        """Whether the manifest has values that a snapshot without fingerprints cannot be compared with."""
        live = self.live_template
        return bool(live and live.redacted and not live.fingerprints) and has_private_values(self._template)


def template_fields(workload: Object, applied: Fields) -> Fields:
    """Return the part of a workload's applied fields that is in its pod template."""
    for step in ("spec", *(("jobTemplate", "spec") if isinstance(workload, CronJob) else ()), "template"):
        below = applied.get(step)
        applied = below if isinstance(below, dict) else {}
    return applied
