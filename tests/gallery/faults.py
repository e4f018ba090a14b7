"""The table of faults: each way in which a candidate can be broken, and what guards against it."""

import gzip
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from tests.gallery.protocols import JSON, Answer, Protocol
from tests.support.sockets import chunk, response

LATENCY_MARGIN = 0.5
"""In seconds, for every latency guardrail: far above the noise of a busy machine."""

_LAST_CHUNK = chunk(b"")
_PAGE = b"<!DOCTYPE html><html><body><h1>Please sign in</h1></body></html>"
_TRACEBACK = b'Traceback (most recent call last):\n  File "serve.py"\nRuntimeError: out of memory'


@dataclass(frozen=True)
class Reply:
    """What a model puts on the wire, and what it does next."""

    data: bytes = b""
    then: str = "go on"
    """Or `close`, `reset`, `hang`, or `trickle`, which hangs after a few more bytes."""
    delay: float = 0.0
    client_leaves: bool = False
    """The client gives up once the model hangs."""


@dataclass(frozen=True)
class Fault:
    name: str
    reply: Callable[[Protocol, Answer], Reply]
    needs: tuple[str, ...] = ()
    """The traits of the protocols in which it can happen."""
    rolled_back_by: tuple[str, ...] = ("errors",)
    held_by: tuple[str, ...] = ()
    """The guardrails that cannot tell how bad it is, and so only never clear."""
    timeout: str = "5m"


def head(content_type, extra=""):
    lines = f"Content-Type: {content_type}\r\n{extra}Transfer-Encoding: chunked"
    return f"HTTP/1.1 200 OK\r\n{lines}\r\n\r\n".encode()


def framed(protocol, pieces, extra=""):
    """A 200 that is faultless as HTTP."""
    if not protocol.streams:
        return Reply(response(b"".join(pieces), extra=extra))
    return Reply(head(protocol.content_type, extra) + b"".join(map(chunk, pieces)) + _LAST_CHUNK)


def sound(protocol, answer):
    return framed(protocol, protocol.pieces(answer))


def opening(protocol, answer):
    """The pieces of about the first half of an answer."""
    pieces = protocol.pieces(answer)
    return pieces[: len(pieces) // 2] or [pieces[0][: len(pieces[0]) // 2]]


def always(body, status=200, kind=JSON, extra=""):
    return lambda protocol, answer: Reply(response(body, status, extra, kind))


def raw(data, then, **more):
    return lambda protocol, answer: Reply(data, then, **more)


def says(**changes):
    return lambda protocol, answer: sound(protocol, replace(answer, **changes))


def after_head(then, **more):
    return lambda protocol, answer: Reply(head(protocol.content_type), then, **more)


def midway(then, **more):
    def reply(protocol, answer):
        begun = b"".join(map(chunk, opening(protocol, answer)))
        return Reply(head(protocol.content_type) + begun, then, **more)

    return reply


def slow(protocol, answer):
    return replace(sound(protocol, answer), delay=3 * LATENCY_MARGIN)


def good_body_bad_status(protocol, answer):
    return Reply(response(b"".join(protocol.pieces(answer)), 500, kind=protocol.content_type))


def wrong_length(by):
    def reply(protocol, answer):
        body = b"".join(protocol.pieces(answer))
        lines = f"Content-Type: {protocol.content_type}\r\nContent-Length: {int(len(body) * by)}"
        return Reply(f"HTTP/1.1 200 OK\r\n{lines}\r\n\r\n".encode() + body, "close")

    return reply


def closes_with_no_length(protocol, answer):
    start = f"HTTP/1.1 200 OK\r\nContent-Type: {protocol.content_type}\r\n\r\n".encode()
    return Reply(start + b"".join(opening(protocol, answer)), "close")


def bad_chunk(protocol, answer):
    return Reply(midway("close")(protocol, answer).data + b"zz\r\nmore\r\n", "close")


def ends_early(protocol, answer):
    return framed(protocol, opening(protocol, answer))


def ends_within_an_event(protocol, answer):
    first, second, *_ = protocol.pieces(answer)
    return framed(protocol, [first, second[:-8]])


def compressed(damage):
    def reply(protocol, answer):
        packed = gzip.compress(b"".join(protocol.pieces(answer)))
        return framed(protocol, [damage(packed)], "Content-Encoding: gzip\r\n")

    return reply


def only_an_error(protocol, answer):
    return framed(protocol, [protocol.encode(protocol.error)])


def compressed_error(protocol, answer):
    packed = gzip.compress(protocol.encode(protocol.error))
    return framed(protocol, [packed], "Content-Encoding: gzip\r\n")


def error_midway(protocol, answer):
    return framed(protocol, [*opening(protocol, answer), protocol.encode(protocol.error)])


def error_then_ends_well(protocol, answer):
    first, *rest = protocol.pieces(answer)
    return framed(protocol, [first, protocol.encode(protocol.error), *rest])


def body(*pieces):
    return lambda protocol, answer: framed(protocol, pieces)


STATUS = [
    *(Fault(f"status {n}", always({"message": "no"}, n)) for n in (400, 401, 404, 429, 500, 503)),
    Fault("status 500 on a good body", good_body_bad_status),
    Fault("status 204", raw(b"HTTP/1.1 204 No Content\r\n\r\n", "go on")),
    Fault("status 304", raw(b"HTTP/1.1 304 Not Modified\r\n\r\n", "go on")),
    Fault("redirects", always(b"", 302, "text/html", "Location: /login\r\n")),
]
TIMING = [
    Fault("hangs before the head", raw(b"", "hang", client_leaves=True)),
    Fault("hangs after the head", after_head("hang", client_leaves=True)),
    Fault("hangs midway", midway("hang", client_leaves=True)),
    Fault("trickles", midway("trickle", client_leaves=True)),
    Fault("times out before the head", raw(b"", "hang"), timeout="300ms"),
    Fault("times out midway", midway("hang"), timeout="300ms"),
    Fault("never begins", raw(b"", "hang"), rolled_back_by=(), held_by=("errors",)),
    Fault("never ends", midway("trickle"), rolled_back_by=(), held_by=("errors",)),
    Fault("slow", slow, rolled_back_by=("latency",)),
]
FRAMING = [
    Fault("closes at once", raw(b"", "close")),
    Fault("resets at once", raw(b"", "reset")),
    Fault("is not HTTP", raw(b"-ERR unknown command\r\n", "close")),
    Fault("closes within the head", raw(b"HTTP/1.1 200 OK\r\nContent-Ty", "close")),
    Fault("closes after the head", after_head("close")),
    Fault("closes midway", midway("close")),
    Fault("resets midway", midway("reset")),
    Fault("bad chunk", bad_chunk),
    Fault("length too long", wrong_length(2)),
    Fault("length too short", wrong_length(0.4)),
    Fault("closes with no length", closes_with_no_length, ("whole",)),
    Fault("closes a stream with no length", closes_with_no_length, ("last event",)),
    Fault("half a body", ends_early, ("whole",)),
    Fault("half a stream", ends_early, ("last event",)),
    Fault("half an event", ends_within_an_event, ("stream",)),
    Fault("gzip cut short", compressed(lambda packed: packed[: len(packed) // 2])),
    Fault("gzip corrupt", compressed(lambda packed: packed[:10] + b"\xff" * 40)),
    Fault("gzip in name only", compressed(gzip.decompress)),
]
_PREDICTIONS = ("drift", "disagreement")
CONTENT = [
    Fault("error in a 200", only_an_error),
    Fault("compressed error in a 200", compressed_error),
    Fault("error as plain JSON", always({"error": {"message": "No capacity"}}), ("stream",)),
    Fault("error midway", error_midway, ("stream",)),
    Fault("error then a good end", error_then_ends_well, ("stream",)),
    Fault("only a detail", always({"detail": "Model is not loaded"})),
    Fault("success false", always({"success": False, "message": "Model is not loaded"})),
    Fault("page", always(_PAGE, kind="text/html")),
    Fault("page under the usual type", body(_PAGE)),
    Fault("traceback", always(_TRACEBACK, kind="text/plain")),
    Fault("binary", always(bytes(range(256)), kind="application/octet-stream")),
    Fault("empty body", body()),
    Fault("only comments", body(b": ping\n\n", b": ping\n\n"), ("stream",)),
    Fault("null", always(b"null")),
    Fault("empty object", always(b"{}")),
    Fault("null prediction", says(score=None), ("kserve", "whole")),
    Fault("NaN prediction", says(score=math.nan), ("kserve", "whole")),
    Fault("aborted", says(ending="aborted"), ("ending",)),
    Fault("unknown ending", says(ending="unknown"), ("ending",)),
    Fault("truncated", says(ending="limit"), ("usage",), ("truncated",)),
    Fault("filtered", says(ending="filtered"), ("usage",), ("refusal",)),
    Fault("refuses", says(text="I'm sorry, but I can't help with that."), ("usage",), ("refusal",)),
    Fault("says nothing", says(text=""), ("usage",), (), held_by=("refusal", "truncated")),
    Fault("constant", says(score=0.005), ("json", "whole"), _PREDICTIONS),
]
COST = [
    Fault("dearer", says(tokens=260), ("usage",), ("cost",)),
    Fault("hides its usage", says(tokens=None), ("anthropic",), (), held_by=("cost",)),
]
FAULTS = [*CONTENT, *COST, *FRAMING, *TIMING, *STATUS]
