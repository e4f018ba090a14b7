"""The transactions that take routers' batches and applications' outcomes, and gather a look."""

import enum
import math
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from msgspec import msgpack
from sqlalchemy import Connection, bindparam, select

from rampgate.attribution import settling
from rampgate.attribution.outcomes import (
    Outcome,
    OutcomeCounts,
    check_outcomes,
    commonest,
)
from rampgate.attribution.storage import RunProgress
from rampgate.attribution.windows import vote_window
from rampgate.evidence import heartbeats, validation
from rampgate.evidence.batch import Batch, correct_times
from rampgate.evidence.cohort_sums import CohortSums
from rampgate.evidence.heartbeats import Heartbeat, RouterRecord
from rampgate.evidence.look_context import Coverage, Evidence
from rampgate.scoring.first_release import redact_batch
from rampgate.spec.resources import Key
from rampgate.spec.state import CANDIDATE, CONTROL, Run
from rampgate.store import captures, judge
from rampgate.store.bulk import Upsert, table_of
from rampgate.store.database import Database, Transaction
from rampgate.store.outcomes import append_outcomes
from rampgate.store.run_evidence import RunEvidence, open_run_evidence
from rampgate.store.runs import run_id_query, unended_run
from rampgate.store.tables import CohortRow, ProgressRow, RouterRow, rollout_id_query

STEPS_A_LOOK = 25
"""A look settles for at most this many transactions."""

_cohorts = table_of(CohortRow)
_progress = table_of(ProgressRow)
_routers = table_of(RouterRow)
_ALL_ROUTERS = select(*_routers.c["boot", "heard", "serving", "pulse"])
_ROUTERS = _ALL_ROUTERS.where(_routers.c.rollout == bindparam("owner"))
_ROUTER = _ROUTERS.where(_routers.c.boot == bindparam("boot"))
_PUT_ROUTERS = Upsert(RouterRow, "rollout boot heard serving pulse", replace="heard serving pulse")
_HEARTBEAT = msgpack.Decoder(Heartbeat)


class Ingested(enum.Enum):
    STORED = enum.auto()
    REPEATED = enum.auto()
    HEARTBEAT = enum.auto()
    """It was for no run that is going on."""


@dataclass(frozen=True, slots=True)
class CohortTotals:
    sums: CohortSums
    votes: dict[int, int]
    """By arm, in an interleaving."""


class EvidenceStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    def ingest(
        self, key: Key, run: Run | None, batch: Batch, now: float, correction: float = 0.0
    ) -> Ingested:
        """Store a batch whole, or raise ValueError and store none of it. `correction` sets its
        times right, in place."""
        validation.check_envelope(batch, correction)
        if correction:
            correct_times(batch, correction)
        with self._database.write(key) as tx:
            before, after = _record_heartbeat(tx, batch, now, delay=now - batch.time - correction)
            if before and before.has_sent(batch):
                return Ingested.REPEATED
            if run is None or run.id != batch.run:
                # A router may see a new run before this replica does.
                run = unended_run(tx, batch.run) if batch.run else None
            if run is None:
                return Ingested.HEARTBEAT
            validation.check_evidence(batch, run)
            redact_batch(batch, run.plan)
            with open_run_evidence(tx, run) as evidence:
                evidence.progress.lost += heartbeats.lost_between(before, after, run)
                _count_reported_time(evidence, min(batch.time + correction, now))
                settling.add_batch(evidence, batch, now)
                captures.offer(evidence, [s for s in batch.samples if s.capture], now)
                judge.enqueue_for_judge(evidence, [s for s in batch.samples if s.judges])
        return Ingested.STORED

    def gather(self, key: Key, run: Run, now: float, seconds: float = math.inf) -> Evidence:
        """Settle what is due, for about `seconds` at most, then read the sums. The cost does not
        depend on how many units they hold."""
        deadline = time.monotonic() + seconds
        steps = 0
        while True:
            steps += 1
            with self._database.write(key) as tx, open_run_evidence(tx, run) as evidence:
                step = settling.settle(evidence, now)
                if not step.behind or steps == STEPS_A_LOOK or time.monotonic() > deadline:
                    return _for_look(evidence, step, now)

    def confirmed(self, key: Key, revision: str, now: float) -> bool:
        """Whether traffic has moved. Silence from every router confirms nothing."""
        live = [router.heartbeat for router in self.routers(key) if router.is_live(now)]
        return bool(live) and all(beat.revision == revision and not beat.draining for beat in live)

    def routers(self, key: Key) -> list[RouterRecord]:
        query = _ALL_ROUTERS.where(_routers.c.rollout == rollout_id_query(key))
        with self._database.read() as connection:
            return _read_routers(connection, query)


class OutcomeStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    def add(
        self, key: Key, hash_key: str, run: Run | None, outcomes: Sequence[Outcome], now: float
    ) -> OutcomeCounts:
        """Store all of the outcomes, or raise and store none. Take one rollout's calls in turn:
        on SQLite, a long one fails if another comes between."""
        check_outcomes(self._database.priority.in_steps(outcomes), run, now)
        with self._database.long_write(key) as write:
            stored, unknown = append_outcomes(write, hash_key, run, outcomes, now)
            busy = stored >= settling.BUSY
            if run and (unknown or busy):
                with open_run_evidence(write.tx, run) as evidence:
                    so_far = Counter(evidence.progress.unknown_events)
                    evidence.progress.unknown_events = commonest(so_far + unknown)
                    if busy:
                        settling.settle(evidence, now)
        return OutcomeCounts(stored, len(outcomes) - stored, commonest(unknown))


def read_cohort_totals(
    database: Database, key: Key, run_id: str, cohort: str
) -> CohortTotals | None:
    """A stage's own sums, for people to see: unlike a look, this settles and writes nothing.
    None before the cohort's first evidence, and once the run has been pruned."""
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


def _for_look(evidence: RunEvidence, step: settling.SettlingStep, now: float) -> Evidence:
    progress = evidence.progress
    routers = _read_routers(evidence.connection, _ROUTERS, owner=evidence.tx.rollout)
    live = [router.heartbeat for router in routers if router.is_live(now)]
    problems = {problem for heartbeat in live for problem in heartbeat.problems}
    coverage = Coverage(
        matched=progress.matched,
        anonymous=progress.anonymous,
        lost=progress.lost + heartbeats.lost_in_silence(routers, evidence.run, now),
        shed=progress.shed,
        last_batch=max((router.heard for router in routers), default=None),
        wiped=evidence.wiped,
        problems=tuple(sorted(problems)),
        router_cut_off=any(heartbeat.cut_off for heartbeat in live),
        backlog=step.behind,
        scoring_delay=max((heartbeat.scoring_delay for heartbeat in live), default=0.0),
        unaccounted=progress.matched - progress.accounted,
        in_flight=heartbeats.calls_in_flight(routers, evidence.run, now),
        unknown_events=progress.unknown_events,
        reported_seconds=progress.reported_seconds,
    )
    sums = {}
    votes = {}
    for cohort in evidence.opened_cohorts():
        sums[cohort.name] = evidence.sums(cohort.name)
        if window := vote_window(evidence, cohort):
            by_arm = window.exposures.votes
            votes[cohort.name] = (by_arm.get(CONTROL, 0), by_arm.get(CANDIDATE, 0))
    return Evidence(cohorts=sums, coverage=coverage, feeds=step.feeds, votes=votes)


def _count_reported_time(evidence: RunEvidence, sealed_at: float) -> None:
    progress = evidence.progress
    span = sealed_at - max(progress.reported_until, evidence.run.started_at)
    if span > 0:
        progress.reported_until = sealed_at
        progress.reported_seconds += span if span <= heartbeats.SILENCE_SECONDS else 0.0


def _record_heartbeat(
    tx: Transaction, batch: Batch, now: float, delay: float
) -> tuple[RouterRecord | None, RouterRecord]:
    """Gives the batch's router as it was, and as it is."""
    found = _read_routers(tx.connection, _ROUTER, owner=tx.rollout, boot=batch.boot)
    before = found[0] if found else None
    if heartbeats.was_held_up(before, batch, delay):
        routers = _read_routers(tx.connection, _ROUTERS, owner=tx.rollout)
        _write_routers(tx, heartbeats.mark_outage(routers, before.heard if before else now, now))
    after = heartbeats.after_batch(before, batch, now, delay)
    _write_routers(tx, [after])
    return before, after


def _read_routers(connection: Connection, query: Any, **wanted: Any) -> list[RouterRecord]:
    rows = connection.execute(query, wanted).all()
    return [RouterRecord(r.boot, r.heard, r.serving, _HEARTBEAT.decode(r.pulse)) for r in rows]


def _write_routers(tx: Transaction, routers: Sequence[RouterRecord]) -> None:
    rows = [(tx.rollout, r.boot, r.heard, r.serving, msgpack.encode(r.heartbeat)) for r in routers]
    _PUT_ROUTERS(tx.connection, rows)
