"""An HTTP client for the controller's admin API, through the API server's port-forward.

The caller's token travels in it, so nothing that a tenant can write may say where it leads. The
controller's namespace is read from its ClusterRoleBinding, which only an administrator can change.
"""

import contextlib
import select
import socket
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

import httpcore
import httpx
import python_socks
import websocket
from kubernetes.stream.ws_client import PortForward
from python_socks.sync import Proxy

from rampgate.egress import DEFAULT_PORTS
from rampgate.errors import Unreachable, UserError
from rampgate.kube.calls import PODS, ApiRefused, Kind, Object, dig, key_of
from rampgate.kube.certificate_tokens import TokenSource
from rampgate.kube.client import Credentials, KubeClient
from rampgate.spec.resources import Key

_BINDINGS = Kind("rbac.authorization.k8s.io/v1", "ClusterRoleBinding", "clusterrolebindings")
_BINDING = Key("", "rampgate-controller")
_CONTROLLERS = "app.kubernetes.io/name=rampgate,app.kubernetes.io/component=controller"
_CONNECT_SECONDS = 15


@contextlib.contextmanager
def admin_client(api: KubeClient) -> Iterator[httpx.Client]:
    backend = _PortForward(api)
    backend.find_pod()  # So that a missing controller or right is told before any request.
    transport = _Transport(backend)
    tokens = TokenSource(api)

    def sign(request: httpx.Request) -> httpx.Request:
        request.headers["Authorization"] = f"Bearer {tokens.token()}"
        return request

    client = httpx.Client(base_url="http://localhost", transport=transport, auth=sign, timeout=60)
    with contextlib.closing(tokens), client:
        yield client


class _Transport(httpx.BaseTransport):
    """httpx's own takes no network backend."""

    def __init__(self, backend: httpcore.NetworkBackend) -> None:
        self._pool = httpcore.ConnectionPool(network_backend=backend, keepalive_expiry=2)

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        try:
            answer = self._pool.request(
                request.method,
                str(request.url),
                headers=request.headers.raw,
                content=request.read(),
                extensions=request.extensions,
            )
        except (OSError, httpcore.ProtocolError) as error:
            raise httpx.TransportError(str(error)) from None
        return httpx.Response(
            answer.status, headers=answer.headers, stream=httpx.ByteStream(answer.content)
        )

    def close(self) -> None:
        self._pool.close()


class _PortForward(httpcore.NetworkBackend):
    """Each connection looks for a pod anew, so a dashboard outlives a controller's restart."""

    def __init__(self, api: KubeClient) -> None:
        self._api = api
        subjects = dig(api.send(_BINDINGS.get(_BINDING)), "subjects", default=[])
        namespaces = [item["namespace"] for item in subjects if item["kind"] == "ServiceAccount"]
        if not namespaces:
            raise UserError(
                f"found no controller: there is no ClusterRoleBinding {_BINDING.name}. For one "
                "that runs outside the cluster, give --server with its admin address"
            )
        self._namespace = namespaces[0]
        self._remedy = f"ask to be bound to the Role rampgate-connect in {self._namespace}"

    def find_pod(self) -> Object:
        call = PODS.list(self._namespace, labelSelector=_CONTROLLERS)
        try:
            pods: list[Object] = self._api.send(call)["items"]
        except ApiRefused as error:
            raise UserError(f"{error}; {self._remedy}") from None
        for pod in pods:
            ready = any(s.get("ready") for s in dig(pod, "status", "containerStatuses", default=[]))
            if ready and not dig(pod, "metadata", "deletionTimestamp"):
                return pod
        raise Unreachable(
            f"no controller pod is ready in {self._namespace}. For a controller that runs "
            "outside the cluster, give --server with its admin address"
        )

    def connect_tcp(self, *_: Any, **__: Any) -> httpcore.NetworkStream:
        pod = self.find_pod()
        ports = (port for each in pod["spec"]["containers"] for port in each.get("ports", ()))
        number = next((port["containerPort"] for port in ports if port.get("name") == "admin"), 0)
        path = PODS.path(*key_of(pod), "portforward", ports=number)
        try:
            channels = _open_websocket(self._api.credentials, path)
        except (
            OSError,
            ValueError,
            websocket.WebSocketException,
            python_socks.ProxyError,
        ) as error:
            if getattr(error, "status_code", None) == 403:
                raise UserError(
                    f"you may not port-forward to the controller; {self._remedy}"
                ) from None
            cause = str(error).partition(" -+-")[0]
            raise Unreachable(f"cannot port-forward to {key_of(pod)}: {cause}") from None
        return _SocketStream(PortForward(channels, [number]).socket(number))


def _open_websocket(credentials: Credentials, path: str) -> websocket.WebSocket:
    """The library's own would leave out impersonation, and knows no SOCKS proxy."""
    identity = credentials.identity()
    server = urlsplit(credentials.server)
    address = (server.hostname or "", server.port or DEFAULT_PORTS[server.scheme])
    if not (proxy := credentials.proxy):
        link = socket.create_connection(address, _CONNECT_SECONDS)
    elif proxy.scheme == "https":
        raise UserError(
            "a port-forward cannot go through an https:// proxy. Run `kubectl -n NAMESPACE "
            "port-forward service/rampgate 8081`, and give --server with RAMPGATE_TOKEN"
        )
    else:
        url = proxy._replace(scheme=proxy.scheme.removesuffix("h")).geturl()
        names = {} if proxy.scheme == "http" else {"rdns": True}
        link = Proxy.from_url(url, **names).connect(*address, timeout=_CONNECT_SECONDS)
    if server.scheme == "https":
        link = identity.tls.wrap_socket(link, server_hostname=server.hostname)
    channels = websocket.create_connection(
        credentials.server.replace("http", "ws", 1) + path,
        socket=link,
        header=[f"{name}: {value}" for name, value in identity.headers],
        subprotocols=["v4.channel.k8s.io"],
        redirect_limit=0,
    )
    channels.settimeout(None)
    return channels


class _SocketStream(httpcore.NetworkStream):
    def __init__(self, link: socket.socket) -> None:
        self._link = link

    def read(self, max_bytes: int, timeout: float | None = None) -> bytes:
        self._link.settimeout(timeout)
        return self._link.recv(max_bytes)

    def write(self, buffer: bytes, timeout: float | None = None) -> None:
        self._link.settimeout(timeout)
        self._link.sendall(buffer)

    def close(self) -> None:
        self._link.close()

    def get_extra_info(self, info: str) -> Any:
        """The pool drops an idle connection that is readable, which is one that has ended."""
        return bool(select.select([self._link], [], [], 0)[0]) if info == "is_readable" else None
