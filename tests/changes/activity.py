"""Tells from a case's objects, and from their watch events, whether the control plane still has work to do on it."""

import time
from collections import Counter

from berth.sandbox.kubelet import KUBELET

_JOB_BACKOFF_SECONDS = 10
_RECOUNT_SECONDS = 10
"""A quota counts a terminating pod until its grace period has passed, and the quota controller next looks."""


class Activity:
    """When a case last made progress, and why each of its pods was disrupted."""

    def __init__(self, ticks):
        self._ticks = ticks
        self.disrupted = {}
        """The pods that got a DisruptionTarget condition, by UID."""
        self.last_rejected = {}
        """For each owner, when the pod that a kubelet last rejected was created."""
        self.touch()

    def touch(self):
        self._tick, self._time = self._ticks(), time.monotonic()
        self.rejections = Counter()
        """For each owner, how many pods a kubelet has rejected since the last progress."""

    def is_quiet_for(self, ticks, seconds=0):
        return self._ticks() - self._tick >= ticks and time.monotonic() - self._time >= seconds

    def observe(self, old, new):
        latest = new or old
        if latest["kind"] == "Pod" and condition(latest, "DisruptionTarget"):
            self.disrupted.setdefault(latest["metadata"]["uid"], latest)
        if latest["kind"] == "Pod" and _awaits_admission_or_was_rejected(latest):
            # A ReplicaSet replaces a rejected pod for ever, which is not progress.
            if new and old and phase(new) == "Failed" != phase(old):
                self.rejections[owner_uid(new)] += 1
                self.last_rejected[owner_uid(new)] = new["metadata"]["creationTimestamp"]
        elif _progress(old) != _progress(new):
            self.touch()


def condition(document, name):
    return next((found for found in document.get("status", {}).get("conditions", ()) if found["type"] == name), {})


def holds(document, name):
    return condition(document, name).get("status") == "True"


def phase(document):
    return document.get("status", {}).get("phase")


def is_terminating(document):
    return "deletionTimestamp" in document["metadata"]


def is_active(pod):
    return phase(pod) not in ("Succeeded", "Failed") and not is_terminating(pod)


def is_down(node):
    return KUBELET in node["metadata"].get("annotations", {})


def owner_uid(document):
    return next((owner["uid"] for owner in document["metadata"].get("ownerReferences", ())), None)


def has_caught_up(document):
    return document.get("status", {}).get("observedGeneration", 0) >= document["metadata"]["generation"]


def work_in_progress(objects, activity):
    """Yield a sentence for each thing that a controller, the scheduler or a kubelet is sure to act on."""
    for kind in ("Deployment", "ReplicaSet", "DaemonSet", "PodDisruptionBudget"):
        # A DaemonSet whose pods are refused, and a budget that cannot count its pods, may never catch up.
        behind = (found for found in objects[kind] if not has_caught_up(found))
        if not activity.is_quiet_for(10):
            yield from (f"{kind} {found['metadata']['name']} was not synced" for found in behind)
    for quota in objects["ResourceQuota"]:
        if quota["status"].get("hard") != quota["spec"]["hard"]:
            yield "a quota was not counted"
        if any(map(is_terminating, objects["Pod"])) and not activity.is_quiet_for(6, _RECOUNT_SECONDS):
            yield "a quota may still count a terminating pod"
    for claim in objects["PersistentVolumeClaim"]:
        if phase(claim) == "Pending" and "volume.kubernetes.io/selected-node" in claim["metadata"].get(
            "annotations", {}
        ):
            yield "a claim is being bound"
    nodes = {node["metadata"]["name"]: node for node in objects["Node"]}
    for name, node in nodes.items():
        taints = {(taint["key"].rpartition("/")[2], taint["effect"]) for taint in node["spec"].get("taints", ())}
        wanted = {("unreachable", "NoSchedule"), ("unreachable", "NoExecute")} if is_down(node) else set()
        if node["spec"].get("unschedulable"):
            wanted.add(("unschedulable", "NoSchedule"))
        if not wanted <= taints or ("not-ready", "NoSchedule") in taints:
            yield f"the taints of {name} are out of date"
    for pod in objects["Pod"]:
        if awaited := _awaited_by(pod, nodes.get(pod["spec"].get("nodeName")), activity):
            yield f"{pod['metadata']['name']} waits for {awaited}"
    for job in short_of_pods(objects, "Job"):
        failed = job["status"].get("failed", 0)
        if failed and not activity.is_quiet_for(1, _JOB_BACKOFF_SECONDS * 2 ** (failed - 1) + 1):
            yield "a Job is backing off"


def short_of_pods(objects, *kinds):
    """Yield the workloads that have fewer pods than they want. Their controllers may be waiting to try again."""
    active = Counter(owner_uid(pod) for pod in objects["Pod"] if is_active(pod))
    for workload in (found for kind in kinds for found in objects[kind]):
        spec, status = workload["spec"], workload["status"]
        wanted = spec.get("replicas", spec.get("parallelism", status.get("desiredNumberScheduled")))
        rolling = status.get("updatedNumberScheduled", 0) < status.get("desiredNumberScheduled", 0)
        ended = holds(workload, "Complete") or holds(workload, "Failed")
        if (active[workload["metadata"]["uid"]] < wanted or rolling) and not ended:
            yield workload


def _awaited_by(pod, node, activity):
    if "nodeName" not in pod["spec"]:
        return None if condition(pod, "PodScheduled") and not is_terminating(pod) else "the scheduler"
    if node is None:
        return None
    if is_active(pod) and any(_evicts(taint, pod) for taint in node["spec"].get("taints", ())):
        return None if activity.rejections[owner_uid(pod)] > 1 else "its eviction"
    if is_down(node):
        return None
    unseen = phase(pod) == "Pending" and "containerStatuses" not in pod["status"]
    # A pod that is older than a rejected one was admitted, and has yet to start.
    owner, created = owner_uid(pod), pod["metadata"]["creationTimestamp"]
    may_start = activity.rejections[owner] < 2 or created < activity.last_rejected[owner]
    return "its kubelet" if is_terminating(pod) or (unseen and may_start) else None


def _evicts(taint, pod):
    return taint["effect"] == "NoExecute" and not any(
        toleration.get("key") in (None, taint["key"])
        and toleration.get("effect") in (None, "NoExecute")
        and toleration.get("tolerationSeconds", 3600) >= 3600
        for toleration in pod["spec"].get("tolerations", ())
    )


def _awaits_admission_or_was_rejected(pod):
    """Whether a pod was created with a `nodeName`, and no kubelet has admitted it."""
    return "nodeName" in pod["spec"] and not condition(pod, "PodScheduled")


def _progress(document):
    """Return the part of an object whose change means that the case has moved on."""
    if document is None:
        return None
    kind, spec, status = document["kind"], document.get("spec", {}), document.get("status", {})
    common = document["metadata"].get("generation"), is_terminating(document), phase(document)
    if kind == "Pod":
        return *common, spec.get("nodeName"), holds(document, "Ready"), status.get("nominatedNodeName")
    if kind == "Node":
        return spec, document["metadata"]["labels"], is_down(document), holds(document, "Ready")
    if kind == "Job":
        return *common, status.get("failed"), status.get("uncountedTerminatedPods"), status.get("conditions")
    return common
