"""A large post of outcomes lets other work pass, and still counts whole or not at all."""

import contextlib
import itertools

import pytest

from rampgate.attribution import windows
from rampgate.store import database, outcomes
from rampgate.store.database import StoreUnavailable
from tests.support.store import StoredRun, T, count_rows, outcome_metric, posted


@pytest.fixture
def stored(store, monkeypatch):
    monkeypatch.setattr(outcomes, "ROWS_A_STEP", 3)
    monkeypatch.setattr(database, "LONGEST_TURN", 0)
    stored = StoredRun(store, primary=outcome_metric("sum"))
    stored.post(posted("stranger", 1))
    return stored


@pytest.fixture
def between_steps(monkeypatch):
    """Calls a function where a long write waits for urgent work."""

    @contextlib.contextmanager
    def calling(store, function):
        with monkeypatch.context() as patch:
            patch.setattr(store.database.priority, "give_way", function)
            yield

    return calling


def sales(**fields):
    return [posted(user, 10, **fields) for user in range(10)]


def test_batches_and_looks_pass_in_between_and_see_none_of_it(stored, between_steps):
    users = itertools.count()
    seen = []

    def urgent_work():
        stored.expose([next(users)])
        seen.append(stored.totals(200))

    with between_steps(stored.store, urgent_work):
        assert stored.post(*sales()).stored == 10
    assert seen == [(1, 1, 0), (2, 2, 0), (3, 3, 0)]
    assert stored.totals(200) == (3, 3, 3)


@pytest.mark.parametrize("with_ids", [False, True])
def test_one_that_fails_half_way_is_counted_once_when_it_is_sent_again(
    stored, between_steps, with_ids
):
    post = [posted(user, 10, id=str(user) if with_ids else None) for user in range(10)]
    steps = itertools.count()

    def fail_late():
        if next(steps) == 2:
            raise StoreUnavailable

    stored.expose(range(10))
    with between_steps(stored.store, fail_late), pytest.raises(StoreUnavailable):
        stored.post(*post)
    assert stored.totals(200) == (10, 10, 0)
    assert stored.post(*post).stored == 10
    assert (stored.totals(200), count_rows(stored.store, "reports")) == ((10, 10, 10), 11)


def test_an_id_that_repeats_in_a_later_step_counts_once(stored):
    counts = stored.post(*sales(id="same"))
    assert (counts.stored, counts.duplicate) == (1, 9)


@pytest.mark.parametrize("url", ["sqlite"], indirect=True)
def test_one_that_another_process_comes_into_is_refused_whole(stored, connect, between_steps):
    other = StoredRun(connect(), run=stored.run)
    stored.expose(range(10))
    interrupted = between_steps(stored.store, lambda: other.post(posted(0, 10, value=7)))
    with interrupted, pytest.raises(StoreUnavailable, match="same time"):
        stored.post(*sales())
    assert stored.totals(200) == (10, 10, 7)


def test_units_with_many_outcomes_are_settled_and_revised_a_few_at_a_time(stored, monkeypatch):
    monkeypatch.setattr(windows, "OUTCOMES_A_STEP", 10)

    def one_step():
        evidence = stored.store.evidence.gather(stored.key, stored.run, T + 200, seconds=0)
        return evidence.cohorts["canary"].metrics[0].arm(1).y, evidence.coverage.backlog

    for user in range(4):
        stored.expose([user], at=user / 10)
    stored.post(*[posted(user, 10) for user in range(4)] * 4)
    assert [one_step() for _ in range(2)] == [(8, True), (16, False)]
    stored.post(*[posted(user, 20) for user in range(4)] * 4)
    assert [one_step() for _ in range(4)] == [(20, True), (24, True), (28, True), (32, False)]
    assert stored.gather(200).feeds["sales"].reporting == {1: 4}
