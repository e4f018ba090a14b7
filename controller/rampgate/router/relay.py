"""The call whose answer a client gets."""

from time import monotonic
from typing import TYPE_CHECKING

from rampgate.responses.rewrite import UsageFilter
from rampgate.router.backends import BackendTarget
from rampgate.router.call import BackendCall
from rampgate.router.chunks import chunk, last_chunk
from rampgate.router.http1.parse import CHUNKED, WEBSOCKET, Response, field
from rampgate.router.http1.tunnel import join
from rampgate.router.http1.upstream import Upstream

if TYPE_CHECKING:
    from rampgate.router.http1.downstream import Downstream


class LiveCall(BackendCall):
    client: "Downstream" = None  # type: ignore[assignment]  # A default, since it follows others.
    reframes: bool = False
    """The body is passed on as content, not as it was framed."""
    chunked: bool = False
    """That content goes out in chunks."""
    usage_filter: UsageFilter | None = None
    error_status: int = 502

    def receive(self, answer: Response | None, content: bytes, raw: bytes) -> None:
        BackendCall.receive(self, answer, content, raw)
        self.pass_on(answer, content, raw)
        if self.reads > 1 and not self.reframes:
            self.onward = self.client.transport

    def pass_on(self, answer: Response | None, content: bytes, raw: bytes) -> None:
        client, head = self.client, b""
        if answer is not None:
            if answer.length < 0 or self.hides_usage:
                framing = self._framing(answer)
            else:
                framing = b"\r\nContent-Length: %d" % answer.length
            head = b"".join(
                (answer.head, framing, self.target.signature, self.request.id, client.head_end())
            )
        if self.reframes:
            raw = self.usage_filter.feed(content) if self.usage_filter else content
            raw = chunk(raw) if self.chunked else raw
        client.write(head + raw)

    def _framing(self, answer: Response) -> bytes:
        if self.hides_usage and _is_plain_stream(answer):
            self.usage_filter = UsageFilter()
        elif answer.length >= 0:
            return b"\r\nContent-Length: %d" % answer.length
        if answer.status in (204, 304) or self.request.method == b"HEAD":
            return b""
        if self.request.legacy:
            self.reframes, self.request.keep_alive = True, False
            return b""
        self.reframes = self.chunked = answer.length != CHUNKED or self.usage_filter is not None
        return b"\r\nTransfer-Encoding: chunked"

    def interim(self, answer: Response) -> None:
        # The router says 100 Continue itself, since it may need the body to pick a backend.
        if answer.status != 100 and not self.request.legacy:
            self.client.write(answer.head + b"\r\n\r\n")

    def switch(self, link: Upstream, answer: Response, rest: bytes) -> None:
        if not self.request.websocket:
            BackendCall.switch(self, link, answer, rest)
            return
        self.status, self.link = 200, None
        stamp = self.target.signature + self.request.id
        self.client.write(b"%b%b%b\r\n\r\n%b" % (answer.head, WEBSOCKET, stamp, rest))
        join(self.client, link.hand_over())
        self.finish(monotonic())

    def restart_clock(self) -> None:
        """Latency runs from the request's last byte: a slow sender is not a slow model."""
        if not self.status:
            self.started = monotonic()
        self.quiet_since = 0.0

    def excused(self) -> bool:
        return self.link is None or self.client.congested or self.awaits_client()

    def fail(self, failure: str, status: int = 502) -> None:
        self.error_status = status
        BackendCall.fail(self, failure)

    def conclude(self) -> None:
        if self.failure:
            self._make_amends()
        elif not (self.abandoned or self.client.tunnelled):
            if self.reframes:
                self._end_body()
            self.client.answered()

    def _end_body(self) -> None:
        rest = self.usage_filter.flush() if self.usage_filter else b""
        self.client.write(chunk(rest) + last_chunk() if self.chunked else rest)

    def _make_amends(self) -> None:
        if self.status:
            self.client.break_off(framed=not self.reframes or self.chunked)
        elif fallback := self._fallback():
            self.client.relay = LiveCall(self.flight, fallback, self.request, client=self.client)
            self.client.relay.start()
        else:
            reason = f"{self.target.name} did not answer: {self.failure}"
            self.client.answer(self.error_status, reason, self.target.signature + self.request.id)

    def _fallback(self) -> BackendTarget | None:
        """Only for a request that cannot have been received, and that can still be sent whole."""
        fallback, upload = self.target.fallback, self.request.upload
        if self.sent or fallback is None:
            return None
        return None if upload and (fallback.rewrites or upload.so_far() is None) else fallback


def _is_plain_stream(answer: Response) -> bool:
    streamed = field(answer.head, "content-type").lower().startswith("text/event-stream")
    return streamed and field(answer.head, "content-encoding") in ("", "identity")
