"""One run's evidence, open for change within a transaction."""

from collections.abc import Iterator
from contextlib import contextmanager

from msgspec import msgpack
from sqlalchemy import bindparam, insert, select

from rampgate.evidence import batch
from rampgate.evidence.cohort_sums import CohortSums
from rampgate.routing import cohorts_of
from rampgate.spec.state import Run
from rampgate.store.bulk import Upsert, table_of
from rampgate.store.cohorts import StoredCohort
from rampgate.store.database import Transaction
from rampgate.store.outcomes import last_serial
from rampgate.store.progress import RunProgress
from rampgate.store.runs import add_run
from rampgate.store.tables import CohortRow, ProgressRow, RunRow

_runs, _progress, _cohorts = table_of(RunRow), table_of(ProgressRow), table_of(CohortRow)
_OPEN = (
    select(_runs.c.id, _runs.c.wiped | _runs.c.pruned, _progress.c.progress)
    .outerjoin(_progress, _progress.c.run == _runs.c.id)
    .where(_runs.c.rollout == bindparam("owner"), _runs.c.name == bindparam("name"))
)
_COHORTS = select(_cohorts.c.id, _cohorts.c.name, _cohorts.c.ledger).where(
    _cohorts.c.run == bindparam("owner")
)
_COHORT = _COHORTS.where(_cohorts.c.name == bindparam("name"))
_NEW_COHORT = insert(_cohorts).returning(_cohorts.c.id)
_SAVE = Upsert(ProgressRow, "run progress", replace="progress")
_PROGRESS = msgpack.Decoder(RunProgress)


class RunEvidence:
    def __init__(self, tx: Transaction, run: Run) -> None:
        self.tx, self.connection, self.run, self.plan = tx, tx.connection, run, run.plan
        row = tx.connection.execute(_OPEN, {"owner": tx.rollout, "name": run.id}).first()
        found = row or (add_run(tx, run, number=None), True, None)
        self.id: int = found[0]
        self.wiped = bool(found[1])
        self._stored: bytes | None = found[2]
        self.progress = (
            _PROGRESS.decode(self._stored) if self._stored else RunProgress(swept=last_serial(tx))
        )
        self._stages = {name: cohort.stage for name, cohort in cohorts_of(run.plan).items()}
        self._cohorts: dict[str, StoredCohort] = {}
        self._listed = False

    def cohort(self, name: str) -> StoredCohort:
        if name not in self._cohorts:
            row = self.connection.execute(_COHORT, {"owner": self.id, "name": name}).first()
            self._remember(*(row or self._create(name)))
        return self._cohorts[name]

    def cohorts(self) -> list[StoredCohort]:
        if not self._listed:
            for id, name, stored in self.connection.execute(_COHORTS, {"owner": self.id}).all():
                if name not in self._cohorts:
                    self._remember(id, name, stored)
            self._listed = True
        return list(self._cohorts.values())

    def fold(self, tally: batch.CohortBatch) -> None:
        """Add values that became known after their requests, such as a judge's verdicts."""
        cohort = self.cohort(tally.cohort)
        cohort.write(cohort.fold(tally, cohort.touched(tally)), {})

    def save(self) -> None:
        for cohort in self._cohorts.values():
            cohort.save()
        if (encoded := msgpack.encode(self.progress)) != self._stored:
            _SAVE(self.connection, [(self.id, encoded)])

    def _create(self, name: str) -> tuple[int, str, bytes]:
        empty = CohortSums.empty(self.plan).to_bytes()
        row = {"run": self.id, "name": name, "ledger": empty}
        return self.connection.execute(_NEW_COHORT, row).scalar_one(), name, empty

    def _remember(self, id: int, name: str, stored: bytes) -> None:
        self._cohorts[name] = StoredCohort(self.connection, id, name, self._stages[name], stored)


@contextmanager
def open_run_evidence(tx: Transaction, run: Run) -> Iterator[RunEvidence]:
    """A run that was never opened is entered as one whose evidence is lost."""
    book = RunEvidence(tx, run)
    yield book
    book.save()
