"""Everything that one look may know."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

from rampgate.evidence.cohort_sums import CohortSums
from rampgate.spec.policy import PolicySpec
from rampgate.spec.state import Limit, Run, StageState, WindowStart
from rampgate.spec.status import Agreement


@dataclass(frozen=True, slots=True)
class OutcomeFeed:
    """The state of the posts behind one outcome or label metric."""

    last_report: float | None = None
    open: int = 0
    """Units whose window has not closed."""
    unheard: int = 0
    """Units whose window has closed with no outcome posted, for anyone, since they were first seen.
    They are not counted until the feed shows life."""
    late: Mapping[int, float] = field(default_factory=dict)
    """By arm of the canary: what outcomes would have added to the units' values, had they not come
    after their windows with no `time`."""
    late_squares: Mapping[int, float] = field(default_factory=dict)
    """The sum of the squares of what each unit would have gained."""
    reporting: Mapping[int, int] | None = None
    """By arm of the canary: the counted units that have any outcome, a 0 too, in their window."""
    posted: int = 0
    unmatched: int = 0
    """Of those posted, the labels whose request the run has not seen."""

    @property
    def never_heard(self) -> bool:
        return self.last_report is None and self.unheard > 0


@dataclass(frozen=True, slots=True)
class Coverage:
    """How much of the run's traffic the evidence covers."""

    matched: int = 0
    anonymous: int = 0
    lost: float = 0.0
    """Requests that overflowed, plus those that routers may have held when they fell silent."""
    shed: int = 0
    last_batch: float | None = None
    """When any router last reported. None where there are no routers, as in a simulation."""
    wiped: bool = False
    """The database has lost evidence that this run once had."""
    problems: tuple[str, ...] = ()
    router_cut_off: bool = False
    """A router that reports cannot reach the API server."""
    backlog: bool = False
    """More outcomes or labels are due than this look could settle."""
    scoring_delay: float = 0.0
    """The longest that a router's exchanges are waiting to be scored."""
    in_flight: Mapping[int, int] = field(default_factory=dict)
    """By arm: the calls that have not ended."""
    reported_seconds: float | None = None
    """How long routers have reported on this run, less their silences."""
    unaccounted: int = 0
    """Matched requests whose routers, of release 0.1.0, did not count how they ended."""
    unknown_events: Mapping[str, int] = field(default_factory=dict)
    """Outcomes posted during the run whose `event` no metric or stage names."""

    @property
    def accounted_share(self) -> float:
        return max(1 - self.unaccounted / self.matched, 0.0) if self.matched else 1.0


@dataclass(frozen=True, slots=True)
class JudgeState:
    """The state of one judge metric."""

    agreement: Agreement = field(default_factory=Agreement)
    unsure: int = 0
    """Grades that wait for a person."""
    problem: str | None = None
    """Why grades are not coming: an outage, or the spending limit."""


@dataclass(frozen=True, slots=True)
class QueryResult:
    """A threshold query's latest result: a value, an error, or with neither, no data."""

    time: float
    value: float | None = None
    error: str | None = None


@dataclass(frozen=True, slots=True)
class Stratum:
    """One stage's counts from a provider, as (events, total) in each arm."""

    share: float
    """That the candidate served. It is 0 in shadow, and while stable is being measured."""
    control: tuple[float, float]
    candidate: tuple[float, float]
    mirrored: bool = False
    """The candidate's counts are of a shadow stage's copies."""

    @property
    def sound(self) -> bool:
        return all(0 <= count < math.inf for count in (*self.control, *self.candidate))

    def since(self, start: WindowStart) -> "Stratum":
        control = self.control[0] - start.control[0], self.control[1] - start.control[1]
        candidate = self.candidate[0] - start.candidate[0], self.candidate[1] - start.candidate[1]
        return Stratum(self.share, control, candidate)


@dataclass(frozen=True, slots=True)
class ProviderCounts:
    """A metric that is counted outside Rampgate. Its arms are comparable only within a stage."""

    strata: tuple[Stratum, ...] = ()
    """In the order of time. The last is still growing."""
    problem: str | None = None
    """Why the counts are not current."""


@dataclass(frozen=True, slots=True)
class PreflightProgress:
    """How far a preflight stage has come."""

    done: int
    total: int
    regressions: tuple[str, ...] = ()
    """A phrase for each case that always passed on stable and now does not."""
    remarks: tuple[str, ...] = ()
    """Flaky cases and failed capability cases."""
    problem: str | None = None
    """Why it cannot finish."""


@dataclass(frozen=True, slots=True)
class RoutingDelay:
    """The routers, or the route, cannot carry the run's traffic yet."""

    cause: str | None = None
    """None for the moment that every run waits while its route is prepared, which is no hold."""
    bars_pods: bool = False
    """Clients would reach the candidate's pods by another way, so no more of them may start."""


@dataclass(frozen=True, slots=True)
class Evidence:
    cohorts: Mapping[str, CohortSums] = field(default_factory=dict)
    coverage: Coverage = Coverage()
    feeds: Mapping[str, OutcomeFeed] = field(default_factory=dict)
    """By metric name, as are the next three. An outcome with no entry is taken as current."""
    judges: Mapping[str, JudgeState] = field(default_factory=dict)
    query_results: Mapping[str, QueryResult] = field(default_factory=dict)
    counters: Mapping[str, ProviderCounts] = field(default_factory=dict)
    votes: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    """By interleaving cohort: the units that preferred stable, and the candidate."""
    preflight: PreflightProgress | None = None
    capacity: float = 1.0
    """The share of all traffic that the candidate's workload is ready to take."""
    room: float = 1.0
    """The most that `capacity` can come to before more users have moved to the candidate."""
    unrouted: RoutingDelay | None = None


@dataclass(slots=True)
class LookContext:
    plan: PolicySpec
    limits: Mapping[str, Limit]
    evidence: Evidence
    now: float = 0.0
    started_at: float = 0.0
    entered_at: float = 0.0
    """When the current stage began."""
    stage_state: StageState = field(default_factory=StageState)

    @classmethod
    def of(cls, run: Run, evidence: Evidence, now: float) -> Self:
        entered_at = now if run.entered_at is None else run.entered_at
        return cls(run.plan, run.limits, evidence, now, run.started_at, entered_at, run.stage_state)

    @property
    def stage_age(self) -> float:
        return self.now - self.entered_at

    @property
    def breach_alpha(self) -> float:
        """Each guardrail's chance of a false breach, on each of its two tests."""
        guarded = sum([metric.margin is not None for metric in self.plan.metrics])
        return self.plan.alpha / (2 * max(guarded, 1))
