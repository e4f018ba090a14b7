"""The rows of a rollout's outcomes, labels and clicks, and of each event's feed.

An event is stored as its `event_key`. Release 0.1.0 stored it as it was posted, so reads allow for
other spellings.

A row counts once a feed has reached its serial. So a large post is written in many transactions,
and takes effect whole with the last, which moves the feeds. The next post deletes the rows of one
that never got that far.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from hashlib import blake2b
from typing import Any

import msgspec
from sqlalchemy import bindparam, delete, func, select

from rampgate.attribution.outcomes import (
    FeedPosition,
    Outcome,
    advance_feeds,
    event_key,
    unit_of,
    unknown_events,
)
from rampgate.attribution.storage import Amounts, NewOutcomes, OutcomeReader, RequestOutcome
from rampgate.metrics.label import kept_label
from rampgate.responses.interleave import item_id
from rampgate.responses.json_documents import number
from rampgate.routing import unit_key
from rampgate.spec.state import Run
from rampgate.store.bulk import Upsert, among, fetch_tuples, table_of
from rampgate.store.database import LongWrite, StoreUnavailable, Transaction
from rampgate.store.tables import FeedRow, OutcomeRow

ROWS_A_STEP = 2000

_outcomes = table_of(OutcomeRow)
_feeds = table_of(FeedRow)
_OWN_FEEDS = _feeds.c.rollout == bindparam("owner")
_LAST_SERIAL = select(func.max(_feeds.c.serial)).where(_OWN_FEEDS)
# The addition keeps a planner from walking all of the rollout's outcomes by primary key.
_OWN = _outcomes.c.rollout + 0 == bindparam("owner")
_AS_KEY = func.lower(func.replace(_outcomes.c.event, " ", "")) == bindparam("key")
_COUNTS = _outcomes.c.serial + 0 <= _LAST_SERIAL.scalar_subquery()
_OF_EVENT = (_OWN, _COUNTS, _outcomes.c.event.in_([bindparam("key"), bindparam("event")]) | _AS_KEY)
_UNTIMED = _outcomes.c.time == _outcomes.c.received
_TOKENS = select(*_outcomes.c["token", "proof"]).where(among(_outcomes.c.token, "keys"), _OWN)
_BY_UNIT = select(*_outcomes.c["unit", "time", "amount", "serial"], _UNTIMED).where(
    among(_outcomes.c.unit, "keys"),
    *_OF_EVENT,
    (_outcomes.c.time <= bindparam("until")) | _UNTIMED,
    _outcomes.c.amount.is_not(None),
)
_ONE_MORE = (
    select(_outcomes.c.unit)
    .where(among(_outcomes.c.unit, "keys"), _OWN)
    .offset(bindparam("count"))
    .limit(1)
)
_BY_REQUEST = select(*_outcomes.c["serial", "request", "time", "amount", "truth", "item"]).where(
    among(_outcomes.c.request, "keys"), *_OF_EVENT
)
_ARRIVED = select(*_outcomes.c["event", "time", "unit", "request"], _UNTIMED).where(
    _outcomes.c.rollout == bindparam("owner"),
    _outcomes.c.serial > bindparam("after"),
    _outcomes.c.serial <= bindparam("until"),
)
_ADD = Upsert(
    OutcomeRow, "rollout serial event time received amount truth unit request item token proof"
)
_OF_ROLLOUT = _outcomes.c.rollout == bindparam("owner")
_LAST_ROW = (
    select(*_outcomes.c["serial", "received"])
    .where(_OF_ROLLOUT)
    .order_by(_outcomes.c.serial.desc())
    .limit(1)
)
_DROP_AFTER = delete(_outcomes).where(_OF_ROLLOUT, _outcomes.c.serial > bindparam("after"))
_FEEDS = select(*_feeds.c["event", "time", "serial"]).where(
    _OWN_FEEDS, _feeds.c.event.in_(bindparam("events", expanding=True))
)
_PUT_FEEDS = Upsert(FeedRow, "rollout event time serial", replace="time serial")


def request_key(tx: Transaction, request: str) -> int:
    return unit_key(str(tx.rollout), request.encode())


def append_outcomes(
    write: LongWrite, hash_key: str, run: Run | None, outcomes: Sequence[Outcome], now: float
) -> tuple[int, Counter[str]]:
    """Store those whose ids are new. Gives their number, and the events among them that the run
    has no use for. The rollout is locked on return."""
    counted = StoredOutcomes(write.tx).last_serial()

    def require_unchanged(last_row: tuple[int, float] | None) -> None:
        rows = StoredOutcomes(write.tx)
        if (rows.last_serial(), rows.last_row()) != (counted, last_row):
            raise StoreUnavailable("Another controller stored outcomes at the same time")

    def give_way() -> None:
        last_row = StoredOutcomes(write.tx).last_row()
        if write.give_way():
            require_unchanged(last_row)

    while (last_row := StoredOutcomes(write.tx).last_row()) and last_row[0] > counted:
        after = max(counted, last_row[0] - ROWS_A_STEP)
        write.tx.connection.execute(_DROP_AFTER, {"owner": write.tx.rollout, "after": after})
        give_way()
    stored = 0
    feeds: dict[str, FeedPosition] = {}
    unknown: Counter[str] = Counter()
    for start in range(0, len(outcomes), ROWS_A_STEP):
        if start:
            give_way()
        rows = StoredOutcomes(write.tx)
        first = counted + stored + 1
        new = rows.write_rows(hash_key, run, outcomes[start : start + ROWS_A_STEP], first, now)
        feeds |= rows.feeds({event_key(each.event) for each in new}.difference(feeds))
        feeds |= advance_feeds(feeds, new, first, now)
        unknown.update(unknown_events(new, run.plan) if run else ())
        stored += len(new)
    write.lock_rollout()  # Release 0.1.0 stores outcomes under this lock alone.
    require_unchanged((counted + stored, now) if stored else last_row)
    rollout = write.tx.rollout
    _PUT_FEEDS(write.tx.connection, [(rollout, event, *feed) for event, feed in feeds.items()])
    return stored, unknown


class StoredOutcomes(OutcomeReader):
    def __init__(self, tx: Transaction) -> None:
        self._tx = tx

    def write_rows(
        self, hash_key: str, run: Run | None, outcomes: Sequence[Outcome], first: int, now: float
    ) -> list[Outcome]:
        """Write those whose ids are new, from the serial `first`, and return them."""
        tx = self._tx
        secret = hash_key.encode()
        tokens = [None if each.id is None else _token(secret, each.id) for each in outcomes]
        keys = sorted(token[0] for token in tokens if token)
        seen = set(self._fetch(_TOKENS, keys=keys) if keys else ())
        stored = []
        rows: list[tuple[Any, ...]] = []
        for outcome, token in zip(outcomes, tokens, strict=True):
            if token in seen:
                continue
            if token:
                seen.add(token)
            unit = unit_of(outcome, run)
            hashed = None if unit is None else unit_key(hash_key, unit)
            truth = request = None
            if outcome.request is not None:
                truth = msgspec.json.encode(kept_label(outcome.value))
                request = request_key(tx, outcome.request)
            indexed, proof = token or (None, None)
            stored.append(outcome)
            rows.append((
                tx.rollout, first + len(rows), event_key(outcome.event), float(outcome.time),
                float(now), number(outcome.value), truth, hashed, request,
                outcome.item and item_id(outcome.item), indexed, proof,
            ))  # fmt: skip
        _ADD(tx.connection, rows)
        return stored

    def last_row(self) -> tuple[int, float] | None:
        """Its serial and its time of arrival, whether or not it counts yet."""
        return next(iter(self._fetch(_LAST_ROW)), None)

    def last_serial(self) -> int:
        return self._fetch(_LAST_SERIAL)[0][0] or 0

    def request_key(self, request: str) -> int:
        return request_key(self._tx, request)

    def feeds(self, events: Collection[str]) -> dict[str, FeedPosition]:
        found: dict[str, FeedPosition] = {}
        spellings = list({*events, *map(event_key, events)})
        for event, time, serial in self._fetch(_FEEDS, events=spellings):
            other = found.get(event_key(event), FeedPosition(time, serial))
            latest = FeedPosition(max(time, other.alive_until), max(serial, other.serial))
            found[event_key(event)] = latest
        return {event: found[event_key(event)] for event in events if event_key(event) in found}

    def by_unit(self, event: str, units: Collection[int], until: float) -> dict[int, Amounts]:
        rows = self._fetch(_BY_UNIT, **_named(event), keys=sorted(units), until=until)
        found = defaultdict(list)
        for row in rows:
            found[row[0]].append(row[1:])
        return found

    def exceed(self, units: Collection[int], count: int) -> bool:
        return bool(self._fetch(_ONE_MORE, keys=sorted(units), count=count))

    def by_request(self, event: str, requests: Collection[int]) -> list[RequestOutcome]:
        rows = self._fetch(_BY_REQUEST, **_named(event), keys=sorted(requests))
        return [RequestOutcome(*row[1:]) for row in sorted(rows)]

    def arrived(self, after: int, until: int) -> NewOutcomes:
        found = defaultdict(list)
        for row in self._fetch(_ARRIVED, after=after, until=until):
            found[event_key(row[0])].append(row[1:])
        return found

    def _fetch(self, query: Any, **wanted: Any) -> list[Any]:
        return fetch_tuples(self._tx.connection, query, owner=self._tx.rollout, **wanted)


def _named(event: str) -> dict[str, str]:
    return {"event": event, "key": event_key(event)}


def _token(secret: bytes, id: str) -> tuple[int, int]:
    """128 bits, of which half are indexed: with 64, one of a few billion ids would be dropped."""
    digest = blake2b(id.encode(), key=secret, digest_size=16).digest()
    return int.from_bytes(digest[:8], signed=True), int.from_bytes(digest[8:], signed=True)
