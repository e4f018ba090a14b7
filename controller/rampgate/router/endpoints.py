"""A host and a port: the addresses that the name resolves to, and connecting to one of them."""

import asyncio
import random
import socket
import ssl
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from time import monotonic
from typing import TypeVar

from rampgate.router import limits

Connection = TypeVar("Connection", bound=asyncio.Protocol)


@cache
def tls_context() -> ssl.SSLContext:
    """Trusts the system's authorities, or those in SSL_CERT_FILE."""
    return ssl.create_default_context()


class Endpoint:
    def __init__(self, host: str, port: int) -> None:
        self.host = host
        self.port = port
        self._addresses: list[str] = []
        self._resolved_at = 0.0
        self._lookup: asyncio.Future[None] | None = None

    async def connect(
        self, factory: Callable[[], Connection], context: ssl.SSLContext | None, timeout: float
    ) -> Connection:
        deadline = monotonic() + timeout
        async with asyncio.timeout(timeout):
            addresses = await self._resolve()
        attempt = partial(self._open, factory, context)
        for tried, address in enumerate(addresses[:-1]):
            with suppress(OSError):
                return await attempt(address, (deadline - monotonic()) / (len(addresses) - tried))
        return await attempt(addresses[-1], deadline - monotonic())

    async def _open(
        self,
        factory: Callable[[], Connection],
        context: ssl.SSLContext | None,
        address: str,
        timeout: float,
    ) -> Connection:
        name = self.host if context else None
        try:
            async with asyncio.timeout(timeout):
                _, connection = await asyncio.get_running_loop().create_connection(
                    factory, address, self.port, ssl=context, server_hostname=name
                )
        except OSError:
            self._resolved_at = 0.0
            raise
        return connection

    async def _resolve(self) -> list[str]:
        """Each name has one lookup at a time, on a thread of its own, so one that hangs holds up
        neither another nor an exit. Known addresses serve meanwhile, unless one has just failed."""
        if self._lookup is None and monotonic() - self._resolved_at > limits.DNS_AGE:
            loop = asyncio.get_running_loop()
            threading.Thread(target=self._look_up, args=(loop,), daemon=True).start()
            self._lookup = loop.create_future()
        if self._lookup and not self._resolved_at:
            await asyncio.wait([self._lookup], timeout=1 if self._addresses else None)
        if not self._addresses:
            raise OSError("its name does not resolve")
        return random.sample(self._addresses, len(self._addresses))

    def _look_up(self, loop: asyncio.AbstractEventLoop) -> None:
        try:
            found = socket.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError):
            found = []
        with suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(self._looked_up, {str(address[0]) for *_, address in found})

    def _looked_up(self, addresses: set[str]) -> None:
        if addresses:  # Otherwise the last ones outlive an outage of DNS.
            self._addresses = list(addresses)
            self._resolved_at = monotonic()
        assert self._lookup
        self._lookup.set_result(None)
        self._lookup = None
