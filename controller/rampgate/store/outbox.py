"""Notifications that have yet to be delivered. Each is delivered at least once."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from sqlalchemy import bindparam, func, select, update

from rampgate.spec.resources import Key
from rampgate.store.bulk import Upsert, among, table_of
from rampgate.store.database import Database, Transaction
from rampgate.store.tables import NoticeRow

CLAIM_SECONDS = 60.0
"""How long a sender has before the notice is handed out again."""

_outbox = table_of(NoticeRow)
_ADD = Upsert(NoticeRow, "rollout notifier name key payload due attempts")
_WAITING = _outbox.c.due.is_not(None)
_HEADS = (
    select(func.min(_outbox.c.id)).where(_WAITING).group_by(_outbox.c.rollout, _outbox.c.notifier)
)
_DUE = (
    select(_outbox)
    .where(_outbox.c.id.in_(_HEADS), _outbox.c.due <= bindparam("now"))
    .order_by(_outbox.c.due, _outbox.c.id)
    .limit(bindparam("limit"))
)
_CLAIM = update(_outbox).where(among(_outbox.c.id, "ids")).values(attempts=_outbox.c.attempts + 1)


class Notice(NamedTuple):
    id: str
    """Unique for its rollout and notifier."""
    notifier: str
    payload: dict[str, Any]


class Delivery(NamedTuple):
    id: int
    """For `done` and `retry`."""
    key: Key
    notifier: str
    payload: dict[str, Any]
    attempts: int
    """How often it was handed out before."""
    error: str | None
    """Why the last attempt failed."""


class OutboxStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    def due(self, now: float, limit: int = 100) -> list[Delivery]:
        """Claim what may be sent now: for each rollout and notifier, only its oldest notice."""
        with self._database.exclusive("outbox") as connection:
            rows = connection.execute(_DUE, {"now": now, "limit": limit}).all()
            if rows:
                claim = {"ids": [row.id for row in rows], "due": now + CLAIM_SECONDS}
                connection.execute(_CLAIM, claim)
        return [_delivery(row) for row in rows]

    def done(self, id: int) -> None:
        self._change(id, due=None, payload=None)

    def retry(self, id: int, at: float, error: str) -> None:
        self._change(id, due=at, error=error[:1000].replace("\0", ""))

    def _change(self, id: int, **values: object) -> None:
        with self._database.exclusive("outbox") as connection:
            connection.execute(update(_outbox).where(_outbox.c.id == id, _WAITING).values(values))


def enqueue(tx: Transaction, key: Key, notices: Sequence[Notice]) -> None:
    rows = [
        (tx.rollout, notice.notifier, notice.id, str(key), json.dumps(notice.payload), 0.0, 0)
        for notice in notices
    ]
    _ADD(tx.connection, rows)


def _delivery(row: Any) -> Delivery:
    key = Key(*row.key.split("/", 1))
    return Delivery(row.id, key, row.notifier, json.loads(row.payload), row.attempts, row.error)
