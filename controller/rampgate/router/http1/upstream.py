"""One connection to a backend: it writes a call's request and reads the answer's framing."""

import asyncio
import fcntl
import random
import socket
import sys
import termios
from time import monotonic
from typing import TYPE_CHECKING, cast

from rampgate.router import limits
from rampgate.router.chunks import ChunkReader
from rampgate.router.http1.parse import CHUNKED, UNTIL_CLOSE, HttpError, Response, parse_answer

if TYPE_CHECKING:
    from rampgate.router.backends import Origin
    from rampgate.router.call import BackendCall


class Upstream(asyncio.Protocol):
    __slots__ = (
        "_answer", "_chunks", "_origin", "_partial", "_remaining", "_retire_at", "_socket",
        "call", "congested", "idle_since", "transport", "unanswered",
    )  # fmt: skip

    transport: asyncio.Transport

    def __init__(self, origin: "Origin") -> None:
        self._origin = origin
        # Spread out, so that connections that were opened together are not replaced together.
        self._retire_at = monotonic() + limits.BACKEND_AGE * random.uniform(0.75, 1)
        self._answer: Response | None = None
        self._partial = b""
        self._remaining = 0
        self._chunks: ChunkReader | None = None
        self._socket: socket.socket | None = None
        self.call: BackendCall | None = None
        self.congested = False
        self.idle_since = 0.0
        """Zero until the connection has served a call."""
        self.unanswered = 0
        """The bytes written for this call."""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        if transport.get_extra_info("sslcontext"):
            # TLS tells of a bare close only once its socket is gone, too late for `_closed_first`.
            self._socket = transport.get_extra_info("socket").dup()

    def write(self, data: bytes) -> None:
        self.unanswered += len(data)
        if not self.transport.is_closing():
            self.transport.write(data)

    def close(self) -> None:
        self.call = None
        if self in self._origin.idle:
            self._origin.idle.remove(self)
        if self._socket:
            self._socket.close()
        self.transport.abort()

    def data_received(self, data: bytes) -> None:
        call = self.call
        if call is None:
            self.close()
            return
        call.quiet_since = 0.0
        try:
            if (chunks := self._chunks) is not None:
                content, onward = chunks.read(data), call.onward
                if onward is None or chunks.rest is not None or onward.is_closing():
                    self._take_chunks(call, None, chunks.rest, content, data)
                else:  # The middle of a token stream, where each further call would show.
                    onward.write(data)
                    if call.transcript is not None and content:
                        call.transcript.add(content, monotonic() - call.started)
            elif self._answer is None:
                self._read_head(call, data)
            else:
                self._read_body(call, None, data)
        except HttpError as refusal:
            call.fail(str(refusal))

    def _read_head(self, call: "BackendCall", data: bytes) -> None:
        if self._partial:
            data, self._partial = self._partial + data, b""
        while (end := data.find(b"\r\n\r\n", 0, limits.HEAD) + 4) > 3:
            answer, data = parse_answer(data[:end]), data[end:]
            if answer.status >= 200:
                self._answer = answer
                bodiless = answer.status in (204, 304) or call.request.method == b"HEAD"
                self._remaining = 0 if bodiless else answer.length
                if self._remaining == CHUNKED:
                    self._chunks = ChunkReader()
                self._read_body(call, answer, data)
                return
            if answer.status == 101:
                call.switch(self, answer, data)
                return
            call.interim(answer)
        if len(data) >= limits.HEAD:
            raise HttpError(502, f"the answer's headers are larger than {limits.HEAD // 1024} KiB")
        if not b"HTTP/".startswith(data[:5]):
            raise HttpError(502, "the answer is not HTTP")
        self._partial = data

    def _read_body(self, call: "BackendCall", answer: Response | None, data: bytes) -> None:
        """`answer` is given with the first bytes. What follows the body is never passed on."""
        remaining = self._remaining
        if remaining >= 0:
            content = data[:remaining]
            self._remaining = remaining = remaining - len(data)
            call.receive(answer, content, content)
            if remaining <= 0:
                self._end(call, not remaining)
        elif self._chunks and data:
            content = self._chunks.read(data)
            self._take_chunks(call, answer, self._chunks.rest, content, data)
        else:
            call.receive(answer, data, data)

    def _take_chunks(
        self,
        call: "BackendCall",
        answer: Response | None,
        rest: bytes | None,
        content: bytes,
        data: bytes,
    ) -> None:
        if rest is None:
            call.receive(answer, content, data)
        else:
            self._chunks = None
            call.receive(answer, content, data[: len(data) - len(rest)])
            self._end(call, not rest)

    def _end(self, call: "BackendCall", clean: bool) -> None:
        answer, upload, now = self._answer, call.request.upload, monotonic()
        self._answer = self.call = call.link = None
        if (
            clean and answer and answer.keep_alive and (upload is None or upload.done)
            and now < self._retire_at and not self._origin.retired
        ):  # fmt: skip
            self.idle_since = now
            self.transport.resume_reading()
            self._origin.idle.append(self)
        else:
            self.close()
        call.finish(now)

    def eof_received(self) -> None:
        call = self.call
        if call is None:
            self.close()
        elif self._answer and self._remaining == UNTIL_CLOSE:
            self._end(call, False)
        elif self.idle_since and not (self._answer or self._partial) and self._closed_first():
            call.resend()
        else:
            self._break(call)

    def _closed_first(self) -> bool:
        """Whether the backend closed this pooled connection before the request reached it.

        The segment that closes a connection acknowledges all that had arrived by then. So if the
        kernel still has none of the request acknowledged, sending it again cannot run it twice.
        """
        try:
            descriptor = (self._socket or self.transport.get_extra_info("socket")).fileno()
            queued = fcntl.ioctl(descriptor, termios.TIOCOUTQ, bytes(4))
        except (OSError, ValueError):
            return False
        unsent = 0 if self._socket else self.transport.get_write_buffer_size()
        return int.from_bytes(queued, sys.byteorder) + unsent >= self.unanswered

    def connection_lost(self, error: Exception | None) -> None:
        if self.call and (error or not self._socket):
            self._break(self.call)
        else:
            self.eof_received()

    def _break(self, call: "BackendCall") -> None:
        when = "in mid-answer" if self._answer else "without answering"
        call.fail(f"it closed the connection {when}")

    def hand_over(self) -> asyncio.Transport:
        """Stop reading HTTP."""
        self.call = None
        if self._socket:
            self._socket.close()
        return self.transport

    def pause_writing(self) -> None:
        self.congested = True

    def resume_writing(self) -> None:
        self.congested = False
        if self.call and self.call.request.upload:
            self.call.request.upload.client.regulate()
