import json
import time
from functools import partial

import pytest

import berth
from berth.report.reasons import failure_lines
from berth.report.triage import triage_table
from berth.whatif.causes import cause_in_message
from berth.whatif.inputs import gather
from berth.whatif.snapshot import snapshot_lines
from tests.manifests.scenarios import claim_template, cron_job, thing, workload
from tests.simulator.test_changes import DEAD, A, owned, quota
from tests.support.objects import anti_affinity, deployment, job, node, pod, term
from tests.whatif.on_call import GPU, forty_pending, live, namespace, nodes, refused
from tests.whatif.questions import priority_class, served, simulate, write

HOUR = 3600


def rows(result):
    return [(row.pods, row.cause, [name.name for name in row.workloads]) for row in result.triage]


def test_forty_pods_have_five_causes_and_the_largest_is_first():
    result = berth.explain(simulate(*forty_pending()))
    assert rows(result) == [
        (15, "Insufficient cpu", ["checkout", "search", "etl"]),
        (10, "untolerated taint dedicated:NoSchedule", ["trainer"]),
        (7, "nodeSelector needs disk=ssd", ["kafka"]),
        (5, "pod anti-affinity", ["cache"]),
        (3, "persistentvolumeclaim not found", ["reports"]),
    ]
    assert [row.waiting_seconds for row in result.triage] == [3 * HOUR, 0.75 * HOUR, 72 * HOUR, 3 * HOUR, 3 * HOUR]
    assert [row.fix for row in result.triage] == [
        "lower the cpu request of container main from 3 to 2",
        "tolerate the taint dedicated:NoSchedule",
        "drop disk=ssd from its nodeSelector",
        "add a node like worker-a",
        "There is no claim gone in namespace data.",
    ]


def test_workloads_with_no_pods_are_listed_and_fail_even_from_a_snapshot(tmp_path):
    dump = write(tmp_path / "dump.json", *nodes(), *refused())
    saved = tmp_path / "saved.json"
    saved.write_bytes(b"".join(snapshot_lines(gather(dump)[0], cluster="", taken_at="2026-01-01T12:00:00Z")))
    for path, denial in ((dump, "refused by webhook validate.kyverno.svc"), (saved, "not created: FailedCreate")):
        result = berth.explain(berth.load(path))
        assert result.verdict == "does-not-fit"
        assert rows(result) == [
            (6, "exceeded quota billing/compute (requests.cpu)", ["invoices"]),
            (2, "refused by Pod Security (baseline)", ["agent"]),
            (1, denial, ["wiki"]),
        ]
        assert result.triage[0].fix.startswith("raise requests.cpu in ResourceQuota billing/compute: 2 of 2 is used")
        assert result.triage[2].waiting_seconds == 3 * HOUR


def test_a_denial_that_only_the_replica_set_reports_fails_a_named_workload_too():
    simulation = simulate(*nodes(), *refused())
    assert "images must be signed" in berth.explain(simulation, "deploy/wiki").pods[0].message
    [headroom] = berth.capacity(simulation, "deploy/wiki").workloads
    assert (headroom.wanted, headroom.more, headroom.enough) == (1, 0, False)


def test_a_workload_whose_pods_were_not_read_is_not_sure_to_be_refused():
    without_pods = [document for document in refused() if document["kind"] != "Pod"]
    assert berth.explain(simulate(*nodes(), *without_pods)).verdict == "unknown"


def test_only_a_workload_that_wants_pods_is_refused_and_any_number_is_counted():
    ended = served(job("ended", namespace="billing", cpu=1), conditions=[{"type": "Failed", "status": "True"}])
    suspended = served(job("held", namespace="billing", cpu=1, job_spec={"suspend": True}))
    stale = live("tools", "mended", ["worker-a"], failure="an old denial")
    full, *_ = refused()
    assert berth.explain(simulate(*nodes(), full, ended, suspended, *stale)).triage == ()
    agents = deployment("agents", namespace="billing", cpu=1) | {"kind": "DaemonSet"}
    result = berth.explain(simulate(*nodes(), full, served(agents), *live("billing", "typo", replicas=10**9, cpu=1)))
    assert rows(result) == [(10**9 + 3, "exceeded quota billing/compute (requests.cpu)", ["typo", "agents"])]


@pytest.mark.parametrize(
    ("age", "status", "options", "is_listed"),
    [
        (HOUR, {}, {}, True),
        (5, {}, {}, False),
        (HOUR, {"failed": 1}, {}, False),
        (HOUR, {}, {"selector": "app=other"}, False),
    ],
    ids=["old", "just created", "backing off", "not selected"],
)
def test_a_workload_with_no_pod_for_no_known_reason_has_a_row(tmp_path, age, status, options, is_listed):
    silent = served(job("silent", 2), **status)
    silent["metadata"]["creationTimestamp"] = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(2 * HOUR - age))
    items = [served(node("a")), served(pod("other", labels={"app": "other"}, nodeName="a")), silent]
    header = {"apiVersion": "kube-berth.io/v1", "kind": "Snapshot", "complete": True, "takenAt": "1970-01-01T02:00:00Z"}
    (tmp_path / "saved.json").write_text(json.dumps(header | {"items": items}))
    simulation = berth.load(tmp_path / "saved.json", **options)
    found = berth.explain(simulation).triage
    named = [] if options else [berth.explain(simulation, "job/silent"), berth.capacity(simulation, "job/silent")]
    assert {result.verdict for result in (berth.explain(simulation), *named)} == {"unknown" if is_listed else "fits"}
    want = 2, "not created, for no known reason", HOUR, "see `kubectl describe job -n default silent`"
    assert [(row.pods, row.cause, row.waiting_seconds, row.fix) for row in found] == [want] * is_listed


def limited(*documents, **hard):
    return [A, quota(**hard), served(pod("other", nodeName="a")), *map(served, documents)]


def on_a_dead_node(owner):
    live, old = owned(owner, ["dead"])
    old["metadata"]["deletionTimestamp"] = "2026-01-01T00:00:00Z"
    return [A, DEAD, live, old]


CLAIMS = {"volumeClaimTemplates": [claim_template()]}
CANNOT_CREATE = {
    "a StatefulSet's claim": (
        limited(workload("StatefulSet", "db", 2, fields=CLAIMS), persistentvolumeclaims="0"),
        (2, "exceeded quota default/team (persistentvolumeclaims)", "raise persistentvolumeclaims"),
    ),
    "a Deployment's ReplicaSet": (
        limited(deployment("db", 2), **{"count/replicasets.apps": "0"}),
        (2, "exceeded quota default/team (count/replicasets.apps)", "raise count/replicasets.apps"),
    ),
    "a CronJob's Job": (
        limited(cron_job("db", 2), **{"count/jobs.batch": "0"}),
        (2, "exceeded quota default/team (count/jobs.batch)", "raise count/jobs.batch"),
    ),
    "a PriorityClass": (
        [*limited(deployment("db", 2, priorityClassName="gone")), served(priority_class("other", 1))],
        (2, "no PriorityClass gone", "create the PriorityClass gone"),
    ),
    "a pause": (
        limited(workload("Deployment", "db", 2, fields={"paused": True})),
        (2, "not created: the Deployment is paused", "the Deployment is paused"),
    ),
    "a StatefulSet's old pod": (
        on_a_dead_node(workload("StatefulSet", "db")),
        (1, "not created: the StatefulSet's old pod stays Terminating", "once its machine is sure to be off"),
    ),
    "a Job's old pod": (
        on_a_dead_node(job("db", job_spec={"podReplacementPolicy": "Failed"})),
        (1, "not created: its podReplacementPolicy is Failed", "once its machine is sure to be off"),
    ),
}


@pytest.mark.parametrize(("cluster", "want"), CANNOT_CREATE.values(), ids=list(CANNOT_CREATE))
def test_whatever_keeps_a_controller_from_creating_a_pod_fails_explain_and_capacity(cluster, want):
    simulation, (pods, cause, fix) = simulate(*cluster), want
    [row], [headroom] = berth.explain(simulation).triage, berth.capacity(simulation, "default/db").workloads
    assert (row.pods, row.cause[: len(cause)], row.fix[: len(fix)]) == want
    named = berth.explain(simulation, "default/db")
    [line] = failure_lines(named.pods[0])
    assert named.verdict == "does-not-fit" and line.text.startswith("The pod would not be created.")
    assert (headroom.wanted, headroom.enough) == (pods, False)


@pytest.mark.parametrize(
    ("has_ended", "suspend", "want"),
    [(True, False, ["db"]), (False, False, []), (True, True, [])],
    ids=["its last Job has ended", "its Job still runs", "suspended"],
)
def test_a_cron_job_that_has_filled_the_quota_for_jobs(has_ended, suspend, want):
    last, running = owned(job("db-1"), ["a"])
    last = served(last, ("CronJob", "db"), conditions=[{"type": "Complete", "status": str(has_ended)}])
    cluster = limited(cron_job("db", fields={"suspend": suspend}), **{"count/jobs.batch": "1"})
    result = berth.explain(simulate(*cluster, last, *([] if has_ended else [running])))
    assert [name.name for row in result.triage for name in row.workloads] == want


def an_hour_old(*documents):
    for document in documents:
        document["metadata"]["creationTimestamp"] = "2026-01-01T00:00:00Z"
    return [*documents, *nodes_of_today()]


def nodes_of_today():
    found = [served(node(name)) for name in "ab"]
    for document in found:
        document["metadata"]["creationTimestamp"] = "2026-01-01T01:00:00Z"
    return found


PARALLEL = {"podManagementPolicy": "Parallel"}
PARTLY_CREATED = {
    "a StatefulSet": (owned(workload("StatefulSet", "db", 3), "a"), 2),
    "one that waits for a pod": (owned(workload("StatefulSet", "db", 3), "a", unready=[0]), 0),
    "one that need not wait": (owned(workload("StatefulSet", "db", 3, fields=PARALLEL), "a", unready=[0]), 2),
    "a DaemonSet": (owned(workload("DaemonSet", "db"), "a"), 1),
    "a Job": (owned(job("db", 3), "a"), 2),
    "a whole Job": (owned(job("db", 1), "a"), 0),
}


@pytest.mark.parametrize(("documents", "lacking"), PARTLY_CREATED.values(), ids=list(PARTLY_CREATED))
def test_a_workload_whose_next_pod_is_overdue_is_never_passed(documents, lacking):
    simulation = simulate(*an_hour_old(*documents))
    results = [berth.explain(simulation)]
    if documents[0]["kind"] != "DaemonSet":
        results += [berth.plan(simulation, drain=["a"]), berth.capacity(simulation, "default/db")]
    assert [row.pods for row in results[0].triage] == [lacking] * bool(lacking)
    assert {result.verdict for result in results} == {"unknown" if lacking else "fits"}


def test_a_daemonset_that_has_no_pod_can_be_named():
    [explained] = berth.explain(simulate(*limited(workload("DaemonSet", "db"))), "ds/db").pods
    assert explained.node == "a"


def test_the_stale_status_of_a_deleted_workload_does_not_show_that_pods_are_missing():
    going = served(workload("DaemonSet", "old"), currentNumberScheduled=5, numberReady=5)
    assert berth.explain(simulate(*limited(), going)).verdict == "unknown"
    going["metadata"]["deletionTimestamp"] = "2026-01-01T00:00:00Z"
    assert berth.explain(simulate(*limited(), going)).verdict == "fits"


def test_the_quota_that_refuses_an_ephemeral_claim_is_named():
    volumes = [{"name": "v", "ephemeral": {"volumeClaimTemplate": {"spec": claim_template()["spec"]}}}]
    [row] = berth.explain(simulate(*limited(pod("p", volumes=volumes), persistentvolumeclaims="0"))).triage
    assert row.fix.startswith("Its claim p-v cannot be created: exceeded quota: team")


def test_capacity_counts_the_pods_that_an_ordered_statefulset_has_yet_to_create():
    cluster = served(node("a", cpu=2)), *owned(workload("StatefulSet", "db", 3, cpu=1), ["a"], unready=[0], cpu=1)
    [headroom] = berth.capacity(simulate(*cluster), "sts/db").workloads
    assert (headroom.running, headroom.wanted, headroom.more, headroom.enough) == (1, 2, 1, False)


@pytest.mark.parametrize("change", [{"drain": ["worker-a"]}, {}], ids=["drained", "scaled"])
def test_a_plan_doubts_the_new_pods_of_a_workload_that_is_denied_today(change):
    cluster = [*nodes(), *live("tools", "wiki", ["worker-a"], replicas=2, failure="a policy denied request: no")]
    manifests = [] if change else [deployment("wiki", 3, namespace="tools")]
    result = berth.plan(simulate(*cluster, *manifests), **change)
    assert (result.verdict, [it.code for it in result.findings if it.level == "unknown"]) == (
        "unknown",
        ["not-created"],
    )


def test_a_reported_refusal_that_the_model_explains_is_no_doubt_once_the_change_ends_it():
    cluster = [*limited(pods="1"), *live("default", "web", replicas=1, failure="exceeded quota: team")]
    larger = thing("ResourceQuota", "team", spec={"hard": {"pods": "9"}})
    assert berth.plan(simulate(*cluster, larger, deployment("web"))).verdict == "fits"


@pytest.mark.parametrize(
    "ask", [berth.explain, berth.plan, partial(berth.plan, drain=["a"]), partial(berth.plan, lose=["a"])]
)
@pytest.mark.parametrize("header", [{"complete": True, "unreadable": ["Pod"]}, {}], ids=["forbidden", "not dumped"])
def test_a_question_about_the_clusters_pods_is_unknown_if_those_were_not_read(tmp_path, header, ask):
    kind = {"apiVersion": "kube-berth.io/v1", "kind": "Snapshot"} if header else {"apiVersion": "v1", "kind": "List"}
    (tmp_path / "nodes.json").write_text(json.dumps(kind | header | {"items": [A]}))
    assert ask(berth.load(tmp_path / "nodes.json")).verdict == "unknown"


def test_pods_that_fit_are_pending_for_other_causes_and_those_that_need_no_help_are_last():
    def starting(name, reason):
        statuses = [{"name": "main", "state": {"waiting": {"reason": reason}}}]
        return served(pod(name, nodeName="n"), phase="Pending", containerStatuses=statuses)

    result = berth.explain(
        simulate(
            served(node("n")),
            *(starting(f"new-{number}", "ContainerCreating") for number in range(3)),
            *(starting(f"typo-{number}", "ImagePullBackOff") for number in range(2)),
            served(pod("gated", schedulingGates=[{"name": "queue"}])),
            served(pod("ignored")),
        )
    )
    assert [(row.pods, row.cause, row.blocked) for row in result.triage] == [
        (2, "has a node, but ImagePullBackOff", True),
        (1, "fits, but default-scheduler has not taken it", True),
        (1, "gated by queue", True),
        (3, "has a node, and is starting", False),
    ]


TAINTED = [{"key": "t", "effect": "NoSchedule"}]
ON_NODES = {
    "Insufficient cpu and memory": ([node("a"), node("b", cpu=99, taints=TAINTED)], {"cpu": 9, "memory": "99Gi"}),
    f"none of its nodes has {GPU}": ([node("a")], {"resources": {GPU: "1"}}),
    "its nodes are cordoned": ([node("a", unschedulable=True)], {}),
    "untolerated taint t:NoSchedule": (
        [node("a", taints=TAINTED), node("b", arch="arm64")],
        {"nodeSelector": {"kubernetes.io/arch": "amd64"}},
    ),
}


@pytest.mark.parametrize("want", ON_NODES)
def test_the_cause_is_what_fails_on_the_nodes_that_are_meant_for_the_pod(want):
    cluster, spec = ON_NODES[want]
    assert [row.cause for row in berth.explain(simulate(*cluster, pod("p", **spec))).triage] == [want]


@pytest.mark.parametrize(
    ("message", "want"),
    [
        (
            "0/9 nodes are available: 1 Insufficient nvidia.com/gpu, 8 node(s) had untolerated taint(s). x",
            "Insufficient nvidia.com/gpu",
        ),
        ("0/2 nodes are available: 2 node(s) had untolerated taint(s).", "untolerated taint(s)"),
        (
            "0/2 nodes are available: pod has unbound immediate PersistentVolumeClaims. x",
            "pod has unbound immediate PersistentVolumeClaims",
        ),
        ("it is never created: no PriorityClass with name high was found", "no PriorityClass high"),
        ("it has no controller to bring it back", "it has no controller to bring it back"),
    ],
)
def test_the_cause_in_a_message(message, want):
    assert cause_in_message(message, "shop") == want


@pytest.mark.parametrize(
    ("options", "names", "want"),
    [
        ({"namespace": "ml"}, (), {"trainer"}),
        ({"selector": "team=data,app!=etl"}, (), {"kafka", "reports"}),
        ({"namespace": "ml", "all_namespaces": True, "selector": "app in (etl,search)"}, ("pods",), {"etl", "search"}),
        ({"namespace": "data"}, ("deploy",), {"etl", "kafka", "reports"}),
    ],
)
def test_a_filter_narrows_the_list_but_not_the_cluster(options, names, want):
    result = berth.explain(simulate(*forty_pending(), **options), *names)
    assert {explained.workload.name for explained in result.pods} == want
    assert not any(explained.fits for explained in result.pods)  # They would, without the pods of `web`.
    assert result.left_out == 40 - len(result.pods)


@pytest.mark.parametrize("options", [{"namespace": "shpo"}, {"selector": "app=wbe"}])
@pytest.mark.parametrize(
    "ask", [berth.explain, berth.resilience, lambda simulation: berth.capacity(simulation, "deploy")]
)
def test_a_filter_that_matches_nothing_is_an_error(ask, options):
    with pytest.raises(berth.InputError, match="there is no pod or workload"):
        ask(simulate(*forty_pending(), **options))


def test_a_filter_with_nothing_pending_passes():
    assert berth.explain(simulate(*forty_pending(), selector="app=web")).fits
    assert berth.explain(simulate(*forty_pending(), namespace("empty"), namespace="empty")).fits


@pytest.mark.parametrize("ask", [berth.explain, berth.capacity, berth.resilience, berth.plan])
@pytest.mark.parametrize("options", [{"selector": "app=small"}, {"namespace": "default"}])
def test_no_filter_hides_a_manifest_that_fails(ask, options):
    cluster = served(node("a")), served(node("b"))
    assert ask(simulate(*cluster, deployment("small"), **options)).fits
    result = ask(simulate(*cluster, deployment("small"), deployment("big", namespace="other", cpu=9), **options))
    assert result.verdict == "does-not-fit"


def test_a_selector_asks_about_live_pods_beside_the_manifests():
    assert not berth.explain(simulate(*forty_pending(), deployment("new"), selector="app=kafka")).fits


def test_resilience_asks_only_about_what_is_selected():
    cluster = served(node("a")), served(node("b")), *live("shop", "web", "ab", cpu=1), *live("data", "db", "a", cpu=3)
    cluster += (*live("tools", "filler", "bb", cpu=1),)
    assert berth.resilience(simulate(*cluster, selector="app=web")).fits
    result = berth.resilience(simulate(*cluster, namespace="data"))
    assert not result.fits
    assert {loss.workload.name for scenario in result.scenarios for loss in scenario.workloads} == {"db"}


def test_consolidate_removes_only_the_selected_nodes_and_may_use_the_others():
    cluster = [served(node(name, labels={"pool": name[0]})) for name in ("a1", "a2", "b1", "b2")]
    cluster += live("shop", "web", ["a1", "a2"], cpu=3)
    assert sorted(berth.consolidate(simulate(*cluster, selector="pool=a")).remove) == ["a1", "a2"]
    with pytest.raises(berth.InputError, match="no node matches"):
        berth.consolidate(simulate(*cluster, selector="pool=c"))


def test_two_workloads_of_one_name_are_printed_with_their_kinds():
    cluster = limited(deployment("db"), workload("StatefulSet", "db"), job("other"), pods="1")
    [row] = triage_table(berth.explain(simulate(*cluster)).triage).rows
    assert "Deployment default/db, default/other, StatefulSet default/db" in row


def test_a_daemonset_that_is_too_large_for_a_node_does_not_keep_that_node_from_being_offered():
    apart = {"affinity": anti_affinity(term({"app": "web"}))}
    cluster = A, served(workload("DaemonSet", "huge", cpu=99)), *live("default", "web", ["a"], pending=1, **apart)
    assert berth.explain(simulate(*cluster), "deploy/web").pods[0].fixes[0].description == "add a node like a"
