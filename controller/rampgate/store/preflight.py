"""The table behind preflight stages."""

from collections.abc import Callable, Mapping

from msgspec import msgpack
from sqlalchemy import Connection, ScalarSelect, select
from sqlmodel import Field

from rampgate.preflight.attempts import AttemptKey, CaseAttempt, StageAttempts
from rampgate.spec.resources import Key
from rampgate.spec.state import Run
from rampgate.store.bulk import Upsert, table_of
from rampgate.store.database import Database
from rampgate.store.run_evidence import open_run_evidence
from rampgate.store.runs import run_id_query
from rampgate.store.tables import Row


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


# The tries of a preflight stage, which any replica may hand out and take back.

_tries = table_of(AttemptRow)

_SAVE = Upsert(AttemptRow, "run stage number arm turn state", replace="state")

_TRY = msgpack.Decoder(CaseAttempt)


class PreflightStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    def board(self, key: Key, run: Run, stage: int) -> StageAttempts:
        with self._database.read() as connection:
            return _board(connection, run_id_query(key, run.id), run, stage)

    def change(
        self,
        key: Key,
        run: Run,
        change: Callable[[StageAttempts], Mapping[AttemptKey, CaseAttempt]],
    ) -> StageAttempts:
        """Write the tries that `change` gives for the current stage, as if nobody else did."""
        with self._database.write(key) as tx, open_run_evidence(tx, run) as book:
            board = _board(tx.connection, book.id, run, run.stage)
            tries = change(board)
            rows = [(book.id, run.stage, *slot, msgpack.encode(t)) for slot, t in tries.items()]
            _SAVE(tx.connection, rows)
        return board.changed(tries)


def _board(
    connection: Connection, owner: int | ScalarSelect[int], run: Run, stage: int
) -> StageAttempts:
    rows = connection.execute(select(_tries).where(_tries.c.run == owner, _tries.c.stage == stage))
    tries = {AttemptKey(row.number, row.arm, row.turn): _TRY.decode(row.state) for row in rows}
    return StageAttempts(run.plan.stages[stage].chosen, tries)
