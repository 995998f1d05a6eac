from tests.support import objects


def workload(part, namespace, arguments=(), variables=None):
    """Return a part's Deployment, as somebody might write it by hand."""
    document = objects.deployment(f"berth-{part}", 2, namespace=namespace, serviceAccountName=part)
    document["metadata"]["labels"] = {"app.kubernetes.io/name": "berth", "app.kubernetes.io/component": part}
    spec = document["spec"]["template"]["spec"]
    spec["volumes"] = [{"name": "config", "configMap": {"name": "files"}}]
    spec["containers"][0] |= {
        "args": [part, *arguments],
        "env": [{"name": name, "value": value} for name, value in (variables or {}).items()],
        "volumeMounts": [{"name": "config", "mountPath": "/etc/berth"}],
    }
    return document
