"""What was decided is kept, through a failover, a lost answer and a full disk."""

import contextlib
import json
import resource
import time

import pytest

from rampgate.control.file_source import FileSource
from rampgate.control.history import HistoryWriter
from rampgate.control.reconcile import Reconciler
from rampgate.errors import Unreachable
from rampgate.lifecycle.phases import JOURNAL_BYTES, JOURNAL_LENGTH
from rampgate.routing import routing_of
from rampgate.spec.status import Command, Commands, Rollback
from tests.support.standalone import resources

POLICY = {"unit": {"request": {}}, "stages": [{"canary": {"percent": 50, "duration": "1h"}}]}
BACKENDS = {
    "stable": {"name": "v1", "url": "http://127.0.0.1:1"},
    "candidate": {"name": "v2", "url": "http://127.0.0.1:2"},
}


@pytest.fixture
def file(tmp_path):
    path = tmp_path / "rollout.yaml"
    path.write_text(resources(POLICY, BACKENDS))
    return path


@pytest.fixture
def source(file, store):
    return FileSource(file, store)


class Replica:
    def __init__(self, source, store):
        self.source, self.history = source, HistoryWriter(store)
        self._reconciler = Reconciler(source, store, self.history, (), time.time)

    async def look(self, **commands):
        if commands:
            await self.source.command(self.source.key, Commands(**commands))
        await self._reconciler.reconcile(self.source.key)
        await self.history.close()
        return self.source.status(self.source.key)


async def test_entries_are_kept_when_a_write_lands_and_its_answer_is_lost(
    source, store, monkeypatch
):
    replica, write = Replica(source, store), source.write
    await replica.look()

    async def unanswered(snapshot, status):
        await write(snapshot, status)
        raise Unreachable("no answer in time")

    with monkeypatch.context() as patch, pytest.raises(Unreachable):
        patch.setattr(source, "write", unanswered)
        await replica.look(rollback=Rollback())
    status = await replica.look()
    assert store.history.read(source.key) == list(status.state.journal)
    assert store.runs.get(source.key, 1).ended_at


async def test_a_replica_that_leads_again_keeps_what_the_one_between_did_not(source, store):
    first, second = Replica(source, store), Replica(source, store)
    await first.look()
    second.history.record = lambda *_: None  # It dies before the database hears of it.
    await second.look(pause=Command())
    status = await first.look()
    assert "Pause" in [entry.reason for entry in status.state.journal]
    assert store.history.read(source.key) == list(status.state.journal)


async def test_lines_that_the_database_lacks_outlive_the_leaders_that_wrote_them(source, store):
    await Replica(source, store).look()
    for _ in range(2):
        cut_off = Replica(source, store)
        cut_off.history.record = lambda *_: None
        for _ in range(JOURNAL_LENGTH):
            await cut_off.look(pause=Command(), resume=Command())
    last = Replica(source, store)
    await last.look()
    state = (await last.look(pause=Command())).state
    assert len(store.history.read(source.key)) == state.serial > 4 * JOURNAL_LENGTH
    assert len(state.journal) == JOURNAL_LENGTH


async def test_the_lines_that_wait_for_the_database_are_bounded(source, store):
    cut_off = Replica(source, store)
    cut_off.history.record = lambda *_: None
    await cut_off.look()
    for _ in range(40):
        long = Command(reason="why " * 250)
        status = await cut_off.look(pause=long, resume=long)
    size = sum(len(json.dumps(entry.dump())) for entry in status.state.journal)
    assert 0.9 * JOURNAL_BYTES < size <= JOURNAL_BYTES


async def test_a_leader_that_has_written_nothing_mends_a_restored_status(source, store):
    backup = await Replica(source, store).look()
    await Replica(source, store).look(rollback=Rollback())
    successor = Replica(source, store)
    await successor.look()
    await source.write(await source.read(source.key), backup)
    assert (await successor.look()).phase == "RolledBack"


async def test_a_deposed_leader_does_not_set_the_stored_status_back(source, store):
    running = await Replica(source, store).look()
    await Replica(source, store).look(rollback=Rollback())
    deposed = HistoryWriter(store)
    deposed.record(source.key, running, time.time(), changed=True, entries=[])
    await deposed.close()
    assert store.statuses.load(source.key).phase == "RolledBack"


@contextlib.contextmanager
def no_room_past(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


async def test_a_rollback_on_a_full_disk_outlives_a_restart(file, source, store, tmp_path):
    assert routing_of(await Replica(source, store).look()).allocation
    with no_room_past((tmp_path / "rampgate.db-wal").stat().st_size):
        await source.command(source.key, Commands(rollback=Rollback()))
        restarted = FileSource(file, store)
    assert not store.statuses.load(source.key).commands
    assert not routing_of(restarted.status(source.key)).allocation

    await Replica(restarted, store).look()
    await Replica(restarted, store).look(retry=Command(run=1))
    assert FileSource(file, store).status(source.key).run == 2


async def test_a_promotions_warnings_outlast_its_rollback(source, store):
    replica = Replica(source, store)
    await replica.look()
    promoted = await replica.look(promote=Command(run=1, reason="for the test"))
    state = promoted.state.replace(promotion_warnings=("Quality was not checked.",))
    await source.write(await source.read(source.key), promoted.replace(state=state))
    await replica.look(rollback=Rollback())
    status = store.runs.get(source.key, 1).status
    assert (status.phase, status.warnings) == ("RolledBack", ("Quality was not checked.",))
