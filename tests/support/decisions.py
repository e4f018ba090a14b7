"""Simulated traffic through the real routing, batch builder and look, on a clock of its own."""

import math
import zlib
from dataclasses import fields, replace
from types import SimpleNamespace

import numpy as np

from rampgate.decision.conclude import conclude
from rampgate.decision.evaluate import classic_test
from rampgate.decision.look import look
from rampgate.evidence.batch import bin_of
from rampgate.evidence.builder import BatchBuilder
from rampgate.evidence.cohort_sums import CohortSums
from rampgate.evidence.fold import UnitOutcome, fold, settle
from rampgate.evidence.look_context import Evidence, ProviderCounts, Stratum
from rampgate.messages.explain import Explanation, explain, explain_conclusion
from rampgate.routing import BASELINE, allocation_of
from rampgate.spec.backend import Backend
from rampgate.spec.policy import PolicySpec
from rampgate.spec.state import CANDIDATE, CONTROL, UNENROLLED, Run, Version

START = 1_800_000_000.0
ENDINGS = ("promote", "rollback", "stop", "finish")

ERRORS = {"name": "errors", "errors": {}, "margin": "2pp"}
REFUSALS = {"name": "refusals", "check": {"refusal": {}}, "margin": "2pp"}
LATENCY = {"name": "latency", "latency": {}, "margin": "15%"}
HELPFUL = {"name": "helpful", "response": {"jsonPath": "$.ok"}, "better": "higher", "effect": "5pp"}
RESOLVED = {
    "name": "resolved",
    "outcome": {"event": "resolved"},
    "better": "higher",
    "effect": "8pp",
}


def canary(percent, duration="1m", **more):
    return {"canary": {"percent": percent, "duration": duration, **more}}


def shadow(percent=50, duration="1m", **more):
    return {"shadow": {"percent": percent, "duration": duration, **more}}


def plan_of(*stages, guardrails=(ERRORS,), **more):
    stages = stages or (canary(50),)
    spec = {"unit": {"header": "x-user"}, "guardrails": guardrails, "stages": stages}
    return PolicySpec.model_validate(spec | more)


def version(name):
    return Version(backend=Backend(name=name, url=f"http://{name}"), identity=name)


def rates(stable, *candidates):
    """A yes-or-no metric, with a rate for each arm."""
    chances = np.array([stable, *(candidates or [stable])])
    return lambda service, arms, users: service.random.random(len(arms)) < chances[arms]


def milliseconds(stable=100.0, slowdown=1.0, sigma=0.5):
    def draw(service, arms, users):
        return stable * slowdown**arms * service.random.lognormal(0, sigma, len(arms))

    return draw


def decided(run, evidence, now, explained=True):
    """A look and its explanation, as one flat record."""
    seen = look(run, evidence, now)
    told = explain(seen) if explained else Explanation("")
    return SimpleNamespace(run=seen.run, **_flat(seen.decision, told))


def concluded(*arguments, **options):
    conclusion = conclude(*arguments, **options)
    tests = [classic_test(result) for result in conclusion.results]
    return SimpleNamespace(
        tests=tests, **_flat(conclusion.decision, explain_conclusion(conclusion))
    )


def _flat(decision, told):
    shown = {field.name: getattr(told, field.name) for field in fields(told)}
    return shown | {"decision": decision.kind, "reason": decision.reason, "alert": decision.alert}


class SimulatedService:
    """`models` gives, by metric name, a function from (service, arms, users) to their values.
    NaN is an answer that could not be read, or for errors a request that was abandoned.
    A metric with no model gets no values."""

    client_errors = False
    """Whether its failures have a 4xx status."""

    def __init__(self, plan, *, seed=0, users=1_000_000, activity=0.0, challengers=0, **models):
        self.random, self.seed, self.now = np.random.default_rng(seed), seed, START
        self.plan, self.users, self.models = plan, users, models
        weights = self.random.lognormal(0, activity, users) if activity else None
        self.popularity = None if weights is None else np.cumsum(weights / weights.sum())
        self.run = Run(
            id="run", salt=f"salt-{seed}", plan=plan, started_at=START,
            control=version("v1"), candidate=version("v2"),
            challengers=tuple(version(f"v{3 + i}") for i in range(challengers)),
        )  # fmt: skip
        self.evidence, self.states, self.buckets = Evidence(cohorts={}), {}, {}

    def know(self, **fields):
        self.evidence = replace(self.evidence, **fields)

    def command(self, **fields):
        self.run = self.run.replace(**fields)

    def look(self, explain=True):
        seen = decided(self.run, self.evidence, self.now, explain)
        self.run = seen.run
        return seen

    def step(self, requests=1000, seconds=30, explain=True):
        self.serve(self.visitors(requests))
        self.now += seconds
        return self.look(explain)

    def until(self, done=None, requests=1000, seconds=30, steps=200, explain=True):
        """The first look that ends the run or is `done`, and else the last."""
        for _ in range(steps):
            seen = self.step(requests, seconds, explain)
            if seen.decision in ENDINGS or (done and done(seen)):
                break
        return seen

    def reach(self, stage, **traffic):
        seen = self.until(lambda s: s.run.stage == stage and s.run.entered_at, **traffic)
        assert self.run.stage == stage, seen.message
        return seen

    def visitors(self, count):
        if self.popularity is None:
            return self.random.integers(0, self.users, count)
        return np.searchsorted(self.popularity, self.random.random(count))

    def arms_of(self, users):
        allocation = allocation_of(self.run)
        if allocation.salt not in self.buckets:
            seed = zlib.crc32(allocation.salt.encode())
            self.buckets[allocation.salt] = np.random.default_rng(seed).random(
                self.users, np.float32
            )
        ends, arms = zip(*((part.end, part.arm) for part in allocation.slices), strict=True)
        places = np.searchsorted(ends, self.buckets[allocation.salt][users], side="right")
        return np.array([*arms, UNENROLLED])[places]

    def serve(self, users):
        if self.run.measuring:
            self.record(BASELINE, users, np.full(len(users), CONTROL))
        if not (allocation := allocation_of(self.run)):
            return
        arms = self.arms_of(users)
        if allocation.mode == "split":
            self.record(allocation.cohort, users, arms, allocation.share)
        else:
            mirrored = users[arms == CANDIDATE]
            both = np.repeat([CONTROL, CANDIDATE], len(mirrored))
            self.record(allocation.cohort, np.tile(mirrored, 2), both, 0.5, paired=True)

    def record(self, cohort, users, arms, share=0.0, paired=False):
        """In shadow the first half of the arrays is stable's, and the second the candidate's."""
        sums = self.evidence.cohorts.get(cohort) or CohortSums.empty(self.plan)
        self.evidence.cohorts[cohort], states = sums, self.states.setdefault(cohort, {})
        builder, outcomes = BatchBuilder(self.plan)[cohort], {}
        builder.requests.update(counts_of(arms))
        for unit, arm in zip(users.tolist(), arms.tolist(), strict=True):
            builder.enrol(unit, arm, self.now)
        # A model knows a version by the arm that it began in, which a bandit's pick may change.
        served = np.array([int(arm.name[1:]) - 1 for arm in self.run.arms])[np.maximum(arms, 0)]
        for index, metric in enumerate(self.plan.metrics):
            if model := self.models.get(metric.name):
                drawn = np.asarray(model(self, served, users), dtype=float)
                if metric.outcome:
                    outcomes[index] = drawn
                elif (values := self.scored(builder, index, drawn, arms)) is not None:
                    self.add(builder, index, values, users, arms, share, paired)
        states |= fold(sums, builder.build(), states)
        for index, drawn in () if paired else outcomes.items():
            rows = zip(users.tolist(), arms.tolist(), drawn.tolist(), strict=True)
            settled = [UnitOutcome(unit, arm, self.now, 1, y) for unit, arm, y in rows]
            states |= settle(sums, index, settled, states)

    def scored(self, builder, index, drawn, arms):
        """Each request's value, as a router would score it."""
        metric = self.plan.metrics[index]
        builder.unreadable[index] = {} if metric.errors else counts_of(arms[np.isnan(drawn)])
        if not (metric.latency or metric.drift):
            return drawn
        classes = metric.drift and metric.drift.of == "classes"
        bins = np.array([str(v) if classes else bin_of(v) for v in drawn.tolist()])
        builder.histograms[index] = {a: counts_of(bins[arms == a]) for a in counts_of(arms)}
        limit = self.run.limits.get(metric.name)
        return (drawn > limit.threshold).astype(float) if limit and limit.threshold else None

    def add(self, builder, index, values, users, arms, share, paired):
        rows = list(zip(users.tolist(), arms.tolist(), values.tolist(), strict=True))
        half = len(rows) // 2
        for exchange in zip(rows[:half], rows[half:], strict=True) if paired else zip(rows):
            read = {arm: value for _, arm, value in exchange if not math.isnan(value)}
            builder.add(index, exchange[0][0], self.now, read, share)
        if self.plan.metrics[index].errors:
            for unit, arm, value in rows:
                count_ending(builder, unit, arm, self.now, share, value)
                if value == 1 and self.client_errors:
                    builder.add_client_error(unit, arm, self.now)


class Gateway(SimulatedService):
    """Traffic split by weights and counted outside: no cohort sums, no routers, and one metric."""

    def __init__(self, plan, stable, candidate, **more):
        super().__init__(plan, **more)
        self.rates, self.strata, self.problem = (stable, candidate), {}, None
        self.command(by_weights=True)

    def visitors(self, count):
        return count

    def serve(self, count):
        run = self.run
        mirrored = run.entered_at is not None and run.current.shadow is not None
        taken = self.random.binomial(count, run.current.percent / 100 if mirrored else run.share)
        key = None if run.entered_at is None else run.stage
        had = self.strata.get(key, Stratum(run.share, (0, 0), (0, 0), mirrored))
        totals = (count if mirrored else count - taken, taken)
        arms = (
            (events + self.random.binomial(n, rate), total + n)
            for (events, total), n, rate in zip(
                (had.control, had.candidate), totals, self.rates, strict=True
            )
        )
        self.strata[key] = Stratum(had.share, *arms, mirrored)
        name = self.plan.metrics[0].name
        self.know(counters={name: ProviderCounts(tuple(self.strata.values()), self.problem)})


def count_ending(builder, unit, arm, time, share, error):
    if math.isnan(error):
        builder.add_abandoned(unit, arm, time, share)
    elif error:
        builder.endings[arm].failed += 1
    else:
        builder.endings[arm].succeeded += 1


def counts_of(keys):
    distinct, counts = np.unique(keys, return_counts=True)
    return dict(zip(distinct.tolist(), counts.tolist(), strict=True))


def metric_of(seen, name):
    return next(metric for metric in seen.metrics if metric.name == name)
