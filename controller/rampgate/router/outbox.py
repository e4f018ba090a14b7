"""Evidence on its way to the controller, within a bound."""

import asyncio
import secrets
from collections import defaultdict, deque
from collections.abc import Callable

import msgspec
from msgspec import Struct

from rampgate.clock import Clock
from rampgate.router import limits
from rampgate.router.counters import WorkerCounters
from rampgate.router.draft import Draft

_BULK = 4 * 2**20


class WorkerState(Struct):
    """What a batch says of the router itself."""

    revision: str = ""
    run: str = ""
    draining: int = 0
    problems: list[str] = []


class SealedBatch(Struct):
    """A batch that will not change again, with what must be known if it is never stored."""

    data: bytes
    run: str
    matched: int
    anonymous: int
    lost: int
    shed: int


class BatchQueue:
    def __init__(self, counters: WorkerCounters, situation: Callable[[], WorkerState]) -> None:
        self._counters, self._situation = counters, situation
        self._boot, self._sequence = secrets.token_hex(8), 0
        self.clock = Clock()
        """Evidence bears its steady time, and is corrected on arrival."""
        self.drafts: dict[str, Draft] = defaultdict(Draft)
        """By run. Requests can outlast theirs, so there may be several."""
        self.parcels: deque[SealedBatch] = deque()
        self.size = 0
        self.urgent = asyncio.Event()
        """There is news that should not wait for the next regular batch."""

    def lose(self, run: str) -> None:
        self.drafts[run].batch.lost += 1
        self._counters.lost += 1

    def grew(self, run: str, size: int) -> None:
        self.drafts[run].bulk += size
        if self.drafts[run].bulk > _BULK:
            self._seal(run, self._situation())

    def seal_full(self) -> None:
        """While the controller is away a draft goes on folding, until it has a batch's rows."""
        for run in [run for run, draft in self.drafts.items() if draft.rows >= limits.BATCH_ROWS]:
            self._seal(run, self._situation())

    def seal_all(self, closing: bool = False) -> None:
        """The current run's batch comes last, and is made even if it has nothing in it."""
        situation = self._situation()
        for run in [run for run in self.drafts if run != situation.run]:
            self._seal(run, situation, must=True)
        self._seal(situation.run, situation, must=True, closing=closing)

    def _seal(self, run: str, now: WorkerState, must: bool = False, closing: bool = False) -> None:
        batch = (self.drafts.pop(run, None) or Draft()).completed()
        batch.boot, batch.sequence, batch.time = self._boot, self._sequence + 1, self.clock.steady()
        batch.run, batch.revision, batch.closing = run, now.revision, closing
        batch.draining, batch.problems = now.draining, now.problems
        data = msgspec.msgpack.encode(batch)
        parcel = SealedBatch(data, run, batch.matched, batch.anonymous, batch.lost, batch.shed)
        if must or self.size + len(data) <= limits.OUTBOX_BYTES:
            self._sequence += 1
            self.size += len(data)
            self.parcels.append(parcel)
            self.urgent.set()
        else:
            self.write_off(parcel, at_least=len(batch.cohorts))

    def take(self) -> SealedBatch:
        self.size -= len(self.parcels[0].data)
        return self.parcels.popleft()

    def write_off(self, parcel: SealedBatch, at_least: int = 0) -> None:
        """Carry the counts of a batch that is dropped into the next, with its requests as lost."""
        lost = max(parcel.matched - parcel.anonymous, parcel.lost + at_least)
        batch = self.drafts[parcel.run].batch
        batch.matched += parcel.matched
        batch.anonymous += parcel.anonymous
        batch.shed += parcel.shed
        batch.lost += lost
        self._counters.lost += lost - parcel.lost
