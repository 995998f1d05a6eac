"""The time limits of gangs. The flags take their defaults from here."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class GangOptions:
    reserve_after: float = 60.0
    """How many seconds a gang waits before it reserves resources."""
    release_after: float = 0.0
    """How many seconds a gang may stay partly bound before its bound members are deleted, or 0 for ever."""
    wait_for_services: float = 300.0
    """How many seconds a gang may reserve nodes on which it waits for a Deployment's or StatefulSet's pods to end."""
    hold_min_resources: float = 120.0
    """How many seconds a PodGroup's `minResources` are held for pods that it has yet to create."""
