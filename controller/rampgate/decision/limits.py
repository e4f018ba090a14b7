"""Margins and effects, frozen in the unit in which they are tested."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace

from rampgate.decision.context import Blocker
from rampgate.evidence.batch import bin_value
from rampgate.evidence.cohort_sums import MetricSums
from rampgate.evidence.look_context import Evidence, OutcomeFeed
from rampgate.messages.numbers import counted, number
from rampgate.routing import BASELINE, stage_cohort
from rampgate.spec.metrics import Metric
from rampgate.spec.quantities import roughly
from rampgate.spec.state import CONTROL, UNENROLLED, Limit, Run
from rampgate.stats.distributions import Bins, percentile, share_beyond
from rampgate.stats.sums import Sums

LEAST_VALUES = 200
LEAST_EVENTS = 25
"""Of a rate, or beyond a percentile. This many give a baseline to about a fifth."""
LEAST_SLOW_SHARE = 0.1
"""The least latency margin, as a part of the share of requests beyond the percentile."""
_PATIENCE = 60.0
_NOTHING = 1e-30


@dataclass(frozen=True, slots=True)
class PendingLimit:
    """Stable has not been measured well enough."""

    why: str
    values: float = 0.0
    stuck: bool = False
    """More traffic is unlikely to help."""
    coming: bool = False
    """Values are on their way, though none may be in."""


def freeze(metric: Metric, stable: MetricSums) -> Limit | PendingLimit:
    """From the policy where that says enough, and else from stable's part of `stable`."""
    assert metric.amount, "a threshold query has no limit"
    if metric.latency:
        return _freeze_latency(metric, bins_of(stable, (CONTROL, UNENROLLED)))
    declared = metric.baseline.plain if metric.baseline else None
    if amount := metric.amount.absolute(declared):
        return Limit(amount=amount, baseline=declared)
    control = stable.arm(CONTROL)
    count, total = control.n + stable.unenrolled[0], control.total + stable.unenrolled[1]
    if count < LEAST_VALUES:
        return PendingLimit(f"{metric.name} has {count:,.0f} of {LEAST_VALUES} values", count)
    if metric.is_rate and 0 < total < LEAST_EVENTS:
        return PendingLimit(f"{metric.name} has {total:,.0f} of {LEAST_EVENTS} events", count)
    if (amount := metric.amount.absolute(total / count)) and amount > _NOTHING:
        return Limit(amount=amount, baseline=total / count)
    why = (
        f"{metric.name} has been 0 over {counted(count, 'value')}, and {metric.amount} of 0 is 0, "
        "so give it an absolute amount or a baseline, and retry"
    )
    return PendingLimit(why, count, stuck=count >= 10 * LEAST_VALUES)


def latency_threshold(metric: Metric, baseline: float) -> float:
    """The milliseconds that the candidate's percentile may rise to, or must fall to."""
    amount = (metric.amount and metric.amount.absolute(baseline)) or 0.0
    return baseline + amount if metric.margin else baseline - amount


def latency_limit(metric: Metric, baseline: float, beyond: float) -> Limit:
    """`beyond` is the share of stable's requests that are slower than `latency_threshold`.

    Where stable's own tail is so long that hardly a request lies between the percentile and the
    threshold, the margin would be 0. The least margin that can be tested stands in for it.
    """
    amount = max(_room(metric, beyond), LEAST_SLOW_SHARE * tail_of(metric))
    return Limit(amount=amount, baseline=baseline, threshold=latency_threshold(metric, baseline))


def tail_of(metric: Metric) -> float:
    assert metric.latency
    return (100 - metric.latency.percentile) / 100


def bins_of(track: MetricSums, arms: Iterable[int]) -> Bins:
    counts: Counter[int | str] = Counter()
    for arm in arms:
        counts.update(track.histograms.get(arm, {}))
    return sorted((bin_value(key), n) for key, n in counts.items() if isinstance(key, int))


def with_limits(run: Run, evidence: Evidence) -> tuple[Run, dict[str, PendingLimit]]:
    """The run with every limit that can now be frozen, and what the others wait for."""
    frozen, pending = {}, {}
    for index, metric in enumerate(run.plan.metrics):
        if metric.amount and metric.name not in run.limits:
            tries = [freeze(metric, track) for track in _stable_tracks(run, evidence, index)]
            best = max(tries, key=lambda t: t.values if isinstance(t, PendingLimit) else math.inf)
            if isinstance(best, PendingLimit):
                pending[metric.name] = _with_feed(best, metric, evidence.feeds.get(metric.name))
            else:
                frozen[metric.name] = best
    return run.replace(limits=run.limits | frozen) if frozen else run, pending


def baseline_wait(pending: Iterable[PendingLimit], waited: float) -> Blocker:
    pending = list(pending)
    text = f"stable is being measured ({', '.join(item.why for item in pending)})"
    if any(item.stuck for item in pending):
        return Blocker("BaselineUnusable", lambda: text, "alert")
    flowing = waited < _PATIENCE or all(item.values or item.coming for item in pending)
    return Blocker("MeasuringBaseline", lambda: text, "time" if flowing else "fault")


def _with_feed(pending: PendingLimit, metric: Metric, feed: OutcomeFeed | None) -> PendingLimit:
    """An outcome's values wait for windows and for reports, which more traffic does not bring."""
    if pending.stuck or not (feed and metric.outcome):
        return pending
    if feed.last_report is None and feed.unheard:
        why = f"{pending.why}, as no {metric.outcome.event} report has come"
        return replace(pending, why=why)
    window = roughly(metric.outcome.window)
    why = f"{pending.why}, and {feed.open:,} more wait for their {window} window"
    return replace(pending, why=why, coming=True) if feed.open else pending


def _stable_tracks(run: Run, evidence: Evidence, index: int) -> list[MetricSums]:
    metric = run.plan.metrics[index]
    if counters := evidence.counters.get(metric.name):
        events, total = (sum(stratum.control[i] for stratum in counters.strata) for i in (0, 1))
        return [MetricSums(arms={CONTROL: Sums.of_events(events, total)})]
    shadows = (stage_cohort(i) for i, stage in enumerate(run.plan.stages) if stage.shadow)
    ledgers = (evidence.cohorts.get(cohort) for cohort in (BASELINE, *shadows))
    return [ledger.metrics[index] for ledger in ledgers if ledger] or [MetricSums()]


def _room(metric: Metric, beyond: float) -> float:
    return tail_of(metric) - beyond if metric.margin else beyond - tail_of(metric)


def _freeze_latency(metric: Metric, bins: Bins) -> Limit | PendingLimit:
    assert metric.latency
    count, least = sum(n for _, n in bins), max(round(LEAST_EVENTS / tail_of(metric)), LEAST_VALUES)
    if count < least:
        return PendingLimit(
            f"{metric.name} has {count:,.0f} of {least:,} successful requests", count
        )
    baseline = percentile(bins, metric.latency.percentile)
    if metric.baseline:
        # A declared baseline that stable itself does not keep to leaves the candidate no room.
        beyond = share_beyond(bins, latency_threshold(metric, metric.baseline.plain))
        if _room(metric, beyond) >= LEAST_SLOW_SHARE * tail_of(metric):
            baseline = metric.baseline.plain
    if (threshold := latency_threshold(metric, baseline)) <= 0:
        why = f"{metric.name} is {number(baseline)} ms, which leaves no room for {metric.amount}"
        return PendingLimit(why, count, stuck=True)
    return latency_limit(metric, baseline, share_beyond(bins, threshold))
