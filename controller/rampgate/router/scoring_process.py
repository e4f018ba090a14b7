"""Has exchanges scored in a process of its own, so that no live request waits for that.

Run as a module, this is that process: exchanges on standard input, and scores on standard output.
"""

import asyncio
import logging
import math
import os
import pickle
import signal
import sys
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from time import monotonic
from typing import NamedTuple

import msgspec

from rampgate import logs
from rampgate.metrics.exchange import Exchange, Scores
from rampgate.responses.usual import UsualAnswersByPath
from rampgate.router import limits
from rampgate.router.ipc import frame, frame_head, module_command, read_frame, read_frame_from
from rampgate.router.trip import BUDGET
from rampgate.scoring.scorer import Scorer

_MODULE = "rampgate.router.scoring_process"
log = logging.getLogger(_MODULE)

_PLAN, _EXCHANGE = b"p", b"s"
"""A frame's first byte. A plan holds for the exchanges that follow it."""

_HALVINGS = 10
"""How often the sample can be halved."""
_LONGEST_COST = 0.25
"""One exchange that takes longer says nothing of the next."""
_THINNEST = 4
"""The sample is not thinned below about this part of what the scorer can take. Otherwise one
answer could outweigh all the others."""

_WRITTEN_AHEAD = 0.02
_MOST_WRITTEN = 256
"""The seconds of work, and the exchanges, that the scorer is given ahead. The rest wait here, where
one that a trip needs can pass them."""

OnScored = Callable[[Scores | None, int], None]
"""Takes the scores, or None if the exchange hung or killed the scorer, and their size in bytes."""


class _Job(NamedTuple):
    plan: bytes
    exchange: bytes
    on_scored: OnScored
    submitted: float
    is_extra: bool
    """It is outside the sample, and is read for a trip or a capture."""


class ScoringProcess:
    def __init__(self) -> None:
        self._written: deque[_Job] = deque()
        """The first is the one being scored."""
        self._urgent: deque[_Job] = deque()
        self._queued: deque[_Job] = deque()
        self.jobs = 0
        """How many those three hold."""
        self.problem: str | None = None
        self._size = 0
        self._task: asyncio.Task[None] | None = None
        self._pipe: asyncio.StreamWriter | None = None
        self._plan = b""
        self._cost = 0.0
        """The seconds that scoring one exchange has been taking."""
        self._last_cost = 0.0
        self._free_since = 0.0
        self._rate = 0.0
        """Exchanges a second, in the sample or not."""
        self._rate_at = 0.0
        self._left_out = b""
        """The id of the latest request that the sample left out."""
        self._extras = 0
        self._extra_cost = _LONGEST_COST
        """Kept apart, since a dead candidate's errors are cheap, and its trip needs them all."""

    @property
    def delay(self) -> float:
        """For how long the oldest exchange has been waiting."""
        firsts = [jobs[0].submitted for jobs in (self._written, self._urgent, self._queued) if jobs]
        return monotonic() - min(firsts) if firsts else 0.0

    def weight_of(self, request_id: bytes) -> int:
        """How many requests this one stands for in the sample, or 0 if it is not in it. That
        depends on the id and the backlog, and on nothing that a backend did."""
        now = monotonic()
        self._rate = self._rate * math.exp(self._rate_at - now) + 1
        self._rate_at = now
        # The average is slow to learn of costly exchanges, and two in a row are warning enough.
        cost = max(self._cost, min(self._last_cost, self._time_on_first(now)))
        for_delay = _halvings((self.jobs - self._extras) * cost / limits.SCORING_DELAY)
        enough = int(_THINNEST * self._rate * cost).bit_length()
        fill = max(self.jobs / limits.SCORING_JOBS, self._size / limits.SCORING_BYTES)
        weight = 1 << max(min(for_delay, enough), _halvings(fill))
        if hash(request_id) % weight:
            self._left_out = request_id
            return 0
        return weight

    def _time_on_first(self, now: float) -> float:
        if not self._written:
            return self.delay
        return now - max(self._written[0].submitted, self._free_since)

    def start(self) -> None:
        self._task = self._task or asyncio.create_task(self._keep_running())

    async def stop(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])

    def submit(
        self, plan: bytes, exchange: Exchange, on_scored: OnScored, urgent: bool = False
    ) -> bool:
        """False if there is no room for it. An urgent one goes before those that are queued."""
        if self.jobs >= limits.SCORING_JOBS or self._size > limits.SCORING_BYTES:
            return False
        is_extra = exchange.request.encode() == self._left_out
        passes = urgent and len(self._urgent) < BUDGET
        if is_extra and not passes and self._extras * self._extra_cost >= limits.SCORING_DELAY / 4:
            return False
        self._extras += is_extra
        job = _Job(plan, msgspec.msgpack.encode(exchange), on_scored, monotonic(), is_extra)
        (self._urgent if passes else self._queued).append(job)
        self.jobs += 1
        self._size += len(job.exchange)
        self.start()
        self._feed()
        return True

    def _feed(self) -> None:
        cost = max(self._cost, self._last_cost, _WRITTEN_AHEAD / _MOST_WRITTEN)
        ahead = max(_WRITTEN_AHEAD / cost, 2)
        while self._pipe and not self._pipe.is_closing() and len(self._written) < ahead:
            jobs = self._urgent or self._queued
            if not jobs:
                return
            job = jobs.popleft()
            self._written.append(job)
            if job.plan is not self._plan:
                self._plan = job.plan
                self._pipe.write(frame(_PLAN + job.plan))
            self._pipe.writelines((frame_head(1 + len(job.exchange)) + _EXCHANGE, job.exchange))

    async def _keep_running(self) -> None:
        while True:
            try:
                await self._run_process()
            except OSError as error:
                self.problem = f"the process that scores answers does not start: {error}"
                log.error(self.problem)
                await asyncio.sleep(1)

    async def _run_process(self) -> None:
        pipe = asyncio.subprocess.PIPE
        command = module_command(_MODULE, limits.SCORING_TIMEOUT)
        process = await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe)
        assert process.stdout
        try:
            if await read_frame(process.stdout) is None:
                raise OSError("see the router's log")
            self._pipe = process.stdin
            self._plan = b""
            self.problem = None
            self._free_since = monotonic()
            self._feed()
            while (data := await read_frame(process.stdout)) is not None:
                self._finish(_decoded(data), len(data))
                self._feed()
            log.warning("the scorer hung or died; the answer that it had counts as unreadable")
            if self._written:
                self._finish(None, 0)
        finally:
            self._pipe = None
            self._queued.extendleft(reversed(self._written))
            self._written.clear()
            if process.returncode is None:
                process.kill()
            await process.wait()

    def _finish(self, scores: Scores | None, size: int) -> None:
        now = monotonic()
        cost = min(self._time_on_first(now), _LONGEST_COST)
        job = self._written.popleft()
        self.jobs -= 1
        self._size -= len(job.exchange)
        if job.is_extra:
            self._extras -= 1
            self._extra_cost += (cost - self._extra_cost) / 4
        else:
            # The average remembers 64 exchanges, or half a second of costly ones.
            self._cost += (cost - self._cost) * max(1 / 64, 2 * min(cost, self._last_cost))
            self._last_cost = cost
        self._free_since = now
        job.on_scored(scores, size)


def _halvings(fill: float) -> int:
    """None until a limit is a quarter used, and all of them once it is reached."""
    return min(max(int(fill * (_HALVINGS + 2)) - 2, 0), _HALVINGS)


def _decoded(data: bytes) -> Scores | None:
    try:
        return msgspec.msgpack.decode(data, type=Scores)
    except (msgspec.DecodeError, RecursionError):
        return None


_usual = UsualAnswersByPath()
"""It outlasts a run, since a bake sees none of stable's answers."""


@lru_cache(4)
def _scorer(plan: bytes) -> Scorer:
    return Scorer(pickle.loads(plan), _usual)


def _score(plan: bytes, exchange: memoryview) -> bytes:
    try:
        scores = _scorer(plan).score(msgspec.msgpack.decode(exchange, type=Exchange))
        return msgspec.msgpack.encode(scores)
    except Exception as error:
        # The error's own text might quote a user's.
        log.error("an answer could not be scored", extra={"error": type(error).__name__})
        return b""


def _reply(data: bytes) -> None:
    sys.stdout.buffer.write(frame(data))
    sys.stdout.buffer.flush()


def main(timeout: float) -> None:
    logs.configure()
    os.nice(5)
    # It ends with its input, once the worker has drained.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    plan = b""
    _reply(b"")
    while message := read_frame_from(sys.stdin.buffer):
        if message.startswith(_PLAN):
            plan = message[1:]
            continue
        # The watchdog. Unhandled, this signal ends the process even inside a C extension, and it
        # counts CPU time, so a busy machine does not set it off.
        signal.setitimer(signal.ITIMER_PROF, timeout)
        _reply(_score(plan, memoryview(message)[1:]))


if __name__ == "__main__":
    with suppress(BrokenPipeError):
        main(float(sys.argv[1]))
