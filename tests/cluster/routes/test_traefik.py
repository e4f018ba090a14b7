"""Whole rollouts behind a real Traefik, judged from its own metrics in a real Prometheus."""

import contextlib
import time
from dataclasses import dataclass
from pathlib import Path

import pytest
import yaml

from rampgate.cluster.routes.gateway_api import GRPC_ROUTE
from rampgate.kube.calls import DEPLOYMENTS, ROLLOUTS, SERVICES
from tests.support.cluster import ControlPlane
from tests.support.network_namespace import own_network
from tests.support.processes import eventually
from tests.support.programs import program
from tests.support.prometheus import Prometheus
from tests.support.routes import ROUTES, add_service, backend, ref, rule, weights
from tests.support.tenant import ControllerProcess, Tenant
from tests.support.traefik import PARENT, Clients, Model, RouterPod, Traefik

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

SHIPPED = yaml.safe_load((Path(__file__).parents[3] / "policies/gateway-traefik.yaml").read_text())
STAGES = [{"canary": {"percent": percent, "duration": "3s"}} for percent in (20, 50)]
BY_WEIGHTS = {
    "unit": {"request": {}},
    "guardrails": [each | {"margin": "8pp"} for each in SHIPPED["spec"]["guardrails"]],
    "stages": STAGES,
    "interval": "300ms",
}
BY_ROUTER = {
    "unit": {"header": "x-user-id"},
    "guardrails": [{"name": "errors", "errors": {}, "margin": "8pp"}],
    "stages": [{"shadow": {"percent": 100}}, *STAGES],
    "bake": "5s",
    "interval": "300ms",
}


@dataclass
class Servers:
    cluster: ControlPlane
    traefik: Traefik
    prometheus: Prometheus
    controller: ControllerProcess


@pytest.fixture(scope="module")
def servers(shared, tmp_path_factory):
    for name in ("etcd", "kube-apiserver", "kubectl", "traefik", "prometheus"):
        program(name)  # While there is still a network to fetch it from.
    folder = tmp_path_factory.mktemp("servers")
    with own_network(), ControlPlane(folder) as cluster:
        cluster.kubectl("apply", "--server-side", "-f", shared / "data/gateway-api")
        cluster.install()
        with Traefik(cluster) as traefik, Prometheus(folder, traefik.metrics) as prometheus:
            config = folder / "config.yaml"
            config.write_text(yaml.safe_dump({"prometheus": {"default": prometheus.settings()}}))
            with ControllerProcess(
                cluster, f"sqlite:///{folder}/db", f"--config={config}"
            ) as controller:
                yield Servers(cluster, traefik, prometheus, controller)


class Shop(Tenant):
    """v1 serves behind the gateway, v2 is as good, and v3 fails every other request."""

    def __init__(self, servers, stack, folder):
        super().__init__(servers.cluster, stack)
        self.models = {
            name: stack.enter_context(Model(name, failing))
            for name, failing in {"v1": 0, "v2": 0, "v3": 2}.items()
        }
        self.ports = {name: model.server_port for name, model in self.models.items()}
        for name, port in self.ports.items():
            add_service(self, f"bot-{name}", port)
        host = f"{self.namespace}.test"
        self.route = {"parentRefs": [PARENT], "hostnames": [host], "rules": self._rules()}
        self.create(ROUTES, "bot", spec=self.route)
        self.pod = stack.enter_context(RouterPod(self, servers.controller, folder))
        self.clients = stack.enter_context(Clients(servers.traefik.url, host))

    def _rules(self):
        added = {"add": [{"name": "x-team", "value": "bots"}]}
        filters = [{"type": "RequestHeaderModifier", "requestHeaderModifier": added}]
        return [
            rule("/", ref("bot-v1", port=self.ports["v1"]), filters=filters),
            rule("/preview", ref("bot-v2", port=self.ports["v2"])),
        ]

    def roll_out(self, policy, candidate, mode):
        stable, candidate = (backend(name, self.ports[name]) for name in ("v1", candidate))
        traffic = {"httpRoute": {"name": "bot"}, "mode": mode}
        self.apply(policy, stable=stable, candidate=candidate, traffic=traffic)

    def others(self):
        """All of the route but our rule's backends."""
        spec = self.get(ROUTES)["spec"]
        del spec["rules"][0]["backendRefs"]
        return spec

    def delete(self):
        self.send(ROLLOUTS.delete(self.key()))
        eventually(lambda: not self.get(ROLLOUTS))


@pytest.fixture
def shop(servers, tmp_path):
    with contextlib.ExitStack() as stack:
        yield Shop(servers, stack, tmp_path)
        print(servers.controller.process.output[-3000:])


@contextlib.contextmanager
def down(controller):
    controller.process.kill()
    try:
        yield
    finally:
        controller.start()


def test_by_weights_a_good_candidate_is_promoted_and_a_bad_one_rolled_back(shop):
    others = shop.others()
    shop.roll_out(BY_WEIGHTS, "v2", "weights")
    print(shop.until(phase="Promoted", serving="v2", timeout=120)["message"])
    shop.clients.only("v2")
    assert not shop.clients.failures()

    shop.roll_out(BY_WEIGHTS, "v3", "weights")
    print(shop.until(phase="RolledBack", reason="GuardrailBreached", timeout=120)["message"])
    shop.clients.only("v2")
    assert set(shop.clients.failures()) == {(500, "v3")}
    assert shop.others() == others
    assert not shop.get(DEPLOYMENTS, "bot-rampgate")
    print(len(shop.clients.answers), "requests;", shop.clients.failures())


def test_routers_enter_and_leave_the_path_with_no_failed_request(shop):
    others = shop.others()
    shop.roll_out(BY_ROUTER, "v2", "router")
    print(shop.until(phase="Promoted", serving="v2", timeout=180)["message"])
    shop.clients.only("v2", routed=False)
    eventually(lambda: shop.pod.process is None)
    assert {(200, "v1", True), (200, "v2", True)} <= set(shop.clients.answers)

    shop.roll_out(BY_ROUTER, "v3", "router")
    print(shop.until(phase="RolledBack", reason="GuardrailBreached", timeout=180)["message"])
    shop.clients.only("v2", routed=False)
    eventually(lambda: shop.pod.process is None)
    time.sleep(1)
    assert not shop.clients.failures()
    assert shop.others() == others
    assert shop.models["v3"].received[0].headers["x-team"] == "bots"
    print(len(shop.clients.answers), "requests;", shop.clients.failures())


@pytest.mark.parametrize("mode", ["weights", "router"])
def test_deleting_the_rollout_in_mid_run_leaves_the_route_on_the_serving_version(shop, mode):
    before = shop.get(ROUTES)
    policy = BY_WEIGHTS if mode == "weights" else BY_ROUTER
    shop.roll_out(policy | {"stages": [{"canary": {"percent": 50, "duration": "1h"}}]}, "v2", mode)
    eventually(lambda: (200, "v2", mode == "router") in shop.clients.answers, 120)
    shop.delete()
    shop.clients.only("v1")
    eventually(lambda: shop.pod.process is None)
    time.sleep(1)
    after = shop.get(ROUTES)
    assert (after["spec"], after["metadata"].get("annotations")) == (before["spec"], None)
    assert not shop.get(SERVICES)
    assert not shop.clients.failures()


def test_an_outage_of_prometheus_holds_the_run_even_across_a_restart(shop, servers):
    stages = [{"canary": {"percent": 50}}, {"approval": {}}]
    shop.roll_out(BY_WEIGHTS | {"stages": stages}, "v2", "weights")
    shop.until(reason="AwaitingApproval", timeout=120)
    servers.prometheus.stop()
    try:
        shop.until(saying="Prometheus default cannot be reached")
        shop.command(approve={"run": 1})
        shop.until(reason="QueryFailed", commands=None)
        with down(servers.controller):
            pass
        time.sleep(3)
        print(shop.until(phase="Holding", saying="cannot be reached")["message"])
        assert weights(shop.get(ROUTES)) == {"bot-v1": 50, "bot-v2": 50}
    finally:
        servers.prometheus.start()
    shop.until(phase="Promoted", timeout=120)
    assert not shop.clients.failures()


def test_by_weights_a_rollback_needs_no_controller(shop, servers):
    lasting = BY_WEIGHTS | {"stages": [{"canary": {"percent": 50, "duration": "1h"}}]}
    shop.roll_out(lasting, "v2", "weights")
    eventually(lambda: (200, "v2", False) in shop.clients.answers)
    with down(servers.controller):
        done = shop.cli("rollback", "bot")
        assert (done.returncode, "100% to bot-v1" in done.stdout) == (0, True), done
        shop.clients.only("v1")
    shop.until(phase="RolledBack")
    assert weights(shop.get(ROUTES)) == {"bot-v1": 1}
    assert not shop.clients.failures()


def test_after_the_routers_have_left_a_rollback_needs_no_controller(shop, servers):
    shop.roll_out(BY_ROUTER | {"stages": STAGES[1:]}, "v2", "router")
    shop.until(phase="Promoted", timeout=180)
    shop.clients.only("v2", routed=False)
    with down(servers.controller):
        assert shop.cli("rollback", "bot").returncode == 0
        shop.clients.only("v1", routed=False)
    shop.until(phase="RolledBack", serving="v1")
    assert not shop.clients.failures()


def test_the_real_schema_takes_a_grpc_route_with_a_mirror(shop):
    """Traefik does not mirror, so only the API server's answer is checked."""
    kind, ports = GRPC_ROUTE.kind, shop.ports
    rules = [{"matches": [{"method": {"service": "inference.GRPCInferenceService"}}]}]
    rules[0]["backendRefs"] = [ref("bot-v1", port=ports["v1"])]
    spec = {"parentRefs": [PARENT], "hostnames": ["grpc.test"], "rules": rules}
    before = shop.create(kind, "bot", spec=spec)["spec"]
    shop.apply(
        BY_WEIGHTS | {"stages": [{"shadow": {"percent": 2.5}}, *STAGES]},
        stable=backend("v1", ports["v1"]),
        candidate=backend("v2", ports["v2"]),
        traffic={"grpcRoute": {"name": "bot"}, "mode": "weights", "requestMirror": True},
    )
    (mirror,) = eventually(lambda: shop.get(kind)["spec"]["rules"][0]["filters"])
    assert mirror["requestMirror"]["fraction"] == {"numerator": 25, "denominator": 1000}
    generation = shop.get(kind)["metadata"]["generation"]
    time.sleep(2)
    assert shop.get(kind)["metadata"]["generation"] == generation
    shop.delete()
    assert shop.get(kind)["spec"] == before
