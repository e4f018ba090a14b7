"""Equal predictions agree whatever comes with them, and a dead model passes no metric."""

import random
import uuid
from collections import Counter
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest

from rampgate.evidence.cohort_sums import MetricSums
from rampgate.facts.blockers import MarginTooWide
from rampgate.scoring.scorer import Scorer
from rampgate.spec.state import Limit
from rampgate.stats.estimate import Estimate, compare
from rampgate.stats.sums import Sums
from tests.support.exchanges import chat, completion, plan_of, scene_of, streamed, value, whole

DISAGREEMENT, DRIFT = {"disagreement": {}}, {"drift": {}}
NOW = 1_800_000_000
NAN = float("nan")
CHANCE = random.Random(1)


def fresh():
    return str(uuid.UUID(int=CHANCE.getrandbits(128)))


def moment():
    return datetime.fromtimestamp(NOW + CHANCE.random(), UTC).isoformat()


def triton(said):
    cut, model = CHANCE.randrange(3), {"model_name": fresh(), "model_version": "1"}
    return streamed(*(model | {"text_output": part} for part in (said[:cut], said[cut:])))


def ollama(said):
    fields = {"model": fresh(), "created_at": moment(), "total_duration": CHANCE.random()}
    return whole(fields | {"response": said, "done": True})


def scored(source, pairs, protocol="json"):
    scorer = Scorer(plan_of(source, protocol=protocol))
    return [scorer.score(scene_of(*pair, time=NOW)) for pair in pairs]


def differing(pairs, protocol="json"):
    return [scores.values[1][0] for scores in scored(DISAGREEMENT, pairs, protocol)]


@pytest.mark.parametrize(
    ("protocol", "answer"),
    [
        ("json", lambda said: whole({"id": fresh(), "created": CHANCE.random(), "label": said})),
        ("json", lambda said: whole({"meta": {"requestId": fresh(), "time": moment()}, "a": said})),
        ("json", lambda said: whole({"latency_ms": CHANCE.random(), "label": said})),
        ("json", lambda said: streamed({"id": fresh(), "timestamp": moment(), "token": said})),
        ("json", ollama),
        ("kserve", triton),
        ("kserve", lambda said: whole({"predictions": [{"id": fresh(), "label": said}]})),
        ("kserve", lambda said: whole(completion(said) | {"id": f"chatcmpl-{fresh()}"})),
    ],
)
def test_ids_and_times_do_not_count_and_the_prediction_does(protocol, answer):
    pairs = [(answer("cat"), answer(other)) for other in ["cat"] * 50 + ["dog"]]
    assert differing(pairs, protocol) == [0] * 50 + [1]


@pytest.mark.parametrize(
    "answer",
    [
        lambda n: {"id": fresh()},
        lambda n: {"id": fresh(), "created": NOW},
        lambda n: {"id": n, "score": 1},
        lambda n: {"id": f"sku-{n}", "score": 1},
        lambda n: {"items": [{"id": fresh()}]},
        lambda n: {"item_id": fresh(), "score": 1},
        lambda n: {"arrival_time": NOW + 900 + n, "score": 1},
        lambda n: {"forecast": [{"timestamp": NOW + 3600 * n, "value": 1}]},
        lambda n: {"model": f"Golf {n}", "make": "VW"},
    ],
)
def test_a_prediction_that_is_an_id_or_a_time_is_compared(answer):
    assert differing([(whole(answer(1)), whole(answer(2)))]) == [1]


def test_an_id_that_comes_again_is_an_items():
    items = [whole({"id": fresh(), "score": 1}) for _ in range(101)]
    assert sum(differing([(item, items[0]) for item in items[1:]])) == 99


@pytest.mark.parametrize("source", [DISAGREEMENT, DRIFT])
@pytest.mark.parametrize("blank", [[], [None], [NAN], {"p": None}, ""])
def test_matching_a_stable_that_has_only_given_blanks_proves_nothing(source, blank):
    dead, alive = whole({"predictions": blank}), whole({"predictions": [1]})
    found = scored(source, [(dead, dead), (alive, alive), (dead, dead)], "kserve")
    assert [bool(scores.unreadable) for scores in found] == [True, False, False]


def test_drift_sees_an_empty_prediction():
    pair = whole([1]), whole([])
    assert scored(DRIFT, [pair])[0].bins == [(0, 0, "1"), (0, 1, "sha256:4f53cd")]
    assert value({"drift": {"of": "numbers"}}, *pair, protocol="json") == "unreadable"


@pytest.mark.parametrize("source", [DISAGREEMENT, DRIFT])
@pytest.mark.parametrize(("stable", "candidate"), [(1, 0), (1, 1), (0, 0)])
def test_a_constant_is_held_where_stables_other_answers_are_within_the_margin(
    source, stable, candidate
):
    rare = [int(n % 50 == 0) for n in range(1000)]
    found = scored(source, [(whole(stable * flag), whole(candidate * flag)) for flag in rare])
    bins = [entry for scores in found for entry in scores.bins]
    histograms = {arm: Counter(name for _, of, name in bins if of == arm) for arm in (0, 1)}
    distance = 0.02 * (stable != candidate)
    result = SimpleNamespace(
        sums=MetricSums(histograms=histograms),
        estimate=Estimate(0.0, distance, distance, 0.0, 1000, 1000),
        limit=Limit(amount=0.1),
        enough_units=True,
    )
    blocker = Scorer(plan_of(source, protocol="json")).kinds[0].could_not_fail(result)
    assert isinstance(blocker, MarginTooWide) == (stable != candidate)


@pytest.mark.parametrize(
    "check", [{"refusal": {}}, {"truncated": {}}, {"matches": {"pattern": "x"}}, {"callsTool": {}}]
)
def test_an_empty_answer_passes_no_check(check):
    assert value({"check": check}, chat("")) == "unreadable"


@pytest.mark.parametrize("blank", [None, "", [], [None, None], [[NAN], [NAN]], {"p": None}])
def test_a_blank_prediction_is_empty(blank):
    empty = {"check": {"empty": {}}}
    assert value(empty, whole({"predictions": blank}), protocol="kserve") == 1
    assert value(empty, whole({"id": fresh(), "created": 1, "p": blank}), protocol="json") == 1


@pytest.mark.parametrize(
    ("stable", "candidate", "held"),
    [
        ([0.613, 0.8], [0.99], True),
        ([0.613, 0.8], [0.6, 0.9], False),
        ([0.613], [0.613], False),
        ([0, 1], [1], False),
    ],
)
def test_a_score_that_never_varies_is_held_however_good_it_is(stable, candidate, held):
    def sums(values):
        values = values * (200 // len(values))
        total, squares = sum(values), sum(each**2 for each in values)
        return Sums(200, 200, total, 200, squares, total, high=1.0)

    arms = {0: sums(stable), 1: sums(candidate)}
    result = SimpleNamespace(
        arm=1,
        sums=MetricSums(arms),
        control=arms[0],
        estimate=compare(*arms.values()),
        limit=Limit(amount=0.1),
        enough_units=True,
    )
    source = {"response": {"jsonPath": "$.p"}, "better": "higher"}
    blocker = Scorer(plan_of(source, protocol="json")).kinds[0].could_not_fail(result)
    assert isinstance(blocker, MarginTooWide) == held
