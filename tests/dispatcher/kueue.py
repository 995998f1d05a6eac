"""Minimal Kueue CRDs, and the writes that Kueue itself would make."""

from berth.dispatcher.names import OWN_NAME
from tests.dispatcher.documents import condition
from tests.support.api import crd

GROUP = "kueue.x-k8s.io"
KINDS = (
    "Workload",
    "LocalQueue",
    "ClusterQueue",
    "ResourceFlavor",
    "AdmissionCheck",
    "MultiKueueConfig",
    "MultiKueueCluster",
)


def definitions(version):
    """Each kind is served in `version` alone, and stored in v1beta2."""
    for kind in KINDS:
        definition = crd(GROUP, kind, f"{kind.lower()}s", namespaced=kind in ("Workload", "LocalQueue"))
        [template] = definition["spec"]["versions"]
        definition["spec"]["versions"] = [
            template | {"name": name, "served": name == version, "storage": name == "v1beta2"}
            for name in ("v1beta1", "v1beta2")
        ]
        yield definition


def document(kind, name, namespace=None, *, version="v1beta2", **spec):
    metadata = {"name": name, **({"namespace": namespace} if namespace else {})}
    return {"apiVersion": f"{GROUP}/{version}", "kind": kind, "metadata": metadata, "spec": spec}


def check(name="berth", controller=OWN_NAME, config="workers", **options):
    parameters = {"apiGroup": GROUP, "kind": "MultiKueueConfig", "name": config}
    return document("AdmissionCheck", name, controllerName=controller, parameters=parameters, **options)


def cluster(name, location, location_type="Secret", *, version="v1beta2"):
    place = {"kubeConfig": {"location": location, "locationType": location_type}}
    spec = place if version == "v1beta1" else {"clusterSource": place}
    return document("MultiKueueCluster", name, version=version, **spec)


def cluster_queue(name="main", checks=("berth",), *, version="v1beta2", **spec):
    rules = [each if isinstance(each, dict) else {"name": each} for each in checks]
    listed = (
        {"admissionChecks": list(checks)}
        if version == "v1beta1"
        else {"admissionChecksStrategy": {"admissionChecks": rules}}
    )
    return document("ClusterQueue", name, version=version, **listed, **spec)


def reserved(checks=("berth",), queue="main", **states):
    """The status of a Workload that has its quota."""
    return {
        "admission": {"clusterQueue": queue, "podSetAssignments": [{"name": "main"}]},
        "conditions": [condition("QuotaReserved")],
        "admissionChecks": [{"name": name, "state": states.get(name, "Pending"), "message": ""} for name in checks],
    }


def workload(job, status, *, version="v1beta2", **spec):
    meta = job["metadata"]
    made = document("Workload", f"for-{meta['name']}", meta["namespace"], version=version, **spec)
    made["metadata"]["ownerReferences"] = [owner(job)]
    return made | {"status": status}


def owner(job):
    meta = job["metadata"]
    return {
        "apiVersion": job["apiVersion"],
        "kind": job["kind"],
        "name": meta["name"],
        "uid": meta.get("uid", "uid"),
        "controller": True,
    }
