"""Streams of events: server-sent events, and JSON lines."""

import codecs
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from rampgate.responses.json_documents import embedded

EVENT_STARTS = (b"data:", b"event:")
_JSON_LINES_TYPES = ("ndjson", "jsonl", "json-lines", "stream+json")


class ServerEvent(NamedTuple):
    name: bytes
    data: bytes
    end: int
    """The offset at which its last line of data ends."""


class EndMarks(NamedTuple):
    """What a stream's events show, from which to learn how stable's streams end."""

    first: frozenset[str] | None
    """None if there is only one event."""
    last: frozenset[str]


@dataclass(slots=True)
class AssembledStream:
    """A stream, as far as it has been put together."""

    document: Any = None
    first_token: int | None = None
    """The offset at which the first event with any output ends."""
    finished: bool = False
    open_ended: bool = False
    """It may be finished, but nothing in it is known to say so."""
    marks: EndMarks | None = None
    error: str | None = None

    def saw_token(self, event: ServerEvent) -> None:
        if self.first_token is None:
            self.first_token = event.end


def is_event_stream(content_type: str, body: bytes) -> bool:
    """By the body, since servers mislabel streams, and send whole errors labelled as streams."""
    start = body[:64].removeprefix(codecs.BOM_UTF8).lstrip()
    if start.startswith(EVENT_STARTS):
        return True
    return "text/event-stream" in content_type.lower() and not start.startswith((b"{", b"["))


def names_stream(content_type: str) -> bool:
    """Of either form. The type is in lower case."""
    return any(name in content_type for name in ("stream", *_JSON_LINES_TYPES))


def is_json_lines(content_type: str, body: bytes, one_is_enough: bool) -> bool:
    """Whether a line of JSON is followed by more, or stands alone and is labelled as a stream."""
    first, _, rest = body.removeprefix(codecs.BOM_UTF8).strip().partition(b"\n")
    labelled = any(name in content_type.lower() for name in _JSON_LINES_TYPES)
    if not (rest or (labelled and one_is_enough)):
        return False
    return not isinstance(embedded(first.decode(errors="replace")), str)


def json_lines(body: bytes) -> Iterator[ServerEvent]:
    offset = 0
    for line in body.splitlines(keepends=True):
        if data := line.removeprefix(codecs.BOM_UTF8).strip():
            yield ServerEvent(b"", data, offset + len(line.rstrip()))
        offset += len(line)


def events(body: bytes) -> Iterator[ServerEvent]:
    """Unlike a browser, this keeps a last event that lacks its blank line, as real streams do."""
    plain = body.removeprefix(codecs.BOM_UTF8)
    offset = end = len(body) - len(plain)
    name = b""
    data: list[bytes] = []
    for whole in plain.splitlines(keepends=True):
        line = whole.rstrip(b"\r\n")
        field, _, value = line.partition(b":")
        if field == b"data":
            data.append(value.removeprefix(b" "))
            end = offset + len(line)
        elif field == b"event":
            name = value.strip()
        elif not line:
            if data:
                yield ServerEvent(name, b"\n".join(data), end)
            name, data = b"", []
        offset += len(whole)
    if data:
        yield ServerEvent(name, b"\n".join(data), end)
