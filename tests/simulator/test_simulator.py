import pytest

from berth.engine import Engine
from berth.simulator import DaemonSets, NodeTemplate, Simulator
from tests.engine.engines import claim, local_volume, mounting
from tests.nodegroups.builders import daemon_set
from tests.support.objects import affinity, anti_affinity, node, pod, term, typed


def cluster(*documents, **options):
    engine = Engine()
    engine.load(map(typed, documents))
    return Simulator(engine, **options)


def pods(*documents):
    return [typed(document) for document in documents]


def test_freeing_room_for_one_of_many_like_pods_tries_only_two():
    tried = []
    old = [pod(f"old-{i}", cpu=1, nodeName="a") for i in range(3)]
    simulator = cluster(node("a", cpu=3), *old, guard=lambda each, attempt: [tried.append(each.name), attempt()])
    simulator.schedule(pods(*(pod(f"new-{i}", cpu=1) for i in reversed(range(9)))))
    with simulator.trial():
        simulator.remove(typed(old[2]))
        simulator.schedule()
    tried.clear()
    for each in pods(*old[:2]):
        simulator.remove(each)
        simulator.schedule()
    assert tried == ["new-0", "new-1", "new-1", "new-2"]
    assert [placed.name for placed, _ in simulator.placed()] == ["new-0", "new-1"]


def test_pods_that_lack_only_room_wait_together_but_keep_their_own_rules():
    picky = pod("guard", nodeName="a", affinity=anti_affinity(term({"index": "0"})))
    old = pod("old", cpu=1, nodeName="a")
    tried = []
    simulator = cluster(node("a", cpu=1), picky, old, guard=lambda each, attempt: [tried.append(each.name), attempt()])
    simulator.schedule(pods(*(pod(f"db-{i}", cpu=1, labels={"index": str(i)}) for i in range(9))))
    tried.clear()
    simulator.remove(typed(old))
    simulator.schedule()
    assert (tried, [placed.name for placed, _ in simulator.placed()]) == (["db-0", "db-1", "db-2"], ["db-1"])


def test_only_the_pods_that_the_freed_room_would_hold_are_woken():
    old = [pod("old", cpu="1100m", nodeName="a"), pod("other", cpu="900m", nodeName="a")]
    simulator = cluster(node("a", cpu=2), *old)
    simulator.schedule(pods(*(pod(f"p{size}", cpu=f"{size}m") for size in (1300, 1100, 1200))))
    simulator.remove(typed(old[0]))
    simulator.schedule()
    assert [placed.name for placed, _ in simulator.placed()] == ["p1100"]


def test_a_trial_undoes_the_cluster_and_the_queue():
    simulator = cluster(node("a", cpu=1))
    [big] = simulator.schedule(pods(pod("big", cpu=2))).unschedulable
    with simulator.trial():
        simulator.add(typed(node("b")))
        simulator.schedule(pods(pod("other", cpu=1)))
        assert simulator.node_of(big) == "b"
    assert [(key, decision.node) for key, decision in simulator.decisions().items()] == [("default/big", None)]
    simulator.add(typed(node("c")))
    simulator.schedule()
    assert simulator.node_of(big) == "c"


def test_a_committed_trial_stays_until_the_trial_around_it_is_undone():
    simulator = cluster(node("a"))
    [one] = pods(pod("one"))
    with simulator.trial():
        with simulator.trial() as inner:
            simulator.schedule([one])
            inner.commit()
        assert simulator.node_of(one) == "a"
    assert (simulator.node_of(one), simulator.decisions()) == (None, {})


def test_a_trial_that_raises_is_undone_though_it_was_committed():
    simulator = cluster(node("a"))
    with pytest.raises(KeyError), simulator.trial() as trial:
        simulator.schedule(pods(pod("one")))
        trial.commit()
        raise KeyError
    assert simulator.engine.pod_count() == 0


@pytest.mark.parametrize(("preempt", "left"), [(False, ["low"]), (True, ["high"])])
def test_preemption_is_an_option(preempt, left):
    simulator = cluster(node("a"), pod("low", cpu=3, nodeName="a"), preempt=preempt)
    simulator.schedule(pods(pod("high", cpu=3, priority=10)))
    assert [placed.name for placed in simulator.engine.pods()] == left


def test_a_pod_that_preempts_in_vain_keeps_its_victims_when_it_is_tried_again():
    """As in kube-scheduler, the dry run overlooks a second user of a ReadWriteOncePod claim."""
    bound = claim("data", accessModes=["ReadWriteOncePod"], volumeName="disk")
    bound["metadata"]["annotations"] = {"pv.kubernetes.io/bind-completed": "yes"}
    low, peer, high = (
        pod(name, volumes=mounting("data"), **spec)
        for name, spec in (
            ("low", {"nodeName": "a"}),
            ("peer", {"nodeName": "b", "priority": 9}),
            ("high", {"priority": 9}),
        )
    )
    simulator = cluster(node("a"), node("b"), local_volume("disk", "a"), bound, low, peer, preempt=True)

    def outcome():
        [decision] = simulator.decisions().values()
        return decision.node, [victim.name for victim in decision.victims]

    simulator.schedule(pods(high))
    assert outcome() == (None, ["low"])
    simulator.remove(typed(peer))
    simulator.schedule()
    assert outcome() == ("a", ["low"])


def test_the_reason_is_that_of_the_final_state():
    simulator = cluster(node("a"))
    web = pod("web", cpu=3, affinity=affinity(term({"app": "absent"})))
    [left] = simulator.schedule(pods(web, pod("db", cpu=3))).unschedulable
    assert simulator.failure(left).reasons == {"Insufficient cpu": 1}


NO_SCHEDULE, NO_EXECUTE = ([{"key": "k", "effect": effect}] for effect in ("NoSchedule", "NoExecute"))
REJECTED = "nodeName is a, whose kubelet would reject the pod: "
NAMED = {
    "it fits": (node("a"), None),
    "a cordon and a NoSchedule taint are the scheduler's": (node("a", unschedulable=True, taints=NO_SCHEDULE), None),
    "a NoExecute taint": (node("a", taints=NO_EXECUTE), REJECTED + "node(s) had untolerated taint(s)"),
    "too little cpu": (node("a", cpu=1), REJECTED + "Insufficient cpu"),
    "no such node": (node("b"), "nodeName is a, but there is no such node"),
}


@pytest.mark.parametrize(("host", "message"), NAMED.values(), ids=list(NAMED))
def test_a_pod_that_names_its_node_is_judged_as_the_kubelet_would(host, message):
    simulator = cluster(host, node("spare"))
    simulator.schedule(pods(pod("p", cpu=2, nodeName="a")))
    decision = simulator.decisions()["default/p"]
    assert (decision.node, decision.message) == (None if message else "a", message)


def test_a_new_node_gets_its_daemonset_pods_under_names_that_no_real_pod_has():
    agents = DaemonSets([typed(daemon_set("agent", cpu=1))])
    simulator = cluster(node("a"), pod("new-daemon-0", cpu=1, nodeName="a"), daemon_sets=agents)
    simulator.add_node(NodeTemplate(typed(node("template"))), "new")
    assert [simulator.engine.free(name, "cpu") for name in ("a", "new")] == [3000, 3000]


def test_engines_that_share_objects_forget_failures_when_one_of_those_changes():
    first = Engine()
    second = Engine(objects_of=first)
    second.upsert(typed(node("a")))
    user = typed(pod("p", volumes=[{"name": "v", "persistentVolumeClaim": {"claimName": "data"}}]))
    assert "not found" in second.decide(user).failure.summary
    first.upsert(typed({"kind": "PersistentVolumeClaim", "metadata": {"name": "data", "namespace": "default"}}))
    assert "unbound immediate" in second.decide(user).failure.summary
