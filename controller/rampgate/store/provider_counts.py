"""What each run has counted from a provider, and how far it has read."""

from sqlalchemy import Connection, ScalarSelect, select
from sqlmodel import Field

from rampgate.spec.resources import Key
from rampgate.spec.state import Run
from rampgate.store.bulk import Upsert, table_of
from rampgate.store.database import Database
from rampgate.store.run_evidence import open_run_evidence
from rampgate.store.runs import run_id_query
from rampgate.store.tables import Row


class CounterRow(Row, table=True):
    """Counts and the readings that they end at are one value, so that they never disagree."""

    __tablename__ = "counters"

    run: int = Field(primary_key=True)
    metric: int = Field(primary_key=True)
    """Its index in the plan."""
    tally: bytes
    """The encoded `StoredCounts`."""


_counters = table_of(CounterRow)
_SAVE = Upsert(CounterRow, "run metric tally", replace="tally")


class ProviderCountStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    def load(self, key: Key, run: Run, metric: int) -> bytes | None:
        with self._database.read() as connection:
            return _stored(connection, run_id_query(key, run.id), metric)

    def swap(self, key: Key, run: Run, metric: int, before: bytes | None, after: bytes) -> bytes:
        """Store `after` in place of `before`, and return what is stored then. That is another's
        counts if it came first, as a leader may that has yet to step down."""
        with self._database.write(key) as tx, open_run_evidence(tx, run) as evidence:
            stored = _stored(tx.connection, evidence.id, metric)
            if stored and stored != before:
                return stored
            _SAVE(tx.connection, [(evidence.id, metric, after)])
        return after


def _stored(connection: Connection, run: int | ScalarSelect[int], metric: int) -> bytes | None:
    own = (_counters.c.run == run, _counters.c.metric == metric)
    stored: bytes | None = connection.scalar(select(_counters.c.tally).where(*own))
    return stored
