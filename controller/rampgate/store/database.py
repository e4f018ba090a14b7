"""Transactions on SQLite or PostgreSQL, and what becomes of them when the database fails.

Every write to a rollout's rows holds that rollout's lock, so code inside one may read, compute
and write back as if it were alone, with any number of threads and controllers.
"""

import sqlite3
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

import psycopg
from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import BigInteger, bindparam, exc, func, insert, select, text
from sqlalchemy.engine import Connection
from sqlmodel import col

from rampgate.clock import Clock
from rampgate.routing import unit_key
from rampgate.spec.resources import Key
from rampgate.store.engines import address_of, engines_for
from rampgate.store.priority import Priority
from rampgate.store.sqlite_file import SqliteFile
from rampgate.store.tables import RolloutRow

VERSION_TABLE = "rampgate_version"
LONGEST_TURN = 0.15
"""Seconds of a long write in one SQLite transaction, which bounds the time of its commit."""
CLAIM_SECONDS = 2
"""The wait for the server to notice that a claim's last holder was killed."""

_ALEMBIC = threading.Lock()  # Alembic keeps a migration's context in module globals.
_LOCK = select(
    func.pg_advisory_xact_lock(bindparam("lock", type_=BigInteger)), func.clock_timestamp()
)
_SESSION_LOCK = select(func.pg_advisory_lock(bindparam("lock", type_=BigInteger)))
_ROLLOUT = select(col(RolloutRow.id)).where(
    col(RolloutRow.namespace) == bindparam("namespace"), col(RolloutRow.name) == bindparam("name")
)
_NEW_ROLLOUT = insert(RolloutRow).returning(col(RolloutRow.id))


class StoreUnavailable(Exception):
    """The database is down, full or too slow. The same call may work later."""


class Claimed(StoreUnavailable):
    """Another process has the database to itself for this rollout."""


class UnknownSchema(Exception):
    pass


@dataclass(frozen=True, slots=True)
class Transaction:
    connection: Connection
    rollout: int


class Database:
    def __init__(self, url: str) -> None:
        address = address_of(url)
        self._address = address.absolute() if isinstance(address, Path) else address
        self._writer, self._reader = engines_for(self._address)
        self.priority = Priority()
        self._claim: Connection | None = None
        self._unclaimed: StoreUnavailable | None = None
        self._opening = threading.Lock()
        self._failure: StoreUnavailable | None = None
        self._current = False
        self._clock = Clock()
        self.file = self._address if isinstance(self._address, Path) else None
        self._sqlite = self.file and SqliteFile(self.file, (self._reader, self._writer))
        local = self.file is not None
        self.clock: Callable[[], float] = time.time if local else self._clock
        """The database's time, which all controllers share."""
        self.knows_time = local
        """Until the server has answered once, `clock` is this machine's."""

    @contextmanager
    def read(self) -> Iterator[Connection]:
        with self._available(), self._reader.connect() as connection:
            yield connection

    @contextmanager
    def exclusive(self, name: str) -> Iterator[Connection]:
        """A transaction that no other of the same name overlaps."""
        with self.priority.urgent(), self._writing() as connection:
            self._lock(connection, name)
            yield connection

    @contextmanager
    def write(self, key: Key) -> Iterator[Transaction]:
        with self.exclusive(str(key)) as connection:
            rollout = connection.scalar(_ROLLOUT, key._asdict())
            if rollout is None:
                rollout = connection.execute(_NEW_ROLLOUT, key._asdict()).scalar_one()
            yield Transaction(connection, rollout)

    @contextmanager
    def long_write(self, key: Key) -> Iterator["LongWrite"]:
        with self.read() as connection:
            rollout = connection.scalar(_ROLLOUT, key._asdict())
        if rollout is None:
            with self.write(key) as tx:
                rollout = tx.rollout
        with ExitStack() as transaction:
            yield LongWrite(self, key, rollout, transaction)

    def claim(self, key: Key) -> None:
        """Be the only process that writes this rollout to PostgreSQL, or raise Claimed. The claim
        ends with its connection, so repeat the call: while it fails, so do writes."""
        if self.file:
            return  # The lock of the status file beside it does this.
        try:
            with self._available():
                self._renew_claim(key)
        except StoreUnavailable as failure:
            self._unclaimed = failure
            raise
        self._unclaimed = None

    def close(self) -> None:
        self._drop_claim()
        self._reader.dispose()
        self._writer.dispose()

    def _renew_claim(self, key: Key) -> None:
        try:
            if self._claim is None:
                self._claim = self._writer.connect()
                self._claim.execute(text(f"SET LOCAL lock_timeout = '{CLAIM_SECONDS}s'"))
                # Advisory locks belong to the database, and an installation may have a schema.
                schema = self._claim.scalar(select(func.current_schema()))
                lock = unit_key("rampgate", f"run {schema} {key}".encode())
                self._claim.execute(_SESSION_LOCK, {"lock": lock})
            self._claim.execute(select(1))
            self._claim.commit()
        except exc.DBAPIError as error:
            self._drop_claim()
            if isinstance(error.orig, psycopg.errors.LockNotAvailable):
                cause = f"another `rampgate run` serves {key.name} from it"
                raise Claimed(*self._unavailable(cause).args) from None
            raise

    def _drop_claim(self) -> None:
        if claim := self._claim:
            self._claim = None
            claim.invalidate()  # Back in the pool, it would keep the lock.
            claim.close()

    @contextmanager
    def _writing(self) -> Iterator[Connection]:
        if failure := self._unclaimed:
            raise StoreUnavailable(*failure.args)
        with self._available(), self._writer.begin() as connection:
            yield connection

    def _lock(self, connection: Connection, name: str) -> None:
        if connection.dialect.name == "postgresql":  # SQLite's one lock covers every name.
            lock = unit_key("rampgate", name.encode())
            asked = self._clock.steady()
            _, theirs = connection.execute(_LOCK, {"lock": lock}).one()
            self._clock.compare(theirs.timestamp(), asked)
            self.knows_time = True

    @contextmanager
    def _available(self) -> Iterator[None]:
        if self._sqlite and self._sqlite.was_replaced():
            self._current = False
        if not self._current:
            self._open()
        with self._translated():
            yield

    def _open(self) -> None:
        """Threads that waited for one attempt share its failure. After that, one at a time tries
        again and the rest fail at once, so an outage queues nobody."""
        before = self._failure
        if before and self._opening.locked():
            raise StoreUnavailable(*before.args)
        with self._opening:
            if self._current:
                return
            if self._failure and self._failure is not before:
                raise StoreUnavailable(*self._failure.args)
            try:
                with self._translated(), self._reopening(), self._writer.begin() as connection:
                    self._lock(connection, "schema")
                    _upgrade(connection)
            except StoreUnavailable as failure:
                self._failure = failure
                raise
            self._current = True
            self._failure = None

    def _reopening(self) -> AbstractContextManager[None]:
        return self._sqlite.reopening() if self._sqlite else nullcontext()

    @contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except exc.TimeoutError:
            raise self._unavailable("every connection is busy") from None
        except (OSError, UnknownSchema) as error:
            raise self._unavailable(error) from None
        except (exc.IntegrityError, exc.DataError):
            raise
        except (exc.DBAPIError, psycopg.Error, sqlite3.Error) as error:
            self._current = False  # It may come back empty, or restored to an older schema.
            cause = getattr(error, "orig", error)
            if self._sqlite:
                self._sqlite.note_failure(cause)
            raise self._unavailable(cause) from None

    def _unavailable(self, cause: object) -> StoreUnavailable:
        words = str(cause).partition("\n")[0]
        if isinstance(given := self._address, Path):
            return StoreUnavailable(f"The database {given} is unavailable: {words}")
        for secret in filter(None, (given.get("password"), given.get("sslpassword"))):
            words = words.replace(secret, "***")
        place = "/".join(filter(None, (given.get("host"), given.get("dbname"))))
        return StoreUnavailable(f"The database {place} is unavailable: {words}")


class LongWrite:
    """A write that takes seconds, and must hold up no other. On PostgreSQL it is one transaction
    with a lock of its own. SQLite has one writer, so there it is many, and what the earlier ones
    wrote must mean nothing to a reader until the last has committed."""

    def __init__(self, database: Database, key: Key, rollout: int, transaction: ExitStack) -> None:
        self._database = database
        self._key = key
        self._rollout = rollout
        self._transaction = transaction
        self._begin()

    def give_way(self) -> bool:
        """Let urgent work pass. Says whether `tx` is a new transaction."""
        priority, sqlite = self._database.priority, self._database._sqlite
        if not sqlite:
            priority.give_way()
            return False
        if not priority.wanted and time.monotonic() < self._began + LONGEST_TURN:
            return False
        self._transaction.close()
        with self._database._translated():
            sqlite.checkpoint()
        priority.give_way()
        self._begin()
        return True

    def lock_rollout(self) -> None:
        """For the last step, which is short."""
        self._database._lock(self.tx.connection, str(self._key))

    def _begin(self) -> None:
        connection = self._transaction.enter_context(self._database._writing())
        self._database._lock(connection, f"long write {self._key}")
        self.tx = Transaction(connection, self._rollout)
        self._began = time.monotonic()


def _upgrade(connection: Connection) -> None:
    """Runs within the caller's transaction, so it happens whole or not at all."""
    config = Config(attributes={"connection": connection})
    folder = Path(__file__).with_name("migrations")
    config.set_main_option("script_location", str(folder).replace("%", "%%"))
    scripts = ScriptDirectory.from_config(config)
    context = MigrationContext.configure(connection, opts={"version_table": VERSION_TABLE})
    found = context.get_current_revision()
    if found == scripts.get_current_head():
        return
    if found and found not in {script.revision for script in scripts.walk_revisions()}:
        raise UnknownSchema(
            f"its schema ({found}) is from a newer release of Rampgate; "
            "run that release, or restore a backup from before the upgrade"
        )
    with _ALEMBIC:
        command.upgrade(config, "head")
