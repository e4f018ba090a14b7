"""The idle connections to backends."""

from collections import defaultdict
from functools import partial

from rampgate.router import limits
from rampgate.router.backends import Origin
from rampgate.router.http1.upstream import Upstream


class UpstreamPool:
    def __init__(self) -> None:
        self.idle: dict[Origin, list[Upstream]] = defaultdict(list)
        """The most recently used comes last."""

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
