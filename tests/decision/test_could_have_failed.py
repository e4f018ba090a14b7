"""A metric clears only if a dead model would have broken it."""

import numpy as np
import pytest

from rampgate.evidence.look_context import Coverage, JudgeState, OutcomeFeed
from rampgate.routing import CANARY
from tests.support.decisions import (
    ERRORS,
    HELPFUL,
    REFUSALS,
    RESOLVED,
    SimulatedService,
    canary,
    metric_of,
    plan_of,
    rates,
)  # fmt: skip


def service_with(guardrail, model, **plan):
    plan = plan_of(guardrails=[ERRORS, guardrail], **plan)
    return SimulatedService(plan, errors=rates(0), **{guardrail["name"]: model})


@pytest.mark.parametrize(("stable", "candidate"), [(1, 1), (0.45, 0.4), (0.9, 0.02)])
def test_nothing_is_proved_against_a_broken_control(stable, candidate):
    service = SimulatedService(plan_of(), errors=rates(stable, candidate))
    seen = service.until(steps=20)
    assert (seen.decision, seen.reason, seen.alert) == ("hold", "ControlBroken", True)


def test_the_run_goes_on_once_an_outage_of_both_arms_has_passed():
    service = SimulatedService(plan_of(), errors=rates(1))
    assert service.until(steps=2, requests=200).reason == "ControlBroken"
    service.models["errors"] = rates(0.001)
    assert service.until().decision == "promote"


@pytest.mark.parametrize("seed", range(5))
def test_stables_past_outage_does_not_hide_a_candidate_that_fails_now(seed):
    service = SimulatedService(plan_of(), seed=seed, errors=rates(1, 0.08))
    service.until(steps=3, requests=400)
    service.models["errors"] = rates(0, 0.08)
    assert service.until(requests=400).decision == "rollback"


def test_a_service_that_always_fails_much_passes_once_it_says_so():
    plan = plan_of(guardrails=[ERRORS | {"baseline": 0.3, "margin": "5pp"}])
    assert SimulatedService(plan, errors=rates(0.3)).until().decision == "promote"


THUMBS = {"name": "thumbs", "response": {"jsonPath": "$.up"}, "better": "higher", "margin": "5pp"}


@pytest.mark.parametrize(
    ("guardrail", "model"),
    [
        (THUMBS, rates(0.028, 0.002)),
        (THUMBS, rates(0)),
        (REFUSALS, rates(0.99, 1)),
        (THUMBS | {"margin": 5}, lambda service, arms, users: 2.0 * (arms == 0)),
    ],
)
def test_a_margin_that_is_larger_than_all_that_could_be_lost_holds(guardrail, model):
    seen = service_with(guardrail, model).until(steps=20)
    assert (seen.decision, seen.reason, seen.alert) == ("hold", "MarginTooWide", True)


def test_the_hold_says_what_margin_would_work():
    seen = service_with(THUMBS, rates(0.028)).until(steps=20)
    assert "could not fail" in seen.message
    assert "write one below 1.3 pp" in seen.message
    assert service_with(THUMBS | {"margin": "1.3pp"}, rates(0.028)).until().decision == "promote"


@pytest.mark.parametrize(
    ("guardrail", "live"),
    [(THUMBS | {"baseline": 0.8}, 0.2), (REFUSALS | {"baseline": 0.2, "margin": "50%"}, 0.02)],
)
def test_a_baseline_so_wrong_that_the_margin_means_something_else_holds(guardrail, live):
    seen = service_with(guardrail, rates(live)).until(steps=20)
    assert (seen.decision, seen.reason) == ("hold", "BaselineWrong")


def test_a_baseline_that_is_only_somewhat_off_warns_at_the_promotion():
    seen = service_with(THUMBS | {"baseline": 0.4}, rates(0.6)).until()
    assert seen.decision == "promote"
    assert "far from the policy's baseline" in seen.warnings[0]


def labelled(measure, classes, stable, candidate):
    label = {"jsonPath": "$.class", "measure": measure}
    service = service_with(
        {"name": "quality", "label": label, "margin": "5pp"}, rates(stable, candidate)
    )
    service.step()
    service.step()
    service.evidence.cohorts[CANARY].metrics[1].add_histogram(0, classes)
    return service.until(steps=30)


def test_precision_holds_while_only_positives_are_labelled():
    seen = labelled("precision", {"positive": 900}, 1, 1)
    assert (seen.decision, seen.reason) == ("hold", "MarginTooWide")
    assert "every label of quality is positive" in seen.message


def test_accuracy_holds_where_a_model_that_never_flags_would_be_within_the_margin():
    assert labelled("accuracy", {"0": 980, "1": 20}, 0.99, 0.98).reason == "MarginTooWide"
    assert labelled("accuracy", {"0": 600, "1": 400}, 0.99, 0.99).decision == "promote"


REFUNDS = {"name": "refunds", "outcome": {"event": "refund"}, "better": "lower", "margin": "5pp"}


@pytest.mark.parametrize(
    ("late", "decision"), [({0: 90, 1: 900}, "hold"), ({0: 900, 1: 900}, "promote")]
)
def test_outcomes_that_missed_their_windows_hold_if_they_could_change_the_verdict(late, decision):
    service = service_with(REFUNDS, rates(0.03), stages=[canary(50, "3m")])
    service.until(steps=6)
    service.know(feeds={"refunds": OutcomeFeed(service.now + 600, late=late)})
    seen = service.step()
    assert seen.decision == decision
    assert (seen.reason == "OutcomesLate") == (decision == "hold")
    assert "came after their windows" in seen.warnings[0]


def test_a_win_that_late_outcomes_would_undo_holds():
    plan = plan_of(canary(50, "3m"), primary=RESOLVED)
    service = SimulatedService(plan, errors=rates(0), resolved=rates(0.3, 0.4))
    service.until(steps=6)
    service.know(feeds={"resolved": OutcomeFeed(service.now + 600, late={0: 400})})
    assert service.step().reason == "OutcomesLate"


def test_a_promotion_says_what_was_not_checked():
    judged = {"name": "quality", "judge": {"question": "Is it good?"}, "margin": "5pp"}
    service = service_with(judged, rates(0.9, 0.1))
    service.know(judges={"quality": JudgeState()})
    assert service.until().message.endswith(
        "; not checked: quality, whose judge is not calibrated; what the answers say."
    )
    assert "not checked" not in service_with(REFUSALS, rates(0.05)).until().message


def test_a_scoring_backlog_holds():
    service = SimulatedService(plan_of(), errors=rates(0))
    service.look()
    service.know(coverage=Coverage(scoring_delay=30))
    assert service.until(steps=10).reason == "CatchingUp"
    service.know(coverage=Coverage(scoring_delay=0.1))
    assert service.until(steps=5).decision == "promote"


def test_the_evidence_of_released_routers_rolls_back_and_never_promotes():
    outdated = Coverage(matched=10_000, unaccounted=10_000)
    plan = plan_of(primary=HELPFUL)
    good = SimulatedService(plan, errors=rates(0), helpful=rates(0.4, 0.5))
    bad = SimulatedService(plan, errors=rates(0, 0.3), helpful=rates(0.4, 0.5))
    for service in (good, bad):
        service.look()
        service.know(coverage=outdated)
    seen = good.until(steps=20)
    assert (seen.reason, metric_of(seen, "errors").verdict) == ("RoutersOutdated", "undecided")
    assert bad.until().decision == "rollback"
    good.know(coverage=Coverage(matched=25_000, unaccounted=10_000))
    assert good.step().decision == "promote"


def test_a_breach_by_the_exact_test_shows_its_events_and_no_interval_that_denies_it():
    service = SimulatedService(plan_of(canary(1)), errors=rates(0, 1))
    shown = metric_of(service.until(requests=50, seconds=1), "errors")
    assert (shown.verdict, shown.interval) == ("breached", None)
    assert "the candidate had 2 of the 2 first bad events" in shown.note


def abandoning(stable, candidate):
    """NaN is a request whose client left."""
    leaves = rates(stable, candidate)
    return lambda service, arms, users: np.where(leaves(service, arms, users), np.nan, 0.0)


@pytest.mark.parametrize(
    ("percent", "stable", "candidate"), [(1, 0, 1), (50, 0, 1), (50, 0.1, 0.25)]
)
def test_an_excess_of_abandoned_requests_is_a_breach(percent, stable, candidate):
    plan = plan_of(canary(percent, "1h"))
    seen = SimulatedService(plan, errors=abandoning(stable, candidate)).until(
        requests=200, steps=20
    )
    assert (seen.decision, seen.reason) == ("rollback", "GuardrailBreached")
    assert "clients gave up on" in seen.message


def test_clients_that_begin_to_leave_late_in_a_long_run_are_seen_in_a_window():
    service = SimulatedService(plan_of(canary(50, "5d")), errors=abandoning(0.05, 0.05))
    assert service.until(steps=60, requests=2000, seconds=600).decision == "progress"
    service.models["errors"] = abandoning(0.05, 1)
    seen = service.until(steps=6, requests=100, seconds=10)
    assert seen.decision == "rollback"
    assert "within a recent" in seen.message


def test_a_candidate_that_hangs_with_all_the_traffic_is_rolled_back():
    service = SimulatedService(
        plan_of(canary(50), canary(100, "1h")), errors=abandoning(0.05, 0.05)
    )
    service.reach(1)
    service.models["errors"] = abandoning(0.05, 1)
    assert service.until(steps=3, requests=50).decision == "rollback"


def test_as_many_abandoned_requests_in_both_arms_need_not_clear():
    runs = [SimulatedService(plan_of(), seed=s, errors=abandoning(0.1, 0.1)) for s in range(10)]
    assert [run.until(explain=False).decision for run in runs] == ["promote"] * 10


@pytest.mark.parametrize(("hanging", "decision"), [(0.3, "hold"), (0, "promote")])
def test_calls_that_have_not_ended_are_no_successes(hanging, decision):
    service = SimulatedService(plan_of(), errors=rates(0))
    for step in range(1, 12):
        service.know(coverage=Coverage(in_flight={0: 20, 1: 40 + int(500 * step * hanging)}))
        if (seen := service.step()).decision == "promote":
            break
    assert seen.decision == decision
    assert ("have yet to end" in seen.message) == bool(hanging)


@pytest.mark.parametrize(
    ("reporting", "reason"), [({0: 90}, "FeedSilent"), ({0: 90, 1: 1}, "Promoted")]
)
def test_a_candidate_whose_users_are_never_reported_on_gains_nothing_by_it(reporting, reason):
    service = service_with(REFUNDS, rates(0.03, 0), stages=[canary(50, "3m")])
    service.until(steps=6)
    service.know(feeds={"refunds": OutcomeFeed(service.now + 600, reporting=reporting)})
    assert service.step().reason == reason


@pytest.mark.parametrize("errors", [rates(0, 1), abandoning(0, 1)])
def test_a_service_of_a_few_accounts_does_not_keep_a_dead_candidate(errors):
    service = SimulatedService(plan_of(), users=8, errors=errors)
    service.look()
    assert 3 <= service.arms_of(np.arange(8)).sum() <= 5
    assert service.until(steps=3).decision == "rollback"


def test_a_lone_account_that_the_candidate_fails_alerts():
    service = SimulatedService(plan_of(), users=8, errors=rates(0, 1))
    service.look()
    users = np.arange(8)
    arms = service.arms_of(users)
    service.visitors = lambda count: np.resize([*users[arms == 0], users[arms == 1][0]], count)
    seen = service.until(steps=3)
    assert (seen.reason, seen.alert) == ("DominantUnit", True)


@pytest.mark.parametrize(
    ("turned_away", "reason"),
    [
        ((0, 1), "GuardrailBreached"),
        ((0, 0.5), "RequestsTurnedAway"),
        ((1, 1), "RequestsTurnedAway"),
        ((0.3, 0.3), "Promoted"),
    ],
)
def test_statuses_that_errors_does_not_count_are_no_answers_either(turned_away, reason):
    service = SimulatedService(plan_of(canary(50, "2m")), errors=rates(0))
    service.until(steps=4)
    for arm, ended in service.evidence.cohorts[CANARY].endings.items():
        ended.failed = round(turned_away[arm] * ended.succeeded)
        ended.succeeded -= ended.failed
    service.now += 60
    assert service.look().reason == reason


def test_a_candidate_whose_calls_never_end_is_rolled_back_once_that_has_lasted():
    service = SimulatedService(plan_of(canary(50, "1h")), errors=rates(0))
    service.look()
    users = service.visitors(1000)
    service.serve(users[service.arms_of(users) == 0])
    service.evidence.cohorts[CANARY].enrolled[1] = 500
    service.know(coverage=Coverage(in_flight={0: 3, 1: 500}))
    assert service.step(requests=0, seconds=60).decision == "progress"
    seen = service.step(requests=0, seconds=300)
    assert seen.decision == "rollback"
    assert "of the candidate's calls have never ended" in seen.message
