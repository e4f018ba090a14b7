"""What is known of each router process: where its batches have got to, and what it may hold."""

import math
from dataclasses import dataclass

from msgspec import Struct, msgpack
from sqlalchemy import Connection, bindparam, select

from rampgate.evidence import batch as batch_module
from rampgate.evidence.heartbeats import SILENCE_SECONDS
from rampgate.spec.resources import Key
from rampgate.spec.state import Run
from rampgate.store.bulk import Upsert, table_of
from rampgate.store.database import Transaction
from rampgate.store.tables import RouterRow, rollout_id_query

_MEMORY = 5.0
"""The time constant, in seconds, of a router's recent traffic."""

_LATE = 3.0
"""A batch that took this many seconds to arrive was held up."""

_LONGEST_SPAN = 8.0
"""One that covers more seconds than this had to wait for the one before it."""

_routers = table_of(RouterRow)

_ROWS = select(_routers.c.heard, _routers.c.serving, _routers.c.pulse)

_ALL = _ROWS.where(_routers.c.rollout == bindparam("owner"))

_ONE = _ALL.where(_routers.c.boot == bindparam("boot"))

_NAMED = _ALL.add_columns(_routers.c.boot)

_PUT = Upsert(RouterRow, "rollout boot heard serving pulse", replace="heard serving pulse")


class Heartbeat(Struct):
    """From a router's latest batch. Its requests, seconds and batches fade with age."""

    sequence: int
    time: float
    revision: str
    draining: int
    problems: list[str]
    requests: float
    seconds: float
    batches: float
    behind: float = 0.0
    """The seconds of traffic that it has been unable to deliver, as far as is known."""

    @property
    def held(self) -> float:
        """The requests whose evidence would die with it."""
        return 2 * self.usual + self.behind * self.requests / max(
            self.seconds, batch_module.SHIP_INTERVAL
        )

    @property
    def usual(self) -> float:
        """The requests in one of its recent batches, or in a shipping interval if that is more."""
        return self.requests / max(min(self.batches, self.seconds / batch_module.SHIP_INTERVAL), 1)


_PULSE = msgpack.Decoder(Heartbeat)


@dataclass(frozen=True, slots=True)
class BatchArrival:
    repeated: bool
    missing: int = 0
    """Batches that were acknowledged, or given up, and are not in this database."""
    usual: float = 0.0
    """Requests in a batch."""

    def lost(self, run: Run, now: float) -> float:
        """Batches from before the run began were none of its own."""
        possible = max(now - run.started_at, 0) / batch_module.SHIP_INTERVAL + 1
        return min(self.missing, possible) * max(self.usual, 1)


@dataclass(frozen=True, slots=True)
class RouterCoverage:
    last_batch: float | None
    lost: float
    """The requests that routers may have held when they fell silent."""
    problems: tuple[str, ...]


def hear(tx: Transaction, batch: batch_module.Batch, now: float, delay: float) -> BatchArrival:
    row = tx.connection.execute(_ONE, {"owner": tx.rollout, "boot": batch.boot}).first()
    before = _PULSE.decode(row.pulse) if row else None
    if delay > _LATE or (before and batch.time - before.time > _LONGEST_SPAN):
        _note_outage(tx, now, row.heard if row else now)
    if row and before and batch.sequence <= before.sequence:
        before.behind = delay if delay > _LATE else 0.0
        _PUT(tx.connection, [(tx.rollout, batch.boot, now, row.serving, msgpack.encode(before))])
        return BatchArrival(repeated=True)
    pulse = _next_pulse(before, batch, same_run=bool(row and row.serving == batch.run))
    pulse.behind = delay if delay > _LATE and before else 0.0
    serving = None if batch.closing else batch.run
    _PUT(tx.connection, [(tx.rollout, batch.boot, now, serving, msgpack.encode(pulse))])
    missing = max(batch.sequence - (before.sequence if before else 0) - 1, 0)
    usual = max(each.usual for each in (before, pulse) if each)
    return BatchArrival(False, missing, usual)


def fleet(tx: Transaction, run: Run, now: float) -> RouterCoverage:
    rows = tx.connection.execute(_ALL, {"owner": tx.rollout}).all()
    lost, problems = 0.0, set()
    for heard, serving, encoded in rows:
        if serving is not None and now - heard <= SILENCE_SECONDS:
            problems.update(_PULSE.decode(encoded).problems)
        elif serving == run.id:
            lost += _PULSE.decode(encoded).held
    return RouterCoverage(
        max((row.heard for row in rows), default=None), lost, tuple(sorted(problems))
    )


def live(connection: Connection, key: Key, now: float) -> list[Heartbeat]:
    query = _ROWS.where(
        _routers.c.rollout == rollout_id_query(key), _routers.c.heard >= now - SILENCE_SECONDS
    )
    return [_PULSE.decode(r.pulse) for r in connection.execute(query) if r.serving is not None]


def _note_outage(tx: Transaction, now: float, last_heard: float) -> None:
    """A held-up batch shows that routers went on serving while they could not be heard. One that
    fell silent with this one, or with all, may have served until now, even if it never returns."""
    rows = tx.connection.execute(_NAMED, {"owner": tx.rollout}).all()
    latest = max((row.heard for row in rows), default=now)
    silences = [began for began in (last_heard, latest) if now - began > _LATE]
    for heard, serving, encoded, boot in rows:
        pulse = _PULSE.decode(encoded)
        slack = 1 + 2 * pulse.seconds / pulse.batches
        if serving and any(abs(began - heard) <= slack for began in silences):
            pulse.behind = max(pulse.behind, now - heard)
            _PUT(tx.connection, [(tx.rollout, boot, heard, serving, msgpack.encode(pulse))])


def _next_pulse(before: Heartbeat | None, batch: batch_module.Batch, same_run: bool) -> Heartbeat:
    requests, seconds, batches = float(batch.matched), batch_module.SHIP_INTERVAL, 1.0
    if before and same_run:
        seconds = max(batch.time - before.time, 0.0)
        if before.behind or seconds > _LONGEST_SPAN:  # A backlog is no usual batch.
            batches = max(seconds / batch_module.SHIP_INTERVAL, 1)
        kept = math.exp(-seconds / _MEMORY)
        requests += kept * before.requests
        seconds += kept * before.seconds
        batches += kept * before.batches
    problems = [problem[:500] for problem in batch.problems[:10]]
    return Heartbeat(
        batch.sequence, batch.time, batch.revision, batch.draining, problems,
        requests, seconds, batches,
    )  # fmt: skip
