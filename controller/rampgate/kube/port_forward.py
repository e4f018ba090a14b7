"""An HTTP client for the controller's admin API, through the API server's port-forward.

The caller's token travels in it, so nothing that a tenant can write may say where it leads. The
controller's namespace is read from its ClusterRoleBinding, which only an administrator can change.
"""

import base64
import contextlib
import os
from collections.abc import Iterator
from typing import Any

import httpcore
import httpx
from websockets.frames import DATA_OPCODES, Frame
from websockets.protocol import Protocol, Side, State

from rampgate.errors import Unreachable, UserError
from rampgate.kube.calls import PODS, ApiCall, ApiRefused, Kind, Object, dig, failure, key_of
from rampgate.kube.certificate_tokens import TokenSource
from rampgate.kube.client import KubeClient
from rampgate.spec.resources import Key

_BINDINGS = Kind("rbac.authorization.k8s.io/v1", "ClusterRoleBinding", "clusterrolebindings")
_BINDING = Key("", "rampgate-controller")
_CONTROLLERS = "app.kubernetes.io/name=rampgate,app.kubernetes.io/component=controller"
_DATA = b"\0"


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
        except (httpcore.NetworkError, httpcore.ProtocolError, httpcore.TimeoutException) as error:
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
        call = ApiCall("GET", PODS.path(*key_of(pod), "portforward", ports=number))
        handshake = {
            "Connection": "Upgrade",
            "Upgrade": "websocket",
            "Sec-WebSocket-Version": "13",
            "Sec-WebSocket-Key": base64.b64encode(os.urandom(16)).decode(),
            "Sec-WebSocket-Protocol": "v4.channel.k8s.io",
        }
        response = self._api.request(call, handshake)
        if response.status_code == 403:
            raise UserError(f"you may not port-forward to the controller; {self._remedy}")
        if response.status_code != 101:
            cause = failure(response.status_code, response.content)
            raise Unreachable(f"cannot port-forward to {key_of(pod)}: {cause}")
        return _ForwardedPort(response)


class _ForwardedPort(httpcore.NetworkStream):
    """A pod's port, over a WebSocket. A message's first byte is its channel, 0 for data and 1 for
    errors, and each channel opens with two bytes that name the port."""

    def __init__(self, upgraded: httpx.Response) -> None:
        self._upgraded = upgraded
        self._stream: httpcore.NetworkStream = upgraded.extensions["network_stream"]
        self._websocket = Protocol(Side.CLIENT, state=State.OPEN, max_size=None)
        self._message = b""
        self._opened: set[bytes] = set()
        self._received = bytearray()

    def read(self, max_bytes: int, timeout: float | None = None) -> bytes:
        while not self._received and self._websocket.state is State.OPEN:
            if not (data := self._stream.read(max_bytes, timeout)):
                break
            self._websocket.receive_data(data)
            for frame in self._websocket.events_received():
                if isinstance(frame, Frame) and frame.opcode in DATA_OPCODES:
                    self._take(frame)
            with contextlib.suppress(httpcore.WriteError):  # The kubelet may be gone already.
                self._flush(timeout)
        data = bytes(self._received[:max_bytes])
        del self._received[:max_bytes]
        return data

    def write(self, buffer: bytes, timeout: float | None = None) -> None:
        if self._websocket.state is not State.OPEN:
            raise httpcore.WriteError("the port-forward has ended")
        if buffer:
            self._websocket.send_binary(_DATA + buffer)
            self._flush(timeout)

    def close(self) -> None:
        self._upgraded.close()

    def get_extra_info(self, info: str) -> Any:
        """The pool drops an idle connection that is readable, which is one that has ended."""
        if info != "is_readable":
            return None
        return self._websocket.state is not State.OPEN or self._stream.get_extra_info(info)

    def _take(self, frame: Frame) -> None:
        self._message += frame.data
        if not frame.fin:
            return
        channel, data = self._message[:1], self._message[1:]
        self._message = b""
        if channel not in self._opened:
            self._opened.add(channel)
            data = data[2:]
        if channel == _DATA:
            self._received += data
        elif data and not self._received:
            raise httpcore.ReadError(data.decode(errors="replace"))

    def _flush(self, timeout: float | None) -> None:
        self._stream.write(b"".join(self._websocket.data_to_send()), timeout)
