import contextlib
import itertools
import signal
import sqlite3
import stat
import subprocess
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

import pytest
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext
from sqlalchemy import text

from rampgate import clock
from rampgate.errors import UserError
from rampgate.store import engines
from rampgate.store.database import VERSION_TABLE, Claimed, StoreUnavailable
from rampgate.store.store import Store
from rampgate.store.tables import Row
from tests.support.postgres import Postgres
from tests.support.processes import free_port
from tests.support.store import (
    KEY,
    OTHER,
    SECRET,
    StoredRun,
    T,
    count_rows,
    entry,
    outcome_metric,
    posted,
)

only_sqlite = pytest.mark.parametrize("url", ["sqlite"], indirect=True)
only_postgres = pytest.mark.parametrize("url", ["postgresql"], indirect=True)


def test_the_migrations_make_exactly_the_tables(store):
    with store.database.read() as connection:
        context = MigrationContext.configure(connection, opts={"version_table": VERSION_TABLE})
        assert compare_metadata(context, Row.metadata) == []


def test_replicas_may_all_start_on_an_empty_database(connect):
    replicas = [connect() for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: replicas[n].history.record(KEY, [entry(str(n))]), range(4)))
    assert len(replicas[0].history.read(KEY)) == 4


def test_a_database_from_a_newer_release_is_refused(store, connect):
    with store.database.exclusive("test") as connection:
        connection.execute(text(f"UPDATE {VERSION_TABLE} SET version_num = '9999'"))
    with pytest.raises(StoreUnavailable, match="newer release"):
        connect().ping()


@pytest.mark.parametrize(
    "address",
    [
        "",
        "rampgate.db",
        "sqlite://",
        "sqlite://rampgate.db",
        "mysql://me:hunter2@127.0.0.1/db",
        "postgresql://me:hunter2@127.0.0.1:port/db",
        "postgresql://me:one@hunter2@127.0.0.1/db",
        "postgresql://me:one@hunter2?@127.0.0.1/db",
    ],
)
def test_a_bad_url_is_refused_without_being_repeated(address):
    with pytest.raises(UserError, match="database URL") as refusal:
        Store(address)
    assert "hunter2" not in "".join(traceback.format_exception(refusal.value))


@only_postgres
def test_no_failure_shows_the_password(url, postgres, connect):
    connect(url.replace("postgresql://", "postgres://")).ping()
    wrong = url.replace(postgres.password, "hunter2")
    down = wrong.replace(f":{postgres.port}/", f":{free_port()}/")
    for address in (wrong, down, f"{down}?password=hunter2", f"{wrong}?hunter2=1"):
        with pytest.raises(StoreUnavailable, match="is unavailable") as failure:
            connect(address).ping()
        assert "hunter2" not in "".join(traceback.format_exception(failure.value))


@only_sqlite
def test_the_files_are_private_and_hold_no_raw_id(store, tmp_path):
    StoredRun(store, primary=outcome_metric()).post(posted("ann@example.com", 1, id="order-4711"))
    files = list(tmp_path.iterdir())
    assert {stat.S_IMODE(file.stat().st_mode) for file in files} == {0o600}
    content = b"".join(file.read_bytes() for file in files)
    assert b"sale" in content
    assert b"ann@" not in content
    assert b"order-4711" not in content


@only_sqlite
def test_a_file_that_is_no_database_is_left_alone(store, tmp_path):
    (tmp_path / "rampgate.db").write_text("notes " * 100)
    with pytest.raises(StoreUnavailable, match="not a database"):
        store.ping()
    assert (tmp_path / "rampgate.db").read_text() == "notes " * 100


@only_sqlite
def test_a_full_disk_stores_nothing_and_passes(store):
    def allow(pages):
        with store.database.exclusive("test") as connection:
            connection.execute(text(f"PRAGMA max_page_count = {pages}"))

    stored = StoredRun(store)
    batch = stored.batch(cohorts=[stored.requests(range(2000))])
    allow(1)
    with pytest.raises(StoreUnavailable, match="full"):
        stored.ingest(batch)
    allow(10**6)
    stored.ingest(batch)
    assert stored.totals() == (2000, 2000, 0)


WRITER = """
import itertools, sys
from rampgate.store.store import Store
from tests.support.store import KEY, SECRET, T, posted

store = Store(sys.argv[1])
for call in itertools.count(1):
    store.outcomes.add(KEY, SECRET, None, [posted(n, 0, id=f"{call}/{n}") for n in range(50)], T)
    print(call, flush=True)
"""


def test_what_was_acknowledged_survives_kill_9(url, store):
    command, root = [sys.executable, "-c", WRITER, url], Path(__file__).parents[2]
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=root) as writer:
        lines = [writer.stdout.readline() for _ in range(20)]
        writer.kill()
        acknowledged = int([*lines, *writer.stdout][-1])
    again = [posted(n, 0, id=f"{call + 1}/{n}") for call in range(acknowledged) for n in range(50)]
    assert store.outcomes.add(KEY, SECRET, None, again, T).stored == 0
    assert count_rows(store, "reports") in (len(again), len(again) + 50)


@pytest.fixture(scope="module")
def fragile():
    with Postgres(fsync="off") as server:
        yield server


@only_postgres
def test_a_crash_of_postgres_is_an_outage_and_no_more(fragile, connect):
    stored = StoredRun(connect(fragile.database()))
    stored.expose(["ann"])
    batch = stored.batch(cohorts=[stored.requests(["bob"])])
    fragile.stop()
    with pytest.raises(StoreUnavailable):
        stored.ingest(batch)
    fragile.start()
    stored.ingest(batch)
    assert stored.totals() == (2, 2, 0)


@only_postgres
def test_a_frozen_postgres_hangs_nobody(fragile, connect, monkeypatch):
    store = connect(fragile.database())
    store.ping()
    fragile.signal(signal.SIGSTOP)
    try:
        with monkeypatch.context() as patch, pytest.raises(StoreUnavailable):
            patch.setattr(engines, "WAIT_SECONDS", 0)
            store.ping()
    finally:
        fragile.signal(signal.SIGCONT)
    store.ping()


@only_postgres
def test_a_database_that_comes_back_empty_holds_the_run(url, postgres, store):
    stored = StoredRun(store)
    name = url.rpartition("/")[2]
    postgres.execute(f"DROP DATABASE {name} WITH (FORCE)")
    postgres.execute(f"CREATE DATABASE {name}")
    with pytest.raises(StoreUnavailable):
        stored.gather()
    assert stored.gather().coverage.wiped


@only_postgres
def test_connections_to_a_demoted_primary_are_dropped(url, postgres, store, connect):
    store.ping()
    name = url.rpartition("/")[2]
    postgres.execute(f"ALTER DATABASE {name} SET default_transaction_read_only = on")
    replica = connect()
    with pytest.raises(StoreUnavailable, match="read-only"):
        replica.history.record(KEY, [entry("a")])
    postgres.execute(f"ALTER DATABASE {name} RESET default_transaction_read_only")
    replica.history.record(KEY, [entry("a")])
    assert store.history.read(KEY) == [entry("a")]


@only_sqlite
def test_a_backup_taken_in_mid_run_restores_with_its_loss_declared(store, tmp_path, connect):
    stored = StoredRun(store)
    stored.expose(range(10), at=1)
    with contextlib.closing(sqlite3.connect(tmp_path / "rampgate.db")) as live:
        live.execute("VACUUM INTO ?", [str(tmp_path / "backup.db")])
    stored.expose(range(10, 20), at=2)
    stored.store = connect(f"sqlite:///{tmp_path}/backup.db")
    stored.expose(range(20, 30), at=3)
    assert (stored.totals(3), stored.gather(3).coverage.lost) == ((20, 20, 0), 10)


@only_postgres
def test_callers_do_not_queue_behind_a_database_that_is_known_to_be_frozen(fragile, connect):
    store = connect(fragile.database())
    fragile.signal(signal.SIGSTOP)
    try:
        with pytest.raises(StoreUnavailable):
            store.ping()
        with ThreadPoolExecutor(2) as pool:
            calls = [pool.submit(store.ping) for _ in range(20)]
            refused = list(itertools.islice(as_completed(calls), 19))
            assert all(isinstance(call.exception(), StoreUnavailable) for call in refused)
            fragile.signal(signal.SIGCONT)
        assert [call.exception() for call in calls if call not in refused] == [None]
    finally:
        fragile.signal(signal.SIGCONT)


@only_postgres
def test_a_controller_keeps_the_servers_time_and_not_its_own(connect, monkeypatch):
    monkeypatch.setattr(clock, "time", lambda: time.time() + 600)
    store = connect()
    assert store.clock() > time.time() + 500
    store.ping()
    assert store.clock() == pytest.approx(time.time(), abs=5)


@pytest.mark.parametrize(
    ("address", "expected"),
    [
        ("postgresql://a:1,b:2/db", {"host": "a,b", "port": "1,2", "dbname": "db"}),
        ("postgres://a,[::1]:2/", {"host": "a,::1", "port": ",2"}),
        ("postgresql:///db?host=a,b&port=1", {"host": "a,b", "port": "1", "dbname": "db"}),
        ("postgresql+psycopg://?host=a:1&host=b:2", {"host": "a,b", "port": "1,2"}),
        ("postgresql://%2Frun%2Fpostgresql/db", {"host": "/run/postgresql", "dbname": "db"}),
        ("postgresql:///?host=/run/postgresql", {"host": "/run/postgresql"}),
        ("postgresql://?host=::1&service=own", {"host": "::1", "service": "own"}),
        ("postgresql://me:a/b?c#%40@h", {"host": "h", "user": "me", "password": "a/b?c#@"}),
        ("host=a,b dbname=db password='x y'", {"host": "a,b", "dbname": "db", "password": "x y"}),
    ],
)
def test_an_address_is_read_as_libpq_reads_it(address, expected):
    assert engines.address_of(address) == expected


@only_postgres
def test_of_several_hosts_the_one_that_answers_is_used(url, postgres, connect):
    several = url.replace("@", f"@127.0.0.1:{free_port()},")
    connect(several).history.record(KEY, [entry("a")])
    keywords = " ".join(f"{name}={value}" for name, value in engines.address_of(several).items())
    assert connect(keywords).history.read(KEY) == [entry("a")]


@only_postgres
def test_one_process_at_a_time_has_a_rollouts_claim(connect):
    first, second = connect(), connect()
    first.database.claim(KEY)
    connect().database.claim(OTHER)
    with pytest.raises(Claimed):
        second.database.claim(KEY)
    with pytest.raises(StoreUnavailable, match="another"):
        second.history.record(KEY, [entry("a")])
    first.close()
    second.database.claim(KEY)
    second.history.record(KEY, [entry("a")])


@only_sqlite
def test_nothing_is_written_to_a_file_with_one_corrupt_page(store, connect, tmp_path):
    StoredRun(store).expose(range(2000))
    store.close()
    file = tmp_path / "rampgate.db"
    whole = file.read_bytes()
    file.write_bytes(damaged := whole[:-4096] + b"\xff" * 4096)
    restarted = connect()
    with pytest.raises(StoreUnavailable, match="malformed"):
        restarted.history.record(KEY, [entry("a")])
    restarted.close()
    assert file.read_bytes() == damaged
    (tmp_path / "backup").write_bytes(whole)
    (tmp_path / "backup").replace(file)
    restarted.history.record(KEY, [entry("a")])


@only_sqlite
def test_nothing_is_acknowledged_into_a_deleted_file(store, connect, tmp_path):
    store.ping()
    for file in tmp_path.iterdir():
        file.unlink()
    store.history.record(KEY, [entry("a")])
    assert connect().history.read(KEY) == [entry("a")]
