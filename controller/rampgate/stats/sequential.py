"""Tests and bounds that stay valid however often they are looked at.

Those on an estimate are normal approximations. Those on which arm each event fell in are exact: if
the arms are alike, an event is the candidate's with a known chance. An e-value bets against that at
several odds, and Ville's inequality says that it ever reaches 1/a with a chance of at most a.
"""

import math
from collections.abc import Iterable, Sequence

TRIPWIRE_ODDS = (1.5, 2.0, 4.0, 8.0, 32.0, 128.0)

PREFERENCE_ODDS = (1.02, 1.05, 1.1, 1.25, 2.0)

IMBALANCE_ODDS = (*PREFERENCE_ODDS, *(1 / odds for odds in PREFERENCE_ODDS))

SAMPLE_RATIO_ALARM = math.log(1000)

Events = tuple[float, float, float]
"""The chance that an event is the candidate's, how many were, and how many there were in all."""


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


def log_e(events: Sequence[Events], odds: Iterable[float]) -> float:
    logs = []
    for theta in odds:
        total = 0.0
        log_theta = math.log(theta)
        for chance, hits, count in events:
            total += hits * log_theta - count * math.log1p(chance * (theta - 1))
        logs.append(total)
    top = max(logs)
    return top + math.log(sum([math.exp(log - top) for log in logs]) / len(logs))


def log_tripwire(events: Sequence[Events]) -> float:
    """Evidence that bad events favour the candidate."""
    return log_e(events, TRIPWIRE_ODDS)


def log_preference(wins: float, losses: float) -> float:
    """Evidence that a fair vote would not have given so many wins."""
    return log_e([(0.5, wins, wins + losses)], PREFERENCE_ODDS)


def sample_ratio_alarm(control: float, candidate: float, split: float = 0.5) -> bool:
    """Whether the arms' numbers of units are further from the planned split than chance allows."""
    units = control + candidate
    # The log of the e-value never exceeds the chi-square statistic, which is far cheaper.
    if (candidate - units * split) ** 2 <= SAMPLE_RATIO_ALARM * units * split * (1 - split):
        return False
    return log_e([(split, candidate, units)], IMBALANCE_ODDS) >= SAMPLE_RATIO_ALARM
