"""What a request names, whether it acts, and which model it is for."""

import json

import pytest

from rampgate.responses.references import says_not_held
from rampgate.responses.request_facts import read_facts
from rampgate.responses.side_effects import is_known_to_act

RESPONSES, CHAT, MESSAGES = "/v1/responses", "/v1/chat/completions", "/v1/messages"
MCP = {"type": "mcp", "server_url": "https://tools.example.com"}


def facts(call, body, **options):
    method, _, target = call.rpartition(" ")
    text = body if isinstance(body, bytes) else json.dumps(body).encode()
    return read_facts(method.encode() or b"POST", target.encode(), text, **options)


@pytest.mark.parametrize(
    ("call", "body"),
    [
        (RESPONSES, {"conversation": "conv_1"}),
        ("/openai/v1/responses/?api-version=1", {"conversation": {"id": "conv_1"}}),
        (RESPONSES, b'{"convers\\u0061tion": "conv_1", "temperature": NaN}'),
        (RESPONSES, {"background": True}),
        (RESPONSES, {"tools": [{"type": "function"}, MCP]}),
        (RESPONSES, {"tools": [{"type": "code_interpreter", "container": {"type": "auto"}}]}),
        (RESPONSES, {"tools": [{"type": "shell", "environment": {"type": "container_auto"}}]}),
        (RESPONSES, {"input": [{"type": "mcp_approval_response"}]}),
        (RESPONSES, {"input": [{"type": "tool_search_output", "tools": [MCP]}]}),
        (RESPONSES, b"input=Hi"),
        (MESSAGES, {"mcp_servers": [{"url": "https://tools.example.com"}]}),
        (MESSAGES, {"tools": [{"type": "code_execution_20250825"}]}),
        (MESSAGES, {"container": "container_1"}),
        (MESSAGES, {"thread": {"type": "create"}}),
        ("/predictions", {"webhook": "https://app.example.com"}),
        *((f"{method} /predict", {}) for method in ("PUT", "PATCH", "DELETE")),
        *((f"/v1/{kind}", {}) for kind in ("files", "batches", "threads/t/runs", "conversations")),
        ("/v1/messages/batches", {}),
        ("/v1/responses/resp_1/cancel", {}),
        ("/v1/chat/completions/chatcmpl-1", {}),
        ("/v2/repository/models/m/unload", {}),
    ],
)
def test_a_request_that_writes_or_acts_is_known(call, body):
    assert facts(call, body).acts


@pytest.mark.parametrize(
    ("call", "body"),
    [
        (RESPONSES, {"previous_response_id": "resp_1", "store": True}),
        (RESPONSES, {"conversation": None, "background": False, "input": '"conversation": "c"'}),
        (RESPONSES, {"tools": [{"type": "function", "name": "mcp"}, {"type": "web_search"}]}),
        (RESPONSES, {"tools": [{"type": "shell", "environment": {"type": "local"}}, 1, None]}),
        (CHAT, {"conversation_id": "the unit", "conversation": [{"role": "user"}]}),
        ("/summarise", {"conversation": "A: Hi. B: Hi.", "background": "white"}),
        ("/v2/models/files/infer", [1, 2]),
        ("GET /v1/files/file-1", b""),
    ],
)
def test_a_request_that_only_reads_is_not(call, body):
    assert not facts(call, body).acts


def test_a_request_that_is_parsed_whole_can_be_tested_too():
    assert is_known_to_act(b"POST", b"/v1/responses", {"tools": [MCP]})
    assert not is_known_to_act(b"POST", b"/v1/responses", {"tools": []})


@pytest.mark.parametrize(
    ("call", "body"),
    [
        (RESPONSES, {"previous_response_id": "a1", "conversation": None}),
        (RESPONSES, {"conversation": {"id": "a1"}}),
        (RESPONSES, {"input": [{"role": "user"}, {"type": "item_reference", "id": "a1"}]}),
        (RESPONSES, {"tools": [{"type": "file_search", "vector_store_ids": ["a1"]}]}),
        ("/v1/responses/compact", {"previous_response_id": "a1"}),
        (CHAT, {"messages": [{"content": [{"type": "file", "file": {"file_id": "a1"}}]}]}),
        (MESSAGES, {"thread": {"type": "continue", "previous_message_id": "a1"}}),
        ("/v1beta/interactions", {"previous_interaction_id": "a1"}),
        ("/v1beta/models/m:generateContent", {"cachedContent": "a1"}),
        ("GET /v1/responses/a1/input_items?limit=1", b""),
        ("DELETE /v1/chat/completions/a1", b""),
        ("GET /v1/messages/batches/a1/results", b""),
    ],
)
def test_the_stored_things_that_a_request_names_are_found(call, body):
    assert facts(call, body).references == (b"a1",)


def test_a_plain_404_is_about_stored_state_only_in_an_api_that_has_some():
    assert says_not_held(b"/v1/responses", (b"a1",), 404, b"Not Found")
    assert says_not_held(b"/rank", (b"a1",), 404, b"No such session")
    assert not says_not_held(b"/rank", (b"a1",), 404, b"Item not found")
    assert not says_not_held(b"/v1/responses", (), 404, b"Not Found")


@pytest.mark.parametrize(
    ("call", "body"),
    [
        (CHAT, {"messages": [{"model": "other"}], "model": "m"}),
        ("/v2/models/m/infer", {}),
        ("/v1/models/m:predict", [1]),
        ("/openai/deployments/m/chat/completions", {}),
        ("/v1/audio", b'--b\r\nContent-Disposition: form-data; name="model"\r\n\r\nm\r\n--b--'),
    ],
)
def test_the_model_is_read_from_the_body_or_the_path(call, body):
    assert facts(call, body).model == "m"


@pytest.mark.parametrize("path", ["$.rows[1].id", "$.rows[?@.id].id"])
def test_the_unit_is_read_by_any_path(path):
    assert facts(CHAT, {"rows": [{}, {"id": 7.0}]}, unit_path=path).unit == b"7"
    assert facts(CHAT, b'{"rows": [', unit_path=path).unit is None
