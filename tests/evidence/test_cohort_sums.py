from dataclasses import astuple

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

from rampgate.decision.exposure import effect_by_age
from rampgate.evidence.batch import BadEvent, CohortBatch, Increment
from rampgate.evidence.cohort_sums import MAX_CLASSES
from rampgate.evidence.fold import CohortSums, UnitOutcome
from rampgate.stats.sums import Sums
from tests.support.decisions import HELPFUL, RESOLVED, START, plan_of


class Book:
    """A ledger with its units' states, through bytes at every call as a store would have it."""

    def __init__(self, **plan):
        self.ledger, self.states = CohortSums.empty(plan_of(**plan)), {}

    def fold(self, *increments, covariates=None, **more):
        self.ledger = CohortSums.from_bytes(self.ledger.to_bytes())
        self.states |= self.ledger.fold(
            CohortBatch("c", list(increments), **more), self.states, covariates
        )
        return self.ledger

    def settle(self, *values):
        self.ledger = CohortSums.from_bytes(self.ledger.to_bytes())
        self.states |= self.ledger.settle(0, values, self.states)
        return self.ledger


def moments(sums):
    return approx(astuple(sums)[:10])


requests = st.tuples(st.integers(-4, 4), st.integers(0, 1), st.integers(0, 3), st.integers(-9, 9))


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.lists(requests, max_size=12), max_size=5))
def test_any_batching_gives_the_sums_of_the_units_totals(batches):
    book, covariates = (
        Book(primary=HELPFUL | {"covariate": "c"}),
        {u: u * 1.5 for u in range(-4, 5)},
    )
    totals = {0: {}, 1: {}}
    for batch in batches:
        increments = [Increment(u, arm, START, [n, n * y, 0, 0]) for u, arm, n, y in batch]
        book.fold(*increments, covariates=covariates)
        for unit, arm, n, y in batch:
            totals[arm][unit] = totals[arm].get(unit, 0) + np.array([n, n * y])
    for arm, units in totals.items():
        n, y = np.array(list(units.values())).reshape(-1, 2).T
        expected = Sums.of(n, y, [covariates[unit] for unit in units])
        assert astuple(book.ledger.metrics[0].arm(arm))[:10] == moments(expected)
        assert book.ledger.enrolled.get(arm, 0) == len(units)


def test_its_size_does_not_grow_with_the_units():
    book, sizes = Book(), []
    for minute, count in ((0, 100), (0, 20_000)):
        book.fold(*(Increment(u, u % 2, START + minute, [1, u % 7 == 0]) for u in range(count)))
        sizes.append(len(book.ledger.to_bytes()))
    assert sizes[1] < sizes[0] + 20
    assert max(map(len, book.states.values())) < 40


def test_a_settled_value_replaces_the_one_before():
    book = Book(primary=RESOLVED | {"covariate": "c"})
    book.settle(
        UnitOutcome(1, 1, START, 1, 0, 5),
        UnitOutcome(2, 1, START, 1, 1, 2),
        UnitOutcome(3, 1, START, 1, 1),
    )
    ledger = book.settle(UnitOutcome(1, 1, START, 1, 1, 7), UnitOutcome(3, 1, START, 0, 0))
    assert astuple(ledger.metrics[0].arm(1))[:10] == moments(Sums.of(1, [1, 1], [7, 2]))
    assert ledger.enrolled == {1: 3}


def test_only_a_units_first_strike_counts_even_once_it_is_enrolled():
    book = Book()
    book.fold(bad_events=[BadEvent(0, 7, 1, 0.05, START + 1), BadEvent(0, 7, -1, 0.01, START)])
    book.fold(Increment(7, 1, START + 2, [1, 1]), bad_events=[BadEvent(0, 7, 1, 0.05, START + 2)])
    assert book.ledger.metrics[0].bad_events == {0.01: {-1: 1}}


def test_a_unit_strikes_again_in_a_window_that_has_restarted():
    book = Book()
    for time in (START, START + 1, START + 60):
        book.fold(Increment(7, 1, time, [1, 1]), bad_events=[BadEvent(0, 7, 1, 0.5, time)])
    track = book.ledger.metrics[0]
    current, closed, longest = track.windows[0], track.closed[0], track.windows[-1]
    assert current.bad_events == closed.bad_events == longest.bad_events == {0.5: {1: 1}}
    assert (current.totals, closed.totals, longest.totals) == (
        {1: (1, 1)},
        {1: (2, 2)},
        {1: (3, 3)},
    )
    assert longest.firsts[1].n == 1


def test_the_burn_in_runs_from_each_units_own_enrolment():
    book = Book(primary=HELPFUL | {"burnIn": "1h"})
    book.fold(Increment(1, 1, START, [1, 1, 1, 0]))
    book.fold(*(Increment(unit, 1, START + 3600, [1, 1, 1, 0]) for unit in (1, 2)))
    assert [track.arm(1).n for track in book.ledger.metrics] == [1, 3]
    assert book.ledger.enrolled == {1: 2}


def test_the_effect_is_kept_by_time_since_first_exposure():
    book = Book(primary=HELPFUL | {"burnIn": "1h"})
    for age, gain in ((0, 5), (10, 5), (7200, 0)):
        increments = (
            Increment(u, u % 2, START + u + age, [1, u // 2 % 10 < 3 + gain * (u % 2), 0, 0])
            for u in range(400)
        )
        book.fold(*increments)
    first, later = effect_by_age(book.ledger)
    assert (str(first), str(later)) == ("in the first 1m", "from 1h to 6h")
    assert (first.estimate.difference, later.estimate.difference) == approx((0.5, 0))
    assert first.estimate.candidate_units == 200


def test_an_outcomes_effect_by_age_is_revised_with_it():
    book = Book(primary=RESOLVED)
    for age in (5, 700):
        book.settle(
            *(UnitOutcome(u, u % 2, START, 1, u % 2, 0, [(age, u % 2)]) for u in range(400))
        )
    (span,) = effect_by_age(book.ledger)
    assert (str(span), span.estimate.difference) == ("from 10m to 1h", 1)


@pytest.mark.parametrize("value", [float("nan"), float("inf"), 1e200])
def test_a_value_that_is_no_number_is_counted_as_unreadable(value):
    track = (
        Book().fold(Increment(1, 1, value, [1, value]), Increment(2, 1, START, [1, 1])).metrics[0]
    )
    assert (track.arm(1).n, track.arm(1).y, track.unreadable) == (1, 1, {1: 1})


def test_endless_classes_are_lumped_alike_in_both_arms():
    book = Book()
    for batch in range(5):
        classes = {f"{batch}-{i}": 1 for i in range(700)}
        book.fold(histograms={0: {0: classes, 1: classes}})
    stable, candidate = book.ledger.metrics[0].histograms.values()
    assert stable == candidate
    assert len(stable) < 2 * MAX_CLASSES
    assert sum(stable.values()) == 3500


def test_a_field_from_a_later_release_is_passed_over_and_a_later_format_refused():
    ledger = Book().fold(Increment(1, 1, START, [1, 1]), unenrolled=[4, 1], requests={1: 1})
    stored = msgspec.msgpack.decode(ledger.to_bytes())
    assert CohortSums.from_bytes(msgspec.msgpack.encode(stored | {"novelty": 1})) == ledger
    with pytest.raises(ValueError, match="newer Rampgate"):
        CohortSums.from_bytes(msgspec.msgpack.encode(stored | {"version": 2}))
