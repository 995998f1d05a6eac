"""Reads the FailedCreate events of a live cluster. Only there do most controllers say why they have made no pod."""

import asyncio
from collections.abc import Iterable
from contextlib import suppress

from berth.base.blocking import run_blocking
from berth.base.errors import BerthError
from berth.kube.client import Client
from berth.model.meta import Condition, Model, Object
from berth.whatif.cluster_options import ClusterOptions

_REASON = "FailedCreate"


class _Reference(Model, frozen=True):
    uid: str = ""


class _Event(Object, frozen=True):
    PLURAL = "events"

    involved_object: _Reference = _Reference()
    message: str = ""
    last_timestamp: str | None = None


def read_failed_creates(cluster: ClusterOptions, namespaces: Iterable[str]) -> dict[str, Condition]:
    """Return each workload's latest failure by its UID, as a ReplicaSet would report it.

    Events that cannot be listed are left out. The workload is then still reported, with no cause.
    """

    async def events_in(client: Client, namespace: str) -> list[_Event]:
        with suppress(BerthError):
            return await client.list(_Event, namespace, fields=f"reason={_REASON}")
        return []

    async def read() -> list[_Event]:
        async with Client(cluster.find()) as client:
            found = await asyncio.gather(*(events_in(client, namespace) for namespace in namespaces))
        return [event for events in found for event in events]

    return {
        event.involved_object.uid: Condition("ReplicaFailure", "True", reason=_REASON, message=event.message)
        for event in sorted(run_blocking(read()), key=lambda event: event.last_timestamp or "")
    }
