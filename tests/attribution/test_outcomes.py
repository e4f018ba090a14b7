import json
import math
import random

import pytest

from rampgate.attribution import settling
from rampgate.attribution.outcomes import OutcomeCounts
from rampgate.errors import UserError
from rampgate.evidence.batch import CohortBatch, Increment
from rampgate.evidence.look_context import OutcomeFeed
from rampgate.store import evidence
from rampgate.web.outcomes import parse_outcomes
from tests.support.store import KEY, OTHER, SECRET, StoredRun, T, key_of, outcome_metric, posted


def test_a_unit_counts_only_once_its_window_has_closed(store):
    stored = StoredRun(store, primary=outcome_metric())
    stored.expose(["ann", "bob"])
    stored.post(posted("ann", 10))
    assert stored.totals(99) == (0, 0, 0)
    assert stored.gather(99).feeds == {"sales": OutcomeFeed(T + 10, open=2)}
    assert stored.totals(100) == (2, 2, 1)
    assert stored.gather(100).feeds == {"sales": OutcomeFeed(T + 10, reporting={1: 1})}


def test_a_dead_feed_is_not_zero(store):
    stored = StoredRun(store, primary=outcome_metric())
    stored.expose(["ann"])
    stored.post(posted("ann", 1))
    stored.expose(["bob", "cy"], at=50)
    stored.post(posted("bob", 60, event="other"), posted("old", -999), now=60)
    assert stored.gather(500).feeds["sales"].unheard == 2
    assert stored.totals(500) == (1, 1, 1)
    stored.post(posted("stranger", 501, value=0))
    assert stored.totals(501) == (3, 3, 1)


@pytest.mark.parametrize(
    ("aggregate", "expected"), [("any", (3, 3, 1)), ("sum", (3, 3, 9)), ("mean", (2, 2, 3))]
)
def test_events_in_the_window_become_one_value(store, aggregate, expected):
    stored = StoredRun(store, primary=outcome_metric(aggregate))
    stored.post(posted("ann", -6, 100), posted("ann", -5, "2"))
    stored.expose(["ann", "bob", "cy"])
    stored.post(posted("ann", 1, True), posted("bob", 1, 0), posted("ann", 100, 6))
    stored.post(posted("ann", 101, 100), posted("cy", 101, 100))
    assert stored.totals(200) == expected


def test_a_late_outcome_revises_its_unit(store):
    stored = StoredRun(store, primary=outcome_metric("sum"))
    stored.expose(["ann", "bob"])
    stored.post(posted("ann", 1, 2))
    assert stored.totals(200) == (2, 2, 2)
    store.outcomes.add(KEY, SECRET, None, [posted("ann", 2, 3), posted("bob", 300)], T + 300)
    assert stored.totals(300) == (2, 2, 5)
    assert stored.sums(301).yy == 25


def test_an_exposure_that_arrives_late_is_settled_from_its_own_time(store):
    stored = StoredRun(store, primary=outcome_metric())
    stored.expose(["ann"], at=50)
    stored.post(posted("ann", 20), posted("bob", 20), posted("cy", 60))
    assert stored.totals(200) == (1, 1, 0)
    stored.expose(["ann", "bob"], at=10, now=201)
    assert stored.totals(201) == (2, 2, 2)
    assert stored.gather(201).feeds == {"sales": OutcomeFeed(T + 60, reporting={1: 2})}


def test_a_repeated_id_counts_once(store):
    stored = StoredRun(store, primary=outcome_metric("sum"))
    stored.expose(["ann"])
    first, nameless = posted("ann", 1, id="order-1"), posted("ann", 1)
    assert stored.post(first, first, nameless, nameless) == OutcomeCounts(stored=3, duplicate=1)
    assert stored.post(posted("bob", 2, id="order-1")) == OutcomeCounts(stored=0, duplicate=1)
    assert store.outcomes.add(OTHER, SECRET, None, [first], T + 1) == OutcomeCounts(1, 0)
    assert stored.totals(200) == (1, 1, 3)


def test_burn_in_drops_early_events_but_not_their_units(store):
    stored = StoredRun(store, primary=outcome_metric(burnIn="30s"))
    stored.expose(["ann", "bob"])
    stored.post(posted("ann", 29), posted("bob", 30))
    assert stored.totals(100) == (2, 2, 1)


def test_the_covariate_is_what_came_before_enrolment(store):
    history = [posted("ann", -900, 3, "visit"), posted("ann", -800, 4, "visit")]
    store.outcomes.add(KEY, SECRET, None, history, T - 800)
    stored = StoredRun(store, primary=outcome_metric(covariate="visit"))
    stored.expose(["ann"])
    stored.post(posted("ann", 1, 50, "visit"), posted("ann", 1))
    assert stored.sums(100).x == 7
    stored.post(posted("ann", -700, 2, "visit"), now=101)
    assert stored.sums(101).x == 9


def test_a_per_request_primary_gets_its_covariate_too(store):
    source = {"response": {"jsonPath": "$.a"}, "better": "higher", "effect": 1}
    stored = StoredRun(store, primary={"name": "score", "covariate": "visit"} | source)
    stored.post(posted("ann", -9, 3, "visit"), posted("ann", 1, 50, "visit"))
    for at in (0, 5):
        increment = Increment(key_of("ann"), 1, T + at, [1, 2, 1, 0])
        stored.ship(5, cohorts=[CohortBatch("canary", [increment])])
    assert (stored.sums(5).n, stored.sums(5).x) == (2, 3)


def test_where_requests_are_units_an_outcome_may_name_only_its_request(store):
    stored = StoredRun(store, primary=outcome_metric(), unit={"request": {}})
    stored.expose(["r1", "r2", "r3"])
    stored.post(posted(None, 1, request="r1"), posted("ann", 1, request="r2"))
    assert stored.totals(100) == (3, 3, 2)


def test_the_baseline_has_outcomes_and_a_shadow_has_none(store):
    stored = StoredRun(store, primary=outcome_metric())
    stored.expose(["ann"], arm=0, cohort="baseline")
    stored.expose(["ann"], arm=0, cohort="stage-0")
    stored.post(posted("ann", 1))
    assert stored.totals(100, arm=0, cohort="baseline") == (1, 1, 1)
    assert stored.totals(100, arm=0, cohort="stage-0") == (0, 0, 0)


def test_another_rollouts_outcomes_do_not_count(store):
    stored = StoredRun(store, primary=outcome_metric())
    stored.expose(["ann"])
    store.outcomes.add(OTHER, SECRET, stored.run, [posted("ann", 1)], T + 1)
    assert stored.gather(100).feeds == {"sales": OutcomeFeed(None, unheard=1)}
    stored.post(posted("bob", 101))
    assert stored.totals(101) == (1, 1, 0)


def test_one_bad_outcome_refuses_the_call_and_says_which(store):
    stored = StoredRun(store, primary=outcome_metric())
    for bad in (
        posted("ann", 1, math.nan),
        posted("ann", math.inf),
        posted("ann", 1, "plenty"),
        posted("ann", 1, 10**400),
        posted("ann", 1, event="a\0"),
        posted("ann", 1, "x" * 5000, "label"),
    ):
        with pytest.raises(ValueError, match="Outcome 2: "):
            stored.post(posted("bob", 1, id="good"), bad, now=1)
    assert stored.post(posted("bob", 1, id="good")) == OutcomeCounts(1, 0)


def test_a_backlog_is_an_even_prefix_and_is_declared(store, monkeypatch):
    stored = StoredRun(store, primary=outcome_metric())
    for at in range(20):
        stored.ship(at, cohorts=[stored.requests([(at, arm)], at, arm) for arm in (0, 1)])
    stored.post(posted("ann", 30))
    monkeypatch.setattr(settling, "STEP", 5)
    monkeypatch.setattr(evidence, "STEPS_A_LOOK", 2)
    first = stored.gather(200)
    assert [first.cohorts["canary"].metrics[0].arm(arm).units for arm in (0, 1)] == [6, 6]
    assert first.coverage.backlog
    *_, last = (stored.gather(200) for _ in range(3))
    assert not last.coverage.backlog
    assert last.cohorts["canary"].metrics[0].arm(1).units == 20


@pytest.mark.parametrize("seed", range(3))
def test_any_order_of_arrival_ends_in_the_same_sums(store, monkeypatch, seed):
    monkeypatch.setattr(settling, "STEP", 4)
    chance, stored = random.Random(seed), StoredRun(store, primary=outcome_metric("sum"))
    visits = [(chance.randrange(30), chance.randrange(300)) for _ in range(60)]
    sales = [(chance.randrange(35), chance.randrange(400), chance.randrange(9)) for _ in range(90)]
    arrivals = [(event[1] + chance.choice([0, 2, 250]), event) for event in visits + sales]
    for now, (user, at, *value) in sorted(arrivals):
        if value:
            stored.post(posted(user, at, *value), now=now)
        else:
            stored.expose([user], at, now)
        if chance.random() < 0.3:
            stored.gather(now)
    stored.post(posted("stranger", 900))
    firsts = dict(sorted(visits, reverse=True))
    values = [
        sum(value for buyer, at, value in sales if buyer == user and -5 <= at - first <= 100)
        for user, first in firsts.items()
    ]
    sums = stored.sums(900)
    assert (sums.units, sums.y, sums.yy) == (len(values), sum(values), sum(v * v for v in values))

    untimed = [event for now, event in arrivals if len(event) == 3 and now == event[1]]
    late = [
        sum(value for buyer, at, value in untimed if buyer == user and at - first > 100)
        for user, first in firsts.items()
    ]
    buyers = {user for user, at, _ in sales if user in firsts and -5 <= at - firsts[user] <= 100}
    assert stored.gather(900).feeds["sales"] == OutcomeFeed(
        T + 900,
        late={1: sum(late)},
        late_squares={1: sum(value * value for value in late)},
        reporting={1: len(buyers)},
    )


def test_what_the_canary_did_to_a_unit_is_not_its_covariate_in_the_holdback(store):
    stages = [{"canary": {"percent": 50}}, {"holdback": {"percent": 5, "duration": "1d"}}]
    stored = StoredRun(store, primary=outcome_metric("sum", covariate="sale"), stages=stages)
    stored.post(posted("ann", -900, 3), posted("ann", 500, 40))
    stored.expose(["ann"], at=1000, cohort="stage-1")
    stored.post(posted("ann", 1001, 7))
    sums = stored.sums(1100, cohort="stage-1")
    assert (sums.y, sums.x) == (7, 3)


def test_an_outcome_that_could_count_for_nobody_is_refused(store):
    stored = StoredRun(store, primary=outcome_metric())
    with pytest.raises(ValueError, match="Outcome 1: unit is needed"):
        stored.post(posted(None, 1, request="r1"))
    assert stored.post(posted(None, 1, event="label", request="r1")).stored == 1


@pytest.mark.parametrize(
    ("field", "allowed", "refused"),
    [("event", "e" * 256, "e" * 257), ("value", 1e15, 2e15), ("time", T + 300, T + 301)],
    ids=["event", "value", "time"],
)
def test_the_api_and_the_store_keep_the_same_limits(store, field, allowed, refused):
    def body(given):
        return json.dumps({"unit": "ann", "event": "sale", field: given}).encode()

    [outcome] = parse_outcomes(body(allowed), T)
    assert store.outcomes.add(KEY, SECRET, None, [outcome], T).stored == 1
    with pytest.raises(UserError, match=f"Outcome 1: {field}"):
        parse_outcomes(body(refused), T)
    setattr(outcome, field, refused)
    with pytest.raises(ValueError, match=f"Outcome 1: {field}"):
        store.outcomes.add(KEY, SECRET, None, [outcome], T)
