"""When one worker takes a candidate's users away from it, and when it gives them back. No I/O.

1. The candidate is suspected once the requests of many distinct units have failed in a row, or
   many requests of a few units. Its requests are diverted to stable from then on.
2. Stable is checked on requests that begin after that. If it fails too, the outage is shared, and
   the candidate has its users again.
3. If stable does well, three probes go to the candidate. The worker trips if they all fail. So
   stable has succeeded between failures of the candidate, which no shared outage brings about.
4. Further probes follow at growing intervals. One that succeeds ends the suspicion or the trip.
"""

import math
from collections import Counter
from dataclasses import dataclass, field

BUDGET = 25
"""The most requests that a candidate which fails everything gets in the day after it begins to."""
DAY = 86_400.0

_FEWEST_UNITS, _USUAL_UNITS, _MOST_UNITS = 5, 12, 18
"""How many must have failed. Fewer than usual will do once `_MOST_UNCHECKED` requests have gone
to the candidate, and more are needed where it often fails anyway."""
_MOST_UNCHECKED = 16
_BY_CHANCE = 1e-10
"""How unlikely those failures must be at the candidate's usual rate."""
_LARGE_UNITS = 3
"""How many will do if each fails repeatedly. One fewer will, if it cannot be their own doing."""
_CONFIRMING_PROBES = 3
_FEWEST_LATER_PROBES = 3
_SHORTEST_INTERVAL = 0.1
_MOST_SKIPPED = 20
"""The requests for which a probe waits for a unit that has not failed yet."""

_STABLE_WELL, _STABLE_DOWN = 20, -24
_FAILURE_WEIGHT = 3
"""A sequential test, in which a success scores 1. It breaks even where stable fails a quarter of
its requests, or its clients give up on half."""
_MOST_OF_ONE_UNIT = 3
_OUTAGE_MEMORY = 5.0


@dataclass(slots=True)
class _FailedUnit:
    ticket: int
    """Of its latest failure."""
    time: float
    admitted: int
    successes: int
    """These three are as they stood when its first failure was seen."""


@dataclass(slots=True)
class _Streak:
    """The failures since the latest success, by unit."""

    first: _FailedUnit
    failures: Counter[int] = field(default_factory=Counter)
    own_doing: Counter[int] = field(default_factory=Counter)

    def is_plain(self, needed: int) -> bool:
        """The unit that fails most may be a script, so the others must have failed enough."""
        if self.failures.total() - max(self.failures.values()) < needed:
            return False
        repeated = [unit for unit, count in self.failures.items() if count > 1]
        blameless = [unit for unit in repeated if self.own_doing[unit] < self.failures[unit] / 2]
        return len(repeated) >= _LARGE_UNITS or len(blameless) >= _LARGE_UNITS - 1


@dataclass(slots=True)
class _StableCheck:
    """Stable's requests that began from one time on."""

    since: float
    score: int = 0
    in_flight: int = 0
    successes: int = 0
    failures: Counter[int] = field(default_factory=Counter)

    @property
    def best_score(self) -> int:
        """Failures often come faster than answers do, so calls in flight get the benefit."""
        return self.score + self.in_flight

    @property
    def only_fails(self) -> bool:
        return len(self.failures) >= 3 and not self.successes and self.best_score < 0

    @property
    def several_keep_failing(self) -> bool:
        return sum(count > _MOST_OF_ONE_UNIT for count in self.failures.values()) > 1


class Trip:
    """For one candidate. Each request that it admits gets a ticket, in rising order, and must be
    reported as `succeeded` or `failed`, or withdrawn. While it is `watching`, so must stable's."""

    def __init__(self) -> None:
        self._admitted = 0
        self._in_flight: set[int] = set()
        self._successes = 0
        self._chance_failures = 0
        self._outage_until = -math.inf
        self._stable = _StableCheck(math.inf)
        self._clear()

    def _clear(self) -> None:
        self.watching = False
        self.diverting = False
        self.tripped = False
        self._failed: dict[int, _FailedUnit] = {}
        """The latest units to fail, of requests admitted after the latest that succeeded."""
        self._streak: _Streak | None = None
        self._last_unchecked = math.inf
        self._last_probed: int | None = None
        self._last_before_probes = 0
        self._probes_due: list[float] = []
        self._failed_probes = 0
        self._skipped = 0
        self._first = _FailedUnit(0, 0.0, 0, 0)

    @property
    def _rests_on_few_units(self) -> bool:
        return self.diverting and len(self._failed) < _FEWEST_UNITS

    def admit(self, unit: int, now: float) -> int:
        """A ticket for a request that goes to the candidate, or 0 for one that is diverted."""
        if self.watching:
            if not self.diverting and self._admitted >= self._last_unchecked:
                self._suspect(now)
            if self.diverting and not self._takes_probe(unit, now):
                return 0
        self._admitted = ticket = self._admitted + 1
        self._in_flight.add(ticket)
        return ticket

    def succeeded(self, ticket: int) -> None:
        """Or ended in any way that is no plain failure."""
        self._in_flight.discard(ticket)
        self._successes += 1
        if not self.watching:
            return
        later = {unit: each for unit, each in self._failed.items() if each.ticket > ticket}
        if not self.diverting:
            self._chance_failures += len(self._failed) - len(later)
        self._failed = later
        self._streak = None
        self._last_unchecked = math.inf
        if len(later) < (_FEWEST_UNITS if self.diverting else 1):
            self._outage_until = -math.inf
            self._clear()

    def failed(self, ticket: int, unit: int, now: float, own_doing: bool = False) -> None:
        """`own_doing` is for a failure that a client can bring about: a 4xx, or giving up."""
        self._in_flight.discard(ticket)
        if now < self._outage_until:
            return
        if not self._failed:
            self.watching = True
            self._stable = _StableCheck(now)
        if known := self._failed.get(unit):
            known.ticket = max(known.ticket, ticket)
        else:
            self._failed[unit] = _FailedUnit(ticket, now, self._admitted, self._successes)
            if len(self._failed) > BUDGET:
                del self._failed[next(iter(self._failed))]
        if not self.diverting:
            self._extend_streak(ticket, unit, now, own_doing)
            if not known:
                self._weigh_failures(now)
        elif ticket > self._last_before_probes:
            self._failed_probes += 1
            if self._failed_probes == _CONFIRMING_PROBES:
                self._trip(now)

    def withdraw(self, ticket: int, now: float) -> None:
        """Another version served the request after all. If it was a probe, that is due again."""
        self._in_flight.discard(ticket)
        if self.diverting and ticket > self._last_before_probes:
            self._probes_due.insert(0, now)

    def stable_began(self) -> None:
        self._stable.in_flight += 1

    def stable_succeeded(self, began: float, now: float) -> None:
        check = self._stable
        if began < check.since:
            return
        self._outage_until = -math.inf
        check.in_flight -= 1
        check.successes += 1
        check.score += 1
        if check.score >= _STABLE_WELL:
            self._stable = _StableCheck(now)
            if self.diverting and self._admitted == self._last_before_probes:
                self._probes_due = [now] * _CONFIRMING_PROBES

    def stable_failed(self, began: float, unit: int, now: float, abandoned: bool = False) -> None:
        check = self._stable
        if began < check.since:
            return
        check.in_flight -= 1
        check.failures[unit] += 1
        # A few units could never show stable to be down, if each had only so much say.
        if check.failures[unit] <= _MOST_OF_ONE_UNIT or (
            self._rests_on_few_units and check.several_keep_failing
        ):
            check.score -= 1 if abandoned else _FAILURE_WEIGHT
        if check.best_score <= _STABLE_DOWN or now < self._outage_until:
            self._share_outage(now)
        elif len(check.failures) > 100 * BUDGET:
            self._stable = _StableCheck(now)

    def _failures_needed(self) -> int:
        usual = (self._chance_failures + 1) / (self._chance_failures + self._successes + 100)
        return min(max(math.ceil(math.log(_BY_CHANCE, usual)), _FEWEST_UNITS), _MOST_UNITS)

    def _extend_streak(self, ticket: int, unit: int, now: float, own_doing: bool) -> None:
        if self._streak is None:
            self._streak = _Streak(_FailedUnit(ticket, now, self._admitted, self._successes))
        streak = self._streak
        streak.failures[unit] += 1
        streak.own_doing[unit] += own_doing
        if self._last_unchecked == math.inf and streak.is_plain(self._failures_needed()):
            self._first = streak.first
            self._last_unchecked = streak.first.admitted + _MOST_UNCHECKED

    def _weigh_failures(self, now: float) -> None:
        needed = self._failures_needed()
        failed = list(self._failed.values())
        for first in range(len(failed) - needed + 1):
            if self._in_a_row(failed[first:]):
                self._first = failed[first]
                self._last_unchecked = self._first.admitted + _MOST_UNCHECKED
                if len(failed) - first >= _USUAL_UNITS:
                    self._suspect(now)
                return

    def _in_a_row(self, failed: list[_FailedUnit]) -> bool:
        """In the order in which they ended, or nearly so in that in which they began. Long answers
        that began before the trouble go on succeeding, and break only the first order."""
        if failed[0].successes == self._successes:
            return True
        tickets = [each.ticket for each in failed]
        between = range(min(tickets), max(tickets))
        return len(between) < 10 * BUDGET and (
            len(self._in_flight.intersection(between)) <= len(failed) / 2
        )

    def _suspect(self, now: float) -> None:
        if self._stable.only_fails:
            self._share_outage(now)
            return
        self.diverting = True
        self._last_before_probes = self._admitted
        self._stable = _StableCheck(now)

    def _share_outage(self, now: float) -> None:
        self._clear()
        self.watching = True
        self._outage_until = now + _OUTAGE_MEMORY

    def _takes_probe(self, unit: int, now: float) -> bool:
        if not self._probes_due or now < self._probes_due[0]:
            return False
        if unit in self._failed and self._skipped < _MOST_SKIPPED:
            self._skipped += 1
            return False
        if unit == self._last_probed and self._rests_on_few_units and not self.tripped:
            return False  # One script must not confirm the trip by itself.
        self._skipped = 0
        self._last_probed = unit
        del self._probes_due[0]
        if self.tripped and not self._probes_due:
            self._probes_due.append(now + DAY)
        return True

    def _trip(self, now: float) -> None:
        self.tripped = True
        left = BUDGET - 1 - (self._admitted - self._first.admitted)
        waits = _probe_times(now - self._first.time, max(left, _FEWEST_LATER_PROBES))
        self._probes_due = [now + wait for wait in waits]


def _probe_times(lasted: float, count: int) -> list[float]:
    """Seconds from the trip. The first half double the time for which the failures have lasted, so
    that a short outage is not made much longer. The rest lead up to a day."""
    lasted = max(lasted, _SHORTEST_INTERVAL)
    times = [lasted * (2**step - 1) for step in range(1, count // 2 + 2)]
    rest = count - len(times)
    growth = max((DAY / times[-1]) ** (1 / (rest + 1)), 2)
    return times + [times[-1] * growth**step for step in range(1, rest + 1)]
