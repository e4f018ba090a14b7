"""The controller and the commands on a real API server. The test plays the gateway."""

import contextlib
import threading
import time

import pytest
import yaml

from rampgate.cluster.routes.ownership import OWNERSHIP_ANNOTATION
from rampgate.kube.calls import DEPLOYMENTS, ROLLOUTS, SERVICES, Kind
from rampgate.spec.resources import Key
from tests.support.processes import eventually
from tests.support.prometheus import Exporter, Prometheus
from tests.support.provider_runs import threshold
from tests.support.routes import ROUTES, add_service, backend, ref, rule, set_endpoint, weights
from tests.support.tenant import ControllerProcess, RouterProcess, Tenant

DEFINITIONS = Kind(
    "apiextensions.k8s.io/v1", "CustomResourceDefinition", "customresourcedefinitions"
)
LASTING = {
    "unit": {"request": {}},
    "guardrails": [threshold('max(load{namespace="{{namespace}}"}) or vector(0)')],
    "stages": [{"canary": {"percent": 10, "duration": "1h"}}],
    "interval": "300ms",
}
BRIEF = LASTING | {"stages": [{"canary": {"percent": 10}}]}
SPLIT = {"bot-v1": 90, "bot-v2": 10}


def define_routes(plane):
    """A stand-in for the Gateway API's definition, which takes any field."""
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    group, version = ROUTES.api_version.split("/")
    served = {"name": version, "served": True, "storage": True, "schema": schema}
    spec = {
        "group": group,
        "scope": "Namespaced",
        "names": {"kind": ROUTES.name, "plural": ROUTES.plural},
        "versions": [served | {"subresources": {"status": {}}}],
    }
    notes = {"annotations": {"api-approved.kubernetes.io": "unapproved, for tests"}}
    body = DEFINITIONS.new(Key("", f"{ROUTES.plural}.{group}"), notes, spec=spec)
    plane.api.send(DEFINITIONS.apply(body))
    eventually(lambda: plane.api.send(ROUTES.list()))


@pytest.fixture(scope="module")
def exporter():
    with Exporter() as running:
        yield running


@pytest.fixture(scope="module")
def controller(cluster, exporter, tmp_path_factory):
    define_routes(cluster)
    folder = tmp_path_factory.mktemp("routes")
    with Prometheus(folder, exporter.url) as prometheus:
        servers = {
            "default": prometheus.settings(namespaces=["test-*"]),
            "private": prometheus.settings(namespaces=["payments"]),
            "wrong": prometheus.settings(url=exporter.url),
        }
        (config := folder / "config.yaml").write_text(yaml.safe_dump({"prometheus": servers}))
        with ControllerProcess(cluster, f"sqlite:///{folder}/db", f"--config={config}") as running:
            yield running


class Shop(Tenant):
    def __init__(self, plane, stack):
        super().__init__(plane, stack)
        for name in ("bot-v1", "bot-v2"):
            add_service(self, name)
        rules = [rule("/", ref("bot-v1", 1), future={"a": 1}), rule("/try", ref("bot-v2"))]
        self.original = {"hostnames": ["bot.test"], "rules": rules}
        self.create(ROUTES, "bot", {"annotations": {"team": "bots"}}, spec=self.original)
        self.also = []
        self.accepting, self._stop = True, threading.Event()
        gateway = threading.Thread(target=self._accept)
        gateway.start()
        stack.callback(gateway.join)
        stack.callback(self._stop.set)

    def _accept(self):
        accepted = 0
        while not self._stop.wait(0.1):
            generation = self.get(ROUTES)["metadata"]["generation"]
            if self.accepting and (generation, also := self.also) != accepted:
                answers = [{"type": "Accepted", "status": "True"}, *also]
                conditions = [each | {"observedGeneration": generation} for each in answers]
                status = {"parents": [{"conditions": conditions}]}
                self.patch(ROUTES, "bot", {"status": status}, "status")
                accepted = generation, also

    def roll_out(self, policy=LASTING, mode="weights", **more):
        traffic = {"httpRoute": {"name": "bot"}, "mode": mode}
        spec = {"stable": backend("v1"), "candidate": backend("v2"), "traffic": traffic} | more
        self.apply(policy, **{field: value for field, value in spec.items() if value})

    def sends(self, expected):
        eventually(lambda: weights(self.get(ROUTES)) == expected, interval=0.1)

    def has_begun(self):
        return "enteredAt" in self.status()["state"]["run"]

    def routers(self):
        return self.get(DEPLOYMENTS, "bot-rampgate")["spec"]["replicas"]

    def start_routers(self):
        found = eventually(lambda: self.get(DEPLOYMENTS, "bot-rampgate"))
        status = dict.fromkeys(("replicas", "readyReplicas", "updatedReplicas"), 2)
        status["observedGeneration"] = found["metadata"]["generation"]
        self.patch(DEPLOYMENTS, "bot-rampgate", {"status": status}, "status")
        set_endpoint(self, "bot")

    def is_as_it_was(self):
        route = self.get(ROUTES)
        return (route["spec"], route["metadata"]["annotations"]) == (
            self.original,
            {"team": "bots"},
        )


@pytest.fixture
def shop(cluster, controller):
    with contextlib.ExitStack() as stack:
        yield Shop(cluster, stack)
        print(controller.process.output[-3000:])


@pytest.mark.parametrize(
    ("kind", "fault", "cause"),
    [
        ("ResolvedRefs", "False", "cannot reach one of its backends (no grant)"),
        ("PartiallyInvalid", "True", "has dropped some of its rules (no grant)"),
    ],
)
def test_a_route_that_is_accepted_in_part_is_not_followed(shop, kind, fault, cause):
    shop.also = [{"type": kind, "status": fault, "message": "no grant"}]
    shop.roll_out()
    shop.until(saying=cause)
    assert not shop.has_begun()
    shop.also = []
    shop.sends(SPLIT)
    eventually(shop.has_begun)


def test_weights_that_gitops_resets_are_put_back_and_its_other_edits_stay(shop):
    shop.roll_out()
    shop.sends(SPLIT)
    rules = [rule("/new", ref("other")), *shop.original["rules"]]

    def replace():
        metadata = {"resourceVersion": shop.get(ROUTES)["metadata"]["resourceVersion"]}
        return shop.send(ROUTES.replace(ROUTES.new(shop.key(), metadata, spec={"rules": rules})))

    eventually(replace)
    eventually(lambda: weights(shop.get(ROUTES), 1) == SPLIT)
    rules[1] = rules[1] | {"backendRefs": [ref("bot-v1", 90), ref("bot-v2", 10)]}
    assert shop.get(ROUTES)["spec"] == {"rules": rules}
    assert shop.status()["run"] == 1


def test_a_promotion_outlasts_a_reset_and_the_deletion_of_the_rollout(shop):
    shop.roll_out(BRIEF)
    shop.until(phase="Promoted")
    shop.sends({"bot-v2": 1})
    shop.patch(ROUTES, "bot", {"spec": shop.original})
    shop.sends({"bot-v2": 1})
    shop.send(ROLLOUTS.delete(shop.key()))
    eventually(lambda: not shop.get(ROLLOUTS))
    shop.original["rules"][0]["backendRefs"] = [ref("bot-v2", 1)]
    assert shop.is_as_it_was()


def test_taking_traffic_out_of_the_spec_gives_the_route_back(shop):
    shop.roll_out()
    shop.sends(SPLIT)
    shop.roll_out(traffic=None)
    eventually(shop.is_as_it_was)


def test_a_breach_moves_the_route_even_while_the_spec_is_invalid(shop, exporter):
    shop.roll_out()
    shop.sends(SPLIT)
    shop.roll_out(candidate=backend("v2", path="/v2"))
    shop.until(saying="spec.candidate.path: needs a router")
    exporter.add({f'load{{namespace="{shop.namespace}"}}': 2})
    shop.until(phase="RolledBack", saying="above its max")
    shop.sends({"bot-v1": 1})


def test_a_candidate_with_no_endpoint_gets_no_weight(shop):
    set_endpoint(shop, "bot-v2", ready=False)
    shop.roll_out()
    shop.until(phase="Holding", saying="bot-v2 has no ready endpoint")
    assert not shop.has_begun()
    set_endpoint(shop, "bot-v2")
    shop.sends(SPLIT)
    set_endpoint(shop, "bot-v2", ready=False)
    shop.sends({"bot-v1": 1})
    shop.until(saying="bot-v2 has no ready endpoint")


def test_a_route_that_no_gateway_accepts_never_promotes(shop):
    eventually(lambda: shop.get(ROUTES).get("status"))
    shop.accepting = False
    shop.roll_out(BRIEF)
    shop.sends(SPLIT)
    shop.until(phase="Holding", saying="no gateway has accepted")
    shop.accepting = True
    shop.until(phase="Promoted")


def test_a_mistyped_stable_moves_nothing_and_can_be_corrected(shop):
    shop.roll_out(stable=backend("v1", port=81), candidate=None)
    shop.until(saying="bot-v1 has no port 81")
    assert shop.is_as_it_was()
    shop.roll_out()
    shop.sends(SPLIT)


@pytest.mark.parametrize(
    ("server", "words"),
    [("private", "is not open to"), ("other", "no prometheus named"), ("wrong", "not a query's")],
)
def test_no_traffic_moves_without_a_prometheus_to_judge_it(shop, server, words):
    metric = threshold("up")
    metric["prometheus"]["server"] = server
    shop.roll_out(LASTING | {"guardrails": [metric]})
    shop.until(saying=words)
    assert shop.get(ROUTES)["spec"] == shop.original


def test_a_run_begins_only_once_the_route_leads_to_ready_routers(shop):
    eventually(lambda: shop.get(ROUTES).get("status"))
    shop.accepting = False
    shop.roll_out(mode="router")
    shop.until(phase="Holding", saying="No router pod is ready")
    assert (weights(shop.get(ROUTES)), shop.has_begun()) == ({"bot-v1": 1}, False)
    shop.start_routers()
    shop.sends({"bot": 1})
    shop.until(saying="no gateway has accepted")
    assert not shop.has_begun()
    shop.accepting = True
    eventually(shop.has_begun)
    set_endpoint(shop, "bot", ready=False)
    shop.sends({"bot-v1": 1})


@pytest.mark.slow
def test_routers_stop_only_after_the_gateway_has_left_them(shop):
    shop.roll_out(mode="router")
    shop.start_routers()
    eventually(shop.has_begun)
    shop.accepting = False
    shop.command(rollback={})
    shop.sends({"bot-v1": 1})
    time.sleep(13)
    assert shop.routers() == 2
    shop.accepting = True
    eventually(lambda: shop.routers() == 0)
    assert shop.condition("Reconciling") == "False"


@pytest.mark.slow
def test_routers_whose_service_had_clients_before_the_route_keep_running(shop):
    shop.roll_out(candidate=None, traffic=None)
    shop.start_routers()
    eventually(lambda: shop.get(SERVICES))
    shop.roll_out(mode="router", candidate=None)
    eventually(lambda: OWNERSHIP_ANNOTATION in shop.get(ROUTES)["metadata"]["annotations"])
    time.sleep(13)
    assert shop.routers() == 2
    shop.kubectl("label", "service", "bot", "rampgate.dev/route-only=true")
    eventually(lambda: shop.routers() == 0)
    shop.roll_out(candidate=None, traffic=None)
    eventually(lambda: "rampgate.dev/route-only" not in shop.get(SERVICES)["metadata"]["labels"])
    assert shop.routers() == 2


@pytest.mark.slow
def test_a_candidate_is_scaled_down_only_after_the_route_has_left_it(shop):
    labels = {"app": "v2"}
    pods = {"metadata": {"labels": labels}, "spec": {"containers": [{"name": "m", "image": "m"}]}}
    spec = {"replicas": 1, "selector": {"matchLabels": labels}, "template": pods}
    shop.create(DEPLOYMENTS, "v2", spec=spec)
    counts = ("observedGeneration", "replicas", "readyReplicas", "updatedReplicas")
    shop.patch(DEPLOYMENTS, "v2", {"status": dict.fromkeys(counts, 1)}, "status")
    shop.roll_out(candidate=backend("v2", workload={"name": "v2", "replicas": 1}))
    shop.sends(SPLIT)
    shop.accepting = False
    shop.command(rollback={})
    time.sleep(13)
    assert shop.get(DEPLOYMENTS, "v2")["spec"]["replicas"] == 1
    shop.accepting = True
    eventually(lambda: shop.get(DEPLOYMENTS, "v2")["spec"]["replicas"] == 0)


def test_deleting_the_rollout_removes_its_routers_and_their_service(shop):
    shop.roll_out(mode="router")
    eventually(lambda: shop.get(SERVICES))
    shop.send(ROLLOUTS.delete(shop.key()))
    eventually(lambda: not shop.get(ROLLOUTS))
    assert shop.is_as_it_was()
    assert not (shop.get(SERVICES) or shop.get(DEPLOYMENTS, "bot-rampgate"))


def test_a_serving_version_that_needs_a_router_keeps_it_in_the_path(shop):
    shop.roll_out(mode="router", stable=backend("v1", body={"model": "a"}), candidate=None)
    shop.start_routers()
    shop.sends({"bot": 1})
    shop.send(ROLLOUTS.delete(shop.key()))
    eventually(lambda: not shop.get(ROLLOUTS))
    assert (weights(shop.get(ROUTES)), shop.routers()) == ({"bot": 1}, 2)


@pytest.mark.slow
def test_rollback_writes_the_route_with_the_controller_down_or_says_that_it_cannot(
    shop, controller
):
    shop.roll_out()
    shop.sends(SPLIT)
    on_call = shop.cluster.account(shop.namespace, "rampgate-viewer")
    shop.kubectl("create", "role", "commands", "--verb=patch", "--resource=modelrollouts/status")
    shop.cluster.bind(
        shop.namespace, "commands", {"kind": "ServiceAccount", "name": on_call}, "Role"
    )
    controller.process.kill()
    try:
        denied = shop.cli(
            "rollback", "bot", kubeconfig=shop.cluster.kubeconfig_of(shop.namespace, on_call)
        )
        assert (denied.returncode > 0, "no traffic moves" in denied.stderr) == (True, True), denied
        assert weights(shop.get(ROUTES)) == SPLIT
        done = shop.cli("rollback", "bot")
        assert (done.returncode, weights(shop.get(ROUTES))) == (0, {"bot-v1": 1}), done
    finally:
        controller.start()
    shop.until(phase="RolledBack")
    assert shop.get(ROUTES)["spec"] == shop.original


@pytest.mark.slow
def test_routers_stay_in_the_path_for_the_bake_and_then_leave(shop, controller, tmp_path):
    shop.roll_out(LASTING | {"bake": "20s"}, mode="router")
    shop.start_routers()
    eventually(shop.has_begun)
    with RouterProcess(shop, controller.url, tmp_path):
        shop.command(promote={"run": 1, "reason": "test"})
        shop.until(phase="Promoted")
        time.sleep(13)
        assert shop.status()["bake"]
        assert (weights(shop.get(ROUTES)), shop.routers()) == ({"bot": 1}, 2)
        eventually(lambda: "bake" not in shop.status(), timeout=90)
        shop.sends({"bot-v2": 1})
        eventually(lambda: shop.routers() == 0)


def test_with_no_router_ready_the_route_follows_a_bakes_return(shop):
    shop.roll_out(mode="router")
    shop.start_routers()
    eventually(shop.has_begun)
    shop.command(promote={"run": 1, "reason": "test"})
    shop.until(phase="Promoted")
    set_endpoint(shop, "bot", ready=False)
    shop.sends({"bot-v2": 1})
    breach = {"metric": "errors", "abandoned": False, "time": time.time(), "usual": 0, "seen": 1}
    shop.patch(ROLLOUTS, "bot", {"status": {"state": {"bake": {"breach": breach}}}}, "status")
    shop.sends({"bot-v1": 1})
    shop.until(phase="Promoted", serving="v1")
