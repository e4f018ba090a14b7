"""One cohort's requests, drawn at random, and what routers would report of them."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import repeat

import numpy as np

from rampgate.evidence.batch import BIN_WIDTH, SMALLEST_BINNED
from rampgate.evidence.cohort_sums import CohortSums, MetricSums
from rampgate.metrics.comparable import has_bad_event
from rampgate.routing import Allocation
from rampgate.simulate.sampled_rows import NO_ROWS, SampledRows
from rampgate.simulate.sampled_sums import (
    SampledMetric,
    Timings,
    abandoned_by_look,
    endings_by_look,
)
from rampgate.simulate.scenarios import HEAVY_CALLER, HeavyCaller, ServiceModel
from rampgate.simulate.traffic import Bursts, fractions
from rampgate.spec.metrics import Primary
from rampgate.spec.state import CANDIDATE, CONTROL, UNENROLLED
from rampgate.stats.accumulate import Floats


class SampledCohort:
    """It is drawn ahead of the looks, and cut back to the look that changed the split."""

    def __init__(self, service: ServiceModel, rng: np.random.Generator, salt: int) -> None:
        """The salt makes units what they are, so all of a run's cohorts share it."""
        self._service = service
        self._rng = rng
        self._salt = salt
        self._bucket_salt, self._loss_salt = map(int, rng.integers(2**62, size=2))
        # A stream of its own, so that a run's requests are the same whether or not they are timed.
        self._timing_rng = np.random.default_rng(self._bucket_salt)
        self.shadow = False
        self.visits = NO_ROWS
        """Every burst that was reported. `n` is its size, and `y` how many of it were abandoned."""
        self._values = [NO_ROWS] * len(service.distributions)
        self._mirrored = [NO_ROWS] * len(service.distributions)
        self.timings: list[list[Timings]] = [[] for _ in service.distributions]
        """By metric."""

    def extend(self, allocation: Allocation, start: float, end: float) -> None:
        self.shadow = allocation.mode == "shadow"
        visits = self._draw_visits(allocation, max(start, min(allocation.counted_from, end)), end)
        self.visits += visits
        for index in range(len(self._values)):
            self._values[index] += self._draw_values(index, visits)
            if self.shadow:
                stable = replace(visits, arm=np.full_like(visits.arm, CONTROL))
                self._mirrored[index] += self._draw_values(index, stable)

    def cut(self, time: float) -> None:
        self.visits = self.visits.until(time)
        self._values = [rows.until(time) for rows in self._values]
        self._mirrored = [rows.until(time) for rows in self._mirrored]
        self.timings = [[each.until(time) for each in drawn] for drawn in self.timings]

    def sums_by_look(self, looks: Floats) -> Iterator[CohortSums]:
        """One object, brought up to each look in turn."""
        sums = CohortSums.empty(self._service.assumptions.plan)
        metrics = [SampledMetric(*self.evidence(index)) for index in range(len(self._values))]
        enrolled = self.visits[self.visits.arm != UNENROLLED].firsts()
        units = [
            enrolled[enrolled.arm == arm].seen(looks).tolist()
            for arm in (CANDIDATE if self.shadow else CONTROL, CANDIDATE)
        ]
        served = self.visits[self.visits.arm == CANDIDATE]
        requests = np.append(0, np.cumsum(served.n))[served.seen(looks)].tolist()
        if self._service.scenario.look_every:
            by_look = self._whole_sums(sums, metrics, looks)
        else:
            by_look = zip(*(metric.sums_by_look(looks) for metric in metrics), strict=True)
        for control, candidate, sent, metric_sums in zip(*units, requests, by_look, strict=True):
            sums.enrolled = {CONTROL: control, CANDIDATE: candidate}
            sums.requests = {CANDIDATE: int(sent)}
            sums.metrics = list(metric_sums)
            yield sums

    def _whole_sums(
        self, sums: CohortSums, metrics: list[SampledMetric], looks: Floats
    ) -> Iterator[tuple[MetricSums, ...]]:
        """With windows, histograms and heaviest units. It also keeps the endings in `sums`."""
        caller = self._service.scenario.heavy_caller
        at_fault = HEAVY_CALLER if caller and caller.at_fault else None
        each = [
            metric.whole_sums_by_look(looks, empty.windowed, timings, at_fault)
            for metric, empty, timings in zip(metrics, sums.metrics, self.timings, strict=True)
        ]
        endings = endings_by_look(*self.endings(), looks)
        abandoned: Iterator[MetricSums] = repeat(sums.abandoned)
        if self.visits.y.any() and not self.shadow:
            ticks = np.concatenate([metric.ticks for metric in metrics])
            abandoned = abandoned_by_look(self.visits, ticks, looks)
        client_errors = self._client_errors(at_fault, looks)
        for metric_sums, by_arm in zip(zip(*each, strict=True), client_errors, strict=True):
            sums.client_errors = by_arm
            sums.endings = next(endings)
            sums.abandoned = next(abandoned)
            yield metric_sums

    def _client_errors(self, at_fault: int | None, looks: Floats) -> list[dict[int, int]]:
        index = self._service.errors_index
        if at_fault is None or index is None:
            return [{}] * len(looks)
        rows = self._values[index][self._values[index].unit == at_fault]
        totals = np.append(0, np.cumsum(rows.y))[rows.seen(looks)].tolist()
        return [{rows.arm.item(0): int(total)} if total else {} for total in totals]

    def endings(self) -> tuple[SampledRows, Floats]:
        """Each arm's visits, and how many requests of each failed."""
        visits = self.visits
        index = self._service.errors_index
        failed = np.zeros_like(visits.n) if index is None else self._values[index].y
        if not self.shadow:
            return visits, failed
        mirrored = failed if index is None else self._mirrored[index].y
        both = visits + replace(visits, arm=np.full_like(visits.arm, CONTROL))
        order = np.argsort(both.time, kind="stable")
        return both[order], np.append(failed, mirrored)[order]

    def evidence(self, index: int) -> tuple[SampledRows, SampledRows]:
        """A metric's values, and the bad events that routers would report."""
        metric = self._service.distributions[index].metric
        if self.shadow:
            return (NO_ROWS, NO_ROWS) if metric.source.needs_live_users else self._pairs(index)
        rows = self._values[index]
        if metric.source.once_per_unit:
            rows = rows[rows.arm != UNENROLLED].firsts()
        elif isinstance(metric, Primary) and metric.burn_in:
            rows = rows[rows.arm != UNENROLLED]
            _, first, place = np.unique(rows.unit, return_index=True, return_inverse=True)
            rows = rows[rows.time - rows.time[first][place] >= metric.burn_in]
        if metric.source.delay:
            rows = replace(rows, time=rows.time + metric.source.delay)
        return rows, rows[has_bad_event(metric, rows.n, rows.y)]

    def _pairs(self, index: int) -> tuple[SampledRows, SampledRows]:
        """A burst is discordant if one model went wrong more often in it than the other."""
        metric = self._service.distributions[index].metric
        stable, candidate = self._mirrored[index], self._values[index]
        both = stable + candidate
        both = both[np.argsort(both.time, kind="stable")]
        if not (metric.margin and metric.is_rate):
            return both, NO_ROWS
        harm = metric.harm(1) * (candidate.y * stable.n - stable.y * candidate.n)
        worse = np.where(harm > 0, CANDIDATE, CONTROL)
        return both, replace(stable, arm=worse)[harm != 0]

    def _draw_visits(self, allocation: Allocation, start: float, end: float) -> SampledRows:
        bursts = self._service.traffic.draw(self._rng, start, end)
        buckets = fractions(self._bucket_salt, bursts.unit)
        place = np.searchsorted([part.end for part in allocation.slices], buckets, side="right")
        arm = np.array([*(part.arm for part in allocation.slices), UNENROLLED])[place]
        size = bursts.size.astype(float)
        share = np.full(len(arm), allocation.share)
        left = self._service.draw_abandoned(self._rng, self._salt, bursts, arm == CANDIDATE)
        visits = SampledRows(bursts.time, bursts.unit, arm, share, size, left)
        if lost := self._service.scenario.lost:
            visits = visits[(arm != CANDIDATE) | (fractions(self._loss_salt, visits.unit) >= lost)]
        if caller := self._service.scenario.heavy_caller:
            visits += self._draw_heavy_caller(caller, allocation.share, start, end)
            visits = visits[np.argsort(visits.time, kind="stable")]
        return visits[visits.arm == CANDIDATE] if self.shadow else visits

    def _draw_heavy_caller(
        self, caller: HeavyCaller, share: float, start: float, end: float
    ) -> SampledRows:
        traffic = replace(self._service.traffic, requests_per_minute=caller.requests_per_minute)
        bursts = traffic.draw(self._rng, start, end)
        unit, arm, shares, left = (
            np.full(len(bursts.time), value) for value in (HEAVY_CALLER, caller.arm, share, 0.0)
        )
        return SampledRows(bursts.time, unit, arm, shares, bursts.size.astype(float), left)

    def _draw_values(self, index: int, visits: SampledRows) -> SampledRows:
        bursts = Bursts(visits.time, visits.unit, (visits.n - visits.y).astype(np.int64))
        salt = self._salt + (index << 41)
        distribution = self._service.distributions[index]
        expected = distribution.expected(salt, bursts, visits.arm == CANDIDATE)
        n, y = distribution.draw(self._rng, bursts, expected)
        if distribution.metric.latency and self._service.scenario.look_every:
            burst, milliseconds = distribution.draw_milliseconds(self._timing_rng, n, y, expected)
            bins = 1 + (np.log(milliseconds / SMALLEST_BINNED) / BIN_WIDTH).astype(np.int64)
            self.timings[index].append(Timings(visits.time[burst], visits.arm[burst], bins))
        return replace(visits, n=n, y=y)
