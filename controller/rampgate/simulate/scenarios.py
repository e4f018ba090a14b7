"""Scenarios: how a candidate differs from stable, and the values that each metric then gives."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri

from rampgate.errors import UserError
from rampgate.simulate.assumptions import (
    INCIDENT_ERRORS,
    INCIDENT_SLOWDOWN,
    QUANTILES,
    Assumptions,
    Baseline,
)
from rampgate.simulate.traffic import Bursts, TrafficModel, fractions
from rampgate.spec.quantities import Amount, roughly
from rampgate.stats.accumulate import Floats, Ints

GOOD_GAIN = 1.5
"""A good candidate gains this many times the primary's effect."""
BAD_HARM = 2.5
"""A bad one is worse by this many margins."""
_TREND_START = 0.7
_TREND_SECONDS = 3600.0
_DRIFT_PERIOD = 5400.0
_LEAST_CHANCE = 1e-12
HEAVY_CALLER = 2**40 - 1
"""Its number as a unit."""


@dataclass(frozen=True, slots=True)
class HeavyCaller:
    """One unit that is in its arm from the first stage, on top of the other traffic."""

    arm: int
    requests_per_minute: float
    failing: float = 0.0
    """The share of its requests that fail, and so give no other metric a value."""
    at_fault: bool = False
    """Its failures have a 4xx status."""


@dataclass(frozen=True, slots=True)
class Scenario:
    name: str
    description: str = ""
    changes: Mapping[str, float] = field(default_factory=dict)
    """By metric: the candidate's value minus stable's."""
    concentrated: bool = False
    """A rate's harm falls on a few units, whose every request goes wrong."""
    incident: tuple[float, float] = (0, 0)
    """From when until when both arms fail more and answer more slowly."""
    trend: bool = False
    """Base rates climb from 70% to 100% of themselves in the first hour."""
    lost: float = 0.0
    """The share of the candidate's units whose evidence goes missing."""
    abandoned: tuple[float, float] = (0, 0)
    """The shares of stable's and the candidate's requests whose clients leave, before they are
    slow. They give no metric a value."""
    heavy_caller: HeavyCaller | None = None
    latency_moves: tuple[float, float] = (0, 1)
    """From when on, and by what factor, both arms' latency is off the frozen baseline."""
    look_every: float | None = None
    """Seconds between looks, with every request drawn however many there are, and all the
    evidence that a live look has. Without it, looks grow further apart as a stage goes on, a large
    cohort goes on as a `Diffusion`, and there are no windows, histograms, endings or heaviest
    units, which the three fields above need."""


def default_scenarios(assumptions: Assumptions) -> list[Scenario]:
    plan, baselines = assumptions.plan, assumptions.baselines
    gain = {}
    scenarios = [Scenario("aa", "no difference")]
    if plan.primary and plan.primary.must_win:
        gain = {plan.primary.name: baselines[plan.primary.name].worse_by(-GOOD_GAIN)}
        scenarios.append(Scenario("good", _describe(assumptions, gain), gain))
    for name, baseline in baselines.items():
        if baseline.metric.margin:
            harm = {name: baseline.worse_by(BAD_HARM)}
            description = ("good, but " if gain else "") + _describe(assumptions, harm)
            scenarios.append(Scenario(f"bad:{name}", description, gain | harm))
    length = sum(stage.step.duration for stage in plan.stages) or plan.deadline / 4
    start, end = length / 3, length / 1.5
    description = (
        f"{'good' if gain else 'no difference'}; from {roughly(start)} to {roughly(end)} both "
        f"arms have +{INCIDENT_ERRORS * 100:g} pp errors and {INCIDENT_SLOWDOWN:g}x latency"
    )
    return [*scenarios, Scenario("incident", description, gain, incident=(start, end))]


def custom_scenario(assumptions: Assumptions, amounts: dict[str, Amount]) -> Scenario:
    if unknown := amounts.keys() - assumptions.baselines.keys():
        names = ", ".join(assumptions.baselines)
        raise UserError(f"--change: {min(unknown)} is no metric here; choose from {names}")
    changes = {}
    for name, stable in assumptions.baselines.items():
        if amount := amounts.get(name):
            change = changes[name] = amount.absolute(stable.value) or 0.0
            if not stable.can_change_in(amount.unit) or change != stable.possible(change):
                raise UserError(f"--change: {name} cannot change by {amount} from {stable.value:g}")
    return Scenario("custom", _describe(assumptions, changes), changes)


def _describe(assumptions: Assumptions, changes: dict[str, float]) -> str:
    stable = assumptions.baselines
    return ", ".join(f"{name} {stable[name].describe_change(by)}" for name, by in changes.items())


class ServiceModel:
    """A service in one scenario: all that its runs share."""

    def __init__(self, assumptions: Assumptions, traffic: TrafficModel, scenario: Scenario) -> None:
        self.assumptions = assumptions
        self.traffic = traffic
        self.scenario = scenario
        self.distributions = [
            MetricDistribution(baseline, traffic, scenario)
            for baseline in assumptions.baselines.values()
        ]
        errors = (index for index, each in enumerate(self.distributions) if each.metric.errors)
        self.errors_index = next(errors, None)
        self._leaving: Floats | None = None
        """Each quantile's chance of abandoning a request, on stable and then on the candidate."""
        if any(scenario.abandoned):
            assert self.errors_index is not None, "only an errors guardrail sees clients leave"
            rate = self.distributions[self.errors_index].baseline
            changes = (share - rate.value for share in scenario.abandoned)
            self._leaving = np.concatenate(
                [rate.by_quantile(change, traffic.correlation, False, False) for change in changes]
            )

    def draw_abandoned(
        self, rng: np.random.Generator, salt: int, bursts: Bursts, candidate: NDArray[np.bool_]
    ) -> Floats:
        """How many of each burst's requests. Some units are less patient than others."""
        if self._leaving is None:
            return np.zeros(len(bursts.size))
        quantile = _quantiles(salt + (len(self.distributions) << 41), bursts.unit)
        chance = self._leaving[candidate * QUANTILES + quantile]
        return rng.binomial(bursts.size, chance).astype(float)


class MetricDistribution:
    """One metric in one scenario. A unit is in the same quantile whichever version serves it."""

    def __init__(self, baseline: Baseline, traffic: TrafficModel, scenario: Scenario) -> None:
        self.baseline = baseline
        self.metric = baseline.metric
        self._traffic = traffic
        self._scenario = scenario
        repeats = traffic.units and not self.metric.source.once_per_unit
        self._correlation = traffic.correlation if repeats else 0.0
        level = scenario.latency_moves[1] if self.metric.latency else 1
        changes = [0.0, scenario.changes.get(self.metric.name, 0.0)]
        moved = [(baseline.value + change) * level - baseline.value for change in changes]
        expected = [
            baseline.by_quantile(change, self._correlation, incident, scenario.concentrated)
            for period in ([changes] if level == 1 else [changes, moved])
            for incident in (False, True)
            for change in period
        ]
        self._expected = np.concatenate(expected)
        """Each quantile of each arm, then the same in the incident, and then all that again if
        latency moves."""
        self._moves_at = None if level == 1 else scenario.latency_moves[0]
        self._means: list[float] = np.mean(expected, axis=1).tolist()

    def mean(self, arm: int, in_incident: float) -> float:
        """That of one value, if this share of them came in the incident."""
        return (1 - in_incident) * self._means[arm] + in_incident * self._means[2 + arm]

    def expected(self, salt: int, bursts: Bursts, candidate: NDArray[np.bool_]) -> Floats:
        """The mean of each burst's values. The salt is the run's own."""
        start, end = self._scenario.incident
        period = ((bursts.time >= start) & (bursts.time < end)).astype(np.intp)
        if self._moves_at is not None:
            period += 2 * (bursts.time >= self._moves_at)
        place = (period * 2 + candidate) * QUANTILES + _quantiles(salt, bursts.unit)
        expected: Floats = self._expected[place]
        shift = self._shift(salt, bursts.time)
        if not self.metric.is_rate:
            return expected * (1 + shift)
        room = max(self._means[0], 1 - self._means[0])  # Keeps a chance within 0 to 1.
        expected = np.clip(expected + shift * expected * (1 - expected) / room, 0, 1)
        if (caller := self._scenario.heavy_caller) and caller.failing and self.metric.errors:
            expected[bursts.unit == HEAVY_CALLER] = caller.failing
        return expected

    def draw(
        self, rng: np.random.Generator, bursts: Bursts, expected: Floats
    ) -> tuple[Floats, Floats]:
        """How many values each burst gives, and their total."""
        n = np.minimum(bursts.size, 1) if self.metric.source.once_per_unit else bursts.size
        if self.baseline.coverage < 1:
            n = rng.binomial(n, self.baseline.coverage)
        if (caller := self._scenario.heavy_caller) and not self.metric.errors:
            n = n - rng.binomial(n, caller.failing * (bursts.unit == HEAVY_CALLER))
        if not self.metric.is_rate:
            return n.astype(float), self._draw_numbers(rng, n, expected)
        return n.astype(float), rng.binomial(n, expected).astype(float)

    def draw_milliseconds(
        self, rng: np.random.Generator, n: Floats, slow: Floats, chance: Floats
    ) -> tuple[Ints, Floats]:
        """For latency: each request's burst and duration, given how many of the burst are slow."""
        burst = np.repeat(np.arange(len(n)), n.astype(np.intp))
        is_slow = np.arange(len(burst)) < (np.cumsum(n) - n + slow)[burst]
        chance = np.clip(chance, _LEAST_CHANCE, 1 - _LEAST_CHANCE)
        own = chance[burst]
        place = rng.uniform(_LEAST_CHANCE, 1 - _LEAST_CHANCE, len(burst))
        slower = np.where(is_slow, place * own, 1 - place * (1 - own))
        sigmas = ndtri(chance)[burst] - ndtri(np.minimum(slower, 1 - _LEAST_CHANCE))
        threshold, latency = self.baseline.limit.threshold, self.metric.latency
        assert threshold and latency
        # Two points fix stable's lognormal: its percentile, and its share beyond the threshold.
        apart = ndtri(1 - self.baseline.mean) - ndtri(latency.percentile / 100)
        sigma = np.log(threshold / self.baseline.value) / apart
        return burst, threshold * np.exp(sigma * np.sqrt(1 - self._correlation) * sigmas)

    def _shift(self, salt: int, time: Floats) -> Floats:
        """By what share of itself the base rate is off at these times."""
        size, phase = fractions(salt, np.array([-1, -2]))
        least, most = self._traffic.drift
        wave = np.sin((2 * np.pi * (time / _DRIFT_PERIOD + phase)).astype(np.float32))
        shift: Floats = (least + size * (most - least)) * wave
        if self._scenario.trend:
            shift -= (1 - _TREND_START) * np.maximum(1 - time / _TREND_SECONDS, 0)
        return shift

    def _draw_numbers(self, rng: np.random.Generator, n: Ints, expected: Floats) -> Floats:
        """Values of a positive mean are gamma-distributed, and others normally."""
        mean, deviation = self.baseline.value, self.baseline.deviation
        within = deviation**2 * (1 - self._correlation)
        if mean <= 0 or expected.min(initial=1) <= 0:
            return np.asarray(rng.normal(n * expected, np.sqrt(within * n)))
        shape: float = (mean**2 + self._correlation * deviation**2) / within
        return rng.gamma(n * shape, expected / shape)


def _quantiles(salt: int, unit: Ints) -> Ints:
    return (fractions(salt, unit) * QUANTILES).astype(np.int64)
