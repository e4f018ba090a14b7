"""Makes the calls that the controller asks for, since it calls no tenant's backend itself."""

from collections import deque
from collections.abc import Callable

from msgspec import Struct

from rampgate.evidence import batch
from rampgate.router.call import BackendCall
from rampgate.router.dispatch import Dispatcher
from rampgate.router.http1.parse import HttpError, parse_request
from rampgate.router.outbox import BatchQueue

_AT_ONCE = 16
_REMEMBERED = 100_000


class _Errand(Struct):
    done: Callable[[batch.RawResponse], None]

    def waiting(self, now: float) -> None:
        pass

    def ended(self, call: BackendCall) -> None:
        self.done(call.exchange())


class PreflightCaller:
    def __init__(self, proxy: Dispatcher, outbox: BatchQueue) -> None:
        self._proxy, self._outbox = proxy, outbox
        self._seen: dict[tuple[str, str], None] = {}
        self._queue: deque[batch.PreflightCall] = deque()
        self._running = 0

    def accept(self, receipt: batch.Receipt) -> None:
        table = self._proxy.table
        run = table and table.routing.run
        for order in receipt.calls:
            # A call for a run that this router has yet to hear of is left to be asked for again.
            if run and order.run == run.id and (order.run, order.id) not in self._seen:
                self._seen[order.run, order.id] = None
                self._queue.append(order)
        while len(self._seen) > _REMEMBERED:
            del self._seen[next(iter(self._seen))]
        self._advance()

    def _advance(self) -> None:
        while self._queue and self._running < _AT_ONCE:
            self._begin(self._queue.popleft())

    def _begin(self, order: batch.PreflightCall) -> None:
        table = self._proxy.table
        run = table and table.routing.run
        if not (table and run and run.id == order.run and 0 <= order.arm < len(table.shadows)):
            return
        target = table.shadows[order.arm]
        if target.problem:
            del self._seen[order.run, order.id]  # No fault of the model's, and batches report it.
            return
        head = f"POST {order.path} HTTP/1.1\r\nHost: -\r\nContent-Type: application/json\r\n\r\n"
        try:
            request = parse_request(head.encode())
        except HttpError as refusal:
            self._report(order, batch.RawResponse(failure=str(refusal)))
            return
        request.body, request.length, request.id = order.body, len(order.body), self._proxy.new_id()

        def done(exchange: batch.RawResponse) -> None:
            self._running -= 1
            self._report(order, exchange)
            self._advance()

        self._running += 1
        BackendCall(self._proxy.flight, target, request, (_Errand(done),), keeps=True).start()

    def _report(self, order: batch.PreflightCall, exchange: batch.RawResponse) -> None:
        if not exchange.abandoned:
            self._outbox.drafts[order.run].batch.answers[order.id] = exchange
            self._outbox.grew(order.run, len(exchange.body) + 16 * len(exchange.arrivals))
            self._outbox.urgent.set()
