"""How a backend is connected to: its name's addresses, an egress proxy, and TLS."""

import asyncio
import os
import random
import re
import socket
import ssl
import tempfile
import threading
from base64 import b64encode
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from time import monotonic
from typing import TypeVar
from urllib.parse import unquote_to_bytes, urlsplit

from rampgate.egress import DEFAULT_PORTS, proxy_for
from rampgate.router import limits
from rampgate.router.sources import note_credential, read_value
from rampgate.spec.backend import Tls

_Connection = TypeVar("_Connection", bound=asyncio.Protocol)

_STATUS = re.compile(rb"HTTP/1\.[01] (\d\d\d)")


class Origin:
    """A backend's scheme, host and port, with the certificates by which it is called."""

    def __init__(self, url: str, tls: Tls | None = None, secrets: Path | None = None) -> None:
        self.tls = urlsplit(url).scheme == "https"
        self.retired = False
        """No routing leads here any more, so connections close as their calls end."""
        self.proxy: EgressProxy | None = None
        self.problem: str | None = None
        """Why it cannot be connected to, whatever the backend does."""
        self._endpoint = _Endpoint(url)
        self._certificates = _Certificates(tls, secrets) if tls else None
        self._proxy_problem = None
        if proxy := proxy_for(url):
            try:
                self.proxy = EgressProxy(proxy)
            except ValueError:  # Its text may quote the password.
                variable = "HTTPS_PROXY" if self.tls else "HTTP_PROXY"
                self._proxy_problem = f"egress proxy, {variable}, is not like http://proxy:3128"

    def refresh(self) -> None:
        unreadable = self._certificates.refresh() if self._certificates else None
        self.problem = self._proxy_problem or unreadable

    async def connect(self, factory: Callable[[], _Connection], timeout: float) -> _Connection:
        """Raises OSError, or its subclass TimeoutError."""
        if self.problem:
            raise OSError("the router cannot read its settings")
        if self.proxy and not self.tls:
            return await self.proxy.connect(factory, timeout)
        if not self.tls:
            return await self._endpoint.connect(factory, None, timeout)
        context = self._certificates.context if self._certificates else tls_context()
        assert context
        if self.proxy:
            return await self.proxy.tunnel(factory, self._endpoint, context, timeout)
        return await self._endpoint.connect(factory, context, timeout)


@cache
def tls_context() -> ssl.SSLContext:
    """Trusts the system's authorities, or those in SSL_CERT_FILE."""
    return ssl.create_default_context()


def backend_context(tls: Tls | None, secrets: Path | None) -> ssl.SSLContext:
    """For calling a backend once, with no rotation. Raises LookupError."""
    if tls is None:
        return tls_context()
    certificates = _Certificates(tls, secrets)
    problem = certificates.refresh()
    if certificates.context is None:
        raise LookupError(problem)
    return certificates.context


class _Certificates:
    """A backend's `tls`. The last that could be used stays in use, as through a rotation that
    replaces the certificate before its key."""

    def __init__(self, tls: Tls, secrets: Path | None) -> None:
        self.context: ssl.SSLContext | None = None
        self._sources = tls.ca, tls.cert, tls.key
        self._secrets = secrets
        self._loaded: list[bytes] = []
        self._problem: str | None = None

    def refresh(self) -> str | None:
        """Says why, if there is no context."""
        try:
            texts = [read_value(each, self._secrets) if each else b"" for each in self._sources]
            if texts != self._loaded:
                self._loaded = texts
                self.context = _context_of(*texts)
        except LookupError as error:
            self._problem = f"tls cannot be read: {error}"
        except OSError as error:
            self._loaded = []
            self._problem = f"tls cannot be loaded: {error.strerror}"
        return None if self.context else self._problem


def _context_of(authorities: bytes, certificate: bytes, key: bytes) -> ssl.SSLContext:
    """Raises LookupError for text that is no use, and OSError for trouble that may pass."""
    try:
        # A bundle's comments may name an authority in any script, and `cadata` takes only ASCII.
        text = authorities.decode("ascii", "ignore")
        context = ssl.create_default_context(cadata=(text or "-") if authorities else None)
    except ssl.SSLError:
        raise LookupError("ca holds no certificate in PEM form") from None
    if not certificate:
        return context
    # OpenSSL reads these only from a path. The file has no name, so no crash leaves it behind.
    with tempfile.TemporaryFile() as file:
        os.pwrite(file.fileno(), certificate + b"\n" + key + b"\n", 0)
        try:
            context.load_cert_chain(f"/dev/fd/{file.fileno()}", password=b"")
        except ssl.SSLError:
            raise LookupError("cert and key are not a pair in PEM form, unencrypted") from None
    return context


class _Endpoint:
    """A host and a port, and the addresses that the host's name resolves to."""

    def __init__(self, url: str) -> None:
        parts = urlsplit(url)
        self.host = parts.hostname or ""
        self.port = parts.port or DEFAULT_PORTS[parts.scheme]
        self._addresses: list[str] = []
        self._resolved_at = 0.0
        self._lookup: asyncio.Future[None] | None = None

    async def connect(
        self, factory: Callable[[], _Connection], context: ssl.SSLContext | None, timeout: float
    ) -> _Connection:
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
        factory: Callable[[], _Connection],
        context: ssl.SSLContext | None,
        address: str,
        timeout: float,
    ) -> _Connection:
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


class EgressProxy:
    """An HTTP proxy. It is sent a plain backend's requests, and tunnels to one with TLS."""

    def __init__(self, url: str) -> None:
        """Raises ValueError."""
        parts = urlsplit(url)
        if parts.scheme not in DEFAULT_PORTS or not parts.hostname:
            raise ValueError("not the address of an HTTP proxy")
        self._endpoint = _Endpoint(url)
        self._context = tls_context() if parts.scheme == "https" else None
        self.headers = b""
        """Its credentials."""
        if parts.username is not None:
            pair = unquote_to_bytes(f"{parts.username}:{parts.password or ''}")
            self.headers = b"\r\nProxy-Authorization: Basic " + b64encode(pair)
            note_credential(b64encode(pair))
            note_credential(pair.partition(b":")[2])

    async def connect(self, factory: Callable[[], _Connection], timeout: float) -> _Connection:
        return await self._endpoint.connect(factory, self._context, timeout)

    async def tunnel(
        self,
        factory: Callable[[], _Connection],
        backend: _Endpoint,
        context: ssl.SSLContext,
        timeout: float,
    ) -> _Connection:
        host = f"[{backend.host}]" if ":" in backend.host else backend.host
        place = f"{host}:{backend.port}".encode()
        request = b"CONNECT %b HTTP/1.1\r\nHost: %b%b\r\n\r\n" % (place, place, self.headers)
        deadline = monotonic() + timeout
        opener = await self.connect(_TunnelOpener, timeout)
        try:
            async with asyncio.timeout(deadline - monotonic()):
                await opener.ask(request)
                secured = await asyncio.get_running_loop().start_tls(
                    opener.transport, opener, context, server_hostname=backend.host
                )
            if secured is None or opener.transport.is_closing():
                raise OSError("the tunnel closed at once")
        except BaseException:
            opener.transport.abort()
            raise
        connection = factory()
        secured.set_protocol(connection)
        connection.connection_made(secured)
        return connection


class _TunnelOpener(asyncio.Protocol):
    """Reads a proxy's answer to CONNECT."""

    transport: asyncio.Transport

    def __init__(self) -> None:
        self._head = b""
        self._answered = asyncio.Event()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = transport  # type: ignore[assignment]

    async def ask(self, request: bytes) -> None:
        if not self.transport.is_closing():
            self.transport.write(request)
        await self._answered.wait()
        status = _STATUS.match(self._head)
        if status and not status[1].startswith(b"2"):
            raise OSError(f"the proxy answered {int(status[1])}")
        if not status or self.transport.is_closing():
            raise OSError("the proxy opened no tunnel")

    def data_received(self, data: bytes) -> None:
        self._head += data
        if len(self._head) > limits.HEAD:
            self.transport.abort()
        elif b"\r\n\r\n" in self._head:
            self._answered.set()

    def connection_lost(self, error: Exception | None) -> None:
        self._answered.set()
