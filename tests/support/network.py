"""TCP relays on loopback, which can be cut."""

import asyncio
import contextlib
import itertools
import threading

from tests.support.processes import free_port


class Network:
    """The thread on which the links run."""

    def __enter__(self):
        self._loop = asyncio.new_event_loop()
        self._links = []
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        return self

    def link(self, ports):
        """`ports()` lists where it leads. Connections take turns, as behind a Service."""
        self._links.append(link := TcpRelay(self, ports))
        link.set("open")
        return link

    def run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(60)

    def __exit__(self, *_):
        for link in self._links:
            link.set("refusing")


class TcpRelay:
    """Refusing, it resets its connections and takes no more. Silent, it holds their bytes back
    until it is open again, which is what a black hole is to TCP."""

    def __init__(self, network, ports):
        self.port = free_port()
        self._network = network
        self._ports = ports
        self._passing = asyncio.Event()
        self._turns = itertools.count()
        self._server = None
        self._writers = set()

    def set(self, state):
        self._network.run(self._set(state))

    async def _set(self, state):
        self._passing.clear() if state == "silent" else self._passing.set()
        if state != "refusing":
            self._server = self._server or await asyncio.start_server(
                self._join, "127.0.0.1", self.port
            )
        elif self._server:
            self._server.close()
            self._server = None
            for writer in self._writers:
                writer.transport.abort()

    async def _join(self, near_reader, near_writer):
        writers = {near_writer}
        self._writers |= writers
        with contextlib.suppress(OSError):
            await self._passing.wait()
            if ports := self._ports():
                port = ports[next(self._turns) % len(ports)]
                far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
                writers.add(far_writer)
                self._writers |= writers
                await asyncio.gather(
                    self._pump(near_reader, far_writer), self._pump(far_reader, near_writer)
                )
        self._writers -= writers
        near_writer.close()

    async def _pump(self, reader, writer):
        with contextlib.suppress(OSError):
            while data := await reader.read(65536):
                await self._passing.wait()
                if writer.is_closing():
                    break
                writer.write(data)
                await writer.drain()
        await self._passing.wait()
        writer.close()
