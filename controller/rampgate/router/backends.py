"""A backend in one role: what a request looks like on its way there."""

import re
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from rampgate.evidence.client_counts import ClientCounts, unmatched_key
from rampgate.responses.rewrite import rewrites
from rampgate.router.counters import Role, WorkerCounters
from rampgate.router.exchange import Request, without_headers
from rampgate.router.forwarding import without_client_details, without_credentials
from rampgate.router.origins import Origin
from rampgate.router.redirects import Redirects, backend_path
from rampgate.router.sources import header_value
from rampgate.spec.backend import CREDENTIAL_HEADER, Backend
from rampgate.spec.policy import ProtocolName
from rampgate.spec.state import Version

_ROLE_HEADERS: dict[Role, bytes] = {
    "stable": b"\r\nx-rampgate-arm: stable",
    "unmatched": b"\r\nx-rampgate-arm: stable",
    "candidate": b"\r\nx-rampgate-arm: candidate",
    "preview": b"\r\nx-rampgate-arm: candidate",
    "shadow": b"\r\nx-rampgate-arm: candidate\r\nx-rampgate-shadow: 1",
    "stable-shadow": b"\r\nx-rampgate-arm: stable\r\nx-rampgate-shadow: 1",
}
_REQUEST_ID = b"\r\nx-rampgate-request-id: "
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
        self, version: Version, role: Role, origin: Origin, context: RoutingContext
    ) -> None:
        backend = self.backend = version.backend
        self.origin = origin
        self.counters = context.counters.calls[role]
        self.identity = version.identity
        key = unmatched_key(version.identity) if role == "unmatched" else version.identity
        counted = {} if role == "preview" else context.counters.clients
        self.clients = counted.setdefault(key, ClientCounts())
        """How its live calls end, a tester's aside."""
        self.context = context
        self.name = backend.name
        self.timeout = backend.timeout
        self.is_shadow = role in ("shadow", "stable-shadow")
        self.rewrites = self.is_shadow or (role != "unmatched" and rewrites(backend))
        """A shadow call may have to be told to store nothing."""
        self.fallback: BackendTarget | None = None
        """For a candidate: stable."""
        self.previous: BackendTarget | None = None
        """For stable: the earlier version that steps in when it cannot be connected to."""
        self.problem: str | None = None
        """Why it cannot be called."""
        self.host = self.request_headers = b""
        self.response_headers = b"\r\nx-rampgate-backend: " + backend.name.encode() + _REQUEST_ID
        """What the router adds to each message. The request's id completes either block."""

        self._url = urlsplit(backend.address(context.namespace))
        self._role = role
        self._trusted = version.trusted
        self._replaced = frozenset(name.lower().encode() for name in backend.headers)
        self._values: dict[str, bytes] = {}
        self._is_third_party = not self._trusted or _has_own_account(backend)
        self._base = self._url.path.encode()
        self._proxy_headers = b""
        if origin.proxy and origin.proxy.speaks_http and not origin.tls:
            self._base = self._url.geturl().encode()
            self._proxy_headers = origin.proxy.headers
        self.edits = self._is_third_party or bool(self._base or backend.path or self._replaced)
        """Whether `path` and `screened` change anything."""
        self.refresh()

    def refresh(self) -> None:
        """Read headers and certificates again. One that has become unreadable keeps its value."""
        self.origin.refresh()
        self.problem = self.origin.problem and f"{self.name}'s {self.origin.problem}"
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
        configured += self._proxy_headers
        via = b"\r\nx-rampgate-via: " + self.context.mark
        self.request_headers = configured + _ROLE_HEADERS[self._role] + via + _REQUEST_ID

    def screened(self, headers: bytes) -> bytes:
        """Less the headers that this backend sets itself, or may not see."""
        if not self._trusted:
            headers = without_credentials(headers, b"\r\n", b":")
        if self._is_third_party:
            headers = without_client_details(headers)
        return without_headers(headers, self._replaced) if self._replaced else headers

    def path(self, target: bytes) -> bytes:
        """A request's path and query at this backend."""
        if target == b"*":
            return target
        path, question_mark, query = target.partition(b"?")
        path = self._base + backend_path(self.backend, path)
        if query and not self._trusted:
            query = without_credentials(query, b"&", b"=")
            if not query:
                return path
        return path + question_mark + query

    def leading_back(self, headers: bytes, request: Request) -> bytes:
        """An answer's headers, with the addresses in them as a client of the router needs them."""
        return Redirects(self.backend, self._url, self.host, request).applied_to(headers)


def _has_own_account(backend: Backend) -> bool:
    """A hosted API that is called with the team's key is a third party, even as stable."""
    keyed = any(CREDENTIAL_HEADER.search(name) for name in backend.headers)
    return bool(backend.url) and keyed and not backend.forward_credentials


def earlier_routers(request: Request) -> bytes:
    """The header that passes on the well-formed marks in a request's x-rampgate-via."""
    marks = _MARK.findall(request.via)
    return b"\r\nx-rampgate-via: " + b", ".join(marks) if marks else b""
