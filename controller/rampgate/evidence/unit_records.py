"""What a cohort remembers about each unit, as a numpy record and as the bytes that are stored."""

from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rampgate.evidence.cohort_sums import RecordLayout

Rows = NDArray[np.intp]


@cache
def _record(layout: RecordLayout) -> np.dtype[Any]:
    """Fields that fewer units need come later, since trailing zeros are not stored."""
    each = (layout.metrics,)
    side = [
        ("arm", "u1"),  # The arm plus one, so that 0 is none.
        ("seen", "<u4", each),  # The minute of the metric's latest value.
        ("values", "<f8", (layout.metrics, 2)),
        ("ages", "<f4", (layout.ages,)),
    ]
    return np.dtype(
        [
            ("last_bad", "<u4", each),  # The minute of the metric's latest bad event.
            ("first", "<f8"),
            ("covariate", "<f8", (int(layout.covariate),)),
            ("sides", side, (2,)),  # Only a shadowed unit is in two arms.
            ("client_errors", "<u4", (2,)),  # For each side.
            ("last_abandoned", "<u4"),
        ]
    )


class UnitRecords:
    """The records of the units that one call touches."""

    def __init__(
        self, layout: RecordLayout, keys: Iterable[int], stored: Mapping[int, bytes]
    ) -> None:
        self.keys = list(dict.fromkeys(keys))
        self._rows = {key: row for row, key in enumerate(self.keys)}
        record = _record(layout)
        size = record.itemsize
        padded = bytearray().join([stored.get(key, b"").ljust(size, b"\0") for key in self._rows])
        self._table = np.frombuffer(padded, record)
        self.last_bad = self._table["last_bad"]
        self.first = self._table["first"]
        self.client_errors = self._table["client_errors"]
        self.last_abandoned = self._table["last_abandoned"]
        self.covariate = self._table["covariate"][:, 0] if layout.covariate else None
        sides = self._table["sides"]
        self.arms = sides["arm"]
        self.seen = sides["seen"]
        self.values = sides["values"]
        self.ages = sides["ages"]

    def rows(self, keys: Iterable[int]) -> Rows:
        return np.array([self._rows[key] for key in keys], dtype=np.intp)

    def sides(self, rows: Rows, arm: int) -> Rows:
        """Which of each unit's two sides is this arm's."""
        first = self.arms[rows, 0]
        return np.where((first == 0) | (first == arm + 1), 0, 1)

    def dump(self) -> dict[int, bytes]:
        data = self._table.tobytes()
        size = self._table.itemsize
        return {
            key: data[row * size : (row + 1) * size].rstrip(b"\0")
            for key, row in self._rows.items()
        }
