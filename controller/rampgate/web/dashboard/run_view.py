"""Gathers what the pages and the report show of one run."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass

import yaml
from fastapi import HTTPException

from rampgate.decision.stages.kinds import KINDS
from rampgate.spec.policy import PolicySpec
from rampgate.spec.resources import Key
from rampgate.spec.state import HistoryEntry, Run
from rampgate.spec.status import Status
from rampgate.store.database import StoreUnavailable
from rampgate.store.history import LookRecord
from rampgate.store.runs import RunRecord
from rampgate.web.api import history_of
from rampgate.web.dashboard import metric_views, stage_views
from rampgate.web.dependencies import AdminContext, AuthorizedRollout

CHART_POINTS = 160
"""Looks in a chart, shared out where a plan has many metrics."""
DATABASE_WAIT_SECONDS = 1.5
"""How long the overview waits for the database. Its rollback button needs none."""


@dataclass(slots=True)
class RunView:
    key: Key
    status: Status
    present: bool
    """The status is the rollout's own, not that with which an earlier run ended."""
    run: Run | None
    record: RunRecord | None = None
    looks: Sequence[LookRecord] = ()
    comparisons: Sequence[stage_views.ArmBar] = ()
    history: Sequence[HistoryEntry] = ()
    problem: str | None = None
    """Why what only the database has is missing."""

    @property
    def ended(self) -> bool:
        return not (self.present and self.status.state and self.status.state.run)

    @property
    def has_preflight(self) -> bool:
        return bool(self.run and any(stage.preflight for stage in self.run.plan.stages))

    @property
    def after_promotion(self) -> bool:
        """Whether the metrics are those of a stage that followed the promotion."""
        kind = KINDS.get(self.status.stage.kind) if self.status.stage else None
        return bool(kind and kind.follows_promotion)

    @property
    def metrics(self) -> list[metric_views.MetricView]:
        plan = self.run.plan if self.run else None
        return metric_views.of_run(self.status, plan, self.looks, self.ended, self.after_promotion)

    @property
    def stages(self) -> list[stage_views.StageView]:
        return stage_views.of_run(self.status, self.run, self.ended)


async def find_run(admin: AdminContext, rollout: AuthorizedRollout, number: int | None) -> RunView:
    """The latest run is shown from status alone if the database does not answer."""
    status = rollout.status
    runs = admin.loop.store.runs
    if number is not None and number != status.run:
        record = await asyncio.to_thread(runs.get, rollout.key, number)
        if record is None:
            raise HTTPException(404, f"{rollout.key} has had no run {number}.")
        return as_it_ended(rollout.key, record)
    view = RunView(rollout.key, status, present=True, run=None)
    if status.state:
        view.run = status.state.run
        view.history = [entry for entry in status.state.journal if entry.run == status.run]
    async with _if_database_answers(view):
        view.record = await asyncio.to_thread(runs.get, rollout.key, status.run)
    if view.record and not view.run:
        view.run = view.record.run
    return view


def as_it_ended(key: Key, record: RunRecord) -> RunView:
    status = record.status or Status(run=record.number)
    return RunView(key, status, present=False, run=record.run, record=record)


async def add_evidence(
    admin: AdminContext, rollout: AuthorizedRollout, view: RunView, lines: int
) -> None:
    """Looks, comparisons of arms and the latest lines of the run's history."""
    view.history = await history_of(admin, rollout, view.status.run, lines)
    if view.run:
        store = admin.loop.store
        points = min(CHART_POINTS, 12 * CHART_POINTS // len(view.run.plan.metrics))
        view.looks = await asyncio.to_thread(store.looks.series, view.key, view.run.id, points)
        view.comparisons = await asyncio.to_thread(
            stage_views.read_comparisons, store, view.key, view.status, view.run
        )


async def add_evidence_in_time(
    admin: AdminContext, rollout: AuthorizedRollout, view: RunView
) -> None:
    if not view.problem:
        async with _if_database_answers(view):
            await add_evidence(admin, rollout, view, lines=6)


@contextlib.asynccontextmanager
async def _if_database_answers(view: RunView) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(DATABASE_WAIT_SECONDS):
            yield
    except (StoreUnavailable, TimeoutError):
        view.problem = "The database does not answer, so charts and history may be missing."


def plan_text(plan: PolicySpec) -> str:
    """As its author would write it: what is left at its default is left out."""
    settings = plan.model_dump(mode="json", exclude_defaults=True)
    dumper = getattr(yaml, "CSafeDumper", yaml.SafeDumper)
    return yaml.dump(
        settings, Dumper=dumper, sort_keys=False, allow_unicode=True, default_flow_style=None
    )
