"""Writes revisions' objects in the background, so that no look waits for an admission webhook."""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from rampgate.errors import UserError
from rampgate.kube.async_client import AsyncKubeClient
from rampgate.kube.calls import ApiCall, ApiRefused, key_of, label
from rampgate.kube.informer import Informer, cancel
from rampgate.messages import revisions as messages
from rampgate.spec.base import REVISION_LABEL
from rampgate.spec.resources import Key

log = logging.getLogger(__name__)

_RETRY_SECONDS = 5
_ECHO_SECONDS = 0.1
"""For the watches to show a deletion, so that it is not sent twice."""


@dataclass(frozen=True, slots=True)
class Write:
    revision: str
    informer: Informer
    """That of the object's kind, which learns of the write at once."""
    call: ApiCall


@dataclass(slots=True)
class _Turn:
    task: asyncio.Task[None] | None = None
    not_before: dict[str, float] = field(default_factory=dict)
    refusals: dict[str, str] = field(default_factory=dict)
    """Both by the revision's name."""


class RevisionWriter:
    """One revision's trouble keeps no other from being seen to."""

    def __init__(
        self, api: AsyncKubeClient, leading: Callable[[], bool], wake: Callable[[Key], None]
    ) -> None:
        self._api = api
        self._leading = leading
        self._wake = wake
        self._turns: dict[Key, _Turn] = {}

    def send(self, key: Key, writes: list[Write]) -> None:
        """What cannot be sent now is dropped. The rollout is woken when it can be asked again."""
        turn, now = self._turns.setdefault(key, _Turn()), time.monotonic()
        turn.not_before = {name: due for name, due in turn.not_before.items() if due > now}
        due = [write for write in writes if write.revision not in turn.not_before]
        if due and turn.task is None and self._leading():
            turn.task = asyncio.create_task(self._attempt(key, due, turn))

    def refusal(self, key: Key, revision: str) -> str | None:
        """Why the API server would not take the revision's last write."""
        return self._turns.get(key, _Turn()).refusals.get(revision)

    def forget(self, key: Key) -> None:
        if task := self._turns.pop(key, _Turn()).task:
            task.cancel()

    async def close(self) -> None:
        await cancel(*(turn.task for turn in self._turns.values()))

    async def _attempt(self, key: Key, writes: list[Write], turn: _Turn) -> None:
        failures: dict[str, UserError] = {}
        try:
            for write in writes:
                if write.revision in failures or not self._leading():
                    continue
                try:
                    await self._write(write)
                except UserError as error:
                    log.warning("%s: %s", write.revision, error, extra={"rollout": str(key)})
                    failures[write.revision] = error
        finally:
            turn.task = None
        for revision in {write.revision for write in writes}:
            turn.refusals.pop(revision, None)
            if isinstance(failure := failures.get(revision), ApiRefused):
                turn.refusals[revision] = str(failure)
            pause = _RETRY_SECONDS if failure else _ECHO_SECONDS
            turn.not_before[revision] = time.monotonic() + pause
            asyncio.get_running_loop().call_later(pause + 0.01, self._wake, key)
        self._wake(key)

    async def _write(self, write: Write) -> None:
        call, kind = write.call, write.informer.kind
        if call.method == "DELETE":
            await self._api.send(call)
            return
        try:
            await write.informer.write(call)
        except ApiRefused as error:
            if not (error.code == 409 and call.method == "POST" and call.body):
                raise
            found = await self._api.send(kind.get(key_of(call.body)))
            if found and label(found, REVISION_LABEL) != write.revision:
                raise ApiRefused(409, messages.name_taken(kind.name, key_of(found).name)) from None
