"""The idle connections to backends."""

from collections import defaultdict
from functools import partial

from rampgate.router import limits
from rampgate.router.descriptors import MOST_FOR_A_CALL
from rampgate.router.http1.upstream import Upstream
from rampgate.router.origins import Origin


class UpstreamPool:
    def __init__(self) -> None:
        self.idle: dict[Origin, list[Upstream]] = defaultdict(list)
        """The most recently used comes last."""

    @property
    def descriptors(self) -> int:
        pools = self.idle.items()
        return sum(len(idle) * (MOST_FOR_A_CALL if origin.tls else 1) for origin, idle in pools)

    def close_idle(self, count: int) -> None:
        """Those of each origin that have been idle for longest."""
        for idle in self.idle.values():
            for upstream in idle[:count]:
                upstream.close()

    def take(self, origin: Origin) -> Upstream | None:
        idle = self.idle[origin]
        if not idle:
            return None
        upstream = idle.pop()
        return None if upstream.transport.is_closing() else upstream

    async def connect(self, origin: Origin, timeout: float) -> Upstream | None:
        upstream = await origin.connect(partial(Upstream, origin, self.idle[origin]), timeout)
        return None if upstream.transport.is_closing() else upstream

    def sweep(self, now: float) -> None:
        for origin, idle in list(self.idle.items()):
            longest = limits.BACKEND_IDLE_TLS if origin.tls else limits.BACKEND_IDLE
            for upstream in list(idle):
                if origin.retired or now - upstream.idle_since > longest:
                    upstream.close()
            if origin.retired:
                del self.idle[origin]
