"""Which schedulers have the extenders now, read from the cluster and not from the controller's last word."""

from berth.kube.client import Client
from berth.model.meta import Model
from berth.patcher import openshift, turns
from berth.patcher import rollout as rollouts
from berth.patcher.layouts import OPENSHIFT
from berth.patcher.schedulers import find_schedulers


class NodeStatus(Model, frozen=True, omit_defaults=False):
    node: str
    scheduler: str
    restarted: bool
    state: str
    message: str


class Status(Model, frozen=True, omit_defaults=False):
    wanted: str
    platform: str = ""
    ready: bool = False
    problem: str = ""
    nodes: tuple[NodeStatus, ...] = ()


async def read_status(client: Client, namespace: str) -> Status:
    rollout = await rollouts.read(client, namespace)
    if rollout is None:
        return Status("off", problem=f"there is no ConfigMap {namespace}/{rollouts.NAME}: is the controller enabled?")
    intent = rollout.intent
    if intent.platform == OPENSHIFT:
        entries = (await (await openshift.choose_mode(client, intent)).survey()).entries
        nodes = [
            NodeStatus(
                each.node_name, each.kube_scheduler, each.restarted, "patched" if each.restarted else "waiting", ""
            )
            for each in entries
        ]
    else:
        found = {each.node_name: each for each in turns.readiness(rollout, await find_schedulers(client))}
        nodes = []
        for node in found.keys() | rollout.reports.keys():
            entry, report = found.get(node), rollout.reports.get(node)
            state, message = (report.state, report.message) if report else ("unknown", "no agent has reported")
            nodes.append(
                NodeStatus(node, entry.kube_scheduler if entry else "", bool(entry and entry.restarted), state, message)
            )
    problem = rollout.progress.problem
    ready = intent.wanted == "patched" and not problem and bool(nodes) and all(each.restarted for each in nodes)
    nodes.sort(key=lambda each: each.node)
    return Status(intent.wanted, intent.platform, ready, problem, tuple(nodes))
