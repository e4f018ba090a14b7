"""A bake, through the reconcile and the store, on a clock that the test moves."""

import itertools

import pytest

from rampgate.control.extension import Extension
from rampgate.control.file_source import FileSource
from rampgate.control.history import HistoryWriter
from rampgate.control.reconcile import Reconciler
from rampgate.evidence.batch import Batch
from rampgate.evidence.builder import BatchBuilder
from rampgate.routing import routing_of
from rampgate.spec.status import Command, Commands, Rollback
from rampgate.store import retention
from rampgate.store.database import StoreUnavailable
from tests.control.test_history import BACKENDS, POLICY
from tests.support.standalone import resources
from tests.support.store import T, count_rows


class RunsGathered(Extension):
    def __init__(self):
        self.ids = set()

    async def gather(self, key, run, evidence, now):
        self.ids.add(run.id)
        return evidence


class Promoted:
    def __init__(self, file, store):
        self.store, self.now, self.extension = store, T, RunsGathered()
        self._file, self._sequence, self._units = file, itertools.count(1), itertools.count()
        self.restart()

    def restart(self):
        self.source = FileSource(self._file, self.store)
        self.key = self.source.key
        self._history = HistoryWriter(self.store)
        self._reconciler = Reconciler(
            self.source, self.store, self._history, [self.extension], lambda: self.now
        )

    @property
    def status(self):
        return self.source.status(self.key)

    async def look(self, **commands):
        if commands:
            await self.source.command(self.key, Commands(**commands))
        self.next_look = await self._reconciler.reconcile(self.key)
        await self._history.close()
        return self.status

    async def serve(self, requests=0, failing=False, seconds=2):
        """A router's batch, and the look after it."""
        self.now += seconds
        routing = routing_of(self.status)
        run, allocation = routing.run, routing.allocation
        builder = BatchBuilder(run.plan)
        arm = allocation.arm(0)
        for unit in itertools.islice(self._units, requests):
            cohort = builder[allocation.cohort]
            cohort.add(0, unit, self.now, {arm: float(failing)}, allocation.share)
            cohort.endings[arm].failed += failing
            cohort.endings[arm].succeeded += not failing
        batch = Batch(
            "boot", next(self._sequence), self.now, routing.revision, run.id,
            counts_endings=True, matched=requests, cohorts=builder.build(),
        )  # fmt: skip
        self.store.evidence.ingest(self.key, run, batch, self.now)
        return await self.look()


@pytest.fixture
async def promoted(tmp_path, store):
    file = tmp_path / "rollout.yaml"
    file.write_text(resources(POLICY | {"bake": "20s", "interval": "3s"}, BACKENDS))
    rollout = Promoted(file, store)
    await rollout.look()
    assert (await rollout.look(promote=Command(run=1, reason="test"))).state.bake
    return rollout


async def test_a_quiet_bake_is_no_run_and_leaves_no_rows(promoted, store):
    [run] = store.runs.list(promoted.key)
    message, history = promoted.status.message, store.history.read(promoted.key)
    await promoted.serve(50)
    assert promoted.next_look == 3
    coverage = store.evidence.gather(promoted.key, promoted.status.state.measured_run, T).coverage
    assert (coverage.matched, coverage.lost, coverage.wiped) == (50, 0, False)
    store.prune(T + 10 * retention.BAKES_KEPT)
    assert count_rows(store, "units") == 50

    while promoted.status.state.bake:
        await promoted.serve(50)
    assert promoted.now == T + 20
    assert (promoted.status.phase, promoted.status.message) == ("Promoted", message)
    assert store.runs.list(promoted.key) == [run]
    assert store.history.read(promoted.key) == history
    assert promoted.extension.ids == {run.id}

    store.prune(promoted.now + retention.BAKES_KEPT)
    rows = [count_rows(store, table) for table in ("runs", "progress", "cohorts", "units")]
    assert rows == [1, 1, 0, 0]


async def test_a_breach_outlives_a_restart_and_goes_on_the_runs_record(promoted, store):
    assert (await promoted.serve(100, failing=True)).state.bake.breach
    promoted.restart()
    status = await promoted.serve(100)
    assert (status.phase, status.serving) == ("RolledBack", "v1")
    [record] = store.runs.list(promoted.key)
    assert (record.status.phase, record.status.message) == ("RolledBack", status.message)
    assert record.ended_at == T


async def test_a_manual_rollback_of_a_promotion_goes_on_the_runs_record(promoted, store):
    await promoted.look(rollback=Rollback())
    assert store.runs.get(promoted.key, 1).status.reason == "ManualRollback"


async def test_it_waits_out_a_database_that_is_down(promoted, store, monkeypatch):
    def down(*_):
        raise StoreUnavailable("The database is down")

    before = await promoted.serve(50)
    promoted.now += 3600
    with monkeypatch.context() as patch:
        patch.setattr(store.evidence, "gather", down)
        during = await promoted.look()
    assert (during.phase, during.message) == ("Promoted", before.message)
    assert "The database is down" in during.warnings[0]

    assert (await promoted.look()).state.bake
    assert (await promoted.serve()).state.bake
    assert (await promoted.serve(200, failing=True)).state.bake.breach
