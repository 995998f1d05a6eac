"""What every Kubernetes object has.

The structs hold only the fields that Berth reads, so never send one back whole: write by patch. Replicas share
their parts, so treat the dicts inside as frozen too, and change an object with `msgspec.structs.replace`.
Timestamps stay RFC 3339 strings in UTC, which sort in time order.
"""

from typing import ClassVar

import msgspec

Labels = dict[str, str]

LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"


class Model(msgspec.Struct, frozen=True, gc=False, omit_defaults=True, rename="camel"):
    """The base of every wire struct."""


class OwnerReference(Model, frozen=True):
    api_version: str = ""
    kind: str = ""
    name: str = ""
    uid: str = ""
    controller: bool = False


class ObjectMeta(Model, frozen=True):
    name: str = ""
    namespace: str = ""
    generate_name: str = ""
    uid: str = ""
    resource_version: str = ""
    generation: int = 0
    creation_timestamp: str | None = None
    deletion_timestamp: str | None = None
    labels: Labels = {}
    annotations: dict[str, str] = {}
    owner_references: tuple[OwnerReference, ...] = ()
    finalizers: tuple[str, ...] = ()


class Condition(Model, frozen=True):
    type: str = ""
    status: str = ""
    reason: str = ""
    message: str = ""
    last_transition_time: str | None = None
    observed_generation: int = 0


class Object(Model, frozen=True):
    """A top-level object. A subclass's name is its kind, and it says where the API serves it."""

    API_VERSION: ClassVar[str] = "v1"
    PLURAL: ClassVar[str] = ""
    NAMESPACED: ClassVar[bool] = True

    metadata: ObjectMeta = ObjectMeta()

    @property
    def name(self) -> str:
        return self.metadata.name

    @property
    def namespace(self) -> str:
        return self.metadata.namespace

    @property
    def key(self) -> str:
        """`namespace/name`, or the name alone outside a namespace."""
        meta = self.metadata
        return f"{meta.namespace}/{meta.name}" if meta.namespace else meta.name

    @property
    def terminating(self) -> bool:
        return self.metadata.deletion_timestamp is not None

    @property
    def controller(self) -> OwnerReference | None:
        for owner in self.metadata.owner_references:
            if owner.controller:
                return owner
        return None


def find_condition(conditions: tuple[Condition, ...], condition_type: str) -> Condition | None:
    for condition in conditions:
        if condition.type == condition_type:
            return condition
    return None
