"""Polls the providers for each run's metrics, and tells each look what was last read."""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from rampgate.control.extension import Extension, ExtensionContext
from rampgate.evidence.look_context import Evidence, ProviderCounts, QueryResult
from rampgate.providers.base import CounterQueries, MetricsProvider, QueryFailed
from rampgate.providers.counts import StoredCounts
from rampgate.providers.datadog import Datadog
from rampgate.providers.prometheus import Prometheus
from rampgate.routing import allocation_of
from rampgate.spec.config import Config
from rampgate.spec.metrics import Metric
from rampgate.spec.policy import PolicySpec
from rampgate.spec.providers import names_for
from rampgate.spec.quantities import roughly
from rampgate.spec.resources import Key
from rampgate.spec.rollout import RolloutSpec
from rampgate.spec.state import Run, Version
from rampgate.store.database import StoreUnavailable
from rampgate.store.store import Store

log = logging.getLogger(__name__)

Provider = MetricsProvider[Any, Any]
PROVIDERS: dict[str, type[Provider]] = {
    "prometheus": Prometheus,
    "datadog": Datadog,
}
"""By the field that names one, in a metric and in the controller's configuration."""

_CHECK_RUNS_EVERY = 0.25
_LONGEST_INTERVAL = 15.0
_CURRENT = 60.0
"""Seconds for which a poll's counts stand, should the next never end."""


class _RunMetric(NamedTuple):
    key: Key
    run_id: str
    place: int


class ProviderPoller(Extension):
    def __init__(
        self, config: Config, store: Store, clock: Callable[[], float] = time.time
    ) -> None:
        self._providers = {
            (kind, name): provider(name, settings, clock)
            for kind, provider in PROVIDERS.items()
            for name, settings in getattr(config, kind).items()
        }
        self._store = store
        self._clock = clock
        self._runs: Mapping[Key, Run] = {}
        self._runs_at = 0.0
        self._results: dict[_RunMetric, QueryResult] = {}
        self._counts: dict[_RunMetric, StoredCounts] = {}

    def refusal(self, key: Key, rollout: RolloutSpec, policy: PolicySpec) -> str | None:
        for path, metric in policy.metric_paths():
            if metric.provider:
                try:
                    self._provider(key, metric)
                except QueryFailed as error:
                    field = f"spec.{path}.{metric.kind}.{metric.provider.endpoint_field}"
                    return f"{rollout.policy_title}: {field}: {error}"
        return None

    async def gather(self, key: Key, run: Run, evidence: Evidence, now: float) -> Evidence:
        results, counters = {}, {}
        for place, metric in enumerate(run.plan.metrics):
            polled = _RunMetric(key, run.id, place)
            if polled in self._results:
                results[metric.name] = self._results[polled]
            elif polled in self._counts:
                counters[metric.name] = _for_look(self._counts[polled], run, evidence, now)
        return replace(evidence, query_results=results, counters=counters)

    async def work(self, context: ExtensionContext) -> None:
        """Each metric has a task of its own, so that one slow query delays no other."""
        tasks: dict[_RunMetric, asyncio.Task[None]] = {}
        try:
            while True:
                self._runs = dict(context.runs())
                self._runs_at = self._clock()
                wanted = {
                    _RunMetric(key, run.id, place): run
                    for key, run in self._runs.items()
                    for place, metric in enumerate(run.plan.metrics)
                    if metric.provider
                }
                for polled in tasks.keys() - wanted.keys():
                    tasks.pop(polled).cancel()
                    self._results.pop(polled, None)
                    self._counts.pop(polled, None)
                for polled in wanted.keys() - tasks.keys():
                    polling = self._keep_polling(polled, wanted[polled].plan, context)
                    tasks[polled] = asyncio.create_task(polling)
                await asyncio.sleep(_CHECK_RUNS_EVERY)
        finally:
            for task in tasks.values():
                task.cancel()
            await asyncio.gather(*tasks.values(), return_exceptions=True)
            await self.close()

    async def close(self) -> None:
        for provider in self._providers.values():
            await provider.close()

    async def poll(self, key: Key, run: Run, place: int, now: float) -> None:
        """Read one metric once, as of a time at which `run` was current, so that no stage is given
        another's samples. A failure becomes what the next look is told."""
        polled = _RunMetric(key, run.id, place)
        metric = run.plan.metrics[place]
        read = self._read_value if metric.is_threshold else self._read_counts
        try:
            await read(polled, run, metric, now)
        except (QueryFailed, StoreUnavailable) as error:
            self._failed(polled, metric, str(error))

    async def _keep_polling(
        self, polled: _RunMetric, plan: PolicySpec, context: ExtensionContext
    ) -> None:
        """Until `work` cancels it, which it does as soon as the run is no longer in `_runs`."""
        key = polled.key
        metric = plan.metrics[polled.place]
        provider = self._providers.get((metric.kind, metric.chosen.endpoint))
        shortest = (provider or MetricsProvider).shortest_interval
        while True:
            if provider:
                await provider.wait_for_turn()
            before = self._known(polled)
            try:
                await self.poll(key, self._runs[key], polled.place, self._runs_at)
            except Exception:
                log.exception("Polling %s failed", metric.kind, extra={"rollout": str(key)})
                self._failed(polled, metric, "see the controller's log")
            if self._known(polled) != before:
                context.wake(key)
            await asyncio.sleep(min(max(plan.interval, shortest), _LONGEST_INTERVAL))

    def _known(self, polled: _RunMetric) -> object:
        counts = self._counts.get(polled)
        return (counts.stages, counts.problem) if counts else self._results.get(polled)

    async def _read_value(self, polled: _RunMetric, run: Run, metric: Metric, now: float) -> None:
        allocation = allocation_of(run)
        warm_at = allocation.counted_from if allocation else 0.0
        if now < warm_at:
            return
        query = _rendered(metric, "query", polled.key, run, run.candidate)
        since = max(run.entered_at or 0.0, warm_at)
        value = await self._provider(polled.key, metric).value(query, polled.key.namespace, since)
        self._results[polled] = QueryResult(now, value)

    async def _read_counts(self, polled: _RunMetric, run: Run, metric: Metric, now: float) -> None:
        key, _, place = polled
        provider = self._provider(key, metric)
        events, totals = (
            [_rendered(metric, field, key, run, version) for version in run.arms[:2]]
            for field in ("events", "total")
        )
        queries = CounterQueries(key.namespace, events, totals)
        until = now - provider.config.delay
        table = self._store.counters
        stored = await asyncio.to_thread(table.load, key, run, place)
        while True:
            counts = provider.counts_type.open(stored, run)
            await provider.count(queries, counts, until)
            counts.polled = now
            stored = await asyncio.to_thread(table.swap, key, run, place, stored, counts.to_bytes())
            self._counts[polled] = counts = provider.counts_type.open(stored, run)
            if counts.read >= until:
                return
            backlog = roughly(until - counts.read)
            counts.problem = f"its samples of the last {backlog} are being read"

    def _failed(self, polled: _RunMetric, metric: Metric, problem: str) -> None:
        if metric.is_threshold:
            self._results[polled] = QueryResult(self._clock(), error=problem)
        else:
            self._counts.setdefault(polled, StoredCounts(0.0)).problem = problem

    def _provider(self, key: Key, metric: Metric) -> Provider:
        name = metric.chosen.endpoint
        provider = self._providers.get((metric.kind, name))
        if provider is None:
            raise QueryFailed(
                f"the controller's configuration has no {metric.kind} named {name}; add it"
            )
        if not provider.config.serves(key.namespace):
            raise QueryFailed(
                f"{provider.title} is not open to {key.namespace}; add that to its namespaces"
            )
        return provider


def _rendered(metric: Metric, field: str, key: Key, run: Run, version: Version) -> str:
    names = names_for(key, version.backend, run.control.backend)
    try:
        query: str = metric.chosen.render(getattr(metric.chosen, field), names)
    except ValueError as error:
        raise QueryFailed(str(error)) from None
    return query


def _for_look(counts: StoredCounts, run: Run, evidence: Evidence, now: float) -> ProviderCounts:
    problem = counts.problem
    if evidence.coverage.wiped:
        problem = "the database has lost this run's counts; `rampgate retry` starts a fresh one"
    elif not problem and now - counts.polled > _CURRENT:
        problem = f"it was last read {roughly(now - counts.polled)} ago"
    return counts.for_look(run, problem)
