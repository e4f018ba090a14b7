"""The dashboard's pages, and a run's report. They only read: commands and grades go to the API."""

import asyncio
import base64
import hashlib
from dataclasses import dataclass
from importlib.metadata import version
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, HTTPException, Query, Request, Response
from markupsafe import Markup

from rampgate.control.access import Right, SharedToken
from rampgate.errors import Unreachable
from rampgate.preflight.results import CaseResult
from rampgate.web.answers_api import preflight_results, review_item_json
from rampgate.web.api import history_of
from rampgate.web.dashboard import run_view
from rampgate.web.dashboard.rendering import STATIC, page, render
from rampgate.web.dashboard.run_view import RunView
from rampgate.web.dashboard.summary import ListPriority, StatusBadge, badge, is_override
from rampgate.web.dependencies import (
    ROLLOUT,
    Admin,
    AdminContext,
    AuthorizedRollout,
    Readable,
    RunNumber,
    Viewed,
    VisibleRollouts,
    token_of,
)

PAGE = "/rollouts/{namespace}/{name}"
EXCHANGES_A_PAGE = 20
HISTORY_LINES = 500
REPORT_LINES = 10_000
EARLIER_RUNS = 50

_GROUPS = {
    "Needs attention": (ListPriority.ALARM, ListPriority.ROLLED_BACK, ListPriority.WAITING),
    "Under way": (ListPriority.RUNNING,),
    "Settled": (ListPriority.SETTLED,),
}
_RIGHTS = {"command": Right.COMMAND, "read": Right.READ_TEXT, "grade": Right.REVIEW}
_CASE_ORDER = ("regression", "flaky", "fail", "pending", "pass")
_REPORT_TEMPLATES = {"html": "report.html", "markdown": "report.md"}

router = APIRouter(include_in_schema=False)
report_router = APIRouter()


@dataclass(frozen=True, slots=True)
class PageRequest:
    """One request for one of a rollout's pages."""

    request: Request
    admin: AdminContext
    rollout: AuthorizedRollout
    view: RunView
    caller: str
    may: dict[str, bool]

    def page(self, tab: str, **context: Any) -> Response:
        context |= {"view": self.view, "caller": self.caller, "may": self.may, "tab": tab}
        context |= {"now": self.admin.loop.clock(), "latest": self.rollout.status}
        return page(self.request, f"{tab}.html", **context)


async def _page_request(
    request: Request, admin: Admin, rollout: Viewed, run: RunNumber = None
) -> PageRequest:
    token = token_of(request)
    answers = (admin.authorizer.allows(token, right, rollout.key) for right in _RIGHTS.values())
    may = dict(zip(_RIGHTS, await asyncio.gather(*answers), strict=True))
    view = await run_view.find_run(admin, rollout, run)
    return PageRequest(request, admin, rollout, view, await admin.authorizer.identify(token), may)


Requested = Annotated[PageRequest, Depends(_page_request)]


@router.get("/")
async def index(
    request: Request,
    admin: Admin,
    rollouts: VisibleRollouts,
    q: Annotated[str, Query(max_length=256)] = "",
) -> Response:
    rows = [(r, badge(r.status)) for r in rollouts if q.strip().lower() in str(r.key)]
    rows.sort(key=lambda row: _trouble_first(row[1]))
    groups = {
        title: [row for row in rows if row[1].priority in priorities]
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
async def overview(asked: Requested) -> Response:
    await run_view.add_evidence_in_time(asked.admin, asked.rollout, asked.view)
    # Through a proxy this is still the admin address, which is what `--server` needs.
    address = f"{asked.request.url.scheme}://{asked.request.url.netloc}"
    in_cluster = not isinstance(asked.admin.authorizer, SharedToken)
    return asked.page("overview", address=address, in_cluster=in_cluster)


@router.get(f"{PAGE}/history")
async def history(asked: Requested, run: RunNumber = None) -> Response:
    entries = await history_of(asked.admin, asked.rollout, run, HISTORY_LINES)
    runs = asked.admin.loop.store.runs
    records = await asyncio.to_thread(runs.list, asked.rollout.key, EARLIER_RUNS)
    more = len(entries) == HISTORY_LINES
    return asked.page("history", entries=entries, records=records, more=more, only=run)


@router.get(f"{PAGE}/plan")
async def plan(asked: Requested) -> Response:
    run = asked.view.run
    text = await asyncio.to_thread(run_view.plan_text, run.plan) if run else ""
    return asked.page("plan", text=text)


@router.get(f"{PAGE}/preflight")
async def preflight(asked: Requested) -> Response:
    """Cases are part of the policy, which a viewer may read. What the models said is not."""
    return asked.page("preflight", results=await _case_results(asked))


async def _case_results(asked: PageRequest) -> list[CaseResult]:
    if not asked.view.has_preflight:
        return []
    results = await preflight_results(asked.admin, asked.rollout, asked.view.status.run)
    return sorted(results, key=lambda result: _CASE_ORDER.index(result.finding))


@router.get(f"{PAGE}/answers")
async def answers(
    _: Readable, asked: Requested, start: Annotated[int, Query(ge=0, le=10_000)] = 0
) -> Response:
    loop = asked.admin.loop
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
    loop = asked.admin.loop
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
        view = run_view.as_it_ended(view.key, view.record)
    await run_view.add_evidence(asked.admin, asked.rollout, view, REPORT_LINES)
    assert view.run
    transitions = [entry for entry in view.history if entry.kind == "transition"]
    style = (STATIC / "dashboard.css").read_text()
    style_hash = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'sha256-{style_hash}'"
    text = render(
        _REPORT_TEMPLATES[format],
        view=view,
        ended_at=ended_at,
        promotion=next((e for e in transitions if e.phase == "Promoted"), None),
        afterwards=[e for e in transitions if ended_at is not None and e.time > ended_at],
        overrides=list(filter(is_override, transitions)),
        results=await _case_results(asked),
        text=run_view.plan_text(view.run.plan),
        now=asked.admin.loop.clock(),
        release=version("rampgate"),
        style=Markup(style),
        policy=policy,
    )
    headers = {"content-security-policy": f"{policy}; frame-ancestors 'none'"}
    return Response(text, headers=headers, media_type=f"text/{format}")
