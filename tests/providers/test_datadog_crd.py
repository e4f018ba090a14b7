"""A Datadog metric on a real API server: in a policy, and in a run's status."""

import pytest

from rampgate.kube.calls import POLICIES, ROLLOUTS, ApiCall, ApiRefused
from rampgate.spec.resources import Key
from rampgate.spec.status import Status
from tests.providers.test_datadog import ROLLOUT, counters, threshold
from tests.providers.test_released_routers import EXAMPLES, changed
from tests.released.release import assert_released_router_accepts
from tests.support.cluster import cluster  # noqa: F401

POLICY = {"unit": {"request": {}}, "stages": [{"canary": {"percent": 50}}]}


def create(server, kind, name, spec):
    body = kind.new(Key("default", name), spec=spec)
    return server.api.send(ApiCall("POST", kind.path("default", fieldValidation="Strict"), body))


def test_both_forms_apply_and_come_back_unchanged(cluster):  # noqa: F811
    spec = POLICY | {"guardrails": [counters(), threshold()]}
    assert create(cluster, POLICIES, "good", spec)["spec"] == spec


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"better": None}, "better.*higher or lower"),
        ({"margin": None}, "errors needs a margin"),
        ({"prometheus": {"query": "up", "max": 1}}, "exactly one of"),
        ({"datadog": counters()["datadog"] | {"server": "a"}}, "unknown field"),
    ],
)
def test_a_common_mistake_is_refused(cluster, change, cause):  # noqa: F811
    metric = {name: value for name, value in (counters() | change).items() if value}
    with pytest.raises(ApiRefused, match=cause):
        create(cluster, POLICIES, "bad", POLICY | {"guardrails": [metric]})


def test_a_stored_status_keeps_the_metric_and_suits_a_released_router(cluster):  # noqa: F811
    status = changed(EXAMPLES["run.plan.guardrails.datadog"])
    rollout = create(cluster, ROLLOUTS, "bot", ROLLOUT) | {"status": status.dump()}
    stored = cluster.api.send(ROLLOUTS.replace(rollout, "status"))["status"]
    assert Status.model_validate(stored).state == status.state
    assert all(assert_released_router_accepts(stored))
