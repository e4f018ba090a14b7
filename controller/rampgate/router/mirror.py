"""A second call for a request: one whose response no user sees, or one that is interleaved."""

import asyncio
import re
from collections.abc import Callable
from functools import partial
from typing import ClassVar

from msgspec import Struct, field
from msgspec.structs import replace

from rampgate.evidence.batch import ACTS
from rampgate.responses.interleave import MergedRanking, merge_rankings
from rampgate.responses.request_facts import RequestFacts, facts_of_path
from rampgate.responses.side_effects import is_known_to_act, path_of
from rampgate.router import limits
from rampgate.router.bodies import cost_of, read_request, work_on
from rampgate.router.calls import BackendCall, CallObserver, CallsInFlight
from rampgate.router.exchange import BODY_HEADERS, HttpError, Request, Response, without_headers
from rampgate.router.recorder import RunRecorder
from rampgate.router.routing_table import RoutingTable
from rampgate.router.stored_state import PairObserver, SeekingCall
from rampgate.routing import Allocation
from rampgate.spec.stages import InterleaveStage
from rampgate.spec.state import UNENROLLED

_IDEMPOTENCY_KEY = re.compile(rb"\r\n(?i:(?:x-)?idempotency-key):[^\r]*")


class Pairing(Struct):
    """Makes a live call into a pair, if its request is safe to send again."""

    observer: PairObserver
    table: RoutingTable
    allocation: Allocation
    copies: int = 0

    def begin(self) -> None:
        """Its body has come, or has proved too large."""
        live, recorder = self.observer.live, self.observer.recorder
        if live.finished:
            return
        self.copies = 2 if recorder.repeats and self.allocation.mode == "shadow" else 1
        request = live.request
        facts = facts_of_path(request.method, path_of(request.target))
        if not _reserve(live.in_flight, request, self.copies):
            self._shed()
        elif facts and not self.table.patches_differ:
            self._on_read(facts)
        elif read_request(request, self._on_read, for_shadow=True):
            live.keeps_body = True  # It may end before its pair begins.

    def _on_read(self, facts: RequestFacts) -> None:
        live = self.observer.live
        patches = self.table.mirrored_patches  # A backend's own `body` may add a tool that acts.
        acts = facts.acts or any(
            is_known_to_act(b"POST", path_of(live.request.target), patch) for patch in patches
        )
        if facts.is_read and not (acts or live.abandoned):
            self._mirror(facts)
            return
        _release(live.in_flight, live.request, self.copies)
        if acts:
            self.observer.recorder.cohort(self.allocation.cohort).left_out[ACTS] += 1
        elif not facts.is_read:
            self._shed()

    def _shed(self) -> None:
        recorder = self.observer.recorder
        recorder.queue.open[recorder.run_id].batch.shed += 1
        recorder.queue.counters.shed += 1

    def _mirror(self, facts: RequestFacts) -> None:
        observer, table = self.observer, self.table
        live, recorder = observer.live, observer.recorder
        observers: tuple[CallObserver, ...] = ()
        if can_be_compared(facts, table, recorder, self.allocation, observer.time):
            observers = (observer,)
            recorder.cohort(self.allocation.cohort).endings[UNENROLLED].unread -= 1
        if not live.finished:
            live.observers += observers
        request = _without_idempotency_key(live.request)
        for target in table.mirrored[: self.copies]:
            mirror = MirrorCall(
                live.in_flight, live.pool, target, request, observers, live.keeps_body
            )
            mirror.live = live
            observer.mirrors += (mirror,)
        for each in observer.mirrors:
            each.start()
        if isinstance(live, InterleavedCall) and table.interleave:
            live.merge_with(observer.mirrors[0], table.interleave, observer.record_impression)


def can_be_compared(
    facts: RequestFacts,
    table: RoutingTable,
    recorder: RunRecorder,
    allocation: Allocation,
    time: float,
) -> bool:
    """It depends on nothing that differs between the arms. `time` is the worker's steady time."""
    if table.patches_differ and not facts.is_object:
        recorder.note_unpatched()
        return False
    return time + recorder.queue.clock.correction >= allocation.counted_from


def _without_idempotency_key(request: Request) -> Request:
    """With it, a server that both calls reach could give the user the mirrored call's answer."""
    if not _IDEMPOTENCY_KEY.search(request.headers):
        return request
    return replace(request, headers=_IDEMPOTENCY_KEY.sub(b"", request.headers))


def _reserve(in_flight: CallsInFlight, request: Request, copies: int) -> bool:
    """False if there is no room for them all. Each gives its part back when it ends."""
    mirrors = in_flight.mirrors + copies
    size = in_flight.mirror_bytes + copies * len(request.body)
    if request.upload or mirrors > limits.MIRRORS or size > limits.MIRROR_BYTES:
        return False
    if not in_flight.has_room_for_mirrors(copies):
        return False
    in_flight.mirrors = mirrors
    in_flight.mirror_bytes = size
    return True


def _release(in_flight: CallsInFlight, request: Request, copies: int) -> None:
    in_flight.mirrors -= copies
    in_flight.mirror_bytes -= copies * len(request.body)


class MirrorCall(BackendCall):
    """It outlives the live call, or a slow candidate would never be seen to be slow. It does so
    within bounds, or a hung one would be evidence only after its whole timeout."""

    expendable: ClassVar[bool] = True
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
        _release(self.in_flight, self.request, 1)


class _PendingMerge(Struct):
    stage: InterleaveStage
    mirror: BackendCall
    on_merged: Callable[[dict[str, int]], None]
    content: bytearray = field(default_factory=bytearray)
    framed: bytearray = field(default_factory=bytearray)
    """Stable's body so far, in both forms."""


class InterleavedCall(SeekingCall):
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
            SeekingCall.pass_on(self, response, content, framed)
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
            SeekingCall.pass_on(self, self.response, bytes(pending.content), bytes(pending.framed))

    def conclude(self) -> None:
        if self.pending is None or self.failure or self.abandoned:
            self._send_unmerged()
            SeekingCall.conclude(self)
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
        pending = self.pending
        self.timer = None
        if not (pending and pending.mirror.finished):
            self._send_merged(None)
            return
        stable, candidate = self.raw_response(), pending.mirror.raw_response()
        cost = sum(cost_of(each.body, each.content_encoding) for each in (stable, candidate))
        work = partial(merge_rankings, pending.stage, stable, candidate, self.request.id.decode())
        work_on(cost, work, self._send_merged)

    def _send_merged(self, merged: MergedRanking | HttpError | None) -> None:
        pending, response = self.pending, self.response
        if self.client.call is not self or not (pending and response):
            self.pending = None
            return
        if isinstance(merged, MergedRanking):
            self.pending = None
            headers = without_headers(response.headers, BODY_HEADERS)
            response = replace(response, headers=headers, length=len(merged.body))
            SeekingCall.pass_on(self, response, merged.body, merged.body)
            pending.on_merged(merged.teams)
        else:
            self._send_unmerged()
        SeekingCall.conclude(self)
