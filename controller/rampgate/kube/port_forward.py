"""An HTTP client for the controller's admin API, through the API server's port-forward.

The caller's token travels in it, so nothing that a tenant can write may say where it leads. The
controller's namespace is read from its ClusterRoleBinding, which only an administrator can change.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import httpcore
import httpx
from httpcore._backends.sync import SyncStream
from kubernetes.client.exceptions import ApiException
from kubernetes.stream.ws_client import portforward_call

from rampgate.errors import Unreachable, UserError
from rampgate.kube.calls import PODS, ApiRefused, Kind, Object, dig, key_of
from rampgate.kube.certificate_tokens import TokenSource
from rampgate.kube.client import KubeClient
from rampgate.spec.resources import Key

_BINDINGS = Kind("rbac.authorization.k8s.io/v1", "ClusterRoleBinding", "clusterrolebindings")
_BINDING = Key("", "rampgate-controller")
_CONTROLLERS = "app.kubernetes.io/name=rampgate,app.kubernetes.io/component=controller"


@contextlib.contextmanager
def admin_client(api: KubeClient) -> Iterator[httpx.Client]:
    backend = _PortForward(api)
    backend.find_pod()  # So that a missing controller or right is told before any request.
    transport = httpx.HTTPTransport()
    transport._pool = httpcore.ConnectionPool(network_backend=backend, keepalive_expiry=2)
    tokens = TokenSource(api)

    def sign(request: httpx.Request) -> httpx.Request:
        request.headers["Authorization"] = f"Bearer {tokens.token()}"
        return request

    client = httpx.Client(base_url="http://localhost", transport=transport, auth=sign, timeout=60)
    with contextlib.closing(tokens), client:
        yield client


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
        credentials = self._api.credentials
        ports = (port for each in pod["spec"]["containers"] for port in each.get("ports", ()))
        number = next((port["containerPort"] for port in ports if port.get("name") == "admin"), 0)
        url = credentials.server + PODS.path(*key_of(pod), "portforward", ports=number)
        headers = credentials.headers() | {"sec-websocket-protocol": "v4.channel.k8s.io"}
        try:
            forward = portforward_call(credentials.configuration, "GET", url, headers=headers)
        except ApiException as error:
            cause = str(error.reason).partition(" -+-")[0]
            if "403" in cause:
                raise UserError(
                    f"you may not port-forward to the controller; {self._remedy}"
                ) from None
            raise Unreachable(f"cannot port-forward to {key_of(pod)}: {cause}") from None
        return SyncStream(forward.socket(number))
