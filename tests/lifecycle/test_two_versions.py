"""A candidate that is called exactly as its control is would only be compared with itself."""

import pytest

from rampgate.lifecycle.admission import refusals
from rampgate.spec.policy import PolicySpec
from rampgate.spec.rollout import RolloutSpec
from tests.support.lifecycle import POLICY, ManagedRollout, backend

STABLE = {"name": "v1", "url": "http://llm/api", "headers": {"x-team": "a"}}


def refused(**rollout):
    return refusals(RolloutSpec(policy="p", stable=STABLE, **rollout), PolicySpec(**POLICY))


@pytest.mark.parametrize(
    "change",
    [
        {},
        {"url": "http://LLM:80/api/"},
        {"url": "http://llm", "path": "/api"},
        {"headers": {"X-Team": "a"}, "body": {}},
        {"prices": {"input": 1}, "timeout": "5s", "workload": {"name": "other"}},
    ],
)
def test_another_name_for_the_same_call_is_refused(change):
    [line] = refused(candidate=STABLE | {"name": "v2"} | change)
    assert line.startswith("spec.candidate: v2 is called exactly as v1 is; ")


@pytest.mark.parametrize(
    "change",
    [
        {"name": "v1"},
        {"url": "http://llm:81/api"},
        {"path": "/v2"},
        {"path": {"/a": "/b"}},
        {"body": {"model": "b"}},
        {"headers": {"x-team": "a", "x-arm": "b"}},
    ],
)
def test_one_address_may_serve_two_versions(change):
    assert not refused(candidate=STABLE | {"name": "v2"} | change)


def test_a_challenger_is_refused_too():
    lines = refused(candidate=backend("v2"), challengers=[STABLE | {"name": "v3"}])
    assert any(line.startswith("spec.challengers[0]: v3 is called exactly") for line in lines)


def test_the_twin_of_a_promoted_version_holds_though_spec_stable_is_another():
    managed = ManagedRollout()
    managed.promote(backend("v2"))
    twin = backend("v2") | {"name": "v3"}
    managed.edit(candidate=twin)
    assert "v3 is called exactly as v2 is" in managed.run_until(phase="Holding").message
    assert managed.servers == {"v2"}
    managed.promote(twin | {"headers": {"x-arm": "b"}})
