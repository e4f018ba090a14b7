"""What a backend is told of the client, and what is kept from one that is not the team's own."""

import re
from functools import lru_cache
from urllib.parse import unquote_plus

from rampgate.router.exchange import Request
from rampgate.spec.backend import CREDENTIAL_HEADER

_FORWARDED = re.compile(rb"\n[xX]-(?i:forwarded-(for|host|proto)):([^\r]*)")
_CLIENT_DETAILS = re.compile(
    rb"\r\n(?:[^:\r]*(?:forwarded|(?:real|client|connecting|user|socket)-?ip(?:v6)?(?=:))"
    rb"|(?:x-envoy|x-original|x-auth-request|cloudfront-viewer)-|cf-ip|(?:via|referer)(?=:))[^\r]*",
    re.IGNORECASE,
)
"""The headers in which gateways and CDNs give a user's address, or the names on the way."""


def peer_address(address: tuple[str, int] | None) -> bytes:
    """A socket of both families knows an IPv4 client by an IPv6 address."""
    host = address[0] if address else "unknown"
    return (host.removeprefix("::ffff:") if "." in host else host).encode()


def with_forwarded(request: Request) -> bytes:
    """The request's headers, with the peer at the end of X-Forwarded-For. A gateway in front knows
    the host and the scheme better than the router does, so its word on those stands."""
    headers = request.headers
    if not request.peer:
        return headers
    if request.host and not _FORWARDED.search(headers):
        return b"%b\r\nX-Forwarded-For: %b\r\nX-Forwarded-Host: %b\r\nX-Forwarded-Proto: http" % (
            headers, request.peer, request.host,
        )  # fmt: skip
    given = {found[1].lower(): found for found in _FORWARDED.finditer(headers)}
    if chain := given.get(b"for"):
        end = chain.end()
        comma = b", " if chain[2].strip() else b""
        headers = b"".join((headers[:end], comma, request.peer, headers[end:]))
    else:
        headers += b"\r\nX-Forwarded-For: " + request.peer
    if request.host and b"host" not in given:
        headers += b"\r\nX-Forwarded-Host: " + request.host
    return headers if b"proto" in given else headers + b"\r\nX-Forwarded-Proto: http"


def without_client_details(headers: bytes) -> bytes:
    return _CLIENT_DETAILS.sub(b"", headers)


def without_credentials(pairs: bytes, between: bytes, after_name: bytes) -> bytes:
    """For headers, or for a query."""
    items = pairs.split(between)
    kept = [item for item in items if not _is_credential(item.partition(after_name)[0][-256:])]
    return between.join(kept)


@lru_cache(1024)
def _is_credential(name: bytes) -> bool:
    text = unquote_plus(name.decode("latin-1")).lower()
    return text != "sec-websocket-key" and CREDENTIAL_HEADER.search(text) is not None
