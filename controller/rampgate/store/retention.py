"""Deletes what is no longer needed, in transactions too short to hold up evidence."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from sqlalchemy import ColumnElement, Select, Table, delete, exists, func, select, tuple_, update
from sqlalchemy.sql import Delete, Update

from rampgate.store import tables
from rampgate.store.bulk import table_of
from rampgate.store.database import Database
from rampgate.store.preflight import AttemptRow
from rampgate.store.runs import IS_BAKE

DAY = 86_400.0
UNITS_KEPT = 7 * DAY
"""After a run ends."""
OUTCOMES_KEPT = 30 * DAY
"""Counted back from now, or from the start of a run that is still going."""
BAKES_KEPT = 600.0
"""After one ends. By then no router has a batch left for it."""
ROUTERS_KEPT = DAY
CHUNK = 2000
BUDGET_SECONDS = 5.0
_ERASE_WAIT_MILLISECONDS = 50
"""Writers wait for as long as the erasing does."""

_rollouts = table_of(tables.RolloutRow)
_runs = table_of(tables.RunRow)
_cohorts = table_of(tables.CohortRow)
_progress = table_of(tables.ProgressRow)
_outcomes = table_of(tables.OutcomeRow)
_feeds = table_of(tables.FeedRow)
_captures = table_of(tables.CaptureRow)
_routers = table_of(tables.RouterRow)
_outbox = table_of(tables.NoticeRow)
_RECORD = {_cohorts, _progress, _captures, table_of(tables.LookRow), table_of(AttemptRow)}
"""What an ended run keeps."""

Change = Delete | Update


@dataclass(frozen=True, slots=True)
class Pruned:
    rows: int
    finished: bool
    """False if time ran out. The next call carries on."""


def prune(database: Database, now: float) -> Pruned:
    deadline = time.monotonic() + BUDGET_SECONDS
    rows = 0
    for change in _Pruning(database, now).changes():
        count = CHUNK
        while count >= CHUNK:
            if rows and time.monotonic() > deadline:
                return Pruned(rows, finished=False)
            database.priority.give_way()
            with database.exclusive("prune") as connection:
                count = connection.execute(change).rowcount
            rows += count
    if rows:
        erase_deleted(database)
    return Pruned(rows, finished=True)


def erase_deleted(database: Database) -> bool:
    """SQLite overwrites a deleted row, but its write-ahead log holds the earlier pages until it is
    emptied. False if a reader or a writer was in the way. PostgreSQL offers nothing of the kind."""
    if database.file is None:
        return True
    database.priority.give_way()
    with database.read() as connection:
        # A checkpoint cannot run in the transaction that SQLAlchemy would begin.
        sqlite: Any = connection.connection.driver_connection
        sqlite.execute(
            "PRAGMA wal_checkpoint(PASSIVE)"
        )  # This does the copying, and holds up nobody.
        (usual_wait,) = sqlite.execute("PRAGMA busy_timeout").fetchone()
        sqlite.execute(f"PRAGMA busy_timeout = {_ERASE_WAIT_MILLISECONDS}")
        try:
            return not sqlite.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]
        finally:
            sqlite.execute(f"PRAGMA busy_timeout = {usual_wait}")


class _Pruning:
    """Each change is repeated until it touches less than a chunk, and only then is the next one
    asked for. An owner goes after its rows, so pruning can stop anywhere."""

    def __init__(self, database: Database, now: float) -> None:
        self._database = database
        self._now = now

    def changes(self) -> Iterator[Change]:
        yield _chunk(_captures, _captures.c.expires <= self._now)
        for (rollout,) in self._read(select(_rollouts.c.id).where(_rollouts.c.name.is_(None))):
            yield from self._deleted(rollout)
        ended = select(_runs.c.id).where(IS_BAKE, _runs.c.ended_at <= self._now - BAKES_KEPT)
        for (bake,) in self._read(ended):
            yield from self._of_run(bake, keep=set())
            yield delete(_runs).where(_runs.c.id == bake)
        old = select(_runs.c.id).where(~_runs.c.pruned, _ended_by(self._now - UNITS_KEPT))
        for (run,) in self._read(old):
            yield from self._of_run(run, keep=_RECORD)
            yield update(_runs).where(_runs.c.id == run).values(pruned=True)
        yield from self._outcomes()
        serving = (_runs.c.rollout == _routers.c.rollout, _runs.c.name == _routers.c.serving)
        needed = exists().where(*serving, ~_ended_by(self._now))
        yield _chunk(_routers, _routers.c.heard < self._now - ROUTERS_KEPT, ~needed)

    def _deleted(self, rollout: int) -> Iterator[Change]:
        for (run,) in self._read(select(_runs.c.id).where(_runs.c.rollout == rollout)):
            yield from self._of_run(run, keep=set())
        yield from _owned("rollout", rollout, keep={_outbox})
        yield _chunk(_outbox, _outbox.c.rollout == rollout, _outbox.c.due.is_(None))
        unsent = exists().where(_outbox.c.rollout == rollout)
        yield delete(_rollouts).where(_rollouts.c.id == rollout, ~unsent)

    def _of_run(self, run: int, keep: set[Table]) -> Iterator[Change]:
        for (cohort,) in self._read(select(_cohorts.c.id).where(_cohorts.c.run == run)):
            yield from _owned("cohort", cohort, keep)
        yield from _owned("run", run, keep)

    def _outcomes(self) -> Iterator[Change]:
        oldest = (
            select(_outcomes.c.received)
            .where(_outcomes.c.rollout == _rollouts.c.id)
            .order_by(_outcomes.c.serial)
            .limit(1)
            .scalar_subquery()
        )
        began = (
            select(func.min(_runs.c.started_at))
            .join(_progress, _progress.c.run == _runs.c.id)
            .where(_runs.c.rollout == _rollouts.c.id, ~IS_BAKE, ~_ended_by(self._now))
            .scalar_subquery()
        )
        stale = select(_rollouts.c.id, began).where(oldest < self._now - OUTCOMES_KEPT)
        for rollout, start in self._read(stale):
            yield from _old_outcomes(rollout, min(self._now, start or self._now) - OUTCOMES_KEPT)

    def _read(self, query: Select[Any]) -> list[Any]:
        with self._database.read() as connection:
            return list(connection.execute(query))


def _old_outcomes(rollout: int, before: float) -> Iterator[Change]:
    own = _outcomes.c.rollout == rollout
    first = select(func.min(_outcomes.c.serial)).where(own).correlate(None).scalar_subquery()
    yield delete(_outcomes).where(
        own, _outcomes.c.serial < first + CHUNK, _outcomes.c.received < before
    )
    feed = _feeds.c.rollout == rollout
    newest = select(func.max(_feeds.c.serial)).where(feed).correlate(None).scalar_subquery()
    yield _chunk(_feeds, feed, _feeds.c.time < before, _feeds.c.serial < newest)


def _ended_by(moment: float) -> ColumnElement[bool]:
    """A run whose end went unrecorded, in an outage, was over once a later one began."""
    later = _runs.alias()
    followed = exists().where(
        later.c.rollout == _runs.c.rollout,
        later.c.number > _runs.c.number,
        later.c.status.is_not(None),
        later.c.started_at <= moment,
    )
    return (_runs.c.ended_at.is_not(None) & (_runs.c.ended_at <= moment)) | followed


def _owned(owner: str, id: int, keep: set[Table]) -> Iterator[Change]:
    for table in tables.Row.metadata.tables.values():
        first = next(column for column in table.c if column.name != "id")
        if first.name == owner and table not in keep:
            yield _chunk(table, first == id)


def _chunk(table: Table, *conditions: ColumnElement[bool]) -> Delete:
    some = select(*table.primary_key).where(*conditions).limit(CHUNK).correlate(None)
    return delete(table).where(tuple_(*table.primary_key).in_(some))
