"""Each run's frozen plan and latest status.

A bake has a row too, to own its evidence. It never gets a number, so nothing lists it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import ScalarSelect, Select, bindparam, func, insert, select, update

from rampgate.spec.resources import Key
from rampgate.spec.state import BAKE_SUFFIX, Run
from rampgate.spec.status import Status
from rampgate.store.bulk import table_of
from rampgate.store.database import Database, Transaction
from rampgate.store.tables import RunRow, rollout_id_query

_runs = table_of(RunRow)
_NAMED = (_runs.c.rollout == bindparam("owner"), _runs.c.name == bindparam("run_id"))
_ID = select(_runs.c.id).where(*_NAMED)
_UNENDED = select(_runs.c.run).where(*_NAMED, _runs.c.ended_at.is_(None))
_UPDATE = update(_runs).where(*_NAMED)
IS_BAKE = _runs.c.name.endswith(BAKE_SUFFIX)


@dataclass(frozen=True, slots=True)
class RunRecord:
    id: str
    number: int
    run: Run
    """As it last stood. It holds the salt, so it is not for showing whole."""
    status: Status | None
    """The latest, without its state."""
    started_at: float
    ended_at: float | None


class RunStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    def open(self, key: Key, number: int, run: Run) -> None:
        """Call this before the status that starts the run is written: a run that turns up
        without it is taken to have lost its evidence."""
        with self._database.write(key) as tx:
            if run_row_id(tx, run.id) is None:
                add_run(tx, run, number)

    def update(self, key: Key, run_id: str, status: Status, ended_at: float | None) -> None:
        """The first `ended_at` stands. A run that is not known is left unknown."""
        public = status.replace(state=None).model_dump_json(exclude_none=True)
        values: dict[str, Any] = {"status": public}
        if status.state and status.state.run and status.state.run.id == run_id:
            values["run"] = status.state.run.model_dump_json(exclude_none=True)
            values["number"] = status.run
        change = _UPDATE
        if ended_at is not None:
            change = change.values(
                ended_at=func.coalesce(_runs.c.ended_at, ended_at),
                number=func.coalesce(_runs.c.number, status.run),
            )
            values.pop("number", None)
        with self._database.write(key) as tx:
            tx.connection.execute(change, values | _named(tx, run_id))

    def reopen(self, key: Key, run_id: str) -> None:
        """For a run or a bake that an edit ended, and that goes on since the edit was undone."""
        with self._database.write(key) as tx:
            tx.connection.execute(_UPDATE, {"ended_at": None} | _named(tx, run_id))

    def end_bakes(self, key: Key, status: Status, now: float) -> None:
        """Of those that began before `now`, all but the one that the status of that time has."""
        over = [IS_BAKE, _runs.c.ended_at.is_(None), _runs.c.started_at <= now]
        if status.state and status.state.bake:
            over.append(_runs.c.name != status.state.bake.id)
        with self._database.write(key) as tx:
            own = _runs.c.rollout == tx.rollout
            tx.connection.execute(update(_runs).where(own, *over).values(ended_at=now))

    def get(self, key: Key, number: int) -> RunRecord | None:
        return next(iter(self._read(_numbered(key).where(_runs.c.number == number))), None)

    def was_rolled_back(self, key: Key, run_id: str) -> bool:
        """For a bake, whether its promotion was."""
        own = run_id_query(key, run_id.removesuffix(BAKE_SUFFIX))
        with self._database.read() as connection:
            text = connection.scalar(select(_runs.c.status).where(_runs.c.id == own))
        return bool(text) and Status.model_validate_json(text).phase == "RolledBack"

    def list(self, key: Key, limit: int = 200) -> Sequence[RunRecord]:
        """The latest runs, oldest first."""
        return self._read(_numbered(key).limit(limit))[::-1]

    def _read(self, query: Select[Any]) -> Sequence[RunRecord]:
        with self._database.read() as connection:
            rows = connection.execute(query).all()
        best: dict[int, Any] = {}
        for row in rows:
            best.setdefault(row.number, row)
        return [_record(row) for row in best.values()]


def add_run(tx: Transaction, run: Run, number: int | None) -> int:
    """With no number, it is a bake, or a run that began before this database knew of it."""
    row = insert(_runs).values(
        rollout=tx.rollout,
        name=run.id,
        number=number,
        run=run.model_dump_json(exclude_none=True),
        started_at=run.started_at,
        wiped=number is None and not run.is_bake,
        pruned=False,
    )
    return int(tx.connection.execute(row.returning(_runs.c.id)).scalar_one())


def unended_run(tx: Transaction, run_id: str) -> Run | None:
    text = tx.connection.scalar(_UNENDED, _named(tx, run_id))
    return Run.model_validate_json(text) if text else None


def run_row_id(tx: Transaction, run_id: str) -> int | None:
    found: int | None = tx.connection.scalar(_ID, _named(tx, run_id))
    return found


def run_id_query(key: Key, run_id: str) -> ScalarSelect[int]:
    """The run's row id, for a query that only reads."""
    named = (_runs.c.rollout == rollout_id_query(key), _runs.c.name == run_id)
    return select(_runs.c.id).where(*named).scalar_subquery()


def _named(tx: Transaction, run_id: str) -> dict[str, Any]:
    return {"owner": tx.rollout, "run_id": run_id}


def _numbered(key: Key) -> Select[Any]:
    """Of the attempts to start under one number, the one that got a status really ran."""
    return (
        select(_runs)
        .where(_runs.c.rollout == rollout_id_query(key), _runs.c.number.is_not(None))
        .order_by(_runs.c.number.desc(), _runs.c.status.is_(None), _runs.c.id.desc())
    )


def _record(row: Any) -> RunRecord:
    status = Status.model_validate_json(row.status) if row.status else None
    run = Run.model_validate_json(row.run)
    return RunRecord(row.name, row.number, run, status, row.started_at, row.ended_at)
