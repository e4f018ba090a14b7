"""Where each request goes, and who watches it."""

import logging
import resource
import secrets
from functools import partial
from itertools import count
from time import monotonic

from rampgate.router import limits
from rampgate.router.backends import BackendTarget
from rampgate.router.call import CallObserver, CallsInFlight
from rampgate.router.counters import WorkerCounters
from rampgate.router.http1.downstream import Downstream
from rampgate.router.http1.parse import Request
from rampgate.router.interleaving import InterleavedCall
from rampgate.router.mirror import MirrorCall, has_room
from rampgate.router.outbox import BatchQueue
from rampgate.router.recorder import RunRecorder
from rampgate.router.relay import LiveCall
from rampgate.router.scoring_process import ScoringProcess
from rampgate.router.settings import RouterSettings
from rampgate.router.table import RoutingTable
from rampgate.router.transcript import ByteBudget
from rampgate.router.visits import PairObserver, SingleObserver
from rampgate.routing import Allocation, Routing
from rampgate.spec.state import CANDIDATE

log = logging.getLogger(__name__)


class Dispatcher:
    def __init__(
        self,
        settings: RouterSettings,
        counters: WorkerCounters,
        outbox: BatchQueue,
        scoring: ScoringProcess,
    ) -> None:
        self._settings, self._outbox, self._scoring = settings, outbox, scoring
        self._clock, self._epoch = outbox.clock, outbox.clock.epoch
        self._recorder: RunRecorder | None = None
        self._ids = map((secrets.token_hex(8).encode() + b"-%x").__mod__, count(1))
        self.counters = counters
        self.table: RoutingTable | None = None
        self.clients: set[Downstream] = set()
        self.flight = CallsInFlight()
        self.uploads = ByteBudget()
        self.leaving = False
        """Each answer closes its connection, which moves the client to another router."""
        files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self.most_clients = min(
            limits.CLIENTS, (files - min(limits.MIRRORS + 100, files // 4)) // 2
        )

    def follow(self, routing: Routing) -> None:
        """Requests in flight go on under the routing that they began with."""
        old, run = self.table, routing.run
        if old and old.routing == routing:
            return
        origins = old.origins if old else {}
        self.table = table = RoutingTable(routing, self._settings, origins, self.counters)
        for url in origins.keys() - table.origins.keys():
            origins[url].retire()
        if run is None:
            self._recorder = None
        elif self._recorder and self._recorder.records(run):
            self._recorder.update(run)
        else:
            self._recorder = RunRecorder(run, self._outbox, self._scoring)
        if not old or old.revision != table.revision:
            log.info(
                "routing changed", extra={"stable": table.stable.name, "revision": table.revision}
            )

    def new_id(self) -> bytes:
        return next(self._ids)

    def serve(self, client: Downstream, request: Request) -> None:
        request.id = next(self._ids)
        table = self.table
        if table is None:
            client.answer(503, "the router has no routing yet")
        elif request.via and table.mark in request.via:
            client.answer(508, "a backend leads back to the router; give the model's own address")
        elif not table.matches(request.method, request.target):
            self._relay(client, request, table.unmatched)
        elif request.upload is None:
            self._route(client, request)
        else:
            self._route_upload(client, request, table)

    def _route_upload(self, client: Downstream, request: Request, table: RoutingTable) -> None:
        upload = request.upload
        assert upload
        whole = table.needs_body or (request.preview and table.preview and table.preview.rewrites)
        recorder = self._recorder
        if whole or (recorder and (recorder.reads_bodies or not table.split)):
            upload.limit = limits.BODY
        if whole and not upload.too_large:
            upload.then = partial(self._route, client, request)
        else:
            self._route(client, request)

    def _route(self, client: Downstream, request: Request) -> None:
        table, recorder = self.table, self._recorder
        assert table
        if (
            request.preview
            and table.preview
            and table.admits_tester(request.preview, self._clock())
        ):
            self._relay(client, request, table.preview)
        elif recorder is None:
            self._outbox.drafts[""].batch.matched += 1
            self._relay(client, request, table.stable)
        else:
            batch = self._outbox.drafts[recorder.run].batch
            batch.matched += 1
            if not (text := recorder.read_unit(request)):
                batch.anonymous += 1
                self.counters.anonymous += 1
                self._relay(client, request, table.stable)
            elif table.split:
                self._split(client, request, table, table.split, recorder, text)
            elif not (
                (table.stable.problem or request.upload) and _refused(client, request, table.stable)
            ):
                self._shadow(client, request, table, recorder, text)

    def _split(
        self,
        client: Downstream,
        request: Request,
        table: RoutingTable,
        trial: Allocation,
        recorder: RunRecorder,
        text: bytes,
    ) -> None:
        unit, arm = table.assigned.get(text) or table.assign(text)
        if request.upload and _refused(client, request, table.serving[arm]):
            return
        relay = client.relay = LiveCall(self.flight, table.serving[arm], request)
        relay.client = client
        now = monotonic() + self._epoch
        visit = SingleObserver(recorder, trial.cohort, unit, text, now, relay, arm, trial.share)
        relay.watchers = (visit,)
        if visit.time >= recorder.next_draw:
            visit.draw()
        if recorder.measuring and arm < CANDIDATE:
            visit.measure_baseline()
        relay.start()

    def _shadow(
        self,
        client: Downstream,
        request: Request,
        table: RoutingTable,
        recorder: RunRecorder,
        text: bytes,
    ) -> None:
        """Stable serves. If the run has a trial, the candidate gets some units' requests too."""
        unit, arm = table.assigned.get(text) or table.assign(text)
        trial = table.allocation if arm == CANDIDATE and not request.websocket else None
        if table.impaired and table.allocation:
            self._outbox.lose(recorder.run)
            trial = None
        kind = InterleavedCall if trial and trial.mode == "interleave" else LiveCall
        relay = client.relay = kind(self.flight, table.stable, request)
        relay.client = client
        now = monotonic() + self._epoch
        visit = PairObserver(recorder, trial.cohort if trial else "", unit, text, now, relay)
        if recorder.measuring:
            visit.measure_baseline()
        if trial:
            self._pair(visit, table, trial)
        else:
            relay.start()

    def _pair(self, visit: PairObserver, table: RoutingTable, trial: Allocation) -> None:
        """The live call goes first, and never waits for its copy."""
        live, upload = visit.live, visit.live.request.upload
        if visit.time >= visit.recorder.next_draw:
            visit.draw()
        if isinstance(live, InterleavedCall):
            live.prepare(visit)
        live.start()
        if upload and not upload.too_large:
            upload.then = partial(self._mirror, visit, table, trial)
        else:
            self._mirror(visit, table, trial)

    def _mirror(self, visit: PairObserver, table: RoutingTable, trial: Allocation) -> None:
        live, recorder = visit.live, visit.recorder
        if live.finished:
            return
        targets = table.copied[: 2 if recorder.repeats and trial.mode == "shadow" else 1]
        if not has_room(self.flight, live.request, len(targets)):
            self._outbox.drafts[recorder.run].batch.shed += 1
            self.counters.shed += 1
            return
        warm = visit.time + self._clock.correction >= trial.counted_from
        watchers: tuple[CallObserver, ...] = (visit,) if warm else ()
        live.watchers += watchers
        for target in targets:
            mirror = MirrorCall(self.flight, target, live.request, watchers, live.keeps)
            mirror.live = live
            visit.copies += (mirror,)
            mirror.start()
        if isinstance(live, InterleavedCall):
            live.race(visit.copies[0])

    def _relay(self, client: Downstream, request: Request, target: BackendTarget) -> None:
        if not _refused(client, request, target):
            client.relay = LiveCall(self.flight, target, request, client=client)
            client.relay.start()

    def draining(self) -> int:
        """Calls in flight that began under an earlier routing."""
        revision = self.table and self.table.revision
        return sum(call.target.around.revision != revision for call in self.flight.calls)


def _refused(client: Downstream, request: Request, target: BackendTarget) -> bool:
    """Answer a request that cannot be sent as its backend must get it."""
    if target.problem:
        client.answer(503, f"the router cannot read a header that {target.name} needs")
    elif not (request.upload and target.rewrites):
        return False
    elif max(request.upload.size, request.length) > limits.BODY:
        client.answer(413, f"a body that is rewritten may have at most {limits.BODY >> 20} MiB")
    else:
        client.answer(503, "the router is holding too many large requests; try again")
    return True
