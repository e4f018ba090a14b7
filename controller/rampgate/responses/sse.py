"""Server-sent events."""

import codecs
from collections.abc import Iterator
from typing import NamedTuple


class ServerEvent(NamedTuple):
    name: bytes
    data: bytes
    end: int
    """The offset at which its last line of data ends."""


def is_stream(content_type: str, body: bytes) -> bool:
    """By the body, since servers mislabel streams, and send whole errors labelled as streams."""
    start = body[:64].removeprefix(codecs.BOM_UTF8).lstrip()
    if start.startswith((b"data:", b"event:")):
        return True
    return "text/event-stream" in content_type.lower() and not start.startswith((b"{", b"["))


def events(body: bytes) -> Iterator[ServerEvent]:
    """Unlike a browser, this keeps a last event that lacks its blank line, as real streams do."""
    plain = body.removeprefix(codecs.BOM_UTF8)
    offset, end, name = len(body) - len(plain), 0, b""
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
