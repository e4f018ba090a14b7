"""The dashboard's pages. They only read: commands and labels go through the admin API."""

import asyncio
from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Query, Request, Response

from rampgate.control.access import Right, SharedToken
from rampgate.preflight.results import CaseResult
from rampgate.web.answers_api import Readable, RunNumber, preflight_results, shown_item
from rampgate.web.api import Viewed, history_of
from rampgate.web.dashboard.rendering import page
from rampgate.web.dashboard.runs import RunView, add_evidence_in_time, find_run, plan_text
from rampgate.web.dashboard.verdict import ListPriority, StatusBadge, verdict_of
from rampgate.web.dependencies import Admin, AdminContext, AuthorizedRollout, token_of, visible

PAGE = "/rollouts/{namespace}/{name}"
EXCHANGES_A_PAGE = 20
HISTORY_LINES = 500
EARLIER_RUNS = 50

_GROUPS = {
    "Needs attention": (ListPriority.ALARM, ListPriority.ROLLED_BACK, ListPriority.WAITING),
    "Under way": (ListPriority.RUNNING,),
    "Settled": (ListPriority.SETTLED,),
}
_FINDINGS = ("regression", "flaky", "fail", "pending", "pass")

router = APIRouter(include_in_schema=False)


@dataclass(frozen=True, slots=True)
class PageRequest:
    """One request for one of a rollout's pages."""

    request: Request
    services: AdminContext
    rollout: AuthorizedRollout
    view: RunView
    caller: str
    may: dict[str, bool]

    def page(self, tab: str, **context: Any) -> Response:
        context |= {"view": self.view, "caller": self.caller, "may": self.may, "tab": tab}
        now, latest = self.services.loop.clock(), self.rollout.status
        return page(self.request, f"{tab}.html", now=now, latest=latest, **context)


async def _visit(
    request: Request, services: Admin, rollout: Viewed, run: RunNumber = None
) -> PageRequest:
    token, authorizer = token_of(request), services.authorizer
    rights = {"command": Right.COMMAND, "read": Right.READ_TEXT, "label": Right.REVIEW}
    grants = await asyncio.gather(
        *(authorizer.allows(token, r, rollout.key) for r in rights.values())
    )
    view, caller = await find_run(services, rollout, run), await authorizer.identify(token)
    return PageRequest(
        request, services, rollout, view, caller, dict(zip(rights, grants, strict=True))
    )


Visiting = Annotated[PageRequest, Depends(_visit)]


@router.get("/")
async def index(
    request: Request,
    services: Admin,
    rollouts: Annotated[list[AuthorizedRollout], Depends(visible)],
    q: Annotated[str, Query(max_length=256)] = "",
) -> Response:
    rows = [(r, verdict_of(r.status)) for r in rollouts if q.strip().lower() in str(r.key)]
    rows.sort(key=_trouble_first)
    groups = {
        title: [row for row in rows if row[1].urgency in urgencies]
        for title, urgencies in _GROUPS.items()
    }
    return page(
        request, "index.html", groups=groups, q=q, total=len(rollouts), now=services.loop.clock()
    )


def _trouble_first(row: tuple[AuthorizedRollout, StatusBadge]) -> tuple[int, float]:
    """Then the latest trouble. The others stay in the order of their names, and so keep still."""
    verdict = row[1]
    return verdict.urgency, -(verdict.changed_at or 0) * (verdict.urgency < ListPriority.RUNNING)


@router.get(PAGE)
async def overview(visit: Visiting) -> Response:
    await add_evidence_in_time(visit.services, visit.rollout, visit.view)
    # Through a proxy this is still the admin address, which is what `--server` needs.
    address = f"{visit.request.url.scheme}://{visit.request.url.netloc}"
    in_cluster = not isinstance(visit.services.authorizer, SharedToken)
    return visit.page("overview", address=address, in_cluster=in_cluster)


@router.get(f"{PAGE}/history")
async def history(visit: Visiting, run: RunNumber = None) -> Response:
    entries = await history_of(visit.services, visit.rollout, run, HISTORY_LINES)
    runs = visit.services.loop.store.runs
    records = await asyncio.to_thread(runs.list, visit.rollout.key, EARLIER_RUNS)
    more = len(entries) == HISTORY_LINES
    return visit.page("history", entries=entries, records=records, more=more, only=run)


@router.get(f"{PAGE}/plan")
async def plan(visit: Visiting) -> Response:
    run = visit.view.run
    return visit.page("plan", text=await asyncio.to_thread(plan_text, run.plan) if run else "")


@router.get(f"{PAGE}/preflight")
async def preflight(visit: Visiting) -> Response:
    """Cases are part of the policy, which a viewer may read. What the models said is not."""
    return visit.page("preflight", results=await cases_of(visit))


async def cases_of(visit: PageRequest) -> list[CaseResult]:
    if not (visit.view.run and any(stage.preflight for stage in visit.view.run.plan.stages)):
        return []
    results = await preflight_results(visit.services, visit.rollout, visit.view.status.run)
    return sorted(results, key=lambda result: _FINDINGS.index(result.finding))


@router.get(f"{PAGE}/answers")
async def answers(
    _: Readable, visit: Visiting, start: Annotated[int, Query(ge=0, le=10_000)] = 0
) -> Response:
    loop, run = visit.services.loop, visit.view.run
    found = await asyncio.to_thread(
        loop.store.captures.list,
        *(visit.rollout.key, run.id if run else "", loop.clock(), start, EXCHANGES_A_PAGE),
    )
    return visit.page("answers", found=found, start=start, size=EXCHANGES_A_PAGE)


@router.get(f"{PAGE}/review")
async def review(
    _: Readable, visit: Visiting, turn: Annotated[int, Query(ge=0, lt=2**31)] = 0,
    skip: Annotated[int, Query(ge=0, le=2000)] = 0,
) -> Response:  # fmt: skip
    """One answer at a time. Unsure verdicts and randomly drawn ones take turns, or a long queue of
    unsure ones would keep the judge from ever being calibrated."""
    loop, key = visit.services.loop, visit.rollout.key
    items = await asyncio.to_thread(loop.store.judging.review, key, loop.clock(), "all", skip + 2)
    pair = items[skip:]
    item = shown_item(pair[turn % len(pair)]) if pair else None
    return visit.page("review", item=item, turn=turn, skip=skip)
