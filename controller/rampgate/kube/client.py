"""The blocking client, and the credentials that every client sends: which cluster, as whom.

Commands use this client, since it starts in half the time that the asyncio client takes.
"""

import os
import ssl
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote, urlsplit

import urllib3

from rampgate.egress import proxy_for
from rampgate.errors import Unreachable
from rampgate.kube.calls import MOST_RETRIES, ApiCall, Object
from rampgate.kube.kubeconfig import Kubeconfig, load_kubeconfig
from rampgate.kube.tls import tls_context

_TIMEOUT = urllib3.Timeout(connect=5, read=15)
_RETRIES = urllib3.Retry(
    MOST_RETRIES,
    connect=1,
    read=1,
    other=0,
    allowed_methods=None,
    status_forcelist={429, *range(500, 600)},
    backoff_factor=0.05,
    backoff_max=0.5,
    raise_on_status=False,
)
"""After the server's Retry-After, or else a short pause. A write may so land twice: each is
guarded by a version or a name, or does no more the second time."""


@dataclass(frozen=True, slots=True)
class Identity:
    """What calls are made with, until it expires."""

    headers: list[tuple[str, str]] = field(repr=False)
    token: str | None = field(repr=False)
    """The bearer token, if that alone says who the API server takes the caller for."""
    tls: ssl.SSLContext
    """A new one for a new certificate, so that no connection of the old one is used again."""
    certificates: list[bytes]
    expires: float


class Credentials:
    """A plugin is run only for a call, so a router starts even while its plugin fails."""

    def __init__(self, config: Kubeconfig, namespace: str | None = None) -> None:
        self.namespace = namespace or config.namespace
        self.server: str = config.cluster["server"]
        kubectls = dict(os.environ, ALL_PROXY="", all_proxy="")  # It does not read these.
        proxy: str = config.cluster.get("proxy-url") or proxy_for(self.server, kubectls) or ""
        self.proxy = urlsplit(proxy) if proxy else None
        self._config = config
        self._identity: Identity | None = None
        self._refused = False
        self._renewing = threading.Lock()

    @property
    def current(self) -> Identity | None:
        """None if it is due to be renewed."""
        known = self._identity
        return known if known and not self._refused and time.time() < known.expires else None

    def identity(self) -> Identity:
        """It may wait for a plugin, and raises UserError."""
        with self._renewing:
            identity = self._identity = self.current or self._renewed()
            self._refused = False
        return identity

    def note_refusal(self) -> None:
        """After a 401, which may mean that a token was revoked before its time."""
        self._refused = True

    def unreachable(self, cause: object) -> Unreachable:
        way = " through its proxy" if self.proxy else ""
        why = str(cause) or "no answer in time"
        return Unreachable(f"cannot reach the Kubernetes API at {self.server}{way}: {why}")

    def _renewed(self) -> Identity:
        login = self._config.log_in()
        settings = login.configuration
        headers = self._config.impersonation()
        scheme, _, token = login.authorization.partition(" ")
        suffices = scheme == "Bearer" and not (headers or settings.cert_file)
        if login.authorization:
            headers.append(("Authorization", login.authorization))
        files = filter(None, (settings.ssl_ca_cert, settings.cert_file))
        certificates = [Path(file).read_bytes() for file in files]
        known = self._identity
        tls = known.tls if known and known.certificates == certificates else tls_context(settings)
        return Identity(headers, token if suffices else None, tls, certificates, login.expires)


def load_credentials(
    kubeconfig: Path | str | None = None, context: str | None = None, namespace: str | None = None
) -> Credentials:
    return Credentials(load_kubeconfig(kubeconfig, context), namespace)


class KubeClient:
    def __init__(self, credentials: Credentials) -> None:
        self.credentials = credentials
        # The warning would come with every call, and the kubeconfig asked for this.
        urllib3.disable_warnings(urllib3.exceptions.InsecureRequestWarning)
        self._pools: dict[ssl.SSLContext, urllib3.PoolManager] = {}

    def send(self, call: ApiCall) -> Object:
        """Raises UserError: ApiRefused, or Unreachable once it has tried enough."""
        identity = self.credentials.identity()
        headers = urllib3.HTTPHeaderDict({"Content-Type": call.content_type})
        for name, value in identity.headers:
            headers.add(name, value.encode().decode("latin-1"))  # So that UTF-8 is sent.
        try:
            response = self._pool(identity.tls).urlopen(
                call.method,
                self.credentials.server + call.path,
                redirect=False,
                body=call.content,
                headers=headers,
                timeout=_TIMEOUT,
                retries=_RETRIES,
            )
            if response.status == 401:
                self.credentials.note_refusal()
            return call.answer(response.status, response.data)
        except (urllib3.exceptions.HTTPError, OSError, ValueError) as error:
            raise self.credentials.unreachable(getattr(error, "reason", None) or error) from None

    def _pool(self, tls: ssl.SSLContext) -> urllib3.PoolManager:
        if not (pool := self._pools.get(tls)):
            pool = self._new_pool(tls)
            self._pools = {tls: pool}
        return pool

    def _new_pool(self, tls: ssl.SSLContext) -> urllib3.PoolManager:
        """As in kubectl, a SOCKS proxy looks names up, and an HTTPS one has the cluster's TLS."""
        if not (proxy := self.credentials.proxy):
            return urllib3.PoolManager(ssl_context=tls)
        address = proxy.netloc.rpartition("@")[2]
        user, password = (unquote(part or "") for part in (proxy.username, proxy.password))
        if proxy.scheme.startswith("socks5"):
            from urllib3.contrib.socks import SOCKSProxyManager

            return SOCKSProxyManager(f"socks5h://{address}", user, password, ssl_context=tls)
        return urllib3.ProxyManager(
            f"{proxy.scheme}://{address}",
            proxy_headers=urllib3.make_headers(
                proxy_basic_auth=f"{user}:{password}" if user else None
            ),
            proxy_ssl_context=tls,
            ssl_context=tls,
        )
