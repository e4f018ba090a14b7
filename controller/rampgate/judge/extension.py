"""Puts sampled answers to judges, and tells each look how far the judges can be trusted."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from rampgate.control.extension import Extension, ExtensionContext
from rampgate.evidence import look_context
from rampgate.evidence.batch import Batch, PreflightCall
from rampgate.judge import calibration, grading, prompt
from rampgate.judge.client import (
    BudgetExhausted,
    JudgeClient,
    JudgeUnavailable,
    affordable,
    unknown_judge,
)
from rampgate.spec import sources
from rampgate.spec.config import JudgeConfig
from rampgate.spec.policy import PolicySpec
from rampgate.spec.resources import Key
from rampgate.spec.rollout import RolloutSpec
from rampgate.spec.state import Run
from rampgate.store.database import StoreUnavailable
from rampgate.store.judge import GradedJob, JudgeJob, JudgeStore
from rampgate.store.store import Store

POLL = 1.0
"""Seconds between glances at the queue, which other replicas fill too."""
LONGEST_PAUSE = 30.0
MOST_ATTEMPTS = 10
"""After these, an exchange on which the judge keeps failing goes to a person."""

Clock = Callable[[], float]


@dataclass(frozen=True, slots=True)
class _StoredBudget:
    """In the database, so that a restart does not grant the day's limit again."""

    name: str
    config: JudgeConfig
    store: JudgeStore
    clock: Clock

    async def charge(self, calls: int, cost: float) -> bool:
        allows = partial(affordable, self.config)
        return await asyncio.to_thread(
            self.store.charge, self.name, self.clock(), calls, cost, allows
        )


def judge_clients(
    configs: Mapping[str, JudgeConfig], store: Store, clock: Clock = time.time
) -> dict[str, JudgeClient]:
    """One client for each judge, so that metrics and preflights share its limits."""
    return {
        name: JudgeClient(name, config, _StoredBudget(name, config, store.judging, clock))
        for name, config in configs.items()
    }


def open_to(key: Key, judges: Mapping[str, JudgeClient]) -> dict[str, JudgeClient]:
    return {name: judge for name, judge in judges.items() if judge.config.serves(key.namespace)}


class JudgeExtension(Extension):
    def __init__(
        self, judges: Mapping[str, JudgeClient], store: Store, clock: Clock = time.time
    ) -> None:
        self._judges, self._store, self._clock = judges, store.judging, clock
        self._arrived = {name: asyncio.Event() for name in judges}
        self._outages: dict[str, JudgeUnavailable] = {}

    def refusal(self, key: Key, rollout: RolloutSpec, policy: PolicySpec) -> str | None:
        judges = open_to(key, self._judges)
        for path, metric in policy.metric_paths():
            if metric.judge and (problem := unknown_judge(metric.judge.endpoint, judges)):
                return f"spec.{path}.judge.endpoint: {problem}"
        return None

    async def receive(
        self, key: Key, run: Run, batch: Batch, now: float
    ) -> Sequence[PreflightCall]:
        if any(sample.judges for sample in batch.samples):
            for event in self._arrived.values():
                event.set()
        return ()

    async def gather(
        self, key: Key, run: Run, evidence: look_context.Evidence, now: float
    ) -> look_context.Evidence:
        judges = {m.name: await self._state(key, run, m.judge) for m in run.plan.metrics if m.judge}
        return replace(evidence, judges=judges) if judges else evidence

    async def work(self, context: ExtensionContext) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._expire())
                for judge in self._judges.values():
                    tasks.create_task(self._serve(judge, context))
        finally:
            for judge in self._judges.values():
                await judge.close()

    async def _state(
        self, key: Key, run: Run, source: sources.JudgeSource
    ) -> look_context.JudgeState:
        if problem := unknown_judge(source.endpoint, open_to(key, self._judges)):
            return look_context.JudgeState(problem=problem)
        identity = prompt.identity(source.question, self._judges[source.endpoint].config)
        table, unsure = await asyncio.to_thread(self._store.standing, key, identity)
        outage = self._outages.get(source.endpoint)
        problem = str(outage) if outage else None
        return look_context.JudgeState(calibration.agreement(table, source), unsure, problem)

    async def _expire(self) -> None:
        while True:
            with contextlib.suppress(StoreUnavailable):
                await asyncio.to_thread(self._store.expire, self._clock())
            await asyncio.sleep(60)

    async def _serve(self, judge: JudgeClient, context: ExtensionContext) -> None:
        """Each metric gets a turn in each round, so that a busy rollout starves no other."""
        arrived, pause = self._arrived[judge.name], 0.0
        while True:
            arrived.clear()
            turns = [
                await self._turn(judge, key, run, index, context)
                for key, run in list(context.runs().items())
                if judge.config.serves(key.namespace)
                for index, metric in enumerate(run.plan.metrics)
                if metric.judge and metric.judge.endpoint == judge.name
            ]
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
        results = await asyncio.gather(*(_rule(judge, run.plan, job) for job in jobs))
        ruled = [result for result in results if isinstance(result, GradedJob)]
        outages = [result for result in results if isinstance(result, JudgeUnavailable)]
        if ruled:
            identity = prompt.identity(run.plan.metrics[metric].chosen.question, judge.config)
            await asyncio.to_thread(self._store.rule, key, run, identity, ruled, self._clock())
        if failed := [j for j, r in zip(jobs, results, strict=True) if type(r) is JudgeUnavailable]:
            await asyncio.to_thread(self._store.postpone, key, run, failed, self._clock())
        if any(r.verdicts and r.job.attempts < MOST_ATTEMPTS for r in ruled):
            self._outages.pop(judge.name, None)
        elif outages:
            self._outages[judge.name] = outages[0]
        context.wake(key)
        return True


async def _rule(
    judge: JudgeClient, plan: PolicySpec, job: JudgeJob
) -> GradedJob | JudgeUnavailable:
    """Two arms that said the same share one verdict, so the judge's noise cannot part them."""
    answers = [reply for reply in job.sample.replies if grading.is_answer(plan, reply)]
    failed = [reply.arm for reply in answers if grading.fails_a_check(plan, reply)]
    asked = [reply for reply in answers if reply.arm not in failed]
    question, said = plan.metrics[job.metric].chosen.question, {}
    for wording, reply in {grading.wording(reply): reply for reply in asked}.items():
        try:
            said[wording] = await judge.ask(question, job.sample.body, reply)
        except JudgeUnavailable as outage:
            if isinstance(outage, BudgetExhausted) or job.attempts < MOST_ATTEMPTS:
                return outage
            said[wording] = prompt.undecided(f"No verdict: {outage}.")
    return GradedJob(job, {reply.arm: said[grading.wording(reply)] for reply in asked}, failed)
