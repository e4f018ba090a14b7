"""Reads the outcomes that an application posts: one object, an array, or JSON Lines."""

import codecs
import sys
from collections.abc import Callable, Iterable
from datetime import datetime

import msgspec

from rampgate.attribution import outcomes
from rampgate.attribution.outcomes import Outcome
from rampgate.errors import UserError
from rampgate.routing import unit_text

MAX_BYTES = 32 * 2**20
MAX_OUTCOMES = 200_000
"""Of one request. The limits on an outcome itself are in `attribution.outcomes`."""
_EPOCH_MILLISECONDS = 1e11
"""As seconds this is the year 5138, and as milliseconds 1973."""

Id = str | int | float | None


class PostedOutcome(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    """A mistyped field is refused: `vaule: 0` would otherwise count as a 1."""

    event: str
    unit: Id = None
    value: bool | float | str = 1.0
    time: float | str | None = None
    id: Id = None
    request: str | None = None
    item: Id = None


_decoder = msgspec.json.Decoder(PostedOutcome | list[PostedOutcome])


_Pace = Callable[[range], Iterable[int]]


def parse_outcomes(body: bytes, now: float, in_steps: _Pace = iter) -> list[Outcome]:
    """All of them, or an error that names the first bad one."""
    too_many = UserError(f"One request takes at most {MAX_OUTCOMES:,} outcomes; send several.")
    # Millions of tiny documents would take their memory before they could be counted.
    if body.count(b"{") + body.count(b"[") > 5 * MAX_OUTCOMES:
        raise too_many
    try:
        documents = _decoder.decode_lines(body.removeprefix(codecs.BOM_UTF8))
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise UserError(
            f"{error}. Send {{unit, event, value?, time?, id?}} as one JSON object, an array or "
            "JSON Lines, in UTF-8."
        ) from None
    posted = [p for d in documents for p in (d if isinstance(d, list) else (d,))]
    if not documents:
        raise UserError("The body is empty.")
    if len(posted) > MAX_OUTCOMES:
        raise too_many
    del documents
    posted.reverse()  # Each is freed as it is read.
    parsed = []
    for number in in_steps(range(1, len(posted) + 1)):
        try:
            parsed.append(_outcome(posted.pop(), now))
        except ValueError as error:
            raise UserError(f"Outcome {number}: {error}. Nothing was stored.") from None
    return parsed


def _outcome(posted: PostedOutcome, now: float) -> Outcome:
    unit = unit_text(posted.unit)
    if unit is None and not posted.request:
        raise ValueError("unit must be a text or a whole number, unless a request is named")
    outcome = Outcome(
        unit=unit,
        event=sys.intern(" ".join(posted.event.split())),
        value=_value(posted),
        time=now if posted.time is None else _time(posted.time, now),
        id=outcomes.checked_id("id", posted.id),
        request=outcomes.checked_id("request", posted.request),
        item=outcomes.checked_id("item", posted.item),
    )
    outcomes.check_limits(outcome, now)
    return outcome


def _value(posted: PostedOutcome) -> bool | float | str:
    value = posted.value
    if not isinstance(value, str):
        return value
    if posted.request and len(value) <= outcomes.LONGEST_TEXT:
        return value  # A label's class.
    try:
        return float(value)
    except ValueError:
        raise ValueError(f"value {value!r:.40} is no number, true or false") from None


def _time(given: float | str, now: float) -> float:
    if isinstance(given, str):
        moment = datetime.fromisoformat(given[:64])
        if moment.tzinfo is None:
            raise ValueError(f"time {given[:40]} has no time zone; end it with Z or an offset")
        seconds = moment.timestamp()
    else:
        seconds = given / 1000 if given > _EPOCH_MILLISECONDS else given
    outcomes.check_time(seconds, now, given)
    # Nothing happens after its arrival, so a clock that is this far ahead says nothing.
    return now if seconds > now + outcomes.CLOCK_LAG else seconds
