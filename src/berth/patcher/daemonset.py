"""The agents' DaemonSet."""

from berth.kube.client import Client
from berth.kube.errors import Forbidden, Invalid
from berth.kube.resources import Json, raw
from berth.model.affinity import REQUIRED
from berth.model.node import CONTROL_PLANE_LABELS
from berth.model.pod import Pod
from berth.model.workloads import DaemonSet
from berth.patcher.layouts import LAYOUTS
from berth.patcher.ownership import Refusal, contains, ensure, find_ours, metadata
from berth.patcher.rollout import Agents, Rollout

NAME = "berth-patcher-agent"
DAEMON_SETS = raw(DaemonSet)

_ROOT = "/host"


class PodRefused(Refusal):
    """Admission would not let the agent's pod in."""


async def ensure_agents(client: Client, rollout: Rollout, now: float) -> None:
    if rollout.intent.agents is None:
        return
    key = f"{rollout.namespace}/{NAME}"
    wanted = daemon_set(key, rollout.intent.platform, rollout.intent.agents)
    found = await find_ours(client, DAEMON_SETS, key)
    if found and contains(found, wanted) and not found.get("status", {}).get("numberUnavailable"):
        return
    if found and any(rollout.is_fresh_turn(report, now) for report in rollout.reports.values()):
        return  # An agent's new pod needs a scheduler, and the old pod may be about to bring that back.
    await _check_admission(client, rollout.namespace, wanted["spec"]["template"])
    await ensure(client, DAEMON_SETS, wanted)


def daemon_set(key: str, platform: str, agents: Agents) -> Json:
    labels = {"app.kubernetes.io/name": "berth", "app.kubernetes.io/component": "patcher-agent"}
    layout = LAYOUTS[platform]
    folders = [
        # The scheduler's own --config may be anywhere on the host.
        ("host", "/", "Directory", {"readOnly": True}),
        ("manifests", str(layout.manifests), "Directory", {}),
        ("state", str(layout.state), "DirectoryOrCreate", {}),
    ]
    container = {
        "name": "agent",
        "image": agents.image,
        "command": ["berth", "patcher", "agent"],
        "args": [f"--platform={platform}", f"--root={_ROOT}", f"--interval={agents.interval:.3f}s"],
        "env": [
            {"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}}
            for name, path in (("BERTH_NODE_NAME", "spec.nodeName"), ("BERTH_NAMESPACE", "metadata.namespace"))
        ],
        "ports": [{"name": "metrics", "containerPort": 8080}],
        "livenessProbe": {"httpGet": {"path": "/healthz", "port": "metrics"}, "failureThreshold": 6},
        "readinessProbe": {"httpGet": {"path": "/readyz", "port": "metrics"}},
        "resources": {"requests": {"cpu": "10m", "memory": "128Mi"}},
        "securityContext": {
            "runAsUser": 0,
            "privileged": agents.privileged,
            "allowPrivilegeEscalation": agents.privileged,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"], "add": ["CHOWN", "DAC_OVERRIDE", "FOWNER"]},
            "seLinuxOptions": {"type": "spc_t"},  # A confined container may not write the host's files.
        },
        "volumeMounts": [
            {"name": name, "mountPath": f"{_ROOT}{path}".rstrip("/"), **options} for name, path, _, options in folders
        ],
    }
    terms = [{"matchExpressions": [{"key": label, "operator": "Exists"}]} for label in CONTROL_PLANE_LABELS]
    pod = {
        "serviceAccountName": agents.service_account,
        "enableServiceLinks": False,  # A Service named berth-* would give variables that are read as flags.
        "priorityClassName": "system-node-critical",
        "affinity": {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": terms}}},
        "tolerations": [{"operator": "Exists"}],  # As the static pod that it looks after does.
        "terminationGracePeriodSeconds": 10,
        "containers": [container],
        "volumes": [{"name": name, "hostPath": {"path": path, "type": kind}} for name, path, kind, _ in folders],
    }
    template = {"metadata": {"labels": labels}, "spec": pod}
    own = metadata(key)
    own["labels"] |= labels  # By these, `berth doctor` finds it.
    return {"metadata": own, "spec": {"selector": {"matchLabels": labels}, "template": template}}


async def _check_admission(client: Client, namespace: str, template: Json) -> None:
    """A dry run asks every policy at once: the namespace's level, the cluster's default, and any webhook."""
    pod = {**template, "metadata": {**template["metadata"], "namespace": namespace, "generateName": f"{NAME}-"}}
    try:
        await client.create(Pod, pod, dry_run=True)
    except (Forbidden, Invalid) as error:
        label = f"kubectl label namespace {namespace} pod-security.kubernetes.io/enforce=privileged --overwrite"
        advice = f". To allow it: {label}" if "violates PodSecurity" in str(error) else ""
        raise PodRefused(f"the agent's pod would be refused: {error}{advice}") from None
