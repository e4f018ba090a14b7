"""Two models and their users on one event loop, with a real router between them."""

import asyncio
import re
import socket
import struct
from contextlib import suppress

from tests.gallery.faults import sound
from tests.gallery.protocols import sound_answer
from tests.support.sockets import chunk, post

_PROMPT = b'{"model": "m", "messages": [{"role": "user", "content": "Where is my parcel?"}]}'
_HEADER = re.compile(rb"(?im)^([\w-]+): *([^\r]*)")
_AT_ONCE = 16
_PAUSE = 0.02


class Service:
    """The candidate shows `fault` on every `one_in`th question. A user gives up only when the
    model says that it hangs, never by a timer, so a busy machine abandons no sound answer."""

    def __init__(self, router_address):
        self._router_address = router_address
        self._tasks = set()
        self._stalled = {}
        self.protocol = None
        self.hanging = 0
        """The calls that are left open for good."""
        self.set_fault(None)

    def set_fault(self, fault, one_in=1):
        self._fault, self._one_in = fault, one_in
        self.faults_shown = 0
        self.users_failed = 0

    async def start(self):
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", 0, backlog=1024)
        self.url = f"http://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"

    async def stop(self):
        self._server.close()
        await self.hang_up()

    async def hang_up(self):
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def visit(self, visits):
        """Each is a user and a question. Returns when all have ended, or are waiting for good."""
        room = asyncio.Semaphore(_AT_ONCE)

        async def one(user, question):
            stalled = self._stalled[user] = asyncio.get_running_loop().create_future()
            async with room:
                asking = self._track(asyncio.create_task(self._ask(user, question)))
                await asyncio.wait([asking, stalled], return_when=asyncio.FIRST_COMPLETED)
            del self._stalled[user]
            if stalled.done() and stalled.result().client_leaves:
                await asyncio.sleep(3 * _PAUSE)
                asking.cancel()
            elif asking.done():
                asking.result()

        await asyncio.gather(*(one(*visit) for visit in visits))

    def _track(self, task):
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _ask(self, user, question):
        extra = (
            f"x-account-id: {user}\r\nCookie: visitor={user}\r\nx-question: {question}\r\n"
            "Content-Type: application/json\r\nAccept-Encoding: gzip\r\nConnection: close\r\n"
        )
        reader, writer = await asyncio.open_connection(*self._router_address)
        try:
            writer.write(post(user, _PROMPT, f"/{self.protocol.name}{self.protocol.path}", extra))
            with suppress(ConnectionError):
                await reader.read()
        finally:
            writer.close()

    async def _serve(self, reader, writer):
        self._track(asyncio.current_task())
        with suppress(ConnectionError, asyncio.IncompleteReadError, asyncio.CancelledError):
            while await self._answer(reader, writer):
                pass
        writer.close()

    async def _answer(self, reader, writer):
        """Says whether the connection can take another request."""
        head = await reader.readuntil(b"\r\n\r\n")
        headers = {name.lower(): value.decode() for name, value in _HEADER.findall(head)}
        await reader.readexactly(int(headers[b"content-length"]))
        question = int(headers[b"x-question"])
        live = b"x-rampgate-shadow" not in headers
        broken = self._fault and b"x-candidate" in headers and question % self._one_in == 0
        if broken:
            self.faults_shown += 1
            self.users_failed += live
        reply = (self._fault.reply if broken else sound)(self.protocol, sound_answer(question))
        hangs = reply.then in ("hang", "trickle")
        if (
            live
            and (hangs or reply.delay)
            and (stalled := self._stalled.get(headers[b"x-user-id"]))
        ):
            stalled.set_result(reply)
        if reply.delay:
            await asyncio.sleep(reply.delay)
        writer.write(reply.data)
        if reply.then == "reset":
            at_once = struct.pack("ii", 1, 0)
            writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, at_once)
        if hangs:
            ends_anyway = (live and reply.client_leaves) or self._fault.timeout != "5m"
            await self._hang(reader, writer, reply, for_good=not ends_anyway)
        return reply.then == "go on"

    async def _hang(self, reader, writer, reply, for_good):
        for _ in range(2 if reply.then == "trickle" else 0):
            await asyncio.sleep(_PAUSE)
            if not writer.is_closing():
                writer.write(chunk(b"\n"))
        self.hanging += for_good
        try:
            await reader.read()
        finally:
            self.hanging -= for_good
