"""Runs through one real router, whose batches are folded and put to the real look.

The clock is fake, and moves on by half a minute for each round of users.
"""

import asyncio
import pickle
import time
from collections import Counter
from dataclasses import dataclass, field
from itertools import count

from rampgate.evidence.batch import correct_times
from rampgate.evidence.cohort_sums import CohortSums
from rampgate.evidence.fold import UnitOutcome, fold, settle
from rampgate.evidence.look_context import Coverage, Evidence
from rampgate.routing import BASELINE, allocation_of, bucket
from rampgate.spec.reasons import Reason
from rampgate.spec.state import CANDIDATE, CONTROL, UNENROLLED, Run, State
from rampgate.spec.status import Status
from tests.gallery.policies import plan_of
from tests.gallery.protocols import PROTOCOLS
from tests.gallery.service import Service
from tests.support.decisions import ENDINGS, decided
from tests.support.router import key_of, version

_USERS_A_ROUND = 120
_FIRST_USERS = 40
"""Most faults need no more."""
_SECONDS_A_ROUND = 30
_MOST_ROUNDS = 300
_PATIENCE = 120
_PRICES = {"input": 1, "output": 4}


@dataclass
class Progress:
    """All that a run has come to. A copy of it can go on with another candidate."""

    run: Run
    now: float
    users: int = 0
    questions: Counter = field(default_factory=Counter)
    cohorts: dict = field(default_factory=dict)
    records: dict = field(default_factory=dict)
    counts: Counter = field(default_factory=Counter)


@dataclass
class Result:
    seen: object
    """The last look."""
    rounds: list[bytes]
    """The pickled progress before each round in which the candidate was called."""

    @property
    def passed(self):
        return self.seen.decision == "promote" or self.seen.reason == Reason.SHADOW_PASSED


class Gallery:
    def __init__(self, router):
        self._router = router
        self.service = Service(router.address)
        self._run_ids = (f"run-{number}" for number in count())
        self._controls = {}

    async def control(self, policy, protocol):
        """The sound candidate's run."""
        if (policy, protocol) not in self._controls:
            # A router counts nothing before a stage begins, so the fake clock stays behind its own.
            now = time.time() - 86_400
            stable = version(
                protocol, self.service.url, prices=_PRICES, headers={"x-api": protocol}
            )
            run = Run(
                id="", salt="salt", plan=plan_of(policy, protocol), started_at=now,
                control=stable, candidate=self._candidate("5m"),
            )  # fmt: skip
            self.service.set_fault(None)
            result = await self._go_on(Progress(run, now), protocol, _MOST_ROUNDS)
            self._controls[policy, protocol] = result
        return self._controls[policy, protocol]

    async def broken(self, policy, protocol, fault, onset):
        """The control's run over again, from the round in which the fault begins, and for longer
        than the control then needed."""
        rounds = (await self.control(policy, protocol)).rounds
        first = len(rounds) * 2 // 3 if onset == "late" else 0
        progress = pickle.loads(rounds[first])
        progress.run = progress.run.replace(candidate=self._candidate(fault.timeout))
        self.service.set_fault(fault, one_in=5 if onset == "share" else 1)
        return await self._go_on(progress, protocol, (len(rounds) - first) * 5 // 4 + 4)

    def _candidate(self, timeout):
        headers = {"x-candidate": "1"}
        return version("v2", self.service.url, headers=headers, timeout=timeout, prices=_PRICES)

    async def _go_on(self, progress, protocol, most_rounds):
        self.service.protocol = PROTOCOLS[protocol]
        progress.run = progress.run.replace(id=next(self._run_ids))
        rounds = []
        try:
            for number in range(most_rounds):
                if allocation_of(progress.run):
                    rounds.append(pickle.dumps(progress))
                seen = await self._round(progress, _USERS_A_ROUND if number else _FIRST_USERS)
                if seen.decision in ENDINGS:
                    break
        finally:
            await self.service.hang_up()
        return Result(seen, rounds)

    async def _round(self, progress, users):
        run = progress.run
        state = State(
            key="key", declared=run.control.identity, serving=run.control,
            protocol=run.plan.protocol, match=run.plan.match, run=run,
        )  # fmt: skip
        self._router.publish(Status(phase="Progressing", state=state))
        skew = progress.now - time.time()
        if run.measuring or allocation_of(run):
            await self.service.visit(_visits(progress, users))
        batches = await self._batches()
        for batch in batches:
            if batch.run == run.id:
                correct_times(batch, skew)
                _fold(progress, batch)
        progress.now += _SECONDS_A_ROUND
        last = batches[-1]
        coverage = Coverage(
            **progress.counts, in_flight=last.in_flight, problems=tuple(last.problems)
        )
        seen = decided(run, Evidence(progress.cohorts, coverage), progress.now)
        progress.run = seen.run
        if seen.run.current.approval is not None:
            progress.run = seen.run.replace(approved=seen.run.stage)
        return seen

    async def _batches(self):
        """Those up to one that was sealed after the router had done all that it can."""
        router, stored = self._router, self._router.controller.stored
        async with asyncio.timeout(_PATIENCE):
            while True:
                stats = router.call(router.worker.stats)
                if stats.calls == self.service.hanging and not stats.scoring_delay:
                    break
                await asyncio.sleep(0.01)
            sealed_at = router.call(_ship_now, router.worker)
            while not any(batch.time >= sealed_at for batch in router.controller.batches):
                await asyncio.sleep(0.005)
        router.controller.requests.clear()
        return [stored.pop(key) for key in list(stored)]


def _ship_now(worker):
    """Waiting for the next regular batch would take most of the gallery's time."""
    queue = worker._queue
    now = queue.clock.steady()
    queue.seal_all()
    return now


def _visits(progress, users):
    """New users. Each arm is asked the same questions, so a sound candidate equals stable exactly.
    Users in no arm are skipped: stable never fails, so they would add nothing."""
    allocation = allocation_of(progress.run)
    visits = []
    while len(visits) < users:
        progress.users += 1
        user = f"u{progress.users}"
        arm = allocation.arm(bucket(allocation.salt, key_of(user))) if allocation else CONTROL
        if arm != UNENROLLED:
            series = (allocation and allocation.mode, arm)
            progress.questions[series] += 1
            visits.append((user, progress.questions[series]))
    return visits


def _fold(progress, batch):
    plan = progress.run.plan
    progress.counts.update(matched=batch.matched, lost=batch.lost, shed=batch.shed)
    for added in batch.cohorts:
        sums = progress.cohorts.setdefault(added.cohort, CohortSums.empty(plan))
        records = progress.records.setdefault(added.cohort, {})
        records |= fold(sums, added, records)
        allocation = allocation_of(progress.run)
        splits = added.cohort != BASELINE and allocation.mode == "split"
        if splits and plan.primary:
            outcomes = [_outcome(plan.primary, increment) for increment in added.increments]
            records |= settle(sums, 0, outcomes, records)


def _outcome(primary, increment):
    """It shows a gain whatever the candidate does, so only a guardrail can stop the run."""
    luck = bucket("outcome", increment.unit)
    expected = primary.declared_baseline * (2 if increment.arm == CANDIDATE else 1)
    value = 2 * luck * expected if primary.outcome.aggregate == "sum" else float(luck < expected)
    return UnitOutcome(increment.unit, increment.arm, increment.time, 1, value)
