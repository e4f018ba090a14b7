"""A backend's address, and the idle connections to it."""

import asyncio
import os
import random
import re
import socket
import ssl
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from time import monotonic
from urllib.parse import unquote_plus, urlsplit

from msgspec.structs import replace

from rampgate.responses.json_documents import Unreadable
from rampgate.responses.rewrite import rewrite, rewrites
from rampgate.router import limits
from rampgate.router.bodies import json_text
from rampgate.router.chunks import chunk, last_chunk
from rampgate.router.counters import CallCounters, Role
from rampgate.router.http1.parse import CHUNKED, OF_THE_BODY, WEBSOCKET, Request, without
from rampgate.router.http1.upstream import Upstream
from rampgate.spec.backend import CREDENTIAL_HEADER, Backend, HeaderSource
from rampgate.spec.policy import ProtocolName
from rampgate.spec.state import Version


@cache
def tls_context() -> ssl.SSLContext:
    """Trusts the system's authorities, or those in SSL_CERT_FILE."""
    return ssl.create_default_context()


class Origin:
    def __init__(self, url: str) -> None:
        parts = urlsplit(url)
        self._tls = parts.scheme == "https"
        self._host = parts.hostname or ""
        self._port = parts.port or (443 if self._tls else 80)
        self._longest_idle = limits.BACKEND_IDLE_TLS if self._tls else limits.BACKEND_IDLE
        self._addresses: list[str] = []
        self._resolved_at = 0.0
        self._lookup: asyncio.Task[None] | None = None
        self.retired = False
        self.idle: list[Upstream] = []
        """The most recently used comes last."""

    async def connect(self, timeout: float) -> Upstream:
        """Raises OSError, or its subclass TimeoutError."""
        deadline = monotonic() + timeout
        async with asyncio.timeout(timeout):
            *others, last = addresses = await self._resolve()
        for tried, address in enumerate(others):
            try:
                return await self._open(
                    address, (deadline - monotonic()) / (len(addresses) - tried)
                )
            except OSError:
                continue
        return await self._open(last, deadline - monotonic())

    async def _open(self, address: str, timeout: float) -> Upstream:
        try:
            async with asyncio.timeout(timeout):
                _, link = await asyncio.get_running_loop().create_connection(
                    lambda: Upstream(self),
                    address,
                    self._port,
                    ssl=tls_context() if self._tls else None,
                    server_hostname=self._host if self._tls else None,
                )
        except OSError:
            self._resolved_at = 0.0
            raise
        return link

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

    def sweep(self, now: float) -> None:
        for link in [link for link in self.idle if now - link.idle_since > self._longest_idle]:
            link.close()

    def retire(self) -> None:
        """No routing leads here any more, so connections close as their calls end."""
        self.retired = True
        for link in list(self.idle):
            link.close()


# A backend in one role, and what a request looks like on its way there.

_ARMS: dict[Role, bytes] = {
    "stable": b"stable",
    "unmatched": b"stable",
    "candidate": b"candidate",
    "preview": b"candidate",
    "shadow": b"candidate\r\nx-rampgate-shadow: 1",
    "stable-shadow": b"stable\r\nx-rampgate-shadow: 1",
}

_CONTROL_CHARACTER = re.compile(rb"[\x00-\x08\x0a-\x1f\x7f]")

_MARK = re.compile(rb"\b[0-9a-f]{12}\b")


@dataclass(frozen=True)
class RoutingContext:
    """What the targets of one routing share."""

    namespace: str
    protocol: ProtocolName
    mark: bytes
    """Stands for this rollout in x-rampgate-via."""
    revision: str
    secrets: Path | None


class BackendTarget:
    def __init__(
        self,
        version: Version,
        role: Role,
        origin: Origin,
        meter: CallCounters,
        around: RoutingContext,
    ) -> None:
        backend = self.backend = version.backend
        self.origin, self.meter, self.around = origin, meter, around
        self.name, self.timeout = backend.name, backend.timeout
        self.rewrites = role != "unmatched" and rewrites(backend)
        self.signature = b"\r\nx-rampgate-backend: %b\r\nx-rampgate-request-id: " % (
            backend.name.encode()
        )
        """What is added to an answer's head, up to the request's id."""
        self.fallback: BackendTarget | None = None
        self.problem: str | None = None
        """Why it cannot be called."""

        url = urlsplit(backend.address(around.namespace))
        self._host, self._arm, self._trusted = url.netloc.encode(), _ARMS[role], version.trusted
        self._prefix = url.path.encode()
        self._replaced = frozenset(name.lower().encode() for name in backend.headers)
        self._plain = self._trusted and not (self._prefix or backend.path or self._replaced)
        self._values: dict[str, bytes] = {}
        self._before = self._after = b""
        self.refresh()

    def refresh(self) -> None:
        """Read the headers' values again. One that has become unreadable keeps its last value."""
        self.problem = None
        for name, source in self.backend.headers.items():
            try:
                self._values[name] = header_value(source, self.around.secrets)
            except LookupError as error:
                if name not in self._values:
                    self.problem = f"header {name} of {self.name} cannot be read: {error}"
        host = next((v for name, v in self._values.items() if name.lower() == "host"), self._host)
        self._before = b" HTTP/1.1\r\nHost: " + host
        self._after = (
            b"%b\r\nx-rampgate-arm: %b\r\nx-rampgate-via: %b\r\nx-rampgate-request-id: "
            % (
                b"".join(
                    b"\r\n%b: %b" % (name.encode(), value)
                    for name, value in self._values.items()
                    if name.lower() != "host"
                ),
                self._arm,
                self.around.mark,
            )
        )

    def rewritten(self, request: Request) -> tuple[Request, bool]:
        """The request with this backend's body, and whether usage must be hidden in the answer.
        A body that is no JSON object is left for the backend to refuse. Raises Refusal."""
        try:
            body, hides_usage = rewrite(
                json_text(request), self.backend, self.around.protocol, request.target
            )
        except (Unreadable, RecursionError):
            return request, False
        fields = without(request.fields, OF_THE_BODY)
        if hides_usage:
            fields = without(fields, frozenset([b"accept-encoding"]))
            fields += b"\r\nAccept-Encoding: identity"
        return replace(request, fields=fields, body=body, length=len(body)), hides_usage

    def compose(self, request: Request) -> bytes:
        """The request's head, and as much of its body as has come."""
        path, fields, body = request.target, request.fields, request.body
        if not self._plain:
            path, fields = self._path(path), self.screened(fields)
        if request.length >= 0:
            framing = b"\r\nContent-Length: %d" % request.length
        elif request.length == CHUNKED:
            framing = b"\r\nTransfer-Encoding: chunked"
            body = chunk(body) + last_chunk(self.screened(request.trailers))
        else:
            framing = b""
        if request.upload is not None:
            body = request.upload.so_far() or b""
        if request.websocket:
            framing += WEBSOCKET
        if request.via and (marks := _MARK.findall(request.via)):
            framing += b"\r\nx-rampgate-via: " + b", ".join(marks)
        return b"".join((
            request.method, b" ", path, self._before, fields, framing,
            self._after, request.id, b"\r\n\r\n", body,
        ))  # fmt: skip

    def screened(self, fields: bytes) -> bytes:
        """Less the headers that this backend sets itself, or may not see."""
        if not self._trusted:
            lines = fields.split(b"\r\n")
            fields = b"\r\n".join([line for line in lines if not _is_credential(line, b":")])
        return without(fields, self._replaced) if self._replaced else fields

    def _path(self, target: bytes) -> bytes:
        if target == b"*":
            return target
        path, mark, query = target.partition(b"?")
        if query and not self._trusted:
            query = b"&".join(
                [pair for pair in query.split(b"&") if not _is_credential(pair, b"=")]
            )
            mark = query and mark
        return self._prefix + backend_path(self.backend, path) + mark + query


def backend_path(backend: Backend, path: bytes) -> bytes:
    """The path under the backend's `path`. Of several prefixes the longest applies that ends where
    a segment does, or at a verb such as `:predict`."""
    if not isinstance(backend.path, dict):
        return (backend.path or "").rstrip("/").encode() + path
    for prefix in sorted(backend.path, reverse=True):
        old, new = prefix.encode(), backend.path[prefix].encode()
        if path.startswith(old):
            rest = path[len(old) :]
            if old.endswith(b"/"):
                return new.rstrip(b"/") + b"/" + rest
            if rest[:1] in (b"", b"/", b":"):
                return (new.rstrip(b"/") if rest[:1] == b"/" else new) + rest
    return path


def _is_credential(item: bytes, separator: bytes) -> bool:
    return _names_credential(item.partition(separator)[0][-256:])


@lru_cache(1024)
def _names_credential(name: bytes) -> bool:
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
        where, value = f"variable {source.env}", os.environb.get(os.fsencode(source.env or ""), b"")
    if not (value := value.strip()):
        raise LookupError(f"{where} is missing or empty where the router runs")
    if _CONTROL_CHARACTER.search(value):
        raise LookupError(f"{where} holds a line break or a control character")
    return source.prefix.encode() + value
