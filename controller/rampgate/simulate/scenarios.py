"""Scenarios: how a candidate differs from stable, and the values that each metric then gives."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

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
    look_every: float | None = None
    """Seconds between looks, with every request drawn however many there are. Without it, looks
    grow further apart as a stage goes on, and a large cohort goes on as a `Diffusion`."""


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


class MetricDistribution:
    """One metric in one scenario. A unit is in the same quantile whichever version serves it."""

    def __init__(self, baseline: Baseline, traffic: TrafficModel, scenario: Scenario) -> None:
        self.baseline = baseline
        self.metric = baseline.metric
        self._traffic = traffic
        self._scenario = scenario
        repeats = traffic.units and not self.metric.source.once_per_unit
        self._correlation = traffic.correlation if repeats else 0.0
        expected = [
            baseline.by_quantile(change, self._correlation, incident, scenario.concentrated)
            for incident in (False, True)
            for change in (0.0, scenario.changes.get(self.metric.name, 0.0))
        ]
        self._expected = np.concatenate(expected)
        """Each quantile of each arm, and then the same in the incident."""
        self._means: list[float] = np.mean(expected, axis=1).tolist()

    def mean(self, arm: int, in_incident: float) -> float:
        """That of one value, if this share of them came in the incident."""
        return (1 - in_incident) * self._means[arm] + in_incident * self._means[2 + arm]

    def draw(
        self, rng: np.random.Generator, salt: int, bursts: Bursts, candidate: NDArray[np.bool_]
    ) -> tuple[Floats, Floats]:
        """How many values each burst gives, and their total. The salt is the run's own."""
        start, end = self._scenario.incident
        in_incident = (bursts.time >= start) & (bursts.time < end)
        quantile = (fractions(salt, bursts.unit) * QUANTILES).astype(np.intp)
        expected = self._expected[(in_incident * 2 + candidate) * QUANTILES + quantile]
        n = np.ones_like(bursts.size) if self.metric.source.once_per_unit else bursts.size
        if self.baseline.coverage < 1:
            n = rng.binomial(n, self.baseline.coverage)
        shift = self._shift(salt, bursts.time)
        if not self.metric.is_rate:
            return n.astype(float), self._draw_numbers(rng, n, expected * (1 + shift))
        room = max(self._means[0], 1 - self._means[0])  # Keeps a chance within 0 to 1.
        chance = expected + shift * expected * (1 - expected) / room
        return n.astype(float), rng.binomial(n, np.clip(chance, 0, 1)).astype(float)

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
