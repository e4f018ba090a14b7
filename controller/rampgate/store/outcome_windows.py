"""A unit's reports become its value on an outcome metric."""

from collections.abc import Mapping, Sequence

from rampgate.evidence.fold import UnitOutcome
from rampgate.spec.sources import OutcomeSource
from rampgate.store import outcomes
from rampgate.store.cohorts import StoredCohort, StoredUnit
from rampgate.store.outcomes import SKEW, NewOutcome
from rampgate.store.run_evidence import RunEvidence
from rampgate.store.windows import AttributionWindow


class OutcomeWindow(AttributionWindow):
    def __init__(
        self, book: RunEvidence, cohort: StoredCohort, metric: int, source: OutcomeSource
    ) -> None:
        super().__init__(book, cohort, metric, source.event, source.window)
        self.metric, self._aggregate = metric, source.aggregate
        self._primary = book.plan.primary if metric == 0 else None

    def affected(self, arrivals: Mapping[str, list[NewOutcome]]) -> set[int]:
        events = {self.event, self._primary and self._primary.covariate}
        late = (a for event in events if event for a in self.late(arrivals.get(event, ())))
        return {arrival.unit for arrival in late if arrival.unit is not None}

    def settle(self, units: Sequence[StoredUnit]) -> None:
        firsts = {unit.key: unit.seen for unit in units}
        found = outcomes.by_unit(
            self.book.tx, self.event, firsts, max(firsts.values()) + self.length
        )
        before = covariates(self.book, self.cohort, firsts) if self._primary else {}
        silent, values = self._value([]), []
        for unit in units:
            value = UnitOutcome(unit.key, unit.arm, unit.seen, *silent, before.get(unit.key, 0.0))
            if unit.key in found:
                self._count(value, found[unit.key])
            values.append(value)
        self.cohort.settle(self.metric, values, units)

    def _count(self, value: UnitOutcome, reported: list[tuple[float, float]]) -> None:
        seen, start = value.time, (self._primary and self._primary.burn_in) or -SKEW
        events = [(at - seen, y) for at, y in reported if seen - SKEW <= at <= seen + self.length]
        value.n, value.y = self._value([amount for age, amount in events if age >= start])
        if self._primary:
            value.events = [(max(age, 0.0), amount) for age, amount in events]

    def _value(self, amounts: list[float]) -> tuple[float, float]:
        if not amounts:
            return float(self._aggregate != "mean"), 0.0
        if self._aggregate == "any":
            return 1.0, float(max(amounts) > 0)
        return 1.0, sum(amounts) / (len(amounts) if self._aggregate == "mean" else 1)


def outcome_windows(book: RunEvidence, cohort: StoredCohort) -> list[OutcomeWindow]:
    """None in a cohort whose users never met the candidate's answers apart from stable's."""
    metrics = () if cohort.paired else enumerate(book.plan.metrics)
    return [OutcomeWindow(book, cohort, index, m.outcome) for index, m in metrics if m.outcome]


def covariates(
    book: RunEvidence, cohort: StoredCohort, firsts: Mapping[int, float]
) -> dict[int, float]:
    """Each unit's total of the primary's covariate before its first exposure."""
    primary = book.plan.primary
    if not (primary and primary.covariate and firsts):
        return {}
    if cohort.stage:
        # Its units may have met the candidate in the canary, and a covariate that held the
        # effect would subtract it.
        firsts = dict.fromkeys(firsts, book.run.started_at)
    # What the window claims as clock skew must not also count as history.
    gap = SKEW if primary.outcome and primary.outcome.event == primary.covariate else 0.0
    found = outcomes.by_unit(book.tx, primary.covariate, firsts, max(firsts.values()))
    return {
        key: sum(amount for time, amount in events if time < firsts[key] - gap)
        for key, events in found.items()
    }
