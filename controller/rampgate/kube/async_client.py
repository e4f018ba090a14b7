"""The asyncio client, for the controller and the routers."""

import asyncio
import json
import math
import time
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import Self

import aiohttp
import aiohttp_socks

from rampgate.errors import Unreachable, UserError
from rampgate.kube.calls import MOST_RETRIES, ApiCall, Object, failure
from rampgate.kube.client import Credentials, Identity

_LONGEST_EVENT = 4 << 20
"""Bytes in a line of a watch. etcd takes no object over 1.5 MiB."""
_FAILURES = (
    aiohttp.ClientError,
    aiohttp_socks.ProxyError,
    aiohttp_socks.ProxyConnectionError,
    aiohttp_socks.ProxyTimeoutError,
    EOFError,
    OSError,
    ValueError,
)


class AsyncKubeClient:
    """Every method raises ApiRefused or Unreachable. Its callers try again by themselves, so it
    does only when the API server asks for that, and the call's time allows."""

    def __init__(self, credentials: Credentials) -> None:
        self.credentials = credentials
        self._session: aiohttp.ClientSession | None = None
        self._renewer = ThreadPoolExecutor(1)  # The shared one may be full of database work.

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self._renewer.shutdown(wait=False, cancel_futures=True)
        if self._session:
            await self._session.close()

    async def send(self, call: ApiCall, timeout: float = 10) -> Object:
        deadline = time.monotonic() + timeout
        retries = 0
        while True:
            async with self._response(call, deadline - time.monotonic()) as response:
                data = await response.read()
                pause = _asked_pause(response)
                if retries == MOST_RETRIES or time.monotonic() + pause + 1 > deadline:
                    return call.answer(response.status, data)
            await asyncio.sleep(pause)
            retries += 1

    async def stream(self, call: ApiCall, timeout: float) -> AsyncIterator[Object]:
        """A watch's events. The timeout covers all of it, since a dead link sends no sign."""
        async with self._response(call, timeout) as response:
            if response.status != 200:
                raise failure(response.status, await response.read())
            async for line in response.content:
                yield json.loads(line)

    @asynccontextmanager
    async def _response(
        self, call: ApiCall, timeout: float
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        try:
            identity = self.credentials.current or await self._renewed(timeout)
            async with self._opened().request(
                call.method,
                self.credentials.server + call.path,
                headers=[*identity.headers, ("Content-Type", call.content_type)],
                data=call.content,
                ssl=identity.tls,
                allow_redirects=False,
                timeout=aiohttp.ClientTimeout(max(timeout, 0.001)),
            ) as response:
                if response.status == 401:
                    self.credentials.note_refusal()
                yield response
        except aiohttp.ClientHttpProxyError as error:  # Its text holds the proxy's password.
            raise self.credentials.unreachable(f"it answered {error.status}") from None
        except _FAILURES as error:
            raise self.credentials.unreachable(error) from None

    async def _renewed(self, timeout: float) -> Identity:
        loop = asyncio.get_running_loop()
        try:
            renewal = loop.run_in_executor(self._renewer, self.credentials.identity)
            return await asyncio.wait_for(renewal, timeout)
        except UserError as error:  # A server outlasts a plugin's bad moment.
            raise Unreachable(str(error)) from None

    def _opened(self) -> aiohttp.ClientSession:
        if self._session is None:
            proxy = self.credentials.proxy
            connector = None
            if proxy and proxy.scheme.startswith("socks5"):
                url = proxy._replace(scheme="socks5").geturl()
                connector = aiohttp_socks.ProxyConnector.from_url(url, rdns=True)
            self._session = aiohttp.ClientSession(
                connector=connector,
                proxy=proxy.geturl() if proxy and not connector else None,
                read_bufsize=_LONGEST_EVENT // 2,
            )
        return self._session


def _asked_pause(response: aiohttp.ClientResponse) -> float:
    seconds = response.headers.get("Retry-After", "")
    may_pass = response.status == 429 or response.status >= 500
    return float(seconds) if may_pass and seconds.isdecimal() else math.inf
