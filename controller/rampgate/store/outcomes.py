"""Finding what applications have reported."""

from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

from msgspec import Struct
from sqlalchemy import bindparam, func, select

from rampgate.routing import unit_key
from rampgate.store.bulk import among, fetch_tuples, table_of
from rampgate.store.database import Transaction
from rampgate.store.tables import FeedRow, OutcomeRow

SKEW = 5.0
"""Seconds by which an application's clock may lag a router's."""

_reports, _feeds = table_of(OutcomeRow), table_of(FeedRow)
# The addition keeps a planner from walking all of the rollout's reports by primary key.
OWN = _reports.c.rollout + 0 == bindparam("owner")
_OF_EVENT = (OWN, _reports.c.event == bindparam("event"))
_BY_UNIT = select(_reports.c.unit, _reports.c.time, _reports.c.amount).where(
    among(_reports.c.unit, "keys"),
    *_OF_EVENT,
    _reports.c.time <= bindparam("until"),
    _reports.c.amount.is_not(None),
)
_BY_REQUEST = select(
    *(_reports.c[name] for name in ("serial", "request", "time", "amount", "truth", "item"))
).where(among(_reports.c.request, "keys"), *_OF_EVENT)
_ARRIVALS = select(_reports.c.event, _reports.c.time, _reports.c.unit, _reports.c.request).where(
    _reports.c.rollout == bindparam("owner"),
    _reports.c.serial > bindparam("after"),
    _reports.c.serial <= bindparam("until"),
)
_OWN_FEEDS = _feeds.c.rollout == bindparam("owner")
_LAST_SERIAL = select(func.max(_feeds.c.serial)).where(_OWN_FEEDS)
_FEEDS = select(_feeds.c.event, _feeds.c.time, _feeds.c.serial).where(
    _OWN_FEEDS, _feeds.c.event.in_(bindparam("events", expanding=True))
)


class FeedPosition(NamedTuple):
    """The newest of one event's reports."""

    time: float
    serial: int


class NewOutcome(Struct, gc=False):
    time: float
    unit: int | None
    request: int | None


class RequestOutcome(Struct, gc=False):
    """A report about one request: a label or a click."""

    serial: int
    request: int
    time: float
    amount: float | None
    truth: bytes
    item: str | None


def request_key(tx: Transaction, request: str) -> int:
    return unit_key(str(tx.rollout), request.encode())


def last_serial(tx: Transaction) -> int:
    return tx.connection.scalar(_LAST_SERIAL, {"owner": tx.rollout}) or 0


def latest(tx: Transaction, events: Collection[str]) -> dict[str, FeedPosition]:
    rows = tx.connection.execute(_FEEDS, {"owner": tx.rollout, "events": list(events)})
    return {event: FeedPosition(time, serial) for event, time, serial in rows.all()}


def by_unit(
    tx: Transaction, event: str, units: Collection[int], until: float
) -> dict[int, list[tuple[float, float]]]:
    """Each unit's times and amounts."""
    wanted = {"owner": tx.rollout, "event": event, "keys": sorted(units), "until": until}
    found = defaultdict(list)
    for unit, time, amount in fetch_tuples(tx.connection, _BY_UNIT, wanted):
        found[unit].append((time, amount))
    return found


def by_request(tx: Transaction, event: str, requests: Collection[int]) -> list[RequestOutcome]:
    """In order of arrival."""
    wanted = {"owner": tx.rollout, "event": event, "keys": sorted(requests)}
    return [
        RequestOutcome(*row) for row in sorted(fetch_tuples(tx.connection, _BY_REQUEST, wanted))
    ]


def arrivals(tx: Transaction, after: int, until: int) -> dict[str, list[NewOutcome]]:
    """By event: the reports in a range of serials."""
    wanted = {"owner": tx.rollout, "after": after, "until": until}
    found = defaultdict(list)
    for event, time, unit, request in fetch_tuples(tx.connection, _ARRIVALS, wanted):
        found[event].append(NewOutcome(time, unit, request))
    return found
