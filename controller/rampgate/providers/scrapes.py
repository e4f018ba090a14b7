"""From raw counter samples to exact increments, one scraped target at a time. No I/O."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from hashlib import blake2b
from itertools import pairwise
from statistics import median_low

from msgspec import Struct

from rampgate.providers.prometheus import Series

Values = dict[bytes, float]
"""By a hash of the series' labels."""

_MOST = 0.9
"""If series that held this much of the total have fallen, all were reset. Some exporters expire
a rare series by itself."""


@dataclass(frozen=True, slots=True)
class Sampled:
    """What one arm's two selectors gave."""

    events: Sequence[Series] = ()
    total: Sequence[Series] = ()


@dataclass(slots=True)
class Scrape:
    target: str
    time: float
    events: Values = field(default_factory=dict)
    total: Values = field(default_factory=dict)

    @property
    def is_sound(self) -> bool:
        return all(map(is_count, (*self.events.values(), *self.total.values())))


class Target(Struct, array_like=True):
    """The last value of each series that one process has shown for one arm."""

    time: float
    events: Values
    total: Values

    def advance(self, scrape: Scrape) -> tuple[float, float]:
        """Take the next scrape, and give the events and the total that it adds.

        A series that appears beside known ones began at zero, as an error counter does at the
        first error. Where all are new, their labels may only have changed, and they add nothing.
        """
        known = [(value, self.total[id]) for id, value in scrape.total.items() if id in self.total]
        continues = bool(known) or not scrape.events.keys().isdisjoint(self.events)
        if sum(then for now, then in known if now < then) > _MOST * sum(then for _, then in known):
            # The process restarted, so its rare counters did too, even one that is higher now.
            self.events, self.total = dict.fromkeys(self.events, 0), dict.fromkeys(self.total, 0)
        added = _increase(self.events, scrape.events), _increase(self.total, scrape.total)
        self.time = scrape.time
        self.events |= scrape.events
        self.total |= scrape.total
        return added if continues else (0.0, 0.0)


def _increase(before: Values, after: Values) -> float:
    return sum(
        now - then if now >= (then := before.get(id, 0)) else now for id, now in after.items()
    )


def is_count(value: float) -> bool:
    return 0 <= value < math.inf


def identity(series: Series) -> bytes:
    return blake2b(repr(sorted(series.labels.items())).encode(), digest_size=8).digest()


def scrapes_in(sampled: Sampled) -> list[Scrape]:
    """In the order of time. One with a NaN is left out whole: the next makes up for it."""
    scrapes: dict[tuple[float, str], Scrape] = {}
    for part, found in (("events", sampled.events), ("total", sampled.total)):
        for series in found:
            id = identity(series)
            target = f"{series.labels.get('job', '')}/{series.labels.get('instance', '')}"
            for time, value in series.samples:
                if (time, target) not in scrapes:
                    scrapes[time, target] = Scrape(target, time)
                getattr(scrapes[time, target], part)[id] = value
    return [scrape for _, scrape in sorted(scrapes.items()) if scrape.is_sound]


def pace_of(arms: Iterable[Sampled]) -> float | None:
    """The scrape interval of the slowest target, if any has been scraped twice."""
    gaps: dict[str | None, list[float]] = defaultdict(list)
    for series in (series for arm in arms for series in arm.total):
        times = [time for time, _ in series.samples]
        gaps[series.labels.get("job")] += [b - a for a, b in pairwise(times)]
    return max((median_low(each) for each in gaps.values() if each), default=None)
