"""Runs preflight stages. Routers make the calls, so the controller calls no tenant's address."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import replace

from rampgate.control.extension import Extension, ExtensionContext
from rampgate.evidence.batch import Batch, PreflightCall
from rampgate.evidence.look_context import Evidence
from rampgate.judge.client import JudgeClient, unknown_judge
from rampgate.judge.extension import POLL, open_to
from rampgate.preflight import cases
from rampgate.preflight.attempts import AttemptKey, CaseAttempt, StageAttempts
from rampgate.responses.json_documents import dump_json
from rampgate.spec.policy import PolicySpec
from rampgate.spec.resources import Key
from rampgate.spec.rollout import RolloutSpec
from rampgate.spec.stages import PreflightStage
from rampgate.spec.state import Run
from rampgate.store.store import Store

PAUSE_IN_OUTAGE = 10.0


class PreflightExtension(Extension):
    def __init__(self, judges: Mapping[str, JudgeClient], store: Store) -> None:
        self._judges, self._store = judges, store.preflight
        self._problems: dict[Key, str] = {}

    def refusal(self, key: Key, rollout: RolloutSpec, policy: PolicySpec) -> str | None:
        for index, stage in enumerate(policy.stages):
            if stage.preflight and (problem := self._lacks_judge(key, stage.preflight)):
                return f"spec.stages[{index}].preflight.judge: {problem}"
        return None

    async def receive(
        self, key: Key, run: Run, batch: Batch, now: float
    ) -> Sequence[PreflightCall]:
        if (stage := _under_way(run)) is None:
            return ()
        return await asyncio.to_thread(self._exchange, key, run, stage, batch, now)

    async def gather(self, key: Key, run: Run, evidence: Evidence, now: float) -> Evidence:
        if (stage := run.current.preflight) is None:
            return evidence
        board = await asyncio.to_thread(self._store.board, key, run, run.stage)
        problem = self._lacks_judge(key, stage) or self._problems.get(key)
        return replace(evidence, preflight=await asyncio.to_thread(board.gate, problem))

    async def work(self, context: ExtensionContext) -> None:
        while True:
            problems = {}
            for key, run in list(context.runs().items()):
                stage = _under_way(run)
                if stage and cases.has_rubric(stage) and not self._lacks_judge(key, stage):
                    problems[key] = await self._judge(key, run, stage, context)
            self._problems = {key: problem for key, problem in problems.items() if problem}
            await asyncio.sleep(PAUSE_IN_OUTAGE if self._problems else POLL)

    def _lacks_judge(self, key: Key, stage: PreflightStage) -> str | None:
        return (
            unknown_judge(stage.judge, open_to(key, self._judges))
            if cases.has_rubric(stage)
            else None
        )

    def _exchange(
        self, key: Key, run: Run, stage: PreflightStage, batch: Batch, now: float
    ) -> list[PreflightCall]:
        """Grade the batch's answers, and give its router the next calls."""
        calls = self._store.board(key, run, run.stage).calls() if batch.answers else {}
        grades = {
            name: cases.check_response(run.plan, stage, stage.cases[calls[name].case], exchange)
            for name, exchange in batch.answers.items()
            if name in calls
        }
        patience = max(version.backend.timeout for version in run.arms)

        def change(board: StageAttempts) -> dict[AttemptKey, CaseAttempt]:
            """A try's first answer stands, so a batch that is sent again changes nothing."""
            tries = {
                slot: board.at(slot).graded(grades[name], now)
                for name, slot in board.calls().items()
                if name in grades
            }
            lent = {} if batch.closing else board.changed(tries).lend(batch.boot, now, patience)
            return tries | lent

        return [
            _call(run, stage, slot, attempt.loan.call)
            for slot, attempt in self._store.change(key, run, change).tries.items()
            if attempt.loan and attempt.loan.boot == batch.boot and attempt.due > now
        ]

    async def _judge(
        self, key: Key, run: Run, stage: PreflightStage, context: ExtensionContext
    ) -> str | None:
        """Put the waiting rubrics to the judge. Gives the reason if it cannot answer."""
        board = await asyncio.to_thread(self._store.board, key, run, run.stage)
        tries, problem = await board.judged(self._judges[stage.judge])
        if tries:
            await asyncio.to_thread(self._store.change, key, run, lambda _: tries)
            context.wake(key)
        return problem


def _under_way(run: Run) -> PreflightStage | None:
    return run.current.preflight if run.entered_at is not None else None


def _call(run: Run, stage: PreflightStage, slot: AttemptKey, name: str) -> PreflightCall:
    case = stage.cases[slot.case]
    body = dump_json(cases.case_body(run.plan, stage, case)).encode()
    return PreflightCall(name, run.id, slot.arm, cases.case_path(run.plan, stage, case), body)
