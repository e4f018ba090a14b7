"""Runs inside a router: it watches the router's own ModelRollout, and needs no controller to."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable

from rampgate.kube.async_client import AsyncKubeClient
from rampgate.kube.calls import ROLLOUTS, Object
from rampgate.kube.informer import Informer
from rampgate.routing import routing_of
from rampgate.spec.resources import Key
from rampgate.spec.router_status import read_router_status
from rampgate.spec.state import State
from rampgate.spec.status import Status

log = logging.getLogger(__name__)

_FIRST_LIST = 3
"""Seconds to wait for the API server before serving by the cache, which may predate a rollback."""
_REPORT_SECONDS = 1.0


class RolloutWatch:
    def __init__(
        self, api: AsyncKubeClient, key: Key, publish: Callable[[Status], None], last: Status
    ) -> None:
        """`last` is what to go by until the API server says more."""
        self._key = key
        self._publish = publish
        self._last = last
        self._informer = Informer(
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
        self._informer.start()
        try:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._informer.tried.wait(), _FIRST_LIST)
            if not self._informer.listed:
                self._publish(self._last)
            elif not self._informer.items:
                self._changed(self._key, None, None)
            yield
        finally:
            await self._informer.stop()

    async def keep_reporting(self, report: Callable[[bool], None]) -> None:
        """Whether it is cut off. A watch that breaks and is back at the next try is not."""
        was_broken = False
        while True:
            is_broken = self._informer.problem is not None or not self._informer.listed
            report(was_broken and is_broken)
            was_broken = is_broken
            await asyncio.sleep(_REPORT_SECONDS)

    def _changed(self, key: Key, _: Object | None, item: Object | None) -> None:
        if item is None:
            log.warning("There is no rollout %s. Whatever served last goes on serving.", key)
        else:
            status = read_router_status(item.get("status"))
            # With its state lost, unreadable or set back, a status can still carry a rollback.
            is_usable = status.state and not _undoes_a_rollback(status, self._last)
            self._last = status if is_usable else self._with_rollback_of(status)
        # Nobody judges a deleted rollout's candidate any more.
        if item is None or "deletionTimestamp" in item["metadata"]:
            self._last = status_after_deletion(self._last)
        self._publish(self._last)

    def _with_rollback_of(self, status: Status) -> Status:
        last = self._last
        if status.phase == "RolledBack" and last.state and (run := last.state.measured_run):
            state = last.state.replace(serving=run.control, run=None, bake=None)
            last = Status(phase=status.phase, state=state)
        return (
            last.replace(commands=status.commands, run=status.run)
            if status.pending.rollback
            else last
        )


def _undoes_a_rollback(status: Status, last: Status) -> bool:
    """Whether it is an older copy, as from a restore, with a version that was rolled back since.
    A run that began after all that `last` knows of is a retry, however it is numbered."""
    state, known = status.state, last.state
    if not (state and known and known.journal and last.is_later_than(status)):
        return False
    if state.run and state.run.started_at > known.journal[-1].time:
        return False
    in_use = (state.serving, *(state.run.arms if state.run else ()))
    return any(version.identity in known.rejected for version in in_use)


def status_after_deletion(status: Status) -> Status:
    """The least by which a router keeps the serving version serving. It holds no key or salt."""
    if not (routing := routing_of(status)):
        return Status()
    old = routing.state
    state = State(key="0" * len(old.key), declared=old.declared, serving=routing.stable)
    kept = state.replace(passthrough=old.passthrough, protocol=old.protocol, match=old.match)
    return Status(phase="Idle", serving=routing.stable.name, state=kept)
