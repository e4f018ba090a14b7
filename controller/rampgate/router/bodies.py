"""Work on bodies, done so that no request's size delays another.

A small body is worked on at once. A larger one goes to a helper process, since JSON libraries hold
the GIL. A thread feeds each helper, and `pickle` moves large bytes between a pipe and their object
without a copy, so the event loop never waits. Run as a module, this is a helper.
"""

import asyncio
import logging
import os
import pickle
import resource
import signal
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from msgspec.structs import replace

from rampgate.responses.json_documents import plain_steps
from rampgate.responses.request_facts import NOT_READ, RequestFacts, read_facts
from rampgate.responses.rewrite import Rewritten, may_store, rewrite_if_possible, rewrites
from rampgate.router import limits
from rampgate.router.backends import BackendTarget
from rampgate.router.exchange import BODY_HEADERS, HttpError, Request, header, without_headers

_MODULE = "rampgate.router.bodies"
log = logging.getLogger(_MODULE)

_Result = TypeVar("_Result")
Pending = asyncio.Future[Any] | None
"""Work that is not done yet. To cancel it is to hear no more of it."""

_VALUE_COST = 64
"""A JSON value takes about as long as this many bytes of text."""
_QUERY_COST = 16
"""How many times longer a body takes if a JSONPath must search it."""


class _Helper:
    """One process, started when it is first needed. It ends with its input."""

    def __init__(self, niceness: int = 0) -> None:
        self._niceness = niceness
        self._thread = ThreadPoolExecutor(1)
        self._process: subprocess.Popen[bytes] | None = None

    def submit(
        self, work: Callable[[], _Result], then: Callable[[_Result | HttpError], None]
    ) -> Pending:
        def finished(future: asyncio.Future[_Result | HttpError]) -> None:
            if not future.cancelled():
                then(future.result())

        future = asyncio.get_running_loop().run_in_executor(self._thread, self._ask, work)
        future.add_done_callback(finished)
        return future

    def _ask(self, work: Callable[[], _Result]) -> _Result | HttpError:
        try:
            process = self._running()
            assert process.stdin and process.stdout
            pickle.dump((work, limits.BODY_MEMORY), process.stdin)
            process.stdin.flush()
            succeeded, result = pickle.load(process.stdout)
        except (OSError, EOFError, pickle.PickleError) as error:
            log.warning("the process that reads bodies failed", extra={"error": repr(error)})
            self._end()
            return HttpError(503, "the router could not read the body; try again")
        return result if succeeded else HttpError(413, "the body holds too many JSON values")

    def _running(self) -> subprocess.Popen[bytes]:
        if self._process is None or self._process.poll() is not None:
            self._end()
            command = (sys.executable, "-P", "-m", _MODULE, str(self._niceness))
            self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        return self._process

    def _end(self) -> None:
        if self._process:
            with suppress(OSError), self._process:
                self._process.kill()
        self._process = None


# Apart, so that a live body waits neither for a far larger one nor for a shadow's.
_MEDIUM, _LARGE, _SHADOW = _Helper(), _Helper(), _Helper(niceness=5)


def cost_of(body: bytes, encoding: str) -> int:
    """Of parsing it, in bytes of text. A compressed body may inflate to any size."""
    if encoding:
        return limits.INLINE_BODY + 1 + 16 * len(body)
    if len(body) > limits.INLINE_BODY:
        return len(body)
    return max(len(body), _VALUE_COST * body.count(b","))


def work_on(
    cost: int,
    work: Callable[[], _Result],
    then: Callable[[_Result | HttpError], None],
    for_shadow: bool = False,
) -> Pending:
    """`then` gets the result, at once if the work is cheap. `work` must be fit to pickle."""
    if cost <= limits.INLINE_BODY:
        then(work())
        return None
    live_helper = _MEDIUM if cost <= limits.MEDIUM_BODY else _LARGE
    return (_SHADOW if for_shadow else live_helper).submit(work, then)


def read_request(
    request: Request,
    then: Callable[[RequestFacts], None],
    unit_path: str | None = None,
    for_shadow: bool = False,
) -> Pending:
    """A body that was too large to keep, or to parse, is not read."""
    if request.upload:
        then(NOT_READ)
        return None
    encoding = header(request.headers, "content-encoding")
    cost = cost_of(request.body, encoding)
    if unit_path and plain_steps(unit_path) is None:
        cost *= _QUERY_COST
    work = partial(read_facts, request.method, request.target, request.body, encoding, unit_path)

    def with_facts(facts: RequestFacts | HttpError) -> None:
        then(NOT_READ if isinstance(facts, HttpError) else facts)

    return work_on(cost, work, with_facts, for_shadow)


def rewrite_request(
    request: Request, target: BackendTarget, then: Callable[[Request | HttpError, bool], None]
) -> Pending:
    """`then` gets the request with this backend's body, and whether usage must be hidden in the
    response. A body that is no JSON object is left for the backend to refuse."""
    backend, shadow = target.backend, target.is_shadow
    if shadow and not (rewrites(backend) or may_store(request.target)):
        then(request, False)
        return None

    def with_body(new: Rewritten | HttpError | None) -> None:
        if not isinstance(new, Rewritten):
            then(new or request, False)
            return
        headers = without_headers(request.headers, BODY_HEADERS)
        if new.hide_usage:
            headers = without_headers(headers, frozenset([b"accept-encoding"]))
            headers += b"\r\nAccept-Encoding: identity"
        then(replace(request, headers=headers, body=new.body, length=len(new.body)), new.hide_usage)

    encoding = header(request.headers, "content-encoding")
    protocol = target.context.protocol
    work = partial(
        rewrite_if_possible, request.body, backend, protocol, request.target, encoding, shadow
    )
    return work_on(cost_of(request.body, encoding), work, with_body, shadow)


def _do(work: Callable[[], object], memory: int) -> tuple[bool, object]:
    most = resource.getrlimit(resource.RLIMIT_DATA)[1]
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_DATA, (memory, most))
    # Unhandled, this signal ends the process even inside a C extension.
    signal.setitimer(signal.ITIMER_PROF, limits.BODY_TIMEOUT)
    try:
        return True, work()
    except MemoryError:
        return False, None
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (most, most))


def main(niceness: int) -> None:
    os.nice(niceness)
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, signal.SIG_IGN)  # Requests may need it until the worker has drained.
    while True:
        pickle.dump(_do(*pickle.load(sys.stdin.buffer)), sys.stdout.buffer)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
        main(int(sys.argv[1]))
