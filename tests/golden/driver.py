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
from unittest.mock import patch

from rampgate.cli import terminal
from rampgate.cli.main import main
from rampgate.evidence import look_context
from rampgate.evidence.batch import RedactedExchange, RedactedResponse, bin_of
from rampgate.evidence.builder import BatchBuilder
from rampgate.evidence.cohort_sums import CohortSums
from rampgate.evidence.fold import UnitOutcome, fold, settle
from rampgate.judge.grading import cohort_batches
from rampgate.lifecycle import steps
from rampgate.lifecycle.scaling import replicas_to_set
from rampgate.lifecycle.snapshot import Pods, Snapshot
from rampgate.metrics.latency import slow_value
from rampgate.routing import BASELINE, bucket, routing_of, stage_cohort, unit_key
from rampgate.spec.load import parse
from rampgate.spec.policy import PolicySpec
from rampgate.spec.reasons import Reason
from rampgate.spec.resources import Key
from rampgate.spec.rollout import RolloutSpec
from rampgate.spec.state import CANDIDATE, CONTROL, UNENROLLED
from rampgate.spec.status import Agreement, Status
from tests.support.decisions import count_ending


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
    if allocation := found.allocation:
        shown |= {"mode": allocation.mode, "cohort": allocation.cohort, "share": allocation.share}
        shown |= {"countedFrom": allocation.counted_from} if allocation.counted_from else {}
    if allocation and unit_ids:
        keys = [unit_key(found.state.key, unit.encode()) for unit in unit_ids]
        shown["slices"] = [[part.end, part.arm] for part in allocation.slices]
        shown["backends"] = [arm.name for arm in found.run.arms]
        shown["arms"] = " ".join(str(allocation.arm(bucket(allocation.salt, key))) for key in keys)
    return shown


class Driver:
    """One rollout. `models` gives, by metric name, a function from a source of chance and a
    backend's name to a request's value: NaN if it cannot be read, and None if there is none."""

    def __init__(self, seed):
        self.seed, self.draw, self.now = seed, random.Random(seed).random, 1_800_000_000.0
        self.status, self.policy, self.rollout, self.generation = {}, None, None, 1
        self.problem = self.unready = self.outage = self.counter_problem = None
        self.models, self.users, self.dropped = {}, 10**9, 0.0
        self.counts_endings = False
        self.replicas = {}
        """The replica counts that the last look ordered, by workload."""
        self._pods, self._known, self._looks = {}, {}, 0
        self._sums, self._units = defaultdict(dict), defaultdict(dict)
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
            update = steps.prepare(snapshot, self.now, f"{self.seed} {self._looks}")
            if (run := update.state.run) and self.outage:
                steps.hold(update, Reason.STORE_UNAVAILABLE, self.outage)
            elif run:
                steps.take_look(update, run, self._evidence(run))
            status = steps.finish(update)
        self.status = _as_released(status.dump())
        self.replicas = {
            w.name: count for w, count in replicas_to_set(snapshot, status, True).items()
        }

    def serve(self, requests):
        """Route so many requests by the status, and add their values to the evidence."""
        found = routing_of(Status.model_validate(self.status))
        if not (found and found.run and requests) or found.state.returning or found.state.bake:
            return
        run, allocation = found.run, found.allocation
        builder, late = BatchBuilder(run.plan), defaultdict(list)
        for _ in range(requests):
            unit = unit_key(found.state.key, b"%d" % (self.draw() * self.users))
            arm = allocation.arm(bucket(allocation.salt, unit)) if allocation else UNENROLLED
            if arm == CANDIDATE and self.dropped and self.draw() < self.dropped:
                continue
            self._count(run, allocation, arm)
            if run.by_weights:
                continue
            if run.measuring:
                self._record(run, builder, late, BASELINE, unit, 0.0, {CONTROL: found.stable.name})
            if allocation and allocation.mode == "split":
                backend = found.stable if arm == UNENROLLED else run.arms[arm]
                self._record(
                    run,
                    builder,
                    late,
                    allocation.cohort,
                    unit,
                    allocation.share,
                    {arm: backend.name},
                )
            elif arm == CANDIDATE and self.now >= allocation.counted_from:
                pair = {CONTROL: run.control.name, CANDIDATE: run.candidate.name}
                self._record(run, builder, late, allocation.cohort, unit, allocation.share, pair)
        self._store(run, [*builder.build(), *cohort_batches(run.plan, late.pop("grades", ()))])
        for (cohort, index), settled in late.items():
            units = self._units[run.id, cohort]
            units |= settle(self._sums[run.id][cohort], index, settled, units)

    def _record(self, run, builder, late, cohort, unit, share, backends):
        part = builder[cohort]
        for arm in backends:
            part.requests[arm] += 1
            part.enrol(unit, arm, self.now)
        for index, metric in enumerate(run.plan.metrics):
            model = None if metric.prometheus else self.models.get(metric.name)
            if not model or (metric.shadow_only and len(backends) == 1):
                continue
            values = {arm: model(self.draw, name) for arm, name in backends.items()}
            values = {arm: value for arm, value in values.items() if value is not None}
            if metric.errors and self.counts_endings:
                for arm, value in values.items():
                    count_ending(part, unit, arm, self.now, share, value)
            if not (metric.outcome or metric.judge or metric.label):
                scored = self._score(part, index, metric, values, run.limits.get(metric.name))
                if len(scored) == len(backends):
                    part.add(index, unit, self.now, scored, share)
            elif UNENROLLED not in backends and len(values) == len(backends):
                self._score_later(run.plan, part, late, cohort, unit, index, values)

    def _score(self, part, index, metric, values, limit):
        scored = {}
        for arm, value in values.items():
            if math.isnan(value):
                part.unreadable[index][arm] += not metric.errors
            elif metric.latency:
                part.histograms[index][arm][bin_of(value)] += 1
                scored |= {arm: slow_value(value, limit.threshold, True)} if limit else {}
            elif metric.drift:
                name = str(value) if metric.drift.of == "classes" else bin_of(value)
                part.histograms[index][arm][name] += 1
                scored[arm] = 0.0
            else:
                scored[arm] = value
        return scored

    def _score_later(self, plan, part, late, cohort, unit, index, values):
        """Outcomes, grades and labels, which here arrive with no delay."""
        if plan.metrics[index].judge:
            replies = [RedactedResponse(arm, "", 200, 0, "") for arm in values]
            sample = RedactedExchange("", cohort, unit, self.now, "", "", replies)
            grades = {arm: None if math.isnan(v) else bool(v) for arm, v in values.items()}
            late["grades"].append((index, sample, grades))
        elif plan.metrics[index].label:
            part.add(index, unit, self.now, values)
        elif len(values) == 1:
            [(arm, value)] = values.items()
            adjusted = index == 0 and plan.primary and plan.primary.covariate
            before = 20 * self.draw() if adjusted else 0.0
            value += before  # A unit keeps its habit, whatever its arm.
            settled = UnitOutcome(unit, arm, self.now, 1, value, before, [(1.0, value)])
            late[cohort, index].append(settled)

    def _store(self, run, batches):
        for added in batches:
            sums = self._sums[run.id].setdefault(added.cohort, CohortSums.empty(run.plan))
            units = self._units[run.id, added.cohort]
            units |= fold(sums, added, units)

    def _count(self, run, allocation, arm):
        """As Prometheus would: by stage and backend, with no regard to units."""
        mirrored, ours = bool(allocation and allocation.mode == "shadow"), arm == CANDIDATE
        for metric in run.plan.metrics:
            if metric.prometheus and metric.prometheus.events:
                stage = (run.stage if allocation else None, run.share, mirrored)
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
        return look_context.Evidence(self._sums[run.id], counters=counters, **self._known)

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
