"""`rampgate simulate`: many seeded runs of a policy, each through the live `look`."""

import math
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from importlib.resources import files
from multiprocessing import get_context
from zlib import crc32

import numpy as np
from jinja2 import Environment, StrictUndefined

from rampgate.decision.conclude import trusted_judges
from rampgate.decision.look import Look, look
from rampgate.errors import UserError
from rampgate.evidence.cohort_sums import CohortSums
from rampgate.evidence.look_context import Evidence
from rampgate.messages import numbers
from rampgate.routing import Allocation, allocation_of
from rampgate.simulate.assumptions import Assumptions
from rampgate.simulate.expected_sums import Diffusion, ExpectedSums
from rampgate.simulate.sampled_cohort import SampledCohort
from rampgate.simulate.sampled_rows import MOST_ROWS
from rampgate.simulate.scenarios import Scenario, ServiceModel
from rampgate.simulate.traffic import TrafficModel
from rampgate.spec.base import Model
from rampgate.spec.quantities import roughly
from rampgate.spec.reasons import Reason
from rampgate.spec.state import CANDIDATE, Run

_ENDINGS = ("promote", "rollback", "stop")
_RUNS_A_JOB = 10
_WORTH_PROCESSES = 200
_LEAST_BLOCK = 4000
"""Bursts drawn at once. Blocks then double, so a run wastes at most half of what it draws."""
_LOOK_GROWTH = 0.15


@dataclass(frozen=True, slots=True)
class RunResult:
    decision: str
    reason: Reason
    seconds: float
    stage: int
    exposed: int
    """The units that the candidate served."""
    alarm: int | None
    """The units in both arms when the sample-ratio alarm first rang."""


class Spread(Model):
    mean: float
    median: float
    p90: float


class ScenarioResult(Model):
    scenario: str
    description: str
    runs: int
    verdicts: dict[str, float]
    """The shares of the runs that ended in promote, rollback and stop."""
    reasons: dict[str, float]
    units_exposed: Spread
    """Those that the candidate served before the run ended."""
    seconds: Spread


class Simulation(Model):
    seed: int
    requests_per_minute: float
    units: int | None
    scenarios: tuple[ScenarioResult, ...]
    assumed: tuple[str, ...]
    not_modelled: tuple[str, ...]

    @property
    def summary(self) -> str:
        users = f" from {self.units:,} users" if self.units else ""
        rate = numbers.number(self.requests_per_minute)
        runs = numbers.counted(self.scenarios[0].runs, "run")
        return f"{runs} a scenario, at {rate} requests a minute{users}, seed {self.seed}."


def simulate(
    assumptions: Assumptions,
    traffic: TrafficModel,
    scenarios: Sequence[Scenario],
    runs: int,
    seed: int,
    advance: Callable[[int], None],
) -> Simulation:
    """`advance` hears of each few runs as they end."""
    results: dict[str, list[RunResult]] = {scenario.name: [] for scenario in scenarios}
    services = [ServiceModel(assumptions, traffic, scenario) for scenario in scenarios]
    for name, some in run_in_parallel(services, runs, seed):
        results[name] += some
        advance(len(some))
    return Simulation(
        seed=seed,
        requests_per_minute=traffic.requests_per_minute,
        units=traffic.units,
        scenarios=tuple(_summarise(scenario, results[scenario.name]) for scenario in scenarios),
        assumed=assumptions.assumed,
        not_modelled=assumptions.not_modelled,
    )


def run_in_parallel(
    services: Sequence[ServiceModel], runs: int, seed: int
) -> Iterator[tuple[str, list[RunResult]]]:
    """A run's chance comes from the seed, its scenario's name and its number alone, so the result
    depends neither on the other scenarios nor on how many processes share the work."""
    chunks = [range(runs)[start : start + _RUNS_A_JOB] for start in range(0, runs, _RUNS_A_JOB)]
    jobs = [(service, chunk) for service in services for chunk in chunks]
    if runs * len(services) < _WORTH_PROCESSES:
        yield from map(partial(run_job, seed), jobs)
        return
    pool = ProcessPoolExecutor(min(os.cpu_count() or 1, 16), get_context("spawn"))
    try:
        yield from pool.map(partial(run_job, seed), jobs)
    finally:
        pool.shutdown(cancel_futures=True)


def run_job(seed: int, job: tuple[ServiceModel, range]) -> tuple[str, list[RunResult]]:
    service, chunk = job
    name = service.scenario.name
    generators = (np.random.default_rng([seed, crc32(name.encode()), number]) for number in chunk)
    return name, [SimulatedRun(service, rng).play() for rng in generators]


def _summarise(scenario: Scenario, runs: Sequence[RunResult]) -> ScenarioResult:
    decisions = Counter(run.decision for run in runs)
    reasons = Counter(run.reason for run in runs)
    return ScenarioResult(
        scenario=scenario.name,
        description=scenario.description,
        runs=len(runs),
        verdicts={ending: decisions[ending] / len(runs) for ending in _ENDINGS},
        reasons={reason: count / len(runs) for reason, count in reasons.most_common()},
        units_exposed=_spread([run.exposed for run in runs]),
        seconds=_spread([run.seconds for run in runs]),
    )


def _spread(values: Sequence[float]) -> Spread:
    median, p90 = np.percentile(values, [50, 90]).tolist()
    return Spread(mean=float(np.mean(values)), median=median, p90=p90)


def chart_of(simulation: Simulation, title: str) -> str:
    """One SVG picture: how each scenario's runs ended, the users exposed and the time."""
    source = files("rampgate.simulate").joinpath("chart.svg.j2").read_text(encoding="utf-8")
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    return environment.from_string(source).render(
        simulation=simulation,
        title="".join(filter(str.isprintable, title)),
        roughly=roughly,
        counted="{:,.0f}".format,
    )


class SimulatedRun:
    """A cohort's requests are drawn until it is large, and then it goes on as a `Diffusion`."""

    def __init__(self, service: ServiceModel, rng: np.random.Generator) -> None:
        self._service = service
        self._rng = rng
        self._salt = int(rng.integers(2**62))
        self._expected = ExpectedSums(service)
        self._samples: dict[str, SampledCohort] = {}
        self._diffusions: dict[str, Diffusion] = {}
        self._cohorts: dict[str, CohortSums] = {}
        self._evidence = Evidence(self._cohorts, judges=trusted_judges(service.assumptions.plan))
        self._now = 0.0
        self._alarm: int | None = None

    def play(self) -> RunResult:
        last = look(self._service.assumptions.new_run(), self._evidence, 0.0)
        while last.decision.kind not in _ENDINGS:
            last = self._play_stage(last.run)
        kind, reason = last.decision.kind, last.decision.reason
        return RunResult(kind, reason, self._now, last.run.stage, self._exposed(), self._alarm)

    def _play_stage(self, run: Run) -> Look:
        allocation = allocation_of(run)
        assert allocation, "only shadow and canary stages are simulated"
        cohort = allocation.cohort
        self._expected.enrol(allocation, self._now)
        if cohort not in self._samples:
            self._samples[cohort] = SampledCohort(self._service, self._rng, self._salt)
        for now, sums in self._sums_by_look(run, allocation):
            self._now = now
            self._cohorts[cohort] = sums
            last = look(run, self._evidence, now)
            if self._alarm is None and last.decision.reason == Reason.SAMPLE_RATIO_MISMATCH:
                self._alarm = sum(sums.enrolled.values())
            if last.decision.kind in _ENDINGS or last.entered:
                break
            run = last.run
        self._samples[cohort].cut(self._now)
        return last

    def _sums_by_look(self, run: Run, allocation: Allocation) -> Iterator[tuple[float, CohortSums]]:
        cohort = allocation.cohort
        sample = self._samples[cohort]
        times = self._look_times(run, allocation)
        while not self._is_large(sample):
            looks = self._next_block(run, times, len(sample.visits.time))
            sample.extend(allocation, self._now, looks[-1])
            yield from zip(looks, sample.sums_by_look(np.array(looks)), strict=True)
        if cohort not in self._diffusions:
            sums = self._cohorts[cohort]
            self._diffusions[cohort] = Diffusion(self._expected, cohort, sums, self._now, self._rng)
        yield from ((now, self._diffusions[cohort].cohort_sums(now)) for now in times)

    def _is_large(self, sample: SampledCohort) -> bool:
        """By the bursts that the candidate has had, and those of all arms together."""
        if self._service.scenario.look_every:
            return False
        served = int((sample.visits.arm == CANDIDATE).sum())
        return served >= 1200 or (served >= 300 and len(sample.visits.arm) >= 30_000)

    def _next_block(self, run: Run, times: Iterator[float], drawn: int) -> list[float]:
        """The next looks, up to where the stage is likely to end."""
        if 8 * drawn > MOST_ROWS:
            raise UserError(
                f"the candidate got too few of {drawn:,} bursts of requests to simulate; "
                "`rampgate plan` works at any share"
            )
        span = max(_LEAST_BLOCK, drawn) / self._service.traffic.bursts_per_second
        end = min([self._now + span, *(end for end in _timers(run) if end > self._now)])
        looks = [next(times)]
        while looks[-1] < end:
            looks.append(next(times))
        return looks

    def _look_times(self, run: Run, allocation: Allocation) -> Iterator[float]:
        """Looks are no closer than it takes the candidate to get two bursts, and there is one just
        as the stage's time is up."""
        now = entered = self._now
        two_bursts = 2 / (self._service.traffic.bursts_per_second * allocation.slices[0].end)
        least = max(run.plan.interval, two_bursts)
        timers = _timers(run)
        while True:
            step = self._service.scenario.look_every or max(least, _LOOK_GROWTH * (now - entered))
            # Sixteenths add up with no rounding.
            now = math.ceil(16 * min([now + step, *(end for end in timers if end > now)])) / 16
            yield now

    def _exposed(self) -> int:
        live = {name: sample.visits for name, sample in self._samples.items() if not sample.shadow}
        if live.keys() & self._diffusions.keys():
            return round(self._expected.exposed(self._now))
        served = [visits.unit[visits.arm == CANDIDATE] for visits in live.values()]
        return len(np.unique(np.concatenate(served))) if served else 0


def _timers(run: Run) -> tuple[float, float]:
    """When the stage's time is up, and the deadline."""
    return (run.entered_at or 0) + run.current.step.duration, run.plan.deadline
