"""One metric's part of a ledger: over the whole cohort, and over windows that restart."""

from collections.abc import Mapping

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from rampgate.stats.sums import Floats, Sums

WINDOW_MINUTES = (1, 8, 13, 104, 832)
"""A failure is soon a large part of a short window, and a mild one shows in a long one. Those of
8 and 13 minutes seldom restart together, so what one cuts in two is whole in the other."""
MAX_CLASSES = 1000
OTHER_CLASSES = "\0other"

STORED_NAMES = {"metrics": "tracks", "bad_events": "strikes"}
"""The fields that are stored under another name."""

Minutes = NDArray[np.uint32]
BadEventCounts = dict[float, dict[int, int]]
"""Units' first bad events, counted by the share in force and then by arm."""


class Window(Struct, omit_defaults=True, rename=STORED_NAMES):
    minutes: int
    start: int
    """In minutes since the epoch."""
    totals: dict[int, tuple[float, float]] = {}
    """By arm: how many values there were, and their total."""
    firsts: dict[int, Sums] = {}
    """By arm: each unit's first increment in the window. These are independent of each other,
    and finding them takes no more per-unit state than the time when a unit was last seen."""
    bad_events: BadEventCounts = {}


class MetricSums(Struct, omit_defaults=True, rename=STORED_NAMES):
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

    def arm(self, arm: int) -> Sums:
        return self.arms.get(arm) or Sums()

    def advance(self, time: float) -> None:
        """Move the clock on, and restart the windows that have run out."""
        minute = min(int(time // 60) + 1, 2**32 - 1)
        moved, self.minute = minute > self.minute, max(minute, self.minute)
        if not self.windowed or (self.windows and not moved):
            return
        fresh = [Window(size, self.minute - self.minute % size) for size in WINDOW_MINUTES]
        held = {(window.minutes, window.start): window for window in self.closed + self.windows}
        self.windows = [held.get((new.minutes, new.start), new) for new in fresh]
        before = ((new.minutes, new.start - new.minutes) for new in fresh)
        self.closed = [held[key] for key in before if key in held]

    def add_to_windows(self, arm: int, n: Floats, y: Floats, last_seen: Minutes) -> None:
        if not self.windows:
            return
        count, total = float(n.sum()), float(y.sum())
        # Of two windows' newcomers, one lot includes the other, so their number names them.
        newcomers = {0: Sums()}
        for window in self.windows:
            had = window.totals.get(arm, (0.0, 0.0))
            window.totals[arm] = (had[0] + count, had[1] + total)
            new = last_seen < max(window.start, 1)
            if (size := int(np.count_nonzero(new))) not in newcomers:
                newcomers[size] = sums = Sums()
                sums.add(n[new], y[new])
            window.firsts.setdefault(arm, Sums()).merge(newcomers[size])

    def strike(self, arm: int, share: float, last_struck: int) -> None:
        """Count a bad event wherever it is its unit's first."""
        counts = [
            window.bad_events for window in self.windows if last_struck < max(window.start, 1)
        ]
        for strikes in counts if last_struck else [*counts, self.bad_events]:
            by_arm = strikes.setdefault(share, {})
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
