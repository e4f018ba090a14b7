"""Server-sent events."""

import codecs
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple


class ServerEvent(NamedTuple):
    name: bytes
    data: bytes
    end: int
    """The offset at which its last line of data ends."""


@dataclass(slots=True)
class AssembledStream:
    """A stream, as far as it has been put together."""

    document: Any = None
    first_token: int | None = None
    """The offset at which the first event with any output ends."""
    finished: bool = False
    error: str | None = None

    def saw_token(self, event: ServerEvent) -> None:
        if self.first_token is None:
            self.first_token = event.end


def is_stream(content_type: str, body: bytes) -> bool:
    """By the body, since servers mislabel streams, and send whole errors labelled as streams."""
    start = body[:64].removeprefix(codecs.BOM_UTF8).lstrip()
    if start.startswith((b"data:", b"event:")):
        return True
    return "text/event-stream" in content_type.lower() and not start.startswith((b"{", b"["))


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
