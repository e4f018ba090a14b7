"""Connections to SQLite and PostgreSQL, set up to be durable and never to hang, and transactions.

Every write to a rollout's rows holds that rollout's lock, so code inside one may read, compute
and write back as if it were alone, with any number of threads and controllers.
"""

import sqlite3
import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psycopg
from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import BigInteger, bindparam, event, exc, func, insert, select
from sqlalchemy.engine import URL, Connection, Engine, ExceptionContext, create_engine, make_url
from sqlmodel import col

from rampgate.clock import Clock
from rampgate.errors import UserError
from rampgate.routing import unit_key
from rampgate.spec.resources import Key
from rampgate.store.tables import RolloutRow

CONNECT_SECONDS = 3
WAIT_SECONDS = 10
"""The longest wait for a lock, a free connection or a statement."""
HOLD_SECONDS = 30
"""How long a frozen controller can keep a rollout locked."""
VERSION_TABLE = "rampgate_version"

_EXAMPLES = "write one like sqlite:///rampgate.db or postgresql://user:password@host/database"
_ALEMBIC = threading.Lock()  # Alembic keeps a migration's context in module globals.
_LOCK = select(
    func.pg_advisory_xact_lock(bindparam("lock", type_=BigInteger)), func.clock_timestamp()
)
_ROLLOUT = select(col(RolloutRow.id)).where(
    col(RolloutRow.namespace) == bindparam("namespace"), col(RolloutRow.name) == bindparam("name")
)
_NEW_ROLLOUT = insert(RolloutRow).returning(col(RolloutRow.id))


class StoreUnavailable(Exception):
    """The database is down, full or too slow. The same call may work later."""


class UnknownSchema(Exception):
    pass


@dataclass(frozen=True, slots=True)
class Transaction:
    connection: Connection
    rollout: int


class Database:
    def __init__(self, url: str) -> None:
        self._writer, self._reader = _engines(url)
        self._opening = threading.Lock()
        self._failure: StoreUnavailable | None = None
        self._current = False
        self._clock = Clock()
        local = self._writer.dialect.name == "sqlite"
        self.file = Path(self._writer.url.database or "") if local else None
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
        with self._available(), self._locked(name) as connection:
            yield connection

    @contextmanager
    def write(self, key: Key) -> Iterator[Transaction]:
        with self.exclusive(str(key)) as connection:
            rollout = connection.scalar(_ROLLOUT, key._asdict())
            if rollout is None:
                rollout = connection.execute(_NEW_ROLLOUT, key._asdict()).scalar_one()
            yield Transaction(connection, rollout)

    def close(self) -> None:
        self._reader.dispose()
        self._writer.dispose()

    @contextmanager
    def _locked(self, name: str) -> Iterator[Connection]:
        with self._writer.begin() as connection:
            if connection.dialect.name == "postgresql":  # SQLite's one lock covers every name.
                lock = unit_key("rampgate", name.encode())
                asked = self._clock.steady()
                _, theirs = connection.execute(_LOCK, {"lock": lock}).one()
                self._clock.compare(theirs.timestamp(), asked)
                self.knows_time = True
            yield connection

    @contextmanager
    def _available(self) -> Iterator[None]:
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
                with self._translated(), self._locked("schema") as connection:
                    _upgrade(connection)
            except StoreUnavailable as failure:
                self._failure = failure
                raise
            self._current = True
            self._failure = None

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
            raise self._unavailable(getattr(error, "orig", error)) from None

    def _unavailable(self, cause: object) -> StoreUnavailable:
        url = self._writer.url
        text = str(cause).partition("\n")[0]
        for secret in (url.password, *url.normalized_query.get("password", ())):
            text = text.replace(secret, "***") if secret else text
        place = f"{url.host}/{url.database or ''}" if url.host else url.database
        return StoreUnavailable(f"The database {place} is unavailable: {text}")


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


def _engines(text: str) -> tuple[Engine, Engine]:
    """One that writes and one that reads. Nothing connects until first use."""
    try:
        url = make_url(text.strip())
    except (exc.ArgumentError, ValueError):
        raise UserError(f"The database URL cannot be read; {_EXAMPLES}") from None
    backend = url.get_backend_name()
    if backend in ("postgres", "postgresql"):
        if text.count("@") > 1:  # Part of the password would be taken for the host, and shown.
            raise UserError("The database URL has a second @; write one in a password as %40")
        engine = _postgres(url)
        return engine, engine
    if backend != "sqlite":
        raise UserError(f"The database URL names {backend}, which is not supported; {_EXAMPLES}")
    if not url.database or url.database == ":memory:" or url.host:
        raise UserError(f"The database URL names no file; {_EXAMPLES}")
    path = Path(url.database).expanduser().absolute()
    # A pool of one queues writers in turn, where SQLite's own lock would have them poll.
    return _sqlite(path, "BEGIN IMMEDIATE", 1, 128), _sqlite(path, "BEGIN", 4, 2)


def _sqlite(path: Path, begin: str, connections: int, cache_megabytes: int) -> Engine:
    engine = create_engine(
        URL.create("sqlite", database=str(path)),
        connect_args={"timeout": WAIT_SECONDS, "isolation_level": None},
        pool_size=connections,
        max_overflow=0,
        pool_timeout=WAIT_SECONDS,
        hide_parameters=True,
    )

    @event.listens_for(engine, "do_connect")
    def create_privately(*_: object) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        # Exclusively, since closing a descriptor of an open database would drop SQLite's locks.
        with suppress(FileExistsError):
            path.touch(0o600, exist_ok=False)

    @event.listens_for(engine, "connect")
    def configure(connection: Any, _: object) -> None:
        for setting in (
            "journal_mode = WAL",
            "synchronous = FULL",
            "fullfsync = ON",
            "secure_delete = ON",
            f"cache_size = -{cache_megabytes * 1024}",
            "wal_autocheckpoint = 32768",
            "journal_size_limit = 268435456",
        ):
            connection.execute(f"PRAGMA {setting}")

    @event.listens_for(engine, "begin")
    def start(connection: Connection) -> None:
        connection.exec_driver_sql(begin)

    return engine


def _postgres(url: URL) -> Engine:
    defaults = {"connect_timeout": str(CONNECT_SECONDS), "application_name": "rampgate"}
    engine = create_engine(
        url.set(drivername="postgresql+psycopg", query=defaults | dict(url.query)),
        pool_size=10,
        max_overflow=0,
        pool_timeout=WAIT_SECONDS,
        pool_pre_ping=True,
        pool_use_lifo=True,
        hide_parameters=True,
        # Each statement must see what the lock's last holder wrote, whatever the server's default.
        isolation_level="READ COMMITTED",
    )

    @event.listens_for(engine, "do_connect")
    def connect(_: object, __: object, arguments: Any, options: Any) -> Any:
        connection = _ImpatientConnection.connect(*arguments, **options)
        # A batch is probed by index even while the statistics still say that the table is empty.
        connection.execute(
            f"SET statement_timeout = '{WAIT_SECONDS}s';"
            f"SET idle_in_transaction_session_timeout = '{HOLD_SECONDS}s';"
            "SET enable_seqscan = off; SET enable_bitmapscan = off; SET enable_sort = off;"
            "SET jit = off"
        )
        connection.commit()
        return connection

    @event.listens_for(engine, "handle_error")
    def follow_failover(context: ExceptionContext) -> None:
        if isinstance(context.original_exception, psycopg.errors.ReadOnlySqlTransaction):
            context.is_disconnect = True  # The address may lead to the new primary by now.

    return engine


class _ImpatientConnection(psycopg.Connection[Any]):
    """Gives up on a frozen server or a cut link, neither of which enforces its own timeout."""

    def wait(self, gen: Any, *arguments: Any, **options: Any) -> Any:
        return super().wait(self._timed(gen), *arguments, **options)

    def _timed(self, steps: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
        deadline = time.monotonic() + WAIT_SECONDS + 1
        try:
            wanted = next(steps)
            while (ready := (yield wanted)) or time.monotonic() < deadline:
                wanted = steps.send(ready)
        except StopIteration as stop:
            return stop.value
        self.pgconn.finish()
        raise psycopg.OperationalError("the server did not answer in time")
