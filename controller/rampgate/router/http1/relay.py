"""Writes the messages that are passed on, and frames their bodies for the next hop."""

from collections.abc import Iterator
from enum import Enum, auto
from http import HTTPStatus

import msgspec

from rampgate.router import limits
from rampgate.router.backends import BackendTarget, earlier_routers
from rampgate.router.exchange import Request, Response
from rampgate.router.forwarding import with_forwarded
from rampgate.router.http1.parse import CHUNKED, Http1Request

WEBSOCKET_HEADERS = b"\r\nConnection: Upgrade\r\nUpgrade: websocket"
BODILESS_STATUSES = (204, 304)
_CHUNKED_HEADER = b"\r\nTransfer-Encoding: chunked"


class Reframing(Enum):
    """How a response's content goes out, where it cannot go as the backend framed it."""

    CHUNKS = auto()
    UNTIL_CLOSE = auto()


def format_request(request: Request, target: BackendTarget, with_body: bool = True) -> bytes:
    """The request's head, and as much of its body as has come."""
    path, headers = request.target, with_forwarded(request)
    if target.edits:
        path = target.path(path)
        headers = target.screened(headers)
    body = request.body if with_body else b""
    if request.upload is not None and request.upload.kept is not None:
        body = request.upload.kept.getvalue()
    if request.length >= 0:
        hop = b"\r\nContent-Length: %d" % request.length
    elif request.length == CHUNKED:
        hop = _CHUNKED_HEADER
        body = request_chunks(request, target, body, done=with_body and request.upload is None)
    else:
        hop = b""
    if request.websocket:
        hop += WEBSOCKET_HEADERS
    if request.via:
        hop += earlier_routers(request)
    return b"".join((
        request.method, b" ", path, b" HTTP/1.1\r\nHost: ", target.host, headers, hop,
        target.request_headers, request.id, b"\r\n\r\n", body,
    ))  # fmt: skip


def body_pieces(request: Request, target: BackendTarget) -> Iterator[bytes]:
    """A large body, framed, in pieces that each take little time to copy or encrypt."""
    body = request.body
    for start in range(0, len(body), limits.BACKLOG):
        piece = body[start : start + limits.BACKLOG]
        done = start + len(piece) == len(body)
        yield request_chunks(request, target, piece, done) if request.length == CHUNKED else piece


def request_chunks(request: Request, target: BackendTarget, content: bytes, done: bool) -> bytes:
    """Chunks are written anew, so a backend never has to read a client's framing."""
    ending = last_chunk(target.screened(request.trailers)) if done else b""
    return chunk(content) + ending


def unsized_framing(request: Http1Request, response: Response) -> tuple[bytes, Reframing | None]:
    """For a response that states no length: the header that frames it, and how its body is sent."""
    if response.status in BODILESS_STATUSES or request.method == b"HEAD":
        return b"", None
    if request.legacy:
        return b"", Reframing.UNTIL_CLOSE
    return _CHUNKED_HEADER, None if response.length == CHUNKED else Reframing.CHUNKS


def format_error(status: int, message: str) -> tuple[bytes, bytes]:
    """The head and the body of an error, in a form that the OpenAI and Anthropic clients show."""
    body = msgspec.json.encode({"error": {"type": "rampgate_error", "message": message}})
    head = (
        f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(body)}"
    )
    return head.encode(), body


def chunk(data: bytes) -> bytes:
    """Nothing for no data, since an empty chunk would end the body."""
    return b"%x\r\n%b\r\n" % (len(data), data) if data else b""


def last_chunk(trailers: bytes = b"") -> bytes:
    return b"0%b\r\n\r\n" % trailers
