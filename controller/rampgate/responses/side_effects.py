"""Whether a request can be made a second time without changing anything for its user."""

import re
from typing import Any

from rampgate.responses.lazy_json import items, member

LLM_CALL = re.compile(
    rb"/(?:responses|completions|messages|interactions|chat|predictions)$|enerateContent$"
)
"""Finds the paths on which a body's fields are known to mean what LLM APIs mean by them. On any
other, the method and the path alone say whether a request acts."""
STORES_BY_DEFAULT = (b"/responses", b"/interactions")
"""The ends of the paths whose answers are kept unless the request says `store: false`."""

STORED_KINDS = (
    b"agents|assistants|batches|cachedContents|chatkit|containers|conversations|evals|files"
    b"|fine_tuning|memory_stores|sessions|skills|threads|uploads|vaults|vector_stores|videos"
)
"""What LLM APIs keep in an account, by its segment of a path."""

_CHANGING_METHODS = (b"PUT", b"PATCH", b"DELETE")
_WRITING_PATH = re.compile(
    rb"(?:^|/v\d\w*|/openai|/messages)/(?:%b)(?:/|$)"
    rb"|/chat/completions/.|/chat-messages$|[/:](?:cancel|batchGenerateContent)$"
    rb"|/repository/models/.+/(?:un)?load$|^/api/(?:copy|create|pull|push)$" % STORED_KINDS
)
_ACTING_FIELDS = ("background", "container", "mcp_servers", "thread", "webhook")
_ACTING_TOOL = re.compile(r"mcp|code_interpreter|code_execution")


def is_known_to_act(method: bytes, path: bytes, request: Any) -> bool:
    """Whether it writes to what a user has stored, or has the server act on the world. `request`
    is the body's JSON, parsed wholly or lazily, or None. `path` is as `path_of` gives it.

    An answer that is only stored does not count, since `store: false` prevents that. Nor do tools
    that the client runs, or that only read.
    """
    if method in _CHANGING_METHODS or (method == b"POST" and _WRITING_PATH.search(path)):
        return True
    if not isinstance(request, dict):
        return path.endswith(STORES_BY_DEFAULT)  # It cannot be told to store nothing.
    if not LLM_CALL.search(path):
        return False
    if any(member(request, name) for name in _ACTING_FIELDS if name in request):
        return True
    conversation = member(request, "conversation")
    if conversation and not isinstance(conversation, list):  # A list is the messages themselves.
        return True
    return any(
        member(item, "type") == "mcp_approval_response" or _has_acting_tool(item)
        for item in (request, *items(request, "input"))
    )


def _has_acting_tool(holder: Any) -> bool:
    return any(
        _ACTING_TOOL.match(str(member(tool, "type")))
        or str(member(tool, "environment", "type")).startswith("container")
        for tool in items(holder, "tools")
    )


def path_of(target: bytes) -> bytes:
    """Without the query, and without a slash at the end."""
    return target.partition(b"?")[0].rstrip(b"/")
