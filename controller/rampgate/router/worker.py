"""One event loop's worth of router: its proxy, its evidence, and their upkeep."""

import asyncio
import logging
import socket
from collections.abc import Callable
from itertools import count
from time import monotonic

from rampgate.router import limits
from rampgate.router.counters import WorkerCounters, WorkerStats
from rampgate.router.dispatch import Dispatcher
from rampgate.router.http1.downstream import Downstream
from rampgate.router.outbox import BatchQueue, WorkerState
from rampgate.router.preflight import PreflightCaller
from rampgate.router.scoring_process import ScoringProcess
from rampgate.router.settings import RouterSettings
from rampgate.router.ship import Shipper
from rampgate.routing import routing_of
from rampgate.spec.status import Status

log = logging.getLogger(__name__)

_TICK = 0.05
_TICKS_TO_A_CHORE = 10
_LAST_CALL = 1.0
"""How long a stopping router keeps an idle connection, whose client may be about to use it."""
_WIND_DOWN = 3.0
"""For each of the last mirrored calls, the last scores and the last batches."""


class Worker:
    def __init__(self, settings: RouterSettings) -> None:
        self._counters = WorkerCounters()
        self._scoring = ScoringProcess()
        self._outbox = BatchQueue(self._counters, self._situation)
        self._proxy = Dispatcher(settings, self._counters, self._outbox, self._scoring)
        preflight = PreflightCaller(self._proxy, self._outbox)
        self._shipper = Shipper(settings, self._outbox, self._counters, preflight.accept)
        self._longest_idle = limits.CLIENT_IDLE
        self._was_draining = False
        self._stop = asyncio.Event()
        self._deadline = float("inf")

    def publish(self, status: Status) -> None:
        if routing := routing_of(status):
            before = self._situation()
            self._proxy.follow(routing)
            if self._situation() != before:
                self._was_draining = True
                self._outbox.urgent.set()

    def leave(self) -> None:
        """Go on serving, and send clients elsewhere for their next request."""
        self._proxy.leaving = True

    def stop(self, drain: float) -> None:
        self._deadline = min(self._deadline, monotonic() + drain)
        self._stop.set()

    def stats(self) -> WorkerStats:
        proxy = self._proxy
        return WorkerStats(
            self._counters,
            ready=bool(proxy.table and not proxy.table.stable.problem and not proxy.leaving),
            connections=len(proxy.clients),
            calls=len(proxy.flight.calls),
            backlog=self._outbox.size,
            delivered_at=self._shipper.delivered_at,
        )

    async def serve(self, listener: socket.socket) -> None:
        """Returns once it has been stopped and has drained."""
        self._outbox.seal_all()  # An empty batch goes first, to learn the controller's time.
        server = await asyncio.get_running_loop().create_server(
            lambda: Downstream(self._proxy), sock=listener, backlog=limits.ACCEPT_QUEUE
        )
        async with asyncio.TaskGroup() as tasks:
            upkeep = tasks.create_task(self._keep_up())
            shipping = tasks.create_task(self._shipper.run())
            await self._stop.wait()
            server.close()
            await self._drain()
            upkeep.cancel()
            shipping.cancel()
        await self._shipper.close(_WIND_DOWN)

    async def _drain(self) -> None:
        proxy = self._proxy
        proxy.leaving, self._longest_idle = True, _LAST_CALL
        await asyncio.sleep(_TICK)  # For connections that have only just been accepted.
        await _until(lambda: not proxy.clients or monotonic() > self._deadline)
        if proxy.clients:
            log.warning("the drain timed out", extra={"connections": len(proxy.clients)})
        for client in list(proxy.clients):
            client.reset()
        await _until(lambda: not proxy.flight.calls, _WIND_DOWN)
        for call in list(proxy.flight.calls):
            call.abandon()
        await _until(lambda: not self._scoring.jobs, _WIND_DOWN)
        await self._scoring.stop()
        for origin in proxy.table.origins.values() if proxy.table else ():
            origin.retire()

    async def _keep_up(self) -> None:
        for tick in count():
            await asyncio.sleep(_TICK)
            try:
                self._sweep(monotonic(), tick % _TICKS_TO_A_CHORE == 0 or self._stop.is_set())
            except Exception:
                log.exception("upkeep failed")  # One request's trouble must not end the others.

    def _sweep(self, now: float, chores: bool) -> None:
        proxy, table = self._proxy, self._proxy.table
        proxy.flight.sweep(now)
        self._outbox.seal_full()
        if self._was_draining and not proxy.draining():
            self._was_draining = False
            self._outbox.urgent.set()
        for origin in table.origins.values() if table else ():
            origin.sweep(now)
        if chores:
            for client in list(proxy.clients):
                client.check(now, self._longest_idle)
            if table:
                table.refresh()

    def _situation(self) -> WorkerState:
        table = self._proxy.table
        if table is None:
            return WorkerState()
        run, scoring = table.routing.run, self._scoring.problem
        problems = table.problems + ([scoring] if scoring else [])
        return WorkerState(table.revision, run.id if run else "", self._proxy.draining(), problems)


async def _until(condition: Callable[[], bool], timeout: float = float("inf")) -> None:
    deadline = monotonic() + timeout
    while not condition() and monotonic() < deadline:
        await asyncio.sleep(0.01)
