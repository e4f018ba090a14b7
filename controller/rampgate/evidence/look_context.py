"""Everything that one look may know."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from rampgate.evidence.fold import CohortSums
from rampgate.spec.status import Agreement


@dataclass(frozen=True, slots=True)
class OutcomeFeed:
    """The state of the reports behind one outcome or label metric."""

    last_report: float | None = None
    open: int = 0
    """Units whose window has not closed."""
    unheard: int = 0
    """Units whose window has closed with no report, for anyone, since they were first seen.
    They are not counted until the feed shows life."""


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
    backlog: bool = False
    """More outcomes or labels are due than this look could settle."""


@dataclass(frozen=True, slots=True)
class JudgeState:
    """The state of one judge metric."""

    agreement: Agreement = field(default_factory=Agreement)
    unsure: int = 0
    """Verdicts that wait for a person."""
    problem: str | None = None
    """Why verdicts are not coming: an outage, or the spending limit."""


@dataclass(frozen=True, slots=True)
class QueryResult:
    """A threshold query's latest result: a value, an error, or with neither, no data."""

    time: float
    value: float | None = None
    error: str | None = None


@dataclass(frozen=True, slots=True)
class Stratum:
    """One stage's counts from Prometheus, as (events, total) in each arm."""

    share: float
    """That the candidate served. It is 0 in shadow, and while stable is being measured."""
    control: tuple[float, float]
    candidate: tuple[float, float]
    mirrored: bool = False
    """The candidate's counts are of a shadow stage's copies."""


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

    why: str
    usual: bool = False
    """Every run waits for this a moment, so it is no hold."""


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
    unrouted: RoutingDelay | None = None
