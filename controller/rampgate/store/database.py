"""Transactions.

Every write to a rollout's rows holds that rollout's lock, so code inside one may read, compute
and write back as if it were alone, with any number of threads and controllers.
"""

import sqlite3
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import psycopg
from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import BigInteger, Connection, bindparam, exc, func, insert, select
from sqlmodel import col

from rampgate.clock import Clock
from rampgate.routing import unit_key
from rampgate.spec.resources import Key
from rampgate.store.engines import open_engines
from rampgate.store.tables import RolloutRow

_LOCK = select(
    func.pg_advisory_xact_lock(bindparam("lock", type_=BigInteger)), func.clock_timestamp()
)

_ROLLOUT = select(col(RolloutRow.id)).where(
    col(RolloutRow.namespace) == bindparam("namespace"), col(RolloutRow.name) == bindparam("name")
)

_NEW_ROLLOUT = insert(RolloutRow).returning(col(RolloutRow.id))


class StoreUnavailable(Exception):
    """The database is down, full or too slow. The same call may work later."""


@dataclass(frozen=True, slots=True)
class Transaction:
    connection: Connection
    rollout: int


class Database:
    def __init__(self, url: str) -> None:
        self._writer, self._reader = open_engines(url)
        self._opening = threading.Lock()
        self._failure: StoreUnavailable | None = None
        self._current = False
        self._clock, local = Clock(), self._writer.dialect.name == "sqlite"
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
                asked, lock = self._clock.steady(), unit_key("rampgate", name.encode())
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
                    upgrade(connection)
            except StoreUnavailable as failure:
                self._failure = failure
                raise
            self._current, self._failure = True, None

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


# Brings a database to this release's tables.

VERSION_TABLE = "rampgate_version"

_ALEMBIC = threading.Lock()  # Alembic keeps a migration's context in module globals.


class UnknownSchema(Exception):
    pass


def upgrade(connection: Connection) -> None:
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
