"""Evidence on its way in. Every replica takes it, whether or not it leads."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from weakref import WeakValueDictionary

from rampgate.attribution.outcomes import Outcome, OutcomeCounts
from rampgate.control.loop import ControlLoop
from rampgate.control.reconcile import in_urgent_thread
from rampgate.evidence.batch import Batch, Receipt
from rampgate.spec.resources import Key
from rampgate.spec.state import CONTROL, State

LARGE_POST_BYTES = 256 * 1024
"""Some thousands of outcomes, which take a tenth of a second."""


async def receive_batch(
    loop: ControlLoop, key: Key, state: State, batch: Batch, correction: float
) -> Receipt:
    run = state.measured_run
    now = await loop.now()
    with loop.store.database.priority.urgent():
        await in_urgent_thread(loop.store.evidence.ingest, key, run, batch, now, correction)
    receipt = Receipt(pause=loop.pacer.pause_for(batch.boot, batch.matched, now))
    if run and run.id == batch.run:
        for extension in () if run.is_bake else loop.extensions:
            receipt.calls += await extension.receive(key, run, batch, now)
        if batch.cohorts or batch.answers or batch.attempts:
            loop.request_look(key, urgent=_shows_harm(batch))
    elif batch.run:
        rolled_back = await in_urgent_thread(loop.store.runs.was_rolled_back, key, batch.run)
        receipt.rolled_back = batch.run if rolled_back else ""
    if _shows_outage(batch, state):
        loop.request_look(key)
    receipt.time = loop.clock()
    return receipt


def _shows_harm(batch: Batch) -> bool:
    events = (event for part in batch.cohorts for event in (*part.bad_events, *part.abandoned))
    return any(event.arm > CONTROL for event in events)


def _shows_outage(batch: Batch, state: State) -> bool:
    is_news = any(identity not in (state.unavailable or ()) for identity in batch.unreachable)
    return is_news or any(counts.shows_trouble for counts in batch.clients.values())


class OutcomeQueue:
    """Posts wait here as bytes, which are smaller than their outcomes, and hold no thread. Large
    ones go one at a time, so a small one waits for at most one of them, and of its own rollout."""

    def __init__(self, loop: ControlLoop) -> None:
        self._loop = loop
        self._large = asyncio.Semaphore(1)
        self._small = asyncio.Semaphore(3)
        self._threads = ThreadPoolExecutor(4, "outcomes")
        self._rollouts: WeakValueDictionary[Key, asyncio.Lock] = WeakValueDictionary()

    @contextlib.asynccontextmanager
    async def turn(self, key: Key, size: int) -> AsyncIterator[None]:
        rollout = self._rollouts.setdefault(key, asyncio.Lock())
        first, second = (
            (self._large, rollout) if size > LARGE_POST_BYTES else (rollout, self._small)
        )
        async with first, second:
            yield

    async def add(
        self, key: Key, state: State, parse: Callable[[], Sequence[Outcome]], now: float
    ) -> OutcomeCounts:
        """Within a `turn`. `now` is the time that is given to those which came with none."""

        def store() -> OutcomeCounts:
            return self._loop.store.outcomes.add(key, state.key, state.run, parse(), now)

        added = await asyncio.get_running_loop().run_in_executor(self._threads, store)
        if state.run and added.stored:
            self._loop.request_look(key)
        return added
