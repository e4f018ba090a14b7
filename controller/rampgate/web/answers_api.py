"""What models said: verdicts to label, captured exchanges, and preflight results."""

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
    needs,
    read_body,
    token_of,
)

router = APIRouter()
Readable = Annotated[AuthorizedRollout, Depends(needs(Right.READ_TEXT))]
RunNumber = Annotated[int | None, Query(ge=1, lt=2**31, description="Default: the latest run.")]
_PAGE = 200


class _GradeRequest(msgspec.Struct, forbid_unknown_fields=True):
    label: bool
    by: Annotated[str, msgspec.Meta(max_length=256, pattern=r"^[^\x00]*$")] | None = None


def shown_item(item: ReviewItem) -> dict[str, Any]:
    """Never the arm. The verdict shows only once there is a label, which it must not sway."""
    record, verdict = item.record, item.record.verdict
    reply = record.sample.replies[0]
    shown = {
        "id": item.id,
        "metric": item.metric,
        "question": record.question,
        "unsure": verdict.passed is None,
        "request": without_model_name(record.sample.body),
        "answer": reply.text,
        "toolCalls": reply.tool_calls,
    }
    if item.label is None:
        return shown
    judged = {"passed": verdict.passed} | msgspec.structs.asdict(verdict)
    return shown | {"label": item.label, "labelledBy": item.labelled_by, "verdict": judged}


def shown_sample(sample: RedactedExchange) -> dict[str, Any]:
    """The unit is its keyed hash, as text because JSON readers round numbers of that size."""
    return {
        "id": sample.request,
        "time": datetime.fromtimestamp(sample.time, UTC).isoformat(timespec="milliseconds"),
        "cohort": sample.cohort,
        "unit": f"{sample.unit % 2**64:016x}",
        "interest": sample.interest,
        "path": sample.path,
        "request": embedded(sample.body),
        "replies": [
            {
                "arm": "stable" if reply.arm == CONTROL else "candidate",
                "backend": reply.backend,
                "status": reply.status,
                "milliseconds": round(reply.milliseconds, 1),
                "text": reply.text,
                "toolCalls": reply.tool_calls,
                "faults": reply.faults,
            }
            for reply in sample.replies
        ],
    }


async def record_of(
    services: AdminContext, rollout: AuthorizedRollout, number: int | None
) -> RunRecord:
    number = number or rollout.status.run
    record = await asyncio.to_thread(services.loop.store.runs.get, rollout.key, number)
    if record is None:
        raise HTTPException(404, f"{rollout.key} has had no run{f' {number}' if number else ''}.")
    return record


async def preflight_results(
    services: AdminContext, rollout: AuthorizedRollout, number: int | None = None
) -> list[CaseResult]:
    """Of all the run's preflight stages."""
    run = (await record_of(services, rollout, number)).run
    read = services.loop.store.preflight.board
    stages = [index for index, stage in enumerate(run.plan.stages) if stage.preflight]
    boards = [await asyncio.to_thread(read, rollout.key, run, index) for index in stages]
    return [result for board in boards for result in board.results()]


@router.get(f"{ROLLOUT}/review")
async def get_review(
    rollout: Readable,
    services: Admin,
    kind: ReviewFilter = "all",
    limit: Annotated[int, Query(ge=1, le=10_000)] = 20,
) -> Response:
    """Answers to label: those on which a judge was unsure, and a random draw of the others."""
    loop = services.loop
    items = await asyncio.to_thread(
        loop.store.judging.review, rollout.key, loop.clock(), kind, limit
    )
    return _json([shown_item(item) for item in items])


@router.post(f"{ROLLOUT}/review/{{id}}", dependencies=[Depends(needs(Right.READ_TEXT))])
async def post_label(
    rollout: Annotated[AuthorizedRollout, Depends(needs(Right.REVIEW))],
    services: Admin,
    request: Request,
    id: Annotated[str, Path(pattern="^[0-9a-f]{16}$")],
) -> Response:
    """Give a person's answer to the question, as `{"label": true}` or `{"label": false}`."""
    try:
        given = msgspec.json.decode(await read_body(request, 4096), type=_GradeRequest)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise UserError(f'Send {{"label": true}} or {{"label": false}}: {error}') from None
    loop, by = services.loop, await services.authorizer.identify(token_of(request)) or given.by
    item = await asyncio.to_thread(
        loop.store.judging.label, rollout.key, rollout.state.run, id, given.label, by, loop.clock()
    )
    if item is None:
        raise HTTPException(404, f"Verdict {id} is no longer kept.")
    loop.request_look(rollout.key)
    return _json(shown_item(item))


@router.get(f"{ROLLOUT}/captures")
async def get_captures(rollout: Readable, services: Admin, run: RunNumber = None) -> Response:
    """A run's captured exchanges as JSON Lines, disagreements and failures first."""
    loop, record = services.loop, await record_of(services, rollout, run)

    async def lines() -> AsyncIterator[bytes]:
        sent: set[str] = set()  # New captures shift the pages while they are read.
        for offset in range(0, record.run.plan.capture.samples, _PAGE):
            page = await asyncio.to_thread(
                loop.store.captures.list, rollout.key, record.id, loop.clock(), offset, _PAGE
            )
            fresh = [sample for sample in page.samples if sample.request not in sent]
            sent.update(sample.request for sample in fresh)
            yield "".join(dump_json(shown_sample(sample)) + "\n" for sample in fresh).encode()

    return StreamingResponse(lines(), media_type="application/jsonl")


@router.get(f"{ROLLOUT}/captures/{{request}}/case")
async def get_case(rollout: Readable, services: Admin, request: str) -> Response:
    """A preflight case that repeats a captured request."""
    loop = services.loop
    sample = await asyncio.to_thread(loop.store.captures.get, rollout.key, request, loop.clock())
    if sample is None:
        raise HTTPException(404, f"Request {request} was not captured, or is no longer kept.")
    plan = (await record_of(services, rollout, None)).run.plan
    try:
        return _json(case_from_capture(sample, plan))
    except Unreadable as error:
        raise UserError(f"Request {request} makes no case: {error}.") from None


@router.get(f"{ROLLOUT}/preflight")
async def get_preflight(rollout: Readable, services: Admin, run: RunNumber = None) -> Response:
    """Each preflight case's result, with its evidence."""
    return _json(msgspec.to_builtins(await preflight_results(services, rollout, run)))


def _json(value: object) -> Response:
    return Response(dump_json(value), media_type="application/json")
