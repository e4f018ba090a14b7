"""One metric's counts in each stage of a run, from raw counters. No I/O.

A sample counts once however often it is read, so windows overlap, and a restart or a new leader
goes on from the stored tally. Two rules keep the arms comparable: what was added between two
scrapes counts only if both lie in one stage, and neither arm counts while the other is unseen.
"""

import math
from typing import Self

from msgspec import Struct, field, msgpack
from msgspec.structs import replace

from rampgate.evidence.look_context import ProviderCounts, Stratum
from rampgate.providers.scrapes import Sampled, Scrape, Target, is_count, pace_of, scrapes_in
from rampgate.routing import allocation_of
from rampgate.spec.quantities import roughly
from rampgate.spec.state import CANDIDATE, CONTROL, Run

_MISSED_SCRAPES = 3
_LEAST_PATIENCE = 5.0
_LONGEST_WINDOW = 40
"""In scrapes. A longer backlog is read in steps."""
_FORGET_AFTER = 3600.0
"""Seconds for which a target may be silent while others of its arm are heard."""


class Span(Struct):
    """A time in which the traffic was divided in one way."""

    stage: int
    share: float
    mirrored: bool
    start: float
    end: float = math.inf
    counts: list[list[float]] = field(default_factory=lambda: [[0.0, 0.0], [0.0, 0.0]])
    """Events and total, by arm."""

    @property
    def arms(self) -> list[int]:
        """Those that get requests."""
        busy = {CONTROL: self.share < 1, CANDIDATE: self.share > 0 or self.mirrored}
        return [arm for arm in busy if busy[arm]]


class StageCounts(Struct):
    """Stored as it is, so a new field needs a default."""

    read: float
    """The time up to which Prometheus has been read."""
    polled: float = 0.0
    """When that was done."""
    pace: float = 60.0
    resumed: float = 0.0
    """Nothing before this is counted any more, because only one arm was seen then."""
    spans: list[Span] = field(default_factory=list)
    targets: list[dict[str, Target]] = field(default_factory=lambda: [{}, {}])
    problem: str | None = None

    @classmethod
    def of(cls, stored: bytes | None, run: Run) -> Self:
        """With the run's present stage begun."""
        tally = msgpack.decode(stored, type=cls) if stored else cls(run.started_at)
        tally.spans = spans_for(tally.spans, tally.polled, run)
        return tally

    def to_bytes(self) -> bytes:
        return msgpack.encode(self)

    @property
    def patience(self) -> float:
        """Seconds without a sample after which an arm is taken to be unseen."""
        return max(_MISSED_SCRAPES * self.pace, _LEAST_PATIENCE)

    @property
    def has_events(self) -> bool:
        return any(target.events for arm in self.targets for target in arm.values())

    def window(self, until: float) -> tuple[float, float]:
        """What to read next."""
        end = min(until, self.read + max(_LONGEST_WINDOW * self.pace, 60))
        return min(self.read, end) - 2 * self.patience, end

    def take(self, arms: list[Sampled], selectors: list[str], end: float, now: float) -> None:
        """Count what a window holds. `selectors` are those of the totals, for messages."""
        self.pace = pace_of(arms) or self.pace
        span, scrapes = self.spans[-1], [scrapes_in(arm) for arm in arms]
        heard = {arm: self._last_heard(arm, scrapes[arm]) for arm in span.arms}
        both, either = min(heard.values()), max(heard.values())
        self._count(scrapes, both)
        if either - max(both, span.start) > self.patience:
            self.resumed = either
            self._count(scrapes, either)
        self._forget()
        self.read, self.polled = max(self.read, end), now
        faults = (self._fault(arm, arms[arm], selectors[arm], heard[arm], end) for arm in heard)
        self.problem = next(filter(None, faults), None)

    def _last_heard(self, arm: int, scrapes: list[Scrape]) -> float:
        times = [target.time for target in self.targets[arm].values() if target.total]
        return max((*times, *(scrape.time for scrape in scrapes if scrape.total)), default=0.0)

    def _count(self, scrapes: list[list[Scrape]], until: float) -> None:
        for arm, targets in enumerate(self.targets):
            for scrape in (each for each in scrapes[arm] if each.time <= until):
                target = targets.setdefault(scrape.target, Target(0.0, {}, {}))
                if (since := target.time) < scrape.time:
                    self._add(arm, since, scrape.time, *target.advance(scrape))

    def _add(self, arm: int, start: float, end: float, events: float, total: float) -> None:
        for span in self.spans:
            if max(span.start, self.resumed) <= start and end <= span.end and arm in span.arms:
                span.counts[arm][0] += events
                span.counts[arm][1] += total

    def _forget(self) -> None:
        for arm, targets in enumerate(self.targets):
            oldest = max((each.time for each in targets.values()), default=0) - _FORGET_AFTER
            self.targets[arm] = {name: each for name, each in targets.items() if each.time > oldest}

    def _fault(
        self, arm: int, sampled: Sampled, selector: str, heard: float, end: float
    ) -> str | None:
        for series in (*sampled.events, *sampled.total):
            time, value = series.samples[-1]
            if not is_count(value) and end - time <= self.patience:
                name = series.labels.get("__name__", "a counter")
                return f"{name} reads {'NaN' if math.isnan(value) else value}, which is no count"
        # The candidate's series may not exist before its first request.
        expected = self.spans[-1].start if arm == CANDIDATE else 0.0
        if end - max(heard, expected) <= self.patience:
            return None
        if not heard:
            return f"{selector} matches no series"
        return f"{selector} has had no sample for {roughly(end - heard)}"


def spans_for(spans: list[Span], seen: float, run: Run) -> list[Span]:
    """With one for the run's present stage. The last was known to be current at `seen`."""
    trial, stage = allocation_of(run), -1 if run.entered_at is None else run.stage
    share = trial.share if trial and trial.mode == "split" else 0.0
    mirrored = bool(trial and trial.mode != "split")
    start = max(run.entered_at or run.started_at, trial.counted_from if trial else 0.0)
    span = Span(stage, share, mirrored, start)
    if not spans:
        return [span]
    *earlier, last = spans
    if stage <= last.stage:
        return spans
    if run.current.approval and (last.share, last.mirrored) == (share, mirrored):
        return [*earlier, replace(last, stage=stage)]
    # If a whole stage went by unseen, so did the end of the one before it.
    end = run.entered_at if stage == last.stage + 1 and run.entered_at else seen
    return [*earlier, replace(last, end=end), span]


def counters_of(spans: list[Span], problem: str | None) -> ProviderCounts:
    strata = []
    for span in spans:
        (a, b), (c, d) = span.counts
        # A scrape may catch a request that one counter has and the other has not yet.
        if a > 1.05 * b + 20 or c > 1.05 * d + 20:
            return ProviderCounts(
                (), "it has more events than its total; events must be a part of that"
            )
        strata.append(Stratum(span.share, (a, b), (c, d), span.mirrored))
    return ProviderCounts(tuple(strata), problem)
