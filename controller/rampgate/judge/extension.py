"""Puts sampled exchanges to judges, and tells each look how far the judges can be trusted."""

import asyncio
import contextlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

from rampgate.control.extension import Extension, ExtensionContext
from rampgate.evidence.batch import Batch, PreflightCall
from rampgate.evidence.look_context import Evidence, JudgeState
from rampgate.judge import calibration, grading
from rampgate.judge.client import JudgeClient, JudgeUnavailable, calibration_id, unknown_judge
from rampgate.spec.config import JudgeConfig
from rampgate.spec.policy import PolicySpec
from rampgate.spec.resources import Key
from rampgate.spec.rollout import RolloutSpec
from rampgate.spec.sources import JudgeSource
from rampgate.spec.state import Run
from rampgate.store.database import StoreUnavailable
from rampgate.store.judge import GradedJob
from rampgate.store.store import Store

POLL = 1.0
"""Seconds between glances at the queue, which other replicas fill too."""
LONGEST_PAUSE = 30.0

Clock = Callable[[], float]
Judges = Mapping[str, JudgeClient]


class _StoredBudgetClient(JudgeClient):
    """Its totals are in the database, so that a restart does not grant the day's limit again."""

    def __init__(self, name: str, config: JudgeConfig, store: Store, clock: Clock) -> None:
        super().__init__(name, config)
        self._charge = partial(store.judging.charge, name, self.can_afford)
        self._clock = clock

    async def charge(self, calls: int, cost: float) -> bool:
        return await asyncio.to_thread(self._charge, self._clock(), calls, cost)


def judge_clients(configs: Mapping[str, JudgeConfig], store: Store, clock: Clock) -> Judges:
    """One client for each judge, so that metrics and preflights share its limits."""
    return {name: _StoredBudgetClient(name, configs[name], store, clock) for name in configs}


def missing_judge(name: str, key: Key, judges: Judges) -> str | None:
    """Why the rollout cannot use that judge. Another team's counts as an unknown one."""
    allowed = [judge.name for judge in judges.values() if judge.config.serves(key.namespace)]
    return unknown_judge(name, allowed)


class JudgeExtension(Extension):
    def __init__(self, judges: Judges, store: Store, clock: Clock) -> None:
        self._judges = judges
        self._store = store.judging
        self._clock = clock
        self._arrived = {name: asyncio.Event() for name in judges}
        self._outages: dict[str, JudgeUnavailable] = {}

    def refusal(self, key: Key, rollout: RolloutSpec, policy: PolicySpec) -> str | None:
        for path, metric in policy.metric_paths():
            if metric.judge and (
                problem := missing_judge(metric.judge.endpoint, key, self._judges)
            ):
                return f"spec.{path}.judge.endpoint: {problem}"
        return None

    async def receive(self, key: Key, run: Run, batch: Batch, now: float) -> list[PreflightCall]:
        if any(sample.judges for sample in batch.samples):
            for event in self._arrived.values():
                event.set()
        return []

    async def gather(self, key: Key, run: Run, evidence: Evidence, now: float) -> Evidence:
        judges = {m.name: await self._state(key, run, m.judge) for m in run.plan.metrics if m.judge}
        return replace(evidence, judges=judges) if judges else evidence

    async def work(self, context: ExtensionContext) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._expire())
                tasks.create_task(self._erase())
                for judge in self._judges.values():
                    tasks.create_task(self._serve(judge, context))
        finally:
            for judge in self._judges.values():
                await judge.close()

    async def _state(self, key: Key, run: Run, source: JudgeSource) -> JudgeState:
        if problem := missing_judge(source.endpoint, key, self._judges):
            return JudgeState(problem=problem)
        identity = calibration_id(source.question, self._judges[source.endpoint].config)
        counts, unsure = await asyncio.to_thread(self._store.count_labels, key, identity)
        agreement = calibration.agreement(calibration.ConfusionMatrix(*counts), source)
        outage = self._outages.get(source.endpoint)
        return JudgeState(agreement, unsure, str(outage) if outage else None)

    async def _expire(self) -> None:
        is_first = True
        while True:
            with contextlib.suppress(StoreUnavailable):
                if is_first:
                    await asyncio.to_thread(self._store.expire_uncaptured)
                    is_first = False
                await asyncio.to_thread(self._store.expire, self._clock())
            await asyncio.sleep(60)

    async def _erase(self) -> None:
        while True:
            await asyncio.sleep(POLL)
            with contextlib.suppress(StoreUnavailable):
                await asyncio.to_thread(self._store.erase)

    async def _serve(self, judge: JudgeClient, context: ExtensionContext) -> None:
        """Each metric gets a turn in each round, so that a busy rollout starves no other."""
        arrived = self._arrived[judge.name]
        pause = 0.0
        while True:
            arrived.clear()
            try:
                turns = [
                    await self._turn(judge, key, run, index, context)
                    for key, run in list(context.runs().items())
                    if judge.config.serves(key.namespace)
                    for index, metric in enumerate(run.plan.metrics)
                    if metric.judge and metric.judge.endpoint == judge.name
                ]
            except StoreUnavailable:  # The jobs are still queued, and looks tell of the outage.
                await asyncio.sleep(POLL)
                continue
            if any(turns) and (outage := self._outages.get(judge.name)):
                pause = min(2 * pause or POLL, LONGEST_PAUSE)
                await asyncio.sleep(max(pause, min(outage.wait, 10 * LONGEST_PAUSE)))
            elif any(turns):
                pause = 0.0
            else:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(arrived.wait(), POLL)

    async def _turn(
        self, judge: JudgeClient, key: Key, run: Run, metric: int, context: ExtensionContext
    ) -> bool:
        """Whether there was anything to do. In an outage, one job finds out if it is over."""
        limit = 1 if judge.name in self._outages else 4 * judge.config.concurrency
        jobs = await asyncio.to_thread(self._store.due, key, run, metric, self._clock(), limit)
        if not jobs:
            return False
        results = await asyncio.gather(*(grading.grade_job(judge, run.plan, job) for job in jobs))
        graded = [result for result in results if isinstance(result, GradedJob)]
        outages = [result for result in results if isinstance(result, JudgeUnavailable)]
        # A job that only met the day's limit has not used up an attempt.
        failed = [j for j, r in zip(jobs, results, strict=True) if type(r) is JudgeUnavailable]
        now = self._clock()
        if graded:
            identity = calibration_id(run.plan.metrics[metric].chosen.question, judge.config)
            count = partial(grading.cohort_batches, run.plan)
            await asyncio.to_thread(self._store.finish, key, run, identity, graded, count, now)
        if failed:
            await asyncio.to_thread(self._store.postpone, key, run, failed, now)
        if any(each.records and each.job.attempts < grading.MOST_ATTEMPTS for each in graded):
            self._outages.pop(judge.name, None)
        elif outages:
            self._outages[judge.name] = outages[0]
        context.wake(key)
        return True
