import re

import numpy as np
import pytest
from pytest import approx
from scipy import stats

RESOLVED = {
    "name": "resolved",
    "outcome": {"event": "resolved"},
    "better": "higher",
    "baseline": 0.42,
    "effect": "8pp",
}
REFUSED = {"name": "refused", "check": {"refusal": {}}, "margin": "2pp"}
SUPPORT_BOT = {"primary": RESOLVED, "guardrails": [REFUSED]}
DAY, START = 86_400, 1_700_000_000


def ones(*counts, of=400):
    return [int(row < count) for count in counts for row in range(of)]


def support_bot(refused=40):
    return {"arm": ones(0, 400), "resolved": ones(168, 200), "refused": ones(20, refused)}


def number(name="score", **fields):
    return {"name": name, "response": {"jsonPath": "$.x"}, "better": "higher"} | fields


def outcome(effect, **source):
    return {"name": "x", "outcome": {"event": "x"} | source, "better": "higher", "effect": effect}


@pytest.fixture
def rng():
    return np.random.default_rng(7)


def test_a_fixed_test_refuses_a_winner_that_breaks_a_margin(analyze):
    ran = analyze(SUPPORT_BOT | {"method": "fixed"}, support_bot())
    resolved, refused = ran.metric("resolved"), ran.metric("refused")
    assert (ran.code, ran.json["verdict"]) == (1, "rollback")
    assert [resolved[key] for key in ("difference", "relative", "stderr", "z", "p")] == approx(
        [0.08, 0.190476, 0.035242, 2.2700, 0.0232], abs=2e-5
    )
    assert (refused["difference"], refused["stderr"]) == approx((0.05, 0.018625), abs=1e-6)
    assert "short of the planned" in ran.json["message"]
    assert [metric["name"] for metric in ran.json["metrics"]] == ["resolved", "refused"]


def test_the_same_counts_hold_a_sequential_run(analyze):
    ran = analyze(SUPPORT_BOT, support_bot())
    assert (ran.code, ran.json["verdict"]) == (1, "hold")
    assert ran.metric("refused")["interval"][1] == approx(0.102026, abs=1e-6)


def test_a_promotion_exits_0_and_shows_both_lifts(analyze):
    ran = analyze(SUPPORT_BOT | {"method": "fixed"}, support_bot(refused=21), output="text")
    assert ran.code == 0
    for text in ("Promoted", "Absolute", "+8.00 pp", "Relative", "+19.0%", "0.0232"):
        assert text in ran.text


def test_a_null_result_says_what_it_rules_out(analyze):
    columns = {"arm": ones(0, 4000, of=4000), "resolved": ones(1680, 1690, of=4000)}
    ran = analyze({"primary": RESOLVED}, columns)
    assert ran.json["verdict"] == "stop"
    assert "rules out a gain above" in ran.json["message"]


def test_one_number_a_row_gets_welchs_test(analyze, rng):
    arm = np.repeat([0, 1], [300, 320])
    score = rng.normal(1e9 + arm, 5 + 3 * arm)
    found = analyze({"primary": number(effect=1)}, {"arm": arm, "score": score}).metric("score")
    welch = stats.ttest_ind(score[arm == 1], score[arm == 0], equal_var=False)
    assert (found["z"], found["p"]) == approx((welch.statistic, welch.pvalue), rel=1e-4)


def test_repeating_a_units_rows_adds_no_evidence(analyze, rng):
    once = {"user": np.arange(400), "arm": np.arange(400) % 2, "score": rng.normal(size=400)}
    tenfold = {name: np.tile(values, 10) for name, values in once.items()}
    spec = {"primary": number(effect=1)}
    single, repeated = (analyze(spec, c, "--unit", "user").metric("score") for c in (once, tenfold))
    assert repeated["stderr"] == approx(single["stderr"])
    assert (repeated["control"]["units"], repeated["control"]["requests"]) == (200, 2000)


@pytest.mark.parametrize(
    ("primary", "control", "warning"),
    [
        (outcome("5pp"), 0.5, "any above zero counts as yes"),
        (outcome("5%", aggregate="any"), 0.5, "any above zero counts as yes"),
        (outcome("5%"), 2.5, "their mean is compared"),
        (outcome("5%", aggregate="mean"), 2.5, ""),
        (outcome("5%", aggregate="sum"), 5, ""),
    ],
)
def test_an_outcome_aggregates_a_units_rows(analyze, primary, control, warning):
    columns = {"user": "aaabcd", "arm": [0, 0, 0, 0, 1, 1], "x": [2, 8, 0, 0, 1, 3]}
    ran = analyze({"primary": primary}, columns, "--unit", "user")
    assert ran.metric("x")["control"]["value"] == approx(control)
    assert warning in " ".join(ran.json["warnings"])


@pytest.mark.parametrize(("cells", "rate"), [(["yes", "", ""], 1 / 3), (["yes", "no", ""], 1 / 2)])
def test_an_empty_outcome_is_no_unless_the_column_says_no_elsewhere(analyze, cells, rate):
    ran = analyze({"primary": outcome("5pp")}, {"arm": [0, 0, 0, 1, 1, 1], "x": cells * 2})
    assert ran.metric("x")["control"]["value"] == approx(rate)


def test_a_rate_that_holds_other_numbers_is_refused(analyze):
    ran = analyze({"guardrails": [REFUSED]}, {"arm": [0, 1, 1], "refused": [0, 1, 7]})
    assert ran.code == 2
    assert "line 4: 7 in column 'refused' is no rate" in ran.text


def test_errors_may_be_http_statuses(analyze):
    errors = {"name": "status", "errors": {"statuses": ["5xx"]}, "margin": "1pp"}
    ran = analyze({"guardrails": [errors]}, {"arm": [0, 0, 1, 1], "status": [200, 404, 200, 503]})
    assert ran.metric("status")["difference"] == 0.5


@pytest.mark.parametrize(
    ("factor", "rows", "verdict"),
    [(1, 8000, "promote"), (1.4, 8000, "rollback"), (2, 600, "rollback")],
)
def test_latency_is_judged_at_its_percentile(analyze, rng, factor, rows, verdict):
    arm = np.arange(rows) % 2
    latency = {"name": "ms", "latency": {"percentile": 95}, "margin": "15%"}
    columns = {"arm": arm, "ms": rng.lognormal(6, 0.5, rows) * factor**arm}
    ran = analyze({"guardrails": [latency]}, columns)
    assert ran.json["verdict"] == verdict
    assert "p95" in ran.metric("ms")["note"]


def test_a_failed_request_never_counts_as_fast(analyze, rng):
    arm, failed = np.arange(4000) % 2, np.arange(4000) % 4 == 1
    guardrails = [
        {"name": "ms", "latency": {}, "margin": "15%"},
        {"name": "failed", "errors": {}, "margin": "1pp"},
    ]
    columns = {"arm": arm, "failed": failed, "ms": np.where(failed, 2, rng.lognormal(6, 0.5, 4000))}
    assert analyze({"guardrails": guardrails}, columns).metric("ms")["candidate"]["units"] == 1000


def test_every_kind_of_source_is_judged_or_named_as_left_out(analyze, rng):
    rates = {
        "label": {"label": {"jsonPath": "$.y"}},
        "judge": {"judge": {"question": "Good?"}},
        "counted": {"prometheus": {"events": "a", "total": "b"}, "better": "lower"},
        "pairs": {"disagreement": {}},
    }
    guardrails = [{"name": name, "margin": "10pp"} | source for name, source in rates.items()]
    guardrails += [
        {"name": "cost", "cost": {}, "margin": "20%"},
        {"name": "gpu", "prometheus": {"query": "up", "max": 1}},
    ]
    stages = [{"shadow": {}}, {"canary": {"percent": 5}}]
    columns = {name: rng.random(4000) < 0.5 for name in ("arm", "label", "judge", "counted")}
    columns |= {"arm": columns["arm"] * 1, "cost": rng.gamma(4, 1, 4000)}
    ran = analyze({"protocol": "openai", "guardrails": guardrails, "stages": stages}, columns)
    assert ran.json["verdict"] == "promote"
    assert [m["name"] for m in ran.json["metrics"]] == ["label", "judge", "counted", "cost"]
    assert [w.partition(":")[0] for w in ran.json["warnings"]] == ["pairs", "gpu"]


def test_a_covariate_removes_the_noise_that_it_explains(analyze, rng):
    arm, before = np.arange(2000) % 2, rng.normal(0, 3, 2000)
    columns = {"arm": arm, "before": before, "score": before + 0.2 * arm + rng.normal(size=2000)}
    plain = analyze({"primary": number(effect=0.2)}, columns).metric("score")
    adjusted = analyze({"primary": number(effect=0.2, covariate="before")}, columns).metric("score")
    assert adjusted["stderr"] == approx(plain["stderr"] / np.sqrt(10), rel=0.1)
    assert adjusted["difference"] == approx(0.2, abs=0.1)


def test_an_unplanned_split_holds_and_a_planned_one_does_not(analyze, rng):
    arm = (np.arange(20_000) % 10 == 0) * 1
    columns = {"arm": arm, "resolved": rng.random(20_000) < 0.42 + 0.1 * arm}
    assert analyze({"primary": RESOLVED}, columns).json["reason"] == "SampleRatioMismatch"
    planned = analyze({"primary": RESOLVED}, columns, "--split", "90:10").json
    assert (planned["verdict"], planned["sampleRatio"]["p"]) == ("promote", approx(1))
    assert analyze({"primary": RESOLVED}, columns, "--split", "10").code == 2


def test_many_units_in_both_arms_hold_a_winner(analyze):
    columns = {"arm": ones(0, 4000, of=4000), "resolved": ones(1680, 2100, of=4000)}
    ran = analyze({"primary": RESOLVED}, columns | {"u": np.arange(8000) % 7800}, "--unit", "u")
    assert (ran.json["reason"], ran.json["leftOut"]["unitsInBothArms"]) == ("UnitsInBothArms", 200)


def timed(rng, rows=20_000):
    return {"arm": rng.integers(2, size=rows), "at": START + 30.0 * np.arange(rows)}


def test_a_backtest_says_when_a_live_run_would_have_decided(analyze, rng):
    columns = timed(rng)
    columns["resolved"] = rng.random(20_000) < 0.42 + 0.1 * columns["arm"]
    order = rng.permutation(20_000)
    shuffled = {name: values[order] for name, values in columns.items()}
    first, second = (
        analyze({"primary": RESOLVED}, each, "--time", "at").json["replay"]
        for each in (columns, shuffled)
    )
    assert first == second
    assert first["verdict"] == "promote"
    assert 200 <= first["at"]["units"] < 3000
    assert first["at"]["time"].startswith("2023-11-1")
    assert "sampleRatioAlarm" not in first


def test_an_outage_that_the_whole_file_dilutes_still_rolls_back(analyze, rng):
    columns = timed(rng)
    columns["refused"] = (columns["arm"] == 1) & (np.arange(20_000) < 60)
    assert analyze({"guardrails": [REFUSED]}, columns).json["verdict"] == "promote"
    ran = analyze({"guardrails": [REFUSED]}, columns, "--time", "at", output="text")
    assert ran.code == 1
    assert ran.text.startswith("Rolled back at 2023-11-14")


def test_a_backtest_dates_the_sample_ratio_alarm(analyze, rng):
    columns = timed(rng) | {"refused": np.zeros(20_000)}
    columns["arm"][10_000:] *= rng.random(10_000) > 0.2
    alarm = analyze({"guardrails": [REFUSED]}, columns, "--time", "at").json["replay"]
    assert 10_000 < alarm["sampleRatioAlarm"]["units"] < 16_000


def test_burn_in_leaves_out_a_gain_that_is_only_novelty(analyze, rng):
    user, day = np.tile(np.arange(2000), 3), np.repeat([0, 2, 4], 2000)
    score = rng.normal(10 + 3 * (user % 2) * (day == 0))
    columns = {"user": user, "arm": user % 2, "at": START + 60 * user + DAY * day, "score": score}
    flags = "--unit", "user", "--time", "at"
    naive = analyze({"primary": number(effect=0.5)}, columns, *flags)
    assert naive.json["verdict"] == "promote"
    effects = re.findall(r"[+-][\d.]+", naive.metric("score")["note"])
    assert list(map(float, effects)) == approx([3, 0, 0], abs=0.2)
    patient = {"primary": number(effect=0.5, burnIn="1d")}
    assert analyze(patient, columns, *flags).json["verdict"] == "stop"
    assert "give --unit and --time" in analyze(patient, columns).text


@pytest.mark.parametrize(("method", "alarm"), [("fixed", True), ("sequential", False)])
def test_one_look_tests_the_sample_ratio_once(analyze, method, alarm):
    arm = np.repeat([0, 1], [50_000, 48_700])
    columns = {"arm": arm, "resolved": np.arange(len(arm)) % 100 < 42 + 8 * arm}
    found = analyze({"primary": RESOLVED, "method": method}, columns).json
    assert 1e-5 < found["sampleRatio"]["p"] < 1e-4
    assert found["sampleRatio"]["alarm"] is alarm
    assert found["reason"] == ("SampleRatioMismatch" if alarm else "Promoted")
