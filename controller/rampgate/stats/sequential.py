"""Tests and bounds that stay valid however often they are looked at."""

import math


def log_likelihood_ratio(gain: float, variance: float, effect: float) -> float:
    """Wald's statistic for a gain of `effect` against none. 0, which decides nothing, while
    there is no variance."""
    return effect * (gain - effect / 2) / variance if variance > 0 else 0.0


def win_level(alpha: float) -> float:
    return math.log(2 / alpha)


def futility_level(power: float) -> float:
    return math.log(1 - power)


def radius(variance: float, margin: float, alpha: float) -> float:
    """The reach of a one-sided normal-mixture confidence sequence, tightest for differences
    near the margin. Infinite while there is no variance."""
    if margin <= 0:
        raise ValueError("a margin must be above zero")
    x = 4 * margin * margin / variance if variance > 0 else 0.0
    if not 0 < x < math.inf:
        return math.inf
    return math.sqrt(2 * variance * (1 + 1 / x) * math.log1p(math.sqrt(1 + x) / (2 * alpha)))


def upper_bound(
    harm: float, variance: float, margin: float, units: float, alpha: float, spread: float = 1.0
) -> float:
    """The most harm that the evidence allows.

    Harm may fall on a few units that have not come yet, and then the observed variance knows
    nothing of it. So add the variance of those that a candidate at the margin would have shown,
    had each been harmed by the whole `spread`.
    """
    unseen = max(margin - harm, 0.0) * spread / units
    return harm + radius(variance + unseen, margin, alpha)
