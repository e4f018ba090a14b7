"""A batch that is still being added to."""

from collections import defaultdict

from rampgate.evidence.batch import BadEvent, Batch, CohortBatch, Increment, RedactedExchange
from rampgate.spec.state import UNENROLLED

_MOST_CAPTURES = 50


def _counts() -> "defaultdict[int, int]":
    return defaultdict(int)


class Sheet:
    """One cohort's part."""

    __slots__ = ("_increments", "_strikes", "_unenrolled", "histograms", "requests", "unreadable")

    def __init__(self) -> None:
        self._increments: dict[int, dict[int, Increment]] = defaultdict(dict)
        self._strikes: dict[tuple[int, int], BadEvent] = {}
        self._unenrolled: list[float] = []
        self.requests = _counts()
        self.histograms: dict[int, dict[int, dict[int | str, int]]] = defaultdict(
            lambda: defaultdict(lambda: defaultdict(int))
        )
        self.unreadable: dict[int, dict[int, int]] = defaultdict(_counts)

    def values(self, unit: int, arm: int, time: float, width: int) -> list[float]:
        """The totals that a unit's request adds to. Asking for them enrols the unit."""
        if arm == UNENROLLED:
            self._unenrolled = self._unenrolled or [0] * width
            return self._unenrolled
        increments = self._increments[arm]
        increment = increments.get(unit)
        if increment is None:
            # Whole numbers take one byte on the wire, and floats nine.
            increment = increments[unit] = Increment(unit, arm, time, [0] * width)
        elif time < increment.time:
            increment.time = time
        return increment.values

    def strike(self, strike: BadEvent) -> None:
        self._strikes.setdefault((strike.metric, strike.unit), strike)

    @property
    def rows(self) -> int:
        return sum(map(len, self._increments.values())) + len(self._strikes)

    def tally(self, cohort: str) -> CohortBatch:
        return CohortBatch(
            cohort,
            [increment for by_unit in self._increments.values() for increment in by_unit.values()],
            list(self._strikes.values()),
            self._unenrolled,
            self.requests,
            self.histograms,
            self.unreadable,
        )


class Draft:
    """One run's next batch."""

    __slots__ = ("_captures", "batch", "bulk", "sheets")

    def __init__(self) -> None:
        self.batch = Batch("", 0, 0.0, "")
        self.sheets: dict[str, Sheet] = defaultdict(Sheet)
        self.bulk = 0
        """About how many bytes its samples, predictions, impressions and answers take."""
        self._captures = 0

    @property
    def rows(self) -> int:
        tallied = sum(sheet.rows for sheet in self.sheets.values())
        return tallied + len(self.batch.predictions) + len(self.batch.impressions)

    def add_sample(self, sample: RedactedExchange) -> None:
        """One that a judge drew is evidence, so only the batch's size bounds those."""
        self._captures += sample.capture
        sample.capture &= self._captures <= _MOST_CAPTURES
        if sample.capture or sample.judges:
            self.batch.samples.append(sample)

    def completed(self) -> Batch:
        self.batch.cohorts = [sheet.tally(cohort) for cohort, sheet in self.sheets.items()]
        return self.batch
