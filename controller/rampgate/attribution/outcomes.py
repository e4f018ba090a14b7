"""An outcome as an application posts it: its limits, whose it is, and what it says of its feed."""

import math
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from msgspec import Struct

from rampgate.responses.json_documents import number
from rampgate.routing import unit_text
from rampgate.spec.policy import PolicySpec
from rampgate.spec.state import Run

LONGEST_EVENT = 256
LONGEST_TEXT = 1024
"""Of an id, a request, an item or a label's class."""
LARGEST_VALUE = 1e15
CLOCK_LEAD = 300.0
"""Seconds by which an application's clock may be ahead of the controller's."""
CLOCK_LAG = 5.0
"""Seconds by which it may be behind a router's."""
MOST_UNKNOWN_EVENTS = 10
"""That an answer or a status names."""
_LONGEST_SHOWN = 64


class Outcome(Struct, gc=False):
    """An event, a label or a click."""

    unit: bytes | None
    """The raw id. Only its keyed hash is stored, as with `id`."""
    event: str
    value: float | str | bool
    """A label's may be a class."""
    time: float
    """Exactly that of its arrival, if it was posted with none."""
    id: str | None = None
    request: str | None = None
    item: str | None = None


@dataclass(frozen=True, slots=True)
class OutcomeCounts:
    stored: int
    duplicate: int
    unknown_events: Mapping[str, int] = field(default_factory=dict)
    """Of those stored, the commonest that the run has no use for."""


class FeedPosition(NamedTuple):
    """How far the outcomes of one event have come."""

    alive_until: float
    serial: int


@lru_cache(maxsize=1024)
def event_key(event: str) -> str:
    """One name for an event, whatever its spaces and case."""
    return unicodedata.normalize("NFC", "".join(event.split()).casefold())


def events_of(plan: PolicySpec) -> set[str]:
    """Those that a metric, a stage or the covariate names, as the plan spells them."""
    sources = [m.outcome or m.label for m in plan.metrics] + [s.interleave for s in plan.stages]
    events = {source.event for source in sources if source}
    if plan.primary and plan.primary.covariate:
        events.add(plan.primary.covariate)
    return events


def unknown_events(outcomes: Sequence[Outcome], plan: PolicySpec) -> Counter[str]:
    known = set(map(event_key, events_of(plan)))
    unknown = (each.event for each in outcomes if event_key(each.event) not in known)
    return Counter(event[:_LONGEST_SHOWN] for event in unknown)


def commonest(events: Counter[str]) -> dict[str, int]:
    return dict(events.most_common(MOST_UNKNOWN_EVENTS))


def check_outcomes(outcomes: Iterable[Outcome], run: Run | None, now: float) -> None:
    """Raises ValueError at the first that is past a limit, or that the run could not count."""
    metrics = run.plan.metrics if run else ()
    added_up = {event_key(metric.outcome.event) for metric in metrics if metric.outcome}
    by_unit: set[str] = set()
    if run and not run.plan.unit.request:
        sources = [m.label for m in run.plan.metrics] + [s.interleave for s in run.plan.stages]
        by_unit = added_up - {event_key(source.event) for source in sources if source}
    for place, outcome in enumerate(outcomes, 1):
        event, value = outcome.event, outcome.value
        try:
            check_limits(outcome, now)
            if outcome.unit is None and event_key(event) in by_unit:
                raise ValueError(f"unit is needed, since a metric counts {event} by unit")
            if isinstance(value, str) and event_key(event) in added_up and number(value) is None:
                raise ValueError(
                    f"value must be a number, true or false, since a metric adds up {event}"
                )
        except ValueError as error:
            raise ValueError(f"Outcome {place}: {error}") from None


def check_limits(outcome: Outcome, now: float) -> None:
    if not (0 < len(outcome.event) <= LONGEST_EVENT and outcome.event.isprintable()):
        raise ValueError(f"event must be 1 to {LONGEST_EVENT} printable characters")
    if outcome.item and "\0" in outcome.item:
        raise ValueError(f"item must be text of at most {LONGEST_TEXT} characters")
    if isinstance(outcome.value, str):
        if len(outcome.value) > LONGEST_TEXT:
            raise ValueError(f"value must be at most {LONGEST_TEXT} characters")
    elif not abs(outcome.value) <= LARGEST_VALUE:  # NaN fails this too.
        raise ValueError(f"value must lie within ±{LARGEST_VALUE:g}")
    check_time(outcome.time, now, outcome.time)


def check_time(seconds: float, now: float, as_given: float | str) -> None:
    if not 0 <= seconds <= now + CLOCK_LEAD:
        raise ValueError(f"time {as_given} is in the future, or before 1970")


def checked_id(name: str, value: object) -> str | None:
    """An outcome's id, request or item, from the JSON value that was posted."""
    if value is None:
        return None
    text = unit_text(value)
    if text is None or len(text) > LONGEST_TEXT:
        raise ValueError(f"{name} must be a whole number or a text of 1 to {LONGEST_TEXT} bytes")
    return text.decode()


def unit_of(outcome: Outcome, run: Run | None) -> bytes | None:
    """Where requests are the units, the request says whose an outcome is. Between runs it stands
    in for a unit that is not named."""
    if outcome.request is None:
        return outcome.unit
    by_request = run.plan.unit.request is not None if run else outcome.unit is None
    return outcome.request.encode() if by_request else outcome.unit


def advance_feeds(
    feeds: Mapping[str, FeedPosition], outcomes: Sequence[Outcome], first_serial: int, now: float
) -> dict[str, FeedPosition]:
    """A feed is alive up to its outcomes' own times: a backfill says nothing about today."""
    newest: dict[str, float] = {}
    serials = {}
    for serial, outcome in enumerate(outcomes, first_serial):
        event = event_key(outcome.event)
        newest[event] = max(outcome.time, newest.get(event, -math.inf))
        serials[event] = serial
    advanced = {}
    for event, time in newest.items():
        before = feeds[event].alive_until if event in feeds else -math.inf
        alive_until = max(min(time + CLOCK_LAG, now), before)
        advanced[event] = FeedPosition(float(alive_until), serials[event])
    return advanced
