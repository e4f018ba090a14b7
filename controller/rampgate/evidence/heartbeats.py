"""What is known of each router process: where its batches have got to, and what it may hold."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec import Struct

from rampgate.evidence.batch import SHIP_INTERVAL, Batch
from rampgate.evidence.client_counts import CountsByVersion, with_batch
from rampgate.spec.state import Run

SILENCE_SECONDS = 15.0
"""Seconds without a batch after which a router is taken for dead. A busy controller asks for
pauses of several seconds."""
_MEMORY = 5.0
"""The time constant, in seconds, of a router's recent traffic."""
_LATE = 3.0
"""A batch that took this many seconds to arrive was held up."""
_LONGEST_SPAN = 8.0
"""One that covers more seconds than this had to wait for the one before it."""


class Heartbeat(Struct):
    """From a router's latest batch. Its requests, seconds and batches fade with age."""

    sequence: int
    time: float
    revision: str
    draining: int
    problems: list[str]
    requests: float
    seconds: float
    batches: float
    behind: float = 0.0
    """The seconds of traffic that it has been unable to deliver, as far as is known."""
    scoring_delay: float = 0.0
    in_flight: dict[int, int] = {}
    """The calls that it had open, by arm."""
    cut_off: bool = False
    clients: CountsByVersion = {}
    """Those of all its batches together."""
    unreachable: list[str] = []

    @property
    def held(self) -> float:
        """The requests whose evidence would die with it."""
        return 2 * self.usual + self.behind * self.requests / max(self.seconds, SHIP_INTERVAL)

    @property
    def usual(self) -> float:
        """The requests in one of its recent batches, or in a shipping interval if that is more."""
        return self.requests / max(min(self.batches, self.seconds / SHIP_INTERVAL), 1)


@dataclass(slots=True)
class RouterRecord:
    """One life of one router process."""

    boot: str
    heard: float
    serving: str | None
    """The id of the run that it last had evidence for. None once it has closed."""
    heartbeat: Heartbeat

    def is_live(self, now: float) -> bool:
        return self.serving is not None and now - self.heard <= SILENCE_SECONDS

    def has_sent(self, batch: Batch) -> bool:
        return batch.sequence <= self.heartbeat.sequence


def after_batch(
    before: RouterRecord | None, batch: Batch, now: float, delay: float
) -> RouterRecord:
    """`delay` is how long the batch took to arrive."""
    behind = delay if before and delay > _LATE else 0.0
    if before and before.has_sent(batch):
        before.heartbeat.behind = behind
        return RouterRecord(batch.boot, now, before.serving, before.heartbeat)
    problems = [problem[:500] for problem in batch.problems[:10]]
    heartbeat = Heartbeat(
        batch.sequence, batch.time, batch.revision, batch.draining, problems,
        requests=float(batch.matched), seconds=SHIP_INTERVAL, batches=1.0, behind=behind,
        scoring_delay=batch.scoring_delay, in_flight=batch.in_flight, cut_off=batch.cut_off,
        clients=with_batch(before.heartbeat.clients if before else {}, batch.clients),
        unreachable=batch.unreachable[:10],
    )  # fmt: skip
    if before and before.serving == batch.run:
        last = before.heartbeat
        span = max(batch.time - last.time, 0.0)
        if last.behind or span > _LONGEST_SPAN:  # A backlog is no usual batch.
            heartbeat.batches = max(span / SHIP_INTERVAL, 1)
        kept = math.exp(-span / _MEMORY)
        heartbeat.requests += kept * last.requests
        heartbeat.seconds = span + kept * last.seconds
        heartbeat.batches += kept * last.batches
    return RouterRecord(batch.boot, now, None if batch.closing else batch.run, heartbeat)


def lost_between(before: RouterRecord | None, after: RouterRecord, run: Run) -> float:
    """The requests in batches that were acknowledged, or given up, and are not in this database.
    Batches from before the run began were none of its own."""
    missing = max(after.heartbeat.sequence - (before.heartbeat.sequence if before else 0) - 1, 0)
    possible = max(after.heard - run.started_at, 0) / SHIP_INTERVAL + 1
    usual = max(router.heartbeat.usual for router in (before, after) if router)
    return min(missing, possible) * max(usual, 1)


def lost_in_silence(routers: Sequence[RouterRecord], run: Run, now: float) -> float:
    """The requests that routers may have held when they fell silent."""
    silent = (router for router in routers if router.serving == run.id and not router.is_live(now))
    return sum((router.heartbeat.held for router in silent), 0.0)


def calls_in_flight(routers: Sequence[RouterRecord], run: Run, now: float) -> dict[int, int]:
    """The run's calls that live routers have open, by arm."""
    calls: Counter[int] = Counter()
    for router in routers:
        if router.serving == run.id and router.is_live(now):
            calls.update(router.heartbeat.in_flight)
    return dict(calls)


def unreachable_from_all(routers: Sequence[RouterRecord], now: float) -> frozenset[str]:
    """The versions that no live router can connect to."""
    live = [set(router.heartbeat.unreachable) for router in routers if router.is_live(now)]
    return frozenset(set.intersection(*live) if live else ())


def was_held_up(before: RouterRecord | None, batch: Batch, delay: float) -> bool:
    return delay > _LATE or bool(before and batch.time - before.heartbeat.time > _LONGEST_SPAN)


def mark_outage(
    routers: Sequence[RouterRecord], last_heard: float, now: float
) -> list[RouterRecord]:
    """A held-up batch shows that routers went on serving while they could not be heard. One that
    fell silent with its sender, at `last_heard`, or with all, may have served until now, even if
    it never returns. Gives the routers that it has marked as behind."""
    latest = max((router.heard for router in routers), default=now)
    silences = [began for began in (last_heard, latest) if now - began > _LATE]
    marked = []
    for router in routers:
        heartbeat = router.heartbeat
        slack = 1 + 2 * heartbeat.seconds / heartbeat.batches
        if router.serving and any(abs(began - router.heard) <= slack for began in silences):
            heartbeat.behind = max(heartbeat.behind, now - router.heard)
            marked.append(router)
    return marked
