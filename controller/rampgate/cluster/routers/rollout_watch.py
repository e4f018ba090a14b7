"""A router's side of a cluster: it watches its own ModelRollout, and needs no controller to."""

import asyncio
import contextlib
import logging
import os
import tempfile
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import IO

from rampgate.errors import UserError
from rampgate.kube.async_client import AsyncKubeClient
from rampgate.kube.calls import ROLLOUTS, Object
from rampgate.kube.certificate_tokens import TokenSource
from rampgate.kube.client import Credentials, KubeClient
from rampgate.kube.informer import Informer
from rampgate.routing import routing_of
from rampgate.spec.resources import Key
from rampgate.spec.router_status import read_router_status
from rampgate.spec.state import State
from rampgate.spec.status import Status

log = logging.getLogger(__name__)

_FIRST_LIST = 3
"""Seconds to wait for the API server before serving by the cache, which may predate a rollback."""
_TOKEN_SECONDS = 10


def status_after_deletion(status: Status) -> Status:
    """The least by which a router keeps the serving version serving. It holds no key or salt."""
    if not (routing := routing_of(status)):
        return Status()
    old = routing.state
    state = State(key="0" * len(old.key), declared=old.declared, serving=routing.stable)
    kept = state.replace(passthrough=old.passthrough, protocol=old.protocol, match=old.match)
    return Status(phase="Idle", serving=routing.stable.name, state=kept)


class RolloutWatch:
    def __init__(
        self, api: AsyncKubeClient, key: Key, publish: Callable[[Status], None], last: Status
    ) -> None:
        """`last` is what to go by until the API server says more."""
        self._key, self._publish, self._last = key, publish, last
        self._cache = Informer(
            api,
            ROLLOUTS,
            self._changed,
            key.namespace,
            fields=f"metadata.name={key.name}",
            watch_seconds=5,
            longest_pause=0.5,
        )

    @contextlib.asynccontextmanager
    async def following(self) -> AsyncIterator[None]:
        task = asyncio.create_task(self._cache.follow())
        try:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._cache.tried.wait(), _FIRST_LIST)
            if not self._cache.listed:
                self._publish(self._last)
            elif not self._cache.items:
                self._changed(self._key, None, None)
            yield
        finally:
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)

    def _changed(self, key: Key, _: Object | None, item: Object | None) -> None:
        if item is None:
            log.warning("There is no rollout %s. Whatever served last goes on serving.", key)
        else:
            status = read_router_status(item.get("status"))
            # With its state lost or unreadable, a status can still carry a rollback.
            self._last = status if status.state else self._with_rollback_of(status)
        # Nobody judges a deleted rollout's candidate any more.
        if item is None or "deletionTimestamp" in item["metadata"]:
            self._last = status_after_deletion(self._last)
        self._publish(self._last)

    def _with_rollback_of(self, status: Status) -> Status:
        last, state = self._last, self._last.state
        if status.phase == "RolledBack" and state and state.run:
            last = Status(
                phase=status.phase, state=state.replace(serving=state.run.control, run=None)
            )
        return last.replace(commands=status.commands) if status.pending.rollback else last


@contextlib.asynccontextmanager
async def own_token(credentials: Credentials) -> AsyncIterator[Path]:
    """A file from which workers read the caller's token, which is renewed as it falls due."""
    caller = TokenSource(KubeClient(credentials))

    async def renew(file: IO[bytes]) -> None:
        while True:
            try:
                token = (await asyncio.to_thread(caller.token)).encode()
                file.truncate(os.pwrite(file.fileno(), token, 0))
            except UserError as error:
                log.warning("No token to ship evidence with: %s", error)
            await asyncio.sleep(_TOKEN_SECONDS)

    # Where /proc can reach a file with no name, not even kill -9 leaves the token behind.
    nameless = Path("/proc/self/fd").is_dir()
    with (tempfile.TemporaryFile if nameless else tempfile.NamedTemporaryFile)() as file:
        task = asyncio.create_task(renew(file))
        try:
            yield Path(f"/proc/{os.getpid()}/fd/{file.fileno()}" if nameless else file.name)
        finally:
            task.cancel()
            await asyncio.to_thread(caller.close)
