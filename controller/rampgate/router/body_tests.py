"""Cheap tests on a response's bytes, which say whether the scorer must read it.

They decide nothing against a response. Each errs towards having it read.
"""

import re
from collections.abc import Callable
from typing import Any

import msgspec
from msgspec.structs import astuple

_VALIDATED = 4096
"""The longest body that is checked whole. Of a longer one, only the two ends are."""
_LAST_EVENT = 2**16

_MENTIONS_FAILURE = re.compile(
    rb'(?i)"(?:err\w*|detail|exception|traceback)"\s*:\s*(?!\s|null|""|\[\]|0|false)'
    rb'|"(?:success|ok|done)"\s*:\s*false|"status"\s*:\s*"(?:err|fail)|_reason"|[}\]]\s*\n[{\[]'
)
_BAD_STATE = re.compile(
    r"(?i)err|fail|fatal|exception|cancel|abort|time|unavail|queue|pending|progress|process|start"
    r"|running|^[45]\d\d$"
)
_BLANKS = (b'"error"', b"null", b"NaN", b"[]", b"{}", b'""', b'" "')
_VALUE = rb'(?:[-\dtf]|"\s*+(?:[^"\\]|\\[^nrt])(?:[^"\\]|\\.){0,64}+(?!"\s*:))'
_FIRST_VALUE = re.compile(rb'\s*:\s*+((?:[\[{\s]|"[^"]*+"\s*:)*+)' + _VALUE)
_UNNAMED = {
    "[]number": re.compile(rb"\[[\[\s]*+-?\d"),
    "[]boolean": re.compile(rb"\[[\[\s]*+[tf]"),
    "[]text": re.compile(rb'\[[\[\s]*+"[^"\s\\]'),
}
_STREAM_END = re.compile(
    rb"\[DONE\]|message_stop|response\.(?:completed|failed|incomplete|cancelled)|event: ?error"
    rb'|"error"\s*:\s*(?!\s|null)|"finish_reason"\s*:\s*"\w|"done"\s*:\s*true'
)


class _Envelope(msgspec.Struct, gc=False):
    """The fields by which services say that they failed. Decoding skips all others."""

    error: Any = None
    errors: Any = None
    err: Any = None
    error_code: Any = None
    error_message: Any = None
    errorCode: Any = None
    errorMessage: Any = None
    Error: Any = None
    detail: Any = None
    exception: Any = None
    traceback: Any = None
    finish_reason: Any = None
    stop_reason: Any = None
    done_reason: Any = None
    choices: Any = None
    details: Any = None
    success: Any = True
    ok: Any = True
    done: Any = True
    status: Any = None
    state: Any = None
    code: Any = None
    status_code: Any = None
    statusCode: Any = None
    type: Any = None
    object: Any = None
    event: Any = None


_ERRORS, _FLAGS, _STATES = slice(0, 16), slice(16, 19), slice(19, None)
_SILENT = _Envelope()
_decode_object = msgspec.json.Decoder(_Envelope).decode
_validate = msgspec.json.Decoder(msgspec.Raw).decode


def is_plain_json(body: bytes) -> bool:
    """Whether it is one JSON object or array, with no sign of a failure."""
    if len(body) > _VALIDATED:
        return _has_plain_ends(body[: _VALIDATED // 8].lstrip(), body[-_VALIDATED // 8 :].rstrip())
    try:
        envelope = _decode_object(body)
    except (ValueError, RecursionError):
        return body[:1] == b"[" and is_json(body) and not _MENTIONS_FAILURE.search(body)
    return envelope == _SILENT or not _reports_failure(astuple(envelope))


def is_plain_prediction(body: bytes) -> bool:
    """The same where the prediction inside must not be blank, or itself an error."""
    start = body[:_VALIDATED]
    return is_plain_json(body) and not any(blank in start for blank in _BLANKS)


def field_test(field: str) -> Callable[[bytes], bool] | None:
    """A test that a body has a value in this field of a `Shape`. None if there is no cheap one."""
    if unnamed := _UNNAMED.get(field):
        return lambda body: unnamed.match(body) is not None
    place, named, name = field.partition(".")
    if not named:
        return None
    opening = b"[" if place else b"{"
    key = b'"%b"' % name.encode(errors="replace")

    def holds_value(body: bytes) -> bool:
        at = body.find(key)
        if at < 0 or body[:1] != opening or body.count(b"{", 0, at) != body.count(b"}", 0, at) + 1:
            return False
        value = _FIRST_VALUE.match(body, at + len(key))
        if value is None:
            return False
        nests = value.start(1) < value.end(1) and b'"error' in body
        return not (nests and _MENTIONS_FAILURE.search(body, at, at + _VALIDATED))

    return holds_value


def is_json(body: bytes) -> bool:
    try:
        _validate(body)
    except (ValueError, RecursionError):
        return False
    return True


def _has_plain_ends(start: bytes, end: bytes) -> bool:
    enclosed = start[:1] + end[-1:] in (b"{}", b"[]")
    return enclosed and not _MENTIONS_FAILURE.search(start + end)


def _reports_failure(fields: tuple[Any, ...]) -> bool:
    if any(fields[_ERRORS]) or False in fields[_FLAGS]:
        return True
    return any(state is not None and _BAD_STATE.search(str(state)) for state in fields[_STATES])


def may_have_ended(stream: bytes) -> bool:
    """Client libraries hang up at a stream's last event, or at an error, and have given up on
    nothing."""
    return bool(_STREAM_END.search(stream[-64:]) or _STREAM_END.search(stream[-_LAST_EVENT:]))
