"""Gangs on a real API server. Each node holds one pod."""

import itertools
import math
import random
from collections import Counter

import pytest

from tests.scheduler.turnstile import Turnstile
from tests.support.api import crd
from tests.support.gangs import COSCHEDULING, RACK, VOLCANO, in_group, members, pod_group, racks
from tests.support.waiting import wait_until


def definition(api_version):
    """Return a PodGroup's CRD with only the fields that Berth reads, typed as in the real one. Others are pruned."""
    group, _, version = api_version.partition("/")
    document = crd(group, "PodGroup", "podgroups", version=version)
    document["metadata"]["annotations"] = {"api-approved.kubernetes.io": "unapproved, for tests"}
    amount = {"x-kubernetes-int-or-string": True}
    fields = {
        "minMember": {"type": "integer", "format": "int32", "minimum": 1 if api_version == COSCHEDULING else 0},
        "minResources": {"type": "object", "additionalProperties": amount},
    }
    schema = {"type": "object", "properties": {"spec": {"type": "object", "properties": fields}}}
    document["spec"]["versions"][0]["schema"] = {"openAPIV3Schema": schema}
    return document


@pytest.fixture(scope="module")
def module_turnstile(plane, api):
    api.create(
        {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "metadata": {"name": "high"}, "value": 9}
    )
    for api_version in (COSCHEDULING, VOLCANO):
        api.install_crd(definition(api_version))
    with Turnstile(plane, api) as server:
        yield server
        server.shutdown()


@pytest.fixture
def turnstile(module_turnstile):
    yield module_turnstile
    module_turnstile.reset()


@pytest.fixture(scope="module")
def start(plane, token, module_processes, module_turnstile):
    def start_scheduler(*flags):
        kubeconfig = plane.write_kubeconfig(token=token)
        return module_processes.part("scheduler", "--kubeconfig", kubeconfig, "--no-leader-elect", *flags).wait_ready()

    return start_scheduler


def gang(scene, name, count, size=None, **options):
    return members(name, count, size, **{"namespace": scene.namespace, "schedulerName": "berth", "cpu": 1} | options)


def bound(scene, prefix):
    placed = scene.api.list("Pod", scene.namespace, fields="spec.nodeName!=")
    live = (each for each in placed if "deletionTimestamp" not in each["metadata"])
    return sorted(each["spec"]["nodeName"] for each in live if each["metadata"]["name"].startswith(prefix))


def wait_until_bound(scene, prefix, count):
    return wait_until(lambda: len(nodes := bound(scene, prefix)) == count and nodes, f"{count} of {prefix} to be bound")


@pytest.fixture(scope="class")
def scheduler(start):
    process = start("--gang-reserve-after", "1s")
    yield process
    process.stop()


class TestOneScheduler:
    def test_of_two_interleaved_gangs_with_room_for_one_one_is_whole(self, scene, see, scheduler):
        see(*racks(a=4, b=2))
        *pairs, last = zip(*(gang(scene, name, 4, required=RACK) for name in "xy"), strict=True)
        scene.api.create_all(itertools.chain(*pairs), workers=1)
        # A member of y that was still in the active queue when both gangs became complete would be tried before x.
        wait_until(lambda: scheduler.metric("scheduler_pending_pods", queue="unschedulable") == 6)
        scene.api.create_all(last, workers=1)
        assert wait_until_bound(scene, "x", 4) == ["a0", "a1", "a2", "a3"]
        why = "2 of 4 fit; rack-b has room for 2 and rack-a for 0."
        for index in range(4):
            scene.refusal(f"y-{index}", why)
            scene.event(f"y-{index}", "FailedScheduling", why)
        assert bound(scene, "y") == []
        for index in range(4):
            scene.delete(f"x-{index}")
        wait_until_bound(scene, "y", 4)

    @pytest.mark.parametrize("api_version", [COSCHEDULING, VOLCANO])
    def test_members_wait_for_their_pod_group_and_its_min_resources(self, scene, see, api_version):
        see(*racks(a=2))
        scene.api.create_all(in_group(scene.document(f"p{index}", cpu=1), api_version, "g") for index in range(2))
        scene.refusal("p0", "its PodGroup is not found")
        path = f"/apis/{api_version}/namespaces/{scene.namespace}/podgroups"
        group = pod_group(api_version, "g", scene.namespace, minMember=2, minResources={"cpu": 3, "memory": "1Gi"})
        scene.api.request("POST", path, group)
        scene.refusal("p1", "its minResources ask for 3 cpu, and 2 is free")
        scene.api.create_all(racks(b=1))
        wait_until_bound(scene, "p", 2)

    def test_a_driver_waits_while_another_has_yet_to_create_its_executors(self, scene, see):
        see(*racks(a=5))
        path = f"/apis/{VOLCANO}/namespaces/{scene.namespace}/podgroups"
        for name in "xy":
            scene.api.request(
                "POST", path, pod_group(VOLCANO, name, scene.namespace, minMember=1, minResources={"cpu": 3})
            )
        scene.api.create(in_group(scene.document("x", cpu=1), VOLCANO, "x"))
        scene.node_of("x")
        scene.api.create(in_group(scene.document("y", cpu=1), VOLCANO, "y"))
        scene.refusal("y", "2 is held for gangs that are starting")
        scene.delete("x")
        scene.node_of("y")

    def test_no_pod_is_preempted_if_the_bind_of_any_member_would_be_refused(self, scene, see, turnstile):
        see(*racks(a=3), *(scene.document(f"low-{index}", cpu=1, nodeName=f"a{index}") for index in range(3)))
        turnstile.denied = {"high-1"}
        scene.api.create_all(gang(scene, "high", 3, priorityClassName="high"), workers=1)
        wait_until(lambda: any("denied" in event["message"] for event in scene.api.list("Event", scene.namespace)))
        assert len(bound(scene, "low")) == 3

    def test_with_a_minimum_of_one_a_member_that_does_not_fit_holds_up_no_other(self, scene, see):
        see(*racks(a=1))
        sizes = {"small": 1, **{f"big-{index}": 2 for index in range(4)}}
        scene.api.create_all(in_group(scene.document(name, cpu=cpu), VOLCANO, "g") for name, cpu in sizes.items())
        for name in sizes:
            scene.refusal(name, "its PodGroup is not found")
        path = f"/apis/{VOLCANO}/namespaces/{scene.namespace}/podgroups"
        scene.api.request("POST", path, pod_group(VOLCANO, "g", scene.namespace, minMember=1))
        scene.node_of("small")
        for index in range(4):
            scene.refusal(f"big-{index}", "Insufficient cpu")

    def test_a_large_gang_starts_under_a_steady_stream_of_small_pods(self, scene, see, scheduler):
        see(*racks(a=5))
        names = (f"small-{index}" for index in itertools.count())
        for name in itertools.islice(names, 5):
            scene.pod(name, cpu=1)
        wait_until_bound(scene, "small", 5)
        scene.api.create_all([*gang(scene, "large", 4), *gang(scene, "never", 6)])
        scene.refusal("large-0", "0 of 4 fit")

        def churn():
            """A small pod comes, and the oldest that runs ends."""
            scene.pod(next(names), cpu=1)
            running = [name for name, node in scene.api.placements(scene.namespace).items() if node and "small" in name]
            if len(running) + len(bound(scene, "large")) == 5 or scheduler.metric("berth_gangs", state="reserving"):
                for name in sorted(running, key=lambda name: int(name.rpartition("-")[2]))[:1]:
                    scene.delete(name.rpartition("/")[2])
            return len(bound(scene, "large")) == 4

        wait_until(churn)
        wait_until_bound(scene, "small", 1)
        assert not any(each["status"].get("nominatedNodeName") for each in scene.api.list("Pod"))

    def test_reserved_room_is_kept_only_from_later_pods(self, scene, see, scheduler):
        see(*racks(a=3), *(scene.document(f"old-{index}", cpu=1, nodeName=f"a{index}") for index in range(3)))
        scene.pod("earlier", cpu=1)
        scene.refusal("earlier")
        scene.api.create_all(gang(scene, "g", 3))
        wait_until(lambda: scheduler.metric("berth_gangs", state="reserving"))
        scene.delete("old-0")
        assert scene.node_of("earlier") == "a0"
        scene.delete("old-1")
        scene.refusal("g-0", "1 of 3 fit")
        scene.pod("later", cpu=1)
        scene.refusal("later", "3 Insufficient cpu")
        scene.refusal("later", "reserved for a gang")

    def test_the_room_of_a_refused_bind_and_of_a_lost_member_is_kept(self, scene, see, turnstile):
        see(*racks(a=3))
        turnstile.denied = {"g-1"}
        scene.api.create_all(gang(scene, "g", 3))
        scene.refusal("g-1", "denied", reason="SchedulerError")
        wait_until_bound(scene, "g", 2)
        scene.pod("stranger", cpu=1)
        scene.refusal("stranger", "Insufficient cpu")
        turnstile.denied = set()
        home = scene.node_of("g-1")
        scene.delete("g-1")
        scene.pod("another", cpu=1)
        scene.refusal("another", "Insufficient cpu")
        scene.api.create_all(gang(scene, "g", 1, 3, first=3))
        assert scene.node_of("g-3") == home

    def test_a_gang_whose_binds_are_all_refused_holds_no_room(self, scene, see, turnstile):
        see(*racks(a=2))
        turnstile.denied = {"g-0", "g-1"}
        scene.api.create_all(gang(scene, "g", 2))
        wait_until(lambda: turnstile.calls)
        scene.pod("other", cpu=1)
        scene.node_of("other")

    def test_a_retry_counts_the_members_that_have_succeeded(self, scene, see):
        see(*racks(a=2), *gang(scene, "g", 2, 3, nodeName="a0", cpu=0))
        scene.api.patch_status("Pod", "g-0", {"phase": "Succeeded"}, scene.namespace)
        scene.api.create_all(gang(scene, "g", 1, 3, first=2))
        scene.node_of("g-2")

    def test_a_gang_preempts_one_whole_gang_and_waits_for_it_to_end(self, scene, see):
        see(*racks(a=4))
        scene.api.create_all([*gang(scene, "v", 2), *gang(scene, "w", 2)])
        wait_until_bound(scene, "", 4)
        scene.api.create_all(gang(scene, "high", 2, priorityClassName="high"))
        wait_until_bound(scene, "", 2)
        victims = [each for each in scene.api.list("Pod") if "deletionTimestamp" in each["metadata"]]
        assert len({each["metadata"]["name"][0] for each in victims}) == 1
        homes = sorted(each["spec"]["nodeName"] for each in victims)
        wait_until(
            lambda: sorted(scene.get(f"high-{at}")["status"].get("nominatedNodeName", "") for at in (0, 1)) == homes
        )
        for victim in victims:
            scene.delete(victim["metadata"]["name"])
        assert wait_until_bound(scene, "high", 2) == homes
        assert len(bound(scene, "")) == 4


def test_an_incomplete_gang_is_reported_and_released_if_the_flag_asks(scene, start):
    scene.api.create_all([*racks(a=1), *gang(scene, "g", 1, 2, nodeName="a0"), *gang(scene, "g", 1, 2, first=1)])
    scheduler = start("--gang-release-after", "1s")
    scene.event("g-1", "GangIncomplete", "Only 1 of the 2 members")
    scene.event("g-0", "GangReleased")
    assert bound(scene, "g") == [] and scheduler.metric("berth_gangs_released_total") >= 1
    scheduler.stop()


def test_a_gang_stops_waiting_for_a_deployments_pod(scene, start):
    service = scene.document("service", cpu=1, nodeName="a0")
    owner = {"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "service", "uid": "service", "controller": True}
    service["metadata"]["ownerReferences"] = [owner]
    scene.api.create_all([*racks(a=2), service, *gang(scene, "g", 2)])
    scheduler = start("--gang-reserve-after", "0s", "--gang-wait-for-services", "2s")
    scene.refusal("g-0", "1 of 2 fit")
    scene.pod("later", cpu=1)
    assert scene.node_of("later") == "a1"
    scheduler.stop()


def test_min_resources_are_held_only_for_a_while(scene, start):
    path = f"/apis/{VOLCANO}/namespaces/{scene.namespace}/podgroups"
    for name in "xy":
        scene.api.request("POST", path, pod_group(VOLCANO, name, scene.namespace, minMember=1, minResources={"cpu": 3}))
    scene.api.create_all([*racks(a=5), *(in_group(scene.document(name, cpu=1), VOLCANO, name) for name in "xy")])
    scheduler = start("--gang-hold-min-resources", "1s")
    scene.event("y", "FailedScheduling", "held for gangs that are starting")
    wait_until_bound(scene, "", 2)
    scheduler.stop()


@pytest.mark.parametrize("kills", [2, pytest.param(100, marks=[pytest.mark.long, pytest.mark.timeout(1800)])])
def test_no_kill_leaves_a_gang_partly_bound(scene, start, turnstile, kills):
    """Each scheduler is killed after a random number of binds, and urgent pods then compete for the gang's room."""
    dice = random.Random(kills)
    scene.api.create_all(racks(a=6, b=6))
    first = {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "metadata": {"name": "first"}, "value": 5}
    scene.api.apply(first | {"preemptionPolicy": "Never"})
    scheduler = start()
    for _ in range(kills):
        turnstile.reset()  # Pods of the same names passed it in the last round.
        turnstile.allowance = allowance = dice.choice([1, 2, 3, 4, 6, 7, 8, 9])
        pods = [each for name in "xyz" for each in gang(scene, name, 5, required=RACK)]
        scene.api.create_all(dice.sample(pods, len(pods)))
        # Two gangs fit, so there are ten binds.
        wait_until(lambda n=allowance: turnstile.held >= 10 - n and len(bound(scene, "")) == n)
        scheduler.kill()
        turnstile.denied = {each["metadata"]["name"] for each in pods}
        held, turnstile.allowance = turnstile.held, math.inf
        turnstile.release()
        wait_until(lambda held=held: turnstile.answered >= held)
        turnstile.reset()
        rival = {"preemptionPolicy": "Never", "priorityClassName": "first"}
        scene.api.create_all(scene.document(f"rival-{index}", cpu=1, **rival) for index in range(12))
        started = {name for name in "xyz" if bound(scene, name)}
        assert any(len(bound(scene, name)) < 5 for name in started)
        scheduler = start()
        wait_until_bound(scene, "", 12)
        placed = {name: Counter(node[0] for node in bound(scene, name)) for name in "xyz"}
        assert {name: list(nodes.values()) for name, nodes in placed.items() if nodes} == {
            name: [5] for name in started
        }
        # Pending pods go first. One that got a node now could reach the turnstile in the next round.
        scene.api.request("DELETE", scene.api.path("Pod", namespace=scene.namespace), fieldSelector="spec.nodeName=")
        scene.api.delete_all("Pod")
        wait_until(lambda one=scheduler: not one.metric("scheduler_cache_size", type="pods"))
    scheduler.stop()
