"""One request to one backend, from connecting to the response's end.

An HTTP version reaches backends by providing a `ConnectionPool` of `BackendConnection`s. Every
call ends in `finish`, exactly once, and that is where it is counted.
"""

import asyncio
import errno
import math
import os
import ssl
from bisect import bisect_left
from collections import deque
from time import monotonic
from typing import ClassVar, Protocol

from msgspec import Struct

from rampgate.evidence.batch import RawResponse
from rampgate.router import limits, pacing
from rampgate.router.backends import BackendTarget
from rampgate.router.bodies import Pending, rewrite_request
from rampgate.router.counters import ABANDONED, BUCKETS, FAILED
from rampgate.router.descriptors import MOST_FOR_A_CALL, Descriptors
from rampgate.router.exchange import BodyBuffer, ByteBudget, HttpError, Request, Response, header
from rampgate.router.origins import Origin

_LONGEST_UNCHECKED = 1.0
_OUT_OF_RESOURCES = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)


class BackendConnection(Protocol):
    """Carries one call at a time. It gives the response to the call's `receive`, and then lets go
    of the call and calls `finish`, or else calls `fail` or `resend`."""

    congested: bool
    """The backend takes the request more slowly than it is sent."""

    def send(self, call: "BackendCall", request: Request) -> None:
        """Send the request, with as much of its body as has come."""

    def send_body(self, content: bytes, done: bool) -> None: ...

    def pause_reading(self) -> None: ...

    def resume_reading(self) -> None: ...

    def hand_over(self) -> asyncio.Transport:
        """Stop reading HTTP, for a tunnel."""

    def close(self) -> None: ...


class ConnectionPool(Protocol):
    def take(self, origin: Origin) -> BackendConnection | None:
        """One that is open and free."""

    async def connect(self, origin: Origin, timeout: float) -> BackendConnection | None:
        """A new one, or None if the backend closed it at once. Raises OSError or ValueError."""


class CallObserver(Protocol):
    def waiting(self, now: float) -> None:
        """The call is still in flight."""

    def ended(self, call: "BackendCall") -> None: ...


class CallsInFlight:
    """All of a worker's calls that have not ended, and what they hold."""

    def __init__(self) -> None:
        self.calls: set[BackendCall] = set()
        self.responses = ByteBudget()
        self.mirrors = 0
        self.mirror_bytes = 0
        self.descriptors = Descriptors(self.calls)
        self.pacer = pacing.ShadowPacer()
        self._awake = monotonic()
        """When the event loop was last seen to turn."""
        self._last_sweep = self._awake
        """What backends had sent by this time has been read. After even a short suspension, a
        sweep may come before the answers that arrived during it."""
        self._resumed = -math.inf
        self._standstills: deque[tuple[float, float]] = deque(maxlen=32)

    def has_room_for_mirrors(self, copies: int) -> bool:
        return not self.pacer.is_spent and self.descriptors.has_room_for_mirrors(copies)

    def stalled_since(self, start: float, now: float) -> float:
        """For how much of that time the worker was suspended, or its event loop blocked."""
        if now - self._awake > limits.STANDSTILL:
            self._standstills.append((self._awake, now))
            self._awake = self._resumed = now
        if start >= self._resumed:
            return 0.0
        return sum(max(end - max(began, start), 0.0) for began, end in self._standstills)

    def has_just_resumed(self, now: float) -> bool:
        """Requests that it reads now may have waited out the whole standstill."""
        self.stalled_since(now, now)
        return now - self._resumed < limits.STANDSTILL

    def running_since(self, start: float, now: float) -> float:
        """The rest of that time, which is all that a backend can be held to."""
        return now - start - self.stalled_since(start, now)

    def silent_since(self, start: float, now: float) -> float:
        """The part of the running time in which an answer would have been seen."""
        return self.running_since(start, now) - self.running_since(self._last_sweep, now)

    def sweep(self, now: float) -> None:
        """Checking the calls a few times a second costs far less than a timer for each. The
        older a call is, the less often it is checked, so thousands of streams cost little."""
        self.stalled_since(now, now)
        self._awake = now
        self.pacer.refill(now)
        for call in [call for call in self.calls if call.due <= now]:
            call.due = now + min((now - call.started) / 20, _LONGEST_UNCHECKED)
            call.check(now)
        self._last_sweep = now


class BackendCall(Struct, eq=False):
    is_live: ClassVar[bool] = False
    """A user waits for it."""
    expendable: ClassVar[bool] = False
    """It may be ended to make room for one that is live."""

    in_flight: CallsInFlight
    pool: ConnectionPool
    target: BackendTarget
    request: Request
    observers: tuple[CallObserver, ...] = ()
    keeps_body: bool = False
    """Whether the whole response is kept, with each piece's time. Otherwise its first piece is,
    which costs nothing, and the rest only if the call has observers."""

    connection: BackendConnection | None = None
    connecting: asyncio.Task[None] | None = None
    started: float = 0.0
    quiet_since: float = 0.0
    """Progress sets it to zero, which costs less than reading the clock."""
    due: float = 0.0
    paused: float = 0.0
    """Since when it has waited for its turn to read, if it is not live."""
    sent: bool = False
    rewriting: Pending = None
    rewritten: Request | None = None
    hides_usage: bool = False

    response: Response | None = None
    interims: int = 0
    status: int = 0
    first_piece: bytes = b""
    pieces: int = 0
    """How many pieces of the body have come. Counting may stop at two."""
    shortcut: asyncio.WriteTransport | None = None
    """Once a client sets it, the connection may write further pieces straight there, and add them
    to the buffer, in place of calling `receive`."""
    buffer: BodyBuffer | None = None
    finished: float = 0.0
    seconds: float = 0.0
    stalled: float = 0.0
    """The time for which the router stood still, which `seconds` leaves out."""
    failure: str | None = None
    failure_status: int = 0
    """What a client is told, if no response has begun."""
    abandoned: bool = False
    excused: bool = False
    """If it is cut short, that is the router's own doing."""

    @property
    def is_whole(self) -> bool:
        return bool(self.finished) and not (self.failure or self.abandoned)

    @property
    def body(self) -> bytes:
        return self.buffer.body if self.buffer else self.first_piece

    @property
    def response_headers(self) -> bytes:
        return self.response.headers if self.response else b""

    @property
    def descriptors(self) -> int:
        return MOST_FOR_A_CALL if self.target.origin.tls else 1

    def elapsed(self, now: float) -> float:
        if self.finished or not self.started:
            return self.seconds
        return self.in_flight.running_since(self.started, self.paused or now)

    def start(self) -> None:
        if self.target.rewrites and self.rewritten is None:
            self.rewriting = rewrite_request(self.request, self.target, self._start_rewritten)
            return
        self.started = self.quiet_since = monotonic()
        self.in_flight.calls.add(self)
        connection = self.pool.take(self.target.origin)
        if connection is None:
            has_room = self.in_flight.descriptors.make_room(0, live=not self.expendable)
            self.connecting = asyncio.create_task(self._connect(has_room))
            if self.target.origin.tls and not self.is_live:
                self.in_flight.pacer.charge(pacing.HANDSHAKE)
        else:
            self._send(connection)

    def _start_rewritten(self, request: Request | HttpError, hides_usage: bool) -> None:
        """Rewriting is the router's time, so the call's clock starts only after it."""
        self.rewriting = None
        if self.finished:
            return
        if isinstance(request, HttpError):
            self.started = monotonic()
            self.refuse(request)
        else:
            self.rewritten = request
            self.hides_usage = hides_usage
            self.start()

    async def _connect(self, has_room: bool = True) -> None:
        if not has_room:
            self.connecting = None
            self.excused = True
            self.fail("the router has too many connections", 503)
            return
        timeout = min(self.target.timeout, limits.CONNECT_TIMEOUT)
        began = monotonic()
        try:
            connection = await self.pool.connect(self.target.origin, timeout)
        except (OSError, ValueError) as error:
            if isinstance(error, TimeoutError) and self.in_flight.stalled_since(began, monotonic()):
                self.connecting = asyncio.create_task(self._connect())
                return
            self.connecting = None
            self.excused = isinstance(error, OSError) and error.errno in _OUT_OF_RESOURCES
            way = " through the egress proxy" if self.target.origin.proxy else ""
            self.fail(f"it cannot be connected to{way} ({_cause(error)})")
            return
        self.connecting = None
        if connection is None:
            self.fail("it closed the connection at once")
        else:
            self._send(connection)
            self.resume_upload()

    def _send(self, connection: BackendConnection) -> None:
        self.connection = connection
        self.sent = True
        connection.send(self, self.rewritten or self.request)

    def refuse(self, error: HttpError) -> None:
        """The router will not send the request."""
        self.fail(str(error), error.status)

    def resend(self) -> None:
        """The pooled connection turned out to be closed before the request reached it."""
        self.sent = False
        if self.request.upload and self.request.upload.kept is None:
            self.fail("it closed the connection before the request arrived")
        else:
            self._disconnect()
            self.connecting = asyncio.create_task(self._connect())

    def resume_upload(self) -> None:
        """The backend is ready for more of the request's body."""

    def receive_interim(self, response: Response) -> None:
        """A 1xx response, which is of use only to a client."""

    def switch_protocols(self, response: Response, rest: bytes) -> None:
        self.fail("it switched protocols unasked")

    def receive(self, response: Response | None, content: bytes, framed: bytes) -> None:
        """A piece of the body, as content and as it was framed. `response` comes with the first."""
        if response is not None:
            self.response = response
            self.status = response.status
            if self.keeps_body:
                self.buffer = BodyBuffer(self.in_flight.responses)
        if content:
            self.pieces += 1
            if self.pieces == 2 and self.buffer is None and self.observers:
                self.buffer = BodyBuffer(self.in_flight.responses)
                self.buffer.add(self.first_piece, monotonic() - self.started)
            if self.buffer is not None:
                self.buffer.add(content, monotonic() - self.started)
            elif self.pieces == 1:
                self.first_piece = content
        self.pass_on(response, content, framed)

    def pass_on(self, response: Response | None, content: bytes, framed: bytes) -> None:
        """Only a live call has a client to give it to. Any other reads when there is time."""
        pacer = self.in_flight.pacer
        cost = pacing.cost_of_read(content, framed)
        pacer.charge(cost)
        if pacer.is_spent and self.connection and not self.paused:
            self.paused = monotonic()
            self.connection.pause_reading()
            pacer.wait(cost, self._read_on)

    def _read_on(self) -> None:
        if self.connection:
            self.started += monotonic() - self.paused  # The wait was the router's time.
            self.connection.resume_reading()
        self.paused = 0.0

    def check(self, now: float) -> None:
        if self.finished:
            return
        if not self.quiet_since or self.may_be_silent():
            self.quiet_since = now
        elif self.in_flight.silent_since(self.quiet_since, now) >= self.target.timeout:
            self.time_out(self.target.timeout)
            return
        for observer in self.observers:
            observer.waiting(now)

    def may_be_silent(self) -> bool:
        """Whether the backend's silence is no fault of its own, or has a timeout of its own."""
        return self.connection is None or self.paused > 0

    def awaits_client(self) -> bool:
        if self.request.upload is None or self.request.upload.done:
            return False
        return not (self.connection and self.connection.congested)

    def time_out(self, seconds: float) -> None:
        self.fail(f"it timed out after {seconds:g} s of silence", 504)

    def fail(self, failure: str, status: int = 502) -> None:
        self.failure = failure
        self.failure_status = status
        self._disconnect()
        self.finish(monotonic())

    def abandon(self) -> None:
        """Closing the connection is what tells a model server to stop generating."""
        self.abandoned = True
        self.excused |= self.in_flight.has_just_resumed(monotonic())
        if self.awaits_client():
            self.started = monotonic()  # The time so far was the client's, not the model's.
        self._disconnect()
        self.finish(monotonic())

    def give_way(self) -> None:
        self.excused = True
        self.abandon()

    def _disconnect(self) -> None:
        if self.rewriting:
            self.rewriting.cancel()
            self.started = monotonic()
            self.excused = True
        if self.connecting:
            self.connecting.cancel()
        if self.connection:
            self.connection.close()
        self.connection = self.connecting = None

    def finish(self, now: float) -> None:
        self.finished = now
        self.seconds = seconds = now - self.started
        in_flight = self.in_flight
        if seconds > limits.STANDSTILL:
            self.stalled = in_flight.stalled_since(self.started, now)
            self.seconds -= self.stalled
        in_flight.calls.discard(self)
        self.conclude()
        counters = self.target.counters
        if self.failure:
            counters.results[FAILED] += 1
        elif self.abandoned:
            counters.results[ABANDONED] += 1
        else:
            counters.results[self.status // 100] += 1
        counters.durations[bisect_left(BUCKETS, seconds)] += 1
        counters.seconds += seconds
        if self.buffer is not None:
            self.buffer.release()
        observers = self.observers
        self.observers = ()  # They refer to the call, and a cycle would wait for the collector.
        for observer in observers:
            observer.ended(self)

    def conclude(self) -> None:
        """The call has ended, and its observers are about to hear of it."""

    def raw_response(self) -> RawResponse:
        headers = self.response_headers
        buffer = self.buffer
        milliseconds = self.seconds * 1000
        arrivals = buffer.arrivals if buffer else [(len(self.first_piece), milliseconds)]
        if buffer and self.stalled:
            stalled = self.stalled * 1000
            arrivals = [(size, at - stalled if at > stalled else at) for size, at in arrivals]
        return RawResponse(
            status=self.status,
            content_type=header(headers, "content-type"),
            content_encoding=header(headers, "content-encoding"),
            body=self.body,
            milliseconds=milliseconds,
            arrivals=arrivals,
            failure=self.failure,
            abandoned=self.abandoned,
            clipped=buffer.clipped if buffer else self.pieces > 1,
        )


def _cause(error: OSError | ValueError) -> str:
    """Clients read this, so it names no address."""
    if isinstance(error, ssl.SSLError):
        return f"TLS: {error.reason}"
    if isinstance(error, TimeoutError):
        return "timed out"
    if isinstance(error, ValueError):
        return "TLS does not accept its name"
    if error.errno:
        return os.strerror(error.errno)
    return str(error) or "the handshake failed"
