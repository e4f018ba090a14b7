"""A preflight's tries: which to make next, and what they come to."""

import asyncio
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from rampgate.evidence.batch import RedactedResponse
from rampgate.evidence.look_context import PreflightProgress
from rampgate.judge.client import JudgeClient, JudgeUnavailable
from rampgate.preflight.cases import AttemptResult, rubric_grade
from rampgate.preflight.results import CaseArmResult, CaseArmState, CaseResult, CaseState
from rampgate.spec.stages import PreflightStage
from rampgate.spec.state import CANDIDATE, CONTROL

IN_FLIGHT = 8

CALLS_PER_TRY = 3
"""How often a call may fail before that counts."""

LONGEST_PAUSE = 60.0

LEASE = 15.0
"""Seconds for which a router may be silent before its tries go to another."""


class AttemptKey(NamedTuple):
    case: int
    arm: int
    repeat: int


class AttemptLease(Struct, frozen=True):
    """A try that a router is making."""

    call: str
    boot: str
    ends: float
    """When the call must have timed out, if the router made it."""


class CaseAttempt(Struct, frozen=True, omit_defaults=True):
    due: float = 0.0
    """It is not made, or made again, before this. A loan lapses then unless it is renewed."""
    loan: AttemptLease | None = None
    misses: int = 0
    grade: AttemptResult | None = None

    def graded(self, grade: AttemptResult, now: float) -> "CaseAttempt":
        misses = self.misses + (not grade.answered)
        return CaseAttempt(
            now + min(2.0 ** min(misses - 1, 16), LONGEST_PAUSE), None, misses, grade
        )


@dataclass(frozen=True, slots=True)
class StageAttempts:
    stage: PreflightStage
    tries: Mapping[AttemptKey, CaseAttempt]

    def due(self, now: float) -> list[AttemptKey]:
        """The candidate gets a case once stable has answered it, so that an outage which hits
        both is never taken for a regression."""
        room = IN_FLIGHT - sum(1 for t in self.tries.values() if t.loan and t.due > now)
        waiting = []
        for case in range(len(self.stage.cases)):
            slots = self._open(case, CONTROL) or self._open(case, CANDIDATE)
            waiting += [slot for slot in slots if self.at(slot).due <= now]
        return sorted(waiting, key=lambda slot: self.at(slot).misses)[: max(room, 0)]

    def lend(self, boot: str, now: float, patience: float) -> dict[AttemptKey, CaseAttempt]:
        """What a router should be doing: its own loans renewed, and new ones. It hears of each
        until it answers, and knows a call that it has had by the id."""
        held = {
            slot: replace(attempt, due=now + LEASE)
            for slot, attempt in self.tries.items()
            if attempt.loan and attempt.loan.boot == boot and now < attempt.loan.ends
        }
        for slot in self.changed(held).due(now):
            loan = AttemptLease(
                ".".join(map(str, (*slot, round(now * 1000)))), boot, now + patience + LEASE
            )
            held[slot] = replace(self.at(slot), due=now + LEASE, loan=loan)
        return held

    def calls(self) -> dict[str, AttemptKey]:
        """The tries that are out, by the id of their call."""
        return {attempt.loan.call: slot for slot, attempt in self.tries.items() if attempt.loan}

    def changed(self, tries: Mapping[AttemptKey, CaseAttempt]) -> "StageAttempts":
        return StageAttempts(self.stage, {**self.tries, **tries})

    def unjudged(self) -> dict[AttemptKey, tuple[str, RedactedResponse]]:
        grades = {slot: attempt.grade for slot, attempt in self.tries.items()}
        return {slot: grade.unjudged for slot, grade in grades.items() if grade and grade.unjudged}

    async def judged(self, judge: JudgeClient) -> tuple[dict[AttemptKey, CaseAttempt], str | None]:
        """The tries whose rubrics the judge has now answered, and why it answered no more."""
        waiting = deque(self.unjudged().items())
        tries: dict[AttemptKey, CaseAttempt] = {}
        problems: list[str] = []

        async def work() -> None:
            while waiting and not problems:
                slot, (request, reply) = waiting.popleft()
                rubric = self.stage.cases[slot.case].rubric
                try:
                    verdicts = {asked: await judge.ask(asked, request, reply) for asked in rubric}
                    tries[slot] = CaseAttempt(grade=rubric_grade(verdicts))
                except JudgeUnavailable as outage:
                    problems.append(str(outage))

        await asyncio.gather(*(work() for _ in range(judge.config.concurrency)))
        return tries, next(iter(problems), None)

    def results(self) -> list[CaseResult]:
        return [self._result(index) for index in range(len(self.stage.cases))]

    def gate(self, judge_problem: str | None = None) -> PreflightProgress:
        results = self.results()
        problem = next((result.problem for result in results if result.problem), None)
        return PreflightProgress(
            done=sum(result.finding != "pending" for result in results),
            total=len(results),
            regressions=tuple(r.summary for r in results if r.finding == "regression"),
            remarks=tuple(remark for result in results for remark in _remarks(result)),
            problem=problem or judge_problem,
        )

    def at(self, slot: AttemptKey) -> CaseAttempt:
        return self.tries.get(slot) or CaseAttempt()

    def _slots(self, case: int, arm: int) -> list[AttemptKey]:
        return [AttemptKey(case, arm, repeat) for repeat in range(self.stage.repeats)]

    def _open(self, case: int, arm: int) -> list[AttemptKey]:
        return [slot for slot in self._slots(case, arm) if not self._is_final(slot)]

    def _is_final(self, slot: AttemptKey) -> bool:
        """Stable is asked until it answers: without that, no regression could show."""
        attempt = self.at(slot)
        may_give_up = slot.arm != CONTROL or self.stage.cases[slot.case].capability
        return attempt.grade is not None and (
            attempt.grade.answered or (may_give_up and attempt.misses >= CALLS_PER_TRY)
        )

    def _arm(self, case: int, arm: int) -> CaseArmResult:
        final = [self.at(slot).grade for slot in self._slots(case, arm) if self._is_final(slot)]
        grades = [grade for grade in final if grade and not grade.unjudged]
        passed, tries = sum(not grade.failures for grade in grades), self.stage.repeats
        standing: CaseArmState = "pass" if passed == tries else "flaky" if passed else "fail"
        return CaseArmResult(
            standing if len(grades) == tries else "pending",
            passed,
            tries,
            list(dict.fromkeys(found for grade in grades for found in grade.failures)),
            list(dict.fromkeys(doubt for grade in grades for doubt in grade.doubts)),
        )

    def _result(self, index: int) -> CaseResult:
        case = self.stage.cases[index]
        stable, candidate = self._arm(index, CONTROL), self._arm(index, CANDIDATE)
        finding: CaseState = "pending" if stable.standing == "pending" else candidate.standing
        if finding in ("flaky", "fail") and stable.standing == "pass" and not case.capability:
            finding = "regression"
        return CaseResult(
            case.name, case.guards, case.capability, finding, stable, candidate, self._stuck(index)
        )

    def _stuck(self, case: int) -> str | None:
        for attempt in map(self.at, self._open(case, CONTROL)):
            if attempt.grade and attempt.misses >= CALLS_PER_TRY:
                return f"on case {self.stage.cases[case].name}, stable {attempt.grade.failures[0]}"
        return None


def _remarks(result: CaseResult) -> Iterator[str]:
    if result.finding in ("flaky", "fail"):
        yield result.summary
    elif result.finding == "pass" and result.stable.standing == "flaky":
        yield f"case {result.name} is flaky on stable"
    if result.candidate.doubts:
        yield f"on case {result.name}, {result.candidate.doubts[0]}"
