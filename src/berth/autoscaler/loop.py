"""The scan loop: it reads the cloud, decides for all groups together, and lets each group's scaler act."""

import asyncio
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from berth.autoscaler import metrics
from berth.autoscaler.cloud_reader import CloudReader
from berth.autoscaler.deadlines import Deadlines, deadline
from berth.autoscaler.evictor import Evictor
from berth.autoscaler.permissions import DAEMON_KINDS, PERMISSIONS
from berth.autoscaler.provider import Provider
from berth.autoscaler.reporter import Reporter
from berth.autoscaler.scaler import Scaler
from berth.autoscaler.steps import Shared
from berth.base.errors import BerthError, describe
from berth.base.limiter import FairLimiter
from berth.base.logs import log
from berth.engine import Engine, SchedulerConfig
from berth.kube.access import missing
from berth.kube.errors import ApiError
from berth.kube.resources import Json, metadata_of
from berth.kube.set_aside import set_aside
from berth.model.features import DEFAULT_FEATURES, Features
from berth.model.gangs import POD_GROUP_KINDS, by_gang
from berth.model.pod import Pod
from berth.model.versions import VersionOptions
from berth.model.volumes import CSINode
from berth.nodegroups.decision import Decision, Scan, decide
from berth.nodegroups.group import CloudGroup, NodeGroup
from berth.nodegroups.isolation import ScanIsolation
from berth.nodegroups.pod_totals import PodTotals
from berth.nodegroups.removal import decide_removal
from berth.nodegroups.state import observe_groups
from berth.runtime.context import Context
from berth.runtime.gangs import succeeded_members
from berth.runtime.lease import LEASES
from berth.runtime.live_cluster import LiveCluster
from berth.runtime.queue import Requeue, repeat
from berth.runtime.versions import follow_version
from berth.simulator import DaemonSets
from berth.simulator.gangs import gang_state
from berth.simulator.node_devices import devices_on

_REPEAT_AFTER = 1800.0
"""How often a pod's event is repeated. The API server keeps an event for an hour, and a pod may wait for longer."""
_REREAD_LEASE_AFTER = 300.0
_NODE_CALLS_PER_GROUP = 16


@dataclass(frozen=True, slots=True, kw_only=True)
class Settings:
    groups: Sequence[NodeGroup]
    provider: Callable[[Context], Provider]
    lease_namespace: str
    lease_name: str
    """A group is not a Kubernetes object, so its events are recorded on the Lease, even without leader election."""
    scan_interval: float = 60.0
    dry_mode: bool = False
    fit: bool = True
    scheduler_config: SchedulerConfig | None = None
    versions: VersionOptions = field(default_factory=VersionOptions)
    deadlines: Deadlines | None = None
    """By default, they follow from the scan interval."""


async def run(context: Context, settings: Settings) -> None:
    """Scan the groups until cancelled."""
    await follow_version(context, settings.versions, lambda inner, features: _run(inner, settings, features))


async def _run(context: Context, settings: Settings, features: Features) -> None:
    autoscaler = Autoscaler(context, settings, features=features)
    await context.synced()
    if not settings.dry_mode:
        with suppress(ApiError):
            if lacking := await missing(context.client, PERMISSIONS):
                log.warning("Permissions are missing", missing="; ".join(map(str, lacking)))

    async def step() -> Requeue:
        started = time.monotonic()
        await autoscaler.scan()
        return Requeue(settings.scan_interval - (time.monotonic() - started))

    await repeat("autoscaler", step, every=settings.scan_interval)


class Autoscaler:
    """Follows the cluster, and scales the groups each time `scan` is called."""

    def __init__(
        self,
        context: Context,
        settings: Settings,
        clock: Callable[[], float] = time.time,
        *,
        features: Features = DEFAULT_FEATURES,
    ) -> None:
        self._context = context
        self._settings = settings
        self._clock = clock
        self._deadlines = settings.deadlines or Deadlines.for_scan_interval(settings.scan_interval)
        self.live = LiveCluster(
            context.client, Engine(settings.scheduler_config, features=features), extra=DAEMON_KINDS
        ).start(context)
        self._pod_totals = PodTotals(settings.groups, features=features)
        self.live.pods.on_change(self._pod_totals.pod_changed)
        shared = Shared(
            client=context.client,
            provider=settings.provider(context),
            evictor=Evictor(context.client, self._is_eviction_due, settings.scan_interval),
            node_calls=FairLimiter(_NODE_CALLS_PER_GROUP),
            clock=clock,
            scan_interval=settings.scan_interval,
            deadlines=self._deadlines,
        )
        context.spawn(shared.evictor.run(self._deadlines.api_call))
        self._cloud = CloudReader(context, shared.provider, self._deadlines)
        metadata = {"namespace": settings.lease_namespace, "name": settings.lease_name}
        self._lease: Json = {"apiVersion": LEASES.api_version, "kind": LEASES.kind, "metadata": metadata}
        self._lease_read_at = 0.0
        self._scalers: dict[str, Scaler] = {}
        for group in settings.groups:
            dry = settings.dry_mode or group.dry_mode
            reporter = Reporter(group.name, context.events, self._lease, dry=dry)
            self._scalers[group.name] = Scaler(group, shared, reporter, dry=dry)
        self._acting: dict[str, asyncio.Task[None]] = {}
        """The task that carries out each group's latest decision."""
        self._unreadable: list[str] = []
        self._reported: dict[str, tuple[str, float]] = {}
        """The last warning about each pod and its time, by the pod's UID."""

    async def scan(self) -> None:
        """Decide for all groups, and wait up to one scan interval for them to act.

        A group that needs longer carries on in the background, and later scans leave it alone until it has finished.
        """
        if self._is_stale():
            return
        await self._read_lease_uid()
        # This comes before the cloud is read, because what is read while a group acts may be out of date afterwards.
        busy = {name for name, task in self._acting.items() if not task.done()}
        succeeded = await self._read_succeeded()
        clouds = await self._read_clouds(busy)
        if self._is_stale():
            return
        now = self._clock()
        with metrics.DECIDING.time():
            scan, isolation = self._decide(clouds, succeeded, now)
        started = {}
        for decision in scan.decisions:
            with isolation.group(decision.name):
                self._scalers[decision.name].observe(decision, now)
                if decision.name not in busy:
                    started[decision.name] = self._context.spawn(self._apply(decision))
        self._acting |= started
        for name, error in isolation.failed_groups.items():
            self._scalers[name].reporter.fault("ScanFailed", "Leaving the group alone", error)
        self._report_pods(scan.unhelpable, isolation, now)
        if started:
            await asyncio.wait(started.values(), timeout=self._settings.scan_interval)
        metrics.SCANS.inc()

    def _is_stale(self) -> bool:
        if problem := self.live.problem:
            log.warning("Skipping a scan, because the cache may be out of date", problem=problem)
            metrics.SKIPPED.inc()
        return problem is not None

    def _is_eviction_due(self, pod: Pod, group: NodeGroup) -> bool:
        node = self.live.nodes.get(pod.spec.node_name)
        if node is None or self.live.stale:
            return False
        removal = decide_removal(node, self._pod_totals.pods_on(node.name), group, self._clock())
        return any(due.metadata.uid == pod.metadata.uid for due in removal.pods)

    async def _read_lease_uid(self) -> None:
        """`kubectl describe` finds an object's events by its UID. Without leader election, there may be no Lease."""
        if self._settings.dry_mode or self._clock() < self._lease_read_at + _REREAD_LEASE_AFTER:
            return
        self._lease_read_at = self._clock()
        key = f"{self._settings.lease_namespace}/{self._settings.lease_name}"
        with suppress(BerthError):
            async with deadline(self._deadlines.cloud_wait):
                lease = await self._context.client.get(metadata_of(LEASES), key)
            self._lease["metadata"]["uid"] = lease.metadata.uid

    async def _read_succeeded(self) -> list[Pod]:
        """Return the succeeded members of the gangs that seem to lack members, as when a Job retries its last pod."""
        pending = by_gang(self._pod_totals.pending.values()) if self._settings.fit else {}
        states = (gang_state(self.live.engine, ref, members) for ref, members in pending.items())
        short = {state.gang.ref for state in states if state.obstacle and not state.gang.problem}
        try:
            async with deadline(self._deadlines.cloud_wait):
                return await succeeded_members(self._context.client, short)
        except BerthError as error:
            log.warning("Cannot list the members of gangs that have succeeded", error=describe(error))
            return []

    async def _read_clouds(self, busy: set[str]) -> dict[str, CloudGroup]:
        readings = await self._cloud.read(self._settings.groups, busy)
        for name, reading in readings.items():
            if isinstance(reading, Exception):
                self._scalers[name].reporter.fault("CloudUnreadable", "Leaving the group alone", reading)
        return {name: reading for name, reading in readings.items() if isinstance(reading, CloudGroup)}

    def _decide(self, clouds: Mapping[str, CloudGroup], succeeded: list[Pod], now: float) -> tuple[Scan, ScanIsolation]:
        histories = {name: scaler.history for name, scaler in self._scalers.items()}
        pod_totals = self._pod_totals
        # Processor time is used, so that a busy host does not change the decisions.
        isolation = ScanIsolation(time.thread_time, self._deadlines.simulation)
        group_states = observe_groups(
            pod_totals.groups,
            self.live.nodes.values(),
            pod_totals.pods_on,
            now,
            clouds,
            histories,
            isolation,
            csi_node_of=partial(self.live.engine.get, CSINode),
            devices_on=partial(devices_on, self.live.engine),
        )
        scan = None
        if self._can_simulate():
            try:
                objects = (obj for kind in DAEMON_KINDS for obj in self.live.store(kind).values())
                daemon_sets = DaemonSets.among(objects, self.live.engine.features)
                self.live.engine.assume_pod_groups(filter(self.live.why_unreadable, POD_GROUP_KINDS))
                with self.live.engine.trial():
                    self.live.engine.load(pod for pod in succeeded if pod.key not in self.live.pods)
                    scan = decide(pod_totals, group_states, now, self.live.engine, daemon_sets, isolation)
            except Exception:  # No single pod or group was to blame.
                log.exception("The scheduling simulation failed, so this scan uses utilisation alone")
        metrics.FIT.set(scan is not None)
        return scan or decide(pod_totals, group_states, now, isolation=isolation), isolation

    def _can_simulate(self) -> bool:
        if not self._settings.fit:
            return False
        before, self._unreadable = self._unreadable, sorted(self.live.unavailable)
        if self._unreadable and self._unreadable != before:
            log.warning("Scaling by utilisation alone", missing=f"list and watch on {', '.join(self._unreadable)}")
        elif before and not self._unreadable:
            log.info("Simulating scheduling again")
        return not self._unreadable

    def _report_pods(self, unhelpable: Mapping[str, str], isolation: ScanIsolation, now: float) -> None:
        """Warn about the pods that get no node or were not simulated, but do not repeat that in every scan."""
        metrics.UNHELPABLE_PODS.set(len(unhelpable))
        earlier, self._reported = self._reported, {}

        def is_news(pod: Pod, warning: str) -> bool:
            last, when = earlier.get(pod.metadata.uid, ("", now))
            news = last != warning or now - when > _REPEAT_AFTER
            self._reported[pod.metadata.uid] = warning, now if news else when
            return news

        for pod, error in isolation.failed_pods.values():
            if is_news(pod, describe(error)):
                set_aside(self._context.client, pod, error)
        for key, why in unhelpable.items():
            pod = self._pod_totals.pending[key]
            if is_news(pod, why):
                log.info("Adding no node for a pod", pod=key, reason=why)
                self._context.events.record(pod, "NotTriggerScaleUp", why, warning=True)
        for namespace, pod in isolation.out_of_time.items():
            metrics.OUT_OF_TIME.inc()
            why = "simulating this namespace's pods took too long, so the rest of them count only in the utilisation"
            log.warning("Not simulating all of a namespace's pods", namespace=namespace, reason=why)
            self._context.events.record(pod, "SimulationTimedOut", why, warning=True)

    async def _apply(self, decision: Decision) -> None:
        scaler = self._scalers[decision.name]
        try:
            await scaler.apply(decision)
        except Exception as error:
            scaler.reporter.fault("ScanFailed", "Leaving the group alone", error)
