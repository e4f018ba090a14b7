"""A request as one backend is to see it, and a stream as the client asked for it."""

import re
from typing import Any, NamedTuple

from rampgate.responses import streams
from rampgate.responses.compression import inflate
from rampgate.responses.json_documents import Unreadable, dump_json, parse_json
from rampgate.responses.parse import PARSERS
from rampgate.responses.protocols import openai
from rampgate.spec.backend import Backend
from rampgate.spec.policy import ProtocolName

_EVENT_END = re.compile(rb"\n\r?\n|\r\r(?!\n)")
_NO_CHOICES = re.compile(rb'"choices"\s*:\s*(?:\[\s*\]|null)')
_LONGEST_HELD = 65_536


class Rewritten(NamedTuple):
    body: bytes
    """Never compressed."""
    hide_usage: bool = False
    """The stream will end with a chunk of usage that the client did not ask for."""


def rewrites(backend: Backend) -> bool:
    return bool(backend.body) or backend.system_prompt is not None or backend.include_usage


def rewrite(
    body: bytes, backend: Backend, protocol: ProtocolName, target: bytes, encoding: str = ""
) -> Rewritten:
    """Raises Unreadable unless the body is a JSON object."""
    request = parse_json(inflate(body, encoding))
    if not isinstance(request, dict):
        raise Unreadable("it is not a JSON object")
    asked = _asks_for_usage(request)
    path = target.partition(b"?")[0].rstrip(b"/")
    request = merge_patch(request, backend.body or {})
    if backend.system_prompt is not None:
        system_prompt = PARSERS[protocol].system_prompt or openai.system_prompt
        request |= system_prompt(request, backend.system_prompt, path)
    if backend.include_usage and request.get("stream") is True and path.endswith(b"/completions"):
        request = merge_patch(request, {"stream_options": {"include_usage": True}})
    return Rewritten(dump_json(request).encode(), _asks_for_usage(request) and not asked)


def merge_patch(target: Any, patch: Any) -> Any:
    """RFC 7386. Neither argument is changed."""
    if not isinstance(patch, dict):
        return patch
    merged = dict(target) if isinstance(target, dict) else {}
    for name, value in patch.items():
        if value is None:
            merged.pop(name, None)
        else:
            merged[name] = merge_patch(merged.get(name), value)
    return merged


def _asks_for_usage(request: dict[str, Any]) -> bool:
    options = request.get("stream_options")
    return isinstance(options, dict) and bool(options.get("include_usage"))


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
