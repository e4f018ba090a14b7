import numpy as np
import pytest

from rampgate.evidence.batch import CohortBatch
from rampgate.evidence.cohort_sums import CohortSums
from rampgate.evidence.fold import fold
from rampgate.evidence.look_context import Coverage, PreflightProgress
from rampgate.routing import CANARY, allocation_of
from rampgate.spec.state import UNENROLLED
from tests.support.decisions import (
    ERRORS,
    HELPFUL,
    RESOLVED,
    SimulatedService,
    canary,
    metric_of,
    plan_of,
    rates,
    shadow,  # fmt: skip
)

PREFLIGHT = {"preflight": {"cases": [{"name": "greets", "request": {"q": "hello"}}]}}
INTERLEAVE = {"interleave": {"percent": 10, "jsonPath": "$.items", "duration": "1m"}}
BANDIT = {"bandit": {"percent": 40, "duration": "8m"}}
HOLDBACK = {"holdback": {"percent": 20, "duration": "10m"}}
DIFFERS = {"name": "differs", "disagreement": {}, "margin": "5pp"}
ACCURACY = {"name": "accuracy", "label": {"jsonPath": "$.y"}, "margin": "2pp"}


@pytest.mark.parametrize(
    ("gate", "verdict", "words"),
    [
        (PreflightProgress(1, 6), "progress", "1 of 6 are done"),
        (PreflightProgress(1, 6, problem="no router answers"), "hold", "no router answers"),
        (
            PreflightProgress(3, 6, regressions=("greets refused",)),
            "rollback",
            "1 case regressed (greets",
        ),
        (PreflightProgress(6, 6, remarks=("greets is flaky",)), "progress", "v2 now serves 5%"),
    ],
)
def test_preflight_blocks_only_on_a_regression(gate, verdict, words):
    service = SimulatedService(plan_of(PREFLIGHT, canary(5)))
    assert service.look().run.wanted > 0
    assert service.look().reason == "PreflightRunning"
    service.know(preflight=gate)
    seen = service.look()
    assert (seen.decision, len(seen.warnings)) == (verdict, len(gate.remarks))
    assert words in seen.message


def test_a_failing_candidate_is_stopped_in_shadow_with_nobody_exposed():
    seen = SimulatedService(plan_of(shadow(), canary(5)), errors=rates(0.001, 0.1)).until()
    assert (seen.decision, seen.run.share) == ("rollback", 0)


def test_a_plan_with_no_canary_never_promotes():
    seen = SimulatedService(plan_of(shadow()), errors=rates(0.001)).until()
    assert (seen.decision, seen.reason) == ("stop", "ShadowPassed")


def test_a_shadow_leaves_outcomes_and_labels_to_the_canary_if_there_is_one():
    metrics = {"primary": RESOLVED, "guardrails": [ERRORS, ACCURACY]}
    SimulatedService(plan_of(shadow(), canary(5), **metrics), errors=rates(0)).reach(1)
    for stages in ((shadow(),), (shadow(require=["accuracy"]), canary(5))):
        seen = SimulatedService(plan_of(*stages, **metrics), errors=rates(0)).until(steps=6)
        assert seen.message == "Holding in shadow: no value has arrived for accuracy."


def test_a_shadows_guardrails_act_during_the_approval_after_it():
    service = SimulatedService(plan_of(shadow(), {"approval": {}}, canary(5)), errors=rates(0))
    service.reach(1)
    service.models["errors"] = rates(0, 0.5)
    assert service.step().decision == "rollback"


def test_disagreement_inside_its_margin_passes_and_is_still_shown_in_the_canary():
    plan = plan_of(shadow(), canary(50), guardrails=[ERRORS, DIFFERS])
    for seed in range(8):
        service = SimulatedService(
            plan, seed=seed, users=50_000, errors=rates(0), differs=rates(0, 0.04)
        )
        service.reach(1, requests=100, seconds=5)
    assert metric_of(service.until(), "differs").candidate.value == pytest.approx(0.04, abs=0.015)
    seen = SimulatedService(plan, errors=rates(0), differs=rates(0, 0.2)).until()
    assert seen.message.startswith("Rolled back in shadow: differs showed the models differing on")


@pytest.mark.parametrize("of", ["classes", "numbers"])
@pytest.mark.parametrize(("shift", "reason"), [(0, "ShadowPassed"), (3, "GuardrailBreached")])
def test_drift_is_the_distance_between_the_two_distributions(of, shift, reason):
    drift = {"name": "drift", "drift": {"of": of}, "margin": "10pp"}
    service = SimulatedService(
        plan_of(shadow(), guardrails=[drift]),
        drift=lambda w, arms, users: w.random.integers(1, 11, len(arms)) + shift * arms,
    )
    seen = service.until()
    assert seen.reason == reason
    assert seen.metrics[0].difference == pytest.approx(shift / 10, abs=0.07)


@pytest.mark.parametrize(
    ("votes", "verdict", "stage", "words"),
    [
        ((10, 20), "hold", 0, "30 of the 100 votes"),
        ((90, 30), "stop", 0, "the candidate lost"),
        ((5, 40), "progress", 1, "it won the interleaving"),
        ((100, 104), "progress", 1, "undecided"),
    ],
)
def test_only_a_clear_loss_in_interleaving_stops_the_run(votes, verdict, stage, words):
    service = SimulatedService(plan_of(INTERLEAVE, canary(5)))
    service.look()
    service.know(votes={"stage-0": votes})
    seen = service.step(0, seconds=60)
    assert (seen.decision, seen.run.stage) == (verdict, stage)
    assert words in seen.message


def bandit(helpful, errors=(0, 0, 0)):
    plan = plan_of(BANDIT, canary(50), primary=HELPFUL)
    return SimulatedService(
        plan, challengers=2, helpful=rates(0.4, *helpful), errors=rates(0, *errors)
    )


def test_a_bandit_favours_the_best_arm_and_the_canary_confirms_it_on_fresh_data():
    service = bandit((0.4, 0.55, 0.35))
    service.reach(1)
    enrolled = service.evidence.cohorts["stage-0"].enrolled
    assert enrolled[2] > 3 * max(enrolled[1], enrolled[3])
    assert (service.run.candidate.name, CANARY in service.evidence.cohorts) == ("v3", False)
    assert service.until().message.startswith("Promoted v3")


def test_a_bandit_stays_within_its_share_and_never_moves_a_unit_between_arms():
    service, users = bandit((0.4, 0.45, 0.5)), np.arange(20_000)
    service.look()
    before = service.arms_of(users)
    while service.step().run.stage == 0:
        arms = service.arms_of(users)
        assert (arms == before)[before != UNENROLLED].all()
        assert allocation_of(service.run).slices[-3].end <= 0.4
        before = arms
    assert (before > 0).mean() == pytest.approx(0.4, abs=0.02)


def test_the_same_evidence_gives_the_same_slices_after_a_restart():
    first, second = bandit((0.4, 0.42, 0.44)), bandit((0.4, 0.42, 0.44))
    for _ in range(8):
        second.run = type(second.run).model_validate(second.run.dump())
        assert first.step().run.slices == second.step().run.slices


def test_a_harmful_arm_is_removed_at_once_however_well_it_does():
    service = bandit((0.4, 0.5, 0.9), errors=(0, 0, 0.5))
    seen = service.until(lambda seen: seen.reason == "ArmRemoved", steps=4)
    assert "removed v4, on which errors rose" in seen.message
    assert 3 not in {part.arm for part in service.run.slices}
    service.reach(1)
    assert [arm.name for arm in service.run.arms] == ["v1", "v3", "v2"]


def test_a_bandit_with_only_harmful_arms_is_rolled_back():
    assert bandit((0.5, 0.5, 0.5), errors=(0.5, 0.5, 0.5)).until().decision == "rollback"


def test_a_paused_bandit_gives_out_no_more():
    service = bandit((0.4, 0.5, 0.6))
    slices = service.look().run.slices
    service.command(paused=True)
    assert service.until(steps=5).run.slices == slices


def promoted():
    service = SimulatedService(
        plan_of(canary(50), HOLDBACK, primary=HELPFUL), helpful=rates(0.4, 0.55), errors=rates(0)
    )
    seen = service.until(requests=3000)
    assert (seen.decision, seen.run.stage, seen.run.share) == ("promote", 1, 0.8)
    assert seen.message.endswith("; 20% stay on v1.")
    return service


@pytest.mark.parametrize(("later", "faded"), [(0.55, False), (0.4, True)])
def test_a_holdback_reports_the_long_run_effect(later, faded):
    service = promoted()
    service.models["helpful"] = rates(0.4, later)
    seen = service.until()
    assert (seen.decision, "faded" in seen.message, bool(seen.warnings)) == ("finish", faded, faded)
    assert seen.metrics[0].difference == pytest.approx(later - 0.4, abs=0.03)


def test_guardrails_act_in_a_holdback():
    service = promoted()
    service.models["errors"] = rates(0, 0.2)
    assert service.until().message.startswith("Rolled back in the holdback: errors rose")


def test_a_holdback_with_no_traffic_still_ends():
    assert promoted().until(requests=0).decision == "finish"


def test_an_approval_that_comes_after_the_deadline_leaves_time_to_scale_up():
    service = SimulatedService(
        plan_of(canary(50), {"approval": {}}, deadline="1h"), errors=rates(0)
    )
    service.reach(1)
    service.know(capacity=0.5)
    service.step(seconds=7200)
    service.command(approved=1)
    assert [service.step().reason for _ in range(2)] == ["AwaitingCapacity"] * 2
    assert service.step(seconds=3600).reason == "DeadlineExceeded"


def test_a_shadow_stage_that_requires_a_fixed_primary_waits_only_for_its_units():
    plan = plan_of(shadow(require=["helpful"]), canary(50), primary=HELPFUL, method="fixed")
    service = SimulatedService(plan, helpful=rates(0.4, 0.6), errors=rates(0))
    assert "needed in each arm are in for helpful" in service.until(steps=3).message
    assert service.until(steps=40).decision == "promote"


def leave_out(service, **counts):
    sums = service.evidence.cohorts.setdefault("stage-0", CohortSums.empty(service.plan))
    fold(sums, CohortBatch("stage-0", left_out=counts), {})


def test_a_shadow_whose_requests_are_all_left_out_holds_and_says_why():
    service = SimulatedService(plan_of(shadow(), canary(50)), errors=rates(0))
    service.reach(0, requests=0)
    leave_out(service, acts=150)
    seen = service.until(requests=0, steps=5)
    assert seen.decision == "hold"
    assert "all 150 sampled requests write, act or name stored state" in seen.message


def test_status_says_how_many_requests_were_left_out():
    service = SimulatedService(plan_of(shadow(), canary(50)), errors=rates(0))
    service.reach(0, requests=0)
    leave_out(service, acts=150, namesState=1)
    assert (
        "The comparison leaves out 150 requests, because a copy would write or act, and 1 request, "
        "because only one model holds the stored state that is named."
    ) in service.reach(1).warnings


def test_a_passed_shadow_is_noted_until_traffic_moves_or_the_pass_is_in_doubt():
    service = SimulatedService(plan_of(shadow(), {"approval": {}}, canary(50)), errors=rates(0))
    assert not service.reach(0).run.shadow_passed
    assert service.reach(1).run.shadow_passed
    service.know(coverage=Coverage(matched=100, lost=50))
    assert not service.look().run.shadow_passed
    service.know(coverage=Coverage())
    assert service.look().run.shadow_passed
    service.command(approved=1)
    assert not service.reach(2).run.shadow_passed
