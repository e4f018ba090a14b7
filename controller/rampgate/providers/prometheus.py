"""Queries to one server. Each gives a value or no data, or raises QueryFailed."""

import asyncio
import contextlib
import json
import ssl
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import httpx

from rampgate.spec.config import PrometheusConfig

LARGEST_ANSWER = 16 << 20
MOST_SERIES = 5000
_AT_ONCE = 16


class QueryFailed(Exception):
    """The message is a clause that names the cause, and holds no credential."""


@dataclass(frozen=True, slots=True)
class Series:
    labels: Mapping[str, str]
    samples: list[tuple[float, float]]
    """Times and values, as they were scraped."""


class Prometheus:
    def __init__(self, name: str, config: PrometheusConfig) -> None:
        self.name, self.config = name, config
        self._client: httpx.AsyncClient | None = None
        self._turns = asyncio.Semaphore(_AT_ONCE)

    async def value(self, query: str, namespace: str) -> float | None:
        """The one value that the query has now, which may be NaN. None is no data."""
        kind, result = await self._query({"query": query}, namespace)
        if kind not in ("scalar", "vector"):
            what = "a range of values" if kind == "matrix" else "text"
            raise QueryFailed(f"it gave {what}, where one number is needed")
        if kind == "vector" and len(result) > 1:
            raise QueryFailed(f"it gave {len(result):,} series; make one of them with sum or max")
        with self._understood():
            samples = [result] if kind == "scalar" else [each["value"] for each in result]
            return float(samples[0][1]) if samples else None

    async def samples(
        self, selector: str, start: float, end: float, namespace: str
    ) -> list[Series]:
        """Raw samples, with nothing interpolated and none repeated."""
        query = f"{selector}[{max(round((end - start) * 1000), 1)}ms]"
        _, result = await self._query({"query": query, "time": f"{end:.3f}"}, namespace)
        if len(result) > MOST_SERIES:
            raise QueryFailed(f"{selector} matches over {MOST_SERIES:,} series; narrow it")
        with self._understood():
            return [
                Series(each["metric"], [(float(time), float(v)) for time, v in each["values"]])
                for each in result
            ]

    async def close(self) -> None:
        client, self._client = self._client, None
        if client:
            await client.aclose()

    async def _query(self, form: dict[str, str], namespace: str) -> tuple[str, list[Any]]:
        try:
            async with self._turns, asyncio.timeout(self.config.timeout):
                code, body = await self._post(form, self._headers(namespace))
        except TimeoutError:
            raise self._failure(f"gave no answer in {self.config.timeout:g} s") from None
        except httpx.HTTPError as error:
            raise self._failure(f"cannot be reached ({error or type(error).__name__})") from None
        if code not in (200, 400, 422, 503) or (code != 200 and not body.startswith(b"{")):
            raise self._failure(f"answered {code} {httpx.codes.get_reason_phrase(code)}")
        with self._understood():
            answer = json.loads(body)
            if answer["status"] != "success":
                raise self._failure(f"refused the query ({str(answer['error'])[:300]})")
            if warnings := answer.get("warnings"):  # How Thanos marks a partial answer.
                raise self._failure(f"doubts its own answer ({str(warnings[0])[:300]})")
            return answer["data"]["resultType"], list(answer["data"]["result"] or ())

    async def _post(self, form: dict[str, str], headers: dict[str, str]) -> tuple[int, bytes]:
        url, body = f"{self.config.url}/api/v1/query", bytearray()
        async with self._opened().stream("POST", url, data=form, headers=headers) as response:
            async for chunk in response.aiter_bytes():
                body += chunk
                if len(body) > LARGEST_ANSWER:
                    raise self._failure(f"sent over {LARGEST_ANSWER >> 20} MiB; narrow the query")
        return response.status_code, bytes(body)

    def _opened(self) -> httpx.AsyncClient:
        if self._client is None:
            try:
                trust = (
                    ssl.create_default_context(cafile=self.config.ca) if self.config.ca else None
                )
            except OSError as error:
                raise self._failure(f"has no usable CA in {self.config.ca} ({error})") from None
            self._client = httpx.AsyncClient(verify=trust or True, timeout=None)
        return self._client

    def _headers(self, namespace: str) -> dict[str, str]:
        config, headers = self.config, {}
        if config.tenant:
            headers[config.tenant_header] = config.tenant.replace("{{namespace}}", namespace)
        if config.token:
            token = config.token.read()
            if not (token and token.isascii() and token.isprintable()):
                raise self._failure(f"has no usable token in {config.token.chosen}")
            headers["authorization"] = f"Bearer {token}"
        return headers

    @contextlib.contextmanager
    def _understood(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, LookupError, TypeError, RecursionError):
            raise self._failure("gave an answer that is not a query's result") from None

    def _failure(self, what: str) -> QueryFailed:
        return QueryFailed(f"Prometheus {self.name} {what}")
