"""An autoscaler against a real API server, with a cloud in memory and a clock that the test sets."""

import asyncio
import dataclasses

from berth.autoscaler.loop import Autoscaler, Settings
from berth.autoscaler.provider import Provider
from berth.nodegroups.group import CloudGroup, Machine
from tests.nodegroups.builders import NOW
from tests.support.waiting import until

HANG = object()


class MemoryCloud(Provider):
    """It agrees to grow and delivers nothing. `broken[CALL, GROUP]` is an error for that call to raise, or `HANG`."""

    name = "memory"

    def __init__(self, api):
        self.machines = {}
        for node in api.list("Node"):
            self.machines.setdefault(node["metadata"]["labels"]["pool"], {})[node["spec"]["providerID"]] = Machine()
        self.targets = {name: len(machines) for name, machines in self.machines.items()}
        self.calls = []
        self.broken = {}
        self.prepared = 0
        self.after_remove = lambda: None

    async def describe(self, groups):
        for group in groups:
            await self._fail("read", group)
        return {
            group.name: self.broken.get(("describe", group.name))
            or CloudGroup(0, 100, self.targets.get(group.name, 0), dict(self.machines.get(group.name, {})))
            for group in groups
        }

    async def prepare(self, group):
        self.prepared += 1
        await self._fail("prepare", group)
        return False

    async def grow(self, group, target, count):
        self.calls.append(("grow", group.name, count))
        await self._fail("grow", group)
        self.targets[group.name] = target + count

    async def remove(self, group, nodes):
        await self._fail("remove", group)
        machines, outcomes = self.machines[group.name], {}
        for node in nodes:
            machine = machines.get(node.spec.provider_id)
            if machine and not machine.leaving:
                self.calls.append(("remove", node.name))
                self.targets[group.name] -= 1
                machines[node.spec.provider_id] = dataclasses.replace(machine, leaving=True)
            if machine and machine.drained_by_provider:
                outcomes[node.name] = False
            else:
                machines.pop(node.spec.provider_id, None)
                outcomes[node.name] = self.broken.get(("remove", node.name), True)
        self.after_remove()
        return outcomes

    async def remove_unregistered(self, group, machines):
        for key in machines:
            self.calls.append(("terminate", key))
            del self.machines[group.name][key]
            self.targets[group.name] -= 1
        return dict.fromkeys(machines, True)

    async def _fail(self, call, group):
        if (fault := self.broken.get((call, group.name))) is HANG:
            await asyncio.Event().wait()
        if fault:
            raise fault


class Rig:
    def __init__(self, api, context, groups, cloud, options):
        self.api, self.cloud, self.now = api, cloud, NOW
        settings = Settings(
            groups=groups, provider=lambda _: cloud, lease_namespace="kube-system", lease_name="lease", **options
        )
        self.on_clock = lambda: None
        """Called whenever the autoscaler reads the time, which lets a test act in the middle of a scan."""
        self.autoscaler = Autoscaler(context, settings, self._clock)

    def _clock(self):
        self.on_clock()
        return self.now

    def just_before_deciding(self, act):
        """Act once, too late for the next scan's cache, but before that scan's first write."""

        def once():
            self.on_clock = lambda: None
            act()

        def describe(groups):
            self.on_clock = once
            del self.cloud.describe
            return self.cloud.describe(groups)

        self.cloud.describe = describe

    async def settle(self):
        def caught_up(kind, store):
            listed = self.api.list(kind, fields="status.phase!=Succeeded" if kind == "Pod" else None)
            live_versions = {document["metadata"]["resourceVersion"] for document in listed}
            return live_versions == {obj.metadata.resource_version for obj in store.values()}

        live = self.autoscaler.live
        await until(lambda: not live.stale and caught_up("Node", live.nodes) and caught_up("Pod", live.pods))

    async def scan(self, later=0):
        self.now += later
        await self.settle()
        await self.autoscaler.scan()


def taints(api):
    return {node["metadata"]["name"]: [t["key"] for t in node["spec"].get("taints", ())] for node in api.list("Node")}


async def event(api, reason):
    found = await until(lambda: api.list("Event", fields=f"reason={reason}"))
    return found[0]["involvedObject"]["name"], found[0]["message"]


def running(document):
    return document | {"status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}}


def is_evicted(api, name, namespace="default"):
    return bool(api.get("Pod", name, namespace)["metadata"].get("deletionTimestamp"))


def budget(name, labels, allowed=0):
    return {
        "apiVersion": "policy/v1",
        "kind": "PodDisruptionBudget",
        "metadata": {"name": name, "namespace": "default"},
        "spec": {"minAvailable": 1, "selector": {"matchLabels": labels}},
        "status": {"observedGeneration": 1, "disruptionsAllowed": allowed, "currentHealthy": 1, "desiredHealthy": 1},
    }
