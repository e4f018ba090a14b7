"""One client's connection: it reads requests, one at a time, and holds the client to its limits."""

import asyncio
import socket
import struct
from typing import TYPE_CHECKING, cast

from rampgate.router import limits
from rampgate.router.http1.parse import (
    CHUNKED,
    HttpError,
    Request,
    check_syntax,
    own_answer,
    parse_request,
)
from rampgate.router.upload import Upload

if TYPE_CHECKING:
    from rampgate.router.dispatch import Dispatcher
    from rampgate.router.relay import LiveCall

_PARTING = 2.0
"""Seconds for which a client that is being closed may go on sending. Closing with bytes unread
would reset the connection, and the answer might be lost."""


class Downstream(asyncio.Protocol):
    __slots__ = (
        "_backlog", "_closing", "_kept", "_proxy", "_scanned", "_since", "_unsent", "_upload",
        "congested", "relay", "request", "transport", "tunnelled",
    )  # fmt: skip

    transport: asyncio.Transport

    def __init__(self, proxy: "Dispatcher") -> None:
        self._proxy = proxy
        self._backlog = bytearray()
        """Part of a head, or requests that wait their turn."""
        self._scanned = 0
        self._upload: Upload | None = None
        """The body that is arriving."""
        self._kept: Upload | None = None
        """That of the request that has not been answered yet."""
        self._since = 0.0
        """When a sweep first saw the present wait. Progress sets it to zero."""
        self._unsent = 0
        self._closing = self.tunnelled = False
        self.request: Request | None = None
        """The request that has not been answered yet."""
        self.relay: LiveCall | None = None
        self.congested = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        if len(self._proxy.clients) >= self._proxy.most_clients:
            self._refuse(HttpError(503, "the router has too many connections"))
            self.transport.close()
        self._proxy.clients.add(self)

    def connection_lost(self, error: Exception | None) -> None:
        self._proxy.clients.discard(self)
        self._give_up()

    def data_received(self, data: bytes) -> None:
        try:
            if self._upload is not None:
                self._read_upload(self._upload, data)
            elif self._closing:
                pass
            elif self.request is not None or self._backlog or self.congested:
                self._backlog += data
                self._read_backlog()
            else:
                self._read_request(data)
        except HttpError as refusal:
            self._refuse(refusal)

    def _read_request(self, data: bytes) -> None:
        if data[0] <= 13 and not (data := data.lstrip(b"\r\n")):
            return
        end = data.find(b"\r\n\r\n", 0, limits.HEAD) + 4
        if end == 3:
            self._await_head(data)
            return
        self._since = 0.0
        self.request = request = parse_request(data[:end])
        length = request.length
        if length == CHUNKED or end + length > len(data):
            self._begin_upload(request, data[end:])
            return
        if length > 0:
            request.body = data[end : end + length]
            end += length
        if end < len(data):
            self._backlog += data[end:]
        self._proxy.serve(self, request)

    def _await_head(self, data: bytes) -> None:
        if len(data) >= limits.HEAD:
            raise HttpError(431, f"the request's headers are larger than {limits.HEAD // 1024} KiB")
        check_syntax(data)
        self._backlog += data
        self._scanned, self._since = len(data), 0.0

    def _read_backlog(self) -> None:
        backlog = self._backlog
        if backlog and not (self.request or self._upload or self.congested or self._closing):
            end = backlog.find(b"\r\n\r\n", max(self._scanned - 3, 0))
            if end < 0 and 0 < self._scanned <= len(backlog) < limits.HEAD:
                self._scanned = len(backlog)
            else:
                self._backlog, self._scanned = bytearray(), 0
                try:
                    self._read_request(bytes(backlog))
                except HttpError as refusal:
                    self._refuse(refusal)
        self.regulate()

    def _begin_upload(self, request: Request, data: bytes) -> None:
        upload = Upload(self, request, self._proxy.uploads)
        self._upload = self._kept = request.upload = upload
        # What has come is read first, so that no backend sees a request already known to be bad.
        if data:
            self._read_upload(upload, data)
        self._proxy.serve(self, request)
        if request.expects and self._upload and self.request:
            self.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def _read_upload(self, upload: Upload, data: bytes) -> None:
        self._since = 0.0
        self._backlog += upload.read(data)
        if upload.done:
            self._upload = None
        self._read_backlog()

    def regulate(self) -> None:
        """Read no faster than the backend takes what is read."""
        full = len(self._backlog) > limits.BACKLOG
        if self._upload and self.relay:
            link = self.relay.link
            full = link.congested if link else self._upload.size > limits.BACKLOG
        if full:
            self.transport.pause_reading()
        else:
            self.transport.resume_reading()

    def write(self, data: bytes) -> None:
        if not self.transport.is_closing():
            self.transport.write(data)

    def pause_writing(self) -> None:
        self.congested, self._since = True, 0.0
        if self.relay and self.relay.link:
            self.relay.link.transport.pause_reading()

    def resume_writing(self) -> None:
        self.congested, self._since = False, 0.0
        if self.relay and self.relay.link:
            self.relay.link.transport.resume_reading()
        asyncio.get_running_loop().call_soon(self._read_backlog)

    def head_end(self) -> bytes:
        """The end of an answer's head, which says whether the connection will stay open."""
        request = self.request
        if request is None or not request.keep_alive or self._proxy.leaving:
            if request:
                request.keep_alive = False
            return b"\r\nConnection: close\r\n\r\n"
        return b"\r\nConnection: keep-alive\r\n\r\n" if request.legacy else b"\r\n\r\n"

    def answer(self, status: int, reason: str, fields: bytes = b"") -> None:
        """Answer in the router's own name."""
        head, body = own_answer(status, reason)
        if request := self.request:
            request.keep_alive &= not self._upload
            body = b"" if request.method == b"HEAD" else body
        self.write(head + fields + self.head_end() + body)
        self.answered()

    def answered(self) -> None:
        request = self.request
        self.request = self.relay = None
        self._since = 0.0
        if self._kept:
            self._kept.discard()
            self._kept = None
        if request is None or not request.keep_alive:
            self._part()
        elif self._upload:
            self.regulate()
        elif self._backlog:
            asyncio.get_running_loop().call_soon(self._read_backlog)

    def break_off(self, framed: bool) -> None:
        """End an answer so that the client can tell that it is incomplete."""
        self.request = self.relay = None
        if framed:
            self._part()
        else:
            self.reset()

    def hand_over(self) -> bytes:
        """Stop reading HTTP, and return what has come since the request."""
        self.tunnelled, self.relay = True, None
        early, self._backlog = bytes(self._backlog), bytearray()
        return early

    def close(self) -> None:
        """Close once what has been written is sent."""
        self._closing, self._since = True, 0.0
        self.transport.close()

    def reset(self) -> None:
        if not self.transport.is_closing():
            at_once = struct.pack("ii", 1, 0)
            sock = self.transport.get_extra_info("socket")
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, at_once)
        self._give_up()
        self.transport.abort()

    def _refuse(self, refusal: HttpError) -> None:
        """The client has broken a rule, so nothing more that it sends can be trusted."""
        begun = self.relay.status if self.relay else self._upload and not self.request
        self._give_up()
        self._proxy.counters.refused += 1
        if begun:
            self.reset()
        else:
            self.answer(refusal.status, str(refusal))

    def _give_up(self) -> None:
        relay, upload = self.relay, self._kept
        self.request = self.relay = self._upload = self._kept = None
        self._closing = True
        self._backlog.clear()
        if upload:
            upload.discard()
        if relay and not relay.finished:
            relay.abandon()

    def _part(self) -> None:
        self._give_up()
        self._since = 0.0
        if not self.transport.is_closing():
            self.transport.resume_reading()
            self.transport.write_eof()

    def check(self, now: float, longest_idle: float) -> None:
        unsent = self.transport.get_write_buffer_size()
        if not self._since or unsent < self._unsent:
            self._since = now
        self._unsent, waited = unsent, now - self._since
        if unsent:
            if waited >= limits.STALL_TIMEOUT:
                self.reset()
        elif self._closing:
            if waited >= _PARTING:
                self.transport.abort()
        elif self.tunnelled or (
            self.request and not (self._upload and self.transport.is_reading())
        ):
            self._since = 0.0
        elif self._upload or self._backlog:
            if waited >= (limits.STALL_TIMEOUT if self._upload else limits.HEAD_TIMEOUT):
                self._refuse(HttpError(408, "the request did not arrive in time"))
        elif waited >= longest_idle:
            self.close()
