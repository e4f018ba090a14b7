"""The dashboard's pages, and a run's report. They only read: commands and grades go to the API."""

import asyncio
import base64
import contextlib
import hashlib
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from typing import Annotated, Any, Literal

import yaml
from fastapi import APIRouter, Depends, HTTPException, Query, Request, Response
from markupsafe import Markup

from rampgate.control.access import Right, SharedToken
from rampgate.decision.stages.kinds import KINDS
from rampgate.errors import Unreachable
from rampgate.messages import bake_status
from rampgate.preflight.results import CaseResult
from rampgate.spec.policy import PolicySpec
from rampgate.spec.resources import Key
from rampgate.spec.state import HistoryEntry, Run
from rampgate.spec.status import Status
from rampgate.store.database import StoreUnavailable
from rampgate.store.history import LookRecord
from rampgate.store.runs import RunRecord
from rampgate.web.api import preflight_results, review_item_json
from rampgate.web.dashboard import metric_views, stage_views
from rampgate.web.dashboard.rendering import STATIC, page, render
from rampgate.web.dashboard.summary import ListPriority, StatusBadge, badge, is_override
from rampgate.web.dependencies import (
    ROLLOUT,
    Admin,
    AuthorizedRollout,
    Readable,
    RunNumber,
    Viewed,
    VisibleRollouts,
    token_of,
)

CHART_POINTS = 160
"""Looks in a chart, shared out where a plan has many metrics."""
DATABASE_WAIT_SECONDS = 1.5
"""How long the overview waits for the database. Its rollback button needs none."""
PAGE = "/rollouts/{namespace}/{name}"
EXCHANGES_A_PAGE = 20
OVERVIEW_LINES = 6
HISTORY_LINES = 500
REPORT_LINES = 10_000
EARLIER_RUNS = 50

_GROUPS = {
    "Outages": (ListPriority.OUTAGE,),
    "Needs attention": (ListPriority.ALARM, ListPriority.ROLLED_BACK, ListPriority.WAITING),
    "Under way": (ListPriority.RUNNING,),
    "Settled": (ListPriority.SETTLED,),
}
_RIGHTS = {"command": Right.COMMAND, "read": Right.READ_TEXT, "grade": Right.REVIEW}
_CASE_ORDER = ("regression", "flaky", "fail", "pending", "pass")
_REPORT_TEMPLATES = {"html": "report.html", "markdown": "report.md"}

router = APIRouter(include_in_schema=False)
report_router = APIRouter()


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


@dataclass(frozen=True, slots=True)
class PageRequest:
    """One request for one of a rollout's pages."""

    request: Request
    rollout: AuthorizedRollout
    view: RunView
    caller: str
    may: dict[str, bool]

    def page(self, tab: str, **context: Any) -> Response:
        context |= {"view": self.view, "caller": self.caller, "may": self.may, "tab": tab}
        context |= {"now": self.rollout.loop.clock(), "latest": self.rollout.status}
        return page(self.request, f"{tab}.html", **context)


async def _page_request(
    request: Request, admin: Admin, rollout: Viewed, run: RunNumber = None
) -> PageRequest:
    token = token_of(request)
    answers = (admin.authorizer.allows(token, right, rollout.key) for right in _RIGHTS.values())
    may = dict(zip(_RIGHTS, await asyncio.gather(*answers), strict=True))
    view = await _find_run(rollout, run)
    return PageRequest(request, rollout, view, await admin.authorizer.identify(token), may)


Requested = Annotated[PageRequest, Depends(_page_request)]


@router.get("/")
async def index(
    request: Request,
    admin: Admin,
    rollouts: VisibleRollouts,
    q: Annotated[str, Query(max_length=256)] = "",
) -> Response:
    found = [key for key in rollouts if q.strip().lower() in str(key)]
    rows = [(key, rollouts[key], badge(rollouts[key])) for key in found]
    rows.sort(key=lambda row: _trouble_first(row[-1]))
    groups = {
        title: [row for row in rows if row[-1].priority in priorities]
        for title, priorities in _GROUPS.items()
    }
    now = admin.loop.clock()
    return page(request, "index.html", groups=groups, q=q, total=len(rollouts), now=now)


def _trouble_first(badge: StatusBadge) -> tuple[int, float]:
    """Then the latest trouble. The others stay in the order of their names, and so keep still."""
    if badge.priority >= ListPriority.RUNNING:
        return badge.priority, 0
    return badge.priority, -(badge.changed_at or 0)


@router.get(PAGE)
async def overview(asked: Requested, admin: Admin) -> Response:
    if not asked.view.problem:
        async with _if_database_answers(asked.view):
            await _add_evidence(asked.rollout, asked.view, OVERVIEW_LINES)
    # Through a proxy this is still the admin address, which is what `--server` needs.
    address = f"{asked.request.url.scheme}://{asked.request.url.netloc}"
    in_cluster = not isinstance(admin.authorizer, SharedToken)
    return asked.page("overview", address=address, in_cluster=in_cluster)


@router.get(f"{PAGE}/history")
async def history(asked: Requested, run: RunNumber = None) -> Response:
    entries = await asked.rollout.history(run, HISTORY_LINES)
    runs = asked.rollout.loop.store.runs
    records = await asyncio.to_thread(runs.list, asked.rollout.key, EARLIER_RUNS)
    more = len(entries) == HISTORY_LINES
    return asked.page("history", entries=entries, records=records, more=more, only=run)


@router.get(f"{PAGE}/plan")
async def plan(asked: Requested) -> Response:
    run = asked.view.run
    text = await asyncio.to_thread(_plan_text, run.plan) if run else ""
    return asked.page("plan", text=text)


@router.get(f"{PAGE}/preflight")
async def preflight(asked: Requested) -> Response:
    """Cases are part of the policy, which a viewer may read. What the models said is not."""
    return asked.page("preflight", results=await _case_results(asked))


async def _case_results(asked: PageRequest) -> list[CaseResult]:
    if not asked.view.has_preflight:
        return []
    results = await preflight_results(asked.rollout, asked.view.status.run)
    return sorted(results, key=lambda result: _CASE_ORDER.index(result.finding))


@router.get(f"{PAGE}/answers")
async def answers(
    _: Readable, asked: Requested, start: Annotated[int, Query(ge=0, le=10_000)] = 0
) -> Response:
    loop = asked.rollout.loop
    run_id = asked.view.run.id if asked.view.run else ""
    found = await asyncio.to_thread(
        loop.store.captures.list, asked.rollout.key, run_id, loop.clock(), start, EXCHANGES_A_PAGE
    )
    return asked.page("answers", found=found, start=start, size=EXCHANGES_A_PAGE)


@router.get(f"{PAGE}/review")
async def review(
    _: Readable,
    asked: Requested,
    turn: Annotated[int, Query(ge=0, lt=2**31)] = 0,
    skip: Annotated[int, Query(ge=0, le=2000)] = 0,
) -> Response:
    """One answer at a time. Unsure grades and randomly drawn ones take turns, or a long queue of
    unsure ones would keep the judge from ever being calibrated."""
    loop = asked.rollout.loop
    items = await asyncio.to_thread(
        loop.store.judging.review, asked.rollout.key, loop.clock(), "all", skip + 2
    )
    pair = items[skip:]
    item = review_item_json(pair[turn % len(pair)]) if pair else None
    return asked.page("review", item=item, turn=turn, skip=skip)


@report_router.get(f"{ROLLOUT}/report", response_class=Response)
async def get_report(asked: Requested, format: Literal["html", "markdown"] = "html") -> Response:
    """A run's hypothesis, plan, result, overrides and history."""
    # It is a file that needs nothing else, and holds no captured text.
    view = asked.view
    if view.problem:
        raise Unreachable("The database does not answer, and a report without it would have gaps.")
    if view.run is None:
        raise HTTPException(404, f"{view.key} has had no run that is on record.")
    ended_at = view.record.ended_at if view.record else None
    if view.record and ended_at is not None:
        view = _as_it_ended(view.key, view.record)
    await _add_evidence(asked.rollout, view, REPORT_LINES)
    assert view.run
    transitions = [entry for entry in view.history if entry.kind == "transition"]
    events = [e for e in view.history if e.kind == "transition" or e.reason in bake_status.ALERTS]
    style = (STATIC / "dashboard.css").read_text()
    style_hash = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'sha256-{style_hash}'"
    text = render(
        _REPORT_TEMPLATES[format],
        view=view,
        ended_at=ended_at,
        promotion=next((e for e in transitions if e.phase == "Promoted"), None),
        afterwards=[e for e in events if ended_at is not None and e.time > ended_at],
        baking=asked.view.status if asked.view.status.bake else None,
        overrides=list(filter(is_override, transitions)),
        results=await _case_results(asked),
        text=_plan_text(view.run.plan),
        now=asked.rollout.loop.clock(),
        release=version("rampgate"),
        style=Markup(style),
        policy=policy,
    )
    headers = {"content-security-policy": f"{policy}; frame-ancestors 'none'"}
    return Response(text, headers=headers, media_type=f"text/{format}")


async def _find_run(rollout: AuthorizedRollout, number: int | None) -> RunView:
    """The latest run is shown from status alone if the database does not answer."""
    status = rollout.status
    if number not in (None, status.run):
        return _as_it_ended(rollout.key, await rollout.run_record(number))
    view = RunView(rollout.key, status, present=True, run=None)
    if status.state:
        view.run = status.state.run
        view.history = [entry for entry in status.state.journal if entry.run == status.run]
    async with _if_database_answers(view):
        view.record = await asyncio.to_thread(rollout.loop.store.runs.get, rollout.key, status.run)
    if view.record and not view.run:
        view.run = view.record.run
    return view


def _as_it_ended(key: Key, record: RunRecord) -> RunView:
    status = (record.status or Status(run=record.number)).replace(bake=None)
    return RunView(key, status, present=False, run=record.run, record=record)


async def _add_evidence(rollout: AuthorizedRollout, view: RunView, lines: int) -> None:
    """Looks, comparisons of arms and the latest lines of the run's history."""
    view.history = await rollout.history(view.status.run, lines)
    if view.run:
        store = rollout.loop.store
        points = min(CHART_POINTS, 12 * CHART_POINTS // len(view.run.plan.metrics))
        view.looks = await asyncio.to_thread(store.looks.series, view.key, view.run.id, points)
        view.comparisons = await asyncio.to_thread(
            stage_views.read_comparisons, store, view.key, view.status, view.run
        )


@contextlib.asynccontextmanager
async def _if_database_answers(view: RunView) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(DATABASE_WAIT_SECONDS):
            yield
    except (StoreUnavailable, TimeoutError):
        view.problem = "The database does not answer, so charts and history may be missing."


def _plan_text(plan: PolicySpec) -> str:
    """As its author would write it: what is left at its default is left out."""
    settings = plan.model_dump(mode="json", exclude_defaults=True)
    dumper = getattr(yaml, "CSafeDumper", yaml.SafeDumper)
    return yaml.dump(
        settings, Dumper=dumper, sort_keys=False, allow_unicode=True, default_flow_style=None
    )
