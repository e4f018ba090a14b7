"""Refuses a malformed batch before any of it is stored."""

import math
from collections.abc import Iterable
from itertools import chain

from rampgate.evidence import batch as batch_module
from rampgate.routing import cohorts_of
from rampgate.spec.state import UNENROLLED, Run

LONGEST_ID = 256

_LARGEST = 2**63 - 1

_LARGEST_COUNT = 2**40

_LAST_BIN = batch_module.bin_of(1e299)


def check_envelope(batch: batch_module.Batch, correction: float) -> None:
    _need(bool(batch.boot), "has no boot id")
    _check_ids((batch.boot, batch.run, batch.revision))
    _need(math.isfinite(batch.time + correction), "has a time that is no number")
    _check_counts((batch.sequence, batch.draining, batch.matched, batch.anonymous))
    _check_counts((batch.lost, batch.shed))


def check_evidence(batch: batch_module.Batch, run: Run) -> None:
    metrics = run.plan.metrics
    stages = {name: cohort.stage for name, cohort in cohorts_of(run.plan).items()}
    requests: list[
        batch_module.Prediction | batch_module.Impression | batch_module.RedactedExchange
    ]
    requests = [*batch.predictions, *batch.impressions, *batch.samples]
    named = {each.cohort for each in requests} | {tally.cohort for tally in batch.cohorts}
    _need(named <= stages.keys(), "names a cohort that the plan does not have")
    _check_ids(each.request for each in requests)
    _check_units(requests)
    for tally in batch.cohorts:
        _check_tally(tally, run)
    _check_arms(run, (arm for each in batch.predictions for arm in each.predicted))
    labels = {index for index, metric in enumerate(metrics) if metric.label}
    _need({p.metric for p in batch.predictions} <= labels, "has a prediction for no label metric")
    judges = {index for index, metric in enumerate(metrics) if metric.judge}
    _need(all(judges.issuperset(s.judges) for s in batch.samples), "has a sample for no judge")
    merged = {name for name, stage in stages.items() if stage and stage.interleave}
    _need({i.cohort for i in batch.impressions} <= merged, "has a list from no interleaving")


def _check_tally(tally: batch_module.CohortBatch, run: Run) -> None:
    metrics = len(run.plan.metrics)
    widths = {len(increment.values) for increment in tally.increments}
    widths.add(len(tally.unenrolled) or 2 * metrics)
    _need(widths == {2 * metrics}, f"has values that are not a pair for each of {metrics} metrics")
    _check_units(tally.increments)
    _check_units(tally.bad_events)
    named = {s.metric for s in tally.bad_events} | {*tally.histograms, *tally.unreadable}
    _need(named <= set(range(metrics)), "names a metric that the plan does not have")
    _need(all(0 <= strike.share <= 1 for strike in tally.bad_events), "has a share outside 0 to 1")
    _check_arms(run, chain((i.arm for i in tally.increments), (s.arm for s in tally.bad_events)))
    _check_arms(run, chain(tally.requests, *tally.histograms.values(), *tally.unreadable.values()))
    _check_counts(
        n for by_arm in (tally.requests, *tally.unreadable.values()) for n in by_arm.values()
    )
    histograms = [bins for arms in tally.histograms.values() for bins in arms.values()]
    numbered = (abs(key) for bins in histograms for key in bins if isinstance(key, int))
    _need(max(numbered, default=0) <= _LAST_BIN, "has a histogram bin that is out of range")
    _check_counts(count for bins in histograms for count in bins.values())


def _check_units(
    rows: Iterable[
        batch_module.Increment
        | batch_module.BadEvent
        | batch_module.Prediction
        | batch_module.Impression
        | batch_module.RedactedExchange
    ],
) -> None:
    sound = all(-_LARGEST - 1 <= row.unit <= _LARGEST and 0 <= row.time < 1e12 for row in rows)
    _need(sound, "has a unit key or a time that is out of range")


def _check_arms(run: Run, arms: Iterable[int]) -> None:
    # A bandit's pick leaves out the arms that were removed, while their batches are on their way.
    most = max(len(run.arms), 1 + len(run.entrants))
    _need(set(arms) <= set(range(UNENROLLED, most)), "names an arm that the run lacks")


def _check_counts(counts: Iterable[int]) -> None:
    _need(all(0 <= count <= _LARGEST_COUNT for count in counts), "has a count that is out of range")


def _check_ids(ids: Iterable[str]) -> None:
    sound = all(len(id) <= LONGEST_ID and id.isprintable() for id in ids)
    _need(sound, f"has an id that is not up to {LONGEST_ID} printable characters")


def _need(condition: bool, fault: str) -> None:
    if not condition:
        raise ValueError(f"The batch {fault}")
