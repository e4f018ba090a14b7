"""Classic tests, valid once, at a size that was fixed beforehand."""

import math
from dataclasses import dataclass

from rampgate.stats.estimate import Adjustment, Estimate, compare, variance_of_mean
from rampgate.stats.sums import Sums


@dataclass(frozen=True, slots=True)
class FixedTest:
    """Two-sided. `z` and `p` are None where the values do not vary at all."""

    difference: float
    stderr: float
    z: float | None
    p: float | None


def fixed_test(control: Sums, candidate: Sums) -> FixedTest | None:
    """The pooled z-test for one yes-or-no value a unit, Welch's test for one number a unit, and
    the delta method for several. None until each arm has two units."""
    estimate = compare(control, candidate)
    if estimate is None or min(control.units, candidate.units) < 2:
        return None
    pooled = (control.total + candidate.total) / (control.n + candidate.n)
    adjustment = Adjustment.fit(control, candidate, pooled)
    if _yes_or_no(control) and _yes_or_no(candidate) and not adjustment:
        return _test(estimate.difference, pooled * (1 - pooled) * (1 / control.n + 1 / candidate.n))
    of_c, of_t = variance_of_mean(control, adjustment), variance_of_mean(candidate, adjustment)
    if (total := of_c + of_t) <= 0:
        return _test(estimate.difference, estimate.variance)
    inverse = (of_c / total) ** 2 / (control.units - 1) + (of_t / total) ** 2 / (
        candidate.units - 1
    )
    return _test(estimate.difference, total, degrees=1 / inverse)


def z_test(estimate: Estimate) -> FixedTest:
    """For an estimate that did not come from two plain arms."""
    return _test(estimate.difference, estimate.variance)


def sample_ratio_p(control: float, candidate: float, split: float = 0.5) -> float:
    """The chi-square test of the arms' numbers of units against the planned split."""
    if (units := control + candidate) <= 0:
        return 1.0
    return _normal_p((candidate - units * split) / math.sqrt(units * split * (1 - split)))


def _yes_or_no(arm: Sums) -> bool:
    return arm.units == arm.n and arm.y == arm.yy and not arm.origin and arm.high <= 1


def _test(difference: float, variance: float, degrees: float | None = None) -> FixedTest:
    if variance <= 0:
        return FixedTest(difference, 0.0, None, None)
    z = difference / math.sqrt(variance)
    p = _normal_p(z) if degrees is None else _student_p(z, degrees)
    return FixedTest(difference, math.sqrt(variance), z, p)


def _normal_p(z: float) -> float:
    return math.erfc(abs(z) / math.sqrt(2))


def _student_p(t: float, degrees: float) -> float:
    from scipy.special import stdtr  # Slow to import, and a sequential run never needs it.

    return 2 * float(stdtr(degrees, -abs(t)))
