"""Adds arrays of units to an arm's sums. It stands apart so that routers need not import numpy."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rampgate.stats.sums import Sums

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]

_FAR_FROM_ZERO = 1000.0


def sums_of(n: ArrayLike, y: ArrayLike, x: ArrayLike | None = None) -> Sums:
    """From one entry a unit. `n` may be a plain 1."""
    sums = Sums()
    totals = np.asarray(y, dtype=float)
    counts = np.broadcast_to(np.asarray(n, dtype=float), totals.shape)
    add_units(sums, counts, totals, None if x is None else np.asarray(x, dtype=float))
    return sums


def add_units(sums: Sums, n: Floats, y: Floats, x: Floats | None = None) -> None:
    rows = _with_values(n, y, x)
    if not rows.size:
        return
    means = rows[2] / rows[1]
    if sums.units <= 0:
        sums.restart(_origin(means), 0.0 if x is None else _origin(rows[3]))
    sums.widen(float(means.min()), float(means.max()))
    _accumulate(sums, rows, 1.0)


def remove_units(sums: Sums, n: Floats, y: Floats, x: Floats | None = None) -> None:
    """Take out units that were added, so that they can be added again as they now are."""
    if n.any():
        _accumulate(sums, _with_values(n, y, x), -1.0)


def _accumulate(sums: Sums, rows: Floats, sign: float) -> None:
    if sums.origin:
        rows[2] -= sums.origin * rows[1]
    if sums.x_origin and len(rows) > 3:
        rows[3] -= sums.x_origin
    ones, n, y, *covariate = (sign * (rows @ rows.T)).tolist()
    sums.units += ones[0]
    sums.n += n[0]
    sums.y += y[0]
    sums.nn += n[1]
    sums.ny += y[1]
    sums.yy += y[2]
    for x in covariate:
        sums.x += x[0]
        sums.xn += x[1]
        sums.xy += x[2]
        sums.xx += x[3]


def _with_values(n: Floats, y: Floats, x: Floats | None) -> Floats:
    """The rows 1, n, y and x, whose products with each other are the sums."""
    rows = np.array((n, n, y) if x is None else (n, n, y, x), dtype=float)
    rows[0] = 1
    return rows if n.size and n.min() > 0 else rows[:, n > 0]


def _origin(values: Floats) -> float:
    sample: list[float] = sorted(values[:101].tolist())
    middle = sample[len(sample) // 2]
    return middle if abs(middle) > _FAR_FROM_ZERO else 0.0
