"""Makes the calls that the controller asks for, since it calls no tenant's backend itself."""

from collections import deque
from collections.abc import Callable

from rampgate.evidence.batch import PreflightCall, RawResponse, Receipt
from rampgate.router.calls import BackendCall, ConnectionPool
from rampgate.router.dispatch import Dispatcher
from rampgate.router.exchange import HttpError, Request
from rampgate.router.ship import BatchQueue

_AT_ONCE = 16
_REMEMBERED = 100_000


class PreflightCaller:
    def __init__(
        self,
        dispatcher: Dispatcher,
        queue: BatchQueue,
        pool: ConnectionPool,
        json_post: Callable[[str, bytes], Request],
    ) -> None:
        self._dispatcher = dispatcher
        self._queue = queue
        self._pool = pool
        self._json_post = json_post
        self._seen: dict[tuple[str, str], None] = {}
        self._waiting: deque[PreflightCall] = deque()
        self._running: dict[BackendCall, PreflightCall] = {}

    def accept(self, receipt: Receipt) -> None:
        for asked in receipt.calls:
            # A call for a run that this router has yet to hear of is left to be asked for again.
            if self._is_current(asked) and (asked.run, asked.id) not in self._seen:
                self._seen[asked.run, asked.id] = None
                self._waiting.append(asked)
        while len(self._seen) > _REMEMBERED:
            del self._seen[next(iter(self._seen))]
        self._advance()

    def _is_current(self, asked: PreflightCall) -> bool:
        table = self._dispatcher.table
        return bool(table and table.routing.run and table.routing.run.id == asked.run)

    def _advance(self) -> None:
        while self._waiting and len(self._running) < _AT_ONCE:
            self._begin(self._waiting.popleft())

    def _begin(self, asked: PreflightCall) -> None:
        table = self._dispatcher.table
        if not (table and self._is_current(asked) and 0 <= asked.arm < len(table.shadows)):
            return
        target = table.shadows[asked.arm]
        if target.problem:
            del self._seen[asked.run, asked.id]  # No fault of the model's, and batches tell of it.
            return
        try:
            request = self._json_post(asked.path, asked.body)
        except HttpError as error:
            self._record(asked, RawResponse(failure=str(error)))
            return
        request.id = next(self._dispatcher.request_ids)
        in_flight = self._dispatcher.in_flight
        call = BackendCall(in_flight, self._pool, target, request, (self,), keeps_body=True)
        self._running[call] = asked
        call.start()

    def waiting(self, now: float) -> None:
        """A call is still in flight."""

    def ended(self, call: BackendCall) -> None:
        self._record(self._running.pop(call), call.raw_response())
        self._advance()

    def _record(self, asked: PreflightCall, response: RawResponse) -> None:
        if not response.abandoned:
            self._queue.open[asked.run].batch.answers[asked.id] = response
            self._queue.grew(asked.run, len(response.body) + 16 * len(response.arrivals))
            self._queue.urgent.set()
