"""The attempts of a preflight stage, which any replica may hand out and take back."""

from collections.abc import Iterator
from contextlib import contextmanager

from sqlalchemy import Connection, ScalarSelect, select
from sqlmodel import Field

from rampgate.spec.resources import Key
from rampgate.spec.state import Run
from rampgate.store.bulk import Upsert, table_of
from rampgate.store.database import Database
from rampgate.store.run_evidence import open_run_evidence
from rampgate.store.runs import run_id_query
from rampgate.store.tables import Row

StoredAttempts = dict[tuple[int, ...], bytes]
"""By case, arm and repeat."""


class AttemptRow(Row, table=True):
    """One of the times that a case is put to one backend."""

    __tablename__ = "preflight_tries"

    run: int = Field(primary_key=True)
    stage: int = Field(primary_key=True)
    number: int = Field(primary_key=True)
    """The case's index."""
    arm: int = Field(primary_key=True)
    turn: int = Field(primary_key=True)
    state: bytes


_attempts = table_of(AttemptRow)
_SAVE = Upsert(AttemptRow, "run stage number arm turn state", replace="state")


class PreflightStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    def read(self, key: Key, run: Run, stage: int) -> StoredAttempts:
        with self._database.read() as connection:
            return _read(connection, run_id_query(key, run.id), stage)

    @contextmanager
    def edit(self, key: Key, run: Run) -> Iterator[StoredAttempts]:
        """The current stage's attempts, which nobody else changes meanwhile. Changes are saved."""
        with self._database.write(key) as tx, open_run_evidence(tx, run) as evidence:
            before = _read(tx.connection, evidence.id, run.stage)
            attempts = dict(before)
            yield attempts
            changed = attempts.items() - before.items()
            _SAVE(tx.connection, [(evidence.id, run.stage, *at, state) for at, state in changed])

    def write(self, key: Key, run: Run, attempts: StoredAttempts) -> None:
        with self.edit(key, run) as stored:
            stored |= attempts


def _read(connection: Connection, run: int | ScalarSelect[int], stage: int) -> StoredAttempts:
    query = select(_attempts).where(_attempts.c.run == run, _attempts.c.stage == stage)
    return {(row.number, row.arm, row.turn): row.state for row in connection.execute(query)}
