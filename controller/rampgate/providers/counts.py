"""One metric's counts in each stage of a run, as they are stored for every provider. No I/O.

The arms are comparable only while the traffic is divided in one way, so each stage is counted
apart, and an interval that lies in two stages counts in neither.
"""

import math
from typing import Self

from msgspec import Struct, field, msgpack
from msgspec.structs import replace

from rampgate.evidence.look_context import ProviderCounts, Stratum
from rampgate.routing import allocation_of
from rampgate.spec.state import CANDIDATE, CONTROL, Run


class StageCounts(Struct):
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

    def add(self, arm: int, events: float, total: float) -> None:
        if arm in self.arms:
            self.counts[arm][0] += events
            self.counts[arm][1] += total


class StoredCounts(Struct):
    """A provider's subclass adds what it needs to go on after a restart, or under a new leader.
    It is stored as it is, so a new field needs a default."""

    read: float
    """The time up to which the provider has been read."""
    polled: float = 0.0
    """When that was done."""
    stages: list[StageCounts] = field(default_factory=list, name="spans")
    problem: str | None = None

    @classmethod
    def open(cls, stored: bytes | None, run: Run) -> Self:
        """With the run's present stage begun."""
        counts = msgpack.decode(stored, type=cls) if stored else cls(run.started_at)
        counts.stages = counts._stages_for(run)
        return counts

    def to_bytes(self) -> bytes:
        return msgpack.encode(self)

    def stage_during(self, start: float, end: float) -> StageCounts | None:
        return next((each for each in self.stages if each.start <= start and end <= each.end), None)

    def for_look(self, run: Run, problem: str | None) -> ProviderCounts:
        strata = []
        for stage in self._stages_for(run):
            # A reading may catch a request that one counter has and the other has not yet.
            if any(events > 1.05 * total + 20 for events, total in stage.counts):
                excess = "it has more events than its total; events must be a part of that"
                return ProviderCounts((), excess)
            control, candidate = ((events, total) for events, total in stage.counts)
            strata.append(Stratum(stage.share, control, candidate, stage.mirrored))
        return ProviderCounts(tuple(strata), problem)

    def _stages_for(self, run: Run) -> list[StageCounts]:
        present = _present_stage(run)
        if not self.stages:
            return [present]
        *earlier, last = self.stages
        if present.stage <= last.stage:
            return self.stages
        same_split = last.share == present.share and last.mirrored == present.mirrored
        if run.current.approval and same_split:
            return [*earlier, replace(last, stage=present.stage)]
        # If a whole stage went by unseen, so did the end of the one before it.
        end = run.entered_at if present.stage == last.stage + 1 and run.entered_at else self.polled
        return [*earlier, replace(last, end=end), present]


def _present_stage(run: Run) -> StageCounts:
    allocation = allocation_of(run)
    return StageCounts(
        stage=-1 if run.entered_at is None else run.stage,
        share=allocation.share if allocation and allocation.mode == "split" else 0.0,
        mirrored=bool(allocation and allocation.mode != "split"),
        start=max(run.entered_at or run.started_at, allocation.counted_from if allocation else 0.0),
    )
