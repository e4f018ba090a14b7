"""What `kubectl apply` takes, and what it refuses, with no controller running, on the oldest and
the newest Kubernetes that the docs name."""

import copy
import re
from pathlib import Path

import pytest
import yaml

from rampgate.errors import UserError
from rampgate.kube.calls import POLICIES, ROLLOUTS, ApiCall, ApiRefused
from rampgate.kube.client import KubeClient, load_credentials
from rampgate.spec.load import parse
from rampgate.spec.policy import PolicySpec
from rampgate.spec.rollout import RolloutSpec
from tests.support.cluster import MANIFESTS, ControlPlane
from tests.support.processes import eventually
from tests.support.programs import NEWEST_KUBERNETES, OLDEST_KUBERNETES
from tests.support.tenant import QUICK

STABLE = {"name": "v1", "service": {"name": "v1", "port": 8000}}
ROLLOUT = {"policy": "bot", "stable": STABLE}
WINS = {"name": "won", "outcome": {"event": "won"}, "better": "higher", "effect": "3pp"}
FORMS = {POLICIES: (PolicySpec, QUICK), ROLLOUTS: (RolloutSpec, ROLLOUT)}


@pytest.fixture(scope="module", params=[OLDEST_KUBERNETES, NEWEST_KUBERNETES])
def cluster(request, tmp_path_factory):
    with ControlPlane(tmp_path_factory.mktemp("cluster"), request.param) as plane:
        plane.install()
        assert plane.api.send(ApiCall("GET", "/version"))["minor"] == request.param[2:]
        yield plane


def canaries(*percents):
    return {"stages": [{"canary": {"percent": percent}} for percent in percents]}


def guardrail(**fields):
    return {"guardrails": [{"name": "g"} | fields]}


def submit(tenant, kind, changes):
    body = kind.new(tenant.key(), spec=copy.deepcopy(FORMS[kind][1]) | changes)
    path = kind.path(tenant.namespace, dryRun="All", fieldValidation="Strict")
    return tenant.send(ApiCall("POST", path, body))["spec"]


def test_the_docs_name_the_versions_that_are_tested():
    text = " ".join((MANIFESTS.parent / "docs/install.md").read_text().split())
    assert f"tested on {OLDEST_KUBERNETES} and {NEWEST_KUBERNETES}" in text


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        (POLICIES, canaries("0.5%", 1.5, "5 %", 50, 100)),
        (POLICIES, {"stages": [{"shadow": {"duration": 0, "warmup": "1h 30m"}}, {"approval": {}}]}),
        (POLICIES, {"unit": {"request": {}}, "primary": WINS | {"baseline": 0.42}}),
        (POLICIES, guardrail(errors={"statuses": [429, "5xx"]}, margin=0.01)),
        (POLICIES, guardrail(name="qualité/é 1", latency={"percentile": 99.9}, margin="50ms")),
        (POLICIES, guardrail(prometheus={"query": "up", "min": 1})),
        (POLICIES, guardrail(judge={"question": "Good?", "sample": "5%"}, margin="2pp")),
        (POLICIES, guardrail(label={"jsonPath": "$.a", "positive": [True]}, margin="2pp")),
        (POLICIES, guardrail(check={"violatesSchema": {"schema": {"$defs": {}}}}, margin="2pp")),
        (POLICIES, {"stages": [{"preflight": {"cases": [{"name": "a", "messages": [{"b": 1}]}]}}]}),
        (ROLLOUTS, {"stable": STABLE | {"path": "/v1", "body": {"model": "a", "top": {"k": 1}}}}),
        (ROLLOUTS, {"stable": STABLE | {"path": {"/a": "/b"}, "timeout": "1.5s"}}),
        (ROLLOUTS, {"stable": STABLE | {"headers": {"a": "b", "x-api-key": {"env": "KEY"}}}}),
        (ROLLOUTS, {"candidate": {"name": "v2", "url": "HTTPS://[::1]:8/a/"}, "scaleDownAfter": 0}),
        (ROLLOUTS, {"candidate": STABLE, "router": {"resources": {"limits": {"cpu": 2}}}}),
    ],
)
def test_what_a_file_may_say_applies_and_comes_back_unchanged(tenant, kind, changes):
    model, base = FORMS[kind]
    assert parse(model, submit(tenant, kind, changes)) == parse(model, base | changes)


@pytest.mark.parametrize(
    ("kind", "changes", "cause"),
    [
        (POLICIES, {"guardrail": []}, 'unknown field "spec.guardrail"'),
        (POLICIES, {"unit": {"header": "a", "cookie": "b"}}, "spec.unit.*exactly one of header"),
        (POLICIES, {"stages": [{"approval": None}]}, r"stages\[0\].*write \{\}"),
        (POLICIES, {"stages": [{"approval": {}}]}, "tests nothing"),
        (POLICIES, {"deadline": 7}, "spec.deadline.*needs a unit"),
        (POLICIES, {"deadline": "7 days"}, "spec.deadline"),
        (POLICIES, canaries(5, 150), "percent.*less than or equal to 100"),
        (POLICIES, canaries(0), "percent.*greater than 0"),
        (POLICIES, canaries(25, "5%"), "canary shares must rise"),
        (POLICIES, canaries(5, 5), "canary shares must rise"),
        (POLICIES, canaries(100), "at or below 50"),
        (POLICIES, {"stages": QUICK["stages"][::-1]}, "the order must be"),
        (POLICIES, guardrail(errors={}), "g needs a margin"),
        (POLICIES, guardrail(outcome={"event": "a"}, margin="1pp"), "better.*higher or lower"),
        (POLICIES, guardrail(cost={}, margin="5%"), "protocol.*openai or anthropic"),
        (POLICIES, {"guardrails": QUICK["guardrails"] * 2}, "two metrics have one name"),
        (POLICIES, {"primary": WINS | {"margin": "1pp"}}, "one of effect"),
        (POLICIES, {"method": "fixed"}, "sized by the primary"),
        (ROLLOUTS, {"stable": {"name": "v1"}}, "spec.stable.*exactly one of service, url"),
        (ROLLOUTS, {"stable": {"name": "v1", "url": "model:8000"}}, "url.*must be an address"),
        (ROLLOUTS, {"stable": {"name": "v1", "url": "http://a:b@c"}}, "no credentials"),
        (ROLLOUTS, {"candidate": STABLE | {"service": {"name": "v2"}}}, "candidate.name.*rename"),
        (ROLLOUTS, {"candidate": STABLE | {"headers": {"Authorization": "a"}}}, "a credential"),
        (ROLLOUTS, {"router": {"autoscaling": {"maxReplicas": 1}}}, "at least replicas"),
    ],
)
def test_a_common_mistake_is_refused_at_the_door_as_it_is_in_a_file(tenant, kind, changes, cause):
    model, base = FORMS[kind]
    with pytest.raises(UserError):
        parse(model, base | changes)
    with pytest.raises(ApiRefused, match=cause):
        submit(tenant, kind, changes)


def test_every_shipped_policy_applies(tenant):
    folder = Path(__file__).parents[2] / "policies"
    applied = tenant.kubectl("apply", "--dry-run=server", "-f", folder)
    assert len(applied.splitlines()) >= len(list(folder.glob("*.yaml"))) >= 5


def test_a_rollout_that_no_controller_has_seen_does_not_look_healthy(tenant):
    tenant.apply(QUICK, stable=STABLE)
    assert tenant.status() == {"observedGeneration": -1}
    assert tenant.kubectl("get", "mr").split()[:3] == ["NAME", "READY", "PHASE"]


def test_on_call_may_write_commands_and_nothing_else_in_status(tenant):
    tenant.apply(QUICK, stable=STABLE)
    account = tenant.cluster.account(tenant.namespace, "rampgate-on-call")
    api = KubeClient(load_credentials(tenant.cluster.kubeconfig_of(tenant.namespace, account)))

    def patch(**status):
        return api.send(ROLLOUTS.patch(tenant.key(), {"status": status}, "status"))

    assert eventually(lambda: patch(commands={"rollback": {}}), timeout=10)
    with pytest.raises(ApiRefused, match="and nothing else in status"):
        patch(serving="v0")


@pytest.mark.parametrize("overlay", ["openshift", "ha"])
def test_an_install_for_openshift_or_ipv6_fixes_no_id_and_no_address_family(cluster, overlay):
    rendered = cluster.kubectl("kustomize", MANIFESTS / overlay)
    assert "--admin=[::]:8081" in rendered
    assert not re.search(r"runAsUser|runAsGroup|fsGroup|0\.0\.0\.0|ipFamilies", rendered)
    cluster.kubectl("apply", "--dry-run=server", "--warnings-as-errors", "-k", MANIFESTS / overlay)


def test_the_high_availability_overlay_meets_the_restricted_pod_security_level(cluster):
    rendered = yaml.safe_load_all(cluster.kubectl("kustomize", MANIFESTS / "ha"))
    kinds = {item["kind"]: item for item in rendered}
    assert kinds["Deployment"]["spec"]["replicas"] == 2
    assert "PersistentVolumeClaim" not in kinds
    cluster.kubectl("apply", "--dry-run=server", "--warnings-as-errors", "-k", MANIFESTS / "ha")
