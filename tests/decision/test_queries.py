import math

import pytest

from rampgate.evidence.look_context import ProviderCounts, QueryResult, Stratum
from tests.support.decisions import (
    ERRORS,
    Gateway,
    SimulatedService,
    canary,
    plan_of,
    rates,
    shadow,
)

QUEUE = {"name": "queue", "prometheus": {"query": "queue_depth", "min": 1, "max": 10}}
FAILED = {
    "name": "failed",
    "prometheus": {"events": "e", "total": "t"},
    "better": "lower",
    "margin": "1pp",
}


def after_reading(age=0, **reading):
    service = SimulatedService(plan_of(guardrails=[ERRORS, QUEUE]), errors=rates(0))
    service.know(query_results={"queue": QueryResult(service.now)})
    assert service.until(steps=12).message == "Holding at 50%: queue has no reading in this stage."
    service.know(query_results={"queue": QueryResult(service.now - age, **reading)})
    return service.look()


@pytest.mark.parametrize(
    "reading",
    [{}, {"value": math.nan}, {"value": math.inf}, {"error": "3 series"}, {"value": 5, "age": 90}],
)
def test_a_query_without_a_fresh_number_holds_and_is_named(reading):
    seen = after_reading(**reading)
    assert (seen.decision, seen.reason, seen.metrics[1].verdict) == ("hold", "QueryFailed", "error")
    assert "queue" in seen.message


@pytest.mark.parametrize(("value", "verdict"), [(0, "rollback"), (10, "promote"), (11, "rollback")])
def test_a_reading_must_lie_between_its_bounds(value, verdict):
    assert after_reading(value=value).decision == verdict


@pytest.mark.parametrize("readings", [{}, {"queue": QueryResult(0, error="connection refused")}])
def test_nobody_is_exposed_while_a_guardrail_cannot_be_read(readings):
    service = SimulatedService(plan_of(guardrails=[ERRORS, QUEUE]))
    service.know(query_results=readings)
    seen = service.look()
    assert (seen.run.share, "queue" in seen.message) == (0, True)


def by_weights(*stages, guardrail=FAILED):
    stages = stages or (shadow(10), canary(5), canary(50), canary(80))
    return plan_of(*stages, guardrails=[guardrail], unit={"request": {}})


def test_counters_promote_a_sound_candidate_through_every_kind_of_stage():
    seen = Gateway(by_weights(), 0.01, 0.01).until()
    assert (seen.decision, seen.run.share) == ("promote", 0.8)


@pytest.mark.parametrize(("stage", "place"), [(0, "in shadow"), (1, "at 5%"), (3, "at 80%")])
def test_counters_roll_back_a_failing_candidate(stage, place):
    gateway = Gateway(by_weights(), 0.01, 0.01)
    gateway.reach(stage)
    gateway.rates = (0.01, 0.3)
    assert gateway.until().message.startswith(f"Rolled back {place}: failed rose")


def test_an_incident_in_the_last_stage_is_not_blamed_on_the_candidate():
    gateway = Gateway(by_weights(canary(5, "20m"), canary(50)), 0.001, 0.001)
    gateway.reach(1)
    gateway.rates = (0.1, 0.1)
    assert gateway.until().decision == "promote"


def test_counts_that_are_not_current_hold():
    gateway = Gateway(by_weights(canary(50)), 0.01, 0.01)
    gateway.reach(0)
    gateway.problem = "Prometheus is unreachable"
    assert "failed is not current: Prometheus is unreachable" in gateway.until(steps=30).message


def test_counts_that_are_no_numbers_hold():
    service = SimulatedService(by_weights(canary(50, "0")))
    service.know(counters={"failed": ProviderCounts()})
    service.look()
    strata = (Stratum(0.5, (0, 9000), (0, 9000)), Stratum(0.5, (0, 10), (math.nan, 10)))
    service.know(counters={"failed": ProviderCounts(strata)})
    assert service.look().reason == "QueryFailed"


def test_a_relative_margin_is_frozen_from_stables_counters():
    gateway = Gateway(by_weights(canary(50), guardrail=FAILED | {"margin": "50%"}), 0.1, 0.1)
    assert gateway.step(5000).run.limits["failed"].amount == pytest.approx(0.05, rel=0.15)


def test_a_late_failure_shows_in_counters():
    gateway = Gateway(by_weights(canary(50, "7d")), 0.001, 0.001)
    gateway.until(requests=40_000, seconds=3600, steps=72)
    gateway.rates = (0.001, 1)
    assert gateway.step(requests=300).decision == "rollback"
