"""Items and parts as the official SDKs declare them. Each example must fit its SDK's own type."""

from typing import get_args

import pytest
from anthropic.types import RawMessageStreamEvent
from openai.types.chat import ChatCompletionChunk
from openai.types.responses import ResponseOutputItem
from pydantic import TypeAdapter

from rampgate.responses.parse import PARSERS, parse_response
from tests.support.exchanges import chat, delta, streamed, whole

ITEM = TypeAdapter(ResponseOutputItem)
COMMON = {"id": "item_1", "call_id": "call_1", "status": "completed"}
CLICK = {"type": "click", "button": "left", "x": 1, "y": 2}
EXEC = {"type": "exec", "command": ["ls"], "env": {}}
DELETE = {"type": "delete_file", "path": "a"}
SEARCH = {"type": "search", "query": "rain"}
FOUND = {"sources": [{"type": "url", "url": "https://example.com"}]}
NAMED = {"name": "find", "arguments": '{"a": 1}', "server_label": "shop"}
CALLS = [
    ("function_call", NAMED, ("find", {"a": 1})),
    ("mcp_call", NAMED | {"output": "7"}, ("find", {"a": 1})),
    ("mcp_approval_request", NAMED, ("find", {"a": 1})),
    ("custom_tool_call", {"name": "sql", "input": "select 1"}, ("sql", "select 1")),
    ("shell_call", {"action": {"commands": ["ls"]}}, ("shell", {"commands": ["ls"]})),
    ("local_shell_call", {"action": EXEC}, ("local_shell", EXEC)),
    ("apply_patch_call", {"operation": DELETE}, ("apply_patch", DELETE)),
    ("computer_call", {"action": CLICK, "pending_safety_checks": []}, ("computer", CLICK)),
    ("computer_call", {"actions": [CLICK], "pending_safety_checks": []}, ("computer", [CLICK])),
    ("web_search_call", {"action": SEARCH | FOUND}, ("web_search", SEARCH)),
    ("file_search_call", {"queries": ["rain"], "results": []}, ("file_search", ["rain"])),
    ("code_interpreter_call", {"code": "f()", "container_id": "c"}, ("code_interpreter", "f()")),
    ("tool_search_call", {"arguments": {"q": 1}, "execution": "client"}, ("tool_search", {"q": 1})),
    ("program", {"code": "f()", "fingerprint": "x"}, ("program", "f()")),
    ("image_generation_call", {"result": "aGk="}, ("image_generation", None)),
    ("clock_call", {}, ("clock", None)),
    ("video_read_call", {"file_id": "f"}, ("video_read", {"file_id": "f"})),
    ("video_metadata_call", {"execution": "client"}, ("video_metadata", None)),
]


def read(raw, protocol="openai"):
    return parse_response(PARSERS[protocol], raw).answer


def message_of(*items):
    """The same, whether the response comes whole or as a stream."""
    for item in items:
        ITEM.validate_python(item)
    response = {"object": "response", "status": "completed", "output": items}
    end = {"type": "response.completed", "response": response}
    [message] = {
        repr(m): m for raw in (whole(response), streamed(end)) for m in read(raw).messages
    }.values()
    return message


def said(text, phase=None):
    part = {"type": "output_text", "text": text, "annotations": []}
    return COMMON | {"type": "message", "role": "assistant", "content": [part], "phase": phase}


@pytest.mark.parametrize(("kind", "fields", "call"), CALLS)
def test_each_kind_of_call_has_what_the_model_asked_for(kind, fields, call):
    assert message_of(COMMON | {"type": kind} | fields).tool_calls == (call,)


def test_every_kind_of_call_in_the_sdk_has_an_example():
    models = get_args(get_args(ResponseOutputItem)[0])
    kinds = {get_args(model.model_fields["type"].annotation)[0] for model in models}
    assert {kind for kind in kinds if kind.endswith("_call")} <= {kind for kind, *_ in CALLS}


def test_commentary_is_no_part_of_the_answer():
    aside = said("Let me look.", "commentary")
    assert message_of(aside, said('{"a": 1}', "final_answer")).gist == {"a": 1}
    assert message_of(said("One. "), said("Two.")).text == "One. Two."
    assert message_of(aside).is_empty


def test_spoken_words_are_the_text_whole_or_streamed():
    pieces = [{"id": "a", "data": "AAAA"}, {"transcript": "Hel"}, {"transcript": "lo"}]
    head = {"id": "c", "created": 1, "model": "m", "object": "chat.completion.chunk"}
    chunks = [head | delta(audio=piece) for piece in (*pieces, {"expires_at": 1})]
    for chunk in chunks:
        ChatCompletionChunk.model_validate(chunk)
    audio = {"id": "a", "data": "AAAA", "expires_at": 1, "transcript": "Hello"}
    for raw in (chat(audio=audio), streamed(*chunks, "[DONE]")):
        assert read(raw).messages[0].text == read(raw).at("$..transcript") == "Hello"


def test_streamed_citations_are_where_a_whole_answer_has_them():
    cited = {
        "type": "web_search_result_location",
        "cited_text": "",
        "encrypted_index": "",
        "url": "u",
    }
    block = {"type": "content_block_delta", "index": 0}
    events = [
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        block | {"delta": {"type": "citations_delta", "citation": cited}},
        block | {"delta": {"type": "text_delta", "text": "It rains."}},
        {"type": "message_stop"},
    ]
    for event in events:
        TypeAdapter(RawMessageStreamEvent).validate_python(event)
    assert read(streamed(*events), "anthropic").at("$.content[0].citations[0].url") == "u"
