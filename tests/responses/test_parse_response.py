import base64
import gzip
import json
import random
import struct
import subprocess
import sys
import tracemalloc
import zlib

import brotli
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rampgate.evidence.batch import RawResponse
from rampgate.responses import streams as events
from rampgate.responses.answer import Message, ToolCall, Usage
from rampgate.responses.compression import zstd
from rampgate.responses.parse import PARSERS, parse_response
from tests.support.exchanges import chat_stream, completion, delta, sse, streamed, whole

OPENAI, ANTHROPIC, KSERVE = (PARSERS[name] for name in ("openai", "anthropic", "kserve"))
CODINGS = {
    "gzip": gzip.compress,
    "deflate": zlib.compress,
    "Deflate": lambda data: zlib.compress(data)[2:-4],
    "br": lambda data: brotli.compress(data, quality=1),
    "zstd": zstd.compress,
    "gzip, br": lambda data: brotli.compress(gzip.compress(data)),
    "identity": bytes,
}


def cut_up(body, chance, coding="identity"):
    body = CODINGS[coding](body)
    cuts = sorted(chance.sample(range(1, len(body)), chance.randrange(min(len(body), 200))))
    arrivals = [(cut, float(n)) for n, cut in enumerate([*cuts, len(body)])]
    return RawResponse(200, "", coding, body, len(arrivals), arrivals)


def as_expected(name, document):
    """In the form of expected.json."""
    if name.endswith(".json"):
        return {"finish_reason": document["choices"][0]["finish_reason"]}
    if name.startswith("openai"):
        choices = {
            str(choice["index"]): {
                "content": choice["message"]["content"] or "",
                "refusal": choice["message"]["refusal"] or "",
                "tool_calls": {
                    str(n): call["function"]
                    for n, call in enumerate(choice["message"].get("tool_calls", ()))
                },
                "finish_reason": choice["finish_reason"],
            }
            for choice in document["choices"]
        }
        return {"choices": choices, "usage": document["usage"]}
    inputs = [block["input"] for block in document["content"] if block["type"] == "tool_use"]
    return {
        "text": "".join(block.get("text", "") for block in document["content"]),
        "tool_input": "".join(i if isinstance(i, str) else json.dumps(i) for i in inputs),
        "stop_reason": document["stop_reason"],
        "input_tokens": document["usage"]["input_tokens"],
        "output_tokens": document["usage"]["output_tokens"],
    }


def test_the_vendors_own_samples_are_read_however_they_are_cut_and_compressed(shared):
    folder, chance = shared / "data/answers", random.Random(1)
    expected = json.loads((folder / "expected.json").read_text())
    assert {str(file.relative_to(folder)) for file in folder.glob("*/*")} == set(expected)
    for name, wanted in expected.items():
        wanted.pop("ends_with_blank_line", None)
        for coding in [*CODINGS] * 5:
            exchange = cut_up((folder / name).read_bytes(), chance, coding)
            parsed = parse_response(PARSERS[name.split("/")[0]], exchange)
            assert parsed.problem is None, name
            assert as_expected(name, parsed.answer.document) == wanted, name
            messages = parsed.answer.messages
            assert (messages[0].refusal is not None) == ("refusal" in name)
            assert messages[0].truncated == ("length" in name or "incomplete" in name)
            assert bool(messages[0].tool_calls) == ("tool" in name or "incomplete" in name)
            assert parsed.answer.usage.input > 0


def test_a_stream_and_a_whole_answer_say_the_same():
    usage = {"prompt_tokens": 5, "completion_tokens": 2}
    call = {"index": 0, "id": "c", "function": {"name": "find", "arguments": '{"id"'}}
    stream = streamed(
        delta(role="assistant", content=""),
        delta(content="One "),
        delta(content="moment", tool_calls=[call]),
        delta(tool_calls=[{"index": 0, "function": {"arguments": ": 4}"}}]),
        delta("tool_calls"),
        {"choices": [], "usage": usage},
        "[DONE]",
    )
    for exchange in (
        stream,
        whole(completion("One moment", usage=usage, tools={"find": {"id": 4}})),
    ):
        answer = parse_response(OPENAI, exchange).answer
        assert answer.messages == (
            Message("One moment", tool_calls=(ToolCall("find", {"id": 4}),)),
        )
        assert answer.usage == Usage(5, 2)
        assert answer.at("$.choices[0].message.content") == "One moment"


def test_tool_calls_with_no_index_are_told_apart_by_id():
    calls = [{"id": name, "function": {"name": name, "arguments": "{}"}} for name in "ab"]
    stream = streamed(*(delta(tool_calls=[call]) for call in calls), delta("tool_calls"))
    assert [call.name for call in parse_response(OPENAI, stream).answer.messages[0].tool_calls] == [
        "a",
        "b",
    ]


def test_completions_are_read():
    chunks = [
        {"choices": [{"text": "Hi"}]},
        {"choices": [{"text": "!", "finish_reason": "length"}]},
    ]
    single = {"choices": [{"text": "Hi!", "finish_reason": "length"}]}
    for exchange in (streamed(*chunks), whole(single)):
        assert parse_response(OPENAI, exchange).answer.messages == (Message("Hi!", truncated=True),)


def test_responses_are_read():
    response = {
        "status": "incomplete",
        "error": None,
        "incomplete_details": {"reason": "max_output_tokens"},
        "output": [
            {"type": "reasoning", "summary": []},
            {"type": "message", "content": [{"type": "output_text", "text": "Hi"}]},
            {"type": "function_call", "name": "find", "arguments": "{}"},
        ],
        "usage": {"input_tokens": 3, "output_tokens": 4},
    }
    stream = streamed(
        {"type": "response.created", "response": {"output": []}},
        {"type": "response.output_text.delta", "delta": "Hi"},
        {"type": "response.incomplete", "response": response},
    )
    for exchange in (stream, whole(response)):
        answer = parse_response(OPENAI, exchange).answer
        assert answer.messages == (Message("Hi", None, (ToolCall("find", {}),), True),)
        assert answer.usage == Usage(3, 4)
    assert parse_response(OPENAI, stream).first_token == 20


def test_embeddings_are_numbers_even_in_base64():
    packed = base64.b64encode(struct.pack("<2f", 0.5, -1)).decode()
    data = [{"index": 1, "embedding": [2, 3]}, {"index": 0, "embedding": packed}]
    answer = parse_response(OPENAI, whole({"data": data, "usage": {"prompt_tokens": 8}})).answer
    assert (answer.at(None), answer.usage) == ([[0.5, -1], [2, 3]], Usage(8, 0))


ANTHROPIC_EVENTS = (
    {
        "type": "message_start",
        "message": {"usage": {"input_tokens": 3, "cache_read_input_tokens": 7}},
    },
    {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
    {"type": "ping"},
    {"type": "content_block_delta", "index": 0, "delta": {"text": "Hi"}},
    {"type": "message_delta", "delta": {}, "usage": {"output_tokens": 1}},
    {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 2}},
    {"type": "message_stop"},
)


def test_anthropic_counts_are_cumulative_and_include_the_cache():
    parsed = parse_response(ANTHROPIC, streamed(*ANTHROPIC_EVENTS))
    assert (parsed.answer.messages, parsed.answer.usage) == ((Message("Hi"),), Usage(10, 2))
    assert parsed.first_token == 40


@pytest.mark.parametrize(
    ("body", "prediction"),
    [
        ({"predictions": [1, 0]}, [1, 0]),
        ({"outputs": [[0.1, 0.9]]}, [[0.1, 0.9]]),
        ({"id": "x", "outputs": [{"name": "p", "data": [[1, 2], [3, 4]]}]}, [1, 2, 3, 4]),
        (
            {"outputs": [{"name": "b", "data": [2]}, {"name": "a", "data": [1]}]},
            {"a": [1], "b": [2]},
        ),
        ({"choices": ["unwrapped"]}, {"choices": ["unwrapped"]}),
        (b'{"predictions": [Infinity]}', [float("inf")]),
    ],
)
def test_model_servers_predictions_are_found(body, prediction):
    assert parse_response(KSERVE, whole(body)).answer.at(None) == prediction


@pytest.mark.parametrize(
    ("protocol", "exchange"),
    [
        (OPENAI, streamed(delta(content="a"), {"error": {"type": "server_error"}}, "[DONE]")),
        (OPENAI, streamed(delta(content="a"), delta("error"), "[DONE]")),
        (OPENAI, streamed(delta(content="a"))),
        (OPENAI, streamed(delta(content="a"), "{broken", delta("stop"))),
        (OPENAI, streamed("[DONE]")),
        (OPENAI, streamed({"type": "response.failed", "response": {"status": "failed"}})),
        (OPENAI, streamed({"type": "response.output_text.delta", "delta": "a"})),
        (OPENAI, whole({"error": {"message": "no"}})),
        (OPENAI, whole({"choices": []})),
        (OPENAI, whole(b"<html>Bad gateway</html>")),
        (OPENAI, whole(b"")),
        (OPENAI, whole(b"not gzip", content_encoding="gzip")),
        (ANTHROPIC, streamed(*ANTHROPIC_EVENTS[:4], {"type": "error", "error": {"type": "busy"}})),
        (ANTHROPIC, streamed(*ANTHROPIC_EVENTS[:-1])),
        (ANTHROPIC, whole(completion("another protocol"))),
    ],
)
def test_a_failure_inside_a_200_is_seen(protocol, exchange):
    parsed = parse_response(protocol, exchange)
    assert parsed.flaw
    assert parsed.problem


def test_the_first_token_is_not_the_role():
    assert parse_response(OPENAI, chat_stream("a", "b")).first_token == 20


@pytest.mark.parametrize("together", [True, False])
def test_the_first_token_is_timed_in_a_compressed_stream(together):
    packer, body, arrivals = zlib.compressobj(wbits=31), b"", []
    for n, event in enumerate([delta(role="assistant"), delta(content="a"), delta("stop")]):
        flushed = packer.compress(sse(event)) + packer.flush(zlib.Z_SYNC_FLUSH)
        body += flushed if together else gzip.compress(sse(event))
        arrivals.append((len(body), 100.0 * n))
    parsed = parse_response(
        OPENAI, RawResponse(200, "text/event-stream", "gzip", body, 300, arrivals)
    )
    assert (parsed.first_token, parsed.problem) == (100, None)


@pytest.mark.parametrize("coding", ["gzip", "br", "zstd"])
def test_a_compression_bomb_is_refused_within_bounded_memory(coding):
    zeros = bytes(2**24)
    packer = brotli.Compressor(quality=1)
    body = (
        b"".join(packer.process(zeros) for _ in range(32)) + packer.finish()
        if coding == "br"
        else CODINGS[coding](zeros) * 32
    )
    tracemalloc.start()
    parsed = parse_response(KSERVE, whole(body, content_encoding=coding))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert parsed.problem == "it inflates to more than 32 MiB"
    assert peak < 200 * 2**20


LINE = st.text(st.characters(codec="utf-8", exclude_characters="\r\n"), max_size=20)


@given(
    st.lists(st.lists(LINE, min_size=1, max_size=3), max_size=6),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["", "\ufeff"]),
    st.sampled_from(["", ": keep-alive", "id: 4", "retry: 10"]),
    st.integers(0, 2),
)
def test_events_survive_every_way_of_framing_them(sent, end, mark, noise, closing):
    blocks = [[noise] * bool(noise) + [f"data: {line}" for line in lines] for lines in sent]
    body = mark + (2 * end).join(end.join(block) for block in blocks) + closing * end
    found = list(events.events(body.encode()))
    assert [event.data.decode() for event in found] == ["\n".join(lines) for lines in sent]
    assert all(body.encode()[: e.end].endswith(e.data.rpartition(b"\n")[2]) for e in found)


def test_scoring_imports_neither_numpy_nor_scipy():
    code = (
        "import sys, rampgate.scoring.scorer, rampgate.responses.rewrite;"
        "print({'numpy', 'scipy', 'jsonschema'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
