"""`berth scheduler` with extenders that this file serves."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.gangs import members
from tests.support.objects import node
from tests.support.waiting import TIMEOUT, wait_until

WIDGET, GADGET = {"example.test/widget": "1"}, {"example.test/gadget": "1"}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.calls.append((self.path, request))
        answer = self.server.answers.get(self.path)
        self.send_response(200 if answer else 500)
        self.end_headers()
        self.wfile.write(json.dumps(answer and answer(request)).encode())

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        threading.Thread(target=running.serve_forever, args=(0.05,), daemon=True).start()
        yield running
        running.shutdown()


@pytest.fixture(scope="module")
def scheduler(api, configured, server):
    def extender(name, resource, **fields):
        managed = [{"name": next(iter(resource)), "ignoredByScheduler": True}]
        url = f"http://127.0.0.1:{server.server_port}/{name}"
        return {"urlPrefix": url, "filterVerb": "filter", "managedResources": managed, "httpTimeout": "1m", **fields}

    api.create(
        {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "metadata": {"name": "high"}, "value": 9}
    )
    verbs = {"prioritizeVerb": "score", "weight": 5, "preemptVerb": "preempt", "bindVerb": "bind"}
    optional = extender("gadget", GADGET, ignorable=True, nodeCacheCapable=True)
    return configured(extenders=[extender("widget", WIDGET, **verbs), optional])


@pytest.fixture
def extender(server, api):
    """By default, the widget extender passes every node and binds."""

    def bind(request):
        api.bind(request["PodName"], request["Node"], request["PodNamespace"])
        return {}

    server.calls = []
    server.answers = {"/widget/filter": lambda request: {"Nodes": request["Nodes"]}, "/widget/bind": bind}
    return server


def test_an_extender_filters_scores_and_binds_the_pods_that_it_manages(scene, see, extender):
    def all_but_c(request):
        return {"Nodes": {"items": [item for item in request["Nodes"]["items"] if item["metadata"]["name"] != "c"]}}

    extender.answers["/widget/filter"] = all_but_c
    extender.answers["/widget/score"] = lambda _: [{"Host": "b", "Score": 5}, {"Host": "c", "Score": 10}]
    see(node("a", cpu=64), node("b", cpu=2), node("c"))
    scene.pod("plain", cpu=1)
    assert (scene.node_of("plain"), extender.calls) == ("a", [])
    scene.pod("managed", cpu=1, resources=WIDGET, hostname="not-in-the-model")
    assert scene.node_of("managed") == "b"
    assert [path for path, _ in extender.calls] == ["/widget/filter", "/widget/score", "/widget/bind"]
    assert extender.calls[0][1]["Pod"]["spec"]["hostname"] == "not-in-the-model"
    scene.event("managed", "Scheduled")


def test_a_gang_uses_only_the_nodes_that_an_extender_accepts(scene, see, extender):
    def all_but_a(request):
        return {"Nodes": {"items": [item for item in request["Nodes"]["items"] if item["metadata"]["name"] != "a"]}}

    extender.answers["/widget/filter"] = all_but_a
    see(node("a", cpu=64), node("b", cpu=1))
    scene.api.create_all(members("g", 2, namespace=scene.namespace, schedulerName="berth", cpu=1, resources=WIDGET))
    scene.refusal("g-0", "1 of 2 fit")
    scene.api.create(node("c", cpu=1))
    assert {scene.node_of("g-0"), scene.node_of("g-1")} == {"b", "c"}


def test_its_reasons_reach_the_pod_and_any_change_retries(scene, see, extender):
    passing = extender.answers["/widget/filter"]
    extender.answers["/widget/filter"] = lambda _: {"FailedNodes": {"a": "out of widgets"}}
    see(node("a"))
    scene.pod("managed", resources=WIDGET)
    scene.refusal("managed", "0/1 nodes are available: 1 out of widgets.")
    extender.answers["/widget/filter"] = passing
    scene.api.patch("Node", "a", {"metadata": {"labels": {"anything": "new"}}})
    assert scene.node_of("managed") == "a"


def test_only_an_ignorable_extender_may_be_down(scene, see, extender):
    working, extender.answers = extender.answers, {}
    see(node("a"))
    scene.pod("widget", resources=WIDGET)
    scene.pod("gadget", resources=GADGET)
    assert scene.node_of("gadget") == "a"
    scene.refusal("widget", "filter: answered with status 500", reason="SchedulerError")
    extender.answers = working
    assert scene.node_of("widget") == "a"


def test_a_failed_bind_frees_the_capacity(scene, see, extender):
    extender.answers["/widget/bind"] = lambda _: {"Error": "no licence"}
    see(node("a", cpu=1))
    scene.pod("managed", cpu=1, resources=WIDGET)
    scene.refusal("managed", "no licence", reason="SchedulerError")
    scene.pod("plain", cpu=1)
    assert scene.node_of("plain") == "a"


def test_it_narrows_preemption_while_the_cluster_changes(scene, see, extender):
    def only_b(request):
        scene.api.delete("Node", "a")
        victims = request["NodeNameToVictims"]["b"]["Pods"]
        return {"NodeNameToMetaVictims": {"b": {"Pods": [{"UID": victim["metadata"]["uid"]} for victim in victims]}}}

    extender.answers["/widget/preempt"] = only_b
    victims = {"on-a": ("a", 4), "on-b-1": ("b", 2), "on-b-2": ("b", 2)}
    running = (
        scene.document(name, nodeName=host, cpu=cpu, terminationGracePeriodSeconds=0)
        for name, (host, cpu) in victims.items()
    )
    see(node("a"), node("b"), *running)
    scene.pod("urgent", cpu=4, resources=WIDGET, priorityClassName="high")
    wait_until(lambda: scene.api.placements() == {"on-a": "a", "urgent": "b"})


@pytest.fixture
def slow(extender):
    """Makes one of the extender's verbs wait until the returned event is set."""
    go = threading.Event()

    def delay(path):
        answer = extender.answers[path]
        extender.answers[path] = lambda request: go.wait(TIMEOUT) and answer(request)
        return go

    yield delay
    go.set()


def asked_about(extender, path="/widget/filter"):
    return [request["Pod"]["metadata"]["name"] for called, request in extender.calls if called == path]


def test_other_pods_pass_a_slow_extender_and_its_late_answer_overfills_no_node(scene, see, extender, slow):
    go = slow("/widget/filter")
    see(node("a", cpu=1))
    scene.pod("first", cpu=1, resources=WIDGET)
    wait_until(lambda: asked_about(extender))
    scene.pod("second", resources=WIDGET)
    scene.pod("plain", cpu=1)
    scene.pod("gadget", resources=GADGET)
    assert (scene.node_of("plain"), scene.node_of("gadget"), asked_about(extender)) == ("a", "a", ["first"])
    go.set()
    scene.refusal("first", "1 Insufficient cpu")
    assert scene.node_of("second") == "a"


def test_it_is_asked_again_about_a_node_that_came_while_it_answered(scene, see, extender, slow):
    go = slow("/widget/filter")
    see(node("a", cpu=1))
    scene.pod("managed", cpu=1, resources=WIDGET)
    wait_until(lambda: asked_about(extender))
    see(scene.document("squatter", cpu=1, nodeName="a"), node("b"))
    go.set()
    assert (scene.node_of("managed"), asked_about(extender)) == ("b", ["managed", "managed"])


def test_a_gang_is_tried_again_on_a_node_that_came_while_it_answered(scene, see, extender, slow):
    go = slow("/widget/filter")
    see(node("a", cpu=1))
    scene.api.create_all(members("g", 2, namespace=scene.namespace, schedulerName="berth", cpu=1, resources=WIDGET))
    wait_until(lambda: asked_about(extender))
    see(node("b", cpu=1))
    go.set()
    # After a minute, the gang would be tried again in any case, to reserve nodes.
    wait_until(lambda: set(scene.api.placements().values()) == {"a", "b"}, timeout=45)


def test_a_pod_that_is_deleted_while_it_answers_takes_no_room(scene, see, extender, slow):
    go = slow("/widget/filter")
    see(node("a", cpu=1))
    scene.pod("gone", cpu=1, resources=WIDGET)
    wait_until(lambda: asked_about(extender))
    scene.delete("gone")
    scene.pod("marker")
    scene.node_of("marker")
    scene.pod("next", cpu=1, resources=WIDGET)
    go.set()
    assert scene.node_of("next") == "a"
    assert [request["PodName"] for path, request in extender.calls if path == "/widget/bind"] == ["next"]


def test_no_victim_is_deleted_for_a_late_answer_that_would_free_too_little(scene, see, extender, slow):
    def keep_all(request):
        uids = [{"UID": victim["metadata"]["uid"]} for victim in request["NodeNameToVictims"]["a"]["Pods"]]
        return {"NodeNameToMetaVictims": {"a": {"Pods": uids}}}

    extender.answers["/widget/preempt"] = keep_all
    go = slow("/widget/preempt")
    see(node("a"), scene.document("low", nodeName="a", cpu=2, terminationGracePeriodSeconds=0))
    scene.pod("urgent", cpu=4, resources=WIDGET, priorityClassName="high")
    wait_until(lambda: asked_about(extender, "/widget/preempt"))
    see(scene.document("equal", nodeName="a", cpu=2, priorityClassName="high"))
    go.set()
    scene.refusal("urgent", "preemption: 0/1 nodes are available")
    assert scene.api.placements() == {"low": "a", "equal": "a", "urgent": None}
