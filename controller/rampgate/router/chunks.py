"""The chunked transfer coding."""

import re

from httptools import HttpParserError, HttpResponseParser

from rampgate.router import limits
from rampgate.router.http1.parse import HttpError

_OPENING = b"HTTP/1.1 200 \r\nTransfer-Encoding: chunked\r\n\r\n"
_FRAMING = re.compile(rb"\n(content-length|transfer-encoding):", re.IGNORECASE)


def chunk(data: bytes) -> bytes:
    """Nothing for no data, since an empty chunk would end the body."""
    return data and b"%x\r\n%b\r\n" % (len(data), data)


def last_chunk(trailers: bytes = b"") -> bytes:
    return b"0%b\r\n\r\n" % trailers


class _Events:
    """What llhttp finds. Apart from the reader, so that the parser is in no reference cycle."""

    __slots__ = ("done", "on_body", "pieces", "trailers")

    def __init__(self) -> None:
        self.pieces: list[bytes] = []
        self.on_body = self.pieces.append
        self.trailers: list[bytes] = []
        self.done = False

    def on_header(self, name: bytes, value: bytes) -> None:
        self.trailers.append(b"\r\n%b: %b" % (name, value))

    def on_message_complete(self) -> None:
        self.done = True


class ChunkReader:
    """Reads one chunked body."""

    __slots__ = ("_events", "_feed", "_overhead", "rest")

    def __init__(self) -> None:
        self._events = _Events()
        self._feed = HttpResponseParser(self._events).feed_data
        self._feed(_OPENING)
        self._events.trailers.clear()
        self._overhead = 0
        self.rest: bytes | None = None
        """Once the body has ended, what followed it."""

    @property
    def trailers(self) -> bytes:
        return b"".join(self._events.trailers)

    def read(self, data: bytes) -> bytes:
        """The content within these bytes."""
        events = self._events
        try:
            if data[0] > 13 and data.find(b"\r\n\r\n") < 0:
                self._feed(data)
            else:
                self._feed_to_the_end(data)
        except HttpParserError as error:
            raise HttpError(400, f"the chunked body is not valid: {error}") from None
        content = b"".join(events.pieces)
        events.pieces.clear()
        if content and not events.trailers:
            self._overhead = 0
            return content
        self._overhead += 0 if content else len(data) - len(self.rest or b"")
        if self._overhead > limits.HEAD or (
            self.rest is not None and len(self.trailers) > limits.HEAD
        ):
            raise HttpError(431, f"the trailers are larger than {limits.HEAD // 1024} KiB")
        return content

    def _feed_to_the_end(self, data: bytes) -> None:
        """httptools does not say where a message ended, so stop at each place where it could:
        after an empty line, which may have begun in the read before."""
        start, view = 0, memoryview(data)
        while start < len(data):
            end = data.find(b"\n", start, 3) + 1
            if not end:
                blank = data.find(b"\r\n\r\n", max(start - 2, 0))
                end = len(data) if blank < 0 else blank + 4
            self._feed(view[start:end])
            if self._events.done:
                if _FRAMING.search(self.trailers):
                    raise HttpError(400, "a trailer may not say how the body is framed")
                self.rest = data[end:]
                return
            start = end
