"""Impersonation, completion and refused workloads, against the real API server and controllers."""

import pytest

import berth
from tests.cli.test_completion import offered
from tests.manifests.scenarios import workload
from tests.release.in_the_release import rules_to_plan
from tests.release.test_json import berth as run
from tests.support.faults import WEBHOOK, denying_webhook
from tests.support.objects import deployment, job, node, pod
from tests.support.waiting import wait_until

CONTROLLERS = ("deployment", "replicaset", "statefulset", "daemonset", "job")


@pytest.fixture(scope="module")
def kubeconfig(api, plane):
    api.ensure_namespace("shop")
    api.create_all([node("a"), deployment("web", 0, namespace="shop"), pod("big", namespace="shop", cpu=9)])
    return plane.kubeconfig


def test_as_reads_with_the_rights_of_another_user(kubeconfig, capsys):
    with pytest.raises(berth.InputError, match='User "alice" cannot list resource "nodes"'):
        berth.load(kubeconfig=kubeconfig, as_user="alice")
    admin = "--kubeconfig", kubeconfig, "--as", "alice", "--as-group", "dev", "--as-group", "system:masters"
    status, output = run("explain", *admin, "--as-uid", "7")
    assert status == 1 and b", as alice)" in output
    assert run("snapshot", "--kubeconfig", kubeconfig, "--as", "alice")[0] == 2
    assert run("plan", "--kubeconfig", kubeconfig, "--as-group", "system:masters")[0] == 2
    assert "--as: is needed for --as-group" in capsys.readouterr().err


@pytest.mark.parametrize(("typed", "want"), [("explain -n shop", "big deploy/web"), ("plan --drain", "a")])
def test_names_are_completed_from_the_cluster(kubeconfig, typed, want):
    command, *rest = typed.split()
    assert offered("berth", command, "--kubeconfig", str(kubeconfig), *rest, "") == want


def test_a_deployment_that_a_webhook_denies_is_in_the_triage(api, kubeconfig, namespace):
    with denying_webhook(api, namespace):
        api.create(deployment("denied", 3, namespace=namespace))
        wait_until(lambda: any(found["status"].get("conditions") for found in api.list("ReplicaSet", namespace)))
        [row] = berth.explain(berth.load(kubeconfig=kubeconfig, namespace=namespace)).triage
    assert (row.pods, row.cause) == (3, f"refused by webhook {WEBHOOK}")


def test_other_kinds_denials_are_read_from_their_events_if_those_may_be_listed(api, kubeconfig, namespace):
    kinds = "StatefulSet", "DaemonSet"
    api.create(workload("StatefulSet", "partial", namespace=namespace, fields={"podManagementPolicy": "Parallel"}))
    wait_until(lambda: api.list("Pod", namespace))
    with denying_webhook(api, namespace):
        api.patch("StatefulSet", "partial", {"spec": {"replicas": 3}}, namespace)
        api.create_all(workload(kind, kind.lower(), namespace=namespace) for kind in kinds)
        api.create(job("job", namespace=namespace))
        failed = {"namespace": namespace, "fields": "reason=FailedCreate"}
        wait_until(lambda: len({event["involvedObject"]["uid"] for event in api.list("Event", **failed)}) == 4)
        result = berth.explain(berth.load(kubeconfig=kubeconfig, namespace=namespace))
        limited = api.service_account_kubeconfig("no-events", rules_to_plan())
        assert [it.name for it in berth.explain(berth.load(kubeconfig=limited, namespace=namespace)).pods] == [
            "partial-0"
        ]
    row = result.triage[0]
    assert (result.verdict, row.pods, row.cause) == ("does-not-fit", 5, f"refused by webhook {WEBHOOK}")
    assert {name.name for name in row.workloads} == {"partial", "statefulset", "daemonset", "job"}
