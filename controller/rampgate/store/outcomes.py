"""The rows of a rollout's outcomes, labels and clicks, and of each event's feed.

An event is stored as its `event_key`. Release 0.1.0 stored it as it was posted, so reads allow for
other spellings.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from hashlib import blake2b
from typing import Any

import msgspec
from sqlalchemy import bindparam, func, select

from rampgate.attribution.outcomes import FeedPosition, Outcome, advance_feeds, event_key, unit_of
from rampgate.attribution.storage import Amounts, NewOutcomes, OutcomeReader, RequestOutcome
from rampgate.responses.interleave import item_id
from rampgate.responses.json_documents import number
from rampgate.routing import unit_key
from rampgate.spec.state import Run
from rampgate.store.bulk import Upsert, among, fetch_tuples, table_of
from rampgate.store.database import Transaction
from rampgate.store.tables import FeedRow, OutcomeRow

_outcomes = table_of(OutcomeRow)
_feeds = table_of(FeedRow)
# The addition keeps a planner from walking all of the rollout's outcomes by primary key.
_OWN = _outcomes.c.rollout + 0 == bindparam("owner")
_AS_KEY = func.lower(func.replace(_outcomes.c.event, " ", "")) == bindparam("key")
_OF_EVENT = (_OWN, _outcomes.c.event.in_([bindparam("key"), bindparam("event")]) | _AS_KEY)
_UNTIMED = _outcomes.c.time == _outcomes.c.received
_TOKENS = select(*_outcomes.c["token", "proof"]).where(among(_outcomes.c.token, "keys"), _OWN)
_BY_UNIT = select(*_outcomes.c["unit", "time", "amount", "serial"], _UNTIMED).where(
    among(_outcomes.c.unit, "keys"),
    *_OF_EVENT,
    (_outcomes.c.time <= bindparam("until")) | _UNTIMED,
    _outcomes.c.amount.is_not(None),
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
_OWN_FEEDS = _feeds.c.rollout == bindparam("owner")
_LAST_SERIAL = select(func.max(_feeds.c.serial)).where(_OWN_FEEDS)
_FEEDS = select(*_feeds.c["event", "time", "serial"]).where(
    _OWN_FEEDS, _feeds.c.event.in_(bindparam("events", expanding=True))
)
_PUT_FEEDS = Upsert(FeedRow, "rollout event time serial", replace="time serial")


def request_key(tx: Transaction, request: str) -> int:
    return unit_key(str(tx.rollout), request.encode())


class StoredOutcomes(OutcomeReader):
    def __init__(self, tx: Transaction) -> None:
        self._tx = tx

    def append(
        self, hash_key: str, run: Run | None, outcomes: Sequence[Outcome], now: float
    ) -> list[Outcome]:
        """Store those whose ids are new, and return them."""
        tx = self._tx
        secret = hash_key.encode()
        tokens = [None if each.id is None else _token(secret, each.id) for each in outcomes]
        keys = sorted(token[0] for token in tokens if token)
        seen = set(self._fetch(_TOKENS, keys=keys) if keys else ())
        first = self.last_serial() + 1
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
                truth = msgspec.json.encode(outcome.value)
                request = request_key(tx, outcome.request)
            indexed, proof = token or (None, None)
            stored.append(outcome)
            rows.append((
                tx.rollout, first + len(rows), event_key(outcome.event), float(outcome.time),
                float(now), number(outcome.value), truth, hashed, request,
                outcome.item and item_id(outcome.item), indexed, proof,
            ))  # fmt: skip
        _ADD(tx.connection, rows)
        events = {event_key(each.event) for each in stored}
        feeds = advance_feeds(self.feeds(events), stored, first, now)
        _PUT_FEEDS(tx.connection, [(tx.rollout, event, *feed) for event, feed in feeds.items()])
        return stored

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
