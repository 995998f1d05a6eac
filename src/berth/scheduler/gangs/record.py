"""What the scheduler keeps about a gang until it is whole. All of it can be worked out again after a restart."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from berth.engine import Decision, Failure
from berth.model.gangs import GangRef
from berth.model.pod import Pod
from berth.runtime.context import Context
from berth.runtime.live_cluster import LiveCluster
from berth.scheduler.binder import Binder
from berth.scheduler.extenders import ExtenderCycles
from berth.scheduler.failures import Failures
from berth.scheduler.metrics import Gauges
from berth.scheduler.preemption import VictimDeleter
from berth.scheduler.queue import PodQueue, QueuedPod, State
from berth.scheduler.retries import Retries
from berth.scheduler.status import StatusWriter


@dataclass(frozen=True, slots=True)
class Loop:
    """The parts of the scheduling loop that gangs use."""

    context: Context
    live: LiveCluster
    extenders: ExtenderCycles
    failures: Failures
    bind: Callable[[QueuedPod, Decision, float], None]
    """Starts the binding cycle of an assumed pod."""
    queue: PodQueue
    retries: Retries
    status: StatusWriter
    gauges: Gauges
    binder: Binder
    victims: VictimDeleter


@dataclass(slots=True, eq=False)
class LiveGang:
    ref: GangRef
    queued: dict[str, QueuedPod] = field(default_factory=dict)
    """The members that are not bound yet."""
    decided: dict[str, Decision] = field(default_factory=dict)
    """Those of them that are assumed, and wait in the queue for a bind slot."""
    held: set[str] = field(default_factory=set)
    """The members that are unschedulable because the gang lacks its minimum. The rest wait as any pod does."""
    failure: Failure | None = None
    """Why the last attempt failed."""
    not_before: float = 0.0
    """When the next attempt may start."""
    is_busy: bool = False
    """Whether an attempt waits for extenders, or for victims to be deleted."""
    check_at: float = math.inf
    """When `Upkeep` must next look at it."""
    retry_at: float = math.inf
    """When to try again even if nothing changes."""
    shown: dict[str, str] = field(default_factory=dict)
    """The message that each waiting member was last given."""
    shown_at: float = -math.inf
    succeeded: list[Pod] = field(default_factory=list)
    """The members that the engine was told of by a list, since the watch leaves out finished pods."""
    is_listed: bool = False
    """Whether `succeeded` was read after a bound member last went."""
    holds_until: float | None = None
    """When the hold on its `minResources` ends, if it has one."""
    stalled: tuple[int, float] | None = None
    """While it is partly bound: how many members are bound, and since when."""
    is_incomplete: bool = False
    """Whether it has been reported as partly bound for too long."""

    def waiting(self) -> list[QueuedPod]:
        """Return the members that an attempt can place, the first to arrive first."""
        return [
            entry
            for key, entry in self.queued.items()
            if entry.state is not State.GATED and entry.state is not State.IN_FLIGHT and key not in self.decided
        ]

    def check_by(self, moment: float) -> None:
        self.check_at = min(self.check_at, moment)

    def retry(self, loop: Loop) -> None:
        """Wake one member, whose attempt then takes the others with it."""
        if key := next((key for key in self.held if self.queued[key].state is State.UNSCHEDULABLE), None):
            loop.retries.retry_soon(key)

    def dissolve(self, loop: Loop) -> None:
        """Wake every member, since they no longer need each other."""
        while self.held:
            loop.retries.retry_soon(self.held.pop())
