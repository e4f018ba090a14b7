"""Brings a run's ledgers up to date with the clock and with the reports that have come.

Storing a report only appends it. A unit that falls due reads all of its reports, and a sweep
through the reports in order of arrival revises what was settled before they came.
"""

from dataclasses import dataclass

from rampgate.evidence.look_context import OutcomeFeed
from rampgate.routing import BASELINE, allocation_of
from rampgate.spec.policy import PolicySpec
from rampgate.store import labels, outcomes
from rampgate.store.outcome_windows import outcome_windows
from rampgate.store.outcomes import FeedPosition
from rampgate.store.progress import Exposures, WindowCursor
from rampgate.store.run_evidence import RunEvidence
from rampgate.store.votes import vote_window
from rampgate.store.windows import AttributionWindow

STEP = 5000
"""The units, labels or reports that one transaction takes on, where the caller brought fewer."""
BUSY = 100
"""A write of this many rows also settles, so that a busy run leaves no backlog for its looks."""


@dataclass(frozen=True, slots=True)
class SettlingStep:
    feeds: dict[str, OutcomeFeed]
    behind: bool
    """More was due than the step could take."""


def settle(book: RunEvidence, now: float, brought: int = 0) -> SettlingStep:
    limit = min(max(STEP, 2 * brought), 20 * STEP)
    if not (events := _events(book.plan)):
        return SettlingStep({}, behind=False)
    heard = outcomes.latest(book.tx, events)
    windows = _windows(book)
    head = max((latest.serial for latest in heard.values()), default=0)
    _sweep(book, windows, min(head, book.progress.swept + limit))
    taken = [labels.score_due(book, now, limit)]
    taken += (w.advance(now, _time(heard, w.event), limit) for w in windows)
    return SettlingStep(
        _feeds(book, heard), behind=head > book.progress.swept or max(taken) >= limit
    )


def keep_up(book: RunEvidence, now: float, rows: int) -> None:
    if rows >= BUSY:
        settle(book, now, rows)


def _events(plan: PolicySpec) -> set[str]:
    sources = [m.outcome or m.label for m in plan.metrics] + [s.interleave for s in plan.stages]
    events = {source.event for source in sources if source}
    if plan.primary and plan.primary.outcome and plan.primary.covariate:
        events.add(plan.primary.covariate)
    return events


def _windows(book: RunEvidence) -> list[AttributionWindow]:
    windows: list[AttributionWindow] = []
    for cohort in book.cohorts():
        votes = vote_window(book, cohort)
        windows += [votes] if votes else outcome_windows(book, cohort)
    return windows


def _sweep(book: RunEvidence, windows: list[AttributionWindow], until: int) -> None:
    if until <= book.progress.swept:
        return
    if any(w.cursor.settled for w in windows) or any(book.progress.unscored.values()):
        arrivals = outcomes.arrivals(book.tx, book.progress.swept, until)
        labels.attach(book, arrivals)
        for window in windows:
            window.revise(window.affected(arrivals))
    book.progress.swept = until


def _feeds(book: RunEvidence, heard: dict[str, FeedPosition]) -> dict[str, OutcomeFeed]:
    """Units are counted in the cohort that the current stage is judged on."""
    trial = allocation_of(book.run)
    cohort = trial.cohort if trial and trial.mode == "split" else BASELINE
    exposures = book.progress.exposures.get(cohort) or Exposures()
    feeds = {}
    for index, metric in enumerate(book.plan.metrics):
        if metric.outcome:
            cursor = exposures.cursors.get(index) or WindowCursor()
            waiting, unheard = exposures.units - cursor.closed, cursor.closed - cursor.settled
            feeds[metric.name] = OutcomeFeed(_time(heard, metric.outcome.event), waiting, unheard)
        elif metric.label:
            waiting = book.progress.unscored.get(index, 0)
            feeds[metric.name] = OutcomeFeed(_time(heard, metric.label.event), waiting)
    return feeds


def _time(heard: dict[str, FeedPosition], event: str) -> float | None:
    return heard[event].time if event in heard else None
