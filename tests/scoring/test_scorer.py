import itertools

import pytest
from msgspec.structs import replace

from rampgate.evidence.batch import RawResponse, bin_of
from rampgate.metrics import errors, latency
from rampgate.metrics.exchange import succeeded
from rampgate.metrics.label import score_label
from rampgate.scoring.scorer import Scorer
from rampgate.spec.sources import LabelSource
from tests.support.exchanges import (
    chat,
    chat_stream,
    completion,
    delta,
    plan_of,
    scene_of,
    score,
    streamed,
    value,
    whole,
)

ERRORS, LATENCY = {"errors": {}}, {"latency": {}}
FIRST_TOKEN = {"latency": {"of": "firstToken"}}
USAGE = {"prompt_tokens": 1000, "completion_tokens": 100}


@pytest.mark.parametrize(
    ("exchange", "error", "slow_past_50", "slow_past_500"),
    [
        (chat("Hi"), 0, 1, 0),
        (whole({}, 429), 1, 1, None),
        (RawResponse(milliseconds=100, failure="timed out"), 1, 1, None),
        (replace(chat("Hi"), failure="broke off"), 1, 1, None),
        (whole({"error": "inside a 200"}), 1, 1, None),
        (RawResponse(milliseconds=100, abandoned=True), None, 1, None),
        (streamed(delta(content="Hi"), milliseconds=100, abandoned=True), None, 1, None),
    ],
)
def test_a_request_that_was_cut_short_is_never_a_fast_one(
    exchange, error, slow_past_50, slow_past_500
):
    assert value(ERRORS, exchange) == error
    assert value(LATENCY, exchange, thresholds={0: 50}) == slow_past_50
    assert value(LATENCY, exchange, thresholds={0: 500}) == slow_past_500
    assert bool(score(LATENCY, exchange).bins) == (slow_past_500 == 0)


def test_a_client_that_hangs_up_at_the_last_event_hides_nothing():
    failed = streamed(delta(content="Hi"), {"error": "overloaded"}, abandoned=True)
    assert value(ERRORS, failed) == 1
    assert value({"check": {"refusal": {}}}, chat_stream("I cannot help.", abandoned=True)) == 1


def test_an_answer_of_another_form_is_an_error_on_a_usual_call_and_reported_on_others():
    assert value(ERRORS, whole(b"RIFF")) == 1
    assert value(ERRORS, whole(b"RIFF"), path="/v1/audio/speech") == "unreadable"
    assert value(ERRORS, whole({"error": "no"}), path="/chat") == 1


def test_a_status_that_is_no_error_is_still_no_answer():
    plan = plan_of({"errors": {"statuses": ["5xx"]}}, LATENCY, {"check": {"refusal": {}}})
    scores = Scorer(plan).score(scene_of(whole({}, 429), thresholds={1: 500}))
    assert (scores.values[1], scores.unreadable) == ([0, None, None], [])


def test_the_fast_path_and_the_scorer_agree():
    plan = plan_of(LATENCY, protocol="kserve")
    scorer, statuses = Scorer(plan), plan.failing_statuses
    assert not scorer.reads_bodies
    for facts in itertools.product([0, 200, 404, 503], [False, True], [False, True]):
        status, broken, abandoned = facts
        exchange = whole({"p": 1}, status, failure="broke" if broken else None, abandoned=abandoned)
        assert scorer.score(scene_of(exchange, thresholds={0: 500})).values[1] == [
            latency.slow_value(100, 500, succeeded(*facts, statuses)),
            errors.error_value(*facts, statuses),
        ]


def test_bodies_are_needed_where_they_can_change_a_value():
    assert Scorer(plan_of(LATENCY)).reads_bodies
    assert Scorer(plan_of({"drift": {}}, protocol="json")).reads_bodies


def test_time_to_first_token():
    assert score(FIRST_TOKEN, chat_stream("a", "b", "c")).bins == [(0, 1, bin_of(20))]
    assert score(FIRST_TOKEN, chat("a")).bins == [(0, 1, bin_of(100))]
    broken = streamed(delta(content="a"), {"error": "overloaded"})
    assert value(FIRST_TOKEN, broken, thresholds={0: 500}) is None


def test_tokens_and_cost_come_from_usage():
    answer = chat("Hi", usage=USAGE)
    assert [value({"tokens": {"of": of}}, answer) for of in ("total", "output")] == [1100, 100]
    assert value({"cost": {}}, answer, prices=(2, 10)) == pytest.approx(0.003)
    assert value({"cost": {}}, answer) == "unreadable"
    assert value({"tokens": {}}, chat_stream("No usage was asked for")) == "unreadable"


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ({"p": 0.25}, 0.25),
        ({"p": [[True]]}, 1),
        ({"p": "3"}, 3),
        ({"p": [1, 2]}, "unreadable"),
        ({"p": None}, "unreadable"),
        (b'{"p": NaN}', "unreadable"),
        ({}, "unreadable"),
        (b"<html>", "unreadable"),
    ],
)
def test_a_number_in_the_answer(body, expected):
    source = {"response": {"jsonPath": "$.p"}, "better": "higher"}
    assert value(source, whole(body), protocol="json") == expected


def test_a_path_reaches_into_structured_output():
    source = {"response": {"jsonPath": "$.score"}, "better": "higher"}
    assert value(source, chat_stream('{"sco', 're": 4}')) == 4


@pytest.mark.parametrize(
    ("source", "stable", "candidate", "expected"),
    [
        ({}, {"a": 1, "b": [2]}, {"b": [2.0], "a": 1}, 0),
        ({}, {"a": 1}, {"a": 1, "b": 2}, 1),
        ({}, [1, 2], [2, 1], 1),
        ({"tolerance": 0.1}, {"p": [0.7]}, {"p": [0.8]}, 0),
        ({"tolerance": 0.1}, {"p": [0.7]}, {"p": [0.81]}, 1),
        ({"tolerance": 9}, b"[1]", b"[NaN]", 1),
        ({}, b"[NaN, 1]", b"[NaN, 1]", 0),
        ({"ignore": ["$.id", "$..ms"]}, {"id": 1, "x": [{"ms": 2}, 5]}, {"x": [{}, 5]}, 0),
        ({"jsonPath": "$.p"}, {"p": 1, "q": 1}, {"p": 1, "q": 2}, 0),
        ({"jsonPath": "$.p"}, {"p": 1}, {"q": 1}, 1),
        ({"jsonPath": "$.p"}, {"p": 1}, b"<html>", 1),
        ({"jsonPath": "$.typo"}, {"p": 1}, {"p": 1}, "unreadable"),
        ({}, b"cat", b"cat", 0),
    ],
)
def test_disagreement(source, stable, candidate, expected):
    pair = whole(stable), whole(candidate)
    assert value({"disagreement": source}, *pair, protocol="json") == expected


def test_language_models_disagree_on_what_they_say_not_on_ids():
    source = {"disagreement": {}}
    one, other = (
        completion(tools={"f": {"a": 1, "b": 2}}),
        completion(tools={"f": {"b": 2, "a": 1}}),
    )
    other["choices"][0]["message"]["tool_calls"][0]["id"] = other["id"] = "another"
    assert value(source, whole(one), whole(other)) == 0
    assert value(source, whole(one), chat(tools={"f": {"a": 2, "b": 2}})) == 1
    assert value(source, chat("Hello"), chat_stream("Hel", "lo")) == 0
    pair = chat('{"x": 1, "why": "a"}'), chat('{"why": "b", "x": 1}')
    assert value({"disagreement": {"ignore": ["$.why"]}}, *pair) == 0


def test_a_pair_with_a_failure_is_left_to_the_errors_metric():
    scores = score({"disagreement": {}}, chat("Hi"), whole({}, 500))
    assert scores.values == {0: [None, 0], 1: [None, 1]}


def test_the_noise_floor_is_stables_disagreement_with_itself():
    source, pair = {"disagreement": {"noiseFloor": True}}, (chat("a"), chat("b"))
    values = [score(source, *pair, repeat=again).values for again in (chat("a"), chat("c"), None)]
    assert [(v[0][0], v[1][0]) for v in values] == [(0, 1), (1, 1), (None, None)]


def test_drift_enters_each_prediction_of_both_arms():
    pair = whole({"predictions": [1, "cat"]}), whole({"predictions": [True, [2.0]]})
    bins = score({"drift": {}}, *pair, protocol="kserve").bins
    assert bins == [(0, 0, "1"), (0, 0, "sha256:77af77"), (0, 1, "1"), (0, 1, "2")]
    scores = score({"drift": {"of": "numbers"}}, *pair, protocol="kserve")
    assert (scores.bins, scores.unreadable) == ([], [(0, 0)])


def test_drift_over_endless_classes_is_reported():
    scorer = Scorer(plan_of({"drift": {}}, protocol="json"))
    scores = [scorer.score(scene_of(whole(n), whole(n))) for n in range(1001)]
    assert [bool(s.unreadable) for s in scores[-2:]] == [False, True]


def test_one_label_scores_both_models_or_neither():
    source, good = {"label": {"jsonPath": "$.p"}}, whole({"p": [1], "q": 1})
    scores = score(source, good, whole({"q": 1}), protocol="json")
    assert (scores.predictions[0].predicted, scores.unreadable) == ({0: "1", 1: None}, [(0, 1)])
    assert score(source, good, whole({}, 500), protocol="json").predictions == []


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ({"measure": "accuracy"}, [1, 0, 0, 1, 0, 0]),
        ({"measure": "precision"}, [1, 0, None, None, None, None]),
        ({"measure": "recall"}, [1, None, 0, None, 0, None]),
        ({"measure": "falsePositiveRate"}, [None, 1, None, 0, None, 1]),
        ({"measure": "absoluteError"}, [0, 1, 1, 0, None, None]),
        ({"measure": "recall", "positive": 0}, [None, 0, None, 1, None, 0]),
    ],
)
def test_each_measure_has_its_own_denominator(source, expected):
    pairs = [(1, 1), (1, 0), (0, 1), (0, 0), (None, 1), (None, 0)]
    label = LabelSource.model_validate({"jsonPath": "$"} | source)
    assert [score_label(label, *pair) for pair in pairs] == expected


def test_a_class_is_one_however_it_is_spelt():
    label, ones = LabelSource(json_path="$"), [1, 1.0, "1", " 1.0", True, "true", [1], [["1"]]]
    assert all(score_label(label, *pair) == 1 for pair in itertools.product(ones, ones))
    assert score_label(label, "9007199254740993", "9007199254740992") == 0
    scored = LabelSource(json_path="$", threshold=0.5, positive="fraud")
    assert [score_label(scored, p, "fraud") for p in (0.5, [0.49], "?")] == [1, 0, 0]
