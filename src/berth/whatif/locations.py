"""Finds the file and line of the manifest that a finding or a failure is about."""

import dataclasses
from bisect import bisect_right
from dataclasses import dataclass

from berth.manifests.scenario import Scenario
from berth.model.diagnostics import Diagnostic, file_and_line
from berth.model.workloads import WorkloadRef


@dataclass(frozen=True, slots=True)
class FailedObject:
    """An object that fails as far as Berth can see. One that is only in the cluster has no file."""

    object: WorkloadRef
    message: str
    file: str | None = None
    line: int | None = None
    template: str | None = None
    """The Helm template from which that part of the file was rendered."""


def failed_object(scenario: Scenario, name: WorkloadRef, message: str) -> FailedObject:
    file, line = _manifest_of(scenario, name)
    return FailedObject(name, message, file, line, _template_at(scenario, file, line))


def located(scenario: Scenario, finding: Diagnostic) -> Diagnostic:
    """Return the finding with its template, and with its object's manifest if it names no file."""
    file, line = finding.file, finding.line
    if file is None and finding.object:
        file, line = _manifest_of(scenario, finding.object)
    return dataclasses.replace(finding, file=file, line=line, template=_template_at(scenario, file, line))


def _manifest_of(scenario: Scenario, name: WorkloadRef) -> tuple[str | None, int | None]:
    return file_and_line(scenario.places.get(name) or scenario.other_places.get(name, ""))


def _template_at(scenario: Scenario, file: str | None, line: int | None) -> str | None:
    starts = scenario.helm_templates.get(file or "", ())
    position = bisect_right(starts, line or 0, key=lambda start: start.line)
    return starts[position - 1].template if position else None
