"""Runs preflight stages. Routers make the calls, so the controller calls no tenant's address."""

import asyncio
from contextlib import suppress
from dataclasses import replace

from rampgate.control.extension import Extension, ExtensionContext
from rampgate.evidence.batch import AttemptResult, Batch, PreflightCall, RawResponse
from rampgate.evidence.look_context import Evidence
from rampgate.judge.extension import POLL, Judges, missing_judge
from rampgate.preflight import cases
from rampgate.preflight.attempts import AttemptKey, StageAttempts, encoded
from rampgate.preflight.results import CaseResult
from rampgate.responses.json_documents import dump_json
from rampgate.scoring.cases import attempt_exchange, check_attempt
from rampgate.spec.cases import Case
from rampgate.spec.policy import PolicySpec
from rampgate.spec.resources import Key
from rampgate.spec.rollout import RolloutSpec
from rampgate.spec.stages import PreflightStage
from rampgate.spec.state import Run
from rampgate.store.database import StoreUnavailable
from rampgate.store.store import Store

PAUSE_IN_OUTAGE = 10.0


class PreflightExtension(Extension):
    def __init__(self, judges: Judges, store: Store) -> None:
        self._judges = judges
        self._store = store.preflight
        self._problems: dict[Key, str] = {}

    def refusal(self, key: Key, rollout: RolloutSpec, policy: PolicySpec) -> str | None:
        for index, stage in enumerate(policy.stages):
            if stage.preflight and (problem := self._lacks_judge(key, stage.preflight)):
                return f"spec.stages[{index}].preflight.judge: {problem}"
        return None

    async def receive(self, key: Key, run: Run, batch: Batch, now: float) -> list[PreflightCall]:
        stage = _under_way(run)
        if stage is None:
            return []
        return await asyncio.to_thread(self._next_calls, key, run, stage, batch, now)

    async def gather(self, key: Key, run: Run, evidence: Evidence, now: float) -> Evidence:
        stage = run.current.preflight
        if stage is None:
            return evidence
        attempts = await asyncio.to_thread(self._read, key, run)
        problem = self._lacks_judge(key, stage) or self._problems.get(key)
        return replace(evidence, preflight=await asyncio.to_thread(attempts.progress, problem))

    async def work(self, context: ExtensionContext) -> None:
        while True:
            problems = {}
            for key, run in list(context.runs().items()):
                stage = _under_way(run)
                if stage and cases.has_rubric(stage) and not self._lacks_judge(key, stage):
                    with suppress(StoreUnavailable):
                        problems[key] = await self._judge(key, run, stage, context)
            self._problems = {key: problem for key, problem in problems.items() if problem}
            await asyncio.sleep(PAUSE_IN_OUTAGE if self._problems else POLL)

    def _lacks_judge(self, key: Key, stage: PreflightStage) -> str | None:
        return missing_judge(stage.judge, key, self._judges) if cases.has_rubric(stage) else None

    def _read(self, key: Key, run: Run) -> StageAttempts:
        return StageAttempts(run.plan, run.current.chosen, self._store.read(key, run, run.stage))

    def _next_calls(
        self, key: Key, run: Run, stage: PreflightStage, batch: Batch, now: float
    ) -> list[PreflightCall]:
        """Record the batch's attempts, and give its router the next calls."""
        leased = self._read(key, run).leased() if batch.answers else {}
        results = batch.attempts | {
            call: _checked_here(run, stage, stage.cases[leased[call].case], raw)
            for call, raw in batch.answers.items()
            if call in leased
        }
        with self._store.edit(key, run) as stored:
            attempts = StageAttempts(run.plan, stage, stored)
            # An attempt's first response stands, so a batch that is sent again changes nothing.
            for call, attempt_key in attempts.leased().items():
                if call in results:
                    attempts.record(attempt_key, results[call], now)
            if not batch.closing:
                timeout = max(version.backend.timeout for version in run.arms)
                attempts.lease_to(batch.boot, now, timeout)
            stored |= encoded(attempts)
        return [
            _call(run, stage, attempt_key, attempt.lease.call)
            for attempt_key, attempt in attempts.items()
            if attempt.lease and attempt.lease.boot == batch.boot and attempt.due > now
        ]

    async def _judge(
        self, key: Key, run: Run, stage: PreflightStage, context: ExtensionContext
    ) -> str | None:
        """Put the waiting rubrics to the judge. Gives the reason if it cannot answer."""
        attempts = await asyncio.to_thread(self._read, key, run)
        judged, problem = await attempts.ask(self._judges[stage.judge])
        if judged:
            await asyncio.to_thread(self._store.write, key, run, encoded(judged))
            context.wake(key)
        return problem


def run_results(store: Store, key: Key, run: Run) -> list[CaseResult]:
    """Of all the run's preflight stages."""
    results = []
    for index, stage in enumerate(run.plan.stages):
        if stage.preflight:
            stored = store.preflight.read(key, run, index)
            results += StageAttempts(run.plan, stage.preflight, stored).results()
    return results


def _under_way(run: Run) -> PreflightStage | None:
    return run.current.preflight if run.entered_at is not None else None


def _call(run: Run, stage: PreflightStage, key: AttemptKey, name: str) -> PreflightCall:
    case = stage.cases[key.case]
    path, body = cases.case_path(run.plan, stage, case), cases.case_body(run.plan, stage, case)
    return PreflightCall(name, run.id, key.arm, path, body, dump_json(case.dump()))


def _checked_here(run: Run, stage: PreflightStage, case: Case, raw: RawResponse) -> AttemptResult:
    """A router of release 0.1.0 sends the response as it came, and not its backend's key."""
    path, body = cases.case_path(run.plan, stage, case), cases.case_body(run.plan, stage, case)
    exchange = attempt_exchange(path, body, raw)
    return check_attempt(run.plan, case, exchange, credentials_unknown=True)
