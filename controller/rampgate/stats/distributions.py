"""Percentiles of a distribution, and distances between two, from counts."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Hashable, Mapping, Sequence
from itertools import accumulate
from operator import itemgetter
from typing import TypeVar

Bins = Sequence[tuple[float, float]]
"""Values with their counts, in rising order."""
Bin = TypeVar("Bin", bound=Hashable)


def count_of(bins: Bins) -> float:
    return float(sum(map(itemgetter(1), bins)))


def percentile(bins: Bins, percent: float) -> float:
    so_far = list(accumulate(map(itemgetter(1), bins)))
    return bins[bisect_left(so_far, so_far[-1] * percent / 100)][0]


def share_beyond(bins: Bins, threshold: float) -> float:
    return count_of(bins[bisect_right(bins, threshold, key=itemgetter(0)) :]) / count_of(bins)


def total_variation(a: Mapping[Bin, int], b: Mapping[Bin, int]) -> float:
    """The share of predictions that would have to change class to make the two alike."""
    n_a, n_b = sum(a.values()), sum(b.values())
    return math.fsum(abs(a.get(k, 0) / n_a - b.get(k, 0) / n_b) for k in {*a, *b}) / 2


def kolmogorov(a: Mapping[int, int], b: Mapping[int, int]) -> float:
    """The widest gap between the two shares of predictions that lie below any one cut-off."""
    n_a, n_b = sum(a.values()), sum(b.values())
    steps = (a.get(key, 0) * n_b - b.get(key, 0) * n_a for key in sorted({*a, *b}))
    return max(map(abs, accumulate(steps))) / (n_a * n_b)


def distance_noise(units: float, classes: int, alpha: float) -> float:
    """About how far sampling alone can move a distance between two samples of `units` each.

    The first term bounds what many thin classes add on average. The second has the form of the
    Dvoretzky-Kiefer-Wolfowitz bound, with alpha spread over each doubling of the sample.
    """
    doublings = 1 + math.log2(max(units, 1))
    return math.sqrt(classes / (math.pi * units)) + math.sqrt(math.log(doublings / alpha) / units)
