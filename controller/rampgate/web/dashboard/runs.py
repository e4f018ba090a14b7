"""Gathers what the pages and the report show of one run."""

import asyncio
import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import yaml
from fastapi import HTTPException

from rampgate.routing import stage_cohort
from rampgate.spec.policy import PolicySpec
from rampgate.spec.resources import Key
from rampgate.spec.state import HistoryEntry, Run
from rampgate.spec.status import Status
from rampgate.store.database import StoreUnavailable
from rampgate.store.evidence import read_cohort_totals
from rampgate.store.history import LookRecord
from rampgate.store.runs import RunRecord
from rampgate.store.store import Store
from rampgate.web.api import history_of
from rampgate.web.dashboard import metrics, stages
from rampgate.web.dependencies import AdminContext, AuthorizedRollout

POINTS = 160
"""Looks in a chart, shared out where a plan has many metrics."""
PATIENCE = 1.5
"""The seconds that the overview waits for the database. Its rollback button needs none."""


@dataclass(slots=True)
class RunView:
    key: Key
    status: Status
    present: bool
    """The status is the rollout's own, not that with which an earlier run ended."""
    run: Run | None
    record: RunRecord | None = None
    looks: Sequence[LookRecord] = ()
    contests: list[stages.ArmComparison] = field(default_factory=list)
    history: Sequence[HistoryEntry] = ()
    problem: str | None = None
    """Why what only the database has is missing."""

    @property
    def ended(self) -> bool:
        if self.present:
            return not (self.status.state and self.status.state.run)
        return True

    @property
    def cards(self) -> list[metrics.MetricView]:
        plan = self.run.plan if self.run else None
        return metrics.cards(self.status, plan, self.looks, self.ended)

    @property
    def steps(self) -> list[stages.StageView]:
        return stages.steps(self.status, self.run, self.ended)


async def find_run(
    services: AdminContext, rollout: AuthorizedRollout, number: int | None
) -> RunView:
    """The latest run is shown from status alone if the database does not answer."""
    key, status, store = rollout.key, rollout.status, services.loop.store
    if number not in (None, status.run):
        record = await asyncio.to_thread(store.runs.get, key, number or 0)
        if record is None:
            raise HTTPException(404, f"{key} has had no run {number}.")
        return as_it_ended(key, record)
    view = RunView(key, status, True, status.state.run if status.state else None)
    view.history = [e for e in status.state.journal if e.run == status.run] if status.state else ()
    with _without_database(view):
        async with asyncio.timeout(PATIENCE):
            view.record = await asyncio.to_thread(store.runs.get, key, status.run)
        view.run = view.run or (view.record.run if view.record else None)
    return view


def as_it_ended(key: Key, record: RunRecord) -> RunView:
    return RunView(key, record.status or Status(run=record.number), False, record.run, record)


async def add_evidence(
    services: AdminContext, rollout: AuthorizedRollout, view: RunView, lines: int
) -> None:
    """Looks, contests and the latest lines of the run's history."""
    view.history = await history_of(services, rollout, view.status.run, lines)
    if view.run:
        view.looks, view.contests = await asyncio.to_thread(_evidence, services.loop.store, view)


async def add_evidence_in_time(
    services: AdminContext, rollout: AuthorizedRollout, view: RunView
) -> None:
    if not view.problem:
        with _without_database(view):
            async with asyncio.timeout(PATIENCE):
                await add_evidence(services, rollout, view, lines=6)


def plan_text(plan: PolicySpec) -> str:
    """As its author would write it: what is left at its default is left out."""
    settings = plan.model_dump(mode="json", exclude_defaults=True)
    dumper = getattr(yaml, "CSafeDumper", yaml.SafeDumper)
    return yaml.dump(
        settings, Dumper=dumper, sort_keys=False, allow_unicode=True, default_flow_style=None
    )


def _evidence(store: Store, view: RunView) -> tuple[list[LookRecord], list[stages.ArmComparison]]:
    run = view.run
    assert run, "only a run has evidence"
    points = min(POINTS, 12 * POINTS // len(run.plan.metrics))
    contests = [
        stages.contest(view.status, run, index, found)
        for index, stage in enumerate(run.plan.stages)
        if (stage.interleave or stage.bandit)
        and (found := read_cohort_totals(store.database, view.key, run.id, stage_cohort(index)))
    ]
    return store.looks.series(view.key, run.id, points), list(filter(None, contests))


@contextlib.contextmanager
def _without_database(view: RunView) -> Iterator[None]:
    try:
        yield
    except (StoreUnavailable, TimeoutError):
        view.problem = "The database does not answer, so charts and history may be missing."
