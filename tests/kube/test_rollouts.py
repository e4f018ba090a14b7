"""Whole runs, from `kubectl apply`, with a real controller and a real router."""

import json

from rampgate.kube.calls import POLICIES, ROLLOUTS
from tests.support.processes import eventually
from tests.support.tenant import LASTING, NAME, QUICK, NewUsers, RouterProcess

ROLLBACK = '{"status":{"commands":{"rollback":{"reason":"INC-42"}}}}'


def test_a_good_candidate_is_promoted_and_a_bad_one_rolled_back(site, controller, tmp_path):
    def apply(candidate):
        documents = site.documents(QUICK, stable=site.backend("v1"), candidate=candidate)
        site.cluster.apply(site.namespace, *documents)

    apply(site.backend("v2"))
    with RouterProcess(site, controller.url, tmp_path) as router:
        with NewUsers(router):
            site.kubectl("wait", "--for=condition=Promoted", f"mr/{NAME}", "--timeout=120s")
        eventually(lambda: set(router.arms()) == {"v2"})
        assert site.cli("wait", NAME).returncode == 0

        # spec.stable still says v1, and the promotion of v2 is not this generation's.
        apply(site.backend("v3", status=500))
        second = site.until(run=2)
        assert (second["serving"], second["state"]["run"]["control"]["backend"]["name"]) == (
            "v2",
        ) * 2
        assert site.condition("Promoted") == "False"
        with NewUsers(router) as traffic:
            status = site.until(phase="RolledBack", serving="v2")
        assert set(traffic.answers) == {"v2"}
        assert "errors" in status["message"]
        assert site.condition("Stalled") == "True"
        assert site.cli("wait", NAME).returncode == 1

        # As GitOps would: the same manifests again, with the same result.
        apply(site.backend("v3"))
        site.patch(ROLLOUTS, NAME, {"spec": {"router": {"replicas": 3}}})
        site.until(phase="RolledBack", run=2)
        assert set(router.arms()) == {"v2"}

    events = eventually(lambda: [e for e in site.events() if e["note"] == status["message"]])
    assert events[0]["type"] == "Warning"
    described = site.kubectl("describe", "mr", NAME).partition("Events:")[2]
    assert "Promoted" in described


def test_on_call_rolls_back_with_kubectl_alone_and_is_in_the_history(site, controller, tmp_path):
    site.apply(LASTING, stable=site.backend("v1"), candidate=site.backend("v2"))
    on_call = site.cluster.account(site.namespace, "rampgate-on-call")
    kubeconfig = site.cluster.kubeconfig_of(site.namespace, on_call)
    with RouterProcess(site, controller.url, tmp_path) as router:
        eventually(lambda: "v2" in router.arms())
        assert site.cli("pause", NAME, kubeconfig=kubeconfig).returncode == 0
        site.until(phase="Holding", reason="Paused")
        patch = ("patch", "modelrollout", NAME, "--subresource=status", "--type=merge")
        site.kubectl(*patch, "-p", ROLLBACK, kubeconfig=kubeconfig)
        status = site.until(phase="RolledBack", commands=None)
        assert set(router.arms()) == {"v1"}
    journal = json.dumps(status["state"]["journal"])
    assert "INC-42" in journal
    assert f"system:serviceaccount:{site.namespace}:{on_call}" in journal


def test_a_rollout_with_an_invalid_spec_and_no_policy_can_be_rolled_back(site, controller):
    site.apply(LASTING, stable=site.backend("v1"), candidate=site.backend("v2"))
    site.until(run=1)
    site.send(POLICIES.delete(site.key()))
    site.patch(ROLLOUTS, NAME, {"spec": {"candidate": {"path": 7}}})
    site.until(run=1, saying="spec.candidate.path")
    site.command(rollback={})
    site.until(phase="RolledBack", serving="v1", commands=None)


def test_one_invalid_resource_does_not_stop_the_others(site, controller):
    bad = LASTING | {"unit": {"jsonPath": "$[["}}
    site.apply(bad, "bad", stable=site.backend("v1"), candidate=site.backend("v2"))
    site.apply(LASTING, stable=site.backend("v1"), candidate=site.backend("v2"))
    site.until("bad", reason="InvalidSpec", run=0, saying="RolloutPolicy bad: spec.unit.jsonPath")
    assert site.condition("Stalled", "bad") == "True"
    site.until(run=1)
    site.send(POLICIES.apply(POLICIES.new(site.key("bad"), spec=LASTING)))
    site.until("bad", run=1)


def test_a_status_that_was_damaged_or_lost_comes_back(site, controller):
    site.apply(LASTING, stable=site.backend("v1"), candidate=site.backend("v2"))
    site.until(run=1)
    site.command(promote={"run": 1, "reason": "test"})
    state = site.until(phase="Promoted", serving="v2")["state"]
    site.patch(ROLLOUTS, NAME, {"status": {"state": {"serving": "nonsense"}}}, "status")
    site.until(state=state)
    site.patch(ROLLOUTS, NAME, {"status": None}, "status")
    site.until(phase="Promoted", serving="v2", run=1)


def test_a_rollout_that_is_made_anew_starts_from_nothing(site, controller):
    site.apply(LASTING, stable=site.backend("v1"), candidate=site.backend("v2"))
    site.until(run=1)
    site.command(promote={"run": 1, "reason": "test"})
    site.until(phase="Promoted")
    site.send(ROLLOUTS.delete(site.key()))
    site.apply(LASTING, stable=site.backend("v3"))
    site.until(phase="Idle", serving="v3", previous=None)
