"""The primary's effect by time since a unit's first exposure, where novelty shows."""

from dataclasses import dataclass

from rampgate.evidence.fold import CohortSums
from rampgate.evidence.unit_records import AGES
from rampgate.spec.quantities import format_duration
from rampgate.spec.state import CANDIDATE, CONTROL
from rampgate.stats.estimate import Estimate, compare
from rampgate.stats.sample_size import LEAST_UNITS


@dataclass(frozen=True, slots=True)
class Span:
    start: float
    end: float | None
    estimate: Estimate
    """Per request, or for an outcome, its events' total in the span per unit."""

    def __str__(self) -> str:
        if self.end is None:
            return f"after {format_duration(self.start)}"
        if not self.start:
            return f"in the first {format_duration(self.end)}"
        return f"from {format_duration(self.start)} to {format_duration(self.end)}"


def effect_by_age(ledger: CohortSums, *, matched: bool = True) -> list[Span]:
    """The spans that have enough units. They describe, and decide nothing."""
    arms = ledger.ages.get(CONTROL, ()), ledger.ages.get(CANDIDATE, ())
    spans = []
    for start, end, control, candidate in zip(AGES, (*AGES[1:], None), *arms, strict=False):
        estimate = compare(control, candidate, matched=matched)
        if estimate and estimate.variance and min(control.units, candidate.units) >= LEAST_UNITS:
            spans.append(Span(start, end, estimate))
    return spans
