"""Only evidence promotes."""

import numpy as np
import pytest

from rampgate.evidence.look_context import JudgeState, OutcomeFeed
from rampgate.spec.status import Agreement
from tests.support.decisions import (
    ERRORS,
    HELPFUL,
    REFUSALS,
    START,
    SimulatedService,
    canary,
    metric_of,
    plan_of,
    rates,
    shadow,  # fmt: skip
)

FRAUD = {"name": "fraud", "outcome": {"event": "fraud"}, "better": "lower", "margin": "2pp"}
POLITE = {"name": "polite", "judge": {"question": "Is it polite?"}, "margin": "5pp"}


def test_a_metric_that_nothing_produces_holds_and_is_named():
    seen = SimulatedService(plan_of(guardrails=[ERRORS, REFUSALS]), errors=rates(0)).until(steps=10)
    assert seen.message == "Holding at 50%: no value has arrived for refusals."


def test_time_never_turns_undecided_into_a_pass():
    service = SimulatedService(plan_of(deadline="1h"), errors=rates(0))
    seen = service.until(requests=10, seconds=600)
    assert (seen.decision, seen.reason) == ("stop", "DeadlineExceeded")
    assert "errors could still be up to" in seen.message


def test_failing_to_prove_harm_is_not_a_pass():
    cost = {"name": "cost", "response": {"jsonPath": "$.c"}, "better": "lower", "margin": 1}
    service = SimulatedService(
        plan_of(canary(5, "0"), canary(50), guardrails=[cost]),
        cost=lambda w, arms, users: np.where(
            (arms == 1) & (w.random.random(len(arms)) < 0.7), 100, 1
        ),
    )
    service.look()
    seen = service.step(requests=200)
    assert (seen.decision, seen.run.share) == ("hold", 0.05)
    assert service.until().decision == "rollback"


def test_a_quiet_night_is_waited_out():
    service = SimulatedService(plan_of(), errors=rates(0))
    service.until(requests=100, steps=3)
    seen = service.until(requests=0, seconds=3600, steps=8)
    assert (seen.decision, seen.alert) == ("hold", False)
    assert "errors could still be" in seen.message
    assert service.until().decision == "promote"


def test_a_shadow_with_no_traffic_cannot_pass():
    seen = SimulatedService(plan_of(shadow(), canary(5))).until(requests=0, steps=10)
    assert (seen.decision, seen.run.stage) == ("hold", 0)


def test_no_event_at_all_is_not_zero_fraud():
    seen = SimulatedService(plan_of(guardrails=[FRAUD]), fraud=rates(0)).until(steps=10)
    assert (seen.decision, seen.reason) == ("hold", "AwaitingEvents")


@pytest.mark.parametrize(
    ("feed", "verdict"),
    [
        (OutcomeFeed(START + 300, open=500, unheard=3), "promote"),
        (OutcomeFeed(START + 300, unheard=900), "hold"),
        (OutcomeFeed(START - 1, open=500), "hold"),
        (OutcomeFeed(None, unheard=50), "hold"),
    ],
)
def test_a_feed_that_has_died_holds_and_a_short_lull_does_not(feed, verdict):
    service = SimulatedService(plan_of(canary(50, "5m"), guardrails=[FRAUD]), fraud=rates(0.02))
    service.until(steps=10)
    service.know(feeds={"fraud": feed})
    seen = service.step(seconds=1000 if feed.last_report == START - 1 else 30)
    assert seen.decision == verdict
    assert verdict == "promote" or "silence is not taken for 0" in seen.message


def unreadable(stable, candidate):
    lost = rates(stable, candidate)
    return lambda service, arms, users: np.where(lost(service, arms, users), np.nan, 0)


@pytest.mark.parametrize("stages", [(canary(50),), (shadow(), canary(50))])
@pytest.mark.parametrize("shares", [(0, 0.05), (0, 1), (0.9, 0.9)])
def test_answers_that_cannot_be_read_are_never_a_silent_pass(stages, shares):
    service = SimulatedService(
        plan_of(*stages, guardrails=[REFUSALS]), refusals=unreadable(*shares)
    )
    seen = service.until(steps=15)
    assert (seen.reason, seen.alert, seen.run.stage) == ("UnreadableAnswers", True, 0)
    assert seen.metrics[0].verdict == "error"


def test_a_few_unreadable_answers_in_both_arms_only_warn():
    seen = SimulatedService(plan_of(guardrails=[REFUSALS]), refusals=unreadable(0.05, 0.05)).until()
    assert seen.decision == "promote"
    assert "could not be read" in seen.warnings[0]


@pytest.mark.parametrize(("calibrated", "verdict"), [(True, "rollback"), (False, "promote")])
def test_a_judge_only_warns_until_it_is_calibrated(calibrated, verdict):
    plan = plan_of(primary=HELPFUL, guardrails=[POLITE])
    service = SimulatedService(plan, helpful=rates(0.4, 0.6), polite=rates(0.9, 0.5))
    service.know(judges={"polite": JudgeState(Agreement(labels=60, calibrated=calibrated))})
    seen = service.until()
    assert (seen.decision, metric_of(seen, "polite").verdict) == (verdict, "breached")
    assert len(seen.warnings) == (0 if calibrated else 2)


@pytest.mark.parametrize("amount", [{"effect": "5pp"}, {"margin": "5pp"}])
def test_an_uncalibrated_judge_cannot_promote_as_the_primary(amount):
    primary = {"name": "polite", "judge": POLITE["judge"]} | amount
    seen = SimulatedService(
        plan_of(primary=primary), polite=rates(0.5, 0.9), errors=rates(0)
    ).until(steps=10)
    assert (seen.decision, seen.reason) == ("hold", "JudgeUncalibrated")


def test_a_judge_that_is_down_holds():
    service = SimulatedService(plan_of(guardrails=[POLITE]), polite=rates(0.9))
    service.know(judges={"polite": JudgeState(Agreement(calibrated=True), problem="HTTP 503")})
    assert "polite is getting no verdicts: HTTP 503" in service.until(steps=10).message


def test_a_plan_that_only_warns_still_needs_traffic():
    service = SimulatedService(plan_of(guardrails=[ERRORS | {"action": "warn"}]), errors=rates(0))
    assert service.until(requests=0, steps=10).decision == "hold"
    assert service.until().decision == "promote"


def test_answers_that_stable_could_not_give_either_do_not_hold_the_last_step():
    plan = plan_of(canary(50), canary(100), guardrails=[REFUSALS])
    assert SimulatedService(plan, refusals=unreadable(0.05, 0.05)).until().decision == "promote"
