"""`make tour`: one Job's way through all of Berth, on real control planes. Every fact shown is read from them."""

import json
import signal
import sys
import time

import yaml

from berth.base.errors import BerthError
from berth.base.logs import configure_logs
from berth.model.labels import ARCH
from tests.arch.support import required
from tests.dispatcher.clusters import record_of
from tests.dispatcher.documents import RUN_FOR, job
from tests.support.full_stack import CONTROL_PLANE, GROUP_MAXIMUM, FullStack
from tests.support.objects import anti_affinity, node, pod, term
from tests.support.processes import run_berth
from tests.support.waiting import wait_until

PODS = 3
OF_THE_JOB = "app=render"


class Tour:
    def __init__(self, stack):
        self.stack = stack
        self._started = time.monotonic()

    def run(self):
        for number, stop in enumerate(STOPS, 1):
            print(f"\n[{time.monotonic() - self._started:3.0f} s] {number}. {stop.__doc__}", flush=True)
            for line in stop(self):
                print(f"           {line}", flush=True)

    def clusters(self):
        """Start three Kubernetes control planes and an image registry, on loopback. Only the nodes are simulated."""
        stack = self.stack
        stack.start_clusters()
        for worker in stack.workers:
            worker.create_all(node(f"{worker.name}-{index}", zone="a") for index in (1, 2))
        for cluster in stack.clusters:
            yield f"{cluster.name}: Kubernetes {cluster.request('GET', '/version')['gitVersion']}, {_nodes(cluster)}"

    def parts(self):
        """Start Berth. Each part is a process of its own, with the least permissions that it needs."""
        stack = self.stack
        stack.start_parts()
        for cluster in stack.clusters:
            yield f"ready on {cluster.name}: {', '.join(part.name for part in stack.parts if part.cluster is cluster)}"
        (extender,) = stack.stock_scheduler.machine.config["extenders"]
        yield f"west keeps the stock kube-scheduler, which the patcher has pointed at {extender['urlPrefix']}"
        yield f"east's autoscaler may add up to {GROUP_MAXIMUM} arm64 nodes, and has none"

    def image(self):
        """Push an image that was built for arm64 alone."""
        self._image = self.stack.push("render:1", "arm64")
        done = run_berth("image", self._image, "--insecure-registry", self.stack.registry.host, "-o", "json")
        yield f"berth image {self._image}: {', '.join(json.loads(done.stdout)['architectures'])}"

    def extender(self):
        """Try it on west, which has only amd64 nodes. Without the extender, this pod would start and crash."""
        west = self.stack.west
        west.create(pod("misfit", image=self._image))
        (condition,) = wait_until(lambda: west.get("Pod", "misfit")["status"].get("conditions"))
        assert condition["status"] == "False", condition
        yield f"kube-scheduler: {condition['message'].partition(' no new claims')[0].partition(' preemption')[0]}"
        west.delete("Pod", "misfit")

    def dispatch(self):
        """Give the manager a Job with that image. It prefers west, and no cluster has an arm64 node."""
        stack = self.stack
        apart = anti_affinity(term({"app": "render"}))
        stack.manager.create(job("render", PODS, run_for="forever", image=self._image, cpu=1, affinity=apart))
        yield f"Job render: {PODS} pods of 1 cpu, no two on one node"
        yield f"the dispatcher: {_event(stack.manager, 'Dispatched')}"
        holders = [worker.name for worker in stack.workers if worker.get("Job", "render")]
        assert holders == ["east"], holders
        yield "only east has a copy: it alone can grow the nodes that the image needs"

    def gate(self):
        """On east, a webhook gates each pod until its image has been read."""
        east = self.stack.east
        yield f"berth arch: {_event(east, 'ArchAwareSchedGateAdded')}"
        for member in self._pods(lambda member: not member["spec"].get("schedulingGates")):
            assert required(member) == ["arm64"], member
            yield f"{member['metadata']['name']} is released, and now requires {ARCH} in {required(member)}"

    def grow(self):
        """No node will do, so the autoscaler tries the pods on the nodes that it could add."""
        east = self.stack.east
        yield f"the autoscaler: {_event(east, 'TriggeredScaleUp')}"
        wait_until(lambda: len(east.list("Node", labels="pool=arm64")) >= PODS, "the new nodes")
        yield f"east has {_nodes(east)}; by totals alone, one new node would have seemed enough"

    def spread(self):
        """Berth's scheduler keeps the pods apart, as their anti-affinity asks."""
        east = self.stack.east
        pods = self._pods(lambda member: member["status"]["phase"] == "Running")
        assert len({member["spec"]["nodeName"] for member in pods}) == PODS, pods
        for member in pods:
            host = east.get("Node", member["spec"]["nodeName"])["metadata"]
            yield f"{member['metadata']['name']} runs on {host['name']} ({host['labels'][ARCH]})"

    def explain(self):
        """Ask the same engine, without changing the cluster, why one more such pod would have to wait."""
        extra = pod("one-more", labels={"app": "render"}, image=self._image, cpu=1, nodeSelector={ARCH: "arm64"})
        kubeconfig = self.stack.east.plane.kubeconfig
        done = run_berth("explain", "-f", "-", "--kubeconfig", kubeconfig, "-o", "json", stdin=yaml.safe_dump(extra))
        (answer,) = json.loads(done.stdout)["pods"]
        assert answer["node"] is None, answer
        for verdict in answer["nodes"]:
            yield f"berth explain: {verdict['name']}: {', '.join(verdict['reasons'])}"

    def finish(self):
        """Let the pods finish. The status comes back to the manager, and the copy goes."""
        manager, east = self.stack.manager, self.stack.east
        wait_until(lambda: manager.get("Job", "render")["status"].get("ready") == PODS, "the mirrored status")
        yield f"the manager's Job has {PODS} ready pods, though the manager has {len(manager.list('Pod'))} of its own"
        for name in east.placements(labels=OF_THE_JOB):
            east.patch("Pod", name, {"metadata": {"annotations": {RUN_FOR: "1s"}}})
        wait_until(lambda: record_of(manager.get("Job", "render"))["phase"] == "Finished", "the Job to finish")
        done = manager.get("Job", "render")
        status, record = done["status"], record_of(done)
        yield f"the manager's Job is {status['conditions'][-1]['type']}: {status['succeeded']} pods succeeded"
        yield f"it {record['message']}, which now has {len(east.list('Job'))} jobs and {len(east.list('Pod'))} pods"

    def shrink(self):
        """The new nodes are idle, so the autoscaler closes them and gives them back."""
        east = self.stack.east
        yield f"the autoscaler: {_event(east, 'Tainted')}"
        wait_until(lambda: not east.list("Node", labels="pool"), "the new nodes to go")
        yield f"east is back to {_nodes(east)}"

    def _pods(self, condition):
        def all_of_them():
            pods = self.stack.east.list("Pod", labels=OF_THE_JOB)
            return len(pods) == PODS and all(map(condition, pods)) and pods

        return wait_until(all_of_them, "the Job's pods")


STOPS = (
    Tour.clusters,
    Tour.parts,
    Tour.image,
    Tour.extender,
    Tour.dispatch,
    Tour.gate,
    Tour.grow,
    Tour.spread,
    Tour.explain,
    Tour.finish,
    Tour.shrink,
)


def _nodes(cluster):
    found = [item["metadata"] for item in cluster.list("Node")]
    kinds = [metadata["labels"][ARCH] for metadata in found if metadata["name"] != CONTROL_PLANE]
    return " and ".join(f"{kinds.count(kind)} {kind} nodes" for kind in sorted(set(kinds))) or "no nodes"


def _event(cluster, reason):
    return wait_until(lambda: cluster.list("Event", fields=f"reason={reason}"), f"the event {reason}")[0]["message"]


def main():
    configure_logs("error")  # For the simulated kubelets, which run in this process.
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell starts background jobs with it ignored.
    try:
        with FullStack() as stack:
            Tour(stack).run()
    except KeyboardInterrupt:
        print("\nStopped. Every process and file of the tour is gone.")
        return 130
    except (AssertionError, BerthError) as error:
        print(f"\nThe tour went wrong: {error}", file=sys.stderr)
        return 1
    print("\nThat is all, and every process and file of the tour is gone. `berth sandbox` gives you a cluster to keep.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
