"""Workloads, as decisions see and scale them. The tests report for their pods."""

import pytest

from rampgate.cluster.workloads import WorkloadWatch, template_of
from rampgate.kube.calls import AUTOSCALERS, DEPLOYMENTS, Kind
from rampgate.spec.backend import Workload
from rampgate.spec.resources import Key
from tests.support.processes import eventually
from tests.support.tenant import LASTING, RouterProcess

DEFINITIONS = Kind(
    "apiextensions.k8s.io/v1", "CustomResourceDefinition", "customresourcedefinitions"
)
POOLS = Kind("models.example/v1", "ModelPool", "modelpools")


def template(name, image="model:1", **annotations):
    return {
        "metadata": {"labels": {"app": name}, "annotations": annotations},
        "spec": {"containers": [{"name": "model", "image": image}]},
    }


def deployed(tenant, name, pods, **workload):
    spec = {"replicas": pods, "selector": {"matchLabels": {"app": name}}}
    tenant.create(DEPLOYMENTS, name, spec=spec | {"template": template(name)})
    report(tenant, name, pods)
    return tenant.backend(name, workload={"name": name} | workload)


def report(tenant, name, ready):
    status = dict.fromkeys(("replicas", "updatedReplicas", "readyReplicas"), ready)
    status["observedGeneration"] = tenant.get(DEPLOYMENTS, name)["metadata"]["generation"]
    tenant.patch(DEPLOYMENTS, name, {"status": status}, "status")


def replicas(tenant, name):
    return tenant.get(DEPLOYMENTS, name)["spec"]["replicas"]


def test_a_candidate_is_scaled_then_served_then_drained_then_scaled_down(
    tenant, controller, tmp_path
):
    tenant.apply(
        LASTING, stable=tenant.backend("v1"), candidate=deployed(tenant, "v2", 0, replicas=8)
    )
    with RouterProcess(tenant, controller.url, tmp_path) as router:
        eventually(lambda: replicas(tenant, "v2") == 4)
        assert set(router.arms()) == {"v1"}
        report(tenant, "v2", 4)
        eventually(lambda: "v2" in router.arms())
        tenant.command(rollback={})
        eventually(lambda: replicas(tenant, "v2") == 0)
        assert set(router.arms()) == {"v1"}


def test_a_candidate_that_never_became_ready_is_rolled_back_at_once(tenant, controller):
    tenant.apply(
        LASTING,
        stable=tenant.backend("v1"),
        candidate=tenant.backend("v2", workload={"name": "v2"}),
    )
    tenant.until(run=1)
    tenant.command(rollback={})
    tenant.until(phase="RolledBack")


def test_a_rollback_to_a_scaled_down_version_scales_it_up_first(tenant, controller, tmp_path):
    versions = {"stable": deployed(tenant, "v1", 2), "candidate": deployed(tenant, "v2", 2)}
    tenant.apply(LASTING | {"bake": "0s"}, scaleDownAfter="0s", **versions)
    with RouterProcess(tenant, controller.url, tmp_path) as router:
        tenant.command(promote={"run": 1, "reason": "test"})
        eventually(lambda: replicas(tenant, "v1") == 0)
        report(tenant, "v1", 0)
        tenant.command(rollback={})
        eventually(lambda: replicas(tenant, "v1") == 2)
        tenant.until(serving="v2", saying="0 of 2 pods")
        assert set(router.arms()) == {"v2"}
        report(tenant, "v1", 1)
        eventually(lambda: set(router.arms()) == {"v1", "v2"})
        report(tenant, "v1", 2)
        tenant.until(phase="RolledBack", serving="v1")
        eventually(lambda: set(router.arms()) == {"v1"})


def test_a_workload_that_has_an_autoscaler_is_not_scaled(tenant, controller):
    candidate = deployed(tenant, "v2", 1, replicas=8)
    target = {"apiVersion": "apps/v1", "kind": "Deployment", "name": "v2"}
    tenant.create(AUTOSCALERS, "v2", spec={"scaleTargetRef": target, "maxReplicas": 3})
    tenant.apply(LASTING, stable=tenant.backend("v1"), candidate=candidate)
    eventually(lambda: tenant.status()["state"]["run"]["enteredAt"])
    assert replicas(tenant, "v2") == 1


def test_a_new_image_starts_a_run_and_a_restart_does_not(tenant, controller):
    tenant.apply(LASTING, stable=tenant.backend("v1"), candidate=deployed(tenant, "v2", 1))
    first = eventually(lambda: (run := tenant.status()["state"]["run"])["enteredAt"] and run)
    tenant.kubectl("rollout", "restart", "deployment/v2")
    tenant.command(pause={})
    assert tenant.until(reason="Paused")["state"]["run"]["id"] == first["id"]

    tenant.patch(DEPLOYMENTS, "v2", {"spec": {"template": template("v2", "model:2")}})
    second = tenant.until(run=2)["state"]["run"]
    assert (second["paused"], second.get("enteredAt")) == (True, None)  # Old pods are still up.
    tenant.command(resume={})
    report(tenant, "v2", 1)
    eventually(lambda: tenant.status()["state"]["run"]["enteredAt"])


async def test_any_kind_with_a_scale_subresource_is_a_workload(tenant, api):
    anything = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    scale = {"specReplicasPath": ".spec.replicas", "statusReplicasPath": ".status.replicas"}
    version = {"name": "v1", "served": True, "storage": True, "subresources": {"scale": scale}}
    spec = {
        "group": "models.example",
        "scope": "Namespaced",
        "names": {"kind": POOLS.name, "plural": POOLS.plural},
        "versions": [version | {"schema": {"openAPIV3Schema": anything}}],
    }
    tenant.send(
        DEFINITIONS.create(DEFINITIONS.new(Key("", "modelpools.models.example"), spec=spec))
    )
    eventually(lambda: tenant.create(POOLS, "a", spec={"replicas": 2}, status={"readyReplicas": 1}))
    tenant.create(POOLS, "odd", spec={"template": "text"})
    workloads = WorkloadWatch(api, lambda target: None)
    pool = Workload(kind=POOLS.name, name="a", api_version=POOLS.api_version)
    try:
        pods = await workloads.pods(tenant.namespace, pool)
        assert (pods.desired, pods.ready, pods.scalable) == (2, 1, True)
        await workloads.scale(tenant.namespace, pool, 5)
        assert tenant.get(POOLS, "a")["spec"]["replicas"] == 5
        for changes, problem in [
            ({"name": "b"}, "ModelPool b does not exist"),
            ({"kind": "Other"}, "this cluster has no Other"),
            ({"api_version": None}, "workload.apiVersion is needed"),
        ]:
            assert (
                problem in (await workloads.pods(tenant.namespace, pool.replace(**changes))).problem
            )
    finally:
        await workloads.close()


@pytest.mark.parametrize(
    ("change", "same"), [({"minReplicas": 5}, True), ({"model": {"storageUri": "s3://b"}}, False)]
)
def test_an_inference_service_is_told_by_its_predictor(change, same):
    predictor = {"minReplicas": 1, "model": {"storageUri": "s3://a"}}
    first, second = ({"spec": {"predictor": p}} for p in (predictor, predictor | change))
    assert (template_of(first) == template_of(second)) is same
