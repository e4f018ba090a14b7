"""Refuses a malformed batch before any of it is stored."""

import math
from collections.abc import Iterable
from itertools import chain

from rampgate.evidence.batch import (
    BadEvent,
    Batch,
    CohortBatch,
    Impression,
    Increment,
    Prediction,
    RedactedExchange,
    bin_of,
)
from rampgate.routing import cohort_of, cohorts_of
from rampgate.spec.state import UNENROLLED, Run

LONGEST_ID = 256
_LARGEST = 2**63 - 1
_LARGEST_COUNT = 2**40
_LARGEST_UNIT_COUNT = 2**32 - 1
_LAST_BIN = bin_of(1e299)

_OfRequest = Prediction | Impression | RedactedExchange


def check_envelope(batch: Batch, correction: float) -> None:
    _need(bool(batch.boot), "has no boot id")
    _check_ids((batch.boot, batch.run, batch.revision))
    _need(math.isfinite(batch.time + correction), "has a time that is no number")
    _check_counts((batch.sequence, batch.draining, batch.matched, batch.anonymous))
    _check_counts((batch.lost, batch.shed, *batch.in_flight.values()))
    _check_ids((*batch.clients, *batch.unreachable))
    _check_counts(count for counts in batch.clients.values() for count in counts)
    _need(0 <= batch.scoring_delay < math.inf, "has a scoring delay that is out of range")


def check_evidence(batch: Batch, run: Run) -> None:
    metrics = run.plan.metrics
    cohorts = cohorts_of(run.plan)
    requests: list[_OfRequest] = [*batch.predictions, *batch.impressions, *batch.samples]
    named = {each.cohort for each in requests} | {part.cohort for part in batch.cohorts}
    _check_ids(named)
    _need(all(cohort_of(run, name) for name in named), "names a cohort that the plan does not have")
    _check_ids(each.request for each in requests)
    _check_units(requests)
    for part in batch.cohorts:
        _check_cohort(part, run)
    _check_arms(run, (arm for each in batch.predictions for arm in each.predicted))
    labels = {index for index, metric in enumerate(metrics) if metric.label}
    _need({p.metric for p in batch.predictions} <= labels, "has a prediction for no label metric")
    judges = {index for index, metric in enumerate(metrics) if metric.judge}
    _need(all(judges.issuperset(s.judges) for s in batch.samples), "has a sample for no judge")
    merged = {name for name, cohort in cohorts.items() if cohort.stage and cohort.stage.interleave}
    _need({i.cohort for i in batch.impressions} <= merged, "has a list from no interleaving")


def _check_cohort(part: CohortBatch, run: Run) -> None:
    metrics = len(run.plan.metrics)
    widths = {len(increment.values) for increment in part.increments}
    widths.add(len(part.unenrolled) or 2 * metrics)
    _need(widths == {2 * metrics}, f"has values that are not a pair for each of {metrics} metrics")
    _check_units(part.increments)
    _check_counts((i.client_errors for i in part.increments), _LARGEST_UNIT_COUNT)
    events = [*part.bad_events, *part.abandoned]
    _check_units(events)
    named = {e.metric for e in part.bad_events} | {*part.histograms, *part.unreadable}
    _need(named <= set(range(metrics)), "names a metric that the plan does not have")
    _need(all(0 <= event.share <= 1 for event in events), "has a share outside 0 to 1")
    _check_arms(run, chain((i.arm for i in part.increments), (e.arm for e in events), part.endings))
    _check_arms(run, chain(part.requests, *part.histograms.values(), *part.unreadable.values()))
    _check_counts(
        n for by_arm in (part.requests, *part.unreadable.values()) for n in by_arm.values()
    )
    _check_counts(part.left_out.values())
    for ended in part.endings.values():
        # A response leaves `unread` in the batch that has its score.
        _check_counts((ended.succeeded, ended.failed, ended.abandoned, abs(ended.unread)))
    histograms = [bins for arms in part.histograms.values() for bins in arms.values()]
    numbered = (abs(key) for bins in histograms for key in bins if isinstance(key, int))
    _need(max(numbered, default=0) <= _LAST_BIN, "has a histogram bin that is out of range")
    _check_counts(count for bins in histograms for count in bins.values())


def _check_units(rows: Iterable[Increment | BadEvent | _OfRequest]) -> None:
    sound = all(-_LARGEST - 1 <= row.unit <= _LARGEST and 0 <= row.time < 1e12 for row in rows)
    _need(sound, "has a unit key or a time that is out of range")


def _check_arms(run: Run, arms: Iterable[int]) -> None:
    # A bandit's pick leaves out the arms that were removed, while their batches are on their way.
    most = max(len(run.arms), 1 + len(run.entrants))
    _need(set(arms) <= set(range(UNENROLLED, most)), "names an arm that the run lacks")


def _check_counts(counts: Iterable[float], largest: int = _LARGEST_COUNT) -> None:
    _need(all(0 <= count <= largest for count in counts), "has a count that is out of range")


def _check_ids(ids: Iterable[str]) -> None:
    sound = all(len(id) <= LONGEST_ID and id.isprintable() for id in ids)
    _need(sound, f"has an id that is not up to {LONGEST_ID} printable characters")


def _need(condition: bool, fault: str) -> None:
    if not condition:
        raise ValueError(f"The batch {fault}")
