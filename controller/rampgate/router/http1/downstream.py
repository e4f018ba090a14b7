"""One client's connection: it reads requests one at a time, writes their responses, and holds the
client to its limits."""

import asyncio
import fcntl
import termios
from typing import cast

from rampgate.router import limits
from rampgate.router.calls import ConnectionPool
from rampgate.router.clients import Frontend, LiveCall
from rampgate.router.descriptors import reset_connection
from rampgate.router.exchange import HttpError, Request, Response, Upload
from rampgate.router.forwarding import peer_address
from rampgate.router.http1 import parse, relay, tunnel
from rampgate.router.http1.parse import CHUNKED, ChunkReader, Http1Request
from rampgate.router.http1.relay import Reframing

_LINGER = 2.0
"""Seconds for which a client that is being closed may go on sending. Closing with bytes unread
would reset the connection, and the response might be lost."""


class Downstream(asyncio.Protocol):
    __slots__ = (
        "_backlog", "_chunks", "_closing", "_frontend", "_peer", "_reframing", "_request",
        "_scanned", "_tunnelled", "_unsent", "_upload", "_uploading", "_waiting_since", "call",
        "congested", "pool", "transport",
    )  # fmt: skip

    transport: asyncio.Transport

    def __init__(self, frontend: Frontend, pool: ConnectionPool) -> None:
        self._frontend = frontend
        self._backlog = bytearray()
        """Part of a head, or requests that wait their turn."""
        self._scanned = 0
        self._request: Http1Request | None = None
        """The request that has not been answered yet."""
        self._upload: Upload | None = None
        """Its body, if that did not come with its head."""
        self._uploading: Upload | None = None
        """The body that is arriving, which may outlast the response."""
        self._chunks: ChunkReader | None = None
        self._reframing: Reframing | None = None
        self._waiting_since = 0.0
        """When a check first saw the present wait. Progress sets it to zero."""
        self._unsent = 0
        self._closing = self._tunnelled = False
        self.pool = pool
        self.call: LiveCall | None = None
        self.congested = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._peer = peer_address(transport.get_extra_info("peername"))
        if not self._frontend.descriptors.admit(self):
            self._refuse(HttpError(503, "the router has too many connections"))
            if not self._frontend.descriptors.can_linger:
                self.transport.close()

    def connection_lost(self, error: Exception | None) -> None:
        self._frontend.descriptors.forget(self)
        self._give_up()

    def awaits(self, request: Request) -> bool:
        return self._request is request

    # Reading requests

    def data_received(self, data: bytes) -> None:
        try:
            if self._uploading is not None:
                self._read_upload(self._uploading, data)
            elif self._closing:
                pass
            elif self._request is not None or self._backlog or self.congested:
                self._backlog += data
                self._read_backlog()
            else:
                self._read_request(data)
        except HttpError as error:
            is_unused = not (self._request or self._uploading or self._backlog)
            if is_unused and self._frontend.relay_instead(self.transport, data):
                self._frontend.descriptors.forget(self)
            else:
                self._refuse(error)

    def _read_request(self, data: bytes) -> None:
        if data[0] <= 13:  # Empty lines may come before a request.
            data = data.lstrip(b"\r\n")
            if not data:
                return
        end = data.find(b"\r\n\r\n") + 4
        if not 4 <= end <= limits.HEAD:
            self._await_head(data)
            return
        self._waiting_since = 0.0
        self._request = request = parse.parse_request(data[:end])
        request.peer = self._peer
        length = request.length
        if length == CHUNKED or end + length > len(data):
            self._begin_upload(request, data[end:])
            return
        if length > 0:
            request.body = data[end : end + length]
            end += length
        if end < len(data):
            self._backlog += data[end:]
        self._frontend.dispatch(self, request)

    def _await_head(self, data: bytes) -> None:
        if len(data) >= limits.HEAD:
            raise HttpError(431, f"the request's headers are larger than {limits.HEAD // 1024} KiB")
        parse.check_syntax(data)
        self._backlog += data
        self._scanned = len(data)
        self._waiting_since = 0.0

    def _read_backlog(self) -> None:
        backlog = self._backlog
        if backlog and not (self._request or self._uploading or self.congested or self._closing):
            blank = backlog.find(b"\r\n\r\n", max(self._scanned - 3, 0))
            if blank < 0 and 0 < self._scanned <= len(backlog) < limits.HEAD:
                self._scanned = len(backlog)
            else:
                self._backlog = bytearray()
                self._scanned = 0
                try:
                    self._read_request(bytes(backlog))
                except HttpError as error:
                    self._refuse(error)
        self.regulate_reading()

    def _begin_upload(self, request: Http1Request, data: bytes) -> None:
        upload = Upload(request, self._frontend.uploads)
        self._upload = self._uploading = request.upload = upload
        self._chunks = ChunkReader() if request.length == CHUNKED else None
        # What has come is read first, so that no backend sees a request already known to be bad.
        if data:
            self._read_upload(upload, data)
        self._frontend.dispatch(self, request)
        if request.expects_continue and self._uploading and self._request:
            self._write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def _read_upload(self, upload: Upload, data: bytes) -> None:
        self._waiting_since = 0.0
        if self._chunks:
            content = self._chunks.read(data)
            rest = self._chunks.rest
            upload.add(content, done=rest is not None)
            if upload.done:
                upload.request.trailers = self._chunks.request_trailers()
        else:
            remaining = upload.request.length - upload.size
            content, rest = data[:remaining], data[remaining:]
            upload.add(content, done=len(content) == remaining)
        if self.call:
            self.call.forward_upload(upload, content)
        upload.settle()
        self._backlog += rest or b""
        if upload.done:
            self._uploading = self._chunks = None
        self._read_backlog()
        if len(data) > limits.BACKLOG // 2 and self._uploading:
            # libuv would go on to read 8 MB from this client before it turned to another.
            self.transport.pause_reading()
            asyncio.get_running_loop().call_soon(self.regulate_reading)

    def regulate_reading(self) -> None:
        if not (self._uploading and self.call):
            full = len(self._backlog) > limits.BACKLOG
        elif self.call.connection:
            full = self.call.connection.congested
        else:
            full = self._uploading.size > limits.BACKLOG
        if full:
            self.transport.pause_reading()
        else:
            self.transport.resume_reading()

    # Writing responses

    def send(
        self, call: LiveCall, response: Response | None, content: bytes, framed: bytes
    ) -> None:
        request = self._request
        if request is None:
            return
        head = b""
        if response is not None:
            if response.length >= 0:
                framing = b"\r\nContent-Length: %d" % response.length
            else:
                framing, self._reframing = relay.unsized_framing(request, response)
                request.keep_alive &= self._reframing is not Reframing.UNTIL_CLOSE
            head = b"".join((
                response.status_line, response.headers, framing,
                call.target.response_headers, request.id, self._end_of_head(),
            ))  # fmt: skip
        if self._reframing is not None:
            framed = relay.chunk(content) if self._reframing is Reframing.CHUNKS else content
        elif call.pieces > 1:
            call.shortcut = self.transport
        if not self.transport.is_closing():
            self.transport.write(head + framed)

    def send_interim(self, response: Response) -> None:
        if self._request and not self._request.legacy:
            self._write(response.status_line + response.headers + b"\r\n\r\n")

    def send_error(self, status: int, message: str, headers: bytes = b"") -> None:
        head, body = relay.format_error(status, message)
        if self._request:
            self._request.keep_alive &= not self._uploading
            if self._request.method == b"HEAD":
                body = b""
        self._write(head + headers + self._end_of_head() + body)
        self.end_response()

    def _end_of_head(self) -> bytes:
        """It says whether the connection will stay open."""
        request = self._request
        if request is not None and request.keep_alive:
            if not self._frontend.leaving:
                return b"\r\nConnection: keep-alive\r\n\r\n" if request.legacy else b"\r\n\r\n"
            request.keep_alive = False
        return b"\r\nConnection: close\r\n\r\n"

    def end_response(self) -> None:
        if self._tunnelled:
            return
        if self._reframing is not None:
            if self._reframing is Reframing.CHUNKS:
                self._write(relay.last_chunk())
            self._reframing = None
        request = self._request
        self._request = self.call = None
        self._waiting_since = 0.0
        if self._upload:
            self._upload.discard()
            self._upload = None
        if request is None or not request.keep_alive:
            self._linger()
        elif self._uploading:
            self.regulate_reading()
        elif self._backlog:
            asyncio.get_running_loop().call_soon(self._read_backlog)

    def break_off(self) -> None:
        self._request = self.call = None
        if self._reframing is Reframing.UNTIL_CLOSE:
            self.reset()  # An orderly close would look like the body's end.
        else:
            self._linger()

    def open_tunnel(self, response: Response, backend: asyncio.Transport, rest: bytes) -> None:
        head = response.status_line + response.headers + relay.WEBSOCKET_HEADERS
        self._write(head + b"\r\n\r\n" + rest)
        early = bytes(self._backlog)
        self._backlog.clear()
        self._tunnelled = True
        self.call = None
        if self.transport.is_closing():
            backend.abort()
        else:
            self._frontend.descriptors.tunnels.add(self)
            tunnel.join(self.transport, backend, backend_left=self._close)
            backend.write(early)

    def _write(self, data: bytes) -> None:
        if not self.transport.is_closing():
            self.transport.write(data)

    def pause_writing(self) -> None:
        self.congested = True
        self._waiting_since = 0.0
        if self.call and self.call.connection:
            self.call.connection.pause_reading()

    def resume_writing(self) -> None:
        self.congested = False
        self._waiting_since = 0.0
        if self.call and self.call.connection:
            self.call.connection.resume_reading()
        asyncio.get_running_loop().call_soon(self._read_backlog)

    # Timeouts and closing

    def check(self, now: float) -> None:
        unsent = self.transport.get_write_buffer_size()
        if not self._waiting_since or unsent < self._unsent:
            self._waiting_since = now
        self._unsent = unsent
        waited = now - self._waiting_since
        awaits_body = self._uploading and self.transport.is_reading()
        if unsent:
            if waited >= limits.STALL_TIMEOUT:
                self.reset()
        elif self._closing:
            if waited >= _LINGER:
                self.transport.abort()
        elif self._tunnelled or (self._request and not awaits_body):
            self._waiting_since = 0.0
        elif self._uploading or self._backlog:
            if waited >= (limits.STALL_TIMEOUT if self._uploading else limits.HEAD_TIMEOUT):
                self._refuse(HttpError(408, "the request did not arrive in time"))
        elif waited >= self._frontend.longest_idle:
            self._close()

    def idle_since(self, now: float) -> float | None:
        if self._request or self._uploading or self._tunnelled or self.transport.is_closing():
            return None
        # A head that a check has found still incomplete is no request under way.
        is_arriving = self._backlog and not (self._scanned and self._waiting_since)
        if is_arriving or self.transport.get_write_buffer_size():
            return None
        return self._waiting_since or now

    def give_way(self) -> bool:
        descriptor = self.transport.get_extra_info("socket").fileno()
        if any(fcntl.ioctl(descriptor, termios.FIONREAD, bytes(4))):
            return False
        self._give_up()
        self.transport.abort()
        return True

    def _refuse(self, error: HttpError) -> None:
        """The client has broken a rule, so nothing more that it sends can be trusted."""
        response_began = self.call.status if self.call else self._uploading and not self._request
        self._give_up()
        self._frontend.counters.refused += 1
        if response_began:
            self.reset()
        else:
            self.send_error(error.status, str(error))

    def _close(self) -> None:
        """Close once what has been written is sent."""
        self._closing = True
        self._waiting_since = 0.0
        self.transport.close()

    def _linger(self) -> None:
        """Write no more, and discard what the client still sends."""
        self._give_up()
        self._waiting_since = 0.0
        if not self.transport.is_closing():
            self.transport.resume_reading()
            self.transport.write_eof()

    def reset(self) -> None:
        self._give_up()
        reset_connection(self.transport)

    def _give_up(self) -> None:
        call, upload = self.call, self._upload
        self._request = self.call = self._uploading = self._upload = None
        self._closing = True
        self._backlog.clear()
        if upload:
            upload.discard()
        if call and not call.finished:
            call.abandon()
