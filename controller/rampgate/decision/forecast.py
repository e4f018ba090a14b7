"""About how long a wait will take, from how fast units have been coming.

A service has only so many users, so new ones come ever more slowly. Each time that a stage's age
doubles, the run notes by what power of time its units grew; guesses carry that power forward.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from rampgate.decision.context import Blocker, LookContext
from rampgate.routing import CANARY
from rampgate.spec.state import CANDIDATE, Run

_FIRST_CENSUS = 4.0
_LEAST_UNITS = 30
_LONGEST_GUESS = 365 * 86_400.0


@dataclass(frozen=True, slots=True)
class Growth:
    before: float
    """The units that an arm had when the stage began."""
    gained: float
    age: float
    power: float = 1.0

    def units_at(self, age: float) -> float:
        return self.before + self.gained * float((max(age, self.age) / self.age) ** self.power)

    def seconds_until(self, units: float) -> float | None:
        """Below 0 if there were that many some time ago."""
        if units <= self.before:
            return -self.age
        if self.gained <= 0:
            return None
        doublings = math.log2((units - self.before) / self.gained) / max(self.power, 0.01)
        return self.age * (2**doublings - 1) if doublings < 40 else None


def census(run: Run, scene: LookContext) -> dict[str, float]:
    """The notes to take now, which is seldom any."""
    age, then = scene.now - scene.entered_at, run.notes.get("stage/census-age", 0.0)
    if age < max(2 * then, _FIRST_CENSUS) or not _pooling(run):
        return {}
    gained, earlier = (
        enrolled(scene) - run.notes.get("stage/before", 0),
        run.notes.get("stage/census", 0),
    )
    notes = {"stage/census-age": age, "stage/census": float(gained)}
    if earlier >= _LEAST_UNITS and gained >= earlier:
        notes["stage/growth"] = min(math.log(gained / earlier) / math.log(age / then), 1.0)
    return notes


def enrolled(scene: LookContext) -> int:
    ledger = scene.evidence.cohorts.get(CANARY)
    return ledger.enrolled.get(CANDIDATE, 0) if ledger else 0


def growth_of(run: Run, scene: LookContext) -> Growth | None:
    age = scene.now - scene.entered_at
    if age <= 0 or not (_pooling(run) and enrolled(scene)):
        return None
    before = run.notes.get("stage/before", 0.0)
    return Growth(before, enrolled(scene) - before, age, run.notes.get("stage/growth", 1.0))


def seconds_left(run: Run, scene: LookContext, waits: Iterable[Blocker]) -> float | None:
    """For the slowest of the waits. None if any of them allows no guess."""
    longest = max(scene.entered_at + run.current.step.duration - scene.now, 0.0)
    for wait in waits:
        if wait.reason == "StageRunning":
            continue
        if (guess := _guess(run, scene, wait)) is None or guess > _LONGEST_GUESS:
            return None
        longest = max(longest, guess)
    return longest


def _pooling(run: Run) -> bool:
    return run.entered_at is not None and run.current.canary is not None and not run.won


def _guess(run: Run, scene: LookContext, wait: Blocker) -> float | None:
    if not (wait.finding and wait.units):
        return None
    metric, estimate, needed = wait.finding.metric, wait.finding.estimate, wait.units()
    have, growth = estimate.candidate_units if estimate else 0, growth_of(run, scene)
    if growth and metric.outcome:
        seconds = growth.seconds_until(needed)
        return None if seconds is None else max(seconds + metric.outcome.window, 1.0)
    if growth and have and not metric.prometheus:
        return growth.seconds_until(needed * enrolled(scene) / have)
    age = scene.now - scene.entered_at
    return Growth(0, have, age).seconds_until(needed) if age > 0 else None
