"""Lists the members of gangs that have succeeded. They count toward the minimum, and the watch leaves them out."""

from collections.abc import Collection

from berth.kube.client import Client
from berth.model.gangs import COSCHEDULING_LABEL, GANG, CoschedulingPodGroup, GangRef, PodGroup, gang_of
from berth.model.pod import Pod

_LABELS: dict[type[PodGroup] | None, str] = {None: GANG, CoschedulingPodGroup: COSCHEDULING_LABEL}
_MOST_NAMES = 50


async def succeeded_members(client: Client, gangs: Collection[GangRef]) -> list[Pod]:
    """Make one list for each namespace and each way of naming a gang."""
    names: dict[tuple[str, str], list[str]] = {}
    for gang in gangs:
        names.setdefault((gang.namespace, _LABELS.get(gang.kind, "")), []).append(gang.name)
    found: dict[str, Pod] = {}
    for (namespace, label), values in names.items():
        selector = f"{label} in ({','.join(values)})" if label and len(values) <= _MOST_NAMES else label
        pods = await client.list(Pod, namespace, labels=selector, fields="status.phase=Succeeded")
        found |= {pod.key: pod for pod in pods if gang_of(pod) in gangs}
    return list(found.values())
