"""Simulated traffic through the real routing, ledger and look, with a clock of its own."""

import zlib
from dataclasses import replace

import numpy as np

from rampgate.decision.look import look
from rampgate.evidence import batch
from rampgate.evidence.fold import CohortSums, UnitOutcome
from rampgate.evidence.look_context import Evidence, ProviderCounts, Stratum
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
    return lambda world, arms, users: world.random.random(len(arms)) < chances[arms]


def milliseconds(stable=100.0, slowdown=1.0, sigma=0.5):
    def draw(world, arms, users):
        return stable * slowdown**arms * world.random.lognormal(0, sigma, len(arms))

    return draw


class World:
    """`models` gives, by metric name, a function from (world, arms, users) to the requests' values.
    NaN is an answer that could not be read. A metric with no model gets no values."""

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
        seen = look(self.run, self.evidence, self.now, explain=explain)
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
            if seen.verdict in ENDINGS or (done and done(seen)):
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
        trial = allocation_of(self.run)
        if trial.salt not in self.buckets:
            seed = zlib.crc32(trial.salt.encode())
            self.buckets[trial.salt] = np.random.default_rng(seed).random(self.users, np.float32)
        ends, arms = zip(*((part.end, part.arm) for part in trial.slices), strict=True)
        places = np.searchsorted(ends, self.buckets[trial.salt][users], side="right")
        return np.array([*arms, UNENROLLED])[places]

    def serve(self, users):
        if self.run.measuring:
            self.record(BASELINE, users, np.full(len(users), CONTROL))
        if not (trial := allocation_of(self.run)):
            return
        arms = self.arms_of(users)
        if trial.mode == "split":
            self.record(trial.cohort, users, arms, trial.share)
        else:
            mirrored = users[arms == CANDIDATE]
            both = np.repeat([CONTROL, CANDIDATE], len(mirrored))
            self.record(trial.cohort, np.tile(mirrored, 2), both, 0.5, paired=True)

    def record(self, cohort, users, arms, share=0.0, paired=False):
        ledger = self.evidence.cohorts.get(cohort) or CohortSums.empty(self.plan)
        self.evidence.cohorts[cohort], states = ledger, self.states.setdefault(cohort, {})
        tally, outcomes = batch.CohortBatch(cohort), {}
        values = np.zeros((len(users), len(self.plan.metrics), 2))
        # A model knows a version by the arm that it began in, which a bandit's pick may change.
        served = np.array([int(arm.name[1:]) - 1 for arm in self.run.arms])[np.maximum(arms, 0)]
        for index, metric in enumerate(self.plan.metrics):
            if model := self.models.get(metric.name):
                drawn = np.asarray(model(self, served, users), dtype=float)
                if metric.outcome:
                    outcomes[index] = drawn
                elif (read := self.read(tally, index, drawn, arms)) is not None:
                    values[:, index] = read
                    self.strike(tally, index, read, users, arms, share, paired)
        values, enrolled = values.reshape(-1, 2 * values.shape[1]), arms != UNENROLLED
        rows = zip(*(a[enrolled].tolist() for a in (users, arms, values)), strict=True)
        tally.increments = [batch.Increment(unit, arm, self.now, row) for unit, arm, row in rows]
        tally.unenrolled = values[~enrolled].sum(axis=0).tolist()
        tally.requests = counts_of(arms)
        states |= ledger.fold(tally, states)
        for index, drawn in () if paired else outcomes.items():
            rows = zip(users.tolist(), arms.tolist(), drawn.tolist(), strict=True)
            settled = [UnitOutcome(unit, arm, self.now, 1, y) for unit, arm, y in rows]
            states |= ledger.settle(index, settled, states)

    def read(self, tally, index, drawn, arms):
        """Each request's (n, y), as a router would score it."""
        metric, readable = self.plan.metrics[index], ~np.isnan(drawn)
        tally.unreadable[index] = counts_of(arms[~readable])
        if metric.latency or metric.drift:
            classes = metric.drift and metric.drift.of == "classes"
            bins = np.array([str(v) if classes else batch.bin_of(v) for v in drawn.tolist()])
            tally.histograms[index] = {a: counts_of(bins[arms == a]) for a in counts_of(arms)}
            limit = self.run.limits.get(metric.name)
            if not (limit and limit.threshold):
                return None
            drawn = drawn > limit.threshold
        return np.column_stack([readable, np.where(readable, drawn, 0)]).astype(float)

    def strike(self, tally, index, read, users, arms, share, paired):
        metric = self.plan.metrics[index]
        if not (metric.is_rate and metric.margin and share):
            return
        bad = (read[:, 0] > 0) & metric.is_bad(read[:, 1])
        if paired:
            bad &= ~np.roll(bad, len(bad) // 2)
        # A little noise in the time, so that neither arm's strikes are always the earlier.
        times = self.now + self.random.random(bad.sum()) / 1000
        for unit, arm, time in zip(
            *(a.tolist() for a in (users[bad], arms[bad], times)), strict=True
        ):
            tally.bad_events.append(batch.BadEvent(index, unit, arm, share, time))


class Gateway(World):
    """Traffic split by weights and counted outside: no ledgers, no routers, and one metric."""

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


def counts_of(keys):
    distinct, counts = np.unique(keys, return_counts=True)
    return dict(zip(distinct.tolist(), counts.tolist(), strict=True))


def metric_of(seen, name):
    return next(metric for metric in seen.metrics if metric.name == name)
