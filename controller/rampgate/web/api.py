"""The admin API: status, history, commands, outcomes and evidence."""

import asyncio
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Depends, HTTPException, Query, Request, Response

from rampgate.control.access import Right
from rampgate.control.intake import receive_batch, receive_outcomes
from rampgate.errors import UserError
from rampgate.evidence.batch import CORRECTION_HEADER, MAX_BATCH_BYTES, Batch
from rampgate.spec.load import parse
from rampgate.spec.state import HistoryEntry
from rampgate.spec.status import Commands, Status
from rampgate.web import outcomes
from rampgate.web.dependencies import (
    ROLLOUT,
    Admin,
    AdminContext,
    AuthorizedRollout,
    Viewed,
    VisibleRollouts,
    needs,
    read_body,
    token_of,
)

MAX_COMMAND_BYTES = 65_536
GENERATION_HEADER = "x-rampgate-generation"

router = APIRouter()
_batch_decoder = msgspec.msgpack.Decoder(Batch)


def _documented_body(example: object, description: str) -> dict[str, Any]:
    """Documents a body that the route reads itself, within a limit."""
    content = {"application/json": {"schema": {}, "example": example}}
    return {"requestBody": {"required": True, "description": description, "content": content}}


@router.get("/v1/rollouts")
async def list_rollouts(rollouts: VisibleRollouts) -> Response:
    """The rollouts that the caller may view, each with its status."""
    return _json([r.key._asdict() | {"status": r.status.public()} for r in rollouts])


@router.get(ROLLOUT, response_model=Status)
async def get_status(rollout: Viewed, admin: Admin) -> Response:
    """The status. It is current if its observedGeneration equals x-rampgate-generation."""
    snapshot = await admin.loop.source.read(rollout.key)
    if snapshot is None:
        raise HTTPException(404, f"{rollout.key} has been deleted.")
    return _json(snapshot.status.public(), {GENERATION_HEADER: str(snapshot.generation)})


@router.get(f"{ROLLOUT}/history", response_model=list[HistoryEntry])
async def get_history(
    rollout: Viewed,
    admin: Admin,
    run: Annotated[int | None, Query(ge=0, lt=2**31)] = None,
    limit: Annotated[int, Query(ge=1, le=10_000)] = 1000,
) -> Response:
    """The latest decisions and commands, oldest first."""
    return _json([entry.dump() for entry in await history_of(admin, rollout, run, limit)])


async def history_of(
    admin: AdminContext, rollout: AuthorizedRollout, run: int | None = None, limit: int = 1000
) -> list[HistoryEntry]:
    """With the lines that status has and the database has not had yet."""
    stored = await asyncio.to_thread(admin.loop.store.history.read, rollout.key, run, limit)
    journal = rollout.status.state.journal if rollout.status.state else ()
    latest = stored[-1].id if stored else ""
    return [*stored, *(e for e in journal if e.id > latest and run in (None, e.run))][-limit:]


@router.post(
    f"{ROLLOUT}/commands",
    status_code=202,
    openapi_extra=_documented_body(
        {"rollback": {"reason": "INC-42"}}, "As `status.commands` has them."
    ),
)
async def post_commands(
    rollout: Annotated[AuthorizedRollout, Depends(needs(Right.COMMAND))],
    admin: Admin,
    request: Request,
) -> dict[str, list[str]]:
    """Leave commands in status. The history shows what came of them."""
    try:
        given = msgspec.json.decode(
            await read_body(request, MAX_COMMAND_BYTES), type=dict[str, Any]
        )
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise UserError(f"The body is no JSON object: {error}") from None
    commands = parse(Commands, given).dump()
    if not given or given.keys() - commands.keys():
        raise UserError(
            f'Give one of {", ".join(Commands.model_fields)}, such as {{"pause": {{}}}}.'
        )
    if caller := await admin.authorizer.identify(token_of(request)):
        commands = {name: fields | {"by": caller[:256]} for name, fields in commands.items()}
    await admin.loop.source.command(rollout.key, Commands.model_validate(commands))
    return {"accepted": list(commands)}


@router.post(
    f"{ROLLOUT}/outcomes",
    openapi_extra=_documented_body(
        {"unit": "user-42", "event": "resolved", "value": 1, "id": "ticket-981"},
        "One object, an array or JSON Lines of {unit, event, value?, time?, id?, request?, item?}.",
    ),
)
async def post_outcomes(
    rollout: Annotated[AuthorizedRollout, Depends(needs(Right.REPORT))],
    admin: Admin,
    request: Request,
) -> dict[str, int]:
    """Store outcomes and labels: all of them, or on an error none. A repeated id counts once."""
    body = await read_body(request, outcomes.MAX_BYTES)
    parsed = await asyncio.to_thread(outcomes.parse_outcomes, body, await admin.loop.now())
    try:
        added = await receive_outcomes(admin.loop, rollout.key, rollout.state, parsed)
    except ValueError as error:
        raise UserError(str(error)) from None
    return {"stored": added.stored, "duplicate": added.duplicate}


@router.post(f"{ROLLOUT}/evidence", include_in_schema=False)
async def post_evidence(
    rollout: Annotated[AuthorizedRollout, Depends(needs(Right.SHIP))],
    admin: Admin,
    request: Request,
) -> Response:
    try:
        batch = _batch_decoder.decode(await read_body(request, MAX_BATCH_BYTES))
        correction = float(request.headers.get(CORRECTION_HEADER, 0))
        receipt = await receive_batch(admin.loop, rollout.key, rollout.state, batch, correction)
    except (ValueError, RecursionError) as error:
        raise UserError(f"The batch is malformed: {error}") from None
    return Response(msgspec.msgpack.encode(receipt), media_type="application/msgpack")


def _json(value: object, headers: dict[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(value), headers=headers, media_type="application/json")
