import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx
from scipy import stats

from rampgate.stats import sequential
from rampgate.stats.accumulate import sums_of
from rampgate.stats.distributions import kolmogorov, percentile, share_beyond, total_variation
from rampgate.stats.estimate import combine, compare, compare_enrolled
from rampgate.stats.fixed import fixed_test, sample_ratio_p
from rampgate.stats.sample_size import units_to_clear
from rampgate.stats.sequential import radius, upper_bound
from rampgate.stats.sums import Sums
from rampgate.stats.thompson_sampling import chances_of_best

seeded = settings(derandomize=True, deadline=None, max_examples=50)
seeds = st.integers(0, 2**32)


def clustered(random, units):
    n = random.integers(1, 9, units).astype(float)
    return n, n * random.normal(3, 1, units)


@seeded
@given(seeds, st.integers(3, 60), st.integers(3, 60))
def test_one_number_a_unit_is_welchs_test(seed, left, right):
    random = np.random.default_rng(seed)
    a, b = random.normal(5, 1, left), random.normal(5, 3, right)
    test, expected = (
        fixed_test(sums_of(1, a), sums_of(1, b)),
        stats.ttest_ind(b, a, equal_var=False),
    )
    assert (test.z, test.p) == approx((expected.statistic, expected.pvalue))


@seeded
@given(seeds)
def test_the_variance_is_the_sum_of_squared_residuals_by_unit(seed):
    random = np.random.default_rng(seed)
    (n_c, y_c), (n_t, y_t) = clustered(random, 30), clustered(random, 40)
    pooled = (y_c.sum() + y_t.sum()) / (n_c.sum() + n_t.sum())
    squares = ((y_c - pooled * n_c) ** 2).sum() + ((y_t - pooled * n_t) ** 2).sum()
    estimate = compare(sums_of(n_c, y_c), sums_of(n_t, y_t))
    assert estimate.variance == approx(squares * (1 / n_c.sum() + 1 / n_t.sum()) ** 2 / 4)


@seeded
@given(seeds, st.sampled_from([1e4, -1e9, 1e11]), st.booleans())
def test_values_far_from_zero_lose_no_precision(seed, offset, matched):
    random = np.random.default_rng(seed)
    arms = [(*clustered(random, 50), random.normal(0, 1, 50)) for _ in range(2)]
    near = compare(*(sums_of(*arm) for arm in arms), matched=matched)
    far = compare(*(sums_of(n, y + n * offset, x + offset) for n, y, x in arms), matched=matched)
    assert far.difference == approx(near.difference, abs=1e-3)
    assert far.variance == approx(near.variance, rel=1e-3)


@seeded
@given(seeds, st.booleans())
def test_swapping_the_arms_changes_only_the_sign(seed, matched):
    random = np.random.default_rng(seed)
    a, b = (sums_of(*clustered(random, units), random.random(units)) for units in (20, 70))
    forward, back = compare(a, b, matched=matched), compare(b, a, matched=matched)
    assert (forward.difference, forward.variance) == approx((-back.difference, back.variance))


def test_a_constant_has_no_variance_and_no_p_value():
    same = sums_of([1, 3, 7], [0.1, 0.3, 0.7])
    assert compare(same, same).variance == 0
    assert fixed_test(same, same).p is None


def test_an_empty_arm_gives_no_estimate():
    assert compare(Sums(), Sums.of_events(1, 10)) is None


@pytest.mark.parametrize("requests", [1, 6])
def test_a_covariate_cuts_the_variance_and_states_it_truly(requests):
    random, plain, adjusted = np.random.default_rng(1), [], []
    for _ in range(400):
        x, n = random.normal(0, 1, (2, 300)), random.integers(1, requests + 1, (2, 300))
        y = n * (x + random.normal(0, 0.4, (2, 300)))
        plain.append(compare(sums_of(n[0], y[0]), sums_of(n[1], y[1])))
        adjusted.append(compare(sums_of(n[0], y[0], x[0]), sums_of(n[1], y[1], x[1])))
    stated = np.mean([estimate.variance for estimate in adjusted])
    assert np.var([estimate.difference for estimate in adjusted]) == approx(stated, rel=0.2)
    assert stated < np.mean([estimate.variance for estimate in plain]) / 2.5


def test_a_small_arm_without_events_does_not_claim_to_be_exact():
    estimate = compare(Sums.of_events(500, 10_000), Sums.of_events(0, 20), matched=False)
    assert math.sqrt(estimate.variance) == approx(math.sqrt(0.05 * 0.95 / 20), rel=0.02)


@pytest.mark.parametrize("good", [1, 0])
def test_driving_away_the_badly_served_is_no_gain(good):
    happy, unhappy = [good] * 500, [1 - good] * 500
    control, candidate = sums_of(1, happy + unhappy), sums_of(1, happy + unhappy[:100])
    assert abs(compare(control, candidate).difference) > 0.3
    assert compare_enrolled(control, candidate, (1000, 1000), good=good).difference == approx(0)


def test_strata_are_compared_within_themselves():
    calm, incident = ((99, 9900), (1, 100)), ((1000, 5000), (1000, 5000))
    assert combine([calm, incident]).difference == approx(0)
    assert combine([((0, 0), (3, 10))]) is None


@seeded
@given(st.floats(0, 0.5), st.floats(0.001, 0.2), st.floats(0, 0.9))
def test_the_units_to_clear_are_where_the_bound_meets_the_margin(variance, margin, part):
    harm = part * margin
    units = units_to_clear(variance, margin, 0.05, harm=harm)
    assert upper_bound(harm, variance / units, margin, units, 0.05) == approx(margin)


def test_no_variance_bounds_nothing_and_no_margin_is_refused():
    assert radius(0.0, 0.02, 0.05) == math.inf
    with pytest.raises(ValueError, match="above zero"):
        radius(1.0, 0.0, 0.05)


def test_a_confidence_sequence_holds_over_a_thousand_looks():
    looks = np.arange(1, 1001)
    means = np.random.default_rng(2).normal(size=(2000, 1000)).cumsum(axis=1) / looks
    bounds = [radius(1 / n, 0.2, 0.05) for n in looks]
    assert 0.01 < (means > bounds).any(axis=1).mean() <= 0.05


@seeded
@given(st.floats(0.001, 0.999), st.integers(1, 40))
def test_the_tripwire_is_a_fair_bet(share, events):
    e_values = [math.exp(sequential.log_tripwire([(share, k, events)])) for k in range(events + 1)]
    assert stats.binom.pmf(range(events + 1), events, share) @ e_values == approx(1)


def test_the_tripwire_does_not_overflow():
    assert 1e6 < sequential.log_tripwire([(0.01, 1e7, 1e7)]) < math.inf


@seeded
@given(st.integers(1, 5000), st.integers(1, 5000), st.sampled_from([0.5, 0.1, 0.95]))
def test_the_sample_ratio_tests_match_their_definitions(control, candidate, split):
    units = control + candidate
    e_value = sequential.log_e([(split, candidate, units)], sequential.IMBALANCE_ODDS)
    assert sequential.sample_ratio_alarm(control, candidate, split) == (e_value >= math.log(1000))
    expected = stats.chisquare([control, candidate], [units * (1 - split), units * split])
    assert sample_ratio_p(control, candidate, split) == approx(expected.pvalue)


@seeded
@given(*[st.lists(st.integers(-9, 9), min_size=1)] * 2)
def test_the_distance_between_numbers_is_kolmogorovs(a, b):
    counts = [{value: sample.count(value) for value in sample} for sample in (a, b)]
    assert kolmogorov(*counts) == approx(stats.ks_2samp(a, b, method="exact").statistic)
    assert kolmogorov(*counts) <= total_variation(*counts) + 1e-12


def test_percentiles_and_tails_of_counts():
    bins = [(10.0, 90), (20.0, 5), (30.0, 5)]
    assert (percentile(bins, 90), percentile(bins, 95), percentile(bins, 99)) == (10, 20, 30)
    assert share_beyond(bins, 20) == 0.05


def test_chances_of_being_best_follow_the_normal_and_share_ties():
    assert chances_of_best([0, 1], [1, 1], 0)[1] == approx(stats.norm.cdf(0.5**0.5), abs=0.03)
    assert chances_of_best([0, 0], [0, 0], 0) == [0.5, 0.5]
