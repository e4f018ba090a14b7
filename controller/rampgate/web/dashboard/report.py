"""The record of one run, as a file that needs nothing else. It holds no captured text."""

import base64
import hashlib
from importlib.metadata import version
from typing import Literal

from fastapi import APIRouter, HTTPException, Response
from markupsafe import Markup

from rampgate.errors import Unreachable
from rampgate.web.dashboard.pages import Visiting, cases_of
from rampgate.web.dashboard.rendering import STATIC, render
from rampgate.web.dashboard.runs import add_evidence, as_it_ended, plan_text
from rampgate.web.dependencies import ROLLOUT

MOST_LINES = 10_000
_TYPES = {"html": ("report.html", "text/html"), "markdown": ("report.md", "text/markdown")}

router = APIRouter()


@router.get(f"{ROLLOUT}/report", response_class=Response)
async def get_report(visit: Visiting, format: Literal["html", "markdown"] = "html") -> Response:
    """A run's hypothesis, plan, result, overrides and history."""
    view = visit.view
    if view.problem:
        raise Unreachable("The database does not answer, and a report without it would have gaps.")
    if view.run is None:
        raise HTTPException(404, f"{view.key} has had no run that is on record.")
    if view.record and view.record.ended_at is not None:
        view = as_it_ended(view.key, view.record)
    await add_evidence(visit.services, visit.rollout, view, MOST_LINES)
    assert view.run
    ended_at = view.record.ended_at if view.record else None
    transitions = [entry for entry in view.history if entry.kind == "transition"]
    style = (STATIC / "dashboard.css").read_text()
    policy = f"default-src 'none'; style-src 'sha256-{_sha256(style)}'"
    template, media_type = _TYPES[format]
    text = render(
        template,
        view=view,
        ended_at=ended_at,
        promotion=next((e for e in transitions if e.phase == "Promoted"), None),
        afterwards=[e for e in transitions if ended_at is not None and e.time > ended_at],
        overrides=[e for e in transitions if e.override or e.reason == "ManualRollback"],
        results=await cases_of(visit),
        text=plan_text(view.run.plan),
        now=visit.services.loop.clock(),
        release=version("rampgate"),
        style=Markup(style),
        policy=policy,
    )
    headers = {"content-security-policy": f"{policy}; frame-ancestors 'none'"}
    return Response(text, headers=headers, media_type=media_type)


def _sha256(text: str) -> str:
    return base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
