"""Polls Prometheus for each run's metrics, and tells each look what was last read."""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from rampgate.control.extension import Extension, ExtensionContext
from rampgate.evidence.look_context import Evidence, ProviderCounts, QueryResult
from rampgate.providers.arms import Arms, query_about
from rampgate.providers.prometheus import Prometheus, QueryFailed
from rampgate.providers.stage_counts import Span, StageCounts, counters_of, spans_for
from rampgate.routing import allocation_of
from rampgate.spec import sources
from rampgate.spec.config import PrometheusConfig
from rampgate.spec.policy import PolicySpec
from rampgate.spec.quantities import roughly
from rampgate.spec.resources import Key
from rampgate.spec.rollout import RolloutSpec
from rampgate.spec.state import Run
from rampgate.store.database import StoreUnavailable
from rampgate.store.store import Store

log = logging.getLogger(__name__)

SOONEST, LATEST = 0.25, 15.0
"""Within these seconds, a metric is polled at the plan's interval."""
_CURRENT = 60.0
"""Seconds for which a poll's counts stand, should the next never end."""

_Job = tuple[Key, str, int]
"""A rollout, the id of its run, and the index of a metric."""


@dataclass(frozen=True, slots=True)
class _Counted:
    spans: list[Span]
    polled: float
    problem: str | None


class ProviderPoller(Extension):
    def __init__(
        self,
        servers: Mapping[str, PrometheusConfig],
        store: Store,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self._servers = {name: Prometheus(name, config) for name, config in servers.items()}
        self._store, self._clock = store, clock
        self._runs: Mapping[Key, Run] = {}
        self._runs_at = 0.0
        self._readings: dict[_Job, QueryResult] = {}
        self._counted: dict[_Job, _Counted] = {}

    def refusal(self, key: Key, rollout: RolloutSpec, policy: PolicySpec) -> str | None:
        for path, metric in policy.metric_paths():
            if metric.prometheus and (problem := self._unusable(key, metric.prometheus)):
                return f"RolloutPolicy {rollout.policy}: spec.{path}.prometheus.server: {problem}"
        return None

    async def gather(self, key: Key, run: Run, evidence: Evidence, now: float) -> Evidence:
        readings, counters = {}, {}
        for index, metric in enumerate(run.plan.metrics):
            job = (key, run.id, index)
            if job in self._readings:
                readings[metric.name] = self._readings[job]
            elif job in self._counted:
                counters[metric.name] = _counters(self._counted[job], run, evidence, now)
        return replace(evidence, query_results=readings, counters=counters)

    async def work(self, context: ExtensionContext) -> None:
        """Each metric has a task of its own, so that one slow query delays no other."""
        tasks: dict[_Job, asyncio.Task[None]] = {}
        try:
            while True:
                runs = dict(context.runs())
                jobs = {job for key, run in runs.items() for job in _jobs(key, run)}
                for job in tasks.keys() - jobs:
                    tasks.pop(job).cancel()
                    self._readings.pop(job, None)
                    self._counted.pop(job, None)
                self._runs, self._runs_at = runs, self._clock()
                for job in jobs - tasks.keys():
                    tasks[job] = asyncio.create_task(self._keep_polling(job, context))
                await asyncio.sleep(SOONEST)
        finally:
            for task in tasks.values():
                task.cancel()
            await asyncio.gather(*tasks.values(), return_exceptions=True)
            await self.close()

    async def close(self) -> None:
        for server in self._servers.values():
            await server.close()

    async def poll(self, key: Key, run: Run, index: int, now: float) -> None:
        """Read one metric once, as of a time at which `run` was current, so that no stage is given
        another's samples. A failure becomes what the next look is told."""
        job, source = (key, run.id, index), run.plan.metrics[index].chosen
        try:
            if source.query:
                await self._read(job, run, source, now)
            else:
                await self._count(job, run, source, now)
        except (QueryFailed, StoreUnavailable) as error:
            self._failed(job, source, str(error))

    async def _keep_polling(self, job: _Job, context: ExtensionContext) -> None:
        key, run_id, index = job
        while (run := self._runs.get(key)) and run.id == run_id:
            before = self._news(job)
            try:
                await self.poll(key, run, index, self._runs_at)
            except Exception:
                log.exception("Polling Prometheus failed", extra={"rollout": str(key)})
                self._failed(job, run.plan.metrics[index].chosen, "see the controller's log")
            if self._news(job) != before:
                context.wake(key)
            await asyncio.sleep(min(max(run.plan.interval, SOONEST), LATEST))

    def _news(self, job: _Job) -> object:
        counted = self._counted.get(job)
        return self._readings.get(job) or (counted and (counted.spans, counted.problem))

    async def _read(
        self, job: _Job, run: Run, source: sources.PrometheusSource, now: float
    ) -> None:
        key, trial = job[0], allocation_of(run)
        if trial and now < trial.counted_from:
            return
        query = query_about(source.query or "", key, run, run.candidate.backend)
        value = await self._server(key, source).value(query, key.namespace)
        self._readings[job] = QueryResult(now, value)

    async def _count(
        self, job: _Job, run: Run, source: sources.PrometheusSource, now: float
    ) -> None:
        key, _, index = job
        tally = StageCounts.of(
            await asyncio.to_thread(self._store.counters.load, key, run, index), run
        )
        arms = Arms.of(self._server(key, source), source, key, run)
        until = now - arms.server.config.delay
        while True:
            tally = await self._advance(job, run, arms, tally.window(until), now)
            if tally.read >= until:
                break
            behind = f"its samples of the last {roughly(until - tally.read)} are being read"
            self._counted[job] = _Counted(tally.spans, tally.polled, behind)
        problem = tally.problem or (None if tally.has_events else await arms.misspelt())
        self._counted[job] = _Counted(tally.spans, tally.polled, problem)

    async def _advance(
        self, job: _Job, run: Run, arms: Arms, window: tuple[float, float], now: float
    ) -> StageCounts:
        sampled = await arms.read(*window)

        def take(stored: bytes | None) -> bytes:
            tally = StageCounts.of(stored, run)
            tally.take(sampled, arms.totals, window[1], now)
            return tally.to_bytes()

        return StageCounts.of(
            await asyncio.to_thread(self._store.counters.change, job[0], run, job[2], take), run
        )

    def _failed(self, job: _Job, source: sources.PrometheusSource, problem: str) -> None:
        if source.query:
            self._readings[job] = QueryResult(self._clock(), error=problem)
        else:
            counted = self._counted.get(job) or _Counted([], 0.0, None)
            self._counted[job] = replace(counted, problem=problem)

    def _server(self, key: Key, source: sources.PrometheusSource) -> Prometheus:
        if problem := self._unusable(key, source):
            raise QueryFailed(problem)
        return self._servers[source.server]

    def _unusable(self, key: Key, source: sources.PrometheusSource) -> str | None:
        name = source.server
        if name not in self._servers:
            return f"the controller's configuration has no prometheus named {name}; add it"
        if not self._servers[name].config.serves(key.namespace):
            return f"Prometheus {name} is not open to {key.namespace}; add that to its namespaces"
        return None


def _jobs(key: Key, run: Run) -> list[_Job]:
    return [(key, run.id, i) for i, metric in enumerate(run.plan.metrics) if metric.prometheus]


def _counters(counted: _Counted, run: Run, evidence: Evidence, now: float) -> ProviderCounts:
    problem = counted.problem
    if evidence.coverage.wiped:
        problem = "the database has lost this run's counts; `rampgate retry` starts a fresh one"
    elif not problem and now - counted.polled > _CURRENT:
        problem = f"it was last read {roughly(now - counted.polled)} ago"
    return counters_of(spans_for(counted.spans, counted.polled, run), problem)
