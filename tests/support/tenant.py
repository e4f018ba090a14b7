"""A namespace with model servers, and Rampgate's processes under their own service accounts."""

import contextlib
import itertools
import threading
from collections import Counter

import httpx
import pytest

from rampgate.kube.async_client import AsyncKubeClient
from rampgate.kube.calls import POLICIES, ROLLOUTS, Kind, dig
from rampgate.kube.client import load_credentials
from rampgate.spec.resources import Key
from tests.support.cluster import SYSTEM
from tests.support.models import ModelServer, Reply
from tests.support.processes import RAMPGATE, Process, eventually, free_port, rampgate

NAME = "bot"
EVENTS = Kind("events.k8s.io/v1", "Event", "events")
QUICK = {
    "unit": {"header": "x-user-id"},
    "guardrails": [{"name": "errors", "errors": {}, "margin": "20pp"}],
    "stages": [{"shadow": {"percent": 100}}, {"canary": {"percent": 50}}],
    "interval": "200ms",
}
LASTING = QUICK | {"stages": [{"canary": {"percent": 50, "duration": "1h"}}]}
"""A run that stays at 50%."""


class ControllerProcess:
    def __init__(self, cluster, database, *arguments):
        self.url = f"http://127.0.0.1:{free_port()}"
        kubeconfig = cluster.kubeconfig_of(SYSTEM, "rampgate-controller")
        self._command = (
            *(RAMPGATE, "controller", f"--admin={self.url[7:]}", f"--database={database}"),
            *(f"--kubeconfig={kubeconfig}", *arguments),
        )

    def start(self):
        self.process = Process(*self._command)
        _await_answer(self.process, f"{self.url}/readyz")

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.process.__exit__()


class RouterProcess:
    def __init__(self, tenant, controller, folder, api_port=None):
        self.url, self._health = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        account = tenant.cluster.account(tenant.namespace, "rampgate-router")
        user = {"token": tenant.cluster.token_of(tenant.namespace, account)}
        self._command = (
            *(RAMPGATE, "router", NAME, f"--listen={self.url[7:]}", "--workers=1"),
            *(f"--metrics={self._health[7:]}", f"--controller={controller}"),
            f"--cache={folder / f'routing-{account}.json'}",
            f"--kubeconfig={tenant.cluster.write_kubeconfig(user, tenant.namespace, api_port)}",
        )
        self._client = httpx.Client(timeout=30, verify=False)

    def start(self):
        self.process = Process(*self._command)
        _await_answer(self.process, f"{self._health}/readyz")

    def ask(self, user):
        """The name of the backend that answers."""
        answer = self._client.post(f"{self.url}/predict", json={}, headers={"x-user-id": str(user)})
        return answer.headers["x-rampgate-backend"]

    def arms(self, users=40):
        return [self.ask(user) for user in range(users)]

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self._client.close()
        self.process.__exit__()


def _await_answer(process, url):
    try:
        eventually(
            lambda: process.popen.poll() is not None or httpx.get(url, verify=False).is_success,
            timeout=90,
            interval=0.2,
        )
        assert process.popen.poll() is None
    except BaseException:
        process.__exit__()
        raise


class NewUsers:
    """New users, one after another, for as long as the `with` block lasts."""

    _users = itertools.count(1000)

    def __init__(self, router):
        self.answers = Counter()
        self._router, self._stop = router, threading.Event()
        self._thread = threading.Thread(target=self._send)

    def _send(self):
        while not self._stop.wait(0.005):
            self.answers[self._router.ask(next(self._users))] += 1

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stop.set()
        self._thread.join()


class Tenant:
    def __init__(self, cluster, stack):
        self.cluster, self.namespace, self._stack = cluster, cluster.new_namespace(), stack
        self.send = cluster.api.send
        self.servers = {}
        stack.callback(self._clear)

    def key(self, name=NAME):
        return Key(self.namespace, name)

    def backend(self, name, status=200, **fields):
        if name not in self.servers:
            server = ModelServer(lambda request: Reply({"prediction": 1}, status))
            self.servers[name] = self._stack.enter_context(server)
        return {"name": name, "url": self.servers[name].url} | fields

    def documents(self, policy, name=NAME, **rollout):
        return [
            POLICIES.new(self.key(name), spec=policy),
            ROLLOUTS.new(self.key(name), spec={"policy": name} | rollout),
        ]

    def apply(self, policy, name=NAME, **rollout):
        policy, rollout = self.documents(policy, name, **rollout)
        self.send(POLICIES.apply(policy))
        self.send(ROLLOUTS.apply(rollout))

    def get(self, kind, name=NAME):
        return self.send(kind.get(self.key(name)))

    def create(self, kind, name, metadata=None, **fields):
        return self.send(kind.create(kind.new(self.key(name), metadata, **fields)))

    def patch(self, kind, name, changes, subresource=""):
        return self.send(kind.patch(self.key(name), changes, subresource))

    def status(self, name=NAME):
        return self.get(ROLLOUTS, name)["status"]

    def command(self, **commands):
        self.patch(ROLLOUTS, NAME, {"status": {"commands": commands}}, "status")

    def until(self, name=NAME, saying="", timeout=60, **fields):
        """The first status of the present spec that has these values, and `saying` in a message."""

        def matching():
            rollout = self.get(ROLLOUTS, name)
            status = rollout["status"]
            shown = {field: value for field, value in status.items() if field != "state"}
            assert status["observedGeneration"] == rollout["metadata"]["generation"], shown
            assert {field: status.get(field) for field in fields} == fields, shown
            assert saying in str(shown), shown
            return status

        return eventually(matching, timeout, interval=0.1)

    def condition(self, kind, name=NAME):
        return next(c["status"] for c in self.status(name)["conditions"] if c["type"] == kind)

    def events(self):
        events = self.send(EVENTS.list(self.namespace))["items"]
        return sorted(events, key=lambda event: event["eventTime"])

    def kubectl(self, *arguments, **options):
        return self.cluster.kubectl("-n", self.namespace, *arguments, **options)

    def cli(self, *arguments, kubeconfig=None, admin=None):
        if admin:
            place = ("-n", self.namespace, "--server", admin.url)
            return rampgate(*arguments, *place, env={"RAMPGATE_TOKEN": self.cluster.token})
        place = ("-n", self.namespace, "--kubeconfig", kubeconfig or self.cluster.kubeconfig)
        return rampgate(*arguments, *place)

    def _clear(self):
        """A controller serves all namespaces, and the next test's should not be busy with ours."""
        for rollout in self.send(ROLLOUTS.list(self.namespace))["items"]:
            name = dig(rollout, "metadata", "name")
            self.send(ROLLOUTS.delete(self.key(name)))
            if dig(rollout, "metadata", "finalizers"):
                self.cluster.run(
                    *("-n", self.namespace, "patch", "modelrollout", name, "--type=merge"),
                    '-p={"metadata":{"finalizers":null}}',
                )


@pytest.fixture
def tenant(cluster):
    with contextlib.ExitStack() as stack:
        yield Tenant(cluster, stack)


@pytest.fixture
async def api(cluster):
    async with AsyncKubeClient(load_credentials(cluster.kubeconfig)) as api:
        yield api


@pytest.fixture(scope="module")
def controller(request, cluster, tmp_path_factory):
    """It runs router pods only for a module that sets RUNS_ROUTERS."""
    database = f"sqlite:///{tmp_path_factory.mktemp('controller')}/rampgate.db"
    arguments = () if hasattr(request.module, "RUNS_ROUTERS") else ("--external-routers",)
    with ControllerProcess(cluster, database, *arguments) as running:
        yield running
