"""The scoring process: scenes on standard input, and their scores on standard output."""

import logging
import os
import pickle
import signal
import sys
from contextlib import suppress
from functools import lru_cache

import msgspec

from rampgate import logs
from rampgate.metrics.exchange import Exchange
from rampgate.router.ipc import frame, read_frame_from
from rampgate.router.scoring_process import PLAN
from rampgate.scoring.scorer import Scorer

log = logging.getLogger("rampgate.router.scoring")


@lru_cache(4)
def _scorer(plan: bytes) -> Scorer:
    return Scorer(pickle.loads(plan))


def _score(plan: bytes, scene: memoryview) -> bytes:
    try:
        scores = _scorer(plan).score(msgspec.msgpack.decode(scene, type=Exchange))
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
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, signal.SIG_IGN)  # It ends with its input, once the worker has drained.
    plan = b""
    _reply(b"")
    while message := read_frame_from(sys.stdin.buffer):
        if message.startswith(PLAN):
            plan = message[1:]
            continue
        # The watchdog. Unhandled, this signal ends the process even inside a C extension, and it
        # counts CPU time, so a busy machine does not set it off.
        signal.setitimer(signal.ITIMER_PROF, timeout)
        _reply(_score(plan, memoryview(message)[1:]))


if __name__ == "__main__":
    with suppress(BrokenPipeError):
        main(float(sys.argv[1]))
