"""Under `rampgate run` a rollback lasts, and serving goes on, whatever fails around it."""

import contextlib
import itertools
import shutil
import sqlite3

import pytest

from tests.support.models import ModelServer, Reply
from tests.support.postgres import Postgres
from tests.support.processes import eventually, free_port, rampgate
from tests.support.standalone import Standalone

POLICY = {
    "unit": {"header": "x-user-id"},
    "guardrails": [{"name": "errors", "errors": {}, "margin": "5pp"}],
    "stages": [{"canary": {"percent": 50, "duration": "1h"}}],
    "interval": "200ms",
}
GARBAGE = b"no database " * 1000


@pytest.fixture
def candidate():
    with ModelServer() as server:
        yield server


@pytest.fixture
def start(tmp_path, candidate):
    """Gives a `rampgate run` whose candidate has half of the users."""
    with ModelServer() as stable, contextlib.ExitStack() as stack:

        def started(*arguments):
            rollout = {
                "stable": {"name": "v1", "url": stable.url},
                "candidate": {"name": "v2", "url": candidate.url},
            }
            run = stack.enter_context(Standalone(tmp_path, POLICY, rollout, *arguments))
            eventually(lambda: "v2" in arms(run))
            return run

        yield started


@pytest.fixture(scope="module")
def postgres():
    with Postgres(fsync="off") as server:
        yield server


def arms(run):
    return [run.ask(user).headers["x-rampgate-backend"] for user in range(30)]


def roll_back(run):
    run.client.post(f"{run.api}/commands", json={"rollback": {}}).raise_for_status()


def readiness(run):
    return run.client.get(f"{run.admin}/readyz").raise_for_status().text


def says(run, words):
    """In the status, on the dashboard and in the log."""
    status = run.status()
    page = run.client.get(f"{run.admin}/rollouts/default/bot").text
    places = (" ".join([status["message"], *status["warnings"]]), page, run.process.output)
    return all(words in text for text in places)


def remove_database(folder):
    for file in folder.glob("rampgate.db*"):
        file.unlink()


def back_up(folder):
    with contextlib.closing(sqlite3.connect(folder / "rampgate.db")) as live:
        live.execute("VACUUM INTO ?", [str(folder / "backup")])


def assert_stays_rolled_back(run):
    run.start()
    assert set(arms(run)) == {"v1"}
    run.until(phase="RolledBack", run=1)


def second_run(file, *arguments, cwd):
    addresses = (f"--listen=127.0.0.1:{free_port()}", f"--admin=127.0.0.1:{free_port()}")
    return rampgate("run", "-f", file, *addresses, *arguments, cwd=cwd, timeout=60)


def test_an_automatic_rollback_outlives_a_restored_and_a_deleted_database(
    start, candidate, tmp_path
):
    run = start()
    back_up(tmp_path)
    candidate.answer = lambda request: Reply(status=500)
    users = itertools.count()
    eventually(lambda: run.ask(next(users)) and run.status()["phase"] == "RolledBack")
    for restored in (True, False):
        run.process.kill()
        remove_database(tmp_path)
        if restored:
            shutil.copy(tmp_path / "backup", tmp_path / "rampgate.db")
        assert_stays_rolled_back(run)


def test_a_start_from_another_directory_goes_on_with_the_status_and_the_database(start, tmp_path):
    run = start()
    assert run.report({"unit": 1, "event": "a", "id": "first"})["stored"] == 1
    roll_back(run)
    run.process.kill()
    run.folder = tmp_path / "elsewhere"
    run.folder.mkdir()
    assert_stays_rolled_back(run)
    assert run.report({"unit": 1, "event": "a", "id": "first"})["duplicate"] == 1
    assert not list(run.folder.iterdir())


def test_a_second_process_is_refused_on_the_same_file_or_the_same_database(start, tmp_path):
    run = start()
    (other := tmp_path / "other").mkdir()
    copy = shutil.copy(run.file, other)
    (other / "link.db").symlink_to(tmp_path / "rampgate.db")
    for file, arguments in ((run.file, ()), (copy, ("--database=sqlite:///link.db",))):
        refused = second_run(file, *arguments, cwd=other)
        assert (refused.returncode, "another `rampgate run`" in refused.stderr) == (2, True)
    assert "v2" in arms(run)


@pytest.mark.slow
def test_on_postgresql_one_process_serves_and_it_rides_out_an_outage(start, postgres, tmp_path):
    database = f"--database={postgres.database()}"
    run = start(database)
    before = arms(run)
    (other := tmp_path / "other").mkdir()
    copy = shutil.copy(run.file, other)
    refused = second_run(copy, database, cwd=other)
    assert (refused.returncode, "another `rampgate run`" in refused.stderr) == (2, True)

    run.process.kill()
    postgres.stop()
    try:
        run.start()
        assert arms(run) == before
        eventually(lambda: says(run, "is unavailable"))
        assert "database" in readiness(run)
        roll_back(run)
        run.process.kill()
        assert_stays_rolled_back(run)
        assert second_run(copy, database, cwd=other).returncode == 2  # It has no last routing.
    finally:
        postgres.start()
    eventually(lambda: readiness(run) == "ok\n" and not run.status()["warnings"])

    run.process.kill()
    shutil.rmtree(tmp_path / ".rampgate")
    assert_stays_rolled_back(run)


@pytest.mark.slow
def test_two_that_start_in_an_outage_both_obey_the_rollback_of_the_one_with_the_claim(
    start, postgres, tmp_path, tmp_path_factory
):
    database = f"--database={postgres.database()}"
    first = start(database)
    folder = shutil.copytree(tmp_path, tmp_path_factory.mktemp("twin"), dirs_exist_ok=True)
    postgres.stop()
    with contextlib.ExitStack() as stack:
        try:
            second = stack.enter_context(Standalone(folder, POLICY, first.rollout, database))
        finally:
            postgres.start()
        loser = eventually(lambda: next(r for r in (first, second) if says(r, "another")))
        roll_back(second if loser is first else first)
        eventually(lambda: set(arms(first) + arms(second)) == {"v1"})


def test_a_corrupt_database_is_left_alone_until_a_backup_takes_its_place(start, tmp_path):
    run = start()
    before = arms(run)
    back_up(tmp_path)
    run.process.kill()
    remove_database(tmp_path)
    (tmp_path / "rampgate.db").write_bytes(GARBAGE)
    run.start()
    assert arms(run) == before
    eventually(lambda: says(run, "not a database"))
    assert "database" in readiness(run)
    roll_back(run)
    assert set(arms(run)) == {"v1"}
    assert (tmp_path / "rampgate.db").read_bytes() == GARBAGE

    (tmp_path / "backup").replace(tmp_path / "rampgate.db")
    eventually(lambda: readiness(run) == "ok\n" and not run.status()["warnings"])
    assert "ManualRollback" in run.client.get(f"{run.api}/history").raise_for_status().text
    assert set(arms(run)) == {"v1"}


@pytest.mark.slow
def test_with_a_broken_or_missing_file_it_serves_the_last_routing(start):
    run = start()
    before = arms(run)
    run.process.kill()
    run.file.write_text("spec: [")
    run.start()
    assert arms(run) == before
    eventually(lambda: says(run, "line 1"))
    assert "file is not valid" in readiness(run)
    run.edit()
    eventually(lambda: readiness(run) == "ok\n" and not run.status()["warnings"])
    assert (run.status()["run"], arms(run)) == (1, before)

    run.process.kill()
    run.file.unlink()
    run.start()
    assert arms(run) == before
    roll_back(run)
    assert set(arms(run)) == {"v1"}
    run.process.kill()

    mistyped = second_run("rolout.yaml", cwd=run.folder)
    assert (mistyped.returncode, "rolout.yaml" in mistyped.stderr) == (2, True)
