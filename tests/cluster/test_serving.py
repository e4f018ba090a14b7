"""Versions that are deleted or lose their pods. The tests play the cluster's controllers."""

import pytest

from rampgate.kube.calls import DEPLOYMENTS, SERVICES
from tests.cluster.test_shared_pods import V1, V2, has_begun, list_pods, service
from tests.cluster.test_workloads import deployed, report
from tests.support.processes import eventually
from tests.support.tenant import LASTING, RouterProcess


def promote(tenant, stable, candidate):
    tenant.apply(LASTING | {"bake": "0s"}, stable=stable, candidate=candidate)
    eventually(lambda: has_begun(tenant))
    tenant.command(promote={"run": 1, "reason": "test"})
    tenant.until(phase="Promoted")


@pytest.mark.slow
def test_a_helm_rollback_that_deletes_the_promoted_version_fails_no_request(
    tenant, controller, tmp_path
):
    v1 = deployed(tenant, "v1", 2)
    promote(tenant, v1, deployed(tenant, "v2", 2))
    with RouterProcess(tenant, controller.url, tmp_path) as router:
        tenant.servers["v2"].__exit__()
        assert set(router.arms()) == {"v1"}
        tenant.send(DEPLOYMENTS.delete(tenant.key("v2")))
        tenant.apply(LASTING, stable=v1)
        tenant.until(serving="v1", saying="Deployment v2 does not exist")
        tenant.until(phase="RolledBack", reason="ServingDeleted", outage=None)
        assert (set(router.arms()), tenant.condition("Ready")) == ({"v1"}, "True")


def test_a_deleted_previous_version_is_refused_as_a_target(tenant, controller):
    promote(tenant, service(tenant, "v1", V1, ["a"]), service(tenant, "v2", V2, ["b"]))
    tenant.send(SERVICES.delete(tenant.key("v1")))
    tenant.until(saying="v1, which cannot serve: the Service v1 does not exist")
    refused = tenant.cli("rollback", "bot")
    assert refused.returncode == 1 and "--force" in refused.stderr
    assert (tenant.status()["serving"], tenant.condition("Ready")) == ("v2", "True")

    list_pods(tenant, "v2", [])
    tenant.until(reason="Unavailable", saying="the Service v2 has no ready endpoint")
    assert tenant.cli("wait", "bot").returncode == 1
    assert "Unavailable" in [event["reason"] for event in tenant.events()]


def test_an_edit_of_the_serving_deployment_fails_wait_and_moves_nobody(tenant, controller):
    promote(tenant, deployed(tenant, "v1", 2), deployed(tenant, "v2", 2))
    pod = {"spec": {"containers": [{"name": "model", "image": "model:2"}]}}
    tenant.patch(DEPLOYMENTS, "v2", {"spec": {"template": pod}})
    tenant.until(reason="ServingEdited", serving="v2", outage=None)
    report(tenant, "v2", 2)
    assert (tenant.cli("wait", "bot").returncode, tenant.condition("Ready")) == (1, "False")
    assert tenant.cli("promote", "bot", "--force", "--reason", "memory").returncode == 0
    assert tenant.condition("Ready") == "True"
