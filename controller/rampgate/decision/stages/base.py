"""What a look asks of a kind of stage, and the review that it gets back.

Routers need only a stage's allocation, so that is in `routing`. What a stage remembers between
looks is in `spec.state.StageState`.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from rampgate.evidence.look_context import LookContext
from rampgate.facts.blockers import GuardrailHeld
from rampgate.facts.grounds import Blocked, Decision, Grounds, GuardrailsBreached
from rampgate.facts.remarks import Remark
from rampgate.facts.results import Blocker, MetricResult
from rampgate.spec.metrics import BreachAction
from rampgate.spec.reasons import Reason, Urgency
from rampgate.spec.stages import Stage
from rampgate.spec.state import CANDIDATE, Run


@dataclass(slots=True)
class Review:
    """With no breach, alarm, ending or blocker, the stage has passed."""

    results: list[MetricResult] = field(default_factory=list)
    """Their breaches act."""
    blockers: list[Blocker] = field(default_factory=list)
    alarms: list[Blocker] = field(default_factory=list)
    """Reasons to doubt all the evidence."""
    ending: Decision | None = None
    news: Decision | None = None
    """What to say in place of the usual, if the run goes on."""
    passed: Grounds | None = None
    """Why the stage may be left."""
    run: Run | None = None
    """The run as it was reviewed. A stage sets this only to change it."""
    leading_arm: int = CANDIDATE
    warnings: Sequence[Remark] = ()

    def rollback(self) -> Decision | None:
        """Guardrails outrank everything."""
        if self.ending and self.ending.kind == "rollback":
            return self.ending
        if breached := breached_with("rollback", self.results):
            return Decision("rollback", Reason.GUARDRAIL_BREACHED, GuardrailsBreached(breached))
        return None

    def doubts(self) -> list[Blocker]:
        """What holds a run even if it looks futile: a person should see it as it is."""
        held = breached_with("hold", self.results)
        return [GuardrailHeld(held), *self.alarms] if held else [*self.alarms]


def breached_with(action: BreachAction, results: Iterable[MetricResult]) -> list[MetricResult]:
    return [result for result in results if result.breach and result.action == action]


def waiting(blockers: Sequence[Blocker], time_is_up: bool) -> Decision:
    """The most urgent blocker gives the reason. Evidence is expected to be missing until the
    stage's time is up, so until then that is no hold."""
    first = min(blockers, key=lambda blocker: blocker.urgency)
    if first.urgency < Urgency.EVIDENCE or (first.urgency == Urgency.EVIDENCE and time_is_up):
        return Decision("hold", first.reason, Blocked(blockers), first.urgency == Urgency.ALERT)
    timed = next((blocker for blocker in blockers if blocker.urgency == Urgency.TIME), first)
    return Decision("progress", timed.reason, Blocked(blockers))


class StageKind(ABC):
    exposes = True
    """Users get the candidate's answers, so every limit must be frozen first."""
    follows_promotion = False
    """Entering it promotes the candidate."""

    @abstractmethod
    def review(self, run: Run, context: LookContext) -> Review:
        """What the evidence says. The look adds the duration, commands and the deadline."""

    def demand(self, stage: Stage) -> float:
        """The share of all traffic that the candidate must be ready for."""
        return stage.fraction

    def enter(self, run: Run, capacity: float) -> Run:
        """`capacity` is the share of all traffic that the candidate is ready for."""
        return run

    def leave(self, run: Run, review: Review) -> Run:
        return run
