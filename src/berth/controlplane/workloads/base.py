"""What every workload controller has: its pods, a way to create more, and a report of how far it has come."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import count

from berth.controlplane.admission import RefusedPod
from berth.controlplane.apiserver import ApiServer
from berth.controlplane.controllers import replacement_pod
from berth.controlplane.state import ClusterState
from berth.model.meta import Object
from berth.model.pod import Pod, is_ready
from berth.model.volumes import ClaimTemplate
from berth.model.workloads import WorkloadRef


class PodSet:
    """One controller's unfinished pods, by key."""

    def __init__(self, pods: Iterable[tuple[str, Pod]]) -> None:
        self.active: dict[str, Pod] = {}
        """Those that are not terminating."""
        self.unready: dict[str, Pod] = {}
        """The active ones that are not Ready."""
        self.terminating: dict[str, Pod] = {}
        for key, pod in pods:
            self.update(key, pod)

    @classmethod
    def at_start(cls, state: ClusterState, owner: WorkloadRef) -> "PodSet":
        """Return an owner's pods in the initial state. Runs share the result, so `copy` it to change it."""
        return state.cached(("pods", owner), lambda: cls(state.keyed_pods_of(owner)))

    def copy(self) -> "PodSet":
        other = PodSet(())
        other.active, other.unready, other.terminating = (
            self.active.copy(),
            self.unready.copy(),
            self.terminating.copy(),
        )
        return other

    @property
    def ready(self) -> int:
        return len(self.active) - len(self.unready)

    def update(self, key: str, pod: Pod | None) -> None:
        if pod is None or pod.terminating:
            self.active.pop(key, None)
            self.unready.pop(key, None)
            if pod is None:
                self.terminating.pop(key, None)
            else:
                self.terminating[key] = pod
            return
        self.active[key] = pod
        if is_ready(pod):
            self.unready.pop(key, None)
        else:
            self.unready[key] = pod


@dataclass(frozen=True, slots=True)
class Wait:
    """What keeps a controller from its next step."""

    reason: str
    pod: Pod | None = None
    """The pod that it waits for, if it waits for one."""
    advice: str = ""
    needs_proof: bool = False
    """Whether the advice holds only if the new pod would fit once the old pods have gone."""


@dataclass(frozen=True, slots=True)
class Progress:
    """How far a workload is from what its spec asks for."""

    replicas: int
    missing: int
    """How many pods it has yet to create."""
    wait: Wait | None = None
    """Set if pods are missing, or if a rollout has not finished."""
    updated: int = 0
    """How many pods of the present template are Ready."""
    old: int = 0
    """How many pods a rollout has yet to replace."""
    max_surge: int = 0
    max_unavailable: int = 0
    rolled: bool = False
    """Whether it had a rolling update to make, or is stuck in another kind of update."""


class Controller(ABC):
    claim_templates: tuple[ClaimTemplate, ...] = ()

    def __init__(self, api: ApiServer, name: WorkloadRef, pods: PodSet, seed: int) -> None:
        self.api = api
        self.name = name
        self.pods = pods
        self.refused: RefusedPod | None = None
        """The last pod that it tried to create, if the API server refused it."""
        self.seed = seed

    @property
    def must_retry(self) -> bool:
        """Whether the API server refused its last request, so that it tries again when quota may have been freed."""
        return self.refused is not None

    @abstractmethod
    def sync(self) -> None:
        """Create and delete pods, as far as that can be done without waiting."""

    @abstractmethod
    def progress(self) -> Progress: ...

    @abstractmethod
    def next_pods(self) -> Iterator[Pod | RefusedPod]:
        """Yield the pods that it would create next, and if it could be scaled up, more without end."""

    def obstacle(self) -> Wait | None:
        """Return what keeps it from even asking for its next pod, and will not end by itself. This changes nothing."""
        return None

    @property
    def is_due(self) -> bool:
        """Whether it would create a missing pod at once, rather than wait for another pod."""
        return True

    def never_stops(self, pod: Pod) -> bool:
        return pod.terminating and not self.api.is_reachable(pod.spec.node_name)

    def pod_changed(self, old: Pod | None, new: Pod | None) -> None:  # noqa: B027 - most need only `pods`
        """Hear of a change to one of its pods, after `pods` has been updated."""

    def records(self) -> Iterator[Object]:
        """Yield the objects in which the real controller records its work, so that another can take over."""
        return iter(())

    def all_pods(self) -> Iterator[Pod]:
        yield from self.pods.active.values()
        yield from self.pods.terminating.values()

    def create(self, pod: Pod | RefusedPod) -> bool:
        result = self.api.create_pod(pod, self.claim_templates)
        self.refused = result if isinstance(result, RefusedPod) else None
        return self.refused is None

    def unused(self, pods: Iterable[Pod | RefusedPod]) -> Iterator[Pod | RefusedPod]:
        """Skip the pods whose generated names are taken."""
        store = self.api.store
        return (pod for pod in pods if store.get(Pod, pod_of(pod).key) is None)

    def refusal(self) -> Wait | None:
        return Wait(self.refused.reason) if self.refused else None


def chance(seed: int, name: str) -> bytes:
    """Return a sort key for a choice that upstream leaves to chance. With the seed 0, all keys are equal."""
    return hashlib.blake2b(f"{seed} {name}".encode(), digest_size=8).digest() if seed else b""


def pod_of(made: Pod | RefusedPod) -> Pod:
    return made.pod if isinstance(made, RefusedPod) else made


def copies(pod: Pod) -> Iterator[Pod]:
    """Yield unscheduled copies of a pod without end, for an owner whose template is not known."""
    return (replacement_pod(pod, f"{pod.name}-{number}") for number in count(1))


def whole_number(text: str, otherwise: int = 0) -> int:
    return int(text) if text.isascii() and text.removeprefix("-").isdigit() and len(text) < 20 else otherwise
