"""Brings a run's sums up to date with routers' batches, the clock and the outcomes that have come.

Storing an outcome only appends it. A unit that falls due reads all of its outcomes, and a sweep
through the outcomes in order of arrival revises what was settled before they came.
"""

from collections import defaultdict
from dataclasses import dataclass

from rampgate.attribution import labels, windows
from rampgate.attribution.feeds import feeds_of
from rampgate.attribution.outcomes import events_of
from rampgate.attribution.storage import RunStorage
from rampgate.evidence.batch import Batch, CohortBatch
from rampgate.evidence.look_context import OutcomeFeed

STEP = 2000
"""The units, labels or outcomes that one transaction takes on, where the caller brought fewer."""
MOST_UNREVISED = 20_000
"""The units that sweeps may note before some must be revised."""
BUSY = 100
"""A write of this many rows also settles, so that a busy run leaves no backlog for its looks."""


@dataclass(frozen=True, slots=True)
class SettlingStep:
    feeds: dict[str, OutcomeFeed]
    behind: bool
    """More was due than the step could take."""


def add_batch(storage: RunStorage, batch: Batch, now: float) -> None:
    progress = storage.progress
    progress.matched += batch.matched
    progress.accounted += batch.matched if batch.counts_endings else 0
    progress.anonymous += batch.anonymous
    progress.lost += batch.lost
    progress.shed += batch.shed
    for part in batch.cohorts:
        _add_requests(storage, part, now)
    labels.add_predictions(storage, batch.predictions)
    impressions = defaultdict(list)
    for impression in batch.impressions:
        impressions[impression.cohort].append(impression)
    for name, shown in impressions.items():
        if window := windows.vote_window(storage, storage.open_cohort(name)):
            window.add_impressions(shown, now)
    rows = sum(len(part.increments) for part in batch.cohorts)
    rows += len(batch.predictions) + len(batch.impressions)
    if rows >= BUSY:
        settle(storage, now, rows)


def settle(storage: RunStorage, now: float, brought: int = 0) -> SettlingStep:
    """One step. It is longer for a caller that has just `brought` many rows."""
    events = events_of(storage.run.plan)
    if not events:
        return SettlingStep({}, behind=False)
    limit = min(max(STEP, 2 * brought), 20 * STEP)
    positions = storage.outcomes.feeds(events)
    alive_until = {event: position.alive_until for event, position in positions.items()}
    last_serial = max((position.serial for position in positions.values()), default=0)
    open_windows: list[windows.AttributionWindow] = []
    for cohort in storage.opened_cohorts():
        votes = windows.vote_window(storage, cohort)
        open_windows += [votes] if votes else windows.outcome_windows(storage, cohort)
    if not _must_revise(open_windows):
        _sweep(storage, open_windows, last_serial, limit)
    behind = last_serial > storage.progress.swept
    if not behind or _must_revise(open_windows):
        for window in open_windows:
            if isinstance(window, windows.OutcomeWindow):
                window.catch_up(limit)
    behind |= labels.score_due(storage, now, limit) >= limit
    for window in open_windows:
        behind |= window.advance(now, alive_until.get(window.event), limit)
        behind |= bool(window.cursor.unrevised)
    return SettlingStep(feeds_of(storage, alive_until, now), behind)


def _add_requests(storage: RunStorage, part: CohortBatch, now: float) -> None:
    cohort = storage.open_cohort(part.cohort)
    primary = storage.run.plan.primary
    known = storage.units_of(part)
    outcome_windows = windows.outcome_windows(storage, cohort)
    # An interleaving's windows open with its lists, not with its increments.
    adjusted = primary and primary.covariate and not primary.outcome and not cohort.paired
    exposures = ((i.unit, i.arm, i.time) for i in part.increments if i.arm >= 0)
    exposed = windows.first_exposures(exposures, known, now) if outcome_windows or adjusted else {}
    exposed_at = {key: unit.exposed_at for key, unit in exposed.items()} if adjusted else {}
    storage.add_requests(part, known, exposed, windows.covariates(storage, cohort, exposed_at))
    windows.admit(outcome_windows, exposed, known)


def _must_revise(open_windows: list[windows.AttributionWindow]) -> bool:
    return sum(len(window.cursor.unrevised) for window in open_windows) >= MOST_UNREVISED


def _sweep(
    storage: RunStorage, open_windows: list[windows.AttributionWindow], until: int, limit: int
) -> None:
    progress = storage.progress
    if until <= progress.swept:
        return
    has_labels = any(metric.label for metric in storage.run.plan.metrics)
    if has_labels or any(window.cursor.settled for window in open_windows):
        until = min(until, progress.swept + limit)
        arrived = storage.outcomes.arrived(progress.swept, until)
        labels.attach_labels(storage, arrived)
        for window in open_windows:
            window.sweep(arrived)
    progress.swept = until
