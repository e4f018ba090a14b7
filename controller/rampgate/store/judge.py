"""The queue for judges, their grades, people's labels of those, and what judges have cost."""

from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any, Literal, NamedTuple

from msgspec import Struct, msgpack, structs
from sqlalchemy import ColumnElement, Index, delete, exists, func, select, update
from sqlmodel import Field

from rampgate.errors import UserError
from rampgate.evidence.batch import CohortBatch, RedactedExchange
from rampgate.evidence.builder import BatchBuilder
from rampgate.scoring.first_release import redacted_reason, redacted_sample
from rampgate.spec.base import digest
from rampgate.spec.resources import Key
from rampgate.spec.state import Run
from rampgate.store import tables
from rampgate.store.bulk import Upsert, table_of
from rampgate.store.captures import stored_sample
from rampgate.store.database import Database, Transaction
from rampgate.store.outcomes import request_key
from rampgate.store.retention import erase_deleted
from rampgate.store.run_evidence import RunEvidence, open_run_evidence
from rampgate.store.runs import run_id_query
from rampgate.store.tables import Row, bigint, double, rollout_id_query, sparse_index

LONGEST_QUEUE = 2000
LONGEST_DELAY = 300.0
SURE_KEPT = 200
UNSURE_KEPT = 1000
"""How many grades of each kind wait for a label, for one question."""

ReviewFilter = Literal["all", "unsure", "sure", "labelled"]
Passes = dict[int, bool | None]
"""By arm: whether its response passed, or None if the judge was unsure."""


class Grade(Struct, frozen=True):
    probability: float
    """That the answer to the question is yes."""
    reason: str = ""
    basis: Literal["logprobs", "stated", "none"] = "none"

    @property
    def passed(self) -> bool | None:
        """None if the judge is unsure."""
        return None if 0.3 <= round(self.probability, 9) <= 0.7 else self.probability > 0.7


class GradeRecord(Struct):
    """A grade, and what it was about."""

    metric: int
    question: str
    sample: RedactedExchange
    """With only the responses that the grade holds for: two if both arms said the same."""
    verdict: Grade


class JudgeJob(NamedTuple):
    metric: int
    sample: RedactedExchange
    attempts: int


class GradedJob(NamedTuple):
    job: JudgeJob
    passes: Passes
    records: list[GradeRecord]
    """A response that failed a check was not put to the judge, and has none."""


class ReviewItem(NamedTuple):
    id: str
    metric: str
    record: GradeRecord
    label: bool | None
    labelled_by: str | None


class GradeRow(Row, table=True):
    """A grade that waits for a person's label, or has one. It belongs to the rollout, since a
    calibration outlasts a run."""

    __tablename__ = "verdicts"
    __table_args__ = (
        Index("verdicts_by_judge", "rollout", "judge", "passed", "label"),
        sparse_index("verdicts_by_expiry", "expires"),
    )

    rollout: int = Field(primary_key=True)
    id: str = Field(primary_key=True)
    """A salted hash, so the least ids are a random draw."""
    judge: str
    """The identity of the question and the model."""
    metric: str
    run_id: str
    passed: bool | None
    """None if the judge was unsure."""
    label: bool | None
    labelled_by: str | None
    expires: float | None = double()
    """When the text goes. The label stays."""
    record: bytes | None


class SpendRow(Row, table=True):
    __tablename__ = "judge_spend"

    judge: str = Field(primary_key=True)
    day: int
    """Since the epoch. The totals start again with each."""
    calls: int = bigint()
    cost: float = double()


_jobs = table_of(tables.JobRow)
_runs = table_of(tables.RunRow)
_grades = table_of(GradeRow)
_spend = table_of(SpendRow)
_UNLABELLED = _grades.c.label.is_(None)
_UNSURE = _grades.c.passed.is_(None)
_FILTERS: dict[ReviewFilter, list[ColumnElement[bool]]] = {
    "all": [_UNLABELLED & _UNSURE, _UNLABELLED & ~_UNSURE],
    "unsure": [_UNLABELLED & _UNSURE],
    "sure": [_UNLABELLED & ~_UNSURE],
    "labelled": [~_UNLABELLED],
}
_ADD_JOBS = Upsert(tables.JobRow, "run metric request time claimed_until attempts sample")
_ADD_GRADES = Upsert(GradeRow, "rollout id judge metric run_id passed expires record")
_SPEND = Upsert(SpendRow, "judge day calls cost", replace="day calls cost")


def enqueue_for_judge(evidence: RunEvidence, samples: Sequence[RedactedExchange]) -> None:
    """What does not fit is dropped, by request id so that neither arm is favoured."""
    if not samples:
        return
    queued = evidence.connection.execute(select(func.count()).where(_jobs.c.run == evidence.id))
    room = max(LONGEST_QUEUE - queued.scalar_one(), 0)
    drawn = sorted(samples, key=lambda sample: request_key(evidence.tx, sample.request))
    jobs = [(metric, sample) for sample in drawn for metric in sample.judges][:room]
    rows = [(evidence.id, m, _job_name(s), s.time, 0.0, 0, msgpack.encode(s)) for m, s in jobs]
    _ADD_JOBS(evidence.connection, rows)


class JudgeStore:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._deletions = 1
        """Of text. The first stands for any that an earlier process did not live to erase."""
        self._erased = 0

    def erase(self) -> None:
        """Take the text that has been deleted out of the database's files too."""
        deletions = self._deletions
        if deletions != self._erased and erase_deleted(self._database):
            self._erased = deletions

    def due(self, key: Key, run: Run, metric: int, now: float, limit: int) -> list[JudgeJob]:
        """Nothing is claimed: only the leader asks, and a job that is graded twice counts once."""
        query = (
            select(_jobs.c.sample, _jobs.c.attempts)
            .where(_jobs.c.run == run_id_query(key, run.id), _jobs.c.metric == metric)
            .where(_jobs.c.claimed_until <= now)
            .order_by(_jobs.c.attempts, _jobs.c.time)
            .limit(limit)
        )
        with self._database.read() as connection:
            rows = connection.execute(query).all()
        return [JudgeJob(metric, stored_sample(row.sample), row.attempts) for row in rows]

    def postpone(self, key: Key, run: Run, jobs: Sequence[JudgeJob], now: float) -> None:
        with self._database.write(key) as tx:
            for job in jobs:
                later = now + min(2.0**job.attempts, LONGEST_DELAY)
                change = update(_jobs).where(*_the_job(run_id_query(key, run.id), job))
                tx.connection.execute(change.values(attempts=job.attempts + 1, claimed_until=later))

    def finish(
        self,
        key: Key,
        run: Run,
        judge: str,
        graded: Sequence[GradedJob],
        count: Callable[[list[tuple[int, RedactedExchange, Passes]]], list[CohortBatch]],
        now: float,
    ) -> None:
        """Of the jobs that are still queued, add what `count` gives to the evidence, and keep the
        grades for review, unless the plan keeps no text. They are for one metric, whose question
        and model `judge` identifies."""
        with self._database.write(key) as tx, open_run_evidence(tx, run) as evidence:
            counted = []
            kept = []
            for job, passes, records in graded:
                if tx.connection.execute(delete(_jobs).where(*_the_job(evidence.id, job))).rowcount:
                    counted.append((job.metric, job.sample, passes))
                    kept += records
            for cohort in count(counted):
                evidence.fold(cohort)
            if counted and run.plan.capture.samples:
                metric = run.plan.metrics[graded[0].job.metric].name
                _keep_for_review(tx, run, judge, metric, kept, now)
        if not run.plan.capture.samples:
            self._deletions += 1

    def count_labels(self, key: Key, judge: str) -> tuple[list[int], int]:
        """The labelled sure grades, by grade and then label, and the unsure grades that wait."""
        group = (_grades.c.passed, _grades.c.label)
        query = select(*group, func.count()).group_by(*group)
        query = query.where(_grades.c.rollout == rollout_id_query(key), _grades.c.judge == judge)
        with self._database.read() as connection:
            counts = {(passed, label): count for passed, label, count in connection.execute(query)}
        cells = [counts.get((said, label), 0) for said in (True, False) for label in (True, False)]
        return cells, counts.get((None, None), 0)

    def review(self, key: Key, now: float, kind: ReviewFilter, limit: int) -> list[ReviewItem]:
        """Unsure grades and randomly drawn sure ones, by turns."""
        query = select(_grades).where(_grades.c.rollout == rollout_id_query(key))
        query = query.where(_grades.c.expires > now).order_by(_grades.c.id).limit(limit)
        with self._database.read() as connection:
            lists = [connection.execute(query.where(each)).all() for each in _FILTERS[kind]]
        return [_item(row) for turn in zip_longest(*lists) for row in turn if row][:limit]

    def label(
        self, key: Key, run: Run | None, id: str, label: bool, by: str | None, now: float
    ) -> ReviewItem | None:
        """None if there is no such grade. The label on an unsure grade of the run under way
        becomes that answer's value, and so cannot be changed."""
        with self._database.write(key) as tx:
            this = (_grades.c.rollout == tx.rollout, _grades.c.id == id)
            query = select(_grades).where(*this, _grades.c.expires > now)
            row = tx.connection.execute(query).first()
            if row is None:
                return None
            record = _item(row).record
            if run and run.id == row.run_id and row.passed is None and row.label != label:
                if row.label is not None:
                    raise UserError("That answer has been counted under its first label already.")
                _count_label(tx, run, record, label)
            tx.connection.execute(update(_grades).where(*this).values(label=label, labelled_by=by))
        return ReviewItem(id, row.metric, record, label, by)

    def expire(self, now: float) -> None:
        """Texts go when the policy's retention ends, as do those that an ended run left queued."""
        expired = _grades.c.expires <= now
        ended = select(_runs.c.id).where(_runs.c.ended_at.is_not(None))
        changes = (
            delete(_grades).where(expired, _UNLABELLED | _UNSURE),
            update(_grades).where(expired).values(record=None, expires=None),
            delete(_jobs).where(_jobs.c.run.in_(ended)),
        )
        with self._database.exclusive("prune") as connection:
            rows = sum(connection.execute(change).rowcount for change in changes)
        self._deletions += rows

    def expire_uncaptured(self) -> None:
        """Release 0.1.0 kept graded answers under `capture.samples: 0` too."""
        of_run = (_grades.c.rollout == _runs.c.rollout, _grades.c.run_id == _runs.c.name)
        has_text = exists().where(*of_run, _grades.c.expires.is_not(None))
        with self._database.exclusive("prune") as connection:
            runs = connection.execute(select(*_runs.c["rollout", "name", "run"]).where(has_text))
            for rollout, name, stored in runs.all():
                if not Run.model_validate_json(stored).plan.capture.samples:
                    own = (_grades.c.rollout == rollout, _grades.c.run_id == name)
                    connection.execute(update(_grades).where(*own).values(expires=0.0))

    def charge(
        self, judge: str, allows: Callable[[int, float], bool], now: float, calls: int, cost: float
    ) -> bool:
        """Add to today's totals, unless that begins a call which `allows` refuses."""
        day = int(now // 86_400)
        query = select(_spend.c.calls, _spend.c.cost).where(_spend.c.judge == judge)
        with self._database.exclusive(f"judge {judge}") as connection:
            so_far, spent = connection.execute(query.where(_spend.c.day == day)).first() or (0, 0.0)
            if calls > 0 and not allows(so_far, spent):
                return False
            _SPEND(connection, [(judge, day, so_far + calls, spent + cost)])
        return True


def _job_name(sample: RedactedExchange) -> str:
    """While stable is being measured, a mirrored request is drawn in two cohorts."""
    return f"{sample.cohort}/{sample.request}"


def _the_job(owner: Any, job: JudgeJob) -> tuple[ColumnElement[bool], ...]:
    name = _job_name(job.sample)
    return _jobs.c.run == owner, _jobs.c.metric == job.metric, _jobs.c.request == name


def _count_label(tx: Transaction, run: Run, record: GradeRecord, label: bool) -> None:
    """It is no bad event: people label out of order, and one half of a pair at a time."""
    sample = record.sample
    cohort = BatchBuilder(run.plan)[sample.cohort]
    for response in sample.replies:
        cohort.add(record.metric, sample.unit, sample.time, {response.arm: float(label)})
        cohort.unreadable[record.metric][response.arm] -= 1
    with open_run_evidence(tx, run) as evidence:
        evidence.fold(structs.replace(cohort.build(), bad_events=[]))


def _keep_for_review(
    tx: Transaction, run: Run, judge: str, metric: str, records: list[GradeRecord], now: float
) -> None:
    expires = now + run.plan.capture.retention
    rows = []
    for record in records:
        arms = [response.arm for response in record.sample.replies]
        id = digest([run.salt, record.metric, record.sample.request, arms])
        stored = msgpack.encode(record)
        rows.append((tx.rollout, id, judge, metric, run.id, record.verdict.passed, expires, stored))
    _ADD_GRADES(tx.connection, rows)
    waiting = (_grades.c.rollout == tx.rollout, _UNLABELLED)
    superseded = (_grades.c.metric == metric, _grades.c.judge != judge)
    tx.connection.execute(delete(_grades).where(*waiting, *superseded))
    unsure_in_past_runs = (_grades.c.judge == judge, _UNSURE, _grades.c.run_id != run.id)
    tx.connection.execute(delete(_grades).where(*waiting, *unsure_in_past_runs))
    for kind, room in ((_UNSURE, UNSURE_KEPT), (~_UNSURE, SURE_KEPT)):
        group = (*waiting, _grades.c.judge == judge, kind)
        edge = select(_grades.c.id).where(*group).order_by(_grades.c.id).offset(room).limit(1)
        first_over = tx.connection.scalar(edge)
        if first_over is not None:
            tx.connection.execute(delete(_grades).where(*group, _grades.c.id >= first_over))


def _item(row: Any) -> ReviewItem:
    record = msgpack.decode(row.record, type=GradeRecord)
    if not record.sample.redaction:
        reason = redacted_reason(record.verdict.reason, record.sample)
        record.verdict = structs.replace(record.verdict, reason=reason)
        record.sample = redacted_sample(record.sample)
    return ReviewItem(row.id, row.metric, record, row.label, row.labelled_by)
