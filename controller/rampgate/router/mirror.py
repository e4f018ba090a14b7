"""A second call for a request: one whose response no user sees, or one that is interleaved."""

import asyncio
from collections.abc import Callable

from msgspec import Struct, field
from msgspec.structs import replace

from rampgate.responses.interleave import merge_rankings
from rampgate.router import limits
from rampgate.router.calls import BackendCall, CallsInFlight
from rampgate.router.clients import LiveCall
from rampgate.router.exchange import BODY_HEADERS, HttpError, Request, Response, without_headers
from rampgate.spec.stages import InterleaveStage


def reserve_mirrors(in_flight: CallsInFlight, request: Request, copies: int) -> bool:
    """False if there is no room for them all. Each gives its part back when it ends."""
    mirrors = in_flight.mirrors + copies
    size = in_flight.mirror_bytes + copies * len(request.body)
    if request.upload or mirrors > limits.MIRRORS or size > limits.MIRROR_BYTES:
        return False
    in_flight.mirrors = mirrors
    in_flight.mirror_bytes = size
    return True


class MirrorCall(BackendCall):
    """It outlives the live call, or a slow candidate would never be seen to be slow. It does so
    within bounds, or a hung one would be evidence only after its whole timeout."""

    live: BackendCall | None = None

    def check(self, now: float) -> None:
        BackendCall.check(self, now)
        live = self.live
        if self.finished or not (live and live.finished):
            return
        patience = max(limits.MIRROR_PATIENCE, limits.MIRROR_PATIENCE_FACTOR * live.seconds)
        in_flight = self.in_flight
        if live.abandoned and not live.status:
            self.excused = live.excused or live.stalled > 0
            self.abandon()
        elif in_flight.silent_since(max(self.quiet_since, live.finished), now) >= patience:
            self.time_out(round(patience))
        elif in_flight.running_since(live.finished, now) >= max(patience, self.target.timeout):
            self.abandon()  # Still talking, so it is slow and not broken.

    def refuse(self, error: HttpError) -> None:
        """No user is refused, and the model has not been asked."""
        self.excused = True
        BackendCall.refuse(self, error)

    def conclude(self) -> None:
        self.in_flight.mirrors -= 1
        self.in_flight.mirror_bytes -= len(self.request.body)


class _PendingMerge(Struct):
    stage: InterleaveStage
    mirror: BackendCall
    on_merged: Callable[[dict[str, int]], None]
    content: bytearray = field(default_factory=bytearray)
    framed: bytearray = field(default_factory=bytearray)
    """Stable's body so far, in both forms."""


class InterleavedCall(LiveCall):
    """A live call whose response waits, briefly, to be merged with the candidate's."""

    pending: _PendingMerge | None = None
    """None while the response is passed on as it comes."""
    timer: asyncio.TimerHandle | None = None

    def merge_with(
        self,
        mirror: BackendCall,
        stage: InterleaveStage,
        on_merged: Callable[[dict[str, int]], None],
    ) -> None:
        """`on_merged` is told which arm gave each item of the list that the client got."""
        if not self.status:
            self.pending = _PendingMerge(stage, mirror, on_merged)
            mirror.observers += (self,)

    def pass_on(self, response: Response | None, content: bytes, framed: bytes) -> None:
        if self.pending is None:
            LiveCall.pass_on(self, response, content, framed)
            return
        self.pending.content += content
        self.pending.framed += framed
        clipped = self.buffer is not None and self.buffer.clipped
        if self.status != 200 or clipped or len(self.pending.framed) > limits.RESPONSE:
            self._send_unmerged()

    def _send_unmerged(self) -> None:
        pending = self.pending
        self.pending = None
        if pending and self.response:
            LiveCall.pass_on(self, self.response, bytes(pending.content), bytes(pending.framed))

    def conclude(self) -> None:
        if self.pending is None or self.failure or self.abandoned:
            self._send_unmerged()
            LiveCall.conclude(self)
        elif self.pending.mirror.finished:
            self._merge()
        else:
            self.timer = asyncio.get_running_loop().call_later(self.pending.stage.wait, self._merge)

    def waiting(self, now: float) -> None:
        """The mirrored call is still in flight."""

    def ended(self, call: BackendCall) -> None:
        if self.timer:
            self.timer.cancel()
            self._merge()

    def _merge(self) -> None:
        pending, response = self.pending, self.response
        self.timer = None
        if self.client.call is not self or not (pending and response):
            self.pending = None
            return
        merged = None
        if pending.mirror.finished:
            stable, candidate = self.raw_response(), pending.mirror.raw_response()
            merged = merge_rankings(pending.stage, stable, candidate, self.request.id.decode())
        if merged:
            self.pending = None
            headers = without_headers(response.headers, BODY_HEADERS)
            response = replace(response, headers=headers, length=len(merged.body))
            LiveCall.pass_on(self, response, merged.body, merged.body)
            pending.on_merged(merged.teams)
        else:
            self._send_unmerged()
        LiveCall.conclude(self)
