"""Keeps callers from crowding decisions out: posts of outcomes hold bounded memory while they
arrive and wait, and heavy reads take turns."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from fastapi import HTTPException, Request

from rampgate.control.intake import LARGE_POST_BYTES
from rampgate.store.priority import LONGEST_WAIT
from rampgate.web.dependencies import Admin, read_body

HELD_BYTES = 72 * 2**20
KEPT_FOR_SMALL_POSTS = 24 * 2**20
"""Of those, so that a backfill does not turn an application's live outcomes away."""
REQUEST_BYTES = 24 * 1024
"""About what a waiting request takes besides its body."""
RETRY_SECONDS = 5
DRAIN_SECONDS = 2
TURN_SECONDS = 2
"""After this a read goes ahead anyway, since the one before it may be stuck on the database."""


async def in_turn(request: Request, admin: Admin) -> AsyncIterator[None]:
    """A dependency of pages, reports, history and metrics. A read that had to queue is one of
    many, and waits for batches and looks too."""
    turn: asyncio.Lock = request.app.state.read_turn
    async with contextlib.AsyncExitStack() as held:
        if request.method == "GET":
            queued = turn.locked()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(TURN_SECONDS):
                    await held.enter_async_context(turn)
                async with asyncio.timeout(LONGEST_WAIT):
                    while queued and admin.loop.store.database.priority.wanted:
                        await asyncio.sleep(0.01)
        yield


class BodyBudget:
    def __init__(self) -> None:
        self._held = 0

    @contextlib.asynccontextmanager
    async def body(self, request: Request, limit: int) -> AsyncIterator[bytes]:
        """Bytes count as they arrive, so that a slow upload keeps no room that it does not use."""
        own = 0

        def require_room(size: int) -> None:
            room = HELD_BYTES - (KEPT_FOR_SMALL_POSTS if size > LARGE_POST_BYTES else 0)
            if self._held - own + size + REQUEST_BYTES > room:
                raise _NoRoom

        def hold(size: int) -> None:
            nonlocal own
            require_room(size)
            self._held += size + REQUEST_BYTES - own
            own = size + REQUEST_BYTES

        try:
            try:
                declared = int(request.headers.get("content-length", 0))
                require_room(declared if declared <= limit else 0)
                hold(0)
                body = await read_body(request, limit, hold)
            except _NoRoom:
                self._held -= own
                own = 0
                await _drain(request)
                raise HTTPException(
                    429,
                    "Too many outcomes are waiting to be stored. Nothing of this request was; "
                    f"send it again in {RETRY_SECONDS} s.",
                    {"retry-after": str(RETRY_SECONDS)},
                ) from None
            yield body
        finally:
            self._held -= own


class _NoRoom(Exception):
    pass


async def _drain(request: Request) -> None:
    """The server discards the rest of a body itself, unless the connection is to close. Then a
    client that is still sending would get a reset in place of the answer."""
    if "close" not in request.headers.get("connection", "").lower():
        return
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(DRAIN_SECONDS):
            while (await request.receive()).get("more_body"):
                pass
