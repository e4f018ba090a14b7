"""Two arms must be two versions. The tests play the EndpointSlice controller."""

import pytest

from rampgate.cluster.endpoints import SERVICE_LABEL, SLICES
from rampgate.kube.calls import DEPLOYMENTS, SERVICES
from tests.cluster.test_workloads import report
from tests.support.processes import eventually
from tests.support.tenant import LASTING

APP = {"app": "bot"}
V1, V2 = (APP | {"version": name} for name in ("v1", "v2"))


def service(tenant, name, selector, pods=(), target=8000, **fields):
    ports = [{"name": "http", "port": 80, "targetPort": target}]
    tenant.create(SERVICES, name, spec={"selector": selector, "ports": ports})
    list_pods(tenant, name, pods, target)
    return {"name": name, "service": {"name": name}} | fields


def list_pods(tenant, name, pods, port=8000, namespace=None):
    target = {"kind": "Pod", "namespace": namespace or tenant.namespace}
    endpoints = [
        {"addresses": [f"10.0.0.{n}"], "targetRef": target | {"name": pod}}
        for n, pod in enumerate(pods, 1)
    ]
    fields = {"endpoints": endpoints, "ports": [{"name": "http", "port": port}]}
    labels = {"labels": {SERVICE_LABEL: name}}
    tenant.send(SLICES.apply(SLICES.new(tenant.key(name), labels, addressType="IPv4", **fields)))


def deploy(tenant, name, labels):
    pod = {"metadata": {"labels": labels}, "spec": {"containers": [{"name": "m", "image": name}]}}
    tenant.create(DEPLOYMENTS, name, spec={"selector": {"matchLabels": labels}, "template": pod})
    report(tenant, name, 1)
    return {"name": name}


def select(tenant, name, selector):
    tenant.patch(SERVICES, name, {"spec": {"selector": selector}})


def has_begun(tenant):
    return "enteredAt" in tenant.status()["state"]["run"]


def test_a_candidate_that_differs_only_in_name_is_refused(tenant, controller):
    stable = service(tenant, "v1", V1, ["v1-a"])
    tenant.apply(LASTING, stable=stable, candidate=stable | {"name": "v2"})
    tenant.until(reason="InvalidSpec", run=0, saying="v2 is called exactly as v1 is")
    tenant.apply(LASTING, stable=stable, candidate=stable | {"name": "v2", "body": {"model": "b"}})
    eventually(lambda: has_begun(tenant))
    tenant.command(rollback={})
    assert not tenant.until(phase="RolledBack").get("warnings")


@pytest.mark.parametrize("address", [{"service": {"name": "v2"}}, {"url": "http://v2"}])
def test_no_stage_begins_while_the_arms_reach_the_same_pods(tenant, controller, address):
    stable = service(tenant, "v1", APP, ["v1-a", "v2-a", "v2-b"])
    service(tenant, "v2", {"version": "v2"}, ["v2-a", "v2-b"])
    tenant.apply(LASTING, stable=stable, candidate={"name": "v2"} | address)
    status = tenant.until(phase="Holding", saying="both reach the pods v2-a and v2-b")
    assert "selector matches only its own pods" in status["message"]
    tenant.command(promote={"run": 1, "reason": "test"})
    eventually(lambda: not tenant.status().get("commands"))
    assert (has_begun(tenant), tenant.status()["serving"]) == (False, "v1")
    list_pods(tenant, "v1", ["v1-a"])
    eventually(lambda: has_begun(tenant))
    list_pods(tenant, "v1", ["v1-a", "v2-b"])
    tenant.until(run=2, phase="Holding", saying="v1 and v2 both reach the pod v2-b")
    assert not has_begun(tenant)


def test_a_selector_holds_the_run_before_the_shared_pods_are_listed(tenant, controller):
    stable = service(tenant, "v1", APP, ["v1-a"])
    candidate = service(tenant, "v2", {"version": "v2"}, ["new"], workload=deploy(tenant, "v2", V2))
    tenant.apply(LASTING, stable=stable, candidate=candidate)
    tenant.until(phase="Holding", saying="both reach the pods of Deployment v2")
    select(tenant, "v1", V1)
    eventually(lambda: has_begun(tenant))


def test_two_ports_of_one_pod_are_two_versions(tenant, controller):
    stable = service(tenant, "v1", APP, ["both"])
    tenant.apply(LASTING, stable=stable, candidate=service(tenant, "v2", APP, ["both"], 9000))
    eventually(lambda: has_begun(tenant))


def test_a_shared_ingress_is_no_shared_pod(tenant, controller):
    stable, candidate = (service(tenant, name, None) for name in ("v1", "v2"))
    for name in ("v1", "v2"):
        list_pods(tenant, name, ["ingress"], namespace="gateways")
    tenant.apply(LASTING, stable=stable, candidate=candidate)
    eventually(lambda: has_begun(tenant))


@pytest.mark.parametrize("has_workload", [True, False])
def test_rejected_pods_that_still_serve_are_a_warning_until_they_stop(
    tenant, controller, has_workload
):
    stable = service(tenant, "v1", APP, ["v1-a", "v2-a"])
    workload = {"workload": deploy(tenant, "v2", V2)} if has_workload else {}
    tenant.apply(LASTING, stable=stable, candidate=service(tenant, "v2", V2, ["v2-a"], **workload))
    tenant.until(run=1)
    tenant.command(rollback={})
    warning = "v2 was rolled back, but the Service v1 still selects the pod v2-a"
    tenant.until(phase="RolledBack", saying=warning)
    tenant.apply(LASTING, stable=stable)
    tenant.until(saying=warning, reason="RejectedPodsServe")
    assert tenant.condition("Ready") == "False"
    select(tenant, "v1", V1)
    list_pods(tenant, "v1", ["v1-a"])
    eventually(lambda: not tenant.status().get("warnings"))


def test_a_rejected_service_that_selects_too_much_harms_nobody(tenant, controller):
    stable = service(tenant, "v1", V1, ["v1-a"])
    tenant.apply(LASTING, stable=stable, candidate=service(tenant, "v2", APP, ["v1-a", "v2-a"]))
    tenant.until(phase="Holding", saying="both reach the pod v1-a")
    tenant.command(rollback={})
    assert not tenant.until(phase="RolledBack").get("warnings")
