"""Fetches one window of both arms' counters, and refuses what could only mislead."""

from dataclasses import dataclass
from typing import Self

from rampgate.providers.prometheus import Prometheus, QueryFailed, Series
from rampgate.providers.scrapes import Sampled, identity
from rampgate.spec import promql, sources
from rampgate.spec.backend import Backend
from rampgate.spec.resources import Key
from rampgate.spec.state import Run

_TRIES = 4


def query_about(query: str, key: Key, run: Run, backend: Backend) -> str:
    try:
        return promql.render(query, promql.names_for(key, backend, run.control.backend))
    except ValueError as error:
        raise QueryFailed(str(error)) from None


@dataclass(frozen=True, slots=True)
class Arms:
    """A metric's selectors, each list by arm."""

    server: Prometheus
    namespace: str
    events: list[str]
    totals: list[str]

    @classmethod
    def of(cls, server: Prometheus, source: sources.PrometheusSource, key: Key, run: Run) -> Self:
        events, totals = (
            [query_about(query or "", key, run, version.backend) for version in run.arms[:2]]
            for query in (source.events, source.total)
        )
        return cls(server, key.namespace, events, totals)

    async def read(self, start: float, end: float) -> list[Sampled]:
        arms = [await self._read_arm(arm, start, end) for arm in range(2)]
        control, candidate = ({*map(identity, (*arm.events, *arm.total))} for arm in arms)
        if control & candidate:
            raise QueryFailed(f"{self.totals[0]} and {self.totals[1]} have series in common")
        return arms

    async def misspelt(self) -> str | None:
        """For when no event has been seen. That is good news only if one could have been."""
        family = promql.family_of(self.events[0])
        if await self.server.value(f"count({family})", self.namespace):
            return None
        return (
            f"nothing matches {family}, so no event could be seen; check the names, "
            "or export that counter from zero"
        )

    async def _read_arm(self, arm: int, start: float, end: float) -> Sampled:
        """A scrape that arrived between two queries would be in the total and not the events, and
        look like a burst of failures. So the total is read before the events and after them."""

        async def read(selector: str) -> list[Series]:
            return await self.server.samples(selector, start, end, self.namespace)

        total = await read(self.totals[arm])
        for _ in range(_TRIES):
            events, before = await read(self.events[arm]), total
            total = await read(self.totals[arm])
            if _extent(before) == _extent(total):
                return Sampled(events, total)
        raise QueryFailed(f"samples keep arriving late; raise the delay of {self.server.name}")


def _extent(found: list[Series]) -> int:
    return sum(len(series.samples) for series in found)
