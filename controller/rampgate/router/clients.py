"""The client's side of an exchange, and the live call, whose response the client gets.

An HTTP version serves clients by joining its connections to the `Frontend`, and by dispatching
each request with a `Client` that takes the response.
"""

import asyncio
from collections.abc import Callable
from http import HTTPStatus
from time import monotonic
from typing import ClassVar, Protocol

from msgspec.structs import replace

from rampgate.responses.rewrite import UsageFilter
from rampgate.router import limits
from rampgate.router.backends import BackendTarget
from rampgate.router.calls import BackendCall, ConnectionPool
from rampgate.router.counters import WorkerCounters
from rampgate.router.descriptors import Descriptors
from rampgate.router.exchange import (
    UNSTATED,
    ByteBudget,
    Request,
    Response,
    Upload,
    header,
    is_compressed,
)
from rampgate.router.redirects import ADDRESS_HEADER


class Client(Protocol):
    """Waits for the response to one request."""

    pool: ConnectionPool
    """Reaches backends in this client's HTTP version."""
    call: "LiveCall | None"
    """The client abandons it if it leaves."""
    congested: bool
    """The client takes the response more slowly than it is sent."""

    def awaits(self, request: Request) -> bool:
        """Whether the client is still there, and has had no response to it."""

    def send_error(self, status: int, message: str, headers: bytes = b"") -> None:
        """A whole response in the router's own name."""

    def send_interim(self, response: Response) -> None: ...

    def send(
        self, call: "LiveCall", response: Response | None, content: bytes, framed: bytes
    ) -> None:
        """A piece of the response, in the form that `BackendCall.receive` takes."""

    def end_response(self) -> None: ...

    def break_off(self) -> None:
        """End a response so that the client can tell that it is incomplete."""

    def open_tunnel(self, response: Response, backend: asyncio.Transport, rest: bytes) -> None: ...

    def regulate_reading(self) -> None:
        """Read no faster than the backend takes what is read."""


class Frontend:
    """What all of a worker's client connections share."""

    def __init__(
        self,
        dispatch: Callable[[Client, Request], None],
        counters: WorkerCounters,
        descriptors: Descriptors,
    ) -> None:
        self.dispatch = dispatch
        self.counters = counters
        self.descriptors = descriptors
        self.connections = descriptors.clients
        self.uploads = ByteBudget()
        self.longest_idle = limits.CLIENT_IDLE
        self.leaving = False
        """Each response closes its connection, which moves the client to another router."""
        self.relay_instead: Callable[[asyncio.Transport, bytes], bool] = lambda *_: False
        """Is offered a connection whose bytes are no request, and says whether it took it."""


class LiveCall(BackendCall):
    is_live: ClassVar[bool] = True

    client: Client = None  # type: ignore[assignment]  # A default, since it follows others.
    usage_filter: UsageFilter | None = None
    replaces: "LiveCall | None" = None
    """The call for the same request that came to nothing."""

    def forward_upload(self, upload: Upload, content: bytes) -> None:
        """Pass on more of the request's body."""
        if self.connection:
            self.connection.send_body(content, upload.done)
            if upload.size > limits.BACKLOG and upload.too_large:
                upload.drop_copy()
        if not self.status:
            # Latency runs from the request's last byte: a slow sender is not a slow model.
            self.started = monotonic()
        self.quiet_since = 0.0

    def resume_upload(self) -> None:
        if self.request.upload:
            self.client.regulate_reading()

    def receive_interim(self, response: Response) -> None:
        # The router says 100 Continue itself, since it may need the body to pick a backend.
        if response.status != 100:
            self.client.send_interim(response)

    def switch_protocols(self, response: Response, rest: bytes) -> None:
        if not (self.request.websocket and self.connection):
            BackendCall.switch_protocols(self, response, rest)
            return
        backend = self.connection.hand_over()
        self.connection = None
        self.status = 200
        headers = self.target.leading_back(response.headers, self.request)
        headers += self.target.response_headers + self.request.id
        self.client.open_tunnel(replace(response, headers=headers), backend, rest)
        self.finish(monotonic())

    def pass_on(self, response: Response | None, content: bytes, framed: bytes) -> None:
        if response is not None and ADDRESS_HEADER.search(response.headers):
            headers = self.target.leading_back(response.headers, self.request)
            response = replace(response, headers=headers)
        if self.hides_usage and response and _is_uncompressed_stream(response):
            self.usage_filter = UsageFilter()
            response = replace(response, length=UNSTATED)
        if self.usage_filter:
            content = framed = self.usage_filter.feed(content)
        self.client.send(self, response, content, framed)

    def may_be_silent(self) -> bool:
        return self.connection is None or self.client.congested or self.awaits_client()

    def conclude(self) -> None:
        if self.failure and not self.status and (fallback := self._fallback()):
            self.call_instead(fallback)
            return
        if self.failure or self.abandoned or self.status >= 400 or self.replaces:
            self._count_eventful()
        else:
            self.target.clients.answered += 1
        if self.failure:
            self._tell_failure()
        elif not self.abandoned:
            if self.usage_filter:
                rest = self.usage_filter.flush()
                self.client.send(self, None, rest, rest)
            self.client.end_response()

    def _count_eventful(self) -> None:
        """A client that leaves in mid-answer may have had all that it wanted."""
        counts = self.target.clients
        status = self.failure_status if self.failure else self.status
        if status >= 500 and status != HTTPStatus.NOT_IMPLEMENTED:
            counts.failed += 1
        elif status >= 400 or (self.abandoned and not self.pieces):
            counts.turned_away += 1
        else:
            counts.answered += 1
        replaced = self.replaces
        while replaced:
            replaced.target.clients.diverted += self.sent
            replaced.target.clients.failed += not self.sent
            replaced = replaced.replaces

    def _tell_failure(self) -> None:
        if self.status:
            self.client.break_off()
            return
        # A client has no use for the news that an earlier version is gone too.
        call = self
        if self.replaces and self.replaces.target.previous is self.target and not self.sent:
            call = self.replaces
        message = f"{call.target.name} did not answer: {call.failure}"
        headers = call.target.response_headers + self.request.id
        self.client.send_error(call.failure_status, message, headers)

    def call_instead(self, target: BackendTarget) -> None:
        call = self.next_call(target)
        call.replaces = self
        call.start()

    def next_call(self, target: BackendTarget) -> "LiveCall":
        client = self.client
        client.call = LiveCall(self.in_flight, self.pool, target, self.request, client=client)
        return client.call

    def _fallback(self) -> BackendTarget | None:
        """Only for a request that cannot have been received, and that can still be sent whole."""
        fallback = self.target.fallback or self._previous()
        upload = self.request.upload
        if self.sent or fallback is None:
            return None
        return None if upload and (fallback.rewrites or upload.kept is None) else fallback

    def _previous(self) -> BackendTarget | None:
        """Not for the router's own trouble, which says nothing of stable."""
        previous = self.target.previous
        is_unreachable = self.failure_status == HTTPStatus.BAD_GATEWAY and not self.excused
        return previous if previous and is_unreachable and not previous.problem else None


def _is_uncompressed_stream(response: Response) -> bool:
    streamed = header(response.headers, "content-type").lower().startswith("text/event-stream")
    return streamed and not is_compressed(response.headers)
