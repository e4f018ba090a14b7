"""Posts a worker's batches to the controller, in order, until each is acknowledged."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress

import httpx
import msgspec

from rampgate.evidence.batch import CORRECTION_HEADER, HEARTBEAT, SHIP_INTERVAL, Receipt
from rampgate.router.backends import tls_context
from rampgate.router.counters import WorkerCounters
from rampgate.router.outbox import BatchQueue, SealedBatch
from rampgate.router.settings import RouterSettings

log = logging.getLogger(__name__)

_LEAST_GAP = 0.05
_LONGEST_PAUSE = 6.0
_TIMEOUT = httpx.Timeout(30, connect=3)
_NEVER_ACCEPTED = (400, 413)


class Shipper:
    def __init__(
        self,
        settings: RouterSettings,
        outbox: BatchQueue,
        counters: WorkerCounters,
        received: Callable[[Receipt], None],
    ) -> None:
        self._settings, self._outbox = settings, outbox
        self._counters, self._received = counters, received
        self._url = f"{settings.controller.rstrip('/')}/v1/rollouts/{settings.key}/evidence"
        # A proxy that the environment names is for the internet, and must not see the token.
        self._http = httpx.AsyncClient(timeout=_TIMEOUT, trust_env=False, verify=tls_context())
        self._trouble: str | None = None
        self._pause = 0.0
        self.delivered_at = 0.0

    async def run(self) -> None:
        while True:
            await self._deliver()
            await self._await_news()
            self._outbox.seal_all()
            self._outbox.urgent.clear()

    async def close(self, patience: float) -> None:
        """Deliver what is left, ending with the batch that says that nothing is missing."""
        try:
            async with asyncio.timeout(patience):
                await self._deliver()
                self._outbox.seal_all(closing=True)
                await self._deliver()
        except TimeoutError:
            log.warning("stopping with evidence that the controller has not acknowledged")
        await self._http.aclose()

    async def _await_news(self) -> None:
        outbox, since = self._outbox, time.monotonic()
        await asyncio.sleep(min(max(self._pause, _LEAST_GAP), SHIP_INTERVAL))
        while not outbox.urgent.is_set():
            due = max(self._pause, SHIP_INTERVAL if outbox.drafts else HEARTBEAT)
            if (left := since + due - time.monotonic()) <= 0:
                return
            with suppress(TimeoutError):
                async with asyncio.timeout(min(left, SHIP_INTERVAL)):
                    await outbox.urgent.wait()

    async def _deliver(self) -> None:
        pause = _LEAST_GAP
        while self._outbox.parcels:
            trouble = await self._post(self._outbox.parcels[0])
            if trouble != self._trouble:
                level = logging.WARNING if trouble else logging.INFO
                log.log(level, trouble or "evidence reaches the controller again")
                self._trouble = trouble
            if trouble:
                self._counters.unshipped += 1
                await asyncio.sleep(pause)
                pause = min(2 * pause, 1)

    async def _post(self, parcel: SealedBatch) -> str | None:
        """Says why, if the batch must be sent again."""
        clock = self._outbox.clock
        asked = clock.steady()
        try:
            answer = await self._http.post(self._url, content=parcel.data, headers=self._headers())
            if answer.status_code in _NEVER_ACCEPTED:
                log.error("the controller refused a batch", extra={"status": answer.status_code})
                self._outbox.write_off(self._outbox.take())
                return None
            if not answer.is_success:
                return f"the controller answers evidence with {answer.status_code}; keeping it"
            receipt = msgspec.msgpack.decode(answer.content, type=Receipt)
        except (httpx.HTTPError, OSError, ValueError, msgspec.DecodeError) as error:
            return f"evidence cannot be delivered ({type(error).__name__}); keeping it"
        self._outbox.take()
        if receipt.time is not None:
            clock.compare(receipt.time, asked)
        self.delivered_at = clock()
        self._pause = min(receipt.pause, _LONGEST_PAUSE)
        self._received(receipt)
        return None

    def _headers(self) -> dict[str, str]:
        file = self._settings.token_file
        token = file.read_text().strip() if file else self._settings.token
        bearer = {"authorization": f"Bearer {token}"} if token else {}
        correction = str(self._outbox.clock.correction)
        return {"content-type": "application/msgpack", CORRECTION_HEADER: correction} | bearer
