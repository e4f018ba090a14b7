"""The comparison is the one that was asked for: the same hours, and every user."""

import numpy as np
import pytest

from rampgate.routing import CANARY
from tests.support.decisions import (
    ERRORS,
    LATENCY,
    REFUSALS,
    SimulatedService,
    canary,
    metric_of,
    milliseconds,
    plan_of,
    rates,
    shadow,
)  # fmt: skip


def after_level_moves(before, after, slowdown, seed=0):
    plan = plan_of(guardrails=[ERRORS, LATENCY])
    service = SimulatedService(plan, seed=seed, errors=rates(0), latency=milliseconds(before))
    service.reach(0)
    service.models["latency"] = milliseconds(after, slowdown)
    return service.until(steps=60)


@pytest.mark.parametrize("after", [10, 60, 85, 130, 800])
def test_a_slower_candidate_is_rolled_back_wherever_stables_level_has_moved(after):
    assert after_level_moves(100, after, 1.4).decision == "rollback"


@pytest.mark.parametrize("after", [10, 60, 130, 800])
@pytest.mark.parametrize("slowdown", [1, 1.05])
def test_a_candidate_within_its_margin_is_promoted_wherever_it_has_moved(after, slowdown):
    assert after_level_moves(100, after, slowdown).decision == "promote"


def test_a_declared_baseline_above_stables_own_latency_gives_the_candidate_no_extra_room():
    plan = plan_of(guardrails=[ERRORS, LATENCY | {"baseline": "2s"}])
    service = SimulatedService(plan, errors=rates(0), latency=milliseconds(100, 2))
    assert service.until().decision == "rollback"


class WithHeavyCaller(SimulatedService):
    """One unit in `arm` makes half of all requests."""

    def __init__(self, plan, arm, heavy, others, **more):
        def errors(service, arms, users):
            return np.where(
                users == self.heavy, heavy(service, arms, users), others(service, arms, users)
            )

        super().__init__(plan, errors=errors, **more)
        self.arm, self.heavy = arm, 0
        self.look()
        if self.run.current.canary and self.run.entered_at:
            self.heavy = int(np.flatnonzero(self.arms_of(np.arange(1000)) == arm)[0])

    def visitors(self, count):
        return np.concatenate([super().visitors(count // 2), np.full(count // 2, self.heavy)])


def test_a_failing_script_in_the_control_hides_nothing():
    service = WithHeavyCaller(plan_of(), 0, heavy=rates(1), others=rates(0, 0.3))
    assert service.until().decision == "rollback"


def test_a_healthy_heavy_caller_of_the_candidate_hides_nothing():
    service = WithHeavyCaller(plan_of(canary(50, "1h")), 1, heavy=rates(0), others=rates(0, 0.04))
    assert service.until().decision == "rollback"


def test_a_healthy_heavy_caller_of_the_control_fakes_nothing():
    assert WithHeavyCaller(plan_of(), 0, rates(0), rates(0.08)).until().decision == "promote"


def test_a_script_that_gets_only_4xx_is_set_aside_and_named():
    service = WithHeavyCaller(plan_of(), 1, heavy=rates(1), others=rates(0))
    service.client_errors = True
    seen = service.until()
    assert seen.decision == "promote"
    assert f"One caller, unit {service.heavy:016x}, makes" in seen.warnings[0]


@pytest.mark.parametrize(("client_errors", "failing_units"), [(False, 2), (True, 3)])
def test_one_units_4xx_is_no_evidence_for_the_exact_test(client_errors, failing_units):
    """It may be a script that has yet to send enough to be seen to dominate."""
    service = SimulatedService(plan_of(canary(1, "1h"), canary(50)), errors=rates(0, 1))
    service.client_errors = client_errors
    service.reach(0, requests=0)
    arms = service.arms_of(np.arange(5000))
    service.serve(np.flatnonzero(arms != 1))
    rolled_back = []
    for unit in np.flatnonzero(arms == 1)[:failing_units]:
        service.serve(np.array([unit]))
        rolled_back.append(service.look().decision == "rollback")
    assert rolled_back == [False] * (failing_units - 1) + [True]


def test_a_large_customer_whom_only_the_candidate_fails_holds_the_run():
    seen = WithHeavyCaller(plan_of(), 1, heavy=rates(0, 1), others=rates(0)).until(steps=20)
    assert (seen.decision, seen.reason, seen.alert) == ("hold", "DominantUnit", True)


@pytest.mark.parametrize(("on_stable", "reason"), [(1, "ShadowPassed"), (0, "DominantUnit")])
def test_shadow_shows_whether_the_heavy_caller_fails_on_stable_too(on_stable, reason):
    service = WithHeavyCaller(plan_of(shadow(100)), 1, rates(on_stable, 1), rates(0))
    assert service.until(steps=10).reason == reason


def test_ordinary_skewed_traffic_has_no_dominant_unit():
    service = SimulatedService(
        plan_of(canary(50, "1h")), users=20_000, activity=1.25, errors=rates(0)
    )
    assert not any(service.step().warnings for _ in range(40))
    assert service.evidence.cohorts[CANARY].metrics[0].heaviest


class Agent(SimulatedService):
    """A turn takes two calls on stable, and six on the candidate."""

    def visitors(self, count):
        users = super().visitors(count // 4)
        if self.run.entered_at is None:
            return np.repeat(users, 2)
        return np.repeat(users, np.where(self.arms_of(users) == 1, 6, 2))


def per_call(stable, candidate):
    return lambda service, arms, users: (
        np.where(arms == 1, candidate, stable) * service.random.uniform(0.5, 1.5, len(arms))
    )


COST = {"name": "cost", "cost": {}, "margin": "10%"}


def agent(guardrail, model):
    plan = plan_of(guardrails=[ERRORS, guardrail], protocol="openai")
    return Agent(plan, errors=rates(0), **{guardrail["name"]: model}).until(steps=30)


@pytest.mark.parametrize(
    ("guardrail", "model"),
    [(COST, per_call(1, 0.43)), (REFUSALS | {"margin": "5pp"}, rates(0.03, 0.04))],
)
def test_an_agent_that_makes_more_calls_is_judged_by_user(guardrail, model):
    assert agent(guardrail, model).reason == "WorseByUnit"
    assert agent(guardrail | {"per": "request"}, model).decision == "promote"
    seen = agent(guardrail | {"per": "unit"}, model)
    assert seen.decision == "rollback"
    assert "by unit" in metric_of(seen, guardrail["name"]).note


def test_an_agent_whose_calls_add_up_to_the_same_cost_is_promoted():
    assert agent(COST, per_call(1, 1 / 3)).decision == "promote"
    assert agent(COST | {"per": "unit"}, per_call(1, 1 / 3)).decision == "promote"


def test_per_unit_is_refused_where_values_do_not_add_up():
    with pytest.raises(ValueError, match="unit is for errors, check, tokens and cost"):
        plan_of(guardrails=[LATENCY | {"per": "unit"}])


@pytest.mark.parametrize("seed", range(4))
def test_a_slow_heavy_caller_of_the_control_does_not_hide_a_slower_candidate(seed):
    plan = plan_of(guardrails=[ERRORS, LATENCY | {"baseline": "228ms"}])
    service = WithHeavyCaller(plan, 0, rates(0), rates(0), seed=seed, latency=milliseconds(100))
    service.reach(0)
    service.heavy = int(np.flatnonzero(service.arms_of(np.arange(1000)) == 0)[0])
    others = milliseconds(50, slowdown=1.3)
    service.models["latency"] = lambda s, arms, users: (
        others(s, arms, users) * np.where(users == s.heavy, 2, 1)
    )
    assert service.until(steps=30).reason in ("LatencyShifted", "GuardrailBreached")


def test_a_script_that_abandons_everything_in_the_control_hides_no_hanging():
    def leaving(stable, candidate):
        leaves = rates(stable, candidate)
        return lambda *drawn: np.where(leaves(*drawn), np.nan, 0.0)

    service = WithHeavyCaller(plan_of(), 0, heavy=leaving(1, 1), others=leaving(0.01, 0.3))
    assert service.until().decision == "rollback"


def test_a_large_customers_cost_counts_under_per_unit_too():
    plan = plan_of(guardrails=[ERRORS, COST | {"per": "unit"}], protocol="openai")
    service = WithHeavyCaller(plan, 1, rates(0), rates(0), cost=per_call(1, 1))
    service.reach(0)
    service.heavy = int(np.flatnonzero(service.arms_of(np.arange(1000)) == 1)[0])
    usual = per_call(1, 1)
    service.models["cost"] = lambda s, arms, users: (
        usual(s, arms, users) * (1 + 4 * (users == s.heavy))
    )
    assert service.until(steps=20).reason == "DominantUnit"
