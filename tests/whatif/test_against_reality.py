"""Each answer is tried on a real API server, with the stock kube-scheduler and controllers."""

import copy
import subprocess
from functools import partial

import pytest

import berth
from berth.advice.edits import patch_spec
from berth.sandbox.binaries import program
from berth.whatif.capacity import capacity
from tests.support.objects import affinity, anti_affinity, deployment, node, pod, spread, term
from tests.support.waiting import wait_until
from tests.whatif.questions import disruption_budget, rolling, write

CONTROLLERS = ("deployment", "replicaset", "disruption")

WEB = {"app": "web"}
APART = {"affinity": anti_affinity(term(WEB))}


@pytest.fixture(scope="module", autouse=True)
def stock_scheduler(plane, kubelet):
    plane.start_scheduler({"podInitialBackoffSeconds": 1, "podMaxBackoffSeconds": 1})


class Real:
    def __init__(self, api, plane, folder):
        self.api, self.plane, self.folder = api, plane, folder

    def reset(self, *documents):
        """Replace everything, and wait until all pods are Ready."""
        api = self.api

        def empty():
            api.delete_all("Deployment", "ReplicaSet", "PodDisruptionBudget", "Pod", "Node")
            return not api.list("Pod") and not api.list("ReplicaSet")

        wait_until(empty)
        for document in documents:
            api.create(document)
            if document["kind"] == "Deployment":
                wait_until(lambda document=document: self.rolled_out(document["metadata"]["name"]))

    def load(self, *manifests):
        files = [write(self.folder / "manifests.json", *manifests)] if manifests else []
        return berth.load(*files, kubeconfig=self.plane.kubeconfig)

    def rolled_out(self, name):
        found = self.api.get("Deployment", name)
        status, replicas = found["status"], found["spec"]["replicas"]
        counts = [status.get(key, 0) for key in ("replicas", "updatedReplicas", "availableReplicas")]
        return status.get("observedGeneration") == found["metadata"]["generation"] and counts == [replicas] * 3

    def pods(self, app):
        pods = self.api.list("Pod", labels=f"app={app}")
        return [document for document in pods if "deletionTimestamp" not in document["metadata"]]

    def settled(self, app, number):
        """Wait until so many pods are bound or rejected, and return the bound ones and the others' messages."""

        def look():
            pods = self.pods(app)
            bound = [document for document in pods if document["spec"].get("nodeName")]
            messages = [message for document in pods if (message := rejection(document))]
            return len(pods) == len(bound) + len(messages) == number and (bound, messages)

        return wait_until(look)


def rejection(document):
    conditions = document["status"].get("conditions", ())
    return next((condition["message"] for condition in conditions if condition.get("reason") == "Unschedulable"), None)


@pytest.fixture
def real(api, plane, tmp_path):
    return Real(api, plane, tmp_path)


def test_the_rollout_said_to_stick_sticks_and_the_other_finishes(real):
    real.reset(*map(node, "abc"), deployment("web", 3, **APART))
    sticking = deployment("web", 3, image="images.invalid/app:2", **APART)
    [said] = berth.plan(real.load(sticking)).rollouts
    finishing = deployment("web", 3, image="images.invalid/app:2", strategy=rolling(1, 1), **APART)
    assert berth.plan(real.load(finishing)).rollouts[0].finishes

    real.api.apply(sticking)
    message = said.message[said.message.index("0/3 nodes") :]
    wait_until(lambda: real.settled("web", 4)[1] == [message], "the message that the plan gave")
    images = [document["spec"]["containers"][0]["image"] for document in real.settled("web", 4)[0]]
    assert (said.finishes, said.updated, said.old) == (False, images.count("images.invalid/app:2"), len(images))

    real.api.apply(finishing)
    wait_until(lambda: real.rolled_out("web"))


def test_the_capacity_is_the_number_that_binds(real):
    nodes = node("a", zone="a", cpu=8), node("b", zone="b", memory="3Gi"), node("c", zone="b", pods=3)
    real.reset(*nodes, deployment("other", 3, cpu="900m"))
    rules = {"cpu": "700m", "memory": "1Gi", "topologySpreadConstraints": [spread(WEB)]}
    [said] = capacity(real.load(deployment("web", 1, **rules)), limit=99).workloads
    assert said.more > 5

    real.api.create(deployment("web", said.more + 2, **rules))
    wait_until(lambda: real.settled("web", said.more + 2)[1] == [said.next_pod.message] * 2, "two pods to be left over")


PROBES = {
    "resources": pod("p", labels={"app": "p"}, cpu=3),
    "affinity": pod("p", labels={"app": "p"}, affinity=affinity(term({"app": "absent"}))),
    "selector": pod("p", labels={"app": "p"}, nodeSelector={"disk": "nvme"}, topologySpreadConstraints=[spread(WEB)]),
}
KINDS_OF_FIX = {
    "resources": {"lower", "tolerate", "uncordon", "move", "add"},
    "affinity": {"make"},
    "selector": {"drop"},
}


@pytest.mark.parametrize("case", PROBES)
def test_each_fix_gets_the_pod_scheduled(real, case):
    api, probe = real.api, PROBES[case]

    def start():
        closed = node("tainted", taints=[{"key": "team", "effect": "NoSchedule"}]), node("cordoned", unschedulable=True)
        real.reset(*closed, node("a", zone="a"), node("b", zone="b"), deployment("web", 2, cpu="1500m"))
        api.create(probe)
        assert real.settled("p", 1)[1], "the pod should start out unschedulable"
        return berth.explain(real.load(), "p").pods[0].fixes

    kinds = [fix.description.split()[0] for fix in start()]
    assert set(kinds) == KINDS_OF_FIX[case]
    for position in range(len(kinds)):
        fix = (start() if position else berth.explain(real.load(), "p").pods[0].fixes)[position]
        apply_fix(api, probe, fix)
        wait_until(lambda: api.placements()["p"], fix.description)
        wait_until(lambda: real.rolled_out("web"))


def rejection_of_a_new_pod(api):
    """Shows the nodes as the scheduler sees them now. A cordon does not make it try an older pod again."""
    api.delete("Pod", "canary")
    api.create(pod("canary", cpu=99))
    return wait_until(lambda: rejection(api.get("Pod", "canary")))


def apply_fix(api, probe, fix):
    if fix.uncordon:
        api.patch("Node", fix.uncordon, {"spec": {"unschedulable": False}})
    if fix.add_node:
        labels, offered = fix.add_node.metadata.labels, fix.add_node.status.allocatable
        api.create(node(fix.add_node.name, labels=labels, resources=offered))
    if fix.move:
        name = fix.move.split("/")[1]
        home = api.placements()[name]
        api.patch("Node", home, {"spec": {"unschedulable": True}})
        wait_until(lambda: "2 node(s) were unschedulable" in rejection_of_a_new_pod(api), "the cordon to be seen")
        api.delete("Pod", name)
        wait_until(lambda: sum(map(bool, api.placements(labels="app=web").values())) == 2, "the replacement pod")
        api.patch("Node", home, {"spec": {"unschedulable": False}})
    if fix.edits:
        spec = copy.deepcopy(api.get("Pod", "p")["spec"])
        patch_spec(spec, fix.edits)
        api.delete("Pod", "p")
        api.create(probe | {"spec": spec})


def test_a_real_drain_strands_and_blocks_the_pods_that_were_named(real, processes):
    def apart(app):
        return {"affinity": anti_affinity(term({"app": app}))}

    def on_a(app, replicas):
        prefer = {"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": ["a"]}]}
        preferred = [{"weight": 100, "preference": prefer}]
        return deployment(
            app, replicas, affinity={"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": preferred}}
        )

    real.reset(
        *map(node, "ab"),
        deployment("web", 2, **apart("web")),
        on_a("api", 1),
        on_a("db", 1),
        pod("bare", nodeName="a"),
        disruption_budget("db", minAvailable=1),
    )
    wait_until(lambda: real.api.get("PodDisruptionBudget", "db")["status"]["currentHealthy"] == 1)
    said = {planned.workload.name: planned for planned in berth.plan(real.load(), drain=["a"]).pods}
    assert {name: (blocked.node, blocked.budgets) for name, blocked in said.items()} == {
        "api": ("b", ()),
        "web": (None, ()),
        "db": (None, ("default/db",)),
        "bare": (None, ()),
    }

    kubectl = [program("kubectl"), "--kubeconfig", real.plane.kubeconfig]
    refused = subprocess.run([*kubectl, "drain", "a"], capture_output=True, text=True, check=False)
    assert "no controller" in refused.stderr and "default/bare" in refused.stderr
    drain = processes.command(*kubectl, "drain", "a", "--force")
    drain.wait_for_log("would violate the pod's disruption budget")
    wait_until(lambda: real.settled("web", 2)[1] == [said["web"].message], "the message that the plan gave")
    wait_until(lambda: [name for name, home in real.api.placements().items() if home == "a"] == [said["db"].name])
    wait_until(lambda: [document["spec"].get("nodeName") for document in real.pods("api")] == ["b"])


def upgrade_for_real(real, upgrade, cpu):
    """Take the plan's steps with kubectl. Return the node at which a budget waits for a pod that fits nowhere."""
    for step in upgrade.steps:
        for name in step.added:
            real.api.create(node(name, cpu=cpu, labels={"pool": "main"}))
            wait_until(lambda name=name: not real.api.get("Node", name)["spec"].get("taints"))
        [name], log = step.drained, real.folder / "drain.log"
        command = [program("kubectl"), "--kubeconfig", real.plane.kubeconfig, "drain", name]
        with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as drain:
            try:
                # In an upgrade that finishes, a pod may be unschedulable until the scheduler has seen a new node.
                is_held = partial(is_held_for_ever, real, name, log) if upgrade.stalls_at else lambda: False
                wait_until(lambda is_held=is_held: drain.poll() is not None or is_held())
                if drain.poll() is None:
                    return name
                assert drain.returncode == 0, log.read_text()
            finally:
                drain.kill()
        real.api.delete("Node", name)
    return None


def is_held_for_ever(real, name, log):
    """The log may tell of a refusal that has passed, so the node must still have a pod to evict."""
    pods = real.pods("web")
    has_a_pod = any(document["spec"].get("nodeName") == name for document in pods)
    return has_a_pod and any(map(rejection, pods)) and "disruption budget" in log.read_text()


def test_a_pool_upgrade_strands_no_pod_and_the_one_said_to_stall_stalls_there(real):
    nodes = [node(name, labels={"pool": "main"}) for name in "abc"]
    real.reset(*nodes, disruption_budget("web", maxUnavailable=1), deployment("web", 3, cpu=3))

    def plan_upgrade(**options):
        wait_until(lambda: real.api.get("PodDisruptionBudget", "web")["status"]["disruptionsAllowed"] == 1)
        return berth.plan(real.load(), replace="pool=main", **options)

    larger = plan_upgrade(new_shape="cpu=6", new_count=2)
    assert larger.fits
    assert upgrade_for_real(real, larger.upgrade, cpu=6) is None
    wait_until(lambda: real.rolled_out("web") and len(real.settled("web", 3)[0]) == 3)
    assert {document["spec"]["nodeName"] for document in real.pods("web")} == set(larger.after)

    # Of the three pods, one moves to the old nodes' spare room, and the next to go finds none.
    smaller = plan_upgrade(new_shape="cpu=2")
    assert smaller.upgrade.stalls_at and "Insufficient cpu" in smaller.upgrade.message
    assert upgrade_for_real(real, smaller.upgrade, cpu=2) == smaller.upgrade.stalls_at
    assert smaller.upgrade.stalls_at in {document["spec"].get("nodeName") for document in real.pods("web")}
