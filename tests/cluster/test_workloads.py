"""Workloads, as decisions see and scale them. The tests report for their pods."""

import asyncio

import pytest

from rampgate.cluster.endpoints import SERVICE_LABEL, SLICES
from rampgate.cluster.pods import summary_of
from rampgate.cluster.workloads import WorkloadWatch, template_of
from rampgate.kube.calls import AUTOSCALERS, DEPLOYMENTS, PODS, SERVICES, Kind
from rampgate.spec.backend import Workload
from rampgate.spec.base import REVISION_LABEL
from rampgate.spec.resources import Key
from tests.support.processes import eventually
from tests.support.tenant import LASTING, RouterProcess

DEFINITIONS = Kind(
    "apiextensions.k8s.io/v1", "CustomResourceDefinition", "customresourcedefinitions"
)
INFERENCE_SERVICES = Kind("serving.kserve.io/v1beta1", "InferenceService", "inferenceservices")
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


def define(tenant, kind, **subresources):
    group, _, name = kind.api_version.partition("/")
    anything = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    version = {"name": name, "served": True, "storage": True, "subresources": subresources}
    spec = {
        "group": group,
        "scope": "Namespaced",
        "names": {"kind": kind.name, "plural": kind.plural},
        "versions": [version | {"schema": {"openAPIV3Schema": anything}}],
    }
    tenant.send(DEFINITIONS.create(DEFINITIONS.new(Key("", f"{kind.plural}.{group}"), spec=spec)))


def run_pod(tenant, name, labels, status, **metadata):
    tenant.create(PODS, name, {"labels": labels} | metadata, spec=template(name)["spec"])
    tenant.patch(PODS, name, {"status": status}, "status")


def container(state, **fields):
    known = {"name": "model", "image": "model:1", "imageID": "", "ready": False, "restartCount": 3}
    return {"containerStatuses": [known | {"state": state} | fields]}


CRASHING = container(
    {"waiting": {"reason": "CrashLoopBackOff", "message": "back-off 40s"}},
    lastState={"terminated": {"exitCode": 137, "reason": "OOMKilled", "message": "key=hunter2"}},
)
NO_GPU = {
    "type": "PodScheduled",
    "status": "False",
    "reason": "Unschedulable",
    "message": "No GPU.",
}


@pytest.mark.parametrize(
    ("status", "said"),
    [
        (CRASHING, "is in CrashLoopBackOff: container model exited with code 137 (OOMKilled)"),
        (
            container({"waiting": {"reason": "ImagePullBackOff", "message": 'pulling\n"m:2"'}}),
            'is in ImagePullBackOff: pulling "m:2"',
        ),
        ({"conditions": [NO_GPU]}, "is Unschedulable: No GPU"),
        (container({"waiting": {"reason": "ContainerCreating"}}), "is still in ContainerCreating"),
        (
            container({"running": {}}) | {"phase": "Running"},
            "is running, and has not passed its readiness probe",
        ),
    ],
)
def test_a_pod_that_is_not_ready_gives_its_own_reason(status, said):
    assert summary_of([{"metadata": {"name": "a"}, "status": status}]).trouble == f"pod a {said}"


def test_a_crash_loop_is_named_and_ends_its_run(tenant, controller):
    candidate = deployed(tenant, "v2", 1)
    tenant.patch(DEPLOYMENTS, "v2", {"status": {"readyReplicas": 0}}, "status")
    run_pod(tenant, "v2-a", {"app": "v2"}, CRASHING)
    versions = {"stable": tenant.backend("v1"), "candidate": candidate}
    tenant.apply(LASTING, **versions)
    tenant.until(reason="AwaitingCapacity", saying="v2-a is in CrashLoopBackOff")
    tenant.apply(LASTING, progressDeadline="1s", **versions)
    tenant.until(phase="Stopped", reason="ProgressDeadlineExceeded", saying="OOMKilled")
    assert tenant.condition("Stalled") == "True"


def test_a_slow_starter_with_only_a_service_waits_for_an_endpoint(tenant, controller):
    tenant.create(SERVICES, "v2", spec={"selector": {"app": "v2"}, "ports": [{"port": 80}]})
    endpoint = {"addresses": ["10.0.0.2"], "conditions": {"ready": False}}
    fields = {"addressType": "IPv4", "ports": [{"port": 80}], "endpoints": [endpoint]}
    tenant.create(SLICES, "v2", {"labels": {SERVICE_LABEL: "v2"}}, **fields)
    candidate = {"name": "v2", "service": {"name": "v2"}}
    tenant.apply(LASTING, stable=tenant.backend("v1"), candidate=candidate)
    run_pod(tenant, "v2-a", {"app": "v2"}, {"phase": "Running"})
    status = tenant.until(reason="AwaitingCapacity", saying="endpoint (pod v2-a is running, and")
    assert "enteredAt" not in status["state"]["run"]
    tenant.patch(SLICES, "v2", {"endpoints": [endpoint | {"conditions": {"ready": True}}]})
    eventually(lambda: tenant.status()["state"]["run"]["enteredAt"])


async def test_a_revisions_pods_count_until_they_are_gone(tenant, api):
    labels = {REVISION_LABEL: "v1"}
    pod = template("v1") | {"metadata": {"labels": labels}}
    spec = {"replicas": 2, "selector": {"matchLabels": labels}, "template": pod}
    tenant.create(DEPLOYMENTS, "v1", spec=spec)
    report(tenant, "v1", 2)
    running = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}
    run_pod(tenant, "a", labels, running)
    run_pod(tenant, "b", labels, running, finalizers=["test.example/slow"])
    run_pod(tenant, "evicted", labels, {"phase": "Failed"})
    workloads, revision = WorkloadWatch(api, lambda target: None), Workload(name="v1")

    async def counted(desired, existing):
        async with asyncio.timeout(30):
            while True:
                pods = await workloads.pods(tenant.namespace, revision)
                assert (pods.desired, pods.existing >= existing) == (desired, True)
                if pods.existing == existing:
                    return
                await asyncio.sleep(0.1)

    try:
        await counted(2, 2)
        await workloads.scale(tenant.namespace, revision, 1)
        await counted(1, 2)
        tenant.send(PODS.delete(tenant.key("b")))
        report(tenant, "v1", 1)
        await asyncio.sleep(0.3)
        await counted(1, 2)
        tenant.patch(PODS, "b", {"metadata": {"finalizers": None}})
        await counted(1, 1)
    finally:
        await workloads.close()


def test_an_inference_service_is_ready_by_its_conditions_and_its_transformer_counts(
    tenant, controller
):
    define(tenant, INFERENCE_SERVICES, status={})
    spec = {"predictor": {"model": {"storageUri": "s3://a"}}, "transformer": {"image": "t:1"}}
    eventually(lambda: tenant.create(INFERENCE_SERVICES, "v2", spec=spec))
    tenant.patch(INFERENCE_SERVICES, "v2", {"spec": {"predictor": {"minReplicas": 2}}})
    ready = {"observedGeneration": 1, "conditions": [{"type": "Ready", "status": "True"}]}
    tenant.patch(INFERENCE_SERVICES, "v2", {"status": ready}, "status")
    candidate = tenant.backend("v2", workload={"kind": "InferenceService", "name": "v2"})
    tenant.apply(LASTING, stable=tenant.backend("v1"), candidate=candidate)
    eventually(lambda: tenant.status()["state"]["run"]["enteredAt"])

    tenant.patch(INFERENCE_SERVICES, "v2", {"spec": {"transformer": {"image": "t:2"}}})
    failure = {"reason": "ModelLoadFailed", "message": "no such bucket"}
    failed = {"transitionStatus": "BlockedByFailedLoad", "lastFailureInfo": failure}
    tenant.patch(INFERENCE_SERVICES, "v2", {"status": {"modelStatus": failed}}, "status")
    tenant.until(run=2, reason="AwaitingCapacity", saying="ModelLoadFailed: no such bucket")
    tenant.patch(INFERENCE_SERVICES, "v2", {"status": {"modelStatus": None}}, "status")
    eventually(lambda: tenant.status()["state"]["run"]["enteredAt"])


async def test_any_kind_with_a_scale_subresource_is_a_workload(tenant, api):
    scale = {"specReplicasPath": ".spec.replicas", "statusReplicasPath": ".status.replicas"}
    define(tenant, POOLS, scale=scale)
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
