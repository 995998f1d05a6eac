"""Checks that feed odd objects to each decoder and each pure decision.

Each takes an `Odd`. It fails if anything raises, or if an ordinary pod beside the odd objects gets a wrong answer.
"""

import json
import re
import tempfile
from pathlib import Path

import berth
from berth.arch.decision import admission_patch, release
from berth.arch.names import GATE
from berth.arch.policy import Policy, Preference
from berth.base.errors import InputError
from berth.controlplane.admission import Admission
from berth.dispatcher.adapters.job import JOB
from berth.dispatcher.placement.demand import demand_of
from berth.dispatcher.state.documents import Document
from berth.dispatcher.workers.capacity import WorkerCapacity
from berth.engine import KINDS, Engine, SchedulerConfig, UnschedulablePods
from berth.extender.decisions import Decisions
from berth.extender.profiles import extender_engine
from berth.images.platforms import ImagePlatforms
from berth.images.registry.manifests import Image, Platform
from berth.images.secrets import keyring_of, logins_of
from berth.model import codec
from berth.model.configuration import Secret
from berth.model.interning import PodInterner
from berth.model.labels import HOSTNAME
from berth.model.node_autoscalers import NODE_POOL
from berth.model.pod import Pod
from berth.simulator import Simulator
from tests.nodegroups import builders
from tests.support import nesting, objects

_KINDS = {kind.__name__: kind for kind in (*KINDS, Secret)}

PLAIN_NODE = objects.node("plain")
PLAIN_NODE["metadata"]["labels"] = {"role": "plain"}
"""It has none of the labels that odd pods use as topology keys, so their anti-affinity cannot keep a pod off it."""
PLAIN_POD = objects.pod("plain", namespace="other", cpu="100m", nodeSelector={"role": "plain"})


def decoded(document):
    """Decode a document as an informer does."""
    obj = codec.decode(nesting.dumps(document), _KINDS[document["kind"]])
    return PodInterner().pod(obj) if isinstance(obj, Pod) else obj


def odd_cluster(odd):
    """Return odd nodes, the odd pods on them, and the other objects."""
    placed = [odd.pod(f"placed-{index}", node=f"n{index % 2}") for index in range(3)]
    return [odd.node("n0"), odd.node("n1"), objects.node("n2"), *placed, *odd.others()]


def odd_pending(odd):
    return [odd.pod(f"pending-{index}") for index in range(4)]


def engine_with(documents):
    made = Engine()
    made.load(map(decoded, documents))
    return made


def arm_only(pod):
    image = Image("sha256:0", frozenset({Platform("linux", "arm64")}))
    return ImagePlatforms({container.image: image for container in pod.spec.containers})


def decoders(odd):
    for document in (*odd_cluster(odd), odd.pull_secret("secret")):
        obj = decoded(document)
        assert obj.name == document["metadata"]["name"]
        assert codec.decode(codec.encode(obj), type(obj)) == obj


def engine(odd):
    cluster = odd_cluster(odd)
    made, plain = engine_with([*cluster, PLAIN_NODE]), decoded(PLAIN_POD)
    unschedulable = UnschedulablePods(made)
    for document in odd_pending(odd):
        document["spec"]["priority"] = odd.dice.choice((0, 10**9))
        pod = decoded(document)
        decision = made.decide(pod)
        assert {result.name for result in made.cycle(pod).verdicts() if result.feasible} >= {decision.node} - {None}
        if decision.node:
            assert made.max_replicas(pod, [decision.node]) >= 1
        else:
            unschedulable.park(pod.key, decision.failure)
        with made.trial():
            made.place(pod, preempt=True)
    assert made.decide(plain).node == "plain"
    for document in cluster:
        unschedulable.wake(made.remove(decoded(document)))
    assert (made.decide(plain), made.cluster.pod_index.entries) == (engine_with([PLAIN_NODE]).decide(plain), 0)


def simulator(odd):
    made, plain = engine_with([*odd_cluster(odd), PLAIN_NODE]), decoded(PLAIN_POD)
    simulation = Simulator(made, preempt=True)
    pending = [plain, *map(decoded, odd_pending(odd))]
    evicted = simulation.evict(list(made.pods_on("n0")))
    simulation.remove(made.node("n0"))
    simulation.schedule([*pending, *evicted])
    assert simulation.node_of(plain) == "plain"


def dumped(*documents):
    items = list(documents)
    for index, item in enumerate(items):
        metadata = item["metadata"] | {"uid": str(index), "creationTimestamp": "2026-01-01T00:00:00Z"}
        metadata.pop("managedFields", None)  # kubectl leaves these out of a dump.
        items[index] = item | {"metadata": metadata}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "dump.json")
        # The API server has replaced a lone surrogate by the time that it is in a dump.
        path.write_text(json.dumps({"apiVersion": "v1", "kind": "List", "items": items}).replace("\\ud800", "\\ufffd"))
        return berth.load(path, offline=True)


def what_ifs(odd):
    simulation = dumped(*odd_cluster(odd), *odd_pending(odd), PLAIN_NODE, PLAIN_POD)
    assert {pod.name: pod.node for pod in berth.plan(simulation).pods}["plain"] == "plain"
    assert {pod.name: pod.node for pod in berth.plan(simulation, drain=["n0"]).pods}["plain"] == "plain"
    assert {pod.name: bool(pod.nodes) for pod in berth.explain(simulation).pods}["plain"]


def node_pools(odd):
    cluster = odd_cluster(odd)
    for node in cluster[1:3]:
        node["metadata"]["labels"][NODE_POOL] = "odd"
    pools = odd.node_pool("odd"), odd.node_pool("empty")
    simulation = dumped(*cluster, *pools, odd.pod("pending"), objects.pod("large", cpu=5), PLAIN_NODE, PLAIN_POD)
    upgrade = berth.plan(simulation, replace=f"{NODE_POOL}=odd", new_count=1)
    assert {pod.name: pod.node for pod in upgrade.pods}["plain"] == "plain"
    assert "plain" not in berth.consolidate(simulation).remove
    assert berth.resilience(simulation, by="zone").scenarios


def node_groups(odd):
    cluster, pending = odd_cluster(odd), odd_pending(odd)
    for node in cluster[:2]:
        node["metadata"]["labels"]["pool"] = "odd"
    for pod in pending:
        pod["spec"]["nodeSelector"] = {"pool": "odd"}
    full = builders.node("web-0", "web")
    del full["metadata"]["labels"][HOSTNAME]
    web = [full, builders.pod("running", "web", on="web-0", cpu=3), builders.pod("waiting", "web", cpu=3)]
    groups = [builders.group("odd"), builders.group("web")]
    decisions, _ = builders.scan(groups, [decoded(document) for document in (*cluster, *pending, *web)])
    assert decisions["web"].add >= 1


def arch(odd):
    document = odd.pod("gated")
    document["spec"]["schedulingGates"] = [{"name": GATE}]
    pod, policy = decoded(document), Policy(preferences=(Preference("arm64", 50, "ArchConfig"),))
    codec.encode(admission_patch(pod, policy, gate=True))
    patch = codec.decode(codec.encode(release(pod, policy, arm_only(pod)).patch(pod)), dict)
    assert patch["spec"]["schedulingGates"] is None


def dispatcher(odd):
    document = odd.job("job")
    document["metadata"]["uid"] = "uid"
    try:
        demand = demand_of(JOB, codec.decode(nesting.dumps(document), Document))
    except InputError as error:
        assert re.search("pods at once|more than Kubernetes can count", str(error))
        return
    made = engine_with(odd_cluster(odd))
    before, stages = list(made.pods()), demand.stages(Admission(), {})
    hash(demand.signature(made))
    assert isinstance(stages, list), stages
    WorkerCapacity(made).why_not_fit(stages)
    assert list(made.pods()) == before


def pull_secrets(odd):
    login = json.dumps({"auths": {"r.test": {"username": "plain", "password": "p"}}}).encode()
    plain = Secret(type="kubernetes.io/dockerconfigjson", data={".dockerconfigjson": login})
    keyring = keyring_of([logins_of(decoded(odd.pull_secret("odd"))), logins_of(plain)])
    assert "plain" in [credential.username for credential in keyring.matching("r.test/app")]


def extender(odd):
    cluster = [*odd_cluster(odd), objects.node("arm", arch="arm64")]
    cluster[0]["metadata"]["labels"]["pool"] = "odd"
    made, names = extender_engine(SchedulerConfig(), [builders.group("odd")]), ["n0", "n1", "n2", "arm"]
    made.load(map(decoded, cluster))
    decisions, watched = Decisions(made), made.nodes()
    for pod in map(decoded, odd_pending(odd)):
        with decisions.with_nodes([decoded(odd.node("n1"))]):
            results = decisions.filter(pod, arm_only(pod), names, now=0)
            assert results.passed[2:] == [False, True]
            assert all(0 <= score <= 10 for score in decisions.prioritize(pod, names))
        codec.encode([results.failed, results.unresolvable])
    assert made.nodes() == watched


CHECKS = {
    check.__name__: check
    for check in (
        decoders,
        engine,
        simulator,
        what_ifs,
        node_pools,
        node_groups,
        arch,
        dispatcher,
        pull_secrets,
        extender,
    )
}
