"""The simulator's sums, beside those that `fold` makes of the same requests."""

from collections import Counter, defaultdict
from dataclasses import astuple, replace

import numpy as np
import pytest
from pytest import approx

from benchmarks.statistics_scenarios import CUSTOMER, HARMS, POLICY, ROWS, SCRIPT, WITH_SHADOW, row
from rampgate.evidence.batch import BadEvent, CohortBatch, Endings, Increment
from rampgate.evidence.cohort_sums import CohortSums
from rampgate.evidence.fold import fold
from rampgate.simulate.sampled_cohort import SampledCohort
from rampgate.simulate.scenarios import HEAVY_CALLER
from rampgate.simulate.traffic import TrafficModel
from rampgate.spec.state import CANDIDATE, CONTROL, UNENROLLED
from rampgate.stats.distributions import percentile, share_beyond

ARMS = (UNENROLLED, CONTROL, CANDIDATE)
FEW_USERS = TrafficModel(90, 40)
"""They return often, and grow heavy."""
LATENCY = 3


def batches_of(cohort, at_fault):
    """What routers would have shipped, by time: a batch for each burst."""
    batches = defaultdict(lambda: CohortBatch("canary"))
    values = defaultdict(list)
    for index, timings in enumerate(cohort.timings):
        rows, bad = cohort.evidence(index)
        for time, unit, arm, _, n, y in each_of(rows):
            values[time, unit, arm] += [n, y]
        for time, unit, arm, share, *_ in each_of(bad):
            batches[time].bad_events.append(BadEvent(index, unit, arm, share, time))
        for time, arm, key in (timing for drawn in timings for timing in each_of(drawn)):
            by_arm = batches[time].histograms.setdefault(index, defaultdict(Counter))
            by_arm[arm][key] += 1
    for (time, unit, arm), pairs in values.items():
        batch = batches[time]
        answered, failed = pairs[4:6]
        batch.endings[arm] = Endings(int(answered - failed), int(failed))
        if arm == UNENROLLED:
            batch.unenrolled = pairs
        else:
            refused = int(failed) if unit == at_fault else 0
            batch.increments.append(Increment(unit, arm, time, pairs, refused))
    for time, unit, arm, share, _, left in each_of(cohort.visits[cohort.visits.y > 0]):
        batches[time].endings[arm].abandoned = int(left)
        batches[time].abandoned.append(BadEvent(0, unit, arm, share, time))
    return sorted(batches.items())


def each_of(columns):
    return zip(*(column.tolist() for column in astuple(columns)), strict=True)


def counted(bad_events):
    return {(share, arm): n for share, by in bad_events.items() for arm, n in by.items() if n}


def windows_of(windows, with_firsts=True):
    """Those with anything in them. Counts and rates are whole numbers, so they are exact."""
    return {
        (window.minutes, window.start): (
            window.totals,
            {arm: sums for arm, sums in window.firsts.items() if sums.units and with_firsts},
            counted(window.bad_events),
        )
        for window in windows
        if window.totals or window.bad_events
    }


def assert_same(ours, live):
    assert ours.enrolled == {CONTROL: 0, CANDIDATE: 0} | live.enrolled
    assert ours.endings == live.endings
    assert ours.client_errors == live.client_errors
    assert counted(ours.abandoned.bad_events) == counted(live.abandoned.bad_events)
    for part in ("windows", "closed"):
        ours_left, live_left = (getattr(each.abandoned, part) for each in (ours, live))
        assert windows_of(ours_left, with_firsts=False) == windows_of(live_left)
    for sums, kept in zip(ours.metrics, live.metrics, strict=True):
        assert sums.unenrolled == kept.unenrolled
        assert counted(sums.bad_events) == counted(kept.bad_events)
        assert windows_of(sums.windows) == windows_of(kept.windows)
        assert windows_of(sums.closed) == windows_of(kept.closed)
        for arm in ARMS:
            assert sums.bins(arm) == kept.bins(arm)
            assert sums.arm(arm) == kept.arm(arm)
            assert_same_heaviest(sums.heaviest.get(arm, []), kept.heaviest.get(arm, []))
        assert {arm: sums.unit_totals[arm] for arm in kept.unit_totals} == kept.unit_totals


def assert_same_heaviest(ours, live):
    """Units that tie may come in any order, and either may have the last place."""
    assert [unit.n for unit in ours] == [unit.n for unit in live]
    assert all(unit in live for unit in ours if unit.n > ours[-1].n or len(ours) == 1)


@pytest.mark.parametrize(
    ("policy", "stages", "conditions"),
    [
        (POLICY, (2, 3), {"abandoned": (0.01, 0.1)}),
        (POLICY, (1, 3), {"heavy_caller": replace(SCRIPT, requests_per_minute=30)}),
        (POLICY, (3,), {"heavy_caller": replace(CUSTOMER, requests_per_minute=30, failing=0.2)}),
        (WITH_SHADOW | {"stages": [{"shadow": {"percent": 50, "duration": "1h"}}]}, (0,), {}),
    ],
    ids=["abandoned", "script", "customer", "shadow"],
)
def test_simulated_sums_are_those_that_a_live_run_keeps(policy, stages, conditions):
    service = row("any", HARMS["refusals doubled"], policy, **conditions)[1].service(FEW_USERS)
    cohort = SampledCohort(service, np.random.default_rng(1), 1 << 45)
    for step, stage in enumerate(stages):
        cohort.extend(service.assumptions.allocation(stage, 0), step * 900, step * 900 + 1000)
        cohort.cut((step + 1) * 900)
    caller = service.scenario.heavy_caller
    batches = batches_of(cohort, HEAVY_CALLER if caller and caller.at_fault else None)
    live, units = CohortSums.empty(service.assumptions.plan), {}
    looks = np.arange(1.0, 900 * len(stages), 23)
    for now, ours in zip(looks, cohort.sums_by_look(looks), strict=True):
        while batches and batches[0][0] <= now:
            units |= fold(live, batches.pop(0)[1], units)
        assert_same(ours, live)
    latency = live.metrics[LATENCY]
    assert latency.closed and latency.heaviest and latency.histograms
    assert bool(live.abandoned.closed) == ("abandoned" in conditions)


@pytest.mark.parametrize(
    ("name", "level"), [("latency up, 1.4x", 1.5), ("latency down, 1.4x", 0.6)]
)
def test_drawn_durations_have_the_percentiles_and_the_slow_share_that_were_asked_for(name, level):
    service = ROWS[name].service(TrafficModel(600, 100_000, drift=(0, 0)))
    cohort = SampledCohort(service, np.random.default_rng(2), 2 << 45)
    cohort.extend(service.assumptions.allocation(3, 0), 0, 20_000)
    sums = next(cohort.sums_by_look(np.array([20_000.0]))).metrics[LATENCY]
    for arm, p95 in ((CONTROL, 1000 * level), (CANDIDATE, 1400 * level)):
        assert percentile(sums.bins(arm), 95) == approx(p95, rel=0.03)
        assert percentile(sums.bins(arm), 50) == approx(p95 / np.exp(0.5 * 1.645), rel=0.03)
        assert share_beyond(sums.bins(arm), 1150) == approx(sums.arm(arm).mean, abs=0.004)
