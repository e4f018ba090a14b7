"""How a call ended, as far as that can be told at once: by its status, its kind and its bytes."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from rampgate.responses.streams import names_stream
from rampgate.router.answer_kinds import AnswerKind, AnswerKinds, kind_of_answer
from rampgate.router.body_tests import may_have_ended
from rampgate.router.calls import BackendCall
from rampgate.router.exchange import header, is_compressed

Ending = Literal["succeeded", "failed", "abandoned", "unread"]
"""The fields of `Endings`."""

_MOST_STALLED = 0.25
"""The part of a call's time that the router may have stood still, before it takes the blame."""


class CallEnding(NamedTuple):
    ending: Ending
    in_body: bool = False
    """It is unread until the scorer has read the body."""
    status: int = 0
    """For a failure by its status alone, which a policy need not count as an error."""

    def error_value(self, statuses: frozenset[int]) -> float | None:
        """Its value on an errors metric that counts these statuses."""
        if self.status:
            return float(self.status in statuses)
        return {"succeeded": 0.0, "failed": 1.0}.get(self.ending)


SUCCEEDED = CallEnding("succeeded")
FAILED = CallEnding("failed")
ABANDONED = CallEnding("abandoned")
UNREAD = CallEnding("unread")
IN_BODY = CallEnding("unread", in_body=True)


def ending_of(
    call: BackendCall,
    failing: frozenset[int],
    kinds: AnswerKinds,
    is_plain: Callable[[bytes], bool] | None,
) -> CallEnding:
    """It adds a whole answer to its version's `kinds`. `failing` are the statuses that some errors
    metric counts. `is_plain` tests a body, and is None where the protocol has every one read."""
    if call.status >= 400 or call.status in failing:
        return FAILED if call.failure else CallEnding("failed", status=call.status)
    if call.failure or call.abandoned:
        return _cut_short(call)
    if call.request.websocket or call.request.method == b"HEAD":
        return SUCCEEDED
    body = call.body
    content_type = header(call.response_headers, "content-type").lower()
    compressed = is_compressed(call.response_headers)
    kind = kind_of_answer(call.status, content_type, body, compressed)
    kinds.add(call.request.target, kind)
    usual = kinds.is_like_stable(call.request.target, kind)
    if usual is False:
        return FAILED
    if is_plain is None and call.status < 300:
        return IN_BODY
    if usual is None:
        return UNREAD
    if is_plain is None or kind in (AnswerKind.REDIRECT, AnswerKind.EMPTY, AnswerKind.BINARY):
        return SUCCEEDED
    streamed = names_stream(content_type)
    needs_reading = streamed or compressed or call.status == 202 or not is_plain(body)
    return IN_BODY if needs_reading else SUCCEEDED


def _cut_short(call: BackendCall) -> CallEnding:
    if call.excused or call.stalled > _MOST_STALLED * (call.seconds + call.stalled):
        return UNREAD
    if call.failure:
        return FAILED
    if not call.pieces or call.status >= 300:
        return ABANDONED
    may_be_whole = is_compressed(call.response_headers) or may_have_ended(call.body)
    return IN_BODY if may_be_whole else ABANDONED
