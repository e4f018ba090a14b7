"""The blocking client, and the credentials that every client sends: which cluster, as whom.

Commands use this client, since it starts in half the time that the asyncio client takes.
"""

import itertools
import ssl
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote

import httpx

from rampgate.egress import proxy_for
from rampgate.errors import Unreachable, UserError
from rampgate.kube.calls import ApiCall, Object, asked_pause
from rampgate.kube.kubeconfig import Kubeconfig, load_kubeconfig
from rampgate.kube.login import Login, authority_of, log_in
from rampgate.kube.tls import trusting

_TIMEOUTS = httpx.Timeout(15, connect=5)
_PAUSES = (0.1, 0.2, 0.4, 0.8, 1.6)
"""Seconds before each new try, after a failure that may pass and that names no time."""
_BROKEN_CONNECTION = (httpx.ReadError, httpx.WriteError, httpx.RemoteProtocolError)


@dataclass(frozen=True, slots=True)
class Identity:
    """What one call is made with."""

    login: Login
    tls: ssl.SSLContext
    """A new one for each new client certificate, so that no old connection is used with it."""
    headers: list[tuple[str, str]] = field(repr=False)


class Credentials:
    """A plugin is run and a file is read only for a call, so a router starts without them."""

    def __init__(self, config: Kubeconfig, namespace: str | None = None) -> None:
        self.namespace = namespace or config.namespace
        self.server = config.cluster.server.partition("?")[0].rstrip("/")
        self.proxy = config.cluster.proxy_url or proxy_for(self.server)
        self._config = config
        self._identity: Identity | None = None
        self._refused = False
        self._renewing = threading.Lock()

    @property
    def current(self) -> Identity | None:
        """None if it is due to be renewed."""
        known = self._identity
        return known if known and not self._refused and time.time() < known.login.expires else None

    def identity(self) -> Identity:
        """It may wait for a plugin, and raises UserError."""
        with self._renewing:
            identity = self._identity = self.current or self._renewed()
            self._refused = False
        return identity

    def note_refusal(self) -> None:
        """After a 401, which may mean that a token was revoked before its time."""
        self._refused = True

    def token(self) -> str | None:
        """The bearer token, if that alone says who the API server takes the caller for."""
        login = self.identity().login
        scheme, _, token = login.authorization.partition(" ")
        suffices = scheme == "Bearer" and not (login.certificate or self._config.user.as_user)
        return token if suffices else None

    def unreachable(self, error: Exception) -> Unreachable:
        way = " through its proxy" if self.proxy else ""
        cause = str(error) or "no answer in time"
        return Unreachable(f"cannot reach the Kubernetes API at {self.server}{way}: {cause}")

    def _renewed(self) -> Identity:
        login = log_in(self._config)
        user = self._config.user
        headers = [
            ("User-Agent", "rampgate"),
            ("Authorization", login.authorization),
            ("Impersonate-User", user.as_user),
            ("Impersonate-Uid", user.as_uid),
            *(("Impersonate-Group", group) for group in user.as_groups),
            *(
                (f"Impersonate-Extra-{quote(name, safe='')}", value)
                for name, values in user.as_user_extra.items()
                for value in values
            ),
        ]
        before = self._identity
        same = before and before.login.certificate == login.certificate
        tls = before.tls if before and same else self._new_tls(login.certificate)
        return Identity(login, tls, [(name, value) for name, value in headers if value])

    def _new_tls(self, certificate: bytes) -> ssl.SSLContext:
        cluster = self._config.cluster
        tls = trusting(authority_of(cluster))
        tls.server_name = cluster.tls_server_name
        if cluster.insecure_skip_tls_verify:
            tls.check_hostname = False
            tls.verify_mode = ssl.CERT_NONE
        if certificate:
            tls.show(certificate)
        return tls


def load_credentials(
    kubeconfig: Path | str | None = None, context: str | None = None, namespace: str | None = None
) -> Credentials:
    return Credentials(load_kubeconfig(kubeconfig, context), namespace)


class KubeClient:
    """Every method raises UserError: ApiRefused, or Unreachable once it has tried enough."""

    def __init__(self, credentials: Credentials) -> None:
        self.credentials = credentials
        self._transports: dict[ssl.SSLContext, httpx.HTTPTransport] = {}

    def send(self, call: ApiCall) -> Object:
        response = self.request(call, {"Content-Type": call.content_type})
        try:
            return call.answer(response.status_code, response.content)
        except ValueError:
            raise Unreachable(f"{self.credentials.server} is no Kubernetes API") from None

    def request(self, call: ApiCall, headers: dict[str, str]) -> httpx.Response:
        """The answer, read whole unless it is a 101. A 429 or a 5xx is tried again, as is a read
        whose connection broke. A write may then land twice, so each is guarded or idempotent."""
        pauses = iter(_PAUSES)
        for retries in itertools.count():
            try:
                response = self._attempt(call, headers)
            except Exception as error:  # The SOCKS library's own errors come through unwrapped.
                if isinstance(error, UserError):
                    raise
                again = call.method == "GET" and isinstance(error, _BROKEN_CONNECTION)
                if not (again and (pause := next(pauses, None))):
                    raise self.credentials.unreachable(error) from None
            else:
                code = response.status_code
                pause = asked_pause(code, response.headers.get("Retry-After"), retries)
                if pause is None and (code == 429 or code >= 500):
                    pause = next(pauses, None)
                if code == 401:
                    self.credentials.note_refusal()
                if pause is None:
                    break
            time.sleep(pause)
        return response

    def _attempt(self, call: ApiCall, headers: dict[str, str]) -> httpx.Response:
        identity = self.credentials.identity()
        request = httpx.Request(
            call.method,
            self.credentials.server + call.path,
            headers=httpx.Headers([*identity.headers, *headers.items()], encoding="utf-8"),
            content=call.content,
            extensions={"timeout": _TIMEOUTS.as_dict()},
        )
        response = self._transport(identity.tls).handle_request(request)
        if response.status_code != 101:
            response.read()
        return response

    def _transport(self, tls: ssl.SSLContext) -> httpx.HTTPTransport:
        if not (transport := self._transports.get(tls)):
            proxy = None
            if url := self.credentials.proxy:  # kubectl meets a proxy with the cluster's TLS too.
                proxy = httpx.Proxy(url, ssl_context=tls if url.startswith("https") else None)
            transport = httpx.HTTPTransport(verify=tls, proxy=proxy)
            self._transports = {tls: transport}
        return transport
