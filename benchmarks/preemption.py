"""The preemption race of `make bench-scheduler`: its objects, and the writes that a bare client makes."""

from berth.model.pod import Pod
from berth.scheduler.binding import check_bind
from tests.support.objects import pod

PODS_PER_NODE = 4
VICTIMS = 2
"""How many of a node's pods each preemptor needs gone."""

PRIORITY_CLASS = {
    "apiVersion": "scheduling.k8s.io/v1",
    "kind": "PriorityClass",
    "metadata": {"name": "high"},
    "value": 9,
}


def pods(nodes, backlog):
    """Return pods that fill nodes of 16 cpu, and the preemptors. With no kubelet, victims get no grace period."""
    cpu = 16 // PODS_PER_NODE
    low = [
        pod(f"old-{i}-{n}", cpu=cpu, memory="500Mi", nodeName=f"node-{i}", terminationGracePeriodSeconds=0)
        for i in range(nodes)
        for n in range(PODS_PER_NODE)
    ]
    spec = {"cpu": cpu * VICTIMS, "memory": "500Mi", "priorityClassName": "high", "schedulerName": "berth"}
    return low + [pod(f"new-{i}", **spec) for i in range(backlog)]


async def writes(bare, preemptor, node):
    """Make the writes and the events of one preemption, with the dry run of the bind that Berth makes first."""
    await check_bind(bare.client, preemptor, node)
    await bare.set_status(preemptor.name, {"type": "PodScheduled", "status": "False"}, nominatedNodeName=node)
    await bare.event(preemptor.name, "FailedScheduling", "no node is available")
    for victim in (f"old-{node.removeprefix('node-')}-{n}" for n in range(VICTIMS)):
        await bare.set_status(victim, {"type": "DisruptionTarget", "status": "True"})
        await bare.client.delete(Pod, f"default/{victim}")
        await bare.event(victim, "Preempted", f"Preempted by a pod on node {node}")
    await bare.bind(preemptor, node, changed=True)
