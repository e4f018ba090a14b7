"""The objects that the controller makes. No pod runs here, so the tests report for them."""

import json

import pytest

from rampgate.cluster.labels import selector_of
from rampgate.cluster.routers.manifests import (
    ACCOUNTS,
    BUDGETS,
    LAST_STATUS_ANNOTATION,
    ROUTER_KINDS,
    mounted_in,
)
from rampgate.kube.calls import AUTOSCALERS, DEPLOYMENTS, PODS, ROLLOUTS, SERVICES, ApiCall, dig
from rampgate.spec.resources import Key
from tests.support.cluster import NAMESPACES
from tests.support.processes import eventually
from tests.support.router_pods import ROUTERS, pods_come_up, route, router_pod, served
from tests.support.tenant import LASTING, NAME

RUNS_ROUTERS = True
pytestmark = pytest.mark.usefixtures("controller")


def promoted(tenant, **candidate):
    tenant.apply(LASTING, stable=served(tenant, "v1"), candidate=served(tenant, "v2", **candidate))
    pods_come_up(tenant)
    tenant.until(run=1)
    tenant.command(promote={"run": 1, "reason": "test"})
    tenant.until(phase="Promoted")
    eventually(lambda: tenant.get(SERVICES))


def test_routers_come_up_behind_a_service_and_the_run_waits_for_them(tenant):
    tenant.apply(LASTING, stable=served(tenant, "v1"), candidate=served(tenant, "v2"))
    eventually(lambda: route(tenant) == (selector_of(tenant.key()), 80, 8080))
    assert "enteredAt" not in tenant.until(saying="No router pod is ready")["state"]["run"]
    deployment = pods_come_up(tenant)
    eventually(lambda: tenant.status()["state"]["run"]["enteredAt"])
    assert deployment["spec"]["replicas"] == 2
    assert tenant.get(BUDGETS, ROUTERS)["spec"]["maxUnavailable"] == 1

    restricted = {"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "restricted"}}}
    tenant.send(NAMESPACES.patch(Key("", tenant.namespace), restricted))
    pod = PODS.new(tenant.key("router"), spec=deployment["spec"]["template"]["spec"])
    assert tenant.send(ApiCall("POST", PODS.path(tenant.namespace, dryRun="All"), pod))


def test_a_router_may_watch_and_feed_its_own_rollout_alone(tenant):
    tenant.apply(LASTING, stable=served(tenant, "v1"))
    eventually(lambda: tenant.get(SERVICES))

    def may(*question):
        account = f"--as=system:serviceaccount:{tenant.namespace}:{ROUTERS}"
        return tenant.cluster.run(
            "auth", "can-i", *question, "-n", tenant.namespace, account
        ).stdout

    assert (
        may("watch", f"mr/{NAME}")
        == may("create", f"mr/{NAME}", "--subresource=evidence")
        == "yes\n"
    )
    assert may("watch", "mr/other") == may("create", "mr/other", "--subresource=evidence") == "no\n"
    assert may("patch", f"mr/{NAME}", "--subresource=status") == "no\n"


def test_edits_are_followed_and_drift_is_undone_without_fighting_the_autoscaler(tenant):
    def replicas():
        return tenant.get(DEPLOYMENTS, ROUTERS)["spec"]["replicas"]

    tenant.apply(LASTING, stable=served(tenant, "v1"))
    eventually(lambda: tenant.get(SERVICES))
    tenant.patch(DEPLOYMENTS, ROUTERS, {"spec": {"replicas": 0}})
    tenant.send(SERVICES.delete(tenant.key()))
    eventually(lambda: replicas() == 2 and tenant.get(SERVICES))

    router = {"replicas": 3, "port": 81, "autoscaling": {"maxReplicas": 9}}
    tenant.apply(LASTING, stable=served(tenant, "v1"), router=router)
    eventually(lambda: replicas() == 3 and route(tenant)[1] == 81)
    assert tenant.get(AUTOSCALERS, ROUTERS)["spec"]["minReplicas"] == 3
    tenant.patch(DEPLOYMENTS, ROUTERS, {"spec": {"replicas": 7}}, "scale")
    pods_come_up(tenant)
    tenant.apply(LASTING, stable=served(tenant, "v1"), router=router | {"port": 82})
    eventually(lambda: route(tenant)[1] == 82)
    assert replicas() == 7

    tenant.apply(LASTING, stable=served(tenant, "v1"))
    eventually(lambda: replicas() == 2 and not tenant.get(AUTOSCALERS, ROUTERS))


@pytest.mark.slow
def test_a_secret_is_mounted_before_it_is_needed_and_while_a_rollback_could_need_it(tenant):
    def with_secret(name):
        return served(tenant, name, headers={"x-api-key": {"secret": {"name": name, "key": "key"}}})

    tenant.apply(LASTING, stable=with_secret("v1"))
    pods_come_up(tenant)
    tenant.until(serving="v1")
    tenant.apply(LASTING, stable=with_secret("v2"))
    eventually(lambda: mounted_in(tenant.get(DEPLOYMENTS, ROUTERS)) == {"v1/key", "v2/key"})
    tenant.until(serving="v1", saying="mount the Secret v2/key")
    pods_come_up(tenant)
    tenant.until(serving="v2")
    eventually(lambda: pods_come_up(tenant) and tenant.condition("Ready") == "True")
    assert mounted_in(tenant.get(DEPLOYMENTS, ROUTERS)) == {"v1/key", "v2/key"}


def test_a_bake_keeps_the_secret_of_a_version_that_the_spec_has_dropped(tenant):
    headers = {"x-api-key": {"secret": {"name": "old", "key": "key"}}}
    candidate = served(tenant, "v2")
    tenant.apply(LASTING, stable=served(tenant, "v1", headers=headers), candidate=candidate)
    pods_come_up(tenant)
    eventually(lambda: tenant.status()["state"]["run"]["enteredAt"])
    tenant.command(promote={"run": 1, "reason": "test"})
    tenant.until(phase="Promoted")
    tenant.apply(LASTING, stable=candidate, router={"replicas": 3})
    eventually(lambda: tenant.get(DEPLOYMENTS, ROUTERS)["spec"]["replicas"] == 3)
    assert tenant.status()["bake"]
    assert mounted_in(tenant.get(DEPLOYMENTS, ROUTERS)) == {"old/key"}


def test_stable_keeps_its_old_secret_until_the_routers_have_the_new_one(tenant):
    def apply(secret):
        headers = {"x-api-key": {"secret": {"name": secret, "key": "key"}}}
        tenant.apply(LASTING, stable=served(tenant, "v1", headers=headers))

    def secret_of(status):
        return status["state"]["serving"]["backend"]["headers"]["x-api-key"]["secret"]["name"]

    apply("old")
    pods_come_up(tenant)
    apply("new")
    assert secret_of(tenant.until(saying="mount the Secret new/key")) == "old"
    eventually(lambda: "'optional': False" in str(tenant.get(DEPLOYMENTS, ROUTERS)["spec"]))
    pods_come_up(tenant)
    eventually(lambda: secret_of(tenant.status()) == "new")
    eventually(lambda: "'optional': False" not in str(tenant.get(DEPLOYMENTS, ROUTERS)["spec"]))


def test_objects_that_are_somebody_elses_are_left_alone(tenant):
    theirs = tenant.create(ACCOUNTS, ROUTERS)
    tenant.apply(LASTING, stable=served(tenant, "v1"))
    tenant.until(saying=f"the ServiceAccount {ROUTERS} is not Rampgate's")
    tenant.send(ROLLOUTS.delete(tenant.key()))
    eventually(lambda: not tenant.get(ROLLOUTS))
    assert tenant.get(ACCOUNTS, ROUTERS) == theirs


def test_a_backend_that_leads_back_to_the_routers_is_refused(tenant):
    tenant.apply(LASTING, stable=served(tenant, "v1"))
    tenant.apply(LASTING, "other", stable=served(tenant, NAME, create=False))
    address = eventually(lambda: tenant.get(SERVICES, "other") and tenant.get(SERVICES))["spec"][
        "clusterIP"
    ]
    alias = {"type": "ExternalName", "externalName": f"{NAME}.{tenant.namespace}.svc.cluster.local"}
    tenant.create(SERVICES, "alias", spec=alias)
    ways = [{"service": {"name": name}} for name in (NAME, "alias", "other")]
    ways += [
        {"url": f"http://{host}"} for host in (NAME, f"{NAME}.{tenant.namespace}.svc", address)
    ]
    for way in ways:
        tenant.apply(LASTING, stable=served(tenant, "v1"), candidate={"name": "loop"} | way)
        tenant.until(reason="InvalidSpec", run=0, saying="leads back to this rollout's routers")


def test_a_header_from_the_environment_is_refused_since_pods_have_none(tenant):
    tenant.apply(LASTING, stable=served(tenant, "v1", headers={"x-api-key": {"env": "KEY"}}))
    tenant.until(reason="InvalidSpec", saying="spec.stable.headers.x-api-key")


def test_a_pod_template_is_merged_and_a_run_waits_for_its_variable(tenant):
    key = {"name": "KEY", "valueFrom": {"secretKeyRef": {"name": "keys", "key": "v2"}}}
    mount = {"name": "authority", "mountPath": "/etc/authority"}
    pod = {
        "tolerations": [{"key": "gpu", "operator": "Exists"}],
        "nodeSelector": {"pool": "edge"},
        "volumes": [{"name": "authority", "configMap": {"name": "authority"}}],
        "containers": [{"name": "router", "env": [key], "volumeMounts": [mount]}],
    }
    metadata = {"labels": {"team": "search"}, "annotations": {"prometheus.io/scrape": "false"}}
    stable = served(tenant, "v1")
    tenant.apply(LASTING, stable=stable)
    pods_come_up(tenant)
    plain = router_pod(tenant)

    candidate = served(tenant, "v2", headers={"x-api-key": {"env": "KEY"}})
    router = {"podTemplate": {"metadata": metadata, "spec": pod}}
    tenant.apply(LASTING, stable=stable, candidate=candidate, router=router)
    waiting = tenant.until(run=1, saying="restarting to get the variable KEY")
    assert "enteredAt" not in waiting["state"]["run"]
    merged = eventually(lambda: router_pod(tenant) != plain and router_pod(tenant))
    for field, added in metadata.items():
        assert merged["metadata"][field] == plain["metadata"][field] | added
    assert all(merged["spec"][field] == pod[field] for field in ("tolerations", "nodeSelector"))
    assert [each["name"] for each in merged["spec"]["volumes"]] == ["tmp", "rampgate", "authority"]
    [container], [before] = merged["spec"]["containers"], plain["spec"]["containers"]
    added = {"env": [*before["env"], key], "volumeMounts": [*before["volumeMounts"], mount]}
    assert container == before | added

    tenant.apply(LASTING, stable=stable)
    eventually(lambda: router_pod(tenant) == plain)


@pytest.mark.parametrize(
    ("template", "saying"),
    [
        ({"metadata": {"labels": {"app": "v1"}}}, "would select the routers too"),
        ({"spec": {"tolerations": [{"operator": "Sometimes"}]}}, "Sometimes"),
        ({"spec": {"tolerations": [{"keyy": "gpu"}]}}, "keyy"),
    ],
)
def test_a_pod_template_that_cannot_work_changes_no_pod(tenant, template, saying):
    tenant.apply(LASTING, stable=served(tenant, "v1"))
    pods_come_up(tenant)
    plain = router_pod(tenant)
    tenant.apply(LASTING, stable=served(tenant, "v1"), router={"podTemplate": template})
    tenant.until(saying=saying, timeout=20)
    assert (tenant.condition("Ready"), router_pod(tenant)) == ("False", plain)


def test_deleting_the_rollout_hands_its_clients_to_the_promoted_version(tenant):
    promoted(tenant)
    address = tenant.get(SERVICES)["spec"]["clusterIP"]
    tenant.kubectl("delete", "mr", NAME)
    assert route(tenant) == ({"app": "v2"}, 80, "model")
    assert tenant.get(SERVICES)["spec"]["clusterIP"] == address
    assert not any(tenant.get(kind, ROUTERS) for kind in ROUTER_KINDS)


def test_routers_outlive_a_rollout_whose_version_only_they_can_call(tenant):
    promoted(tenant, body={"model": "small"})
    key = tenant.status()["state"]["key"]
    refused = tenant.cli("eject", NAME)
    assert (refused.returncode, "called with body" in refused.stderr) == (2, True), refused.stderr

    tenant.kubectl("delete", "mr", NAME)
    assert route(tenant)[0] == selector_of(tenant.key())
    template = tenant.get(DEPLOYMENTS, ROUTERS)["spec"]["template"]
    parting = dig(template, "metadata", "annotations", LAST_STATUS_ANNOTATION)
    assert json.loads(parting)["state"]["serving"]["backend"]["body"] == {"model": "small"}
    assert key not in parting
    eventually(lambda: any(event["reason"] == "LeftRunning" for event in tenant.events()))
