import pytest

from berth.sandbox.kubelet import KUBELET
from berth.sandbox.nodes import node_document
from berth.sandbox.pod_lifecycle import EXIT_CODE, RUN_FOR, STOP_AFTER
from tests.support.objects import IMAGE, job, node, pod
from tests.support.waiting import wait_until

CONTROLLERS = ("job",)


@pytest.fixture(scope="module", autouse=True)
def worker(api, kubelet):
    api.create(node_document("worker"))


def annotated(document, annotations):
    metadata = document["spec"].get("template", document)["metadata"]
    metadata["annotations"] = annotations
    return document


def conditions(document):
    return {condition["type"]: condition["status"] for condition in document["status"].get("conditions", ())}


def test_a_pod_runs_and_when_deleted_stays_until_it_has_stopped(api, namespace):
    setup = [{"name": "setup", "image": IMAGE}, {"name": "proxy", "image": IMAGE, "restartPolicy": "Always"}]
    document = pod("web", namespace=namespace, nodeName="worker", initContainers=setup)
    document["spec"]["terminationGracePeriodSeconds"] = 3600
    api.create(annotated(document, {STOP_AFTER: "1h"}))
    wait_until(lambda: conditions(api.get("Pod", "web", namespace)).get("Ready") == "True")
    states = [[*status["state"]] for status in api.get("Pod", "web", namespace)["status"]["initContainerStatuses"]]
    assert states == [["terminated"], ["running"]]

    api.delete("Pod", "web", namespace, grace=None)
    api.create(pod("later", namespace=namespace, nodeName="worker"))
    wait_until(lambda: api.get("Pod", "later", namespace)["status"]["phase"] == "Running")
    assert api.get("Pod", "web", namespace)["status"]["phase"] == "Running"
    api.patch("Pod", "web", {"metadata": {"annotations": {STOP_AFTER: "10ms"}}}, namespace)
    wait_until(lambda: api.get("Pod", "web", namespace) is None)


def test_jobs_succeed_and_fail_as_their_annotations_say(api, namespace):
    outcomes = {
        "good": ("0", "Never", "Complete"),
        "bad": ("3", "Never", "Failed"),
        "loop": ("3", "OnFailure", "Failed"),
    }
    for name, (code, policy, _) in outcomes.items():
        document = job(name, namespace=namespace, nodeName="worker", job_spec={"backoffLimit": 0})
        document["spec"]["template"]["spec"]["restartPolicy"] = policy
        api.create(annotated(document, {RUN_FOR: "10ms", EXIT_CODE: code}))
    for name, (_, _, outcome) in outcomes.items():
        wait_until(lambda name=name, outcome=outcome: outcome in conditions(api.get("Job", name, namespace)))
    [failed] = api.list("Pod", namespace, labels="app=bad")
    assert failed["status"]["containerStatuses"][0]["state"]["terminated"]["exitCode"] == 3


def test_a_node_may_come_late_go_down_and_come_back(api, namespace):
    def ready():
        return conditions(api.get("Node", "late")).get("Ready")

    api.create(pod("early", namespace=namespace, nodeName="late"))
    api.create(annotated(node_document("late"), {KUBELET: "down"}))
    wait_until(lambda: ready() == "Unknown")
    assert api.get("Pod", "early", namespace)["status"]["phase"] == "Pending"
    api.patch("Node", "late", {"metadata": {"annotations": None}})
    wait_until(lambda: ready() == "True" and api.get("Pod", "early", namespace)["status"]["phase"] == "Running")


def test_a_bad_annotation_shows_on_the_pod_until_it_is_fixed(api, namespace):
    api.create(annotated(pod("typo", namespace=namespace, nodeName="worker"), {RUN_FOR: "5 minutes"}))
    [status] = wait_until(lambda: api.get("Pod", "typo", namespace)["status"].get("containerStatuses"))
    assert status["state"]["waiting"]["message"].startswith(f"{RUN_FOR}: '5 minutes' is not a duration")
    api.patch("Pod", "typo", {"metadata": {"annotations": {RUN_FOR: "5m"}}}, namespace)
    wait_until(lambda: api.get("Pod", "typo", namespace)["status"]["phase"] == "Running")


def test_a_pod_that_overfills_its_node_is_rejected(api, namespace):
    api.create(node("tight", cpu=2))
    for name in ("first", "second"):
        api.create(pod(name, namespace=namespace, nodeName="tight", cpu="1500m"))
    wait_until(lambda: api.get("Pod", "second", namespace)["status"].get("reason") == "OutOfcpu")
    wait_until(lambda: api.get("Pod", "first", namespace)["status"]["phase"] == "Running")


def test_a_disk_is_held_until_its_pod_stops_which_needs_its_node_to_be_up(api, namespace):
    def status(name):
        return api.get("Pod", name, namespace)["status"]

    def start(name, node_name, claim):
        volumes = [{"name": "data", "persistentVolumeClaim": {"claimName": claim}}]
        api.create(pod(name, namespace=namespace, nodeName=node_name, volumes=volumes))
        return wait_until(lambda: status(name).get("containerStatuses"))[0]["state"]

    api.create(node("flaky"))
    for claim, mode in (("disk", "ReadWriteOnce"), ("share", "ReadWriteMany")):
        spec = {"accessModes": [mode], "resources": {"requests": {"storage": "1Gi"}}}
        metadata = {"name": claim, "namespace": namespace}
        api.create({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": metadata, "spec": spec})
        assert "running" in start(f"{claim}-first", "flaky", claim)
        assert "running" in start(f"{claim}-beside", "flaky", claim)
    assert "running" in start("share-elsewhere", "worker", "share")
    assert "Multi-Attach" in start("disk-elsewhere", "worker", "disk")["waiting"]["message"]

    api.patch("Node", "flaky", {"metadata": {"annotations": {KUBELET: "down"}}})
    wait_until(lambda: conditions(api.get("Node", "flaky"))["Ready"] == "Unknown")
    assert conditions(api.get("Pod", "share-first", namespace))["Ready"] == "False"
    for name in ("disk-first", "disk-beside"):
        api.delete("Pod", name, namespace, grace=None)
    assert "running" in start("share-later", "worker", "share")
    assert (status("disk-first")["phase"], status("disk-elsewhere")["phase"]) == ("Running", "Pending")

    api.patch("Node", "flaky", {"metadata": {"annotations": None}})
    wait_until(lambda: status("disk-elsewhere")["phase"] == "Running")
    wait_until(lambda: conditions(api.get("Pod", "share-first", namespace))["Ready"] == "True")
