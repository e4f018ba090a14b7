import re

import pytest

from rampgate.evidence.cohort_sums import CohortSums
from rampgate.evidence.look_context import Coverage
from rampgate.routing import CANARY
from rampgate.spec.state import Limit
from rampgate.stats.accumulate import sums_of
from rampgate.stats.sums import Sums
from tests.support.decisions import (
    ERRORS,
    HELPFUL,
    LATENCY,
    REFUSALS,
    RESOLVED,
    SimulatedService,
    canary,
    concluded,
    metric_of,
    milliseconds,
    plan_of,
    rates,  # fmt: skip
)

RAMP = (canary(1), canary(5), canary(25), canary(50))
APPROVAL = {"approval": {}}


def service_of(*stages, gain=0.1, guardrails=(ERRORS,), models=None, **plan):
    plan = plan_of(*stages, guardrails=guardrails, **{"primary": HELPFUL} | plan)
    return SimulatedService(
        plan, **{"helpful": rates(0.4, 0.4 + gain), "errors": rates(0.002)} | (models or {})
    )


def support_bot(method, **more):
    plan = plan_of(primary=RESOLVED | {"baseline": 0.42}, guardrails=[REFUSALS], method=method)
    ledger = CohortSums.empty(plan)
    for track, events in zip(
        ledger.metrics, ((168, 200), more.pop("refused", (20, 40))), strict=True
    ):
        track.arms = {arm: Sums.of_events(count, 400) for arm, count in enumerate(events)}
    ledger.enrolled = {0: 400, 1: 400}
    limits = {"resolved": Limit(amount=0.08, baseline=0.42), "refusals": Limit(amount=0.02)}
    return concluded(plan, limits, ledger, **more)


def test_the_fixed_method_rolls_the_support_bot_back_though_its_primary_is_significant():
    result = support_bot("fixed")
    assert [metric.verdict for metric in result.metrics] == ["won", "breached"]
    assert result.tests[0].p == pytest.approx(0.0232, abs=5e-5)
    assert result.message == (
        "Rolled back: refusals rose from 5.0% to 10.0% (+5.0 pp, +100.0% relative, margin 2 pp) "
        "among 400 users; the data ends short of the planned 598 users an arm."
    )


def test_the_sequential_method_holds_the_support_bot():
    result = support_bot("sequential")
    assert result.decision == "hold"
    assert result.metrics[1].interval[1] == pytest.approx(0.102026, abs=5e-7)


def test_an_estimate_of_exactly_the_margin_passes_the_fixed_method_but_not_before_the_end():
    assert support_bot("fixed", refused=(20, 28)).decision == "promote"
    assert support_bot("fixed", refused=(20, 28), final=False).decision == "hold"


def test_a_better_candidate_climbs_every_stage_and_is_promoted():
    service, shares = service_of(*RAMP), []
    seen = service.until(lambda seen: shares.append(seen.run.share))
    assert (seen.decision, seen.run.won, seen.run.wanted) == ("promote", True, 1)
    assert list(dict.fromkeys(shares)) == [0.01, 0.05, 0.25, 0.5]
    assert re.match(
        r"Promoted v2: helpful rose from .+ pp, \+[\d.]+% relative\) among", seen.message
    )
    assert [metric.verdict for metric in seen.metrics] == ["won", "clear"]


def test_no_gain_is_a_null_result_that_says_what_it_rules_out():
    seen = service_of(gain=0).until()
    assert (seen.decision, seen.reason) == ("stop", "NullResult")
    assert "rules out a gain above" in seen.message


def test_a_guardrail_outranks_a_winning_primary_and_every_breach_is_named():
    models = {"errors": rates(0.002, 0.2), "refusals": rates(0.05, 0.3)}
    seen = service_of(gain=0.3, guardrails=[ERRORS, REFUSALS], models=models).until()
    assert seen.decision == "rollback"
    assert re.match(r"Rolled back at 50%: errors rose .+; refusals rose .+ users\.$", seen.message)


def test_an_outage_is_stopped_after_a_handful_of_users():
    service = service_of(*RAMP, models={"errors": rates(0.002, 1)})
    assert service.until(requests=20, seconds=0.1).decision == "rollback"
    assert service.evidence.cohorts[CANARY].enrolled[1] <= 3


def test_an_outage_is_seen_while_the_control_arm_is_empty():
    service = service_of(*RAMP, models={"errors": rates(0, 1)})
    service.look()
    users = service.visitors(500)
    service.serve(users[service.arms_of(users) != 0])
    assert service.look().decision == "rollback"


def test_an_incident_in_both_arms_seldom_rolls_back():
    decisions = []
    for seed in range(20):
        plan = plan_of(canary(5, "1h"), primary=HELPFUL)
        service = SimulatedService(plan, seed=seed, helpful=rates(0.4, 0.5), errors=rates(0.002))
        service.until(steps=10, explain=False)
        service.models["errors"] = rates(0.3)
        decisions.append(service.until(steps=20, explain=False).decision)
    assert decisions.count("rollback") <= 1  # At an alpha of 5%.


def test_a_share_is_not_raised_while_the_harm_possible_is_over_budget():
    service = service_of(canary(1, "0"), canary(50))
    seen = service.until(steps=5)
    assert (seen.decision, seen.run.share) == ("hold", 0.01)
    assert re.search(r"too much for a 50% share; about \w+ more at this traffic", seen.message)
    before = service.now
    service.reach(1)
    assert 0.3 < (service.now - before) / seen.seconds_left < 3


def test_a_required_metric_must_settle_before_the_stage_is_left():
    service = service_of(canary(25, "0", require=["helpful"]), canary(50))
    assert metric_of(service.reach(1, requests=400), "helpful").verdict == "won"


def test_a_primary_with_a_margin_needs_only_to_be_no_worse():
    primary = {key: HELPFUL[key] for key in ("name", "response", "better")} | {"margin": "5pp"}
    assert service_of(gain=0, primary=primary).until().decision == "promote"
    assert service_of(gain=-0.15, primary=primary).until().decision == "rollback"


@pytest.mark.parametrize(("gain", "verdict"), [(0.1, "promote"), (0, "stop"), (-0.1, "stop")])
def test_the_fixed_method_decides_once_at_its_planned_size(gain, verdict):
    plan = plan_of(primary=RESOLVED | {"baseline": 0.1, "effect": "2pp"}, method="fixed")
    service = SimulatedService(plan, resolved=rates(0.1, 0.1 + gain), errors=rates(0))
    early = service.until(steps=6)
    assert (metric_of(early, "resolved").verdict, early.metrics[0].interval) == ("waiting", None)
    assert "of the 3,532 users needed" in early.message
    seen = service.until()
    assert seen.decision == verdict
    assert 3532 <= seen.metrics[0].candidate.units < 4200


@pytest.mark.parametrize("command", [{"paused": True}, {"veto": "it feels off"}])
def test_a_person_holds_a_winner_past_the_deadline_and_guardrails_still_act(command):
    service = service_of(deadline="5m")
    service.look()
    service.command(**command)
    seen = service.until(steps=15)
    assert (seen.decision, seen.run.won) == ("hold", False)
    service.models["errors"] = rates(0.002, 0.5)
    assert service.step().decision == "rollback"


def test_a_paused_run_does_not_begin():
    service = service_of()
    service.command(paused=True)
    assert (service.look().reason, service.run.entered_at) == ("Paused", None)


def test_an_approval_waits_past_the_deadline_and_what_follows_still_gets_its_time():
    service = service_of(canary(5), APPROVAL, canary(50), deadline="20m")
    service.reach(1)
    assert service.step(seconds=86_400).reason == "AwaitingApproval"
    service.command(approved=1)
    assert service.until().decision == "promote"


def test_a_guardrail_that_breaks_while_approval_is_awaited_rolls_back():
    service = service_of(canary(50), APPROVAL)
    service.reach(1)
    assert "helpful rose" in service.step().message
    service.models["errors"] = rates(0.002, 0.5)
    service.command(approved=1)
    assert service.step().decision == "rollback"


def test_a_stage_is_entered_only_when_the_candidate_is_ready_for_it():
    service = service_of(canary(5), canary(50))
    for ready, wanted, share in ((0, 0.05, 0), (0.05, 0.5, 0.05), (0.5, 1, 0.5)):
        service.know(capacity=ready)
        seen = service.until(lambda seen: seen.reason == "AwaitingCapacity")
        assert (seen.decision, seen.run.wanted, seen.run.share) == ("hold", wanted, share)
    service.know(capacity=1)
    assert service.look().decision == "promote"


@pytest.mark.parametrize("percent", [90, 100])
def test_a_capacity_step_needs_traffic_and_rolls_back_a_candidate_that_buckles(percent):
    for errors, verdict in ((0.002, "promote"), (0.3, "rollback")):
        service = service_of(canary(50), canary(percent))
        service.reach(1)
        assert service.until(requests=0, steps=4).decision == "hold"
        service.models |= {"errors": rates(0.002, errors), "helpful": rates(0.4)}
        assert service.until().decision == verdict


def test_a_late_outage_does_not_hide_behind_a_healthy_past():
    service = service_of(canary(50, "7d"))
    service.until(requests=5000, seconds=3600, steps=12, explain=False)
    service.models["errors"] = rates(0.002, 1)
    seen = service.step(requests=100)
    assert seen.decision == "rollback"
    assert "within a recent 1m" in seen.message
    assert metric_of(seen, "errors").difference < 0.005


def test_a_late_rise_in_a_number_is_caught_too():
    cost = {"name": "cost", "response": {"jsonPath": "$.cost"}, "better": "lower", "margin": 10}
    service = service_of(canary(50, "7d"), guardrails=[cost], models={"cost": milliseconds()})
    service.until(requests=5000, seconds=3600, steps=12, explain=False)
    service.models["cost"] = milliseconds(slowdown=2)
    seen = service.step(requests=600)
    assert seen.decision == "rollback"
    assert metric_of(seen, "cost").difference < 10


def test_an_arm_that_loses_units_raises_the_alarm():
    service = service_of(canary(50), gain=0.3)
    service.look()
    users = service.visitors(8000)
    service.serve(users[(service.arms_of(users) == 0) | (users % 5 > 0)])
    seen = service.step(seconds=600)
    assert (seen.decision, seen.reason, seen.alert) == ("hold", "SampleRatioMismatch", True)


@pytest.mark.parametrize(
    ("coverage", "reason"),
    [
        (Coverage(matched=1000, lost=11), "EvidenceGap"),
        (Coverage(wiped=True), "EvidenceLost"),
        (Coverage(last_batch=0.0), "RoutersSilent"),
        (Coverage(backlog=True), "CatchingUp"),
    ],
)
def test_missing_evidence_holds_a_winner_until_the_deadline_stops_it(coverage, reason):
    service = service_of(deadline="1h")
    service.look()
    service.know(coverage=coverage)
    assert service.until(steps=10).reason == reason
    assert service.step(seconds=3600).reason == "DeadlineExceeded"


def test_a_small_gap_does_not_hold_and_anonymous_requests_warn():
    service = service_of()
    service.know(coverage=Coverage(matched=1000, lost=10, anonymous=400))
    seen = service.until()
    assert seen.decision == "promote"
    assert seen.warnings[0].startswith("40.0% of requests have no unit id in the header x-user")


def test_a_service_with_too_few_users_is_told_that_its_plan_can_never_pass():
    plan = plan_of(guardrails=[ERRORS | {"margin": "0.5pp"}])
    small, large = (
        SimulatedService(plan, users=1000, errors=rates(0)),
        SimulatedService(plan, errors=rates(0)),
    )
    assert "errors needs about 1,686" in small.until(steps=20).warnings[0]
    assert not large.until(requests=100, steps=20).warnings


def test_a_slower_candidate_shows_though_both_arms_have_become_slow():
    service = service_of(guardrails=[LATENCY], models={"latency": milliseconds()})
    service.reach(0)
    service.models["latency"] = milliseconds(5000, slowdown=3)
    assert service.until(steps=15).decision == "rollback"


def test_a_look_that_changes_nothing_returns_the_same_run():
    service = service_of(canary(50, "1h"))
    service.until(steps=3)
    before = service.run
    assert service.step(seconds=1).run is before


def test_a_slower_candidate_shows_though_both_arms_have_only_lately_become_slow():
    service = service_of(
        canary(50, "10m"), guardrails=[LATENCY], models={"latency": milliseconds()}
    )
    service.until(steps=18)
    service.models["latency"] = milliseconds(5000, slowdown=3)
    assert service.until(steps=5).decision == "rollback"


@pytest.mark.parametrize(("burn_in", "verdict"), [({}, "promote"), ({"burnIn": "5m"}, "stop")])
def test_a_burn_in_keeps_novelty_from_winning(burn_in, verdict):
    service = SimulatedService(plan_of(primary=HELPFUL | burn_in), users=3000, errors=rates(0))
    service.models["helpful"] = rates(0.4, 0.6)
    service.look()
    service.step(6000)
    service.models["helpful"] = rates(0.4)
    assert service.until(requests=2000, seconds=300).decision == verdict


def test_one_outlier_keeps_a_number_from_clearing_on_thin_evidence():
    cost = {"name": "cost", "response": {"jsonPath": "$.cost"}, "better": "lower", "margin": 20}
    for outlier, verdict in ((100, "promote"), (50_000, "hold")):
        service = SimulatedService(plan_of(canary(50, "0"), guardrails=[cost]), cost=milliseconds())
        service.look()
        service.serve(service.visitors(2000))
        service.evidence.cohorts[CANARY].metrics[0].arms[0].merge(sums_of(1, [outlier]))
        assert service.look().decision == verdict
