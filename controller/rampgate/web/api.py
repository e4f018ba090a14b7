"""The admin API: status, history, commands, outcomes and evidence, and then what models said:
responses to grade, captured exchanges and preflight results."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Depends, HTTPException, Path, Query, Request, Response
from fastapi.responses import StreamingResponse
from starlette.requests import ClientDisconnect

from rampgate.control.access import Right
from rampgate.control.intake import LARGE_POST_BYTES, OutcomeQueue, receive_batch
from rampgate.errors import UserError
from rampgate.evidence.batch import CORRECTION_HEADER, MAX_BATCH_BYTES, Batch, RedactedExchange
from rampgate.judge.client import without_model_name
from rampgate.preflight.cases import case_from_capture
from rampgate.preflight.extension import run_results
from rampgate.preflight.results import CaseResult
from rampgate.responses.json_documents import Unreadable, dump_json, embedded
from rampgate.spec.load import parse
from rampgate.spec.state import CONTROL, HistoryEntry
from rampgate.spec.status import Commands, CommandSet, Status
from rampgate.store.judge import ReviewFilter, ReviewItem
from rampgate.web import outcomes
from rampgate.web.backpressure import BodyBudget, in_turn
from rampgate.web.commands import answer_commands
from rampgate.web.dependencies import (
    ROLLOUT,
    Admin,
    AuthorizedRollout,
    Readable,
    RunNumber,
    Viewed,
    VisibleRollouts,
    needs,
    read_body,
    token_of,
)

MAX_COMMAND_BYTES = 65_536
GENERATION_HEADER = "x-rampgate-generation"
PAGE_SIZE = 200
"""The captures that are read from the database at once."""

router = APIRouter()
_batch_decoder = msgspec.msgpack.Decoder(Batch)


def _body_docs(example: object, description: str) -> dict[str, Any]:
    """Documents a body that the route reads itself, within a limit."""
    content = {"application/json": {"schema": {}, "example": example}}
    return {"requestBody": {"required": True, "description": description, "content": content}}


@router.get("/v1/rollouts")
async def list_rollouts(rollouts: VisibleRollouts) -> Response:
    """The rollouts that the caller may view, each with its status."""
    return _json([key._asdict() | {"status": status.public()} for key, status in rollouts.items()])


@router.get(ROLLOUT, response_model=Status)
async def get_status(rollout: Viewed) -> Response:
    """The status. It is current if its observedGeneration equals x-rampgate-generation."""
    snapshot = await rollout.loop.source.read(rollout.key)
    if snapshot is None:
        raise HTTPException(404, f"{rollout.key} has been deleted.")
    generation = snapshot.generation + 1 if snapshot.settling else snapshot.generation
    return _json(snapshot.status.public(), {GENERATION_HEADER: str(generation)})


@router.get(
    f"{ROLLOUT}/history", response_model=list[HistoryEntry], dependencies=[Depends(in_turn)]
)
async def get_history(
    rollout: Viewed,
    run: Annotated[int | None, Query(ge=0, lt=2**31)] = None,
    limit: Annotated[int, Query(ge=1, le=10_000)] = 1000,
) -> Response:
    """The latest decisions and commands, oldest first."""
    return _json([entry.dump() for entry in await rollout.history(run, limit)])


@router.post(
    f"{ROLLOUT}/commands",
    status_code=202,
    openapi_extra=_body_docs({"rollback": {"reason": "INC-42"}}, "As `status.commands` has them."),
)
async def post_commands(
    rollout: Annotated[AuthorizedRollout, Depends(needs(Right.COMMAND))],
    admin: Admin,
    request: Request,
) -> Response:
    """Leave commands in status, and say what came of each."""
    body = await read_body(request, MAX_COMMAND_BYTES)
    try:
        given = msgspec.json.decode(body, type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise UserError(f"The body is no JSON object: {error}") from None
    commands = parse(CommandSet, given).dump()
    if not given or given.keys() - commands.keys():
        names = ", ".join(CommandSet.model_fields)
        raise UserError(f'Give one of {names}, such as {{"pause": {{}}}}.')
    if caller := await admin.authorizer.identify(token_of(request)):
        commands = {name: fields | {"by": caller[:256]} for name, fields in commands.items()}
    source = rollout.loop.source
    return await answer_commands(source, rollout.key, Commands.model_validate(commands))


@router.post(
    f"{ROLLOUT}/outcomes",
    openapi_extra=_body_docs(
        {"unit": "user-42", "event": "resolved", "value": 1, "id": "ticket-981"},
        "One object, an array or JSON Lines of {unit, event, value?, time?, id?, request?, item?}.",
    ),
)
async def post_outcomes(
    rollout: Annotated[AuthorizedRollout, Depends(needs(Right.REPORT))], request: Request
) -> dict[str, int | dict[str, int]]:
    """Store outcomes and labels: all of them, or on an error none. A repeated id counts once."""
    if request.headers.get("content-encoding", "identity").lower() != "identity":
        raise HTTPException(415, "Outcomes cannot be compressed; send them as they are.")
    loop, key = rollout.loop, rollout.key
    bodies: BodyBudget = request.app.state.outcome_bodies
    queue: OutcomeQueue = request.app.state.outcome_queue
    async with bodies.body(request, outcomes.MAX_BYTES) as body:
        now = await loop.now()
        read = partial(outcomes.parse_outcomes, body, now, loop.store.database.priority.in_steps)
        async with queue.turn(key, len(body)):
            # A backfill that gave up waiting sends this again, perhaps with no ids.
            if len(body) > LARGE_POST_BYTES and await request.is_disconnected():
                raise ClientDisconnect
            state = replace(rollout, status=loop.source.status(key) or rollout.status).state
            try:
                added = await queue.add(key, state, read, now)
            except ValueError as error:
                raise UserError(str(error)) from None
    unknown = {"unknownEvents": dict(added.unknown_events)} if added.unknown_events else {}
    return {"stored": added.stored, "duplicate": added.duplicate, **unknown}


@router.post(f"{ROLLOUT}/evidence", include_in_schema=False)
async def post_evidence(
    rollout: Annotated[AuthorizedRollout, Depends(needs(Right.SHIP))], request: Request
) -> Response:
    try:
        batch = _batch_decoder.decode(await read_body(request, MAX_BATCH_BYTES))
        correction = float(request.headers.get(CORRECTION_HEADER, 0))
        receipt = await receive_batch(rollout.loop, rollout.key, rollout.state, batch, correction)
    except (ValueError, RecursionError) as error:
        raise UserError(f"The batch is malformed: {error}") from None
    return Response(msgspec.msgpack.encode(receipt), media_type="application/msgpack")


def _json(value: object, headers: dict[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(value), headers=headers, media_type="application/json")


class _GradeRequest(msgspec.Struct, forbid_unknown_fields=True):
    label: bool
    by: Annotated[str, msgspec.Meta(max_length=256, pattern=r"^[^\x00]*$")] | None = None


@router.get(f"{ROLLOUT}/review")
async def get_review(
    rollout: Readable,
    kind: ReviewFilter = "all",
    limit: Annotated[int, Query(ge=1, le=10_000)] = 20,
) -> Response:
    """Answers to label: those on which a judge was unsure, and a random draw of the others."""
    loop = rollout.loop
    items = await asyncio.to_thread(
        loop.store.judging.review, rollout.key, loop.clock(), kind, limit
    )
    return _text_json([review_item_json(item) for item in items])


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
    loop = rollout.loop
    by = await admin.authorizer.identify(token_of(request)) or given.by
    item = await asyncio.to_thread(
        loop.store.judging.label, rollout.key, rollout.state.run, id, given.label, by, loop.clock()
    )
    if item is None:
        raise HTTPException(404, f"Verdict {id} is no longer kept.")
    loop.request_look(rollout.key)
    return _text_json(review_item_json(item))


@router.get(f"{ROLLOUT}/captures")
async def get_captures(rollout: Readable, run: RunNumber = None) -> Response:
    """A run's captured exchanges as JSON Lines, disagreements and failures first."""
    loop = rollout.loop
    record = await rollout.run_record(run)

    async def lines() -> AsyncIterator[bytes]:
        sent: set[str] = set()  # New captures shift the pages while they are read.
        for offset in range(0, record.run.plan.capture.samples, PAGE_SIZE):
            page = await asyncio.to_thread(
                loop.store.captures.list, rollout.key, record.id, loop.clock(), offset, PAGE_SIZE
            )
            fresh = [capture for capture in page.samples if capture.request not in sent]
            sent.update(capture.request for capture in fresh)
            yield "".join(dump_json(_capture_json(capture)) + "\n" for capture in fresh).encode()

    return StreamingResponse(lines(), media_type="application/jsonl")


@router.get(f"{ROLLOUT}/captures/{{request}}/case")
async def get_case(rollout: Readable, request: str) -> Response:
    """A preflight case that repeats a captured request."""
    loop = rollout.loop
    capture = await asyncio.to_thread(loop.store.captures.get, rollout.key, request, loop.clock())
    if capture is None:
        raise HTTPException(404, f"Request {request} was not captured, or is no longer kept.")
    plan = (await rollout.run_record()).run.plan
    try:
        return _text_json(case_from_capture(capture, plan))
    except Unreadable as error:
        raise UserError(f"Request {request} makes no case: {error}.") from None


@router.get(f"{ROLLOUT}/preflight")
async def get_preflight(rollout: Readable, run: RunNumber = None) -> Response:
    """Each preflight case's result, with its evidence."""
    return _text_json(msgspec.to_builtins(await preflight_results(rollout, run)))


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


async def preflight_results(
    rollout: AuthorizedRollout, number: int | None = None
) -> list[CaseResult]:
    """Of all the run's preflight stages."""
    run = (await rollout.run_record(number)).run
    return await asyncio.to_thread(run_results, rollout.loop.store, rollout.key, run)


def _text_json(value: object) -> Response:
    """For what models and users wrote, which may hold NaN or half a surrogate pair."""
    return Response(dump_json(value), media_type="application/json")
