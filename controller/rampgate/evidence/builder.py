"""The one writer of increments and bad events: metric values in, a batch's cohorts out.

Routers give it each request's values. The controller gives it those that come later: labels and
a judge's grades.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from rampgate.evidence.batch import BadEvent, CohortBatch, Endings, Increment, bin_of
from rampgate.routing import BASELINE, Cohort, cohorts_of
from rampgate.spec.metrics import Metric
from rampgate.spec.policy import PolicySpec
from rampgate.spec.state import UNENROLLED


class CohortBuilder:
    """One cohort's part. Its counts are written directly, and its values through `add`."""

    __slots__ = (
        "_abandoned", "_bad_events", "_cohort", "_increments", "_keep_times", "_metrics",
        "_unenrolled", "_zeros", "endings", "histograms", "left_out", "requests", "unreadable",
    )  # fmt: skip

    def __init__(self, cohort: Cohort, metrics: Sequence[Metric], keep_times: bool) -> None:
        self._cohort = cohort
        self._metrics = metrics
        self._keep_times = keep_times
        self._increments: dict[int, dict[object, Increment]] = defaultdict(dict)
        self._bad_events: dict[object, BadEvent] = {}
        self._abandoned: dict[int, BadEvent] = {}
        self._unenrolled: list[float] = []
        # Whole numbers take one byte on the wire, and floats nine.
        self._zeros: list[float] = [0] * (2 * len(metrics))
        self.requests: dict[int, int] = defaultdict(int)
        self.left_out: dict[str, int] = defaultdict(int)
        self.endings: dict[int, Endings] = defaultdict(Endings)
        self.unreadable: dict[int, dict[int, int]] = defaultdict(lambda: defaultdict(int))
        self.histograms: dict[int, dict[int, dict[int | str, int]]] = defaultdict(
            lambda: defaultdict(lambda: defaultdict(int))
        )

    def enrol(self, unit: int, arm: int, time: float) -> list[float]:
        """Gives the unit's totals, laid out as `Increment.values`."""
        if arm == UNENROLLED:
            if not self._unenrolled:
                self._unenrolled = self._zeros.copy()
            return self._unenrolled
        increments = self._increments[arm]
        key = (unit, time) if self._keep_times else unit
        increment = increments.get(key)
        if increment is None:
            increment = increments[key] = Increment(unit, arm, time, self._zeros.copy())
        elif time < increment.time:
            increment.time = time
        return increment.values

    def add(
        self,
        index: int,
        unit: int,
        time: float,
        values: Mapping[int, float],
        share: float | None = None,
        weight: int = 1,
    ) -> int | None:
        """One metric's values for one exchange, by arm. Gives the arm of its bad event, if any.

        `share` is the chance that the exchange was the candidate's. A value that comes after its
        request leaves it out, since only enrolled units get one. `weight` is the number of
        exchanges that a sampled one stands for.
        """
        for arm, value in values.items():
            totals = self.enrol(unit, arm, time)
            totals[2 * index] += weight
            totals[2 * index + 1] += weight * value
        at_fault = self._arm_at_fault(self._metrics[index], values)
        if at_fault is not None:
            chance = self._cohort.enrolled_share if share is None else share
            key = (index, unit, time) if self._keep_times else (index, unit)
            self._bad_events.setdefault(key, BadEvent(index, unit, at_fault, chance, time))
        return at_fault

    def add_success(
        self, unit: int, arm: int, time: float, seconds: float, zeros: list[int], timed: list[int]
    ) -> None:
        """A request with no bad event, as nearly all are, at a fraction of the cost of `add`. It
        is a 0 on the metrics in `zeros`, and its duration enters the histograms of the `timed`."""
        self.requests[arm] += 1
        self.endings[arm].succeeded += 1
        totals = self.enrol(unit, arm, time)
        for index in zeros:
            totals[2 * index] += 1
        for index in timed:
            self.histograms[index][arm][bin_of(seconds * 1000)] += 1

    def add_abandoned(self, unit: int, arm: int, time: float, share: float) -> None:
        """A request whose client left. In a pair it left both models, so that is no bad event."""
        self.endings[arm].abandoned += 1
        if not self._cohort.paired and self._cohort.name != BASELINE:
            self._abandoned.setdefault(unit, BadEvent(0, unit, arm, share, time))

    def add_client_error(self, unit: int, arm: int, time: float, weight: int = 1) -> None:
        """One of the unit's failures, which `add` counts, had a 4xx status."""
        if arm != UNENROLLED:
            self.enrol(unit, arm, time)
            key = (unit, time) if self._keep_times else unit
            self._increments[arm][key].client_errors += weight

    @property
    def rows(self) -> int:
        return (
            sum(map(len, self._increments.values())) + len(self._bad_events) + len(self._abandoned)
        )

    def build(self) -> CohortBatch:
        return CohortBatch(
            self._cohort.name,
            [increment for by_unit in self._increments.values() for increment in by_unit.values()],
            list(self._bad_events.values()),
            self._unenrolled,
            self.requests,
            self.histograms,
            self.unreadable,
            self.endings,
            list(self._abandoned.values()),
            self.left_out,
        )

    def _arm_at_fault(self, metric: Metric, values: Mapping[int, float]) -> int | None:
        """A pair tells the models apart only if it is whole, and just one of them is bad."""
        if not (metric.is_rate and metric.margin) or self._cohort.name == BASELINE:
            return None
        if self._cohort.paired and len(values) < 2:
            return None
        bad = [arm for arm, value in values.items() if metric.is_bad(value)]
        return bad[0] if len(bad) == 1 else None


class BatchBuilder(dict[str, CohortBuilder]):
    """Each cohort's builder, by name. One is made when it is first asked for."""

    def __init__(self, plan: PolicySpec, keep_times: bool = False) -> None:
        """A unit's values are added up under the earliest of their times, which is close enough
        for the moments that a router's batch spans. `keep_times` is for values that are days
        apart, such as a file of labels."""
        self._plan = plan
        self._keep_times = keep_times

    def __missing__(self, name: str) -> CohortBuilder:
        cohort = cohorts_of(self._plan).get(name) or Cohort(name)
        builder = self[name] = CohortBuilder(cohort, self._plan.metrics, self._keep_times)
        return builder

    @property
    def rows(self) -> int:
        return sum(cohort.rows for cohort in self.values())

    def build(self) -> list[CohortBatch]:
        return [cohort.build() for cohort in self.values()]
