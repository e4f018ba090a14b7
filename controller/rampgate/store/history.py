"""Every decision, and each metric's estimate over time, kept for as long as the rollout exists."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from pydantic import ConfigDict, TypeAdapter
from sqlalchemy import bindparam, delete, func, insert, select

from rampgate.spec.resources import Key
from rampgate.spec.state import HistoryEntry
from rampgate.spec.status import MetricStatus
from rampgate.store.bulk import Upsert, among, table_of
from rampgate.store.database import Database
from rampgate.store.outbox import Notice, enqueue
from rampgate.store.runs import run_id_query, run_row_id
from rampgate.store.tables import HistoryRow, LookRow, rollout_id_query

LOOKS_KEPT = 2048
"""At most about this many looks of a run are stored, and at least half as many."""

_history = table_of(HistoryRow)
_ADD_ENTRIES = Upsert(HistoryRow, "rollout id serial number entry")

_looks = table_of(LookRow)
_OF_RUN = _looks.c.run == bindparam("owner")
_LAST = select(func.max(_looks.c.number)).where(_OF_RUN)
_ADD_LOOK = insert(_looks)
_DROP = delete(_looks).where(_OF_RUN, _looks.c.number == bindparam("dropped"))
_THIN = delete(_looks).where(_OF_RUN, _looks.c.number % bindparam("stride") != 0)
_NUMBERED = select(_looks).where(_OF_RUN, among(_looks.c.number, "numbers"))
_METRICS = TypeAdapter(tuple[MetricStatus, ...], config=ConfigDict(defer_build=True))


@dataclass(frozen=True, slots=True)
class LookRecord:
    time: float
    stage: int
    metrics: tuple[MetricStatus, ...]


class HistoryStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    def record(
        self, key: Key, entries: Sequence[HistoryEntry], notices: Sequence[Notice] = ()
    ) -> None:
        """Entries and notices are stored together or not at all, and each only once."""
        with self._database.write(key) as tx:
            latest = select(func.max(_history.c.serial)).where(_history.c.rollout == tx.rollout)
            first = (tx.connection.scalar(latest) or 0) + 1
            rows = [
                (tx.rollout, entry.id, serial, entry.run, entry.model_dump_json())
                for serial, entry in enumerate(entries, first)
            ]
            _ADD_ENTRIES(tx.connection, rows)
            enqueue(tx, key, notices)

    def read(self, key: Key, run: int | None = None, limit: int = 1000) -> list[HistoryEntry]:
        """The latest entries, oldest first."""
        query = select(_history.c.entry).where(_history.c.rollout == rollout_id_query(key))
        if run is not None:
            query = query.where(_history.c.number == run)
        with self._database.read() as connection:
            texts = connection.scalars(query.order_by(_history.c.serial.desc()).limit(limit)).all()
        return [HistoryEntry.model_validate_json(text) for text in reversed(texts)]


class LookStore:
    """Looks are numbered within a run, and thinned as they come to the multiples of a power of
    two, so a chart reads a few hundred rows by key however long the run is."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def add(
        self, key: Key, run_id: str, time: float, stage: int, metrics: Sequence[MetricStatus]
    ) -> None:
        encoded = _METRICS.dump_json(tuple(metrics), exclude_none=True)
        with self._database.write(key) as tx:
            if (run := run_row_id(tx, run_id)) is None:
                return
            last = tx.connection.scalar(_LAST, {"owner": run})
            number = 0 if last is None else last + 1
            stride = _stride(number)
            if stride > _stride(number - 1):
                tx.connection.execute(_THIN, {"owner": run, "stride": stride})
            elif last and last % stride:
                tx.connection.execute(_DROP, {"owner": run, "dropped": last})
            row = {"run": run, "number": number, "time": time, "stage": stage, "metrics": encoded}
            tx.connection.execute(_ADD_LOOK, row)

    def series(self, key: Key, run_id: str, points: int = 300) -> list[LookRecord]:
        """At most `points` looks, evenly spaced and in order, with the first and the latest."""
        with self._database.read() as connection:
            run = connection.scalar(select(run_id_query(key, run_id)))
            if (last := connection.scalar(_LAST, {"owner": run})) is None:
                return []
            kept = _stride(last)
            step = kept * max(1, math.ceil(last / (kept * max(points - 1, 1))))
            wanted = {"owner": run, "numbers": [*range(0, last, step), last]}
            rows = connection.execute(_NUMBERED.order_by(_looks.c.number), wanted).all()
        return [LookRecord(r.time, r.stage, _METRICS.validate_json(r.metrics)) for r in rows]


def _stride(last: int) -> int:
    return 1 << (max(last, 0) // LOOKS_KEPT).bit_length()
