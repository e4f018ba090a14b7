"""A request as one backend is to see it, and a stream as the client asked for it."""

import re
from typing import Any, NamedTuple

from msgspec import Raw

from rampgate.responses import streams
from rampgate.responses.compression import inflate
from rampgate.responses.json_documents import Unreadable, parse_json
from rampgate.responses.lazy_json import dump_lazy, member, opened
from rampgate.responses.parse import PARSERS
from rampgate.responses.protocols import openai
from rampgate.responses.side_effects import STORES_BY_DEFAULT, path_of
from rampgate.spec.backend import Backend
from rampgate.spec.policy import ProtocolName

_EVENT_END = re.compile(rb"\n\r?\n|\r\r(?!\n)")
_NO_CHOICES = re.compile(rb'"choices"\s*:\s*(?:\[\s*\]|null)')
_LONGEST_HELD = 65_536
_PROMPT_FIELDS = ("messages", "input", "instructions", "system")
_OPENAI_HOSTS = (".openai.com", ".openai.azure.com")


class Rewritten(NamedTuple):
    body: bytes
    """Never compressed."""
    hide_usage: bool = False
    """The stream will end with a chunk of usage that the client did not ask for."""


def rewrites(backend: Backend) -> bool:
    patches = backend.body or backend.remove or backend.system_prompt is not None
    return bool(patches or backend.include_usage)


def may_store(target: bytes) -> bool:
    """Whether a call to this path may leave its answer in the caller's account."""
    return path_of(target).endswith((*STORES_BY_DEFAULT, b"/chat/completions"))


def rewrite(
    body: bytes,
    backend: Backend,
    protocol: ProtocolName,
    target: bytes,
    encoding: str = "",
    shadow: bool = False,
) -> Rewritten:
    """A `shadow` call is also told to store nothing. Raises Unreadable unless the body is a JSON
    object."""
    text = inflate(body, encoding)
    request = original = opened(Raw(text))
    if not isinstance(request, dict):
        raise Unreadable("it is not a JSON object")
    asked = _asks_for_usage(request)
    path = path_of(target)
    for field in backend.remove or ():
        request = _without(request, *field.split("."))
    request = merge_patch(request, backend.body or {})
    if backend.system_prompt is not None:
        system_prompt = PARSERS[protocol].system_prompt or openai.system_prompt
        request |= system_prompt(_with_prompts_opened(request), backend.system_prompt, path)
    streams_chat = member(request, "stream") is True and path.endswith(b"/completions")
    if backend.include_usage and streams_chat:
        request = merge_patch(request, {"stream_options": {"include_usage": True}})
    if shadow and _stores(request, backend, path):
        request["store"] = False
    if request == original:
        return Rewritten(text)
    return Rewritten(dump_lazy(request), _asks_for_usage(request) and not asked)


def rewrite_if_possible(body: bytes, *how: Any) -> Rewritten | None:
    """None for a request that is to be sent as it came."""
    try:
        rewritten = rewrite(body, *how)
    except (Unreadable, RecursionError, UnicodeError):
        return None
    return None if rewritten.body is body else rewritten


def _stores(request: dict[str, Any], backend: Backend, path: bytes) -> bool:
    """An OpenAI project may store every chat completion. Other servers store none unasked, and
    some refuse the field."""
    if path.endswith(b"/chat/completions"):
        return bool(member(request, "store")) or f".{backend.host}".endswith(_OPENAI_HOSTS)
    return path.endswith(STORES_BY_DEFAULT)


def _without(value: Any, name: str, *deeper: str) -> Any:
    fields = opened(value)
    if not (isinstance(fields, dict) and name in fields):
        return value
    if deeper:
        return fields | {name: _without(fields[name], *deeper)}
    return {key: kept for key, kept in fields.items() if key != name}


def _with_prompts_opened(request: dict[str, Any]) -> dict[str, Any]:
    """As far as a protocol looks for the system prompt: the fields of a list's first item."""
    fields = {name: opened(request[name]) for name in _PROMPT_FIELDS if name in request}
    for name, value in fields.items():
        if isinstance(value, list) and isinstance(first := member(value, 0), dict):
            fields[name] = [{key: opened(each) for key, each in first.items()}, *value[1:]]
    return request | fields


def merge_patch(target: Any, patch: Any) -> Any:
    """RFC 7386. Neither argument is changed."""
    if not isinstance(patch, dict):
        return patch
    target = opened(target)
    merged = dict(target) if isinstance(target, dict) else {}
    for name, value in patch.items():
        if value is None:
            merged.pop(name, None)
        else:
            merged[name] = merge_patch(merged.get(name), value)
    return merged


def _asks_for_usage(request: dict[str, Any]) -> bool:
    return bool(member(request, "stream_options", "include_usage"))


class UsageFilter:
    """Drops the usage chunk from a stream. It holds back only an event that has not ended."""

    def __init__(self) -> None:
        self._held = b""

    def feed(self, data: bytes) -> bytes:
        data = self._held + data
        start = 0
        kept = []
        for end in _EVENT_END.finditer(data, max(0, len(self._held) - 2)):
            kept.append(_unless_usage(data[start : end.end()]))
            start = end.end()
        self._held = data[start:]
        if len(self._held) > _LONGEST_HELD:
            kept.append(self.flush())
        return b"".join(kept)

    def flush(self) -> bytes:
        """What is left at the end of the stream."""
        held, self._held = self._held, b""
        return _unless_usage(held)


def _unless_usage(event: bytes) -> bytes:
    if not _NO_CHOICES.search(event):
        return event
    try:
        chunk = parse_json(b"".join(part.data for part in streams.events(event)))
    except Unreadable:
        return event
    is_usage = isinstance(chunk, dict) and chunk.get("usage") and not chunk.get("choices")
    return b"" if is_usage and not chunk.get("error") else event
