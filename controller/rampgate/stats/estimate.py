"""The difference between two arms and its variance, with units as the independent things."""

from collections.abc import Iterable
from dataclasses import dataclass

from rampgate.stats.sums import Sums

Counts = tuple[float, float]
"""Events, and the total that they are out of."""


@dataclass(slots=True)
class Estimate:
    control: float
    candidate: float
    difference: float
    """Candidate minus control, less what a covariate explains."""
    variance: float
    control_units: float
    candidate_units: float
    spread: float = 1.0
    """How far apart two units' means can lie, as far as is known."""

    @property
    def least_units(self) -> float:
        return min(self.control_units, self.candidate_units)

    @property
    def relative(self) -> float | None:
        return self.difference / abs(self.control) if abs(self.control) > 1e-30 else None


def compare(control: Sums, candidate: Sums, *, matched: bool = True) -> Estimate | None:
    """None while an arm is empty. `matched` says that the arms are 1:1 by design.

    Unequal arms get the delta method's variance, or the pooled one where that is larger: a small
    arm that has yet to see a rare event would otherwise claim to have no variance.
    """
    n_c, n_t = control.n, candidate.n
    if n_c <= 0 or n_t <= 0:
        return None
    mean_c = control.origin + control.y / n_c
    mean_t = candidate.origin + candidate.y / n_t
    pooled = mean_c + (mean_t - mean_c) * n_t / (n_c + n_t)
    squares = control.squares_about(pooled) + candidate.squares_about(pooled)
    difference = mean_t - mean_c
    adjustment = None
    if control.xx or candidate.xx:
        adjustment = Adjustment.fit(control, candidate, pooled)
    if adjustment:
        difference -= adjustment.shift(control, candidate)
        squares = max(squares - adjustment.explained, 0.0)
    if matched:
        variance = squares * (1 / n_t + 1 / n_c) ** 2 / 4
    else:
        each = squares / (control.units + candidate.units)
        variance = max(
            each * (control.units / n_c**2 + candidate.units / n_t**2),
            variance_of_mean(control, adjustment) + variance_of_mean(candidate, adjustment),
        )
    spread = max(control.high, candidate.high) - min(control.low, candidate.low)
    return Estimate(mean_c, mean_t, difference, variance, control.units, candidate.units, spread)


@dataclass(frozen=True, slots=True)
class Adjustment:
    """CUPED: a unit's total less `slope` times its covariate's distance from the pooled mean."""

    slope: float
    x_mean: float
    explained: float
    """The part of the pooled sum of squares that it removes."""

    @classmethod
    def fit(cls, control: Sums, candidate: Sums, pooled: float) -> "Adjustment | None":
        """None where the covariate does not vary, or a line would pass through every unit."""
        arms = (control, candidate)
        units = control.units + candidate.units
        x_mean = sum(arm.x + arm.x_origin * arm.units for arm in arms) / units
        squares = sum(arm.x_squares_about(x_mean) for arm in arms)
        if squares <= 0 or units < 10:
            return None
        products = sum(arm.products_about(pooled, x_mean) for arm in arms)
        return cls(products / squares, x_mean, products * products / squares)

    def shift(self, control: Sums, candidate: Sums) -> float:
        """The difference that the covariate alone predicts."""
        return self.slope * (self._excess(candidate) - self._excess(control))

    def squares(self, arm: Sums, mean: float) -> float:
        """The arm's adjusted totals, squared about their own adjusted mean."""
        centre = mean - self.slope * self._excess(arm)
        return max(
            arm.squares_about(centre)
            - 2 * self.slope * arm.products_about(centre, self.x_mean)
            + self.slope**2 * arm.x_squares_about(self.x_mean),
            0.0,
        )

    def _excess(self, arm: Sums) -> float:
        return (arm.x + (arm.x_origin - self.x_mean) * arm.units) / arm.n


def variance_of_mean(arm: Sums, adjustment: Adjustment | None = None) -> float:
    """By the delta method, which for one value a unit is the usual s^2/n."""
    if (mean := arm.mean) is None or arm.units < 2:
        return 0.0
    squares = adjustment.squares(arm, mean) if adjustment else arm.squares_about(mean)
    return squares / arm.n**2 * arm.units / (arm.units - 1)


def compare_enrolled(
    control: Sums, candidate: Sums, enrolled: Counts, *, good: float, matched: bool = True
) -> Estimate | None:
    """Compare two rates by their good events per enrolled unit, on the scale of the rate.

    After a burn-in only the units that return have values, and who returns may depend on the
    arm. This way an arm gains nothing by driving away the units that it serves badly. `good` is
    the value of a good event, 1 or 0.
    """
    if control.n <= 0 or candidate.n <= 0:
        return None
    units = max(enrolled[0], control.units), max(enrolled[1], candidate.units)
    scale = sum(units) / (control.n + candidate.n)
    arms = (
        _per_unit(arm, count, scale, good)
        for arm, count in zip((control, candidate), units, strict=True)
    )
    estimate = compare(*arms, matched=matched)
    if estimate and not good:
        estimate.control, estimate.candidate = 1 - estimate.control, 1 - estimate.candidate
        estimate.difference = -estimate.difference
    return estimate


def _per_unit(arm: Sums, units: float, scale: float, good: float) -> Sums:
    y, yy = (arm.y, arm.yy) if good else (arm.n - arm.y, arm.nn - 2 * arm.ny + arm.yy)
    return Sums(units, units, y * scale, units, yy * scale**2, y * scale, high=1.0)


def combine(strata: Iterable[tuple[Counts, Counts]]) -> Estimate | None:
    """Compare (control, candidate) counts within each stratum, then average the differences.

    The weights are Mantel and Haenszel's. A trend over time cannot pass for an effect, as it
    would if arms whose sizes change were pooled first.
    """
    weights = control = candidate = variance = per_harm = units_c = units_t = 0.0
    for (events_c, n_c), (events_t, n_t) in strata:
        if n_c <= 0 or n_t <= 0:
            continue
        rate_c, rate_t = min(events_c / n_c, 1.0), min(events_t / n_t, 1.0)
        weight = n_c * n_t / (n_c + n_t)
        pooled = (rate_c * n_c + rate_t * n_t) / (n_c + n_t)
        apart = rate_c * (1 - rate_c) / n_c + rate_t * (1 - rate_t) / n_t
        variance += weight**2 * max(apart, pooled * (1 - pooled) / weight)
        per_harm += weight**2 / n_t
        control += weight * rate_c
        candidate += weight * rate_t
        weights += weight
        units_c += n_c
        units_t += n_t
    if not weights:
        return None
    control, candidate = control / weights, candidate / weights
    spread = per_harm * units_t / weights**2
    return Estimate(
        control, candidate, candidate - control, variance / weights**2, units_c, units_t, spread
    )
