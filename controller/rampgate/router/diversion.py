"""A run's trips in one worker: it tells each how calls ended, and reports one that trips."""

import logging
from collections import deque
from collections.abc import Callable

from rampgate.router.endings import CallEnding
from rampgate.router.ship import BatchQueue
from rampgate.router.trip import Trip
from rampgate.spec.state import CANDIDATE, Run

log = logging.getLogger(__name__)

_MOST_UNCONFIRMED = 50_000


class Diversion:
    def __init__(self, run: Run, queue: BatchQueue, allowed: bool) -> None:
        """`allowed` is false where the control must not be given more users."""
        acting = [m.errors for m in run.plan.metrics if m.errors and m.margin and not m.only_warns]
        self._statuses = frozenset[int]().union(*(errors.codes for errors in acting))
        self._run = run
        self._queue = queue
        guarded = range(CANDIDATE, len(run.arms)) if acting and allowed else ()
        self.trips = {arm: Trip() for arm in guarded}
        self.watching = False
        """Whether any trip needs to hear of stable's requests."""
        self.tripped: set[int] = set()
        self._unconfirmed = {
            arm: deque[Callable[[], None]](maxlen=_MOST_UNCONFIRMED) for arm in guarded
        }

    @property
    def problems(self) -> list[str]:
        stable = self._run.control.name
        return [
            f"{self._run.arms[arm].name} fails while {stable} does not, so a router has tripped "
            f"and gives its users to {stable}"
            for arm in sorted(self.tripped)
        ]

    def once_tripped(self, arm: int, count_as_failure: Callable[[], None]) -> None:
        """A request that is diverted on suspicion is a failure only if the trip follows."""
        if arm in self.tripped:
            count_as_failure()
        else:
            self._unconfirmed[arm].append(count_as_failure)

    def stable_began(self) -> None:
        for trip in self.trips.values():
            trip.stable_began()

    def stable_ended(self, began: float, unit: int, ended: CallEnding) -> None:
        now = self._queue.clock.steady()
        for arm, trip in self.trips.items():
            if not trip.watching:
                continue
            if self._is_plain_failure(ended):
                trip.stable_failed(began, unit, now, ended.ending == "abandoned")
            else:
                trip.stable_succeeded(began, now)
            self._follow(arm, trip)

    def candidate_ended(self, arm: int, ticket: int, unit: int, ended: CallEnding) -> None:
        trip = self.trips[arm]
        if self._is_plain_failure(ended):
            own_doing = ended.ending == "abandoned" or 400 <= ended.status < 500
            trip.failed(ticket, unit, self._queue.clock.steady(), own_doing)
        else:
            trip.succeeded(ticket)
        self._follow(arm, trip)

    def withdraw(self, arm: int, ticket: int) -> None:
        self.trips[arm].withdraw(ticket, self._queue.clock.steady())

    def _is_plain_failure(self, ended: CallEnding) -> bool:
        return ended.ending == "abandoned" or bool(ended.error_value(self._statuses))

    def _follow(self, arm: int, trip: Trip) -> None:
        self.watching = any(each.watching for each in self.trips.values())
        unconfirmed = self._unconfirmed[arm]
        if not trip.diverting:
            unconfirmed.clear()
        if trip.tripped == (arm in self.tripped):
            return
        self.tripped ^= {arm}
        self._queue.urgent.set()
        names = {"candidate": self._run.arms[arm].name, "stable": self._run.control.name}
        if trip.tripped:
            self._queue.counters.trips += 1
            log.warning("tripped: stable serves the candidate's users", extra=names)
            while unconfirmed:
                unconfirmed.popleft()()
        else:
            log.info("the trip is over: the candidate serves its users again", extra=names)
