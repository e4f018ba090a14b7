"""Statuses, runs, history, the outbox and looks."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from rampgate.spec.status import MetricStatus
from rampgate.store import history
from rampgate.store.outbox import CLAIM_SECONDS, Notice
from tests.support.store import (
    KEY,
    OTHER,
    StoredRun,
    T,
    count_rows,
    entry,
    new_run,
    outcome_metric,
    posted,
    sample,
    status_of,
)


def test_a_status_comes_back_as_it_was_saved(store, connect):
    status = status_of(new_run(primary=outcome_metric()), message="naïve \0 ' text")
    store.statuses.catch_up(KEY, status)
    assert connect().statuses.load(KEY).dump() == status.dump()
    assert store.statuses.load(OTHER) is None


def test_a_later_rollout_of_the_same_name_starts_blank(store):
    stored = StoredRun(store)
    stored.ship(cohorts=[stored.requests([1])], samples=[sample("r")])
    stored.post(posted("ann", 0, id="once"))
    store.statuses.catch_up(KEY, status_of(stored.run))
    store.history.record(KEY, [entry("a")])
    store.looks.add(KEY, stored.run.id, T, 0, [])
    store.statuses.forget(KEY)
    assert store.statuses.load(KEY) is store.captures.get(KEY, "r", T) is None
    assert store.runs.list(KEY) == store.history.read(KEY) == []
    assert store.looks.series(KEY, stored.run.id) == []
    assert not stored.gather().cohorts
    assert stored.post(posted("ann", 0, id="once")).stored == 1


def test_a_run_keeps_its_last_state_and_its_public_status(store):
    run = StoredRun(store).run
    store.runs.update(KEY, run.id, status_of(run.replace(won=True)), None)
    store.runs.open(KEY, 1, run)
    store.runs.update(KEY, run.id, status_of(None, phase="Promoted"), T + 5)
    store.runs.update(KEY, run.id, status_of(None, phase="Promoted"), T + 9)
    record = store.runs.get(KEY, 1)
    assert (record.id, record.run.won, record.ended_at) == (run.id, True, T + 5)
    assert (record.status.phase, record.status.state) == ("Promoted", None)
    assert store.runs.get(KEY, 2) is store.runs.get(OTHER, 1) is None


def test_of_several_attempts_to_start_the_one_that_ran_is_listed(store):
    _, ran, _ = (StoredRun(store).run for _ in range(3))
    store.runs.update(KEY, ran.id, status_of(ran), None)
    second = StoredRun(store, number=2).run
    assert [record.id for record in store.runs.list(KEY)] == [ran.id, second.id]


def test_a_wiped_run_is_listed_again_from_its_next_status(store):
    run = new_run()
    store.evidence.gather(KEY, run, T)
    store.runs.update(KEY, run.id, status_of(run, number=7), None)
    assert store.runs.get(KEY, 7).id == run.id


def test_history_holds_each_entry_once_in_order(store):
    store.history.record(KEY, [entry("9"), entry("10")])
    store.history.record(KEY, [entry("10"), entry("11", run=2), entry("11", run=2)])
    store.history.record(OTHER, [entry("9")])
    assert store.history.read(KEY) == [entry("9"), entry("10"), entry("11", run=2)]
    assert [e.id for e in store.history.read(KEY, run=1)] == ["9", "10"]
    assert [e.id for e in store.history.read(KEY, limit=2)] == ["10", "11"]


def test_an_entry_is_not_stored_without_its_notice(store):
    with pytest.raises(TypeError):
        store.history.record(KEY, [entry("a")], [Notice("a", "slack", {"bad": object()})])
    assert store.history.read(KEY) == []


def notify(store, key, notifier, *ids):
    store.history.record(key, [], [Notice(id, notifier, {"id": id}) for id in ids])


def test_a_failing_notice_holds_back_only_its_own_queue(store):
    notify(store, KEY, "slack", "b", "a")
    notify(store, KEY, "pager", "b")
    notify(store, OTHER, "slack", "b")
    failing, *others = store.outbox.due(T, 10)
    assert [(d.key, d.notifier) for d in others] == [(KEY, "pager"), (OTHER, "slack")]
    for delivery in others:
        store.outbox.done(delivery.id)
    store.outbox.retry(failing.id, T + 500, "429")
    assert store.outbox.due(T + 499, 10) == []
    (again,) = store.outbox.due(T + 500, 10)
    assert (again.payload, again.attempts, again.error) == ({"id": "b"}, 1, "429")
    store.outbox.done(again.id)
    assert [d.payload for d in store.outbox.due(T + 500, 10)] == [{"id": "a"}]


def test_a_delivered_notice_is_not_sent_again(store):
    notify(store, KEY, "slack", "a")
    (delivery,) = store.outbox.due(T, 10)
    store.outbox.done(delivery.id)
    store.outbox.retry(delivery.id, T, "a slower replica's failure")
    store.prune(T + 1e9)
    notify(store, KEY, "slack", "a")
    assert store.outbox.due(T + 1e9, 10) == []


def test_one_replica_claims_a_notice_until_the_claim_lapses(store, connect):
    notify(store, KEY, "slack", "a")
    with ThreadPoolExecutor(4) as pool:
        claims = list(pool.map(lambda s: s.outbox.due(T, 10), [connect() for _ in range(4)]))
    assert sorted(map(len, claims)) == [0, 0, 0, 1]
    assert len(store.outbox.due(T + CLAIM_SECONDS, 10)) == 1


def test_a_long_runs_looks_stay_few_even_and_current(store, monkeypatch):
    monkeypatch.setattr(history, "LOOKS_KEPT", 16)
    run = StoredRun(store).run
    for step in range(150):
        metric = MetricStatus(name="errors", role="guardrail", verdict="clear", difference=step)
        store.looks.add(KEY, run.id, T + step, step // 100, [metric])
        series = store.looks.series(KEY, run.id, points=5)
        assert min(step + 1, 3) <= len(series) <= 5
        assert (series[0].time, series[-1].time, series[-1].metrics) == (T, T + step, (metric,))
    assert [look.time - T for look in store.looks.series(KEY, run.id)] == [*range(0, 150, 16), 149]
    assert count_rows(store, "looks") == 11
    assert store.looks.series(OTHER, run.id) == []
