"""A response is a success only when it is recognised as one."""

import json
import random
import tracemalloc

import pytest
from msgspec.structs import replace

from rampgate.evidence.batch import RawResponse, bin_of
from rampgate.responses.usual import UsualAnswersByPath
from rampgate.scoring.scorer import Scorer
from tests.support.exchanges import chat, delta, plan_of, scene_of, score, streamed, value, whole

ERRORS = {"errors": {}}
SCORE = whole({"score": 1})
TOKEN, DONE = {"response": "a", "done": False}, {"response": "", "done": True}


def lines(*events, content_type="application/x-ndjson", **fields):
    """A line arrives every 10 ms."""
    sent = [e if isinstance(e, bytes) else json.dumps(e).encode() + b"\n" for e in events]
    arrivals = [(len(b"".join(sent[: n + 1])), 10.0 * (n + 1)) for n in range(len(sent))]
    return RawResponse(200, content_type, "", b"".join(sent), 100.0, arrivals, **fields)


def text(body, content_type="text/html"):
    return replace(whole(body), content_type=content_type)


def message(stop):
    return whole({"content": [{"type": "text", "text": "Hi"}], "stop_reason": stop})


def job(status, reason=None, text="Hi"):
    output = [{"type": "message", "content": [{"type": "output_text", "text": text}]}]
    details = reason and {"reason": reason}
    return whole(
        {"object": "response", "status": status, "incomplete_details": details, "output": output}
    )


class Canary:
    def __init__(self, protocol="json", usual=None):
        self.scorer = Scorer(plan_of(ERRORS, protocol=protocol), usual)

    def error(self, raw, arm=1, **fields):
        exchange = scene_of(raw, **fields)
        exchange.responses[0].arm = arm
        scores = self.scorer.score(exchange)
        return "unreadable" if scores.unreadable else scores.values[arm][0]

    def after(self, *stables, **fields):
        for raw in stables * 30:
            self.error(raw, arm=0, **fields)
        return self


@pytest.mark.parametrize("protocol", ["json", "kserve"])
@pytest.mark.parametrize(
    "raw",
    [
        whole({"error": "out of memory"}),
        whole({"error": {"code": 500}, "id": 7}),
        whole({"error": True, "score": 0}),
        whole({"error": 500}),
        whole([{"error": {"message": "quota"}}]),
        whole({"status": "error", "message": "no model"}),
        whole({"errorMessage": "Task timed out"}),
        whole(b'{"score": 0.'),
        chat("Hi", "abort"),
        streamed({"text_output": "a"}, {"error": "out of memory"}),
        streamed({"error": "lost"}, {"text_output": "a"}),
        text(b"data: a\n\nevent: error\ndata: lost\n\n", "text/event-stream"),
        lines(TOKEN, {"error": "runner stopped"}),
        lines(TOKEN, {"error": "runner stopped"}, content_type="application/json"),
        lines(TOKEN, TOKEN),
        lines(TOKEN),
        lines({"token": "a"}, b'{"tok'),
    ],
)
def test_a_failure_inside_a_200_is_one_even_if_stable_gives_it_too(protocol, raw):
    assert Canary(protocol).error(raw) == Canary(protocol).after(raw).error(raw) == 1


@pytest.mark.parametrize("error", [None, False, 0, "", [], {}, "none", {"code": 0, "message": ""}])
def test_a_blank_error_field_is_harmless(error):
    answer = {"score": 1, "error": error}
    assert Canary().error(whole(answer)) == Canary().error(lines(answer, answer)) == 0


@pytest.mark.parametrize(
    ("protocol", "usual", "odd"),
    [
        ("json", SCORE, whole({"price": 9, "error": 0.3})),
        ("json", SCORE, whole({"price": 9, "error": {"low": 8, "high": 10}})),
        ("json", SCORE, whole({"status": "failed"})),
        ("json", SCORE, whole({"success": False})),
        ("json", SCORE, whole({"data": None, "errors": [{"message": "no"}]})),
        ("json", SCORE, whole([{"score": 1}, {"error": "no"}])),
        ("json", SCORE, whole(b"")),
        ("json", SCORE, whole(None)),
        ("json", SCORE, text(b"<html>Log in</html>")),
        ("json", text(b"cat", "text/plain"), text(b"<html>Log in</html>")),
        ("kserve", SCORE, text(b'{"outputs": []}\x00\x01', "application/octet-stream")),
        ("kserve", streamed({"text_output": "a"}), streamed()),
        ("kserve", SCORE, whole(b'{"predictions": [NaN, null]}')),
        ("kserve", SCORE, whole({"predictions": [{"error": "no model"}]})),
        ("openai", chat("Hi"), chat("Hi", "normal")),
        ("anthropic", message("end_turn"), message("finished")),
    ],
)
def test_an_anomaly_is_a_failure_unless_stable_gives_it_too(protocol, usual, odd):
    assert Canary(protocol).after(usual).error(odd) == 1
    equal = Canary(protocol)
    assert equal.error(odd) == "unreadable"
    assert equal.error(odd, 0) != 1
    assert [equal.error(odd, arm) for arm in (0, 1)] == [0, 0]


def test_stables_occasional_anomaly_excuses_no_candidate_that_always_shows_it():
    page = text(b"<html>")
    canary = Canary().after(page, *[SCORE] * 9)
    assert [canary.error(page) for _ in range(30)][-10:] == [1] * 10


def test_an_equal_model_on_a_server_with_endings_of_its_own_is_not_charged():
    chance, canary = random.Random(1), Canary("openai")
    endings = chance.choices(["normal", "called"], [7, 3], k=3000)
    found = [canary.error(chat("Hi", ending), chance.randrange(2)) for ending in endings]
    assert 1 not in found
    assert found.count("unreadable") < 10


def test_each_path_has_its_own_usual_answers_and_a_bake_inherits_them():
    usual, audio = UsualAnswersByPath(), text(b"RIFF", "audio/wav")
    Canary(usual=usual).after(audio, path="/users/1/speak").after(SCORE, path="/predict")
    paths = ("/users/2/speak?loud", "/predict")
    assert [Canary(usual=usual).error(audio, path=path) for path in paths] == [0, 1]


def test_what_is_learnt_takes_bounded_memory():
    canary = Canary("openai")

    def flood(numbers):
        for n in numbers:
            name = str(n).translate(str.maketrans("0123456789", "ghjklmnpqs"))
            canary.error(chat("Hi", name), arm=0, path=f"/{name}/completions")
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    before, after = flood(range(500)), flood(range(500, 2500))
    tracemalloc.stop()
    assert after - before < 50_000


@pytest.mark.parametrize("end", ["[DONE]", {"type": "end"}, {"token": "", "eos": True}])
def test_stables_streams_show_what_an_end_is(end):
    token = {"type": "token", "token": "a", "eos": False}
    canary = Canary().after(streamed(token, token, end))
    assert canary.error(streamed(token, token)) == 1
    assert canary.error(streamed(token, end, {"ping": 1})) == 0
    assert canary.error(streamed(token, end, abandoned=True)) == 0
    assert canary.error(streamed(token, abandoned=True)) is None


def test_a_stream_with_no_end_of_its_own_passes_unless_its_client_left():
    events = [{"task": "a", "done": False}] * 3
    canary = Canary("kserve").after(streamed(*events))
    assert canary.error(streamed(events[0])) == 0
    assert canary.error(streamed(*events, abandoned=True)) is None


def test_json_lines_are_a_stream_for_every_metric():
    refusing = lines(
        TOKEN | {"response": "I can"}, TOKEN | {"response": "not help."}, DONE | {"n": 2}
    )
    count = {"response": {"jsonPath": "$[-1].n"}, "better": "lower"}
    sources = [ERRORS, count, {"check": {"refusal": {}}}]
    assert [value(source, refusing, protocol="json") for source in sources] == [0, 2, 1]
    assert value({"check": {"empty": {}}}, lines(DONE), protocol="json") == 1
    timed = score({"latency": {"of": "firstToken"}}, refusing, protocol="json")
    assert timed.bins == [(0, 1, bin_of(10))]
    assert value(ERRORS, lines(delta(content="Hi"), delta("stop"))) == 0


@pytest.mark.parametrize(
    ("protocol", "raw", "expected"),
    [
        ("openai", chat("Hi", "abort"), 1),
        ("openai", chat("Hi", "insufficient_system_resource"), 1),
        ("openai", streamed(delta(content="Hi"), delta("abort"), delta("stop"), "[DONE]"), 1),
        ("openai", streamed(delta("null", content="Hi")), 1),
        ("openai", job("cancelled"), 1),
        ("openai", job("incomplete"), 1),
        ("openai", job("incomplete", "max_messages"), 1),
        ("openai", whole({"data": []}), 1),
        ("anthropic", message("schema_enforcement_failed"), 1),
        ("anthropic", message("server_timeout"), 1),
        ("openai", chat("Hi", None), 0),
        ("openai", chat("Hi", ""), 0),
        ("openai", chat("Hi", "STOP"), 0),
        ("openai", job("completed"), 0),
        ("openai", job("incomplete", "max_output_tokens"), 0),
        ("openai", job("incomplete", "content_filter"), 0),
        ("anthropic", message("pause_turn"), 0),
    ],
)
def test_a_known_ending_does_not_depend_on_stable(protocol, raw, expected):
    assert Canary(protocol).error(raw) == Canary(protocol).after(raw).error(raw) == expected


@pytest.mark.parametrize("protocol", ["openai", "json"])
@pytest.mark.parametrize("status", ["queued", "in_progress"])
def test_a_job_that_has_not_ended_gives_no_metric_a_value(protocol, status):
    plan = plan_of({"latency": {}}, {"check": {"empty": {}}}, protocol=protocol)
    scores = Scorer(plan).score(scene_of(job(status), thresholds={0: 50}))
    assert (scores.values, scores.bins) == ({1: [None] * 3}, [])
    assert (scores.pending, scores.unreadable) == ([1], [(2, 1)])
