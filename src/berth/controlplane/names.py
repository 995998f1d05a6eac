"""The API server's rules for the names and labels of pods and workloads."""

import re
from collections.abc import Iterator

from berth.model.labels import VALUE
from berth.model.pod import Pod
from berth.model.workloads import CronJob, Job, StatefulSet, Workload, template_of

LABEL_KEY = re.compile(rf"(?:[a-z0-9](?:[-a-z0-9.]{{0,251}}[a-z0-9])?/)?{VALUE.pattern}")
LABEL_VALUE = re.compile(rf"(?:{VALUE.pattern})?")
_OBJECT_NAME = re.compile(r"[a-z0-9](?:[-a-z0-9.]{0,251}[a-z0-9])?")


def unacceptable_names(obj: Pod | Workload) -> Iterator[str]:
    """Yield a warning for each name or label that the API server would refuse. Berth can still plan the object."""
    if not _OBJECT_NAME.fullmatch(obj.name):
        yield "metadata.name would be refused: it takes lower-case letters, digits, - and ."
    elif problem := _unusable_name(obj):
        yield f"metadata.name {problem}"
    labels = (obj if isinstance(obj, Pod) else template_of(obj)).metadata.labels
    for key, value in labels.items():
        if not (LABEL_KEY.fullmatch(key) and LABEL_VALUE.fullmatch(value)):
            yield f"the label {key[:100]}={value[:100]} would be refused: it is not a valid key and value"


def _unusable_name(obj: Pod | Workload) -> str | None:
    """Some controllers put a workload's name in a label, whose value has at most 63 characters."""
    length = len(obj.name)
    if isinstance(obj, StatefulSet) and "." in obj.name:
        return "would be refused: a StatefulSet's takes no dot"
    if isinstance(obj, StatefulSet) and length > 52:
        return "is over 52 characters, so its pods' controller-revision-hash label is too long, and they are refused"
    if isinstance(obj, CronJob) and length > 52:
        return "would be refused: a CronJob's has at most 52 characters"
    if isinstance(obj, Job) and length > 63 and not obj.spec.manual_selector:
        return "would be refused: a Job's has at most 63 characters"
    return None
