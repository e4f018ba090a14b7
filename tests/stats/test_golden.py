"""The support-bot example: 400 units an arm, 168 and 200 resolved, 20 and 40 refused."""

import csv
import math
from collections import defaultdict

import pytest
from pytest import approx

from rampgate.stats.accumulate import sums_of
from rampgate.stats.estimate import compare
from rampgate.stats.fixed import fixed_test, sample_ratio_p
from rampgate.stats.sample_size import fixed_units, units_to_clear
from rampgate.stats.sequential import (
    log_likelihood_ratio,
    log_tripwire,
    radius,
    sample_ratio_alarm,
    upper_bound,
)
from rampgate.stats.sums import Sums

RESOLVED = Sums.of_events(168, 400), Sums.of_events(200, 400)
REFUSED = Sums.of_events(20, 400), Sums.of_events(40, 400)


def test_resolved_is_significant_by_the_pooled_z_test():
    estimate, test = compare(*RESOLVED), fixed_test(*RESOLVED)
    assert (estimate.difference, estimate.relative) == approx((0.08, 0.190), abs=5e-4)
    assert test.stderr == approx(math.sqrt(0.46 * 0.54 / 200)) == approx(0.035242, abs=5e-7)
    assert (test.z, test.p) == approx((2.2700, 0.0232), abs=5e-5)


def test_resolved_has_not_yet_won_sequentially():
    estimate = compare(*RESOLVED)
    assert log_likelihood_ratio(0.08, estimate.variance, 0.08) == approx(2.5765, abs=5e-5)


def test_refused_is_neither_breached_nor_clear():
    estimate = compare(*REFUSED)
    assert estimate.difference == approx(0.05)
    assert math.sqrt(estimate.variance) == approx(0.018625, abs=5e-7)
    assert radius(estimate.variance, 0.02, 0.025) == approx(0.057224, abs=5e-7)
    assert upper_bound(0.05, estimate.variance, 0.02, 400, 0.05) == approx(0.102026, abs=5e-7)


@pytest.mark.parametrize(("events", "e_value"), [(1, 15.9), (2, 642.2)])
def test_the_tripwire_at_one_percent(events, e_value):
    assert math.exp(log_tripwire([(0.01, events, events)])) == approx(e_value, abs=0.05)


def test_the_fixed_sample_size():
    assert fixed_units(0.1 * 0.9, 0.02, 0.05, 0.8) == 3532


@pytest.mark.parametrize(("margin", "units"), [(0.02, 422), (0.005, 1686)])
def test_two_faultless_arms_clear_after_so_many_units(margin, units):
    assert math.ceil(units_to_clear(0, margin, 0.05)) == units
    assert (
        upper_bound(0, 0, margin, units, 0.05)
        <= margin
        < upper_bound(0, 0, margin, units - 1, 0.05)
    )


def arms_of(shared, name, column, values):
    with (shared / "data/experiments" / name).open(newline="") as file:
        rows = list(csv.DictReader(file))
    return [[row for row in rows if row[column] == value] for value in values]


def test_cookie_cats(shared):
    arms = arms_of(shared, "cookie_cats.csv", "version", ("gate_30", "gate_40"))
    kept = fixed_test(*(sums_of(1, [r["retention_7"] == "TRUE" for r in arm]) for arm in arms))
    rounds = fixed_test(*(sums_of(1, [r["sum_gamerounds"] for r in arm]) for arm in arms))
    assert (kept.z, kept.p) == approx((-3.16436, 0.001554), abs=5e-6)
    assert (rounds.difference, rounds.p) == approx((-1.15749, 0.37592), abs=5e-6)
    assert sample_ratio_p(*map(len, arms)) == approx(0.00861, abs=5e-6)
    assert not sample_ratio_alarm(*map(len, arms))


def test_a_trial_of_schools_is_judged_by_school(shared):
    sums = []
    for arm in arms_of(shared, "bruhn2016.csv", "treatment", "01"):
        schools = defaultdict(list)
        for row in arm:
            if row["outcome.test.score"] != "NA":
                schools[row["school"]].append(float(row["outcome.test.score"]))
        sums.append(sums_of(list(map(len, schools.values())), list(map(sum, schools.values()))))
    test = fixed_test(*sums)
    assert (test.difference, test.stderr) == approx((4.32996, 0.57986), abs=5e-6)


def test_a_pre_test_halves_the_standard_error(shared):
    arms = arms_of(shared, "electric.csv", "treatment", "01")
    columns = [[[row[name] for row in arm] for name in ("post_test", "pre_test")] for arm in arms]
    plain = fixed_test(*(sums_of(1, post) for post, _ in columns))
    adjusted = fixed_test(*(sums_of(1, post, pre) for post, pre in columns))
    assert (plain.difference, plain.stderr) == approx((5.65729, 2.53700), abs=5e-6)
    assert (adjusted.difference, adjusted.stderr) == approx((4.72974, 1.15663), abs=5e-6)
