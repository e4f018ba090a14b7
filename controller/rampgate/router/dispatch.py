"""Where each request goes, and who observes it."""

import logging
import secrets
from functools import partial
from itertools import count
from time import monotonic

from rampgate.router import limits
from rampgate.router.backends import BackendTarget
from rampgate.router.calls import CallObserver, CallsInFlight
from rampgate.router.clients import Client, LiveCall
from rampgate.router.exchange import Request, Upload
from rampgate.router.mirror import InterleavedCall, MirrorCall, reserve_mirrors
from rampgate.router.observe import ExchangeObserver, RunRecorder
from rampgate.router.routing_table import RoutingTable
from rampgate.router.scoring_process import ScoringProcess
from rampgate.router.settings import RouterSettings
from rampgate.router.ship import BatchQueue
from rampgate.routing import Allocation, Routing
from rampgate.spec.state import CANDIDATE

log = logging.getLogger(__name__)


class Dispatcher:
    def __init__(
        self, settings: RouterSettings, queue: BatchQueue, scoring: ScoringProcess
    ) -> None:
        self._settings = settings
        self._queue = queue
        self._scoring = scoring
        self._clock = queue.clock
        self._recorder: RunRecorder | None = None
        self.request_ids = map((secrets.token_hex(8).encode() + b"-%x").__mod__, count(1))
        self.table: RoutingTable | None = None
        self.in_flight = CallsInFlight()

    def follow(self, routing: Routing) -> None:
        """Requests in flight go on under the routing that they began with."""
        old = self.table
        run = routing.run
        if old and old.routing == routing:
            return
        origins = old.origins if old else {}
        self.table = table = RoutingTable(routing, self._settings, origins, self._queue.counters)
        for url in origins.keys() - table.origins.keys():
            origins[url].retired = True
        if run is None:
            self._recorder = None
        elif self._recorder and self._recorder.records(run):
            self._recorder.update(run)
        else:
            self._recorder = RunRecorder(run, self._queue, self._scoring)
        if not old or old.revision != table.revision:
            log.info(
                "routing changed", extra={"stable": table.stable.name, "revision": table.revision}
            )

    def draining(self) -> int:
        """Calls in flight that began under an earlier routing."""
        revision = self.table.revision if self.table else None
        return sum(call.target.context.revision != revision for call in self.in_flight.calls)

    def dispatch(self, client: Client, request: Request) -> None:
        request.id = next(self.request_ids)
        table = self.table
        if table is None:
            client.send_error(503, "the router has no routing yet")
        elif request.via and table.mark in request.via:
            message = "a backend leads back to the router; give the model's own address"
            client.send_error(508, message)
        elif not table.matches(request.method, request.target):
            self._forward(client, request, table.unmatched)
        elif request.upload and self._must_wait_for(request.upload, table):
            request.upload.on_end = partial(self._route, client, request)
        else:
            self._route(client, request)

    def _must_wait_for(self, upload: Upload, table: RoutingTable) -> bool:
        """It also has the body kept, if routing, a mirrored call or the scorer will need it."""
        rewritten_preview = upload.request.preview and table.preview and table.preview.rewrites
        needed_now = bool(table.needs_body or rewritten_preview)
        needed_later = self._recorder and (self._recorder.reads_bodies or not table.split)
        if needed_now or needed_later:
            upload.limit = limits.BODY
        return needed_now and not upload.too_large

    def _route(self, client: Client, request: Request) -> None:
        """A matched request, by the routing in force now that enough of it has come."""
        table, recorder = self.table, self._recorder
        assert table
        token = request.preview
        if token and table.preview and table.admits_tester(token, self._clock()):
            self._forward(client, request, table.preview)
            return
        batch = self._queue.open[recorder.run_id if recorder else ""].batch
        batch.matched += 1
        if recorder is None:
            self._forward(client, request, table.stable)
            return
        unit_id = table.read_unit(request)
        if not unit_id:
            batch.anonymous += 1
            self._queue.counters.anonymous += 1
            self._forward(client, request, table.stable)
            return
        split = table.split
        if split is None:
            self._shadow(client, request, table, recorder, unit_id)
            return
        unit, arm = table.assigned.get(unit_id) or table.assign(unit_id)
        target = table.serving[arm]
        if request.upload and _refused(client, request, target):
            return
        live = client.call = LiveCall(self.in_flight, client.pool, target, request)
        live.client = client
        now = monotonic() + self._clock.epoch
        observer = ExchangeObserver(
            recorder, split.cohort, split.share, unit, unit_id, now, live, arm
        )
        live.observers = (observer,)
        if now >= recorder.next_draw:
            observer.draw()
        if recorder.measuring and arm < CANDIDATE:
            recorder.observe_baseline(live, unit, unit_id, now)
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
        if (table.stable.problem or upload) and _refused(client, request, table.stable):
            return
        unit, arm = table.assigned.get(unit_id) or table.assign(unit_id)
        allocation = table.routing.allocation
        if table.impaired and allocation:
            self._queue.count_lost(recorder.run_id)
        if table.impaired or arm != CANDIDATE or request.websocket:
            allocation = None
        kind = InterleavedCall if allocation and allocation.mode == "interleave" else LiveCall
        live = client.call = kind(self.in_flight, client.pool, table.stable, request)
        live.client = client
        now = monotonic() + self._clock.epoch
        if recorder.measuring:
            recorder.observe_baseline(live, unit, unit_id, now)
        if allocation is None:
            live.start()
            return
        observer = ExchangeObserver(
            recorder, allocation.cohort, allocation.share, unit, unit_id, now, live
        )
        if now >= recorder.next_draw:
            observer.draw()
        if kind is InterleavedCall:
            live.keeps_body = True
        live.start()
        if upload and not upload.too_large:
            upload.on_end = partial(self._mirror, observer, table, allocation)
        else:
            self._mirror(observer, table, allocation)

    def _mirror(
        self, observer: ExchangeObserver, table: RoutingTable, allocation: Allocation
    ) -> None:
        live, recorder = observer.live, observer.recorder
        if live.finished:
            return
        copies = 2 if recorder.repeats and allocation.mode == "shadow" else 1
        if not reserve_mirrors(self.in_flight, live.request, copies):
            self._queue.open[recorder.run_id].batch.shed += 1
            self._queue.counters.shed += 1
            return
        warm = observer.time + self._clock.correction >= allocation.counted_from
        observers: tuple[CallObserver, ...] = (observer,) if warm else ()
        live.observers += observers
        for target in table.mirrored[:copies]:
            mirror = MirrorCall(
                self.in_flight, live.pool, target, live.request, observers, live.keeps_body
            )
            mirror.live = live
            observer.mirrors += (mirror,)
            mirror.start()
        if isinstance(live, InterleavedCall) and table.interleave:
            live.merge_with(observer.mirrors[0], table.interleave, observer.record_impression)

    def _forward(self, client: Client, request: Request, target: BackendTarget) -> None:
        """A request that is no evidence."""
        if not _refused(client, request, target):
            client.call = LiveCall(self.in_flight, client.pool, target, request, client=client)
            client.call.start()


def _refused(client: Client, request: Request, target: BackendTarget) -> bool:
    """Answer a request that cannot be sent as its backend must get it."""
    if target.problem:
        client.send_error(503, f"the router cannot read a header that {target.name} needs")
    elif not (request.upload and target.rewrites):
        return False
    elif max(request.upload.size, request.length) > limits.BODY:
        most = limits.BODY // 2**20
        client.send_error(413, f"a body that is rewritten may have at most {most} MiB")
    else:
        client.send_error(503, "the router is holding too many large requests; try again")
    return True
