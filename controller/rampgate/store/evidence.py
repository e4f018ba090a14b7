"""Takes routers' batches, and gathers what one look may know."""

import enum
from collections import defaultdict
from dataclasses import dataclass

from msgspec import msgpack
from sqlalchemy import select

from rampgate.evidence import batch as batch_module
from rampgate.evidence import validation
from rampgate.evidence.cohort_sums import CohortSums
from rampgate.evidence.look_context import Coverage, Evidence
from rampgate.spec.resources import Key
from rampgate.spec.state import CANDIDATE, CONTROL, Run
from rampgate.store import captures, judge, labels, routers, settling
from rampgate.store.bulk import table_of
from rampgate.store.database import Database
from rampgate.store.outcome_windows import covariates, outcome_windows
from rampgate.store.progress import RunProgress
from rampgate.store.run_evidence import RunEvidence, open_run_evidence
from rampgate.store.runs import run_id_query, unended_run
from rampgate.store.tables import CohortRow, ProgressRow
from rampgate.store.votes import vote_window
from rampgate.store.windows import admit, first_exposures

STEPS_A_LOOK = 10
"""A look settles for at most this many transactions, so that a backlog delays no rollback."""


class Ingested(enum.Enum):
    STORED = enum.auto()
    REPEATED = enum.auto()
    HEARTBEAT = enum.auto()
    """It was for no run that is going on."""


class EvidenceStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    def ingest(
        self,
        key: Key,
        run: Run | None,
        batch: batch_module.Batch,
        now: float,
        correction: float = 0.0,
    ) -> Ingested:
        """Store a batch whole, or raise ValueError and store none of it. `correction` sets its
        times right, in place."""
        validation.check_envelope(batch, correction)
        if correction:
            batch_module.correct_times(batch, correction)
        with self._database.write(key) as tx:
            hearing = routers.hear(tx, batch, now, delay=now - batch.time - correction)
            if hearing.repeated:
                return Ingested.REPEATED
            if run is None or run.id != batch.run:
                # A router may see a new run before this replica does.
                run = unended_run(tx, batch.run) if batch.run else None
            if run is None:
                return Ingested.HEARTBEAT
            validation.check_evidence(batch, run)
            with open_run_evidence(tx, run) as book:
                book.progress.lost += hearing.lost(run, now)
                _take(book, batch, now)
        return Ingested.STORED

    def gather(self, key: Key, run: Run, now: float) -> Evidence:
        """Settle what is due, then read the sums. The cost does not depend on how many units
        they hold."""
        steps = 0
        while True:
            with self._database.write(key) as tx, open_run_evidence(tx, run) as book:
                step, steps = settling.settle(book, now), steps + 1
                if not step.behind or steps == STEPS_A_LOOK:
                    return _summary(book, step, now)

    def confirmed(self, key: Key, revision: str, now: float) -> bool:
        """Whether traffic has moved. Silence from every router confirms nothing."""
        with self._database.read() as connection:
            live = routers.live(connection, key, now)
        return bool(live) and all(r.revision == revision and not r.draining for r in live)


def _take(book: RunEvidence, batch: batch_module.Batch, now: float) -> None:
    progress = book.progress
    progress.matched += batch.matched
    progress.anonymous += batch.anonymous
    progress.lost += batch.lost
    progress.shed += batch.shed
    for tally in batch.cohorts:
        _take_tally(book, tally, now)
    labels.predict(book, batch.predictions)
    impressions = defaultdict(list)
    for impression in batch.impressions:
        impressions[impression.cohort].append(impression)
    for cohort, shown in impressions.items():
        if window := vote_window(book, book.cohort(cohort)):
            window.show(shown, now)
    captures.offer(book, [sample for sample in batch.samples if sample.capture], now)
    judge.enqueue_for_judge(book, [sample for sample in batch.samples if sample.judges])
    units = sum(len(tally.increments) for tally in batch.cohorts)
    settling.keep_up(book, now, units + len(batch.predictions) + len(batch.impressions))


def _take_tally(book: RunEvidence, tally: batch_module.CohortBatch, now: float) -> None:
    cohort, primary = book.cohort(tally.cohort), book.plan.primary
    known, windows = cohort.touched(tally), outcome_windows(book, cohort)
    # An interleaving's windows open with its lists, not with its tallies.
    adjusted = primary and primary.covariate and not primary.outcome and not cohort.paired
    sightings = ((i.unit, i.arm, i.time) for i in tally.increments if i.arm >= 0)
    exposed = first_exposures(sightings, known, now) if windows or adjusted else {}
    firsts = {key: unit.seen for key, unit in exposed.items()} if adjusted else {}
    cohort.write(cohort.fold(tally, known, covariates(book, cohort, firsts)), exposed)
    if windows:
        admit(windows, exposed, known)


def _summary(book: RunEvidence, step: settling.SettlingStep, now: float) -> Evidence:
    progress, fleet = book.progress, routers.fleet(book.tx, book.run, now)
    coverage = Coverage(
        matched=progress.matched,
        anonymous=progress.anonymous,
        lost=progress.lost + fleet.lost,
        shed=progress.shed,
        last_batch=fleet.last_batch,
        wiped=book.wiped,
        problems=fleet.problems,
        backlog=step.behind,
    )
    cohorts = book.cohorts()
    windows = filter(None, (vote_window(book, cohort) for cohort in cohorts))
    votes = {
        w.cohort.name: (w.exposures.votes.get(CONTROL, 0), w.exposures.votes.get(CANDIDATE, 0))
        for w in windows
    }
    ledgers = {cohort.name: cohort.ledger for cohort in cohorts}
    return Evidence(cohorts=ledgers, coverage=coverage, feeds=step.feeds, votes=votes)


# A stage's own sums, for people to see. Unlike a look, this settles nothing and writes nothing.

_cohorts, _progress = table_of(CohortRow), table_of(ProgressRow)


@dataclass(frozen=True, slots=True)
class CohortTotals:
    ledger: CohortSums
    votes: dict[int, int]
    """By arm, in an interleaving."""


def read_cohort_totals(
    database: Database, key: Key, run_id: str, cohort: str
) -> CohortTotals | None:
    """None before the cohort's first evidence, and once the run has been pruned."""
    query = (
        select(_cohorts.c.ledger, _progress.c.progress)
        .join(_progress, _progress.c.run == _cohorts.c.run)
        .where(_cohorts.c.run == run_id_query(key, run_id), _cohorts.c.name == cohort)
    )
    with database.read() as connection:
        if (row := connection.execute(query).first()) is None:
            return None
    exposures = msgpack.decode(row.progress, type=RunProgress).exposures.get(cohort)
    return CohortTotals(CohortSums.from_bytes(row.ledger), exposures.votes if exposures else {})
