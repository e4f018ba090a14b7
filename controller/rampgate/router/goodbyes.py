"""How the client of a relayed connection is asked to open another, with no request cut.

A gRPC client keeps one connection for days. Unless it is asked to go, it stays with a version that
no longer serves, and loses its calls when the router stops. So the relay adds what the server
itself would send. It reads no more of a connection than it needs to find the place for that.
"""

import re

_HTTP2_PREFACE = b"PRI * HTTP/2.0\r\n"
_TLS_HANDSHAKE = b"\x16\x03"
_REQUEST_LINE = re.compile(rb"[A-Z]+ [^ \r\n]+ HTTP/1\.1\r\n")
_STATUS_LINE = re.compile(rb"HTTP/1\.1 ([0-9]{3})[^\r\n]*\r\n")

_FRAME_HEAD = 9
_HEADERS, _PUSH_PROMISE, _GOAWAY, _CONTINUATION = 1, 5, 7, 9
_END_HEADERS = 4
GOAWAY = bytes([0, 0, 8, _GOAWAY, 0, 0, 0, 0, 0]) + (2**31 - 1).to_bytes(4) + bytes(4)
"""RFC 9113, 6.8: with the highest stream id and no error, every stream under way may finish."""


class Goodbye:
    """For a protocol that has no way to ask."""

    is_possible = False

    def __init__(self) -> None:
        self.wanted = False

    def client_spoke(self) -> None:
        pass

    def added_to(self, data: bytes) -> bytes:
        """The server's next bytes, which may be none, as the client is to get them."""
        return data


class Http1Goodbye(Goodbye):
    """`Connection: close` on the next response."""

    is_possible = True

    def __init__(self) -> None:
        super().__init__()
        self._awaits_response = True

    def client_spoke(self) -> None:
        self._awaits_response = True

    def added_to(self, data: bytes) -> bytes:
        if not (data and self._awaits_response and self.is_possible):
            return data
        self._awaits_response = False
        if not (line := _STATUS_LINE.match(data)):
            return data
        if line[1] == b"101":
            self.is_possible = False
        if not self.wanted or line[1].startswith(b"1"):
            return data
        return line[0] + b"Connection: close\r\n" + data[line.end() :]


class Http2Goodbye(Goodbye):
    """A GOAWAY frame, between two of the server's frames and outside a block of headers."""

    is_possible = True

    def __init__(self) -> None:
        super().__init__()
        self._head = b""
        self._payload_left = 0
        self._may_follow = False  # The server's SETTINGS must come first.
        self._said = False

    def added_to(self, data: bytes) -> bytes:
        position = 0
        while not self._said:
            if self.wanted and self._may_follow and not (self._head or self._payload_left):
                self._said = True
                return data[:position] + GOAWAY + data[position:]
            if position == len(data):
                break
            position = self._read(data, position)
        return data

    def _read(self, data: bytes, position: int) -> int:
        """Goes to the end of a frame's head or payload, or of the data."""
        if self._payload_left:
            step = min(self._payload_left, len(data) - position)
            self._payload_left -= step
            return position + step
        piece = data[position : position + _FRAME_HEAD - len(self._head)]
        self._head += piece
        if len(self._head) == _FRAME_HEAD:
            kind, flags = self._head[3:5]
            has_headers = kind in (_HEADERS, _PUSH_PROMISE, _CONTINUATION)
            self._may_follow = not has_headers or bool(flags & _END_HEADERS)
            self._said = kind == _GOAWAY  # A later one may not name a higher stream.
            self._payload_left = int.from_bytes(self._head[:3])
            self._head = b""
        return position + len(piece)


def goodbye_for(first_bytes: bytes, greeting: bytes) -> Goodbye:
    """By what the client sends first. `greeting` is what the server has sent before that."""
    if first_bytes.startswith(_HTTP2_PREFACE):
        goodbye = Http2Goodbye()
        goodbye.added_to(greeting)
        return goodbye
    return Http1Goodbye() if _REQUEST_LINE.match(first_bytes) else Goodbye()


def is_http2_or_tls(first_bytes: bytes) -> bool:
    return first_bytes.startswith((_HTTP2_PREFACE, _TLS_HANDSHAKE))
