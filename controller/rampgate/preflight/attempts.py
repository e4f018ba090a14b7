"""A preflight stage's attempts: which to make next, and what they come to.

An attempt is one of the times that a case is put to one arm. Users read of it as a try.
"""

import asyncio
from collections import deque
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from msgspec import Struct, field, msgpack
from msgspec.structs import replace

from rampgate.evidence.batch import AttemptResult, RedactedResponse
from rampgate.evidence.look_context import PreflightProgress
from rampgate.judge.client import JudgeClient, JudgeUnavailable
from rampgate.preflight.cases import check_rubric
from rampgate.preflight.results import CaseArmResult, CaseResult, CaseState
from rampgate.scoring.first_release import redacted_attempt
from rampgate.spec.policy import PolicySpec
from rampgate.spec.stages import PreflightStage
from rampgate.spec.state import CANDIDATE, CONTROL

IN_FLIGHT = 8
MOST_MISSES = 3
"""How often an attempt's call may fail before that counts."""
LONGEST_PAUSE = 60.0
LEASE = 15.0
"""Seconds for which a router may be silent before its attempts go to another."""


class AttemptKey(NamedTuple):
    case: int
    arm: int
    repeat: int


class AttemptLease(Struct, frozen=True):
    """Says which router is making an attempt."""

    call: str
    boot: str
    ends: float
    """When the call must have timed out, if the router made it."""


class CaseAttempt(Struct, frozen=True, omit_defaults=True):
    due: float = 0.0
    """It is not made, or made again, before this. A lease lapses then unless it is renewed."""
    lease: AttemptLease | None = field(default=None, name="loan")
    misses: int = 0
    result: AttemptResult | None = field(default=None, name="grade")


def encoded(attempts: Mapping[AttemptKey, CaseAttempt]) -> dict[tuple[int, ...], bytes]:
    return {key: msgpack.encode(attempt) for key, attempt in attempts.items()}


class StageAttempts(dict[AttemptKey, CaseAttempt]):
    def __init__(
        self, plan: PolicySpec, stage: PreflightStage, stored: Mapping[tuple[int, ...], bytes]
    ) -> None:
        self.stage = stage
        for key, state in stored.items():
            attempt = msgpack.decode(state, type=CaseAttempt)
            result = attempt.result and redacted_attempt(attempt.result, plan)
            self[AttemptKey(*key)] = replace(attempt, result=result)

    def __missing__(self, key: AttemptKey) -> CaseAttempt:
        return CaseAttempt()

    def due(self, now: float) -> list[AttemptKey]:
        """The candidate gets a case once stable has answered it, so that an outage which hits
        both is never taken for a regression."""
        room = IN_FLIGHT - sum(1 for each in self.values() if each.lease and each.due > now)
        waiting = []
        for case in range(len(self.stage.cases)):
            keys = self._open(case, CONTROL) or self._open(case, CANDIDATE)
            waiting += [key for key in keys if self[key].due <= now]
        return sorted(waiting, key=lambda key: self[key].misses)[: max(room, 0)]

    def lease_to(self, boot: str, now: float, timeout: float) -> None:
        """Renew a router's leases, and give it new ones. It hears of each until it answers, and
        knows a call that it has had by the id."""
        for key, attempt in self.items():
            if attempt.lease and attempt.lease.boot == boot and now < attempt.lease.ends:
                self[key] = replace(attempt, due=now + LEASE)
        for key in self.due(now):
            call = ".".join(map(str, (*key, round(now * 1000))))
            lease = AttemptLease(call, boot, now + timeout + LEASE)
            self[key] = replace(self[key], due=now + LEASE, lease=lease)

    def leased(self) -> dict[str, AttemptKey]:
        """The attempts that are out, by the id of their call."""
        return {attempt.lease.call: key for key, attempt in self.items() if attempt.lease}

    def record(self, key: AttemptKey, result: AttemptResult, now: float) -> None:
        misses = self[key].misses + (not result.answered)
        pause = min(2.0 ** min(misses - 1, 16), LONGEST_PAUSE)
        self[key] = CaseAttempt(now + pause, None, misses, result)

    def unjudged(self) -> dict[AttemptKey, tuple[str, RedactedResponse]]:
        return {key: a.result.unjudged for key, a in self.items() if a.result and a.result.unjudged}

    async def ask(self, judge: JudgeClient) -> tuple[dict[AttemptKey, CaseAttempt], str | None]:
        """The attempts whose rubrics the judge has now answered, and why it answered no more."""
        waiting = deque(self.unjudged().items())
        judged: dict[AttemptKey, CaseAttempt] = {}
        problems: list[str] = []

        async def work() -> None:
            while waiting and not problems:
                key, (request, response) = waiting.popleft()
                case = self.stage.cases[key.case]
                try:
                    result = await check_rubric(judge, case, request, response)
                    judged[key] = CaseAttempt(result=result)
                except JudgeUnavailable as outage:
                    problems.append(str(outage))

        await asyncio.gather(*(work() for _ in range(judge.config.concurrency)))
        return judged, next(iter(problems), None)

    def results(self) -> list[CaseResult]:
        return [self._case_result(index) for index in range(len(self.stage.cases))]

    def progress(self, judge_problem: str | None) -> PreflightProgress:
        results = self.results()
        return PreflightProgress(
            done=sum(result.finding != "pending" for result in results),
            total=len(results),
            regressions=tuple(r.summary for r in results if r.finding == "regression"),
            remarks=tuple(remark for result in results for remark in _remarks(result)),
            problem=next((result.problem for result in results if result.problem), judge_problem),
        )

    def _keys(self, case: int, arm: int) -> list[AttemptKey]:
        return [AttemptKey(case, arm, repeat) for repeat in range(self.stage.repeats)]

    def _open(self, case: int, arm: int) -> list[AttemptKey]:
        return [key for key in self._keys(case, arm) if not self._is_final(key)]

    def _is_final(self, key: AttemptKey) -> bool:
        """Stable is asked until it answers: without that, no regression could show."""
        attempt = self[key]
        may_give_up = key.arm != CONTROL or self.stage.cases[key.case].capability
        return attempt.result is not None and (
            attempt.result.answered or (may_give_up and attempt.misses >= MOST_MISSES)
        )

    def _arm_result(self, case: int, arm: int) -> CaseArmResult:
        final = [self[key].result for key in self._keys(case, arm) if self._is_final(key)]
        results = [result for result in final if result and not result.unjudged]
        passed = sum(not result.failures for result in results)
        state: CaseState = "flaky" if passed else "fail"
        if len(results) < self.stage.repeats:
            state = "pending"
        elif passed == self.stage.repeats:
            state = "pass"
        failures = dict.fromkeys(failure for result in results for failure in result.failures)
        doubts = dict.fromkeys(doubt for result in results for doubt in result.doubts)
        fault = next((result.summary for result in results if result.summary), None)
        return CaseArmResult(state, passed, self.stage.repeats, [*failures], [*doubts], fault)

    def _case_result(self, index: int) -> CaseResult:
        case = self.stage.cases[index]
        stable = self._arm_result(index, CONTROL)
        candidate = self._arm_result(index, CANDIDATE)
        state = "pending" if stable.standing == "pending" else candidate.standing
        if state in ("flaky", "fail") and stable.standing == "pass" and not case.capability:
            state = "regression"
        problem = self._stuck(index)
        return CaseResult(
            case.name, case.guards, case.capability, state, stable, candidate, problem
        )

    def _stuck(self, case: int) -> str | None:
        for attempt in (self[key] for key in self._open(case, CONTROL)):
            if attempt.result and attempt.misses >= MOST_MISSES:
                return f"on case {self.stage.cases[case].name}, stable {attempt.result.summary}"
        return None


def _remarks(result: CaseResult) -> Iterator[str]:
    if result.finding in ("flaky", "fail"):
        yield result.summary
    elif result.finding == "pass" and result.stable.standing == "flaky":
        yield f"case {result.name} is flaky on stable"
    if result.candidate.doubts:
        yield f"on case {result.name}, the judge is unsure of its rubric"
