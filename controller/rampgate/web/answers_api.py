"""What models said: responses to grade, captured exchanges, and preflight results."""

import asyncio
from collections.abc import AsyncIterator
from datetime import UTC, datetime
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Depends, HTTPException, Path, Query, Request, Response
from fastapi.responses import StreamingResponse

from rampgate.control.access import Right
from rampgate.errors import UserError
from rampgate.evidence.batch import RedactedExchange
from rampgate.judge.prompt import without_model_name
from rampgate.preflight.cases import case_from_capture
from rampgate.preflight.results import CaseResult
from rampgate.responses.json_documents import Unreadable, dump_json, embedded
from rampgate.spec.state import CONTROL
from rampgate.store.judge import ReviewFilter, ReviewItem
from rampgate.store.runs import RunRecord
from rampgate.web.dependencies import (
    ROLLOUT,
    Admin,
    AdminContext,
    AuthorizedRollout,
    Readable,
    RunNumber,
    needs,
    read_body,
    token_of,
)

router = APIRouter()
CAPTURES_A_READ = 200


class _GradeRequest(msgspec.Struct, forbid_unknown_fields=True):
    label: bool
    by: Annotated[str, msgspec.Meta(max_length=256, pattern=r"^[^\x00]*$")] | None = None


@router.get(f"{ROLLOUT}/review")
async def get_review(
    rollout: Readable,
    admin: Admin,
    kind: ReviewFilter = "all",
    limit: Annotated[int, Query(ge=1, le=10_000)] = 20,
) -> Response:
    """Answers to label: those on which a judge was unsure, and a random draw of the others."""
    loop = admin.loop
    items = await asyncio.to_thread(
        loop.store.judging.review, rollout.key, loop.clock(), kind, limit
    )
    return _json([review_item_json(item) for item in items])


@router.post(f"{ROLLOUT}/review/{{id}}", dependencies=[Depends(needs(Right.READ_TEXT))])
async def post_label(
    rollout: Annotated[AuthorizedRollout, Depends(needs(Right.REVIEW))],
    admin: Admin,
    request: Request,
    id: Annotated[str, Path(pattern="^[0-9a-f]{16}$")],
) -> Response:
    """Give a person's answer to the question, as `{"label": true}` or `{"label": false}`."""
    try:
        given = msgspec.json.decode(await read_body(request, 4096), type=_GradeRequest)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise UserError(f'Send {{"label": true}} or {{"label": false}}: {error}') from None
    loop = admin.loop
    by = await admin.authorizer.identify(token_of(request)) or given.by
    item = await asyncio.to_thread(
        loop.store.judging.label, rollout.key, rollout.state.run, id, given.label, by, loop.clock()
    )
    if item is None:
        raise HTTPException(404, f"Verdict {id} is no longer kept.")
    loop.request_look(rollout.key)
    return _json(review_item_json(item))


@router.get(f"{ROLLOUT}/captures")
async def get_captures(rollout: Readable, admin: Admin, run: RunNumber = None) -> Response:
    """A run's captured exchanges as JSON Lines, disagreements and failures first."""
    loop = admin.loop
    record = await _run_record(admin, rollout, run)

    async def lines() -> AsyncIterator[bytes]:
        sent: set[str] = set()  # New captures shift the pages while they are read.
        for offset in range(0, record.run.plan.capture.samples, CAPTURES_A_READ):
            page = await asyncio.to_thread(
                loop.store.captures.list,
                rollout.key,
                record.id,
                loop.clock(),
                offset,
                CAPTURES_A_READ,
            )
            fresh = [capture for capture in page.samples if capture.request not in sent]
            sent.update(capture.request for capture in fresh)
            yield "".join(dump_json(_capture_json(capture)) + "\n" for capture in fresh).encode()

    return StreamingResponse(lines(), media_type="application/jsonl")


@router.get(f"{ROLLOUT}/captures/{{request}}/case")
async def get_case(rollout: Readable, admin: Admin, request: str) -> Response:
    """A preflight case that repeats a captured request."""
    loop = admin.loop
    capture = await asyncio.to_thread(loop.store.captures.get, rollout.key, request, loop.clock())
    if capture is None:
        raise HTTPException(404, f"Request {request} was not captured, or is no longer kept.")
    plan = (await _run_record(admin, rollout, None)).run.plan
    try:
        return _json(case_from_capture(capture, plan))
    except Unreadable as error:
        raise UserError(f"Request {request} makes no case: {error}.") from None


@router.get(f"{ROLLOUT}/preflight")
async def get_preflight(rollout: Readable, admin: Admin, run: RunNumber = None) -> Response:
    """Each preflight case's result, with its evidence."""
    return _json(msgspec.to_builtins(await preflight_results(admin, rollout, run)))


def review_item_json(item: ReviewItem) -> dict[str, Any]:
    """Never the arm. The judge's grade shows only after a person's, which it must not sway."""
    record = item.record
    grade = record.verdict
    response = record.sample.replies[0]
    shown = {
        "id": item.id,
        "metric": item.metric,
        "question": record.question,
        "unsure": grade.passed is None,
        "request": without_model_name(record.sample.body),
        "answer": response.text,
        "toolCalls": response.tool_calls,
    }
    if item.label is None:
        return shown
    judged = {"passed": grade.passed} | msgspec.structs.asdict(grade)
    return shown | {"label": item.label, "labelledBy": item.labelled_by, "verdict": judged}


def _capture_json(capture: RedactedExchange) -> dict[str, Any]:
    """The unit is its keyed hash, as text because JSON readers round numbers of that size."""
    return {
        "id": capture.request,
        "time": datetime.fromtimestamp(capture.time, UTC).isoformat(timespec="milliseconds"),
        "cohort": capture.cohort,
        "unit": f"{capture.unit % 2**64:016x}",
        "interest": capture.interest,
        "path": capture.path,
        "request": embedded(capture.body),
        "replies": [
            {
                "arm": "stable" if response.arm == CONTROL else "candidate",
                "backend": response.backend,
                "status": response.status,
                "milliseconds": round(response.milliseconds, 1),
                "text": response.text,
                "toolCalls": response.tool_calls,
                "faults": response.faults,
            }
            for response in capture.replies
        ],
    }


async def _run_record(
    admin: AdminContext, rollout: AuthorizedRollout, number: int | None
) -> RunRecord:
    number = number or rollout.status.run
    record = await asyncio.to_thread(admin.loop.store.runs.get, rollout.key, number)
    if record is None:
        raise HTTPException(404, f"{rollout.key} has had no run{f' {number}' if number else ''}.")
    return record


async def preflight_results(
    admin: AdminContext, rollout: AuthorizedRollout, number: int | None = None
) -> list[CaseResult]:
    """Of all the run's preflight stages."""
    run = (await _run_record(admin, rollout, number)).run
    read = admin.loop.store.preflight.board
    stages = [index for index, stage in enumerate(run.plan.stages) if stage.preflight]
    stored = [await asyncio.to_thread(read, rollout.key, run, index) for index in stages]
    return [result for attempts in stored for result in attempts.results()]


def _json(value: object) -> Response:
    return Response(dump_json(value), media_type="application/json")
