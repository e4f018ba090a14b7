"""A log holds wherever a live run would."""

import numpy as np
import pytest
from pytest import approx

from rampgate.analyze.experiment_log import LogLayout, read_log
from rampgate.analyze.looks import take_looks
from rampgate.analyze.running_sums import measure
from rampgate.decision.look import look
from rampgate.evidence.batch import bin_of
from rampgate.evidence.builder import BatchBuilder
from rampgate.evidence.cohort_sums import CohortSums
from rampgate.evidence.fold import fold
from rampgate.evidence.look_context import Evidence
from rampgate.routing import CANARY
from rampgate.simulate.assumptions import BaselineOptions, assumptions_of
from rampgate.spec.load import parse
from rampgate.spec.policy import PolicySpec
from rampgate.stats.sums import Sums

ERRORS = {"name": "code", "errors": {}, "margin": "2pp"}
COST = {"name": "cost", "cost": {}, "margin": "10%"}
REFUSED = {"name": "refused", "check": {"refusal": {}}, "margin": "2pp"}
LATENCY = {"name": "ms", "latency": {}, "margin": "15%"}
START, DAY = 1_700_000_000, 86_400
ROWS = 20_000
ARM = np.arange(ROWS) % 2
AT = START + 10 * np.arange(ROWS)


@pytest.fixture
def rng():
    return np.random.default_rng(11)


def guard(*guardrails, **more):
    return {"protocol": "openai", "guardrails": list(guardrails)} | more


def test_its_sums_are_those_that_a_live_run_folds(tmp_path, rng):
    user = np.where(
        rng.random(1500) < 0.3, rng.integers(3, size=1500), rng.integers(200, size=1500)
    )
    code, cost = rng.choice([200, 200, 200, 429, 500], 1500), rng.integers(1, 9, 1500)
    ms = 2 ** rng.integers(5, 12, 1500)
    rows = np.column_stack([user, user % 2, AT[:1500], code, cost, ms]).tolist()
    path = tmp_path / "log.csv"
    path.write_text("user,arm,at,code,cost,ms\n" + "\n".join(",".join(map(str, r)) for r in rows))
    live = {"unit": {"header": "u"}, "stages": [{"canary": {"percent": 50}}]}
    plan = parse(PolicySpec, guard(ERRORS, COST, LATENCY, **live))
    log = read_log(path, LogLayout("arm", "0", "1", "user", "at"), ["code", "cost", "ms"])
    looks = take_looks(measure(plan, log, 0.5), log, 0.5)

    folded, records, compared = CohortSums.empty(plan), {}, 0
    wanted = {each.time: each for each in (looks[120], looks[-1])}
    for unit, (_, arm, at, status, price, took) in zip(log.unit.tolist(), rows, strict=True):
        batch = BatchBuilder(plan)
        batch[CANARY].add(0, unit, at, {arm: float(status > 200)}, 0.5)
        batch[CANARY].add(1, unit, at, {arm: price}, 0.5)
        if status == 429:
            batch[CANARY].add_client_error(unit, arm, at)
        if status == 200:
            batch[CANARY].histograms[2][arm][bin_of(took)] += 1
        records |= fold(folded, batch.build()[0], records)
        if at not in wanted:
            continue
        compared += 1
        errors, costs, latency = (result.sums for result in wanted[at].conclusion.results)
        assert latency.histograms == folded.metrics[2].histograms
        assert errors.heaviest == folded.metrics[0].heaviest != {}
        for ours, theirs in zip((errors, costs), folded.metrics, strict=False):
            assert ours.unit_totals == theirs.unit_totals
            for side in (0, 1):
                assert ours.units_with_bad_event(side) == theirs.units_with_bad_event(side)
                for name in ("units", "n", "y", "nn", "yy", "ny"):
                    assert getattr(ours.arm(side), name) == getattr(theirs.arm(side), name)
    assert compared == 2
    for ours, theirs in zip(errors.windows[1:], folded.metrics[0].windows[1:], strict=True):
        assert (ours.start, ours.totals, ours.firsts) == (
            theirs.start,
            theirs.totals,
            theirs.firsts,
        )


@pytest.mark.parametrize(
    ("good", "bad"),
    [
        ("", 429),
        ("null", 500),
        ("", "true"),
        ("ok", "error"),
        ("OK", 503),
        (0, 503),
        (200, "timeout"),
    ],
)
def test_an_errors_column_is_read_however_it_spells_success(analyze, good, bad):
    failed = np.arange(ROWS) % 200 < np.where(ARM, 160, 10)
    ran = analyze(guard(ERRORS), {"arm": ARM, "code": np.where(failed, str(bad), str(good))})
    found = ran.metric("code")
    assert (found["control"]["value"], found["candidate"]["value"]) == approx((0.05, 0.8))
    assert ran.json["verdict"] == "rollback"


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ([200, 0], "line 3: 0 in column 'code' could be no error or no answer"),
        (["", "RateLimit"], "line 3: 'RateLimit' in column 'code' is no HTTP status"),
        ([0, 14], "line 3: 14 in column 'code' is no HTTP status"),
        (["", ""], "has no value in the control arm"),
    ],
)
def test_an_unclear_errors_column_is_refused(analyze, cells, message):
    ran = analyze(guard(ERRORS), {"arm": [0, 1], "code": cells})
    assert (ran.code, message in ran.text) == (2, True)


def test_a_check_that_is_empty_unless_it_found_the_fault_is_read_so(analyze):
    refused = np.where(np.arange(ROWS) % 200 < np.where(ARM, 40, 10), "true", "")
    ran = analyze(guard(REFUSED), {"arm": ARM, "refused": refused})
    assert ran.metric("refused")["difference"] == approx(0.15)


@pytest.mark.parametrize(
    ("metric", "cells"),
    [(ERRORS, [200]), (COST, [1, 2]), (LATENCY, range(100, 900)), (REFUSED, [0] * 30 + [1])],
)
@pytest.mark.parametrize(("empty", "reason"), [(0.3, "UnreadableAnswers"), (0.001, "Promoted")])
def test_a_candidate_gains_nothing_by_giving_no_value(analyze, rng, metric, cells, empty, reason):
    blank = rng.random(ROWS) < np.where(ARM, empty, 0.001)
    column = np.where(blank, "", rng.choice(cells, ROWS).astype(str))
    assert analyze(guard(metric), {"arm": ARM, metric["name"]: column}).json["reason"] == reason


def test_a_label_that_few_rows_have_still_promotes(analyze, rng):
    recall = {"name": "hit", "label": {"jsonPath": "$.y", "measure": "recall"}, "margin": "10pp"}
    column = np.where(rng.random(ROWS) < 0.8, "", (rng.random(ROWS) < 0.8).astype(str))
    assert analyze(guard(recall), {"arm": ARM, "hit": column}).json["verdict"] == "promote"


@pytest.mark.parametrize("method", ["sequential", "fixed"])
def test_a_broken_control_and_a_margin_that_cannot_fail_hold(analyze, method):
    primary = {"name": "x", "outcome": {"event": "x"}, "better": "higher"}
    spec = {"method": method, "primary": primary | {"margin": "5pp"}}
    rare, usual = (np.arange(ROWS) % 200 < count for count in (6, 100))
    assert analyze(spec, {"arm": ARM, "x": rare}).json["reason"] == "MarginTooWide"
    columns = {"arm": ARM, "x": usual, "code": np.full(ROWS, 500)}
    assert analyze(spec | guard(ERRORS), columns).json["reason"] == "ControlBroken"


@pytest.mark.parametrize(
    ("arm", "its_code", "others_fail", "reason"),
    [(0, 429, 0.3, "GuardrailBreached"), (1, 429, 0, "Promoted"), (1, 500, 0, "DominantUnit")],
)
def test_no_one_unit_decides(analyze, rng, arm, its_code, others_fail, reason):
    columns = {
        "user": [*range(ROWS), *["acme-bot"] * 8000],
        "arm": [*ARM, *[arm] * 8000],
        "code": [*np.where(rng.random(ROWS) < others_fail * ARM, 500, 200), *[its_code] * 8000],
    }
    found = analyze(guard(ERRORS), columns, "--unit", "user").json
    assert found["reason"] == reason
    assert "unit 'acme-bot'" in " ".join(found["warnings"])


@pytest.mark.parametrize(
    ("per", "reason"),
    [({}, "WorseByUnit"), ({"per": "unit"}, "GuardrailBreached"), ({"per": "request"}, "Promoted")],
)
def test_more_and_cheaper_calls_are_compared_by_unit(analyze, rng, per, reason):
    user = np.repeat(np.arange(2000), np.where(ARM[:2000], 6, 2))
    cost = rng.gamma(9, np.where(user % 2, 0.5, 1))
    columns = {"user": user, "arm": user % 2, "cost": cost}
    assert analyze(guard(COST | per), columns, "--unit", "user").json["reason"] == reason


def test_a_split_that_broke_on_day_one_holds_though_it_is_even_in_the_end(analyze):
    sizes = [3000, 900, *[600, 950] * 6]
    columns = {
        "arm": np.repeat(np.arange(14) % 2, sizes),
        "at": np.repeat(START + DAY * (np.arange(14) // 2), sizes),
        "code": np.full(sum(sizes), 200),
    }
    assert analyze(guard(ERRORS), columns).json["verdict"] == "promote"
    found = analyze(guard(ERRORS), columns, "--time", "at").json
    assert found["reason"] == found["replay"]["reason"] == "SampleRatioMismatch"
    assert found["message"].startswith("Holding at 2023-11-14")
    assert found["sampleRatio"]["alarm"]


@pytest.mark.parametrize(("deadline", "reason"), [("2h", "ControlBroken"), ("7d", "Promoted")])
def test_an_outage_holds_only_if_it_outlasts_the_deadline(analyze, deadline, reason):
    columns = {"arm": ARM, "at": AT, "code": np.where(AT < START + 3 * 3600, 500, 200)}
    found = analyze(guard(ERRORS, deadline=deadline), columns, "--time", "at").json
    assert found["reason"] == reason


@pytest.mark.parametrize("first", [12_000, ROWS - 200])
def test_a_late_failure_is_not_hidden_by_a_healthy_past(analyze, first):
    failing = (ARM == 1) & (np.arange(ROWS) >= first) & (np.arange(ROWS) < first + 200)
    columns = {"arm": ARM, "at": AT, "code": np.where(failing, 500, 200)}
    assert analyze(guard(ERRORS), columns).json["verdict"] == "promote"
    assert analyze(guard(ERRORS), columns, "--time", "at").json["verdict"] == "rollback"


def test_a_promotion_says_what_was_not_checked(analyze):
    gpu = {"name": "gpu", "prometheus": {"query": "up", "max": 1}}
    columns = {"arm": ARM, "code": np.full(ROWS, 200), "refused": ARM}
    message = analyze(guard(ERRORS, REFUSED | {"action": "warn"}, gpu), columns).json["message"]
    assert message.endswith("checked: gpu, which a log cannot show; refused, which only warns.")
    assert "not checked" not in analyze(guard(ERRORS), columns).json["message"]


@pytest.mark.parametrize(
    ("candidate", "reason"), [(48_700, "SampleRatioMismatch"), (49_700, "Promoted")]
)
def test_a_live_fixed_verdict_tests_the_sample_ratio_as_a_log_does(candidate, reason):
    primary = {"name": "x", "outcome": {"event": "x"}, "better": "higher", "effect": "2pp"}
    spec = {"method": "fixed", "primary": primary, "unit": {"header": "u"}}
    policy = parse(PolicySpec, spec | {"stages": [{"canary": {"percent": 50}}]})
    run = assumptions_of(policy, BaselineOptions()).new_run().replace(entered_at=0.0, share=0.5)
    sums = CohortSums.empty(run.plan)
    sums.enrolled = {0: 50_000, 1: candidate}
    for arm, units in sums.enrolled.items():
        sums.metrics[0].arms[arm] = Sums.of_events(units * (0.5 + 0.05 * arm), units)
        sums.metrics[1].arms[arm] = Sums.of_events(0, units)
    assert look(run, Evidence({CANARY: sums}), DAY).decision.reason == reason
