"""Evidence on its way to the controller: batches are filled, sealed, queued within a bound, and
posted in order until each is acknowledged."""

import asyncio
import logging
import secrets
import time
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import suppress

import httpx
import msgspec

from rampgate.clock import Clock
from rampgate.evidence.batch import (
    CORRECTION_HEADER,
    HEARTBEAT,
    SHIP_INTERVAL,
    Batch,
    Receipt,
    RedactedExchange,
)
from rampgate.evidence.builder import BatchBuilder
from rampgate.router import limits
from rampgate.router.counters import WorkerCounters
from rampgate.router.endpoints import tls_context
from rampgate.router.settings import RouterSettings

log = logging.getLogger(__name__)

_LEAST_GAP = 0.05
_LONGEST_PAUSE = 6.0
_TIMEOUT = httpx.Timeout(30, connect=3)
_NEVER_ACCEPTED = (400, 413)


class WorkerState(msgspec.Struct):
    """What a batch says of the router itself."""

    revision: str = ""
    run: str = ""
    draining: int = 0
    problems: list[str] = []
    scoring_delay: float = 0.0
    in_flight: dict[int, int] = {}
    cut_off: bool = False
    unreachable: list[str] = []


class OpenBatch:
    """One run's next batch."""

    def __init__(self) -> None:
        self.batch = Batch("", 0, 0.0, "")
        self.builder: BatchBuilder | None = None
        self.bulk = 0
        """About how many bytes its samples, predictions, impressions and responses take."""
        self._captures = 0

    @property
    def rows(self) -> int:
        increments = self.builder.rows if self.builder else 0
        return increments + len(self.batch.predictions) + len(self.batch.impressions)

    def add_sample(self, sample: RedactedExchange) -> None:
        """One that a judge drew is evidence, so only the batch's size bounds those."""
        self._captures += sample.capture
        sample.capture &= self._captures <= limits.BATCH_CAPTURES
        if sample.capture or sample.judges:
            self.batch.samples.append(sample)


class SealedBatch(msgspec.Struct):
    """A batch that will not change again, with what must be known if it is never stored."""

    data: bytes
    run: str
    matched: int
    anonymous: int
    lost: int
    shed: int


class BatchQueue:
    def __init__(self, counters: WorkerCounters, worker_state: Callable[[], WorkerState]) -> None:
        self.counters = counters
        self._worker_state = worker_state
        self._boot = secrets.token_hex(8)
        self._sequence = 0
        self.clock = Clock()
        """Evidence bears its steady time, and is corrected on arrival."""
        self.open: dict[str, OpenBatch] = defaultdict(OpenBatch)
        """By run. Requests can outlast theirs, so there may be several."""
        self.sealed: deque[SealedBatch] = deque()
        self.size = 0
        self.urgent = asyncio.Event()
        """There is news that should not wait for the next regular batch."""

    def count_lost(self, run: str) -> None:
        self.open[run].batch.lost += 1
        self.counters.lost += 1

    def grew(self, run: str, size: int) -> None:
        self.open[run].bulk += size
        if self.open[run].bulk > limits.BATCH_BULK:
            self._seal(run, self._worker_state())

    def seal_full(self) -> None:
        """While the controller is away a batch stays open, until it has its fill of rows."""
        for run in [run for run, batch in self.open.items() if batch.rows >= limits.BATCH_ROWS]:
            self._seal(run, self._worker_state())

    def seal_all(self, closing: bool = False) -> None:
        """The current run's batch comes last, and is made even if it has nothing in it."""
        state = self._worker_state()
        for run in [run for run in self.open if run != state.run]:
            self._seal(run, state, must_fit=False)
        self.open[state.run].batch.closing = closing
        self._seal(state.run, state, must_fit=False)

    def _seal(self, run: str, state: WorkerState, must_fit: bool = True) -> None:
        filled = self.open.pop(run)
        batch = msgspec.structs.replace(
            filled.batch,
            boot=self._boot,
            sequence=self._sequence + 1,
            time=self.clock.steady(),
            run=run,
            revision=state.revision,
            draining=state.draining,
            problems=state.problems,
            clients=self.counters.take_clients(),
            unreachable=state.unreachable,
            counts_endings=True,
            cut_off=state.cut_off,
            in_flight=state.in_flight if run == state.run else {},
            scoring_delay=state.scoring_delay,
            cohorts=filled.builder.build() if filled.builder else [],
        )
        data = msgspec.msgpack.encode(batch)
        sealed = SealedBatch(data, run, batch.matched, batch.anonymous, batch.lost, batch.shed)
        if must_fit and self.size + len(data) > limits.SEALED_BYTES:
            self.drop(sealed, least_lost=len(batch.cohorts))
        else:
            self._sequence += 1
            self.size += len(data)
            self.sealed.append(sealed)
            self.urgent.set()

    def pop(self) -> SealedBatch:
        self.size -= len(self.sealed[0].data)
        return self.sealed.popleft()

    def drop(self, sealed: SealedBatch, least_lost: int = 0) -> None:
        """Carry a batch's counts into the next, with its requests as lost."""
        lost = max(sealed.matched - sealed.anonymous, sealed.lost + least_lost)
        batch = self.open[sealed.run].batch
        batch.matched += sealed.matched
        batch.anonymous += sealed.anonymous
        batch.shed += sealed.shed
        batch.lost += lost
        self.counters.lost += lost - sealed.lost


class Shipper:
    def __init__(
        self, settings: RouterSettings, queue: BatchQueue, on_receipt: Callable[[Receipt], None]
    ) -> None:
        self._settings = settings
        self._queue = queue
        self._on_receipt = on_receipt
        self._url = f"{settings.controller.rstrip('/')}/v1/rollouts/{settings.key}/evidence"
        # A proxy that the environment names is for the internet, and must not see the token.
        self._http = httpx.AsyncClient(timeout=_TIMEOUT, trust_env=False, verify=tls_context())
        self._problem: str | None = None
        self._pause = 0.0
        self.delivered_at = 0.0

    async def run(self) -> None:
        while True:
            await self._deliver()
            await self._await_news()
            self._queue.seal_all()
            self._queue.urgent.clear()

    async def close(self, patience: float) -> None:
        """Deliver what is left, ending with the batch that says that nothing is missing."""
        try:
            async with asyncio.timeout(patience):
                await self._deliver()
                self._queue.seal_all(closing=True)
                await self._deliver()
        except TimeoutError:
            log.warning("stopping with evidence that the controller has not acknowledged")
        await self._http.aclose()

    async def _await_news(self) -> None:
        since = time.monotonic()
        await asyncio.sleep(min(max(self._pause, _LEAST_GAP), SHIP_INTERVAL))
        while not self._queue.urgent.is_set():
            due = max(self._pause, SHIP_INTERVAL if self._queue.open else HEARTBEAT)
            left = since + due - time.monotonic()
            if left <= 0:
                return
            with suppress(TimeoutError):
                async with asyncio.timeout(min(left, SHIP_INTERVAL)):
                    await self._queue.urgent.wait()

    async def _deliver(self) -> None:
        pause = _LEAST_GAP
        while self._queue.sealed:
            problem = await self._post(self._queue.sealed[0])
            if problem != self._problem:
                level = logging.WARNING if problem else logging.INFO
                log.log(level, problem or "evidence reaches the controller again")
                self._problem = problem
            if problem:
                self._queue.counters.failed_deliveries += 1
                await asyncio.sleep(pause)
                pause = min(2 * pause, 1)

    async def _post(self, batch: SealedBatch) -> str | None:
        """Says why, if the batch must be sent again."""
        clock = self._queue.clock
        asked = clock.steady()
        try:
            response = await self._http.post(self._url, content=batch.data, headers=self._headers())
            if response.status_code in _NEVER_ACCEPTED:
                log.error("the controller refused a batch", extra={"status": response.status_code})
                self._queue.drop(self._queue.pop())
                return None
            if not response.is_success:
                return f"the controller answers evidence with {response.status_code}; keeping it"
            receipt = msgspec.msgpack.decode(response.content, type=Receipt)
        except (httpx.HTTPError, OSError, ValueError, msgspec.DecodeError) as error:
            return f"evidence cannot be delivered ({type(error).__name__}); keeping it"
        self._queue.pop()
        if receipt.time is not None:
            clock.compare(receipt.time, asked)
        self.delivered_at = clock()
        self._pause = min(receipt.pause, _LONGEST_PAUSE)
        self._on_receipt(receipt)
        return None

    def _headers(self) -> dict[str, str]:
        file = self._settings.token_file
        token = file.read_text().strip() if file else self._settings.token
        bearer = {"authorization": f"Bearer {token}"} if token else {}
        correction = str(self._queue.clock.correction)
        return {"content-type": "application/msgpack", CORRECTION_HEADER: correction} | bearer
