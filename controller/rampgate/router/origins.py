"""How a backend is connected to: with which certificates, and through which egress proxy."""

import os
import ssl
import tempfile
from collections.abc import Callable
from pathlib import Path
from urllib.parse import urlsplit

from rampgate.egress import DEFAULT_PORTS, proxy_for
from rampgate.router.egress_proxy import EgressProxy
from rampgate.router.endpoints import Connection, Endpoint, tls_context
from rampgate.router.sources import read_value
from rampgate.spec.backend import Tls


class Origin:
    """A backend's scheme, host and port, with the certificates by which it is called."""

    def __init__(self, url: str, tls: Tls | None = None, secrets: Path | None = None) -> None:
        parts = urlsplit(url)
        self.tls = parts.scheme == "https"
        self.retired = False
        """No routing leads here any more, so connections close as their calls end."""
        self.proxy: EgressProxy | None = None
        self.problem: str | None = None
        """Why it cannot be connected to, whatever the backend does."""
        self._endpoint = Endpoint(parts.hostname or "", parts.port or DEFAULT_PORTS[parts.scheme])
        self._certificates = _Certificates(tls, secrets) if tls else None
        self._proxy_problem = None
        if proxy := proxy_for(url):
            try:
                self.proxy = EgressProxy(proxy)
            except ValueError:  # Its text may quote the password.
                self._proxy_problem = "egress proxy is no http, https or socks5 address"

    def refresh(self) -> None:
        unreadable = self._certificates.refresh() if self._certificates else None
        self.problem = self._proxy_problem or unreadable

    async def connect(self, factory: Callable[[], Connection], timeout: float) -> Connection:
        """Raises OSError, or its subclass TimeoutError."""
        if self.problem:
            raise OSError("the router cannot read its settings")
        context = None
        if self.tls:
            context = self._certificates.context if self._certificates else tls_context()
        if self.proxy:
            return await self.proxy.connect(factory, self._endpoint, context, timeout)
        return await self._endpoint.connect(factory, context, timeout)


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
