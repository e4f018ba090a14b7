"""The stored things that a request names, and the refusal of a server that does not hold them."""

import re
from typing import Any

from rampgate.responses.lazy_json import items, member
from rampgate.responses.side_effects import LLM_CALL, STORED_KINDS, path_of

REFUSING_STATUSES = frozenset((400, 404, 410, 422))
"""Those with which servers say that they hold no such thing."""

_MOST_IDS = 64
_LONGEST_ID = 256
_IN_PATH = re.compile(
    rb"/(?:%b|responses|chat/completions|interactions|jobs|operations|tasks)"
    rb"/(?!(?:compact|input_tokens|runs|jobs|sessions)(?:/|$))([^/:]+)" % STORED_KINDS
)
_NAMES_A_ROUTE = re.compile(
    rb"v\d+(?:alpha|beta)?\d*"
    rb"|(?!(?:resp|conv|file|batch|msgbatch|thread|asst|vs|cntr|upload|chatcmpl|ftjob)[_-])"
    rb"[a-z_-]+"
)
"""As in /tasks/summarize or /responses/v1: a part of the address, which no server made up."""
TAKES_ITEMS = re.compile(LLM_CALL.pattern + rb"|/responses/(?:compact|input_tokens)$")
_FIELDS = dict.fromkeys(
    ("previous_response_id", "previous_interaction_id", "conversation", "conversation_id",
     "conversationId", "container", "thread_id", "session_id", "cachedContent", "cached_content",
     "input_file_id"),
    "id",
) | {"thread": "previous_message_id"}  # fmt: skip
"""Each holds an id, or an object that has one under this name."""
_AT_ANY_DEPTH = re.compile(
    rb'"(?:file_ids?|container(?:_id)?|vector_store_ids)"\s*+:[\s\[]*+"([^"\\]{1,%d})"'
    % _LONGEST_ID
)

_STORED_THING = re.compile(
    rb"(?i)previous[_ ](?:response|message|interaction)|response(?:_id|_not| id| with| not)"
    rb"|(?:such|unknown) response|conversation|item_reference|file_id|container|thread|session"
    rb"|vector[_ ]store|cached[_ ]?content|encrypted[_ ]content"
)
_ABSENT = re.compile(
    rb"(?i)not[_ ]?found|(?:not|n't) (?:be )?(?:found|find|exist|verified)|no such|unknown (?!param"
    rb"|field)|expired|expected an id|invalid\W{0,2}_?(?:previous|encrypted)"
)
_FIRST_EVENT_IS_ERROR = re.compile(
    rb'\s*+(?:event: ?error\b|data: ?\{\s*+(?:"error"\s*:\s*+[{"]|"type"\s*:\s*"error"))'
)
_ISSUED_ID = re.compile(rb'"id"\s*:\s*"([^"\\]{1,%d})"' % _LONGEST_ID)


def references(path: bytes, request: Any = None, text: bytes = b"") -> tuple[bytes, ...]:
    """The ids in a path and its body. `request` is the JSON of `text`, or None."""
    found = [each for each in _IN_PATH.findall(path) if not _NAMES_A_ROUTE.fullmatch(each)]
    if isinstance(request, dict):
        named: list[Any] = []
        for name in request.keys() & _FIELDS.keys():
            named += member(request, name), member(request, name, _FIELDS[name])
        if TAKES_ITEMS.search(path):
            named += [member(item, "id") for item in items(request, "input")]
            found += _AT_ANY_DEPTH.findall(text)
        found += [each.encode() for each in named if isinstance(each, str)]
    return tuple(each for each in found if 0 < len(each) <= _LONGEST_ID)[:_MOST_IDS]


def begins_with_error(stream: bytes) -> bool:
    """Some servers refuse a streamed request inside a 200."""
    return _FIRST_EVENT_IS_ERROR.match(stream) is not None


def says_not_held(target: bytes, ids: tuple[bytes, ...], status: int, answer: bytes) -> bool:
    """Whether the answer refuses a request for a stored thing that the server does not hold. Such
    a request has done nothing, so it may go to another."""
    if not ids or not (status in REFUSING_STATUSES or begins_with_error(answer)):
        return False
    about_one = any(each in answer for each in ids) or _STORED_THING.search(answer)
    if status in (404, 410):
        path = path_of(target)
        is_known_api = _IN_PATH.search(path) or TAKES_ITEMS.search(path)
        return bool(about_one or (is_known_api and b"model" not in answer.lower()))
    return bool(about_one and _ABSENT.search(answer))


def issued_ids(answer: bytes) -> list[bytes]:
    """Those near the start of an answer or its stream, by which a later request may name it."""
    return _ISSUED_ID.findall(answer, 0, 8192)[:8]
