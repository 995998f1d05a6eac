"""Single scans against a real API server, with a cloud in memory and a clock that the test sets."""

import pytest
from prometheus_client import REGISTRY
from structlog.testing import capture_logs

from berth.autoscaler.provider import CloudError
from berth.nodegroups.group import Machine
from berth.nodegroups.taints import REMOVING_TAINT, TAINT
from tests.autoscaler.rig import budget, event, is_evicted, running, taints
from tests.nodegroups.builders import NOW, SIZE, group, node, nodes, one_on_each, pod, pods, taint
from tests.support.gangs import joined
from tests.support.waiting import until

OTHER = {"key": "example.com/other", "effect": "NoSchedule"}


async def test_nodes_that_escalator_tainted_are_untainted_with_no_call_to_the_cloud(start, api):
    busy = nodes(4)
    rig = await start([group()], busy, nodes(5, first=4, tainted_for=300), one_on_each(busy, cpu=4), pods(3, cpu=1))
    await rig.scan()
    assert sorted(map(len, taints(api).values())) == [0] * 7 + [1] * 2
    assert rig.cloud.calls == []
    assert "cpu requests are 118.8% of capacity, above 70%" in (await event(api, "Untainted"))[1]


async def test_a_cloud_that_delivers_nothing_is_asked_once_in_ten_cool_downs(start, api):
    rig = await start([group(template=SIZE)], pods(4, cpu=1))
    for _ in range(11):
        await rig.scan(later=121)
    assert (rig.cloud.calls, rig.cloud.targets) == ([("grow", "batch", 2)], {"batch": 2})
    assert await event(api, "ScaledUp") == (
        "lease",
        "Grew the group (node group batch): from 0 to 2 nodes: 4 pods and no untainted node",
    )
    assert (await event(api, "TriggeredScaleUp"))[0].startswith("pod-")
    await event(api, "NodesOverdue")


async def test_a_refusal_leads_to_a_backoff_and_another_group(start):
    rig = await start([group("spot", template=SIZE, priority=1), group("steady", template=SIZE)], pod("p", None, cpu=1))
    rig.cloud.broken["grow", "spot"] = CloudError("no capacity")
    for _ in range(3):
        await rig.scan(later=60)
    assert rig.cloud.calls == [("grow", "spot", 1), ("grow", "steady", 1)]


async def test_one_groups_failure_stops_no_other(start, api):
    rig = await start([group(name, min_nodes=1) for name in "abc"])
    rig.cloud.broken = {("describe", "a"): CloudError("no such group"), ("grow", "b"): RuntimeError("a bug")}
    await rig.scan()
    assert rig.cloud.targets == {"c": 1}
    assert "no such group" in (await event(api, "CloudUnreadable"))[1]


async def test_a_pod_that_no_group_could_take_gets_one_event(start, api):
    rig = await start([group(template=SIZE)], pod("huge", cpu=64))
    with capture_logs() as logs:
        await rig.scan()
        await rig.scan()
    name, message = await event(api, "NotTriggerScaleUp")
    assert (name, message.partition(" (needs")[0]) == ("huge", "no node group could take it: batch: Insufficient cpu")
    assert (sum(entry.get("pod") == "default/huge" for entry in logs), rig.cloud.calls) == (1, [])


@pytest.mark.parametrize("effect", ["NoSchedule", "PreferNoSchedule", "NoExecute"])
async def test_a_node_is_tainted_and_then_removed_after_the_soft_grace(start, api, effect):
    rig = await start([group(taint_effect=effect)], node("n"), pod("agent", on="n", owner="DaemonSet"))
    await rig.scan()
    await rig.scan(later=60)
    assert api.get("Node", "n")["spec"]["taints"] == [taint(NOW, effect)]
    await rig.scan(later=1)
    assert (taints(api), rig.cloud.calls) == ({}, [("remove", "n")])


async def test_another_writers_taint_is_never_lost(start, api):
    rig = await start([group()], node("n"))
    rig.just_before_deciding(lambda: api.patch("Node", "n", {"spec": {"taints": [OTHER]}}))
    await rig.scan()
    assert taints(api) == {"n": [OTHER["key"], TAINT]}
    api.create(pod("p", cpu=1, tolerations=[{"key": OTHER["key"], "operator": "Exists"}]))
    await rig.scan()
    assert taints(api) == {"n": [OTHER["key"]]}


async def test_a_pod_bound_just_before_the_taint_keeps_its_node(start, api):
    rig = await start([group()], node("n", tainted_for=61))
    rig.just_before_deciding(lambda: api.create(pod("late", "other", on="n")))
    await rig.scan()
    assert api.get("Pod", "late")
    assert (taints(api), rig.cloud.calls) == ({"n": [TAINT]}, [])


async def test_past_the_hard_grace_pods_are_evicted_under_their_budgets(start, api):
    guarded = running(pod("db", "other", on="n", labels={"app": "db"}))
    free = running(pod("free", "other", on="n"))
    rig = await start([group()], node("n", tainted_for=601), budget("db", {"app": "db"}), guarded, free)
    await rig.scan()
    assert "pod default/db: Cannot evict pod" in (await event(api, "EvictionRefused"))[1]
    await until(lambda: is_evicted(api, "free"))
    assert not is_evicted(api, "db")

    api.patch_status("PodDisruptionBudget", "db", {"disruptionsAllowed": 1, "currentHealthy": 2})
    await rig.scan()
    await until(lambda: is_evicted(api, "db"))
    assert rig.cloud.calls == []
    api.delete_all("Pod")
    await rig.scan()
    assert (taints(api), rig.cloud.calls) == ({}, [("remove", "n")])


async def test_a_group_may_opt_out_of_budgets(start, api):
    rig = await start([group(respect_disruption_budgets=False)], node("n", tainted_for=601), pod("p", "other", on="n"))
    await rig.scan()
    assert (taints(api), rig.cloud.calls) == ({}, [("remove", "n")])


async def test_a_node_that_the_cloud_will_not_remove_stops_no_other_and_can_be_used_again(start, api):
    rig = await start([group()], node("own", tainted_for=61))
    api.create(node("foreign", tainted_for=61))
    rig.cloud.broken["remove", "foreign"] = CloudError("not in this group")
    await rig.scan()
    assert "not in this group" in (await event(api, "RemovalFailed"))[1]
    api.create(pod("p", cpu=1))
    await rig.scan()
    assert (taints(api), rig.cloud.calls) == ({"foreign": []}, [("remove", "own")])


async def test_a_crash_after_terminating_is_finished_on_restart(start, api):
    def crash():
        raise RuntimeError("killed")

    first = await start([group()], node("n", tainted_for=61))
    first.cloud.after_remove = crash
    await first.scan()
    assert taints(api) == {"n": [TAINT, REMOVING_TAINT]}

    first.cloud.after_remove = lambda: None
    second = await start([group()], pod("p", cpu=1), cloud=first.cloud)
    await second.scan()
    assert (taints(api), second.cloud.calls) == ({}, [("remove", "n"), ("grow", "batch", 1)])


async def test_a_stale_cache_changes_nothing(start, api, plane, proxy, token):
    rig = await start(
        [group()], node("idle"), node("tainted", tainted_for=61), kubeconfig=proxy.kubeconfig(plane, token)
    )
    await rig.settle()
    proxy.cut()
    await until(lambda: rig.autoscaler.live.stale)
    skipped = REGISTRY.get_sample_value("berth_autoscaler_skipped_scans_total")
    proxy.restore()
    await rig.autoscaler.scan()
    assert REGISTRY.get_sample_value("berth_autoscaler_skipped_scans_total") == skipped + 1
    assert (taints(api), rig.cloud.calls) == ({"idle": [], "tainted": [TAINT]}, [])
    await rig.scan()
    assert taints(api) == {"idle": [TAINT]}


async def test_a_group_in_dry_mode_writes_nothing_beside_one_that_acts(start, api):
    documents = node("dry-idle", "dry"), node("dry-tainted", "dry", tainted_for=61), node("idle")
    rig = await start([group("dry", dry_mode=True), group()], *documents)
    await rig.scan()
    await rig.scan()
    assert (taints(api), rig.cloud.calls) == ({"dry-idle": [], "dry-tainted": [TAINT], "idle": [TAINT]}, [])
    assert REGISTRY.get_sample_value("escalator_node_group_tainted_nodes", {"node_group": "dry"}) == 2
    await event(api, "Tainted")
    assert [each["involvedObject"]["name"] for each in api.list("Event")] == ["idle"]


async def test_an_empty_node_goes_instead_of_a_busy_one_that_is_past_its_grace(start, api):
    documents = node("busy", tainted_for=601), running(pod("job", on="busy", cpu=2)), node("idle")
    rig = await start([group(min_nodes=1)], *documents)
    await rig.scan()
    assert taints(api) == {"busy": [], "idle": [TAINT]}
    await rig.scan(later=61)
    assert (rig.cloud.calls, is_evicted(api, "job")) == ([("remove", "idle")], False)


async def test_a_provider_that_drains_is_left_to_evict_and_to_delete_the_node(start, api):
    rig = await start([group()], node("n", tainted_for=601), running(pod("job", "other", on="n")))
    rig.cloud.machines["batch"]["test:///n"] = Machine(drained_by_provider=True)
    await rig.scan()
    api.patch("Node", "n", {"spec": {"unschedulable": True}})
    await rig.scan(later=60)
    assert (taints(api), rig.cloud.calls) == ({"n": [TAINT, REMOVING_TAINT]}, [("remove", "n")])
    assert not is_evicted(api, "job")
    del rig.cloud.machines["batch"]["test:///n"]
    await rig.scan(later=60)
    assert taints(api) == {}


async def test_a_machine_that_never_registers_is_terminated_and_the_pod_gets_another(start, api):
    busy = nodes(2)
    rig = await start([group(scale_up_threshold_percent=100)], busy, one_on_each(busy, cpu=3), pod("p", cpu=2))
    rig.cloud.machines["batch"]["test:///dead"], rig.cloud.targets["batch"] = Machine(), 3
    await rig.scan()
    await rig.scan(later=900)
    assert rig.cloud.calls == []
    await rig.scan(later=1)
    await rig.scan(later=301)
    assert rig.cloud.calls == [("terminate", "test:///dead"), ("grow", "batch", 1)]
    assert "test:///dead has not registered" in (await event(api, "DeleteUnregistered"))[1]


async def test_a_machine_that_registers_at_the_last_moment_stays(start, api):
    rig = await start([group()])
    rig.cloud.machines["batch"], rig.cloud.targets["batch"] = {"test:///late": Machine()}, 1
    await rig.scan()
    rig.just_before_deciding(lambda: api.create(node("late")))
    await rig.scan(later=901)
    assert rig.cloud.calls == []


async def test_a_groups_events_have_the_uid_of_the_lease(start, api):
    header = {"apiVersion": "coordination.k8s.io/v1", "kind": "Lease"}
    lease = api.apply(header | {"metadata": {"name": "lease", "namespace": "kube-system"}})
    rig = await start([group(min_nodes=1)])
    await rig.scan()
    found = await until(lambda: api.list("Event", fields="reason=ScaledUp"))
    assert found[0]["involvedObject"]["uid"] == lease["metadata"]["uid"]


async def test_a_new_node_has_the_attach_limit_of_the_groups_nodes(start, api):
    drivers = [{"name": "ebs.csi.aws.com", "nodeID": "limited", "allocatable": {"count": 2}}]
    csi_node = {"apiVersion": "storage.k8s.io/v1", "kind": "CSINode", "metadata": {"name": "limited"}}
    api.create(csi_node | {"spec": {"drivers": drivers}})
    with_disks = [
        pod(f"db-{index}", volumes=[{"name": "data", "awsElasticBlockStore": {"volumeID": f"vol-{index}"}}])
        for index in range(8)
    ]
    rig = await start([group()], node("limited"), with_disks)
    await rig.scan()
    assert rig.cloud.targets == {"batch": 4}


async def test_a_node_is_added_for_a_retry_in_a_gang_whose_other_members_have_succeeded(start, api):
    done, busy, retry = (joined(pod(name, cpu=4, on=on), "g", 3) for name, on in (("a", "n"), ("b", "n"), ("c", None)))
    rig = await start([group(template=SIZE, scale_up_threshold_percent=100)], node("n"), done, busy, retry)
    api.patch_status("Pod", "a", {"phase": "Succeeded"})
    await rig.scan()
    assert rig.cloud.calls == [("grow", "batch", 1)]
