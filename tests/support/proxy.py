"""A loopback TCP proxy whose link can be cut, hung or slowed."""

import asyncio
import contextlib
import socket
import struct
import threading

from berth.sandbox.processes import LOOPBACK


class Proxy:
    """Forwards `port` to a loopback port, on a thread of its own. `restore` undoes every fault."""

    def __init__(self, target_port):
        self.connections = 0
        """How many it has accepted."""
        self._target_port = target_port
        self._is_cut = False
        self._delay = 0
        self._requests_pass, self._replies_pass = asyncio.Event(), asyncio.Event()
        self._writers = set()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self.restore()
        self._server = self._run(asyncio.start_server(self._serve, LOOPBACK, 0))
        self.port = self._server.sockets[0].getsockname()[1]

    def kubeconfig(self, plane, token=None):
        """Return a kubeconfig that reaches the control plane through this proxy."""
        return plane.write_kubeconfig(token=token, server=f"https://{LOOPBACK}:{self.port}")

    def cut(self):
        """Reset every connection, and each new one. Whatever was held back is lost."""
        self._run(self._set(cut=True))

    def hang(self, *, replies_only=False):
        """Hold all bytes back and close nothing. With `replies_only`, requests on open connections take effect."""
        self._run(self._set(requests=replies_only, replies=False))

    def slow(self, seconds):
        """Delay each chunk, in each direction."""
        self._run(self._set(delay=seconds))

    def restore(self):
        """Let everything pass, what `hang` held back included."""
        self._run(self._set())

    def close(self):
        self._run(self._shut_down())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def _run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    async def _set(self, *, cut=False, delay=0, requests=True, replies=True):
        self._is_cut, self._delay = cut, delay
        if cut:
            for writer in self._writers:
                _reset(writer)
        for gate, is_open in ((self._requests_pass, requests), (self._replies_pass, replies)):
            gate.set() if is_open else gate.clear()

    async def _shut_down(self):
        self._server.close()
        await self._set(cut=True)
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True)

    async def _serve(self, from_client, to_client):
        self.connections += 1
        try:
            from_server, to_server = await asyncio.open_connection(LOOPBACK, self._target_port)
        except OSError:
            _reset(to_client)
            return
        pair = {to_client, to_server}
        if self._is_cut:
            for writer in pair:
                _reset(writer)
            return
        self._writers |= pair
        await asyncio.gather(
            self._pump(from_client, to_server, self._requests_pass),
            self._pump(from_server, to_client, self._replies_pass),
        )
        self._writers -= pair

    async def _pump(self, reader, writer, gate):
        with contextlib.suppress(OSError):
            while chunk := await reader.read(1 << 18):
                await asyncio.sleep(self._delay)
                await gate.wait()
                if writer.is_closing():
                    break
                writer.write(chunk)
                await writer.drain()
        await gate.wait()
        writer.close()


def _reset(writer):
    with contextlib.suppress(OSError):
        writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    writer.transport.abort()
