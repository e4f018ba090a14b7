from dataclasses import astuple

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

from rampgate.decision.effect_by_age import effect_by_age
from rampgate.evidence.batch import BadEvent, CohortBatch, Increment
from rampgate.evidence.cohort_sums import MAX_CLASSES, CohortSums
from rampgate.evidence.fold import UnitOutcome, fold, settle
from rampgate.stats.accumulate import sums_of
from tests.support.decisions import HELPFUL, RESOLVED, START, plan_of


class FoldedCohort:
    """A sums with its units' states, through bytes at every call as a store would have it."""

    def __init__(self, **plan):
        self.sums, self.states = CohortSums.empty(plan_of(**plan)), {}

    def fold(self, *increments, covariates=None, **more):
        self.sums = CohortSums.from_bytes(self.sums.to_bytes())
        self.states |= fold(
            self.sums, CohortBatch("c", list(increments), **more), self.states, covariates
        )
        return self.sums

    def settle(self, *values):
        self.sums = CohortSums.from_bytes(self.sums.to_bytes())
        self.states |= settle(self.sums, 0, values, self.states)
        return self.sums


def moments(sums):
    return approx(astuple(sums)[:10])


requests = st.tuples(st.integers(-4, 4), st.integers(0, 1), st.integers(0, 3), st.integers(-9, 9))


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.lists(requests, max_size=12), max_size=5))
def test_any_batching_gives_the_sums_of_the_units_totals(batches):
    cohort, covariates = (
        FoldedCohort(primary=HELPFUL | {"covariate": "c"}),
        {u: u * 1.5 for u in range(-4, 5)},
    )
    totals = {0: {}, 1: {}}
    for batch in batches:
        increments = [Increment(u, arm, START, [n, n * y, 0, 0]) for u, arm, n, y in batch]
        cohort.fold(*increments, covariates=covariates)
        for unit, arm, n, y in batch:
            totals[arm][unit] = totals[arm].get(unit, 0) + np.array([n, n * y])
    for arm, units in totals.items():
        n, y = np.array(list(units.values())).reshape(-1, 2).T
        expected = sums_of(n, y, [covariates[unit] for unit in units])
        assert astuple(cohort.sums.metrics[0].arm(arm))[:10] == moments(expected)
        assert cohort.sums.enrolled.get(arm, 0) == len(units)


def test_its_size_does_not_grow_with_the_units():
    cohort, sizes = FoldedCohort(), []
    for minute, count in ((0, 100), (0, 20_000)):
        cohort.fold(*(Increment(u, u % 2, START + minute, [1, u % 7 == 0]) for u in range(count)))
        sizes.append(len(cohort.sums.to_bytes()))
    assert sizes[1] < sizes[0] + 20
    assert max(map(len, cohort.states.values())) < 40


def test_a_settled_value_replaces_the_one_before():
    cohort = FoldedCohort(primary=RESOLVED | {"covariate": "c"})
    cohort.settle(
        UnitOutcome(1, 1, START, 1, 0, 5),
        UnitOutcome(2, 1, START, 1, 1, 2),
        UnitOutcome(3, 1, START, 1, 1),
    )
    sums = cohort.settle(UnitOutcome(1, 1, START, 1, 1, 7), UnitOutcome(3, 1, START, 0, 0))
    assert astuple(sums.metrics[0].arm(1))[:10] == moments(sums_of(1, [1, 1], [7, 2]))
    assert sums.enrolled == {1: 3}


def test_only_a_units_first_bad_event_counts_even_once_it_is_enrolled():
    cohort = FoldedCohort()
    cohort.fold(bad_events=[BadEvent(0, 7, 1, 0.05, START + 1), BadEvent(0, 7, -1, 0.01, START)])
    cohort.fold(Increment(7, 1, START + 2, [1, 1]), bad_events=[BadEvent(0, 7, 1, 0.05, START + 2)])
    assert cohort.sums.metrics[0].bad_events == {0.01: {-1: 1}}


def test_a_unit_bad_events_again_in_a_window_that_has_restarted():
    cohort = FoldedCohort()
    for time in (START, START + 1, START + 60):
        cohort.fold(Increment(7, 1, time, [1, 1]), bad_events=[BadEvent(0, 7, 1, 0.5, time)])
    metric = cohort.sums.metrics[0]
    current, closed, longest = metric.windows[0], metric.closed[0], metric.windows[-1]
    assert current.bad_events == closed.bad_events == longest.bad_events == {0.5: {1: 1}}
    assert (current.totals, closed.totals, longest.totals) == (
        {1: (1, 1)},
        {1: (2, 2)},
        {1: (3, 3)},
    )
    assert longest.firsts[1].n == 1


def test_the_burn_in_runs_from_each_units_own_enrolment():
    cohort = FoldedCohort(primary=HELPFUL | {"burnIn": "1h"})
    cohort.fold(Increment(1, 1, START, [1, 1, 1, 0]))
    cohort.fold(*(Increment(unit, 1, START + 3600, [1, 1, 1, 0]) for unit in (1, 2)))
    assert [metric.arm(1).n for metric in cohort.sums.metrics] == [1, 3]
    assert cohort.sums.enrolled == {1: 2}


def test_the_effect_is_kept_by_time_since_first_exposure():
    cohort = FoldedCohort(primary=HELPFUL | {"burnIn": "1h"})
    for age, gain in ((0, 5), (10, 5), (7200, 0)):
        increments = (
            Increment(u, u % 2, START + u + age, [1, u // 2 % 10 < 3 + gain * (u % 2), 0, 0])
            for u in range(400)
        )
        cohort.fold(*increments)
    first, later = effect_by_age(cohort.sums)
    assert [(span.start, span.end) for span in (first, later)] == [(0, 60), (3600, 21_600)]
    assert (first.estimate.difference, later.estimate.difference) == approx((0.5, 0))
    assert first.estimate.candidate_units == 200


def test_an_outcomes_effect_by_age_is_revised_with_it():
    cohort = FoldedCohort(primary=RESOLVED)
    for age in (5, 700):
        cohort.settle(
            *(UnitOutcome(u, u % 2, START, 1, u % 2, 0, [(age, u % 2)]) for u in range(400))
        )
    (span,) = effect_by_age(cohort.sums)
    assert (span.start, span.end, span.estimate.difference) == (600, 3600, 1)


@pytest.mark.parametrize("value", [float("nan"), float("inf"), 1e200])
def test_a_value_that_is_no_number_is_counted_as_unreadable(value):
    metric = (
        FoldedCohort()
        .fold(Increment(1, 1, value, [1, value]), Increment(2, 1, START, [1, 1]))
        .metrics[0]
    )
    assert (metric.arm(1).n, metric.arm(1).y, metric.unreadable) == (1, 1, {1: 1})


def test_endless_classes_are_lumped_alike_in_both_arms():
    cohort = FoldedCohort()
    for batch in range(5):
        classes = {f"{batch}-{i}": 1 for i in range(700)}
        cohort.fold(histograms={0: {0: classes, 1: classes}})
    stable, candidate = cohort.sums.metrics[0].histograms.values()
    assert stable == candidate
    assert len(stable) < 2 * MAX_CLASSES
    assert sum(stable.values()) == 3500


def test_a_field_from_a_later_release_is_passed_over_and_a_later_format_refused():
    sums = FoldedCohort().fold(Increment(1, 1, START, [1, 1]), unenrolled=[4, 1], requests={1: 1})
    stored = msgspec.msgpack.decode(sums.to_bytes())
    assert CohortSums.from_bytes(msgspec.msgpack.encode(stored | {"novelty": 1})) == sums
    with pytest.raises(ValueError, match="newer Rampgate"):
        CohortSums.from_bytes(msgspec.msgpack.encode(stored | {"version": 2}))
