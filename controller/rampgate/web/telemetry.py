"""The controller's Prometheus metrics.

No label holds a run, a backend or a unit, so a rollout has a fixed number of series.
"""

import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import get_args

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from rampgate import logs
from rampgate.control.extension import Extension
from rampgate.control.reconcile import RolloutSource
from rampgate.evidence.batch import Batch, PreflightCall
from rampgate.lifecycle.snapshot import Snapshot
from rampgate.notify.extension import NotifyExtension, hold_entry
from rampgate.routing import routing_of, shares_by_arm
from rampgate.spec.reasons import Reason
from rampgate.spec.resources import Key
from rampgate.spec.state import CONTROL, Run
from rampgate.spec.status import MetricStatus, Phase, Status

PHASES = get_args(Phase)
LATE_AFTER = 1.0
_OUTAGES = (Reason.UNAVAILABLE, Reason.CLIENTS_FAILING, Reason.FAILED_OVER)

_OF_A_ROLLOUT = {
    "rollout_phase": (["phase"], "1 for the phase that the rollout is in, 0 for the others."),
    "rollout_outage": (["reason"], "1 while an outage has this reason, and otherwise 0."),
    "rollout_run": ([], "The number of the current or the last run."),
    "rollout_stage": ([], "The stage of the run under way, counted from 1."),
    "rollout_candidate_share": ([], "The share of units that the run's candidates serve."),
    "rollout_hold_timestamp_seconds": ([], "While it holds: when the stage's first hold began."),
    "rollout_rollback_timestamp_seconds": ([], "When it was rolled back, if that was recent."),
    "rollout_evidence_timestamp_seconds": ([], "In a run or bake: when a router last reported."),
    "rollout_bake_end_timestamp_seconds": ([], "While a promotion bakes: when that is due to end."),
    "rollout_bake_breached": ([], "In a bake: 1 while a breach or a shared outage stands."),
    "metric_value": (["metric", "arm"], "A metric's value in an arm."),
    "metric_units": (["metric", "arm"], "The units that the value rests on."),
    "metric_requests": (["metric", "arm", "ending"], "For errors: an arm's requests, by ending."),
    "metric_difference": (["metric"], "Candidate minus control."),
    "metric_interval": (["metric", "end"], "The ends of the difference's interval."),
    "metric_margin": (["metric"], "The difference at which the candidate is too much worse."),
    "metric_breached": (["metric"], "1 if the metric is breached."),
}

_Series = tuple[str, list[str], float | None]
"""A family of _OF_A_ROLLOUT, its own labels, and the value if there is one."""


class Telemetry(Extension):
    def __init__(self, notify: NotifyExtension) -> None:
        self._notify = notify
        self._started_at = time.time()
        self._looks = self._late_looks = self._batches = 0
        self._due_at: dict[Key, float] = {}
        self._heard_at: dict[Key, float] = {}

    async def receive(
        self, key: Key, run: Run, batch: Batch, now: float
    ) -> Sequence[PreflightCall]:
        self._batches += 1
        self._heard_at[key] = now
        return ()

    def observe(self, snapshot: Snapshot, status: Status) -> None:
        now = time.monotonic()
        self._looks += 1
        if now > self._due_at.pop(snapshot.key, now) + LATE_AFTER:
            self._late_looks += 1
        if status.state and (run := status.state.measured_run):
            self._due_at[snapshot.key] = now + run.plan.interval

    def forget(self, key: Key) -> None:
        self._due_at.pop(key, None)
        self._heard_at.pop(key, None)

    def totals(self, source: RolloutSource, store_up: bool) -> Iterator[Metric]:
        """What names no rollout, and so may be shown to anyone."""
        statuses = {key: status for key in source.keys() if (status := source.status(key))}  # noqa: SIM118
        yield GaugeMetricFamily("rampgate_leader", "1 on the replica that decides.", source.leading)
        yield GaugeMetricFamily("rampgate_store_up", "1 if the database answers.", store_up)
        yield CounterMetricFamily("rampgate_looks", "Looks taken.", self._looks)
        late = "Looks that came over a second after their run's interval was up."
        yield CounterMetricFamily("rampgate_late_looks", late, self._late_looks)
        yield CounterMetricFamily("rampgate_batches", "Batches of runs' evidence.", self._batches)
        dropped = "Log lines dropped because standard error was not being read."
        yield CounterMetricFamily("rampgate_dropped_log_lines", dropped, logs.dropped_lines())
        rollouts = GaugeMetricFamily("rampgate_rollouts", "Rollouts by phase.", labels=["phase"])
        counts = Counter(status.phase for status in statuses.values())
        for phase in PHASES:
            rollouts.add_metric([phase], counts[phase])
        attempts = CounterMetricFamily(
            "rampgate_notification_attempts", "Attempts to notify.", labels=["kind", "result"]
        )
        for labels, count in self._notify.attempts.items():
            attempts.add_metric(labels, count)
        yield from (rollouts, attempts)

    def details(self, statuses: Mapping[Key, Status]) -> Iterator[Metric]:
        families = {
            name: GaugeMetricFamily(f"rampgate_{name}", text, labels=["namespace", "rollout", *own])
            for name, (own, text) in _OF_A_ROLLOUT.items()
        }
        for key, status in statuses.items():
            for name, labels, value in self._series(key, status):
                if value is not None:
                    families[name].add_metric([*key, *labels], value)
        return iter(families.values())

    def _series(self, key: Key, status: Status) -> Iterator[_Series]:
        state = status.state
        hold = hold_entry(status)
        routing = routing_of(status)
        shares = shares_by_arm(routing) if routing else {}
        yield from (("rollout_phase", [phase], status.phase == phase) for phase in PHASES)
        outage = status.outage and status.outage.reason
        yield from (("rollout_outage", [str(each)], outage == each) for each in _OUTAGES)
        yield "rollout_run", [], status.run
        yield "rollout_candidate_share", [], sum(shares[arm] for arm in shares if arm > CONTROL)
        yield "rollout_hold_timestamp_seconds", [], hold.time if hold else None
        rollbacks = (
            entry.time
            for entry in (state.journal if state else ())
            if entry.kind == "transition" and entry.phase == "RolledBack"
        )
        yield "rollout_rollback_timestamp_seconds", [], max(rollbacks, default=None)
        if status.bake:
            yield "rollout_bake_end_timestamp_seconds", [], status.bake.ends_at
            yield "rollout_bake_breached", [], status.bake.alert is not None
        if state and (measured := state.measured_run) and not measured.by_weights:
            heard = max(self._heard_at.get(key, self._started_at), measured.started_at)
            yield "rollout_evidence_timestamp_seconds", [], heard
        if not (state and state.run):
            return
        yield "rollout_stage", [], state.run.stage + 1
        for metric in status.metrics:
            yield from _metric_series(metric)


def _metric_series(metric: MetricStatus) -> Iterator[_Series]:
    name = metric.name
    for arm, figures in (("stable", metric.control), ("candidate", metric.candidate)):
        yield "metric_value", [name, arm], figures.value
        yield "metric_units", [name, arm], figures.units
        for ending, count in figures.endings or ():
            yield "metric_requests", [name, arm, ending], count
    yield "metric_difference", [name], metric.difference
    for end, value in zip(("low", "high"), metric.interval or (), strict=False):
        yield "metric_interval", [name, end], value
    worse = -1 if metric.better == "higher" else 1
    yield "metric_margin", [name], metric.margin and worse * metric.margin
    yield "metric_breached", [name], metric.verdict == "breached"
