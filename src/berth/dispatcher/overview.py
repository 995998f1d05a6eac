"""The operator's commands. They need only the manager, and read or change nothing but records and finalizers."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from msgspec.structs import asdict, replace

from berth.dispatcher.adapters.base import Adapter
from berth.dispatcher.names import OWN_NAME, RECORD
from berth.dispatcher.protocol import Link
from berth.dispatcher.record import Phase, Record, other_finalizers, read_record, record_patch
from berth.errors import BerthError, InputError, located
from berth.kube.client import Client
from berth.kube.clock import unix_time
from berth.kube.errors import Conflict, NotFound
from berth.kube.lease import LEASES
from berth.kube.resources import Json, Resource, metadata_of
from berth.model.codec import decode
from berth.model.meta import Labels, Model, Object

VERSION = 1
CONFIG_MAPS: Resource[Json] = Resource("v1", "configmaps", "ConfigMap")
SUMMARY_FIELD = "summary.json"
HEARTBEAT = 60.0
STATES = ("Waiting", "Assigned", "Committed", "Releasing", "Held", "Unknown")

_LEASE_POLL = 0.5


class WorkerSummary(Model, frozen=True):
    name: str
    state: str
    since: str
    message: str
    labels: Labels


class ServedKind(Model, frozen=True):
    api_version: str
    kind: str
    plural: str


class Summary(Model, frozen=True):
    version: int
    origin: str
    updated: str
    workers: tuple[WorkerSummary, ...]
    kinds: tuple[ServedKind, ...]

    @property
    def current(self) -> bool:
        return time.time() - unix_time(self.updated) < 3 * HEARTBEAT


class WorkerRow(WorkerSummary, frozen=True):
    jobs: int


class JobRow(Model, frozen=True):
    kind: str
    namespace: str
    name: str
    state: str
    worker: str
    attempt: int
    message: str


class Overview(Model, frozen=True):
    workers: list[WorkerRow]
    jobs: list[JobRow]


@dataclass(frozen=True)
class Entry:
    """A job that has a record or the finalizer. `record` is None if it cannot be read, and `problem` says why."""

    resource: Resource[Object]
    job: Object
    record: Record | None
    problem: str = ""

    def __str__(self) -> str:
        return f"{self.resource.kind} {self.job.key}"

    @property
    def row(self) -> JobRow:
        name, record = (self.resource.kind, self.job.namespace, self.job.name), self.record
        if record is None:
            return JobRow(*name, "Unreadable", "", 0, self.problem)
        return JobRow(*name, state_of(record), record.cluster, record.attempt, record.message)

    @property
    def whereabouts(self) -> str:
        if self.record is None:
            return f"a copy may be left on some worker ({self.problem})"
        if not self.record.placed:
            return "no copy is left"
        return f"a copy may be left on {self.record.cluster}, with the labels {self.record.marks.selector}"

    def belongs_to(self, summary: Summary | None) -> bool:
        return not (summary and self.record and self.record.placed and self.record.origin != summary.origin)


def state_of(record: Record) -> str:
    if record.outcome_unknown:
        return "Unknown"
    return "Held" if record.lost_since is not None else record.phase.value


async def read_summary(client: Client, key: str) -> Summary | None:
    found = await client.find(CONFIG_MAPS, key)
    text = (found or {}).get("data", {}).get(SUMMARY_FIELD)
    if text is None:
        return None
    with located(subject=f"ConfigMap {key}"):
        version = decode(text.encode(), dict).get("version")
        if version != VERSION:
            raise InputError(f"has version {version}, and this release reads version {VERSION}: upgrade Berth")
        return decode(text.encode(), Summary)


async def list_entries(client: Client, summary: Summary | None, adapters: Iterable[Adapter]) -> list[Entry]:
    """List jobs of the kinds that the dispatcher last served, and of these."""
    served: list[Resource[Json]] = [
        Resource(each.api_version, each.plural, each.kind) for each in (summary.kinds if summary else ())
    ]
    kinds: list[Resource[Any]] = [*(adapter.resource for adapter in adapters), *served]
    resources = {str(each): metadata_of(each) for each in kinds}
    entries = []
    for resource in resources.values():
        try:
            jobs = await client.list(resource)
        except NotFound:
            continue
        ours = (job for job in jobs if RECORD in job.metadata.annotations or OWN_NAME in job.metadata.finalizers)
        entries += [_entry(resource, job) for job in ours]
    return entries


def overview(summary: Summary | None, entries: Iterable[Entry], *, finished: bool) -> Overview:
    """A worker that has jobs is listed even if it is no longer configured."""
    own = [entry for entry in entries if entry.belongs_to(summary)]
    counts = Counter(entry.record.cluster for entry in own if entry.record and entry.record.placed)
    listed = {each.name: each for each in (summary.workers if summary else ())}
    for name in counts.keys() - listed.keys():
        listed[name] = WorkerSummary(name, "Unknown", "-", "it is not among the dispatcher's workers", {})
    workers = [WorkerRow(**asdict(each), jobs=counts[name]) for name, each in listed.items()]
    return Overview(workers, [row for entry in own if (row := entry.row).state != Phase.FINISHED or finished])


def guarded(summary: Summary | None, entries: Iterable[Entry]) -> list[Entry]:
    return [entry for entry in entries if OWN_NAME in entry.job.metadata.finalizers and entry.belongs_to(summary)]


async def declare_dead(
    client: Client, name: str, summary: Summary | None, entries: list[Entry], *, dry_run: bool
) -> list[Entry]:
    """Mark each job on the worker, so that the dispatcher moves it without waiting for the worker. Return them."""
    workers = {worker.name: worker for worker in summary.workers} if summary and summary.current else {}
    own = (entry for entry in entries if entry.belongs_to(summary))
    there = [entry for entry in own if entry.record and entry.record.placed and entry.record.cluster == name]
    if name in workers and workers[name].state == Link.UP.value:
        # Under a name that now leads to another cluster, jobs are held although the worker is connected.
        there = [entry for entry in there if entry.record and entry.record.lost_since is not None]
        if not there:
            raise BerthError(f"{name} is connected, so it is not dead. To move a job, suspend and resume it")
    if not there and name not in workers:
        raise InputError(f"no worker is named {name}, and no job is on one of that name")

    def mark(entry: Entry) -> Json | None:
        record = entry.record
        on_it = record and record.placed and record.cluster == name
        return record_patch(entry.job, replace(record, declared_dead=True)) if record and on_it else None

    return [entry for entry in there if dry_run or await _change(client, entry, mark)]


async def remove_finalizer(client: Client, entry: Entry) -> bool:
    """The record stays, so a dispatcher that is installed again picks the job up where it is."""

    def lift(entry: Entry) -> Json | None:
        if OWN_NAME not in entry.job.metadata.finalizers:
            return None
        return {"metadata": {"finalizers": other_finalizers(entry.job)}}

    return await _change(client, entry, lift)


async def wait_until_stopped(client: Client, lease_key: str, patience: float) -> None:
    """Return once no dispatcher holds the Lease. One that is renewed for longer than `patience` is an error."""
    started, seen, seen_at = time.monotonic(), None, 0.0
    while (lease := await client.find(LEASES, lease_key)) and (holder := lease["spec"].get("holderIdentity")):
        now = time.monotonic()
        if lease["spec"] != seen:
            if seen is not None and now - started > patience:
                raise BerthError(f"a dispatcher is running ({holder} holds the Lease {lease_key}); stop it first")
            seen, seen_at = lease["spec"], now
        elif now - seen_at > lease["spec"].get("leaseDurationSeconds", 0):
            return
        await asyncio.sleep(_LEASE_POLL)


def _entry(resource: Resource[Object], job: Object) -> Entry:
    try:
        return Entry(resource, job, read_record(job, ""))
    except InputError as error:
        return Entry(resource, job, None, str(error))


async def _change(client: Client, entry: Entry, patch_for: Callable[[Entry], Json | None]) -> bool:
    """Patch the job as it is, reading it again whenever it has changed. Return whether there was a need to."""
    while patch := patch_for(entry):
        try:
            await client.patch(entry.resource, entry.job.key, patch, unchanged=entry.job)
        except NotFound:
            return False
        except Conflict:
            job = await client.find(entry.resource, entry.job.key)
            if job is None:
                return False
            entry = _entry(entry.resource, job)
        else:
            return True
    return False
