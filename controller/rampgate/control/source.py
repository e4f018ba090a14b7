"""What the loop needs from wherever rollouts are declared: a file or a cluster."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import Protocol

from rampgate.lifecycle.snapshot import Snapshot
from rampgate.spec.backend import Workload
from rampgate.spec.resources import Key
from rampgate.spec.state import HistoryEntry
from rampgate.spec.status import Commands, Status


class Conflict(Exception):
    """The rollout changed after it was read, or this replica no longer leads. Decide again."""


class RolloutSource(Protocol):
    @property
    def leading(self) -> bool:
        """Whether this replica decides. Every replica takes evidence."""

    def watching(
        self, changed: Callable[[Key], None], deleted: Callable[[Key], None]
    ) -> AbstractAsyncContextManager[None]:
        """Follow the resources while the context is open. It is entered once they are listed.
        `changed` is not called for this replica's own status writes."""

    def keys(self) -> list[Key]: ...

    def status(self, key: Key) -> Status | None:
        """The last status seen, with no I/O. None for a rollout that does not exist."""

    async def read(self, key: Key) -> Snapshot | None: ...

    async def write(self, snapshot: Snapshot, status: Status) -> None:
        """Replace the status, or raise Conflict if the snapshot is out of date."""

    async def command(self, key: Key, commands: Commands) -> None:
        """Add to the commands that wait in status."""

    async def announce(self, key: Key, entry: HistoryEntry) -> None:
        """Publish a line of the history where the source has a place for it: an Event."""

    async def scale(self, key: Key, workload: Workload, replicas: int) -> None: ...

    async def arrange(self, snapshot: Snapshot, status: Status) -> None:
        """Bring whatever carries the traffic in line with the status. Called after every look,
        so it costs nothing when there is nothing to do."""
