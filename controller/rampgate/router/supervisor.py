"""A router as its supervising process sees it: its ports, the workers that serve them, and the
cache of the last routing, with which it can start while nothing else is up."""

import asyncio
import logging
import os
import pickle
import socket
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ValidationError

from rampgate import logs
from rampgate.errors import UserError
from rampgate.listeners import listen
from rampgate.router.counters import WorkerStats
from rampgate.router.ipc import WorkerCommand, frame, module_command, read_frame
from rampgate.router.monitoring import serve_metrics
from rampgate.router.settings import RouterSettings
from rampgate.spec.resources import Key
from rampgate.spec.router_status import read_router_status
from rampgate.spec.status import Status

log = logging.getLogger(__name__)

_LONGEST_SILENCE = 60.0
"""A worker sends stats several times a second. One that is silent for this long is hung."""
_SHIPPING_GRACE = 15.0
"""What a worker may take, after its drain, to hand in its evidence."""
_EXIT_GRACE = 2.0
"""For a worker that has closed its channel to write its last log lines."""
_ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(2**20), "MALLOC_TRIM_THRESHOLD_": str(2**24)}
"""Left to itself glibc comes to keep large bodies in its heap, where growing one copies it."""


class Supervisor:
    """Serves while the context is open. Leaving it drains the workers."""

    address: tuple[str, int]
    metrics_address: tuple[str, int] | None = None

    def __init__(self, settings: RouterSettings) -> None:
        self._settings = settings
        self._status: Status | None = None
        self._channels: set[asyncio.StreamWriter] = set()
        self._stats: dict[int, WorkerStats] = {}
        """By worker."""
        self._of_ended_workers = WorkerStats()
        self._workers: list[asyncio.Task[None]] = []
        self._saving: asyncio.Task[None] | None = None
        self._started = asyncio.Event()
        self._leaving = self._stopping = False
        self._resources = ExitStack()

    @property
    def ready(self) -> bool:
        return not self._leaving and any(stats.ready for stats in self._stats.values())

    def publish(self, status: Status) -> None:
        """Route by this status from now on. One that is published before the context is entered
        takes the cached one's place."""
        status = Status(
            phase=status.phase, run=status.run, commands=status.commands, state=status.state
        )
        if status.state is None or status == self._status:
            return
        self._status = status
        self._broadcast(status)
        if self._settings.cache and (self._saving is None or self._saving.done()):
            self._saving = asyncio.create_task(self._save(self._settings.cache))

    def report_watch(self, cut_off: bool) -> None:
        """Whether the statuses that it is given may be out of date."""
        self._broadcast(WorkerCommand.CUT_OFF if cut_off else WorkerCommand.IN_TOUCH)

    async def __aenter__(self) -> Self:
        settings = self._settings
        if settings.cache and self._status is None:
            self._status = load_cached_status(settings.cache, settings.key)
        try:
            host, port = settings.listen
            self._listeners = [
                self._resources.enter_context(listen((host, each)))
                for each in (port, *settings.also_listen, *settings.relay)
            ]
            self.address = self._listeners[0].getsockname()[:2]
            if settings.metrics:
                listener = self._resources.enter_context(listen(settings.metrics))
                self.metrics_address = listener.getsockname()[:2]
                server = await serve_metrics(listener, settings.key, self._total)
                self._resources.callback(server.close)
            for number in range(settings.workers):
                self._workers.append(asyncio.create_task(self._keep_running(number)))
            await self._await_workers()
        except BaseException:
            await self._end()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        try:
            self._leaving = True
            self._broadcast(WorkerCommand.LEAVE)
            await asyncio.sleep(self._settings.linger)
            self._stopping = True
            for listener in self._listeners:
                listener.close()
            self._broadcast(WorkerCommand.STOP)
            await asyncio.wait(self._workers, timeout=self._settings.drain + _SHIPPING_GRACE)
        finally:
            await self._end()

    async def _await_workers(self) -> None:
        started = asyncio.create_task(self._started.wait())
        await asyncio.wait([started, *self._workers], return_when=asyncio.FIRST_COMPLETED)
        started.cancel()
        if not self._started.is_set():
            raise UserError("a router worker ended as it started; the log above says why")

    async def _end(self) -> None:
        for worker in self._workers:
            worker.cancel()
        await asyncio.gather(*self._workers, return_exceptions=True)
        if self._saving:
            await self._saving
        self._resources.close()

    def _broadcast(self, message: Status | WorkerCommand) -> None:
        data = frame(pickle.dumps(message))
        for channel in self._channels:
            if not channel.is_closing():
                channel.write(data)

    async def _save(self, path: Path) -> None:
        saved = None
        while self._status and saved is not self._status:
            saved = self._status
            await asyncio.to_thread(save_cached_status, path, self._settings.key, saved)

    async def _keep_running(self, number: int) -> None:
        """Connections wait in the listening socket's queue while a worker is replaced."""
        while not self._stopping:
            try:
                ending = f"exit code {await self._run_worker(number)}"
            except OSError as error:
                ending = str(error)
            if self._stopping:
                return
            log.error("a router worker ended", extra={"ending": ending})
            if not self._started.is_set():
                return
            await asyncio.sleep(0.2)

    async def _run_worker(self, number: int) -> int:
        ours, theirs = socket.socketpair()
        reader, channel = await asyncio.open_connection(sock=ours)
        channel.write(frame(pickle.dumps((self._settings, self._status))))
        self._channels.add(channel)
        try:
            with theirs:
                inherited = [each.fileno() for each in (theirs, *self._listeners)]
                process = await asyncio.create_subprocess_exec(
                    *module_command("rampgate.router.worker", *inherited),
                    stdin=asyncio.subprocess.DEVNULL,
                    pass_fds=inherited,
                    env=_ALLOCATOR | dict(os.environ),
                )
            try:
                await self._read_stats(number, reader)
                self._stats.get(number, WorkerStats()).ready = False
                with suppress(TimeoutError):
                    await asyncio.wait_for(process.wait(), _EXIT_GRACE)
            finally:
                with suppress(ProcessLookupError):
                    process.kill()
                await process.wait()
            return process.returncode or 0
        finally:
            self._channels.discard(channel)
            channel.close()
            self._of_ended_workers.counters.add(self._stats.pop(number, WorkerStats()).counters)

    async def _read_stats(self, number: int, reader: asyncio.StreamReader) -> None:
        with suppress(TimeoutError):
            while message := await asyncio.wait_for(read_frame(reader), _LONGEST_SILENCE):
                self._stats[number] = pickle.loads(message)
                if len(self._stats) == self._settings.workers:
                    self._started.set()

    def _total(self) -> WorkerStats:
        total = WorkerStats(ready=self.ready)
        total.counters.dropped_log_lines = logs.dropped_lines()
        for stats in (self._of_ended_workers, *self._stats.values()):
            total.add(stats)
        return total


class _CachedStatus(BaseModel, defer_build=True):
    rollout: str
    status: dict[str, Any]


def load_cached_status(path: Path, key: Key) -> Status | None:
    try:
        cached = _CachedStatus.model_validate_json(path.read_bytes())
    except FileNotFoundError:
        return None
    except (OSError, ValidationError) as error:
        log.warning("the cached routing is unreadable", extra={"error": type(error).__name__})
        return None
    status = read_router_status(cached.status)
    return status if status.state and cached.rollout == str(key) else None


def save_cached_status(path: Path, key: Key, status: Status) -> None:
    """The file is whole or absent, and only its owner may read it: it holds the hashes' keys."""
    text = _CachedStatus(rollout=str(key), status=status.dump()).model_dump_json()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            temporary = Path(folder, path.name)
            temporary.touch(0o600)
            with temporary.open("w", encoding="utf-8") as file:
                file.write(text)
                file.flush()
                os.fsync(file.fileno())
            temporary.replace(path)
    except OSError as error:
        log.warning("the routing cannot be cached", extra={"error": str(error)})
        try:
            path.unlink(missing_ok=True)  # An old one might revive a candidate after a restart.
        except OSError:
            log.error("an outdated routing stays in the cache", extra={"path": str(path)})
