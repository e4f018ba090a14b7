"""The outcomes that applications post: one object, an array, or JSON Lines."""

import codecs
import math
import unicodedata
from datetime import datetime

import msgspec

from rampgate.attribution.outcomes import Outcome
from rampgate.errors import UserError
from rampgate.routing import unit_text

MAX_BYTES = 32 * 2**20
MAX_REPORTS = 200_000
MAX_TEXT = 1024
MAX_VALUE = 1e15
CLOCK_SKEW = 300.0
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


def parse_outcomes(body: bytes, now: float) -> list[Outcome]:
    """All of them, or an error that names the first bad one."""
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
    if len(posted) > MAX_REPORTS:
        raise UserError(f"One request takes at most {MAX_REPORTS:,} outcomes; send several.")
    reports = []
    for number, item in enumerate(posted, 1):
        try:
            reports.append(_report(item, now))
        except ValueError as error:
            raise UserError(f"Outcome {number}: {error}. Nothing was stored.") from None
    return reports


def _report(posted: PostedOutcome, now: float) -> Outcome:
    unit = unit_text(posted.unit)
    if unit is None and not posted.request:
        raise ValueError("unit must be a text or a whole number, unless a request is named")
    if not 0 < len(posted.event) <= MAX_TEXT:
        raise ValueError(f"event must have 1 to {MAX_TEXT} characters")
    return Outcome(
        unit=unit,
        event=unicodedata.normalize("NFC", posted.event),
        value=_value(posted),
        time=now if posted.time is None else _time(posted.time, now),
        id=_text("id", posted.id),
        request=_text("request", posted.request),
        item=_text("item", posted.item),
    )


def _text(field: str, value: Id) -> str | None:
    if value is None:
        return None
    text = unit_text(value)
    if text is None or len(text) > MAX_TEXT:
        raise ValueError(f"{field} must be a whole number or a text of 1 to {MAX_TEXT} bytes")
    return text.decode()


def _value(posted: PostedOutcome) -> bool | float | str:
    value = posted.value
    if isinstance(value, str):
        if posted.request and len(value) <= MAX_TEXT:
            return value  # A label's class.
        try:
            value = float(value)
        except ValueError:
            raise ValueError(f"value {posted.value!r:.40} is no number, true or false") from None
    if not (math.isfinite(value) and abs(value) <= MAX_VALUE):
        raise ValueError(f"value must lie within ±{MAX_VALUE:g}")
    return value


def _time(given: float | str, now: float) -> float:
    if isinstance(given, str):
        moment = datetime.fromisoformat(given[:64])
        if moment.tzinfo is None:
            raise ValueError(f"time {given[:40]} has no time zone; end it with Z or an offset")
        seconds = moment.timestamp()
    else:
        seconds = given / 1000 if given > _EPOCH_MILLISECONDS else given
    if not 0 <= seconds <= now + CLOCK_SKEW:
        raise ValueError(f"time {given} is in the future, or before 1970")
    return seconds
