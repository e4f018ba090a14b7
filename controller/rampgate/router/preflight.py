"""Makes the calls that the controller asks for, since it calls no tenant's backend itself."""

from collections import deque
from collections.abc import Callable

from rampgate.evidence.batch import AttemptResult, PreflightCall, Receipt
from rampgate.metrics.exchange import Scores
from rampgate.router.calls import BackendCall, ConnectionPool
from rampgate.router.dispatch import Dispatcher
from rampgate.router.ended_exchange import headers_seen
from rampgate.router.exchange import HttpError, Request
from rampgate.router.ship import BatchQueue
from rampgate.scoring.cases import attempt_exchange, unanswered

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
        # A controller of release 0.1.0 sends no case, and wants responses as they came.
        for asked in (call for call in receipt.calls if call.case):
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
            self._record(asked, unanswered(str(error)))
            return
        request.id = next(self._dispatcher.request_ids)
        in_flight = self._dispatcher.in_flight
        call = BackendCall(in_flight, self._pool, target, request, (self,), keeps_body=True)
        self._running[call] = asked
        call.start()

    def waiting(self, now: float) -> None:
        """A call is still in flight."""

    def ended(self, call: BackendCall) -> None:
        asked = self._running.pop(call)
        if not call.abandoned:
            self._check(asked, call)
        self._advance()

    def _check(self, asked: PreflightCall, call: BackendCall) -> None:
        """In the scoring process, so that only the redacted result leaves the router."""
        raw, headers = call.raw_response(), headers_seen((call,))
        exchange = attempt_exchange(asked.path, asked.body, raw, headers)
        exchange.case = asked.case

        def on_scored(scores: Scores | None, size: int) -> None:
            result = scores and scores.attempt
            self._record(asked, result or unanswered("its response cannot be checked"), size)

        recorder = self._dispatcher.recorder
        if not (recorder and recorder.run_id == asked.run and recorder.score(exchange, on_scored)):
            self._seen.pop((asked.run, asked.id), None)  # It is asked for again.

    def _record(self, asked: PreflightCall, result: AttemptResult, size: int = 0) -> None:
        self._queue.open[asked.run].batch.attempts[asked.id] = result
        self._queue.grew(asked.run, size)
        self._queue.urgent.set()
