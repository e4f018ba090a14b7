import numpy as np
import pytest
from pytest import approx

from rampgate.decision.feasibility import amount_for, units_needed
from rampgate.evidence.look_context import OutcomeFeed
from rampgate.messages.feasibility import refusal
from tests.support.decisions import (
    ERRORS,
    LATENCY,
    REFUSALS,
    RESOLVED,
    SimulatedService,
    canary,
    milliseconds,
    plan_of,
    rates,
    shadow,  # fmt: skip
)

RELATIVE = REFUSALS | {"margin": "20%"}


def test_a_declared_baseline_freezes_a_relative_margin_at_once():
    seen = SimulatedService(plan_of(guardrails=[RELATIVE | {"baseline": 0.05}])).look()
    assert (seen.run.limits["refusals"].amount, seen.run.share) == (approx(0.01), 0.5)


def test_nobody_is_exposed_until_stable_is_measured_and_the_limit_then_stays():
    service = SimulatedService(
        plan_of(canary(50, "1h"), guardrails=[RELATIVE]), refusals=rates(0.1)
    )
    seen = service.step(requests=100)
    assert (seen.reason, seen.run.share, seen.run.entered_at) == ("MeasuringBaseline", 0, None)
    limit = service.step(requests=5000).run.limits["refusals"]
    assert limit.amount == approx(0.02, rel=0.15)
    service.models["refusals"] = rates(0.5)
    assert service.step().run.limits["refusals"] == limit


def test_a_measured_baseline_of_zero_asks_for_an_absolute_margin():
    service = SimulatedService(plan_of(guardrails=[RELATIVE], deadline="1h"), refusals=rates(0))
    seen = service.until(steps=3)
    assert (seen.decision, seen.alert, seen.run.share) == ("hold", True, 0)
    assert "20% of 0 is 0" in seen.message
    assert service.step(seconds=3600).decision == "stop"


def test_a_shadow_runs_while_stable_is_measured_but_cannot_pass():
    service = SimulatedService(
        plan_of(shadow(100), canary(5), guardrails=[RELATIVE]), refusals=rates(0)
    )
    seen = service.until(steps=5)
    assert (seen.run.stage, seen.decision) == (0, "hold")
    assert seen.metrics[0].candidate.units > 1000


def frozen(metric, model):
    service = SimulatedService(plan_of(canary(50, "1h"), guardrails=[metric]), latency=model)
    assert service.look().run.measuring
    service.step(requests=40_000)
    return service.run.limits["latency"], service.step().warnings


def test_a_latency_margin_becomes_a_share_of_slow_requests():
    limit, warnings = frozen(LATENCY, milliseconds())
    assert (limit.baseline, limit.threshold) == approx((227.6, 261.7), rel=0.02)
    assert (limit.amount, warnings) == (approx(0.0228, abs=0.002), ())


def test_a_declared_latency_sets_the_threshold_and_the_tail_is_still_measured():
    limit, _ = frozen(LATENCY | {"baseline": "250ms", "margin": "50ms"}, milliseconds())
    assert (limit.threshold, limit.amount) == (300, approx(0.036, abs=0.002))


def test_a_declared_latency_that_stable_does_not_keep_gives_way_to_the_measured_one():
    limit, (warning,) = frozen(LATENCY | {"baseline": "100ms"}, milliseconds())
    assert limit.amount == approx(0.0228, abs=0.002)
    assert "far from the policy's baseline of 100 ms, so the measured figure is used" in warning


def test_a_latency_margin_that_covers_no_request_is_still_above_zero():
    limit, (warning,) = frozen(LATENCY, lambda w, arms, u: np.resize([10] * 19 + [9000], len(u)))
    assert limit.amount == approx(0.005)
    assert "so long a tail" in warning


@pytest.mark.parametrize(("slowdown", "verdict"), [(0.75, "promote"), (1.0, "stop")])
def test_latency_as_the_primary_must_fall(slowdown, verdict):
    plan = plan_of(primary={"name": "latency", "latency": {}, "effect": "15%"})
    service = SimulatedService(plan, latency=milliseconds(slowdown=slowdown), errors=rates(0))
    assert service.until().decision == verdict


@pytest.mark.parametrize(("live", "warned"), [(0.05, False), (0.12, True)])
def test_stable_far_from_its_declared_baseline_is_a_warning(live, warned):
    plan = plan_of(canary(50, "1h"), guardrails=[REFUSALS | {"baseline": 0.05}])
    warnings = SimulatedService(plan, refusals=rates(live)).until(steps=5).warnings
    assert any("far from the policy's baseline of 5.0%" in text for text in warnings) == warned


def test_a_plan_that_needs_more_units_than_there_are_is_refused_with_a_margin_that_works():
    text = refusal(plan_of(guardrails=[REFUSALS, ERRORS | {"margin": "0.5pp"}], expectedUnits=2000))
    assert text.startswith("spec.guardrails[1].margin: errors at 0.5pp needs 1,686 units an arm")
    assert "write 0.85pp or more" in text
    assert refusal(plan_of(guardrails=[ERRORS | {"margin": "0.85pp"}], expectedUnits=2000)) is None


@pytest.mark.parametrize(
    ("plan", "start"),
    [
        ({"expectedUnits": 150}, "spec.expectedUnits"),
        ({"expectedUnits": 1000, "primary": RESOLVED | {"baseline": 0.4}}, "spec.primary.effect"),
        (
            {"expectedUnits": 1000, "guardrails": [LATENCY | {"latency": {"percentile": 99.9}}]},
            "spec.guardrails[0].latency.percentile",
        ),
    ],
)
def test_a_refusal_names_the_field(plan, start):
    assert refusal(plan_of(**plan)).startswith(start)


def test_what_does_not_gate_is_no_ground_for_refusal():
    narrow = ERRORS | {"margin": "0.01pp"}
    assert refusal(plan_of(guardrails=[narrow])) is None
    assert refusal(plan_of(shadow(), guardrails=[narrow], expectedUnits=10)) is None
    assert refusal(plan_of(guardrails=[narrow | {"action": "warn"}], expectedUnits=500)) is None


def test_a_fixed_plan_is_sized_by_its_primary():
    plan = plan_of(primary=RESOLVED, method="fixed")
    assert units_needed(plan, plan.primary, 0.02, 0.09) == 3532
    assert amount_for(plan, plan.primary, 3533, 0.09) == approx(0.02)
    assert amount_for(plan, plan.primary, 50, 0.09) is None


def test_a_step_too_small_to_justify_the_next_is_refused_with_a_share_that_works():
    narrow = {"guardrails": [ERRORS | {"margin": "0.5pp"}], "expectedUnits": 10_000}
    text = refusal(plan_of(canary(1), canary(50), **narrow))
    assert text.startswith("spec.stages[0].canary.percent: ")
    enough = float(text.rpartition("write ")[2].split()[0])
    assert refusal(plan_of(canary(enough), canary(50), **narrow)) is None
    assert refusal(plan_of(canary(1), canary(5), canary(50), **narrow)) is None
    for percent, verdict in ((1, "hold"), (1.2 * enough, "promote")):
        plan = plan_of(canary(percent), canary(50), **narrow)
        assert (
            SimulatedService(plan, users=10_000, errors=rates(0)).until(steps=60).decision
            == verdict
        )


def test_a_run_stuck_on_too_small_a_step_is_told_so():
    plan = plan_of(canary(1), canary(50), guardrails=[ERRORS | {"margin": "0.5pp"}])
    seen = SimulatedService(plan, users=10_000, errors=rates(0)).until(requests=5000, steps=40)
    assert "can never leave 1%" in seen.warnings[0]
    assert not SimulatedService(plan, errors=rates(0)).until(requests=500, steps=40).warnings


@pytest.mark.parametrize(
    ("feed", "verdict", "cause"),
    [
        (OutcomeFeed(open=300), "progress", "300 more wait for their 1h window"),
        (OutcomeFeed(open=300, unheard=900), "hold", "no resolved report has come"),
    ],
)
def test_a_baseline_that_waits_for_outcomes_says_why(feed, verdict, cause):
    service = SimulatedService(plan_of(primary=RESOLVED | {"effect": "10%"}), errors=rates(0))
    service.know(feeds={"resolved": feed})
    seen = service.step(seconds=600)
    assert (seen.decision, seen.reason) == (verdict, "MeasuringBaseline")
    assert cause in seen.message
