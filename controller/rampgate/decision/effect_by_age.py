"""The primary's effect by time since a unit's first exposure, where novelty shows."""

from dataclasses import dataclass

from rampgate.evidence.cohort_sums import AGES, CohortSums
from rampgate.spec.state import CANDIDATE, CONTROL
from rampgate.stats.estimate import Estimate, compare
from rampgate.stats.sample_size import LEAST_UNITS


@dataclass(frozen=True, slots=True)
class AgeSpan:
    start: float
    end: float | None
    estimate: Estimate
    """Per request, or for an outcome, its events' total in the span per unit."""


def effect_by_age(sums: CohortSums, *, matched: bool = True) -> list[AgeSpan]:
    """The spans that have enough units. They describe, and decide nothing."""
    arms = sums.ages.get(CONTROL, ()), sums.ages.get(CANDIDATE, ())
    spans = []
    for start, end, control, candidate in zip(AGES, (*AGES[1:], None), *arms, strict=False):
        estimate = compare(control, candidate, matched=matched)
        if estimate and estimate.variance and estimate.least_units >= LEAST_UNITS:
            spans.append(AgeSpan(start, end, estimate))
    return spans
