import math
import random

import pytest

from rampgate.attribution.outcomes import OutcomeCounts
from rampgate.evidence import batch
from rampgate.evidence.look_context import OutcomeFeed
from rampgate.store import evidence, settling
from tests.support.store import KEY, OTHER, SECRET, StoredRun, T, key_of, outcome_metric, posted


def test_a_unit_counts_only_once_its_window_has_closed(store):
    scene = StoredRun(store, primary=outcome_metric())
    scene.expose(["ann", "bob"])
    scene.report(posted("ann", 10))
    assert scene.totals(99) == (0, 0, 0)
    assert scene.gather(99).feeds == {"sales": OutcomeFeed(T + 10, open=2)}
    assert scene.totals(100) == (2, 2, 1)
    assert scene.gather(100).feeds == {"sales": OutcomeFeed(T + 10)}


def test_a_dead_feed_is_not_zero(store):
    scene = StoredRun(store, primary=outcome_metric())
    scene.expose(["ann"])
    scene.report(posted("ann", 1))
    scene.expose(["bob", "cy"], at=50)
    scene.report(posted("bob", 60, event="other"), posted("old", -999), now=60)
    assert scene.gather(500).feeds["sales"].unheard == 2
    assert scene.totals(500) == (1, 1, 1)
    scene.report(posted("stranger", 501, value=0))
    assert scene.totals(501) == (3, 3, 1)


@pytest.mark.parametrize(
    ("aggregate", "expected"), [("any", (3, 3, 1)), ("sum", (3, 3, 9)), ("mean", (2, 2, 3))]
)
def test_events_in_the_window_become_one_value(store, aggregate, expected):
    scene = StoredRun(store, primary=outcome_metric(aggregate))
    scene.report(posted("ann", -6, 100), posted("ann", -5, "2"))
    scene.expose(["ann", "bob", "cy"])
    scene.report(posted("ann", 1, True), posted("bob", 1, 0), posted("ann", 100, 6))
    scene.report(posted("ann", 101, 100), posted("cy", 101, 100))
    assert scene.totals(200) == expected


def test_a_late_report_revises_its_unit(store):
    scene = StoredRun(store, primary=outcome_metric("sum"))
    scene.expose(["ann", "bob"])
    scene.report(posted("ann", 1, 2))
    assert scene.totals(200) == (2, 2, 2)
    store.outcomes.add(KEY, SECRET, None, [posted("ann", 2, 3), posted("bob", 300)], T + 300)
    assert scene.totals(300) == (2, 2, 5)
    assert scene.sums(301).yy == 25


def test_an_exposure_that_arrives_late_is_settled_from_its_own_time(store):
    scene = StoredRun(store, primary=outcome_metric())
    scene.expose(["ann"], at=50)
    scene.report(posted("ann", 20), posted("bob", 20), posted("cy", 60))
    assert scene.totals(200) == (1, 1, 0)
    scene.expose(["ann", "bob"], at=10, now=201)
    assert scene.totals(201) == (2, 2, 2)
    assert scene.gather(201).feeds == {"sales": OutcomeFeed(T + 60)}


def test_a_repeated_id_counts_once(store):
    scene = StoredRun(store, primary=outcome_metric("sum"))
    scene.expose(["ann"])
    first, nameless = posted("ann", 1, id="order-1"), posted("ann", 1)
    assert scene.report(first, first, nameless, nameless) == OutcomeCounts(stored=3, duplicate=1)
    assert scene.report(posted("bob", 2, id="order-1")) == OutcomeCounts(stored=0, duplicate=1)
    assert store.outcomes.add(OTHER, SECRET, None, [first], T + 1) == OutcomeCounts(1, 0)
    assert scene.totals(200) == (1, 1, 3)


def test_burn_in_drops_early_events_but_not_their_units(store):
    scene = StoredRun(store, primary=outcome_metric(burnIn="30s"))
    scene.expose(["ann", "bob"])
    scene.report(posted("ann", 29), posted("bob", 30))
    assert scene.totals(100) == (2, 2, 1)


def test_the_covariate_is_what_came_before_enrolment(store):
    history = [posted("ann", -900, 3, "visit"), posted("ann", -800, 4, "visit")]
    store.outcomes.add(KEY, SECRET, None, history, T - 800)
    scene = StoredRun(store, primary=outcome_metric(covariate="visit"))
    scene.expose(["ann"])
    scene.report(posted("ann", 1, 50, "visit"), posted("ann", 1))
    assert scene.sums(100).x == 7
    scene.report(posted("ann", -700, 2, "visit"), now=101)
    assert scene.sums(101).x == 9


def test_a_per_request_primary_gets_its_covariate_too(store):
    source = {"response": {"jsonPath": "$.a"}, "better": "higher", "effect": 1}
    scene = StoredRun(store, primary={"name": "score", "covariate": "visit"} | source)
    scene.report(posted("ann", -9, 3, "visit"), posted("ann", 1, 50, "visit"))
    for at in (0, 5):
        increment = batch.Increment(key_of("ann"), 1, T + at, [1, 2, 1, 0])
        scene.ship(5, cohorts=[batch.CohortBatch("canary", [increment])])
    assert (scene.sums(5).n, scene.sums(5).x) == (2, 3)


def test_where_requests_are_units_a_report_may_name_only_its_request(store):
    scene = StoredRun(store, primary=outcome_metric(), unit={"request": {}})
    scene.expose(["r1", "r2", "r3"])
    scene.report(posted(None, 1, request="r1"), posted("ann", 1, request="r2"))
    assert scene.totals(100) == (3, 3, 2)


def test_the_baseline_has_outcomes_and_a_shadow_has_none(store):
    scene = StoredRun(store, primary=outcome_metric())
    scene.expose(["ann"], arm=0, cohort="baseline")
    scene.expose(["ann"], arm=0, cohort="stage-0")
    scene.report(posted("ann", 1))
    assert scene.totals(100, arm=0, cohort="baseline") == (1, 1, 1)
    assert scene.totals(100, arm=0, cohort="stage-0") == (0, 0, 0)


def test_another_rollouts_reports_do_not_count(store):
    scene = StoredRun(store, primary=outcome_metric())
    scene.expose(["ann"])
    store.outcomes.add(OTHER, SECRET, scene.run, [posted("ann", 1)], T + 1)
    assert scene.gather(100).feeds == {"sales": OutcomeFeed(None, unheard=1)}
    scene.report(posted("bob", 101))
    assert scene.totals(101) == (1, 1, 0)


def test_one_bad_report_refuses_the_call_and_says_which(store):
    scene = StoredRun(store, primary=outcome_metric())
    for bad in (
        posted("ann", 1, math.nan),
        posted("ann", math.inf),
        posted("ann", 1, "plenty"),
        posted("ann", 1, 10**400),
        posted("ann", 1, event="a\0"),
        posted("ann", 1, "x" * 5000, "label"),
    ):
        with pytest.raises(ValueError, match="Outcome 2: "):
            scene.report(posted("bob", 1, id="good"), bad, now=1)
    assert scene.report(posted("bob", 1, id="good")) == OutcomeCounts(1, 0)


def test_a_backlog_is_an_even_prefix_and_is_declared(store, monkeypatch):
    scene = StoredRun(store, primary=outcome_metric())
    for at in range(20):
        scene.ship(at, cohorts=[scene.tally([(at, arm)], at, arm) for arm in (0, 1)])
    scene.report(posted("ann", 30))
    monkeypatch.setattr(settling, "STEP", 5)
    monkeypatch.setattr(evidence, "STEPS_A_LOOK", 2)
    first = scene.gather(200)
    assert [first.cohorts["canary"].metrics[0].arm(arm).units for arm in (0, 1)] == [6, 6]
    assert first.coverage.backlog
    *_, last = (scene.gather(200) for _ in range(3))
    assert not last.coverage.backlog
    assert last.cohorts["canary"].metrics[0].arm(1).units == 20


@pytest.mark.parametrize("seed", range(3))
def test_any_order_of_arrival_ends_in_the_same_sums(store, monkeypatch, seed):
    monkeypatch.setattr(settling, "STEP", 4)
    chance, scene = random.Random(seed), StoredRun(store, primary=outcome_metric("sum"))
    visits = [(chance.randrange(30), chance.randrange(300)) for _ in range(60)]
    sales = [(chance.randrange(35), chance.randrange(400), chance.randrange(9)) for _ in range(90)]
    arrivals = [(event[1] + chance.choice([0, 2, 250]), event) for event in visits + sales]
    for now, (user, at, *value) in sorted(arrivals):
        if value:
            scene.report(posted(user, at, *value), now=now)
        else:
            scene.expose([user], at, now)
        if chance.random() < 0.3:
            scene.gather(now)
    scene.report(posted("stranger", 900))
    firsts = dict(sorted(visits, reverse=True))
    values = [
        sum(value for buyer, at, value in sales if buyer == user and -5 <= at - first <= 100)
        for user, first in firsts.items()
    ]
    sums = scene.sums(900)
    assert (sums.units, sums.y, sums.yy) == (len(values), sum(values), sum(v * v for v in values))
    assert scene.gather(900).feeds == {"sales": OutcomeFeed(T + 900)}


def test_what_the_canary_did_to_a_unit_is_not_its_covariate_in_the_holdback(store):
    stages = [{"canary": {"percent": 50}}, {"holdback": {"percent": 5, "duration": "1d"}}]
    scene = StoredRun(store, primary=outcome_metric("sum", covariate="sale"), stages=stages)
    scene.report(posted("ann", -900, 3), posted("ann", 500, 40))
    scene.expose(["ann"], at=1000, cohort="stage-1")
    scene.report(posted("ann", 1001, 7))
    sums = scene.sums(1100, cohort="stage-1")
    assert (sums.y, sums.x) == (7, 3)


def test_an_outcome_that_could_count_for_nobody_is_refused(store):
    scene = StoredRun(store, primary=outcome_metric())
    with pytest.raises(ValueError, match="Outcome 1: unit is needed"):
        scene.report(posted(None, 1, request="r1"))
    assert scene.report(posted(None, 1, event="label", request="r1")).stored == 1
