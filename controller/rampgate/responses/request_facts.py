"""All that a router wants to know of a request's body, found in one reading."""

import re
from functools import lru_cache
from typing import Any, NamedTuple

from msgspec import Raw

from rampgate.responses.compression import inflate
from rampgate.responses.json_documents import Unreadable, find, parse_json, plain_steps
from rampgate.responses.lazy_json import member, opened
from rampgate.responses.references import references
from rampgate.responses.side_effects import LLM_CALL, is_known_to_act, path_of
from rampgate.routing import unit_text

_MODEL_IN_PATH = re.compile(rb"/(?:models|deployments)/([^/:]+)")
_MODEL_IN_FORM = re.compile(rb'; name="model"\r\n(?:[^\r]++\r\n){0,4}\r\n([^\r]{1,256})\r\n')
_LONGEST_MODEL = 1024


class RequestFacts(NamedTuple):
    """The defaults are for a body that has not been read."""

    is_read: bool = False
    is_object: bool = True
    """Whether a backend's `body`, `remove` and `systemPrompt` can be applied to it."""
    model: str | None = None
    unit: bytes | None = None
    references: tuple[bytes, ...] = ()
    """The ids of the stored things that it names."""
    acts: bool = False


NOT_READ = RequestFacts()


@lru_cache(1024)
def facts_of_path(method: bytes, path: bytes) -> RequestFacts | None:
    """Whether a request acts, or None where only its body can tell."""
    if LLM_CALL.search(path):
        return None
    return RequestFacts(is_read=True, acts=is_known_to_act(method, path, None))


def read_facts(
    method: bytes, target: bytes, body: bytes, encoding: str = "", unit_path: str | None = None
) -> RequestFacts:
    path = path_of(target)
    try:
        body = inflate(body, encoding)
        request = opened(Raw(body))
        return _facts(method, path, body, request, unit_path)
    except (Unreadable, RecursionError):
        return _facts(method, path, body, None, None)


def _facts(
    method: bytes, path: bytes, text: bytes, request: Any, unit_path: str | None
) -> RequestFacts:
    return RequestFacts(
        is_read=True,
        is_object=isinstance(request, dict),
        model=_model(path, text, request),
        unit=_unit(unit_path, text, request) if unit_path else None,
        references=references(path, request, text),
        acts=is_known_to_act(method, path, request),
    )


def _model(path: bytes, text: bytes, request: Any) -> str | None:
    """KServe, Gemini and Azure name it in the path."""
    if isinstance(named := member(request, "model"), str):
        return named[:_LONGEST_MODEL]
    found = _MODEL_IN_PATH.search(path) or (request is None and _MODEL_IN_FORM.search(text))
    return found[1].decode(errors="replace") if found else None


def _unit(unit_path: str, text: bytes, request: Any) -> bytes | None:
    steps = plain_steps(unit_path)
    if steps is not None:
        return unit_text(member(request, *steps))
    try:
        found = find(unit_path, parse_json(text))
    except Unreadable:
        return None
    return unit_text(found[0]) if found else None
