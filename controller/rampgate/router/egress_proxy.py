"""Connecting to a backend through an egress proxy, by HTTP or by SOCKS 5 (RFCs 1928 and 1929)."""

import asyncio
import re
import ssl
from base64 import b64encode
from collections.abc import Callable
from ipaddress import ip_address
from time import monotonic
from typing import cast
from urllib.parse import unquote_to_bytes, urlsplit

from rampgate.egress import DEFAULT_PORTS
from rampgate.router import limits
from rampgate.router.endpoints import Connection, Endpoint, tls_context
from rampgate.router.sources import note_credential

_PORTS = DEFAULT_PORTS | {"socks5": 1080, "socks5h": 1080}
_STATUS = re.compile(rb"HTTP/1\.[01] (\d\d\d)")
_NO_AUTHENTICATION, _PASSWORD = 0, 2
_IPV4, _NAME, _IPV6 = 1, 3, 4


class EgressProxy:
    """The proxy resolves the backend's name, which may not resolve where the router runs."""

    def __init__(self, url: str) -> None:
        """Raises ValueError."""
        parts = urlsplit(url)
        if parts.scheme not in _PORTS or not parts.hostname:
            raise ValueError("not the address of a proxy")
        self._endpoint = Endpoint(parts.hostname, parts.port or _PORTS[parts.scheme])
        self._context = tls_context() if parts.scheme == "https" else None
        self._user = unquote_to_bytes(parts.username or "")
        self._password = unquote_to_bytes(parts.password or "")
        self.speaks_http = parts.scheme in DEFAULT_PORTS
        """It takes a plain backend's requests itself, with their whole URL and its `headers`."""
        self.headers = b""
        if parts.username is not None:
            token = b64encode(self._user + b":" + self._password)
            self.headers = b"\r\nProxy-Authorization: Basic " + token
            note_credential(token)
            note_credential(self._password)

    async def connect(
        self,
        factory: Callable[[], Connection],
        backend: Endpoint,
        context: ssl.SSLContext | None,
        timeout: float,
    ) -> Connection:
        """`context` is for TLS with the backend."""
        if self.speaks_http and context is None:
            return await self._endpoint.connect(factory, self._context, timeout)
        deadline = monotonic() + timeout
        opening = await self._endpoint.connect(_Opening, self._context, timeout)
        try:
            async with asyncio.timeout(deadline - monotonic()):
                transport = await self._open_tunnel(opening, backend, context)
        except BaseException:
            opening.transport.abort()
            raise
        connection = factory()
        transport.set_protocol(connection)
        connection.connection_made(transport)
        return connection

    async def _open_tunnel(
        self, opening: "_Opening", backend: Endpoint, context: ssl.SSLContext | None
    ) -> asyncio.Transport:
        ask = self._ask_by_http if self.speaks_http else self._ask_by_socks
        await ask(opening, backend)
        transport = None if opening.transport.is_closing() else opening.transport
        if transport and context:
            transport = await asyncio.get_running_loop().start_tls(
                transport, opening, context, server_hostname=backend.host
            )
        if transport is None or opening.transport.is_closing():
            raise OSError("the tunnel closed at once")
        return transport

    async def _ask_by_http(self, opening: "_Opening", backend: Endpoint) -> None:
        host = f"[{backend.host}]" if ":" in backend.host else backend.host
        place = f"{host}:{backend.port}".encode()
        opening.write(b"CONNECT %b HTTP/1.1\r\nHost: %b%b\r\n\r\n" % (place, place, self.headers))
        status = _STATUS.match(await opening.read_head())
        if status is None:
            raise OSError("the proxy's answer is not HTTP")
        if not status[1].startswith(b"2"):
            raise OSError(f"the proxy answered {int(status[1])}")

    async def _ask_by_socks(self, opening: "_Opening", backend: Endpoint) -> None:
        methods = [_NO_AUTHENTICATION, _PASSWORD] if self._user else [_NO_AUTHENTICATION]
        opening.write(b"\x05" + _counted(bytes(methods)))
        version, method = await opening.read(2)
        if version != 5 or method not in methods:
            raise OSError("the proxy asks for credentials, or does not speak SOCKS 5")
        if method == _PASSWORD:
            opening.write(b"\x01" + _counted(self._user) + _counted(self._password))
            if (await opening.read(2))[1]:
                raise OSError("the proxy refuses its credentials")
        opening.write(b"\x05\x01\x00" + _socks_address(backend.host) + backend.port.to_bytes(2))
        _, error, _, kind = await opening.read(4)
        if error:
            raise OSError(f"the proxy answered with SOCKS error {error}")
        size = {_IPV4: 4, _IPV6: 16}.get(kind) or (await opening.read(1))[0]
        await opening.read(size + 2)  # Its own address and port.


def _socks_address(host: str) -> bytes:
    try:
        address = ip_address(host)
    except ValueError:
        return bytes([_NAME]) + _counted(host.encode())
    return bytes([_IPV4 if address.version == 4 else _IPV6]) + address.packed


def _counted(data: bytes) -> bytes:
    if len(data) > 255:
        raise OSError("SOCKS takes at most 255 bytes for a name or a password")
    return bytes([len(data)]) + data


class _Opening(asyncio.Protocol):
    """A connection to the proxy, until it has become a tunnel."""

    transport: asyncio.Transport

    def __init__(self) -> None:
        self._reader = asyncio.StreamReader(limits.HEAD)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._reader.feed_data(data)

    def connection_lost(self, error: Exception | None) -> None:
        self._reader.feed_eof()

    def write(self, data: bytes) -> None:
        if not self.transport.is_closing():
            self.transport.write(data)

    async def read(self, size: int) -> bytes:
        try:
            return await self._reader.readexactly(size)
        except EOFError:
            raise OSError("the proxy closed the connection") from None

    async def read_head(self) -> bytes:
        try:
            return await self._reader.readuntil(b"\r\n\r\n")
        except (EOFError, asyncio.LimitOverrunError):
            raise OSError("the proxy gave no whole answer") from None
