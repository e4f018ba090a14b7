"""Statuses that the release e8052ea stored open whole, and route as they did."""

import json

import pytest

from tests.golden import driver
from tests.golden.cases import STATUSES, expected_of

FIXTURES = {path.stem: json.loads(path.read_text()) for path in sorted(STATUSES.glob("*.json"))}


@pytest.mark.parametrize("name", FIXTURES)
def test_a_status_opens_whole(name):
    stored = FIXTURES[name]["status"]
    assert driver.reopened(stored) == stored


@pytest.mark.parametrize("name", FIXTURES)
def test_a_status_gives_the_same_plan_hash_routing_and_arms(name):
    fixture = FIXTURES[name]
    assert expected_of(fixture["status"]) == {key: fixture[key] for key in ("planHash", "routing")}
    assert fixture["planHash"] in (None, fixture["status"].get("planHash"))


def test_there_is_a_status_in_each_phase_and_kind_of_stage():
    statuses = [fixture["status"] for fixture in FIXTURES.values()]
    running = [status for status in statuses if "run" in status.get("state", {})]
    assert {status["phase"] for status in statuses} == {
        "Idle", "Progressing", "Holding", "Promoted", "RolledBack", "Stopped",
    }  # fmt: skip
    assert {status["stage"]["kind"] for status in running} == {
        "preflight", "shadow", "interleave", "bandit", "canary", "approval", "holdback",
    }  # fmt: skip
