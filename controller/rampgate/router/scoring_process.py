"""Has answers scored in a process of its own, so that no live request waits for that."""

import asyncio
import logging
import sys
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import msgspec

from rampgate.metrics.exchange import Exchange, Scores
from rampgate.router import limits
from rampgate.router.ipc import frame, read_frame

log = logging.getLogger(__name__)

PLAN, SCENE = b"p", b"s"
"""A frame's first byte. A plan holds for the scenes that follow it."""

Scored = Callable[[Scores | None, int], None]
"""Takes the scores, or None if the exchange hung or killed the scorer, and their size in bytes."""

_decode = msgspec.msgpack.Decoder(Scores).decode


class _Job(NamedTuple):
    plan: bytes
    frame: bytes
    scored: Scored


class ScoringProcess:
    def __init__(self) -> None:
        self.jobs: deque[_Job] = deque()
        """The first is the one being scored."""
        self.problem: str | None = None
        self._size = 0
        self._task: asyncio.Task[None] | None = None
        self._pipe: asyncio.StreamWriter | None = None
        self._plan = b""

    def start(self) -> None:
        self._task = self._task or asyncio.create_task(self._keep_running())

    async def stop(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])

    def submit(self, plan: bytes, scene: Exchange, scored: Scored) -> bool:
        """False if there is no room for it."""
        if len(self.jobs) >= limits.SCORING_JOBS or self._size > limits.SCORING_BYTES:
            return False
        job = _Job(plan, frame(SCENE + msgspec.msgpack.encode(scene)), scored)
        self.jobs.append(job)
        self._size += len(job.frame)
        self.start()
        self._write(job)
        return True

    def _write(self, job: _Job) -> None:
        if self._pipe and not self._pipe.is_closing():
            if job.plan is not self._plan:
                self._plan = job.plan
                self._pipe.write(frame(PLAN + job.plan))
            self._pipe.write(job.frame)

    async def _keep_running(self) -> None:
        while True:
            try:
                await self._one_life()
            except OSError as error:
                self.problem = f"the process that scores answers does not start: {error}"
                log.error(self.problem)
                await asyncio.sleep(1)

    async def _one_life(self) -> None:
        pipe = asyncio.subprocess.PIPE
        command = ("-P", "-m", "rampgate.router.scoring_main", str(limits.SCORING_TIMEOUT))
        process = await asyncio.create_subprocess_exec(
            sys.executable, *command, stdin=pipe, stdout=pipe
        )
        assert process.stdout
        try:
            if await read_frame(process.stdout) is None:
                raise OSError("see the router's log")
            self._pipe, self._plan, self.problem = process.stdin, b"", None
            for job in self.jobs:
                self._write(job)
            while (data := await read_frame(process.stdout)) is not None:
                self._finish(_decoded(data), len(data))
            log.warning("the scorer hung or died; the answer that it had counts as unreadable")
            if self.jobs:
                self._finish(None, 0)
        finally:
            self._pipe = None
            if process.returncode is None:
                process.kill()
            await process.wait()

    def _finish(self, scores: Scores | None, size: int) -> None:
        job = self.jobs.popleft()
        self._size -= len(job.frame)
        job.scored(scores, size)


def _decoded(data: bytes) -> Scores | None:
    try:
        return _decode(data)
    except (msgspec.DecodeError, RecursionError):
        return None
