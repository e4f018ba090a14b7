"""A backend in one role: what a request looks like on its way there, and how it is reached."""

import asyncio
import os
import random
import re
import socket
import ssl
from collections.abc import Callable
from functools import cache, lru_cache
from pathlib import Path
from time import monotonic
from typing import NamedTuple, TypeVar
from urllib.parse import unquote_plus, urlsplit

from msgspec.structs import replace

from rampgate.responses.json_documents import Unreadable
from rampgate.responses.rewrite import rewrite, rewrites
from rampgate.router import limits
from rampgate.router.counters import Role, WorkerCounters
from rampgate.router.exchange import BODY_HEADERS, Request, json_text, without_headers
from rampgate.spec.backend import CREDENTIAL_HEADER, Backend, HeaderSource
from rampgate.spec.policy import ProtocolName
from rampgate.spec.state import Version

_Connection = TypeVar("_Connection", bound=asyncio.Protocol)

_ROLE_HEADERS: dict[Role, bytes] = {
    "stable": b"\r\nx-rampgate-arm: stable",
    "unmatched": b"\r\nx-rampgate-arm: stable",
    "candidate": b"\r\nx-rampgate-arm: candidate",
    "preview": b"\r\nx-rampgate-arm: candidate",
    "shadow": b"\r\nx-rampgate-arm: candidate\r\nx-rampgate-shadow: 1",
    "stable-shadow": b"\r\nx-rampgate-arm: stable\r\nx-rampgate-shadow: 1",
}
_REQUEST_ID = b"\r\nx-rampgate-request-id: "
_CONTROL_CHARACTER = re.compile(rb"[\x00-\x08\x0a-\x1f\x7f]")
_MARK = re.compile(rb"\b[0-9a-f]{12}\b")


class RoutingContext(NamedTuple):
    """What the targets of one routing share."""

    namespace: str
    protocol: ProtocolName
    mark: bytes
    """Stands for this rollout in x-rampgate-via."""
    revision: str
    secrets: Path | None
    counters: WorkerCounters


class BackendTarget:
    def __init__(
        self, version: Version, role: Role, origin: "Origin", context: RoutingContext
    ) -> None:
        backend = self.backend = version.backend
        self.origin = origin
        self.counters = context.counters.calls[role]
        self.context = context
        self.name = backend.name
        self.timeout = backend.timeout
        self.rewrites = role != "unmatched" and rewrites(backend)
        self.fallback: BackendTarget | None = None
        self.problem: str | None = None
        """Why it cannot be called."""
        self.host = self.request_headers = b""
        self.response_headers = b"\r\nx-rampgate-backend: " + backend.name.encode() + _REQUEST_ID
        """What the router adds to each message. The request's id completes either block."""

        self._url = urlsplit(backend.address(context.namespace))
        self._prefix = self._url.path.encode()
        self._role = role
        self._trusted = version.trusted
        self._replaced = frozenset(name.lower().encode() for name in backend.headers)
        self._values: dict[str, bytes] = {}
        self.edits = not self._trusted or bool(self._prefix or backend.path or self._replaced)
        """Whether `path` and `screened` change anything."""
        self.refresh()

    def refresh(self) -> None:
        """Read the headers' values again. One that has become unreadable keeps its last value."""
        self.problem = None
        for name, source in self.backend.headers.items():
            try:
                self._values[name] = header_value(source, self.context.secrets)
            except LookupError as error:
                if name not in self._values:
                    self.problem = f"header {name} of {self.name} cannot be read: {error}"
        hosts = (value for name, value in self._values.items() if name.lower() == "host")
        self.host = next(hosts, self._url.netloc.encode())
        configured = b"".join(
            b"\r\n%b: %b" % (name.encode(), value)
            for name, value in self._values.items()
            if name.lower() != "host"
        )
        via = b"\r\nx-rampgate-via: " + self.context.mark
        self.request_headers = configured + _ROLE_HEADERS[self._role] + via + _REQUEST_ID

    def rewritten(self, request: Request) -> tuple[Request, bool]:
        """The request with this backend's body, and whether usage must be hidden in the response.
        A body that is no JSON object is left for the backend to refuse. Raises HttpError."""
        try:
            body, hides_usage = rewrite(
                json_text(request), self.backend, self.context.protocol, request.target
            )
        except (Unreadable, RecursionError):
            return request, False
        headers = without_headers(request.headers, BODY_HEADERS)
        if hides_usage:
            headers = without_headers(headers, frozenset([b"accept-encoding"]))
            headers += b"\r\nAccept-Encoding: identity"
        return replace(request, headers=headers, body=body, length=len(body)), hides_usage

    def screened(self, headers: bytes) -> bytes:
        """Less the headers that this backend sets itself, or may not see."""
        if not self._trusted:
            headers = _without_credentials(headers, b"\r\n", b":")
        return without_headers(headers, self._replaced) if self._replaced else headers

    def path(self, target: bytes) -> bytes:
        """A request's path and query at this backend."""
        if target == b"*":
            return target
        path, question_mark, query = target.partition(b"?")
        path = self._prefix + backend_path(self.backend, path)
        if query and not self._trusted:
            query = _without_credentials(query, b"&", b"=")
            if not query:
                return path
        return path + question_mark + query


def earlier_routers(request: Request) -> bytes:
    """The header that passes on the well-formed marks in a request's x-rampgate-via."""
    marks = _MARK.findall(request.via)
    return b"\r\nx-rampgate-via: " + b", ".join(marks) if marks else b""


def backend_path(backend: Backend, path: bytes) -> bytes:
    """The path under the backend's `path`. Of several prefixes the longest applies that ends where
    a segment does, or at a verb such as `:predict`."""
    if not isinstance(backend.path, dict):
        return (backend.path or "").rstrip("/").encode() + path
    for prefix in sorted(backend.path, reverse=True):
        old, new = prefix.encode(), backend.path[prefix].encode()
        if not path.startswith(old):
            continue
        rest = path.removeprefix(old)
        if old.endswith(b"/"):
            return new.rstrip(b"/") + b"/" + rest
        if rest.startswith(b"/"):
            return new.rstrip(b"/") + rest
        if not rest or rest.startswith(b":"):
            return new + rest
    return path


def _without_credentials(pairs: bytes, between: bytes, after_name: bytes) -> bytes:
    items = pairs.split(between)
    kept = [item for item in items if not _is_credential(item.partition(after_name)[0][-256:])]
    return between.join(kept)


@lru_cache(1024)
def _is_credential(name: bytes) -> bool:
    text = unquote_plus(name.decode("latin-1")).lower()
    return text != "sec-websocket-key" and CREDENTIAL_HEADER.search(text) is not None


def header_value(source: str | HeaderSource, secrets: Path | None) -> bytes:
    """Raises LookupError, whose text says where the value should be."""
    if isinstance(source, str):
        return source.encode()
    if secret := source.secret:
        where = f"key {secret.key} of Secret {secret.name}"
        try:
            value = (secrets / secret.name / secret.key).read_bytes() if secrets else b""
        except OSError:
            value = b""
    else:
        where = f"variable {source.env}"
        value = os.environb.get(os.fsencode(source.env or ""), b"")
    value = value.strip()
    if not value:
        raise LookupError(f"{where} is missing or empty where the router runs")
    if _CONTROL_CHARACTER.search(value):
        raise LookupError(f"{where} holds a line break or a control character")
    return source.prefix.encode() + value


@cache
def tls_context() -> ssl.SSLContext:
    """Trusts the system's authorities, or those in SSL_CERT_FILE."""
    return ssl.create_default_context()


class Origin:
    """A backend's scheme, host and port, and the addresses that its name resolves to."""

    def __init__(self, url: str) -> None:
        parts = urlsplit(url)
        self.tls = parts.scheme == "https"
        self.retired = False
        """No routing leads here any more, so connections close as their calls end."""
        self._host = parts.hostname or ""
        self._port = parts.port or (443 if self.tls else 80)
        self._addresses: list[str] = []
        self._resolved_at = 0.0
        self._lookup: asyncio.Task[None] | None = None

    async def connect(self, factory: Callable[[], _Connection], timeout: float) -> _Connection:
        """Raises OSError, or its subclass TimeoutError."""
        deadline = monotonic() + timeout
        async with asyncio.timeout(timeout):
            addresses = await self._resolve()
        for tried, address in enumerate(addresses[:-1]):
            share = (deadline - monotonic()) / (len(addresses) - tried)
            try:
                return await self._open(factory, address, share)
            except OSError:
                continue
        return await self._open(factory, addresses[-1], deadline - monotonic())

    async def _open(
        self, factory: Callable[[], _Connection], address: str, timeout: float
    ) -> _Connection:
        try:
            async with asyncio.timeout(timeout):
                _, connection = await asyncio.get_running_loop().create_connection(
                    factory,
                    address,
                    self._port,
                    ssl=tls_context() if self.tls else None,
                    server_hostname=self._host if self.tls else None,
                )
        except OSError:
            self._resolved_at = 0.0
            raise
        return connection

    async def _resolve(self) -> list[str]:
        """One lookup at a time, so that a name that hangs cannot take every resolver thread. Known
        addresses serve meanwhile, unless one has just failed."""
        if self._lookup is None and monotonic() - self._resolved_at > limits.DNS_AGE:
            self._lookup = asyncio.create_task(self._look_up())
        if self._lookup and not self._resolved_at:
            await asyncio.wait([self._lookup], timeout=1 if self._addresses else None)
        if not self._addresses:
            raise OSError("its name does not resolve")
        return random.sample(self._addresses, len(self._addresses))

    async def _look_up(self) -> None:
        try:
            found = await asyncio.to_thread(
                socket.getaddrinfo, self._host, self._port, type=socket.SOCK_STREAM
            )
            self._addresses = list({str(address[0]) for *_, address in found})
            self._resolved_at = monotonic()
        except (OSError, UnicodeError):
            pass  # The last addresses outlive an outage of DNS.
        finally:
            self._lookup = None
