"""Reads the FailedCreate events of a live cluster. Only there do most controllers say why they lack pods."""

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


def read_failed_creates(cluster: ClusterOptions, namespace: str) -> dict[str, Condition]:
    """Return each workload's latest failure by its UID, as a ReplicaSet would report it.

    If events cannot be listed, return none. The workload is then still reported, with no cause.
    """

    async def read() -> list[_Event]:
        with suppress(BerthError):
            async with Client(cluster.find()) as client:
                return await client.list(_Event, namespace, fields=f"reason={_REASON}")
        return []

    return {
        event.involved_object.uid: Condition("ReplicaFailure", "True", _REASON, event.message, event.last_timestamp)
        for event in sorted(run_blocking(read()), key=lambda event: event.last_timestamp or "")
    }
