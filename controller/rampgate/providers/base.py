"""What a provider must give the poller, and the bounded HTTP call that each makes."""

import asyncio
import ssl
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

import httpx

from rampgate.egress import proxy_for
from rampgate.providers.counts import StoredCounts
from rampgate.spec.config import KeySource, ProviderConfig

LARGEST_REPLY = 16 << 20
_AT_ONCE = 16

AnyConfig = TypeVar("AnyConfig", bound=ProviderConfig)
AnyCounts = TypeVar("AnyCounts", bound=StoredCounts)


class QueryFailed(Exception):
    """The message is a clause that names the cause, and holds no credential."""


@dataclass(frozen=True, slots=True)
class CounterQueries:
    """A metric's queries for one rollout, each list by arm."""

    namespace: str
    events: list[str]
    totals: list[str]


class MetricsProvider(ABC, Generic[AnyConfig, AnyCounts]):
    """One server or account, shared by all rollouts. A read that fails raises QueryFailed."""

    counts_type: type[AnyCounts]
    shortest_interval: ClassVar[float] = 0.25
    """The least seconds between two polls of one metric."""

    def __init__(self, name: str, config: AnyConfig, clock: Callable[[], float]) -> None:
        self.name = name
        self.config = config
        self.title = f"{type(self).__name__} {name}"
        self._clock = clock
        self._client: httpx.AsyncClient | None = None
        self._slots = asyncio.Semaphore(_AT_ONCE)

    @abstractmethod
    async def value(self, query: str, namespace: str, since: float) -> float | None:
        """The query's present value, which may be NaN. None is no data, and so is a value that
        dates from before `since`."""

    @abstractmethod
    async def count(self, queries: CounterQueries, counts: AnyCounts, until: float) -> None:
        """Add the next window to `counts`, and set its `problem`. Move its `read` towards `until`,
        in steps if that is far. An event counts once, however often it is read."""

    async def wait_for_turn(self) -> None:
        """Comes before each poll, so that a provider can keep within a rate limit."""

    async def close(self) -> None:
        client, self._client = self._client, None
        if client:
            await client.aclose()

    async def _send(self, method: str, url: str, **request: Any) -> tuple[httpx.Response, bytes]:
        body = bytearray()
        try:
            async with (
                self._slots,
                asyncio.timeout(self.config.timeout),
                self._opened(url).stream(method, url, **request) as response,
            ):
                async for chunk in response.aiter_bytes():
                    body += chunk
                    if len(body) > LARGEST_REPLY:
                        size = f"{LARGEST_REPLY >> 20} MiB"
                        raise self._failure(f"sent over {size}; narrow the query")
        except TimeoutError:
            raise self._failure(f"gave no answer in {self.config.timeout:g} s") from None
        except httpx.HTTPError as error:
            raise self._failure(f"cannot be reached ({error or type(error).__name__})") from None
        return response, bytes(body)

    def _opened(self, url: str) -> httpx.AsyncClient:
        if self._client is None:
            ca = self.config.ca
            try:
                trust = ssl.create_default_context(cafile=ca) if ca else True
            except OSError as error:
                raise self._failure(f"has no usable CA in {ca} ({error})") from None
            try:
                transport = httpx.AsyncHTTPTransport(verify=trust, proxy=proxy_for(url))
            except (ValueError, httpx.InvalidURL):
                raise self._failure("cannot be reached (its proxy has no usable address)") from None
            self._client = httpx.AsyncClient(transport=transport, timeout=None)
        return self._client

    def _credential(self, source: KeySource, what: str) -> str:
        """httpx would quote a header that it cannot send, so such a one never reaches it."""
        text = source.read()
        if not (text and text.isascii() and text.isprintable()):
            raise self._failure(f"has no usable {what} in {source.chosen}")
        return text

    def _refused(self, code: int, advice: str = "") -> QueryFailed:
        return self._failure(f"answered {code} {httpx.codes.get_reason_phrase(code)}{advice}")

    def _failure(self, what: str) -> QueryFailed:
        return QueryFailed(f"{self.title} {what}")
