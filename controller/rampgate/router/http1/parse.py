"""Reads the heads of requests and responses, and chunked bodies.

One pattern cuts out the few headers that concern a proxy, and llhttp checks both those and the
rest. The rest pass as the bytes they came in, with no Python call for each of them.
"""

import re
from collections import defaultdict
from functools import lru_cache
from typing import NoReturn
from urllib.parse import quote

from httptools import HttpParserError, HttpParserUpgrade, HttpRequestParser, HttpResponseParser
from msgspec import Struct

from rampgate.router import limits
from rampgate.router.exchange import UNSTATED, HttpError, Request, Response, without_headers

CHUNKED = -2
"""A length. With an UNSTATED one, a request is empty and a response ends with its connection."""

_HOP_HEADERS = "connection content-length keep-alive proxy-connection transfer-encoding upgrade"


def _header_cutter(names: str) -> re.Pattern[bytes]:
    """Finds these headers and the router's own. Group 1 is a well-formed Content-Length's value,
    and group 2 is any other's line. First letters spelt out let the search skip ahead."""
    cut = [*names.split(), "x-rampgate-[^:\r]*"]
    cut += [name.capitalize() for name in cut]
    choices = "|".join(f"{name[0]}(?i:{name[1:]})" for name in cut)
    length = r"[cC](?i:ontent-length):[ \t]*+([0-9]{1,18}+) *+(?=\r)"
    return re.compile(rf"\r\n(?:{length}|((?:{choices}):[^\r]*+))".encode())


_REQUEST_CUTTER = _header_cutter(f"{_HOP_HEADERS} host te expect proxy-authorization")
_RESPONSE_CUTTER = _header_cutter(f"{_HOP_HEADERS} proxy-authenticate")
_FRAMING_HEADER = re.compile(rb"\n(content-length|transfer-encoding):", re.IGNORECASE)
_ABSOLUTE = re.compile(rb"https?://[^/?#]*/?", re.IGNORECASE)
_TARGET = re.compile(rb" [^ \r]*")
_STATUS_LINE = re.compile(rb"HTTP/1\.([01]) ([1-9]\d\d)( [\t -~\x80-\xff]*)?(?=\r)")
_OK = b"HTTP/1.1 200 OK"
_SLASH = ord("/")
_ASCII = bytes(range(128))


class Http1Request(Request):
    keep_alive: bool = True
    expects_continue: bool = False
    legacy: bool = False
    """HTTP/1.0, which knows neither chunks nor interim responses."""


class Http1Response(Response, gc=False):
    keep_alive: bool


class _HopHeaders(Struct, frozen=True):
    """What the headers that were cut out say."""

    length_at: int
    """Where the Content-Length is among the pieces that the pattern makes. 0 if there is none."""
    other_length: int
    hosts: int
    host: bytes
    close: bool
    keep_alive: bool
    named: frozenset[bytes]
    """Further headers that are for this hop only."""
    websocket: bool
    expects_continue: bool
    preview: bytes
    via: bytes


def parse_request(head: bytes) -> Http1Request:
    """`head` ends with the empty line."""
    parts = _REQUEST_CUTTER.split(head if head.isascii() else _escaped(head))
    hop = _hop_headers(tuple(parts[2::3]))
    kept = b"".join(parts[::3])
    try:
        _requests.feed(kept)
    except (HttpParserError, HttpParserUpgrade) as error:
        _requests.refuse(error)
    line = kept.partition(b"\r")[0]
    try:
        method, target, version = line.split(b" ")
    except ValueError:
        raise HttpError(400, "the request line is not valid HTTP") from None
    length = int(parts[hop.length_at]) if hop.length_at else hop.other_length
    websocket = hop.websocket and length in (0, UNSTATED)
    headers = kept[len(line) : -4]
    request = Http1Request(
        method, target, headers, length, websocket, hop.preview, hop.via, hop.host
    )
    if hop.close or hop.expects_continue:
        request.keep_alive = not hop.close
        request.expects_continue = hop.expects_continue
    if version != b"HTTP/1.1" or hop.hosts != 1:
        _read_as_legacy(request, version, hop)
    if target[0] != _SLASH:
        request.target = _origin_form(method, target)
    if hop.named:
        request.headers = without_headers(headers, hop.named)
    return request


def json_post(path: str, body: bytes) -> Request:
    """A request of the router's own, held to the same rules as a client's."""
    if not path.isprintable():
        raise HttpError(400, "the path holds a line break or a control character")
    head = f"POST {path} HTTP/1.1\r\nHost: -\r\nContent-Type: application/json\r\n\r\n"
    request = parse_request(head.encode())
    request.body = body
    request.length = len(body)
    return request


def _read_as_legacy(request: Http1Request, version: bytes, hop: _HopHeaders) -> None:
    if version not in (b"HTTP/1.0", b"HTTP/1.1"):
        raise HttpError(505, "only HTTP/1.1 and HTTP/1.0 are served")
    if version == b"HTTP/1.1" or hop.hosts > 1:
        raise HttpError(400, "the request needs exactly one Host header")
    if hop.other_length == CHUNKED:
        raise HttpError(400, "HTTP/1.0 has no chunked coding")
    request.legacy = True
    request.expects_continue = request.websocket = False
    request.keep_alive &= hop.keep_alive


def _origin_form(method: bytes, target: bytes) -> bytes:
    if method == b"OPTIONS" and target == b"*":
        return target
    authority = _ABSOLUTE.match(target)
    if authority is None:
        raise HttpError(400, "the request names no path; this is not a forward proxy")
    return b"/" + target[authority.end() :]


def parse_response(head: bytes) -> Http1Response:
    """`head` ends with the empty line. The length is the one that the headers state."""
    parts = _RESPONSE_CUTTER.split(head)
    hop = _hop_headers(tuple(parts[2::3]))
    kept = b"".join(parts[::3])
    keep_alive = not hop.close
    if kept.startswith(b"HTTP/1.1 200 OK\r"):
        status = 200
        status_line = _OK
    elif line := _STATUS_LINE.match(kept):
        status = int(line[2])
        if status == 407:  # It is addressed to the router, and no client could answer it.
            raise HttpError(502, "a proxy on the way asks for credentials")
        status_line = b"HTTP/1.1" + line[0][8:]
        keep_alive &= line[1] == b"1" or hop.keep_alive
    else:
        raise HttpError(502, "the answer's status line is not valid HTTP/1.1 or HTTP/1.0")
    headers = kept[len(status_line) : -4]
    try:
        # A 101 would stop llhttp, so it is shown only the headers.
        _responses.feed(_OK + headers + b"\r\nContent-Length: 0\r\n\r\n")
    except HttpParserError as error:
        _responses.refuse(error)
    length = int(parts[hop.length_at]) if hop.length_at else hop.other_length
    if hop.named:
        headers = without_headers(headers, hop.named)
    return Http1Response(status, headers, length, status_line, keep_alive)


@lru_cache(256)
def _hop_headers(lines: tuple[bytes | None, ...]) -> _HopHeaders:
    """None stands for a Content-Length. Less its value, these lines hardly ever change."""
    written = [line or b"Content-Length: 1" for line in lines]
    check_syntax(b"\r\n".join([b"POST / HTTP/1.1", *written, b"\r\n"]))
    values: dict[bytes, list[bytes]] = defaultdict(list)
    for name, _, value in (line.partition(b":") for line in lines if line):
        values[name.lower()].append(value.strip())

    def words(name: bytes) -> list[bytes]:
        return [word.strip() for value in values[name] for word in value.lower().split(b",")]

    codings = words(b"transfer-encoding")
    options = frozenset(words(b"connection"))
    if values[b"content-length"] or (codings and (codings != [b"chunked"] or None in lines)):
        raise HttpError(400, "a body needs one Content-Length, or else only the chunked coding")
    return _HopHeaders(
        length_at=1 + 3 * lines.index(None) if None in lines else 0,
        other_length=CHUNKED if codings else UNSTATED,
        hosts=len(values[b"host"]),
        host=b",".join(values[b"host"]),
        close=b"close" in options,
        keep_alive=b"keep-alive" in options,
        named=options - {b"close", b"keep-alive", b"upgrade"},
        # Any other upgrade, such as h2c, is an offer that a server may pass over.
        websocket=b"upgrade" in options and words(b"upgrade") == [b"websocket"],
        expects_continue=words(b"expect") == [b"100-continue"],
        preview=b",".join(values[b"x-rampgate-preview"]),
        via=b",".join(values[b"x-rampgate-via"]),
    )


def check_syntax(head: bytes) -> None:
    """Refuse a request's head, or the start of one, that is not strictly HTTP."""
    try:
        HttpRequestParser(None).feed_data(_escaped(head))
    except HttpParserUpgrade:
        pass
    except HttpParserError as error:
        raise _invalid(error) from None


def _escaped(head: bytes) -> bytes:
    """curl leaves UTF-8 in a query unescaped, which llhttp and many backends refuse."""
    return _TARGET.sub(lambda found: quote(found[0], safe=_ASCII).encode(), head, count=1)


def _invalid(error: Exception) -> HttpError:
    return HttpError(400, f"the message is not valid HTTP: {error}")


class _HeadChecker:
    """Has llhttp check heads that have no body. One parser serves them all, since making one costs
    more than using it."""

    def __init__(self, kind: type[HttpRequestParser | HttpResponseParser]) -> None:
        self._kind = kind
        self._renew()

    def _renew(self) -> None:
        parser = self._kind(None)
        parser.set_dangerous_leniencies(lenient_keep_alive=True)  # To go on after an HTTP/1.0 head.
        self.feed = parser.feed_data

    def refuse(self, error: Exception) -> NoReturn:
        """`feed` has raised. Only CONNECT is still an upgrade once that header is cut out."""
        self._renew()
        if isinstance(error, HttpParserUpgrade):
            raise HttpError(400, "this is not a forward proxy")
        raise _invalid(error)


_requests = _HeadChecker(HttpRequestParser)
_responses = _HeadChecker(HttpResponseParser)


class _ChunkEvents:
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
        self._events = _ChunkEvents()
        self._feed = HttpResponseParser(self._events).feed_data
        self._feed(b"HTTP/1.1 200 \r\nTransfer-Encoding: chunked\r\n\r\n")
        self._events.trailers.clear()
        self._overhead = 0
        self.rest: bytes | None = None
        """Once the body has ended, what followed it."""

    def request_trailers(self) -> bytes:
        """Those that may be passed on to a backend."""
        return _REQUEST_CUTTER.sub(b"", self._trailers())

    def _trailers(self) -> bytes:
        return b"".join(self._events.trailers)

    def read(self, data: bytes) -> bytes:
        """The content within these bytes."""
        events = self._events
        try:
            if data[0] > 13 and data.find(b"\r\n\r\n") < 0:  # No empty line can end here.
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
        if not content:
            self._overhead += len(data) - len(self.rest or b"")
        trailer_size = 0 if self.rest is None else len(self._trailers())
        if max(self._overhead, trailer_size) > limits.HEAD:
            raise HttpError(431, f"the trailers are larger than {limits.HEAD // 1024} KiB")
        return content

    def _feed_to_the_end(self, data: bytes) -> None:
        """httptools does not say where a message ended, so stop at each place where it could:
        after an empty line, which may have begun in the read before."""
        view = memoryview(data)
        start = 0
        while start < len(data):
            end = data.find(b"\n", start, 3) + 1
            if not end:
                blank = data.find(b"\r\n\r\n", max(start - 2, 0))
                end = len(data) if blank < 0 else blank + 4
            self._feed(view[start:end])
            if self._events.done:
                if _FRAMING_HEADER.search(self._trailers()):
                    raise HttpError(400, "a trailer may not say how the body is framed")
                self.rest = data[end:]
                return
            start = end
