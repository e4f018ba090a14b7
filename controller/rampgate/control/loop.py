"""When each rollout gets a look: on a change, on new evidence, and on its own interval.

The loop also paces the routers' batches, so that evidence cannot crowd the looks out.
"""

import asyncio
import contextlib
import logging
import random
import time
from collections import OrderedDict
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta

from apscheduler.schedulers.asyncio import AsyncIOScheduler

from rampgate.control.extension import Extension, ExtensionContext
from rampgate.control.history import HistoryWriter
from rampgate.control.reconcile import Conflict, Reconciler, RolloutSource
from rampgate.errors import UserError
from rampgate.spec.resources import Key
from rampgate.spec.state import Run
from rampgate.store.database import StoreUnavailable
from rampgate.store.store import Store

log = logging.getLogger(__name__)

LEAST_SPACING = 0.1
"""The least seconds between two looks that new evidence brings on."""
EXTRA_LOOKS_PER_SECOND = 50
"""The most such looks for all rollouts together, where the evidence shows no harm."""
RETRY_SECONDS = 1.0
PRUNE_SECONDS = 60

BATCHES_PER_SECOND = 60
LONGEST_PAUSE = 6.0
"""Well inside the time after which a router counts as silent."""
HEAVY_RATE = 3000
"""Requests a second."""
HEAVY_PAUSE = 0.7
_FORGOTTEN_AFTER = 30.0


@dataclass(slots=True)
class _Worker:
    """One rollout's place in the loop. It has one look at a time."""

    task: asyncio.Task[None] = field(init=False)
    due: asyncio.Event = field(default_factory=asyncio.Event)
    timer: asyncio.Handle | None = None
    timer_at: float = 0.0
    looked_at: float = 0.0
    interval: float | None = None
    preemptible: bool = False
    """The look under way began before any rollback was waiting."""


class ControlLoop:
    def __init__(
        self,
        source: RolloutSource,
        store: Store,
        extensions: Sequence[Extension] = (),
        clock: Callable[[], float] = time.time,
    ) -> None:
        self.source = source
        self.store = store
        self.extensions = extensions
        self.clock = clock
        self._history = HistoryWriter(store)
        self._reconciler = Reconciler(source, store, self._history, extensions, clock)
        self.pacer = BatchPacer()
        self._workers: dict[Key, _Worker] = {}
        self._scheduler = AsyncIOScheduler(
            timezone=UTC, job_defaults={"coalesce": True, "misfire_grace_time": None}
        )

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        context = ExtensionContext(self.runs, self.request_look)
        self._scheduler.start()
        self._scheduler.add_job(self._prune, "interval", seconds=PRUNE_SECONDS)
        async with self.source.watching(self._changed, self._deleted):
            background = [asyncio.create_task(_run_extension(e, context)) for e in self.extensions]
            background.append(asyncio.create_task(self._learn_time()))
            for key in self.source.keys():  # noqa: SIM118
                self._changed(key)
            try:
                yield
            finally:
                self._scheduler.shutdown(wait=False)
                tasks = [*background, *(worker.task for worker in self._workers.values())]
                for task in tasks:
                    task.cancel()
                await asyncio.gather(*tasks, return_exceptions=True)
                await self._history.close()

    async def now(self) -> float:
        """For what is to be stored: never by a clock that has yet to be set."""
        if not self.store.database.knows_time:
            await asyncio.to_thread(self.store.ping)
        return self.clock()

    def runs(self) -> dict[Key, Run]:
        """The runs that this replica decides."""
        keys = self.source.keys() if self.source.leading else []
        states = {key: status.state for key in keys if (status := self.source.status(key))}
        return {key: state.run for key, state in states.items() if state and state.run}

    def request_look(self, key: Key, urgent: bool = False) -> None:
        """New evidence has come. Look sooner than the interval would, but not for every batch."""
        if (worker := self._workers.get(key)) is None:
            return
        spacing = 0.0 if urgent else len(self._workers) / EXTRA_LOOKS_PER_SECOND
        when = worker.looked_at + max(spacing, LEAST_SPACING)
        if worker.timer and worker.timer_at <= when:
            return
        if worker.timer:
            worker.timer.cancel()
        worker.timer = asyncio.get_running_loop().call_at(when, worker.due.set)
        worker.timer_at = when

    def _changed(self, key: Key) -> None:
        worker = self._workers.get(key)
        if worker is None:
            if not self.source.leading:
                self._history.keep(key)
            worker = self._workers[key] = _Worker()
            worker.task = asyncio.create_task(self._look_when_due(key, worker))
        elif worker.preemptible and self._rollback_waits(key):
            # That look may be stuck on the database, and its write would be refused anyway.
            worker.preemptible = False
            worker.task.cancel()
            worker.task = asyncio.create_task(self._look_when_due(key, worker))
        worker.due.set()

    def _rollback_waits(self, key: Key) -> bool:
        status = self.source.status(key)
        return bool(status and status.pending.rollback)

    def _deleted(self, key: Key) -> None:
        if worker := self._workers.pop(key, None):
            worker.task.cancel()
            if worker.interval:
                self._scheduler.remove_job(str(key))
        for extension in self.extensions:
            extension.forget(key)
        self._reconciler.reset(key)
        if self.source.leading:
            self._history.forget(key)

    async def _look_when_due(self, key: Key, worker: _Worker) -> None:
        while True:
            await worker.due.wait()
            worker.due.clear()
            if worker.timer:
                worker.timer.cancel()
            worker.timer = None
            worker.looked_at = asyncio.get_running_loop().time()
            worker.preemptible = not self._rollback_waits(key)
            interval = None
            if self.source.leading:
                interval = await self._look(key, worker)
            else:
                self._reconciler.reset(key)
            worker.preemptible = False
            self._schedule(key, worker, interval or RETRY_SECONDS)

    async def _look(self, key: Key, worker: _Worker) -> float | None:
        """One rollout's trouble is never another's."""
        try:
            with self.store.database.priority.urgent():
                return await self._reconciler.reconcile(key)
        except Conflict:
            self.request_look(key, urgent=True)
            return worker.interval
        except UserError as error:
            log.warning("%s", error, extra={"rollout": str(key)})
        except Exception:
            log.exception("A look failed", extra={"rollout": str(key)})
        return None

    def _schedule(self, key: Key, worker: _Worker, interval: float) -> None:
        async def tick() -> None:
            worker.due.set()

        if interval != worker.interval:
            worker.interval = interval
            # Or all the rollouts that were listed together would look together, for good.
            first = datetime.now(UTC) + timedelta(seconds=interval * random.random())
            self._scheduler.add_job(
                tick, "interval", seconds=interval, id=str(key), replace_existing=True,
                next_run_time=first,
            )  # fmt: skip

    async def _learn_time(self) -> None:
        """Early, since a replica may have to take over while the database is away."""
        while not self.store.database.knows_time:
            with contextlib.suppress(StoreUnavailable):
                await self.now()
            await asyncio.sleep(RETRY_SECONDS)

    async def _prune(self) -> None:
        if self.source.leading:
            with contextlib.suppress(StoreUnavailable):
                await asyncio.to_thread(self.store.prune, await self.now())


async def _run_extension(extension: Extension, context: ExtensionContext) -> None:
    while True:
        try:
            await extension.work(context)
            return
        except StoreUnavailable:
            pass
        except Exception:
            log.exception("%s failed, and starts again", type(extension).__name__)
        await asyncio.sleep(RETRY_SECONDS)


class BatchPacer:
    """A batch costs milliseconds however small it is, so the more routers, the rarer their batches.
    And units share the database's pages, so heavy traffic costs less in larger batches."""

    def __init__(self) -> None:
        self._heard: OrderedDict[str, float] = OrderedDict()

    def pause_for(self, boot: str, requests: int, now: float) -> float:
        """How long this router should wait before its next batch, unless it has urgent news."""
        rate = requests / max(now - self._heard.get(boot, 0.0), 0.1)
        self._heard[boot] = now
        self._heard.move_to_end(boot)
        while next(iter(self._heard.values())) < now - _FORGOTTEN_AFTER:
            self._heard.popitem(last=False)
        for_number = min(len(self._heard) / BATCHES_PER_SECOND, LONGEST_PAUSE)
        return max(for_number, HEAVY_PAUSE * min(rate / HEAVY_RATE, 1))
