import asyncio

import pytest

from berth.kube.client import Client
from berth.kube.kubeconfig import find_cluster


@pytest.fixture
async def client(plane):
    async with Client(find_cluster(plane.kubeconfig)) as connected:
        yield connected


@pytest.fixture
async def background():
    """Starts coroutines that are cancelled after the test."""
    tasks = []

    def start(work):
        tasks.append(asyncio.create_task(work))
        return tasks[-1]

    yield start
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
