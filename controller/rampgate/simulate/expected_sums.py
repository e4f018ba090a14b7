"""A run's sums as they are expected to be, at a cost that does not grow with the traffic."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rampgate.evidence.cohort_sums import CohortSums, MetricSums
from rampgate.routing import Allocation
from rampgate.simulate.assumptions import Assumptions
from rampgate.simulate.distributions import MetricDistribution
from rampgate.simulate.traffic import TrafficModel
from rampgate.spec.metrics import Primary
from rampgate.spec.state import CANDIDATE, CONTROL
from rampgate.stats.estimate import Estimate, compare
from rampgate.stats.sums import Sums

ARMS = (CONTROL, CANDIDATE)

Counts = tuple[float, float, float]
"""Units, their values, and the squares of each one's count."""


@dataclass(frozen=True, slots=True)
class Enrolment:
    """The shares of all units that joined a cohort's arms at one time."""

    shares: tuple[float, float]
    since: float


class ExpectedSums:
    def __init__(
        self, setting: Assumptions, traffic: TrafficModel, truths: Sequence[MetricDistribution]
    ) -> None:
        self._setting, self._traffic, self.truths = setting, traffic, truths
        self._bands: dict[str, list[Enrolment]] = {}
        self._served: list[Enrolment] = []
        self._mirrored: set[str] = set()

    @property
    def cohorts(self) -> list[str]:
        return list(self._bands)

    def enrol(self, trial: Allocation, now: float) -> None:
        """A stage has begun."""
        share = trial.slices[0].end
        if trial.mode == "shadow":
            self._mirrored.add(trial.cohort)
        else:
            _widen(self._served, (0, share), now)
        control = share if trial.mode == "shadow" else min(share, 1 - share)
        bands = self._bands.setdefault(trial.cohort, [])
        _widen(bands, (control, share), max(now, trial.counted_from))

    def exposed(self, now: float) -> float:
        return self._counts(self._served, now)[CANDIDATE][0]

    def enrolled(self, cohort: str, now: float) -> float:
        """The candidate's units."""
        return self._counts(self._bands[cohort], now)[CANDIDATE][0]

    def ledger(self, cohort: str, now: float) -> CohortSums:
        ledger, counts = (
            CohortSums.empty(self._setting.plan),
            self._counts(self._bands[cohort], now),
        )
        ledger.enrolled = {arm: round(counts[arm][0]) for arm in ARMS}
        ledger.requests, ledger.burn_in = {CANDIDATE: round(counts[CANDIDATE][1])}, 0.0
        ledger.metrics = [MetricSums(self.arms(truth, cohort, now)) for truth in self.truths]
        return ledger

    def arms(self, truth: MetricDistribution, cohort: str, now: float) -> dict[int, Sums]:
        metric, bands = truth.metric, self._bands.get(cohort, [])
        if metric.outcome and cohort in self._mirrored:
            return {}
        delayed = metric.outcome or metric.label
        now -= delayed.window if delayed else 0
        now -= (metric.burn_in or 0) if isinstance(metric, Primary) and not metric.outcome else 0
        arms, struck = {}, self._struck(truth, bands, now)
        for arm, (units, n, nn) in enumerate(self._counts(bands, now)):
            if metric.outcome:
                n = nn = units
            if (kept := truth.coverage) < 1:
                units = _with_values(units, n, kept)
                n, nn = kept * n, kept**2 * nn + kept * (1 - kept) * n
            mean, variance = truth.moments(arm == CANDIDATE, struck)
            alike = self._traffic.correlation
            yy = mean**2 * nn + variance * ((1 - alike) * n + alike * nn)
            spread = self._setting.spread(metric, units)
            arms[arm] = Sums(units, n, mean * n, nn, yy, mean * nn, high=spread)
        return arms

    def _counts(self, bands: list[Enrolment], now: float) -> tuple[Counts, Counts]:
        control = candidate = (0.0, 0.0, 0.0)
        for band in bands:
            more = self._traffic.expected(max(now - band.since, 0))
            control = _plus(control, band.shares[CONTROL], more)
            candidate = _plus(candidate, band.shares[CANDIDATE], more)
        return control, candidate

    def _struck(self, truth: MetricDistribution, bands: list[Enrolment], now: float) -> float:
        """The share of the values so far that came in the incident."""
        if not truth.incident or now <= truth.incident[0]:
            return 0.0
        before, after, so_far = (
            sum([band.shares[CANDIDATE] * max(time - band.since, 0) for band in bands])
            for time in (truth.incident[0], min(truth.incident[1], now), now)
        )
        return so_far and (after - before) / so_far


def _widen(bands: list[Enrolment], shares: tuple[float, float], now: float) -> None:
    control, candidate = (shares[arm] - sum(b.shares[arm] for b in bands) for arm in ARMS)
    bands.append(Enrolment((control, candidate), now))


def _plus(counts: Counts, share: float, more: Counts) -> Counts:
    return counts[0] + share * more[0], counts[1] + share * more[1], counts[2] + share * more[2]


def _with_values(units: float, requests: float, kept: float) -> float:
    """The units that have a value, if each request has one by this chance and units' requests are
    geometric in number."""
    return units and kept * requests / (1 + kept * (requests / units - 1))


# A cohort that has grown large, carried on without drawing its requests.
#
# By then each difference is as good as normal. Divided by its variance, its error is a random walk
# in the inverse of that variance, so a look costs the same at a billion requests as at a thousand.


class Diffusion:
    def __init__(
        self,
        expectation: ExpectedSums,
        cohort: str,
        drawn: CohortSums,
        now: float,
        rng: np.random.Generator,
    ) -> None:
        """Each difference goes on from as many standard errors off as it is in `drawn`."""
        self._expectation, self._cohort, self._rng = expectation, cohort, rng
        expected = expectation.ledger(cohort, now)
        self._walks = list(map(_walk_so_far, drawn.metrics, expected.metrics))

    def ledger(self, now: float) -> CohortSums:
        ledger = self._expectation.ledger(self._cohort, now)
        steps = self._rng.standard_normal(len(self._walks)).tolist()
        for index, (track, step) in enumerate(zip(ledger.metrics, steps, strict=True)):
            if due := _estimate(track):
                walk, before = self._walks[index]
                information = max(1 / due.variance, before)
                walk += step * math.sqrt(information - before)
                self._walks[index] = walk, information
                control, candidate = track.arms[CONTROL], track.arms[CANDIDATE]
                error = walk / information / (control.n + candidate.n)
                _shift(control, -error * candidate.n)
                _shift(candidate, error * control.n)
        return ledger


def _walk_so_far(drawn: MetricSums, expected: MetricSums) -> tuple[float, float]:
    """Where the walk is, and the inverse variance at which it is there."""
    seen, due = _estimate(drawn), _estimate(expected)
    if not (seen and due):
        return 0.0, 0.0
    off = (seen.difference - due.difference) / math.sqrt(seen.variance)
    return off / math.sqrt(due.variance), 1 / due.variance


def _estimate(track: MetricSums) -> Estimate | None:
    estimate = compare(track.arm(CONTROL), track.arm(CANDIDATE))
    return estimate if estimate and estimate.variance > 0 else None


def _shift(sums: Sums, by: float) -> None:
    """Move every value by the same amount."""
    sums.yy += by * (2 * sums.ny + by * sums.nn)
    sums.y, sums.ny = sums.y + by * sums.n, sums.ny + by * sums.nn
