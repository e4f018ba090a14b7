"""Each kind of metric, under both methods."""

import math

from tests.golden.parts import (
    ACCURACY,
    APPROVAL,
    ERRORS,
    HELPFUL,
    LATENCY,
    POLITE,
    REFUSALS,
    RESOLVED,
    WINS,
    canary,
    classes,
    lognormal,
    policy,
    rate,
    rollout,
    shadow,
    start,
    unreadable,
)

TOKENS = {"name": "tokens", "tokens": {}, "margin": "20%"}
COST = {"name": "cost", "cost": {}, "margin": "20%"}
DIFFERS = {"name": "differs", "disagreement": {}, "margin": "10pp"}
CLASSES = {"name": "classes", "drift": {}, "margin": "20pp"}
SCORES = {"name": "scores", "drift": {"of": "numbers"}, "margin": "20pp"}
QUEUE = {"name": "queue", "prometheus": {"query": "queue_depth", "min": 1, "max": 10}}
COUNTERS = {"events": 'failed{v="{{name}}"}', "total": 'all{v="{{name}}"}'}
FAILED = {"name": "errors", "prometheus": COUNTERS, "better": "lower", "margin": "5pp"}


def latency_rises(w):
    start(w, policy(guardrails=[LATENCY]), latency=lognormal(100, 250))
    w.look(100)
    w.keep("progressing-before-the-first-stage")
    w.run()


def latency_falls_as_the_primary(w):
    primary = {"name": "latency", "latency": {"percentile": 50, "of": "firstToken"}}
    start(w, policy(primary=primary | {"effect": "15ms"}), latency=lognormal(100, 70))
    w.run()


def latency_shifts_in_both_arms(w):
    start(w, policy(guardrails=[LATENCY | {"baseline": "50ms"}]), latency=lognormal(100))
    w.run(stage=0)
    w.models["latency"] = lognormal(600)
    w.run(looks=2)


def latency_has_a_long_tail(w):
    metric = LATENCY | {"margin": "1%"}
    start(w, policy(shadow(), canary(), guardrails=[metric]), latency=lognormal(100, sigma=2))
    w.look(60, 60)
    w.run(looks=2)


def latency_leaves_no_room_for_the_effect(w):
    primary = {"name": "latency", "latency": {"percentile": 50}, "effect": "500ms"}
    start(w, policy(primary=primary), latency=lognormal(100))
    w.look(300)


def usage_and_cost_hold_and_a_check_warns(w):
    guardrails = [TOKENS, REFUSALS | {"action": "warn"}]
    models = {"tokens": lognormal(300), "cost": lognormal(0.002, 0.001)}
    spec = policy(primary=COST, guardrails=guardrails, protocol="openai")
    start(w, spec, refusals=rate(0.02, 0.3), **models)
    w.run()


def cost_and_refusals_rise_together(w):
    spec = policy(guardrails=[COST | {"baseline": 0.001}, REFUSALS], protocol="anthropic")
    start(w, spec, cost=lognormal(0.002, 0.004), refusals=rate(0.02, 0.3))
    w.run()


def a_breach_only_holds(w):
    spec = policy(guardrails=[REFUSALS | {"action": "hold", "baseline": 0.3}])
    start(w, spec, refusals=rate(0.02, 0.3))
    w.run(looks=2)
    w.keep("holding-canary")


def a_relative_margin_waits_for_its_baseline(w):
    start(w, policy(guardrails=[REFUSALS | {"margin": "50%"}]), refusals=rate(0))
    w.look(0, 90)
    w.look(2100)
    w.models["refusals"] = rate(0.1)
    w.look(100)
    w.look(500)


def an_outcome_shows_no_gain(w):
    spec = policy(primary=RESOLVED | {"effect": "10pp", "baseline": 0.4})
    start(w, spec, resolved=rate(0.4))
    w.run()


def an_outcome_is_summed_with_a_covariate(w):
    outcome = {"event": "spent", "aggregate": "sum", "window": "30m"}
    primary = RESOLVED | {"name": "spent", "outcome": outcome, "effect": "10%"}
    start(w, policy(primary=primary | {"covariate": "spent", "burnIn": "1m"}))
    w.feed("spent", unheard=30)
    w.look(100)
    w.feed("spent", last_report=w.now, open=400)
    w.look(100)
    w.models["spent"] = lognormal(20, 24)
    w.feed("spent", last_report=w.now + 600)
    w.run()


def labels_show_harm(w):
    error = {"name": "miss", "label": {"jsonPath": "$.y", "measure": "absoluteError"}, "margin": 1}
    spec = policy(canary(20), canary(), primary=ACCURACY, guardrails=[error], unit={"request": {}})
    start(w, spec, accuracy=rate(0.9, 0.7), miss=lognormal(3))
    w.run(requests=200)


def the_models_agree_in_shadow(w):
    spec = policy(shadow(require=["classes"]), canary(), guardrails=[DIFFERS, CLASSES, SCORES])
    start(w, spec, differs=rate(0, 0.03), classes=classes(0), scores=lognormal(0.5))
    w.look(220, 60)
    w.run(requests=800)


def the_models_disagree_and_drift(w):
    spec = policy(shadow(), guardrails=[DIFFERS, CLASSES, SCORES])
    start(w, spec, differs=rate(0, 0.4), classes=classes(0, 3), scores=lognormal(0.5, 1))
    w.run(requests=800)


def disagreement_passes_its_noise_floor(w):
    metric = DIFFERS | {"disagreement": {"noiseFloor": True}}
    start(w, policy(shadow(), guardrails=[metric]), differs=rate(0.1, 0.5))
    w.run()


def a_judge_warns_until_it_is_calibrated(w):
    spec = policy(canary(50, "1h"), guardrails=[POLITE | {"margin": "5pp"}])
    start(w, spec, polite=unreadable(rate(0.9, 0.5), 0.02))
    w.judge("polite", labels=12, unsure=7)
    w.look(500)
    w.judge("polite", labels=60, agreement=0.93, kappa=0.8, calibrated=True)
    w.look()


def a_judge_is_the_primary(w):
    start(w, policy(primary=POLITE | {"effect": "10pp"}), polite=rate(0.5, 0.8))
    w.look(500, 60)
    w.judge("polite", labels=60, calibrated=True, problem="HTTP 503")
    w.look()
    w.judge("polite", labels=60, calibrated=True)
    w.run()


def a_query_fails_in_each_way_and_then_breaches(w):
    start(w, policy(guardrails=[QUEUE]))
    w.reading("queue", error="connection refused")
    w.look()
    w.reading("queue")
    w.look()
    w.look(0, 60)
    for value in (None, math.inf, 5.0):
        w.reading("queue", value)
        w.look()
    w.look(0, 90)
    w.reading("queue", error="3 series")
    w.look()
    w.reading("queue", 11.25)
    w.look()


def a_query_reads_too_low(w):
    start(w, policy(guardrails=[QUEUE]))
    w.reading("queue", 5.0)
    w.look()
    w.reading("queue", 0.5)
    w.look()


def _by_weights(w, stages, errors, metric=FAILED):
    traffic = {"httpRoute": {"name": "bot"}, "mode": "weights", "requestMirror": True}
    stable, candidate = ({"name": name, "service": {"name": name}} for name in ("v1", "v2"))
    spec = policy(*stages, guardrails=[metric], unit={"request": {}})
    w.start(spec, rollout(stable=stable, candidate=candidate, traffic=traffic), errors=errors)


def counters_promote_by_weights(w):
    _by_weights(w, [shadow(), canary(10), canary(), canary(80)], rate(0.01))
    w.run(stage=2)
    w.counter_problem = "Prometheus is unreachable"
    w.look(500, 60)
    w.counter_problem = None
    w.run()


def counters_show_harm(w):
    _by_weights(w, [canary()], rate(0.1, 0.4), FAILED | {"margin": "50%"})
    w.run()


def counters_show_a_late_failure(w):
    _by_weights(w, [canary(50, "7d")], rate(0.001))
    w.run(looks=4, requests=3000, seconds=3600)
    w.keep("progressing-canary-by-weights")
    w.models["errors"] = rate(0.001, 1)
    w.run(requests=100)


def counters_are_no_numbers(w):
    _by_weights(w, [canary()], rate(0.01))
    w.run(stage=0)
    w.models["errors"] = unreadable(rate(0), 0.5)
    w.look(100)
    w.edit(traffic=None)


def a_fixed_test_wins(w):
    spec = policy(shadow(require=["helpful"]), canary(), canary(80), primary=WINS, method="fixed")
    start(w, spec, helpful=rate(0.4, 0.6))
    w.run(requests=300)


def a_fixed_test_finds_nothing(w):
    primary = RESOLVED | {"effect": "10pp", "baseline": 0.4}
    start(w, policy(primary=primary, method="fixed", alpha=0.01, power=0.7), resolved=rate(0.4))
    w.look(0, 60)
    w.run()


def a_fixed_test_holds_a_winner_to_its_margins(w):
    noisy = HELPFUL | {"name": "score", "margin": 0.01}
    spec = policy(primary=WINS, guardrails=[noisy, ERRORS], method="fixed")
    start(w, spec, helpful=rate(0.4, 0.6), score=rate(0.5, 0.44))
    w.run()


def a_fixed_test_clears_a_guardrail_by_its_estimate(w):
    spec = policy(canary(), APPROVAL, primary=WINS, guardrails=[REFUSALS], method="fixed")
    start(w, spec, helpful=rate(0.4, 0.6), refusals=rate(0.4, 0.39))
    w.look(1000, 60)
    w.look()


def a_fixed_test_cannot_fill_by_the_deadline(w):
    spec = policy(primary=HELPFUL | {"effect": "1pp"}, method="fixed", deadline="2h")
    start(w, spec, helpful=rate(0.4))
    w.run(looks=6, requests=100, seconds=300)


def the_primary_is_far_worse(w):
    start(w, policy(primary=WINS), helpful=rate(0.6, 0.3))
    w.run()


def a_declared_latency_baseline_is_kept(w):
    start(w, policy(guardrails=[LATENCY | {"baseline": "170ms"}]), latency=lognormal(100))
    w.look(500)


def a_burn_in_leaves_out_first_requests(w):
    w.users = 600
    start(w, policy(primary=WINS | {"burnIn": "1m"}), helpful=rate(0.4, 0.7))
    w.run(seconds=60)
