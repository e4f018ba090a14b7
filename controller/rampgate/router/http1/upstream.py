"""One connection to a backend: it writes a call's request and reads the response's framing."""

import asyncio
import fcntl
import random
import socket
import sys
import termios
from collections.abc import Iterator
from time import monotonic
from typing import cast

from rampgate.router import limits
from rampgate.router.calls import BackendCall
from rampgate.router.exchange import UNSTATED, HttpError, Request, Response
from rampgate.router.http1.parse import CHUNKED, ChunkReader, Http1Response, parse_response
from rampgate.router.http1.relay import (
    BODILESS_STATUSES,
    body_pieces,
    format_request,
    request_chunks,
)
from rampgate.router.origins import Origin


class Upstream(asyncio.Protocol):
    __slots__ = (
        "_call", "_chunks", "_idle", "_next_piece", "_origin", "_partial_head",
        "_pieces", "_remaining", "_response", "_retire_at", "_socket", "_written", "congested",
        "idle_since", "transport",
    )  # fmt: skip

    transport: asyncio.Transport

    def __init__(self, origin: Origin, idle: list["Upstream"]) -> None:
        """It waits in `idle` between calls."""
        self._origin = origin
        self._idle = idle
        # Spread out, so that connections that were opened together are not replaced together.
        self._retire_at = monotonic() + limits.BACKEND_AGE * random.uniform(0.75, 1)
        self._call: BackendCall | None = None
        self._written = 0
        """The bytes of this call's request."""
        self._pieces: Iterator[bytes] | None = None
        self._next_piece: bytes | None = None
        """What is left to send of a large body."""
        self._response: Http1Response | None = None
        self._partial_head = b""
        self._remaining = 0
        self._chunks: ChunkReader | None = None
        self._socket: socket.socket | None = None
        self.congested = False
        self.idle_since = 0.0
        """Zero until the connection has served a call."""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        if transport.get_extra_info("sslcontext"):
            # TLS tells of a bare close only once its socket is gone, too late for `_closed_first`.
            self._socket = transport.get_extra_info("socket").dup()

    def send(self, call: BackendCall, request: Request) -> None:
        self._call = call
        is_small = len(request.body) <= limits.BACKLOG
        message = format_request(request, call.target, is_small)
        self._written = len(message)
        self.transport.write(message)
        if not is_small:
            self._pieces = body_pieces(request, call.target)
            self._next_piece = next(self._pieces)
            self._send_piece()

    def _send_piece(self) -> None:
        """One for each turn of the loop, so that other requests are served in between."""
        piece, pieces = self._next_piece, self._pieces
        if piece is None or pieces is None or self.congested or self.transport.is_closing():
            return
        self._next_piece = next(pieces, None)
        self._written += len(piece)
        self.transport.write(piece)
        if not self.congested:
            asyncio.get_running_loop().call_soon(self._send_piece)

    def send_body(self, content: bytes, done: bool) -> None:
        call = self._call
        if call and call.request.length == CHUNKED:
            content = request_chunks(call.request, call.target, content, done)
        self._written += len(content)
        if not self.transport.is_closing():
            self.transport.write(content)

    def pause_writing(self) -> None:
        self.congested = True

    def resume_writing(self) -> None:
        self.congested = False
        if self._next_piece:
            asyncio.get_running_loop().call_soon(self._send_piece)
        elif self._call:
            self._call.resume_upload()

    def pause_reading(self) -> None:
        self.transport.pause_reading()

    def resume_reading(self) -> None:
        self.transport.resume_reading()

    def data_received(self, data: bytes) -> None:
        call = self._call
        if call is None:
            self.close()
            return
        call.quiet_since = 0.0
        chunks = self._chunks
        try:
            if chunks is not None:
                content = chunks.read(data)
                shortcut = call.shortcut
                if shortcut is None or chunks.rest is not None or shortcut.is_closing():
                    self._pass_chunks(call, None, content, data)
                else:  # The middle of a token stream, where each further function call would show.
                    shortcut.write(data)
                    if call.buffer is not None and content:
                        call.buffer.add(content, monotonic() - call.started)
            elif self._response is None:
                self._read_head(call, data)
            else:
                self._read_body(call, None, data)
        except HttpError as error:
            call.fail(str(error))

    def _read_head(self, call: BackendCall, data: bytes) -> None:
        if self._partial_head:
            data = self._partial_head + data
            self._partial_head = b""
        while 4 <= (end := data.find(b"\r\n\r\n") + 4) <= limits.HEAD:
            response = parse_response(data[:end])
            data = data[end:]
            if response.status >= 200:
                self._response = response
                bodiless = response.status in BODILESS_STATUSES or call.request.method == b"HEAD"
                self._remaining = 0 if bodiless else response.length
                if self._remaining == CHUNKED:
                    self._chunks = ChunkReader()
                self._read_body(call, response, data)
                return
            if response.status == 101:
                call.switch_protocols(response, data)
                return
            call.interims += 1
            if call.interims > limits.INTERIM_RESPONSES:
                raise HttpError(502, f"it sent over {limits.INTERIM_RESPONSES:,} interim responses")
            call.receive_interim(response)
        if len(data) >= limits.HEAD:
            raise HttpError(502, f"the answer's headers are larger than {limits.HEAD // 1024} KiB")
        if not b"HTTP/".startswith(data[:5]):
            raise HttpError(502, "the answer is not HTTP")
        self._partial_head = data

    def _read_body(self, call: BackendCall, response: Response | None, data: bytes) -> None:
        """`response` is given with the first bytes. What follows the body is never passed on."""
        remaining = self._remaining
        if remaining >= 0:
            content = data[:remaining]
            self._remaining = remaining = remaining - len(data)
            call.receive(response, content, content)
            if remaining <= 0:
                self._end(call, remaining == 0)
        elif self._chunks and data:
            self._pass_chunks(call, response, self._chunks.read(data), data)
        else:
            call.receive(response, data, data)

    def _pass_chunks(
        self, call: BackendCall, response: Response | None, content: bytes, data: bytes
    ) -> None:
        rest = self._chunks.rest if self._chunks else None
        if rest is None:
            call.receive(response, content, data)
        else:
            self._chunks = None
            call.receive(response, content, data[: len(data) - len(rest)])
            self._end(call, not rest)

    def _end(self, call: BackendCall, clean: bool) -> None:
        """`clean` says that the backend is still connected, and sent nothing after the body."""
        response = self._response
        upload = call.request.upload
        self._response = self._call = call.connection = None
        now = monotonic()
        reusable = clean and response and response.keep_alive and (upload is None or upload.done)
        if reusable and now < self._retire_at and not (self._origin.retired or self._next_piece):
            self.idle_since = now
            self.transport.resume_reading()
            self._idle.append(self)
        else:
            self.close()
        call.finish(now)

    def eof_received(self) -> None:
        call = self._call
        began = self._response or self._partial_head
        if call is None:
            self.close()
        elif self._response and self._remaining == UNSTATED:
            self._end(call, False)
        elif self.idle_since and not began and self._closed_first():
            call.resend()
        else:
            self._fail(call)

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
        return int.from_bytes(queued, sys.byteorder) + unsent >= self._written

    def connection_lost(self, error: Exception | None) -> None:
        if self._call and (error or not self._socket):
            self._fail(self._call)
        else:
            self.eof_received()

    def _fail(self, call: BackendCall) -> None:
        when = "in mid-answer" if self._response else "without answering"
        call.fail(f"it closed the connection {when}")

    def hand_over(self) -> asyncio.Transport:
        self._call = self._pieces = self._next_piece = None
        if self._socket:
            self._socket.close()
        return self.transport

    def close(self) -> None:
        if self in self._idle:
            self._idle.remove(self)
        self.hand_over().abort()
