"""Units wait, in order of first exposure, for their windows to close.

Taking them in that order, whatever their arm, means that what has been settled at any moment is
a fair sample: the run as it stood some time ago.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence

from sqlalchemy import Executable, bindparam, func, select

from rampgate.store.bulk import fetch_tuples, table_of
from rampgate.store.cohorts import UNITS, StoredCohort, StoredUnit
from rampgate.store.outcomes import NewOutcome
from rampgate.store.progress import Exposures, WindowCursor
from rampgate.store.run_evidence import RunEvidence
from rampgate.store.tables import UnitRow

_seen = table_of(UnitRow).c.seen
_SPAN = UNITS.where(_seen > bindparam("after"), _seen <= bindparam("until")).order_by(_seen)
_FIRST = _SPAN.limit(bindparam("limit"))
_TIMES = _SPAN.with_only_columns(_seen).subquery()
_COUNT = select(func.count(), func.max(_TIMES.c.seen))


class AttributionWindow(ABC):
    """A span after each unit's first exposure, whose reports become one value."""

    def __init__(
        self, book: RunEvidence, cohort: StoredCohort, number: int, event: str, length: float
    ) -> None:
        self.book, self.cohort, self.event, self.length = book, cohort, event, length
        self.exposures = book.progress.exposures.setdefault(cohort.name, Exposures())
        self.cursor = self.exposures.cursors.setdefault(number, WindowCursor())

    @abstractmethod
    def settle(self, units: Sequence[StoredUnit]) -> None:
        """Work out these units' values from all their reports, in place of any earlier ones."""

    @abstractmethod
    def affected(self, arrivals: Mapping[str, list[NewOutcome]]) -> set[int]:
        """The units, perhaps settled already, that these reports are about."""

    def revise(self, keys: Collection[int]) -> None:
        """Settle again whichever of these units are behind the cursor."""
        units = self.cohort.units(keys).values()
        if behind := [u for u in units if u.seen is not None and u.seen <= self.cursor.settled_to]:
            self.settle(behind)

    def late(self, arrivals: Iterable[NewOutcome]) -> list[NewOutcome]:
        """The reports that are old enough to fall in a settled window. Prompt ones never are."""
        end = self.cursor.settled_to + self.length
        return [arrival for arrival in arrivals if arrival.time <= end]

    def advance(self, now: float, heard: float | None, limit: int) -> int:
        """Settle up to about `limit` units that are due, and return how many."""
        cursor = self.cursor
        self._count_closed(now)
        if heard is None or heard <= cursor.settled_to or cursor.settled == cursor.closed:
            return 0
        span = self._span(cursor.settled_to, min(cursor.closed_to, heard))
        units = self._units(_FIRST, span | {"limit": limit})
        if len(units) == limit:  # The cursor cannot stop between units of the same time.
            last = units[-1].seen
            ties = self._units(_SPAN, self._span(math.nextafter(last, -math.inf), last))
            units = [unit for unit in units if unit.seen < last] + ties
        if units:
            self.settle(units)
            cursor.settled_to, cursor.settled = units[-1].seen, cursor.settled + len(units)
        return len(units)

    def _units(self, query: Executable, span: Mapping[str, float]) -> list[StoredUnit]:
        return [StoredUnit(*row) for row in fetch_tuples(self.cohort.connection, query, span)]

    def _count_closed(self, now: float) -> None:
        cursor = self.cursor
        if cursor.closed < self.exposures.units:
            span = self._span(cursor.closed_to, now - self.length)
            count, last = self.cohort.connection.execute(_COUNT, span).one()
            if count:
                cursor.closed_to, cursor.closed = last, cursor.closed + count

    def _span(self, after: float, until: float) -> dict[str, float]:
        return {"owner": self.cohort.id, "after": after, "until": until}


def first_exposures(
    sightings: Iterable[tuple[int, int, float]], known: Mapping[int, StoredUnit], now: float
) -> dict[int, StoredUnit]:
    """Of (unit, arm, time), those that are a unit's first. Batches come from several routers and
    long requests end late, so an earlier exposure may turn up after a later one."""
    exposed: dict[int, StoredUnit] = {}
    for key, arm, time in sightings:
        seen = time if time < now else now
        before = exposed.get(key) or known.get(key)
        if before is None or before.seen is None:
            exposed[key] = StoredUnit(key, before.state if before else None, seen, arm)
        elif seen < before.seen:
            exposed[key] = StoredUnit(key, before.state, seen, before.arm)
    return exposed


def admit(
    windows: Sequence[AttributionWindow],
    exposed: Mapping[int, StoredUnit],
    known: Mapping[int, StoredUnit],
) -> None:
    """Count first exposures that were just written, and settle those that the cursors passed."""
    if not exposed:
        return
    moved = [known[key].seen for key in exposed if key in known and known[key].seen is not None]
    windows[0].exposures.units += len(exposed) - len(moved)
    for window in windows:
        cursor = window.cursor
        behind = [unit for unit in exposed.values() if unit.seen <= cursor.closed_to]
        for seen in moved:
            cursor.count(seen, -1)
        for unit in behind:
            cursor.count(unit.seen, +1)
        window.revise([unit.key for unit in behind if unit.seen <= cursor.settled_to])
