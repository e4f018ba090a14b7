"""One event loop's worth of router: its connections, its dispatcher, its evidence and their upkeep.

Run as a module, this is a worker process. It inherits the listening sockets, and a channel to its
supervisor. It chooses the HTTP version that clients and backends speak.
"""

import asyncio
import gc
import logging
import math
import pickle
import resource
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import count
from time import monotonic

import uvloop
from msgspec.structs import replace

from rampgate import logs
from rampgate.evidence.batch import Receipt
from rampgate.listeners import ACCEPT_QUEUE
from rampgate.router.backends import BackendTarget
from rampgate.router.clients import Frontend
from rampgate.router.counters import WorkerCounters, WorkerStats
from rampgate.router.dispatch import Dispatcher
from rampgate.router.http1.downstream import Downstream
from rampgate.router.http1.parse import json_post
from rampgate.router.http1.pool import UpstreamPool
from rampgate.router.ipc import WorkerCommand, frame, read_frame
from rampgate.router.preflight import PreflightCaller
from rampgate.router.reachability import PreviousVersionProbe
from rampgate.router.scoring_process import ScoringProcess
from rampgate.router.settings import RouterSettings
from rampgate.router.ship import BatchQueue, Shipper, WorkerState
from rampgate.router.tcp_relay import RelayedConnection, TcpRelay
from rampgate.routing import rollback_in_force, routing_of
from rampgate.spec.status import Commands, Rollback, Status

log = logging.getLogger("rampgate.router.worker")

_TICK = 0.05
_TICKS_BETWEEN_CHECKS = 10
_IDLE_WHILE_STOPPING = 1.0
"""How long a stopping router keeps an idle connection, whose client may be about to use it."""
_WIND_DOWN = 3.0
"""For each of the last mirrored calls and the last batches."""
_LAST_SCORES = 10.0
"""The scorer has a low priority, and on a busy node may take seconds only to start."""
_ORPHAN_DRAIN = 5.0
_STATS_INTERVAL = 0.25


class Worker:
    def __init__(self, settings: RouterSettings) -> None:
        self._counters = WorkerCounters()
        self._scoring = ScoringProcess()
        self._queue = BatchQueue(self._counters, self._state)
        self._dispatcher = Dispatcher(settings, self._queue, self._scoring)
        descriptors = self._dispatcher.in_flight.descriptors
        self._frontend = Frontend(self._dispatcher.dispatch, self._counters, descriptors)
        self._relayed_ports = settings.relay
        self._relay = TcpRelay(settings.key.namespace, descriptors, self._counters)
        if settings.relay_http2_and_tls:
            self._frontend.relay_instead = self._relay.take_over
        self._pool = UpstreamPool()
        descriptors.pools.append(self._pool)
        self._preflight = PreflightCaller(self._dispatcher, self._queue, self._pool, json_post)
        self._shipper = Shipper(settings, self._queue, self._take_receipt)
        self._status = Status()
        self._rolled_back = ""
        """The id of a run that the controller says was rolled back."""
        self.cut_off = False
        self._probe = PreviousVersionProbe(self._pool, self._previous, self._queue.urgent.set)
        self._was_draining = False
        self._stop = asyncio.Event()
        self._deadline = math.inf

    def publish(self, status: Status) -> None:
        self._status = status
        run = status.state and status.state.measured_run
        if run and run.id == self._rolled_back and not rollback_in_force(status):
            status = status.replace(commands=Commands(rollback=Rollback()))
        if routing := routing_of(status):
            before = replace(self._state(), scoring_delay=0)
            self._dispatcher.follow(routing)
            self._relay.follow(routing)
            if replace(self._state(), scoring_delay=0) != before:
                self._was_draining = True
                self._queue.urgent.set()

    def leave(self) -> None:
        """Go on serving, and send clients elsewhere for their next request."""
        self._frontend.leaving = True

    def stop(self, drain: float) -> None:
        self._deadline = min(self._deadline, monotonic() + drain)
        self._stop.set()

    def stats(self) -> WorkerStats:
        table, recorder = self._dispatcher.table, self._dispatcher.recorder
        self._counters.dropped_log_lines = logs.dropped_lines()
        return WorkerStats(
            self._counters,
            ready=bool(table and not table.stable.problem and not self._frontend.leaving),
            connections=len(self._frontend.connections),
            calls=len(self._dispatcher.in_flight.calls),
            backlog=self._queue.size,
            delivered_at=self._shipper.delivered_at,
            tripped=bool(recorder and recorder.diversion.tripped),
            scoring_delay=self._scoring.delay,
        )

    async def serve(self, *listeners: socket.socket) -> None:
        """Returns once it has been stopped and has drained."""
        self._queue.seal_all()  # An empty batch goes first, to learn the controller's time.
        servers = [await self._accept(listener) for listener in listeners]
        async with asyncio.TaskGroup() as tasks:
            upkeep = tasks.create_task(self._keep_sweeping())
            shipping = tasks.create_task(self._shipper.run())
            probing = tasks.create_task(self._probe.run())
            await self._stop.wait()
            probing.cancel()
            for server in servers:
                server.close()
            await self._drain()
            upkeep.cancel()
            shipping.cancel()
        await self._shipper.close(_WIND_DOWN)

    async def _accept(self, listener: socket.socket) -> asyncio.Server:
        port = listener.getsockname()[1]
        connection: Callable[[], asyncio.Protocol] = partial(Downstream, self._frontend, self._pool)
        if port in self._relayed_ports:
            connection = partial(RelayedConnection, self._relay, port)
        loop = asyncio.get_running_loop()
        return await loop.create_server(connection, sock=listener, backlog=ACCEPT_QUEUE)

    def _take_receipt(self, receipt: Receipt) -> None:
        self._preflight.accept(receipt)
        if receipt.rolled_back not in ("", self._rolled_back):
            self._rolled_back = receipt.rolled_back
            self.publish(self._status)

    async def _drain(self) -> None:
        connections = self._frontend.connections
        calls = self._dispatcher.in_flight.calls
        self.leave()
        self._frontend.longest_idle = _IDLE_WHILE_STOPPING
        await asyncio.sleep(_TICK)  # For connections that have only just been accepted.
        self._relay.ask_all_to_leave()
        await _until(lambda: not connections or monotonic() > self._deadline)
        if connections:
            log.warning("the drain timed out", extra={"connections": len(connections)})
        for call in calls:
            call.excused = True
        for connection in [*connections, *self._frontend.descriptors.turned_away]:
            connection.reset()
        await _until(lambda: not calls, _WIND_DOWN)
        for call in list(calls):
            call.abandon()
        await _until(lambda: not self._scoring.jobs, _LAST_SCORES)
        await self._scoring.stop()
        for origin in self._pool.idle:
            origin.retired = True
        self._pool.sweep(monotonic())

    async def _keep_sweeping(self) -> None:
        for tick in count():
            await asyncio.sleep(_TICK)
            try:
                self._sweep(monotonic(), tick % _TICKS_BETWEEN_CHECKS == 0 or self._stop.is_set())
            except Exception:
                log.exception("upkeep failed")  # One request's trouble must not end the others.

    def _sweep(self, now: float, thorough: bool) -> None:
        self._dispatcher.in_flight.sweep(now)
        self._queue.seal_full()
        if self._was_draining and not self._dispatcher.draining():
            self._was_draining = False
            self._queue.urgent.set()
        self._pool.sweep(now)
        if thorough:
            descriptors = self._frontend.descriptors
            for connection in [*descriptors.clients, *descriptors.turned_away]:
                connection.check(now)
            if self._dispatcher.table:
                self._dispatcher.table.refresh()

    def _state(self) -> WorkerState:
        table = self._dispatcher.table
        if table is None:
            return WorkerState()
        run = table.routing.run
        problems = [problem for problem in (*table.problems, self._scoring.problem) if problem]
        if recorder := self._dispatcher.recorder:
            problems += recorder.problems
        if self.cut_off:
            problems.append("it cannot reach the API server, and serves by its last routing")
        draining = self._dispatcher.draining()
        run_id = run.id if run else ""
        delay = self._scoring.delay
        unfinished = self._dispatcher.unfinished()
        unreachable = self._probe.unreachable
        return WorkerState(
            table.revision, run_id, draining, problems, delay, unfinished, self.cut_off, unreachable
        )

    def _previous(self) -> BackendTarget | None:
        table = self._dispatcher.table
        return table.stable.previous if table else None


async def _until(condition: Callable[[], bool], timeout: float = math.inf) -> None:
    deadline = monotonic() + timeout
    while not condition() and monotonic() < deadline:
        await asyncio.sleep(0.01)


async def _work(channel: socket.socket, *listeners: socket.socket) -> None:
    reader, writer = await asyncio.open_connection(sock=channel)
    greeting = await read_frame(reader)
    if not greeting:
        return
    settings, status = pickle.loads(greeting)
    worker = Worker(settings)
    if status:
        worker.publish(status)
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, worker.stop, settings.drain)
    # What start-up made is never garbage, and requests make few cycles.
    gc.freeze()
    gc.set_threshold(20_000)
    async with asyncio.TaskGroup() as tasks:
        obeying = tasks.create_task(_obey(reader, writer, worker, settings.drain))
        sending = tasks.create_task(_keep_sending_stats(writer, worker))
        await worker.serve(*listeners)
        obeying.cancel()
        sending.cancel()


async def _obey(
    reader: asyncio.StreamReader, writer: asyncio.StreamWriter, worker: Worker, drain: float
) -> None:
    while message := await read_frame(reader):
        match pickle.loads(message):
            case Status() as status:
                worker.publish(status)
                _send_stats(writer, worker)
            case WorkerCommand.LEAVE:
                worker.leave()
            case WorkerCommand.STOP:
                worker.stop(drain)
            case WorkerCommand.CUT_OFF | WorkerCommand.IN_TOUCH as news:
                worker.cut_off = news is WorkerCommand.CUT_OFF
    # The supervisor was killed. Its successor needs the port, and nobody could tell this worker
    # of a rollback.
    worker.stop(min(drain, _ORPHAN_DRAIN))


async def _keep_sending_stats(writer: asyncio.StreamWriter, worker: Worker) -> None:
    while True:
        _send_stats(writer, worker)
        await asyncio.sleep(_STATS_INTERVAL)


def _send_stats(writer: asyncio.StreamWriter, worker: Worker) -> None:
    if not (writer.is_closing() or writer.transport.get_write_buffer_size()):
        writer.write(frame(pickle.dumps(worker.stats())))


def main(channel: int, *listeners: int) -> None:
    logs.configure()
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most if most > 0 else 10_240, most))
    sockets = [socket.socket(fileno=each) for each in (channel, *listeners)]
    for inherited in sockets:
        inherited.set_inheritable(False)
    uvloop.run(_work(*sockets))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
