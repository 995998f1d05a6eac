"""The sandbox's simulated kubelet, on a thread beside a test."""

import asyncio
import contextlib
import threading

from berth.kube.client import Client
from berth.kube.kubeconfig import find_cluster
from berth.sandbox.kubelet import Kubelet
from berth.sandbox.provisioner import Provisioner


class KubeletThread:
    """Serves every Node of `plane` during a `with` block. `volumes` adds the simulated provisioner."""

    def __init__(self, plane, *, volumes=False):
        self._connection = find_cluster(plane.kubeconfig)
        self._parts = (Kubelet, Provisioner) if volumes else (Kubelet,)

    def __enter__(self):
        self._loop = asyncio.new_event_loop()
        self._task = self._loop.create_task(self._serve())
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._loop.call_soon_threadsafe(self._task.cancel)
        self._thread.join()
        self._loop.close()

    def _run(self):
        with contextlib.suppress(asyncio.CancelledError):
            self._loop.run_until_complete(self._task)

    async def _serve(self):
        async with Client(self._connection, name="kubelet") as client, asyncio.TaskGroup() as group:
            for part in self._parts:
                group.create_task(part(client).run())
