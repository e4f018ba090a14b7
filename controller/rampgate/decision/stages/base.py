"""What a look asks of a kind of stage.

Routers need only a stage's allocation, so that is in `routing`. What it remembers between looks is
in `spec.state.StageState`.
"""

from abc import ABC, abstractmethod

from rampgate.decision.review import Review
from rampgate.evidence.look_context import LookContext
from rampgate.spec.stages import Stage
from rampgate.spec.state import Run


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

    def enter(self, run: Run) -> Run:
        return run

    def leave(self, run: Run, review: Review) -> Run:
        return run
