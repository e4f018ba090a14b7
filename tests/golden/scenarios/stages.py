"""Each kind of stage, to each of its ends."""

from tests.golden.parts import (
    ACCURACY,
    APPROVAL,
    ERRORS,
    LATENCY,
    REFUSALS,
    RESOLVED,
    WINS,
    canary,
    lognormal,
    policy,
    rate,
    shadow,
    sometimes,
    stage,
    start,
    unreadable,
)

PREFLIGHT = {"preflight": {"cases": [{"name": "greets", "request": {"q": "hello"}}]}}
INTERLEAVE = stage("interleave", 10, jsonPath="$.items")
BANDIT = stage("bandit", 40, "2m")
HOLDBACK = stage("holdback", 30, "2m")


def a_winner_passes_every_share(w):
    stages = shadow(warmup="30s"), canary(10), canary(50), APPROVAL, canary(80), canary(100)
    spec = policy(*stages, primary=RESOLVED | {"effect": "10pp"}, guardrails=[LATENCY])
    start(w, spec, resolved=rate(0.4, 0.6), latency=lognormal(100), errors=rate(0.005))
    w.run(looks=1)
    w.keep("progressing-shadow")
    w.run(stage=2)
    w.run(looks=1)
    w.keep("progressing-canary")
    w.run(stage=3)
    w.look()
    w.keep("holding-approval")
    w.command(approve={"run": 1, "by": "operator"})
    w.keep("progressing-canary-above-half")
    w.look(20, 60)
    w.run()
    w.keep("promoted")


def preflight_stalls_and_passes(w):
    start(w, policy(PREFLIGHT, canary()))
    w.look()
    w.preflight(1, 6)
    w.look()
    w.keep("progressing-preflight")
    w.preflight(1, 6, problem="no router answers")
    w.look()
    w.preflight(6, 6, remarks=("greets is flaky.",))
    w.look()


def preflight_regresses(w):
    start(w, policy(PREFLIGHT, canary()))
    w.preflight(7, 9, regressions=tuple(f"case {n} was refused" for n in range(7)))
    w.look()


def a_shadow_alone_passes(w):
    start(w, policy(shadow()), errors=rate(0.01))
    w.routers(matched=500, shed=90)
    w.look(60, 60)
    w.command(promote={"run": 1, "reason": "urgent"})
    w.run()
    w.keep("stopped")


def a_shadow_finds_errors(w):
    start(w, policy(shadow(), canary()), errors=rate(0.01, 0.3))
    w.run()
    w.keep("rolled-back")


def a_shadow_whose_metrics_only_warn(w):
    start(w, policy(shadow(), canary(), guardrails=[ERRORS | {"action": "warn"}]))
    w.look(20, 60)
    w.run(stage=1)
    w.look(20, 60)
    w.run()


def a_shadow_requires_labels_and_an_approval(w):
    spec = policy(shadow(require=["accuracy"]), APPROVAL, canary(), guardrails=[ACCURACY])
    start(w, spec)
    w.look(300, 60)
    w.models["accuracy"] = rate(0.9)
    w.run(stage=1)
    w.look()
    w.models["errors"] = rate(0, 0.6)
    w.run()


def a_shadow_alone_finds_no_gain(w):
    start(w, policy(shadow(100), primary=WINS), helpful=rate(0.5, 0.45))
    w.run()


def interleaving_is_won(w):
    start(w, policy(INTERLEAVE, canary()))
    w.votes(0, 10, 20)
    w.look(300, 60)
    w.keep("holding-interleave")
    w.votes(0, 5, 40)
    w.look()


def interleaving_is_lost(w):
    start(w, policy(INTERLEAVE, canary()))
    w.votes(0, 90, 30)
    w.look()


def interleaving_is_undecided(w):
    start(w, policy(INTERLEAVE, APPROVAL, canary()))
    w.votes(0, 100, 104)
    w.look(0, 60)
    w.look()


def a_bandit_drops_a_harmful_arm_and_picks_the_best(w):
    models = {"helpful": rate(0.4, 0.4, 0.7, 0.9), "errors": rate(0, 0, 0, 0.7)}
    start(w, policy(BANDIT, canary(), primary=WINS), ["v3", "v4"], **models)
    w.look(100)
    w.run(looks=2, requests=900)
    w.keep("progressing-bandit")
    w.run()


def a_bandit_has_only_harmful_arms(w):
    start(w, policy(BANDIT, canary(), primary=WINS), ["v3"], helpful=rate(0.5), errors=rate(0, 0.8))
    w.command(pause={})
    w.run(requests=1500)


def a_holdback_shows_a_lasting_gain(w):
    w.users = 1500
    start(w, policy(canary(), HOLDBACK, primary=WINS), helpful=rate(0.4, 0.6))
    w.run(stage=1)
    w.look(500)
    w.keep("promoted-holdback")
    w.run(requests=1000, seconds=3600)


def a_holdback_shows_a_faded_gain(w):
    start(w, policy(canary(), HOLDBACK, primary=WINS), helpful=rate(0.4, 0.7))
    w.run(stage=1)
    w.models["helpful"] = rate(0.4)
    w.run(requests=800, seconds=60)


def a_holdback_is_too_small_to_prove_a_gain(w):
    start(w, policy(canary(), HOLDBACK, primary=WINS), helpful=rate(0.4, 0.6))
    w.run(stage=1)
    w.look(40, 120)


def a_holdback_has_no_traffic(w):
    start(w, policy(canary(), HOLDBACK))
    w.run(stage=1)
    w.look(0, 120)


def a_holdback_breaks_a_guardrail(w):
    start(w, policy(canary(), HOLDBACK))
    w.run(stage=1)
    w.models["errors"] = rate(0, 0.4)
    w.run()


def full_load_breaks_the_candidate(w):
    start(w, policy(canary(), canary(100)))
    w.run(stage=1)
    w.models["errors"] = rate(0, 0.4)
    w.run()


def an_approval_follows_a_share_above_half(w):
    start(w, policy(canary(), canary(80, require=["errors"]), APPROVAL, deadline="1h"))
    w.run(stage=2)
    w.look(0, 7200)
    w.command(approve={"run": 1})


def the_harm_budget_delays_a_raise(w):
    spec = policy(canary(5), canary(), guardrails=[REFUSALS])
    start(w, spec, refusals=sometimes(rate(0.05), 1, 0))
    w.look(200, 60)
    w.models["refusals"] = rate(0.05)
    w.look(200)
    w.run(stage=1, requests=1500)


def the_first_requests_of_a_canary_fail(w):
    start(w, policy(canary(1), canary()), errors=rate(0, 1))
    w.run(requests=100)


def a_late_failure_shows_in_a_window(w):
    start(w, policy(canary(50, "7d")))
    w.run(looks=4, requests=2000, seconds=3600)
    w.models["errors"] = rate(0, 0.8)
    w.run(requests=100)


def the_deadline_passes(w):
    start(w, policy(deadline="1h"))
    w.run(requests=10, seconds=900)


def too_little_traffic_ever_to_pass(w):
    spec = policy(primary=RESOLVED | {"effect": "1pp"}, deadline="2h")
    start(w, spec, resolved=rate(0.4))
    w.run(looks=8, requests=60, seconds=300)


def too_little_traffic_ever_to_raise(w):
    start(w, policy(canary(2), canary(), guardrails=[ERRORS | {"margin": "0.5pp"}], deadline="2h"))
    w.run(looks=10, requests=600, seconds=400)


def a_raise_with_metrics_that_only_warn(w):
    start(w, policy(canary(10), canary(), guardrails=[ERRORS | {"action": "warn"}]))
    w.look(500, 60)


def the_deadline_passes_before_a_stage_has_run(w):
    w.unready = "the router pods are starting"
    start(w, policy(canary(50, "50m"), deadline="1h"))
    w.unready = None
    w.look(0, 1800)
    w.look(1000, 1900)


def a_doubt_after_the_verdict_delays_promotion(w):
    start(w, policy(canary(), APPROVAL, guardrails=[REFUSALS]), refusals=rate(0))
    w.look(1000, 60)
    w.models["refusals"] = unreadable(rate(0), 0, 0.5)
    w.leave(approve={"run": 1})
    w.look(500)
