"""One arm's sums over its units: all that an estimate needs, however many units there are."""

import math
from dataclasses import dataclass, replace
from typing import Self


@dataclass(slots=True)
class Sums:
    """Unit i has n_i values that total y_i, and a covariate x_i. A unit with no value is left out.

    Values far from zero are summed as distances from an origin near them, since their squares
    would otherwise round the variance away. A rate's origin is always 0.
    """

    units: float = 0.0
    n: float = 0.0
    y: float = 0.0
    nn: float = 0.0
    yy: float = 0.0
    ny: float = 0.0
    x: float = 0.0
    xx: float = 0.0
    xy: float = 0.0
    xn: float = 0.0
    low: float = 0.0
    """The least mean that any unit has had."""
    high: float = 0.0
    """The greatest."""
    origin: float = 0.0
    x_origin: float = 0.0

    @classmethod
    def of_events(cls, events: float, total: float) -> Self:
        """From `total` units of one yes-or-no value each."""
        return cls(total, total, events, total, events, events, high=1.0)

    @property
    def total(self) -> float:
        return self.y + self.origin * self.n

    @property
    def mean(self) -> float | None:
        return self.origin + self.y / self.n if self.n > 0 else None

    def squares_about(self, mean: float) -> float:
        """The sum of (y_i - mean n_i)^2."""
        shift = mean - self.origin
        squares = self.yy - 2 * shift * self.ny + shift * shift * self.nn
        return squares if squares > 1e-12 * self.yy else 0.0

    def products_about(self, mean: float, x_mean: float) -> float:
        """The sum of (y_i - mean n_i)(x_i - x_mean)."""
        shift = mean - self.origin
        return self.xy - shift * self.xn - (x_mean - self.x_origin) * (self.y - shift * self.n)

    def x_squares_about(self, x_mean: float) -> float:
        shift = x_mean - self.x_origin
        squares = self.xx - 2 * shift * self.x + shift * shift * self.units
        return squares if squares > 1e-12 * self.xx else 0.0

    def without(self, n: float, y: float) -> "Sums":
        """Less one unit, which has no covariate."""
        y -= self.origin * n
        return replace(
            self, units=self.units - 1, n=self.n - n, y=self.y - y,
            nn=self.nn - n * n, yy=self.yy - y * y, ny=self.ny - n * y,
        )  # fmt: skip

    def of_totals(self, largest: float) -> "Sums":
        """With each unit's total as its one value. No total is further from 0 than `largest`."""
        squares = self.squares_about(0.0)
        largest = min(largest, math.sqrt(squares))
        low = -largest if self.low < 0 else 0.0
        units, total = self.units, self.total
        return Sums(units, units, total, units, squares, total, low=low, high=largest)

    def merge(self, other: "Sums") -> None:
        """Add other units, which have no covariate."""
        if other.units <= 0:
            return
        if self.units <= 0:
            self.restart(other.origin, 0.0)
        self.widen(other.low, other.high)
        shift = other.origin - self.origin
        self.units += other.units
        self.n += other.n
        self.nn += other.nn
        self.y += other.y + shift * other.n
        self.ny += other.ny + shift * other.nn
        self.yy += other.yy + 2 * shift * other.ny + shift * shift * other.nn

    def restart(self, origin: float, x_origin: float) -> None:
        """Also drops the rounding errors that removed units have left."""
        self.y = self.yy = self.ny = self.x = self.xx = self.xy = self.xn = 0.0
        self.origin, self.x_origin = origin, x_origin

    def widen(self, low: float, high: float) -> None:
        if self.units > 0:
            low, high = min(low, self.low), max(high, self.high)
        self.low, self.high = low, high
