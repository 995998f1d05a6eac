"""What the manual takes its reader to have already: some files, and for some pages certain objects in the cluster."""

import json
import shutil
from pathlib import Path

import yaml

from tests.docs.pages import ROOT
from tests.patcher.hosts import Machine
from tests.support.api import crd
from tests.support.objects import deployment, node

IMAGES = {"log-agent": ["amd64"], "postgres": ["amd64"], "gateway": ["amd64", "arm64"], "search": ["amd64", "arm64"]}
"""The demo cluster's images, and their architectures."""

_REMOVE_RELEASES = "for name in berth berth-hosts; do helm uninstall $name -n $name --no-hooks --ignore-not-found; done"
PREPARATIONS = {
    "docs/inputs.md": ["helm upgrade --install shop ./chart -n shop"],
    "docs/node-groups.md": [
        "kubectl apply -f karpenter-crds.json && kubectl wait -f karpenter-crds.json --for condition=Established",
        "kubectl create configmap -n kube-system cluster-autoscaler-status",
    ],
    "docs/shadow.md": [_REMOVE_RELEASES],
    "docs/operations.md": [_REMOVE_RELEASES],
    "docs/patcher.md": ["kubectl create namespace berth --dry-run=client -o yaml | kubectl apply -f -"],
    "docs/scheduler.md": [],
    "docs/dispatcher.md": [],
    "docs/autoscaler.md": ["kubectl delete job render --ignore-not-found"],
    "docs/sandbox.md": ["kubectl create -f node-1.json"],
}
"""The pages that change the cluster, and the commands to run before each. They run after all the other pages."""


def write_files(folder, worker_kubeconfig):
    """Make `folder` look like a checkout, with the reader's own files beside it."""
    shutil.copytree(ROOT / "examples", folder / "examples")
    for name in ("Makefile", "charts", "pyproject.toml", "constraints.txt"):
        (folder / name).symlink_to(ROOT / name)
    Machine(folder / "host")

    def example(name):
        return Path(folder, "examples", name).read_text()

    cluster = demo_cluster()
    release = json.dumps(deployment("web", 2))
    instance_type = {"name": "m6i.xlarge", "allocatable": {"cpu": "3920m", "memory": "15Gi"}}
    karpenter = [crd("karpenter.sh", kind, f"{kind.lower()}s", namespaced=False) for kind in ("NodePool", "NodeClaim")]
    files = {
        "prod.json": cluster,
        "dump.json": cluster,
        "release.yaml": release,
        "chart/Chart.yaml": "{apiVersion: v2, name: shop, version: 1.0.0}",
        "chart/templates/web.yaml": json.dumps(deployment("site", 1, namespace="shop")),
        "overlays/prod/kustomization.yaml": "resources: [web.yaml]",
        "overlays/prod/web.yaml": release,
        "groups.yaml": example("autoscaler/nodegroups.yaml"),
        "extenders.yaml": example("patcher/extenders.yaml"),
        "prices.csv": "m6i.xlarge,0.2\n",
        "types.json": _list([instance_type], "kube-berth.io/v1", "InstanceTypeList"),
        "karpenter-crds.json": _list(karpenter),
        "node-1.json": json.dumps(node("node-1", zone="zone-a")),
        **dict.fromkeys(("east.kubeconfig", "eu.kubeconfig", "us.kubeconfig"), worker_kubeconfig),
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def demo_cluster():
    """Return the demo cluster as JSON, with the other node labels that the manual's examples name."""
    cluster = yaml.load((ROOT / "examples/demo/cluster.yaml").read_text(), yaml.CSafeLoader)
    for item in cluster["items"]:
        if item["kind"] == "Node":
            labels = {"example.com/rack": item["metadata"]["name"][-1], "karpenter.sh/capacity-type": "on-demand"}
            item["metadata"]["labels"] |= labels
    return json.dumps(cluster)


def _list(items, api_version="v1", kind="List"):
    return json.dumps({"apiVersion": api_version, "kind": kind, "items": items})
