"""A quick, seeded part of benchmarks/statistics_targets.py.

A bound is the most that chance allows, at 1 in 1,000, to a procedure that just meets its target.
"""

import numpy as np
import pytest
from scipy.stats import binom

from benchmarks import statistics_asos, statistics_rivals, statistics_targets
from benchmarks.statistics_scenarios import ROWS, USUAL
from benchmarks.statistics_targets import rival_runs, run_rows
from rampgate.simulate.simulation import SimulatedRun


def runs_of(name, runs):
    service = ROWS[name].service(USUAL)
    generators = (np.random.default_rng([11, number]) for number in range(runs))
    return [SimulatedRun(service, rng).play() for rng in generators]


def count(runs, decision):
    return sum(run.decision == decision for run in runs)


def most(runs, rate):
    return binom.ppf(0.999, len(runs), rate)


@pytest.mark.parametrize(
    ("name", "runs", "rate"),
    [
        ("one request, A/A, 30 s looks", 400, 0.025),
        ("A/A, trend", 60, 0.025),
        ("at the margin, few users", 30, 0.02),
        ("latency down, at the margin", 15, 0.02),
    ],
)
def test_false_promotions_are_rare(name, runs, rate):
    ended = runs_of(name, runs)
    assert count(ended, "promote") <= most(ended, rate)


@pytest.mark.slow
def test_a_good_candidate_survives_an_incident():
    ended = runs_of("good, incident", 50)
    assert count(ended, "rollback") <= most(ended, 0.025)
    assert len(ended) - count(ended, "promote") <= most(ended, 0.09)


@pytest.mark.parametrize(
    ("name", "users"), [("refusals doubled", 220), ("errors 20%", 10), ("latency 1.4x", 80)]
)
def test_harm_is_rolled_back_before_many_meet_it(name, users):
    ended = runs_of(name, 60)
    exposed = np.array([run.exposed for run in ended])
    assert count(ended, "rollback") == len(ended)
    assert exposed.mean() - 3 * exposed.std() / np.sqrt(len(ended)) <= users


@pytest.mark.parametrize(
    "name",
    [
        "abandoned 10% in both",
        "script in the candidate, good",
        "small script in the candidate, good",
        "script in the control, good",
        "latency up, good",
    ],
)
def test_a_good_candidate_is_promoted_in_untidy_traffic(name):
    ended = runs_of(name, 8)
    assert len(ended) - count(ended, "promote") <= most(ended, 0.06)


@pytest.mark.parametrize(
    "name",
    [
        "abandoned 15% against 10%",
        "large customer failed",
        "latency down, 1.4x, large customer",
    ],
)
def test_harm_that_a_mean_over_answers_would_hide_is_not_promoted(name):
    assert count(runs_of(name, 5), "promote") == 0


@pytest.mark.parametrize(
    "name", ["hangs", "script in the control, errors 2%", "latency up, 1.4x", "latency down, 1.4x"]
)
def test_harm_is_rolled_back_in_untidy_traffic(name):
    ended = runs_of(name, 10)
    assert count(ended, "promote") == 0
    assert count(ended, "rollback") >= 8  # The primary may seem futile first.


def test_a_resumed_benchmark_has_the_runs_of_one_that_was_not_stopped(tmp_path, monkeypatch):
    monkeypatch.setattr(statistics_targets, "ROWS", {"errors 20%": ROWS["errors 20%"]})
    saved = tmp_path / "runs.jsonl"
    run_rows(USUAL, 4, 2, saved)
    run_rows(USUAL, 3, 1, saved)
    assert run_rows(USUAL, 5, 1, saved) == run_rows(USUAL, 5, 1, None)
    assert len(saved.read_text().splitlines()) == 3


def test_every_rival_rule_tells_an_outage_from_a_good_candidate():
    good, outage = (rival_runs(name, USUAL, 3, range(6)) for name in ("good", "errors 20%"))
    limits = statistics_rivals.thresholds(good[0], 0)
    assert statistics_rivals.rollbacks_and_exposure(*good, limits)[0].max() == 0
    assert statistics_rivals.rollbacks_and_exposure(*outage, limits)[0].min() == 1


def test_real_streams_mostly_agree_with_their_final_test(shared):
    streams = statistics_asos.streams(shared / "data/experiments/asos.csv")
    null = [result for result in map(statistics_asos.backtest, streams) if "not" in result[0]]
    assert (len(null), sum(peeked for *_, peeked in null)) == (276, 120)
    assert sum(verdict == "won" for _, verdict, *_ in null) <= 0.05 * len(null)
