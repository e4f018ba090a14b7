"""When an edit counts, and what becomes of the status when its copies fail or differ."""

import asyncio
import contextlib
import resource
import shutil
from types import SimpleNamespace

import pytest

from rampgate.control import rollout_file
from rampgate.control.file_source import FileSource
from rampgate.errors import Unreachable, UserError
from rampgate.routing import routing_of
from rampgate.spec.resources import Key
from rampgate.spec.status import Command, Commands, Rollback
from rampgate.store.status_backup import merged
from rampgate.store.store import Store
from tests.control.test_history import BACKENDS, POLICY, Replica
from tests.support.standalone import resources

KEY = Key("default", "bot")


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "home"))
    path = tmp_path / "rollout.yaml"
    path.write_text(resources(POLICY, BACKENDS))
    return path


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(rollout_file, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


@pytest.fixture
def empty_store(tmp_path):
    with contextlib.closing(Store(f"sqlite:///{tmp_path}/empty/rampgate.db")) as opened:
        yield opened


def has_candidate(source):
    return bool(routing_of(source.status(KEY)).allocation)


async def rolled_back(file, store):
    replica = Replica(FileSource(file, store), store)
    await replica.look()
    await replica.look(rollback=Rollback())
    return replica


async def test_no_part_of_a_file_that_is_being_saved_counts(file, store, clock):
    source = FileSource(file, store)
    first = await source.read(KEY)
    old, new = file.read_text(), resources(POLICY | {"interval": "3s"}, BACKENDS)
    for text, seconds in ((None, 3), (old[:-20], 3), (old, 9), (new[:-20], 1.2), (new, 1.2)):
        file.unlink() if text is None else file.write_text(text)
        await source.read(KEY)
        clock.now += seconds
        snapshot = await source.read(KEY)
        assert (snapshot.generation, snapshot.problem) == (first.generation, None)
        assert snapshot.settling == (text != old)
    clock.now += 1
    assert (await source.read(KEY)).policy.interval == 3


async def test_a_command_applies_to_the_edit_that_came_before_it(file, store, clock):
    replica = await rolled_back(file, store)
    file.write_text(resources(POLICY | {"interval": "3s"}, BACKENDS))
    status = await replica.look(retry=Command(run=1))
    assert status.state.run.plan.interval == 3


async def test_the_caller_learns_of_a_rollback_that_nothing_could_save(file, store, empty_store):
    source = FileSource(file, store)
    await Replica(source, store).look()
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, before[1]))
    try:
        with pytest.raises(Unreachable, match=r"in force.*a restart would undo it"):
            await source.command(KEY, Commands(rollback=Rollback()))
        assert "restart would undo" in (await source.read(KEY)).warnings[-1]
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert not has_candidate(source)
    async with source.watching(lambda key: None, lambda key: None), asyncio.timeout(30):
        while source.faults():
            await asyncio.sleep(0.05)
    assert not has_candidate(FileSource(file, empty_store))


async def test_on_a_full_disk_the_status_file_is_rewritten_in_place(file, store, empty_store):
    source = FileSource(file, store)
    await Replica(source, store).look()
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (32_768, before[1]))
    try:
        await source.command(KEY, Commands(rollback=Rollback()))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert not has_candidate(FileSource(file, empty_store))


async def test_where_the_files_folder_cannot_be_written_the_users_own_is_used(
    file, store, empty_store, tmp_path
):
    (tmp_path / ".rampgate").touch()
    await rolled_back(file, store)
    assert FileSource(file, empty_store).status(KEY).phase == "RolledBack"


async def test_a_corrupt_status_file_is_kept_and_starts_nothing_afresh(
    file, store, empty_store, tmp_path
):
    await rolled_back(file, store)
    (tmp_path / ".rampgate/rollout.yaml.status").write_text("[garbage")
    with pytest.raises(UserError, match="no other copy"):
        FileSource(file, empty_store)
    status = await Replica(FileSource(file, store), store).look(retry=Command(run=1))
    assert status.run == 2
    assert [kept.read_text() for kept in tmp_path.glob(".rampgate/*unreadable*")] == ["[garbage"]


async def test_the_status_file_of_release_0_1_0_is_read(file, store, tmp_path):
    status = await Replica(FileSource(file, store), store).look()
    shutil.rmtree(tmp_path / ".rampgate")
    spare = tmp_path / "rampgate.db-status"
    spare.write_bytes(bytes(2**20))
    assert has_candidate(FileSource(file, store))
    waiting = status.replace(commands=Commands(rollback=Rollback())).model_dump_json()
    spare.write_text(f'[["default","bot"],{waiting}]\0of an earlier, longer one}}]\0\0')
    assert not has_candidate(FileSource(file, store))


async def test_a_status_that_is_put_back_under_a_running_controller_is_mended(file, store):
    source = FileSource(file, store)
    replica = Replica(source, store)
    running = await replica.look()
    await replica.look(rollback=Rollback())
    await source.write(await source.read(KEY), running)
    assert (await replica.look()).phase == "RolledBack"


async def test_a_rollback_stands_though_a_copy_that_missed_it_went_further(
    file, store, empty_store, tmp_path
):
    replica = Replica(FileSource(file, store), store)
    await replica.look()
    twin_file = shutil.copytree(tmp_path, tmp_path / "twin") / file.name
    twin = Replica(FileSource(twin_file, empty_store), empty_store)
    ended = await replica.look(rollback=Rollback())
    for command in ("pause", "resume", "pause", "resume"):
        further = await twin.look(**{command: Command()})
    assert further.is_later_than(ended)
    assert not routing_of(merged(further, ended)).allocation
    assert not routing_of(merged(ended, further)).allocation
    store.statuses.catch_up(KEY, further)
    assert store.statuses.load(KEY).phase == "RolledBack"

    retried = await replica.look(retry=Command(run=1))
    assert merged(retried, ended) is retried


async def test_the_rollbacks_of_another_database_are_kept(file, store, empty_store, tmp_path):
    await rolled_back(file, store)
    (other := tmp_path / "other").mkdir()
    twin_file = other / file.name
    shutil.copy(file, twin_file)
    await Replica(FileSource(twin_file, empty_store), empty_store).look()
    status = await Replica(FileSource(twin_file, store), store).look()
    assert status.phase == "RolledBack"
