"""The on-call page's commands as they are written, under on-call's role, with no controller."""

import json
import re
import shlex
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from rampgate.kube.calls import ROLLOUTS
from rampgate.kube.rollouts import KubeRollouts, status_of
from rampgate.spec.status import CommandSet, Veto
from tests.cluster.routes.test_manager import define_routes
from tests.support.lifecycle import ManagedRollout
from tests.support.processes import eventually, rampgate
from tests.support.routes import ROUTES, backend, ref, rule, weights
from tests.support.tenant import LASTING, ControllerProcess, RouterProcess

PAGE = (Path(__file__).parents[2] / "docs/on-call.md").read_text().replace("\\\n", "")
COMMANDS = re.findall(r"(?:^|`)(kubectl [^`#\n]*)", PAGE, re.MULTILINE)
CLAIMED = {"annotations": {"rampgate.dev/claims": "{}", "team": "bots"}}
MIRROR = {"type": "RequestMirror", "requestMirror": {"backendRef": ref("bot-v2")}}
SIGN_IN = {"type": "ExtensionRef", "extensionRef": {"name": "sign-in"}}


class OnCall:
    def __init__(self, tenant):
        self.tenant = tenant
        account = tenant.cluster.account(tenant.namespace, "rampgate-on-call")
        self.kubeconfig = tenant.cluster.kubeconfig_of(tenant.namespace, account)
        asked = ("auth", "can-i", "patch", "modelrollouts", "--subresource=status")
        eventually(lambda: tenant.kubectl(*asked, kubeconfig=self.kubeconfig))

    def run(self, words, *more):
        """The page's one command that has these words."""
        [line] = {
            line for line in COMMANDS if words in line and ("--to" in line) == ("--to" in words)
        }
        names = {"prod": self.tenant.namespace, "NAME": more and more[0]}
        _, *arguments = (names.get(word, word) for word in shlex.split(line))
        if arguments[0] == "rampgate":
            return rampgate(*arguments[1:], "--kubeconfig", self.kubeconfig)
        return self.tenant.cluster.run(*arguments, kubeconfig=self.kubeconfig)

    def succeeds(self, words, *more):
        done = self.run(words, *more)
        assert done.returncode == 0, done.stderr
        return done.stdout


@pytest.fixture
def on_call(tenant):
    return OnCall(tenant)


def leave_status(tenant, managed):
    """As a controller has left it that is now down."""
    tenant.send(ROLLOUTS.apply(ROLLOUTS.new(tenant.key(), spec=managed.rollout)))
    tenant.patch(ROLLOUTS, "bot", {"status": managed.status.dump()}, "status")


def test_each_command_on_the_page_works_through_routers(tenant, on_call, tmp_path):
    controller = ControllerProcess(tenant.cluster, f"sqlite:///{tmp_path}/db", "--external-routers")
    tenant.apply(LASTING, stable=tenant.backend("v1"), candidate=tenant.backend("v2"))
    with controller, RouterProcess(tenant, controller.url, tmp_path) as router:
        eventually(lambda: set(router.arms()) == {"v1", "v2"})
        assert "paused" in on_call.succeeds("rampgate pause")
        on_call.succeeds("rampgate resume")
        assert "serving v1" in on_call.succeeds("rampgate status")
        assert "v2" in on_call.succeeds("get modelrollouts")
        eventually(lambda: "RunStarted" in on_call.succeeds("describe").partition("Events:")[2])

        for run, words in enumerate(["rampgate rollback", "patch modelrollout"], start=1):
            eventually(lambda: set(router.arms()) == {"v1", "v2"})
            controller.__exit__()
            refused = on_call.run("--to", "nonsense")
            assert (refused.returncode, set(router.arms())) == (1, {"v1", "v2"})
            assert "choose from v1" in refused.stderr
            on_call.succeeds(words)
            eventually(lambda: set(router.arms()) == {"v1"})
            controller.start()
            results = tenant.until(phase="RolledBack", run=run)["results"]
            assert [each["outcome"] for each in results[-2:]] == ["refused", "applied"]
            on_call.succeeds("rampgate retry")


@pytest.mark.parametrize("promoted", [False, True])
@pytest.mark.parametrize("by", ["rampgate", "kubectl"])
def test_a_route_that_leads_straight_to_the_models_is_moved(tenant, on_call, by, promoted):
    define_routes(tenant.cluster)
    traffic = {"httpRoute": {"name": "bot"}, "mode": "router" if promoted else "weights"}
    managed = ManagedRollout(stable=backend("v1"), candidate=backend("v2"))
    managed.look()
    if promoted:
        managed.command(promote={"run": 1, "reason": "for the test"})
        managed.status = managed.status.replace(state=managed.status.state.replace(bake=None))
    managed.rollout["traffic"] = traffic
    leave_status(tenant, managed)
    refs = [ref("bot-v2")] if promoted else [ref("bot-v1", 90), ref("bot-v2", 10)]
    claims = {"annotations": {"rampgate.dev/claims": '{"bot": {"rules": {"0": ""}}}'}}
    tenant.create(ROUTES, "bot", claims, spec={"rules": [rule("/", *refs)]})
    if by == "rampgate":
        assert "100% to bot-v1" in on_call.succeeds("rampgate rollback")
    else:
        for words in ("patch modelrollout", "get httproute", "patch httproute"):
            on_call.succeeds(words)
    assert [name for name, weight in weights(tenant.get(ROUTES)).items() if weight] == ["bot-v1"]


def test_on_call_may_change_only_the_backends_of_a_claimed_route(tenant, on_call):
    define_routes(tenant.cluster)
    spec = {"hostnames": ["a.test"], "rules": [rule("/", ref("bot-v1"), filters=[SIGN_IN, MIRROR])]}
    tenant.create(ROUTES, "bot", CLAIMED, spec=spec)
    tenant.create(ROUTES, "shop", spec=spec)

    def allowed(changes, name="bot"):
        patch = ("patch", "httproute", name, "--type=merge", "--dry-run=server")
        arguments = ("-n", tenant.namespace, *patch, "-p", json.dumps(changes))
        done = tenant.cluster.run(*arguments, kubeconfig=on_call.kubeconfig)
        assert done.returncode == 0 or "you may change" in done.stderr, done.stderr
        return done.returncode == 0

    def with_rule(*refs, path="/", filters=(SIGN_IN,)):
        return {"spec": {"rules": [rule(path, *refs, filters=filters)]}}

    eventually(lambda: not allowed(with_rule(ref("bot-v0")), "shop"))
    assert allowed(with_rule(ref("bot-v0")))
    assert not allowed({"spec": {"hostnames": ["b.test"]}})
    assert not allowed({"spec": {"hostnames": None}})
    assert not allowed({"metadata": {"annotations": {"team": None}}})
    assert not allowed(with_rule(ref("bot-v1"), path="/other"))
    assert not allowed(with_rule(ref("bot-v1"), filters=()))
    assert not allowed(with_rule(ref("bot-v1", filters=[MIRROR])))
    assert not allowed(with_rule(ref("bot-v1", namespace="other")))
    tenant.patch(ROUTES, "shop", {"spec": {"hostnames": ["b.test"]}})


def test_a_rollback_that_needs_the_controller_does_not_claim_to_have_worked(tenant, on_call):
    managed = ManagedRollout()
    state = managed.promote({"name": "v2", "url": "http://v2"}).state
    parked = state.replace(earlier=(state.earlier[0].replace(parked_replicas=1),), bake=None)
    managed.status = managed.status.replace(state=parked)
    leave_status(tenant, managed)
    done = on_call.run("rampgate rollback")
    assert done.returncode == 2
    assert "v2 serves until the controller has scaled v1 up" in " ".join(done.stderr.split())


def test_senders_at_once_lose_no_command(tenant):
    managed = ManagedRollout(candidate={"name": "v2", "url": "http://v2"})
    managed.look()
    leave_status(tenant, managed)

    def send(number):
        rollouts = KubeRollouts(tenant.cluster.kubeconfig, namespace=tenant.namespace)
        for _ in range(2):
            rollouts.command("bot", CommandSet(veto=Veto(id=str(number))))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(send, range(8)))
    managed.status = status_of(tenant.get(ROLLOUTS))
    results = managed.look().results
    assert sorted((each.id, each.outcome) for each in results) == [
        (str(n), "applied") for n in range(8)
    ]
