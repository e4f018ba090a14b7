"""The store as its callers see it.

Every method blocks, may be called from any thread, and raises StoreUnavailable if the database is
down or full. When one returns, what it wrote is on disk.
"""

from sqlalchemy import select

from rampgate.store import retention
from rampgate.store.captures import CaptureStore
from rampgate.store.database import Database
from rampgate.store.evidence import EvidenceStore, OutcomeStore
from rampgate.store.history import HistoryStore, LookStore
from rampgate.store.judge import JudgeStore
from rampgate.store.outbox import OutboxStore
from rampgate.store.preflight import PreflightStore
from rampgate.store.provider_counts import ProviderCountStore
from rampgate.store.runs import RunStore
from rampgate.store.status_backup import StatusStore
from rampgate.store.tables import RolloutRow


class Store:
    def __init__(self, url: str) -> None:
        """Nothing connects, and the tables are not made, until first use."""
        self.database = database = Database(url)
        self.clock = database.clock
        self.statuses = StatusStore(database)
        self.runs = RunStore(database)
        self.history = HistoryStore(database)
        self.outbox = OutboxStore(database)
        self.looks = LookStore(database)
        self.evidence = EvidenceStore(database)
        self.outcomes = OutcomeStore(database)
        self.captures = CaptureStore(database)
        self.judging = JudgeStore(database)
        self.preflight = PreflightStore(database)
        self.counters = ProviderCountStore(database)

    def ping(self) -> None:
        with self.database.read() as connection:
            connection.execute(select(RolloutRow).limit(0))

    def prune(self, now: float) -> retention.Pruned:
        """Works for a few seconds at most. Call it about once a minute."""
        return retention.prune(self.database, now)

    def close(self) -> None:
        self.database.close()
