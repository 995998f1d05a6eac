"""The themes that draw the change itself. Each adds to a `Draft`."""

import copy

from berth.sandbox.pod_lifecycle import RUN_FOR
from tests.changes import documents
from tests.changes.change import HELM, HOOK, name_of
from tests.changes.documents import POOL, container_of, document, spec_of
from tests.changes.draft import DEDICATED, ROLLING_KINDS, SCALABLE_KINDS


def make_pods(draft, workload=None):
    """Unless another theme follows, add something that needs new pods."""
    if workload and workload["kind"] in ROLLING_KINDS and draft.dice.chance(0.6):
        new_image(draft.edit(workload))
    elif len(draft.change.themes) == 1 or not (draft.change.manifests or draft.change.drain):
        draft.dice.pick(rollout, scale, new_workload, drain)(draft)


def new_image(workload, tag="2"):
    container_of(workload)["image"] = f"images.invalid/app:{tag}"


def request(workload, cpu):
    container_of(workload)["resources"].setdefault("requests", {})["cpu"] = cpu


def rollout(draft):
    dice = draft.dice
    manifest = draft.edit(draft.running(dice.pick("Deployment", "Deployment", "StatefulSet", "DaemonSet")))
    new_image(manifest)
    if dice.chance(0.5):
        request(manifest, dice.pick("100m", "1", "1500m", "2500m", "7"))
    if dice.chance(0.1):
        spec_of(manifest)["nodeSelector"][POOL] = dice.pick("x", "y")
    if dice.chance(0.2):
        scale(draft, manifest)


def scale(draft, workload=None):
    workload = workload or draft.running(*SCALABLE_KINDS)
    if workload["kind"] in SCALABLE_KINDS:
        draft.edit(workload)["spec"]["replicas"] = draft.dice.pick(0, 1, 2, 4, 5, 7)


def new_workload(draft):
    dice = draft.dice
    kind = dice.pick("Deployment", "Deployment", "StatefulSet", "DaemonSet", "Job", "Pod")
    draft.applies(draft.workload(kind, cpu=dice.pick("300m", "1", "2", "3")))


def node_edit(draft):
    dice = draft.dice
    workload, manifest = dice.choice(draft.workloads), document("Node", draft.node_name())
    if dice.chance(0.7):
        effect = dice.pick("NoExecute", "NoExecute", "NoSchedule")
        if manifest["metadata"]["name"] in draft.nodes_named_by_deployments():
            effect = "NoSchedule"
        manifest["spec"] = {"taints": [{"key": DEDICATED, "effect": effect}]}
    else:
        manifest["metadata"]["labels"] = {POOL: dice.pick("x", "y")}
    draft.applies(manifest)
    if dice.chance(0.4):
        make_pods(draft, workload)


def new_node(draft):
    dice = draft.dice
    draft.running("DaemonSet")
    cpu = int(draft.applies(draft.node(9))["status"]["allocatable"]["cpu"])
    draft.applies(draft.workload("Deployment", cpu=f"{cpu * 1000 - dice.pick(50, 350, 1000)}m"))


def deletion(draft):
    dice, change = draft.dice, draft.change
    doomed = draft.add_running(dice.pick("Deployment", "StatefulSet", "DaemonSet"), cpu=dice.pick("1", "1500m"))
    change.delete.append(copy.deepcopy(doomed))
    draft.workloads.remove(doomed)
    draft.applies(draft.workload("Deployment", cpu=dice.pick("1", "2", "3")))


def helm_hooks(draft):
    dice = draft.dice
    draft.change.tool = HELM
    if not any(manifest["kind"] in ROLLING_KINDS for manifest in draft.change.manifests):
        dice.pick(rollout, scale, new_workload)(draft)
    for _ in range(dice.randint(1, 2)):
        hook = draft.workload("Job", replicas=1, cpu=dice.pick("500m", "1", "2", "3", "7"))
        hook["spec"]["template"]["metadata"]["annotations"][RUN_FOR] = "100ms"
        when = dice.pick("pre-install,pre-upgrade", "post-install,post-upgrade", "pre-upgrade", "test", "pre-delete")
        hook["metadata"]["annotations"] = {HOOK: when, "helm.sh/hook-weight": str(dice.randint(-1, 1))}
        if container_of(draft.applies(hook))["resources"]["requests"]["cpu"] == "500m":
            draft.happens("create", hook)  # The last upgrade left it behind.


def outage(draft):
    draft.change.lose = [draft.node_to_lose()]
    workload = draft.dice.choice(draft.workloads)
    if draft.dice.chance(0.1) and not any(name_of(workload) == name_of(other) for other in draft.change.manifests):
        spec_of(workload)["tolerations"] = [{"key": "node.kubernetes.io/unreachable", "operator": "Exists"}]


def drain(draft):
    dice, change = draft.dice, draft.change
    names = [node["metadata"]["name"] for node in draft.nodes if node["metadata"]["name"] not in change.lose]
    change.drain = dice.sample(names, 2 if len(names) > 2 and dice.chance(0.3) else 1)
    if dice.chance(0.08):
        draft.add_running("Pod")
    if dice.chance(0.08):
        spec_of(draft.add_running("Deployment"))["tolerations"] = [{"operator": "Exists", "effect": "NoSchedule"}]


def drain_under_budget(draft):
    dice = draft.dice
    kind = dice.pick("Deployment", "Deployment", "Deployment", "StatefulSet", "StatefulSet", "Job")
    workload = (
        draft.running(kind) if dice.chance(0.4) else draft.add_running(kind, replicas=dice.randint(3, 5), cpu="500m")
    )
    for number in range(2 if dice.chance(0.1) else 1):
        limit = dice.pick(
            *({"maxUnavailable": value} for value in (0, 1, 1, 1, "50%")),
            *({"minAvailable": value} for value in (1, 1, 2, "50%", "100%")),
        )
        if dice.chance(0.2):
            limit["unhealthyPodEvictionPolicy"] = "AlwaysAllow"
        budget = documents.budget(f"budget-{number}", workload["metadata"]["name"], **limit)
        dice.pick(draft.exists, draft.exists, draft.exists, draft.applies)(budget)
    if dice.chance(0.2):
        draft.happens("make_unready", workload["metadata"]["name"])
    drain(draft)
