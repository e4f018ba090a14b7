"""Tool calls and billed tokens, in the forms that compatible servers give them."""

import pytest

from rampgate.responses.answer import Usage
from rampgate.responses.parse import PARSERS, parse_response
from tests.support.exchanges import chat, delta, streamed, value, whole

FIND, REFUND = ("find", {"a": 1}), ("refund", {})


def read(raw, protocol="openai"):
    return parse_response(PARSERS[protocol], raw).answer


def piece(index, call_id, name, arguments):
    return {"index": index, "id": call_id, "function": {"name": name, "arguments": arguments}}


@pytest.mark.parametrize(
    ("legacy", "expected"),
    [
        ({"name": "", "arguments": ""}, [REFUND]),
        ({"name": "refund", "arguments": "{}"}, [REFUND]),
        ({"name": "find", "arguments": '{"a": 1}'}, [REFUND, FIND]),
    ],
)
def test_a_legacy_call_hides_no_other(legacy, expected):
    both = {"function_call": legacy, "tool_calls": [piece(0, "c", "refund", "{}")]}
    for raw in (chat(**both), streamed(delta(**both), delta("tool_calls"))):
        assert list(read(raw).messages[0].tool_calls) == expected


@pytest.mark.parametrize(
    "pieces",
    [
        [(1, "x", "find", '{"a"'), (2, "y", "refund", ""), (1, "", "", ":1}"), (2, "", "", "{}")],
        [(0, "x", "find", '{"a"'), (0, None, None, ":1}"), (0, "y", "refund", "{}")],
        [(0, "", "find", '{"a":1}'), (0, "", "refund", "{}")],
        [(None, None, "find", {"a": 1}), (None, None, "refund", {})],
        [(0, "x", "find", '{"a"'), (1, None, None, ":1}"), (2, "y", "refund", "{}")],
        [(0, "x", "find", '{"a"'), (0, "z", "find", ":1}"), (1, "y", "refund", "{}")],
        [(0, "x", "find", '{"a":1}'), (1, "x", "refund", "{"), (1, "x", None, "}")],
        [(0, "x", "fi", ""), (0, None, "nd", '{"a":1}'), (-1, "y", "refund", "{}")],
        [(0, "x", "find", '{"a":1}'), (0, "x", "find", '{"a":1}'), (1, "y", "refund", "{}")],
        [(0, "x", "find", '{"a":1}'), (1, "y", None, None), (1, None, "refund", "{}")],
    ],
)  # fmt: skip
def test_streamed_calls_are_told_apart_however_they_are_numbered(pieces):
    raw = streamed(*(delta(tool_calls=[piece(*each)]) for each in pieces), delta("tool_calls"))
    assert read(raw).messages[0].tool_calls == (FIND, REFUND)


def test_a_blank_call_does_not_fill_an_empty_answer():
    assert value({"check": {"empty": {}}}, chat(tool_calls=[piece(0, "", "", "")])) == 1


def thinking(tokens):
    return {"completion_tokens_details": {"reasoning_tokens": tokens}}


@pytest.mark.parametrize(
    ("counts", "expected"),
    [
        ({"total_tokens": 70} | thinking(15), Usage(50, 20)),
        ({"total_tokens": 85} | thinking(15), Usage(50, 35)),
        ({"total_tokens": 970}, Usage(50, 920)),
        (thinking(900), Usage(50, 920)),
        ({"total_tokens": 170, "cache_read_input_tokens": 100}, Usage(150, 20)),
        ({"total_tokens": 70, "cache_read_input_tokens": 30}, Usage(50, 20)),
        ({"total_tokens": None}, Usage(50, 20)),
        ({"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0}, None),
        ({"completion_tokens": 0}, None),
    ],
)
def test_each_billed_token_is_counted_once(counts, expected):
    usage = {"prompt_tokens": 50, "completion_tokens": 20} | counts
    zeros = {"usage": {"prompt_tokens": 0, "completion_tokens": 0}}
    stream = streamed(delta(content="Hi") | zeros, {"usage": usage}, delta("stop") | zeros)
    assert read(chat("Hi", usage=usage)).usage == read(stream).usage == expected


def test_an_input_of_zero_gives_no_cost():
    raw = chat("Hi", usage={"prompt_tokens": 0, "completion_tokens": 2})
    assert value({"cost": {}}, raw, prices=(1, 1)) == "unreadable"
    assert value({"tokens": {"of": "output"}}, raw) == 2


def test_anthropics_compaction_is_billed_beside_the_message():
    counts = {"input_tokens": 10, "output_tokens": 2}
    compaction = {"type": "compaction", "input_tokens": 900, "output_tokens": 30}
    usage = counts | {"iterations": [compaction, counts | {"type": "message"}]}
    assert read(whole({"content": [], "usage": usage}), "anthropic").usage == Usage(910, 32)
