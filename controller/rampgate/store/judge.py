"""The tables behind judges. A calibration outlasts a run, so verdicts belong to the rollout."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any, Literal

from msgspec import Struct, msgpack, structs
from sqlalchemy import ColumnElement, Index, bindparam, delete, func, select, update
from sqlmodel import Field

from rampgate.errors import UserError
from rampgate.evidence import batch
from rampgate.judge.calibration import ConfusionMatrix
from rampgate.judge.grading import Passes, tallies, wording
from rampgate.judge.prompt import Grade
from rampgate.spec.base import digest
from rampgate.spec.resources import Key
from rampgate.spec.state import Run
from rampgate.store.bulk import Upsert, table_of
from rampgate.store.database import Database, Transaction
from rampgate.store.outcomes import request_key
from rampgate.store.run_evidence import RunEvidence, open_run_evidence
from rampgate.store.runs import run_id_query
from rampgate.store.tables import (
    JobRow,
    Row,
    RunRow,
    bigint,
    double,
    rollout_id_query,
    sparse_index,
)


class GradeRow(Row, table=True):
    """A verdict that waits for a person's label, or has one."""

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


# The queue of samples that wait for a judge.

LONGEST_QUEUE = 2000

_LENGTH = select(func.count()).where(table_of(JobRow).c.run == bindparam("owner"))

_ADD_JOBS = Upsert(JobRow, "run metric request time claimed_until attempts sample")


def job_name(sample: batch.RedactedExchange) -> str:
    """While stable is being measured, a mirrored request is drawn in two cohorts."""
    return f"{sample.cohort}/{sample.request}"


def enqueue_for_judge(book: RunEvidence, samples: Sequence[batch.RedactedExchange]) -> None:
    """What does not fit is dropped, by request id so that neither arm is favoured."""
    if not samples:
        return
    room = LONGEST_QUEUE - book.connection.execute(_LENGTH, {"owner": book.id}).scalar_one()
    drawn = sorted(samples, key=lambda sample: request_key(book.tx, sample.request))
    jobs = [(metric, sample) for sample in drawn for metric in sample.judges][: max(room, 0)]
    rows = [(book.id, metric, job_name(s), s.time, 0.0, 0, msgpack.encode(s)) for metric, s in jobs]
    _ADD_JOBS(book.connection, rows)


# The queue for judges, their verdicts, people's labels, and what judges have cost.

SURE_KEPT = 200

UNSURE_KEPT = 1000
"""How many verdicts of each kind wait for a label, for one question."""

LONGEST_DELAY = 300.0

ReviewFilter = Literal["all", "unsure", "sure", "labelled"]

_jobs, _verdicts, _spend = table_of(JobRow), table_of(GradeRow), table_of(SpendRow)

_runs = table_of(RunRow)

_UNLABELLED, _UNSURE = _verdicts.c.label.is_(None), _verdicts.c.passed.is_(None)

_ADD_GRADES = Upsert(GradeRow, "rollout id judge metric run_id passed expires record")

_SPEND = Upsert(SpendRow, "judge day calls cost", replace="day calls cost")


@dataclass(frozen=True, slots=True)
class JudgeJob:
    metric: int
    sample: batch.RedactedExchange
    attempts: int


@dataclass(frozen=True, slots=True)
class GradedJob:
    job: JudgeJob
    verdicts: Mapping[int, Grade] = field(default_factory=dict)
    """By arm."""
    failed: Sequence[int] = ()
    """The arms that failed a check, and so were not put to the judge."""


class GradeRecord(Struct):
    """What a verdict was about."""

    metric: int
    question: str
    sample: batch.RedactedExchange
    """With only the replies that the verdict holds for: two if both arms said the same."""
    verdict: Grade


@dataclass(frozen=True, slots=True)
class ReviewItem:
    id: str
    metric: str
    record: GradeRecord
    label: bool | None
    labelled_by: str | None


class JudgeStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    def due(self, key: Key, run: Run, metric: int, now: float, limit: int) -> list[JudgeJob]:
        """Nothing is claimed: only the leader asks, and a job that is ruled twice counts once."""
        query = (
            select(_jobs.c.sample, _jobs.c.attempts)
            .where(_jobs.c.run == run_id_query(key, run.id), _jobs.c.metric == metric)
            .where(_jobs.c.claimed_until <= now)
            .order_by(_jobs.c.attempts, _jobs.c.time)
            .limit(limit)
        )
        with self._database.read() as connection:
            rows = connection.execute(query).all()
        return [
            JudgeJob(metric, msgpack.decode(row[0], type=batch.RedactedExchange), row[1])
            for row in rows
        ]

    def postpone(self, key: Key, run: Run, jobs: Sequence[JudgeJob], now: float) -> None:
        with self._database.write(key) as tx:
            for job in jobs:
                later = now + min(2.0**job.attempts, LONGEST_DELAY)
                change = update(_jobs).where(*_the_job(run_id_query(key, run.id), job))
                tx.connection.execute(change.values(attempts=job.attempts + 1, claimed_until=later))

    def rule(
        self, key: Key, run: Run, judge: str, rulings: Sequence[GradedJob], now: float
    ) -> None:
        """Count sure verdicts as evidence, and keep verdicts for review. The rulings are for one
        metric, whose question and model `judge` identifies."""
        with self._database.write(key) as tx, open_run_evidence(tx, run) as book:
            fresh = [
                ruling
                for ruling in rulings
                if tx.connection.execute(
                    delete(_jobs).where(*_the_job(book.id, ruling.job))
                ).rowcount
            ]
            for tally in tallies(
                run.plan, ((r.job.metric, r.job.sample, _passes(r)) for r in fresh)
            ):
                book.fold(tally)
            if fresh:
                _keep(tx, run, judge, fresh, now)

    def standing(self, key: Key, judge: str) -> tuple[ConfusionMatrix, int]:
        """How the labels compare with the sure verdicts, and how many unsure ones wait."""
        group = (_verdicts.c.passed, _verdicts.c.label)
        query = select(*group, func.count()).group_by(*group)
        query = query.where(
            _verdicts.c.rollout == rollout_id_query(key), _verdicts.c.judge == judge
        )
        with self._database.read() as connection:
            counts = {(passed, label): count for passed, label, count in connection.execute(query)}
        cells = (counts.get((said, label), 0) for said in (True, False) for label in (True, False))
        return ConfusionMatrix(*cells), counts.get((None, None), 0)

    def review(
        self, key: Key, now: float, kind: ReviewFilter = "all", limit: int = 20
    ) -> list[ReviewItem]:
        """Unsure verdicts and randomly drawn sure ones, by turns."""
        kinds = {
            "unsure": _UNLABELLED & _UNSURE,
            "sure": _UNLABELLED & ~_UNSURE,
            "labelled": ~_UNLABELLED,
        }
        query = select(_verdicts).where(_verdicts.c.rollout == rollout_id_query(key))
        query = query.where(_verdicts.c.expires > now).order_by(_verdicts.c.id).limit(limit)
        with self._database.read() as connection:
            lists = [
                connection.execute(query.where(kinds[name])).all()
                for name in (("unsure", "sure") if kind == "all" else (kind,))
            ]
        return [_item(row) for turn in zip_longest(*lists) for row in turn if row][:limit]

    def label(
        self, key: Key, run: Run | None, id: str, label: bool, by: str | None, now: float
    ) -> ReviewItem | None:
        """None if there is no such verdict. The label on an unsure verdict of the run under way
        becomes that answer's value, and so cannot be changed."""
        with self._database.write(key) as tx:
            this = (_verdicts.c.rollout == tx.rollout, _verdicts.c.id == id)
            query = select(_verdicts).where(*this, _verdicts.c.expires > now)
            if (row := tx.connection.execute(query).first()) is None:
                return None
            record = _item(row).record
            if run and run.id == row.run_id and row.passed is None and row.label != label:
                if row.label is not None:
                    raise UserError("That answer has been counted under its first label already.")
                _count(tx, run, record, label)
            tx.connection.execute(
                update(_verdicts).where(*this).values(label=label, labelled_by=by)
            )
        return ReviewItem(id, row.metric, record, label, by)

    def expire(self, now: float) -> None:
        """Texts go when the policy's retention ends, as do those that an ended run left queued."""
        expired = _verdicts.c.expires <= now
        ended = select(_runs.c.id).where(_runs.c.ended_at.is_not(None))
        with self._database.exclusive("prune") as connection:
            connection.execute(delete(_verdicts).where(expired, _UNLABELLED | _UNSURE))
            connection.execute(update(_verdicts).where(expired).values(record=None, expires=None))
            connection.execute(delete(_jobs).where(_jobs.c.run.in_(ended)))

    def charge(
        self, judge: str, now: float, calls: int, cost: float, allows: Callable[[int, float], bool]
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


def _the_job(owner: Any, job: JudgeJob) -> tuple[ColumnElement[bool], ...]:
    name = job_name(job.sample)
    return _jobs.c.run == owner, _jobs.c.metric == job.metric, _jobs.c.request == name


def _passes(ruling: GradedJob) -> Passes:
    judged = {arm: verdict.passed for arm, verdict in ruling.verdicts.items()}
    return judged | dict.fromkeys(ruling.failed, False)


def _count(tx: Transaction, run: Run, record: GradeRecord, label: bool) -> None:
    """It is no strike: people label out of order, and one half of a pair at a time."""
    passes = {reply.arm: label for reply in record.sample.replies}
    with open_run_evidence(tx, run) as book:
        for tally in tallies(run.plan, [(record.metric, record.sample, passes)]):
            now_read = {record.metric: dict.fromkeys(passes, -1)}
            book.fold(structs.replace(tally, bad_events=[], unreadable=now_read))


def _keep(tx: Transaction, run: Run, judge: str, rulings: Sequence[GradedJob], now: float) -> None:
    metric = run.plan.metrics[rulings[0].job.metric]
    rows = []
    for ruling in rulings:
        job, sample = ruling.job, ruling.job.sample
        for arms in _alike(ruling):
            verdict = ruling.verdicts[arms[0]]
            about = structs.replace(sample, replies=[r for r in sample.replies if r.arm in arms])
            record = msgpack.encode(GradeRecord(job.metric, metric.chosen.question, about, verdict))
            id = digest([run.salt, job.metric, sample.request, arms])
            expires = now + run.plan.capture.retention
            rows.append(
                (tx.rollout, id, judge, metric.name, run.id, verdict.passed, expires, record)
            )
    _ADD_GRADES(tx.connection, rows)
    waiting = (_verdicts.c.rollout == tx.rollout, _UNLABELLED)
    superseded = (_verdicts.c.metric == metric.name, _verdicts.c.judge != judge)
    tx.connection.execute(delete(_verdicts).where(*waiting, *superseded))
    old_doubts = (_verdicts.c.judge == judge, _UNSURE, _verdicts.c.run_id != run.id)
    tx.connection.execute(delete(_verdicts).where(*waiting, *old_doubts))
    for kind, room in ((_UNSURE, UNSURE_KEPT), (~_UNSURE, SURE_KEPT)):
        group = (*waiting, _verdicts.c.judge == judge, kind)
        edge = select(_verdicts.c.id).where(*group).order_by(_verdicts.c.id).offset(room).limit(1)
        if (first_over := tx.connection.scalar(edge)) is not None:
            tx.connection.execute(delete(_verdicts).where(*group, _verdicts.c.id >= first_over))


def _alike(ruling: GradedJob) -> list[list[int]]:
    """The judged arms, those that said the same together."""
    groups: dict[str, list[int]] = {}
    for reply in ruling.job.sample.replies:
        if reply.arm in ruling.verdicts:
            groups.setdefault(wording(reply), []).append(reply.arm)
    return list(groups.values())


def _item(row: Any) -> ReviewItem:
    record = msgpack.decode(row.record, type=GradeRecord)
    return ReviewItem(row.id, row.metric, record, row.label, row.labelled_by)
