"""One arm's sums over its units: all that an estimate needs, however many units there are."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]

_FAR_FROM_ZERO = 1000.0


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
    def of(cls, n: ArrayLike, y: ArrayLike, x: ArrayLike | None = None) -> Self:
        """From one entry a unit. `n` may be a plain 1."""
        sums, totals = cls(), np.asarray(y, dtype=float)
        counts = np.broadcast_to(np.asarray(n, dtype=float), totals.shape)
        sums.add(counts, totals, None if x is None else np.asarray(x, dtype=float))
        return sums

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

    def add(self, n: Floats, y: Floats, x: Floats | None = None) -> None:
        rows = _with_values(n, y, x)
        if not rows.size:
            return
        means = rows[2] / rows[1]
        if self.units <= 0:
            self._begin(_origin(means), 0.0 if x is None else _origin(rows[3]))
        self._widen(float(means.min()), float(means.max()))
        self._accumulate(rows, 1.0)

    def remove(self, n: Floats, y: Floats, x: Floats | None = None) -> None:
        """Take out units that were added, so that they can be added again as they now are."""
        if n.any():
            self._accumulate(_with_values(n, y, x), -1.0)

    def merge(self, other: "Sums") -> None:
        """Add other units, which have no covariate."""
        if other.units <= 0:
            return
        if self.units <= 0:
            self._begin(other.origin, 0.0)
        self._widen(other.low, other.high)
        shift = other.origin - self.origin
        self.units, self.n, self.nn = self.units + other.units, self.n + other.n, self.nn + other.nn
        self.y += other.y + shift * other.n
        self.ny += other.ny + shift * other.nn
        self.yy += other.yy + 2 * shift * other.ny + shift * shift * other.nn

    def _begin(self, origin: float, x_origin: float) -> None:
        """Also drops the rounding errors that removed units have left."""
        self.y = self.yy = self.ny = self.x = self.xx = self.xy = self.xn = 0.0
        self.origin, self.x_origin = origin, x_origin

    def _widen(self, low: float, high: float) -> None:
        if self.units > 0:
            low, high = min(low, self.low), max(high, self.high)
        self.low, self.high = low, high

    def _accumulate(self, rows: Floats, sign: float) -> None:
        if self.origin:
            rows[2] -= self.origin * rows[1]
        if self.x_origin and len(rows) > 3:
            rows[3] -= self.x_origin
        ones, n, y, *x = (sign * (rows @ rows.T)).tolist()
        self.units, self.n, self.y = self.units + ones[0], self.n + n[0], self.y + y[0]
        self.nn, self.ny, self.yy = self.nn + n[1], self.ny + y[1], self.yy + y[2]
        if x:
            self.x, self.xn = self.x + x[0][0], self.xn + x[0][1]
            self.xy, self.xx = self.xy + x[0][2], self.xx + x[0][3]


def _with_values(n: Floats, y: Floats, x: Floats | None) -> Floats:
    """The rows 1, n, y and x, whose products with each other are the sums."""
    rows = np.array((n, n, y) if x is None else (n, n, y, x), dtype=float)
    rows[0] = 1
    return rows if n.size and n.min() > 0 else rows[:, n > 0]


def _origin(values: Floats) -> float:
    sample: list[float] = sorted(values[:101].tolist())
    middle = sample[len(sample) // 2]
    return middle if abs(middle) > _FAR_FROM_ZERO else 0.0
