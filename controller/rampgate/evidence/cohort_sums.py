"""One cohort's running sums, of constant size whatever the number of units. `fold` writes them."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from msgspec import Struct, field, msgpack

from rampgate.evidence.batch import Endings, bin_value
from rampgate.spec.policy import PolicySpec
from rampgate.stats.distributions import Bins
from rampgate.stats.sums import Sums

VERSION = 1
"""Rises only when old bytes would be misread. A new field with a default needs no new version."""

AGES = (0.0, 60.0, 600.0, 3600.0, 21_600.0, 86_400.0, 259_200.0, 604_800.0)
"""Where each span of time since a unit's first exposure begins, in seconds."""
LATEST_SPAN = 3
EVERY_SPAN = len(AGES) + 1
"""How many numbers a unit keeps for the effect by age. Requests only ever add to its latest span,
but an outcome may be revised in any."""

WINDOW_MINUTES = (1, 8, 13, 21, 104, 832)
"""A failure is soon a large part of a short window, and a mild one shows in a long one. Those of
8, 13 and 21 minutes seldom restart together, so what one cuts in two is whole in another."""
MAX_CLASSES = 1000
OTHER_CLASSES = "\0other"

_STORED_NAMES = {"metrics": "tracks", "bad_events": "strikes"}
"""The fields that are stored under another name."""

BadEventCounts = dict[float, dict[int, int]]
"""Units' first bad events, counted by the share in force and then by arm."""


class Window(Struct, omit_defaults=True, rename=_STORED_NAMES):
    minutes: int
    start: int
    """In minutes since the epoch."""
    totals: dict[int, tuple[float, float]] = {}
    """By arm: how many values there were, and their total."""
    firsts: dict[int, Sums] = {}
    """By arm: each unit's first increment in the window. These are independent of each other,
    and finding them takes no more per-unit state than the time when a unit was last seen."""
    bad_events: BadEventCounts = {}


class HeavyUnit(Struct, array_like=True):
    key: int
    n: float
    y: float
    client_errors: float = 0
    id: str | None = None
    """Only a logged experiment knows it. A live run keeps no unit's id."""


class UnitTotals(Struct, array_like=True):
    """What a comparison by unit needs beyond an arm's sums."""

    above_zero: int = 0
    largest: float = 0.0


class MetricSums(Struct, omit_defaults=True, rename=_STORED_NAMES):
    """One metric's part: over the whole cohort, and over windows that restart."""

    arms: dict[int, Sums] = {}
    unenrolled: tuple[float, float] = (0.0, 0.0)
    """How many values unenrolled units had, and their total."""
    bad_events: BadEventCounts = {}
    histograms: dict[int, dict[int | str, int]] = {}
    """By arm and bin."""
    unreadable: dict[int, int] = {}
    """By arm."""
    windowed: bool = False
    minute: int = 1
    """The latest that a value has come from. It never goes back, so late values are not lost:
    they count in the windows that are open."""
    windows: list[Window] = []
    closed: list[Window] = []
    """The last window of each length to have ended, which a look may not have seen whole."""
    heaviest: dict[int, list[HeavyUnit]] = {}
    """By arm: the few units with the most values, the heaviest first."""
    unit_totals: dict[int, UnitTotals] | None = None
    """By arm. None in a cohort that did not keep them from its start."""

    def arm(self, arm: int) -> Sums:
        return self.arms.get(arm) or Sums()

    def units_with_bad_event(self, arm: int) -> int:
        return sum(by_arm.get(arm, 0) for by_arm in self.bad_events.values())

    def bins(self, *arms: int) -> Bins:
        """The arms' histograms of numbers, as one."""
        counts: Counter[int | str] = Counter()
        for arm in arms:
            counts.update(self.histograms.get(arm, {}))
        return sorted((bin_value(key), n) for key, n in counts.items() if isinstance(key, int))

    def answered(self, arm: int) -> float:
        """How many answers there were, read or not."""
        read = self.arm(arm).n or sum(self.histograms.get(arm, {}).values())
        return read + self.unreadable.get(arm, 0)

    def unread_share(self, arm: int) -> float:
        unread = self.unreadable.get(arm, 0)
        return unread / self.answered(arm) if unread else 0.0

    def advance(self, time: float) -> None:
        """Move the clock on, and restart the windows that have run out."""
        minute = min(int(time // 60) + 1, 2**32 - 1)
        moved = minute > self.minute
        self.minute = max(minute, self.minute)
        if not self.windowed or (self.windows and not moved):
            return
        fresh = [Window(size, self.minute - self.minute % size) for size in WINDOW_MINUTES]
        held = {(window.minutes, window.start): window for window in self.closed + self.windows}
        self.windows = [held.get((new.minutes, new.start), new) for new in fresh]
        before = ((new.minutes, new.start - new.minutes) for new in fresh)
        self.closed = [held[key] for key in before if key in held]

    def add_bad_event(self, arm: int, share: float, last_bad: int) -> None:
        """Count it wherever it is its unit's first. `last_bad` is the minute of the one before."""
        counts = [window.bad_events for window in self.windows if last_bad < max(window.start, 1)]
        if not last_bad:
            counts.append(self.bad_events)
        for by_share in counts:
            by_arm = by_share.setdefault(share, {})
            by_arm[arm] = by_arm.get(arm, 0) + 1

    def add_histogram(self, arm: int, counts: Mapping[int | str, int]) -> None:
        histogram = self.histograms.setdefault(arm, {})
        for key, count in counts.items():
            if isinstance(key, str) and key not in histogram and not self._has_room(key):
                key = OTHER_CLASSES
            histogram[key] = histogram.get(key, 0) + count

    def add_unreadable(self, arm: int, count: int) -> None:
        if count:
            self.unreadable[arm] = self.unreadable.get(arm, 0) + count

    def _has_room(self, name: str) -> bool:
        """A class is named in every arm or in none, so that lumping adds no distance."""
        histograms = self.histograms.values()
        return sum(map(len, histograms)) < 2 * MAX_CLASSES or any(name in h for h in histograms)


@dataclass(frozen=True, slots=True)
class RecordLayout:
    """Which fields a cohort's records have. It is stored, so old records stay readable."""

    metrics: int
    covariate: bool = False
    ages: int = 0
    """How many numbers are kept for the primary's effect by time since first exposure."""


class CohortSums(Struct, omit_defaults=True, rename=_STORED_NAMES):
    version: int
    layout: RecordLayout
    metrics: list[MetricSums]
    """One for each of the plan's metrics."""
    burn_in: float = 0.0
    enrolled: dict[int, int] = {}
    """Units, by arm."""
    requests: dict[int, int] = {}
    """By arm."""
    ages: dict[int, list[Sums]] = {}
    """By arm: the primary in each span of AGES."""
    endings: dict[int, Endings] = {}
    """By arm."""
    abandoned: MetricSums = field(default_factory=lambda: MetricSums(windowed=True))
    """Abandoned requests as bad events, with their windows."""
    client_errors: dict[int, int] = {}
    """By arm: the failures that had a 4xx status."""
    left_out: dict[str, int] = {}
    """Requests that cannot be compared, by cause."""

    @classmethod
    def empty(cls, plan: PolicySpec) -> Self:
        primary = plan.primary
        ages = 0
        if primary:
            ages = EVERY_SPAN if primary.source.once_per_unit else LATEST_SPAN
        layout = RecordLayout(len(plan.metrics), bool(primary and primary.covariate), ages)
        metrics = [
            MetricSums(windowed=metric.margin is not None, unit_totals={})
            for metric in plan.metrics
        ]
        return cls(VERSION, layout, metrics, (primary.burn_in if primary else None) or 0.0)

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        sums = msgpack.decode(data, type=cls)
        if sums.version > VERSION:
            raise ValueError(f"this evidence has format {sums.version}, from a newer Rampgate")
        return sums

    def to_bytes(self) -> bytes:
        return msgpack.encode(self)
