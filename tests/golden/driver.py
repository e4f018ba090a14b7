"""All that the golden tests know of Rampgate's Python names. A refactoring edits this file alone.

Plain data goes in and stored JSON comes out. Chance comes only from `random.random`, whose
sequence Python keeps the same in every version, so the order of the draws here must stay too.
"""

import io
import math
import random
import sys
from collections import defaultdict
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock, patch

from rampgate.cli import terminal
from rampgate.cli.main import main
from rampgate.evidence import batch as batch_module
from rampgate.evidence import look_context
from rampgate.evidence.cohort_sums import CohortSums
from rampgate.evidence.fold import UnitOutcome, fold, settle
from rampgate.judge.grading import cohort_batches
from rampgate.lifecycle import steps
from rampgate.lifecycle.scaling import replicas_to_set
from rampgate.lifecycle.snapshot import Pods, Snapshot
from rampgate.metrics.exchange import Scores
from rampgate.metrics.latency import slow_value
from rampgate.router.observe import ExchangeKey, RunRecorder
from rampgate.router.ship import OpenBatch
from rampgate.routing import BASELINE, bucket, cohorts_of, routing_of, stage_cohort, unit_key
from rampgate.spec.load import parse
from rampgate.spec.policy import PolicySpec
from rampgate.spec.reasons import Reason
from rampgate.spec.resources import Key
from rampgate.spec.rollout import RolloutSpec
from rampgate.spec.state import CANDIDATE, CONTROL, UNENROLLED
from rampgate.spec.status import Agreement, Status


def run_cli(*arguments):
    """The exit code, and all that was printed."""
    output, code = io.StringIO(), 0
    with (
        patch.object(sys, "argv", ["rampgate", *map(str, arguments)]),
        patch.multiple(terminal.console, _width=100, _height=50, _color_system=None),
        patch.multiple(terminal.errors, _width=100, _height=50, _color_system=None),
        patch.object(terminal.errors, "_force_terminal", False),
        redirect_stdout(output),
        redirect_stderr(output),
    ):
        try:
            main()
        except SystemExit as stop:
            code = stop.code
    return code, output.getvalue()


def reopened(stored):
    return _as_released(Status.model_validate(stored).dump())


def _as_released(stored):
    """With a run's stage state as the `notes` that release 0.1.0 kept. Each look reads them back,
    so the migration is shown to lose nothing."""
    if not (run := stored.get("state", {}).get("run")):
        return stored
    state, notes = run.pop("stageState"), {}
    renamed = {"unitsBefore": "before", "rounds": "rounds", "approvedAt": "approved"}
    notes |= {f"stage/{old}": state[new] for new, old in renamed.items() if state.get(new)}
    if "growth" in state:
        notes["stage/growth"] = state["growth"]
    if census := state.get("census"):
        notes |= {"stage/census": census["gained"], "stage/census-age": census["age"]}
    for window in state["windows"]:
        prefix = f"stage/{window['metric']}/{window['minutes']}"
        notes[f"{prefix}/start"] = window["time"]
        for arm in ("control", "candidate"):
            notes[f"{prefix}/{arm}-events"], notes[f"{prefix}/{arm}-total"] = window[arm]
    if waited := run.pop("approvalWait"):
        notes["waited"] = waited
    run["notes"] = notes
    return stored


def plan_hash(stored):
    """Worked out from the run's plan, and not read from the status."""
    state = Status.model_validate(stored).state
    return state.run.plan.hash if state and state.run else None


def routing(stored, unit_ids=()):
    found = routing_of(Status.model_validate(stored))
    if found is None:
        return None
    shown = {"revision": found.revision, "stable": found.stable.name}
    if trial := found.allocation:
        shown |= {"mode": trial.mode, "cohort": trial.cohort, "share": trial.share}
        shown |= {"countedFrom": trial.counted_from} if trial.counted_from else {}
    if trial and unit_ids:
        keys = [unit_key(found.state.key, unit.encode()) for unit in unit_ids]
        shown["slices"] = [[part.end, part.arm] for part in trial.slices]
        shown["backends"] = [arm.name for arm in found.run.arms]
        shown["arms"] = " ".join(str(trial.arm(bucket(trial.salt, key))) for key in keys)
    return shown


class Driver:
    """One rollout. `models` gives, by metric name, a function from a source of chance and a
    backend's name to a request's value: NaN if it cannot be read, and None if there is none."""

    def __init__(self, seed):
        self.seed, self.draw, self.now = seed, random.Random(seed).random, 1_800_000_000.0
        self.status, self.policy, self.rollout, self.generation = {}, None, None, 1
        self.problem = self.unready = self.outage = self.counter_problem = None
        self.models, self.users, self.dropped = {}, 10**9, 0.0
        self.replicas = {}
        """The replica counts that the last look ordered, by workload."""
        self._pods, self._known, self._looks = {}, {}, 0
        self._ledgers, self._units = defaultdict(dict), defaultdict(dict)
        self._counts = defaultdict(dict)

    def pods(self, workload, **fields):
        self._pods[workload] = replace(self._pods.get(workload, Pods(template="a")), **fields)

    def routers(self, **fields):
        self._known["coverage"] = look_context.Coverage(**fields)

    def preflight(self, done, total, **fields):
        self._known["preflight"] = look_context.PreflightProgress(done, total, **fields)

    def votes(self, stage, stable, candidate):
        self._known["votes"] = {stage_cohort(stage): (stable, candidate)}

    def feed(self, metric, **fields):
        self._known.setdefault("feeds", {})[metric] = look_context.OutcomeFeed(**fields)

    def judge(self, metric, unsure=0, problem=None, **agreement):
        judging = look_context.JudgeState(Agreement(**agreement), unsure, problem)
        self._known.setdefault("judges", {})[metric] = judging

    def reading(self, metric, value=None, error=None):
        self._known.setdefault("query_results", {})[metric] = look_context.QueryResult(
            self.now, value, error
        )

    def decide(self):
        """One pass of the controller, from the stored status to the stored status."""
        self._looks += 1
        snapshot = self._snapshot()
        if self.outage and not snapshot.status.state:
            status = steps.unusable(snapshot, self.now, Reason.STORE_UNAVAILABLE, self.outage)
        elif not (snapshot.status.state or snapshot.rollout):
            status = steps.unusable(snapshot, self.now, Reason.INVALID_SPEC, self.problem)
        else:
            draft = steps.prepare(snapshot, self.now, f"{self.seed} {self._looks}")
            if (run := draft.state.run) and self.outage:
                steps.hold(draft, Reason.STORE_UNAVAILABLE, self.outage)
            elif run:
                steps.take_look(draft, run, self._evidence(run))
            status = steps.finish(draft)
        self.status = _as_released(status.dump())
        self.replicas = {
            w.name: count for w, count in replicas_to_set(snapshot, status, True).items()
        }

    def serve(self, requests):
        """Route so many requests by the status, and add their values to the evidence."""
        found = routing_of(Status.model_validate(self.status))
        if not (found and found.run and requests) or found.state.returning:
            return
        run, trial, batch = found.run, found.allocation, OpenBatch()
        queue = SimpleNamespace(open={run.id: batch}, urgent=SimpleNamespace(set=lambda: None))
        recorder, late = RunRecorder(run, queue, Mock()), defaultdict(list)
        for _ in range(requests):
            unit = unit_key(found.state.key, b"%d" % (self.draw() * self.users))
            arm = trial.arm(bucket(trial.salt, unit)) if trial else UNENROLLED
            if arm == CANDIDATE and self.dropped and self.draw() < self.dropped:
                continue
            self._count(run, trial, arm)
            if run.by_weights:
                continue
            if run.measuring:
                self._record(recorder, late, BASELINE, unit, 0.0, {CONTROL: found.stable.name})
            if trial and trial.mode == "split":
                backend = found.stable if arm == UNENROLLED else run.arms[arm]
                self._record(recorder, late, trial.cohort, unit, trial.share, {arm: backend.name})
            elif arm == CANDIDATE and self.now >= trial.counted_from:
                pair = {CONTROL: run.control.name, CANDIDATE: run.candidate.name}
                self._record(recorder, late, trial.cohort, unit, trial.share, pair)
        built = batch.builder.build() if batch.builder else []
        self._store(run, [*built, *cohort_batches(run.plan, late.pop("grades", ()))])
        for (cohort, index), settled in late.items():
            units = self._units[run.id, cohort]
            units |= settle(self._ledgers[run.id][cohort], index, settled, units)

    def _record(self, recorder, late, cohort, unit, share, backends):
        plan, entry = recorder.plan, ExchangeKey(cohort, share, unit, self.now)
        scores = Scores({arm: [None] * len(plan.metrics) for arm in backends}, [], [])
        for index, metric in enumerate(plan.metrics):
            model = None if metric.prometheus else self.models.get(metric.name)
            if not model or (metric.shadow_only and len(backends) == 1):
                continue
            values = {arm: model(self.draw, name) for arm, name in backends.items()}
            values = {arm: value for arm, value in values.items() if value is not None}
            if not (metric.outcome or metric.judge or metric.label):
                self._score(scores, index, metric, values, recorder.thresholds.get(index))
            elif UNENROLLED not in backends and len(values) == len(backends):
                self._score_later(recorder, late, entry, index, values)
        for arm in backends:
            recorder.cohort(cohort).requests[arm] += 1
        recorder.add_scores(entry, scores)

    def _score(self, scores, index, metric, values, threshold):
        for arm, value in values.items():
            if math.isnan(value):
                scores.unreadable += [] if metric.errors else [(index, arm)]
            elif metric.latency:
                scores.bins.append((index, arm, batch_module.bin_of(value)))
                scores.values[arm][index] = slow_value(value, threshold, True)
            elif metric.drift:
                name = str(value) if metric.drift.of == "classes" else batch_module.bin_of(value)
                scores.bins.append((index, arm, name))
                scores.values[arm][index] = 0.0
            else:
                scores.values[arm][index] = value

    def _score_later(self, recorder, late, entry, index, values):
        """Outcomes, grades and labels, which here arrive with no delay."""
        plan, cohort, unit = recorder.plan, entry.cohort, entry.unit
        if plan.metrics[index].judge:
            replies = [batch_module.RedactedResponse(arm, "", 200, 0, "") for arm in values]
            sample = batch_module.RedactedExchange("", cohort, unit, self.now, "", "", replies)
            grades = {arm: None if math.isnan(v) else bool(v) for arm, v in values.items()}
            late["grades"].append((index, sample, grades))
        elif plan.metrics[index].label:
            entry = ExchangeKey(cohort, cohorts_of(plan)[cohort].enrolled_share, unit, self.now)
            recorder.add_values(entry, index, values)
        elif len(values) == 1:
            [(arm, value)] = values.items()
            adjusted = index == 0 and plan.primary and plan.primary.covariate
            before = 20 * self.draw() if adjusted else 0.0
            value += before  # A unit keeps its habit, whatever its arm.
            settled = UnitOutcome(unit, arm, self.now, 1, value, before, [(1.0, value)])
            late[cohort, index].append(settled)

    def _store(self, run, cohort_tallies):
        for tally in cohort_tallies:
            ledger = self._ledgers[run.id].setdefault(tally.cohort, CohortSums.empty(run.plan))
            units = self._units[run.id, tally.cohort]
            units |= fold(ledger, tally, units)

    def _count(self, run, trial, arm):
        """As Prometheus would: by stage and backend, with no regard to units."""
        mirrored, ours = bool(trial and trial.mode == "shadow"), arm == CANDIDATE
        for metric in run.plan.metrics:
            if metric.prometheus and metric.prometheus.events:
                stage = (run.stage if trial else None, run.share, mirrored)
                counts = self._counts[run.id, metric.name].setdefault(stage, ([0, 0], [0, 0]))
                for side in (0, 1) if mirrored and ours else (int(ours),):
                    counts[side][0] += self.models[metric.name](self.draw, run.arms[side].name)
                    counts[side][1] += 1

    def _evidence(self, run):
        counters = {
            name: look_context.ProviderCounts(
                tuple(
                    look_context.Stratum(share, tuple(control), tuple(candidate), mirrored)
                    for (_, share, mirrored), (control, candidate) in stages.items()
                ),
                self.counter_problem,
            )
            for (run_id, name), stages in self._counts.items()
            if run_id == run.id
        }
        return look_context.Evidence(self._ledgers[run.id], counters=counters, **self._known)

    def _snapshot(self):
        status = Status.model_validate(self.status)
        rollout = self.rollout and parse(RolloutSpec, self.rollout)
        backends = [*rollout.backend_paths().values()] if rollout else []
        backends += [version.backend for version in status.state.versions] if status.state else []
        missing = Pods(problem="its workload does not exist")
        return Snapshot(
            Key("default", "bot"),
            status,
            self.generation,
            rollout=rollout,
            policy=self.policy and parse(PolicySpec, self.policy),
            problem=self.problem,
            workloads={
                b.workload: self._pods.get(b.workload.name, missing) for b in backends if b.workload
            },
            unready=self.unready,
        )
