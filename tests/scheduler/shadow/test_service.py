"""`berth scheduler --shadow` beside the real kube-scheduler."""

import pytest

from tests.scheduler.shadow.churn import TAINT, churn, counts, start_shadow
from tests.support.objects import node, pod
from tests.support.processes import run_berth
from tests.support.waiting import wait_until


@pytest.fixture(scope="module")
def kube_scheduler(plane):
    """Serves default-scheduler as usual, and two profiles of which shadow mode is told only the names."""
    ssd = {"nodeSelectorTerms": [{"matchExpressions": [{"key": "disk", "operator": "In", "values": ["ssd"]}]}]}
    added = {"addedAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": ssd}}
    profiles = [
        {"schedulerName": "default-scheduler"},
        {"schedulerName": "lax", "plugins": {"filter": {"disabled": [{"name": "TaintToleration"}]}}},
        {"schedulerName": "strict", "pluginConfig": [{"name": "NodeAffinity", "args": added}]},
    ]
    return plane.start_scheduler({"profiles": profiles, "clientConnection": {"qps": 500, "burst": 500}})


@pytest.fixture(autouse=True)
def _empty(api):
    yield
    api.delete_all("Pod", "Node")


def test_it_agrees_with_kube_scheduler_under_churn_and_writes_nothing(plane, api, processes, kube_scheduler):
    shadow = start_shadow(plane, api, processes)
    churn(api, 100)
    wait_until(lambda: counts(shadow)["agree"] >= 60 and not shadow.metric("berth_shadow_unsettled"))
    assert shadow.metric("berth_shadow_binds_total", among_best="true")
    assert shadow.stop() == 0
    assert " 0 disagree, " in shadow.log
    assert "forbidden" not in shadow.log.lower()
    assert not [lease for lease in api.list("Lease") if "berth" in lease["metadata"]["name"]]


def test_it_disagrees_with_a_scheduler_that_is_configured_otherwise(plane, api, processes, kube_scheduler, tmp_path):
    config = tmp_path / "config.yaml"
    config.write_text(
        "{apiVersion: kubescheduler.config.k8s.io/v1, kind: KubeSchedulerConfiguration,"
        " profiles: [{schedulerName: lax}, {schedulerName: strict}]}"
    )
    api.create(node("a", taints=[TAINT]))
    shadow = start_shadow(plane, api, processes, "--scheduler-config", config)
    api.create(pod("intruder", schedulerName="lax"))
    wait_until(lambda: api.placements()["intruder"])
    api.create(pod("refused", schedulerName="strict", tolerations=[TAINT]))
    wait_until(lambda: counts(shadow)["disagree"] == 2)
    shadow.wait_for_log("scheduler='bound it to a' berth='does not fit a: does not tolerate the taint dedicated")
    shadow.wait_for_log("node affinity").wait_for_log("berth='fits a'")


def test_pending_pods_get_advice_once_and_again_when_it_changes(plane, api, processes, namespace):
    def advice(name):
        events = api.list("Event", namespace, fields=f"reason=PlacementAdvice,involvedObject.name={name}")
        return [(event["message"], event.get("series")) for event in events]

    api.create(node("a", cpu=2))
    api.create_all([pod(f"big-{number}", namespace=namespace, cpu=3) for number in range(3)])
    shadow = start_shadow(plane, api, processes, "--explain-pending")
    [(first, _)] = wait_until(lambda: advice("big-0") and advice("big-1") and advice("big-2"))
    assert "Fix: lower the cpu request of container main from 3 to 2 (it then fits a)." in first
    assert shadow.metric("berth_shadow_advice_total") == 1
    api.patch("Node", "a", {"metadata": {"labels": {"changes": "nothing"}}})
    wait_until(lambda: shadow.metric("berth_shadow_advice_total") == 2)
    api.create(pod("other", nodeName="a", cpu=1))
    wait_until(lambda: len(advice("big-0")) > 1)
    [unchanged, (second, _)] = advice("big-0")
    assert unchanged == (first, None) and "from 3 to 1 " in second


@pytest.mark.parametrize("flags", [["--explain-pending"], ["--shadow", "--replace-kube-scheduler"]])
def test_flags_that_do_not_go_together_are_refused(flags):
    done = run_berth("scheduler", *flags)
    assert done.returncode == 2 and "--shadow" in done.stderr
