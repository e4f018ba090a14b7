"""When a guardrail is broken: its estimate is past the margin, and the harm is beyond chance."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from rampgate.decision.context import LookContext, MetricResult
from rampgate.evidence.cohort_sums import WINDOW_MINUTES, BadEventCounts, MetricSums, Window
from rampgate.messages import numbers
from rampgate.spec.quantities import roughly
from rampgate.spec.state import CANDIDATE, CONTROL
from rampgate.stats.estimate import Estimate, compare
from rampgate.stats.evalues import Events, log_tripwire
from rampgate.stats.sample_size import LEAST_UNITS
from rampgate.stats.sequential import radius
from rampgate.stats.sums import Sums

WINDOWS_ALPHA = 0.2
"""What all of a run's windows together add to each test's chance of a false breach, as a part."""
_STANDARD_ERRORS = 1.5
"""How far past the margin a window must be. A long run has thousands of windows, and harm that
is inside the margin would otherwise cross it in one of them by chance."""


@dataclass(slots=True)
class BreachTest:
    scene: LookContext
    finding: MetricResult
    margin: float
    alpha: float
    arm: int = CANDIDATE

    def on_split(self, track: MetricSums, control: Sums, matched: bool, alone: bool) -> None:
        """`alone` says that `control` is from an earlier stage, since stable serves nobody."""
        finding, estimate = self.finding, self.finding.estimate
        if estimate is None:
            estimate = _against_unenrolled(track, self.arm)
            if estimate and self._harm(estimate) > self.margin and self._tripped(track.bad_events):
                self._breach(estimate)
        elif finding.past_margin and self.beyond_chance(estimate, self._events(track.bad_events)):
            self._breach(estimate, against=", against stable in the earlier stages" * alone)
        if finding.breach is None:
            for window in track.windows + track.closed:
                if self._in_window(window, control if alone else None, matched):
                    break

    def on_pairs(self, track: MetricSums) -> None:
        finding, estimate = self.finding, self.finding.estimate
        if estimate is None or not finding.past_margin:
            return
        reach = radius(estimate.variance, self.margin, self.alpha)
        if finding.metric.disagreement:
            # Any two models differ somewhat, so proof that they do is no finding.
            broken = finding.harm - reach > self.margin
        else:
            # Without users at risk only the tripwire is needed for a rate, so it gets both shares.
            broken = self._tripped(track.bad_events, 2 * self.alpha) or finding.harm > reach
        if broken:
            self._breach(estimate)

    def on_counts(self, events: Sequence[Events]) -> None:
        estimate = self.finding.estimate
        if estimate and self.finding.past_margin and self.beyond_chance(estimate, events):
            self._breach(estimate)

    def on_recent_counts(self, recent: Estimate, events: Sequence[Events], minutes: int) -> None:
        clear_of = self.margin + _STANDARD_ERRORS * math.sqrt(recent.variance)
        if self._harm(recent) > clear_of and self.beyond_chance(recent, events, minutes):
            self._breach(recent, minutes)

    def beyond_chance(
        self, estimate: Estimate | None, events: Sequence[Events], minutes: int | None = None
    ) -> bool:
        alpha = self.alpha
        if minutes:
            windows = len(WINDOW_MINUTES) * (self.scene.plan.deadline / (60 * minutes) + 2)
            alpha *= WINDOWS_ALPHA / windows
        if events and log_tripwire(events) >= -math.log(alpha):
            return True
        if estimate is None:
            return False
        return self._harm(estimate) > radius(estimate.variance, self.margin, alpha)

    def _in_window(self, window: Window, earlier: Sums | None, matched: bool) -> bool:
        n_t, y_t = window.totals.get(self.arm, (0.0, 0.0))
        n_c, y_c = (earlier.n, earlier.total) if earlier else window.totals.get(CONTROL, (0, 0))
        if not (n_t and n_c):
            return False
        recent = Estimate(y_c / n_c, y_t / n_t, y_t / n_t - y_c / n_c, 0.0, 0, 0)
        if self._harm(recent) <= self.margin:
            return False
        control = earlier or window.firsts.get(CONTROL) or Sums()
        candidate = window.firsts.get(self.arm) or Sums()
        firsts = compare(control, candidate, matched=matched)
        if firsts is None:
            return False
        # The firsts' variance, scaled as if the window's other values were as independent.
        recent.variance = firsts.variance * min((control.n + candidate.n) / (n_c + n_t), 1)
        recent.candidate_units = candidate.units
        if self._harm(recent) <= self.margin + _STANDARD_ERRORS * math.sqrt(recent.variance):
            return False
        if min(control.units, candidate.units) < LEAST_UNITS / 5:
            firsts = None
        if broken := self.beyond_chance(firsts, self._events(window.bad_events), window.minutes):
            self._breach(recent, window.minutes)
        return broken

    def _harm(self, estimate: Estimate) -> float:
        return -estimate.difference if self.finding.metric.higher_is_better else estimate.difference

    def _tripped(self, strikes: BadEventCounts, alpha: float | None = None) -> bool:
        events = self._events(strikes)
        return bool(events) and log_tripwire(events) >= -math.log(alpha or self.alpha)

    def _events(self, strikes: BadEventCounts) -> list[Events]:
        if not self.finding.metric.is_rate:
            return []
        return [(p, n.get(self.arm, 0), sum(n.values())) for p, n in strikes.items() if p < 1]

    def _breach(self, estimate: Estimate, minutes: int | None = None, against: str = "") -> None:
        def say() -> str:
            who = numbers.units(self.scene.plan, estimate.candidate_units, self.finding.metric)
            when = f" within a recent {roughly(minutes * 60)}" if minutes else ""
            return f"{numbers.movement(self.finding, estimate)} among {who}{when}{against}"

        self.finding.breached(say)


def _against_unenrolled(track: MetricSums, arm: int) -> Estimate | None:
    """For the first moments of a canary, when the control arm may be empty."""
    (count, total), candidate = track.unenrolled, track.arm(arm)
    if not count or (mean := candidate.mean) is None:
        return None
    return Estimate(total / count, mean, mean - total / count, 0.0, 0, candidate.units)
