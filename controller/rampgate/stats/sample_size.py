"""How many units each test needs."""

import math
from functools import lru_cache
from statistics import NormalDist

from rampgate.stats.sequential import (
    radius,
    win_level,
)

LEAST_UNITS = 100
"""In each arm, before a normal approximation may pass or stop a run."""


@lru_cache(maxsize=64)
def normal_quantile(share: float) -> float:
    return NormalDist().inv_cdf(share)


def fixed_units(variance: float, effect: float, alpha: float, power: float) -> int:
    """Units an arm, for a metric whose variance in one unit is `variance`: p(1 - p) for a rate."""
    z = normal_quantile(1 - alpha / 2) + normal_quantile(power)
    return math.ceil(2 * z * z * variance / effect**2)


def units_to_clear(
    unit_variance: float,
    margin: float,
    alpha: float,
    *,
    spread: float = 1.0,
    harm: float = 0.0,
    allowed: float | None = None,
) -> float:
    """The units an arm at which `upper_bound` falls to `allowed`, by default the margin, if the
    estimate stays at `harm`. `unit_variance` is the difference's variance times the units."""
    room = (margin if allowed is None else allowed) - harm
    if room <= 0:
        return math.inf
    variance = margin * margin * _variance_for(room / margin, alpha)
    return (unit_variance + max(margin - harm, 0.0) * spread) / variance


def units_to_win(unit_variance: float, effect: float, alpha: float) -> float:
    """The units an arm at which an estimate equal to the effect wins."""
    return 2 * win_level(alpha) * unit_variance / effect**2


@lru_cache(maxsize=64)
def _variance_for(reach: float, alpha: float) -> float:
    """The variance at which `radius` is `reach`, for a margin of 1."""
    low, high = 1e-18, 1e9
    for _ in range(40):
        middle = math.sqrt(low * high)
        low, high = (middle, high) if radius(middle, 1.0, alpha) < reach else (low, middle)
    return low
