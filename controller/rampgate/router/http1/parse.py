"""The first line and the headers of requests and answers.

One pattern cuts out the few headers that concern a proxy, and llhttp checks both those and the
rest. The rest pass as the bytes they came in, with no Python call for each of them.
"""

import re
from collections import defaultdict
from functools import lru_cache
from http import HTTPStatus
from typing import TYPE_CHECKING, NoReturn
from urllib.parse import quote

import msgspec
from httptools import HttpParserError, HttpParserUpgrade, HttpRequestParser, HttpResponseParser
from msgspec import Struct

if TYPE_CHECKING:
    from rampgate.router.upload import Upload

CHUNKED = -1
UNTIL_CLOSE = -2
UNSTATED = -3
"""Lengths of bodies that have no Content-Length. An unstated one is empty."""

WEBSOCKET = b"\r\nConnection: Upgrade\r\nUpgrade: websocket"
OF_THE_BODY = frozenset(
    [b"content-encoding", b"content-md5", b"content-digest", b"digest", b"etag"]
)
"""The headers that are no longer true once a body has been rewritten."""

_OURS = "connection content-length keep-alive proxy-connection transfer-encoding upgrade"


def _fields(names: str) -> re.Pattern[bytes]:
    """Finds these headers and the router's own. Group 1 is a well-formed Content-Length's value,
    and group 2 is any other's line. A first letter spelt out lets the search skip ahead."""
    choices = "|".join(
        f"[{name[0]}{name[0].upper()}](?i:{name[1:]})"
        for name in [*names.split(), "x-rampgate-[^:\r]*"]
    )
    length = r"[cC](?i:ontent-length):[ \t]*+(\d{1,18}) *+(?=\r)"
    return re.compile(rf"\r\n(?:{length}|((?:{choices}):[^\r]*+))".encode())


_REQUEST_FIELD = _fields(f"{_OURS} host te expect proxy-authorization")
_ANSWER_FIELD = _fields(f"{_OURS} proxy-authenticate")
_ABSOLUTE = re.compile(rb"https?://[^/?#]*/?", re.IGNORECASE)
_TARGET = re.compile(rb" [^ \r]*")
_STATUS_LINE = re.compile(rb"HTTP/1\.([01]) ([1-9]\d\d)( [\t -~\x80-\xff]*)?(?=\r|\Z)")
_SLASH = ord("/")
_ASCII = bytes(range(128))


class HttpError(Exception):
    """A message that cannot be passed on."""

    def __init__(self, status: int, reason: str) -> None:
        super().__init__(reason)
        self.status = status


class Request(Struct):
    method: bytes
    target: bytes
    fields: bytes
    """The headers that are passed on, each with the line break before it."""
    length: int
    keep_alive: bool
    expects: bool
    websocket: bool
    preview: bytes
    via: bytes
    """The marks of the routers that it has come through."""
    legacy: bool = False
    """HTTP/1.0, which knows neither chunks nor interim answers."""
    id: bytes = b""
    body: bytes = b""
    upload: "Upload | None" = None
    """Stands in for the body while it arrives, and afterwards if it was too large to keep."""
    trailers: bytes = b""


class Response(Struct, gc=False):
    status: int
    head: bytes
    """The status line and the headers that are passed on, with no line break after the last."""
    length: int
    keep_alive: bool


class _Checker:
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


def _invalid(error: Exception) -> HttpError:
    return HttpError(400, f"the message is not valid HTTP: {error}")


_requests, _answers = _Checker(HttpRequestParser), _Checker(HttpResponseParser)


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


class _Hop(Struct, frozen=True):
    """What the headers that were cut out say."""

    length_at: int
    """Where the Content-Length is among the pieces that the pattern makes. 0 if there is none."""
    chunked: bool
    hosts: int
    close: bool
    keep_alive: bool
    named: frozenset[bytes]
    """Further headers that are for this hop only."""
    websocket: bool
    expects: bool
    preview: bytes
    via: bytes


@lru_cache(256)
def _hop(lines: tuple[bytes | None, ...]) -> _Hop:
    """None stands for a Content-Length. Less its value, these lines hardly ever change."""
    written = [line or b"Content-Length: 1" for line in lines]
    check_syntax(b"\r\n".join([b"POST / HTTP/1.1", *written, b"\r\n"]))
    values: dict[bytes, list[bytes]] = defaultdict(list)
    for name, _, value in (line.partition(b":") for line in lines if line):
        values[name.lower()].append(value.strip())

    def words(name: bytes) -> list[bytes]:
        return [word.strip() for value in values[name] for word in value.lower().split(b",")]

    codings, options = words(b"transfer-encoding"), frozenset(words(b"connection"))
    if values[b"content-length"] or (codings and (codings != [b"chunked"] or None in lines)):
        raise HttpError(400, "a body needs one Content-Length, or else only the chunked coding")
    return _Hop(
        length_at=1 + 3 * lines.index(None) if None in lines else 0,
        chunked=bool(codings),
        hosts=len(values[b"host"]),
        close=b"close" in options,
        keep_alive=b"keep-alive" in options,
        named=options - {b"close", b"keep-alive", b"upgrade"},
        # Any other upgrade, such as h2c, is an offer that a server may pass over.
        websocket=b"upgrade" in options and words(b"upgrade") == [b"websocket"],
        expects=words(b"expect") == [b"100-continue"],
        preview=b",".join(values[b"x-rampgate-preview"]),
        via=b",".join(values[b"x-rampgate-via"]),
    )


def parse_request(head: bytes) -> Request:
    """`head` ends with the empty line."""
    parts = _REQUEST_FIELD.split(head if head.isascii() else _escaped(head))
    kept, hop = b"".join(parts[::3]), _hop(tuple(parts[2::3]))
    try:
        _requests.feed(kept)
    except (HttpParserError, HttpParserUpgrade) as error:
        _requests.refuse(error)
    line = kept.partition(b"\r")[0]
    try:
        method, target, version = line.split(b" ")
    except ValueError:
        raise HttpError(400, "the request line is not valid HTTP") from None
    length = int(parts[hop.length_at]) if hop.length_at else CHUNKED if hop.chunked else UNSTATED
    request = Request(
        method, target, kept[len(line) : -4], length,
        not hop.close, hop.expects, hop.websocket and length in (0, UNSTATED), hop.preview, hop.via,
    )  # fmt: skip
    if version != b"HTTP/1.1" or hop.hosts != 1:
        _read_as_legacy(request, version, hop)
    if target[0] != _SLASH:
        request.target = _origin_form(method, target)
    if hop.named:
        request.fields = without(request.fields, hop.named)
    return request


def _read_as_legacy(request: Request, version: bytes, hop: _Hop) -> None:
    if version not in (b"HTTP/1.0", b"HTTP/1.1"):
        raise HttpError(505, "only HTTP/1.1 and HTTP/1.0 are served")
    if version == b"HTTP/1.1" or hop.hosts > 1:
        raise HttpError(400, "the request needs exactly one Host header")
    if hop.chunked:
        raise HttpError(400, "HTTP/1.0 has no chunked coding")
    request.legacy, request.expects, request.websocket = True, False, False
    request.keep_alive &= hop.keep_alive


def _origin_form(method: bytes, target: bytes) -> bytes:
    if method == b"OPTIONS" and target == b"*":
        return target
    if not (authority := _ABSOLUTE.match(target)):
        raise HttpError(400, "the request names no path; this is not a forward proxy")
    return b"/" + target[authority.end() :]


def parse_answer(head: bytes) -> Response:
    """`head` ends with the empty line. The length is the one that the headers state."""
    parts = _ANSWER_FIELD.split(head)
    kept, hop = b"".join(parts[::3])[:-4], _hop(tuple(parts[2::3]))
    status, keep_alive, checked = 200, not hop.close, kept
    if not kept.startswith(b"HTTP/1.1 200 OK\r"):
        if not (line := _STATUS_LINE.match(kept)):
            raise HttpError(502, "the answer's status line is not valid HTTP/1.1 or HTTP/1.0")
        status, keep_alive = int(line[2]), keep_alive and (line[1] == b"1" or hop.keep_alive)
        # A 101 would stop llhttp, so it is shown only the headers.
        kept, checked = b"HTTP/1.1" + kept[8:], b"HTTP/1.1 200 OK" + kept[line.end() :]
    try:
        _answers.feed(checked + b"\r\nContent-Length: 0\r\n\r\n")
    except HttpParserError as error:
        _answers.refuse(error)
    length = int(parts[hop.length_at]) if hop.length_at else CHUNKED if hop.chunked else UNTIL_CLOSE
    return Response(status, without(kept, hop.named) if hop.named else kept, length, keep_alive)


def without(fields: bytes, names: frozenset[bytes]) -> bytes:
    lines = fields.split(b"\r\n")
    return b"\r\n".join(line for line in lines if line.partition(b":")[0].lower() not in names)


@lru_cache(64)
def field_pattern(name: str) -> re.Pattern[bytes]:
    """Finds a header's value, as group 1."""
    return re.compile(rb"\n(?i:%s):[ \t]*([^\r]*)" % re.escape(name.encode()))


def field(fields: bytes, name: str) -> str:
    found = field_pattern(name).search(fields)
    return found[1].decode("latin-1").strip() if found else ""


def passable_trailers(trailers: bytes) -> bytes:
    return _REQUEST_FIELD.sub(b"", trailers)


def own_answer(status: int, reason: str) -> tuple[bytes, bytes]:
    """The head and the body of an error, in a form that the OpenAI and Anthropic clients show."""
    body = msgspec.json.encode({"error": {"type": "rampgate_error", "message": reason}})
    head = (
        f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(body)}"
    )
    return head.encode(), body
