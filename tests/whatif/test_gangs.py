"""`plan`, `explain` and `capacity` on gangs, in each way of naming one."""

import json

import pytest

import berth
from berth.kube.clock import timestamp
from berth.manifests.scheduler_config import read_scheduler_config
from berth.model.gangs import GANG_SIZE
from tests.engine.engines import arguments, config
from tests.nodegroups.builders import entry
from tests.support.gangs import COSCHEDULING, RACK, VOLCANO, gang_job, in_group, joined, members, pod_group, racks
from tests.support.objects import deployment, job, node, pod
from tests.whatif.questions import priority_class, running, served, simulate, write
from tests.whatif.test_dumps import snapshot_of

NO_RACK = "gang default/train: 12 of 16 fit; rack-a has room for 12 and rack-b for 9."
GROUPS = {
    COSCHEDULING: {"minMember": 3},
    VOLCANO: {"minMember": 3, "queue": "default"},
    "scheduling.k8s.io/v1beta1": {"schedulingPolicy": {"gang": {"minCount": 3}}},
    "scheduling.k8s.io/v1alpha2": {"schedulingPolicy": {"gang": {"minCount": 3}}},
}


def grouped(api_version, count=3):
    return [in_group(pod(f"p{index}", cpu=1, schedulerName="berth"), api_version, "g") for index in range(count)]


def test_every_what_if_tells_how_much_room_each_rack_has():
    simulation = simulate(*racks(a=12, b=9), gang_job("train", 16, cpu=1, required=RACK))
    plan, explanation, [headroom] = (
        berth.plan(simulation),
        berth.explain(simulation),
        berth.capacity(simulation).workloads,
    )
    messages = [each.message for each in (*plan.pods, *explanation.pods, headroom)]
    assert len(messages) == 33 and all(message.startswith(NO_RACK) for message in messages)
    assert (plan.verdict, explanation.verdict, headroom.more) == ("does-not-fit", "does-not-fit", 0)
    assert explanation.pods[0].fixes == ()


def test_a_gang_that_fits_has_one_rack_and_capacity_counts_the_largest():
    simulation = simulate(*racks(a=12, b=9), gang_job("train", 8, cpu=1, required=RACK))
    for answer in (berth.plan(simulation), berth.explain(simulation)):
        assert answer.fits and {each.node[0] for each in answer.pods} == {"b"}
        assert [finding.code for finding in answer.findings] == ["gang-scheduler"]
    assert berth.capacity(simulation).workloads[0].more == 12


@pytest.mark.parametrize("api_version", GROUPS)
def test_a_pod_group_sets_the_minimum(api_version):
    documents = [pod_group(api_version, "g", **GROUPS[api_version]), *grouped(api_version)]
    assert berth.plan(simulate(*racks(a=3), *documents)).verdict == "fits"
    plan = berth.plan(simulate(*racks(a=2), *documents))
    assert plan.verdict == "does-not-fit" and all("2 of 3 fit" in each.message for each in plan.pods)


def test_upstreams_topology_constraint_is_required():
    version, constraints = "scheduling.k8s.io/v1beta1", {"topology": [{"key": RACK}]}
    group = pod_group(version, "g", schedulingConstraints=constraints, **GROUPS[version])
    assert "rack-a has room for 2" in berth.plan(simulate(*racks(a=2, b=2), group, *grouped(version))).pods[0].message


def test_min_resources_must_be_free_though_only_the_driver_exists():
    group = pod_group(VOLCANO, "g", minMember=1, minResources={"cpu": 3, "count/pods": "3"})
    plan = berth.plan(simulate(*racks(a=3), group, *grouped(VOLCANO, 1)))
    assert plan.fits and "gang-later-pods" in [finding.code for finding in plan.findings]
    [driver] = berth.plan(simulate(*racks(a=2), group, *grouped(VOLCANO, 1))).pods
    assert driver.message == "gang default/g: its minResources ask for 3 cpu, and 2 is free."


def test_a_missing_group_is_a_failure_unless_the_dump_may_only_lack_it():
    other_api = pod_group(VOLCANO, "g", minMember=1)
    plan = berth.plan(simulate(*racks(a=3), other_api, *grouped(COSCHEDULING)))
    assert plan.verdict == "does-not-fit" and "not found in podgroups.scheduling.x-k8s.io" in plan.pods[0].message
    dump = [*map(served, racks(a=3)), *map(served, grouped(COSCHEDULING))]
    assert berth.explain(simulate(*dump)).verdict == "unknown"


def test_explain_names_the_victims_of_the_whole_gang():
    low = [served(pod(f"low{index}", cpu=1, nodeName=f"a{index}"), phase="Running") for index in range(2)]
    gang = members("g", 2, cpu=1, priorityClassName="high")
    explanation = berth.explain(simulate(*map(served, racks(a=2)), *low, priority_class("high", 9), *gang))
    assert [sorted(each.preemption.victims) for each in explanation.pods] == [["default/low0", "default/low1"]] * 2


def test_a_drained_member_is_replaced_only_within_its_rack():
    owner = ("StatefulSet", "unknown")
    pods = [served(each, owner, phase="Running") for each in members("g", 2, cpu=1, required=RACK)]
    for index, each in enumerate(pods):
        each["spec"]["nodeName"] = f"a{index}"
    [moved] = berth.plan(simulate(*map(served, racks(a=3, b=1)), *pods), drain=["a0"]).pods
    assert moved.node == "a2"
    [stuck] = berth.plan(simulate(*map(served, racks(a=2, b=1)), *pods), drain=["a0"]).pods
    assert "1 of 2 fit; rack-a has room for 1." in stuck.message


def test_a_plan_grows_node_groups_for_a_whole_gang(tmp_path):
    groups = tmp_path / "groups.json"
    template = {"allocatable": {"cpu": "1", "memory": "1Gi"}, "labels": {RACK: "new"}}
    groups.write_text(json.dumps({"node_groups": [entry(max_nodes=3, template=template)]}))
    for size, fits, added in ((3, True, 3), (4, False, 0)):
        plan = berth.plan(simulate(*racks(a=1), gang_job("train", size, cpu=1, required=RACK), nodegroups=groups))
        assert (plan.fits, sum("/" in (each.node or "") for each in plan.pods)) == (fits, added)


def test_a_snapshot_keeps_gangs(tmp_path):
    cluster = [*racks(a=2), pod_group(VOLCANO, "g", minMember=3), *grouped(VOLCANO), gang_job("train", 3, cpu=1)]
    dump = write(tmp_path / "dump.json", *map(served, cluster))
    simulation = berth.load(snapshot_of(dump, timestamp()), offline=True)
    assert "2 of 3 fit" in berth.explain(simulation, "p0").pods[0].message
    assert "2 of 3 fit" in berth.capacity(simulation, "job/train").workloads[0].message


def test_a_configuration_may_name_coscheduling(tmp_path):
    enabled = {"enabled": [{"name": "Coscheduling"}]}
    plugins = {"multiPoint": enabled, "queueSort": enabled | {"disabled": [{"name": "*"}]}}
    path = tmp_path / "config.json"
    path.write_text(json.dumps(config({"plugins": plugins} | arguments("Coscheduling", permitWaitingTimeSeconds=10))))
    assert read_scheduler_config(path).profiles
    assert berth.plan(simulate(*racks(a=2), gang_job("train", 2, cpu=1), scheduler_config=path)).fits


@pytest.mark.parametrize(("required", "removed"), [(None, 1), (RACK, 0)])
def test_consolidate_keeps_a_gang_in_its_rack(required, removed):
    """The node of the other rack cannot go, and has room for one member."""
    workload, replica_set, *pods = running("g", ["a0", "a1"], cpu=1)
    for each in (workload, replica_set, *pods):
        joined(each, "g", 2, required=required)
    pinned = served(pod("pinned", nodeName="b0"), phase="Running")
    cluster = [*map(served, racks(a=2, b=1)), pinned, workload, replica_set, *pods]
    assert len(berth.consolidate(simulate(*cluster)).remove) == removed


def test_capacity_does_not_pass_a_job_that_is_smaller_than_its_gang():
    answer = berth.capacity(simulate(*racks(a=9), joined(job("train", 2, cpu=1), "train", 3)))
    assert answer.verdict == "does-not-fit" and "2 of 3 exist" in answer.workloads[0].runs_out


@pytest.mark.parametrize(("policy", "verdict"), [("OrderedReady", "does-not-fit"), ("Parallel", "fits")])
@pytest.mark.parametrize("question", [berth.plan, berth.explain, berth.capacity])
def test_a_stateful_set_is_a_gang_only_if_it_creates_its_pods_together(question, policy, verdict):
    workload = joined(deployment("db", 3, cpu=1), "db", 3) | {"kind": "StatefulSet"}
    workload["spec"]["podManagementPolicy"] = policy
    assert question(simulate(*racks(a=9), workload)).verdict == verdict


def test_a_gang_is_given_no_fix_that_would_place_only_one_member():
    simulation = simulate(*racks(a=1), gang_job("train", 3, cpu=2))
    for explained in (berth.plan(simulation).unplaced[0], berth.explain(simulation).pods[0]):
        assert explained.fixes == () and explained.message.startswith("gang default/train: 0 of 3 fit")


def test_a_size_without_a_gang_gets_a_warning():
    lone = pod("p")
    lone["metadata"]["annotations"] = {GANG_SIZE: "2"}
    assert [finding.code for finding in berth.plan(simulate(*racks(a=1), lone)).findings] == ["gang-unnamed"]


def test_capacity_cannot_tell_if_the_search_stops_at_its_limit():
    cluster = [node(f"n{index}", cpu=f"{10_000 + index}m") for index in range(12)]
    jobs = [joined(job(f"j{index}", 1, cpu=f"{5_100 + index}m"), "g", 13) for index in range(13)]
    answer = berth.capacity(simulate(*cluster, *jobs), "job/j0")
    assert answer.verdict == "unknown" and "gang-search-limit" in [finding.code for finding in answer.findings]
