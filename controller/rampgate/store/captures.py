"""The exchanges that a run keeps for people to read."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec import msgpack
from sqlalchemy import bindparam, delete, func, select

from rampgate.evidence.batch import RedactedExchange
from rampgate.scoring.first_release import redacted_sample
from rampgate.spec.resources import Key
from rampgate.store.bulk import Upsert, table_of
from rampgate.store.database import Database
from rampgate.store.run_evidence import RunEvidence
from rampgate.store.runs import run_id_query
from rampgate.store.tables import CaptureRow, RunRow, rollout_id_query

ORDINARY_SHARE = 0.2
"""The part of a full set that failures and disagreements cannot take from ordinary exchanges."""

_captures = table_of(CaptureRow)
_runs = table_of(RunRow)
_OF_RUN = _captures.c.run == bindparam("owner")
_GROUP = (_captures.c.ordinary, _captures.c.cohort)
_SIZES = select(*_GROUP, func.count()).where(_OF_RUN).group_by(*_GROUP)
_OLDEST = (
    select(_captures.c.request)
    .where(_OF_RUN, *(column == bindparam(column.name) for column in _GROUP))
    .order_by(_captures.c.time)
    .limit(bindparam("limit"))
)
_EVICT = delete(_captures).where(_OF_RUN, _captures.c.request.in_(_OLDEST))
_ADD = Upsert(CaptureRow, "run request ordinary cohort time expires sample")
_SAMPLE = msgpack.Decoder(RedactedExchange)


@dataclass(frozen=True, slots=True)
class CapturePage:
    samples: list[RedactedExchange]
    total: int


class CaptureStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    def list(
        self, key: Key, run_id: str, now: float, offset: int = 0, limit: int = 50
    ) -> CapturePage:
        """Disagreements and failures first, and within each kind the newest."""
        kept = (_captures.c.run == run_id_query(key, run_id), _captures.c.expires > now)
        order = (_captures.c.ordinary, _captures.c.time.desc(), _captures.c.request)
        query = select(_captures.c.sample).where(*kept).order_by(*order).offset(offset).limit(limit)
        with self._database.read() as connection:
            samples = [stored_sample(sample) for sample in connection.scalars(query)]
            return CapturePage(samples, connection.scalar(select(func.count()).where(*kept)) or 0)

    def get(self, key: Key, request: str, now: float) -> RedactedExchange | None:
        """From any of the rollout's runs."""
        if not request.isprintable():
            return None
        runs = select(_runs.c.id).where(_runs.c.rollout == rollout_id_query(key))
        query = select(_captures.c.sample).where(
            _captures.c.run.in_(runs), _captures.c.request == request, _captures.c.expires > now
        )
        with self._database.read() as connection:
            sample = connection.scalar(query)
        return stored_sample(sample) if sample else None


def stored_sample(stored: bytes) -> RedactedExchange:
    return redacted_sample(_SAMPLE.decode(stored))


def offer(evidence: RunEvidence, samples: Sequence[RedactedExchange], now: float) -> None:
    capture = evidence.run.plan.capture
    if not (samples and capture.samples):
        return
    expires = now + capture.retention
    run = evidence.id
    rows = [
        (run, s.request, s.interest == "ordinary", s.cohort, s.time, expires, msgpack.encode(s))
        for s in samples
    ]
    _ADD(evidence.connection, rows)
    groups = evidence.connection.execute(_SIZES, {"owner": run})
    sizes = Counter({(ordinary, cohort): size for ordinary, cohort, size in groups})
    for (ordinary, cohort), count in _excess(sizes, capture.samples).items():
        group = {"owner": run, "ordinary": ordinary, "cohort": cohort, "limit": count}
        evidence.connection.execute(_EVICT, group)


def _excess(sizes: Counter[tuple[bool, str]], room: int) -> Counter[tuple[bool, str]]:
    """How many each group gives up. The largest cohort goes first, so that a long canary does not
    push out all of the shadow's pairs."""
    left = sizes.copy()
    for _ in range(sizes.total() - room):
        ordinary = sum(size for (is_ordinary, _), size in left.items() if is_ordinary)
        ordinary_gives = ordinary > int(room * ORDINARY_SHARE)
        givers = (group for group in left if group[0] == ordinary_gives)
        left[max(givers, key=left.__getitem__)] -= 1
    return sizes - left
