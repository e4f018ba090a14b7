"""A simulated cohort's values as columns, and their running totals."""

from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from rampgate.stats.accumulate import Floats, Ints

_PLACE_BITS = 23
MOST_ROWS = 2**_PLACE_BITS


@dataclass(frozen=True)
class SampledRows:
    """In order of time: a unit got `n` values that total `y`, under a split of `share`."""

    time: Floats
    unit: Ints
    arm: Ints
    share: Floats
    n: Floats
    y: Floats

    def __getitem__(self, which: slice | NDArray[Any]) -> Self:
        if isinstance(which, np.ndarray) and which.dtype == bool:
            which = np.flatnonzero(which)
        return type(self)(*(getattr(self, field.name)[which] for field in fields(self)))

    def __add__(self, later: Self) -> Self:
        pairs = ((getattr(self, field.name), getattr(later, field.name)) for field in fields(self))
        return type(self)(*map(np.concatenate, pairs))

    def until(self, time: float) -> Self:
        return self[: np.searchsorted(self.time, time, side="right")]

    def firsts(self) -> Self:
        """Each unit's first row."""
        order, new = self._by_unit
        return self[np.sort(order[new])]

    def seen(self, looks: Floats) -> Ints:
        """How many rows each look sees."""
        return np.searchsorted(self.time, looks, side="right")

    @cached_property
    def earlier_totals(self) -> Floats:
        """For each row, the count and the total of its unit's earlier rows."""
        order, new = self._by_unit
        begins = np.flatnonzero(new)[np.cumsum(new) - 1]
        earlier = np.empty((2, len(order)))
        for out, values in zip(earlier, (self.n[order], self.y[order]), strict=True):
            before = np.cumsum(values) - values
            out[order] = before - before[begins]
        return earlier

    def previous(self, values: Ints) -> Ints:
        """For each row, the value of its unit's row before. It is 0 for a unit's first."""
        order, new = self._by_unit
        previous = np.empty_like(values)
        previous[order] = np.where(new, 0, np.roll(values[order], 1))
        return previous

    @cached_property
    def _by_unit(self) -> tuple[Ints, NDArray[np.bool_]]:
        """The rows in order of unit and then of time, and which of those begin a unit."""
        # Sorting keys that carry their place is several times as fast as a stable argsort.
        keys = np.sort(self.unit << _PLACE_BITS | np.arange(len(self.unit)))
        units = keys >> _PLACE_BITS
        new = np.ones(len(self.unit), bool)
        new[1:] = units[1:] != units[:-1]
        return keys & (MOST_ROWS - 1), new


NO_ROWS = SampledRows(*(np.empty(0, dtype) for dtype in (float, "i8", "i8", float, float, float)))


def running_totals(amounts: list[Any], seen: Ints) -> Floats:
    """For each look, each amount's total over the rows that it sees."""
    padded = np.zeros((len(amounts), len(amounts[0]) + 1))
    for line, amount in zip(padded, amounts, strict=True):
        line[:-1] = amount
    edges = np.append(0, seen)
    between = np.add.reduceat(padded, edges, axis=1)[:, :-1] * (edges[1:] > edges[:-1])
    return np.cumsum(between, axis=1).T
