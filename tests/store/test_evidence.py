import math
from concurrent.futures import ThreadPoolExecutor

import pytest

from rampgate.evidence.batch import (
    SHIP_INTERVAL,
    BadEvent,
    CohortBatch,
    Endings,
    Impression,
    Increment,
    Prediction,
)
from rampgate.evidence.cohort_sums import CohortSums
from rampgate.evidence.fold import fold
from rampgate.store.evidence import Ingested
from tests.support.store import KEY, OTHER, StoredRun, T, key_of, new_run, outcome_metric, sample


def test_a_returning_unit_is_one_unit(store):
    stored = StoredRun(store)
    stored.expose(["ann", "bob"], failed=1)
    stored.expose(["ann"])
    stored.expose(["cy"], arm=0)
    sums = stored.sums()
    assert (sums.units, sums.n, sums.y, sums.nn) == (2, 3, 2, 5)
    assert stored.totals(arm=0) == (1, 1, 0)


def test_a_resend_counts_once_whichever_replica_gets_it(store, connect):
    stored = StoredRun(store)
    batch = stored.batch(
        cohorts=[stored.requests(range(5))], matched=7, anonymous=2, lost=1, shed=3
    )
    assert stored.ingest(batch) is Ingested.STORED
    assert connect().evidence.ingest(KEY, stored.run, batch, T) is Ingested.REPEATED
    coverage = stored.gather().coverage
    assert (coverage.matched, coverage.anonymous, coverage.lost, coverage.shed) == (7, 2, 1, 3)
    assert stored.totals() == (5, 5, 0)


def test_replicas_that_write_at_once_lose_nothing(connect):
    run = new_run()

    def route(boot):
        stored = StoredRun(connect(), run=run, boot=boot)
        for _ in range(10):
            stored.expose(range(50))
        return stored

    with ThreadPoolExecutor(4) as pool:
        stored, *_ = pool.map(route, "abcd")
    sums = stored.sums()
    assert (sums.units, sums.n, sums.nn) == (50, 2000, 50 * 40**2)


def test_a_batch_for_an_ended_run_is_only_a_heartbeat(store):
    stored = StoredRun(store)
    stale = stored.batch(
        run="earlier", cohorts=[stored.requests([1])], matched=1, problems=["no key"]
    )
    assert stored.ingest(stale, at=3) is Ingested.HEARTBEAT
    evidence = stored.gather(3)
    assert not evidence.cohorts
    assert (evidence.coverage.matched, evidence.coverage.last_batch) == (0, T + 3)
    assert evidence.coverage.problems == ("no key",)


def test_a_replica_that_has_yet_to_see_the_run_keeps_its_evidence(store):
    stored = StoredRun(store)
    store.evidence.ingest(KEY, None, stored.batch(cohorts=[stored.requests([1])]), T)
    assert stored.totals() == (1, 1, 0)


def test_no_rollout_feeds_another_even_under_its_run_id(store):
    stored = StoredRun(store)
    batch = stored.batch(cohorts=[stored.requests([1])])
    assert store.evidence.ingest(OTHER, None, batch, T) is Ingested.HEARTBEAT
    store.evidence.ingest(OTHER, stored.run, stored.batch(cohorts=[stored.requests([1])]), T)
    assert not stored.gather().cohorts


def increment(unit=1, arm=1, time=T, values=(1, 0)):
    return {"cohorts": [CohortBatch("canary", [Increment(unit, arm, time, list(values))])]}


MALFORMED = {
    "too many values": increment(values=(1, 0, 1)),
    "unknown arm": increment(arm=2),
    "unit past 64 bits": increment(unit=2**63),
    "time is NaN": increment(time=math.nan),
    "unknown cohort": {"cohorts": [CohortBatch("stage-9")]},
    "unknown metric": {"cohorts": [CohortBatch("canary", bad_events=[BadEvent(-1, 1, 1, 0.5, T)])]},
    "share past 1": {"cohorts": [CohortBatch("canary", bad_events=[BadEvent(0, 1, 1, 2, T)])]},
    "bin past any float": {"cohorts": [CohortBatch("canary", histograms={0: {1: {10**9: 1}}})]},
    "negative count": {"lost": -5},
    "a bake's cohort": {"cohorts": [CohortBatch("bake-0")]},
    "negative ending": {"cohorts": [CohortBatch("canary", endings={1: Endings(failed=-1)})]},
    "ending in no arm": {"cohorts": [CohortBatch("canary", endings={2: Endings(failed=1)})]},
    "abandoned at NaN": {
        "cohorts": [CohortBatch("canary", abandoned=[BadEvent(0, 1, 1, 1, math.nan)])]
    },
    "negative 4xx": {"cohorts": [CohortBatch("canary", [Increment(1, 1, T, [1, 1], -1)])]},
    "delay is NaN": {"scoring_delay": math.nan},
    "negative calls in flight": {"in_flight": {1: -1}},
    "NUL in an id": {"samples": [sample("a\0")]},
    "no such judge": {"samples": [sample("a", judges=[0])]},
    "no such label": {"predictions": [Prediction("r", "canary", 1, T, 0, {1: 1})]},
    "no interleaving": {"impressions": [Impression("r", "canary", 1, T, {})]},
}


def test_a_malformed_batch_is_refused_whole(store):
    stored = StoredRun(store)
    for name, fields in MALFORMED.items():
        with pytest.raises(ValueError, match="The batch"):
            stored.ship(sequence=1, matched=1, **fields)
        evidence = stored.gather()
        assert (evidence.cohorts, evidence.coverage.matched) == ({}, 0), name
    assert stored.ship(sequence=1) is Ingested.STORED


def test_a_response_is_unread_until_the_batch_that_has_its_score(store):
    stored = StoredRun(store)
    stored.ship(cohorts=[CohortBatch("canary", endings={1: Endings(unread=3)})])
    stored.ship(cohorts=[CohortBatch("canary", endings={1: Endings(2, unread=-2)})])
    assert stored.gather().cohorts["canary"].endings == {1: Endings(2, unread=1)}


def test_requests_are_unaccounted_unless_their_router_counts_endings(store):
    stored = StoredRun(store)
    stored.ship(matched=3)
    stored.ship(matched=5, counts_endings=True)
    assert stored.gather().coverage.unaccounted == 3


def test_the_scoring_delay_is_the_longest_of_the_live_routers(store):
    stored = StoredRun(store)
    stored.ship(0, boot="gone", scoring_delay=90)
    stored.ship(10, boot="busy", scoring_delay=30)
    stored.ship(10)
    assert [stored.gather(at).coverage.scoring_delay for at in (10, 20)] == [90, 30]


def test_the_calls_in_flight_are_those_of_the_live_routers(store):
    stored = StoredRun(store)
    stored.ship(0, boot="gone", in_flight={1: 90})
    stored.ship(10, boot="busy", in_flight={0: 2, 1: 30})
    stored.ship(10, in_flight={1: 5})
    in_flight = [stored.gather(at).coverage.in_flight for at in (10, 20)]
    assert in_flight == [{0: 2, 1: 125}, {0: 2, 1: 35}]


def test_the_stored_sums_are_those_that_folding_in_memory_gives(store):
    stored = StoredRun(store)
    sums, units = CohortSums.empty(stored.run.plan), {}
    for step in range(6):
        part = stored.requests(range(step * 7, step * 7 + 20), at=step * 40, failed=step % 2)
        part.bad_events = [BadEvent(0, key_of(f"x{step % 3}"), -1, 0.5, T + step * 40)]
        stored.ship(step * 40, cohorts=[part])
        units |= fold(sums, part, units)
    assert stored.gather(240).cohorts["canary"] == sums


def test_a_run_that_was_never_opened_is_wiped_for_good(store):
    run = new_run(primary=outcome_metric())
    assert store.evidence.gather(KEY, run, T).coverage.wiped
    assert StoredRun(store, run=run).gather().coverage.wiped
    assert not StoredRun(store, number=2).gather().coverage.wiped


def test_a_jump_in_sequence_is_loss_at_the_usual_rate(store):
    stored = StoredRun(store)
    stored.ship(10, matched=100)
    stored.ship(20, matched=100, sequence=22)
    assert stored.gather(20).coverage.lost == pytest.approx(20 * 100)


def test_batches_from_before_the_run_are_not_its_loss(store):
    stored = StoredRun(store)
    stored.ship(0, matched=3, sequence=1_000_000)
    assert stored.gather().coverage.lost == 3


def test_a_silent_router_is_a_gap_until_it_is_heard_again(store):
    stored = StoredRun(store)
    for step in range(8):
        stored.ship(step * SHIP_INTERVAL, matched=50, problems=["no key"])
    assert stored.gather(3).coverage.lost == 0
    silent = stored.gather(60).coverage
    assert (silent.lost, silent.problems) == (pytest.approx(100), ())
    stored.ship(61)
    assert stored.gather(61).coverage.lost == 0


def test_a_router_that_closed_leaves_no_gap(store):
    stored = StoredRun(store)
    stored.ship(matched=50, closing=True)
    assert stored.gather(60).coverage.lost == 0


def test_a_shift_is_confirmed_by_every_live_router(store):
    one = StoredRun(store)
    two = StoredRun(store, run=one.run, boot="two")

    def confirmed(at):
        return store.evidence.confirmed(KEY, "new", T + at)

    assert not confirmed(0)
    one.ship(revision="new")
    two.ship(revision="old")
    assert not confirmed(1)
    two.ship(revision="new", draining=1)
    assert not confirmed(1)
    one.ship(30, revision="new")
    assert confirmed(30)
    two.ship(31, revision="old", closing=True)
    assert confirmed(31)
    assert not store.evidence.confirmed(OTHER, "new", T + 31)


def test_a_router_that_was_asked_to_pause_may_have_held_more(store):
    stored = StoredRun(store)
    for step in range(5):
        stored.ship(step * 6, matched=600)
    assert stored.gather(36).coverage.lost == 0
    assert stored.gather(90).coverage.lost == pytest.approx(1200)


def busy_pair(store):
    """Two routers at 200 requests a second each, last heard at second 10."""
    one = StoredRun(store)
    two = StoredRun(store, run=one.run, boot="two")
    for step in range(41):
        one.ship(step * SHIP_INTERVAL, matched=50)
        two.ship(step * SHIP_INTERVAL, matched=50)
    return one, two


def test_a_router_that_vanished_in_an_outage_may_have_held_all_of_it(store):
    one, two = busy_pair(store)
    one.ingest(one.batch(10.25, matched=50), at=70)
    one.ship(70, matched=12_000)
    assert one.gather(71).coverage.lost == pytest.approx(100 + 60 * 200)
    two.ingest(two.batch(10.25, matched=50), at=72)
    two.ship(72, matched=12_000)
    assert one.gather(73).coverage.lost == 0


def test_an_outage_is_seen_though_a_new_router_is_the_first_to_be_heard(store):
    one, _ = busy_pair(store)
    StoredRun(store, run=one.run, boot="restarted").ship(69.5)
    one.ingest(one.batch(10.25, matched=50), at=70)
    assert one.gather(71).coverage.lost == pytest.approx(100 + 60 * 200)


def test_a_delivered_backlog_is_not_what_a_router_usually_holds(store):
    one, two = busy_pair(store)
    two.ship(10.25, closing=True)
    one.ingest(one.batch(10.25, matched=50), at=70)
    one.ship(70, matched=11_950)
    assert one.gather(100).coverage.lost == pytest.approx(100)


def test_a_router_that_died_before_an_outage_lost_none_of_it(store):
    one, _ = busy_pair(store)
    for at in range(11, 16):
        one.ship(at, matched=200)
    one.ingest(one.batch(16, matched=200), at=70)
    assert one.gather(71).coverage.lost == pytest.approx(100)


def test_a_time_in_which_no_router_served_is_no_outage(store):
    one, _ = busy_pair(store)
    StoredRun(store, run=one.run, boot="restarted").ship(3600)
    assert one.gather(3601).coverage.lost == pytest.approx(200)


def test_a_late_batch_from_a_bandit_is_taken_though_the_pick_has_fewer_arms(store):
    stages = [{"bandit": {"percent": 20, "duration": "1h"}}, {"canary": {"percent": 50}}]
    picked = new_run(primary=outcome_metric(), stages=stages).replace(entrants=("v2", "v3"))
    stored = StoredRun(store, run=picked)
    stored.expose(["ann"], arm=2, cohort="stage-0")
    assert stored.totals(metric=1, arm=2, cohort="stage-0") == (1, 1, 0)
