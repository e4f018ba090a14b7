"""One request to one backend, from connecting to the answer's end."""

import asyncio
import os
import ssl
from bisect import bisect_left
from time import monotonic
from typing import Protocol

from msgspec import Struct

from rampgate.evidence.batch import RawResponse
from rampgate.router import limits
from rampgate.router.backends import BackendTarget
from rampgate.router.counters import BUCKETS
from rampgate.router.http1.parse import HttpError, Request, Response, field
from rampgate.router.http1.upstream import Upstream
from rampgate.router.transcript import ByteBudget, ResponseBuffer

_LONGEST_UNCHECKED = 1.0


class CallObserver(Protocol):
    def waiting(self, now: float) -> None:
        """The call is still in flight."""

    def ended(self, call: "BackendCall") -> None: ...


class CallsInFlight:
    """All of a worker's calls that have not ended, and what they hold."""

    def __init__(self) -> None:
        self.calls: set[BackendCall] = set()
        self.answers = ByteBudget()
        self.mirrors = 0
        self.mirror_bytes = 0

    def sweep(self, now: float) -> None:
        """Looking at the calls a few times a second costs far less than a timer for each. The
        older a call is, the less often it is looked at, so thousands of streams cost little."""
        for call in [call for call in self.calls if call.due <= now]:
            call.due = now + min((now - call.started) / 20, _LONGEST_UNCHECKED)
            call.check(now)


class BackendCall(Struct, eq=False):
    flight: CallsInFlight
    target: BackendTarget
    request: Request
    watchers: tuple[CallObserver, ...] = ()
    keeps: bool = False
    """Whether the whole answer is kept. The first read always is, which costs nothing."""

    link: Upstream | None = None
    connecting: asyncio.Task[None] | None = None
    started: float = 0.0
    quiet_since: float = 0.0
    due: float = 0.0
    sent: bool = False
    hides_usage: bool = False

    answer: Response | None = None
    status: int = 0
    first: bytes = b""
    reads: int = 0
    """How many reads brought some of the body. Counting may stop at two."""
    onward: asyncio.Transport | None = None
    """Set once the link may write further chunks straight there, and add them to the transcript."""
    transcript: ResponseBuffer | None = None
    finished: float = 0.0
    seconds: float = 0.0
    failure: str | None = None
    abandoned: bool = False

    def start(self) -> None:
        self.started = self.quiet_since = monotonic()
        self.flight.calls.add(self)
        idle = self.target.origin.idle
        if idle and not (link := idle.pop()).transport.is_closing():
            self._send(link)
        else:
            self.connecting = asyncio.create_task(self._connect())

    async def _connect(self) -> None:
        try:
            link = await self.target.origin.connect(
                min(self.target.timeout, limits.CONNECT_TIMEOUT)
            )
        except (OSError, ValueError) as error:
            self.connecting = None
            self.fail(f"it cannot be connected to ({_cause(error)})")
            return
        self.connecting = None
        if link.transport.is_closing():
            self.fail("it closed the connection at once")
        else:
            self._send(link)
            if self.request.upload:
                self.request.upload.client.regulate()

    def _send(self, link: Upstream) -> None:
        request, target = self.request, self.target
        self.link, link.call = link, self
        if target.rewrites:
            try:
                request, self.hides_usage = target.rewritten(request)
            except HttpError as refusal:
                self.fail(str(refusal), refusal.status)
                return
        self.sent = True
        message = target.compose(request)
        link.unanswered = len(message)
        link.transport.write(message)

    def resend(self) -> None:
        """The pooled connection turned out to be closed before the request reached it."""
        self.sent = False
        if self.request.upload and self.request.upload.so_far() is None:
            self.fail("it closed the connection before the request arrived")
        else:
            self._disconnect()
            self.connecting = asyncio.create_task(self._connect())

    def interim(self, answer: Response) -> None:
        """A 1xx answer, which is of use only to a client."""

    def switch(self, link: Upstream, answer: Response, rest: bytes) -> None:
        self.fail("it switched protocols unasked")

    def receive(self, answer: Response | None, content: bytes, raw: bytes) -> None:
        """Some of the body, as content and as it was framed. `answer` comes with the first."""
        if answer is not None:
            self.answer, self.status = answer, answer.status
            if self.keeps:
                self.transcript = ResponseBuffer(self.flight.answers)
        if content:
            self.reads += 1
            if self.transcript is not None:
                self.transcript.add(content, monotonic() - self.started)
            elif self.reads == 1:
                self.first = content

    def check(self, now: float) -> None:
        if self.finished:
            return
        if not self.quiet_since or self.excused():
            self.quiet_since = now
        elif now - self.quiet_since >= self.target.timeout:
            self.time_out(self.target.timeout)
            return
        for watcher in self.watchers:
            watcher.waiting(now)

    def excused(self) -> bool:
        """Whether the backend's silence is no fault of its own, or has a timeout of its own."""
        return self.link is None

    def awaits_client(self) -> bool:
        upload = self.request.upload
        return upload is not None and not upload.done and not (self.link and self.link.congested)

    def time_out(self, seconds: float) -> None:
        self.fail(f"it timed out after {seconds:g} s of silence", 504)

    def fail(self, failure: str, status: int = 502) -> None:
        """`status` is what a client is told, if no answer has begun."""
        self.failure = failure
        self._disconnect()
        self.finish(monotonic())

    def abandon(self) -> None:
        """Closing the connection is what tells a model server to stop generating."""
        self.abandoned = True
        if self.awaits_client():
            self.started = monotonic()  # The time so far was the client's, not the model's.
        self._disconnect()
        self.finish(monotonic())

    def _disconnect(self) -> None:
        if self.connecting:
            self.connecting.cancel()
        if self.link:
            self.link.close()
        self.link = self.connecting = None

    def finish(self, now: float) -> None:
        self.finished = now
        self.seconds = seconds = now - self.started
        self.flight.calls.discard(self)
        self.conclude()
        meter = self.target.meter
        meter.results[0 if self.failure else 1 if self.abandoned else self.status // 100] += 1
        meter.durations[bisect_left(BUCKETS, seconds)] += 1
        meter.seconds += seconds
        if self.transcript is not None:
            self.transcript.release()
        watchers, self.watchers = self.watchers, ()
        for watcher in watchers:
            watcher.ended(self)

    def conclude(self) -> None:
        """The call has ended, and its watchers are about to hear of it."""

    def exchange(self) -> RawResponse:
        head, kept = self.answer.head if self.answer else b"", self.transcript
        milliseconds = self.seconds * 1000
        return RawResponse(
            status=self.status,
            content_type=field(head, "content-type"),
            content_encoding=field(head, "content-encoding"),
            body=kept.body if kept else self.first,
            milliseconds=milliseconds,
            arrivals=kept.arrivals if kept else [(len(self.first), milliseconds)],
            failure=self.failure,
            abandoned=self.abandoned,
            clipped=kept.clipped if kept else self.reads > 1,
        )


def _cause(error: OSError | ValueError) -> str:
    """Clients read this, so it names no address."""
    if isinstance(error, ssl.SSLError):
        return f"TLS: {error.reason}"
    if isinstance(error, TimeoutError):
        return "timed out"
    if isinstance(error, ValueError):
        return "TLS does not accept its name"
    return os.strerror(error.errno) if error.errno else str(error) or "the handshake failed"
