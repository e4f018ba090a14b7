"""Connections to SQLite and PostgreSQL, from a URL, set up to be durable and never to hang."""

import re
import time
from collections.abc import Generator
from contextlib import suppress
from pathlib import Path
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict
from sqlalchemy import event, exc
from sqlalchemy.engine import URL, Connection, Engine, ExceptionContext, create_engine, make_url

from rampgate.errors import UserError

CONNECT_SECONDS = 3
WAIT_SECONDS = 10
"""The longest wait for a lock, a free connection or a statement."""
HOLD_SECONDS = 30
"""How long a frozen controller can keep a rollout locked."""

_EXAMPLES = "write one like sqlite:///rampgate.db or postgresql://user:password@host/database"
_POSTGRES_URL = re.compile(r"postgres(?:ql)?(?:\+\w+)?://([^@]*@)?([^/?]*)(.*)", re.DOTALL)
_KEYWORDS = re.compile(r"\w+\s*=")

Address = Path | dict[str, str]
"""A SQLite file, or libpq's parameters."""


def address_of(url: str) -> Address:
    """No error repeats the URL, which may hold a password."""
    url = url.strip()
    try:
        if _KEYWORDS.match(url):
            return _checked(conninfo_to_dict(url))
        if parts := _POSTGRES_URL.fullmatch(url):
            return _checked(_parameters(*parts.groups("")))
        parsed = make_url(url)
    except (exc.ArgumentError, psycopg.ProgrammingError, ValueError):
        raise UserError(f"The database URL cannot be read; {_EXAMPLES}") from None
    if (backend := parsed.get_backend_name()) != "sqlite":
        raise UserError(f"The database URL names {backend}, which is not supported; {_EXAMPLES}")
    if not parsed.database or parsed.database == ":memory:" or parsed.host:
        raise UserError(f"The database URL names no file; {_EXAMPLES}")
    return Path(parsed.database).expanduser()


def _parameters(credentials: str, hosts: str, rest: str) -> dict[str, Any]:
    """libpq reads the hosts. SQLAlchemy reads the rest, since it takes a password as typed."""
    if "@" in hosts + rest:  # Part of the password would be taken for the host, and shown.
        raise UserError("The database URL has a second @; write one in a password as %40")
    if "?" in credentials and "/" in credentials.partition(":")[0]:
        raise UserError("The database URL has an @ in its query; write it as %40")
    url = make_url(f"postgresql://{credentials}{rest}")
    named = url.translate_connect_args(username="user", database="dbname")
    query = {name: ",".join(values) for name, values in url.normalized_query.items()}
    if re.search(r"(^|,)[^:/,]+:\d+(,|$)", query.get("host", "")):  # ?host=a:5432&host=b:5433
        hosts = query.pop("host")
    return conninfo_to_dict(f"postgresql://{hosts}") | named | query


def _checked(parameters: dict[str, Any]) -> dict[str, str]:
    if not re.fullmatch(r"[0-9,]*", parameters.get("port", "")):
        raise ValueError
    return parameters


def engines_for(address: Address) -> tuple[Engine, Engine]:
    """One that writes and one that reads. Nothing connects until first use."""
    if not isinstance(address, Path):
        engine = _postgres(address)
        return engine, engine
    # A pool of one queues writers in turn, where SQLite's own lock would have them poll.
    return _sqlite(address, "BEGIN IMMEDIATE", 1, 64), _sqlite(address, "BEGIN", 4, 2)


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


def _postgres(parameters: dict[str, str]) -> Engine:
    defaults = {"connect_timeout": str(CONNECT_SECONDS), "application_name": "rampgate"}
    if "," in parameters.get("host", "") + parameters.get("hostaddr", ""):
        defaults["target_session_attrs"] = "read-write"  # libpq's own default takes a standby.
    engine = create_engine(
        "postgresql+psycopg://",
        connect_args=defaults | parameters,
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
            "SET jit = off;"
            # The server frees the locks of a machine that has vanished within about 15 s.
            "SET tcp_keepalives_idle = 6; SET tcp_keepalives_interval = 3;"
            "SET tcp_keepalives_count = 3; SET tcp_user_timeout = 15000"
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
