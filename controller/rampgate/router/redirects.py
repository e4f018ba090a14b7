"""Paths on their way to a backend, and the way back for the addresses that its answers give.

An address at the backend becomes a bare path. A client resolves that against the URL that it used,
which is right whatever gateways stand between it and the router.
"""

import re
from typing import NamedTuple
from urllib.parse import SplitResult, urlsplit

from rampgate.egress import DEFAULT_PORTS
from rampgate.router.exchange import Request, header
from rampgate.spec.backend import Backend

ADDRESS_HEADER = re.compile(
    rb"\n([lLcCrRsS](?i:(?<=l)ocation|ontent-location|efresh|et-cookie)):[ \t]*([^\r]*)"
)
"""Finds the headers that may name the backend, or a path at it."""
_URL = re.compile(r"(?:(?:(https?):)?//([^/?#]*))?([^?#]*)(.*)", re.IGNORECASE | re.DOTALL)
_REFRESH = re.compile(r"""([\d.]+\s*[;,]\s*(?:url\s*=\s*)?['"]?)([^'"]*)(.*)""", re.IGNORECASE)


def backend_path(backend: Backend, path: bytes) -> bytes:
    """The path under the backend's `path`. Of several prefixes the longest applies."""
    if not isinstance(backend.path, dict):
        return (backend.path or "").rstrip("/").encode() + path
    for prefix in sorted(backend.path, reverse=True):
        if moved := _moved(path, prefix.encode(), backend.path[prefix].encode()):
            return moved
    return path


def _moved(path: bytes, old: bytes, new: bytes) -> bytes | None:
    """None unless the path has the old prefix, up to a segment's end or a verb like `:predict`."""
    if not path.startswith(old):
        return None
    rest = path.removeprefix(old)
    if old.endswith(b"/"):
        return new.rstrip(b"/") + b"/" + rest
    if rest.startswith(b"/"):
        return new.rstrip(b"/") + rest
    return new + rest if not rest or rest.startswith(b":") else None


class _Site(NamedTuple):
    host: str
    port: int | None
    """None for the scheme's own."""


def _site(scheme: str, authority: str) -> _Site | None:
    try:
        parts = urlsplit(f"//{authority}")
        port = None if parts.port == DEFAULT_PORTS.get(scheme) else parts.port
    except ValueError:
        return None
    return _Site(parts.hostname.rstrip("."), port) if parts.hostname else None


class Redirects:
    """Rewrites the addresses in one answer, so that they lead back through the router."""

    def __init__(self, backend: Backend, url: SplitResult, host: bytes, request: Request) -> None:
        """`host` is the Host header that the backend was sent."""
        self._backend = backend
        self._prefix = url.path.encode()
        self._asked = request.target.partition(b"?")[0]
        self._scheme = url.scheme
        self._names = [url.netloc, host.decode("latin-1")]
        forwarded_scheme = header(request.headers, "x-forwarded-proto").partition(",")[0]
        self._public_scheme = forwarded_scheme.strip().lower() or "http"
        forwarded_host = header(request.headers, "x-forwarded-host").partition(",")[0]
        self._public_name = forwarded_host.strip() or request.host.decode("latin-1")

    def applied_to(self, headers: bytes) -> bytes:
        return ADDRESS_HEADER.sub(self._rewritten, headers)

    def _rewritten(self, found: re.Match[bytes]) -> bytes:
        name, value = found[1].lower(), found[2].decode("latin-1")
        if name == b"set-cookie":
            value = self._cookie(value)
        elif name != b"refresh":
            value = self._url(value)
        elif refresh := _REFRESH.fullmatch(value):
            value = refresh[1] + self._url(refresh[2]) + refresh[3]
        return found[0].removesuffix(found[2]) + value.encode("latin-1")

    def _url(self, url: str) -> str:
        found = _URL.fullmatch(url.rstrip(" \t"))
        assert found
        scheme, authority, path, rest = found.groups()
        scheme = (scheme or self._scheme).lower()
        if authority is None and not path.startswith("/"):
            return url
        is_public = authority is not None and self._is_public(scheme, authority)
        if not (authority is None or is_public or self._is_backend(scheme, authority)):
            return url
        ours = self._router_path(path or "/")
        if ours is None:
            return url
        if is_public:  # The backend has read X-Forwarded-Host, and knows nothing of its prefix.
            return url[: found.start(3)] + ours + rest
        # Two slashes would name another host.
        return ("/." if ours.startswith(("//", "/\\", "/\t")) else "") + ours + rest

    def _is_public(self, scheme: str, authority: str) -> bool:
        site = _site(scheme, authority)
        return site is not None and site == _site(self._public_scheme, self._public_name)

    def _is_backend(self, scheme: str, authority: str) -> bool:
        """A backend may be wrong about its scheme: it may be behind TLS that it does not see, or
        go by X-Forwarded-Proto. But https is elsewhere if neither it nor the client uses that."""
        if scheme == "https" and "https" not in (self._scheme, self._public_scheme):
            return False
        schemes = (scheme, self._scheme)
        sites = {_site(self._scheme, name) for name in self._names} - {None}
        return any(_site(each, authority) in sites for each in schemes)

    def _router_path(self, path: str) -> str | None:
        """The path that the router would send there, by the prefix that the request had if there
        are several. None if there is no such path."""
        there = path.encode("latin-1")
        inner = _moved(there, self._prefix or b"/", b"/")
        if inner is None:
            return None
        rules = self._backend.path
        if not isinstance(rules, dict):
            rules = {"/": rules or "/"}
        choices = [(0, inner)]
        for old, new in rules.items():
            was_asked = _moved(self._asked, old.encode(), b"/") is not None
            if outer := _moved(inner, new.encode().rstrip(b"/") or b"/", old.encode()):
                choices.append((len(old) if was_asked else -1, outer))
        for _, outer in sorted(choices, reverse=True):
            if backend_path(self._backend, outer) in (inner, inner + b"/"):
                return outer.decode("latin-1")
        return None

    def _cookie(self, cookie: str) -> str:
        pair, *attributes = cookie.split(";")
        kept = [pair]
        for attribute in attributes:
            label, equals, value = attribute.partition("=")
            name = label.strip().lower()
            if name == "path":
                kept.append(label + equals + self._cookie_path(value.strip()))
            elif name != "domain" or not self._is_only_the_backends(value):
                kept.append(attribute)
        return ";".join(kept)

    def _cookie_path(self, path: str) -> str:
        if not path.startswith("/") or path == "/":
            return path
        sent = self._prefix + backend_path(self._backend, self._asked)
        scope = path.encode("latin-1")
        ours = self._router_path(path) or path
        # One that covers the request at the backend must cover it at the router too.
        if _moved(sent, scope, b"/") and not _moved(self._asked, ours.encode("latin-1"), b"/"):
            return "/"
        return ours

    def _is_only_the_backends(self, domain: str) -> bool:
        """A client would refuse a cookie for such a domain. With none, it is for the host asked."""
        suffix = "." + domain.strip().strip(".").lower()

        def covers(name: str) -> bool:
            site = _site("", name)
            return site is not None and f".{site.host}".endswith(suffix)

        return any(map(covers, self._names)) and not covers(self._public_name)
