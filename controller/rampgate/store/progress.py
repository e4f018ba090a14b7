"""A run's counters and cursors, stored as one MessagePack value. A new field needs a default."""

import math

from msgspec import Struct


class WindowCursor(Struct):
    """How far one window has come through a cohort's units, in order of first exposure.

    With these counts a look never has to count rows that an earlier look has passed.
    """

    closed_to: float = -math.inf
    closed: int = 0
    settled_to: float = -math.inf
    settled: int = 0

    def count(self, seen: float, change: int) -> None:
        """Allow for a unit that appears, or leaves, behind the cursor."""
        self.closed += change * (seen <= self.closed_to)
        self.settled += change * (seen <= self.settled_to)


class Exposures(Struct):
    """One cohort's units that have windows."""

    units: int = 0
    cursors: dict[int, WindowCursor] = {}
    """By window."""
    votes: dict[int, int] = {}
    """By arm."""


class RunProgress(Struct):
    swept: int
    """The serial of the last report that has been applied to what came before it."""
    matched: int = 0
    anonymous: int = 0
    lost: float = 0.0
    shed: int = 0
    unscored: dict[int, int] = {}
    """Predictions, by metric."""
    labelled: int = 0
    """Those of them that have their label."""
    exposures: dict[str, Exposures] = {}
    """By cohort."""
