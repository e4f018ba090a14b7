"""Where each request goes, and who observes it."""

import logging
import secrets
from collections import Counter
from functools import partial
from itertools import count
from time import monotonic

from rampgate.responses.references import TAKES_ITEMS, references
from rampgate.responses.request_facts import NOT_READ, RequestFacts
from rampgate.responses.side_effects import path_of
from rampgate.router import limits
from rampgate.router.answer_kinds import AnswerKinds
from rampgate.router.backends import BackendTarget
from rampgate.router.bodies import read_request
from rampgate.router.calls import CallsInFlight
from rampgate.router.clients import Client, LiveCall
from rampgate.router.endings import FAILED, UNREAD
from rampgate.router.exchange import HttpError, Request, Upload
from rampgate.router.mirror import InterleavedCall, Pairing, can_be_compared
from rampgate.router.observe import ExchangeObserver
from rampgate.router.recorder import ExchangeKey, RunRecorder
from rampgate.router.routing_table import Holders, RoutingTable
from rampgate.router.scoring_process import ScoringProcess
from rampgate.router.settings import RouterSettings
from rampgate.router.ship import BatchQueue
from rampgate.router.stored_state import Conversations, CreatingCall, PairObserver, SeekingCall
from rampgate.routing import BASELINE, Allocation, Routing
from rampgate.spec.state import CANDIDATE, CONTROL, UNENROLLED, Run

log = logging.getLogger(__name__)


class Dispatcher:
    def __init__(
        self, settings: RouterSettings, queue: BatchQueue, scoring: ScoringProcess
    ) -> None:
        self._settings = settings
        self._queue = queue
        self._scoring = scoring
        self._clock = queue.clock
        self.recorder: RunRecorder | None = None
        self._kinds: dict[str, AnswerKinds] = {}
        self.request_ids = map((secrets.token_hex(8).encode() + b"-%x").__mod__, count(1))
        self.table: RoutingTable | None = None
        self.in_flight = CallsInFlight()
        self._conversations = Conversations()

    def follow(self, routing: Routing) -> None:
        """Requests in flight go on under the routing that they began with."""
        old = self.table
        run = routing.run
        if old and old.routing == routing:
            return
        origins = old.origins if old else {}
        self.table = table = RoutingTable(routing, self._settings, origins, self._queue.counters)
        for key in origins.keys() - table.origins.keys():
            origins[key].retired = True
        if run is None:
            self.recorder = None
            self._conversations = Conversations()
        elif self.recorder and self.recorder.records(run):
            self.recorder.update(run)
        else:
            self.recorder = self._new_recorder(routing, run)
            self._conversations = Conversations()
        if not old or old.revision != table.revision:
            log.info(
                "routing changed", extra={"stable": table.stable.name, "revision": table.revision}
            )

    def _new_recorder(self, routing: Routing, run: Run) -> RunRecorder:
        """What is known of stable's answers outlasts a run, since a bake sends it none."""
        identity = run.control.identity
        self._kinds = {identity: self._kinds.get(identity) or AnswerKinds()}
        # In a gradual rollback the control is the version that is being left.
        may_trip = not routing.state.returning and run.control.parked_replicas is None
        return RunRecorder(run, self._queue, self._scoring, self._kinds[identity], may_trip)

    def draining(self) -> int:
        """Calls in flight that began under an earlier routing."""
        revision = self.table.revision if self.table else None
        return sum(call.target.context.revision != revision for call in self.in_flight.calls)

    def unfinished(self) -> dict[int, int]:
        """By arm: the run's calls that are evidence, and have not ended."""
        arms = (
            observer.arm_of(call)
            for call in self.in_flight.calls
            for observer in call.observers
            if isinstance(observer, ExchangeObserver) and observer.recorder is self.recorder
        )
        return dict(Counter(arm for arm in arms if arm is not None))

    def dispatch(self, client: Client, request: Request) -> None:
        request.id = next(self.request_ids)
        table = self.table
        if table is None:
            client.send_error(503, "the router has no routing yet")
        elif request.via and table.mark in request.via:
            message = "a backend leads back to the router; give the model's own address"
            client.send_error(508, message)
        elif not table.matches(request.method, request.target):
            self._pass_through(client, request, table)
        elif request.upload and self._must_wait_for(request.upload, table):
            request.upload.on_end = partial(self._read, client, request)
        elif table.reads_body or self._conversations.are_apart:
            self._read(client, request)
        else:
            self._route(client, request, NOT_READ)

    def _must_wait_for(self, upload: Upload, table: RoutingTable) -> bool:
        """It also has the body kept, if routing, a mirrored call or the scorer will need it."""
        rewritten_preview = upload.request.preview and table.preview and table.preview.rewrites
        needed_now = bool(table.needs_body or rewritten_preview or self._conversations.are_apart)
        needed_later = self.recorder and (self.recorder.reads_bodies or not table.split)
        if needed_now or needed_later or _may_be_sent_again(upload.request, table):
            upload.limit = limits.BODY
            upload.expendable = not needed_now
        return needed_now and not upload.too_large

    def _read(self, client: Client, request: Request) -> None:
        """A request whose method and path match, now that its body has come."""
        assert self.table
        if not (self.table.reads_body or self._conversations.are_apart):
            self._route(client, request, NOT_READ)
            return
        unit_path = self.table.unit_path

        def with_facts(facts: RequestFacts) -> None:
            table = self.table
            if not (table and client.awaits(request)):
                return
            if table.unit_path != unit_path:
                self._read(client, request)
            elif table.matches_model(facts.model):
                self._route(client, request, facts)
            elif facts.is_read or not table.stable.rewrites:
                self._pass_through(client, request, table)
            else:  # Without stable's patch it might get another model than it should.
                self._forward(client, request, table.stable, table.holders)

        read_request(request, with_facts, unit_path)

    def _pass_through(self, client: Client, request: Request, table: RoutingTable) -> None:
        """A request that the match leaves out."""
        if request.upload and _may_be_sent_again(request, table):
            request.upload.limit = limits.BODY
            request.upload.expendable = True
        if self._conversations.are_apart and self._begin_conversation(client, request, table):
            return
        # What a tester has stored is with a candidate that may have no users yet.
        is_testers = self._is_tester(request, table) and references(path_of(request.target))
        target = table.unpatched[CANDIDATE] if is_testers else table.unmatched
        self._forward(client, request, target, table.unmatched_holders)

    def _is_tester(self, request: Request, table: RoutingTable) -> bool:
        token = request.preview
        return bool(token and table.preview and table.admits_tester(token, self._clock()))

    def _begin_conversation(self, client: Client, request: Request, table: RoutingTable) -> bool:
        """A new conversation goes to the store of its unit's arm, or the candidate would get none.
        False for any other request."""
        creates = request.method == b"POST" and path_of(request.target).endswith(b"/conversations")
        unit_id = table.read_unit(request) if creates else None
        upload = request.upload
        if not (unit_id and table.split and self.recorder) or table.routing.state.passthrough:
            return False
        _, arm = table.assign(unit_id)
        if arm in self.recorder.diversion.tripped or (upload and upload.too_large):
            return False
        if upload:
            upload.on_end = partial(self.dispatch, client, request)
            return True
        target = table.unpatched[arm]
        client.call = CreatingCall(self.in_flight, client.pool, target, request, client=client)
        self._conversations.trace(client.call, table.split.cohort, arm)
        client.call.start()
        return True

    def _route(self, client: Client, request: Request, facts: RequestFacts) -> None:
        """A matched request, by the routing in force now that enough of it is known."""
        table, recorder = self.table, self.recorder
        assert table
        if table.takes_part and not table.takes_part(request.method, request.target):
            self._forward(client, request, table.stable, None)
            return
        if request.preview and table.preview and self._is_tester(request, table):
            self._forward(client, request, table.preview, table.holders)
            return
        batch = self._queue.open[recorder.run_id if recorder else ""].batch
        batch.matched += 1
        if recorder is None:
            self._forward(client, request, table.stable, table.holders)
            return
        split = table.split
        unit_id = table.read_unit(request) or facts.unit
        if not unit_id:
            batch.anonymous += 1
            self._queue.counters.anonymous += 1
            if not (recorder.counts_anonymous and split):
                # After a promotion the candidate serves these too.
                tripped = CANDIDATE in recorder.diversion.tripped
                target = table.serving[CONTROL] if tripped else table.stable
                self._forward(client, request, target, table.holders)
                return
            unit_id = request.id
        if split is None:
            self._shadow(client, request, table, recorder, unit_id)
            return
        self._split(client, request, facts, table, recorder, split, unit_id)

    def _split(
        self,
        client: Client,
        request: Request,
        facts: RequestFacts,
        table: RoutingTable,
        recorder: RunRecorder,
        split: Allocation,
        unit_id: bytes,
    ) -> None:
        """The unit's arm serves, unless its trip diverts the request."""
        unit, arm = table.assigned.get(unit_id) or table.assign(unit_id)
        now = monotonic() + self._clock.epoch
        is_evidence = not (split.counted_from or table.patches_differ) or can_be_compared(
            facts, table, recorder, split, now
        )
        diversion = recorder.diversion
        trip = diversion.trips.get(arm)
        ticket = trip.admit(unit, now) if trip else 0
        if not is_evidence:
            recorder.cohort(split.cohort).endings[arm].unread += 1
        elif trip and not ticket:
            _count_diverted(recorder, ExchangeKey(split.cohort, split.share, unit, now), arm)
        if trip and not ticket:
            self._queue.counters.diverted += 1
            arm = CONTROL
            is_evidence = False
        live = SeekingCall(self.in_flight, client.pool, table.serving[arm], request)
        live.client = client
        live.holders = table.holders
        live.conversations = conversations = self._conversations
        observer = ExchangeObserver(
            recorder, split.cohort, split.share, unit, unit_id, now, live, arm, ticket, is_evidence
        )
        if diversion.watching and arm < CANDIDATE:
            observer.checks_stable = True
            diversion.stable_began()
        if request.upload and (refusal := _refusal(request, live.target)):
            client.send_error(refusal.status, str(refusal))
            observer.refused(refusal)
            return
        client.call = live
        live.observers = (observer,)
        if conversations.are_apart and is_evidence:
            conversations.follow(observer, live, facts.references)
        if is_evidence and now >= recorder.next_draw:
            observer.draw()
        if is_evidence and recorder.measuring and arm < CANDIDATE:
            _observe_baseline(recorder, live, unit, unit_id, now)
        live.start()

    def _shadow(
        self,
        client: Client,
        request: Request,
        table: RoutingTable,
        recorder: RunRecorder,
        unit_id: bytes,
    ) -> None:
        """Stable serves. If the run has an allocation, the candidate gets some units' requests
        too. The live call goes first, and never waits for its copy."""
        upload = request.upload
        allocation = table.routing.allocation
        if allocation:  # It is in no arm unless it becomes a pair.
            recorder.cohort(allocation.cohort).endings[UNENROLLED].unread += 1
        if (table.stable.problem or upload) and (refusal := _refusal(request, table.stable)):
            client.send_error(refusal.status, str(refusal))
            return
        unit, arm = table.assigned.get(unit_id) or table.assign(unit_id)
        if table.impaired and allocation:
            self._queue.count_lost(recorder.run_id)
        if table.impaired or arm != CANDIDATE or request.websocket:
            allocation = None
        kind = InterleavedCall if allocation and allocation.mode == "interleave" else SeekingCall
        live = client.call = kind(self.in_flight, client.pool, table.stable, request)
        live.client = client
        live.holders = table.holders
        now = monotonic() + self._clock.epoch
        if recorder.measuring:
            _observe_baseline(recorder, live, unit, unit_id, now)
        if allocation is None:
            live.start()
            return
        observer = PairObserver(
            recorder, allocation.cohort, allocation.share, unit, unit_id, now, live
        )
        observer.conversations = self._conversations
        if now >= recorder.next_draw:
            observer.draw()
        if kind is InterleavedCall:
            live.keeps_body = True
        live.start()
        pairing = Pairing(observer, table, allocation)
        if upload and not upload.too_large:
            upload.on_end = pairing.begin
        else:
            pairing.begin()

    def _forward(
        self, client: Client, request: Request, target: BackendTarget, holders: Holders | None
    ) -> None:
        """A request that is no evidence."""
        if refusal := _refusal(request, target):
            client.send_error(refusal.status, str(refusal))
            return
        client.call = SeekingCall(
            self.in_flight, client.pool, target, request, client=client, holders=holders
        )
        client.call.start()


def _may_be_sent_again(request: Request, table: RoutingTable) -> bool:
    """Whether it may name what another version holds. Any small body is kept anyway."""
    return bool(table.holders and TAKES_ITEMS.search(path_of(request.target)))


def _observe_baseline(
    recorder: RunRecorder, live: LiveCall, unit: int, unit_id: bytes, time: float
) -> None:
    """Count stable's response once more, among all of stable's traffic."""
    live.observers += (ExchangeObserver(recorder, BASELINE, 0.0, unit, unit_id, time, live),)
    live.keeps_body |= recorder.reads_bodies


def _count_diverted(recorder: RunRecorder, key: ExchangeKey, arm: int) -> None:
    def count_as_failure() -> None:
        recorder.add_endings(key, {arm: FAILED}, were_unread=True)
        recorder.add_errors(key, {arm: FAILED})

    recorder.cohort(key.cohort).enrol(key.unit, arm, key.time)
    recorder.add_endings(key, {arm: UNREAD})
    recorder.diversion.once_tripped(arm, count_as_failure)


def _refusal(request: Request, target: BackendTarget) -> HttpError | None:
    """Why a request cannot be sent as its backend must get it. If none can, it is counted."""
    if target.problem:
        target.clients.failed += 1
        return HttpError(503, f"the router cannot read a setting that {target.name} needs")
    if not (request.upload and target.rewrites):
        return None
    if max(request.upload.size, request.length) > limits.BODY:
        return HttpError(
            413, f"a body that is rewritten may have at most {limits.BODY // 2**20} MiB"
        )
    return HttpError(503, "the router is holding too many large requests; try again")
