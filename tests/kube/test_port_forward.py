"""The way to the admin API, through a real API server to a stand-in for the kubelet."""

import contextlib
import json
import threading

import pytest
from websockets.sync.server import serve

from rampgate.cluster.rbac import ClusterAuthorizer
from rampgate.errors import UserError
from rampgate.kube.async_client import AsyncKubeClient
from rampgate.kube.calls import PODS, Kind
from rampgate.kube.client import KubeClient, load_credentials
from rampgate.kube.port_forward import admin_client
from rampgate.spec.resources import Key
from tests.kube.test_kubeconfig import CAROL, forms  # noqa: F401
from tests.support.cluster import SYSTEM
from tests.support.processes import eventually
from tests.support.proxies import ForwardProxy

NODES = Kind("v1", "Node", "nodes")
PORT = 8081
PADDING = 300_000


def forward(channels):
    """Plays the controller too, which answers with the token that it was shown."""
    for channel in (b"\0", b"\1"):
        channels.send(channel + PORT.to_bytes(2, "little"))
    for message in channels:
        token = message.partition(b"Bearer ")[2].partition(b"\r")[0].decode()
        body = json.dumps({"token": token, "padding": "x" * PADDING}).encode()
        channels.send(b"\0HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))


@pytest.fixture
def controller_pod(forms):  # noqa: F811
    send = forms.plane.api.send
    kubelet = serve(
        forward, "127.0.0.1", 0, ssl=forms.server_tls(), subprotocols=["v4.channel.k8s.io"]
    )
    with kubelet, contextlib.ExitStack() as stack:
        threading.Thread(target=kubelet.serve_forever, daemon=True).start()
        node, pod = Key("", "node"), Key(SYSTEM, "controller")
        status = {
            "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": kubelet.socket.getsockname()[1]}},
        }
        send(NODES.create(NODES.new(node, status=status)))
        stack.callback(send, NODES.delete(node))
        text = forms.plane.kubectl("-n", SYSTEM, "get", "deploy/rampgate-controller", "-o", "json")
        template = json.loads(text)["spec"]["template"]
        spec = template["spec"] | {"nodeName": "node", "terminationGracePeriodSeconds": 0}
        send(PODS.create(PODS.new(pod, template["metadata"], spec=spec)))
        stack.callback(send, PODS.delete(pod))
        ready = {"name": "controller", "ready": True}
        send(PODS.patch(pod, {"status": {"containerStatuses": [ready]}}, "status"))
        for name in ("carol", "dave"):
            user = {"kind": "User", "name": name}
            forms.plane.bind(SYSTEM, "rampgate-connect", user, "Role")
            forms.plane.bind("", "rampgate-ticket", user)
        yield


async def shown_as(plane, path):
    """The user that the controller takes a caller with this kubeconfig for."""
    api = KubeClient(load_credentials(path))
    with contextlib.ExitStack() as stack:
        admin = eventually(lambda: stack.enter_context(admin_client(api)), timeout=10)
        first, second = (eventually(lambda: admin.get("/").json(), timeout=10) for _ in range(2))
        assert first == second and len(first["padding"]) == PADDING
        async with AsyncKubeClient(load_credentials(plane.kubeconfig)) as reviewer:
            return await ClusterAuthorizer(reviewer).identify(first["token"])


@pytest.mark.usefixtures("controller_pod")
async def test_the_controller_sees_the_user_that_the_api_server_sees(forms):  # noqa: F811
    users = {
        "admin": forms.admin,
        "dave": forms.admin | {"as": "dave"},
        "carol": CAROL | forms.admin,
    }
    for name, user in users.items():
        assert await shown_as(forms.plane, forms.write(user)) == name


@pytest.mark.usefixtures("controller_pod")
@pytest.mark.parametrize("scheme", ["http", "socks5"])
async def test_it_goes_through_the_proxy_with_the_servers_name(forms, scheme):  # noqa: F811
    with ForwardProxy(scheme) as proxy:
        path = forms.write(CAROL, forms.named() | {"proxy-url": proxy.url})
        assert await shown_as(forms.plane, path) == "carol"


@pytest.mark.usefixtures("controller_pod")
def test_what_cannot_be_honoured_is_refused(forms):  # noqa: F811
    eve = {"kind": "User", "name": "eve"}
    forms.plane.kubectl("-n", SYSTEM, "create", "role", "look", "--verb=list", "--resource=pods")
    forms.plane.bind(SYSTEM, "look", eve, "Role")
    forms.plane.bind("", "rampgate-ticket", eve)
    with ForwardProxy("https", forms.server_tls()) as proxy:
        causes = {
            "may not port-forward": (forms.admin | {"as": "eve"},),
            "through an https:// proxy": (forms.admin, {"proxy-url": proxy.url}),
        }
        for cause, form in causes.items():
            api = KubeClient(load_credentials(forms.write(*form)))
            with pytest.raises(UserError, match=cause), admin_client(api) as admin:
                admin.get("/")
