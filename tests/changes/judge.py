"""Judges a change from the real cluster alone: its objects before and after, its watch events and the tools' errors.

None of Berth's code takes part. A change has stuck if a tool failed or did not finish, if a workload that it applied
lacks Ready or updated pods, if a drained node is not empty, or if a pod that it evicted was not replaced. A workload
that is only left short by preemption does not count, as `berth plan` reports that as a warning.
"""

from collections import Counter, defaultdict

from tests.changes.activity import condition, holds, is_active, is_down, phase
from tests.changes.change import WORKLOAD_KINDS, hook_of, name_of

REVISION_LABELS = ("pod-template-hash", "controller-revision-hash")


def why_stuck(real):
    """Return a sentence for each way in which the end state is not what was asked for."""
    end = _EndState(real)
    change, problems = real.change, list(real.errors)
    applied = {name_of(document) for document in change.manifests if not hook_of(document)}
    deleted = set(map(name_of, change.delete))
    existed = (document for document in real.before if "ownerReferences" not in document["metadata"])
    for workload in {name_of(document): document for document in (*existed, *change.manifests)}.values():
        name = name_of(workload)
        if workload["kind"] in WORKLOAD_KINDS and name not in deleted and not hook_of(workload):
            problem = end.why_incomplete(workload) if name in applied else end.why_not_replaced(workload)
            if problem:
                problems.append(f"{name} {problem}")
    for pod in end.objects["Pod"]:
        if pod["spec"].get("nodeName") in change.drain and not _is_daemon(pod) and phase(pod) != "Failed":
            problems.append(f"{name_of(pod)} is on a drained node")
    return problems


def ready_pods(labels_of_ready_pods, dump):
    """Count Ready pods by workload and revision. A revision that no pod had in the dump is called `new`."""

    def revision(labels):
        return next((labels[name] for name in REVISION_LABELS if name in labels), "")

    known = {revision(pod["metadata"]["labels"]) for pod in dump if pod["kind"] == "Pod"}
    return Counter(
        f"{labels['app']} {revision(labels) if revision(labels) in known else 'new'}" for labels in labels_of_ready_pods
    )


def victim_was_a_tie(real):
    """Whether a preempted pod had the priority and start time of another workload's pod on its node."""

    def rank(pod):
        return pod["spec"].get("nodeName"), pod["spec"]["priority"], pod["status"].get("startTime")

    return any(
        rank(pod) == rank(victim) and pod["metadata"]["labels"]["app"] != victim["metadata"]["labels"]["app"]
        for victim in real.disrupted
        if condition(victim, "DisruptionTarget")["reason"].startswith("Preemption")
        for pod in real.before
        if pod["kind"] == "Pod"
    )


def lost_node_evicted_a_new_pod(real):
    """Whether a pod was bound to an unreachable node and then evicted. Berth reports that pod, and goes no further."""
    down = _down_nodes(real)
    earlier = {document["metadata"]["uid"] for document in real.before}
    return any(pod["spec"].get("nodeName") in down and pod["metadata"]["uid"] not in earlier for pod in real.disrupted)


def drain_stopped_at_a_lost_node(real):
    """Whether kubectl waited on an unreachable node, and so never came to the next. Berth goes on to that one."""
    has_stopped = any(error.startswith("kubectl drain did not finish") for error in real.errors)
    return has_stopped and not _down_nodes(real).isdisjoint(real.change.drain[:-1])


def overshot_a_quota(real):
    """Whether more pods were admitted than a quota allows. That can happen while its controller recounts."""
    before = {quota["metadata"]["uid"]: quota["status"] for quota in real.before if quota["kind"] == "ResourceQuota"}
    pairs = ((before[uid], quota["status"]) for quota in real.after if (uid := quota["metadata"]["uid"]) in before)
    return any(
        old["hard"] == new["hard"] and int(new["used"][name]) > max(int(old["hard"][name]), int(old["used"][name]))
        for old, new in pairs
        for name in old["hard"].keys() & {"pods", "count/pods"}
    )


def _down_nodes(real):
    return {node["metadata"]["name"] for node in real.after if node["kind"] == "Node" and is_down(node)}


class _EndState:
    def __init__(self, real):
        self.objects = defaultdict(list)
        for document in real.after:
            self.objects[document["kind"]].append(document)
        self._real = real
        self._pods_before = [pod for pod in real.before if pod["kind"] == "Pod" and is_active(pod)]
        self._down = _down_nodes(real)
        self._ran_before = {pod["metadata"]["uid"] for pod in self._pods_before if phase(pod) == "Running"}

    def why_incomplete(self, manifest):
        live = self._live(manifest)
        if live is None:
            return "does not exist"
        kind, spec, status = live["kind"], live["spec"], live["status"]
        pods = _of(live, filter(is_active, self.objects["Pod"]))
        wanted = updated = _wanted(live)
        running = sum(map(self._is_running, pods))
        on_delete = spec.get("updateStrategy", {}).get("type") == "OnDelete"
        if kind == "Deployment":
            # The status is that of the old template if the new ReplicaSet could not be created.
            is_current = status.get("observedGeneration") == live["metadata"]["generation"]
            updated = status.get("updatedReplicas", 0) if is_current else 0
        elif kind == "StatefulSet" and not on_delete:
            partition = spec["updateStrategy"].get("rollingUpdate", {}).get("partition", 0)
            updated = sum(
                int(pod["metadata"]["name"].rpartition("-")[2]) < partition
                or pod["metadata"]["labels"]["controller-revision-hash"] == status["updateRevision"]
                for pod in pods
            )
        elif kind == "DaemonSet":
            # Its status leaves out the pods that may stay on a node but could not be put there now.
            unready = sum(self._is_running(pod) and not holds(pod, "Ready") for pod in pods)
            running = min(status["numberReady"] + unready, wanted)
            updated = wanted if on_delete else status.get("updatedNumberScheduled", 0)
        total = wanted if kind == "DaemonSet" else len(pods)
        if {running, updated, total} != {wanted}:
            return f"wants {wanted} pods and has {total}, of which {running} run and {updated} are updated"
        return None

    def why_not_replaced(self, workload):
        disrupted = _of(workload, self._real.disrupted)
        preempted = [pod for pod in disrupted if condition(pod, "DisruptionTarget")["reason"].startswith("Preemption")]
        before = _of(workload, self._pods_before)
        lost = [pod for pod in before if pod["spec"].get("nodeName") in self._real.change.lose and not _is_daemon(pod)]
        evicted = {pod["metadata"]["uid"] for pod in (*disrupted, *lost) if pod not in preempted}
        if not evicted:
            return None
        had = sum(
            pod["metadata"]["uid"] in evicted
            or (phase(pod) == "Running" and (pod in lost or pod["spec"]["nodeName"] not in self._down))
            for pod in before
        )
        live = self._live(workload)
        needed = min(had, _wanted(live) if live else 1) - len(preempted)
        running = sum(map(self._is_running, _of(workload, filter(is_active, self.objects["Pod"]))))
        return (
            f"had {len(evicted)} pods evicted, and has {running} that run, not {needed}" if running < needed else None
        )

    def _is_running(self, pod):
        """A pod that was failing its probe before the change still counts. That is no fault of the change."""
        stayed = pod["metadata"]["uid"] in self._ran_before and pod["spec"]["nodeName"] not in self._down
        return holds(pod, "Ready") or stayed

    def _live(self, document):
        return next((found for found in self.objects[document["kind"]] if name_of(found) == name_of(document)), None)


def _of(workload, pods):
    return [pod for pod in pods if pod["metadata"]["labels"]["app"] == workload["metadata"]["name"]]


def _wanted(workload):
    spec = workload["spec"]
    return spec.get("replicas", spec.get("parallelism", workload["status"].get("desiredNumberScheduled", 1)))


def _is_daemon(pod):
    return any(owner["kind"] == "DaemonSet" for owner in pod["metadata"].get("ownerReferences", ()))
