"""One simulated run: traffic in, the live `look` at each moment, and how it ended."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from rampgate.decision.look import Look, look
from rampgate.errors import UserError
from rampgate.evidence.cohort_sums import CohortSums
from rampgate.routing import Allocation, allocation_of
from rampgate.simulate.assumptions import Assumptions
from rampgate.simulate.distributions import MetricDistribution
from rampgate.simulate.expected_sums import Diffusion, ExpectedSums
from rampgate.simulate.sampled_sums import MOST_ROWS, SampledCohort
from rampgate.simulate.traffic import TrafficModel
from rampgate.spec.state import CANDIDATE, Run

_GOING_ON = ("progress", "hold")
_LEAST_BLOCK = 4000
"""Bursts drawn at once. Blocks then double, so a run wastes at most half of what it draws."""
_GROWTH = 0.15
_LARGE = ((1200, 0), (300, 30_000))
"""A cohort is large once the candidate, and all arms together, have had either pair of bursts."""


@dataclass(frozen=True, slots=True)
class RunResult:
    verdict: str
    """One of promote, rollback and stop."""
    reason: str
    seconds: float
    stage: int
    exposed: int
    """The units that the candidate served."""
    alarm: int | None = None
    """The units in both arms when the sample-ratio alarm first rang."""


@dataclass(frozen=True, slots=True)
class Simulator:
    setting: Assumptions
    traffic: TrafficModel
    truths: list[MetricDistribution]
    lost: float = 0.0
    every: float | None = None
    """Seconds between looks, with every request drawn however many there are. Without it, looks
    grow further apart as a stage goes on, and a large cohort goes on as a `Diffusion`."""

    def stream(self, rng: np.random.Generator, salt: int) -> SampledCohort:
        return SampledCohort(self.setting.plan, self.truths, self.traffic, self.lost, rng, salt)

    def run(self, rng: np.random.Generator) -> RunResult:
        return _SimulatedRun(self, rng).play()


class _SimulatedRun:
    def __init__(self, simulator: Simulator, rng: np.random.Generator) -> None:
        self._simulator, self._rng, self._salt = simulator, rng, int(rng.integers(2**62))
        self._expectation = ExpectedSums(simulator.setting, simulator.traffic, simulator.truths)
        self._streams: dict[str, SampledCohort] = {}
        self._diffusions: dict[str, Diffusion] = {}
        self._cohorts: dict[str, CohortSums] = {}
        self._evidence = replace(simulator.setting.evidence(), cohorts=self._cohorts)
        self._now = 0.0
        self._alarm: int | None = None

    def play(self) -> RunResult:
        seen = look(self._simulator.setting.run(), self._evidence, 0.0)
        while seen.decision.kind in _GOING_ON:
            seen = self._stage(seen.run)
        exposed = self._exposed()
        return RunResult(
            seen.decision.kind,
            seen.decision.reason,
            self._now,
            seen.run.stage,
            exposed,
            self._alarm,
        )

    def _stage(self, run: Run) -> Look:
        trial, stage = allocation_of(run), run.stage
        assert trial, "only shadow and canary stages are simulated"
        self._expectation.enrol(trial, self._now)
        stream = self._streams.get(trial.cohort) or self._simulator.stream(self._rng, self._salt)
        self._streams[trial.cohort] = stream
        for now, ledger in self._ledgers(run, trial, stream):
            self._now, self._cohorts[trial.cohort] = now, ledger
            seen = look(run, self._evidence, now)
            if self._alarm is None and seen.decision.reason == "SampleRatioMismatch":
                self._alarm = sum(ledger.enrolled.values())
            if seen.decision.kind not in _GOING_ON or (run := seen.run).stage != stage:
                break
        stream.cut(self._now)
        return seen

    def _ledgers(
        self, run: Run, trial: Allocation, stream: SampledCohort
    ) -> Iterator[tuple[float, CohortSums]]:
        times, cohort = self._times(run, trial), trial.cohort
        while cohort not in self._diffusions:
            if self._is_large(stream):
                drawn = self._cohorts[cohort]
                self._diffusions[cohort] = Diffusion(
                    self._expectation, cohort, drawn, self._now, self._rng
                )
                break
            looks = self._block(run, times, len(stream.visits.time))
            stream.extend(trial, self._now, looks[-1])
            yield from zip(looks, stream.ledgers(np.array(looks)), strict=True)
        yield from ((now, self._diffusions[cohort].ledger(now)) for now in times)

    def _is_large(self, stream: SampledCohort) -> bool:
        served, drawn = (stream.visits.arm == CANDIDATE).sum(), len(stream.visits.arm)
        return not self._simulator.every and any(served >= a and drawn >= b for a, b in _LARGE)

    def _block(self, run: Run, times: Iterator[float], drawn: int) -> list[float]:
        """The next looks, up to where the stage is likely to end."""
        if 8 * drawn > MOST_ROWS:
            raise UserError(
                f"the candidate got too few of {drawn:,} bursts of requests to simulate; "
                "`rampgate plan` works at any share"
            )
        span = max(_LEAST_BLOCK, drawn) / self._simulator.traffic.bursts_per_second
        end = min([self._now + span, *(end for end in _ends(run) if end > self._now)])
        looks = [next(times)]
        while looks[-1] < end:
            looks.append(next(times))
        return looks

    def _times(self, run: Run, trial: Allocation) -> Iterator[float]:
        """Looks are no closer than it takes the candidate to get two bursts, and there is one just
        as the stage's time is up."""
        every, now, entered = self._simulator.every, self._now, self._now
        two_bursts = 2 / (self._simulator.traffic.bursts_per_second * trial.slices[0].end)
        least, ends = max(run.plan.interval, two_bursts), _ends(run)
        while True:
            later = now + (every or max(least, _GROWTH * (now - entered)))
            # Sixteenths add up with no rounding.
            now = math.ceil(16 * min([later, *(end for end in ends if end > now)])) / 16
            yield now

    def _exposed(self) -> int:
        live = {cohort: stream for cohort, stream in self._streams.items() if not stream.shadow}
        if live.keys() & self._diffusions.keys():
            return round(self._expectation.exposed(self._now))
        served = [stream.visits.unit[stream.visits.arm == CANDIDATE] for stream in live.values()]
        return len(np.unique(np.concatenate(served))) if served else 0


def _ends(run: Run) -> tuple[float, float]:
    return (run.entered_at or 0) + run.current.step.duration, run.plan.deadline
