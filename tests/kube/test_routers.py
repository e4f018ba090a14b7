"""The objects that the controller makes. No pod runs here, so the tests report for them."""

import json

import pytest

from rampgate.cluster.routers.manifests import (
    ACCOUNTS,
    BUDGETS,
    PARTING_NOTE,
    ROUTER_KINDS,
    mounted_in,
    selector_of,
)
from rampgate.kube.calls import AUTOSCALERS, DEPLOYMENTS, PODS, ROLLOUTS, SERVICES, ApiCall, dig
from rampgate.spec.resources import Key
from tests.support.cluster import NAMESPACES
from tests.support.processes import eventually
from tests.support.tenant import LASTING, NAME

RUNS_ROUTERS = True
ROUTERS = f"{NAME}-rampgate"
pytestmark = pytest.mark.usefixtures("controller")


def served(site, name, create=True, **fields):
    """A backend whose Service selects `app: NAME`."""
    if create and not site.get(SERVICES, name):
        service(site, name, name)
    return {"name": name, "service": {"name": name, "port": 8000}} | fields


def service(site, name, app, port=8000):
    ports = [{"name": "web", "port": port, "targetPort": "model"}]
    return site.create(SERVICES, name, spec={"selector": {"app": app}, "ports": ports})


def route(site, name=NAME):
    spec = site.get(SERVICES, name)["spec"]
    return spec["selector"], spec["ports"][0]["port"], spec["ports"][0]["targetPort"]


def pods_come_up(site):
    def report():
        found = site.get(DEPLOYMENTS, ROUTERS)
        count = found["spec"]["replicas"]
        status = dict.fromkeys(("replicas", "updatedReplicas", "readyReplicas"), count)
        status["observedGeneration"] = found["metadata"]["generation"]
        return site.patch(DEPLOYMENTS, ROUTERS, {"status": status}, "status")

    return eventually(report)


def promoted(site, **candidate):
    site.apply(LASTING, stable=served(site, "v1"), candidate=served(site, "v2", **candidate))
    pods_come_up(site)
    site.until(run=1)
    site.command(promote={"run": 1, "reason": "test"})
    site.until(phase="Promoted")
    eventually(lambda: site.get(SERVICES))


def test_routers_come_up_behind_a_service_and_the_run_waits_for_them(site):
    site.apply(LASTING, stable=served(site, "v1"), candidate=served(site, "v2"))
    eventually(lambda: route(site) == (selector_of(site.key()), 80, 8080))
    assert "enteredAt" not in site.until(saying="No router pod is ready")["state"]["run"]
    deployment = pods_come_up(site)
    eventually(lambda: site.status()["state"]["run"]["enteredAt"])
    assert deployment["spec"]["replicas"] == 2
    assert site.get(BUDGETS, ROUTERS)["spec"]["maxUnavailable"] == 1

    restricted = {"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "restricted"}}}
    site.send(NAMESPACES.patch(Key("", site.namespace), restricted))
    pod = PODS.new(site.key("router"), spec=deployment["spec"]["template"]["spec"])
    assert site.send(ApiCall("POST", PODS.path(site.namespace, dryRun="All"), pod))


def test_a_router_may_watch_and_feed_its_own_rollout_alone(site):
    site.apply(LASTING, stable=served(site, "v1"))
    eventually(lambda: site.get(SERVICES))

    def may(*question):
        account = f"--as=system:serviceaccount:{site.namespace}:{ROUTERS}"
        return site.cluster.run("auth", "can-i", *question, "-n", site.namespace, account).stdout

    assert (
        may("watch", f"mr/{NAME}")
        == may("create", f"mr/{NAME}", "--subresource=evidence")
        == "yes\n"
    )
    assert may("watch", "mr/other") == may("create", "mr/other", "--subresource=evidence") == "no\n"
    assert may("patch", f"mr/{NAME}", "--subresource=status") == "no\n"


def test_edits_are_followed_and_drift_is_undone_without_fighting_the_autoscaler(site):
    def replicas():
        return site.get(DEPLOYMENTS, ROUTERS)["spec"]["replicas"]

    site.apply(LASTING, stable=served(site, "v1"))
    eventually(lambda: site.get(SERVICES))
    site.patch(DEPLOYMENTS, ROUTERS, {"spec": {"replicas": 0}})
    site.send(SERVICES.delete(site.key()))
    eventually(lambda: replicas() == 2 and site.get(SERVICES))

    router = {"replicas": 3, "port": 81, "autoscaling": {"maxReplicas": 9}}
    site.apply(LASTING, stable=served(site, "v1"), router=router)
    eventually(lambda: replicas() == 3 and route(site)[1] == 81)
    assert site.get(AUTOSCALERS, ROUTERS)["spec"]["minReplicas"] == 3
    site.patch(DEPLOYMENTS, ROUTERS, {"spec": {"replicas": 7}}, "scale")
    pods_come_up(site)
    site.apply(LASTING, stable=served(site, "v1"), router=router | {"port": 82})
    eventually(lambda: route(site)[1] == 82)
    assert replicas() == 7

    site.apply(LASTING, stable=served(site, "v1"))
    eventually(lambda: replicas() == 2 and not site.get(AUTOSCALERS, ROUTERS))


@pytest.mark.slow
def test_a_secret_is_mounted_before_it_is_needed_and_while_a_rollback_could_need_it(site):
    def with_secret(name):
        return served(site, name, headers={"x-api-key": {"secret": {"name": name, "key": "key"}}})

    site.apply(LASTING, stable=with_secret("v1"))
    pods_come_up(site)
    site.until(serving="v1")
    site.apply(LASTING, stable=with_secret("v2"))
    eventually(lambda: mounted_in(site.get(DEPLOYMENTS, ROUTERS)) == {"v1/key", "v2/key"})
    site.until(serving="v1", saying="mount the Secret v2/key")
    pods_come_up(site)
    site.until(serving="v2")
    eventually(lambda: pods_come_up(site) and site.condition("Ready") == "True")
    assert mounted_in(site.get(DEPLOYMENTS, ROUTERS)) == {"v1/key", "v2/key"}


def test_stable_keeps_its_old_secret_until_the_routers_have_the_new_one(site):
    def apply(secret):
        headers = {"x-api-key": {"secret": {"name": secret, "key": "key"}}}
        site.apply(LASTING, stable=served(site, "v1", headers=headers))

    def secret_of(status):
        return status["state"]["serving"]["backend"]["headers"]["x-api-key"]["secret"]["name"]

    apply("old")
    pods_come_up(site)
    apply("new")
    assert secret_of(site.until(saying="mount the Secret new/key")) == "old"
    eventually(lambda: "'optional': False" in str(site.get(DEPLOYMENTS, ROUTERS)["spec"]))
    pods_come_up(site)
    eventually(lambda: secret_of(site.status()) == "new")
    eventually(lambda: "'optional': False" not in str(site.get(DEPLOYMENTS, ROUTERS)["spec"]))


def test_objects_that_are_somebody_elses_are_left_alone(site):
    theirs = site.create(ACCOUNTS, ROUTERS)
    site.apply(LASTING, stable=served(site, "v1"))
    site.until(saying=f"the ServiceAccount {ROUTERS} is not Rampgate's")
    site.send(ROLLOUTS.delete(site.key()))
    eventually(lambda: not site.get(ROLLOUTS))
    assert site.get(ACCOUNTS, ROUTERS) == theirs


def test_a_backend_that_leads_back_to_the_routers_is_refused(site):
    site.apply(LASTING, stable=served(site, "v1"))
    site.apply(LASTING, "other", stable=served(site, NAME, create=False))
    address = eventually(lambda: site.get(SERVICES, "other") and site.get(SERVICES))["spec"][
        "clusterIP"
    ]
    alias = {"type": "ExternalName", "externalName": f"{NAME}.{site.namespace}.svc.cluster.local"}
    site.create(SERVICES, "alias", spec=alias)
    ways = [{"service": {"name": name}} for name in (NAME, "alias", "other")]
    ways += [{"url": f"http://{host}"} for host in (NAME, f"{NAME}.{site.namespace}.svc", address)]
    for way in ways:
        site.apply(LASTING, stable=served(site, "v1"), candidate={"name": "loop"} | way)
        site.until(reason="InvalidSpec", run=0, saying="leads back to this rollout's routers")


def test_a_header_from_the_environment_is_refused_since_pods_have_none(site):
    site.apply(LASTING, stable=served(site, "v1", headers={"x-api-key": {"env": "KEY"}}))
    site.until(reason="InvalidSpec", saying="spec.stable.headers.x-api-key")


def test_a_service_is_taken_only_by_adopt_and_given_back_by_eject(site):
    before = service(site, NAME, "v1", port=443)
    site.apply(LASTING, stable=served(site, "v1", create=False))
    site.until(saying=f"`rampgate adopt {NAME}`")
    early = site.cli("adopt", NAME, "--timeout=1s")
    assert (early.returncode, "0 ready pods" in early.stderr) == (2, True), early.stderr
    assert site.get(SERVICES) == before

    pods_come_up(site)
    assert site.cli("adopt", NAME).returncode == 0
    assert route(site) == (selector_of(site.key()), 443, 8080)
    assert route(site, "v1") == ({"app": "v1"}, 8000, "model")
    eventually(lambda: site.condition("Ready") == "True")

    # GitOps puts the old selector back.
    site.patch(SERVICES, NAME, {"spec": {"selector": {"app": "v1"}}})
    eventually(lambda: route(site) == (selector_of(site.key()), 443, 8080))

    assert site.cli("eject", NAME).returncode == 0
    eventually(lambda: site.get(DEPLOYMENTS, ROUTERS)["spec"]["replicas"] == 0)
    site.until(saying="was ejected")
    assert site.get(SERVICES)["spec"] == before["spec"]


def test_adopt_refuses_a_service_that_is_also_the_backend(site):
    site.apply(LASTING, stable=served(site, "v1"))
    refused = site.cli("adopt", NAME, "--service=v1")
    assert (refused.returncode, "would lead back" in refused.stderr) == (2, True), refused.stderr
    assert route(site, "v1") == ({"app": "v1"}, 8000, "model")


def test_deleting_the_rollout_hands_its_clients_to_the_promoted_version(site):
    promoted(site)
    address = site.get(SERVICES)["spec"]["clusterIP"]
    site.kubectl("delete", "mr", NAME)
    assert route(site) == ({"app": "v2"}, 80, "model")
    assert site.get(SERVICES)["spec"]["clusterIP"] == address
    assert not any(site.get(kind, ROUTERS) for kind in ROUTER_KINDS)


def test_routers_outlive_a_rollout_whose_version_only_they_can_call(site):
    promoted(site, body={"model": "small"})
    key = site.status()["state"]["key"]
    refused = site.cli("eject", NAME)
    assert (refused.returncode, "called with body" in refused.stderr) == (2, True), refused.stderr

    site.kubectl("delete", "mr", NAME)
    assert route(site)[0] == selector_of(site.key())
    template = site.get(DEPLOYMENTS, ROUTERS)["spec"]["template"]
    parting = dig(template, "metadata", "annotations", PARTING_NOTE)
    assert json.loads(parting)["state"]["serving"]["backend"]["body"] == {"model": "small"}
    assert key not in parting
    eventually(lambda: any(event["reason"] == "LeftRunning" for event in site.events()))
