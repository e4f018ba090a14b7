"""Whole runs, from `kubectl apply`, with a real controller and a real router."""

import json

from rampgate.kube.calls import POLICIES, ROLLOUTS
from rampgate.spec.packing import unpacked
from tests.support.processes import eventually
from tests.support.tenant import LASTING, NAME, QUICK, NewUsers, RouterProcess

ROLLBACK = '{"status":{"commands":{"rollback":{"reason":"INC-42"}}}}'


def test_a_good_candidate_is_promoted_and_a_bad_one_rolled_back(tenant, controller, tmp_path):
    def apply(candidate):
        documents = tenant.documents(QUICK, stable=tenant.backend("v1"), candidate=candidate)
        tenant.cluster.apply(tenant.namespace, *documents)

    apply(tenant.backend("v2"))
    with RouterProcess(tenant, controller.url, tmp_path) as router:
        with NewUsers(router):
            tenant.kubectl("wait", "--for=condition=Promoted", f"mr/{NAME}", "--timeout=120s")
        eventually(lambda: set(router.arms()) == {"v2"})
        assert tenant.cli("wait", NAME).returncode == 0

        # spec.stable still says v1, and the promotion of v2 is not this generation's.
        apply(tenant.backend("v3", status=500))
        second = tenant.until(run=2)
        assert (second["serving"], second["state"]["run"]["control"]["backend"]["name"]) == (
            "v2",
        ) * 2
        assert tenant.condition("Promoted") == "False"
        with NewUsers(router) as traffic:
            status = tenant.until(phase="RolledBack", serving="v2")
        assert set(traffic.answers) == {"v2"}
        assert "errors" in status["message"]
        assert tenant.condition("Stalled") == "True"
        assert tenant.cli("wait", NAME).returncode == 1

        # As GitOps would: the same manifests again, with the same result.
        apply(tenant.backend("v3"))
        tenant.patch(ROLLOUTS, NAME, {"spec": {"router": {"replicas": 3}}})
        tenant.until(phase="RolledBack", run=2)
        assert set(router.arms()) == {"v2"}

    events = eventually(lambda: [e for e in tenant.events() if e["note"] == status["message"]])
    assert events[0]["type"] == "Warning"
    described = tenant.kubectl("describe", "mr", NAME).partition("Events:")[2]
    assert "Promoted" in described


def test_on_call_rolls_back_with_kubectl_alone_and_is_in_the_history(tenant, controller, tmp_path):
    tenant.apply(LASTING, stable=tenant.backend("v1"), candidate=tenant.backend("v2"))
    on_call = tenant.cluster.account(tenant.namespace, "rampgate-on-call")
    kubeconfig = tenant.cluster.kubeconfig_of(tenant.namespace, on_call)
    with RouterProcess(tenant, controller.url, tmp_path) as router:
        eventually(lambda: "v2" in router.arms())
        assert tenant.cli("pause", NAME, kubeconfig=kubeconfig).returncode == 0
        tenant.until(phase="Holding", reason="Paused")
        patch = ("patch", "modelrollout", NAME, "--subresource=status", "--type=merge")
        tenant.kubectl(*patch, "-p", ROLLBACK, kubeconfig=kubeconfig)
        status = tenant.until(phase="RolledBack", commands=None)
        assert set(router.arms()) == {"v1"}
    journal = json.dumps(unpacked(status["state"])["journal"])
    assert "INC-42" in journal
    assert f"system:serviceaccount:{tenant.namespace}:{on_call}" in journal


def test_a_rollout_with_an_invalid_spec_and_no_policy_can_be_rolled_back(tenant, controller):
    tenant.apply(LASTING, stable=tenant.backend("v1"), candidate=tenant.backend("v2"))
    tenant.until(run=1)
    tenant.send(POLICIES.delete(tenant.key()))
    tenant.patch(ROLLOUTS, NAME, {"spec": {"candidate": {"path": 7}}})
    tenant.until(run=1, saying="spec.candidate.path")
    tenant.command(rollback={})
    tenant.until(phase="RolledBack", serving="v1", commands=None)


def test_one_invalid_resource_does_not_stop_the_others(tenant, controller):
    bad = LASTING | {"unit": {"jsonPath": "$[["}}
    tenant.apply(bad, "bad", stable=tenant.backend("v1"), candidate=tenant.backend("v2"))
    tenant.apply(LASTING, stable=tenant.backend("v1"), candidate=tenant.backend("v2"))
    tenant.until("bad", reason="InvalidSpec", run=0, saying="RolloutPolicy bad: spec.unit.jsonPath")
    assert tenant.condition("Stalled", "bad") == "True"
    tenant.until(run=1)
    tenant.send(POLICIES.apply(POLICIES.new(tenant.key("bad"), spec=LASTING)))
    tenant.until("bad", run=1)


def test_a_status_that_was_damaged_or_lost_comes_back(tenant, controller):
    tenant.apply(LASTING, stable=tenant.backend("v1"), candidate=tenant.backend("v2"))
    tenant.until(run=1)
    tenant.command(promote={"run": 1, "reason": "test"})
    state = tenant.until(phase="Promoted", serving="v2")["state"]
    tenant.patch(ROLLOUTS, NAME, {"status": {"state": {"serving": "nonsense"}}}, "status")
    tenant.until(state=state)
    tenant.patch(ROLLOUTS, NAME, {"status": None}, "status")
    tenant.until(phase="Promoted", serving="v2", run=1)


def test_a_rollout_that_is_made_anew_starts_from_nothing(tenant, controller):
    tenant.apply(LASTING, stable=tenant.backend("v1"), candidate=tenant.backend("v2"))
    tenant.until(run=1)
    tenant.command(promote={"run": 1, "reason": "test"})
    tenant.until(phase="Promoted")
    tenant.send(ROLLOUTS.delete(tenant.key()))
    tenant.apply(LASTING, stable=tenant.backend("v3"))
    tenant.until(phase="Idle", serving="v3", previous=None)
