"""What a look is told of the posts behind each outcome and label metric."""

from collections.abc import Mapping

from rampgate.attribution import labels
from rampgate.attribution.storage import ArmOutcomes, Exposures, LabelCounts, RunStorage
from rampgate.evidence.look_context import OutcomeFeed
from rampgate.routing import BASELINE, CANARY, allocation_of
from rampgate.stats.sums import Sums

PREDICTION_WAIT = 10.0
"""The seconds for which a label may be ahead of its prediction, before it is called unmatched."""


def feeds_of(
    storage: RunStorage, alive_until: Mapping[str, float], now: float
) -> dict[str, OutcomeFeed]:
    feeds = {}
    for index, metric in enumerate(storage.run.plan.metrics):
        if metric.outcome:
            feeds[metric.name] = _of_outcomes(storage, index, alive_until.get(metric.outcome.event))
        elif metric.label:
            counts = labels.counts_of(storage, index)
            _let_wait(counts, now)
            feeds[metric.name] = OutcomeFeed(
                alive_until.get(metric.label.event),
                open=storage.progress.unscored.get(index, 0),
                posted=max(counts.waited, counts.matched),
                unmatched=max(counts.waited - counts.matched, 0),
            )
    return feeds


def _of_outcomes(storage: RunStorage, metric: int, last_report: float | None) -> OutcomeFeed:
    """Waiting units are counted in the cohort that the current stage is judged on."""
    allocation = allocation_of(storage.run)
    cohort = allocation.cohort if allocation and allocation.mode == "split" else BASELINE
    exposures = storage.progress.exposures.get(cohort) or Exposures()
    cursor = exposures.cursor(metric)
    arms = (storage.progress.exposures.get(CANARY) or Exposures()).cursor(metric).arms
    late = {}
    squares = {}
    for arm, outcomes in arms.items():
        if outcomes.late_n or outcomes.late_yy > 0:
            sums = storage.sums(CANARY).metrics[metric].arm(arm)
            late[arm], squares[arm] = _late_gain(outcomes, sums)
    return OutcomeFeed(
        last_report,
        open=exposures.units - cursor.closed,
        unheard=cursor.closed - cursor.settled,
        late=late,
        late_squares=squares,
        reporting={arm: outcomes.reporting for arm, outcomes in arms.items()} or None,
    )


def _late_gain(outcomes: ArmOutcomes, sums: Sums) -> tuple[float, float]:
    """The total and the squares of what the arm's units would gain. A unit that is left out of a
    mean would join it, and so moves it only by its distance from that mean."""
    mean = sums.mean or 0.0
    weight = sums.n / (sums.n + outcomes.late_n) if sums.n else 1.0
    total = outcomes.late_y - mean * outcomes.late_n
    squares = outcomes.late_yy - 2 * mean * outcomes.late_ny + mean**2 * outcomes.late_n
    return weight * total, weight**2 * max(squares, 0.0)


def _let_wait(counts: LabelCounts, now: float) -> None:
    """Labels wait in lots, so that the counts stay of one size."""
    if now >= counts.waiting_since + PREDICTION_WAIT:
        counts.waited = counts.waiting
    if counts.waited == counts.waiting < counts.posted:
        counts.waiting = counts.posted
        counts.waiting_since = now
