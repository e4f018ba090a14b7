"""How clients are being answered, in a run or outside one.

Each batch says how its router's requests have ended since the last, by the version that was called.
A heartbeat keeps the totals, so that any replica may take a batch. The leader reads them at each
look, and judges by the latest requests: those of a few seconds, or of longer where they are few.
"""

import math
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from msgspec import Struct

FAILING_SHARE = 0.2
"""Clients are failing once more than this share of their requests does, beyond doubt."""
_DEVIATIONS = 3
_LEAST_FAILED = 5
_NEARLY_ALL = 0.95
_WINDOW_SECONDS, _WINDOW_REQUESTS = 5.0, 20
_LATEST_SECONDS, _LATEST_REQUESTS = 1.0, 5
_FORGOTTEN_AFTER = 900.0
_MOST_KEYS = 64


class ClientCounts(Struct, array_like=True):
    answered: float = 0
    failed: float = 0
    """With a 5xx, a timeout or a broken connection."""
    turned_away: float = 0
    """With a 4xx, or the client left before any of the answer. Either may be its own doing."""
    diverted: float = 0
    """The version could not be connected to, and another answered."""

    def __iter__(self) -> Iterator[float]:
        return iter((self.answered, self.failed, self.turned_away, self.diverted))

    @property
    def total(self) -> float:
        return sum(self)

    @property
    def shows_trouble(self) -> bool:
        bad = self.failed + self.diverted
        return bad > FAILING_SHARE / 2 * self.total or self.answered < self.total / 2

    def plus(self, other: "ClientCounts", times: float = 1) -> "ClientCounts":
        return ClientCounts(*(a + times * b for a, b in zip(self, other, strict=True)))


CountsByVersion = dict[str, ClientCounts]
"""By a version's identity, or by its `unmatched_key`."""


def unmatched_key(identity: str) -> str:
    """Requests outside the match are counted apart, or health checks could hide a dead model."""
    return f"{identity}/unmatched"


def with_batch(totals: CountsByVersion, batch: CountsByVersion) -> CountsByVersion:
    """The versions that were called longest ago make room."""
    kept = [(key, counts) for key, counts in totals.items() if key not in batch]
    added = [(key, counts.plus(totals.get(key, ClientCounts()))) for key, counts in batch.items()]
    return dict([*kept, *added][-_MOST_KEYS:])


@dataclass(frozen=True, slots=True)
class RecentCounts:
    """One version's latest requests. Trouble must show in both spans, so that it takes more than a
    moment's to be seen, and its end is seen at once."""

    window: ClientCounts
    latest: ClientCounts

    def is_failing(self, was_failing: bool = False) -> bool:
        window = self.window
        unanswered = window.failed + window.turned_away
        nearly_all = round(unanswered) >= _NEARLY_ALL * max(window.total, _WINDOW_REQUESTS)
        often = _is_often(window.failed, window.total, was_failing)
        return self.latest.shows_trouble and (often or nearly_all)

    def is_diverted(self, was_diverted: bool = False) -> bool:
        often = _is_often(self.window.diverted, self.window.total, was_diverted)
        return often and self.latest.shows_trouble


def _is_often(count: float, total: float, was_often: bool) -> bool:
    """What has been shown beyond doubt need not be shown again, so the answer does not waver."""
    doubt = _DEVIATIONS * math.sqrt(total * FAILING_SHARE * (1 - FAILING_SHARE))
    return count >= _LEAST_FAILED and count > FAILING_SHARE * total + (0 if was_often else doubt)


class ClientHistory:
    """One rollout's counts, from one reading of its routers' totals to the next."""

    def __init__(self) -> None:
        self._totals: Mapping[str, CountsByVersion] | None = None
        self._readings: dict[str, deque[tuple[float, ClientCounts]]] = defaultdict(deque)
        """By version, the latest first."""

    def add(self, totals: Mapping[str, CountsByVersion], now: float) -> None:
        """`totals` are by router. The first reading may be of any age, so it counts for nothing."""
        before, self._totals = self._totals, totals
        if before is None:
            return
        news: CountsByVersion = defaultdict(ClientCounts)
        for router, by_version in totals.items():
            for key, counts in by_version.items():
                added = counts.plus(before.get(router, {}).get(key, ClientCounts()), -1)
                if added.total and min(added) >= 0:
                    news[key] = news[key].plus(added)
        for key, counts in news.items():
            self._readings[key].appendleft((now, counts))

    def forget(self, identity: str) -> None:
        for key in (identity, unmatched_key(identity)):
            self._readings.pop(key, None)

    def recent(self, now: float) -> dict[str, RecentCounts]:
        for key, readings in list(self._readings.items()):
            _drop_old(readings, now)
            if not readings:
                del self._readings[key]
        return {
            key: RecentCounts(
                _latest(readings, now - _WINDOW_SECONDS, _WINDOW_REQUESTS),
                _latest(readings, now - _LATEST_SECONDS, _LATEST_REQUESTS),
            )
            for key, readings in self._readings.items()
        }


def _drop_old(readings: deque[tuple[float, ClientCounts]], now: float) -> None:
    """Each holds a request at least, so a window never needs more of the old ones than this."""
    while readings:
        age = now - readings[-1][0]
        if age <= (_WINDOW_SECONDS if len(readings) > _WINDOW_REQUESTS else _FORGOTTEN_AFTER):
            return
        readings.pop()


def _latest(
    readings: Iterable[tuple[float, ClientCounts]], since: float, least: int
) -> ClientCounts:
    """Those from that time on, and as much of the earlier ones as makes `least` requests."""
    found = ClientCounts()
    for time, counts in readings:
        lacking = max(least - found.total, 0)
        found = found.plus(counts, 1 if time >= since else min(lacking / counts.total, 1))
    return found
