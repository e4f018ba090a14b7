"""One run's sums, units, predictions and impressions, open for change within a transaction."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from msgspec import msgpack
from sqlalchemy import bindparam, delete, func, insert, select, update

from rampgate.attribution import storage
from rampgate.attribution.storage import RunProgress, StoredPrediction, StoredUnit, Units
from rampgate.evidence.batch import CohortBatch, Impression, Prediction
from rampgate.evidence.cohort_sums import CohortSums
from rampgate.evidence.fold import UnitOutcome, fold, settle
from rampgate.routing import Cohort, cohort_of
from rampgate.spec.state import Run
from rampgate.store import tables
from rampgate.store.bulk import Upsert, among, fetch_tuples, table_of
from rampgate.store.database import Transaction
from rampgate.store.outcomes import StoredOutcomes, request_key
from rampgate.store.runs import add_run

_runs = table_of(tables.RunRow)
_progress = table_of(tables.ProgressRow)
_OPEN = (
    select(_runs.c.id, _runs.c.wiped | _runs.c.pruned, _progress.c.progress)
    .outerjoin(_progress, _progress.c.run == _runs.c.id)
    .where(_runs.c.rollout == bindparam("owner"), _runs.c.name == bindparam("name"))
)
_SAVE_PROGRESS = Upsert(tables.ProgressRow, "run progress", replace="progress")
_PROGRESS = msgpack.Decoder(RunProgress)

_cohorts = table_of(tables.CohortRow)
_COHORTS = select(*_cohorts.c["name", "id", "ledger"]).where(_cohorts.c.run == bindparam("owner"))
_COHORT = _COHORTS.where(_cohorts.c.name == bindparam("name"))
_NEW_COHORT = insert(_cohorts).returning(_cohorts.c.id)
_SAVE_SUMS = update(_cohorts).where(_cohorts.c.id == bindparam("owner"))

_units = table_of(tables.UnitRow)
_UNITS = select(*_units.c["unit", "state", "seen", "arm", "vote"]).where(
    _units.c.cohort == bindparam("owner")
)
_UNITS_BY_KEY = _UNITS.where(among(_units.c.unit, "keys"))
_EXPOSED = _UNITS.where(
    _units.c.seen > bindparam("after"), _units.c.seen <= bindparam("until")
).order_by(_units.c.seen)
_FIRST_EXPOSED = _EXPOSED.limit(bindparam("limit"))
_EXPOSURE_TIMES = _EXPOSED.with_only_columns(_units.c.seen).subquery()
_COUNT_EXPOSED = select(func.count(), func.max(_EXPOSURE_TIMES.c.seen))
_PUT_STATES = Upsert(tables.UnitRow, "cohort unit state", replace="state")
_PUT_EXPOSED = Upsert(tables.UnitRow, "cohort unit state seen arm", replace="state seen arm")
_PUT_VOTES = Upsert(tables.UnitRow, "cohort unit vote", replace="vote")

_shown = table_of(tables.ImpressionRow)
_ADD_IMPRESSIONS = Upsert(tables.ImpressionRow, "cohort request unit teams")
# The addition keeps a planner from walking the whole cohort by primary key.
_IMPRESSIONS = select(*_shown.c["request", "unit", "teams"]).where(
    among(_shown.c.unit, "keys"), _shown.c.cohort + 0 == bindparam("owner")
)
_UNITS_SHOWN = select(_shown.c.unit).where(
    _shown.c.cohort == bindparam("owner"), among(_shown.c.request, "keys")
)

_predictions = table_of(tables.PredictionRow)
_OF_RUN = _predictions.c.run == bindparam("owner")
_NAMED = (among(_predictions.c.request, "keys"), _predictions.c.metric == bindparam("index"))
_PREDICTIONS = select(*_predictions.c["request", "prediction", "truth", "due"]).where(_OF_RUN)
_NAMED_PREDICTIONS = _PREDICTIONS.where(*_NAMED)
_DUE_PREDICTIONS = (
    _PREDICTIONS.where(_predictions.c.due <= bindparam("now"))
    .order_by(_predictions.c.due)
    .limit(bindparam("limit"))
)
_PUT_PREDICTIONS = Upsert(
    tables.PredictionRow, "run request metric prediction truth due", replace="prediction truth due"
)
_DROP_PREDICTIONS = delete(_predictions).where(_OF_RUN, *_NAMED)
_PREDICTION = msgpack.Decoder(Prediction)


@contextmanager
def open_run_evidence(tx: Transaction, run: Run) -> Iterator["RunEvidence"]:
    """A run that was never opened is entered as one whose evidence is lost."""
    evidence = RunEvidence(tx, run)
    yield evidence
    evidence.save()


class RunEvidence(storage.RunStorage):
    def __init__(self, tx: Transaction, run: Run) -> None:
        self.tx = tx
        self.connection = tx.connection
        self.run = run
        self.outcomes = outcomes = StoredOutcomes(tx)
        row = tx.connection.execute(_OPEN, {"owner": tx.rollout, "name": run.id}).first()
        run_id, wiped, progress = row or (add_run(tx, run, number=None), not run.is_bake, None)
        self.id: int = run_id
        self.wiped = bool(wiped)
        self._stored_progress = progress
        self.progress = (
            _PROGRESS.decode(progress) if progress else RunProgress(swept=outcomes.last_serial())
        )
        self._cohort_ids: dict[str, int] = {}
        self._stored_sums: dict[str, bytes] = {}
        self._changed_sums: dict[str, CohortSums] = {}
        self._listed = False

    def save(self) -> None:
        for name, sums in self._changed_sums.items():
            row = {"owner": self._cohort_ids[name], "ledger": sums.to_bytes()}
            self.connection.execute(_SAVE_SUMS, row)
        progress = msgpack.encode(self.progress)
        if progress != self._stored_progress:
            _SAVE_PROGRESS(self.connection, [(self.id, progress)])

    def open_cohort(self, name: str) -> Cohort:
        if name not in self._cohort_ids and not self._load_cohorts(_COHORT, name=name):
            empty = self._stored_sums[name] = CohortSums.empty(self.run.plan).to_bytes()
            row = {"run": self.id, "name": name, "ledger": empty}
            self._cohort_ids[name] = self.connection.execute(_NEW_COHORT, row).scalar_one()
        return self._cohort(name)

    def opened_cohorts(self) -> list[Cohort]:
        if not self._listed:
            self._load_cohorts(_COHORTS)
            self._listed = True
        return [self._cohort(name) for name in self._cohort_ids]

    def sums(self, name: str) -> CohortSums:
        return self._changed_sums.get(name) or CohortSums.from_bytes(self._stored_sums[name])

    def units_of(self, batch: CohortBatch) -> Units:
        keys = {i.unit for i in batch.increments}
        keys |= {event.unit for event in (*batch.bad_events, *batch.abandoned)}
        return self.units(self.open_cohort(batch.cohort), keys)

    def add_requests(
        self, batch: CohortBatch, known: Units, exposed: Units, covariates: Mapping[int, float]
    ) -> None:
        sums = self._changed_sums[batch.cohort] = self.sums(batch.cohort)
        states = fold(sums, batch, _states(known.values()), covariates)
        self._write_units(batch.cohort, states, exposed)

    def fold(self, batch: CohortBatch) -> None:
        self.add_requests(batch, self.units_of(batch), exposed={}, covariates={})

    def set_values(
        self, cohort: Cohort, metric: int, values: list[UnitOutcome], units: Sequence[StoredUnit]
    ) -> None:
        sums = self._changed_sums[cohort.name] = self.sums(cohort.name)
        self._write_units(cohort.name, settle(sums, metric, values, _states(units)), exposed={})

    def units(self, cohort: Cohort, keys: Collection[int]) -> dict[int, StoredUnit]:
        rows = self._fetch(cohort, _UNITS_BY_KEY, keys=sorted(keys)) if keys else []
        return {row[0]: StoredUnit(*row) for row in rows}

    def exposed_between(
        self, cohort: Cohort, after: float, until: float, limit: int | None = None
    ) -> list[StoredUnit]:
        query = _EXPOSED if limit is None else _FIRST_EXPOSED
        rows = self._fetch(cohort, query, after=after, until=until, limit=limit)
        return [StoredUnit(*row) for row in rows]

    def count_exposed(self, cohort: Cohort, after: float, until: float) -> tuple[int, float]:
        [(count, last)] = self._fetch(cohort, _COUNT_EXPOSED, after=after, until=until)
        return count, last

    def add_impressions(self, cohort: Cohort, shown: list[Impression], exposed: Units) -> None:
        owner = self._cohort_ids[cohort.name]
        rows = [
            (owner, request_key(self.tx, i.request), i.unit, msgpack.encode(i.teams)) for i in shown
        ]
        _ADD_IMPRESSIONS(self.connection, rows)
        self._write_units(cohort.name, {}, exposed)

    def impressions(self, cohort: Cohort, units: Collection[int]) -> dict[int, tuple[int, bytes]]:
        rows = self._fetch(cohort, _IMPRESSIONS, keys=sorted(units))
        return {request: (unit, teams) for request, unit, teams in rows}

    def units_shown(self, cohort: Cohort, requests: list[int]) -> set[int]:
        return {unit for (unit,) in self._fetch(cohort, _UNITS_SHOWN, keys=requests)}

    def set_votes(self, cohort: Cohort, votes: Mapping[int, int | None]) -> None:
        owner = self._cohort_ids[cohort.name]
        _PUT_VOTES(self.connection, [(owner, unit, vote) for unit, vote in votes.items()])

    def predictions(self, metric: int, requests: Collection[int]) -> list[StoredPrediction]:
        return self._read_predictions(_NAMED_PREDICTIONS, index=metric, keys=sorted(requests))

    def due_predictions(self, now: float, limit: int) -> list[StoredPrediction]:
        return self._read_predictions(_DUE_PREDICTIONS, now=now, limit=limit)

    def put_predictions(self, predictions: list[StoredPrediction]) -> None:
        rows = [
            (self.id, p.request, p.prediction.metric, msgpack.encode(p.prediction), p.truth, p.due)
            for p in predictions
        ]
        _PUT_PREDICTIONS(self.connection, rows)

    def drop_predictions(self, metric: int, requests: list[int]) -> None:
        named = {"owner": self.id, "index": metric, "keys": requests}
        self.connection.execute(_DROP_PREDICTIONS, named)

    def _cohort(self, name: str) -> Cohort:
        cohort = cohort_of(self.run, name)
        assert cohort, "a batch that names any other is refused"
        return cohort

    def _load_cohorts(self, query: Any, **wanted: str) -> bool:
        """Whether there were any."""
        rows = fetch_tuples(self.connection, query, owner=self.id, **wanted)
        for name, id, sums in rows:
            self._cohort_ids[name] = id
            self._stored_sums[name] = sums
        return bool(rows)

    def _write_units(self, cohort: str, states: Mapping[int, bytes], exposed: Units) -> None:
        """In key order, so that neighbouring rows share their pages."""
        owner = self._cohort_ids[cohort]
        returning = [(owner, key, states[key]) for key in sorted(states) if key not in exposed]
        _PUT_STATES(self.connection, returning)
        first = [
            (owner, unit.key, states.get(unit.key, unit.state), unit.exposed_at, unit.arm)
            for unit in map(exposed.__getitem__, sorted(exposed))
        ]
        _PUT_EXPOSED(self.connection, first)

    def _read_predictions(self, query: Any, **wanted: Any) -> list[StoredPrediction]:
        rows = fetch_tuples(self.connection, query, owner=self.id, **wanted)
        return [
            StoredPrediction(request, _PREDICTION.decode(encoded), truth, due)
            for request, encoded, truth, due in rows
        ]

    def _fetch(self, cohort: Cohort, query: Any, **wanted: Any) -> list[Any]:
        return fetch_tuples(self.connection, query, owner=self._cohort_ids[cohort.name], **wanted)


def _states(units: Iterable[StoredUnit]) -> dict[int, bytes]:
    return {unit.key: unit.state for unit in units if unit.state is not None}
