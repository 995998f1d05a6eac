"""Measures how much of each node's allocatable resources is requested."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from berth.engine import Engine
from berth.model.devices import DeviceId, ResourceClaim, ResourceSlice
from berth.model.labels import ARCH, BETA_ZONE, ZONE
from berth.model.node import Node
from berth.model.pod import Pod

SHOWN_RESOURCES = ("cpu", "memory", "pods")


@dataclass(frozen=True, slots=True)
class NodeContents:
    """All that is on a node, for the web page."""

    node: Node
    pods: Sequence[Pod]
    resources: Mapping[str, tuple[int, int]]
    """How much is requested and allocatable, of each resource that the node has. `DRIVER devices` counts devices."""


@dataclass(frozen=True, slots=True)
class NodeUsage:
    """One node's allocatable and requested resources."""

    name: str
    zone: str
    architecture: str
    allocatable: tuple[int, ...]
    """One entry for each of `SHOWN_RESOURCES`, in the scheduler's units."""
    requested: tuple[int, ...]
    contents: NodeContents | None = field(default=None, repr=False, compare=False)
    """Set only by a simulation that is `for_page`."""

    @property
    def fullness(self) -> float:
        """The utilisation of the node's most requested resource, where 1 is full."""
        return max(
            (
                used / allocatable
                for used, allocatable in zip(self.requested, self.allocatable, strict=True)
                if allocatable
            ),
            default=0,
        )


def node_usage(engine: Engine) -> dict[str, NodeUsage]:
    """Return the usage of every node, by name."""
    usage = {}
    for node, allocatable, requested in engine.usage(SHOWN_RESOURCES):
        labels = node.metadata.labels
        zone = labels.get(ZONE, labels.get(BETA_ZONE, ""))
        usage[node.name] = NodeUsage(node.name, zone, labels.get(ARCH, ""), allocatable, requested)
    return usage


def usage_with_contents(engine: Engine, *, pods: bool = True) -> dict[str, NodeUsage]:
    """Return `node_usage` with each node's `contents`, whose pods may be left out."""
    others = {name for node in engine.nodes() for name in node.status.allocatable} - set(SHOWN_RESOURCES)
    names = [*SHOWN_RESOURCES, *sorted(name for name in others if not name.startswith("attachable-volumes-"))]
    usage, taken = node_usage(engine), _allocated_devices(engine)
    for node, allocatable, requested in engine.usage(names):
        resources = {name: (used, most) for name, used, most in zip(names, requested, allocatable, strict=True) if most}
        resources.update(_devices(engine, node.name, taken))
        contents = NodeContents(node, engine.pods_on(node.name) if pods else (), resources)
        usage[node.name] = replace(usage[node.name], contents=contents)
    return usage


def _allocated_devices(engine: Engine) -> set[DeviceId]:
    """Return the devices that claims hold, and those that the simulation has given to pods."""
    if not any(engine.all(ResourceSlice)):
        return set()
    allocations = (claim.status.allocation for claim in engine.all(ResourceClaim))
    held = {result.id for allocation in allocations if allocation for result in allocation.devices.results}
    given = (device for pod in engine.pods() if engine.needs_devices(pod) for device in engine.devices_of(pod))
    return held | {(device.driver, device.pool, device.device) for device in given}


def _devices(engine: Engine, node: str, taken: set[DeviceId]) -> Iterator[tuple[str, tuple[int, int]]]:
    """Yield, for each driver, how many of the node's own devices are allocated, and how many there are."""
    by_driver: dict[str, set[DeviceId]] = {}
    for spec in (published.spec for published in engine.slices_on(node)):
        for device in spec.devices:
            by_driver.setdefault(spec.driver, set()).add((spec.driver, spec.pool.name, device.name))
    for driver, devices in by_driver.items():
        yield f"{driver} devices", (len(devices & taken), len(devices))
