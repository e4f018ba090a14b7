"""Outcomes that would otherwise count for nothing, and nobody would know."""

import json

import pytest
from sqlalchemy import text

from rampgate.attribution.feeds import PREDICTION_WAIT
from rampgate.attribution.outcomes import MOST_UNKNOWN_EVENTS
from rampgate.evidence.batch import Prediction
from rampgate.web.outcomes import parse_outcomes
from tests.attribution.test_labels import label, labelled, predict
from tests.support.store import StoredRun, T, key_of, outcome_metric, posted


def feed(stored, at):
    [only] = stored.gather(at).feeds.values()
    return only


@pytest.mark.parametrize("settled_first", [True, False])
@pytest.mark.parametrize(("aggregate", "late"), [("any", {0: 1, 1: 1}), ("sum", {0: 1, 1: 3})])
def test_outcomes_after_the_window_with_no_time_are_late(store, aggregate, late, settled_first):
    stored = StoredRun(store, primary=outcome_metric(aggregate))
    stored.expose(["ann", "bob", "cy"])
    stored.expose(["dee"], arm=0)
    stored.post(posted("ann", 10))
    if settled_first:
        assert feed(stored, 200).late == {}
    stored.post(posted("ann", 300), posted("bob", 300, id="1"), posted("dee", 300))
    stored.gather(300)
    stored.post(posted("bob", 301, id="1"), posted("bob", 301), posted("stranger", 301))
    stored.post(posted("cy", 250), now=302)  # Its time is known to be outside.
    assert feed(stored, 302).late == late
    assert stored.totals(302) == (3, 3, 1)


def test_sending_a_late_outcome_again_with_its_time_mends_it(store):
    stored = StoredRun(store, primary=outcome_metric())
    stored.expose(["ann"])
    stored.post(posted("ann", 300))
    assert feed(stored, 300).late == {1: 1}
    stored.post(posted("ann", 50), now=301)
    assert (feed(stored, 301).late, stored.totals(301)) == ({}, (1, 1, 1))


def test_late_ratings_are_worth_what_they_would_do_to_the_mean(store):
    stored = StoredRun(store, primary=outcome_metric("mean"))
    stored.expose(range(4))
    stored.post(posted(0, 10, 5), posted(1, 10, 5))
    stored.post(posted(2, 300, 1), posted(3, 300, 1))
    assert feed(stored, 300).late[1] / 2 == pytest.approx(3 - 5)


def test_an_arm_is_reporting_only_through_its_own_units(store):
    stored = StoredRun(store, primary=outcome_metric())
    stored.expose(["ann", "bob"], arm=0)
    stored.expose(["cy"])
    stored.post(posted("ann", 10), posted("bob", 10, 0), posted("session-of-cy", 10))
    assert feed(stored, 200).reporting == {0: 2}


@pytest.mark.parametrize(
    ("time", "read"), [((T - 60) * 1000, T - 60), (T + 2, T + 2), (T + 200, T), (None, T)]
)
def test_a_time_is_read_in_either_unit_and_one_from_the_future_is_none(time, read):
    [outcome] = parse_outcomes(json.dumps({"unit": 1, "event": "e", "time": time}).encode(), T)
    assert outcome.time == read


def spelt(event):
    return outcome_metric("sum", outcome={"event": event, "window": "100s", "aggregate": "sum"})


def test_spaces_and_case_do_not_matter_on_either_side(store):
    stored = StoredRun(store, primary=spelt("Größe  Up"))
    stored.expose(["ann"])
    events = ["größe up", " GRÖSSEUP ", "gro\u0308ße Up"]
    assert stored.post(*(posted("ann", 10, event=e) for e in events)).unknown_events == {}
    assert stored.totals(100) == (1, 1, 3)


def test_outcomes_stored_as_they_were_posted_still_count(store):
    stored = StoredRun(store, primary=spelt("Größe Up"))
    stored.expose(["ann"])
    stored.post(posted("ann", 10, event="Größe Up"))
    with store.database.write(stored.key) as tx:
        for table in ("reports", "feeds"):
            tx.connection.execute(text(f"UPDATE {table} SET event = 'Größe Up'"))
    assert stored.totals(100) == (1, 1, 1)
    stored.post(posted("ann", 20, event="größe up"), now=101)
    assert stored.totals(101) == (1, 1, 2)


def test_events_that_nothing_names_are_named_within_bounds(store):
    stored = StoredRun(store, primary=outcome_metric(covariate="Visit"))
    answer = stored.post(*(posted(1, 1, event=e) for e in ("sale", "visit", "Sael", "Sael")))
    assert answer.unknown_events == {"Sael": 2}
    stored.post(*(posted(1, 1, event=f"{n:x<256}") for n in range(50)), posted(1, 1, event="Sael"))
    named = stored.gather(1).coverage.unknown_events
    assert named["Sael"] >= 2
    assert (len(named), max(map(len, named))) == (MOST_UNKNOWN_EVENTS, 64)


def test_a_label_is_unmatched_only_once_its_prediction_has_had_time(store):
    stored = labelled(store)
    stored.gather(0)
    stored.post(label("early", 1), label("order-7", 1), label("order-8", 1))
    assert feed(stored, 1).unmatched == 0
    predict(stored, "early", {1: 1}, at=2)
    later = feed(stored, 1 + PREDICTION_WAIT)
    assert (later.posted, later.unmatched) == (3, 2)


def test_a_labels_class_counts_where_the_measure_gives_it_no_value(store):
    stored = labelled(store, measure="precision", positive=1)
    pairs = [Prediction(r, "stage-0", key_of(r), T, 0, {0: 0, 1: 0}) for r in "abc"]
    stored.ship(predictions=pairs)
    stored.post(label("a", 1), label("b", 0), label("c", 0))
    sums = stored.gather(2).cohorts["stage-0"].metrics[0]
    assert sums.arm(1).n == 0
    assert sums.histograms[0] == sums.histograms[1] == {"positive": 1, "negative": 2}
