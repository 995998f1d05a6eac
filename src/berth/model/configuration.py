"""What pods are configured with."""

from berth.model.meta import Object
from berth.model.pod import Named


class ConfigMap(Object, frozen=True):
    PLURAL = "configmaps"

    data: dict[str, str] = {}


class Secret(Object, frozen=True):
    PLURAL = "secrets"

    type: str = ""
    data: dict[str, bytes] = {}

    def __repr__(self) -> str:
        return f"Secret({self.key})"


class ServiceAccount(Object, frozen=True):
    PLURAL = "serviceaccounts"

    image_pull_secrets: tuple[Named, ...] = ()
