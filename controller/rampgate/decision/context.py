"""What the parts of a look hand to each other.

Sentences are functions that nobody calls unless a person will read them: a simulation takes
millions of looks, and wording costs more than deciding.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from rampgate.decision.result import Verdict
from rampgate.evidence.cohort_sums import MetricSums
from rampgate.evidence.look_context import Evidence
from rampgate.spec.metrics import Metric
from rampgate.spec.policy import PolicySpec
from rampgate.spec.state import CANDIDATE, Limit, Run
from rampgate.spec.status import MetricVerdict
from rampgate.stats.estimate import Estimate

Words = Callable[[], str]

Action = Literal["rollback", "hold", "warn"]


@dataclass(slots=True)
class LookContext:
    plan: PolicySpec
    limits: Mapping[str, Limit]
    evidence: Evidence
    now: float = 0.0
    started_at: float = 0.0
    entered_at: float = 0.0
    """When the current stage began."""
    notes: Mapping[str, float] = field(default_factory=dict)

    @property
    def breach_alpha(self) -> float:
        """Each guardrail's chance of a false breach, on each of its two tests."""
        guarded = sum([metric.margin is not None for metric in self.plan.metrics])
        return self.plan.alpha / (2 * max(guarded, 1))


@dataclass(slots=True)
class Blocker:
    """Something that keeps a run where it is."""

    reason: str
    say: Words
    """A clause that can stand alone."""
    kind: Literal["time", "evidence", "fault", "alert", "person"] = "evidence"
    """Evidence is expected to be missing until a stage's time is up. A fault may pass by itself,
    and an alert will not. Only a wait on a person outlasts the deadline."""
    finding: "MetricResult | None" = None
    units: Callable[[], float] | None = None
    """About how many units an arm the finding needs."""
    shared: bool = False
    """The clause ends before the metric's name, so that it can be said once for several."""


@dataclass(slots=True)
class MetricResult:
    """What the evidence says about one metric."""

    metric: Metric
    limit: Limit | None
    action: Action
    verdict: MetricVerdict = "waiting"
    estimate: Estimate | None = None
    harm: float = 0.0
    """The difference, signed so that positive is worse."""
    upper: float = math.inf
    """The most harm that the evidence allows. Only a metric with a margin has one."""
    enough: bool = False
    unread: float = 0.0
    """The share of answers that gave no value, in the arm that has the most."""
    problem: Blocker | None = None
    """Why the numbers cannot be trusted to pass."""
    breach: Words | None = None
    track: MetricSums | None = None
    note: str | None = None
    arm: int = CANDIDATE
    at_verdict: bool = False
    """Its verdict is the one that decides, or decided, the run."""

    @property
    def past_margin(self) -> bool:
        # An estimate of exactly the margin is inside it, whatever the subtraction rounded to.
        limit = self.limit if self.metric.margin else None
        return limit is not None and self.harm > limit.amount * (1 + 1e-9)

    @property
    def gates(self) -> bool:
        """Whether a stage that serves users waits for it."""
        return self.action != "warn" and not (self.metric.shadow_only or self.must_win)

    @property
    def must_win(self) -> bool:
        return self.metric.margin is None and not self.metric.is_threshold

    def breached(self, say: Words) -> None:
        self.verdict, self.breach = "breached", say


@dataclass(slots=True)
class Ruling:
    verdict: Verdict
    reason: str
    say: Words
    """What follows the sentence's opening, such as "Rolled back at 5%"."""
    alert: bool = False


@dataclass(slots=True)
class Review:
    """A stage's view of a run. With no breach, ending or wait, the stage has passed."""

    findings: list[MetricResult] = field(default_factory=list)
    """Their breaches act."""
    waits: list[Blocker] = field(default_factory=list)
    alarms: list[Blocker] = field(default_factory=list)
    """Reasons to doubt all the evidence. They hold even a run that looks futile."""
    ending: Ruling | None = None
    news: Ruling | None = None
    """What to say in place of the usual, if the run goes on."""
    passed: Words | None = None
    """Why the stage may be left."""
    run: Run | None = None
    """The run, if the stage has changed it."""
    leave: Callable[[Run], Run] | None = None
    """A change to make only as the stage is left."""
    warnings: Callable[[], list[str]] | None = None
