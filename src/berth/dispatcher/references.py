"""The objects that a pod cannot start without. The dispatcher copies none of them."""

from collections.abc import Iterator
from typing import NamedTuple

from berth.dispatcher.documents import find, get
from berth.kube.resources import Json, Resource
from berth.model.meta import Object

SECRETS = Resource("v1", "secrets", "Secret", form=Object, metadata_only=True)
CONFIG_MAPS = Resource("v1", "configmaps", "ConfigMap", form=Object, metadata_only=True)
SERVICE_ACCOUNTS = Resource("v1", "serviceaccounts", "ServiceAccount", form=Object, metadata_only=True)

_CONTAINERS = ("containers.*", "initContainers.*")
_PLACES = (
    (SECRETS, "volumes.*.secret", "secretName"),
    (SECRETS, "volumes.*.projected.sources.*.secret", "name"),
    (SECRETS, "volumes.*.csi.nodePublishSecretRef", "name"),
    *((SECRETS, f"{each}.env.*.valueFrom.secretKeyRef", "name") for each in _CONTAINERS),
    *((SECRETS, f"{each}.envFrom.*.secretRef", "name") for each in _CONTAINERS),
    (CONFIG_MAPS, "volumes.*.configMap", "name"),
    (CONFIG_MAPS, "volumes.*.projected.sources.*.configMap", "name"),
    *((CONFIG_MAPS, f"{each}.env.*.valueFrom.configMapKeyRef", "name") for each in _CONTAINERS),
    *((CONFIG_MAPS, f"{each}.envFrom.*.configMapRef", "name") for each in _CONTAINERS),
)


class Reference(NamedTuple):
    resource: Resource[Object]
    key: str

    def __str__(self) -> str:
        return f"{self.resource.kind} {self.key}"


def references(namespace: str, pod_spec: Json) -> Iterator[Reference]:
    """Claims are left to the engine. A missing pull secret does not stop a pod, and `default` comes by itself."""
    account = get(pod_spec, "serviceAccountName") or get(pod_spec, "serviceAccount")
    if account and account != "default":
        yield Reference(SERVICE_ACCOUNTS, f"{namespace}/{account}")
    for resource, path, name_field in _PLACES:
        for _, source in find(pod_spec, path):
            if (name := get(source, name_field)) and not get(source, "optional"):
                yield Reference(resource, f"{namespace}/{name}")
