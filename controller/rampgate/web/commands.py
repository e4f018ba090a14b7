"""The admin API's answer to commands: what came of each."""

import asyncio

from fastapi import HTTPException
from fastapi.responses import JSONResponse

from rampgate.control.reconcile import RolloutSource
from rampgate.lifecycle.command_queue import new_id, result_of
from rampgate.spec.resources import Key
from rampgate.spec.status import CommandResult, Commands

WAIT_SECONDS = 2.0
POLL_SECONDS = 0.02


async def answer_commands(source: RolloutSource, key: Key, given: Commands) -> JSONResponse:
    """A caller that gives no id gets 202 whatever the results, as it did from release 0.1.0."""
    ids = {name: command.id or new_id() for name, command in given.named()}
    if len(set(ids.values())) < len(ids):
        raise HTTPException(400, "Give each command an id of its own.")
    named = {name: command.replace(id=ids[name]) for name, command in given.named()}
    await source.command(key, Commands.model_validate(named))
    results = await _results(source, key, list(ids.values()))
    body = {"accepted": list(ids), "results": [result.dump() for result in results]}
    own = {command.id for _, command in given.named()}
    if refused := [
        each.message for each in results if each.outcome == "refused" and each.id in own
    ]:
        return JSONResponse(body | {"detail": " ".join(refused)}, 409)
    return JSONResponse(body, 202)


async def _results(source: RolloutSource, key: Key, ids: list[str]) -> list[CommandResult]:
    """Once the controller has dealt with them all, or else when the time is up."""
    deadline = asyncio.get_running_loop().time() + WAIT_SECONDS
    while status := source.status(key):
        done = {result.id for result in status.results or ()}.issuperset(ids)
        if done or asyncio.get_running_loop().time() >= deadline:
            return [result for each in ids if (result := result_of(status, each))]
        await asyncio.sleep(POLL_SECONDS)
    raise HTTPException(404, f"{key} has been deleted.")
