"""The users of the clusters. Their work comes in waves, so that the node groups both grow and shrink."""

import contextlib
import http.client
import itertools
import time
from collections import defaultdict

from berth.model.labels import ZONE
from tests.dispatcher.clusters import record_of
from tests.dispatcher.documents import RUN_FOR, job
from tests.soak.checks import SIZE
from tests.support import objects
from tests.support.api import ApiFailure
from tests.support.estate import GROUPS

BUSY, LULL = 25.0, 15.0
_MOST_GROUPS, _MOST_JOBS = 30, 15
_FIXED = {"pool": "fixed"}
_STOP_AFTER = {"kube-berth.io/stop-after": "500ms"}


class Churn:
    def __init__(self, estate, chance):
        self._estate, self._chance = estate, chance
        self._numbers = itertools.count()
        self._expiry = {worker: {} for worker in estate.workers}
        """When each group of pods may be deleted, by its name."""
        self._undo = []
        """When to resume a job or uncordon a node, and the call that does it."""
        self._open_jobs = []
        self._anywhere = estate.push("anywhere:1", *GROUPS)
        self._only = {arch: estate.push(f"{arch}-only:1", arch) for arch in GROUPS}
        for worker, arch, zone in itertools.product(estate.workers, GROUPS, "ab"):
            worker.create(objects.node(f"{worker.name}-{arch}-{zone}", arch=arch, zone=zone, labels=_FIXED))
        estate.east.create(objects.node("dedicated", zone="a", taints=[{"key": "dedicated", "effect": "NoSchedule"}]))
        header = {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass"}
        estate.east.create({**header, "metadata": {"name": "filler"}, "value": -10})

    def run(self, stop):
        started = time.monotonic()
        acts = {self._east_pods: 8, self._west_pods: 2, self._submit: 6, self._suspend: 2, self._cancel: 0.5}
        acts[self._cordon] = 0.5
        while not stop.wait(0.4):
            if (time.monotonic() - started) % (BUSY + LULL) < BUSY:
                with _unless_down():
                    self._chance.choices([*acts], acts.values())[0]()
            self.tidy()

    def undo(self, now=float("inf")):
        for entry in [entry for entry in self._undo if entry[0] <= now]:
            with _unless_down():
                with _unless_gone():
                    entry[1]()
                self._undo.remove(entry)

    def tidy(self):
        """Delete what is done. A pod that waits stays, unless it can never fit: deleting it could hide a fault."""
        now, manager = time.monotonic(), self._estate.manager
        self.undo(now)
        for worker, expiry in self._expiry.items():
            if due := [name for name, when in expiry.items() if when < now]:
                with _unless_down():
                    groups = defaultdict(list)
                    for pod in worker.list("Pod", labels=f"app in ({','.join(due)})"):
                        groups[pod["metadata"]["labels"]["app"]].append(pod["spec"].get("nodeName"))
                    for name in due:
                        if all(groups[name]) or name.startswith("huge"):
                            worker.request("DELETE", worker.path("Pod"), labelSelector=f"app={name}")
                            del expiry[name]
        with _unless_down():
            phases = {each["metadata"]["name"]: record_of(each).get("phase") for each in manager.list("Job")}
            self._open_jobs = [name for name, phase in phases.items() if phase != "Finished"]
            for name in phases.keys() - self._open_jobs:
                manager.delete("Job", name)

    def _east_pods(self):
        self._pods(
            self._estate.east,
            ["plain", "apart", "spread", "together", "pooled", "filler", "urgent", "tolerant", "huge"],
        )

    def _west_pods(self):
        self._pods(self._estate.west, ["plain", "apart"])

    def _pods(self, worker, kinds):
        chance = self._chance
        kind, size = chance.choice(kinds), chance.randint(2, 4 if worker is self._estate.west else 6)
        name = f"{kind}-{next(self._numbers)}"
        spec, notes = self._spec(kind, name), {RUN_FOR: f"{chance.randint(1, 8)}s", **_STOP_AFTER}
        if kind in ("spread", "together"):
            notes |= {RUN_FOR: "forever", SIZE: str(size)}
        if len(self._expiry[worker]) < _MOST_GROUPS:
            self._expiry[worker][name] = time.monotonic() + chance.uniform(5, 12)
            pods = [objects.pod(f"{name}-{index}", labels={"app": name}, **spec) for index in range(size)]
            worker.create_all([{**pod, "metadata": {**pod["metadata"], "annotations": notes}} for pod in pods])

    def _spec(self, kind, name):
        chance, own = self._chance, {"app": name}
        pool = chance.choice([*GROUPS])
        usual = {"cpu": f"{chance.randint(1, 15)}00m", "memory": f"{chance.randint(1, 6)}Gi", "image": self._image()}
        return (usual | {"restartPolicy": "Never"}) | {
            "plain": {},
            "apart": {"affinity": objects.anti_affinity(objects.term(own))},
            "spread": {"topologySpreadConstraints": [objects.spread(own)], "image": self._anywhere},
            "together": {"affinity": objects.affinity(objects.term(own, ZONE)), "image": self._anywhere},
            "pooled": {"nodeSelector": {"pool": pool}, "image": self._only[pool]},
            "filler": {"nodeSelector": _FIXED, "priorityClassName": "filler", "cpu": 2},
            "urgent": {"nodeSelector": _FIXED, "cpu": 2},
            "tolerant": {"tolerations": [{"key": "dedicated", "operator": "Exists"}]},
            "huge": {"cpu": 64},
        }[kind]

    def _image(self):
        """Often one of the newest, which nobody may have read yet."""
        images = [*self._estate.images]
        return self._chance.choice(self._chance.choice([images, images[-2:]]))

    def _submit(self):
        chance, name = self._chance, f"job-{next(self._numbers)}"
        spec = self._spec(chance.choice(["plain", "plain", "apart", "pooled"]), name)
        del spec["restartPolicy"]
        document = job(name, chance.randint(1, 3), run_for=f"{chance.randint(1, 5)}s", **spec)
        document["spec"]["template"]["metadata"]["annotations"] |= _STOP_AFTER
        if len(self._open_jobs) < _MOST_JOBS:
            self._estate.manager.create(document)

    def _young_job(self):
        """Older ones are left alone: one that is lost must still be there at the end."""
        return max(self._open_jobs, key=lambda name: int(name.removeprefix("job-")), default=None)

    def _suspend(self):
        if name := self._young_job():
            self._for_a_while(self._estate.manager, "Job", name, "suspend")

    def _cancel(self):
        if name := self._young_job():
            self._estate.manager.delete("Job", name)

    def _cordon(self):
        name = f"east-{self._chance.choice([*GROUPS])}-{self._chance.choice('ab')}"
        self._for_a_while(self._estate.east, "Node", name, "unschedulable")

    def _for_a_while(self, cluster, kind, name, field):
        def put(value):
            cluster.patch(kind, name, {"spec": {field: value}})

        self._undo.append((time.monotonic() + self._chance.uniform(0.5, 4), lambda: put(False)))
        with _unless_gone():
            put(True)


@contextlib.contextmanager
def _unless_down():
    """An API server may be down, or so new that it still refuses things."""
    try:
        yield
    except (OSError, http.client.HTTPException):
        pass
    except ApiFailure as failure:
        if failure.status not in (403, 429) and failure.status < 500:
            raise


@contextlib.contextmanager
def _unless_gone():
    try:
        yield
    except ApiFailure as failure:
        if failure.status != 404:
            raise
