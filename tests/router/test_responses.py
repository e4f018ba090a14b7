"""Responses are read off the event loop, from the official clients' traffic too."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest

from rampgate.router import limits
from rampgate.router.exchange import BodyBuffer, ByteBudget
from rampgate.spec.state import CANDIDATE, CONTROL, UNENROLLED
from tests.support.processes import eventually
from tests.support.router import ERRORS, LATENCY, SHADOW, canary, children
from tests.support.sockets import STREAM, chunk, post, response

SCORE = {"name": "score", "response": {"jsonPath": "$.score"}, "better": "higher", "margin": 0.1}
CHAT = "/v1/chat/completions"


def event(document, name=None):
    return chunk(
        ((f"event: {name}\n" if name else "") + f"data: {json.dumps(document)}\n\n").encode()
    )


def delta(text, finish=None):
    return event({"choices": [{"index": 0, "delta": {"content": text}, "finish_reason": finish}]})


DONE = chunk(b"data: [DONE]\n\n") + chunk(b"")


def chat_model(text):
    usage = {"prompt_tokens": 7, "completion_tokens": 3, "total_tokens": 10}

    def respond(peer, request):
        if not request.json.get("stream"):
            message = {"role": "assistant", "content": text}
            choice = {"index": 0, "message": message, "finish_reason": "stop"}
            return response({"choices": [choice], "usage": usage})
        asked = request.json.get("stream_options", {}).get("include_usage")
        last = event({"choices": [], "usage": usage}) if asked else b""
        return STREAM + delta(text[:3]) + delta(text[3:], "stop") + last + DONE

    return respond


def test_the_openai_client_works_and_never_sees_usage_that_it_did_not_ask_for(router):
    import openai

    router.stable.respond = chat_model("Here you are.")
    router.candidate.respond = chat_model("I'm sorry, but I can't help with that.")
    refusals = {"name": "refusals", "check": {"refusal": {}}, "margin": "2pp"}
    tokens = {"name": "tokens", "tokens": {}, "margin": 5}
    stable, candidate = {"includeUsage": True}, {"includeUsage": True, "systemPrompt": "Be wary."}
    router.route(SHADOW, stable, candidate, protocol="openai", guardrails=[refusals, tokens])
    asked = {"model": "m", "messages": [{"role": "user", "content": "Hello"}]}
    headers = {"x-user-id": "u"}
    with openai.OpenAI(base_url=router.url + "/v1", api_key="k", default_headers=headers) as client:
        create = client.chat.completions.create
        assert create(**asked).choices[0].message.content == "Here you are."
        parts = [part.choices[0].delta.content for part in create(**asked, stream=True)]
        assert "".join(parts) == "Here you are."
        *_, last = create(**asked, stream=True, stream_options={"include_usage": True})
        assert last.usage.total_tokens == 10
    eventually(lambda: router.controller.values(CANDIDATE) == (3, 3))
    evidence = router.evidence()
    assert (evidence.values(CONTROL), evidence.values(CONTROL, 1)) == ((3, 0), (3, 30))
    assert router.candidate.requests[0].json["messages"][0]["content"] == "Be wary."
    assert evidence.all("samples")[0].interest == "disagreement"


def test_the_anthropic_client_sees_an_error_event_and_it_counts(router):
    import anthropic

    usage = {"input_tokens": 1, "output_tokens": 0}
    events = [
        {"type": "message_start", "message": {"role": "assistant", "content": [], "usage": usage}},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": "Hi"}},
        {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}},
    ]
    router.candidate.always(STREAM + b"".join(event(e, e["type"]) for e in events) + chunk(b""))
    router.route(protocol="anthropic")
    headers, texts = {"x-user-id": router.unit(CANDIDATE)}, []
    asked = {"model": "m", "max_tokens": 9, "messages": [{"role": "user", "content": "Hello"}]}
    with (
        anthropic.Anthropic(base_url=router.url, api_key="k", default_headers=headers) as client,
        pytest.raises(anthropic.APIStatusError, match="Overloaded"),
        client.messages.stream(**asked) as stream,
    ):
        texts.extend(stream.text_stream)
    assert texts == ["Hi"]
    eventually(lambda: router.controller.values(CANDIDATE) == (1, 1))


def test_a_long_stream_with_a_prompt_first_token_is_not_slow(router):
    def stream(peer, request):
        peer.send(STREAM + delta("a"))
        time.sleep(1.3)
        return delta("b", "stop") + DONE

    router.candidate.respond = stream
    first = LATENCY | {"name": "first", "latency": {"of": "firstToken"}}
    router.route(protocol="openai", guardrails=[first, LATENCY], threshold=1000)
    router.post(router.unit(CANDIDATE), path=CHAT)
    eventually(lambda: router.controller.values(CANDIDATE, 0) == (1, 0))
    assert router.evidence().values(CANDIDATE, 1) == (1, 1)


def test_labels_get_predictions_in_the_baseline_and_in_pairs(router):
    label = {"name": "right", "label": {"jsonPath": "$.model"}, "margin": "5%"}
    router.route(SHADOW, guardrails=[label], run={"limits": {}})
    name = router.post().headers["x-rampgate-request-id"]
    eventually(lambda: len(router.controller.all("predictions")) == 2)
    stable, candidate = "sha256:f379cc", "sha256:dda18a"  # A class is kept as its digest.
    assert {(p.request, p.cohort): p.predicted for p in router.controller.all("predictions")} == {
        (name, "baseline"): {CONTROL: stable},
        (name, "stage-0"): {CONTROL: stable, CANDIDATE: candidate},
    }


def test_unenrolled_responses_are_read_too_and_one_with_no_value_is_counted(router):
    router.route(canary(10), guardrails=[SCORE])
    router.stable.always(response({"score": 0.25}))
    router.post(router.unit(UNENROLLED))
    router.post(router.unit(CANDIDATE))
    eventually(lambda: {0: {CANDIDATE: 1}} in [t.unreadable for t in router.controller.cohorts()])
    assert router.evidence().values(UNENROLLED) == (1, 0.25)


def test_a_plan_that_reads_no_responses_still_captures_a_few(router):
    client, unit = router.connect(), router.unit(CANDIDATE)
    for _ in range(300):
        client.ask(post(unit, b'{"q": 1}'))
    router.candidate.always(response({"error": "out of memory"}, status=500))
    client.ask(post(unit))
    failed = eventually(
        lambda: [s for s in router.controller.all("samples") if s.interest != "ordinary"]
    )
    assert "out of memory" in failed[0].replies[0].text
    assert 1 < len(router.evidence().all("samples")) < 100
    assert router.controller.values(CANDIDATE) == (301, 1)


@pytest.mark.parametrize(
    ("size", "values"), [(limits.RESPONSE, (1, 1)), (limits.RESPONSE * 5, (0, 0))]
)
def test_a_response_too_large_to_score_is_served_and_counted(router, size, values):
    router.route(guardrails=[SCORE, ERRORS])
    router.candidate.always(response(b'{"score": 1}'.ljust(size)))
    assert len(router.post(router.unit(CANDIDATE)).body) == size
    eventually(lambda: router.controller.values(CANDIDATE, 1) == (1, 0))
    assert router.controller.values(CANDIDATE) == values
    assert any(batch.unreadable for batch in router.controller.cohorts()) == (values == (0, 0))


def test_a_schema_that_hangs_costs_one_response_and_delays_no_request(router, limit):
    limit(SCORING_TIMEOUT=1)
    twice = {"items": {"$ref": "#"}}
    check = {"violatesSchema": {"schema": {"allOf": [twice, twice]}}}
    router.route(guardrails=[{"name": "shape", "check": check, "margin": "1pp"}, ERRORS])
    for body in (b"[1]", b"[" * 40 + b"1" + b"]" * 40, b"[1]"):
        router.candidate.always(response(body))
        assert router.post(router.unit(CANDIDATE)).body == body
    eventually(lambda: router.controller.values(CANDIDATE) == (2, 0))
    evidence = router.evidence()
    assert evidence.values(CANDIDATE, 1) == (3, 0)
    assert [batch.unreadable for batch in evidence.cohorts() if batch.unreadable] == [{0: {1: 1}}]


def test_a_stalled_scorer_gets_a_sample_and_holds_up_no_status(router, limit):
    limit(SCORING_JOBS=10)
    router.route(guardrails=[SCORE, ERRORS])
    [scorer] = eventually(lambda: children("scoring_process"))
    os.kill(scorer, signal.SIGSTOP)
    try:
        client, unit = router.connect(), router.unit(CANDIDATE)
        assert [client.ask(post(unit)).status for _ in range(100)] == [200] * 100
        router.candidate.always(response(status=500))
        client.ask(post(unit))
        eventually(lambda: router.controller.values(CANDIDATE, 1) == (1, 1))
        eventually(lambda: router.controller.batches[-1].scoring_delay > 0.2)
    finally:
        os.kill(scorer, signal.SIGCONT)
    assert router.evidence().total("lost") == 0


def test_streams_are_packed_when_memory_is_short_and_clipped_when_it_is_gone(limit):
    limit(RESPONSES=400_000)
    budget, piece = ByteBudget(), delta("word" * 30)
    kept = [BodyBuffer(budget) for _ in range(4)]
    for transcript in kept:
        for n in range(2000):
            transcript.add(piece, n)
    assert [transcript.body for transcript in kept] == [piece * 2000] * 4
    for _ in range(50_000):
        kept[0].add(piece, 0)
    assert kept[0].clipped
    assert budget.held < 401_000
    for transcript in kept:
        transcript.release()
    assert budget.held == 0


def test_a_router_loads_no_numerical_libraries():
    modules = ", ".join(f"rampgate.router.{m}" for m in ("supervisor", "worker", "scoring_process"))
    code = f"import sys, {modules}; sys.exit('numpy' in sys.modules or 'scipy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
