"""When a guardrail is broken: its estimate is past the margin, and the harm is beyond chance.

Two tests can show that: an exact one on which arm the bad events fell in, and a confidence
sequence on the estimate. Both are also put to windows that restart, so that a long healthy past
does not hide a late failure.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from rampgate.evidence.batch import Endings
from rampgate.evidence.cohort_sums import (
    WINDOW_MINUTES,
    BadEventCounts,
    CohortSums,
    MetricSums,
    Window,
)
from rampgate.evidence.fold import HEAVY
from rampgate.evidence.look_context import LookContext, Stratum
from rampgate.facts.blockers import CallsUnfinished, RequestsTurnedAway
from rampgate.facts.results import Breach, Comparison, MetricResult
from rampgate.metrics.base import MetricKind
from rampgate.spec.state import CONTROL, UNENROLLED, Run, WindowStart
from rampgate.stats.estimate import Estimate, combine, compare
from rampgate.stats.sample_size import LEAST_UNITS
from rampgate.stats.sequential import Events, log_tripwire, radius
from rampgate.stats.sums import Sums

WINDOWS_ALPHA = 0.2
"""What all of a run's windows together add to each test's chance of a false breach, as a part."""

_STANDARD_ERRORS = 1.5
"""How far past the margin a window must be. A long run has thousands of windows, and harm that
is inside the margin would otherwise cross it in one of them by chance."""

_ABANDONED_ALPHA = 0.25
"""What the test of abandoned requests adds to the chance of a false breach, as a part."""
_LEAST_ABANDONING = 10
_TIMES_THE_OTHER_ARM = 5
_PLAIN = 0.9
_PLAIN_UNITS = 3

_COUNTER_WINDOWS = WINDOW_MINUTES[1:]


def find(
    kind: MetricKind[Any], result: MetricResult, context: LookContext, comparison: Comparison
) -> Breach | None:
    metric = result.metric
    if metric.provider and result.value is not None:
        return None if metric.provider.allows(result.value) else Breach(None)
    if not (result.limit and metric.margin):
        return None
    if result.noise is not None:
        # A distance is never below 0, so noise alone makes one.
        return Breach(result.estimate) if result.harm - result.noise > result.limit.amount else None
    test = _BreachTest(kind, context, result, result.limit.amount, context.breach_alpha)
    if result.strata:
        return test.on_counters()
    if not (result.sums and result.control):
        return None
    if comparison.mirrored:
        return test.on_pairs(result.sums, kind.differs_by_nature)
    earlier = result.control if comparison.earlier else None
    if kind.counts_failures and comparison.sums:
        test.may_have_script = result.arm in comparison.sums.client_errors
    breach = test.on_split(result.sums, earlier, comparison.matched)
    if breach is None and kind.counts_failures and comparison.sums:
        cohort = comparison.sums
        plain = _plain_failure(result) or (None if earlier else _all_turned_away(result))
        return plain or test.on_abandoned(cohort, comparison.earlier)
    return breach


def restart_windows(run: Run, context: LookContext) -> Run:
    """Keep the counts at which a provider's windows restart. They have no sums to keep them in."""
    restarted = {}
    for metric in run.plan.metrics:
        counts = context.evidence.counters.get(metric.name)
        if not (metric.margin and counts and counts.strata) or counts.problem:
            continue
        last = counts.strata[-1]
        for minutes in _COUNTER_WINDOWS:
            start = run.stage_state.window_start(metric.name, minutes)
            age = context.now - (start.time if start else context.entered_at)
            if age >= 60 * minutes and last.sound:
                restarted[metric.name, minutes] = WindowStart(
                    metric=metric.name,
                    minutes=minutes,
                    time=context.now,
                    control=last.control,
                    candidate=last.candidate,
                )
    if not restarted:
        return run
    kept = [old for old in run.stage_state.windows if (old.metric, old.minutes) not in restarted]
    return run.replace(stage_state=run.stage_state.replace(windows=(*kept, *restarted.values())))


@dataclass(slots=True)
class _BreachTest:
    kind: MetricKind[Any]
    context: LookContext
    result: MetricResult
    margin: float
    alpha: float
    may_have_script: bool = False
    """Some of the arm's failures had a 4xx status. One broken script can bring those about, long
    before it has sent enough to be seen to dominate."""

    def on_split(self, sums: MetricSums, earlier: Sums | None, matched: bool) -> Breach | None:
        """`earlier` is the control of an earlier stage, where stable serves nobody."""
        estimate = self.result.estimate
        events = self._events(sums.bad_events)
        if estimate is None:
            early = _against_unenrolled(sums, self.result.arm)
            past_margin = early and self._harm(early) > self.margin
            if past_margin and _trips(events, self.alpha):
                return Breach(early, events=_counted(events, self.alpha))
        elif self.result.past_margin and self._sure(estimate, events):
            exact = _counted(events, self.alpha)
            return Breach(estimate, against_earlier=earlier is not None, events=exact)
        for window in sums.windows + sums.closed:
            if breach := self._in_window(window, earlier, matched):
                return breach
        return None

    def on_pairs(self, sums: MetricSums, differs_by_nature: bool) -> Breach | None:
        estimate = self.result.estimate
        if estimate is None or not self.result.past_margin:
            return None
        harm = self.result.harm
        reach = radius(estimate.variance, self.margin, self.alpha)
        if differs_by_nature:
            return Breach(estimate) if harm - reach > self.margin else None
        # Without users at risk a rate needs only the exact test, so that gets both shares.
        exact = _counted(self._events(sums.bad_events), 2 * self.alpha)
        return Breach(estimate, events=exact) if exact or harm > reach else None

    def on_abandoned(self, cohort: CohortSums, earlier: CohortSums | None) -> Breach | None:
        """Clients that give up before the backend's timeout see no error, however long it hangs."""
        abandoned = cohort.abandoned
        if not abandoned.bad_events:
            return None
        totals = {arm: (float(e.total), float(e.abandoned)) for arm, e in cohort.endings.items()}
        whole_run = Window(0, 0, totals, bad_events=abandoned.bad_events)
        before = earlier.endings.get(CONTROL) if earlier else None
        for window in [whole_run, *abandoned.windows, *abandoned.closed]:
            breach = self._abandoned_in(window, before)
            if breach and breach.estimate:
                breach.estimate.candidate_units = cohort.enrolled.get(self.result.arm, 0)
                return breach
        return None

    def _abandoned_in(self, window: Window, earlier: Endings | None) -> Breach | None:
        candidate = _abandonment(window, self.result.arm)
        if not candidate.units:
            return None
        if earlier:
            stable = float(earlier.abandoned), float(earlier.total)
        else:
            stable = _abandonment(window, CONTROL, UNENROLLED).less_scripts(like=candidate)
        estimate = combine([(stable, (candidate.abandoned, candidate.requests))])
        if estimate is None or estimate.difference <= self.margin:
            return None
        minutes = window.minutes or None
        alpha = self._alpha(minutes) * _ABANDONED_ALPHA
        exact = _counted(self._events(window.bad_events), alpha)
        sure = exact is not None
        if earlier and candidate.units >= _LEAST_ABANDONING:
            # With no control left the exact test has nothing to go by. Each unit then counts once.
            variance = estimate.variance * candidate.abandoned / candidate.units
            sure |= estimate.difference > radius(variance, self.margin, alpha)
        enough = candidate.units >= _PLAIN_UNITS and candidate.abandoned >= HEAVY * _PLAIN_UNITS
        plain = enough and _is_plain(estimate)
        if not (sure or plain):
            return None
        alone = earlier is not None
        return Breach(estimate, minutes, alone, abandoned=True, events=exact, plain=plain)

    def on_counters(self) -> Breach | None:
        result = self.result
        if result.past_margin and self._sure(result.estimate, self._counted_events(result.strata)):
            return Breach(result.estimate)
        for minutes in _COUNTER_WINDOWS:
            start = self.context.stage_state.window_start(result.metric.name, minutes)
            recent = result.strata[-1].since(start) if start else result.strata[-1]
            estimate = combine([(recent.control, recent.candidate)]) if recent.sound else None
            if not (estimate and self._well_past(self.margin, estimate)):
                continue
            if self._sure(estimate, self._counted_events([recent]), minutes):
                return Breach(estimate, minutes)
        return None

    def _in_window(self, window: Window, earlier: Sums | None, matched: bool) -> Breach | None:
        arm = self.result.arm
        n_t, y_t = window.totals.get(arm, (0.0, 0.0))
        n_c, y_c = (earlier.n, earlier.total) if earlier else window.totals.get(CONTROL, (0, 0))
        if not (n_t and n_c):
            return None
        if self.result.dominant:
            # The totals are mostly one unit's, whereas each unit is in the firsts once.
            control, candidate = self._firsts(window, earlier)
            if control.n and candidate.n:
                n_c, y_c, n_t, y_t = control.n, control.total, candidate.n, candidate.total
        recent = Estimate(y_c / n_c, y_t / n_t, y_t / n_t - y_c / n_c, 0.0, 0, 0)
        frozen = self.context.limits[self.result.metric.name]
        margin = self.kind.window_margin(frozen.amount, self.result, recent.control)
        if margin is None or self._harm(recent) <= margin:
            return None
        control, candidate = self._firsts(window, earlier)
        firsts = compare(control, candidate, matched=matched)
        if firsts is None:
            return None
        # The firsts' variance, scaled as if the window's other values were as independent.
        recent.variance = firsts.variance * min((control.n + candidate.n) / (n_c + n_t), 1)
        recent.candidate_units = candidate.units
        if not self._well_past(margin, recent):
            return None
        if min(control.units, candidate.units) < LEAST_UNITS / 5:
            firsts = None
        sure = self._sure(firsts, self._events(window.bad_events), window.minutes)
        return Breach(recent, window.minutes, limit=frozen) if sure else None

    def _firsts(self, window: Window, earlier: Sums | None) -> tuple[Sums, Sums]:
        control = earlier or window.firsts.get(CONTROL) or Sums()
        return control, window.firsts.get(self.result.arm) or Sums()

    def _sure(
        self, estimate: Estimate | None, events: Sequence[Events], minutes: int | None = None
    ) -> bool:
        """Whether either test puts the harm beyond chance. `minutes` is a window's length."""
        alpha = self._alpha(minutes)
        if _trips(events, alpha):
            return True
        if estimate is None:
            return False
        return self._harm(estimate) > radius(estimate.variance, self.margin, alpha)

    def _alpha(self, minutes: int | None) -> float:
        if minutes is None:
            return self.alpha
        windows = len(WINDOW_MINUTES) * (self.context.plan.deadline / (60 * minutes) + 2)
        return self.alpha * (WINDOWS_ALPHA / windows)

    def _well_past(self, margin: float, recent: Estimate) -> bool:
        return self._harm(recent) > margin + _STANDARD_ERRORS * math.sqrt(recent.variance)

    def _harm(self, estimate: Estimate) -> float:
        return self.result.metric.harm(estimate.difference)

    def _events(self, bad_events: BadEventCounts) -> list[Events]:
        if not self.result.metric.is_rate:
            return []
        # A unit that is set aside takes its bad event with it. The share at which that came is
        # not kept, so it is taken from the smallest, where it would have weighed most.
        metric, arm = self.result.metric, self.result.arm
        set_aside = sum(
            unit.y < unit.n if metric.higher_is_better else unit.y > 0
            for unit in self.result.dominant.get(arm, ())
        )
        set_aside = max(set_aside, self.may_have_script)
        events: list[Events] = []
        for share, by_arm in sorted(bad_events.items()):
            own = by_arm.get(arm, 0)
            taken = min(own, set_aside)
            set_aside -= taken
            if share < 1:
                events.append((share, own - taken, sum(by_arm.values()) - taken))
        return events

    def _counted_events(self, strata: Sequence[Stratum]) -> list[Events]:
        """The chance is the candidate's share of the requests counted, which is true of a mirror
        too, and of a gateway that was slow to take up a weight."""
        events = []
        for stratum in strata:
            control_total, candidate_total = stratum.control[1], stratum.candidate[1]
            if control_total and candidate_total:
                control, candidate = self._bad(*stratum.control), self._bad(*stratum.candidate)
                share = candidate_total / (control_total + candidate_total)
                events.append((share, candidate, control + candidate))
        return events

    def _bad(self, events: float, total: float) -> float:
        return max(total - events, 0) if self.result.metric.higher_is_better else min(events, total)


def _plain_failure(result: MetricResult) -> Breach | None:
    """A service of a few large units has too few for any test. But if nearly all that they ask of
    the candidate fails, and stable is well, there is no doubt to hold for. Nor is there if most
    of its calls never end, as when a stream sends only pings and so never times out."""
    hanging = result.problem
    if isinstance(hanging, CallsUnfinished) and hanging.sure and hanging.excess > 0.5:
        return Breach(None, plain=True, unfinished=hanging.excess)
    if not (result.estimate and result.sums and _is_plain(result.estimate)):
        return None
    failing = [u for u in result.sums.heaviest.get(result.arm, ()) if u.y >= _PLAIN * u.n]
    not_their_own_doing = [unit for unit in failing if unit.client_errors < unit.y / 2]
    if len(failing) >= _PLAIN_UNITS or len(not_their_own_doing) >= _PLAIN_UNITS - 1:
        return Breach(result.estimate, plain=True)
    return None


def _all_turned_away(result: MetricResult) -> Breach | None:
    """A policy that counts only 5xx has not asked for a candidate that answers 404 to everyone."""
    found = result.problem
    if isinstance(found, RequestsTurnedAway) and _is_plain(found):
        return Breach(None, plain=True, turned_away=found.candidate)
    return None


def _is_plain(failing: Estimate | RequestsTurnedAway) -> bool:
    return failing.candidate >= _PLAIN and failing.control <= 1 - _PLAIN


class _Abandonment(NamedTuple):
    requests: float
    abandoned: float
    units: int
    """Those that abandoned any."""

    def less_scripts(self, like: "_Abandonment") -> tuple[float, float]:
        """Its abandoned requests and all of them, less those of a few units that abandon far
        more each than the other arm's do. They would hide what happens to everyone else."""
        usual = _TIMES_THE_OTHER_ARM * self.units * like.abandoned / like.units
        excess = max(self.abandoned - usual, 0.0)
        return self.abandoned - excess, self.requests - excess


def _abandonment(window: Window, *arms: int) -> _Abandonment:
    totals = [window.totals[arm] for arm in arms if arm in window.totals]
    return _Abandonment(
        sum(requests for requests, _ in totals),
        sum(abandoned for _, abandoned in totals),
        sum(by_arm.get(arm, 0) for by_arm in window.bad_events.values() for arm in arms),
    )


def _trips(events: Sequence[Events], alpha: float) -> bool:
    return bool(events) and log_tripwire(events) >= -math.log(alpha)


def _counted(events: Sequence[Events], alpha: float) -> tuple[float, float] | None:
    """The candidate's bad events and everyone's, if they trip the exact test."""
    if not _trips(events, alpha):
        return None
    return sum(own for _, own, _ in events), sum(count for _, _, count in events)


def _against_unenrolled(sums: MetricSums, arm: int) -> Estimate | None:
    """For the first moments of a canary, when the control arm may be empty."""
    count, total = sums.unenrolled
    candidate = sums.arm(arm)
    if not count or candidate.mean is None:
        return None
    stable = total / count
    return Estimate(stable, candidate.mean, candidate.mean - stable, 0.0, 0, candidate.units)
