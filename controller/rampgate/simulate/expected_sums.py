"""A run's sums as they are expected to be, at a cost that does not grow with the traffic."""

import math
from dataclasses import dataclass

from numpy.random import Generator

from rampgate.evidence.cohort_sums import CohortSums, MetricSums
from rampgate.metrics.comparable import ARMS
from rampgate.routing import Allocation
from rampgate.simulate.scenarios import MetricDistribution, ServiceModel
from rampgate.spec.metrics import Primary
from rampgate.spec.state import CANDIDATE, CONTROL
from rampgate.stats.estimate import Estimate, compare
from rampgate.stats.sums import Sums

Counts = tuple[float, float, float]
"""Units, their values, and the squares of each one's count."""


@dataclass(frozen=True, slots=True)
class Enrolment:
    """The shares of all units that joined a cohort's arms at one time."""

    shares: tuple[float, float]
    since: float


class ExpectedSums:
    def __init__(self, service: ServiceModel) -> None:
        self._service = service
        self.enrolments: dict[str, list[Enrolment]] = {}
        """By cohort."""
        self._served: list[Enrolment] = []
        self._mirrored: set[str] = set()

    def enrol(self, allocation: Allocation, now: float) -> None:
        """A stage has begun."""
        control = candidate = allocation.slices[0].end
        if allocation.mode == "shadow":
            self._mirrored.add(allocation.cohort)
        else:
            control = min(candidate, 1 - candidate)
            _widen(self._served, (0, candidate), now)
        enrolments = self.enrolments.setdefault(allocation.cohort, [])
        _widen(enrolments, (control, candidate), max(now, allocation.counted_from))

    def exposed(self, now: float) -> float:
        return self._counts(self._served, now)[CANDIDATE][0]

    def enrolled(self, cohort: str, now: float) -> float:
        """The candidate's units."""
        return self._counts(self.enrolments[cohort], now)[CANDIDATE][0]

    def cohort_sums(self, cohort: str, now: float) -> CohortSums:
        counts = self._counts(self.enrolments[cohort], now)
        distributions = self._service.distributions
        sums = CohortSums.empty(self._service.assumptions.plan)
        sums.enrolled = {arm: round(counts[arm][0]) for arm in ARMS}
        sums.requests = {CANDIDATE: round(counts[CANDIDATE][1])}
        sums.burn_in = 0.0
        sums.metrics = [MetricSums(self.arm_sums(each, cohort, now)) for each in distributions]
        return sums

    def arm_sums(self, values: MetricDistribution, cohort: str, now: float) -> dict[int, Sums]:
        metric, baseline = values.metric, values.baseline
        if metric.source.needs_live_users and cohort in self._mirrored:
            return {}
        now -= metric.source.delay
        if isinstance(metric, Primary) and metric.burn_in and not metric.source.once_per_unit:
            now -= metric.burn_in
        enrolments = self.enrolments.get(cohort, [])
        in_incident = self._share_in_incident(enrolments, now)
        correlation = self._service.traffic.correlation
        arms = {}
        for arm, (units, n, nn) in enumerate(self._counts(enrolments, now)):
            if metric.source.once_per_unit:
                n = nn = units
            if baseline.coverage < 1:
                units, n, nn = _thinned((units, n, nn), baseline.coverage)
            mean = values.mean(arm, in_incident)
            yy = mean**2 * nn + baseline.variance(mean) * ((1 - correlation) * n + correlation * nn)
            spread = baseline.spread(units)
            # Numbers of a positive mean are never below 0, and others lie on both sides of it.
            low = 0.0 if metric.is_rate or baseline.value > 0 else baseline.value - spread / 2
            arms[arm] = Sums(units, n, mean * n, nn, yy, mean * nn, low=low, high=low + spread)
        return arms

    def _counts(self, enrolments: list[Enrolment], now: float) -> tuple[Counts, Counts]:
        control = candidate = (0.0, 0.0, 0.0)
        for enrolment in enrolments:
            more = self._service.traffic.expected(max(now - enrolment.since, 0))
            control = _plus(control, enrolment.shares[CONTROL], more)
            candidate = _plus(candidate, enrolment.shares[CANDIDATE], more)
        return control, candidate

    def _share_in_incident(self, enrolments: list[Enrolment], now: float) -> float:
        """That of the values so far."""
        start, end = self._service.scenario.incident
        if start == end or now <= start:
            return 0.0
        before, after, so_far = (
            sum([each.shares[CANDIDATE] * max(time - each.since, 0) for each in enrolments])
            for time in (start, min(end, now), now)
        )
        return (after - before) / so_far if so_far else 0.0


def _widen(enrolments: list[Enrolment], shares: tuple[float, float], now: float) -> None:
    control, candidate = (shares[arm] - sum(e.shares[arm] for e in enrolments) for arm in ARMS)
    enrolments.append(Enrolment((control, candidate), now))


def _plus(counts: Counts, share: float, more: Counts) -> Counts:
    return counts[0] + share * more[0], counts[1] + share * more[1], counts[2] + share * more[2]


def _thinned(counts: Counts, kept: float) -> Counts:
    """If each request has a value by this chance, and units' requests are geometric in number."""
    units, n, nn = counts
    with_values = kept * n / (1 + kept * (n / units - 1)) if units else 0.0
    return with_values, kept * n, kept**2 * nn + kept * (1 - kept) * n


class Diffusion:
    """A cohort that has grown large, carried on without drawing its requests.

    By then each difference is as good as normal. Divided by its variance, its error is a random
    walk in the inverse of that variance, so a look costs the same however many requests it sees.
    """

    def __init__(
        self, expected: ExpectedSums, cohort: str, drawn: CohortSums, now: float, rng: Generator
    ) -> None:
        """Each difference goes on from as many standard errors off as it is in `drawn`."""
        self._expected = expected
        self._cohort = cohort
        self._rng = rng
        due = expected.cohort_sums(cohort, now)
        self._walks = list(map(_walk_so_far, drawn.metrics, due.metrics))

    def cohort_sums(self, now: float) -> CohortSums:
        cohort = self._expected.cohort_sums(self._cohort, now)
        steps = self._rng.standard_normal(len(self._walks)).tolist()
        for index, (sums, step) in enumerate(zip(cohort.metrics, steps, strict=True)):
            if due := _estimate(sums):
                walk, before = self._walks[index]
                information = max(1 / due.variance, before)
                walk += step * math.sqrt(information - before)
                self._walks[index] = walk, information
                control, candidate = sums.arms[CONTROL], sums.arms[CANDIDATE]
                error = walk / information / (control.n + candidate.n)
                _shift(control, -error * candidate.n)
                _shift(candidate, error * control.n)
        return cohort


def _walk_so_far(drawn: MetricSums, expected: MetricSums) -> tuple[float, float]:
    """Where the walk is, and the inverse variance at which it is there."""
    seen, due = _estimate(drawn), _estimate(expected)
    if not (seen and due):
        return 0.0, 0.0
    off = (seen.difference - due.difference) / math.sqrt(seen.variance)
    return off / math.sqrt(due.variance), 1 / due.variance


def _estimate(sums: MetricSums) -> Estimate | None:
    estimate = compare(sums.arm(CONTROL), sums.arm(CANDIDATE))
    return estimate if estimate and estimate.variance > 0 else None


def _shift(sums: Sums, by: float) -> None:
    """Move every value by the same amount."""
    sums.yy += by * (2 * sums.ny + by * sums.nn)
    sums.y += by * sums.n
    sums.ny += by * sums.nn
