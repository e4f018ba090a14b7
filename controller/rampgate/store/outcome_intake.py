"""Takes what applications report: outcomes, labels and clicks."""

import math
from collections.abc import Sequence
from hashlib import blake2b
from typing import Any

import msgspec
from sqlalchemy import select

from rampgate.attribution.outcomes import Outcome, OutcomeCounts
from rampgate.responses.interleave import item_id
from rampgate.responses.json_documents import number
from rampgate.routing import unit_key
from rampgate.spec.policy import PolicySpec
from rampgate.spec.resources import Key
from rampgate.spec.state import Run
from rampgate.store import settling
from rampgate.store.bulk import Upsert, among, fetch_tuples, table_of
from rampgate.store.database import Database, Transaction
from rampgate.store.outcomes import OWN, SKEW, last_serial, latest, request_key
from rampgate.store.run_evidence import open_run_evidence
from rampgate.store.tables import FeedRow, OutcomeRow

LONGEST_EVENT = 256

LONGEST_TEXT = 4096
"""Of a value or an item."""

_reports = table_of(OutcomeRow)

_TOKENS = select(_reports.c.token, _reports.c.proof).where(among(_reports.c.token, "keys"), OWN)

_ADD = Upsert(
    OutcomeRow, "rollout serial event time received amount truth unit request item token proof"
)

_HEAR = Upsert(FeedRow, "rollout event time serial", replace="time serial")

Token = tuple[int, int]


class OutcomeStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    def add(
        self, key: Key, hash_key: str, run: Run | None, reports: Sequence[Outcome], now: float
    ) -> OutcomeCounts:
        """Store all of the reports, or raise ValueError and store none."""
        _check(reports, run)
        secret = hash_key.encode()
        tokens = [None if r.id is None else _token(secret, r.id) for r in reports]
        with self._database.write(key) as tx:
            fresh = _unrepeated(tx, reports, tokens)
            first = last_serial(tx) + 1
            rows = [
                (tx.rollout, serial, r.event, float(r.time), float(now))
                + _columns(tx, hash_key, run, r)
                + (token or (None, None))
                for serial, (r, token) in enumerate(fresh, first)
            ]
            _ADD(tx.connection, rows)
            _note_life(tx, [report for report, _ in fresh], first, now)
            if run and len(rows) >= settling.BUSY:
                with open_run_evidence(tx, run) as book:
                    settling.keep_up(book, now, len(rows))
        return OutcomeCounts(len(rows), len(reports) - len(rows))


def _check(reports: Sequence[Outcome], run: Run | None) -> None:
    numeric = {m.outcome.event for m in run.plan.metrics if m.outcome} if run else set()
    by_unit = numeric - _events_by_request(run.plan) if run and not run.plan.unit.request else set()
    for place, report in enumerate(reports, 1):
        if report.unit is None and report.event in by_unit:
            raise ValueError(
                f"Outcome {place}: unit is needed, since a metric counts {report.event} by unit"
            )
        if fault := _fault(report, numeric):
            raise ValueError(f"Outcome {place}: {fault}")


def _events_by_request(plan: PolicySpec) -> set[str]:
    sources = [m.label for m in plan.metrics] + [stage.interleave for stage in plan.stages]
    return {source.event for source in sources if source}


def _fault(report: Outcome, numeric: set[str]) -> str | None:
    value = report.value
    if not (0 < len(report.event) <= LONGEST_EVENT and report.event.isprintable()):
        return f"event must be 1 to {LONGEST_EVENT} printable characters"
    if not math.isfinite(report.time):
        return "time must be a finite number"
    if report.item and (len(report.item) > LONGEST_TEXT or "\0" in report.item):
        return f"item must be text of at most {LONGEST_TEXT} characters"
    if not isinstance(value, str):
        return "value must be a finite number" if number(value) is None else None
    if len(value) > LONGEST_TEXT:
        return f"value must be at most {LONGEST_TEXT} characters"
    if report.event in numeric and number(value) is None:
        return f"value must be a number, true or false, since a metric adds up {report.event}"
    return None


def _token(secret: bytes, id: str) -> Token:
    """128 bits, of which half are indexed: with 64, one of a few billion ids would be dropped."""
    digest = blake2b(id.encode(), key=secret, digest_size=16).digest()
    return int.from_bytes(digest[:8], signed=True), int.from_bytes(digest[8:], signed=True)


def _unrepeated(
    tx: Transaction, reports: Sequence[Outcome], tokens: Sequence[Token | None]
) -> list[tuple[Outcome, Token | None]]:
    seen: set[Token] = set()
    if keys := sorted(token[0] for token in tokens if token):
        seen.update(fetch_tuples(tx.connection, _TOKENS, {"keys": keys, "owner": tx.rollout}))
    fresh = []
    for report, token in zip(reports, tokens, strict=True):
        if token not in seen:
            fresh.append((report, token))
        if token:
            seen.add(token)
    return fresh


def _columns(tx: Transaction, hash_key: str, run: Run | None, report: Outcome) -> tuple[Any, ...]:
    """From `amount` to `item`."""
    unit, truth, request = report.unit, None, None
    if report.request is not None:
        truth, request = msgspec.json.encode(report.value), request_key(tx, report.request)
        if run.plan.unit.request is not None if run else unit is None:
            unit = report.request.encode()
    hashed = None if unit is None else unit_key(hash_key, unit)
    return number(report.value), truth, hashed, request, report.item and item_id(report.item)


def _note_life(tx: Transaction, reports: Sequence[Outcome], first: int, now: float) -> None:
    """A feed is alive up to its reports' own times: a backfill says nothing about today."""
    times: dict[str, float] = {}
    serials = {}
    for serial, report in enumerate(reports, first):
        times[report.event] = max(report.time, times.get(report.event, -math.inf))
        serials[report.event] = serial
    times = {event: float(min(time + SKEW, now)) for event, time in times.items()}
    for event, before in latest(tx, times).items():
        times[event] = max(times[event], before.time)
    _HEAR(tx.connection, [(tx.rollout, event, times[event], serials[event]) for event in times])
