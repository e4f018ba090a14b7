import gzip
import json

import pytest
from msgspec import msgpack

from rampgate.metrics.label import kept_label, score_label
from rampgate.responses.redaction import WITHHELD
from rampgate.scoring.scorer import Scorer
from tests.support.exchanges import chat, chat_stream, delta, plan_of, scene_of, streamed, whole

EMAIL = "someone@example.com"
ASKED = {"email": EMAIL, "messages": [{"role": "user", "content": "Where is my order?"}]}


def sample_of(*exchanges, redact=(), sources=(), policy=None, **fields):
    plan = plan_of(*sources, capture={"redact": list(redact)}, **policy or {})
    return Scorer(plan).score(scene_of(*exchanges, **fields)).sample


def holds(sample, text):
    return text.lower().encode() in msgpack.encode(sample).lower()


def test_a_sample_shows_both_answers_and_their_faults():
    pair = chat("Tomorrow.", tools={"find": {"id": 4}}), chat_stream("I cannot ", "help.")
    sample = sample_of(*pair, sources=[{"check": {"refusal": {}}}])
    assert sample.interest == "disagreement"
    assert [(r.backend, r.text, r.faults) for r in sample.replies] == [
        ("v1", "Tomorrow.", []),
        ("v2", "I cannot help.", ["m0"]),
    ]
    assert sample.replies[0].tool_calls == [{"name": "find", "arguments": '{"id":4}'}]


@pytest.mark.parametrize(
    "exchange",
    [
        chat(f"Sent to {EMAIL.upper()}."),
        chat_stream("Sent to some", "one@exam", "ple.com."),
        chat(tools={"send": {"to": EMAIL}}),
        whole({"error": {"message": f"Unknown address {EMAIL}"}}, 400),
        whole(f"Unknown address {EMAIL}".encode(), 500),
        streamed(delta(content=EMAIL), failure="broke off"),
    ],
)
def test_a_redacted_value_is_gone_wherever_the_answer_repeats_it(exchange):
    assert holds(sample_of(exchange, body=ASKED | {"email": ""}), EMAIL)
    sample = sample_of(exchange, body=ASKED, redact=["$.email"])
    assert not holds(sample, EMAIL)
    assert holds(sample, "Where is my order?")


@pytest.mark.parametrize(
    ("path", "exchange"),
    [
        ("$.choices[*].message.content", chat_stream("PIN ", "4711")),
        ("$..content", chat_stream("PIN ", "4711")),
        ("$.choices[*].delta.content", chat_stream("PIN ", "4711")),
        ("$.choices", chat("PIN 4711")),
        ("$.pin", chat_stream('{"pin": 4', "711}")),
        ("$..pin", chat(tools={"unlock": {"card": {"pin": 4711}}})),
        ("$..pin", chat('{"pin": 4711, "note": "cut sh', "length")),
        ("$..pin", chat('Here:\n```json\n{"pin": 4711}\n```')),
        ("$", chat("4711")),
    ],
)
def test_a_redacted_field_of_the_answer_is_gone_from_its_text(path, exchange):
    assert holds(sample_of(exchange), "4711")
    assert not holds(sample_of(exchange, redact=[path]), "4711")


def test_a_short_value_is_blanked_only_as_a_word():
    sample = sample_of(chat("Ann cannot."), body={"name": "Ann"}, redact=["$.name"])
    assert sample.replies[0].text == "[redacted] cannot."


def test_a_body_that_cannot_be_redacted_is_withheld():
    body = b'{"email": "someone@example.com", '
    assert not holds(sample_of(chat(f"Hi {EMAIL}"), body=body, redact=["$.email"]), EMAIL)


def test_ids_and_credentials_are_never_kept():
    body = {"user": "person-1", "tools": [{"api_key": "k-123"}], "note": "From customer-42."}
    sample = sample_of(
        chat("Hello customer-42"),
        body=gzip.compress(json.dumps(body | {"who": {"id": 5150}}).encode()),
        body_encoding="gzip",
        unit_text=b"customer-42",
        path="/users/customer-42/chat/completions?key=k-456",
        policy={"unit": {"jsonPath": "$.who.id"}},
    )
    assert not any(holds(sample, s) for s in ("person-1", "k-123", "k-456", "customer-42", "5150"))
    assert holds(sample, "From [redacted].")


def test_an_image_is_cut_and_the_request_stays_json():
    sample = sample_of(chat("A cat."), body={"image": "x" * 1_000_000, "question": "What is it?"})
    assert len(sample.body) < 65_536
    assert json.loads(sample.body)["question"] == "What is it?"


def test_a_flood_of_ordinary_exchanges_leaves_room_for_a_failure():
    scorer = Scorer(plan_of())
    offered = [scorer.score(scene_of(chat("Hi"), time=1000 + n / 100)).sample for n in range(1000)]
    assert 20 <= sum(map(bool, offered)) <= 30
    assert scorer.score(scene_of(whole({}, 500), time=1010)).sample.interest == "failure"


def test_capture_can_be_turned_off():
    scorer = Scorer(plan_of(capture={"samples": 0}))
    assert scorer.score(scene_of(whole({}, 500))).sample is None
    assert not scorer.wants_sample(1000, failed=True)


def test_a_judge_draws_its_share_whatever_the_answer():
    scorer = Scorer(plan_of({"judge": {"question": "Good?", "sample": 20}}, capture={"samples": 0}))
    good, bad = (
        [n for n in range(1000) if scorer.score(scene_of(chat(text), request=f"r{n}")).sample]
        for text in ("Gladly.", "No.")
    )
    assert good == bad
    assert 160 < len(good) < 240


def test_a_unit_id_is_blanked_in_a_key_a_form_and_part_of_a_path():
    unit = {"unit_text": EMAIL.encode()}
    keyed = sample_of(whole({"scores": {EMAIL: 0.3}}), policy={"protocol": "json"}, **unit)
    form = sample_of(chat("Hi"), body=b"q=1&who=someone%40example.com", **unit)
    paths = (f"/v1/{EMAIL}:predict", "/v1/users/someone%40example.com/chat")
    for sample in (keyed, form, *(sample_of(chat("Hi"), path=path, **unit) for path in paths)):
        assert not holds(sample, "someone")
    assert "0.3" in keyed.replies[0].text


def test_a_credential_is_gone_from_the_path_both_answers_and_a_calls_name():
    key = "zq8/vn3kt6"
    pair = chat_stream("Harmless zq", "8/vn3", "kt6"), chat(tools={f"harmless_{key}": {"a": key}})
    fields = {"headers": f"\r\nX-Api-Key: {key}".encode(), "path": f"/v1/{key}/token/t0ken12/chat"}
    sample = sample_of(*pair, **fields)
    assert (sample.path, sample.replies[0].text) == ("/v1/-/token/-/chat", "Harmless [redacted]")
    assert sample.replies[1].tool_calls == [
        {"name": "harmless_[redacted]", "arguments": '{"a":"[redacted]"}'}
    ]


def test_metrics_read_what_was_really_said():
    source = {"check": {"matches": {"pattern": "4111 1111"}}}
    sample = sample_of(chat("Card 4111 1111 1111 1111"), sources=[source])
    assert (sample.replies[0].text, sample.replies[0].faults) == ("Card [redacted]", ["m0"])


def test_text_that_no_pattern_can_read_is_withheld():
    sample = sample_of(whole("password=swordfish".encode("utf-16"), 500))
    assert sample.replies[0].text == WITHHELD


@pytest.mark.parametrize("said", [EMAIL, {"to": [EMAIL]}, 4111111111111111])
def test_a_prediction_is_kept_as_a_digest_that_scores_the_same(said):
    plan = plan_of({"label": {"jsonPath": "$.p"}}, {"drift": {"jsonPath": "$.p"}}, protocol="json")
    scores = Scorer(plan).score(scene_of(whole({"p": said}), whole({"p": "other"}), capture=False))
    assert scores.bins and not holds(scores, "someone") and not holds(scores, "4111")
    kept, source = scores.predictions[0].predicted, plan.metrics[0].label
    assert [score_label(source, kept[arm], kept_label(said)) for arm in (0, 1)] == [1, 0]


def test_a_label_that_is_a_secret_is_kept_as_a_digest():
    assert kept_label("4111 1111 1111 1111").startswith("sha256:")
    assert [kept_label(each) for each in ("chargeback", 0.123456789, [1])] == [
        "chargeback",
        0.123456789,
        [1],
    ]


def test_a_score_that_may_be_redacted_keeps_only_its_side_of_the_threshold():
    source = {"label": {"jsonPath": "$.p", "threshold": 0.5}}
    plan = plan_of(source, protocol="json", capture={"redact": ["$.p"]})
    scores = Scorer(plan).score(scene_of(whole({"p": 0.731}), whole({"p": 0.123})))
    kept = scores.predictions[0].predicted
    assert kept == pytest.approx({0: 0.5, 1: 0.5})
    assert [score_label(plan.metrics[0].label, kept[arm], 1) for arm in (0, 1)] == [1, 0]
