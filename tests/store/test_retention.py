import pytest

from rampgate.store import retention
from rampgate.store.outbox import Notice
from rampgate.store.tables import Row
from tests.support.store import (
    DAY,
    KEY,
    OTHER,
    StoredRun,
    T,
    count_rows,
    entry,
    outcome_metric,
    posted,
    sample,
    status_of,
)


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(retention, "CHUNK", 4)
    monkeypatch.setattr(retention, "BUDGET_SECONDS", 1000)


def busy(store, key=KEY, **options):
    stored = StoredRun(store, key, primary=outcome_metric(), **options)
    stored.ship(cohorts=[stored.requests(range(10))], samples=[sample("r")], matched=10)
    stored.post(*(posted(user, 1) for user in range(10)))
    store.runs.update(key, stored.run.id, status_of(stored.run, options.get("number", 1)), None)
    store.looks.add(key, stored.run.id, T, 0, [])
    return stored


def test_an_ended_run_loses_its_units_and_keeps_its_record(store):
    stored = busy(store)
    store.runs.update(KEY, stored.run.id, status_of(None), T + DAY)
    store.prune(T + 7 * DAY)
    assert count_rows(store, "units") == 10
    store.prune(T + 8 * DAY)
    assert count_rows(store, "units") == 0
    assert store.runs.get(KEY, 1)
    assert store.looks.series(KEY, stored.run.id)
    assert stored.gather().coverage.wiped


def test_a_run_whose_end_went_unrecorded_is_pruned_after_its_successor_starts(store):
    busy(store)
    going = busy(store, number=2, boot="two")
    store.prune(T + 8 * DAY)
    assert count_rows(store, "units") == 10
    assert going.totals(100) == (10, 10, 10)


def test_a_run_that_is_going_loses_nothing_however_old(store):
    stored = busy(store)
    store.prune(T + 400 * DAY)
    assert stored.totals(400 * DAY) == (10, 10, 10)
    assert stored.gather(400 * DAY).coverage.lost > 0


def test_old_outcomes_go_once_no_run_needs_them(store):
    stored = busy(store)
    stored.post(posted("ann", 20 * DAY))
    store.runs.update(KEY, stored.run.id, status_of(None), T + 1)
    store.prune(T + 31 * DAY)
    assert (count_rows(store, "reports"), count_rows(store, "routers")) == (1, 0)


def test_a_deleted_rollout_leaves_nothing_once_its_notices_are_sent(store):
    busy(store, OTHER)
    before = {table: count_rows(store, table) for table in Row.metadata.tables}
    busy(store)
    store.history.record(KEY, [entry("a")], [Notice("a", "slack", {})])
    store.statuses.forget(KEY)
    store.prune(T)
    (delivery,) = store.outbox.due(T, 10)
    store.outbox.done(delivery.id)
    store.prune(T)
    assert {table: count_rows(store, table) for table in before} == before


def test_pruning_stops_on_time_and_carries_on(store, monkeypatch):
    busy(store)
    store.statuses.forget(KEY)
    monkeypatch.setattr(retention, "BUDGET_SECONDS", -1)
    passes = [store.prune(T) for _ in range(30)]
    assert not passes[0].finished
    assert max(each.rows for each in passes) == 4
    assert passes[-1].finished
    assert count_rows(store, "rollouts") == 0
