"""The truth of a simulation: how each metric behaves in each arm, and the values that it gives."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray
from scipy.special import betainc, betaincinv, ndtr, ndtri

from rampgate.simulate.traffic import Bursts, TrafficModel, fractions
from rampgate.spec.metrics import Metric
from rampgate.stats.accumulate import Floats, Ints

LATENCY_SIGMA = 0.5
"""Latency is lognormal, with its p95 at 2.3 times its median."""
INCIDENT_ERRORS = 0.05
INCIDENT_SLOWDOWN = 1.5
_TREND_START, _TREND_SECONDS = 0.7, 3600.0
_DRIFT_PERIOD = 5400.0

_KINDS = 2048
"""Units come in this many equally common kinds, from the lowest expected value to the highest."""
_EDGES = np.linspace(0, 1, _KINDS + 1)
_NORMAL = ndtri((_EDGES[1:] + _EDGES[:-1]) / 2)


@dataclass(frozen=True, slots=True)
class Baseline:
    """How stable behaves on one metric."""

    value: float
    """A rate, a mean, or latency's percentile in milliseconds."""
    deviation: float = 0.0
    """The standard deviation of one value of a mean."""
    coverage: float = 1.0
    """The share of requests, or for an outcome of units, that give a value."""


@dataclass(frozen=True, slots=True)
class Scenario:
    name: str
    description: str = ""
    changes: Mapping[str, float] = field(default_factory=dict)
    """By metric: the candidate's value minus stable's."""
    concentrated: bool = False
    """A rate's harm falls on a few units, whose every request goes wrong."""
    incident: tuple[float, float] | None = None
    """From when until when both arms fail more and answer more slowly."""
    trend: bool = False
    """Base rates climb from 70% to 100% of themselves in the first hour."""
    lost: float = 0.0
    """The share of the candidate's units whose evidence goes missing."""


def slow_share(metric: Metric, percentile: float, threshold: float) -> float:
    """The share of requests slower than the threshold, given the metric's percentile."""
    return float(ndtr(_median_over(metric, percentile, threshold) / LATENCY_SIGMA))


def _median_over(metric: Metric, percentile: float, threshold: float) -> float:
    assert metric.latency
    above_median = LATENCY_SIGMA * ndtri(metric.latency.percentile / 100)
    return float(np.log(percentile / threshold) - above_median)


class MetricDistribution:
    """One metric in one scenario. A unit is of the same kind whichever version serves it."""

    def __init__(
        self,
        metric: Metric,
        baseline: Baseline,
        threshold: float | None,
        scenario: Scenario,
        traffic: TrafficModel,
    ) -> None:
        self.metric, self._baseline, self._threshold = metric, baseline, threshold
        self._scenario, self._traffic = scenario, traffic
        self._correlation = traffic.correlation if traffic.units and not metric.outcome else 0.0
        change = scenario.changes.get(metric.name, 0.0)
        self._expected = np.array(
            [[self._by_kind(by, struck) for by in (0.0, change)] for struck in (False, True)]
        )
        self._means: list[list[float]] = self._expected.mean(axis=2).tolist()
        self.coverage, self.incident = baseline.coverage, scenario.incident

    def draw(
        self, rng: np.random.Generator, salt: int, bursts: Bursts, candidate: NDArray[np.bool_]
    ) -> tuple[Floats, Floats]:
        """How many values each burst gives, and their total. The salt is the run's own."""
        start, end = self._scenario.incident or (0, 0)
        struck = (bursts.time >= start) & (bursts.time < end)
        kind = (fractions(salt, bursts.unit) * _KINDS).astype(np.intp)
        expected = self._expected.ravel()[(struck * 2 + candidate) * _KINDS + kind]
        n, shift = self._counts(rng, bursts), self._shift(salt, bursts.time)
        if self.metric.is_rate:
            room = max(self._means[0][0], 1 - self._means[0][0])  # Keeps a chance within 0 to 1.
            chance = expected + shift * expected * (1 - expected) / room
            return n.astype(float), rng.binomial(n, np.clip(chance, 0, 1)).astype(float)
        return n.astype(float), self._totals(rng, n, expected * (1 + shift))

    def moments(self, candidate: bool, struck: float) -> tuple[float, float]:
        """The mean and the variance of one value, if this share of them came in the incident."""
        mean = (1 - struck) * self._means[0][candidate] + struck * self._means[1][candidate]
        return mean, mean * (1 - mean) if self.metric.is_rate else self._baseline.deviation**2

    def _counts(self, rng: np.random.Generator, bursts: Bursts) -> Ints:
        asked = np.ones_like(bursts.size) if self.metric.outcome else bursts.size
        return asked if self.coverage == 1 else rng.binomial(asked, self.coverage)

    def _shift(self, salt: int, time: Floats) -> Floats:
        """By what share of itself the base rate is off at these times."""
        size, phase = fractions(salt, np.array([-1, -2]))
        least, most = self._traffic.drift
        wave = np.sin((2 * np.pi * (time / _DRIFT_PERIOD + phase)).astype(np.float32))
        shift: Floats = (least + size * (most - least)) * wave
        if self._scenario.trend:
            shift -= (1 - _TREND_START) * np.maximum(1 - time / _TREND_SECONDS, 0)
        return shift

    def _totals(self, rng: np.random.Generator, n: Ints, expected: Floats) -> Floats:
        """Values of a positive mean are gamma-distributed, and others normally."""
        mean, deviation = self._baseline.value, self._baseline.deviation
        within = deviation**2 * (1 - self._correlation)
        if mean <= 0 or expected.min(initial=1) <= 0:
            return np.asarray(rng.normal(n * expected, np.sqrt(within * n)))
        shape: float = (mean**2 + self._correlation * deviation**2) / within
        return rng.gamma(n * shape, expected / shape)

    def _by_kind(self, change: float, struck: bool) -> Floats:
        """Each kind of unit's expected value."""
        value = self._baseline.value + change
        if self._threshold is not None:
            return self._slow_by_kind(value * (INCIDENT_SLOWDOWN if struck else 1), self._threshold)
        if not self.metric.is_rate:
            return self._means_by_kind(value)
        rates = _rates_by_kind(min(max(value, 0), 1), self._correlation)
        if self._scenario.concentrated and change:
            rates = _concentrated(_rates_by_kind(self._baseline.value, self._correlation), change)
        return rates + (1 - rates) * INCIDENT_ERRORS if struck and self.metric.errors else rates

    def _slow_by_kind(self, percentile: float, threshold: float) -> Floats:
        centre = _median_over(self.metric, percentile, threshold) / LATENCY_SIGMA
        own = np.sqrt(self._correlation) * _NORMAL
        return np.asarray(ndtr((centre + own) / np.sqrt(1 - self._correlation)))

    def _means_by_kind(self, mean: float) -> Floats:
        between = np.sqrt(self._correlation) * self._baseline.deviation
        if mean <= 0 or self._baseline.value <= 0:
            return np.asarray(mean + between * _NORMAL)
        factors = np.exp(np.sqrt(np.log1p((between / self._baseline.value) ** 2)) * _NORMAL)
        return np.asarray(mean * factors / factors.mean())


def _rates_by_kind(rate: float, correlation: float) -> Floats:
    """Units' own rates follow a beta distribution. Each kind gets the exact mean of its part."""
    if not (correlation and 0 < rate < 1):
        return np.full(_KINDS, rate)
    a, b = rate * (1 / correlation - 1), (1 - rate) * (1 / correlation - 1)
    below = rate * betainc(a + 1, b, betaincinv(a, b, _EDGES))
    return np.asarray(np.clip(np.diff(below) * _KINDS, 0, 1))


def _concentrated(rates: Floats, change: float) -> Floats:
    """The kinds that were best off go all the way to the other end, until the mean has moved."""
    if change < 0:
        return 1 - _concentrated(1 - rates[::-1], -change)[::-1]
    room = 1 - rates
    return rates + np.clip(change * _KINDS - (np.cumsum(room) - room), 0, room)
