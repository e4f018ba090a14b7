"""Takes a request that names stored state to the version that holds it.

No router knows where a conversation lives, and no id is changed to say so. A request goes to its
usual backend. If that answers that it holds no such thing, it has done nothing, and the other
versions are asked in turn. So it works alike on every router, after a restart, and where versions
share a store. An ordinary request pays for one comparison.

A request that another version served is no evidence. One that nobody holds is its own arm's
failure, so a candidate that loses what it stored is found out.
"""

from collections import OrderedDict
from collections.abc import Iterator

from msgspec import Struct, field

from rampgate.evidence.batch import NAMES_STATE
from rampgate.responses.compression import inflate
from rampgate.responses.json_documents import Unreadable
from rampgate.responses.references import (
    REFUSING_STATUSES,
    begins_with_error,
    issued_ids,
    says_not_held,
)
from rampgate.responses.request_facts import RequestFacts
from rampgate.router.backends import BackendTarget
from rampgate.router.bodies import read_request
from rampgate.router.calls import BackendCall
from rampgate.router.clients import LiveCall
from rampgate.router.endings import SUCCEEDED
from rampgate.router.exchange import Response, header
from rampgate.router.observe import ExchangeObserver
from rampgate.router.routing_table import Holders
from rampgate.routing import BASELINE
from rampgate.spec.state import UNENROLLED

_LONGEST_REFUSAL = 16 * 2**10
_REMEMBERED_IDS = 2**16
_CANNOT_ASK = (401, 403, 405, 501)
_GONE = (502, 503)
"""What a gateway answers for a version that has been taken away."""


class Conversations:
    """What one worker has seen of a run's stored state.

    Where the arms have separate stores, the candidate never gets a conversation that began before
    its unit was enrolled, while the control keeps its own. Those are longer, slower and dearer. So
    in both arms a later turn counts in full only if it can be traced to a first turn in that arm.
    """

    def __init__(self) -> None:
        self.are_apart = False
        """One arm has lacked what another held."""
        self._issuers: OrderedDict[bytes, tuple[str, int]] = OrderedDict()
        self._served: OrderedDict[int, None] = OrderedDict()
        """Hashes of an arm with the ids of a request that it has answered, and so holds."""

    def follow(
        self, observer: ExchangeObserver, call: "SeekingCall", references: tuple[bytes, ...]
    ) -> None:
        """Decide how far a turn counts, before it is sent."""
        issuer = observer.cohort, observer.arm
        is_traced = any(self._issuers.get(each) == issuer for each in references)
        request = hash((observer.arm, references))
        if is_traced or request in self._served:
            call.holders = None  # If it has lost its own, no other's answer may hide that.
        if is_traced or not references:
            self.trace(call, *issuer)
        else:
            observer.only_errors = True
            call.observers += (_Witness(self._served, request),)

    def trace(self, call: BackendCall, cohort: str, arm: int) -> None:
        """Remember the ids that its answer gives."""
        call.observers += (_Tracer(self._issuers, (cohort, arm)),)


class _Tracer(Struct):
    issuers: OrderedDict[bytes, tuple[str, int]]
    issuer: tuple[str, int]

    def waiting(self, now: float) -> None:
        """The call is still in flight."""

    def ended(self, call: BackendCall) -> None:
        if call.status < 300:
            self.issuers.update(dict.fromkeys(issued_ids(_text(call, call.body)), self.issuer))
        while len(self.issuers) > _REMEMBERED_IDS:
            self.issuers.popitem(last=False)


class _Witness(Struct):
    served: OrderedDict[int, None]
    request: int

    def waiting(self, now: float) -> None:
        """The call is still in flight."""

    def ended(self, call: BackendCall) -> None:
        if 0 < call.status < 300 and call.is_whole and not _may_be_refusal(call):
            self.served[self.request] = None
        if len(self.served) > _REMEMBERED_IDS:
            self.served.popitem(last=False)


class _Held(Struct):
    response: Response
    content: bytearray = field(default_factory=bytearray)
    framed: bytearray = field(default_factory=bytearray)


class SeekingCall(LiveCall):
    """A live call that keeps a refusal from its client while another version may do better."""

    holders: Holders | None = None
    """None if there is no other version to ask."""
    conversations: Conversations | None = None
    search: "_Search | None" = None
    """Set if an earlier call for this request was refused."""
    held: _Held | None = None

    def pass_on(self, response: Response | None, content: bytes, framed: bytes) -> None:
        # A whole 2xx, as nearly every response is, can be no refusal.
        if response and (response.status >= 400 or response.length < 0) and self._holds(response):
            self.held = _Held(response)
        held = self.held
        if held is None:
            LiveCall.pass_on(self, response, content, framed)
            return
        held.content += content
        held.framed += framed
        answers = self.status < 400 and held.content and not begins_with_error(bytes(held.content))
        if answers or len(held.framed) > _LONGEST_REFUSAL:
            self.release()

    def _holds(self, response: Response) -> bool:
        if self.holders is None or self.request.upload:
            return False
        if response.status < 400:
            return b"/responses" in self.request.target
        return response.status in REFUSING_STATUSES or self.search is not None

    def release(self) -> None:
        """Give the client what has been held."""
        held, self.held = self.held, None
        if held:
            LiveCall.pass_on(self, held.response, bytes(held.content), bytes(held.framed))

    def conclude(self) -> None:
        if self.search:
            self.search.asked(self)
        elif self.held is None:
            LiveCall.conclude(self)
        elif self.holders and self.is_whole:
            _Search(self, self.holders.besides(self.target)).begin()
        else:
            self.answer()

    def answer(self) -> None:
        """What this call got is the client's answer."""
        if not self.abandoned:
            self.release()
        LiveCall.conclude(self)

    def next_call(self, target: BackendTarget) -> "SeekingCall":
        call = SeekingCall(self.in_flight, self.pool, target, self.request, holders=self.holders)
        call.client = self.client
        self.client.call = call
        return call


class _Search:
    """Asks one version after another, until one does not refuse."""

    def __init__(self, refused: SeekingCall, others: Iterator[BackendTarget]) -> None:
        self._refused = refused
        self._others = others
        self._references: tuple[bytes, ...] = ()
        self._observers = [
            each
            for each in refused.observers
            if isinstance(each, ExchangeObserver) and not each.mirrors
        ]
        """They hear of the refusal only if it stands. A pair has an observer that can tell."""
        refused.observers = tuple(each for each in refused.observers if each not in self._observers)

    def begin(self) -> None:
        read_request(self._refused.request, self._on_read)

    def _on_read(self, facts: RequestFacts) -> None:
        refused = self._refused
        self._references = facts.references
        if not refused.client.awaits(refused.request):
            self._let_refusal_count()
        elif _lacks_state(refused, facts.references):
            self._ask_next()
        else:
            self._give_up()

    def _ask_next(self) -> None:
        target = next(self._others, None)
        if target is None:
            self._give_up()
            return
        call = self._refused.next_call(target)
        call.search = self
        call.start()

    def asked(self, call: SeekingCall) -> None:
        assert call.holders
        is_retired = call.holders.is_retired(call.target)
        if self._is_no_holder(call, is_retired):
            self._ask_next()
            return
        served = 0 < call.status < 400
        if served and not is_retired and self._refused.conversations:
            self._refused.conversations.are_apart = True
        call.answer()
        # An old version that fails everything must not excuse a candidate that loses its state.
        if served or not is_retired:
            for observer in self._observers:
                _leave_out(observer)
        else:
            self._let_refusal_count()

    def _is_no_holder(self, call: SeekingCall, is_retired: bool) -> bool:
        if call.abandoned:
            return False
        if call.held is None:
            return is_retired and not call.status
        if call.status in _CANNOT_ASK or (is_retired and call.status in _GONE):
            return True
        return _lacks_state(call, self._references)

    def _give_up(self) -> None:
        self._refused.client.call = self._refused
        self._refused.answer()
        self._let_refusal_count()

    def _let_refusal_count(self) -> None:
        for observer in self._observers:
            observer.ended(self._refused)


class CreatingCall(SeekingCall):
    """Begins a conversation in a candidate's store. No metric sees it, so stable steps in."""

    def _holds(self, response: Response) -> bool:
        return response.status >= 400

    def conclude(self) -> None:
        unanswered = self.held is not None or not self.status
        if unanswered and self.target.fallback and not self.abandoned:
            self.call_instead(self.target.fallback)
        else:
            self.answer()


class PairObserver(ExchangeObserver):
    """Follows a pair. If its request names stored state, it is evidence only where both sides
    hold that, as two models of one hosted API do."""

    conversations: Conversations | None = None

    def ended(self, call: BackendCall) -> None:
        live, first, last = self.live, self.mirrors[0], self.mirrors[-1]
        if not (live.finished and first.finished and last.finished):
            return
        if _may_be_refusal(live) or _may_be_refusal(first) or _may_be_refusal(last):
            live.in_flight.mirror_bytes += len(live.request.body)
            read_request(live.request, self._on_read, for_shadow=True)
        else:
            ExchangeObserver.ended(self, call)

    def _on_read(self, facts: RequestFacts) -> None:
        self.live.in_flight.mirror_bytes -= len(self.live.request.body)
        if not any(_lacks_state(each, facts.references) for each in (self.live, *self.mirrors)):
            ExchangeObserver.ended(self, self.live)
            return
        if self.conversations and self.live.status < 300:
            self.conversations.are_apart = True
        cohort = self.recorder.cohort(self.cohort)
        cohort.endings[UNENROLLED].unread += 1
        cohort.left_out[NAMES_STATE] += 1


def _may_be_refusal(call: BackendCall) -> bool:
    if call.status == 200 and call.response and call.response.length < 0:
        return b"/responses" in call.request.target and begins_with_error(call.body)
    return call.status in REFUSING_STATUSES


def _lacks_state(call: BackendCall, references: tuple[bytes, ...]) -> bool:
    """Whether its backend answered that it holds no such thing."""
    held = call.held if isinstance(call, SeekingCall) else None
    answer = bytes(held.content) if held else call.body
    if not (references and call.is_whole) or len(answer) > _LONGEST_REFUSAL:
        return False
    return says_not_held(call.request.target, references, call.status, _text(call, answer))


def _text(call: BackendCall, body: bytes) -> bytes:
    encoding = header(call.response_headers, "content-encoding")
    try:
        return inflate(body, encoding) if len(body) <= _LONGEST_REFUSAL else body
    except Unreadable:
        return b""


def _leave_out(observer: ExchangeObserver) -> None:
    """Its unit is still enrolled, as it would be in the other arm."""
    recorder = observer.recorder
    if observer.ticket:
        recorder.diversion.withdraw(observer.arm, observer.ticket)
    elif observer.checks_stable:
        recorder.diversion.stable_ended(observer.time, observer.unit, SUCCEEDED)
    if observer.is_evidence and observer.cohort != BASELINE:
        cohort = recorder.cohort(observer.cohort)
        cohort.enrol(observer.unit, observer.arm, observer.time)
        cohort.endings[observer.arm].unread += 1
        cohort.left_out[NAMES_STATE] += 1
