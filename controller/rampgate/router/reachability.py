"""Whether the previous version can be connected to, which no request shows while another serves.

The controller sees that for itself only where the backend is a Service.
"""

import asyncio
from collections.abc import Callable

from rampgate.router import limits
from rampgate.router.backends import BackendTarget
from rampgate.router.calls import ConnectionPool

_BETWEEN_TRIES = 0.5
_TRIES = 2


class PreviousVersionProbe:
    def __init__(
        self,
        pool: ConnectionPool,
        previous: Callable[[], BackendTarget | None],
        changed: Callable[[], None],
    ) -> None:
        self._pool = pool
        self._previous = previous
        self._changed = changed
        self.unreachable: list[str] = []
        """Its identity, if it cannot."""

    async def run(self) -> None:
        while True:
            target = self._previous()
            probed = target if target and target.backend.url else None
            found = [probed.identity] if probed and not await self._connects(probed) else []
            if found != self.unreachable:
                self.unreachable = found
                self._changed()
            uses_tls = probed and probed.origin.tls
            await asyncio.sleep(limits.PROBE_INTERVAL_TLS if uses_tls else limits.PROBE_INTERVAL)

    async def _connects(self, target: BackendTarget) -> bool:
        """It sends nothing, so the model does no work."""
        for _ in range(_TRIES):
            try:
                connection = await self._pool.connect(target.origin, limits.CONNECT_TIMEOUT)
            except (OSError, ValueError):
                await asyncio.sleep(_BETWEEN_TRIES)
                continue
            if connection:
                connection.close()
            return True
        return False
