"""Who sends requests, and when.

Units differ in how active they are, and send their requests in bursts. No table of units is kept:
what is particular to a unit comes from a hash of its number, so a billion cost as much as ten.
"""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from scipy.special import ndtr

from rampgate.stats.accumulate import Floats, Ints

_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(61)


@dataclass(frozen=True, slots=True)
class Bursts:
    """In order of time. A burst's requests are taken to arrive together."""

    time: Floats
    unit: Ints
    size: Ints


@dataclass(frozen=True, slots=True)
class TrafficModel:
    requests_per_minute: float
    units: int | None
    """None where every request is a unit of its own."""
    spread: float = 1.25
    """The sigma of the units' lognormal activity. At 1.25 the busiest tenth send half."""
    burst: float = 3.0
    """The mean number of requests in a burst."""
    correlation: float = 0.1
    """Between two values of one metric from one unit."""
    drift: tuple[float, float] = (0.03, 0.10)
    """Each base rate wanders up and down by a share of itself in this range."""
    swing: float = 0.0
    """The volume rises and falls by this share of itself, once in `period` seconds."""
    period: float = 3600.0

    @property
    def bursts_per_second(self) -> float:
        return self.requests_per_minute / 60 / (self.burst if self.units else 1)

    def draw(self, rng: np.random.Generator, start: float, end: float) -> Bursts:
        peak = self.bursts_per_second * (1 + self.swing)
        time = np.sort(rng.uniform(start, end, rng.poisson(peak * (end - start))))
        if self.swing:
            volume = 1 + self.swing * np.sin(2 * np.pi * time / self.period)
            time = time[rng.uniform(0, 1 + self.swing, len(time)) < volume]
        if self.units is None:
            return Bursts(time, rng.integers(2**40, size=len(time)), np.ones(len(time), np.int64))
        # Picking units in proportion to a lognormal activity shifts its normal by sigma.
        rank = ndtr(rng.normal(self.spread, 1, len(time)))
        unit = np.minimum((rank * self.units).astype(np.int64), self.units - 1)
        return Bursts(time, unit, rng.geometric(1 / self.burst, len(time)))

    @lru_cache(maxsize=4096)  # noqa: B019 - a process has few kinds of traffic.
    def expected(self, seconds: float) -> tuple[float, float, float]:
        """In this time: the different units, their requests, and the squares of each one's."""
        bursts = self.bursts_per_second * seconds
        if self.units is None:
            return bursts, bursts, bursts
        activity = np.exp(self.spread * _NODES - self.spread**2 / 2)
        met = float(-np.expm1(-activity * bursts / self.units) @ _WEIGHTS / _WEIGHTS.sum())
        requests = bursts * self.burst
        returning = requests**2 * float(np.exp(self.spread**2)) / self.units
        return self.units * met, requests, requests * (2 * self.burst - 1) + returning


def fractions(salt: int, unit: Ints) -> Floats:
    """For each unit a number in [0, 1) that only the salt changes: the SplitMix64 mixer."""
    mixed = (unit.view(np.uint64) + np.uint64(salt)) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed ^= mixed >> np.uint64(shift)
        mixed *= np.uint64(factor)
    return (mixed >> np.uint64(11)) / 2.0**53
