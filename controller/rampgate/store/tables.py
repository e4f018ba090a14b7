"""The tables. Times are seconds since the epoch.

There are no foreign keys: a cascade over ten million rows would be one long transaction, so
`retention` deletes children first, in chunks. It finds them by their first column, which names
their owner: `rollout`, `run` or `cohort`.
"""

from typing import Any, ClassVar

from sqlalchemy import BigInteger, Double, Index, Integer, MetaData, ScalarSelect, select, text
from sqlmodel import Field, SQLModel, col

from rampgate.spec.resources import Key


class Row(SQLModel):
    metadata: ClassVar[MetaData] = MetaData()


def bigint(**options: Any) -> Any:
    return Field(sa_type=BigInteger, **options)


def double(**options: Any) -> Any:
    return Field(sa_type=Double, **options)


def serial() -> Any:
    return Field(primary_key=True, sa_type=Integer)


def sparse_index(name: str, *columns: str) -> Index:
    """An index of the rows in which its last column has a value."""
    filled = text(f"{columns[-1]} IS NOT NULL")
    return Index(name, *columns, sqlite_where=filled, postgresql_where=filled)


CLUSTERED = {"sqlite_with_rowid": False}
"""Keeps small rows in the primary key's own tree, which saves a write for each."""
NEVER_REUSED = {"sqlite_autoincrement": True}


class RolloutRow(Row, table=True):
    __tablename__ = "rollouts"
    __table_args__ = (Index("rollouts_by_key", "namespace", "name", unique=True), NEVER_REUSED)

    id: int = serial()
    namespace: str
    name: str | None
    """None once the rollout is deleted, which hides all its rows at once."""
    status: str | None


class RunRow(Row, table=True):
    __tablename__ = "runs"
    __table_args__ = (Index("runs_by_name", "rollout", "name", unique=True), NEVER_REUSED)

    id: int = serial()
    rollout: int
    name: str
    """`Run.id`."""
    number: int | None
    """None for a bake, and until its next status for a run that was met without being opened."""
    run: str
    status: str | None
    started_at: float = double()
    ended_at: float | None = double()
    wiped: bool
    pruned: bool
    """Whether its unit rows are gone."""


class ProgressRow(Row, table=True):
    """Apart from the run's row, which holds the whole plan, because each batch rewrites it."""

    __tablename__ = "progress"

    run: int = Field(primary_key=True, sa_column_kwargs={"autoincrement": False})
    progress: bytes


class CohortRow(Row, table=True):
    __tablename__ = "cohorts"
    __table_args__ = (Index("cohorts_by_name", "run", "name", unique=True), NEVER_REUSED)

    id: int = serial()
    run: int
    name: str
    ledger: bytes
    """Its `CohortSums`."""


class UnitRow(Row, table=True):
    """What a cohort's sums remember of one unit."""

    __tablename__ = "units"
    __table_args__ = (sparse_index("units_by_exposure", "cohort", "seen"), CLUSTERED)

    cohort: int = Field(primary_key=True)
    unit: int = bigint(primary_key=True)
    state: bytes | None
    seen: float | None = double()
    """Its first exposure, where that opens a window."""
    arm: int | None
    vote: int | None
    """The arm that it preferred in an interleaving."""


class OutcomeRow(Row, table=True):
    """An outcome, a label or a click."""

    __tablename__ = "reports"
    __table_args__ = (
        sparse_index("reports_by_unit", "unit"),
        sparse_index("reports_by_request", "request"),
        sparse_index("reports_by_token", "token"),
        CLUSTERED,
    )

    rollout: int = Field(primary_key=True)
    serial: int = bigint(primary_key=True)
    """The order of arrival within the rollout."""
    event: str
    time: float = double()
    received: float = double()
    amount: float | None = double()
    """None where the value is no number."""
    truth: bytes | None
    """The value as it was posted, where it may be a label."""
    unit: int | None = bigint()
    request: int | None = bigint()
    item: str | None
    token: int | None = bigint()
    proof: int | None = bigint()
    """With `token`, a keyed hash of the outcome's id."""


class FeedRow(Row, table=True):
    """The latest life that each event has shown."""

    __tablename__ = "feeds"
    __table_args__ = (Index("feeds_by_serial", "rollout", "serial"), CLUSTERED)

    rollout: int = Field(primary_key=True)
    event: str = Field(primary_key=True)
    time: float = double()
    serial: int = bigint()


class PredictionRow(Row, table=True):
    """Kept until it is scored."""

    __tablename__ = "predictions"
    __table_args__ = (sparse_index("predictions_by_due", "run", "due"), CLUSTERED)

    run: int = Field(primary_key=True)
    request: int = bigint(primary_key=True)
    metric: int = Field(primary_key=True)
    prediction: bytes
    truth: bytes | None
    due: float | None = double()
    """When it is to be scored. None until it has a label."""


class ImpressionRow(Row, table=True):
    __tablename__ = "impressions"
    __table_args__ = (sparse_index("impressions_by_unit", "unit"), CLUSTERED)

    cohort: int = Field(primary_key=True)
    request: int = bigint(primary_key=True)
    unit: int = bigint()
    teams: bytes


class RouterRow(Row, table=True):
    """One life of one router process."""

    __tablename__ = "routers"
    __table_args__ = (CLUSTERED,)

    rollout: int = Field(primary_key=True)
    boot: str = Field(primary_key=True)
    heard: float = double()
    serving: str | None
    """The id of the run that it last had evidence for. None once it has closed."""
    pulse: bytes
    """Its `Heartbeat`."""


class CaptureRow(Row, table=True):
    __tablename__ = "captures"
    __table_args__ = (
        Index("captures_by_expiry", "expires"),
        Index("captures_by_group", "run", "ordinary", "cohort", "time"),
    )

    run: int = Field(primary_key=True)
    request: str = Field(primary_key=True)
    ordinary: bool
    cohort: str
    time: float = double()
    expires: float = double()
    sample: bytes


class JobRow(Row, table=True):
    """A sample that waits for a judge."""

    __tablename__ = "jobs"

    run: int = Field(primary_key=True)
    metric: int = Field(primary_key=True)
    request: str = Field(primary_key=True)
    time: float = double()
    claimed_until: float = double()
    attempts: int
    sample: bytes


class LookRow(Row, table=True):
    __tablename__ = "looks"

    run: int = Field(primary_key=True)
    number: int = Field(primary_key=True)
    time: float = double()
    stage: int
    metrics: bytes


class HistoryRow(Row, table=True):
    __tablename__ = "history"
    __table_args__ = (Index("history_in_order", "rollout", "serial"),)

    rollout: int = Field(primary_key=True)
    id: str = Field(primary_key=True)
    serial: int
    number: int
    """The run's."""
    entry: str


class NoticeRow(Row, table=True):
    """Outlives its delivery, so that recording the same entry again sends nothing."""

    __tablename__ = "outbox"
    __table_args__ = (
        Index("outbox_by_name", "rollout", "notifier", "name", unique=True),
        sparse_index("outbox_waiting", "due"),
        NEVER_REUSED,
    )

    id: int = serial()
    rollout: int
    notifier: str
    name: str
    """`Notice.id`."""
    key: str
    payload: str | None
    due: float | None = double()
    """When it may next be tried. None once it is done."""
    attempts: int
    error: str | None


def rollout_id_query(key: Key) -> ScalarSelect[int]:
    named = (col(RolloutRow.namespace) == key.namespace, col(RolloutRow.name) == key.name)
    return select(col(RolloutRow.id)).where(*named).scalar_subquery()
